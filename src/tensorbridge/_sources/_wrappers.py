"""Objects that hold another array, which may be lazy, on a device or being differentiated."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from .._core import _meaning
from .._core._hooks import FastRead
from .._core._view import Reader, View, reraise
from . import _protocols


@functools.lru_cache(maxsize=256)
def _is_variable(kind: type) -> bool:
    return "keras" in _protocols.packages_of(kind) and hasattr(kind, "trainable") and hasattr(kind, "value")


def framework_array(x: Any) -> Any:
    """A Keras variable stands for its backend's array in every way: in its device, and in its gradient."""
    return x.value if _is_variable(type(x)) else x  # type: ignore[arg-type]


def unwrapper(kind: type) -> Callable[[Any], Any] | None:
    packages = _protocols.packages_of(kind)
    if _is_variable(kind):
        return operator.attrgetter("value")
    if "pint" in packages and hasattr(kind, "magnitude"):
        return operator.attrgetter("magnitude")
    if "xarray" in packages and hasattr(kind, "data") and hasattr(kind, "dtype"):
        return operator.attrgetter("data")
    return None


def look_inside(reader: Reader, unwrap: Callable[[Any], Any], open_view: Callable[[Any], View]) -> Reader:
    def inner(x: Any) -> Any:
        try:
            return unwrap(x)
        except Exception as error:
            reraise(x, error)

    def fast(x: Any) -> FastRead | None:
        held = inner(x)
        return FastRead("writable", held) if type(held) is np.ndarray else None

    return reader._replace(fast=fast, full=lambda x: open_view(inner(x)))


def guard_meaning(reader: Reader) -> Reader:
    """For a type whose instances can have a mask or a unit."""

    def full(x: Any) -> View:
        problem = _meaning.mask_error(x)
        if problem is not None and not reader.owned:
            raise problem
        view = reader.open(x)
        info = view.info if problem is None else view.info._replace(refusal=problem)
        # NumPy's own subclasses come back from to_numpy as they are, unit and all. Others lose it even then.
        if not reader.owned and info.backend == "numpy":
            info = info._replace(backend=_protocols.name_of(x))
        return View(view.backend, view.array, view.held, info, _meaning.lost_unit(x) or view.state.loss)

    def fast(x: Any) -> FastRead | None:
        return None if _meaning.mask_error(x) or _meaning.lost_unit(x) else reader.read_fast(x)

    return reader._replace(fast=fast, full=full)
