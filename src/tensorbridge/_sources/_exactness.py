"""One dtype for the columns of a table or the items of a list, in which no value changes."""

from __future__ import annotations

import functools
import math

import numpy as np

from .._core import _dtypes
from .._core._dtypes import DType, NDArray

OBJECT = np.dtype(object)
_EXACT_INTEGERS = 2**53  # float64 holds every integer up to here
_FEW = 64  # values, which Python goes through before NumPy has started
_FLOATS = tuple(map(np.dtype, ("float16", "float32", "float64", "complex64", "complex128", "longdouble")))
_MONTHS = frozenset({"Y", "M"})


def is_number(dtype: DType) -> bool:
    return bool(_dtypes.kind_of(dtype))


@functools.lru_cache(maxsize=256)
def common_dtype(dtypes: frozenset[DType]) -> DType:
    """A dtype that holds each of `dtypes`, or `object` if they are not of one kind.

    NumPy's promotion is only a proposal: it puts int8 in float8, and a duration among dates. Where
    `depends_on_values`, the answer holds only for values that `first_changed` passes.
    """
    if len(dtypes) <= 1:
        return next(iter(dtypes), np.dtype(float))
    ordered, kinds = sorted(map(_dtypes.native, dtypes), key=str), {dtype.kind for dtype in dtypes}
    try:
        proposed = np.result_type(*ordered)
    except (TypeError, OverflowError):
        proposed = OBJECT
    if all(map(is_number, ordered)):
        candidates = (proposed, *_FLOATS) if is_number(proposed) else _FLOATS
        return next((wide for wide in candidates if all(_holds(wide, each) for each in ordered)), OBJECT)
    if kinds == {"M"} and proposed == "M8[W]" and any(np.datetime_data(each)[0] in _MONTHS for each in ordered):
        return np.dtype("M8[D]")  # a month does not start with a week
    return proposed if kinds in ({"M"}, {"m"}, {"S"}) or kinds <= {"U", "T"} else OBJECT


def _holds(wide: DType, narrow: DType) -> bool:
    if narrow.kind in "iu" and narrow.itemsize == 8 and wide.kind in "fc":
        return np.finfo(wide).nmant >= 52
    return wide == narrow or _dtypes.holds_exactly(wide, narrow)


def depends_on_values(common: DType, dtype: DType) -> bool:
    """Whether `common` holds only some values of `dtype`: floats round wide integers, and fine units end early."""
    if common.kind in "mM":
        return dtype != common
    return common.kind in "fc" and dtype.kind in "iu" and dtype.itemsize == 8


def first_changed(values: NDArray, common: DType) -> NDArray | None:
    """The first of `values` that a cast to `common` would change, for dtypes where that `depends_on_values`."""
    if not values.size:
        return None
    if common.kind in "mM":
        changed = _leave_range(values, common)
    elif is_small(values):
        return None
    else:
        cast = values.astype(common).real
        fits = cast < np.iinfo(values.dtype).max + 1.0  # the largest ones round up, and casting those back is undefined
        changed = np.where(fits, cast, 0).astype(values.dtype) != values
    return values[changed].flat[0] if changed.any() else None


def _leave_range(times: NDArray, common: DType) -> NDArray:
    try:
        return (times.astype(common).astype(times.dtype) != times) & ~np.isnat(times)
    except OverflowError:  # newer NumPy raises where older wraps around
        counts = np.where(np.isnat(times), 0, np.abs(times.astype(np.int64)))
        return counts == counts.max()


def is_small(values: NDArray) -> bool:
    """True only if there is no NaN, and no value so large that it may be a rounded integer."""
    values = values.real
    if values.size <= _FEW:
        return sum(map(abs, values.ravel().tolist())) < _EXACT_INTEGERS
    return float(values.min()) > -_EXACT_INTEGERS and float(values.max()) < _EXACT_INTEGERS


def may_hold_rounded_integers(floats: NDArray) -> bool:
    """Unlike `is_small`, it is not put off by an infinity or a NaN."""
    if floats.size <= _FEW and is_small(floats):
        return False
    sizes = np.abs(floats.real)
    return bool(((sizes >= float(_EXACT_INTEGERS)) & (sizes < math.inf)).any())


def remedy_for(common: DType, floats: str = "float64") -> str:
    """What to do about a value that `first_changed` found. `floats` is the target's widest."""
    if common.kind in "mM":
        return "Give the times one unit that reaches them all, or convert them separately"
    return f'Pass dtype="{common if common.kind == "c" else floats}" to round it, or convert the integers separately'


def as_objects(values: NDArray) -> NDArray:
    """The values as Python objects. Times that `datetime` cannot hold stay NumPy's, where `astype` gives integers."""
    objects = values.astype(object, copy=False)
    if values.dtype.kind in "mM" and not {int, type(None)}.isdisjoint(map(type, objects.flat)):
        return np.fromiter(values.flat, object, values.size).reshape(values.shape)
    return objects
