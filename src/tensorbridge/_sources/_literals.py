"""Python numbers, and nested lists of numbers or of arrays."""

from __future__ import annotations

import array
import collections
import functools
import itertools
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._core._devices import Device
from .._core._dtypes import NDArray
from .._core._errors import LossyConversionError, UnsupportedArrayError, unholdable
from .._core._hooks import FastRead
from .._core._memory import MAX_DIMS
from .._core._protocol import ArrayInfo, Backend, Capabilities
from .._core._view import Reader, View, reraise
from .._native import accelerator
from . import _exactness

SEQUENCES = (list, tuple, range)
KINDS = (bool, int, float, complex, str, *SEQUENCES)
_TEXT_AND_BUFFERS = (collections.UserString, bytes, bytearray, memoryview, array.array)
OBSTACLE = "it is made of Python objects"
_NEVER_ROUNDED = frozenset({bool, float, complex})
_PLAIN = _NEVER_ROUNDED | {int, str, bytes, np.ndarray}  # NumPy itself reads these rightly
_ARRAYS = frozenset({np.ndarray})
_dtype_of = operator.attrgetter("dtype")
_NESTED = frozenset(SEQUENCES)
_ONLY_WARNS_IF_RAGGED = np.__version__.startswith("1.23.")

ItemReader = Callable[[Any], Reader | None]  # None for what is not an array


class _UnfinishedError(Exception):
    pass


def is_literal(kind: type) -> bool:
    return issubclass(kind, KINDS) or _is_listed_first(kind)


def _is_listed_first(kind: type) -> bool:
    """A deque, say, or TensorFlow's shape. Having a length and items is not enough: so has a whole data set."""
    is_sequence = issubclass(kind, Sequence) or (hasattr(kind, "as_list") and hasattr(kind, "__len__"))
    return is_sequence and not issubclass(kind, (*KINDS, *_TEXT_AND_BUFFERS))


def _listed(x: Any) -> list[Any]:
    try:
        return list(x)
    except Exception as error:
        reraise(x, error)


def through_list(kind: type, read: Callable[[Any], FastRead | None]) -> Callable[[Any], FastRead | None]:
    return (lambda x: read(_listed(x))) if _is_listed_first(kind) else read


def fast_reader(kind: type, reader_of: ItemReader, target: Backend | None = None) -> Callable[[Any], FastRead | None]:
    if _is_listed_first(kind):
        return through_list(kind, fast_reader(list, reader_of, target))
    read = _reader(kind, reader_of, target)
    return functools.partial(accelerator.read_numbers, read) if accelerator and np.int_ is np.int64 else read


def _reader(kind: type, reader_of: ItemReader, target: Backend | None) -> Callable[[Any], FastRead | None]:
    if not issubclass(kind, SEQUENCES) or kind is range:
        return lambda x: FastRead("built", _build(x, may_round=kind is range))

    tape = None if target is None else target._tape_hooks()

    def peek(item: Any) -> Any:
        reader = reader_of(item)
        if reader is None:
            return item
        is_followed = tape is not None and reader.owned and reader.backend is target and tape.is_differentiated(item)
        if is_followed or (values := reader.peek(item)) is None:
            raise _UnfinishedError
        return values

    def read(x: Any) -> FastRead | None:
        leaves, kinds = x, set(map(type, x))
        if kinds <= _NESTED:
            leaves, kinds = _deepest_level(x)
        if not (kinds <= _PLAIN or all(issubclass(each, np.generic) for each in kinds - _PLAIN)):
            try:
                leaves = x = _map_items(x, peek)
            except _UnfinishedError:
                return None
            kinds = set(map(type, x))
        alike = len(set(map(_dtype_of, leaves))) == 1 if kinds == _ARRAYS else kinds <= _NEVER_ROUNDED
        return FastRead("built", _build(x, not alike))

    return read


def read_as_floats(read: Callable[[Any], FastRead | None], x: Any) -> FastRead | None:
    """For a caller who asks for floats, and so for any rounding of integers."""
    try:
        return read(x)
    except LossyConversionError as refusal:
        try:
            return FastRead(
                "built", np.array(x, complex if any(isinstance(item, complex) for item in _flat(x)) else float)
            )
        except OverflowError:
            raise refusal from None


def _too_deep() -> UnsupportedArrayError:
    return UnsupportedArrayError(
        f"cannot convert a list nested over {MAX_DIMS} deep. Flatten it, or check that it does not hold itself."
    )


def _deepest_level(x: Any) -> tuple[list[Any], set[type]]:
    """The items of the first level that is not all rows, and their types."""
    first = x
    for _ in range(MAX_DIMS + 1):  # first, because the levels of a list that holds itself can double for ever
        if type(first) not in _NESTED or not first:
            break
        first = first[0]
    else:
        raise _too_deep()
    while True:
        x = list(itertools.chain.from_iterable(x))
        kinds = set(map(type, x))
        if not (x and kinds <= _NESTED and all(x)):
            return x, kinds


def _map_items(x: Any, replace: Callable[[Any], Any], depth: int = 1) -> Any:
    if depth > MAX_DIMS:
        raise _too_deep()
    return [_map_items(item, replace, depth + 1) if isinstance(item, SEQUENCES) else replace(item) for item in x]


def _flat(x: Any) -> Iterator[Any]:
    if isinstance(x, SEQUENCES):
        for item in x:
            yield from _flat(item)
    else:
        yield from x.ravel().tolist() if isinstance(x, np.ndarray | np.generic) else [x]


def _build(x: Any, may_round: bool = True) -> NDArray:
    try:
        if _ONLY_WARNS_IF_RAGGED:
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                built = np.array(x)
        else:
            built = np.array(x)
    except (ValueError, Warning) as error:
        raise unholdable(
            UnsupportedArrayError(
                f"cannot convert a ragged list: its rows differ in length or depth ({str(error).partition('. ')[0]}). "
                "Pad the rows to one length, or convert each of them."
            )
        ) from None
    kind = built.dtype.kind
    if kind in "fc":
        if may_round and not _exactness.is_small(built):
            _exactness.check_exact((item for item in _flat(x) if isinstance(item, int)), x)
    elif kind == "O" and built.size and all(isinstance(item, int | float) for item in built.flat):
        raise LossyConversionError('an integer here needs more than 64 bits. Pass dtype="float64" to round it.')
    elif kind in "SU" and not all(isinstance(item, str | bytes) for item in _flat(x)):
        raise unholdable(
            UnsupportedArrayError("cannot convert a list that mixes text and numbers. Convert them separately.")
        )
    elif kind in "SU" and any(item and ord(item[-1:]) == 0 for item in _flat(x)):
        return np.array(x, object)  # NumPy's own strings are padded with zeros, and so lose those at the end
    return built


class _Stack(NamedTuple):
    """A nested list with a View in the place of each array. Some are unfinished, or on a device."""

    items: Any
    views: list[View]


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
        return _build(_map_items(x.items, lambda item: values(item) if isinstance(item, View) else item))


_STACKS = _StackBackend()


def open_stack(reader_of: ItemReader, x: Any, target: Backend | None = None) -> View:
    views = []

    def open_item(item: Any) -> Any:
        reader = reader_of(item)
        if reader is None:
            return item
        views.append(view := reader.open(item))
        return view

    def is_followed(view: View) -> bool:
        return view.backend is target and (view.info.traced or view.backend._tape_hooks().is_differentiated(view.array))

    stack = _Stack(_map_items(x, open_item), views)
    followed = [view for view in views if is_followed(view)]
    for view in views:
        if view.info.refusal is not None and view not in followed:
            raise view.info.refusal
    loss = next((view.state.loss for view in views if view.state.loss), None)
    if target is None or not followed:
        return View(_STACKS, stack, stack, _STACKS.describe(stack), loss)

    def unopened(item: Any) -> Any:
        return item if not isinstance(item, View) else item.array if item.backend is target else item.values().copy()

    # Only the framework's own operation carries a gradient, or a trace, into the result.
    try:
        stacked = target._constructor_hooks().stack(_map_items(stack.items, unopened), followed[0].array)
    except Exception as error:
        reraise(x, error)
    return _made_by(target, stacked, loss)


def open_size(tracer: Backend, x: Any) -> View:
    """Asking a symbolic size for its value would fix it for good."""
    as_array: Any = tracer._constructor_hooks().size_converter(type(x))
    return _made_by(tracer, as_array(x))


def _made_by(backend: Backend, made: Any, loss: str | None = None) -> View:
    held, info = backend._hold_and_describe(made)
    return View(backend, made, held, info._replace(fresh=True, traced=True, obstacle=OBSTACLE), loss)
