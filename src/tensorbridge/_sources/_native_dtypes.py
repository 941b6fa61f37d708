"""The `literals` option: Python numbers in the dtypes that the target's own constructor gives them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .._core import _copy, _dtypes, _memory
from .._core._dtypes import DType, NDArray
from .._core._errors import LossyConversionError
from .._core._hooks import FastRead
from .._core._options import Options
from .._core._protocol import Backend

NUMBERS = frozenset({bool, int, float, complex})
_FLOAT_REMEDY = 'Pass literals="exact" to keep NumPy\'s dtype'


def _is_numbers(x: Any) -> bool:
    """An array in a list has a dtype of its own to keep."""
    if not isinstance(x, list | tuple):
        return isinstance(x, int | float | complex | range) and not isinstance(x, np.generic)
    return NUMBERS.issuperset(map(type, x)) or all(map(_is_numbers, x))


def read(exactly: Callable[[Any], FastRead | None], target: Backend, options: Options, x: Any) -> FastRead | None:
    fast_read = exactly(x)
    if fast_read is None or not (type(x) in NUMBERS or _is_numbers(x)):
        return fast_read
    values = fast_read[1]
    asked = options.dtype_asked_for(values.dtype)
    if asked is not None:
        if asked.kind in "iu" and values.dtype.kind in "iu" and values.size:
            _check_range(values, asked)
        return fast_read
    if options.literals != "native":
        return fast_read
    name = target._constructor_hooks().literal_dtypes().get(_dtypes.name_of(values.dtype))
    return fast_read if name is None else FastRead("built", _cast(values, _dtypes.resolve(name)))


def _cast(values: NDArray, dtype: DType) -> NDArray:
    out = _memory.allocate(values.shape, dtype)
    if values.dtype.kind not in "iu":
        _copy.copy_into(out, values, _FLOAT_REMEDY)
        return out
    _copy.copy_into(out, values)
    return out if out.tolist() == values.tolist() else values  # what does not fit stays wide


def _check_range(values: NDArray, dtype: DType) -> None:
    limits = np.iinfo(dtype)
    for value in (int(values.min()), int(values.max())):
        if not limits.min <= value <= limits.max:
            raise LossyConversionError(f"the integer {value} does not fit in {dtype}. Pass a wider dtype=, or none.")
