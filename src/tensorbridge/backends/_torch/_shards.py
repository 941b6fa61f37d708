"""torch's DTensor. See the protocol `Sharding`."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..._core import _layout
from ..._core._devices import CPU, Device
from ..._core._errors import InvalidArgumentError, UnsupportedArrayError
from . import _devices

RESHARD = "x.redistribute(placements=...)"
_Interval = tuple[int, int]
_Box = tuple[_Interval, ...]
_SHARDS = ("Shard", "_StridedShard")  # the second, from FSDP2 with tensor parallelism, is not a kind of the first


class Layout(NamedTuple):
    """How a DTensor is split."""

    mesh_id: int  # the meshes of two process groups can be equal
    mesh: Any
    placements: tuple[Any, ...]
    uneven: tuple[tuple[int, int], ...]  # the axes whose pieces differ in length, each with its own length


def _api() -> Any:
    """Its module, if the program has imported that. Before torch 2.5 it had a private name."""
    public = sys.modules.get("torch.distributed.tensor")
    return public if hasattr(public, "DTensor") else sys.modules.get("torch.distributed._tensor")


def spans(x: Any) -> bool:
    return type(x) is not torch.Tensor and isinstance(x, getattr(_api(), "DTensor", ()))


def _cuts(mesh: Any, placements: Sequence[Any]) -> dict[int, int]:
    """Into how many pieces each axis is cut."""
    cuts: dict[int, int] = {}
    for size, placement in zip(mesh.shape, placements, strict=True):
        if type(placement).__name__ in _SHARDS:
            cuts[placement.dim] = cuts.get(placement.dim, 1) * size
    return cuts


def layout_of(x: Any) -> Device:
    mesh, placements = x.device_mesh, tuple(x.placements)
    uneven = tuple((axis, x.shape[axis]) for axis, count in _cuts(mesh, placements).items() if x.shape[axis] % count)
    number = None if mesh.device_type == "cpu" else _devices.current(mesh.device_type) if x.is_meta else x.device.index
    return Device(mesh.device_type, number, mesh.size(), Layout(id(mesh), mesh, placements, uneven))


def is_layout(device: Device) -> bool:
    return isinstance(device.detail, Layout)


def leaves_process(layout: Device) -> bool:
    return True  # also with one process, so that a program does not change as it grows


def stays(x: Any, device: Device) -> bool:
    return device.covers(Device(x.device.type, x.device.index))


def _take(intervals: Sequence[_Interval], start: int, stop: int) -> list[_Interval]:
    """Positions `start` to `stop` of the intervals laid end to end."""
    taken = []
    for low, high in intervals:
        if max(start, 0) < min(stop, high - low):
            taken.append((low + max(start, 0), low + min(stop, high - low)))
        start, stop = start - (high - low), stop - (high - low)
    return taken


def _chunk(intervals: Sequence[_Interval], count: int, n: int) -> list[_Interval]:
    """As `torch.chunk` cuts: the last pieces are short, or empty."""
    size = -(-sum(high - low for low, high in intervals) // count)
    return _take(intervals, n * size, (n + 1) * size)


def _check_order(mesh: Any, placements: Sequence[Any]) -> None:
    for n, placement in enumerate(placements):
        if type(placement).__name__ in _SHARDS and bool((mesh.mesh.diff(dim=n) < 0).any()):
            raise UnsupportedArrayError(
                f"the ranks of this DTensor's mesh descend along its axis {n}, and there torch's own calls disagree on "
                "which rank holds which piece. Make the mesh with ascending ranks."
            )


def _box(mesh: Any, placements: Sequence[Any], shape: Sequence[int]) -> _Box:
    """What this rank holds. The placements cut one after another, each within what the last one left."""
    coordinates = mesh.get_coordinate()
    if coordinates is None:
        raise UnsupportedArrayError("this rank is not in the DTensor's mesh. Convert it only on the ranks that are.")
    _check_order(mesh, placements)
    axes: list[list[_Interval]] = [[(0, length)] for length in shape]
    for size, n, placement in zip(mesh.shape, coordinates, placements, strict=True):
        if placement.is_partial():
            raise UnsupportedArrayError(
                f"this DTensor is {placement!r}: each rank holds one term of a reduction that has yet to be made. "
                "Call tensorbridge.gather on every rank, or redistribute it first."
            )
        if type(placement).__name__ in _SHARDS:
            groups, held = getattr(placement, "split_factor", 1), axes[placement.dim]
            if sum(high - low for low, high in held) % groups:
                raise _irregular(placements)
            axes[placement.dim] = [part for k in range(groups) for part in _chunk(_chunk(held, groups, k), size, n)]
        elif not placement.is_replicate():
            raise _irregular(placements)
    if any(first[1] != second[0] for axis in axes for first, second in itertools.pairwise(axis)):
        raise _irregular(placements)
    return tuple((axis[0][0], axis[-1][1]) if axis else (0, 0) for axis in axes)


def _irregular(placements: Sequence[Any]) -> UnsupportedArrayError:
    return UnsupportedArrayError(
        f"under the placements {tuple(placements)}, this rank's tensor is not known to be one block of the DTensor. "
        "Redistribute it to Shard or Replicate, take x.to_local(), or call tensorbridge.gather on every rank."
    )


def _local(x: Any) -> Any:
    """With the gradient that `x` needs, even under no_grad, so that its memory stays protected."""
    with torch.inference_mode(x.is_inference()), torch.enable_grad():
        local = x.to_local()
    return local.wait() if hasattr(local, "wait") else local  # for a collective that has already been started


def pieces(x: Any) -> list[tuple[_Box, Any]]:
    box, local = _box(x.device_mesh, x.placements, x.shape), _local(x)
    if tuple(local.shape) != tuple(stop - start for start, stop in box):
        raise _irregular(x.placements)
    return [(box, local)]


def join(grid: Mapping[tuple[int, ...], Any]) -> Any:
    (piece,) = grid.values()  # a rank has one device
    return piece


def local_shape(x: Any) -> tuple[int, ...]:
    return tuple(_local(x).shape)


def global_shape(layout: Device, local: tuple[int, ...]) -> tuple[int, ...]:
    _, mesh, placements, uneven = layout.detail
    cuts = _cuts(mesh, placements)
    if max(cuts, default=-1) >= len(local):
        raise InvalidArgumentError(
            f"a part of shape {local} has too few axes for {placements}. Give it an axis to be split along, or "
            'convert it by itself with part="whole" if it is the same on each process.'
        )
    shape = tuple(dict(uneven).get(axis, length * cuts.get(axis, 1)) for axis, length in enumerate(local))
    expected = tuple(stop - start for start, stop in _box(mesh, placements, shape))
    if local != expected:
        raise InvalidArgumentError(
            f"the example is split unevenly, so this rank's part must have shape {expected}, and not {local}. "
            "For parts of another length, give an example that is split evenly."
        )
    return shape


def fit(layout: Device, shape: tuple[int, ...], is_strict: bool) -> Device:
    detail = layout.detail
    if max(_cuts(detail.mesh, detail.placements), default=-1) < len(shape):
        return layout
    return layout._replace(detail=detail._replace(placements=(_api().Replicate(),) * len(detail.placements)))


def wanted(layout: Device, shape: tuple[int, ...]) -> list[tuple[_Box, Device]]:
    device = CPU if layout.is_host else Device(layout.kind, layout.number)
    return [(_box(layout.detail.mesh, layout.detail.placements, shape), device)]


def assemble(layout: Device, shape: tuple[int, ...], pieces: Sequence[Any]) -> Any:
    _, mesh, placements, _ = layout.detail
    form = {"shape": torch.Size(shape), "stride": _layout.dense_strides(shape, 1)}
    return _api().DTensor.from_local(pieces[0], mesh, placements, run_check=False, **form)


def replicate(x: Any) -> Any:
    _check_order(x.device_mesh, x.placements)
    if x.device_mesh.get_coordinate() is None:
        raise UnsupportedArrayError("this rank is not in the DTensor's mesh. Gather it only on the ranks that are.")
    with torch.no_grad():
        whole = x.detach().full_tensor()
    return whole.wait() if hasattr(whole, "wait") else whole


def rank() -> tuple[int, int] | None:
    group = torch.distributed
    return (group.get_rank(), group.get_world_size()) if group.is_available() and group.is_initialized() else None
