"""A conversion whose source or target spans processes: finding each wanted box among those that are held."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from .._core import _memory
from .._core._devices import CPU, Device
from .._core._errors import BridgeError, CopyRequiredError, GradientError, InvalidArgumentError, UnsupportedArrayError
from .._core._options import Options
from .._core._protocol import Backend
from .._core._view import Reader
from .._plan import _obstacles
from .._plan._explanation import Plan
from .._sources import backend_of, is_array
from .._sources._sparse import adapter_of
from .._sources._wrappers import framework_array
from ..backends import _registry
from . import _boxes
from ._boxes import Box
from ._hooks import Sharding, sharding_of, spans_processes

Held = list[tuple[Box, Any]]
_SLICED_AS_VIEWS = ("numpy", "torch", "cupy")
_SLICED = "a piece has to be cut from it first"
_GATHER = "call tensorbridge.gather on every process"
_WHICH_PART = (
    "this array is going to a target that spans processes, and is taken to be the whole array, the same on each. "
    'Pass part="whole" if it is, or part="local" if it is this process\'s part, as a batch usually is.'
)


class Request(Protocol):
    """The runtime's, which is a layer above."""

    backend: Backend
    device: Device | None
    options: Options

    def variant(self, **changes: Any) -> Any: ...
    def reader_for(self, x: Any) -> Reader: ...


class Engine(NamedTuple):
    """The executor's calls, through which each piece goes."""

    open: Callable[[Any, Any], Any]  # reads and plans one array
    start: Callable[..., Any]
    warn: Callable[[str, type[Warning]], None]


def is_split(request: Request) -> bool:
    """Whether results are assembled from pieces. With `part`, one process behaves as several would."""
    hooks, device = request.backend._shard_hooks(), request.device
    if hooks is None or device is None or not hooks.is_layout(device):
        return False
    return request.options.part is not None or hooks.leaves_process(device)


def check_example(example: tuple[Backend, Device | None], device: Device | None) -> None:
    """With part=, the layout of an example is what was asked for, and `device` must not take its place."""
    if spans_processes(*example) and not spans_processes(example[0], device):
        raise InvalidArgumentError(
            f"the example spans processes, and device={str(device)!r} would give an ordinary array. Leave out device=."
        )


def open_distributed(x: Any, request: Request, engine: Engine) -> Any:
    """What the executor is to run: an `Assembling`, or the job for one piece. None for an ordinary conversion."""
    x = framework_array(x)
    source, layout = sharding_of(x), request.device if is_split(request) else None
    if source is None and layout is None:
        return None
    owner, options = _registry.find(x), request.options
    if owner is request.backend:
        if owner._tape_hooks().is_symbolic(x):  # the trace decides where it is
            return None
        if source is not None and _keeps_layout(x, source, request):
            if _obstacles.asks_nothing(options._replace(part=None)):
                is_plain = request.device is None and options.part is None
                return None if is_plain else engine.open(x, request.variant(device=None, part=None))
            layout = owner.device_of(x)
    if source is None:
        assert layout is not None
        return _from_one_process(x, layout, request, engine)
    held, shape = source.pieces(x), tuple(x.shape)
    if layout is not None:
        layout = request.backend._shard_hooks().fit(layout, shape, options.part is not None)
        return Assembling(held, source, layout, shape, request, engine)
    if options.part == "local":
        return engine.open(_join(held, source), request)
    found = _find(_boxes.whole(shape), held, source, request.device)
    if found is None:
        raise UnsupportedArrayError(
            f"this process holds only {_spell(held)} of this {x.__class__.__name__} of shape {shape}. "
            f'Pass part="local" for that part, {_GATHER} for all of it, or give a target that is split in the same way.'
        )
    return engine.open(found[1], request)


def _keeps_layout(x: Any, hooks: Sharding, request: Request) -> bool:
    device, options = request.device, request.options
    if device is not None and hooks.is_layout(device):
        return bool(device == request.backend.device_of(x))
    return options.part is None and not options.in_background and (device is None or hooks.stays(x, device))


def _spell(held: Held) -> str:
    return ", ".join(map(_boxes.spell, dict(held)))


def _join(held: Held, hooks: Sharding) -> Any:
    """The pieces as one array, with the gaps between them closed."""
    pieces = dict(held)
    if len(pieces) == 1:
        return held[0][1]
    if not _boxes.is_grid(pieces):
        raise _scattered(list(pieces))
    return hooks.join({cell: pieces[box] for box, cell in _boxes.cells(pieces).items()})


def _scattered(boxes: Sequence[Box]) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"this process's pieces, {', '.join(map(_boxes.spell, boxes))}, do not make one array, so there is no local "
        "part. Arrange the mesh so that the devices of each process form a block of it."
    )


def _find(box: Box, held: Held, hooks: Sharding | None, device: Device | None) -> tuple[Box, Any] | None:
    """An array that holds `box`, on `device` if there is a choice, and the box that it holds in all."""
    around = [(outer, x) for outer, x in held if _boxes.contains(outer, box)]
    if len(around) > 1 and device is not None:
        around = [each for each in around if _is_on(each[1], device)] or around
    if around:
        return around[0]
    touching = [(outer, x) for outer, x in held if _boxes.overlap(outer, box)]
    union = _boxes.union(dict(touching)) if touching else None
    if hooks is None or union is None or not _boxes.contains(union, box):
        return None
    return union, _join(touching, hooks)


def _is_on(x: Any, device: Device) -> bool:
    owner = _registry.find(x)
    here = None if owner is None else owner.device_of(x)
    return here is not None and device.covers(here)


def _from_one_process(x: Any, layout: Device, request: Request, engine: Engine) -> Assembling:
    """An ordinary array is the whole, or with part="local" this process's part."""
    if adapter_of(x) is not None:
        raise UnsupportedArrayError(
            "a sparse array cannot be split over devices. Make it dense first, with to_numpy(x, sparse=False)."
        )
    view, part, target = request.reader_for(x).open(x), request.options.part, request.backend._shard_hooks()
    is_own_key = view.backend is request.backend and view.info.traced and view.info.dtype.kind == "V"
    if view.info.refusal is not None and not is_own_key:
        raise view.info.refusal
    shape = view.info.shape
    if view.host is not None and view.backend is not request.backend and not isinstance(x, np.ndarray):
        x = view.host if view.state.access == "writable" else _memory.read_only(view.host)  # so it is read only once
    if part != "local":
        if part is None:
            engine.warn(_WHICH_PART, RuntimeWarning)
        layout = target.fit(layout, shape, part is not None)
        is_cut = any(box != _boxes.whole(shape) for box, _ in target.wanted(layout, shape))
        if is_cut and request.options.copy is None:  # a view of one piece would keep all the others alive
            request = request.variant(copy=True)
        return Assembling([(_boxes.whole(shape), x)], None, layout, shape, request, engine)
    shape = target.global_shape(layout, shape)
    boxes = [box for box, _ in target.wanted(layout, shape)]
    if not _boxes.is_grid(boxes):
        raise _scattered(boxes)
    return Assembling([(_boxes.whole(view.info.shape), x)], None, layout, shape, request, engine, _boxes.packed(boxes))


class _Piece(NamedTuple):
    """One of the target's pieces: `array[slices]`, converted as `request` says."""

    array: Any
    slices: tuple[slice, ...] | None  # None for all of it
    request: Any


def _as_view(piece: _Piece) -> _Piece:
    """The same piece with no slices, if a view of the array can be taken."""
    x, index, request = piece
    if index is None:
        return piece
    owner = _registry.find(x)
    if owner is not None and owner.name in _SLICED_AS_VIEWS:
        if owner is request.backend and owner._tape_hooks().is_differentiated(x):
            raise GradientError(
                "each process would get only the gradient of its own piece of this tensor. Detach it first."
            )
        return _Piece(x[index], None, request)
    host = request.reader_for(x).open(x).host if owner is not request.backend else _own_values(x, owner)
    return piece if host is None else _Piece(_memory.read_only(host)[index], None, request)


def _own_values(x: Any, owner: Backend) -> Any:
    """A request's reader does not offer the memory of the target's own arrays."""
    info = owner.describe(x)
    return owner.export(x) if info.ready and info.device.is_host and not (info.obstacle or info.refusal) else None


class Assembling:
    """An array on its way to a layout. `places` says where the wanted boxes are in `held`, if not where they belong."""

    def __init__(
        self,
        held: Held,
        source: Sharding | None,
        layout: Device,
        shape: tuple[int, ...],
        request: Request,
        engine: Engine,
        places: dict[Box, Box] | None = None,
    ) -> None:
        if request.options.order == "F":
            raise InvalidArgumentError('the pieces of a split array are in C order. Leave out order="F".')
        self._target: Sharding = request.backend._shard_hooks()
        self._layout, self._shape, self._engine, self._op = layout, shape, engine, f"to_{request.backend.name}"
        self._wanted = self._target.wanted(layout, shape)
        self._pieces = []
        for box, device in self._wanted:
            place = box if places is None else places[box]
            found = _find(place, held, source, device)
            if found is None:
                assert source is not None
                raise UnsupportedArrayError(
                    f"this process must hold {_boxes.spell(box)} of the result, and holds {_spell(held)} of the "
                    f"source. Only gather moves values between processes. Reshard the source with {source.RESHARD}, "
                    "or order the target's mesh as the source's: torch and JAX may number the processes differently."
                )
            outer, x = found
            index = None if _boxes.shape_of(outer) == _boxes.shape_of(place) else _boxes.index_within(outer, place)
            for_piece = request.variant(device=device, part=None, order="C", unsupported="raise")
            self._pieces.append(_as_view(_Piece(x, index, for_piece)))
        if request.options.copy is False and any(piece.slices is not None for piece in self._pieces):
            raise CopyRequiredError(
                f"cannot share this array with {request.backend.name}: {_SLICED}. Pass copy=None to allow a copy."
            )
        self._opened = [engine.open(piece.array, piece.request) for piece in self._pieces]  # which may refuse them

    def _start(self, x: Any, request: Any, box: Box) -> Any:
        return self._engine.start([x], request, functools.partial(_in_piece, box), self._op)

    def run(self) -> Any:
        on_host: dict[int, Any] = {}
        started = []
        for (x, index, request), (box, _) in zip(self._pieces, self._wanted, strict=True):
            if index is not None and not (is_array(x) and backend_of(x) == "jax"):  # which slices its own
                if id(x) not in on_host:
                    on_host[id(x)] = self._start(x, request.variant(device=CPU, copy=None), box).finish()[0]
                x, index, request = _as_view(_Piece(on_host[id(x)], index, request))
            started.append(self._start(x if index is None else _slice_in_jax(x, index), request, box))
        return self._target.assemble(self._layout, self._shape, [each.finish()[0] for each in started])

    def explain(self) -> Plan:
        plans: list[Plan] = [each.explain() for each in self._opened]
        is_sliced = any(piece.slices is not None for piece in self._pieces)
        copies, waits = max(plan.copies for plan in plans) + is_sliced, {plan.syncs for plan in plans}
        itemsize = self._opened[0].dtype.itemsize
        boxes = ", ".join(dict.fromkeys(_boxes.spell(box) for box, _ in self._wanted))
        reasons = [_SLICED] * is_sliced + [why for plan in plans for why in plan.reasons]
        return Plan(
            source=plans[0].source,
            target=plans[0].target,
            shares=not copies,
            copies=copies,
            nbytes=sum(int(np.prod(_boxes.shape_of(box))) * itemsize for box, _ in self._wanted),
            writable=plans[0].writable,
            syncs=True if True in waits else None if None in waits else False,
            route=max(plans, key=lambda plan: plan.copies).route,
            reasons=tuple(f"for {boxes} of {self._shape}, {why}" for why in dict.fromkeys(reasons)),
        )


def _slice_in_jax(x: Any, index: tuple[slice, ...]) -> Any:
    """On the host this is a copy like ours, so finishing it is no wait for the program's work."""
    jax = _registry.get("jax")
    is_at_hand, piece = jax._on_host(x) and jax.is_ready(x), jax._shard_hooks().cut(x, index)
    if is_at_hand:
        jax.wait(piece)
    return piece


def _in_piece(box: Box, error: BridgeError, n: int) -> BridgeError:
    return type(error)(f"in the piece {_boxes.spell(box)}: {error}")
