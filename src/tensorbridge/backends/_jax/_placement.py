"""JAX's settings, devices and shardings, in our terms."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from ..._core._devices import HOST_MEMORIES, Device
from ..._core._imports import importing, load

UNCOMMITTED = "uncommitted"


def _setting(name: str) -> Callable[[], Any]:
    """A fast reader of one of JAX's thread-local settings."""
    state = getattr(jax, name, None)
    if hasattr(state, "value"):
        return functools.partial(getattr, state, "value")
    return functools.partial(getattr, jax.config, f"jax_{name}")


x64 = _setting("enable_x64")
_default = _setting("default_device")


def default_device() -> Any:
    """The setting may also name a platform."""
    device = _default()
    return devices_of(device)[0] if isinstance(device, str) else device


def settings_of_this_thread() -> contextlib.AbstractContextManager[None]:
    wide, device = x64(), _default()
    enable_x64 = (jax if hasattr(jax, "enable_x64") else load("jax.experimental")).enable_x64

    @contextlib.contextmanager
    def settings() -> Iterator[None]:
        with enable_x64(wide), jax.default_device(device):
            yield

    return settings()


def without_mesh() -> contextlib.AbstractContextManager[None]:
    """A block clear of `jax.set_mesh`, under which operations refuse arrays that are on other devices."""
    if hasattr(jax, "set_mesh") and not jax.sharding.get_abstract_mesh().empty:
        with contextlib.suppress(ValueError):  # a trace cannot leave its mesh
            return jax.set_mesh(jax.sharding.Mesh(np.empty((), object), ()))
    return contextlib.nullcontext()


@functools.cache
@importing()
def devices_of(kind: str) -> list[Any]:
    try:
        return jax.local_devices(backend=kind)
    except RuntimeError:
        return []


@functools.cache
def neutral(device: Any) -> Device:
    kind = device.platform
    if kind == "gpu":
        kind = "cuda" if "cuda" in device.client.platform_version else "rocm"
    if kind in ("cuda", "rocm") and device in devices_of(kind):
        return Device(kind, device.local_hardware_id)  # as other frameworks number it, whichever JAX was given
    local = devices_of(kind)
    return Device(kind, local.index(device) if device in local else device.id)


@functools.cache
def numbered(kind: str) -> dict[int | None, Any]:
    return {neutral(device).number: device for device in devices_of(kind)}


def _in_default_memory(device: Any) -> Any:
    return single_device_sharding(device).with_memory_kind(device.default_memory().kind)


@functools.lru_cache(maxsize=256)
def placement(sharding: Any) -> Device:
    """Where an array with this sharding is. On a CPU, every kind of memory is the host's."""
    devices = sharding.device_set
    first = min(sharding.addressable_devices or devices, key=lambda device: device.id)
    where, memory = neutral(first), sharding.memory_kind
    if len(devices) > 1:
        return Device(where.kind, where.number, len(devices), sharding)
    if memory not in HOST_MEMORIES or memory == first.default_memory().kind:
        return where
    detail = single_device_sharding(first).with_memory_kind(memory)
    return Device("cpu" if where.is_host else memory, where.number, 1, detail)


def is_sharding(device: Device) -> bool:
    return isinstance(device.detail, jax.sharding.Sharding)


def as_destination(device: Device) -> Device:
    return device._replace(kind=device.detail.memory_kind) if device.spread == 1 and is_sharding(device) else device


def fitted(device: Device, shape: tuple[int, ...]) -> Device:
    """The same placement, but replicated if its sharding cannot cut an array of this shape."""
    if device.spread == 1:
        return device
    sharding = device.detail
    try:
        sharding.shard_shape(shape)
        if len(getattr(sharding, "spec", ())) <= len(shape):
            return device
    except (ValueError, IndexError, AssertionError):
        pass
    if hasattr(sharding, "mesh"):
        replicated = jax.sharding.NamedSharding(sharding.mesh, jax.sharding.PartitionSpec())
        return device._replace(detail=replicated.with_memory_kind(sharding.memory_kind))
    return Device(device.kind, device.number)


def jax_device(device: Device) -> Any:
    if is_sharding(device):
        return device.detail
    if device.number is not None:
        return numbered(device.kind)[device.number]
    default, local = default_device(), devices_of(device.kind)
    return default if default in local else local[0]


def destination_for(x: Any, device: Device) -> Any:
    """A bare device would keep the memory kind of `x`."""
    where = jax_device(device)
    return where if is_sharding(device) or not is_in_host_memory(x) else _in_default_memory(where)


def is_in_host_memory(x: Any) -> bool:
    here = placement(x.sharding)
    return here.spread == 1 and is_sharding(here)


def is_committed(x: Any) -> bool:
    return bool(x.committed if hasattr(x, "committed") else x._committed)


def single_device_sharding(device: Any) -> Any:
    make = getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
    return make(device)
