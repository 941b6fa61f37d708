"""The planner. It is a pure function, and its arguments are the cache's key."""

from __future__ import annotations

from .._core import _dtypes, _facts
from .._core._devices import Device
from .._core._dtypes import DType
from .._core._errors import InvalidArgumentError
from .._core._facts import Facts, SourceState
from .._core._options import Options
from .._core._protocol import Capabilities
from . import _casts, _obstacles
from ._recipe import Check, Obstacle, Recipe, Step

_ELEMENTWISE = Capabilities("a transfer", layout="forward")
_CHECKED_IN_PLACE = ("int64", "float64", "complex128")  # torch cannot compare uint64


def plan(facts: Facts, target: Capabilities, device: Device, options: Options) -> Recipe:
    """Decide how an array with these facts reaches `target` on `device`."""
    # Dtypes that differ only in fields or metadata are one key, so neither may reach the recipe.
    facts = facts._replace(dtype=_dtypes.plain(facts.dtype))
    options = options._replace(dtype=options.dtype_asked_for(facts.dtype))
    state, prefers_c = facts.state, target.layout == "c-preferred"
    if prefers_c and options.copy is not False:
        target, options = target._replace(layout="c"), options._replace(order=options.order.replace("F", "C"))
    stacked = state.fresh and state.traced and state.name == target.name  # by the target, from a list
    same = state.name == target.name and (stacked or not state.fresh)
    obstacles = tuple(_obstacles.requested(facts, target, device, options))
    if stacked and not obstacles:
        made = Recipe("native", ("require copy",) if options.copy is False else (), ("keep",), device, copies=1)
        return _finish(made._replace(obstacles=(Obstacle(state.obstacle or ""),)), facts, target, options)
    if same and not obstacles:
        return _finish(Recipe("identity", (), ("keep",), device), facts, target, options)
    if state.refused and not (same and state.traced):
        return Recipe("refused", ("refuse",), (), device)

    dtype, narrows = _casts.result_dtype(facts, target, device, options)
    order = _result_order(facts, target, options)
    checks_in_place = state.carrier.names_stream and _dtypes.name_of(facts.dtype) in _CHECKED_IN_PLACE
    meet = _meet_on_device(facts, target, device, dtype, order) and (checks_in_place or not narrows)
    if not same:
        obstacles += tuple(_obstacles.between_frameworks(facts, target, device, options, dtype, narrows, meet))
    checks: tuple[Check, ...] = () if target.max_elements is None else ("check size",)
    checks += ("require copy",) if obstacles and options.copy is False else ()
    checks += ("check integers",) if _casts.may_round_integers(facts.dtype, options) else ()
    checks += ("check objects",) if facts.dtype.kind == "O" and _dtypes.kind_of(dtype) and not state.refused else ()
    remedy = _casts.overflow_remedy(facts.dtype, dtype, target, options) if narrows else None
    draft = Recipe("", checks, (), device, dtype, order, narrows, remedy, obstacles=obstacles)

    if same and state.reader == target.name and _stays_in_framework(facts, target, draft):
        recipe = _natively(draft, state, target)
    elif state.device.is_host or (state.managed and device.is_host and not obstacles):
        recipe = _from_host(draft, facts, target, dtype, options)
    else:
        recipe = (_on_device if meet else _through_host)(draft, facts, target, options)
    if state.producer is not None and recipe.copies and not recipe.leaves_device:
        recipe = _holding_back(recipe, state, options)
    if recipe.upload_waits:
        recipe = recipe._replace(syncs=recipe.syncs or None)
    if prefers_c and not recipe.copies and not facts.is_dense("C"):
        recipe = recipe._replace(steps=(*recipe.steps, "warn of layout"))
    return _finish(recipe, facts, target, options)


def _holding_back(recipe: Recipe, state: SourceState, options: Options) -> Recipe:
    """Another library's memory is copied on a stream that is not its own, so its next write could come first."""
    steps = list(recipe.steps)
    steps.insert(steps.index("hand over") if "hand over" in steps else len(steps), "hold back")
    if state.producer == "named" or options.copy is False:
        return recipe._replace(steps=tuple(steps))
    cost = Obstacle(f"the host waits for the copy, as {state.name} names no stream that could wait for it")
    return recipe._replace(steps=tuple(steps), syncs=True, obstacles=(*recipe.obstacles, cost))


def _finish(recipe: Recipe, facts: Facts, target: Capabilities, options: Options) -> Recipe:
    """What holds on every route: who may write, what is tied, and what has to wait for an address."""
    state, steps, dtype = facts.state, list(recipe.steps), recipe.dtype
    keeps = recipe.route == "identity"
    shares_protected = not recipe.copies and state.access in _obstacles.PROTECTED
    writable = target.access != "immutable" and options.writable is not False and not shares_protected
    flags = target.access == "flagged" and not writable and (not keeps or options.writable is False)
    if flags or (recipe.route == "host-view" and state.access == "immutable"):
        steps.insert(steps.index("adopt") if recipe.route.startswith(("host", "download")) else len(steps), "protect")
    is_kept_whole = recipe.route in ("identity", "native") and target.name == "numpy"
    losses = [state.loss] if state.loss and not is_kept_whole else []
    if recipe.narrows and dtype is not None and _dtypes.is_inexact(dtype):
        losses.append(_casts.rounding(facts.dtype, dtype, target, options))
    if losses:
        steps.append("warn of loss")
    # Unfinished work was planned as if well placed.
    if not state.located and not state.obstacle and state.device.is_host and recipe.route != "native" and not keeps:
        steps = ["locate"]
    # Immutable arrays over one memory may only be equal constants.
    ties = state.located and state.access != "immutable" and not (keeps or state.obstacle or options.in_background)
    # A framework's own copy carries more than the memory: a gradient, a tangent, or a subclass's mask or unit.
    ties = ties and not (recipe.route == "native" and (state.traced or state.access == "autograd"))
    own_dtype = dtype is facts.dtype and options.dtype is None and not _is_held_number(target, facts.dtype)
    return recipe._replace(
        steps=tuple(steps),
        loss=" Also, ".join(losses) or None,
        writable=writable,
        ties=ties and not facts.layout & _facts.EMPTY,
        dtype=None if own_dtype else dtype,
    )


def returns_unread(target: Capabilities, options: Options) -> bool:
    """Whether the recipe for every array of `target` that stays where it is would be "keep" and nothing more."""
    return _obstacles.asks_nothing(options) and not (options.writable is False and target.access == "flagged")


def _is_held_number(target: Capabilities, dtype: DType) -> bool:
    return target.dtypes is not None and _is_number(dtype)


def _result_order(facts: Facts, target: Capabilities, options: Options) -> str:
    """The order of a copy. "K" keeps the source's, which is cheapest, where strides are natural."""
    if options.order == "F" and facts.layout & _facts.SEVERAL_AXES:
        if target.layout == "c":
            raise InvalidArgumentError(f'{target.name} has no Fortran order. Pass order="K" or order="C".')
        return "F"
    return "K" if options.order == "K" and target.layout in ("any", "forward") else "C"


def _is_sent(target: Capabilities, draft: Recipe) -> bool:
    """Whether we upload through our own pinned memory."""
    return target.names_stream and draft.device.kind == "cuda" and _is_number(draft.dtype)


def _is_received(facts: Facts, draft: Recipe) -> bool:
    state = facts.state
    reachable = state.carrier.names_stream and state.device.kind == "cuda" and state.located
    return reachable and _is_number(facts.dtype) and _is_number(draft.dtype)


def _is_number(dtype: DType | None) -> bool:
    return dtype is not None and _dtypes.name_of(dtype) in _dtypes.NUMERIC


def _stays_in_framework(facts: Facts, target: Capabilities, draft: Recipe) -> bool:
    """Whether to use the framework's own operation, which keeps gradients, sharding and queues."""
    state, device = facts.state, draft.device
    if state.traced or state.access == "autograd":
        return True
    if state.device.is_host != device.is_host:
        return not (_is_received(facts, draft) if device.is_host else _is_sent(target, draft))
    if not device.is_host or max(state.device.spread, device.spread) > 1:
        return True
    return state.ready is not True and draft.dtype == facts.dtype and draft.order != "F"


def _natively(draft: Recipe, state: SourceState, target: Capabilities) -> Recipe:
    lands = draft.device.is_host and not state.device.is_host
    # A framework that queues its operations also queues this one.
    blocks = state.device.is_host and not draft.device.is_host and target.uploads == "blocking"
    checked = draft.narrows and not state.refused
    return draft._replace(
        route="native",
        steps=("check fit", "transform") if checked else ("transform",),
        copies=1,
        syncs=lands or (checked and (not state.device.is_host or _pending(state))),
        leaves_device=lands,
        upload_waits=blocks and target.access != "queued",
    )


def _pending(state: SourceState) -> bool | None:
    return None if state.ready is None else not state.ready


def _target_copies(target: Capabilities, device: Device, dtype: DType) -> bool:
    return not device.is_host or _dtypes.name_of(dtype) in target.copied_dtypes


def _host_steps(repacks: bool, device: Device) -> tuple[Step, ...]:
    return ("copy" if repacks else "gather", "adopt" if device.is_host else "upload")


def _from_host(draft: Recipe, facts: Facts, target: Capabilities, dtype: DType, options: Options) -> Recipe:
    state, device, casts = facts.state, draft.device, dtype != facts.dtype
    draft = draft._replace(syncs=_pending(state))
    if not draft.obstacles:
        return draft._replace(route="host-view", steps=("empty" if facts.layout & _facts.EMPTY else "view", "adopt"))
    assembled = state.obstacle is not None and not state.fresh
    order = "F" if draft.order == "F" else "C"
    if _is_sent(target, draft):
        order = draft.order if state.name == target.name else order  # torch's own move keeps channels_last
        return draft._replace(route="upload", steps=("gather", "send"), order=order, copies=1 + assembled)
    if _target_copies(target, device, dtype):
        repacks = casts or assembled or not facts.is_dense(order) or any(_obstacles.of_layout(facts, _ELEMENTWISE))
        if not device.is_host:
            repacks = repacks or dtype.kind == "b"  # which normalises them
            may_change = not (state.fresh or state.access == "immutable" or options.donate)
            repacks = repacks or (target.uploads == "deferred" and (may_change or state.access == "autograd"))
            draft = draft._replace(upload_waits=target.uploads == "blocking")
        route = "constructor" if device.is_host else "upload"
        return draft._replace(route=route, steps=_host_steps(repacks, device), order=order, copies=1 + repacks)
    # Memory that the source built for this call alone is already the copy.
    fits = state.fresh and state.located and state.access == "writable" and not casts
    fits = fits and not any(_obstacles.of_layout(facts, target))
    fits = fits and (options.order == "K" or facts.is_dense(options.order)) and not facts.layout & _facts.EMPTY
    return draft._replace(route="host-copy", steps=_host_steps(not fits, device), copies=1)


def _through_host(draft: Recipe, facts: Facts, target: Capabilities, options: Options) -> Recipe:
    state, device = facts.state, draft.device
    dtype = facts.dtype if draft.dtype is None else draft.dtype
    last: Step = "adopt" if device.is_host else "send" if _is_sent(target, draft) else "upload"
    steps: tuple[Step, ...]
    if _is_received(facts, draft):
        steps = ("receive",) if facts.is_dense("K") and not state.obstacle else ("compact", "receive")
        passes = len(steps)
    else:
        # What an immutable array gives is its own cached copy, in any layout, and only for reading.
        reads_only = options.writable is False and not options.copy and state.access == "immutable"
        lends = reads_only and target.layout == "any" and options.order == "K" and state.device.spread == 1
        as_it_comes = dtype == facts.dtype and draft.order != "F" and (lends or state.carrier.downloads_in_place)
        steps = ("gather",) if as_it_comes or (last == "send" and state.device.spread == 1) else ("copy",)
        passes = 1 + (steps == ("copy",))
    return draft._replace(
        route="download" if device.is_host else "staged",
        steps=(*steps, last),
        order="C" if draft.order == "K" and not device.is_host else draft.order,
        copies=passes + _target_copies(target, device, dtype),
        syncs=True,
        leaves_device=True,
    )


def _meet_on_device(facts: Facts, target: Capabilities, device: Device, dtype: DType, order: str) -> bool:
    """Whether DLPack can carry the array."""
    source, here = facts.state.carrier, facts.state.device
    names = {_dtypes.name_of(dtype), _dtypes.name_of(facts.dtype)}
    return (
        here.kind == device.kind
        and here.kind in source.dlpack_devices
        and here.kind in target.dlpack_devices
        and here.spread == device.spread == 1
        and not names & (source.copied_dtypes | target.copied_dtypes)
        and (_can_make(source, dtype, order) or _holds(target, facts.dtype))
    )


def _holds(backend: Capabilities, dtype: DType) -> bool:
    return backend.dtypes is None or _dtypes.name_of(dtype) in backend.dtypes


def _can_make(source: Capabilities, dtype: DType, order: str) -> bool:
    return _holds(source, dtype) and (order != "F" or source.layout in ("any", "forward"))


def _on_device(draft: Recipe, facts: Facts, target: Capabilities, options: Options) -> Recipe:
    """The source copies where it can: its own later writes then queue behind the copy."""
    state, dtype = facts.state, facts.dtype if draft.dtype is None else draft.dtype
    steps: tuple[Step, ...]
    if not draft.obstacles:
        steps = ("hand over",)
    elif _can_make(state.carrier, dtype, draft.order):
        steps = ("copy at source", "hand over")
    elif state.access == "immutable" and draft.device.covers(state.device):
        steps = ("hand over", "copy at target")
    else:
        steps = ("copy at source", "hand over", "copy at target")
    ordered = state.carrier.orders_streams and target.orders_streams
    syncs = False if ordered else True if "copy at source" in steps else _pending(state)
    recipe = draft._replace(route="device-copy" if draft.obstacles else "dlpack", copies=len(steps) - 1)
    if not draft.narrows:
        return recipe._replace(steps=steps, syncs=syncs)
    cost = Obstacle(
        f"the host waits to learn that every value fits, which {_casts.spell(facts.dtype, dtype, options)} would skip"
    )
    return recipe._replace(steps=("check fit", *steps), syncs=True, obstacles=(*draft.obstacles, cost))
