"""Telling of objects that a tree's conversion could not look inside."""

from __future__ import annotations

import collections
import sys
import types
import weakref
from collections.abc import Iterable, MappingView
from typing import Any

import numpy as np

from ..._core._text import type_name
from ..._runtime import _sites
from ..._runtime._cache import ATOMS, Request
from ..._sources import is_array
from ..._sources._sparse import matrix_backend
from ._tree import FlatTree

_DEPTH = 4  # a module's weights are in a dict of a module in a dict
_COLLECTIONS = (list, tuple, set, frozenset, collections.deque, MappingView)
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType)


def _attributes(x: Any) -> Iterable[Any]:
    slots = [
        each for base in type(x).__mro__ for each in vars(base).values() if type(each) is types.MemberDescriptorType
    ]
    named = [getattr(x, slot.__name__, None) for slot in slots] if hasattr(type(x), "__slots__") else []
    return [*getattr(x, "__dict__", {}).values(), *named]


def _contents(x: Any) -> Any:
    return x.values() if isinstance(x, dict) else x if isinstance(x, _COLLECTIONS) else _attributes(x)


def holds_arrays(x: Any, depth: int = _DEPTH) -> bool:
    if type(x) in ATOMS or isinstance(x, _CODE):
        return False
    if is_array(x):
        return True
    return depth > 0 and any(holds_arrays(each, depth - 1) for each in _contents(x))


def holds_live_arrays(root: Any) -> bool:
    """As `holds_arrays`, at any depth. NumPy's scalars cannot change, and so do not count."""
    # A logger leads to every other, and to whatever their handlers hold.
    skipped = (*_CODE, np.generic, getattr(sys.modules.get("logging"), "Logger", type))
    seen, unvisited = {}, [root]
    while unvisited:
        x = unvisited.pop()
        if id(x) not in seen and not issubclass(type(x), (*skipped, *weakref.ProxyTypes)):
            seen[id(x)] = x  # kept alive, so that its id stays its own
            if is_array(x):
                return True
            unvisited += [each for each in list(_contents(x)) if type(each) not in ATOMS]
    return False


def warn_of_unopened(flat: FlatTree, request: Request, op: str) -> None:
    """Warn if the whole tree is an unknown object, or if such a leaf has arrays in it."""
    if not flat.unopened_types or request.options.unsupported == "keep":
        return
    for n, leaf in enumerate(flat.leaves):
        is_unknown = type(leaf) in flat.unopened_types and not request.converts(leaf)
        if is_unknown and matrix_backend(type(leaf)):
            _sites.warn_once(
                f"{op} left the sparse {type_name(leaf)} at tree{flat.path(n)} as it is. Give convert_tree or prefetch "
                'sparse=True or sparse=False, or pass unsupported="keep" to say that it is meant to stay.',
                RuntimeWarning,
            )
            return
        if is_unknown and (holds_arrays(leaf) or (len(flat.leaves) == 1 and not flat.path(n))):
            remedy = "Pass its state_dict()" if hasattr(leaf, "state_dict") else "Register it with optree"
            _sites.warn_once(
                f"{op} converted nothing in the {type_name(leaf)} at tree{flat.path(n)}, as it cannot open that type. "
                f'{remedy}, or pass unsupported="keep" to say that it is meant to stay as it is.',
                RuntimeWarning,
            )
            return
