"""Arrays that a container has in attributes beside its items or fields, as `__post_init__` may leave them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Set
from typing import Any

from ..._core._hooks import TreeNode
from ..._runtime._cache import ATOMS
from ..._sources import is_array


class Attribute(str):
    """A key that is written as `.name` in a path."""


def _attributes_of(x: Any) -> dict[str, Any]:
    """A pydantic model's `__dict__` has only its fields."""
    held = getattr(x, "__pydantic_private__" if hasattr(type(x), "__pydantic_private__") else "__dict__", None)
    return {} if held is None else held


def _is_subtree(value: Any, parent: Any) -> bool:
    """Whether `value` is an array, or has one in lists, tuples, dicts and dataclasses that do not lead back up."""
    unseen, seen, found = [value], {id(parent)}, False
    while unseen:
        x = unseen.pop()
        if x is parent:
            return False
        if type(x) in ATOMS or id(x) in seen:
            continue
        seen.add(id(x))
        if type(x) in (list, tuple, dict):
            unseen += x.values() if type(x) is dict else x
        elif dataclasses.is_dataclass(type(x)):
            unseen += [getattr(x, field.name, None) for field in dataclasses.fields(x)]
            unseen += _attributes_of(x).values()
        else:
            found = found or is_array(x)
    return found


def open_with_attributes(opener: Callable[[Any], TreeNode], known: Set[str], x: Any) -> TreeNode:
    """What `opener` finds, and then each attribute that has arrays and is not among `known`."""
    node, attributes = opener(x), _attributes_of(x)
    if attributes is x or attributes.keys() <= known:
        return node
    keys, children, rebuild = node
    places = {id(child): n for n, child in enumerate(children)}
    others = {name: value for name, value in attributes.items() if name not in known and _is_subtree(value, x)}
    # One that repeats a child is no further child, and follows it.
    extras = {name: value for name, value in others.items() if id(value) not in places}
    places |= {id(value): len(children) + n for n, value in enumerate(extras.values())}

    def rebuild_all(values: list[Any]) -> Any:
        new = rebuild(values[: len(children)])
        if type(new) is type(x):
            _attributes_of(new).update({name: values[places[id(value)]] for name, value in others.items()})
        return new

    return ([*keys, *map(Attribute, extras)], [*children, *extras.values()], rebuild_all) if others else node
