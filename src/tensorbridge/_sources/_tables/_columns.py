"""The types of column that we can read exactly. Each library translates its dtypes into these."""

from __future__ import annotations

import abc
import decimal
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ..._core import _dtypes
from ..._core._dtypes import DType, NDArray
from ..._core._errors import BridgeError, LossyConversionError, UnsupportedDtypeError
from ..._core._hooks import FastRead
from .. import _exactness, _nested
from .._exactness import OBJECT
from . import _wanted
from ._wanted import ANYTHING, Content, RefusalError, Wanted

HasNulls = Callable[[Any], Any]
PLAIN_EXTENSIONS = ("arrow.uuid", "arrow.json")  # they mean what their storage does
_AS_OBJECTS = Wanted(OBJECT)
_ROWS = (list, tuple, np.ndarray)
_TIMES: dict[str, Content] = {"M": "dates", "m": "durations"}


class ColumnType(abc.ABC):
    """How to read the columns of one dtype of one library. It is hashed by identity, so equal ones are shared."""

    dtype: DType = OBJECT  # of one row, as a cell of a table
    content: Content
    zone: str | None = None  # a time zone, at any depth, which reading drops
    is_regular = True  # the result's dtype and the shape of a row do not depend on the values

    def __init__(self, has_nulls: HasNulls) -> None:
        self.has_nulls = has_nulls  # at its own level only: deeper ones are met on the way down

    @abc.abstractmethod
    def read(self, column: Any, wanted: Wanted) -> FastRead:
        """The column by itself, as an array whose first axis is its rows."""

    def cells(self, column: Any, wanted: Wanted) -> NDArray:
        """The column as a part of a table: a vector, to be read at once."""
        return self.read(column, wanted)[1]

    def objects(self, column: Any) -> NDArray:
        """A vector with one Python object for each row."""
        return _exactness.as_objects(self.cells(column, ANYTHING))

    def content_of(self, column: Any) -> Content:
        """What to tell someone who needs numbers."""
        return self.content

    def refuse_nulls(self, column: Any) -> None:
        if self.has_nulls(column):
            raise _wanted.has_nulls()


def lent_if_read_only(values: NDArray) -> FastRead:
    """Arrow and polars lend their own memory only for reading, so what is writable was built."""
    return FastRead("readonly" if not values.flags.writeable else "built" if values.size else "writable", values)


def built(values: NDArray) -> FastRead:
    return FastRead("built", values)


def owned(access: str, values: NDArray) -> FastRead:
    """For values that may lie in a temporary of the library's, and so can be called neither shared nor ours."""
    if not values.size:
        return FastRead("writable", values.copy())
    return built(values if access == "built" else values.copy())


def vector_of(items: Any, count: int) -> NDArray:
    """Unlike `np.array`, it does not look inside the items."""
    return np.fromiter(items, object, count)


class Values(ColumnType):
    """One value to a row, which the library hands over in `dtype`."""

    def __init__(
        self,
        dtype: Any,
        values: Callable[[Any], FastRead],
        has_nulls: HasNulls,
        content: Content | None = None,
        zone: str | None = None,
        objects: Callable[[Any], NDArray] | None = None,
    ) -> None:
        super().__init__(has_nulls)
        self.dtype, self.values, self.zone, self._objects = np.dtype(dtype), values, zone, objects
        self.content = content or _TIMES.get(self.dtype.kind, "numbers")

    def read(self, column: Any, wanted: Wanted) -> FastRead:
        if self.has_nulls(column):
            raise _wanted.has_nulls()
        if self.content != "numbers" and not wanted.can_hold(self.dtype, self.content):
            raise _wanted.is_not_numbers(self.content, wanted)
        return self.values(column)

    def objects(self, column: Any) -> NDArray:
        if self._objects is None:
            return super().objects(column)
        self.refuse_nulls(column)
        return self._objects(column)


class Objects(ColumnType):
    """The library's own Python values, which are exact whatever its dtype. Lists of numbers among them are stacked."""

    content: Content = "unknown"
    is_regular = False

    def __init__(
        self, values: Callable[[Any], FastRead], has_nulls: HasNulls, missing: Callable[[NDArray], NDArray]
    ) -> None:
        super().__init__(has_nulls)
        self.values, self.missing = values, missing  # the second marks the objects that stand for a null

    def read(self, column: Any, wanted: Wanted) -> FastRead:
        self.refuse_nulls(column)
        read = self.values(column)
        values = read[1]
        if values.dtype != OBJECT or wanted.keeps_objects:
            return read
        if (matrix := _stacked(values, wanted)) is not None:
            return built(matrix)
        if not wanted.takes_objects:
            self._refuse_missing(values, wanted)
            content = _content_of(values)
            if not wanted.can_hold(OBJECT, content):
                raise _wanted.is_not_numbers(content, wanted)
        return read

    def cells(self, column: Any, wanted: Wanted) -> NDArray:
        self.refuse_nulls(column)
        values = self.values(column)[1]
        if values.ndim > 1:
            values = vector_of(values, len(values))
        if wanted.casts_to_numbers:
            self._refuse_missing(values, wanted)
            if (content := self.content_of(column)) in ("lists", "objects"):
                raise _wanted.is_not_numbers(content, wanted)
        return values

    def content_of(self, column: Any) -> Content:
        values = self.values(column)[1]
        return "lists" if len(values) and isinstance(values[0], _ROWS) else _content_of(values)

    def _refuse_missing(self, values: NDArray, wanted: Wanted) -> None:
        """A cast would make NaN or False of None. A NaN that stays a float is a value."""
        keeps_nan = wanted.dtype is None or _dtypes.is_inexact(wanted.dtype)
        if any(not (keeps_nan and isinstance(item, float)) for item in values[self.missing(values)]):
            raise _wanted.has_nulls()


def _stacked(values: NDArray, wanted: Wanted) -> NDArray | None:
    """None unless the objects are lists of numbers, all of one shape."""
    if values.ndim != 1 or not len(values) or type(values[0]) not in _ROWS:
        return None
    try:
        matrix = _nested.stack(values.tolist(), wanted.dtype is not None and _dtypes.is_inexact(wanted.dtype))
    except BridgeError as error:
        if isinstance(error, LossyConversionError) and not wanted.takes_objects:
            raise
        return None
    return matrix if _exactness.is_number(matrix.dtype) else None


def _content_of(values: NDArray) -> Content:
    kinds = set(map(type, values.flat))
    if all(issubclass(kind, numbers.Number | decimal.Decimal | np.bool_ | str | bytes) for kind in kinds):
        return "text" if not kinds or any(issubclass(kind, str | bytes) for kind in kinds) else "exact"
    if all(issubclass(kind, _ROWS) for kind in kinds):
        shapes = {row.shape if isinstance(row, np.ndarray) else (len(row),) for row in values.flat}
        return "ragged" if len(shapes) > 1 else "objects"
    return "exact" if all(hasattr(kind, "__float__") for kind in kinds) else "objects"


class Encoded(ColumnType):
    """A dictionary, runs or an extension, which `decode` makes a column of another type."""

    def __init__(self, inner: ColumnType, decode: Callable[[Any], Any], has_nulls: HasNulls, is_view: bool) -> None:
        super().__init__(has_nulls)
        self.inner, self.decode, self.is_view = inner, decode, is_view
        self.dtype, self.content, self.zone, self.is_regular = inner.dtype, inner.content, inner.zone, inner.is_regular

    def read(self, column: Any, wanted: Wanted) -> FastRead:
        read = self.inner.read(self._decoded(column), wanted)
        return read if self.is_view else owned(*read)

    def cells(self, column: Any, wanted: Wanted) -> NDArray:
        return self.inner.cells(self._decoded(column), wanted)

    def objects(self, column: Any) -> NDArray:
        return self.inner.objects(self._decoded(column))

    def content_of(self, column: Any) -> Content:
        return self.inner.content_of(self._decoded(column))

    def _decoded(self, column: Any) -> Any:
        self.refuse_nulls(column)
        return self.decode(column)


class UnknownExtension(ColumnType):
    """An extension whose storage may not be its meaning: a period is stored as a count, without its frequency."""

    content: Content = "objects"
    is_regular = False

    def __init__(self, name: str, has_nulls: HasNulls, to_storage: str) -> None:
        super().__init__(has_nulls)
        self.name, self.to_storage = name, to_storage

    def read(self, column: Any, wanted: Wanted) -> NoReturn:
        problem = f"has the extension type {self.name!r}, whose meaning is not known to us"
        remedy = f"If what it stores is what you want, take that first, with {self.to_storage}"
        raise RefusalError(UnsupportedDtypeError, problem, remedy, can_be_kept=True)

    def content_of(self, column: Any) -> NoReturn:
        self.read(column, ANYTHING)


class Items(NamedTuple):
    """A column of lists, taken apart."""

    column: Any  # the items of all the rows, end to end
    lengths: NDArray | int  # of each row, or of every row
    is_view: bool  # `column` lies in the source's own memory


class Lists(ColumnType):
    """A list to a row. Lists of one length gain an axis, and others stay a vector of arrays."""

    content: Content = "lists"

    def __init__(self, item: ColumnType, split: Callable[[Any], Items], has_nulls: HasNulls, is_fixed: bool) -> None:
        super().__init__(has_nulls)
        self.item, self.split, self.zone, self.is_regular = item, split, item.zone, is_fixed and item.is_regular

    def read(self, column: Any, wanted: Wanted) -> FastRead:
        self.refuse_nulls(column)
        items, lengths, is_view = self.split(column)
        if not isinstance(lengths, int):
            length = int(lengths[0]) if len(lengths) else 0
            if (lengths != length).any():
                return self._ragged(items, lengths, wanted)
            lengths = length
        access, values = self.item.read(items, wanted)
        values = self._shaped(values.reshape(len(column), lengths, *values.shape[1:]))
        return FastRead(access, values) if is_view else owned(access, values)

    def cells(self, column: Any, wanted: Wanted) -> NDArray:
        try:
            access, rows = self.read(column, ANYTHING)
        except RefusalError as refusal:
            if refusal.kind is not LossyConversionError:
                raise
            access, rows = self.read(column, _AS_OBJECTS)  # structs whose fields share no dtype
        return rows if rows.ndim == 1 else vector_of(owned(access, rows)[1], len(rows))

    def _shaped(self, rows: NDArray) -> NDArray:
        return rows

    def _ragged(self, items: Any, lengths: NDArray, wanted: Wanted) -> FastRead:
        if not wanted.takes_objects:
            self.item.refuse_nulls(items)
            raise _wanted.is_not_numbers("ragged", wanted)
        values = owned(*self.item.read(items, wanted))[1]
        return built(vector_of(np.split(values, np.cumsum(lengths[:-1], dtype=np.int64)), len(lengths)))


class Tensors(Lists):
    """Lists of a fixed size that hold a tensor of `shape`, whose axes are to be read in the order `axes`."""

    def __init__(self, storage: Lists, shape: Sequence[int], axes: Sequence[int] | None) -> None:
        super().__init__(storage.item, storage.split, storage.has_nulls, True)
        self.shape, self.axes = shape, axes or range(len(shape))

    def _shaped(self, rows: NDArray) -> NDArray:
        tensors = rows.reshape(len(rows), *self.shape, *rows.shape[2:])
        return tensors.transpose(0, *(axis + 1 for axis in self.axes), *range(len(self.shape) + 1, tensors.ndim))


def is_none(values: NDArray) -> NDArray:
    return np.fromiter((item is None for item in values), bool, len(values))


def python_values(items: Callable[[Any], list[Any]]) -> Callable[[Any], FastRead]:
    """For a dtype that only the library's own `items(column)` can read."""

    def values(column: Any) -> FastRead:
        objects = vector_of(items(column), len(column))
        if is_none(objects).any():  # a union, say, does not count its nulls
            raise _wanted.has_nulls()
        return built(objects)

    return values
