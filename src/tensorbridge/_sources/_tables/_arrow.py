"""Arrow's types, arrays and tables."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._core._errors import LossyConversionError
from ..._core._hooks import FastRead
from ..._core._imports import load
from . import _columns, _matrix
from ._columns import ColumnType, Encoded, Items, Lists, Objects, Tensors, UnknownExtension, Values
from ._matrix import Records
from ._wanted import Content, RefusalError, Wanted

_NUMBERS = {"bool": "bool", "halffloat": "float16", "float": "float32", "double": "float64"}
_NUMBERS |= {name: name for sign in ("", "u") for name in (f"{sign}int{bits}" for bits in (8, 16, 32, 64))}
_DATES = {"date32[day]": "M8[D]", "date64[ms]": "M8[ms]"}
_TEXT = ("string", "large_string", "string_view", "binary", "large_binary", "binary_view", "fixed_size_binary")
_DATASET_ARRAYS = [f"datasets.features.features.Array{rank}DExtensionType" for rank in (2, 3, 4, 5)]  # nested lists
_has_nulls = operator.attrgetter("null_count")
_by_id: dict[int, ColumnType] = {}  # for numbers, whose id says everything: hashing an Arrow type prints it


def type_of(kind: Any) -> ColumnType:
    found = _by_id.get(kind.id)
    if found is not None:
        return found
    try:
        return _cached_type(kind)
    except TypeError:  # an extension that is written in Python may have no hash
        return _translate(kind)


def _translate(kind: Any) -> ColumnType:
    if hasattr(kind, "storage_type"):
        return _extension(kind)
    text = str(kind)
    family = text.replace("[", "<").replace("(", "<").partition("<")[0]
    if text in _NUMBERS:
        return _by_id.setdefault(kind.id, Values(_NUMBERS[text], _values, _has_nulls))
    if text in _DATES:
        return Values(_DATES[text], _values, _has_nulls)
    if family == "timestamp":
        return Values(f"M8[{kind.unit}]", _values, _has_nulls, zone=kind.tz)
    if family == "duration":
        return Values(f"m8[{kind.unit}]", _values, _has_nulls)
    if family in _TEXT:
        return _objects(_values, "text")
    if family.startswith("decimal"):
        return _objects(_values, "exact")
    if text == "time64[ns]":
        return _objects(_times_of_day, "objects")
    if family in ("map", "time32", "time64"):
        return _objects(_python_values, "objects")
    if family == "dictionary":
        return Encoded(type_of(kind.value_type), _each_chunk(_look_up, kind.value_type), _has_nulls, False)
    if family == "run_end_encoded":
        return Encoded(type_of(kind.value_type), _each_chunk(_expand_runs, kind.value_type), _has_nulls, False)
    if family == "fixed_size_list":
        return Lists(type_of(kind.value_type), _fixed_items(kind), _has_nulls, True)
    if family in ("list", "large_list", "list_view", "large_list_view"):
        return Lists(type_of(kind.value_type), _varying_items(kind, "view" not in family), _has_nulls, False)
    if family == "struct":
        names, types = [field.name for field in kind], [type_of(field.type) for field in kind]
        return Records(names, types, operator.methodcaller("flatten"), _has_nulls)
    return _PYTHON_VALUES


_cached_type = functools.lru_cache(maxsize=1024)(_translate)
_python_values = _columns.python_values(operator.methodcaller("to_pylist"))
_PYTHON_VALUES = Objects(_python_values, _has_nulls, _columns.is_none)


def _objects(values: Callable[[Any], FastRead], content: Content) -> Values:
    return Values(object, values, _has_nulls, content)


def _extension(kind: Any) -> ColumnType:
    """An extension is read if we know what it means, or if it has Python values of its own."""
    name, storage = kind.extension_name, kind.storage_type
    inner, unwrap = type_of(storage), _each_chunk(operator.attrgetter("storage"), storage)
    if name == "arrow.fixed_shape_tensor" and isinstance(inner, Lists):
        inner = Tensors(inner, kind.shape, kind.permutation)
    elif name == "arrow.bool8":
        inner = Values(bool, _bytes_as_booleans, _has_nulls)
    elif name not in _columns.PLAIN_EXTENSIONS and name not in _DATASET_ARRAYS:
        to_storage = "column.cast(column.type.storage_type)"
        return _PYTHON_VALUES if _has_own_values(kind) else UnknownExtension(name, _has_nulls, to_storage)
    return Encoded(inner, unwrap, _has_nulls, True)


def _has_own_values(kind: Any) -> bool:
    return kind.__arrow_ext_scalar_class__().as_py is not load("pyarrow").ExtensionScalar.as_py


def _values(column: Any) -> FastRead:
    return _columns.lent_if_read_only(column.to_numpy(zero_copy_only=False))


def _bytes_as_booleans(column: Any) -> FastRead:
    access, values = _values(column)
    return FastRead(access, values.view(bool))


def _times_of_day(column: Any) -> FastRead:
    if (_values(column.cast("int64"))[1] % 1000).any():
        problem = "holds times of day with nanoseconds, which Python's do not have"
        raise RefusalError(LossyConversionError, problem, "Cast it to int64 first, which counts them")
    return _python_values(column)


def _chunks(column: Any) -> Sequence[Any]:
    return getattr(column, "chunks", (column,))


def _each_chunk(change: Callable[[Any], Any], result_type: Any) -> Callable[[Any], Any]:
    def changed(column: Any) -> Any:
        parts = list(map(change, _chunks(column)))
        return parts[0] if len(parts) == 1 else load("pyarrow").chunked_array(parts, result_type)

    return changed


def _take(values: Any, indices: Any) -> Any:
    try:
        return values.take(indices)
    except NotImplementedError:  # Arrow's kernel lacks some types, such as views of text
        parts = [values.slice(n, 1) for n in indices.to_pylist()]
        return load("pyarrow").concat_arrays(parts or [values.slice(0, 0)])


def _look_up(chunk: Any) -> Any:
    return _take(chunk.dictionary, chunk.indices)


def _expand_runs(chunk: Any) -> Any:
    first, count = chunk.find_physical_offset(), chunk.find_physical_length()
    ends = np.minimum(chunk.run_ends.to_numpy()[first : first + count].astype(np.int64) - chunk.offset, len(chunk))
    indices = np.repeat(np.arange(first, first + count), np.diff(ends, prepend=0))
    return _take(chunk.values, load("pyarrow").array(indices))


def _fixed_items(kind: Any) -> Callable[[Any], Items]:
    size = kind.list_size
    items = _each_chunk(lambda chunk: chunk.values.slice(chunk.offset * size, len(chunk) * size), kind.value_type)
    return lambda column: Items(items(column), size, True)


def _items_in_order(chunk: Any) -> Any:
    if not len(chunk):
        return chunk.values.slice(0, 0)
    offsets = chunk.offsets.to_numpy()
    return chunk.values.slice(offsets[0], offsets[-1] - offsets[0])


def _viewed_items(chunk: Any) -> Any:
    """The rows of a list view lie anywhere. Its own `flatten` fails for some types of item."""
    starts, sizes = (each.to_numpy().astype(np.int64) for each in (chunk.offsets, chunk.sizes))
    indices = np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())
    return _take(chunk.values, load("pyarrow").array(indices))


def _varying_items(kind: Any, is_view: bool) -> Callable[[Any], Items]:
    items = _each_chunk(_items_in_order if is_view else _viewed_items, kind.value_type)
    lengths = _each_chunk(operator.methodcaller("value_lengths"), "int64" if str(kind).startswith("large") else "int32")
    return lambda column: Items(items(column), _values(lengths(column))[1], is_view)


def column_type(x: Any) -> ColumnType:
    return type_of(x.type)


def read_table(x: Any, wanted: Wanted) -> tuple[FastRead, str | None]:
    columns = x.columns
    types = [type_of(column.type) for column in columns]
    plan = _matrix.plan_for(frozenset(types), wanted)
    return _matrix.assemble(plan, types, columns, x.num_rows, lambda n: x.column_names[n], wanted, True), plan.zone
