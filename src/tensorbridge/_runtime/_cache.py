"""The one cache. It memoises the planner, an argument at a time:

    the call's `to` and options -> Request -> (capabilities, device) -> ResolvedTarget -> Facts -> BoundRecipe

Nothing is kept that a key does not determine. The accelerator keeps an index over these dicts.
"""

from __future__ import annotations

import atexit
import copy
import dataclasses
import itertools
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from .._core import _options
from .._core._devices import Device
from .._core._dtypes import DType
from .._core._errors import DeviceError
from .._core._facts import Facts, SourceState, carrier_of, shared_state
from .._core._options import Options
from .._core._protocol import Backend, Capabilities
from .._core._view import Reader, View
from .._distributed import check_example, is_split
from .._native import accelerator
from .._native._records import Leaf, NativeReader, NativeRecipe
from .._plan import _rules
from .._sources import for_target, is_array, reader_of
from ..backends import _registry
from . import _policy, _targets
from ._binding import BoundRecipe, bind

MAX_ENTRIES = 4096  # of all kinds together: programs that make classes or dtypes in a loop must not leak
_MUTABLE = (set, dict, list)
_NOT_NUMBERS: frozenset[type] = frozenset({type(None), str, bytes})
ATOMS: frozenset[type] = _NOT_NUMBERS | {bool, int, float, complex}  # what a tree keeps without asking

requests: dict[Any, Request] = {}
_entries = itertools.count(1)


def forget() -> None:
    global _entries
    _entries = itertools.count(1)
    requests.clear()
    if accelerator is not None:
        accelerator.forget()


_registry.on_register.append(forget)
# The accelerator's index would outlive the interpreter, and with it a JAX client whose threads still compute.
atexit.register(forget)


def _keep(table: dict[Any, Any], key: Any, value: Any) -> Any:
    if next(_entries) >= MAX_ENTRIES:
        forget()
    try:
        return table.setdefault(key, value)
    except TypeError:  # a device, say, that cannot be hashed
        return value


@dataclasses.dataclass(eq=False)
class ResolvedTarget:
    """A request's target on one device, with its capabilities there: all that the planner takes but the facts."""

    backend: Backend
    device: Device
    capabilities: Capabilities
    options: Options

    def __post_init__(self) -> None:
        self.alignment = self.capabilities.alignment or 1
        self._recipes: dict[tuple[Any, ...], BoundRecipe] = {}

    def recipe_for(self, facts: tuple[Any, ...]) -> BoundRecipe:
        bound = self._recipes.get(facts)
        if bound is None:
            known = Facts(*facts)
            recipe = _rules.plan(known, self.capabilities, self.device, self.options)
            bound = _keep(self._recipes, facts, bind(recipe, known, self.backend, self.capabilities, self.options.sync))
        return bound


class Request:
    """A call's target and options, checked. A `device` of None means wherever the data is, if the target can be."""

    def __init__(self, backend: Backend, device: Device | None, options: Options) -> None:
        self.backend, self.device, self.options, can = backend, device, options, backend.capabilities()
        self.leaves_host = not (can.lives_on_host if device is None else device.is_host)
        self._kept = _NOT_NUMBERS if options.literals else ATOMS
        self._readers: dict[type, Reader] = {}
        self._native_readers: dict[type, NativeReader] = {}
        self._variants: dict[tuple[Any, ...], Request] = {}
        self._targets: dict[Device | SourceState, ResolvedTarget] = {}
        # What else a recipe depends on, such as the current GPU or JAX's 64-bit mode; None if nothing does.
        self._context: Callable[[], object] | None = self._default_target
        if can.constant:
            follows_gpu = self.leaves_host and (device is None or device.number is None)
            self._context = (backend._stream_hooks().current_gpu or self._default_target) if follows_gpu else None

    def variant(self, **changes: Any) -> Request:
        """The same target with other options, which are given as parsed."""
        key = tuple(changes.items())
        try:
            return self._variants[key]
        except (KeyError, TypeError):
            device = changes.pop("device", self.device)
            return _keep(self._variants, key, Request(self.backend, device, self.options._replace(**changes)))

    def converts(self, leaf: Any) -> bool:
        """Whether a tree's leaf is for the executor."""
        return type(leaf) not in self._kept and (self.reader_for(leaf).is_array or is_array(leaf))

    def reader_for(self, x: Any) -> Reader:
        reader = self._readers.get(type(x))
        if reader is None:
            reader = _keep(self._readers, type(x), for_target(reader_of(x), x, self.backend, self.device, self.options))
        return reader

    def target_for(self, state: SourceState, view: View | None = None) -> ResolvedTarget:
        """Where an array in this state goes."""
        if self._context is None:
            return self._targets.get(state) or _keep(self._targets, state, self._on(self._device_for(state, view)))
        return self._on(self._device_for(state, view))

    def _device_for(self, state: SourceState, view: View | None) -> Device:
        backend, here = self.backend, state.device
        if self.device is not None:
            device = backend.resolve_device(self.device)
            return backend._fit(device, view.info.shape) if view and device.spread > 1 else device
        if state.name == backend.name and (state.traced or not state.fresh):
            return here
        try:
            return backend.resolve_device(None if here.is_host else Device(here.kind, here.number))
        except DeviceError:
            return backend.resolve_device(None)

    def _default_target(self) -> ResolvedTarget:
        return self._on(self.backend.resolve_device(self.device))

    def _on(self, device: Device) -> ResolvedTarget:
        can = self.backend._capabilities_on(device)
        try:
            target = self._targets.get(device)
        except TypeError:
            target = None
        if target is not None:
            if target.capabilities is can or target.capabilities == can:
                return target
            self._targets.pop(device, None)
        target = ResolvedTarget(backend=self.backend, device=device, capabilities=_snapshot(can), options=self.options)
        return _keep(self._targets, device, target)

    # The accelerator calls these two when its index has no entry.

    def native_reader(self, x: Any) -> NativeReader:
        # Recipes are indexed by its identity, so a new one after each eviction would fill the index.
        if (known := self._native_readers.get(type(x))) is not None:
            return known
        reader, kind = self.reader_for(x), type(x)
        leaf = Leaf.NUMBER if kind in ATOMS else Leaf.ARRAY if reader.is_array else Leaf.UNKNOWN
        made = NativeReader(
            as_is=reader.as_is,
            fast=reader.fast,
            exchange=reader.exchange,
            leaf=Leaf.KEPT if kind in self._kept else leaf,
            alignment=self.backend.capabilities().alignment or 1,
            context=self._context,
        )
        return _keep(self._native_readers, kind, made)

    def native_recipe(
        self, x: Any, alignment: int, access: str, writable: bool, gpu: int, dtype: DType, layout: int
    ) -> NativeRecipe | None:
        """The recipe for what a fast reader found on a GPU, or (gpu=-1) on the host; None if C cannot run it."""
        reader = self.reader_for(x)
        state = reader.states[access][not writable]
        if gpu >= 0:  # readiness cannot be told, and is not needed
            place = {"device": Device("cuda", gpu), "ready": None, "carrier": carrier_of(reader.backend)}
            state = shared_state(state.name, state.reader, state.access, traced=state.traced, **place)
        target = self.target_for(state)
        if target.alignment != alignment or target.device.spread > 1 or is_split(self):  # pieces go by the shape
            return None
        return target.recipe_for((state, dtype, layout)).native


def _snapshot(capabilities: Capabilities) -> Capabilities:
    """A plug-in may change its sets and dicts in place."""
    if not any(isinstance(each, _MUTABLE) for each in capabilities):
        return capabilities
    return Capabilities._make(copy.copy(each) if isinstance(each, _MUTABLE) else each for each in capabilities)


def request_at(to: str | ModuleType | _targets.Target, given: dict[str, Any]) -> Request:
    """The request for a name, a module, or a backend with a device."""
    key: Any = to
    if given:
        dtype = given.get("dtype")
        if isinstance(dtype, np.dtype) and (dtype.metadata or dtype.fields):  # equality is blind to these
            return _parse(to, given)
        # With the types, because 1 equals True and is not allowed.
        values = [tuple(value.items()) if type(value) is dict else value for value in given.values()]
        key = (to, tuple(given), *values, *map(type, given.values()))
    try:
        return requests[key]
    except (KeyError, TypeError):
        request = _parse(to, given)
    # Other spellings of the same request share its recipes.
    return _keep(requests, key, _keep(requests, (request.backend, request.device, request.options), request))


def request_for(to: Any, given: Any) -> Request:
    """The request for any `to` that a user may pass."""
    return request_at(to if type(to) is str or type(to) is ModuleType else _targets.identify(to), given)


def _parse(to: Any, given: Mapping[str, Any]) -> Request:
    options = _options.parse(given)
    backend, device = _targets.read(to, options.device)
    if device is not None:
        backend.resolve_device(device)
    if options.part is not None:
        check_example(_targets.read(to), device)
    _policy.check_environment()
    return Request(backend, device, options._replace(device=None))
