"""All that the planner may know about an array. Facts are hashable, and hold no size and no address."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from . import _layout
from ._devices import CPU, Device
from ._dtypes import DType
from ._protocol import Access, ArrayInfo, Backend, Capabilities

# The flags of a layout class, in the order of _native/view.c.
EMPTY = 1
ROW_MAJOR = 2
COLUMN_MAJOR = 4
DENSE = 8  # gapless, in some order of its axes
SEVERAL_AXES = 16  # that are longer than 1
REVERSED = 32
PARTIAL_STRIDES = 64  # that are not whole elements
SPLIT_ITEMS = 128  # the address is no multiple of the item size
OFF_BOUNDARY = 256  # nor of the target's alignment
ROW, ROWS = ROW_MAJOR | DENSE | COLUMN_MAJOR, ROW_MAJOR | DENSE | SEVERAL_AXES  # the two classes of C order


# What the framework that holds a device array can do with it. Its narrowing does not count, and cannot be hashed.
_NO_NARROWING: Any = ()
_ANY_CARRIER = Capabilities("", dtypes=None, layout="any", narrowing=_NO_NARROWING)


@dataclass(frozen=True, eq=False)
class SourceState:
    """The source's framework, device, access and readiness. It is hashed by identity, so equal ones are shared."""

    name: str
    reader: str  # the backend that reads it, which for pandas and the like is NumPy
    access: Access
    obstacle: str | None = None
    fresh: bool = False
    device: Device = CPU
    ready: bool | None = True
    located: bool = True  # its address is known
    refused: bool = False
    traced: bool = False
    managed: bool = False
    carrier: Capabilities = _ANY_CARRIER
    producer: str | None = None  # of another library's CUDA memory: "named" or "unknown", as its stream is
    loss: str | None = None  # the warning, if it has a meaning that its values alone do not

    @property
    def is_at_hand(self) -> bool:
        """Whether its values can be read with no wait."""
        return bool(self.ready) and self.device.is_host and not self.refused


class Facts(NamedTuple):
    """The source's state, its dtype, and its layout class: the flags above that hold for it."""

    state: SourceState
    dtype: DType
    layout: int

    def is_dense(self, order: str) -> bool:
        return bool(self.layout & (ROW_MAJOR if order == "C" else COLUMN_MAJOR if order == "F" else DENSE))


shared_state = functools.lru_cache(maxsize=1024)(SourceState)


def carrier_of(backend: Backend) -> Capabilities:
    can = backend.capabilities()
    sets: Any = {name: frozenset(x) for name, x in can._asdict().items() if isinstance(x, set | list)}
    return can._replace(narrowing=_NO_NARROWING, **sets)


def state_of(info: ArrayInfo, backend: Backend, loss: str | None = None) -> SourceState:
    fields: dict[str, Any] = {
        "obstacle": info.obstacle,
        "fresh": info.fresh,
        "device": info.device,
        "ready": info.ready,
        "located": info.address is not None,
        "refused": info.refusal is not None,
        "traced": info.traced,
        "loss": loss,
    }
    if not info.device.is_host:
        fields.update(managed=info.managed, carrier=carrier_of(backend))
    try:
        return shared_state(info.backend, backend.name, info.access, **fields)
    except TypeError:  # a plug-in may keep anything in a device's detail
        return SourceState(info.backend, backend.name, info.access, **fields)


def layout_class(info: ArrayInfo, alignment: int) -> int:
    """The flags that hold for this array and a target with this alignment. An unknown address passes as aligned."""
    _, shape, dtype, strides, address = info[:5]
    itemsize, address = dtype.itemsize or 1, address or 0
    if 0 in shape:
        return EMPTY | ROW
    flags = (SPLIT_ITEMS if address % itemsize else 0) | (OFF_BOUNDARY if address % alignment else 0)
    several = len(shape) - shape.count(1) > 1
    if not strides or _layout.is_dense(shape, strides, itemsize, "C"):
        return flags | (ROWS if several else ROW)
    flags |= SEVERAL_AXES * several
    if _layout.is_dense(shape, strides, itemsize, "K"):
        return flags | DENSE | COLUMN_MAJOR * _layout.is_dense(shape, strides, itemsize, "F")
    live = _layout.live_strides(shape, strides)
    return flags | REVERSED * (min(live) < 0) | PARTIAL_STRIDES * any(step % itemsize for step in live)
