"""The columns of a table, or the fields of a struct, side by side in one dtype."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._core import _copy, _dtypes, _memory
from ..._core._dtypes import DType, NDArray
from ..._core._errors import UnsupportedDtypeError
from ..._core._hooks import FastRead
from .. import _exactness, _objects
from .._exactness import OBJECT
from . import _wanted
from ._columns import ColumnType, HasNulls, Values, built, vector_of
from ._wanted import Content, RefusalError, Wanted

FEW_ROWS = 2048  # up to here, a call for each column costs more than copying it
# Rows are copied a block at a time, which bounds what decoding a column allocates. Down the columns, a block is long
# enough for the kernel's threads. Across the rows, it stays in the cache until every column has been written to it.
_COLUMN_MAJOR_ROWS = 1 << 17
_ROW_MAJOR_BYTES = 1 << 20
_FEWEST_ROWS = 1 << 12
_MOST_BLOCKS = 256  # slicing a column can take time in proportion to its chunks
_CANNOT_BE_CAST = ("lists", "records", "dates", "durations", "zoned", "objects")


class Plan(NamedTuple):
    """What a schema alone decides."""

    dtype: DType  # the result's
    checked: frozenset[ColumnType]  # `dtype` holds only some of their values
    refused: frozenset[ColumnType]  # they stand in the way of what is wanted
    zone: str | None
    is_uniform: bool  # every column has the result's dtype
    is_promotion: bool  # they are all numbers, and `dtype` is the one that they have in common


@functools.lru_cache(maxsize=1024)
def plan_for(types: frozenset[ColumnType], wanted: Wanted) -> Plan:
    """The result's dtype, and the treatment of each type of column in a table that has these."""
    dtypes = frozenset(each.dtype for each in types)
    common = _exactness.common_dtype(dtypes)
    others = {each for each in types if each.content != "numbers"}
    zone = min((each.zone for each in types if each.zone), default=None)
    if wanted.dtype is not None and _casts_each_column(common, len(dtypes), wanted.dtype, wanted.in_tree):
        refused = {each for each in others if each.content in _CANNOT_BE_CAST and wanted.casts_to_numbers}
        return Plan(wanted.dtype, frozenset(), frozenset(refused), zone, False, False)
    refused = {each for each in others if not wanted.can_hold(common, each.content)}
    if not refused and wanted.holds is not None and wanted.dtype is None and others != types:
        refused = others  # a target that holds text does not hold it beside numbers
    checked = frozenset(each for each in types if _exactness.depends_on_values(common, each.dtype))
    return Plan(common, checked, frozenset(refused), zone, len(dtypes) == 1, bool(types) and not others)


def _casts_each_column(common: DType, count: int, asked: DType, in_tree: bool) -> bool:
    """Whether the columns go straight to the dtype that was asked for. Otherwise the planner casts the whole."""
    if asked == OBJECT:
        return count > 1
    if _dtypes.name_of(asked) not in _dtypes.NUMERIC or not asked.isnative or common.kind in "mM":
        return False
    # In a tree, the planner tells of integers that a dtype meant for the floats would round.
    return common == OBJECT or (count > 1 and not (in_tree and common.kind in "iu"))


def assemble(
    plan: Plan,
    types: Sequence[ColumnType],
    columns: Sequence[Any],
    rows: int,
    name_of: Callable[[int], Any],
    wanted: Wanted,
    row_major: bool,
    lends: bool = False,
) -> FastRead:
    """The matrix. `row_major` is the library's custom, and `lends` lets a lone column be shared."""
    index = 0
    try:
        if plan.refused:
            for index in range(len(columns)):
                types[index].refuse_nulls(columns[index])
            contents = {n: each.content_of(columns[n]) for n, each in enumerate(types) if each in plan.refused}
            index = min(contents, key=lambda n: contents[n] == "exact")  # dtype= is advised only if it suffices
            raise _wanted.is_not_numbers(contents[index], wanted)
        if lends and len(columns) == 1 and plan.is_uniform and (plan.dtype != OBJECT or isinstance(types[0], Values)):
            access, values = types[0].read(columns[0], wanted)
            return FastRead(access, values[:, None])
        row_major = row_major if wanted.row_major is None else wanted.row_major
        out = _allocate((rows, len(columns)), plan.dtype, row_major, wanted.alignment)
        step = _block_rows(out, row_major)
        for start in range(0, rows, step):
            block = out[start : start + step]
            for index, column in enumerate(columns):
                part = column if rows <= step else column[start : start + step]
                _fill(block[:, index], types[index], part, plan, wanted)
        return built(out)
    except RefusalError as refusal:
        refusal.names.append(name_of(index))
        raise


def _allocate(shape: tuple[int, int], dtype: DType, row_major: bool, alignment: int) -> NDArray:
    if alignment == 1 or dtype.kind in "OmM" or 0 in shape:
        return np.empty(shape, dtype, "C" if row_major else "F")
    return _memory.allocate(shape, dtype, None if row_major else (1, 0), alignment=alignment)


def _block_rows(out: NDArray, row_major: bool) -> int:
    rows = len(out)
    if rows <= _FEWEST_ROWS or not out.size or out.dtype == OBJECT:
        return rows or 1
    best = _ROW_MAJOR_BYTES // out.strides[0] if row_major else _COLUMN_MAJOR_ROWS
    return max(best, _FEWEST_ROWS, rows // _MOST_BLOCKS)


def _fill(out: NDArray, kind: ColumnType, column: Any, plan: Plan, wanted: Wanted) -> None:
    if plan.dtype.kind == "O":
        out[...] = kind.objects(column)
        return
    values = kind.cells(column, wanted)
    if kind in plan.checked and (value := _exactness.first_changed(values, plan.dtype)) is not None:
        raise _wanted.would_change(value, plan.dtype, wanted)
    if values.dtype == OBJECT and (fault := _objects.fault_in(values, plan.dtype)):
        raise RefusalError(*fault)
    try:
        _copy.copy_into(out, values)
    except UnsupportedDtypeError as error:
        problem = f"cannot be cast to {plan.dtype} ({error.__cause__})"
        raise RefusalError(UnsupportedDtypeError, problem, "Clean or encode its values first") from error


class Records(ColumnType):
    """A struct. By itself it is a table of its fields, and inside a table each of its rows is a dict."""

    content: Content = "records"

    def __init__(
        self,
        names: Sequence[str],
        types: Sequence[ColumnType],
        fields: Callable[[Any], Sequence[Any]],
        has_nulls: HasNulls,
    ) -> None:
        super().__init__(has_nulls)
        self.names, self.types, self.fields, self.distinct = names, types, fields, frozenset(types)
        self.zone = next((each.zone for each in types if each.zone), None)

    def read(self, column: Any, wanted: Wanted) -> FastRead:
        self.refuse_nulls(column)
        plan = plan_for(self.distinct, wanted)
        return assemble(plan, self.types, self.fields(column), len(column), self.names.__getitem__, wanted, False)

    def cells(self, column: Any, wanted: Wanted) -> NDArray:
        self.refuse_nulls(column)
        fields = [kind.objects(field) for kind, field in zip(self.types, self.fields(column), strict=True)]
        rows = ({name: field[n] for name, field in zip(self.names, fields, strict=True)} for n in range(len(column)))
        return vector_of(rows, len(column))
