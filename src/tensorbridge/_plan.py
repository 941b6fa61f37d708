"""Every rule about sharing and copying. `make_plan` is a pure function and touches no array."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from . import _dtypes, _layout
from ._devices import Device
from ._dtypes import DType
from ._errors import CopyRequiredError, InvalidArgumentError, UnsupportedArrayError, UnsupportedDtypeError
from ._options import Options
from ._text import format_bytes
from .backends._protocol import ArrayInfo, Capabilities

ROUTES = {
    "identity": "returned as it is",
    "native": "the framework's own operation",
    "host-view": "a view of the same host memory",
    "host-copy": "one pass into memory that the target adopts",
    "constructor": "read by the target's own constructor",
    "dlpack": "the same device memory, by DLPack",
    "device-copy": "copied on the device, then handed over by DLPack",
    "upload": "from the host to the device",
    "download": "from the device to the host",
    "staged": "from device to device, through the host",
}
_PROTECTED = {
    "readonly": "is read-only",
    "immutable": "must never change",
    "autograd": "may be needed by autograd",
}


class Steps(NamedTuple):
    """What the executor needs beyond the route."""

    dtype: DType
    device: Device
    order: str = "K"
    narrows: bool = False
    repacks: bool = False  # one pass over host memory, for dtype, layout or ownership
    source_copies: bool = False  # on the device, before the handover
    target_copies: bool = False  # on the device, after it


@dataclass(frozen=True)
class Plan:
    """What a conversion will do. `explain` returns it, and the conversion carries it out."""

    source: str
    target: str
    shares: bool
    copies: int
    nbytes: int
    writable: bool
    syncs: bool | None
    route: str
    reasons: tuple[str, ...]
    _steps: Steps = field(repr=False, compare=False)

    def __str__(self) -> str:
        action = "share" if self.shares else "copy" if self.copies == 1 else f"{self.copies} copies of"
        waits = {True: "waits", False: "does not wait", None: "may wait"}[self.syncs]
        writes = "may be written" if self.writable else "must not be written"
        return "\n".join(
            [
                f"{self.source} -> {self.target}: {action} {format_bytes(self.nbytes)}",
                f"  route: {self.route} ({ROUTES[self.route]})",
                *(f"  because {reason}" for reason in self.reasons),
                f"  the result {writes}; the host {waits}",
            ]
        )


class Obstacle(NamedTuple):
    """A reason to copy, and what would remove it."""

    cause: str
    remedy: str = ""


def make_plan(info: ArrayInfo, source: Capabilities, target: Capabilities, device: Device, options: Options) -> Plan:
    """Decide how the array described by `info` reaches `target` on `device`."""
    same = info.backend == target.name and not info.fresh
    requested = list(_requested_changes(info, device, options))
    unchanged = same and not requested
    if info.refusal is not None and not (unchanged or (same and info.traced)):
        raise info.refusal
    steps = Steps(info.dtype, device)
    obstacles = []
    if not unchanged:
        dtype, narrows = _result_dtype(info, target, options)
        steps = Steps(dtype, device, _result_order(info, target, options), narrows)
        _check_size(info, target)
        obstacles = requested if same else requested + _obstacles(info, source, target, steps, options)
    nbytes = math.prod(info.shape) * steps.dtype.itemsize
    if obstacles and options.copy is False:
        raise copy_required(info, target, obstacles, nbytes)

    pending = None if info.ready is None else not info.ready
    syncs: bool | None
    if unchanged:
        route, copies, syncs = "identity", 0, False
    elif same and source.name == target.name and _stays_in_framework(info, steps):
        route, copies = "native", 1
        syncs = device.is_host and not info.device.is_host
    elif info.device.is_host or (info.managed and device.is_host and not obstacles):
        route, copies, steps = _from_host(info, target, steps, options, bool(obstacles))
        syncs = pending
    elif _meet_on_device(info, source, target, steps):
        steps = _choose_copier(info, source, steps) if obstacles else steps
        route = "device-copy" if obstacles else "dlpack"
        copies = steps.source_copies + steps.target_copies
        ordered = source.orders_streams and target.orders_streams
        syncs = False if ordered else True if steps.source_copies else pending
    else:
        repacks = steps.dtype != info.dtype or not source.downloads_in_place or steps.order == "F"
        steps = steps._replace(repacks=repacks)
        route = "download" if device.is_host else "staged"
        copies, syncs = 1 + repacks + _target_copies(target, steps), True

    shares = copies == 0
    writable = (
        target.access != "immutable" and options.writable is not False and not (shares and info.access in _PROTECTED)
    )
    reasons = tuple(obstacle.cause for obstacle in obstacles)
    return Plan(info.backend, target.name, shares, copies, nbytes, writable, syncs, route, reasons, steps)


def copy_required(info: ArrayInfo, target: Capabilities, obstacles: list[Obstacle], nbytes: int) -> CopyRequiredError:
    causes = "; ".join(obstacle.cause for obstacle in obstacles)
    remedy = obstacles[0].remedy if len(obstacles) == 1 else ""
    return CopyRequiredError(
        f"cannot share this {info.backend} array with {target.name}: {causes}. "
        f"{remedy + ', or pass' if remedy else 'Pass'} copy=None to allow a copy ({format_bytes(nbytes)})."
    )


def _requested_changes(info: ArrayInfo, device: Device, options: Options) -> Iterator[Obstacle]:
    """What the caller asked for that the source, as it stands, is not."""
    if options.copy:
        yield Obstacle("copy=True asks for a copy")
    if options.dtype is not None and options.dtype != info.dtype:
        yield Obstacle(f"its dtype changes from {info.dtype} to {options.dtype}", "Leave out dtype=")
    if _moves(info, device, options):
        yield Obstacle(f"it moves from {info.device} to {device}")
    if options.order != "K" and not info.is_dense(options.order):
        yield Obstacle(f"it is not in {options.order} order", 'Pass order="K"')
    if options.writable and info.access in _PROTECTED:
        yield Obstacle(f"you will write, and the source {_PROTECTED[info.access]}", "Leave out writable=True")


def _moves(info: ArrayInfo, device: Device, options: Options) -> bool:
    if device.covers(info.device):
        return False
    if device.is_host and info.device.is_host and device.number is None and device.spread == 1:
        return False
    return not (info.managed and device.is_host and options.copy is False)


def _obstacles(
    info: ArrayInfo, source: Capabilities, target: Capabilities, steps: Steps, options: Options
) -> list[Obstacle]:
    found = [Obstacle(info.obstacle)] if info.obstacle else []
    if options.copy is None and not info.fresh:
        found += _ownership_obstacles(info, target, options)
    if options.dtype is None and steps.narrows:
        found.append(Obstacle(f"{target.name} narrows {info.dtype} to {steps.dtype}", target.narrowing_remedy))
    elif options.dtype is None and steps.dtype != info.dtype:
        found.append(Obstacle("its bytes are not in this machine's order"))
    if _dtypes.name_of(steps.dtype) in target.copied_dtypes:
        found.append(Obstacle(f"{target.name} cannot adopt {steps.dtype} memory"))
    elif not info.device.is_host and not steps.device.is_host:
        if not _meet_on_device(info, source, target, steps):
            found.append(Obstacle(f"{source.name} and {target.name} cannot share it on {info.device}"))
        elif info.strides and min(_layout.live_strides(info.shape, info.strides), default=0) < 0:
            return [*found, Obstacle("it has a negative stride")]
    return found + list(layout_obstacles(info, target))


def _ownership_obstacles(info: ArrayInfo, target: Capabilities, options: Options) -> Iterator[Obstacle]:
    """The promises: immutable arrays never change, and protected memory is never written."""
    if info.access == "queued":
        yield Obstacle(f"{info.backend} may write to it later than the line that asked")
    elif target.access == "queued":
        if not (options.donate and info.access == "writable"):
            yield Obstacle(f"{target.name} may read or write it later than the line that asked")
    elif target.access == "immutable":
        if info.access != "immutable" and not (options.donate and info.access != "autograd"):
            yield Obstacle(f"{target.name} arrays must never change, and the source's memory could")
    elif target.access == "writable" and info.access in _PROTECTED and options.writable is None:
        yield Obstacle(f"the source {_PROTECTED[info.access]}, and {target.name} has no read-only arrays")


def layout_obstacles(info: ArrayInfo, target: Capabilities) -> Iterator[Obstacle]:
    """Why `target` cannot adopt this memory as it lies."""
    if target.layout == "any" or 0 in info.shape or _dtypes.name_of(info.dtype) == _dtypes.STRING:
        return
    itemsize = info.dtype.itemsize or 1
    if target.layout == "forward":
        strides = _layout.live_strides(info.shape, info.strides) if info.strides else []
        if min(strides, default=0) < 0:
            yield Obstacle("it has a negative stride")
        elif any(step % itemsize for step in strides):
            yield Obstacle("its strides are not whole elements")
    elif not info.is_dense("K" if target.layout == "dense" else "C"):
        yield Obstacle("it is not contiguous" + (" in C order" if target.layout == "c" else ""))
    boundary = max(target.alignment, itemsize)
    if info.address is not None and info.address % boundary:
        yield Obstacle(
            f"its data starts {info.address % boundary} bytes past a {boundary}-byte boundary",
            "Allocate it with tensorbridge.empty()" if info.device.is_host else "",
        )


def _result_dtype(info: ArrayInfo, target: Capabilities, options: Options) -> tuple[DType, bool]:
    """The dtype that arrives, and whether the target forced it to be narrower."""
    dtype = info.dtype if options.dtype is None else options.dtype
    if target.dtypes is None or (info.backend == target.name and dtype == info.dtype):
        return dtype, False
    name = _dtypes.name_of(dtype)
    if options.dtype is None and name in target.narrowing:
        return _dtypes.resolve(target.narrowing[name]), True
    if name in target.dtypes and (dtype.isnative or options.dtype is None):
        return _dtypes.native(dtype), False
    what = f"strings or objects (dtype {dtype})" if name == _dtypes.STRING else f"dtype {dtype}"
    held = ", ".join(name for name in _dtypes.NUMERIC if name in target.dtypes)
    remedy = f"{target.narrowing_remedy}, or pass" if name in target.narrowing else "Pass"
    raise UnsupportedDtypeError(f"{target.name} cannot hold {what}. {remedy} dtype= with one of: {held}.")


def _result_order(info: ArrayInfo, target: Capabilities, options: Options) -> str:
    """The order of a copy. "K" keeps the source's, which is cheapest, where strides are natural."""
    if options.order == "F" and sum(n > 1 for n in info.shape) > 1 and 0 not in info.shape:
        if target.layout == "c":
            raise InvalidArgumentError(f'{target.name} has no Fortran order. Pass order="K" or order="C".')
        return "F"
    return "K" if options.order == "K" and target.layout in ("any", "forward") else "C"


def _check_size(info: ArrayInfo, target: Capabilities) -> None:
    if target.max_elements is not None and math.prod(info.shape) > target.max_elements:
        raise UnsupportedArrayError(
            f"{target.name} holds at most {target.max_elements} elements in an array, and this one has "
            f"{math.prod(info.shape)}. Convert it in slices."
        )


def _stays_in_framework(info: ArrayInfo, steps: Steps) -> bool:
    """Whether to use the framework's own operation, which keeps gradients, sharding and queues."""
    if info.traced or info.access == "autograd":
        return True
    if not (info.device.is_host and steps.device.is_host) or max(info.device.spread, steps.device.spread) > 1:
        return True
    return info.ready is not True and steps.dtype == info.dtype and steps.order != "F"


def _target_copies(target: Capabilities, steps: Steps) -> bool:
    return not steps.device.is_host or _dtypes.name_of(steps.dtype) in target.copied_dtypes


def _from_host(
    info: ArrayInfo, target: Capabilities, steps: Steps, options: Options, must_copy: bool
) -> tuple[str, int, Steps]:
    if not must_copy:
        return "host-view", 0, steps
    casts = steps.dtype != info.dtype
    if _target_copies(target, steps):
        order = "F" if steps.order == "F" else "C"
        repacks = casts or not info.is_dense(order) or any(layout_obstacles(info, _ELEMENTWISE))
        repacks = repacks or (info.obstacle is not None and not info.fresh)
        route = "constructor" if steps.device.is_host else "upload"
        return route, 1 + repacks, steps._replace(order=order, repacks=repacks)
    # Memory that the source built for this call alone is already the copy.
    fits = info.fresh and info.access == "writable" and not casts and not any(layout_obstacles(info, target))
    fits = fits and (options.order == "K" or info.is_dense(options.order))
    return "host-copy", 1, steps._replace(repacks=not fits)


_ELEMENTWISE = Capabilities("a transfer", layout="forward")


def _meet_on_device(info: ArrayInfo, source: Capabilities, target: Capabilities, steps: Steps) -> bool:
    """Whether DLPack can carry the array. Narrowing checks values, and does that on the host."""
    kind = info.device.kind
    names = {_dtypes.name_of(steps.dtype), _dtypes.name_of(info.dtype)}
    return (
        kind == steps.device.kind
        and kind in source.dlpack_devices
        and kind in target.dlpack_devices
        and info.device.spread == steps.device.spread == 1
        and not steps.narrows
        and not names & (source.copied_dtypes | target.copied_dtypes)
        and (_can_make(source, steps) or _holds(target, info.dtype))
    )


def _holds(backend: Capabilities, dtype: DType) -> bool:
    return backend.dtypes is None or _dtypes.name_of(dtype) in backend.dtypes


def _can_make(source: Capabilities, steps: Steps) -> bool:
    return _holds(source, steps.dtype) and (steps.order != "F" or source.layout in ("any", "forward"))


def _choose_copier(info: ArrayInfo, source: Capabilities, steps: Steps) -> Steps:
    """The source copies where it can: its own later writes then queue behind the copy."""
    if _can_make(source, steps):
        return steps._replace(source_copies=True)
    stable = info.access == "immutable" and steps.device.covers(info.device)
    return steps._replace(source_copies=not stable, target_copies=True)
