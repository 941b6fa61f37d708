"""Reading the `to` and `device` arguments."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any, NamedTuple

from . import _devices
from ._devices import Device
from ._errors import DeviceError, InvalidArgumentError
from ._text import type_name
from .backends import _foreign, _namespace, _registry
from .backends._protocol import ArrayInfo, Backend


class Target(NamedTuple):
    backend: Backend
    device: Device | None  # None: wherever the data is, if the backend can live there

    def device_for(self, info: ArrayInfo) -> Device:
        backend = self.backend
        if self.device is not None:
            return backend._fit(self.device, info.shape)
        if info.backend == backend.name and not info.fresh:
            return info.device
        if not info.device.is_host:
            try:
                return backend.resolve_device(Device(info.device.kind, info.device.number))
            except DeviceError:
                pass
        return backend.resolve_device(None)


def resolve(to: Any, device: Any = None) -> Target:
    backend, where = _resolve_backend(to)
    if device is not None:
        where = _parse_device(device, backend)
    return Target(backend, None if where is None else backend.resolve_device(where))


def _is_namespace(candidate: object) -> bool:
    return callable(getattr(candidate, "asarray", None))


def _resolve_backend(to: Any) -> tuple[Backend, Device | None]:
    if isinstance(to, str):
        if not _registry.is_known(to) and hasattr(sys.modules.get(to), "__array_api_version__"):
            return _namespace.backend_for(sys.modules[to]), None
        return _registry.get(to), None
    if isinstance(to, ModuleType):
        name = _registry.from_module_name(to.__name__)
        if name is not None:
            return _registry.get(name), None
    elif (owner := _registry.find(to)) is not None:
        return owner, owner.device_of(to)
    elif (namespace := _namespace.namespace_of(to)) is not None:
        backend = _namespace.backend_for(namespace)
        return backend, backend.device_of(to)
    if _is_namespace(to) and not _foreign.has_protocol(to):
        return _namespace.backend_for(to), None
    what = f"the module {to.__name__}" if isinstance(to, ModuleType) else f"a {type_name(to)}"
    raise InvalidArgumentError(
        f"{what} cannot be a target. Pass an array-API namespace, an example array of one, "
        f"or one of: {', '.join(_registry.names())}."
    )


def _parse_device(device: Any, target: Backend) -> Device:
    if isinstance(device, str):
        found = _devices.from_text(device)
        if found is not None and found.kind in _devices.KINDS:
            return found
    else:
        for backend in (target, *_registry.imported()):
            found = backend.parse_device(device)
            if found is not None:
                # What one backend keeps about a device means nothing to another.
                return found if backend is target else Device(found.kind, found.number, found.spread)
    raise DeviceError(
        f"device={device!r} is not a known device. Pass a framework's device object, or one of "
        f'{", ".join(_devices.KINDS)} with an optional number, as in "cuda:1".'
    )
