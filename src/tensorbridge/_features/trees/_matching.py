"""Pairing the leaves of one tree with what another has in the same places."""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..._core._errors import InvalidArgumentError
from ..._core._hooks import TreeNode
from ..._core._text import type_name
from ..._sources import is_array
from ..._sources._sparse import matrix_backend
from ._containers import auxiliary_data, open_container
from ._tree import FlatTree, Path, spell


class Matching:
    """Only keys have to agree, so a dict matches a dataclass, and a list a tuple.

    Args:
        names: Those of the two trees, for errors.
        target: What the first tree was flattened for.
        are_alike: Whether two counterparts can both stand for a leaf of a subtree that appears twice.
    """

    def __init__(
        self, names: tuple[str, str], target: str, are_alike: Callable[[Any, Any], bool] = operator.is_
    ) -> None:
        self._names, self._target, self._are_alike = names, target, are_alike
        self._found: dict[int, Any] = {}

    def counterparts(self, tree: Any, flat: FlatTree, positions: Iterable[int], other: Any) -> dict[int, Any]:
        """What `other` has at the path of each leaf of `tree` in `positions`. Every array of `other` must be used."""
        wanted = set(positions)
        self._descend(tree, other, [(n, path) for n, path in flat.paths() if n in wanted], ())
        return self._found

    def _open(self, x: Any) -> TreeNode:
        return (None if is_array(x) else open_container(x, self._target)) or ((), (), tuple)

    def _descend(self, own: Any, x: Any, paths: list[tuple[int, Path]], here: Path) -> None:
        if len(paths) == 1 and len(paths[0][1]) == len(here):
            first = self._found.setdefault(paths[0][0], x)
            if first is not x and not self._are_alike(first, x):
                raise InvalidArgumentError(
                    f"{self._names[0]}{spell(here)} is in a container that appears twice, and its two counterparts in "
                    f"the {self._names[1]} differ. Give it one, or leave one of the two places out."
                )
            return
        below: dict[Any, list[tuple[int, Path]]] = {}
        for each in paths:
            below.setdefault(each[1][len(here)], []).append(each)
        node = self._open(own)
        own_children = dict(zip(node[0], node[1], strict=True))
        renamed, children = self._line_up(own, node, x, here)
        for key, group in below.items():
            name = renamed.get(key, key)
            if name not in children:
                raise _missing((*here, name, *group[0][1][len(here) + 1 :]), *self._names)
            self._descend(own_children[key], children.pop(name), group, (*here, name))
        for key, child in children.items():
            unused = FlatTree(child)
            arrays = unused.array_positions()
            if key not in own_children:  # beside its like, a sparse matrix may be meant to stay
                arrays += [n for n, leaf in enumerate(unused.leaves) if matrix_backend(type(leaf))]
            if arrays:
                path = next(path for n, path in unused.paths() if n == arrays[0])
                raise _missing((*here, key, *path), *reversed(self._names))

    def _line_up(self, own: Any, node: TreeNode, x: Any, here: Path) -> tuple[dict[Any, Any], dict[Any, Any]]:
        """Better names for the children of `own`, if they have only positions; and the children of `x` by name."""
        keys, children, _ = self._open(x)
        ours, theirs = auxiliary_data(own, node[0]), auxiliary_data(x, keys)
        renamed = _keys_by_position(node) if ours is not None and isinstance(own, Mapping) else {}
        if ours is None or renamed:
            if theirs is not None and isinstance(x, Mapping):
                return renamed, dict(x.items())
        elif keys and not (isinstance(x, list | tuple | collections.deque) if theirs is None else _equal(ours, theirs)):
            raise InvalidArgumentError(
                f"the {type_name(own)} at {self._names[0]}{spell(here)} gives its children no names, and the "
                f"{type_name(x)} at {self._names[1]}{spell(here)} differs from it in type or auxiliary data, "
                "so their order may differ. Pass the arrays of both in dicts."
            )
        return renamed, dict(zip(keys, children, strict=True))


def _keys_by_position(node: TreeNode) -> dict[Any, Any]:
    """Where a registered mapping puts each child, found by rebuilding it around markers. Empty if that fails."""
    markers = [object() for _ in node[1]]
    try:
        keys = {id(value): key for key, value in node[2](markers).items()}
        return {n: keys[id(marker)] for n, marker in enumerate(markers)}
    except Exception:
        return {}


def _equal(first: Any, second: Any) -> bool:
    try:
        return bool(first == second)
    except Exception:  # there are arrays in them
        return False


def _missing(path: Path, has: str, lacks: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"there is an array at {has}{spell(path)}, and none at {lacks}{spell(path)}. "
        "Give the two trees the same keys, or leave that array out."
    )
