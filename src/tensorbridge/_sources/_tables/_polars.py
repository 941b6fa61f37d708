"""polars' dtypes, series and frames."""

from __future__ import annotations

import functools
import operator
from typing import Any

from ..._core._dtypes import NDArray
from ..._core._errors import LossyConversionError
from ..._core._hooks import FastRead
from .. import _exactness
from . import _columns, _matrix
from ._columns import ColumnType, Encoded, Items, Lists, Objects, UnknownExtension, Values
from ._matrix import Plan, Records
from ._wanted import RefusalError, Wanted

_has_nulls = operator.methodcaller("null_count")
_python_values = _columns.python_values(operator.methodcaller("to_list"))


def _values(column: Any) -> FastRead:
    return _columns.lent_if_read_only(column.to_numpy())


def _times_of_day(column: Any) -> FastRead:
    if (column.to_physical().to_numpy() % 1000).any():
        problem = "holds times of day with nanoseconds, which Python's do not have"
        raise RefusalError(LossyConversionError, problem, "Cast it to Int64 first, which counts them")
    return _python_values(column)


_NUMBERS = [f"{kind}{bits}" for kind in ("Int", "UInt", "Float") for bits in (8, 16, 32, 64)]
_STRING = Values(object, _values, _has_nulls, "text")
_PYTHON_VALUES = Objects(_python_values, _has_nulls, _columns.is_none)
# Those whose class says all that matters.
_BY_NAME: dict[str, ColumnType] = {
    **{name: Values(name.lower(), _values, _has_nulls) for name in _NUMBERS if name != "Float8"},
    **dict.fromkeys(("Binary", "Categorical", "Enum"), Values(object, _values, _has_nulls, "text")),
    **dict.fromkeys(("Decimal", "Int128", "UInt128"), Values(object, _python_values, _has_nulls, "exact")),
    "String": _STRING,
    "Boolean": Values(bool, _values, _has_nulls),
    "Date": Values("M8[D]", _values, _has_nulls),
    "Time": Values(object, _times_of_day, _has_nulls, "objects"),
    "Null": Values("float32", _values, len),
    "Object": _PYTHON_VALUES,
}


def type_of(dtype: Any) -> ColumnType:
    return _BY_NAME.get(type(dtype).__name__) or _translate(dtype)


@functools.lru_cache(maxsize=1024)
def _translate(dtype: Any) -> ColumnType:
    name = dtype.base_type().__name__
    if name in _BY_NAME:  # older polars gives some dtypes as classes
        return _BY_NAME[name]
    if name == "Datetime":
        return Values(f"M8[{dtype.time_unit}]", _values, _has_nulls, zone=dtype.time_zone)
    if name == "Duration":
        return Values(f"m8[{dtype.time_unit}]", _values, _has_nulls)
    if name == "Array":
        return _Arrays(type_of(dtype.inner), dtype.size)
    if name == "List":
        return Lists(type_of(dtype.inner), _varying_items, _has_nulls, False)
    if name == "Struct":
        names, types = [field.name for field in dtype.fields], [type_of(field.dtype) for field in dtype.fields]
        return Records(names, types, lambda column: column.struct.unnest().get_columns(), _has_nulls)
    if hasattr(dtype, "ext_storage"):
        if dtype.ext_name() not in _columns.PLAIN_EXTENSIONS:
            return UnknownExtension(dtype.ext_name(), _has_nulls, "column.ext.storage()")
        return Encoded(type_of(dtype.ext_storage()), lambda column: column.ext.storage(), _has_nulls, True)
    return _PYTHON_VALUES


class _Arrays(Lists):
    """Lists of a fixed size. If polars can give a view, no level has a null, and they need not be taken apart."""

    def __init__(self, item: ColumnType, size: int) -> None:
        is_flat = isinstance(item, Values) and item.content == "numbers"
        super().__init__(item, functools.partial(_fixed_items, size, is_flat), _has_nulls, True)
        self.may_be_viewed: bool = size > 0 and (
            item.may_be_viewed if isinstance(item, _Arrays) else is_flat and item.dtype.kind != "b"
        )

    def read(self, column: Any, wanted: Wanted) -> FastRead:
        view = _view_of(column) if self.may_be_viewed and len(column) else None
        return super().read(column, wanted) if view is None else _columns.lent_if_read_only(view)


def _view_of(x: Any) -> NDArray | None:
    """None if polars would have to copy, as it does for nulls."""
    try:
        return x.to_numpy(allow_copy=False)
    except RuntimeError:
        return None


def _fixed_items(size: int, is_flat: bool, column: Any) -> Items:
    if not (size and len(column)):
        return Items(_no_items(column), size, True)
    # Reshaping skips the query engine, but also any level between the rows and the numbers.
    return Items(column.reshape((-1,)) if is_flat else column.arr.explode(), size, column.n_chunks() == 1)


def _varying_items(column: Any) -> Items:
    lengths = column.list.len().to_numpy()
    rows = column if lengths.all() else column.filter(lengths > 0)  # an empty row may explode to a null
    return Items(rows.list.explode() if len(rows) else _no_items(column), lengths, False)


def _no_items(column: Any) -> Any:
    return type(column)(dtype=column.dtype.inner)


def column_type(x: Any) -> ColumnType:
    return type_of(x.dtype)


def read_series(x: Any, wanted: Wanted) -> tuple[FastRead, str | None]:
    kind = type_of(x.dtype)
    read = kind.read(x, wanted)
    if kind is _STRING and wanted.dtype is None:
        text = read[1].astype(str)  # as np.asarray gives it, unless that would cut zeros from the end
        return _columns.built(text) if (text.astype(object) == read[1]).all() else read, None
    return read, kind.zone


def read_frame(x: Any, wanted: Wanted) -> tuple[FastRead, str | None]:
    types = list(map(type_of, x.dtypes))
    plan, rows = _matrix.plan_for(frozenset(types), wanted), x.height
    whole = _read_whole(x, plan, rows) if not plan.refused and plan.dtype.kind != "O" else None
    if whole is None:
        whole = _matrix.assemble(plan, types, x.get_columns(), rows, lambda n: x.columns[n], wanted, False, True)
    return whole, plan.zone


def _read_whole(x: Any, plan: Plan, rows: int) -> FastRead | None:
    """polars' own matrix, if it is a view or quicker to make than ours, and is sure to be the same."""
    if plan.is_promotion and 0 < rows <= _matrix.FEW_ROWS:
        values = x.to_numpy()
        # A null makes floats of integers, objects of booleans, and NaN among floats.
        if values.dtype == plan.dtype and (
            plan.dtype.kind != "f" or not values.flags.writeable or _exactness.is_small(values)
        ):
            return _columns.lent_if_read_only(values)
    elif plan.is_uniform and rows and x.width > 1:
        view = _view_of(x)
        return _columns.lent_if_read_only(view) if view is not None and view.dtype == plan.dtype else None
    return None
