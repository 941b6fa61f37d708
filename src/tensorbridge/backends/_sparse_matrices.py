"""SciPy's sparse arrays, which serve NumPy, and CuPy's, which are modelled on them."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .._core import _dtypes
from .._core._dtypes import DType, NDArray
from .._core._errors import BackendUnavailableError
from .._core._imports import load
from .._core._sparse import COMPRESSED, Format, Parts, SparseAdapter, damaged


def _from_objects(indices: Iterable[Any], values: Iterable[Any], dtype: DType) -> tuple[NDArray, NDArray]:
    try:
        return np.fromiter(map(operator.index, indices), np.int64), np.fromiter(values, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise damaged(f"an index or a value is not a number of its dtype ({error})") from error


def from_keys(entries: Mapping[Any, Any], shape: tuple[int, ...], dtype: DType) -> Parts:
    """The parts of a DOK array."""
    keys = [key if isinstance(key, tuple) else (key,) for key in entries.keys()]  # noqa: SIM118 (SciPy's yields rows)
    if set(map(len, keys)) - {len(shape)}:
        raise damaged("a key does not have an index for each axis")
    indices, values = _from_objects(itertools.chain.from_iterable(keys), entries.values(), dtype)
    return Parts("entries", shape, values, (indices.reshape(len(keys), len(shape)),), rebuilt="DOK becomes COO")


def _from_lists(x: Any) -> Parts:
    """The parts of a LIL matrix."""
    counts = [len(row) if isinstance(row, Collection) else -1 for row in x.rows]
    if -1 in counts or counts != [len(row) if isinstance(row, Collection) else -1 for row in x.data]:
        raise damaged("it does not have a position for each value")
    columns, values = _from_objects(itertools.chain(*x.rows), itertools.chain(*x.data), x.dtype)
    rows = np.arange(len(counts)).repeat(counts)
    return Parts("axes", x.shape, values, (rows, columns), rebuilt="LIL becomes COO", unique=True)


class _Matrices(SparseAdapter):
    """`tocoo` is never used: it follows indices that have not been checked."""

    coo: Format = "axes"
    _dense: str

    def split(self, x: Any) -> Parts:
        format, shape = x.format, x.shape
        if format in COMPRESSED and len(shape) == 2:
            return Parts(format, shape, x.data, (x.indptr, x.indices))
        if format == "coo":
            return Parts("axes", shape, x.data, tuple(getattr(x, "coords", None) or (x.row, x.col)))
        if format == "bsr":
            return Parts("csr", shape, x.data, (x.indptr, x.indices), block=x.data.shape[1:] or (0, 0))
        if format == "csr":  # a vector, which is one row
            if x.indptr.shape != (2,) or not 0 == x.indptr[0] <= x.indptr[1] <= len(x.data):
                raise damaged("its pointers do not rise from 0 to the number of values")
            return Parts("axes", shape, x.data[: int(x.indptr[1])], (x.indices[: int(x.indptr[1])],))
        if format == "dia":
            return self._from_diagonals(x)
        return _from_lists(x) if format == "lil" else from_keys(x, shape, x.dtype)

    def _from_diagonals(self, x: Any) -> Parts:
        """Any offset is valid. What lies outside the matrix is padding, and so is a zero."""
        if x.data.ndim != 2 or x.offsets.shape != x.data.shape[:1] or x.offsets.dtype.kind not in "iu":
            raise damaged("it does not have an offset for each diagonal")
        diagonals, columns = load(self._dense).nonzero(x.data[:, : x.shape[1]])
        rows = columns - x.offsets.astype("int64")[diagonals]
        inside = (rows >= 0) & (rows < x.shape[0])
        values = x.data[diagonals[inside], columns[inside]]
        return Parts("axes", x.shape, values, (rows[inside], columns[inside]), rebuilt="DIA becomes COO")

    def sum_duplicates(self, x: Any) -> Any:
        x = x.copy()
        x.has_canonical_format = False
        x.sum_duplicates()
        return x

    def densify(self, x: Any) -> Any:
        return x.toarray()

    def stack(self, arrays: Sequence[Any], axis: int) -> Any:
        return load(self._dense).stack(arrays, axis)

    def values_of(self, x: Any) -> Any:
        if x.format in ("lil", "dok"):
            return load(self._dense).empty(0, x.dtype)
        if not hasattr(x.data, "shape"):
            raise damaged("its values are not an array")
        return x.data


class HostMatrices(_Matrices):
    name, _dense, padding = "scipy", "numpy", "tail"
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


SCIPY, CUPY = HostMatrices(), _CuPy()
