"""Opening one container, and building another like it around new children."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import optree

from ..._core._errors import UnsupportedArrayError
from ..._core._hooks import TreeNode
from ..._core._text import type_name
from ..._sources import is_array
from ..._sources._sparse import matrix_backend
from ...backends import _registry
from ._attributes import Attribute as Attribute
from ._attributes import open_with_attributes

Opener = Callable[[Any], TreeNode]
BY_KEYS = ""  # a target that is no one framework, for which a TensorDict or a graph opens as a dict
_MAX_TYPES = 256


def _open_plain_sequence(x: Any) -> TreeNode:
    return range(len(x)), x, type(x)


def _open_dict(x: Any) -> TreeNode:
    keys = list(x)
    return keys, list(x.values()), functools.partial(_rebuild_dict, x, keys)


_open_ordered_dict = functools.partial(open_with_attributes, _open_dict, {"_metadata"})  # a state_dict's versions
_PLAIN: dict[type, Opener] = {
    list: _open_plain_sequence,
    tuple: _open_plain_sequence,
    dict: _open_dict,
    collections.OrderedDict: _open_ordered_dict,
}
_openers: dict[type, Opener] = {}  # of containers only: any other type may yet be registered as one
_registered: weakref.WeakSet[type] = weakref.WeakSet()  # with optree or a framework
_only_for: dict[type, str] = {}  # the one framework whose arrays a container can hold
# The openers that serve every target. The accelerator borrows them, so none is ever removed or replaced.
known_openers: dict[type, Callable[[Any], TreeNode | None]] = {collections.OrderedDict: _open_ordered_dict}


def open_container(x: Any, target: str | None = None) -> TreeNode | None:
    """The keys and children of `x` and a way to rebuild it, or None if `x` is not a container.

    `target` names the framework whose arrays it will be rebuilt around. One that cannot hold those opens as a dict.
    """
    kind = type(x)
    if kind in _PLAIN:
        return _PLAIN[kind](x)
    opener = _openers.get(kind)
    if opener is None:
        if len(_openers) >= _MAX_TYPES:
            _openers.clear()
        if (opener := _choose_opener(x)) is None:
            return None
        _openers[kind] = opener
        if kind not in _only_for and len(known_openers) < _MAX_TYPES:
            known_openers.setdefault(kind, lambda x: None if is_array(x) else _open_sparingly(opener, x))
    if target is not None and _only_for.get(kind, target) != target:
        return _open_dict(_as_dict(x))
    return _open_sparingly(opener, x)


def _as_dict(x: Any) -> Any:
    try:
        return x.to_dict()
    except RuntimeError as error:  # a lazy stack whose members differ in shape
        raise UnsupportedArrayError(
            f"this {type_name(x)} cannot give its arrays by key ({error}). Pass a list of its members."
        ) from error


def auxiliary_data(x: Any, keys: Sequence[Any]) -> Any:
    """The type and auxiliary data of a registered node whose `keys` only number its children. Otherwise None."""
    kind = type(x)
    if kind in _PLAIN or kind is collections.deque or kind not in _registered:
        return None
    if not keys or list(keys) != list(range(len(keys))):
        return None
    return kind, (_openers.get(kind) or _choose_opener(x))(x)[2].args  # type: ignore[misc,union-attr]


def open_snapshot(x: Any, target: str | None = None) -> TreeNode | None:
    """As `open_container`, but of a shallow copy, so that it is rebuilt as it is now whatever becomes of `x`."""
    node, kind = open_container(x, target), type(x)
    is_frozen = isinstance(x, tuple) or getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
    if node is None or is_frozen or kind in (list, dict) or (target and _only_for.get(kind, target) != target):
        return node
    try:
        _, children, rebuild = (_PLAIN.get(kind) or _openers[kind])(x)
        twin = rebuild(list(children))
    except Exception:  # it will pass as it is, or fail again if it has something to convert
        return node
    return open_container(twin, target) if type(twin) is kind else node


def _open_sparingly(opener: Opener, x: Any) -> TreeNode:
    """A configuration object or a shape has nothing to convert, and may not survive being rebuilt."""
    keys, children, rebuild = opener(x)
    return keys, children, lambda new: x if all(map(operator.is_, new, children)) else rebuild(new)


def _choose_opener(x: Any) -> Opener | None:
    kind = type(x)
    if matrix_backend(kind) or isinstance(x, type):  # one of SciPy's formats is a dict
        return None
    if not isinstance(x, dict) and not optree.tree_is_leaf(x, none_is_leaf=True):
        if optree.is_namedtuple(x) and len(_open_registered(x)[1]) == len(x):  # its constructor may check its input
            return functools.partial(_open_named_tuple, [*map(Attribute, x._fields)])
        _registered.add(kind)
        return _open_registered
    if isinstance(x, tuple) and hasattr(x, "_fields"):  # JAX would take it for a named tuple, and call it as one
        return _open_tuple_with_attributes
    if kind is not collections.defaultdict:
        for backend in _registry.imported():
            if backend._tree_node(x) is not None:
                if _offers(kind, "to_dict", "apply", "to"):  # it acts as a tensor does, as a TensorDict does
                    _only_for[kind] = backend.name
                _registered.add(kind)
                return backend._tree_node  # type: ignore[return-value]
    if isinstance(x, dict | collections.UserDict):
        return functools.partial(open_with_attributes, _open_mapping, set() if isinstance(x, dict) else {"data"})
    if isinstance(x, Mapping):  # its attributes cannot be told from its storage
        return _open_mapping
    if dataclasses.is_dataclass(x) or hasattr(kind, "__attrs_attrs__"):
        fields = dataclasses.fields(x) if dataclasses.is_dataclass(x) else x.__attrs_attrs__
        names = [Attribute(field.name) for field in fields]
        return functools.partial(open_with_attributes, functools.partial(_open_dataclass, names), set(names))
    if _offers(kind, "model_copy", "__iter__"):
        return functools.partial(open_with_attributes, _open_model, set())
    if _offers(kind, "copy", "__iter__", "__fields__"):
        return _open_model
    if _offers(kind, "stores", "__copy__"):
        if _offers(kind, "to_dict", "apply", "to"):  # its methods pass over other arrays, and so split a batch wrongly
            _only_for[kind] = "torch"
        return _open_stores
    return functools.partial(open_with_attributes, _open_sequence, set()) if isinstance(x, list | tuple) else None


def _offers(kind: type, *names: str) -> bool:
    return all(hasattr(kind, name) for name in names)


def _open_model(x: Any) -> TreeNode:
    """A pydantic model, whose copies skip validation as those of a dataclass skip `__init__`."""
    fields = dict(vars(x)) | (getattr(x, "__pydantic_extra__", None) or {})

    def rebuild(values: list[Any]) -> Any:
        changed = {name: new for (name, old), new in zip(fields.items(), values, strict=True) if new is not old}
        return (x.model_copy if hasattr(x, "model_copy") else x.copy)(update=changed)

    return [*map(Attribute, fields)], list(fields.values()), rebuild


def _open_stores(x: Any) -> TreeNode:
    """A graph that keeps its attributes in mappings, as PyG's do: one in all, or one for each type of node or edge."""
    stores = [dict(store.items()) for store in x.stores]

    def rebuild(values: list[Any]) -> Any:
        new = copy.copy(x)
        if any(map(operator.is_, new.stores, x.stores)):
            raise UnsupportedArrayError(f"a copy of this {type_name(x)} shares its stores. Convert its arrays by name.")
        for store, items in zip(
            new.stores, [dict(zip(stores[0], values, strict=True))] if len(stores) == 1 else values, strict=True
        ):
            for name, value in items.items():
                store[name] = value
        return new

    if len(stores) == 1:
        return [*map(Attribute, stores[0])], list(stores[0].values()), rebuild
    return [getattr(store, "_key", None) or "_global_store" for store in x.stores], stores, rebuild


def _open_registered(x: Any) -> TreeNode:
    children, metadata, entries, unflatten = optree.tree_flatten_one_level(x, none_is_leaf=True)
    return entries, children, functools.partial(unflatten, metadata)


def _open_named_tuple(names: list[Attribute], x: Any) -> TreeNode:
    return names, list(x), functools.partial(_rebuild_sequence, x)


def _open_sequence(x: Any) -> TreeNode:
    return range(len(x)), list(x), functools.partial(_rebuild_sequence, x)


def _open_mapping(x: Any) -> TreeNode:
    keys = list(x)
    values = [x[key] for key in keys]
    return keys, values, functools.partial(_rebuild_mapping, x, keys, values)


def _open_dataclass(fields: list[Attribute], x: Any) -> TreeNode:
    names = [name for name in fields if hasattr(x, name)]
    return names, [getattr(x, name) for name in names], functools.partial(_rebuild_dataclass, x, names)


def _open_tuple_with_attributes(x: Any) -> TreeNode:
    """As SciPy's results are: they have further values, and perhaps the same ones again, as attributes."""
    names = [Attribute(name) for name in getattr(x, "__dict__", ()) if not name.startswith("_")]

    def rebuild(values: list[Any]) -> Any:
        new = _rebuild_sequence(x, values[: len(x)])
        for name, value in zip(names, values[len(x) :], strict=True):
            vars(new)[str(name)] = value
        return new

    return [*range(len(x)), *names], [*x, *(vars(x)[name] for name in names)], rebuild


def _rebuild_dict(x: Any, keys: list[Any], values: list[Any]) -> Any:
    new = type(x)(zip(keys, values, strict=True))
    if type(x) is not dict:
        vars(new).update(vars(x))  # a state_dict keeps its modules' versions in an attribute
    return new


def _rebuild_dataclass(x: Any, names: list[Attribute], values: list[Any]) -> Any:
    # Not through __init__, which would run __post_init__ on arrays of a framework it does not expect.
    new = copy.copy(x)
    for name, value in zip(names, values, strict=True):
        object.__setattr__(new, str(name), value)
    return new


def _rebuild_sequence(x: Any, values: list[Any]) -> Any:
    new = (list if isinstance(x, list) else tuple).__new__(type(x), values)  # type: ignore[arg-type,call-arg]
    if isinstance(new, list):
        list.extend(new, values)
    getattr(new, "__dict__", {}).update(getattr(x, "__dict__", {}))
    return new


def _rebuild_mapping(x: Any, keys: list[Any], old: list[Any], values: list[Any]) -> Any:
    """Mappings have no common constructor, so try each way that cannot alter `x`, and check the result."""
    items = dict(zip(keys, values, strict=True))

    def assign_to_copy() -> Any:
        new = copy.copy(x)
        if getattr(x, "__dict__", None) is x:  # its items are its attributes
            object.__setattr__(new, "__dict__", new)
        for key, value in items.items():
            new[key] = value
        return new

    ways: list[Callable[[], Any]] = [
        lambda: copy.deepcopy(x, dict(zip(map(id, old), values, strict=True))),
        lambda: type(x)(items),
    ]
    if isinstance(x, dict | collections.UserDict):  # a shallow copy of any other may share its storage
        ways.insert(0, assign_to_copy)
    for way in ways:
        try:
            new = way()
            if all(new[key] is value for key, value in items.items()):
                return new
        except Exception:
            continue
    return items
