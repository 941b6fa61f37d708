"""Recognising sparse arrays. SciPy's and CuPy's are no backend's own, and have no array protocol."""

from __future__ import annotations

import functools
from typing import Any

from .._core._sparse import SparseAdapter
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
