"""Any array-API namespace as a target. What it can hold and share is found by trying."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from .._core import _dtypes, _memory
from .._core._devices import CPU, Device
from .._core._dtypes import DType, NDArray
from .._core._errors import UnsupportedDtypeError
from .._core._feature_hooks import Constructors
from .._core._imports import importing, load
from .._core._protocol import ArrayInfo, Backend, Capabilities
from .._sources import open_view


def namespace_of(x: object) -> Any:
    """The array-API namespace of an array that no backend owns, or None."""
    compat = load("array_api_compat")
    try:
        return compat.array_namespace(x) if compat.is_array_api_obj(x) else None
    except TypeError:
        return None


def name_of(namespace: Any) -> str:
    module = getattr(namespace, "__name__", type(namespace).__name__)
    return module.rpartition("array_api_compat.")[2].partition(".")[0]


_MAX_NAMESPACES = 64
_backends: dict[int, NamespaceBackend] = {}  # by id, because a SimpleNamespace cannot be hashed


def backend_for(namespace: Any) -> NamespaceBackend:
    backend = _backends.get(id(namespace))
    if backend is None:
        if len(_backends) >= _MAX_NAMESPACES:
            _backends.clear()
        with importing():
            backend = _backends.setdefault(id(namespace), NamespaceBackend(namespace))
    return backend


class NamespaceBackend(Backend):
    """A namespace as a backend."""

    def __init__(self, namespace: Any) -> None:
        self.name = name_of(namespace)
        self._namespace = namespace
        self.own_dtypes: dict[str, Any] = {}
        copied = set()
        for name in _dtypes.NUMERIC:
            sample = _memory.empty(4, name) if name in _dtypes.STANDARD or hasattr(namespace, name) else None
            if sample is None:
                continue
            sample[...] = 0
            try:
                adopted = namespace.asarray(sample)
                if self._name_of(adopted.dtype) != name:
                    continue
            except Exception:
                continue
            self.own_dtypes[name] = adopted.dtype
            if not self._is_view(adopted, sample):
                copied.add(name)
        self._sample = namespace.asarray(np.zeros(1, np.float32))
        self._capabilities = Capabilities(
            self.name, dtypes=frozenset(self.own_dtypes), copied_dtypes=frozenset(copied), layout="dense", constant=True
        )
        self.literal_dtypes: dict[str, str] = {}
        for wide, number in (("int64", 1), ("float64", 1.0), ("complex128", 1j)):
            with contextlib.suppress(Exception):  # it may have no such kind
                made = self._name_of(namespace.asarray(number).dtype)
                if made in self.own_dtypes and made != wide:
                    self.literal_dtypes[wide] = made

    def _name_of(self, dtype: Any) -> str | None:
        """The standard promises no more of a dtype object than that it equals the namespace's attribute."""
        if (known := _dtypes.from_framework(dtype)) is not None:
            return _dtypes.name_of(known)
        for name in _dtypes.NUMERIC:
            if (own := getattr(self._namespace, name, None)) is not None and own == dtype:
                return name
        return None

    @staticmethod
    def _is_view(adopted: Any, sample: NDArray) -> bool:
        try:
            view = open_view(adopted)
        except Exception:
            return False
        return view.host is not None and np.shares_memory(view.host, sample)

    def owns(self, x: object) -> bool:
        return type(x) is type(self._sample)

    def capabilities(self) -> Capabilities:
        return self._capabilities

    def _capabilities_on(self, device: Device) -> Capabilities:
        return self._capabilities if device.is_host else _without_missing_dtypes(self, device)

    def describe(self, x: Any) -> ArrayInfo:
        """Enough to hand `x` back. Anything more goes through the array protocols."""
        dtype = _dtypes.from_framework(x.dtype) or _dtypes.resolve(self._name_of(x.dtype) or "V1")
        return ArrayInfo(self.name, (), dtype)

    def export(self, x: Any) -> NDArray:
        return np.asarray(x)

    def adopt(self, view: NDArray, device: Device) -> Any:
        if _dtypes.name_of(view.dtype) in self._capabilities.copied_dtypes:
            # A lazy library would read the caller's memory long after this call.
            return self._namespace.asarray(view.copy(order="K"))
        return self._namespace.asarray(view)

    def device_of(self, x: Any) -> Device:
        return self.parse_device(_device(x)) or CPU

    def parse_device(self, device: object) -> Device | None:
        default = _device(self._sample)
        if default is None or type(device) is not type(default) or isinstance(device, str):
            return None
        return CPU if device == default else Device(f"{self.name} device {device}", detail=device)

    def resolve_device(self, device: Device | None) -> Device:
        own = device is not None and device.kind.startswith(f"{self.name} device")
        return device if own else super().resolve_device(device)  # type: ignore[return-value]

    def upload(self, view: NDArray, device: Device) -> Any:
        return self._namespace.asarray(view, device=device.detail, copy=True)

    def _constructor_hooks(self) -> Constructors:
        return _Constructors(self)


class _Constructors(Constructors):
    backend: NamespaceBackend

    def literal_dtypes(self) -> Mapping[str, str]:
        return self.backend.literal_dtypes

    def own_dtype(self, dtype: DType) -> Any:
        name, own = _dtypes.name_of(dtype), self.backend.own_dtypes
        if name not in own:
            raise UnsupportedDtypeError(f"{self.backend.name} has no dtype {dtype}. Use one of: {', '.join(own)}.")
        return own[name]


def _device(x: Any) -> Any:
    """None for a library that has no devices."""
    try:
        return load("array_api_compat").device(x)
    except AttributeError:
        return None


@functools.lru_cache(maxsize=64)
def _without_missing_dtypes(backend: NamespaceBackend, device: Device) -> Capabilities:
    can, held = backend.capabilities(), set()
    for name in can.dtypes or ():
        with contextlib.suppress(Exception):  # each library refuses in its own way
            if backend._name_of(backend.upload(np.zeros(1, _dtypes.resolve(name)), device).dtype) == name:
                held.add(name)
    narrowing = {wide: narrow for wide, narrow in _dtypes.NARROWER.items() if wide not in held and narrow in held}
    remedy = "Use a device that has 64-bit types"
    return can._replace(dtypes=frozenset(held), narrowing=MappingProxyType(narrowing), narrowing_remedy=remedy)
