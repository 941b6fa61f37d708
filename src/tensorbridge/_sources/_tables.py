"""Tables, whose columns must become one dtype without changing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from .._core._errors import LossyConversionError
from .._core._hooks import FastRead
from .._core._text import type_name
from .._core._view import reraise
from . import _columns, _exactness, _protocols

_NUMBERS = "biufc"
_PLAIN_IN_POLARS = {"Float32", "Float64", *(f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64))}


def fast_reader(x: Any) -> Callable[[Any], FastRead | None] | None:
    kind = type(x)
    packages = _protocols.packages_of(kind) if _protocols.type_has_protocol(kind) else ()  # type: ignore[arg-type]
    if "pandas" in packages and hasattr(kind, "isna"):
        if hasattr(kind, "columns"):
            return _read_frame
        return _read_series if hasattr(kind, "iloc") else None if hasattr(kind, "levels") else _columns.read_pandas
    if "pyarrow" in packages and hasattr(kind, "columns"):
        return lambda x: _read_table(x, x.columns, x.schema.types, _columns.arrow_has_nulls)
    if "pyarrow" in packages and hasattr(kind, "null_count"):
        return _columns.read_arrow
    if "polars" in packages and hasattr(kind, "get_columns"):
        return _read_polars
    if "polars" in packages and hasattr(kind, "null_count"):
        return _columns.read_polars
    return None


def _read_series(x: Any) -> FastRead | None:
    return ("writable", x.__array__()) if isinstance(x.dtype, np.dtype) else _columns.read_pandas(x)


def _read_frame(x: Any) -> FastRead:
    """Going through a frame's columns takes many times as long as reading it, so the values are asked first."""
    try:
        access, values = fast_read = _protocols.read_method(x.to_numpy, keeps_no_copies=True)
    except Exception as error:
        reraise(x, error)
    kind = values.dtype.kind
    if kind in "biu" or (kind in "fc" and (access != "built" or _exactness.is_small(values))):
        return fast_read
    columns = [column for _, column in x.items()]
    if any(map(_columns.pandas_has_nulls, columns)):
        raise _protocols.nulls_error(x)
    if kind == "O" and columns and all(column.dtype.kind in _NUMBERS for column in columns):
        # pandas has no common dtype for booleans and numbers, or for its nullable columns.
        arrays = [column.to_numpy(getattr(column.dtype, "numpy_dtype", None)) for column in columns]
        fast_read = "built", np.array(arrays, functools.reduce(np.promote_types, (each.dtype for each in arrays))).T
    if fast_read[1].dtype.kind in "fc":
        _check_integers(columns, x)
    return fast_read


def _read_polars(x: Any) -> FastRead:
    """The usual frame has one type of number, and needs no look at each column."""
    types = x.dtypes
    is_plain = len(set(types)) == 1 and str(types[0]) in _PLAIN_IN_POLARS
    if not is_plain or any(x.null_count().row(0)):
        return _read_table(x, x.get_columns(), types, _columns.polars_has_nulls)
    return _values_of(x)


def _values_of(x: Any) -> FastRead:
    """Arrow and polars lend their own memory only for reading, so a writable result needs no second look."""
    first = [x.__array__()]
    if first[0].flags.writeable:
        return "built", first[0]
    return _protocols.read_method(lambda: first.pop() if first else x.__array__())


def _read_table(x: Any, columns: Sequence[Any], types: Sequence[Any], has_nulls: Callable[[Any], bool]) -> FastRead:
    if any(map(has_nulls, columns)):
        raise _protocols.nulls_error(x)
    try:
        fast_read = _values_of(x)
    except Exception as error:
        _check_kinds(columns, types, x)
        reraise(x, error)
    if fast_read[1].dtype.kind not in "OV":
        _check_kinds(columns, types, x)
    if fast_read[1].dtype.kind in "fc" and not _exactness.is_small(fast_read[1]):
        _check_integers(columns, x)
    return fast_read


def _check_kinds(columns: Sequence[Any], types: Sequence[Any], table: object) -> None:
    """Dates, durations and decimals would be made plain numbers, to go with the others."""
    samples = dict(zip(types, columns, strict=True))
    if len(samples) > 1:
        kinds = {np.asarray(column[:0]).dtype.kind for column in samples.values()}
        if len(kinds) > 1 and not kinds <= set(_NUMBERS):
            raise LossyConversionError(
                f"the columns of this {type_name(table)} ({', '.join(map(str, samples))}) have no dtype in common "
                "that keeps their values. Select columns of one kind, or convert them one at a time."
            )


def _check_integers(columns: Iterable[Any], table: object) -> None:
    for column in map(np.asarray, columns):
        if column.dtype.kind in "iu" and not _exactness.is_small(column):
            _exactness.check_exact(column.tolist(), table)
