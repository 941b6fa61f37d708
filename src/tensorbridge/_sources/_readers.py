"""Choosing a reader, once for each type."""

from __future__ import annotations

import functools
from typing import Any

from .._core import _dlpack, _meaning
from .._core._errors import UnsupportedArrayError
from .._core._protocol import Backend
from .._core._text import type_name
from .._core._view import Reader, View, host_states
from ..backends import _registry
from . import _cuda, _literals, _other_devices, _protocols, _sparse, _tables, _wrappers

_MAX_TYPES = 1024
_by_type: dict[type, Reader] = {}
_registry.on_register.append(_by_type.clear)


def reader_of(x: object) -> Reader:
    reader = _by_type.get(type(x))
    if reader is None:
        if len(_by_type) >= _MAX_TYPES:
            _by_type.clear()
        reader = _by_type[type(x)] = _choose(x)
    return reader


def _choose(x: Any) -> Reader:
    kind, reader = type(x), _choose_for_values(x)
    if not reader.owned and _tables.is_table(kind):
        reader = _tables.reader_for(kind, reader)
    if reader.backend.name != "numpy" or not reader.is_array:
        return reader
    reader = _sparse.refusing(reader, kind)
    if not reader.owned and (unwrap := _wrappers.unwrapper(kind)):
        reader = _wrappers.look_inside(reader, unwrap, open_view)
    return guarded(reader, kind)


def guarded(reader: Reader, kind: type) -> Reader:
    """`reader`, which also looks for a mask or a unit if instances of `kind` can have one."""
    return _wrappers.guard_meaning(reader) if _meaning.may_have_meaning(kind) else reader


def _choose_for_values(x: Any) -> Reader:
    kind, owner = type(x), _registry.find(x)
    if owner is not None:
        return Reader(
            backend=owner,
            full=lambda x: View(owner, x, *owner._hold_and_describe(x)),
            fast=owner.fast_reader(kind),
            states=host_states(owner.name, owner.name, "it is a scalar"),
            exchange=owner._traits(kind).exchange,
            owned=True,
            is_array=True,
        )
    if (tracer := _tracer_of(kind)) is not None:
        return Reader(backend=tracer, full=functools.partial(_literals.open_size, tracer))
    hub, is_array = _registry.get("numpy"), _protocols.type_has_protocol(kind)  # type: ignore[arg-type]
    if _literals.is_literal(kind) and not is_array:
        return Reader(
            backend=hub,
            full=functools.partial(_literals.open_stack, item_reader),
            fast=_literals.fast_reader(kind, item_reader),
            states=host_states("python", hub.name, _literals.OBSTACLE),
        )
    return Reader(
        backend=hub,
        full=_open_on_device,
        fast=_protocols.fast_reader(x),
        states=host_states(_protocols.name_of(x), hub.name, f"a {type_name(x)} has to build an array to give one"),
        is_array=is_array,
    )


def _tracer_of(kind: type) -> Backend | None:
    """The backend for which `kind` is a symbolic size."""
    name = _registry.PACKAGES.get(str(kind.__module__).partition(".")[0])
    return _registry.get(name) if name and _registry.get(name)._constructor_hooks().size_converter(kind) else None


def _open_on_device(x: Any) -> View:
    on_cuda = not hasattr(x, "__dlpack_device__") or x.__dlpack_device__()[0] in (_dlpack.CUDA, _dlpack.CUDA_MANAGED)
    return _cuda.open_on_cuda(x) if on_cuda else _other_devices.open_elsewhere(x)


def item_reader(x: object) -> Reader | None:
    """The reader of an item in a list; None for what is not an array."""
    reader = reader_of(x)
    is_array = reader.is_array or _tracer_of(type(x)) or _sparse.matrix_backend(type(x)) or _protocols.has_protocol(x)
    return reader if is_array else None


def open_view(x: Any) -> View:
    return reader_of(x).open(x)


def is_array(x: object, /) -> bool:
    """Whether `x` is a framework's array, or has an array protocol.

    Python numbers, lists, strings and bytes can be converted, but are not arrays.
    """
    return _registry.find(x) is not None or _protocols.has_protocol(x)


def backend_of(x: object, /) -> str:
    """The name of the backend that owns `x`; for any other array, of the package that defines it."""
    backend = _registry.find(x)
    if backend is not None:
        return backend.name
    if _protocols.has_protocol(x):
        return _protocols.name_of(x)
    raise UnsupportedArrayError(
        f"a {type_name(x)} is not an array, so it has no backend. Test with is_array(x), or convert it first."
    )
