"""Recognising sparse arrays. SciPy's and CuPy's are no backend's own, and have no array protocol."""

from __future__ import annotations

import array
import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._core._errors import UnsupportedArrayError
from .._core._hooks import FastRead
from .._core._sparse import SparseAdapter, sparse_refusal
from .._core._text import type_name
from .._core._view import Reader, View
from ..backends import _registry

_BACKENDS = {"scipy": "numpy", "cupyx": "cupy"}
_LIBRARIES = {  # with the attributes that tell their arrays from their other types
    "pandas": ("isna", "ndim"),
    "dask": ("numblocks", "to_delayed"),
    "sparse": ("nnz", "todense"),
    "xarray": ("data", "dtype"),
}
_NEVER_SPARSE = frozenset({bool, int, float, complex, str, np.ndarray})
_FLAT = (str, collections.UserString, bytes, bytearray, memoryview, array.array, range)


def matrix_backend(kind: Any) -> str | None:
    """The backend of the arrays inside a sparse matrix of this type."""
    return _matrix_backend(kind)


@functools.lru_cache(maxsize=1024)
def _matrix_backend(kind: Any) -> str | None:
    if not (hasattr(kind, "nnz") and hasattr(kind, "tocoo")):
        return None
    packages = (str(base.__module__).partition(".")[0] for base in kind.__mro__)
    return next((_BACKENDS[package] for package in packages if package in _BACKENDS), None)


def adapter_of(x: object) -> SparseAdapter | None:
    """None unless `x` is sparse."""
    if name := matrix_backend(type(x)):
        return _registry.get(name)._sparse_adapter()
    owner = _registry.find(x)
    adapter = None if owner is None else owner._sparse_adapter()
    return adapter if adapter is not None and adapter.holds(x) else None


def needs_gradient(part: View) -> bool:
    return part.state.access == "autograd" or part.backend._tape_hooks().is_differentiated(part.array)


def library_of(kind: Any) -> str | None:
    """The name of this type's library, if that has sparse arrays of its own or holds those of others."""
    return _library_of(kind)


@functools.lru_cache(maxsize=1024)
def _library_of(kind: Any) -> str | None:
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    known = (name for name, marks in _LIBRARIES.items() if all(hasattr(kind, mark) for mark in marks))
    return next((name for name in known if name in packages), None)


def is_foreign_sparse(x: Any) -> bool:
    """Whether `x` is an array of pydata/sparse, or a dask array that says that its blocks are sparse."""
    block = getattr(x, "_meta", None) if library_of(type(x)) == "dask" else x
    return library_of(type(block)) == "sparse" or (block is not x and matrix_backend(type(block)) is not None)


def refusing(reader: Reader, kind: type) -> Reader:
    """A reader of dense arrays, made to refuse the sparse ones among those of this type."""
    if library_of(kind) not in ("dask", "sparse"):
        return reader

    def fast(x: Any) -> FastRead | None:
        if is_foreign_sparse(x):
            raise sparse_refusal(f"the sparse {type_name(x)}")
        found = reader.read_fast(x)
        if found is not None and found[1].dtype == object and not found[1].ndim and adapter_of(found[1].item()):
            raise UnsupportedArrayError(
                "the blocks of this dask array are sparse, and it says that they are dense. Call x.compute() first."
            )
        return found

    return reader._replace(fast=fast)


@functools.lru_cache(maxsize=1024)
def is_sequence(kind: Any) -> bool:
    """Whether this is a list, or another sequence whose items may be arrays."""
    return issubclass(kind, Sequence) and not issubclass(kind, _FLAT)


def unusual_items(x: Sequence[Any]) -> Iterator[Any]:
    """The items of a nested sequence, but for rows that hold only numbers, text and NumPy arrays."""
    unseen, seen = [x], {id(x): x}  # a list may hold itself
    while unseen:
        row = unseen.pop()
        if _NEVER_SPARSE.issuperset(map(type, row)):
            continue
        for item in row:
            if not is_sequence(type(item)):  # type: ignore[arg-type]
                yield item
            elif id(item) not in seen:
                seen[id(item)] = item
                unseen.append(item)
