"""The one pass that copies, casts, swaps bytes and changes layout."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from .._native import accelerator
from .._native._records import Kernel
from . import _dtypes, _layout
from ._dtypes import DType, NDArray
from ._errors import LossyConversionError, UnsupportedDtypeError

_CHECK_BLOCK = 1 << 16
_HALVES = {"complex64": "float32", "complex128": "float64"}


@functools.lru_cache(maxsize=1024)
def kernel_for(source: DType, target: DType, checked: bool) -> Kernel | None:
    """How the accelerator does this copy; None leaves it to NumPy."""
    names = [_dtypes.name_of(source), _dtypes.name_of(target)]
    if accelerator is None or not set(names) <= set(_dtypes.NUMERIC):
        return None
    if names == ["bool", "bool"]:  # any byte but 0 is true to NumPy, and a number to some frameworks
        return Kernel(cast=accelerator.find_cast("uint8", "bool", False))
    if source == target:
        return Kernel()
    lanes = 2 if set(names) <= set(_HALVES) else 1
    swap = 0 if source.isnative else source.itemsize // lanes
    if not target.isnative:
        return None
    if names[0] == names[1]:
        return Kernel(swap=swap)
    cast = accelerator.find_cast(*([_HALVES[name] for name in names] if lanes == 2 else names), checked)
    return None if cast < 0 else Kernel(swap=swap, cast=cast, lanes=lanes)


def copy_into(out: NDArray, values: NDArray, narrowing_remedy: str | None = None) -> None:
    """Fill `out` as ``values.astype`` would. With a remedy to offer, refuse values that do not fit."""
    checked = narrowing_remedy is not None
    kernel = kernel_for(values.dtype, out.dtype, checked)
    # The kernel gives up on a value out of range, which NumPy then casts, or the check below names.
    if kernel is not None and accelerator.copy(out, values, kernel):  # type: ignore[union-attr]
        return
    if narrowing_remedy is None:
        _cast(out, values)
        return
    for index in _layout.blocks(values.shape, _CHECK_BLOCK):
        _cast(out[index], values[index])
        _check_fit(out[index], values[index], narrowing_remedy)


def _cast(out: NDArray, values: NDArray) -> None:
    if values.dtype.kind == "b":
        values = values.view(np.uint8) if out.dtype.kind == "b" else values.view(np.uint8).astype(bool)
    if values.dtype.kind == "c" and out.dtype.kind not in "cbOSU":
        values = values.real  # as astype does, without its warning
    try:
        with np.errstate(all="ignore"):
            if not np.can_cast(values.dtype, out.dtype, "unsafe") and _can_go_through_float32(values.dtype):
                values = values.astype(np.float32)  # ml_dtypes lacks some casts between its own kinds
            np.copyto(out, values, casting="unsafe")
    except (TypeError, ValueError, OverflowError) as error:
        raise cast_error(values.dtype, out.dtype, error) from error


def _can_go_through_float32(dtype: DType) -> bool:
    return _dtypes.is_inexact(dtype) or _dtypes.name_of(dtype) in _dtypes.PACKED


def cast_error(source: DType, target: DType, error: Exception) -> UnsupportedDtypeError:
    return UnsupportedDtypeError(f"cannot cast {source} to {target} ({error}). Clean or encode the values first.")


def _check_fit(narrow: NDArray, wide: NDArray, remedy: str) -> None:
    lost: Any
    if wide.dtype.kind in "iu":
        lost = narrow != wide
    else:
        lost = np.isinf(narrow.real) & np.isfinite(wide.real)
        if wide.dtype.kind == "c":
            lost |= np.isinf(narrow.imag) & np.isfinite(wide.imag)
    if lost.any():
        raise LossyConversionError(
            f"the value {wide[lost][0]} does not fit in {narrow.dtype}, to which {wide.dtype} must be narrowed. "
            f"{remedy}."
        )


def changes_integers(values: NDArray, dtype: DType) -> bool:
    """Whether a cast to inexact `dtype` rounds any of them."""
    for index in _layout.blocks(values.shape, _CHECK_BLOCK):
        block = values[index]
        with np.errstate(all="ignore"):
            cast = block.astype(dtype).real.astype(np.float64)
            if not (np.isfinite(cast) & (cast.astype(block.dtype) == block)).all():
                return True
    return False
