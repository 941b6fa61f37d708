"""A sparse array as its dense parts, and what a framework must say to take its own apart and put them together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

from ._errors import UnsupportedArrayError, unholdable

# The last three are COO, with an array for each axis, or a matrix with a row for each axis, or for each entry.
Format = Literal["csr", "csc", "axes", "rows", "entries"]
COMPRESSED = ("csr", "csc")


class Parts(NamedTuple):
    """The dense arrays of which a sparse one consists."""

    format: Format
    shape: tuple[int, ...]
    values: Any  # the batch axes, one for the entries, those of a block, and the array's dense axes
    indices: tuple[Any, ...]  # for CSR and CSC: the pointers, then the indices
    canonical: bool = False  # said to be sorted, with no duplicate and no padding
    rebuilt: str | None = None  # why these are in new memory, and not the array's own parts
    batch: int = 0  # the number of leading axes that every part has too
    block: tuple[int, ...] = ()  # for BSR and BSC: the shape of an entry
    unique: bool = False  # a duplicate is damage, and does not mean a sum
    fill: Any = 0  # the value where nothing is stored


class SparseAdapter(Protocol):
    """One library's sparse types. Only `densify` and `sum_duplicates` may follow an index, and get checked arrays."""

    name: str
    coo: Format
    compresses: bool = True  # it has CSR and CSC
    padding: Literal["none", "tail", "marked"] = "none"  # unused entries: after the last pointer, or also out of range
    guards_indices: bool = False  # its own operations stay inside their memory, whatever the indices
    needs_canonical_coo: bool = False
    dtypes: frozenset[str] | None = None  # None: those of its dense arrays

    def split(self, x: Any) -> Parts: ...
    def densify(self, x: Any) -> Any: ...
    def sum_duplicates(self, x: Any) -> Any: ...
    def stack(self, arrays: Sequence[Any], axis: int) -> Any: ...

    def assemble(self, parts: Parts, like: Any) -> Any:
        """Without copying. `like` is the source if that is this framework's, and otherwise None."""

    def values_of(self, x: Any) -> Any:
        """Any array with the dtype and the device of `x`, found without work."""

    def holds(self, x: Any) -> bool:
        """Whether an array that its backend owns is sparse."""
        return False

    def shape_of(self, x: Any) -> tuple[int, ...]:
        return tuple(x.shape)

    def index_dtypes(self, format: Format) -> tuple[str, ...]:
        return ("int32", "int64")


def damaged(fault: str) -> UnsupportedArrayError:
    return UnsupportedArrayError(f"cannot convert this sparse array: {fault}. Build it again from valid indices.")


def sparse_refusal(kind: str) -> UnsupportedArrayError:
    remedy = "Pass sparse=True to keep it sparse, or sparse=False to make it dense."
    return unholdable(UnsupportedArrayError(f"cannot convert {kind}: it has no dense numeric memory. {remedy}"))
