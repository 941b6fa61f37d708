"""What a table is read for, and why one cannot be read for that."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

from ..._core import _dtypes
from ..._core._dtypes import DType
from ..._core._errors import (
    BridgeError,
    LossyConversionError,
    UnsupportedArrayError,
    UnsupportedDtypeError,
    unholdable,
)
from ..._core._options import Options
from ..._core._protocol import Capabilities
from ..._core._text import type_name
from .. import _exactness, _protocols

Content = Literal[
    "numbers", "text", "dates", "durations", "zoned", "exact", "lists", "ragged", "records", "objects", "unknown"
]
_AS_SECONDS = (
    'Make numbers of them first, in a unit of your choice, as in {} / np.timedelta64(1, "s"), '
    "where t = tensorbridge.to_numpy(column)"
)
# What to call it, and the remedy.
_ADVICE: dict[Content, tuple[str, str]] = {
    "text": ("text", "Parse it first, or encode it as np.unique(column, return_inverse=True) does"),
    "dates": ("dates", _AS_SECONDS.format("(t - t.min())")),
    "durations": ("durations", _AS_SECONDS.format("t")),
    "zoned": ("dates with a time zone", "Remove the zone first, with tz_convert(None)"),
    "exact": ("numbers that are Python objects, such as decimals", 'Pass dtype="{floats}" to round them'),
    "lists": ("lists", "Convert that column by itself"),
    "records": ("structs", "Convert that column by itself"),
    "ragged": ("lists of different lengths", "Pad the rows to one length, or convert each of them"),
    "objects": ("objects that are not numbers", "Make numbers of them first"),
}


@dataclass(frozen=True, eq=False)
class Wanted:
    """What is known of the result before a table is read. The default takes whatever NumPy can hold."""

    dtype: DType | None = None  # asked for, whatever the table's own is
    holds: Collection[str] | None = None  # the names of the target's dtypes, or None for all
    row_major: bool | None = None  # None leaves the order to the library's custom
    alignment: int = 1
    in_tree: bool = False
    must_share: bool = False

    @classmethod
    def of(cls, target: Capabilities, options: Options) -> Wanted:
        needs_rows = options.order == "C" or target.layout in ("c", "c-preferred")
        row_major = True if needs_rows else False if options.order == "F" else None
        dtype = None if options.by_kind else options.dtype
        return cls(dtype, target.dtypes, row_major, target.alignment or 1, options.in_tree, options.copy is False)

    @property
    def casts_to_numbers(self) -> bool:
        return self.dtype is not None and _exactness.is_number(self.dtype)

    @property
    def takes_objects(self) -> bool:
        return self.holds is None and not self.casts_to_numbers

    @property
    def keeps_objects(self) -> bool:
        """Whether a column of Python lists is to stay one, and not be copied into a matrix."""
        return self.must_share and self.holds is None if self.dtype is None else self.dtype.kind == "O"

    @property
    def floats(self) -> str:
        """The widest that the target holds, for advice."""
        return "float64" if self.holds is None or "float64" in self.holds else "float32"

    def can_hold(self, dtype: DType, content: Content) -> bool:
        """Whether values that are no numbers can arrive as they are. The planner tries a cast that may succeed."""
        if content in ("zoned", "ragged", "objects") and self.casts_to_numbers:
            return False
        if self.holds is None or self.dtype is not None:
            return True
        return _dtypes.name_of(dtype) in self.holds and (dtype.kind in "mM" or content in ("text", "unknown"))


ANYTHING = Wanted()


class RefusalError(Exception):
    """A refusal on its way up from a column. It learns the column's name, and then whose column that is."""

    def __init__(self, kind: type[BridgeError], problem: str, remedy: str, can_be_kept: bool = False) -> None:
        self.kind, self.problem, self.remedy, self.can_be_kept = kind, problem, remedy, can_be_kept
        self.names: list[Any] = []

    def about(self, x: object) -> BridgeError:
        subject = f"its column {'.'.join(map(repr, reversed(self.names)))}" if self.names else "it"
        error = self.kind(f"cannot convert this {type_name(x)}: {subject} {self.problem}. {self.remedy}.")
        return unholdable(error) if self.can_be_kept else error


def has_nulls() -> RefusalError:
    return RefusalError(UnsupportedArrayError, _protocols.HAS_NULLS, _protocols.NULLS_REMEDY)


def is_not_numbers(content: Content, wanted: Wanted) -> RefusalError:
    name, remedy = _ADVICE[content][0], _ADVICE[content][1].format(floats=wanted.floats)
    return RefusalError(UnsupportedDtypeError, f"holds {name}, where numbers are needed", remedy, wanted.dtype is None)


def would_change(value: object, common: DType, wanted: Wanted) -> RefusalError:
    problem = f"holds {value}, which would change in {common}, the dtype that the columns have in common"
    return RefusalError(LossyConversionError, problem, _exactness.remedy_for(common, wanted.floats))
