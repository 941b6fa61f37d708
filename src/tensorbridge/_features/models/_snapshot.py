"""A record of the Python state that can be reached from a module: its attributes, hooks, caches and closures.

All mutable state is in *holders*: dicts, lists, sets, deques and the cells of closures. An object's holder is the dict
of its attributes. *Wrappers*, such as tuples and bound methods, never change, but may refer to holders. Anything else
is opaque: it is neither recorded nor copied.

Some things have state, but a copy would not do for them: a random generator, an object with slots, and one without
attributes, which may be a sentinel. They are *shared* by a module and its copies. The first two are their own holders.
"""

from __future__ import annotations

import collections
import copy
import functools
import operator
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain
from types import CellType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

import torch

from ..._runtime._executor import ATOMS
from . import _generators

Items = list[Any]  # what a holder holds: for a dict, its keys and then its values

_DICTS = frozenset({dict, collections.OrderedDict, collections.defaultdict, collections.Counter})
_CONTAINERS = _DICTS | {list, set, collections.deque}
_HOLDERS = _CONTAINERS | {CellType}
_MEMOISED = type(functools.cache(len))
_UNSET = object()
# A module may refer to its trainer, and that to a whole data set.
_MOST_ITEMS = 4096
_MOST_OBJECTS_DEEP = 3
_REGISTRIES = ("_parameters", "_buffers", "_modules")  # recorded whatever their size
_OPAQUE_PACKAGES = (sys.stdlib_module_names - {"argparse"}) | {"jax", "tensorflow", "numpy", "pandas", "tensorbridge"}
_NEUTRAL_BASES = ("builtins.object", "abc.ABC", "typing.Generic", "typing.Protocol")
_OWN_WAYS = ("__del__", "__deepcopy__", "__reduce__")


def read(holder: Any) -> Items:
    if type(holder) in _DICTS:
        return [*holder, *holder.values()]
    if type(holder) in _CONTAINERS:
        return list(holder)
    if _generators.is_generator(type(holder)):
        return [_generators.state_of(holder)]
    if type(holder) is not CellType:
        return [_read_slot(slot, holder) for slot in _slots_of(holder.__class__)]
    try:
        return [holder.cell_contents]
    except ValueError:  # the variable is not bound yet
        return []


def write(holder: Any, items: Items) -> None:
    if type(holder) in _DICTS:
        new = as_dict(items)
        if not are_identical(list(holder), list(new)):
            holder.clear()
        for key, value in new.items():
            holder[key] = value
    elif type(holder) in _CONTAINERS:
        holder.clear()
        (holder.update if type(holder) is set else holder.extend)(items)
    elif _generators.is_generator(type(holder)):
        _generators.set_state(holder, items[0])
    elif type(holder) is not CellType:
        for slot, x in zip(_slots_of(holder.__class__), items, strict=True):
            if x is not _read_slot(slot, holder):
                slot.__delete__(holder) if x is _UNSET else slot.__set__(holder, x)
    elif items:
        holder.cell_contents = items[0]
    elif read(holder):
        del holder.cell_contents


@functools.lru_cache(maxsize=1024)
def _slots_of(kind: Any) -> list[Any]:
    return [x for base in kind.__mro__ for x in vars(base).values() if type(x) is MemberDescriptorType]


def _read_slot(slot: Any, x: Any) -> Any:
    try:
        return slot.__get__(x)
    except AttributeError:
        return _UNSET


def as_dict(items: Items) -> dict[Any, Any]:
    return dict(zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True))


def has_names(holder: Any, items: Items) -> bool:
    """Whether it is a dict whose keys are all strings."""
    return type(holder) in _DICTS and all(type(key) is str for key in items[: len(items) // 2])


def are_identical(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _is_tuple(x: Any) -> bool:
    return type(x) is tuple or (isinstance(x, tuple) and hasattr(x, "_make") and not hasattr(x, "__dict__"))


def parts_of(x: Any) -> Sequence[Any]:
    """What a wrapper refers to. Anything else has no parts."""
    kind = type(x)
    if kind is MethodType:
        return x.__func__, x.__self__
    if kind is functools.partial:
        return x.func, *x.args, *x.keywords.values()
    if kind is FunctionType:
        return (*(x.__closure__ or ()), *(x.__defaults__ or ())) if _is_open_function(x) else ()
    return x if _is_tuple(x) else ()


def with_parts(x: Any, parts: list[Any]) -> Any:
    """A wrapper like `x` that refers to `parts` instead."""
    if isinstance(x, tuple):
        return tuple.__new__(type(x), parts)
    if type(x) is MethodType:
        return MethodType(*parts)
    if type(x) is functools.partial:
        (function, *bound), count = parts, len(x.args)
        new: Any = functools.partial(function, *bound[:count], **dict(zip(x.keywords, bound[count:], strict=True)))
    else:
        count = len(x.__closure__ or ())
        new = FunctionType(x.__code__, x.__globals__, x.__name__, tuple(parts[count:]), tuple(parts[:count]))
        new.__kwdefaults__ = x.__kwdefaults__
    vars(new).update(vars(x))
    return new


def _is_open_function(function: FunctionType) -> bool:
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    return package not in _OPAQUE_PACKAGES and package != "torch"


@functools.lru_cache(maxsize=1024)
def _is_ordinary(kind: type) -> bool:
    """Whether an instance is no more than its attributes and slots."""
    for base in kind.__mro__:
        where = str(base.__module__)
        if f"{where}.{base.__name__}" in _NEUTRAL_BASES:
            continue
        if where.partition(".")[0] in _OPAQUE_PACKAGES or where.startswith("torch._"):
            return False
        if any(vars(base).get(name) for name in _OWN_WAYS):
            return False
    try:
        return hasattr(object.__new__(kind), "__dict__") or bool(_slots_of(kind))
    except TypeError:  # a class written in C
        return False


class Snapshot:
    """The state that can be reached from `roots`, without going through the objects whose ids are `known`.

    With `defers`, shared things are only listed, and each run records them for itself.

    Attributes:
        holders: Every holder: first the dicts, then the other containers, then the rest.
        items: What each held, by its id.
        objects: The modules and other objects whose attributes are among the holders.
        tensors: Every tensor that was met.
        with_attributes: The tensors whose attributes are among the holders.
        shared: The shared things that were deferred.
        memoised: The functions with a `functools` cache.
        globals: The containers, modules and generators that the functions which were met name as global variables.
        found: The holders, objects, wrappers and tensors, by their ids.
    """

    def __init__(
        self,
        roots: Iterable[Any],
        known: Collection[int] = (),
        read: Callable[[Any], Items] = read,
        defers: bool = False,
    ) -> None:
        self.items: dict[int, Items] = {}
        self.objects: list[Any] = []
        self.tensors: list[Any] = []
        self.with_attributes: list[Any] = []
        self.shared: list[Any] = []
        self.memoised: list[Any] = []
        self.globals: list[Any] = []
        self.found: dict[int, Any] = {}
        self._read, self._defers, self._any_size = read, defers, set[int]()
        waiting = collections.deque((root, 0) for root in roots)
        while waiting:
            x, depth = waiting.popleft()
            if id(x) not in self.found and id(x) not in known and (opened := self._open(x, depth)):
                self.found[id(x)] = x
                waiting += [(child, opened[1]) for child in opened[0] if type(child) not in ATOMS]
        holders = [self.found[key] for key in self.items]
        self.holders = sorted(holders, key=lambda x: (type(x) not in _DICTS) + (type(x) not in _CONTAINERS))
        self._dict_count = sum(type(x) in _DICTS for x in holders)
        self._container_count = sum(type(x) in _CONTAINERS for x in holders)
        recorded = [self.items[id(x)] for x in self.holders]
        dicts, others = recorded[: self._dict_count], recorded[self._dict_count :]
        self._summary = (
            [*(len(items) // 2 for items in dicts), *map(len, others)],
            [
                *chain.from_iterable(items[: len(items) // 2] for items in dicts if items),
                *chain.from_iterable(items[len(items) // 2 :] for items in dicts if items),
                *chain.from_iterable(others),
            ],
        )

    def _open(self, x: Any, depth: int) -> tuple[Sequence[Any], int] | None:
        """Record `x`, and give its children and how many objects deep they are. None says that it is opaque."""
        kind: Any = type(x)
        if kind in _HOLDERS:
            if kind is not CellType and len(x) > _MOST_ITEMS and id(x) not in self._any_size:
                return None
            return self.items.setdefault(id(x), self._read(x)), depth
        if issubclass(kind, torch.Tensor):
            self.tensors.append(x)
            if issubclass(kind, torch.nn.Parameter) or (kind is torch.Tensor and vars(x)):
                self.with_attributes.append(x)
                return [vars(x)], depth
            return (), depth
        if issubclass(kind, torch.nn.Module) and not issubclass(kind, torch.jit.ScriptModule):
            self.objects.append(x)
            self._any_size.update(id(each) for each in (vars(x), *map(vars(x).get, _REGISTRIES)))
            return [vars(x)], 0
        if kind is FunctionType and _is_open_function(x):
            named = [x.__globals__.get(name) for name in x.__code__.co_names]
            self.globals += [y for y in named if type(y) in _HOLDERS or issubclass(type(y), torch.nn.Module)]
            self.globals += [y for y in named if _generators.is_generator(type(y))]
        if kind is _MEMOISED:
            self.memoised.append(x)
        if kind is weakref.ref or 0 < len(parts_of(x)) <= _MOST_ITEMS:
            return parts_of(x), depth
        is_generator = _generators.is_generator(kind)
        if not (is_generator or (depth < _MOST_OBJECTS_DEEP and (kind is SimpleNamespace or _is_ordinary(kind)))):
            return None
        is_holder = is_generator or (kind is not SimpleNamespace and bool(_slots_of(kind)))
        if self._defers and (is_holder or not (vars(x) or kind is SimpleNamespace)):
            self.shared.append(x)
            return None
        children = self.items.setdefault(id(x), self._read(x)) if is_holder else []
        if is_generator or not kind.__dictoffset__:
            return children, depth + 1
        self.objects.append(x)
        self._any_size.add(id(vars(x)))
        return [*children, vars(x)], depth + 1

    def summarise(self, holders: Sequence[Any]) -> tuple[list[int], Items]:
        """The lengths and items of our holders, or of their copies. Every call needs this, so its loops are all C's."""
        containers, cells = holders[: self._container_count], list(map(read, holders[self._container_count :]))
        dicts = list(filter(None, containers[: self._dict_count]))
        values = map(operator.methodcaller("values"), dicts)
        items = chain.from_iterable(chain(dicts, values, containers[self._dict_count :], cells))
        return [*map(len, containers), *map(len, cells)], list(items)

    def matches(self, holders: Sequence[Any], summary: tuple[list[int], Items]) -> bool:
        lengths, items = self.summarise(holders)
        return lengths == summary[0] and are_identical(items, summary[1])

    def is_current(self) -> bool:
        """Whether every holder still holds what it did."""
        return self.matches(self.holders, self._summary)

    @functools.cached_property
    def copiers(self) -> list[Callable[[], Any]]:
        """For each holder, a function that gives a new one with the recorded items."""

        def copier(holder: Any) -> Callable[[], Any]:
            if type(holder) is CellType:
                return functools.partial(CellType, *self.items[id(holder)])
            model = copy.copy(holder)
            write(model, self.items[id(holder)])
            return model.copy

        return list(map(copier, self.holders))

    @functools.cached_property
    def links(self) -> list[tuple[int, str | None, Any]]:
        """Where holders refer to things that were found: (holder's number, name, value), or (number, None, items)."""
        links: list[tuple[int, str | None, Any]] = []
        for n, holder in enumerate(self.holders):
            items = self.items[id(holder)]
            if items and has_names(holder, items):
                links += [(n, name, x) for name, x in as_dict(items).items() if id(x) in self.found]
            elif any(id(x) in self.found for x in items):
                links.append((n, None, items))
        return links

    def slots_above(self, holder: Any) -> Iterator[tuple[Any, str | None]]:
        """The (holder, name) of each place on the way down to `holder` from a module or a function."""
        seen, waiting = {id(holder)}, [holder]
        while waiting:
            for parent, name in self._parents.get(id(waiting.pop()), ()):
                yield parent, name
                if id(parent) not in seen:
                    seen.add(id(parent))
                    waiting.append(parent)

    @functools.cached_property
    def _parents(self) -> dict[int, list[tuple[Any, str | None]]]:
        plain = {id(x): id(vars(x)) for x in self.objects if not isinstance(x, torch.nn.Module)}
        parents: dict[int, list[tuple[Any, str | None]]] = {}
        for n, name, value in self.links:
            holder = self.holders[n]
            if name is not None or type(holder) not in _DICTS:  # which leaves out the dicts of hooks
                for x in value if name is None else [value]:
                    parents.setdefault(plain.get(id(x), id(x)), []).append((holder, name))
        return parents

    @functools.cached_property
    def tensor_links(self) -> list[tuple[int, str | None, Any]]:
        """The links that may lead to a tensor without passing through another holder."""
        mutable = {*self.items, *map(id, self.objects)}
        return [link for link in self.links if id(link[2]) not in mutable]
