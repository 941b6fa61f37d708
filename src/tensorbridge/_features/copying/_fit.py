"""Whether values survive a cast to a destination's dtype. Nothing here allocates more than a small block."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from ..._core import _copy, _dtypes, _layout
from ..._core._dtypes import DType, NDArray
from ..._core._errors import LossyConversionError, UnsupportedDtypeError
from ..._core._imports import load

Risk = Literal["none", "rounding", "value"]  # "value": one may not fit at all, so they have to be looked at
_BLOCK = 1 << 15


@functools.lru_cache(maxsize=1024)
def risk_of(source: DType, target: DType) -> Risk:
    """What the cast could do to some value. It raises if there is no such cast."""
    if _dtypes.native(source) == _dtypes.native(target):
        return "none"
    if not (_dtypes.kind_of(source) and _dtypes.kind_of(target)):
        if source.kind == target.kind and source.kind in "SU" and np.can_cast(source, target):
            return "none"
        raise UnsupportedDtypeError(
            f"cannot write {source} values into an array of {target}. Cast them first, with astype()."
        )
    if _dtypes.holds_exactly(_dtypes.native(target), _dtypes.native(source)):
        return "none"
    return "rounding" if _dtypes.is_inexact(source) and _dtypes.kind_of(source) == _dtypes.kind_of(target) else "value"


def is_rounded(values: NDArray, target: DType) -> bool:
    """Whether the cast rounds a float. It raises if a value does not fit."""
    if not values.size or risk_of(values.dtype, target) == "none":
        return False
    if _dtypes.kind_of(values.dtype).endswith("integer"):
        _check_integers(values, target)
        return False
    rounded = False
    for block, cast in _cast_in_blocks(values, target):
        if block.dtype.kind == "c" and target.kind != "c":
            _refuse(block, block.imag != 0, target)
            block = block.real
        if not _dtypes.kind_of(target).endswith("floating"):
            least, most = _limits(target)
            if target.kind == "b":
                _refuse(block, (block != 0) & (block != 1), target)
            whole = np.trunc(block.astype(np.promote_types(_as_standard(block.dtype), np.float64)))
            _refuse(block, ~((whole >= least) & (whole < most + 1.0)), target)
        elif not np.isfinite(cast).all():
            _refuse(block, (np.isfinite(block) != np.isfinite(cast)) | (np.isnan(block) != np.isnan(cast)), target)
        rounded = rounded or _differ(block, cast)
    return rounded


def _as_standard(dtype: DType) -> DType:
    return dtype if dtype.kind in "fc" and dtype.itemsize > 1 else np.dtype(np.float32)


def _differ(block: NDArray, cast: NDArray) -> bool:
    wide = np.promote_types(_as_standard(block.dtype), np.float64)
    before, after = block.astype(wide, copy=False), cast.astype(np.promote_types(wide, _as_standard(cast.dtype)))
    unequal = before != after
    return bool(unequal.any()) and not np.isnan(before[unequal]).all()  # a NaN that changed is already refused


def _cast_in_blocks(values: NDArray, target: DType) -> Iterator[tuple[NDArray, NDArray]]:
    values = values.transpose(_layout.memory_order(values.shape, values.strides))
    scratch = np.empty(min(values.size, _BLOCK), _dtypes.native(target))
    for index in _layout.blocks(values.shape, _BLOCK):
        block = values[index]
        cast = scratch[: block.size].reshape(block.shape)
        _copy.copy_into(cast, block)
        yield block, cast


def _limits(dtype: DType) -> tuple[int, int]:
    if dtype.kind == "b":
        return 0, 1
    limits = (np if dtype.kind in "iu" else load("ml_dtypes")).iinfo(dtype)
    return int(limits.min), int(limits.max)


def _check_integers(values: NDArray, target: DType) -> None:
    least, most = int(values.min()), int(values.max())
    if not _dtypes.kind_of(target).endswith("floating"):
        for value in (least, most):
            if not _limits(target)[0] <= value <= _limits(target)[1]:
                raise _misfit(value, target)
        return
    exact = 2 ** (np.finfo(target).nmant + 1) if _dtypes.name_of(target) in _dtypes.STANDARD else 0
    if least < -exact or most > exact:
        for block, cast in _cast_in_blocks(values, target):
            with np.errstate(all="ignore"):
                back = cast.real.astype(np.float64)
                is_within = np.isfinite(back) & (back < _limits(block.dtype)[1] + 1.0)
                _refuse(block, ~is_within | (back.astype(block.dtype) != block), target)


def _refuse(block: NDArray, is_lost: Any, target: DType) -> None:
    if is_lost.any():
        raise _misfit(block[is_lost][0], target)


def _misfit(value: object, target: DType) -> LossyConversionError:
    return LossyConversionError(
        f"the value {value} does not fit in the destination's {target}. Use a wider destination, or say that the "
        f'change is meant by converting the source with dtype="{target}" first.'
    )
