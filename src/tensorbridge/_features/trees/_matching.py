"""Pairing the leaves of one tree with what another has in the same places."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ..._core._errors import InvalidArgumentError
from ..._sources import is_array
from ._containers import open_container
from ._tree import FlatTree, Path, spell


def counterparts(flat: FlatTree, positions: Iterable[int], other: Any, names: tuple[str, str]) -> dict[int, Any]:
    """What `other` has at the path of each leaf in `positions`. `names` are those of the two trees, for errors.

    Only keys have to agree, so a dict matches a dataclass, and a list a tuple. Every array of `other` must be used.
    """
    wanted = set(positions)
    found: dict[int, Any] = {}
    _descend(other, [(n, path) for n, path in flat.paths() if n in wanted], (), found, names)
    return found


def _descend(x: Any, paths: list[tuple[int, Path]], here: Path, found: dict[int, Any], names: tuple[str, str]) -> None:
    if len(paths) == 1 and len(paths[0][1]) == len(here):
        found.setdefault(paths[0][0], x)
        return
    below: dict[Any, list[tuple[int, Path]]] = {}
    for each in paths:
        below.setdefault(each[1][len(here)], []).append(each)
    node = None if is_array(x) else open_container(x)
    children = {} if node is None else dict(zip(node[0], node[1], strict=True))
    for key, group in below.items():
        if key not in children:
            raise _missing(group[0][1], *names)
        _descend(children[key], group, (*here, key), found, names)
    for key in children.keys() - below.keys():
        unused = FlatTree(children[key])
        if arrays := unused.array_positions():
            path = next(path for n, path in unused.paths() if n == arrays[0])
            raise _missing((*here, key, *path), *reversed(names))


def _missing(path: Path, has: str, lacks: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"there is an array at {has}{spell(path)}, and none at {lacks}{spell(path)}. "
        "Give the two trees the same keys, or leave that array out."
    )
