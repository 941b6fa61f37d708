"""Containers that build an array each time it is read, as a lazy stack of TensorDicts does.

A write to such an array never reaches the container, so it must be handed back, or refused.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..._core._errors import UnsupportedArrayError
from ..._core._text import type_name
from ..._sources import is_array, open_view
from ..trees._containers import BY_KEYS, open_container
from ..trees._tree import FlatTree, Path, spell
from ._destination import Destination


def plan_write_backs(tree: Any, flat: FlatTree, positions: Sequence[int]) -> list[Callable[[], Any]]:
    """The calls that finish the write, once the leaves of `flat` at `positions` have their values."""
    again = FlatTree(tree, BY_KEYS)
    if list(map(id, flat.leaves)) == list(map(id, again.leaves)):
        return []
    paths, written = list(flat.paths()), set(positions)
    second_read = {path: again.leaves[n] for n, path in again.paths()}
    calls: list[Callable[[], Any]] = []
    checked: set[Path] = set()
    for n, path in paths:
        if n in written and not _is_same_memory(flat.leaves[n], second_read[path]):
            owner, depth = _find_owner(tree, path)
            if (place := path[:depth]) not in checked:
                checked.add(place)
                _check_members(owner, place, {p[depth:]: flat.leaves[m] for m, p in paths if p[:depth] == place})
            calls.append(functools.partial(owner.set_, path[depth:], flat.leaves[n]))
    return calls


def _is_same_memory(first: Any, second: Any) -> bool:
    if first is second:
        return True
    info = open_view(first).info
    return 0 in info.shape or (info.address is not None and info.address == open_view(second).info.address)


def _find_owner(tree: Any, path: Path) -> tuple[Any, int]:
    """The first container on the way to a leaf that offers to write in place, and its depth."""
    x = tree
    for depth, key in enumerate(path):
        if hasattr(type(x), "set_"):
            return x, depth
        keys, children, _ = open_container(x, BY_KEYS)  # type: ignore[misc]
        x = children[list(keys).index(key)]
    raise UnsupportedArrayError(
        f"at destination{spell(path)}: its container gives a new array each time that it is read, so a write would be "
        "lost. Use the container's own assignment."
    )


def _check_members(owner: Any, place: Path, leaves: dict[Path, Any]) -> None:
    """Raise unless the arrays of which `leaves` were stacked can take their values back exactly."""
    members, seen = FlatTree(owner), set()
    for n, path in members.paths():
        if is_array(member := members.leaves[n]):
            keys = tuple(key for key in path if isinstance(key, str))
            region = Destination(member, ()).region()
            is_repeated = (keys, region.address) in seen and 0 not in region.shape
            if is_repeated or keys not in leaves or leaves[keys].dtype != member.dtype:
                raise UnsupportedArrayError(
                    f"at destination{spell((*place, *keys))}: the members of this {type_name(owner)} do not each have "
                    "an array of their own there, all of one dtype. Write into the members themselves."
                )
            seen.add((keys, region.address))
