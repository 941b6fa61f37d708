"""What the built-in backends ask of a crossing, beyond the public `Operation`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from .._core._autodiff import Mask, Operation, Spec
from .._core._devices import Device


class StagedOperation(Operation, Protocol):
    """An operation that can be put in a graph, and batched.

    In a graph, a derivative's operands begin with the trail: all that the first run gave, which is its results and a
    ticket. It tells the derivative which run it belongs to, and is never differentiated.
    """

    @property
    def is_derivative(self) -> bool: ...
    @property
    def has_ticket(self) -> bool:
        """Whether the first run gives a ticket, as its last output. Without one, derivatives take no trail."""

    @property
    def gpu(self) -> Device | None:
        """The GPU on which the function has asked for its arguments."""

    def recorded(self, wrt: Sequence[bool], ticket: bool = False) -> StagedOperation: ...
    def vjp(self, wrt: Sequence[bool], outputs: Sequence[bool]) -> StagedOperation: ...
    def jvp(self, wrt: Sequence[bool], outputs: Sequence[bool]) -> StagedOperation: ...
    def split(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The trail and the values."""

    def results(self, outputs: Sequence[Any]) -> list[Any]:
        """The outputs without a ticket."""

    def output_specs(self, operands: Sequence[Spec]) -> list[Spec]: ...
    def run_in_graph(self, operands: Sequence[Any], specs: Sequence[Spec], to: str, lent: bool) -> list[Any]:
        """Run it in a callback, for arrays of backend `to`. `lent` operands are valid only until it returns."""

    def run_on_gpu(self, operands: Sequence[Any], outputs: Sequence[Any], specs: Sequence[Spec], stream: int) -> None:
        """The same for lent CUDA buffers, in the order of the lender's stream."""

    def transposed(self, seeded: Sequence[bool]) -> tuple[StagedOperation, int] | None:
        """For a jvp: the vjp from the outputs that are `seeded`, and how many tangents its cotangents replace."""

    def batched(self, mapped: Sequence[bool], size: int, same_random: bool = False) -> tuple[StagedOperation, Mask]:
        """Mapped over a leading axis of all results, and of the operands that the mask names: at least `mapped`."""

    def checkpointed(self) -> StagedOperation:
        """The same first run, whose pullback is not worth its memory. Derivatives then run the function again."""

    def check_differentiable(self) -> None: ...
    def check_runnable(self) -> None: ...
    def refused(self, values: Sequence[Spec]) -> Mask:
        """The values in which the function cannot be differentiated, as far as a trial shows."""
