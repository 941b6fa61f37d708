"""Nested sequences of numbers or of NumPy arrays, made into one array in which no value changes."""

from __future__ import annotations

import array
import collections
import functools
import itertools
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from .._core._dtypes import DType, NDArray
from .._core._errors import LossyConversionError, UnsupportedArrayError, unholdable
from .._core._memory import MAX_DIMS
from .._core._view import reraise
from ..backends import _registry
from . import _exactness, _protocols
from ._exactness import OBJECT
from ._sparse import matrix_backend

SEQUENCES = (list, tuple, range)
TEXT_AND_BUFFERS = (str, collections.UserString, bytes, bytearray, memoryview, array.array)
_ROWS = frozenset(SEQUENCES)
_PYTHON_DTYPES = {kind: np.dtype(kind) for kind in (bool, float, complex, str, bytes)} | {int: np.dtype(np.int64)}
_ONLY_WARNS_IF_RAGGED = np.__version__.startswith("1.23.")
_MANY = 16  # arrays, which are quicker to check joined than one by one
_dtype_of = operator.attrgetter("dtype")


@functools.lru_cache(maxsize=1024)
def _may_be_row(kind: type) -> bool:
    """NumPy would open anything with a length and items, and then nobody would check what it found."""
    if issubclass(kind, SEQUENCES):
        return True
    has_items = hasattr(kind, "__len__") and hasattr(kind, "__getitem__")
    is_array = matrix_backend(kind) or _protocols.type_has_protocol(kind)  # type: ignore[arg-type]
    return has_items and not (is_array or issubclass(kind, (Mapping, *TEXT_AND_BUFFERS)))


@functools.lru_cache(maxsize=1024)
def _is_plain(kind: type) -> bool:
    """Whether NumPy itself reads an item of this type rightly."""
    return kind is np.ndarray or kind in _PYTHON_DTYPES or issubclass(kind, np.generic)


def listed(x: Any) -> list[Any]:
    try:
        return list(x)
    except Exception as error:
        reraise(x, error)


def map_items(x: Any, replace: Callable[[Any], Any], depth: int = 1) -> list[Any]:
    """Nested lists with the structure of `x`, and `replace(item)` in the place of each item."""
    if depth > MAX_DIMS:
        raise _too_deep()
    return [
        map_items(item, replace, depth + 1) if _is_row(item) else replace(item)
        for item in (x if type(x) in _ROWS else listed(x))
    ]


def _is_row(item: Any) -> bool:
    kind: Any = type(item)
    if not _may_be_row(kind):
        return False
    return issubclass(kind, SEQUENCES) or not (_protocols.has_protocol(item) or _registry.find(item))


def _too_deep() -> UnsupportedArrayError:
    return UnsupportedArrayError(
        f"cannot convert a list nested over {MAX_DIMS} deep. Flatten it, or check that it does not hold itself."
    )


def _deepest_level(x: Any) -> tuple[list[Any], set[type]]:
    """The items of the first level that is not all rows, and their types."""
    first = x
    for _ in range(MAX_DIMS + 1):  # first, because the levels of a list that holds itself can double for ever
        if type(first) not in _ROWS or not first:
            break
        first = first[0]
    else:
        raise _too_deep()
    while True:
        x = list(itertools.chain.from_iterable(x))
        kinds = set(map(type, x))
        if not (x and kinds <= _ROWS and all(x)):
            return x, kinds


def stack(x: Sequence[Any], rounds: bool = False, read: Callable[[Any], Any] = lambda item: item) -> NDArray:
    """The array of a nested sequence, in the items' common dtype.

    `rounds` says that the caller has asked for floats, and so for any rounding of integers. `read` gives the NumPy
    array of an item that is another kind of array, and any other item as it is.
    """
    items, kinds = x, set(map(type, x))
    if kinds <= _ROWS:
        items, kinds = _deepest_level(x)
    if not all(map(_is_plain, kinds)):  # type: ignore[arg-type]
        found: list[Any] = []

        def collect(item: Any) -> Any:
            found.append(np.asarray(item) if type(item) is bytearray else read(item))
            return found[-1]

        x = map_items(x, collect)
        items, kinds = found, set(map(type, found))
    built = _as_numpy_would(x)
    dtypes = _dtypes_of(items, kinds)
    if len(dtypes) > 1:
        built = _in_common_dtype(x, built, dtypes)
    elif OBJECT in dtypes and built.dtype != OBJECT:
        raise _opened_error()
    return _checked(x, built, items, kinds, dtypes, rounds)


def single(x: Any, rounds: bool = False) -> NDArray:
    """The array of a number or a string, which has no axes."""
    built = np.array(x)
    is_whole = built.dtype.kind in "biufc" or (built.dtype.kind == "U" and not _ends_in_zero(x))
    return built if is_whole else stack([x], rounds).reshape(())


def _as_numpy_would(x: Any) -> NDArray:
    try:
        if not _ONLY_WARNS_IF_RAGGED:
            return np.array(x)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            return np.array(x)
    except (ValueError, Warning) as error:
        raise unholdable(
            UnsupportedArrayError(
                f"cannot convert a ragged list: its rows differ in length or depth ({str(error).partition('. ')[0]}). "
                "Pad the rows to one length, or convert each of them."
            )
        ) from None
    except (OverflowError, TypeError) as error:
        raise LossyConversionError(
            f"the items of this list have no dtype in common ({error}). Cast them to one, or convert them separately."
        ) from None


def _opened_error() -> UnsupportedArrayError:
    return unholdable(
        UnsupportedArrayError(
            "cannot convert a list of containers that are neither sequences nor arrays. Use convert_tree."
        )
    )


def _dtypes_of(items: Sequence[Any], kinds: Set[type]) -> frozenset[DType]:
    fixed, varying = _sort_types(frozenset(kinds))
    if not varying:
        return fixed
    return fixed.union(map(_dtype_of, (x for x in items if type(x) in varying) if fixed else items))


@functools.lru_cache(maxsize=1024)
def _sort_types(kinds: frozenset[type]) -> tuple[frozenset[DType], frozenset[type]]:
    """The dtypes of the types that have one, and the other types."""
    dtypes = {kind: _dtype_of_type(kind) for kind in kinds}
    varying = frozenset(kind for kind, dtype in dtypes.items() if dtype is None)
    return frozenset(dtype for dtype in dtypes.values() if dtype is not None), varying


def _dtype_of_type(kind: type) -> DType | None:
    """None if each instance has its own."""
    if issubclass(kind, np.generic):
        return np.dtype(kind) if _exactness.is_number(np.dtype(kind)) else None
    if kind is np.ndarray:
        return None
    return next((dtype for base, dtype in _PYTHON_DTYPES.items() if issubclass(kind, base)), OBJECT)


def _in_common_dtype(x: Any, built: NDArray, dtypes: frozenset[DType]) -> NDArray:
    """Build it again if NumPy's promotion may have changed a value."""
    common = _exactness.common_dtype(dtypes)
    if common.kind in "SUT" or all(map(_is_standard, dtypes)):
        return built  # only NumPy has seen how long the text is, and how large Python's integers are
    if common != OBJECT:
        return built if built.dtype == common else _cast_items(x, common)
    if built.dtype.kind in "SU" and not all(dtype.kind in "SU" for dtype in dtypes):
        raise unholdable(
            UnsupportedArrayError("cannot convert a list that mixes text and numbers. Convert them separately.")
        )
    if OBJECT in dtypes and built.dtype != OBJECT:
        raise _opened_error()
    return np.array(map_items(x, lambda item: _as_objects(item) if type(item) is np.ndarray else item), object)


def _is_standard(dtype: DType) -> bool:
    return dtype.kind in "biufc" and dtype.type.__module__ == "numpy"


def _cast_items(x: Any, dtype: DType) -> NDArray:
    try:
        return np.array(x, dtype)
    except OverflowError:
        raise _too_wide() from None


def _as_objects(values: NDArray) -> Any:
    return _exactness.as_objects(values) if values.ndim else values[()]


def _too_wide() -> LossyConversionError:
    return LossyConversionError('an integer here needs more than 64 bits. Pass dtype="float64" to round it.')


def _checked(
    x: Any, built: NDArray, items: Sequence[Any], kinds: Set[type], dtypes: Set[DType], rounds: bool
) -> NDArray:
    """Look for what dtypes cannot tell: an integer that was rounded, a time out of range, a zero cut from text."""
    common = built.dtype
    if common.kind in "mM" or (common.kind in "fc" and not rounds and dtypes != {common}):
        at_risk = [dtype for dtype in dtypes if _exactness.depends_on_values(common, dtype)]
        # Arrays are checked by vector operations anyway. For single numbers, the result may show that none is large.
        if at_risk and (common.kind in "mM" or kinds == {np.ndarray} or _exactness.may_hold_rounded_integers(built)):
            _check_values(items, at_risk, common)
    elif common.kind == "O" and dtypes and all(map(_exactness.is_number, dtypes)):
        if not rounds:
            raise _too_wide()
        return _cast_items(x, np.dtype(complex if any(dtype.kind == "c" for dtype in dtypes) else float))
    elif common.kind in "SU" and kinds != {np.ndarray} and any(map(_ends_in_zero, items)):
        return np.array(x, object)  # NumPy's own strings are padded with zeros, and so lose those at the end
    return built


def _ends_in_zero(item: Any) -> bool:
    return isinstance(item, str | bytes) and len(item) > 0 and ord(item[-1:]) == 0


def _check_values(items: Sequence[Any], at_risk: Sequence[DType], common: DType) -> None:
    changed: list[Any] = [item for item in items if isinstance(item, int) and int(float(item)) != item]
    arrays = [item for item in items if isinstance(item, np.ndarray | np.generic)]
    for dtype in at_risk:
        alike = [np.asarray(each) for each in arrays if each.dtype == dtype]
        for values in [np.concatenate(alike, axis=None)] if len(alike) > _MANY else alike:
            changed.append(_exactness.first_changed(values, common))
    for value in changed:
        if value is not None:
            raise LossyConversionError(
                f"the items of this list have {common} in common, which would change {value}. "
                f"{_exactness.remedy_for(common)}."
            )
