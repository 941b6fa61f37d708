"""The one reader of tables and columns, for pandas, polars, Arrow and `datasets`.

Each library translates its dtypes into the column types of `_columns`, which are those known to be exact. Any other
dtype is read as the library's own Python objects. `_matrix` plans a table from those types alone, and fills it.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._core._dtypes import DType
from ..._core._errors import BridgeError, UnsupportedArrayError
from ..._core._facts import SourceState
from ..._core._hooks import FastRead
from ..._core._memory import is_writable
from ..._core._text import type_name
from ..._core._view import HostView, Reader, View, reraise
from .. import _protocols
from . import _arrow, _datasets, _pandas, _polars
from ._columns import ColumnType, owned
from ._wanted import ANYTHING, RefusalError, Wanted

__all__ = ["Wanted", "describe", "is_table", "reader_for"]

Read = Callable[[Any, Wanted], tuple[FastRead, str | None]]  # with the time zone that was dropped, if any
TypeOf = Callable[[Any], ColumnType]


def _column_reader(type_of: TypeOf) -> Read:
    def read(x: Any, wanted: Wanted) -> tuple[FastRead, str | None]:
        kind = type_of(x)
        return kind.read(x, wanted), kind.zone

    return read


def _refuse_query(x: Any, wanted: Wanted) -> tuple[FastRead, str | None]:
    raise UnsupportedArrayError(f"cannot convert a {type_name(x)}: it is a query. Call x.collect() first.")


@functools.lru_cache(maxsize=1024)
def _recognise(kind: type) -> tuple[Read, TypeOf | None] | None:
    """How to read instances of `kind`, and, if they are single columns, how to find the type of one."""
    packages = _protocols.packages_of(kind)
    if "polars" in packages and hasattr(kind, "collect"):
        return _refuse_query, None
    if not _protocols.type_has_protocol(kind):
        return None
    if "pandas" in packages and hasattr(kind, "isna") and not hasattr(kind, "levels"):
        is_frame = hasattr(kind, "columns")
        return (_pandas.read_frame, None) if is_frame else (_column_reader(_pandas.column_type), _pandas.column_type)
    if "pyarrow" in packages and hasattr(kind, "columns"):
        return _arrow.read_table, None
    if "pyarrow" in packages and hasattr(kind, "null_count"):
        return _column_reader(_arrow.column_type), _arrow.column_type
    if "polars" in packages and hasattr(kind, "get_columns"):
        return _polars.read_frame, None
    if "polars" in packages and hasattr(kind, "null_count"):
        return _polars.read_series, _polars.column_type
    return None


@functools.lru_cache(maxsize=1024)
def _is_dataset_column(kind: type) -> bool:
    return any(base.__name__ == "Column" and base.__module__.startswith("datasets.") for base in kind.__mro__)


def is_table(kind: type) -> bool:
    """Whether `kind` is a table or a column that `reader_for` reads."""
    return _recognise(kind) is not None or _is_dataset_column(kind)


def reader_for(kind: type, otherwise: Reader, wanted: Wanted = ANYTHING) -> Reader:
    """The reader of a table or column. `otherwise` is how `kind` would be read if it were not one."""
    found = _recognise(kind)
    if found is None:
        return _dataset_reader(otherwise, wanted)
    read = found[0]

    def fast(x: Any) -> FastRead | None:
        values, zone = _read(read, x, wanted, x)
        return None if zone else values

    return otherwise._replace(fast=fast, full=lambda x: _view(otherwise, x, *_read(read, x, wanted, x)))


def _dataset_reader(as_list: Reader, wanted: Wanted) -> Reader:
    read = _column_reader(_arrow.column_type)

    def full(x: Any) -> View:
        column = _stored_column(x)
        if column is None:
            return as_list.open(x)
        (access, values), zone = _read(read, column, wanted, x)
        # As from any other sequence, the result is the caller's own, and not a view of a file.
        return _view(as_list, x, owned(access, values), zone)

    return as_list._replace(fast=None, full=full)


def _stored_column(x: Any) -> Any:
    try:
        return _datasets.arrow_column(x)
    except Exception as error:
        reraise(x, error)


def _read(read: Read, table: Any, wanted: Wanted, origin: object) -> tuple[FastRead, str | None]:
    try:
        return read(table, wanted)
    except RefusalError as refusal:
        raise refusal.about(origin) from refusal.__cause__
    except Exception as error:
        reraise(origin, error)


def _view(reader: Reader, x: object, read: FastRead, zone: str | None) -> View:
    access, values = read
    state = reader.states[access][not is_writable(values)]
    return HostView(reader.backend, values, values, _without_zone(state, type_name(x), zone) if zone else state)


@functools.lru_cache(maxsize=256)
def _without_zone(state: SourceState, name: str, zone: str) -> SourceState:
    loss = (
        f"the time zone of this {name} ({zone}) is dropped, and its times arrive in UTC. Remove the zone first, "
        "with dt.replace_time_zone(None) or a cast to a timestamp without one, to say that it is meant."
    )
    return dataclasses.replace(state, loss=loss)


def describe(x: Any) -> tuple[tuple[int, ...], DType] | None:
    """The shape and dtype of a table or column, or None for anything else. Only lists are read, for their length."""
    kind: Any = type(x)
    column = _stored_column(x) if _is_dataset_column(kind) else x
    found = _recognise(type(column))  # type: ignore[arg-type]
    if found is None:
        return None
    read, type_of = found
    if read is _refuse_query:
        _refuse_query(x, ANYTHING)
    if type_of is not None and not type_of(column).is_regular:
        try:
            values = _read(read, column, ANYTHING, x)[0][1]
        except BridgeError:  # lists with nulls have no one length
            return (len(column),), np.dtype(object)
        return values.shape, values.dtype
    no_rows = _read(read, getattr(column, "iloc", column)[:0], ANYTHING, x)[0][1]
    return (len(column), *no_rows.shape[1:]), no_rows.dtype
