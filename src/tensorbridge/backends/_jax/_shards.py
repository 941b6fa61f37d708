"""JAX arrays that span processes. See the protocol `Sharding`.

`jax.device_put` to a sharding that spans processes communicates, to compare values, so it is never called here.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..._core._devices import Device
from ..._core._errors import InvalidArgumentError, UnsupportedArrayError
from ._placement import as_destination, fitted, is_sharding, placement, single_device_sharding, without_mesh

RESHARD = "jax.jit(lambda x: x, out_shardings=sharding)(x)"
_Box = tuple[tuple[int, int], ...]


def _is_pending(sharding: Any) -> bool:
    return bool(getattr(getattr(sharding, "spec", None), "unreduced", None))


def spans(x: Any) -> bool:
    if not isinstance(x, jax.Array) or isinstance(x, jax.core.Tracer) or x.is_deleted():
        return False
    return not x.is_fully_addressable or _is_pending(x.sharding)


def is_layout(device: Device) -> bool:
    return device.spread > 1 and is_sharding(device)


def leaves_process(layout: Device) -> bool:
    return not layout.detail.is_fully_addressable


def stays(x: Any, device: Device) -> bool:
    return device.number is None and device.kind == placement(x.sharding).kind


def _boxes(sharding: Any, shape: tuple[int, ...]) -> dict[Any, _Box]:
    """By this process's devices."""
    if _is_pending(sharding):
        raise UnsupportedArrayError(
            "this JAX array or sharding is unreduced: each device holds one term of a sum. "
            "Call tensorbridge.gather on every process, or reduce it with jax.sharding.reshard."
        )
    indices = sharding.addressable_devices_indices_map(shape)
    if not indices:
        raise UnsupportedArrayError("this process has no device in the sharding. Convert only on those that have one.")
    return {
        device: tuple(part.indices(length)[:2] for part, length in zip(index, shape, strict=True))
        for device, index in indices.items()
    }


def pieces(x: Any) -> list[tuple[_Box, Any]]:
    boxes = _boxes(x.sharding, x.shape)
    return [(boxes[shard.device], shard.data) for shard in x.addressable_shards]


def join(grid: Mapping[tuple[int, ...], Any]) -> Any:
    counts = [last + 1 for last in max(grid)]
    arrays = [grid[cell] for cell in sorted(grid)]
    devices = np.array([next(iter(x.sharding.device_set)) for x in arrays]).reshape(counts)
    names = tuple(f"axis{n}" for n in range(len(counts)))
    sharding = NamedSharding(Mesh(devices, names), PartitionSpec(*names), memory_kind=arrays[0].sharding.memory_kind)
    shape = tuple(count * length for count, length in zip(counts, arrays[0].shape, strict=True))
    return jax.make_array_from_single_device_arrays(shape, sharding, arrays)


@functools.lru_cache(maxsize=256)
def _counts(sharding: Any, ndim: int) -> list[tuple[int, int]]:
    """For each axis: into how many pieces it is cut, and how many of them are here."""
    length = len(sharding.device_set)  # any number of pieces divides it
    axes = [set(axis) for axis in zip(*_boxes(sharding, (length,) * ndim).values(), strict=True)]
    return [(length // (stop - start), len(axis)) for axis in axes for start, stop in [min(axis)]]


def _has_axes(sharding: Any, ndim: int) -> bool:
    return len(getattr(sharding, "spec", ())) <= ndim


def local_shape(x: Any) -> tuple[int, ...]:
    if _is_pending(x.sharding) or not x.sharding.addressable_devices:
        return tuple(x.sharding.shard_shape(x.shape))
    return tuple(
        length // cuts * here for length, (cuts, here) in zip(x.shape, _counts(x.sharding, x.ndim), strict=True)
    )


def global_shape(layout: Device, local: tuple[int, ...]) -> tuple[int, ...]:
    if not _has_axes(layout.detail, len(local)):
        raise InvalidArgumentError(
            f"a part of shape {local} has too few axes for {layout.detail.spec}. Give it an axis to be split along, or "
            'convert it by itself with part="whole" if it is the same on each process.'
        )
    counts = _counts(layout.detail, len(local))
    _check_division(local, [here for _, here in counts], "this process's part", "its devices")
    return tuple(length // here * cuts for length, (cuts, here) in zip(local, counts, strict=True))


def _check_division(shape: tuple[int, ...], counts: Sequence[int], what: str, among: str) -> None:
    for axis, (length, count) in enumerate(zip(shape, counts, strict=True)):
        if length % count:
            raise InvalidArgumentError(
                f"{what} has shape {shape}, and axis {axis} does not divide into the {count} equal pieces that JAX "
                f"needs for {among}. Pad it to a multiple of {count}, or have the loader drop its last batch."
            )


def fit(layout: Device, shape: tuple[int, ...], is_strict: bool) -> Device:
    if is_strict and _has_axes(layout.detail, len(shape)):
        _check_division(shape, [cuts for cuts, _ in _counts(layout.detail, len(shape))], "the array", "the sharding")
    return fitted(layout, shape)


def wanted(layout: Device, shape: tuple[int, ...]) -> list[tuple[_Box, Device]]:
    memory = layout.detail.memory_kind
    return [
        (box, as_destination(placement(single_device_sharding(device).with_memory_kind(memory))))
        for device, box in _boxes(layout.detail, shape).items()
    ]


def assemble(layout: Device, shape: tuple[int, ...], pieces: Sequence[Any]) -> Any:
    return jax.make_array_from_single_device_arrays(shape, layout.detail, list(pieces))


def cut(x: Any, index: tuple[slice, ...]) -> Any:
    """`x[index]`, for an array of this process. On explicit axes, JAX would ask how to shard the result."""
    sharding = x.sharding
    if isinstance(sharding, NamedSharding):
        automatic = Mesh(sharding.mesh.devices, sharding.mesh.axis_names)
        sharding = NamedSharding(automatic, sharding.spec, memory_kind=sharding.memory_kind)
        x = jax.make_array_from_single_device_arrays(x.shape, sharding, [shard.data for shard in x.addressable_shards])
    with without_mesh():
        return x[index]


def _same(x: Any) -> Any:
    return x


def replicate(x: Any) -> Any:
    sharding = x.sharding
    if not sharding.addressable_devices:
        raise UnsupportedArrayError("this process has no device in the sharding. Gather only on those that have one.")
    with without_mesh():
        if _is_pending(sharding):
            x = jax.sharding.reshard(x, NamedSharding(sharding.mesh, PartitionSpec()))
        elif not sharding.is_fully_replicated:
            x = jax.jit(_same, out_shardings=NamedSharding(_mesh_of(sharding), PartitionSpec()))(x)
    return x.block_until_ready().addressable_data(0)


def _mesh_of(sharding: Any) -> Any:
    return getattr(sharding, "mesh", None) or Mesh(np.array(list(sharding._device_assignment)), ("all",))


def rank() -> tuple[int, int] | None:
    is_joined = getattr(jax.distributed, "is_initialized", lambda: True)()  # asking more would start its devices
    return (jax.process_index(), jax.process_count()) if is_joined else None
