"""Sparse arrays that belong to no backend: pandas' columns, pydata/sparse's arrays, dask's blocks and a list's items.

Each is read into parts on the host, and its entries are checked before they are joined to any others.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._core import _meaning
from .._core._dtypes import DType, NDArray
from .._core._errors import LossyConversionError, UnsupportedArrayError
from .._core._imports import load
from .._core._memory import MAX_DIMS
from .._core._sparse import COMPRESSED, Parts, SparseAdapter, damaged
from .._core._text import type_name
from .._core._view import reraise
from ..backends._sparse_matrices import HostMatrices, from_keys
from . import _entries, _exactness, _nested, _sparse
from ._readers import is_array, open_view, reader_of
from ._wrappers import framework_array

ToHost = Callable[[Sequence[Any]], list[NDArray]]  # under the caller's sync policy


class _AlreadySplit(HostMatrices):
    """The adapter whose arrays are `Parts`. It is only ever a source."""

    def __init__(self, name: str) -> None:
        self.name = name

    def split(self, x: Parts) -> Parts:
        return x

    def densify(self, x: Parts) -> NDArray:
        return _entries.densify(x)

    def values_of(self, x: Parts) -> NDArray:
        return x.values


def may_hold(kind: Any) -> bool:
    """Whether `holds` can be true of this type."""
    return _sparse.library_of(kind) is not None or _sparse.is_sequence(kind)


def holds(x: Any, stays_sparse: bool) -> bool:
    """Whether `x` is for `read`."""
    library = _sparse.library_of(type(x))
    if library == "pandas":
        dtypes = set(x.dtypes) if x.ndim == 2 else {x.dtype}
        sparse = [dtype for dtype in dtypes if _is_sparse_dtype(dtype)]
        # Where the result is dense, the table reader knows best what becomes of nulls, text and dates.
        is_plain = all(dtype.kind in "biufc" for dtype in dtypes) and all(_is_zero(each.fill_value) for each in sparse)
        return bool(sparse) and (stays_sparse or is_plain)
    if library == "xarray":
        return _sparse.is_foreign_sparse(x.data)
    if library is not None:
        return _sparse.is_foreign_sparse(x)
    items = _sparse.unusual_items(x) if may_hold(type(x)) else ()
    return any(_sparse.adapter_of(item) is not None or holds(item, stays_sparse) for item in items)


def _is_sparse_dtype(dtype: Any) -> bool:
    return hasattr(dtype, "subtype") and hasattr(dtype, "fill_value")


def _is_zero(fill: Any) -> bool:
    return np.asarray(fill).dtype.kind in "biufc" and bool(fill == 0)


def read(x: Any, stays_sparse: bool, to_host: ToHost) -> tuple[SparseAdapter, Parts]:
    """The parts of `x`, and an adapter that takes them in its place."""
    name = _sparse.library_of(type(x)) or "python"
    return _AlreadySplit(name), _Reading(stays_sparse, to_host).parts_of(x, 0)


class _Reading:
    def __init__(self, stays_sparse: bool, to_host: ToHost) -> None:
        self._stays_sparse, self._to_host = stays_sparse, to_host

    def parts_of(self, x: Any, depth: int) -> Parts:
        library = _sparse.library_of(type(x))
        if library == "xarray":
            return self.parts_of(x.data, depth)
        if library == "sparse":
            return self._filled(_pydata_parts(x), "this array")
        if library == "dask":
            parts = self._blocks(x)
        elif library == "pandas":
            parts = self._frame(x) if x.ndim == 2 else self._column(x, "this column")
        else:
            parts = self._items(x, depth)
        return parts._replace(rebuilt=f"the entries of a {type_name(x)} are gathered", unique=True)

    def _filled(self, parts: Parts, what: str) -> Parts:
        if _is_zero(parts.fill) or len(parts.values) == math.prod(parts.shape):
            return parts._replace(fill=0)
        if self._stays_sparse:
            raise UnsupportedArrayError(
                f"{what} has {parts.fill} where nothing is stored, and the target's sparse type would have 0 there. "
                "Build it with a fill value of 0, or pass sparse=False."
            )
        return parts

    def _entries_of(self, x: Any, depth: int) -> Parts:
        """Any array, sparse or dense, as checked entries that are distinct and have an array for each axis."""
        adapter = _sparse.adapter_of(x)
        if adapter is not None:
            own = adapter.split(x)
            values, *indices = self._fetch([own.values, *own.indices])
            parts = own._replace(values=values, indices=tuple(indices))
            _entries.check(parts, adapter.padding)
        elif holds(x, self._stays_sparse):
            parts = self.parts_of(x, depth + 1)
            _entries.check(parts, "none")
        else:
            return self._from_dense(x)
        return _entries.rebuild(parts, "axes") if parts.fill == 0 else self._from_dense(_entries.densify(parts))

    def _fetch(self, arrays: list[Any]) -> list[NDArray]:
        """Joining is done by NumPy, which would lose a mask, a unit, a device or a gradient."""
        for x in (framework_array(each) for each in arrays if type(each) is not np.ndarray):
            if error := _meaning.mask_error(x):
                raise error
            if loss := _meaning.lost_unit(x):
                raise LossyConversionError(f"when it is joined to sparse arrays, {loss}")
            view = open_view(x) if reader_of(x).owned else None
            if view is not None and (_sparse.needs_gradient(view) or not view.state.device.is_host):
                raise UnsupportedArrayError(
                    "cannot join sparse arrays when one needs a gradient or is on a device. "
                    "Stack them in their framework first, or convert each with convert_tree."
                )
        return [np.asarray(each) for each in self._to_host(arrays)]

    def _fetch_item(self, x: Any) -> Any:
        return self._fetch([x])[0] if is_array(x) else x

    def _from_dense(self, x: Any) -> Parts:
        if is_array(x):
            dense = self._fetch([x])[0]
        else:  # `start` leaves numbers and lists as they are
            kind: Any = type(x)
            has_arrays = _sparse.is_sequence(kind) and any(map(is_array, _sparse.unusual_items(x)))
            dense = open_view(_nested.map_items(x, self._fetch_item) if has_arrays else x).values()
        flat = dense.ravel()
        if _exactness.is_number(flat.dtype):  # by its bytes, so that -0.0 is stored
            stored = np.flatnonzero(flat.view(np.uint8).reshape(-1, flat.itemsize).any(1))
        else:
            stored = np.arange(0)  # `_join` refuses it by name
        axes = np.unravel_index(stored, dense.shape) if dense.size and dense.ndim else (stored,) * dense.ndim
        return Parts("axes", dense.shape, flat[stored], tuple(axes))

    def _column(self, x: Any, what: str) -> Parts:
        if not _is_sparse_dtype(x.dtype):
            return self._from_dense(x)
        array = getattr(x, "array", x)
        indices = (array.sp_index.to_int_index().indices.copy(),)
        parts = Parts("axes", (len(array),), array.sp_values.copy(), indices, unique=True, fill=array.fill_value)
        _entries.check(parts, "none")
        return self._filled(parts, what)

    def _frame(self, x: Any) -> Parts:
        names = [f"column {name!r}" for name in x.columns]
        columns = [self._column(column, name) for name, (_, column) in zip(names, x.items(), strict=True)]
        return _join([_with_axis(column, 1) for column in columns], 1, names)

    def _items(self, x: Any, depth: int) -> Parts:
        if depth >= MAX_DIMS:
            raise UnsupportedArrayError(
                f"cannot convert a list nested over {MAX_DIMS} deep. Flatten it, or check that it does not hold itself."
            )
        items = [self._entries_of(item, depth) for item in x]
        if len(shapes := {item.shape for item in items}) > 1:
            raise UnsupportedArrayError(
                f"cannot stack sparse arrays of shapes {', '.join(map(str, sorted(shapes)[:3]))}. Join them first, "
                "as with scipy.sparse.vstack, or convert each with convert_tree."
            )
        return _join([_with_axis(item, 0) for item in items], 0, [f"item {n}" for n in range(len(items))])

    def _blocks(self, x: Any) -> Parts:
        """Each block is computed by itself, because dask would join them without a check."""
        try:
            blocks = load("dask").compute(*x.to_delayed().ravel())
        except Exception as error:
            reraise(x, error)
        pieces = [self._entries_of(block, 0) for block in blocks]
        for axis, count in reversed(list(enumerate(x.numblocks))):
            groups = [pieces[n : n + count] for n in range(0, len(pieces), count)]
            for group in groups:
                across = {each.shape[:axis] + each.shape[axis + 1 :] for each in group}
                if len(across) > 1 or any(len(each.shape) != x.ndim for each in group):
                    raise damaged("its blocks do not fit together")
            pieces = [_join(group, axis, ["a block"] * count) for group in groups]
        format = getattr(blocks[0], "format", None)
        return _entries.rebuild(pieces[0], format) if format in COMPRESSED and x.ndim == 2 else pieces[0]


def _with_axis(parts: Parts, axis: int) -> Parts:
    """The same entries, with a new axis of length 1."""
    zeros = np.zeros(len(parts.values), np.int64)
    shape, indices = parts.shape, parts.indices
    return parts._replace(shape=(*shape[:axis], 1, *shape[axis:]), indices=(*indices[:axis], zeros, *indices[axis:]))


def _join(pieces: list[Parts], axis: int, names: list[str]) -> Parts:
    """Concatenate checked entries along an axis."""
    dtype = _common_dtype([piece.values for piece in pieces], names)
    values = np.concatenate([piece.values.astype(dtype, copy=False) for piece in pieces])
    axes = [np.concatenate(each, dtype=np.int64) for each in zip(*(piece.indices for piece in pieces), strict=True)]
    starts = np.cumsum([0, *(piece.shape[axis] for piece in pieces)])
    axes[axis] += starts[:-1].repeat([len(piece.values) for piece in pieces])
    shape = pieces[0].shape
    return Parts("axes", (*shape[:axis], int(starts[-1]), *shape[axis + 1 :]), values, tuple(axes))


def _common_dtype(arrays: list[NDArray], names: list[str]) -> DType:
    """A dtype that holds each value of these arrays."""
    dtype = _exactness.common_dtype(frozenset(array.dtype for array in arrays))
    for array, name in zip(arrays, names, strict=True):
        if not _exactness.is_number(array.dtype):
            raise UnsupportedArrayError(
                f"cannot join {name}, of dtype {array.dtype}, to sparse numbers. Leave it out, or cast it first."
            )
        if _exactness.depends_on_values(dtype, array.dtype) and _exactness.first_changed(array, dtype) is not None:
            raise LossyConversionError(
                f"{name} has integers that {dtype}, the dtype it has in common with the others, would round. "
                "Convert it by itself, or cast it first."
            )
    return dtype


def _pydata_parts(x: Any) -> Parts:
    shape, known = tuple(map(int, x.shape)), {"unique": True, "fill": x.fill_value}
    if hasattr(x, "coords"):
        coords = x.coords if x.coords.size else x.coords.astype(np.intp)  # an empty one may be of floats
        return Parts("rows", shape, x.data, (coords,), **known)
    if isinstance(x.data, dict):
        return from_keys(x.data, shape, x.dtype)._replace(**known)
    if len(shape) < 2:
        coords = x.indices[None] if shape else np.empty((0, len(x.data)), np.intp)
        return Parts("rows", shape, x.data, (coords,), **known)
    major = [int(axis) for axis in x.compressed_axes]
    if len(shape) == 2:
        return Parts("csc" if major == [1] else "csr", shape, x.data, (x.indptr, x.indices), **known)
    # GCXS is a CSR matrix whose rows run over the compressed axes, and whose columns run over the others.
    groups = major, [axis for axis in range(len(shape)) if axis not in major]
    sides = [[shape[axis] for axis in group] for group in groups]
    matrix = Parts("csr", tuple(map(math.prod, sides)), x.data, (x.indptr, x.indices))
    _entries.check(matrix, "none")
    axes = np.zeros((len(shape), len(x.data)), np.int64)
    for group, side, flat in zip(groups, sides, _entries.coordinates(matrix), strict=True):
        if flat.size:
            axes[group] = np.unravel_index(flat.astype(np.intp), side)
    return Parts("rows", shape, x.data.copy(), (axes,), rebuilt="GCXS becomes COO", **known)
