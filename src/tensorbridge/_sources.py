"""Identifying what came: which backend reads it, and what it is called."""

from __future__ import annotations

from typing import Any

from ._errors import UnsupportedArrayError
from ._text import type_name
from .backends import _foreign, _literals, _registry
from .backends._protocol import ArrayInfo, Backend


def open_source(x: Any) -> tuple[Backend, Any, ArrayInfo]:
    """The backend that reads `x`, the array to give that backend, and the description of `x`."""
    backend = _registry.find(x)
    if backend is not None:
        return backend, x, backend.describe(x)
    if isinstance(x, _literals.KINDS) and not _foreign.has_protocol(x):
        return _literals.open_literal(x)
    return _foreign.open_array(x)


def is_array(x: object, /) -> bool:
    """Whether `x` is a framework's array, or has an array protocol.

    Python numbers, lists, strings and bytes can be converted, but are not arrays.
    """
    return _registry.find(x) is not None or _foreign.has_protocol(x)


def backend_of(x: object, /) -> str:
    """The name of the backend that owns `x`; for any other array, of the package that defines it."""
    backend = _registry.find(x)
    if backend is not None:
        return backend.name
    if _foreign.has_protocol(x):
        return _foreign.name_of(x)
    raise UnsupportedArrayError(
        f"a {type_name(x)} is not an array, so it has no backend. Test with is_array(x), or convert it first."
    )
