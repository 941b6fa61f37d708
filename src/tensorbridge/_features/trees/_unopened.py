"""Telling of objects that a tree's conversion could not look inside."""

from __future__ import annotations

import types
from collections.abc import Iterable
from typing import Any

from ..._core._text import type_name
from ..._runtime import _sites
from ..._runtime._cache import ATOMS, Request
from ..._sources import is_array
from ..._sources._sparse import matrix_backend
from ._tree import FlatTree

_DEPTH = 4  # a module's weights are in a dict of a module in a dict
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType)


def _attributes(x: Any) -> Iterable[Any]:
    slots = [
        each for base in type(x).__mro__ for each in vars(base).values() if type(each) is types.MemberDescriptorType
    ]
    named = [getattr(x, slot.__name__, None) for slot in slots] if hasattr(type(x), "__slots__") else []
    return [*getattr(x, "__dict__", {}).values(), *named]


def holds_arrays(x: Any, depth: int = _DEPTH) -> bool:
    if type(x) in ATOMS or isinstance(x, _CODE):
        return False
    if is_array(x):
        return True
    inside = x.values() if isinstance(x, dict) else x if isinstance(x, list | tuple) else _attributes(x)
    return depth > 0 and any(holds_arrays(each, depth - 1) for each in inside)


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
