"""Python numbers, and nested lists of numbers or of arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._core import _copy, _dtypes
from .._core._devices import Device
from .._core._dtypes import DType, NDArray
from .._core._errors import LossyConversionError, UnsupportedArrayError
from .._core._hooks import FastRead
from .._core._protocol import ArrayInfo, Backend, Capabilities
from .._core._view import Reader, View, reraise
from .._native import accelerator
from . import _nested
from ._nested import SEQUENCES, TEXT_AND_BUFFERS

KINDS = (bool, int, float, complex, str, *SEQUENCES)
OBSTACLE = "it is made of Python objects"
_MAX_TYPES = 256

ItemReader = Callable[[Any], Reader | None]  # None for what is not an array


class _UnfinishedError(Exception):
    pass


def is_literal(kind: type) -> bool:
    return issubclass(kind, KINDS) or _is_listed_first(kind)


def _is_listed_first(kind: type) -> bool:
    """A deque, say, or TensorFlow's shape. Having a length and items is not enough: so has a whole data set."""
    is_sequence = issubclass(kind, Sequence) or (hasattr(kind, "as_list") and hasattr(kind, "__len__"))
    return is_sequence and not issubclass(kind, (*KINDS, *TEXT_AND_BUFFERS))


def through_list(kind: type, read: Callable[[Any], FastRead | None]) -> Callable[[Any], FastRead | None]:
    return (lambda x: read(_nested.listed(x))) if _is_listed_first(kind) else read


def fast_reader(
    kind: type, reader_of: ItemReader, target: Backend | None = None, rounds: bool = False
) -> Callable[[Any], FastRead | None]:
    """`rounds` is for a caller who asks for floats, and so for any rounding of integers."""
    if _is_listed_first(kind):
        return through_list(kind, fast_reader(list, reader_of, target, rounds))
    read = _reader(kind, reader_of, target, rounds)
    return functools.partial(accelerator.read_numbers, read) if accelerator and np.int_ is np.int64 else read


def _reader(
    kind: type, reader_of: ItemReader, target: Backend | None, rounds: bool
) -> Callable[[Any], FastRead | None]:
    if not issubclass(kind, SEQUENCES):
        return lambda x: FastRead("built", _nested.single(x, rounds))

    peeks: dict[type, Callable[[Any], NDArray | None]] = {}  # for the types of arrays

    def peek(item: Any) -> Any:
        peek_at = peeks.get(type(item))
        if peek_at is None:
            if (reader := reader_of(item)) is None:
                return item
            peek_at = _unless_followed(reader, type(item)) if reader.owned and reader.backend is target else reader.peek
            if reader.is_array and len(peeks) < _MAX_TYPES:
                peeks[type(item)] = peek_at
        if (values := peek_at(item)) is None:
            raise _UnfinishedError
        return values

    def read(x: Any) -> FastRead | None:
        try:
            return FastRead("built", _nested.stack(x, rounds, peek))
        except _UnfinishedError:
            return None

    return read


def _unless_followed(reader: Reader, kind: type) -> Callable[[Any], NDArray | None]:
    """`reader.peek`, but None for an array that its framework has to stack itself."""
    is_differentiated, trait = reader.backend._tape_hooks().is_differentiated, reader.backend._traits(kind).is_ordinary
    is_ordinary = trait if callable(trait) else lambda x: True
    return lambda x: reader.peek(x) if is_ordinary(x) and not is_differentiated(x) else None


class _Stack(NamedTuple):
    """A nested list with a View in the place of each array. Some are unfinished, or on a device."""

    items: Any
    views: list[View]
    rounds: bool


class _StackBackend(Backend):
    name = "python"

    def owns(self, x: object) -> bool:
        return isinstance(x, _Stack)

    def capabilities(self) -> Capabilities:
        return Capabilities(self.name, dtypes=None)

    def describe(self, x: _Stack) -> ArrayInfo:
        sample = self._fill(x, lambda view: np.broadcast_to(np.zeros((), view.info.dtype), view.info.shape))
        states = {view.info.ready if view.info.device.is_host else False for view in x.views}
        ready = False if False in states else None if None in states else True
        return ArrayInfo(self.name, sample.shape, sample.dtype, ready=ready, obstacle=OBSTACLE, fresh=True)

    def export(self, x: _Stack) -> NDArray:
        return self._fill(x, View.values)

    def adopt(self, view: NDArray, device: Device) -> Any:
        return view.tolist()

    def is_ready(self, x: _Stack) -> bool | None:
        return all(view.backend.is_ready(view.held) is not False for view in x.views)

    def _fill(self, x: _Stack, values: Callable[[View], NDArray]) -> NDArray:
        return _nested.stack(
            x.items, x.rounds, lambda item: np.asarray(values(item)) if isinstance(item, View) else item
        )


_STACKS = _StackBackend()


def open_stack(reader_of: ItemReader, x: Any, target: Backend | None = None, rounds: bool = False) -> View:
    """Read a list that the fast reader left: some items are unfinished, on a device, or followed by the target."""
    views: list[View] = []
    followed: list[Any] = []
    tape = None if target is None else target._tape_hooks()

    def open_item(item: Any) -> Any:
        reader = reader_of(item)
        if reader is None:
            return item
        is_own = reader.owned and reader.backend is target
        shards = reader.backend._shard_hooks() if is_own and tape is not None else None
        if shards is not None and shards.spans(item) and reader.open(item).info.traced:
            raise UnsupportedArrayError(
                "stacking arrays that span processes may communicate. Use their framework's own stack on every "
                "process, or convert_tree to keep them apart."
            )
        if is_own and tape is not None and tape.is_differentiated(item) and reader.peek(item) is not None:
            followed.append(item)
            return item
        views.append(view := reader.open(item))
        if view.info.refusal is not None and not (view.backend is target and view.info.traced):
            raise view.info.refusal
        if tape is not None and view.backend is target and (view.info.traced or tape.is_differentiated(view.array)):
            followed.append(view.array)
        return view

    stack = _Stack(_nested.map_items(x, open_item), views, rounds)
    loss = next((view.state.loss for view in views if view.state.loss), None)
    if target is None or not followed:
        return View(_STACKS, stack, stack, _STACKS.describe(stack), loss)

    def unopened(item: Any) -> Any:
        return item if not isinstance(item, View) else item.array if item.backend is target else item.values().copy()

    # Only the framework's own operation carries a gradient, or a trace, into the result.
    try:
        stacked = target._constructor_hooks().stack(_nested.map_items(stack.items, unopened), followed[0])
    except Exception as error:
        reraise(x, error)
    made = _made_by(target, stacked, loss)
    _check_integers(views, made.info.dtype)
    return made


def _check_integers(views: list[View], dtype: DType) -> None:
    """A framework's own stacking puts integers in any float. Only those finished on the host can be looked at."""
    for view in views if _dtypes.is_inexact(dtype) else ():
        info = view.info
        is_readable = info.device.is_host and info.ready and not info.traced and info.refusal is None
        if is_readable and info.dtype.kind in "iu" and _copy.changes_integers(view.values(), dtype):
            raise LossyConversionError(
                f"the items of this list are stacked in {dtype}, which would round its {info.dtype} values. "
                "Cast the items to one dtype first, or convert the integers separately."
            )


def open_size(tracer: Backend, x: Any) -> View:
    """Asking a symbolic size for its value would fix it for good."""
    as_array: Any = tracer._constructor_hooks().size_converter(type(x))
    return _made_by(tracer, as_array(x))


def _made_by(backend: Backend, made: Any, loss: str | None = None) -> View:
    held, info = backend._hold_and_describe(made)
    return View(backend, made, held, info._replace(fresh=True, traced=True, obstacle=OBSTACLE), loss)
