"""Every reason to copy. An array with none of these is shared."""

from __future__ import annotations

from collections.abc import Iterator

from .._core import _dtypes, _facts
from .._core._devices import Device
from .._core._dtypes import DType
from .._core._facts import Facts, SourceState
from .._core._options import Options
from .._core._protocol import Capabilities
from ._recipe import Obstacle

PROTECTED = {
    "readonly": "is read-only",
    "immutable": "must never change",
    "autograd": "may be needed by autograd",
}
_REVERSED = Obstacle("it has a negative stride")


def asks_nothing(options: Options) -> bool:
    """Whether `requested` finds nothing in any array that stays where it is."""
    casts = options.dtype is not None or options.by_kind
    reshapes = options.order != "K" or options.sparse is False or options.part is not None
    return not (options.copy or casts or options.writable or reshapes)


def requested(facts: Facts, target: Capabilities, device: Device, options: Options) -> Iterator[Obstacle]:
    """What the caller asked for that the source, as it stands, is not."""
    state = facts.state
    if options.copy:
        yield Obstacle("copy=True asks for a copy")
    if options.dtype is not None and options.dtype != facts.dtype:
        is_held = target.dtypes is None or _dtypes.name_of(facts.dtype) in target.dtypes
        yield Obstacle(f"its dtype changes from {facts.dtype} to {options.dtype}", "Leave out dtype=" * is_held)
    if _moves(state, device, options):
        yield Obstacle(f"it moves from {state.device} to {device}")
    if options.order != "K" and not facts.is_dense(options.order):
        yield Obstacle(f"it is not in {options.order} order", 'Pass order="K"')
    if options.writable and state.access in PROTECTED:
        yield Obstacle(f"you will write, and the source {PROTECTED[state.access]}", "Leave out writable=True")


def _moves(state: SourceState, device: Device, options: Options) -> bool:
    if device.covers(state.device):
        return False
    if device.is_host and state.device.is_host and device.number is None and device.spread == 1:
        return False
    return not (state.managed and device.is_host and options.copy is False)


def between_frameworks(
    facts: Facts, target: Capabilities, device: Device, options: Options, dtype: DType, narrows: bool, meet: bool
) -> Iterator[Obstacle]:
    """What stands between this array and another framework. `meet` says that DLPack could carry it."""
    state = facts.state
    if state.obstacle:
        yield Obstacle(state.obstacle)
    if options.copy is None and not state.fresh:
        yield from _of_ownership(state, target, device, options)
    if options.dtype is None and narrows:
        yield Obstacle(f"{target.name} narrows {facts.dtype} to {dtype}", target.narrowing_remedy)
    elif options.dtype is None and dtype != facts.dtype:
        yield Obstacle("its bytes are not in this machine's order")
    if _dtypes.name_of(dtype) in target.copied_dtypes:
        yield Obstacle(f"{target.name} cannot adopt {dtype} memory")
    elif not state.device.is_host and not device.is_host:
        if not meet:
            yield Obstacle(f"{state.reader} and {target.name} cannot share it on {state.device}")
        elif facts.layout & _facts.REVERSED:
            yield _REVERSED
            return
    if not (state.fresh and state.obstacle):  # where an allocator put memory built for this call is chance
        yield from of_layout(facts, target)


def _of_ownership(state: SourceState, target: Capabilities, device: Device, options: Options) -> Iterator[Obstacle]:
    """The promises: immutable arrays never change, and protected memory is never written."""
    if state.access == "queued":
        yield Obstacle(f"{state.name} may write to it later than the line that asked")
    elif target.access == "queued":
        if not (options.donate and state.access == "writable"):
            yield Obstacle(f"{target.name} may read or write it later than the line that asked")
    elif target.access == "immutable":
        if state.access != "immutable" and not (options.donate and state.access != "autograd"):
            yield Obstacle(f"{target.name} arrays must never change, and the source's memory could")
        elif target.reuses_memory and not (device.is_host or state.device.is_host):
            yield Obstacle(f"on a device, {target.name} writes over an array that is donated to a compiled function")
    elif target.access == "writable" and state.access in PROTECTED and options.writable is None:
        yield Obstacle(f"the source {PROTECTED[state.access]}, and {target.name} has no read-only arrays")


def of_layout(facts: Facts, target: Capabilities) -> Iterator[Obstacle]:
    """Why `target` cannot adopt this memory as it lies."""
    if target.layout == "any" or _dtypes.name_of(facts.dtype) == _dtypes.STRING:
        return
    if target.layout == "forward":
        if facts.layout & _facts.REVERSED:
            yield _REVERSED
        elif facts.layout & _facts.PARTIAL_STRIDES:
            yield Obstacle("its strides are not whole elements")
    elif not facts.is_dense("C" if target.layout == "c" else "K"):
        yield Obstacle("it is not contiguous" + (" in C order" if target.layout == "c" else ""))
    boundary = max(target.alignment, facts.dtype.itemsize)
    if facts.layout & (_facts.OFF_BOUNDARY if boundary == target.alignment else _facts.SPLIT_ITEMS):
        remedy = "Allocate it with tensorbridge.empty()" if facts.state.device.is_host else ""
        yield Obstacle(f"its data starts {{}} bytes past a {boundary}-byte boundary", remedy, boundary)
