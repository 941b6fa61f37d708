"""Private records through which a backend serves the route cache, `watch`, trees and gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from .._dtypes import DType, NDArray
from .._errors import GradientError

# A probe and the answer it must give. It is a function or a data descriptor of the array;
# an adopter's guards take no argument.
Guard = tuple[Any, Any]


class Exchange(NamedTuple):
    """Reading through DLPack's C exchange API, which gives a layout but keeps nothing alive."""

    api: object
    guards: tuple[Guard, ...]  # flags that the layout does not show; `export` refuses them itself
    complex_guards: tuple[Guard, ...]
    offset: Callable[[Any], int]  # in elements: all that is left of the address once memory is freed
    storage: Callable[[Any], Any]
    movable: Callable[[Any], bool]  # of the storage: if False, holding it is enough
    standard_export: Callable[[Any], NDArray] | None = None  # quicker, for the dtypes of NumPy itself


class Reader(NamedTuple):
    """A cheap way to a view. While `guards` hold, the array is finished, on the host, of one access."""

    kind: Literal["array", "call", "buffer", "exchange"]
    export: Callable[[Any], NDArray | None]
    guards: tuple[Guard, ...] = ()
    exchange: Exchange | None = None
    complete: bool = False  # `export` alone gives a finished, rightly flagged view, or else None or an error
    settles: bool = False  # once `guards` hold for an array they always will, or `export` raises
    # Given when `export` leaves a mark on the source: whether any target could share this array.
    fits_all: Callable[[Any], bool] | None = None


class Adopter(NamedTuple):
    """A cheap way from a view to the target's array. `call` is the way without the accelerator."""

    kind: Literal["array", "call", "capsule", "exchange", "template"]
    call: Callable[[NDArray], Any]
    entry: Any = None  # the function that takes a capsule or a template, or the exchange API
    argument: Any = None  # passed after the capsule; or, by shape, arguments with ... where [array] goes
    guards: tuple[Guard, ...] = ()


class Blocker(NamedTuple):
    """A method that needs an array's values on the host."""

    owner: type
    attribute: str
    copies: bool = False  # copies the whole array, even a finished one
    applies: Callable[..., bool] | None = None  # given the call's arguments
    harmless: Callable[[Any], bool] | None = None  # a quick test that lets an array straight through


# Keys for error messages, children, and the function that rebuilds the node from new children.
TreeNode = tuple[Sequence[Any], Sequence[Any], Callable[[list[Any]], Any]]
Pullback = Callable[[Sequence[Any]], list[Any]]


class Spec(NamedTuple):
    """An array's shape and dtype. None stands for what a graph does not know."""

    shape: tuple[int | None, ...] | None
    dtype: DType


class Operation(Protocol):
    """A function of flat lists of arrays, as the caller's autodiff sees it.

    Cotangents follow the convention of torch and TensorFlow. None stands for no gradient.
    """

    def run(self, arrays: Sequence[Any]) -> list[Any]: ...
    def run_with_pullback(self, arrays: Sequence[Any]) -> tuple[list[Any], Pullback]: ...
    def result_specs(self, specs: Sequence[Spec]) -> list[Spec]: ...
    def run_on_host(self, arrays: Sequence[Any], specs: Sequence[Spec]) -> list[NDArray]: ...
    def pull_back_on_host(self, arrays: Sequence[Any], cotangents: Sequence[Any]) -> list[NDArray]: ...
    def check_differentiable(self) -> None: ...


class Autodiff(Protocol):
    def attach(self, operation: Operation, arrays: Sequence[Any]) -> list[Any]:
        """Apply `operation` so that this framework can trace and differentiate it."""

    def vjp(self, function: Callable[[Sequence[Any]], list[Any]], arrays: Sequence[Any]) -> tuple[list[Any], Pullback]:
        """Run a function of this framework, and return its results and their pullback."""


def second_derivative_error() -> GradientError:
    return GradientError(
        "a function decorated with @accepts has only first derivatives, in reverse mode, from another "
        "framework. Call it from its own framework to differentiate it twice."
    )


def spread(chosen: Sequence[bool], values: Iterable[Any]) -> list[Any]:
    """`values` in the places that are chosen, and None in the others."""
    remaining = iter(values)
    return [next(remaining) if is_chosen else None for is_chosen in chosen]
