"""SciPy's sparse arrays, which serve NumPy, and CuPy's, which are modelled on them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from .._core import _dtypes
from .._core._errors import BackendUnavailableError
from .._core._imports import load
from .._core._sparse import COMPRESSED, Format, Parts, SparseAdapter


class _Matrices(SparseAdapter):
    coo: Format = "axes"
    _dense: str

    def split(self, x: Any) -> Parts:
        if x.format in COMPRESSED and len(x.shape) == 2:
            return Parts(x.format, x.shape, x.data, (x.indptr, x.indices))
        rebuilt, x = None if x.format == "coo" else f"{x.format.upper()} becomes COO", x.tocoo(copy=x.format != "coo")
        return Parts("axes", x.shape, x.data, tuple(getattr(x, "coords", None) or (x.row, x.col)), False, rebuilt)

    def densify(self, x: Any) -> Any:
        return x.toarray()

    def stack(self, arrays: Sequence[Any], axis: int) -> Any:
        return load(self._dense).stack(arrays, axis)

    def values_of(self, x: Any) -> Any:
        return x.data if x.format not in ("lil", "dok") else load(self._dense).empty(0, x.dtype)


class _SciPy(_Matrices):
    name, _dense = "scipy", "numpy"
    dtypes = frozenset({*_dtypes.STANDARD, "float128", "complex256"}) - {"float16"}

    @functools.cached_property
    def _module(self) -> Any:
        try:
            return load("scipy.sparse")
        except ImportError as error:
            raise BackendUnavailableError(
                "NumPy's sparse arrays are SciPy's, which cannot be imported. Install it with: pip install scipy",
                name="scipy",
            ) from error

    def assemble(self, parts: Parts, like: Any) -> Any:
        if parts.format in COMPRESSED:
            pointers, indices = parts.indices
            x = self._class_for(parts.format, like)((parts.values, indices, pointers), shape=parts.shape)
            x.data, x.indices, x.indptr = parts.values, indices, pointers  # the constructor may narrow or trim them
        else:
            x = self._class_for("coo", like)((parts.values, parts.indices), shape=parts.shape)
        if parts.canonical:
            x.has_canonical_format = True  # or it would sort them in place, in memory that may be shared
        return x

    def _class_for(self, format: str, like: Any) -> Any:
        # A matrix and an array differ in what * means.
        is_matrix = like is not None and isinstance(like, self._module.spmatrix)
        return getattr(self._module, f"{format}_{'matrix' if is_matrix else 'array'}")


class _CuPy(_Matrices):
    name, _dense = "cupyx", "cupy"
    dtypes = frozenset({"bool", "float32", "float64", "complex64", "complex128"})

    def assemble(self, parts: Parts, like: Any) -> Any:
        """An empty matrix is filled in, because given the parts, a constructor waits for the GPU to check them."""
        if len(parts.shape) != 2:
            raise ValueError("it has only matrices")
        is_compressed = parts.format in COMPRESSED
        make = getattr(load("cupyx.scipy.sparse"), f"{parts.format if is_compressed else 'coo'}_matrix")
        with parts.values.device:
            x = make(tuple(parts.shape), dtype=parts.values.dtype)
        x.data = parts.values
        if is_compressed:
            x.indptr, x.indices = parts.indices
        else:
            x.row, x.col = parts.indices
        if parts.canonical or not is_compressed:  # an empty COO matrix says that it is canonical
            x.has_canonical_format = parts.canonical
        return x

    def index_dtypes(self, format: Format) -> tuple[str, ...]:
        return ("int32",)


SCIPY, CUPY = _SciPy(), _CuPy()
