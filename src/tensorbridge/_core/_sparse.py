"""A sparse array as its dense parts, and what a framework must say to take its own apart and put them together."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from ._errors import UnsupportedArrayError, unholdable

# The last three are COO, whose coordinates are an array for each axis, or a matrix with a row for each axis,
# or a matrix with a row for each entry.
Format = Literal["csr", "csc", "axes", "rows", "entries"]
COMPRESSED = ("csr", "csc")


class Parts(NamedTuple):
    """The dense arrays of which a sparse one consists."""

    format: Format
    shape: tuple[int, ...]
    values: Any  # with further axes if the last axes of the array are dense
    indices: tuple[Any, ...]  # for CSR and CSC: the pointers, then the indices
    canonical: bool = False  # sorted, with no duplicate and no padding
    rebuilt: str | None = None  # why these are not the array's own parts


class SparseAdapter(abc.ABC):
    """One library's sparse types: how to take an array apart, and put one together."""

    name: str
    coo: Format
    compresses = True  # it has CSR and CSC
    pads = False  # an index past the end marks an unused entry
    needs_canonical_coo = False
    dtypes: frozenset[str] | None = None  # None: those of its dense arrays

    def holds(self, x: Any) -> bool:
        """Whether an array that its backend owns is sparse."""
        return False

    @abc.abstractmethod
    def split(self, x: Any) -> Parts: ...

    @abc.abstractmethod
    def assemble(self, parts: Parts, like: Any) -> Any:
        """Without copying. `like` is the source if that is this framework's, and otherwise None."""

    @abc.abstractmethod
    def densify(self, x: Any) -> Any:
        """A new dense array, in which duplicates are summed."""

    @abc.abstractmethod
    def stack(self, arrays: Sequence[Any], axis: int) -> Any: ...

    @abc.abstractmethod
    def values_of(self, x: Any) -> Any:
        """Any array with the dtype and the device of `x`, found without work."""

    def shape_of(self, x: Any) -> tuple[int, ...]:
        return tuple(x.shape)

    def index_dtypes(self, format: Format) -> tuple[str, ...]:
        return ("int32", "int64")


def sparse_refusal(kind: str) -> UnsupportedArrayError:
    return unholdable(
        UnsupportedArrayError(
            f"cannot convert {kind}: it has no dense numeric memory. "
            "Pass sparse=True to keep it sparse, or sparse=False to make it dense."
        )
    )
