"""Python scalars and nested lists as a source."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._devices import Device
from .._dtypes import NDArray
from .._errors import LossyConversionError, UnsupportedArrayError
from .._memory import MAX_DIMS
from . import _foreign, _registry
from ._protocol import ArrayInfo, Backend, Capabilities

SEQUENCES = (list, tuple, range)
KINDS = (bool, int, float, complex, str, *SEQUENCES)
_PLAIN = frozenset({bool, int, float, complex, str, bytes})
_OBSTACLE = "it is made of Python objects"


def _ragged(detail: object) -> UnsupportedArrayError:
    return UnsupportedArrayError(
        f"cannot convert a ragged list: its rows differ in length or depth ({detail}). "
        "Pad the rows to one length, or convert each of them."
    )


def _map_arrays(x: Any, replace: Callable[[Any], Any], depth: int = 0) -> Any:
    """`x` with each array inside it replaced."""
    if not isinstance(x, SEQUENCES):
        is_array = _registry.find(x) is not None or _foreign.has_protocol(x)
        return replace(x) if is_array and not isinstance(x, np.generic) else x
    if depth >= MAX_DIMS:
        raise UnsupportedArrayError(
            f"cannot convert a list nested over {MAX_DIMS} deep. Flatten it, or check that it does not hold itself."
        )
    if isinstance(x, range) or set(map(type, x)) <= _PLAIN:
        return x
    return [_map_arrays(item, replace, depth + 1) for item in x]


def _flat(x: Any) -> Iterator[Any]:
    if isinstance(x, SEQUENCES):
        for item in x:
            yield from _flat(item)
    else:
        yield from x.ravel().tolist() if isinstance(x, np.ndarray | np.generic) else [x]


def _build(x: Any) -> NDArray:
    try:
        if np.__version__.startswith("1.23."):  # it only warns about ragged lists
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                built = np.array(x)
        else:
            built = np.array(x)
    except (ValueError, Warning) as error:
        raise _ragged(str(error).partition(". ")[0]) from None
    kind = built.dtype.kind
    if kind in "fc" and built.size and (np.abs(built.real) >= 2**53).any():
        _foreign.check_exact([item for item in _flat(x) if isinstance(item, int)], x)
    elif kind == "O" and built.size and all(isinstance(item, int | float) for item in built.flat):
        raise LossyConversionError("an integer here needs more than 64 bits. Convert it to float first.")
    elif kind in "SU" and not all(isinstance(item, str | bytes) for item in _flat(x)):
        raise UnsupportedArrayError("cannot convert a list that mixes text and numbers. Convert them separately.")
    return built


class Stack:
    """A nested list that holds arrays. They are read only when the conversion runs."""

    def __init__(self, items: Any, arrays: list[tuple[Backend, Any]]) -> None:
        self.items, self.arrays = items, arrays


class _StackBackend(Backend):
    name = "python"

    def owns(self, x: object) -> bool:
        return isinstance(x, Stack)

    def capabilities(self) -> Capabilities:
        return Capabilities(self.name, dtypes=None)

    def describe(self, x: Stack) -> ArrayInfo:
        from .._sources import open_source

        infos = []

        def stand_in(item: Any) -> NDArray:
            backend, array, info = open_source(item)
            if info.refusal is not None:
                raise info.refusal
            x.arrays.append((backend, array))
            infos.append(info)
            return np.broadcast_to(np.zeros((), info.dtype), info.shape)

        sample = _build(_map_arrays(x.items, stand_in))
        states = {info.ready if info.device.is_host else False for info in infos}
        ready = False if False in states else None if None in states else True
        return ArrayInfo(self.name, sample.shape, sample.dtype, ready=ready, obstacle=_OBSTACLE)

    def export(self, x: Stack) -> NDArray:
        from .._api import to_numpy

        return _build(_map_arrays(x.items, lambda item: to_numpy(item, sync="allow")))

    def adopt(self, view: NDArray, device: Device) -> Any:
        return view.tolist()

    def is_ready(self, x: Stack) -> bool | None:
        return all(backend.is_ready(array) is not False for backend, array in x.arrays)


def open_literal(x: Any) -> tuple[Backend, Any, ArrayInfo]:
    found: list[Any] = []
    _map_arrays(x, found.append)
    if found:
        backend, stack = _StackBackend(), Stack(x, [])
        return backend, stack, backend.describe(stack)
    built = _build(x)
    return _registry.get("numpy"), built, ArrayInfo.of_view("python", built, obstacle=_OBSTACLE, fresh=True)
