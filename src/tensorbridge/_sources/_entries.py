"""The entries of a sparse array on the host: checking their indices, putting them in order, and laying them out.

`check` takes any parts. Everything else here follows indices, and takes only parts that have passed it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._core import _dtypes
from .._core._dtypes import DType, NDArray
from .._core._errors import UnsupportedArrayError
from .._core._sparse import COMPRESSED, Format, Parts, damaged

PADDED = "its unused entries are dropped"
DISORDERED = "its indices are sorted, and duplicates summed"


def check(parts: Parts, padding: str) -> str | None:
    """Raise if the indices are not valid, and otherwise say what keeps them from being canonical.

    Of the values it needs only the shape, so they may be anywhere. `padding` is the adapter's.
    """
    lengths = _check_shapes(parts, may_broadcast=padding == "marked")
    if parts.format not in COMPRESSED:
        fault = _check_coordinates(_positions(parts), lengths, _count(parts), padding)
    elif parts.batch:
        matrices = zip(*(_by_batch(parts, each) for each in parts.indices), strict=True)
        faults = {_check_compressed(each, lengths[_minor(parts)], padding) for each in matrices}
        fault = PADDED if PADDED in faults else DISORDERED if DISORDERED in faults else None
    else:
        fault = _check_compressed(parts.indices, lengths[_minor(parts)], padding)
    if fault and parts.unique and has_duplicates(parts):
        raise damaged("it has two values for one position")
    return fault


def _minor(parts: Parts) -> int:
    return -1 if parts.format == "csr" else -2


def _count(parts: Parts) -> int:
    return math.prod(parts.shape[: parts.batch]) * parts.values.shape[parts.batch]


def _lengths(parts: Parts, rank: int) -> tuple[int, ...]:
    """The lengths of the batch axes and of the `rank` sparse ones. With blocks, they count blocks."""
    if not parts.block:
        return parts.shape[: parts.batch + rank]
    sides = zip(parts.shape[parts.batch :], parts.block, strict=False)
    return (*parts.shape[: parts.batch], *(length // side for length, side in sides))


def _check_shapes(parts: Parts, may_broadcast: bool) -> tuple[int, ...]:
    """Raise unless the parts fit each other and the array's shape. It gives the `_lengths`."""
    format, shape, batch, block, indices = parts.format, parts.shape, parts.batch, parts.block, parts.indices
    found = [tuple(parts.values.shape)]
    for each in indices:
        if not isinstance(each, np.ndarray) or each.dtype.kind not in "iu":
            raise damaged("its indices are not an array of integers")
        found.append(each.shape)
    if format in COMPRESSED or format == "axes":
        rank = len(indices)
    else:
        rank = indices[0].shape[0 if format == "rows" else -1] if indices[0].ndim else -1
    fits = 0 <= batch < len(found[0]) and 0 <= rank <= len(shape) - batch
    fits = fits and None not in shape and (not shape or min(shape) >= 0)
    if fits and block:
        fits = len(block) == 2 and all(side and not n % side for n, side in zip(shape[batch:], block, strict=False))
    if fits:
        count, lengths = found[0][batch], _lengths(parts, rank)
        wanted = [(count, *block, *shape[batch + rank :])]
        if format in COMPRESSED:
            wanted += (lengths[-3 - _minor(parts)] + 1,), (count,)
        else:
            wanted += [(count,)] * rank if format == "axes" else [(rank, count) if format == "rows" else (count, rank)]
        if batch:
            outer = [(n, length) for each in found for n, length in zip(each, shape[:batch], strict=False)]
            fits = all(n == length or (n == 1 and may_broadcast) for n, length in outer)
        if fits and wanted == ([each[batch:] for each in found] if batch else found):
            return lengths
    raise damaged(f"values and indices of shapes {', '.join(map(str, found))} do not fit its shape {shape}")


@functools.cache
def _unsigned(dtype: DType) -> DType:
    return np.dtype(dtype.str.replace("i", "u"))


def _is_within(indices: NDArray, length: int, padding: str) -> bool:
    """False if some indices mark unused entries. It raises for any other that is out of range."""
    # Read as unsigned, a negative index is a huge one, so one pass finds both faults.
    largest = int(np.maximum.reduce(indices.view(_unsigned(indices.dtype)))) if indices.size else -1
    if largest < length and (indices.dtype.kind == "u" or largest < 1 << 8 * indices.itemsize - 1):
        return True
    if padding == "marked" and indices.min() >= 0:
        return False
    raise damaged(f"an index is outside its axis of length {length}")


def _check_coordinates(axes: Sequence[NDArray], lengths: Sequence[int], count: int, padding: str) -> str | None:
    within = [_is_within(axis, length, padding) for axis, length in zip(axes, lengths, strict=True)]
    if not all(within):
        return PADDED
    if not axes:
        return DISORDERED if count > 1 else None
    rises = axes[-1][1:] > axes[-1][:-1]
    for axis in reversed(axes[:-1]):
        rises = (axis[1:] > axis[:-1]) | (rises & (axis[1:] == axis[:-1]))
    return None if rises.all() else DISORDERED


def _check_compressed(matrix: Sequence[NDArray], length: int, padding: str) -> str | None:
    pointers, indices = matrix
    used, count = pointers.item(-1), len(indices)
    ends_well = used == count or (used < count and padding != "none")
    if pointers.item(0) or not ends_well or np.count_nonzero(pointers[1:] < pointers[:-1]):
        raise damaged("its pointers do not rise from 0 to the number of values")
    if not _is_within(indices[:used], length, padding) or used != count:
        return PADDED
    falls = np.zeros(used + 1, bool)
    np.less_equal(indices[1:], indices[:-1], out=falls[1:used])
    falls[pointers] = False  # each row starts afresh
    return DISORDERED if np.count_nonzero(falls) else None


def why_irregular(parts: Parts) -> str | None:
    """Why these parts need `rebuild` to leave their framework, even if they are canonical."""
    if parts.batch or parts.block:
        return "its blocks and batches become COO"
    if len(parts.values.shape) > 1:
        return "its dense axes become sparse"
    return None if parts.shape else "it has no axes"


def coordinates(parts: Parts) -> tuple[Any, ...]:
    """An array for each sparse axis of parts with no batches. COO's may be on a device: no index is followed."""
    if parts.format in COMPRESSED:
        return _positions(parts)
    if parts.format == "axes":
        return parts.indices
    first = parts.indices[0]
    if parts.format == "rows":
        return tuple(first[n] for n in range(first.shape[0]))
    return tuple(first[:, n] for n in range(first.shape[1]))


def lay_out(axes: Sequence[Any], format: Format, stack: Callable[[Sequence[Any], int], Any]) -> tuple[Any, ...]:
    """The indices of a COO format, from an array for each axis."""
    return tuple(axes) if format == "axes" else (stack(axes, int(format == "entries")),)


def _by_batch(parts: Parts, part: NDArray) -> NDArray:
    """One of the parts, with exactly one batch axis."""
    outer, inner = parts.shape[: parts.batch], part.shape[parts.batch :]
    return np.broadcast_to(part, outer + inner).reshape(math.prod(outer), *inner)


def _positions(parts: Parts) -> tuple[NDArray, ...]:
    """Where each entry is along the batch axes and the sparse ones. An unused entry is past the end of one."""
    outer, count = parts.shape[: parts.batch], parts.values.shape[parts.batch]
    if parts.format in COMPRESSED:
        pointers, minor = (_by_batch(parts, each) for each in parts.indices)
        runs: NDArray = np.diff(pointers.astype(np.intp), append=count)
        major = np.repeat(np.tile(np.arange(runs.shape[1]), len(runs)), runs.ravel())
        axes = (major, minor.ravel())[:: 1 if parts.format == "csr" else -1]
    elif outer:
        axes = tuple(_by_batch(parts, parts.indices[0]).reshape(_count(parts), parts.indices[0].shape[-1]).T)
    else:
        axes = coordinates(parts)
    return (*_grid(outer).repeat(count, axis=1), *axes) if outer else axes


def _grid(shape: tuple[int, ...]) -> NDArray:
    """Every position in an array of this shape, with a row for each axis."""
    return np.indices(shape).reshape(len(shape), math.prod(shape))


def _sort(parts: Parts, format: Format) -> tuple[list[NDArray], NDArray, NDArray]:
    """The used entries in the order of `format`: their positions, their numbers, and which are not duplicates."""
    positions = _positions(parts)
    is_used = np.ones(_count(parts), bool)
    for axis, length in zip(positions, _lengths(parts, len(positions) - parts.batch), strict=True):
        is_used &= axis < length
    order = np.flatnonzero(is_used)
    if positions:
        order = order[np.lexsort([axis[order] for axis in (positions if format == "csc" else positions[::-1])])]
    axes = [axis[order].astype(np.int64, copy=False) for axis in positions]
    is_new = np.arange(len(order)) == 0
    for axis in axes:
        is_new[1:] |= axis[1:] != axis[:-1]
    return axes, order, is_new


def has_duplicates(parts: Parts) -> bool:
    return not _sort(parts, "axes")[2].all()


def rebuild(parts: Parts, format: Format) -> Parts:
    """Canonical parts in new memory, with every axis sparse and 64-bit indices. Explicit zeros stay."""
    shape, inner = parts.shape, parts.values.shape[parts.batch + 1 :]
    axes, order, is_new = _sort(parts, format)
    values = _by_batch(parts, parts.values).reshape(_count(parts), *inner)[order]
    if not is_new.all():
        if _dtypes.name_of(values.dtype.newbyteorder("=")) not in _dtypes.NUMERIC and values.dtype.kind not in "fc":
            raise UnsupportedArrayError(
                "this sparse array has two values for one position, and they are not numbers. Remove one of them."
            )
        axes = [axis[is_new] for axis in axes]
        values = np.add.reduceat(values, np.flatnonzero(is_new), axis=0).astype(values.dtype, copy=False)
    if inner:
        axes, within = [axis.repeat(math.prod(inner)) for axis in axes], np.tile(_grid(inner), len(values))
        for n, side in enumerate(parts.block):
            axes[parts.batch + n] = axes[parts.batch + n] * side + within[n]
        axes, values = [*axes, *within[len(parts.block) :]], values.reshape(-1)
        if parts.block:  # the rows of neighbouring blocks interleave
            return rebuild(Parts("axes", shape, values, tuple(axes)), format)
    if format in COMPRESSED:
        major = int(format == "csc")
        indices = np.searchsorted(axes[major], np.arange(shape[major] + 1)), axes[1 - major]
        return Parts(format, shape, values, indices, True)
    if not axes and format != "axes":
        no_axes = np.empty((0, len(values)), np.int64)
        return Parts(format, shape, values, (no_axes if format == "rows" else no_axes.T,), True)
    return Parts(format, shape, values, lay_out(axes, format, np.stack), True)


def densify(parts: Parts) -> NDArray:
    """A new dense array, in which duplicates are summed."""
    entries = parts if parts.unique and parts.format == "axes" else rebuild(parts, "axes")
    dtype = parts.values.dtype
    dense = np.zeros(parts.shape, dtype) if parts.fill == 0 else np.full(parts.shape, parts.fill, dtype)
    if len(entries.values):
        dense[entries.indices] = entries.values if parts.shape else entries.values[0]
    return dense
