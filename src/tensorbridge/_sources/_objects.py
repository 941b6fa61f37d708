"""Which Python objects may be cast to numbers. NumPy's own cast makes NaN or False of None, and drops units."""

from __future__ import annotations

import decimal
import functools
import numbers
from typing import Any, NamedTuple

import numpy as np

from .._core import _meaning
from .._core._dtypes import DType, NDArray
from .._core._errors import BridgeError, UnsupportedArrayError, UnsupportedDtypeError
from .._core._text import type_name
from .._core._view import View
from ..backends import _registry
from . import _exactness, _protocols


class Fault(NamedTuple):
    """Why some objects cannot be cast."""

    kind: type[BridgeError]
    problem: str
    remedy: str


@functools.lru_cache(maxsize=1024)
def _is_castable(kind: Any, to_bool: bool) -> bool:
    """Whether every instance is a plain number, or text to be parsed. Any object has a truth value, however."""
    if issubclass(kind, str | bytes):
        return not to_bool
    if issubclass(kind, np.generic):  # a duration counts as an integer to `numbers`
        return _exactness.is_number(np.dtype(kind))
    if _protocols.type_has_protocol(kind) or _meaning.may_have_meaning(kind):
        return False
    return issubclass(kind, numbers.Number | decimal.Decimal) or (hasattr(kind, "__float__") and not to_bool)


def _is_single_number(item: Any) -> bool:
    """Whether `item` is an array with no axes, and no unit or gradient either."""
    owner = _registry.find(item)
    if owner is None or _meaning.lost_unit(item) or owner._tape_hooks().is_differentiated(item):
        return False
    info = owner.describe(item)
    return not info.shape and info.refusal is None and _exactness.is_number(info.dtype)


def fault_in(values: NDArray, dtype: DType) -> Fault | None:
    """None if a cast of these objects to the number `dtype` loses no meaning."""
    doubtful = {kind for kind in set(map(type, values.flat)) if not _is_castable(kind, dtype.kind == "b")}
    for item in (each for each in values.flat if type(each) in doubtful) if doubtful else ():
        if item is None or _meaning.mask_error(item):
            return Fault(UnsupportedArrayError, _protocols.HAS_NULLS, _protocols.NULLS_REMEDY)
        if not _is_single_number(item):
            problem = f"holds a {type_name(item)}, whose meaning a cast to {dtype} would lose"
            return Fault(UnsupportedDtypeError, problem, "Make plain numbers of the items first")
    return None


def check(view: View, dtype: DType) -> None:
    """Raise unless the objects of `view` can be cast. A framework's own are only ever text."""
    if view.backend.name in ("numpy", "python") and (fault := fault_in(np.asarray(view.values()), dtype)):
        raise fault.kind(f"cannot make numbers of these objects: the array {fault.problem}. {fault.remedy}.")
