"""pandas' dtypes, series, indexes, arrays and frames."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..._core._dtypes import DType, NDArray
from ..._core._hooks import FastRead
from ..._core._imports import load
from .. import _exactness, _protocols
from .._exactness import OBJECT
from . import _arrow, _columns, _matrix
from ._columns import ColumnType, Encoded, Objects, Values
from ._matrix import Plan
from ._wanted import ANYTHING, Wanted

# A column is a Series, an Index, one of pandas' arrays, or a NumPy array from inside a frame.


def _array_of(column: Any) -> Any:
    return getattr(column, "array", column)


def _never(column: Any) -> bool:
    """In a NumPy column, NaN and NaT are values. In any other, a missing entry is a null."""
    return False


def _has_nulls(column: Any) -> bool:
    return _array_of(column).isna().any()


def _missing(values: NDArray) -> NDArray:
    return load("pandas").isna(values)


def _lent(column: Any) -> FastRead:
    return FastRead("writable", column.__array__())


def _by_protocol(column: Any) -> FastRead:
    return _protocols.read_method(column.__array__)


def _as_objects(column: Any) -> FastRead:
    return _protocols.read_method(lambda: column.__array__(OBJECT), keeps_no_copies=True)


def _timestamps(column: Any) -> NDArray:
    """pandas' own scalars, which keep nanoseconds."""
    return np.asarray(load("pandas").array(column).astype(object))


_NUMPY_OBJECTS = Objects(_lent, _never, _missing)
_EXTENSION = Objects(_by_protocol, _has_nulls, _missing)
_TEXT = Values(object, _as_objects, _has_nulls, "text")
_ZONED = Values(object, _as_objects, _has_nulls, "zoned")  # each Timestamp keeps the zone


def type_of(dtype: Any) -> ColumnType:
    if isinstance(dtype, np.dtype):
        return _numpy_type(dtype)
    if hasattr(dtype, "pyarrow_dtype"):
        kind = dtype.pyarrow_dtype
        return _ZONED if getattr(kind, "tz", None) else _arrow_type(_arrow.type_of(kind))
    plain = getattr(dtype, "numpy_dtype", None)
    if plain is not None:
        return _nullable_type(plain) if plain.kind in "biufc" else _EXTENSION
    if hasattr(dtype, "categories"):
        return _categorical_type(type_of(dtype.categories.dtype))
    if hasattr(dtype, "fill_value") and dtype.subtype.kind in "biufcmM":
        return _sparse_type(dtype.subtype)
    return _TEXT if dtype.type is str else _ZONED if getattr(dtype, "tz", None) else _EXTENSION


@functools.lru_cache(maxsize=256)
def _numpy_type(dtype: DType) -> ColumnType:
    if dtype.kind in "mM":
        return Values(dtype, _lent, _never, objects=_timestamps)
    return Values(dtype, _lent, _never) if _exactness.is_number(dtype) else _NUMPY_OBJECTS


@functools.lru_cache(maxsize=256)
def _nullable_type(dtype: DType) -> ColumnType:
    return Values(dtype, lambda column: FastRead("writable", column.__array__(dtype)), _has_nulls)


@functools.lru_cache(maxsize=256)
def _sparse_type(dtype: DType) -> ColumnType:
    def values(column: Any) -> FastRead:
        return _protocols.read_method(lambda: np.asarray(column, dtype), keeps_no_copies=True)

    return Values(dtype, values, _has_nulls)


@functools.lru_cache(maxsize=256)
def _arrow_type(inner: ColumnType) -> ColumnType:
    return Encoded(inner, lambda column: _array_of(column).__arrow_array__(), _never, True)


@functools.lru_cache(maxsize=256)
def _categorical_type(inner: ColumnType) -> ColumnType:
    def decode(column: Any) -> Any:
        array = _array_of(column)
        return array.categories.take(array.codes)

    def values(column: Any) -> FastRead:
        array = _array_of(column)
        return _columns.built(inner.read(array.categories, ANYTHING)[1].take(array.codes))

    if inner.content == "numbers":
        return Values(inner.dtype, values, _has_nulls)
    return Encoded(inner, decode, _has_nulls, False)


def column_type(x: Any) -> ColumnType:
    return type_of(x.dtype)


@functools.cache
def _knows_blocks() -> bool:
    """Whether a frame's private parts are as we expect. Its `dtypes` and `items` cost many times its `to_numpy`."""
    try:
        frame = load("pandas").DataFrame({"a": [1], "b": [2.0], "c": [3]})
        dtypes = {str(block.dtype) for block in frame._mgr.blocks}
        return dtypes == {"int64", "float64"} and [x.tolist() for x in frame._iter_column_arrays()] == [[1], [2], [3]]
    except Exception:
        return False


def _dtypes_in(x: Any) -> Iterable[Any]:
    return [block.dtype for block in x._mgr.blocks] if _knows_blocks() else x.dtypes.tolist()


def _columns_of(x: Any) -> list[Any]:
    if x.shape[1] == 1:
        return [x.iloc[:, 0]]  # it may be shared, and only a Series knows whether it may be written
    if _knows_blocks():
        return list(x._iter_column_arrays())
    return [each.to_numpy() if isinstance(each.dtype, np.dtype) else each.array for _, each in x.items()]


def read_frame(x: Any, wanted: Wanted) -> tuple[FastRead, str | None]:
    dtypes = _dtypes_in(x)
    plan = _matrix.plan_for(frozenset(map(type_of, dtypes)), wanted)
    is_plain = not plan.refused and all(isinstance(dtype, np.dtype) for dtype in dtypes)
    whole = _read_whole(x, plan) if is_plain else None
    if whole is None:
        columns = _columns_of(x)
        types = list(map(column_type, columns))
        plan = _matrix.plan_for(frozenset(types), wanted)  # a type that is not cached is a new object each time
        whole = _matrix.assemble(plan, types, columns, len(x), x.columns.__getitem__, wanted, False, True)
    return whole, plan.zone


def _read_whole(x: Any, plan: Plan) -> FastRead | None:
    """pandas' own matrix of NumPy columns, if it may be a view or is quicker to make than ours."""
    if plan.is_uniform:
        return _protocols.read_method(x.to_numpy, keeps_no_copies=True)
    if plan.is_promotion and len(x) <= _matrix.FEW_ROWS:
        values = x.to_numpy(plan.dtype)
        if not plan.checked or _exactness.is_small(values):
            return _columns.built(values)
    return None
