"""The route cache: decisions of the planner, kept with the facts they depend on.

`tables[target][slot][source type]` is an entry. Its readers give a cheap view of an array, the view's
layout gives a key, and the key gives a route. The accelerator reads these tuples by position, in the
order that _native/accelerator.h lists. Without it, _pure_routes follows the routes that share.
"""

from __future__ import annotations

from collections.abc import Mapping
from types import ModuleType
from typing import Any, NamedTuple

from . import _convert, _copy, _dlpack, _dtypes, _pure_routes
from ._dtypes import DType
from ._execute import Job, alignment_for
from ._native import accelerator
from ._options import MODES, Options
from ._route_tables import forget, new_slots, slot_of, tables
from .backends import _registry
from .backends._hooks import Guard, Reader

_READER_KINDS = ("array", "call", "buffer", "exchange")
_ADOPTER_KINDS = ("array", "call", "capsule", "exchange", "template")
_ACTIONS = ("identity", "host-view", "host-copy")
_OPTION_NAMES = frozenset(Options._fields)
_FLAG_TYPES = frozenset({bool, type(None)})
_MAX_ENTRIES = 256  # in a slot, and targets in all: programs that make classes in a loop must not leak


class Entry(NamedTuple):
    example_guards: tuple[Guard, ...]
    identity_guards: tuple[Guard, ...] | None  # if given, the array is returned unread
    readers: tuple[Any, ...]
    routes: list[Any]


class _Route(NamedTuple):
    action: int
    read_only: bool
    adopter: tuple[Any, ...]
    dtype: DType
    type_code: int
    order: int
    alignment: int
    kernel: _copy.Kernel | None
    ties: bool
    label: tuple[str, str]
    guards: tuple[Guard, ...]
    key: int


def ties_by_address(job: Job) -> bool:
    """Whether two arrays over the same memory are one array. Immutable ones may only be equal constants."""
    return job.info.access != "immutable" and job.plan.route != "identity"


def _names_target(to: object) -> bool:
    return type(to) is str or type(to) is ModuleType


def convert(x: Any, to: Any, given: Mapping[str, Any]) -> Any:
    """A call that the accelerator did not replay."""
    result = replay_in_python(x, to, given) if accelerator is None else None
    if result is None:
        job = _convert.plan_call(x, to, given)
        result = _convert.run(job)
        remember(job, to, given)
    return result


def remember(job: Job, to: Any, given: Mapping[str, Any]) -> None:
    """Cache the route of a conversion that has just succeeded, if its facts can be checked cheaply."""
    x, plan, options = job.original, job.plan, job.options
    built_in = plan.source in _registry.BUILT_IN and plan.target in _registry.BUILT_IN
    if not built_in or x is not job.array or plan.route not in _ACTIONS:
        return
    example_guards = () if _names_target(to) else job.target._example_guards(to)
    if example_guards is None or type(options.device) not in (str, type(None)):
        return
    dtype = given.get("dtype")
    key = type(x) if dtype is None and options.device is None else (type(x), dtype, options.device)
    # Nothing was asked that could depend on the array, so the answer holds for its whole type.
    unread = plan.route == "identity" and key is type(x) and options.order == "K" and _names_target(to)
    if unread and (options.writable is None or not (options.writable or job.flags_read_only)):
        identity_guards = job.source._identity_guards(type(x))
        if identity_guards is not None:
            _entry(job, to, key, Entry((), _callable(identity_guards), (), []))
        return
    if (accelerator is not None or plan.route == "host-view") and _is_cacheable(job):
        readers = _usable_readers(job)
        if readers:
            fresh = Entry(_callable(example_guards), None, tuple(map(_prepared, readers)), [])
            (_pure_routes.add if accelerator is None else _add_route)(job, _entry(job, to, key, fresh))


def _usable_readers(job: Job) -> list[Reader]:
    """A reader that leaves a mark on the source may see only arrays that will go on to be shared."""
    options = job.options
    may_mark = job.plan.route == "host-view" and options.dtype is None and options.order != "F"
    any_layout = job.target.capabilities().layout in ("any", "forward") and options.order == "K"
    return [
        reader
        if reader.fits_all is None or any_layout
        else reader._replace(guards=(*reader.guards, (reader.fits_all, True)))
        for reader in job.source._readers(type(job.original))
        if reader.fits_all is None or may_mark
    ]


def _is_cacheable(job: Job) -> bool:
    info, steps = job.info, job.plan._steps
    target = job.target.capabilities()
    if info.refusal or info.obstacle or info.ready is not True or 0 in info.shape:
        return False
    if not (info.device.is_host and steps.device.is_host) or steps.device.spread > 1:
        return False
    if {_dtypes.name_of(info.dtype), _dtypes.name_of(steps.dtype)} - set(_dtypes.NUMERIC):
        return False
    if job.source is job.target and not job.source._caches_own_arrays(steps.device, job.plan.route):
        return False
    # A warning is Python's to give, and size is not among the facts.
    return not (steps.narrows and _dtypes.is_inexact(steps.dtype)) and target.max_elements is None


def _entry(job: Job, to: Any, key: Any, fresh: Entry) -> Entry:
    if len(tables) > _MAX_ENTRIES:
        forget()
    target_key = to if _names_target(to) else type(to)
    slots = tables.get(target_key) or tables.setdefault(target_key, new_slots())
    options = job.options
    entries = slots[slot_of(options.copy, options.writable, options.donate, options.order)]
    if len(entries) > _MAX_ENTRIES:
        entries.clear()
    entry = entries.get(key)
    if entry is None or [g[1] for g in entry.example_guards] != [g[1] for g in fresh.example_guards]:
        entry = entries[key] = fresh
    return entry


def _callable(guards: tuple[Guard, ...]) -> tuple[Guard, ...]:
    """The accelerator reads a descriptor directly. Python needs something to call."""
    if accelerator is not None:
        return guards
    return tuple((probe.__get__ if hasattr(probe, "__set__") else probe, answer) for probe, answer in guards)


def _prepared(reader: Reader) -> tuple[Any, ...]:
    if accelerator is None:
        return (_callable(reader.guards), reader.export, reader.complete)
    return (_READER_KINDS.index(reader.kind), reader.export, reader.guards, reader.exchange, reader.settles)


def _add_route(job: Job, entry: Entry) -> None:
    info, plan, steps = job.info, job.plan, job.plan._steps
    action = plan.route
    if action == "identity" and job.options.writable is False and job.flags_read_only:
        return  # the result is a read-only view of the source's own class
    kernel = _copy.kernel_for(info.dtype, steps.dtype, steps.narrows)
    accelerator.add_dtype(_dtypes.native(info.dtype), *_dlpack.type_code(info.dtype))
    key = accelerator.route_key(entry.readers, job.original)
    if key is None or (action == "host-copy" and kernel is None):
        return
    order = "C" if steps.order == "K" and info.is_dense("C") else steps.order
    row_major = order == "C" if action == "host-copy" else info.is_dense("C")
    adopter = job.target._adopter(steps.dtype, steps.device, row_major)
    route = _Route(
        _ACTIONS.index(action),
        job.flags_read_only,
        (_ADOPTER_KINDS.index(adopter.kind), *adopter[1:]),
        steps.dtype,
        _dlpack.type_code(steps.dtype)[0],
        ord(order),
        alignment_for(job.target.capabilities()),
        kernel,
        ties_by_address(job),
        (f"to_{plan.target}", plan.source),
        job.source._dtype_guards(job.original),
        key,
    )
    entry.routes[:] = [route, *(other for other in entry.routes[:_MAX_ENTRIES] if other.key != key)]


def replay_in_python(x: Any, to: Any, given: Mapping[str, Any]) -> Any:
    """The result of a cached route, or None. Options that are not plainly valid are left to the planner."""
    copy, writable, donate = given.get("copy"), given.get("writable"), given.get("donate", False)
    dtype, device = given.get("dtype"), given.get("device")
    if not (given.keys() <= _OPTION_NAMES and {type(copy), type(writable)} <= _FLAG_TYPES and type(donate) is bool):
        return None
    try:
        slots = tables[to if _names_target(to) else type(to)]
        entries = slots[slot_of(copy, writable, donate, given.get("order", "K"))]
        entry = entries[type(x) if dtype is None and device is None else (type(x), dtype, device)]
        valid = given.get("sync") in (None, *MODES) and _pure_routes.hold(entry.example_guards, to)
    except (KeyError, TypeError, ValueError):
        return None
    return _pure_routes.replay(entry, x) if valid else None


def is_cached(x: Any, to: str, given: dict[str, Any]) -> bool:
    """Whether this call is replayed, found by replaying it."""
    if accelerator is None:
        return replay_in_python(x, to, given) is not None
    replayed = accelerator.replay_many(tables, [x], to, given, frozenset())
    return replayed is not None and not replayed[1]
