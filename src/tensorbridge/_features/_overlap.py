"""Whether two arrays, of any frameworks, have a byte in common."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._core import _memory
from .._core._dtypes import NDArray
from .._core._errors import UnsupportedArrayError
from .._core._protocol import ArrayInfo
from .._core._text import type_name
from .._distributed import sharding_of
from .._sources import _literals, open_view, reader_of

_UNIFIED = ("cpu", "cuda")  # CUDA gives the host and every GPU one address space


def _outline(region: ArrayInfo) -> NDArray:
    """An array with the region's addresses, for arithmetic only: it may be on a device."""
    dtype = np.dtype(f"V{region.dtype.itemsize}")
    return _memory.view_at(region.address or 0, region.shape, region.strides, dtype, None)


def _overlap(a: ArrayInfo, b: ArrayInfo) -> bool:
    comparable = a.device[:2] == b.device[:2] or (a.device.kind in _UNIFIED and b.device.kind in _UNIFIED)
    return bool(comparable and a.address and b.address and np.shares_memory(_outline(a), _outline(b)))


def shares_memory(a: Any, b: Any, /) -> bool:
    """Whether `a` and `b` have any byte of memory in common. The answer is exact, also for strided views.

    It waits only where a framework gives no address before the work is done: for MXNet, for
    TensorFlow on a GPU, and between two unfinished JAX arrays.
    """
    if type(a) in _literals.KINDS or type(b) in _literals.KINDS:
        return False
    for x, other in ((a, b), (b, a)):
        if (hooks := sharding_of(x)) is not None:
            return any(shares_memory(piece, other) for _, piece in hooks.pieces(x))
    readers = reader_of(a), reader_of(b)
    if readers[0].owned and readers[1].owned:  # others may be costly to read twice
        first, second = readers[0].peek(a), readers[1].peek(b)
        if first is not None and second is not None:
            return np.shares_memory(first, second)
    views = [open_view(a), open_view(b)]
    infos = [view.info for view in views]
    for x, info in zip((a, b), infos, strict=True):
        if info.refusal is not None and info.address is None:
            raise UnsupportedArrayError(f"cannot locate the memory of this {type_name(x)}: {info.refusal}")
    if any(info.fresh or 0 in info.shape for info in infos):
        return False
    if a is b:
        return True
    # Nothing finished can lie in host memory that a queued computation has yet to fill.
    if {info.ready for info in infos} == {True, False} and all(info.device.is_host for info in infos):
        return False
    regions = [
        [view.info] if view.host is not None else view.backend._storage_hooks().regions(view.held) for view in views
    ]
    return any(_overlap(x, y) for x in regions[0] for y in regions[1])
