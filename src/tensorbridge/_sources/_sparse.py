"""Recognising sparse arrays. SciPy's and CuPy's are no backend's own, and have no array protocol."""

from __future__ import annotations

import functools
from typing import Any

from .._core._errors import UnsupportedArrayError
from .._core._hooks import FastRead
from .._core._sparse import SparseAdapter, sparse_refusal
from .._core._text import type_name
from .._core._view import Reader, View
from ..backends import _registry

_BACKENDS = {"scipy": "numpy", "cupyx": "cupy"}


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
    marks = {"pandas": ("isna", "ndim"), "dask": ("numblocks", "to_delayed"), "sparse": ("nnz", "todense")}
    return next((name for name in marks if name in packages and all(hasattr(kind, m) for m in marks[name])), None)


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
                "the blocks of this dask array are sparse, and it says that they are dense. "
                "Give it a sparse meta=, or call x.compute() first."
            )
        return found

    return reader._replace(fast=fast)
