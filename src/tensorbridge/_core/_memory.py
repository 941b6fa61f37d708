"""NumPy views of raw memory, and aligned allocation."""

from __future__ import annotations

import contextlib
import ctypes
import math
import operator
import os
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex

import numpy as np

from .._native import accelerator
from . import _dtypes, _layout
from ._dtypes import DType, NDArray
from ._errors import InvalidArgumentError, UnsupportedDtypeError

ALIGNMENT = 64
MAX_DIMS = 32 if np.__version__.startswith("1.") else 64
WRITEABLE = 0x400
_WARN_ON_WRITE = 1 << 31


class _Memory:
    __slots__ = ("__array_interface__", "owner")

    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__ = interface
        self.owner = owner


def view_at(
    address: int,
    shape: Sequence[int],
    strides: Sequence[int] | None,
    dtype: DType,
    owner: object,
    *,
    writable: bool = True,
) -> NDArray:
    """An array over the memory at `address` that keeps `owner` alive."""
    if 0 in shape:
        return np.empty(shape, dtype)
    interface = {
        "version": 3,
        "data": (address, not writable),
        "shape": tuple(shape),
        "strides": None if strides is None else tuple(strides),
        "typestr": f"|V{dtype.itemsize}",
    }
    return np.asarray(_Memory(interface, owner)).view(dtype)


address_of: Callable[[NDArray], int] = accelerator.address_of if accelerator else operator.attrgetter("ctypes.data")


def _is_writable(array: NDArray) -> bool:
    # np.broadcast_arrays gives views that are writable only with a warning, even for reading the flag.
    return array.flags.num & (WRITEABLE | _WARN_ON_WRITE) == WRITEABLE


is_writable: Callable[[NDArray], bool] = accelerator.is_writable if accelerator else _is_writable


def read_only(array: NDArray) -> NDArray:
    if array.flags.num & WRITEABLE:
        array = array.view()
        array.setflags(write=False)
    return array


def tidy(array: NDArray, *, unlock: bool = False) -> NDArray:
    """The same memory without odd strides on unit axes, which frameworks reject. `unlock` flags it writable."""
    strides = array.strides
    if 1 in array.shape:
        dense = _layout.dense_strides(array.shape, array.itemsize)
        strides = tuple(d if n == 1 else s for n, s, d in zip(array.shape, strides, dense, strict=True))
    if strides == array.strides and (not unlock or is_writable(array)):
        return array
    return view_at(address_of(array), array.shape, strides, array.dtype, array, writable=unlock or is_writable(array))


def as_bits(array: NDArray) -> NDArray:
    """A view as plain integers, for carrying bfloat16 and float8 past code that does not know them."""
    return array.view(f"i{array.itemsize}")


def allocate(
    shape: Sequence[int], dtype: DType, axes: Sequence[int] | None = None, *, alignment: int = ALIGNMENT
) -> NDArray:
    """A gapless array with `axes` from outermost to innermost."""
    strides = None if axes is None else _layout.dense_strides(shape, dtype.itemsize, axes)
    if alignment == 1 or dtype.hasobject:
        return np.ndarray(shape, dtype, strides=strides)
    # NumPy's allocator asks for huge pages, which halves the cost of first touching a large block.
    block = np.empty(math.prod(shape) * dtype.itemsize + alignment, np.uint8)
    return np.ndarray(shape, dtype, block.data, -address_of(block) % alignment, strides)


def empty(shape: SupportsIndex | Sequence[SupportsIndex], dtype: Any = "float32") -> NDArray:
    """Return an uninitialised NumPy array that every backend can adopt without a copy.

    It is in C order and starts on a 64-byte boundary, which JAX and TensorFlow need and
    ``numpy.empty`` does not promise.
    """
    resolved = _dtypes.native(_dtypes.resolve(dtype))
    if _dtypes.name_of(resolved) not in _dtypes.NUMERIC:
        raise UnsupportedDtypeError(
            f"empty() makes numeric arrays, not {resolved}. Pass one of: {', '.join(_dtypes.NUMERIC)}."
        )
    try:
        lengths = [operator.index(n) for n in (shape if np.iterable(shape) else [shape])]  # type: ignore[arg-type,union-attr]
    except TypeError:
        lengths = [-1]
    if min(lengths, default=0) < 0:
        raise InvalidArgumentError(f"shape={shape!r} is not a shape. Pass whole numbers, none negative.")
    try:
        return allocate(lengths, resolved)
    except (ValueError, OverflowError) as error:
        raise InvalidArgumentError(f"no array can have shape={shape!r} ({error}). Pass a smaller one.") from None


def _physical_bytes() -> int:
    if sys.platform == "win32":
        layout = struct.Struct("IIQ48x")  # MEMORYSTATUSEX: its own size, the load, and the physical bytes
        status = ctypes.create_string_buffer(layout.pack(layout.size, 0, 0), layout.size)
        if not ctypes.windll.kernel32.GlobalMemoryStatusEx(status):
            raise ctypes.WinError()
        return layout.unpack(status.raw)[2]
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def host_capacity() -> float:
    """The bytes of memory that this process could ever have, as far as the system says."""
    limits = [math.inf]
    with contextlib.suppress(ValueError, OSError):
        limits.append(_physical_bytes())
    with contextlib.suppress(ValueError, OSError), open("/sys/fs/cgroup/memory.max", "rb") as limit:
        limits.append(int(limit.read()))
    return min(limits)
