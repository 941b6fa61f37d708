"""What a crossing and a framework's autodiff ask of each other.

Cotangents follow the convention of torch and TensorFlow, in which a pullback is the adjoint of a push-forward.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from ._dtypes import DType
from ._errors import GradientError

Mask = tuple[bool, ...]
# Gives its outputs, and extra arrays that come along without being differentiated.
Function = Callable[[Sequence[Any]], tuple[list[Any], list[Any]]]
Pullback = Callable[[Sequence[Any]], list[Any]]  # None among the cotangents stands for zeros


class Spec(NamedTuple):
    """An array's shape and dtype. None stands for what a graph does not know."""

    shape: tuple[int | None, ...] | None
    dtype: DType


class Operation(Protocol):
    """A call to another framework, as a function of a flat list of the caller's arrays. `Autodiff.attach` gets one.

    Its derivatives are operations too. Each takes its parent's operands, and then the tangents or cotangents.
    """

    def __call__(self, operands: Sequence[Any]) -> list[Any]:
        """Run it on concrete arrays."""

    def recorded(self, wrt: Sequence[bool]) -> Operation:
        """The same call, keeping what its derivatives need. Run this one, once, and derive from it."""

    def vjp(self, wrt: Sequence[bool], outputs: Sequence[bool]) -> Operation:
        """From cotangents of the results that `outputs` marks to gradients of the operands that `wrt` marks."""

    def jvp(self, wrt: Sequence[bool], outputs: Sequence[bool]) -> Operation:
        """From tangents of the operands that `wrt` marks to tangents of the results that `outputs` marks."""


class Autodiff(Protocol):
    """One framework's transforms, which `Backend.autodiff` returns. Subclass it for the defaults.

    With `vjp`, `zeros_like` and `stack`, its functions can be differentiated by other frameworks. With `is_wrapped`,
    `attach` and `stop_gradient`, it can differentiate theirs. Its arrays need `shape`, `dtype`, and an
    `x[n, ...]` that `vjp` follows.

    Attributes:
        nests: Whether `vjp` can follow another `vjp` and its pullback. Higher derivatives need that.
    """

    nests: bool = False

    def vjp(self, function: Function, primals: Sequence[Any]) -> tuple[list[Any], Pullback, list[Any]]:
        """Run `outputs, extras = function(primals)`, and give the outputs, their pullback and the extras.

        All are lists of arrays, and only extras may be integers. The pullback takes a cotangent or None for each
        output, gives a gradient for each primal, and may be called many times. It is the adjoint of the push-forward,
        which for complex numbers is torch's convention.
        """
        raise NotImplementedError

    def zeros_like(self, x: Any) -> Any:
        """Zeros with the shape, dtype and device of `x`."""
        raise NotImplementedError

    def stack(self, arrays: Sequence[Any]) -> Any:
        """Join them along a new leading axis, in a way that `vjp` follows."""
        raise NotImplementedError

    def jvp(self, function: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The tangents of the outputs, and the extras. By default it uses `vjp` twice, if that nests."""
        if not self.nests:
            raise GradientError("the function's framework has no forward mode. Use reverse mode, as grad does.")
        return jvp_by_transposing(self.vjp, self.zeros_like, function, primals, tangents)

    def vmap(self, function: Pullback, arrays: Sequence[Any], mapped: Mask, same_random: bool) -> list[Any]:
        """`function` of all rows of the `mapped` arrays at once. If this raises, it is called row by row instead."""
        raise NotImplementedError

    def isolate(self, x: Any) -> Any:
        """A copy of `x` that a function may write to, made in a way that `vjp` follows."""
        return self.stack([x])[0, ...]

    def random_state(self) -> object:
        """The state of the framework's global generators, as a value that can be compared."""
        return None

    def set_random_state(self, state: Any) -> None:
        """Put back what `random_state` gave."""
        return None

    def journal(self, only_generators: bool) -> contextlib.AbstractContextManager[Callable[[], None] | None]:
        """Notes what this thread writes to arrays that already exist, and gives a function that takes it back.

        A first run is under a journal of `only_generators`, which has to be cheap. None says that nothing is noted.
        """
        return contextlib.nullcontext()

    def is_wrapped(self, x: Any) -> bool:
        """Whether a tape or a transform follows `x`, so that a call must go through `attach`."""
        return False

    def attach(self, operation: Any, arrays: Sequence[Any]) -> list[Any]:
        """Apply an `Operation` so that this framework can differentiate it, and give its results."""
        raise GradientError("this framework cannot differentiate through another. Detach the arguments first.")

    def stop_gradient(self, x: Any) -> Any:
        """`x` as a constant."""
        return x.detach()


def jvp_by_transposing(
    vjp: Callable[[Function, Sequence[Any]], tuple[list[Any], Pullback, list[Any]]],
    zeros_like: Callable[[Any], Any],
    function: Function,
    primals: Sequence[Any],
    tangents: Sequence[Any],
) -> tuple[list[Any], list[Any]]:
    """A pullback is linear, and its own pullback is the push-forward."""
    outputs, pullback, extras = vjp(function, primals)
    _, push_forward, _ = vjp(lambda cotangents: (pullback(cotangents), []), [zeros_like(y) for y in outputs])
    return push_forward(tangents), extras


def spread(chosen: Sequence[bool], values: Iterable[Any]) -> list[Any]:
    """`values` in the places that are chosen, and None in the others."""
    remaining = iter(values)
    return [next(remaining) if is_chosen else None for is_chosen in chosen]


def merge(chosen: Sequence[bool], values: Iterable[Any], others: Sequence[Any]) -> list[Any]:
    """`others`, with `values` in the places that are chosen."""
    remaining = iter(values)
    return [next(remaining) if is_chosen else x for is_chosen, x in zip(chosen, others, strict=True)]
