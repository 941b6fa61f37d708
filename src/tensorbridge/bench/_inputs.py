"""The arrays that are converted."""

from __future__ import annotations

import math
import operator
import re
from typing import Any

import numpy as np

from .._core import _dtypes, _memory
from .._core._dtypes import DType, NDArray
from .._core._errors import InvalidArgumentError, UnsupportedArrayError, check_choice
from .._features._fetch import wait
from .._runtime._api import convert
from ._records import Case

LAYOUTS = (
    "dense",
    "transposed",
    "stepped",
    "reversed",
    "channel-flip",
    "nhwc-to-nchw",
    "nchw-to-nhwc",
    "misaligned",
    "byte-swapped",
    "read-only",
)
"""The layouts that `run` and `make_input` can give an array."""

PERMUTATIONS = {"transposed": (1, 0), "nhwc-to-nchw": (0, 3, 1, 2), "nchw-to-nhwc": (0, 2, 3, 1)}
_SLICES = {
    "stepped": np.s_[:, ::2],
    "reversed": np.s_[::-1, ::-1],
    "channel-flip": np.s_[..., ::-1],
    "misaligned": np.s_[1:],
}
_NUMPY_ONLY = ("reversed", "channel-flip", "byte-swapped", "read-only")
_PATTERN = 8191  # a prime, so that no shape lines up with it and hides a wrong order


def parse_size(size: int | str) -> int:
    """Read 4096, "64KiB" or "1.5G". All units are powers of 1024."""
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)\s*(?:([kmgt])i?)?b?", str(size).strip().lower())
    nbytes = int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " ")) if match else 0
    if nbytes < 1:
        raise InvalidArgumentError(f"{size!r} is not a size. Pass bytes, as in 4096, 64KiB or 1GiB.")
    return nbytes


def parse_shape(shape: Any) -> tuple[int, ...]:
    """Read (32, 3, 224, 224) or "32x3x224x224"."""
    try:
        lengths = tuple(map(int, re.split("[xX]", shape)) if isinstance(shape, str) else map(operator.index, shape))
    except (TypeError, ValueError):
        lengths = ()
    if min(lengths, default=0) < 1 or len(lengths) > _memory.MAX_DIMS:
        raise InvalidArgumentError(
            f"{shape!r} is not a shape. Pass lengths of 1 or more, as in 32x3x224x224 or shapes=[(32, 3, 224, 224)]."
        )
    return lengths


def spell_shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def stored_shape(layout: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of the dense array whose view in `layout` has `shape`."""
    axes = PERMUTATIONS.get(layout)
    if len(shape) != len(axes or shape) or (layout in ("stepped", "reversed") and len(shape) < 2):
        raise InvalidArgumentError(
            f"the layout {layout} needs {len(axes) if axes else 'at least 2'} axes, and {spell_shape(shape)} has "
            f"{len(shape)}. Choose another shape or layout."
        )
    if axes:
        return tuple(shape[axes.index(axis)] for axis in range(len(axes)))
    if layout == "stepped":
        return (shape[0], 2 * shape[1], *shape[2:])
    return (math.prod(shape) + 1,) if layout == "misaligned" else shape


def _base_shape(layout: str, count: int) -> tuple[int, ...]:
    if layout == "misaligned":
        return (count + 1,)
    if layout in ("channel-flip", "nhwc-to-nchw", "nchw-to-nhwc"):
        side = max(1, min(512, math.isqrt(count // 3)))
        images = max(1, count // (3 * side * side))
        return (images, 3, side, side) if layout == "nchw-to-nhwc" else (images, side, side, 3)
    rows = 1 << (count.bit_length() - 1) // 2
    return (rows, count // rows * (2 if layout == "stepped" else 1))


def _filled(shape: tuple[int, ...], dtype: DType) -> NDArray:
    base = _memory.empty(shape, dtype)
    pattern = np.random.default_rng(0).integers(0, 2 if dtype.kind == "b" else 100, _PATTERN).astype(dtype)
    flat = base.reshape(-1)
    whole = flat.size // _PATTERN * _PATTERN
    flat[:whole].reshape(-1, _PATTERN)[...] = pattern
    flat[whole:] = pattern[: flat.size - whole]
    return base


def _view(x: Any, layout: str) -> Any:
    if layout in PERMUTATIONS:
        return (x.permute if hasattr(x, "permute") else x.transpose)(PERMUTATIONS[layout])
    if layout == "byte-swapped":
        return x.byteswap(inplace=True).view(x.dtype.newbyteorder())
    if layout == "read-only":
        return _memory.read_only(x)
    return x[_SLICES[layout]] if layout in _SLICES else x


def can_exist(source: str, layout: str) -> bool:
    if source == "numpy" or layout == "dense":
        return True
    return source in ("torch", "cupy") and layout not in _NUMPY_ONLY


def make_input(
    source: str,
    size: int | str | tuple[int, ...],
    dtype: Any = "float32",
    layout: str = "dense",
    device: str | None = None,
) -> tuple[Any, NDArray]:
    """A finished array of `source` with about `size` bytes of values, and those values in NumPy.

    A tuple in place of the size is the array's shape.
    """
    check_choice("layout", layout, LAYOUTS)
    if not can_exist(source, layout):
        raise UnsupportedArrayError(f"{source} has no {layout} arrays. Use numpy as the source.")
    resolved = _dtypes.resolve(dtype)
    if isinstance(size, tuple):
        base = _filled(stored_shape(layout, parse_shape(size)), resolved)
    else:
        base = _filled(_base_shape(layout, max(1, parse_size(size) // resolved.itemsize)), resolved)
    x, values = _view(_own(base, source, device), layout), base if layout == "byte-swapped" else _view(base, layout)
    if isinstance(size, tuple) and layout == "misaligned":
        x, values = x.reshape(size), values.reshape(size)
    return wait(x), values


def _own(values: NDArray, source: str, device: str | None) -> Any:
    own = _memory.empty(values.shape, values.dtype)
    own[...] = values
    x = convert(own, source, device=device, donate=True)
    return x.clone() if source == "torch" else x  # memory of torch's own, as users' tensors have


def make_rows(nbytes: int, dtype: str, columns: int) -> NDArray:
    resolved = _dtypes.resolve(dtype)
    return _filled((max(1, nbytes // resolved.itemsize // columns), columns), resolved)


def make_several(case: Case, device: str, count: int) -> tuple[list[Any], list[NDArray]]:
    """Dense arrays with different values, and those values. Each has the case's shape, or a share of its size."""
    resolved = _dtypes.resolve(case.dtype)
    elements = max(1, case.size // resolved.itemsize // count)
    shape = parse_shape(case.shape) if case.shape else _base_shape("dense", elements)
    values = list(_filled((count, *shape), resolved))
    return wait([_own(each, case.source, device) for each in values]), values
