"""Flattening nested containers to a list of leaves, and back.

optree walks plain dicts, lists and tuples. Any other container, and any that is met a second time, is
left as a leaf for `_Walk` to open. That is what finds cycles, and keeps shared subtrees linear.
The accelerator takes the commonest case first: containers and arrays whose types have all been met before.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any, NamedTuple

import optree

from ..._core._errors import BridgeError, UnsupportedArrayError
from ..._native import accelerator
from ..._runtime._executor import ATOMS
from ..._sources import is_array, reader_of
from ._containers import Attribute, known_openers, open_container, open_snapshot

Path = tuple[Any, ...]
MAX_DEPTH = 200
_PLAIN = frozenset({dict, list, tuple})
_MAX_TYPES = 256
_known_leaf_types: set[type] = set(ATOMS)


class _Skeleton(NamedTuple):
    """The accelerator's stand-in for an optree spec: the containers, with None for each leaf."""

    containers: Any
    leaf_count: int

    def unflatten(self, leaves: list[Any]) -> Any:
        return accelerator.fill_plain(self.containers, leaves)

    def paths(self) -> list[Path]:
        return list(_leaf_paths(self.containers, ()))


def _leaf_paths(x: Any, prefix: Path) -> Iterator[Path]:
    if x is None:
        yield prefix
        return
    items = x.items() if type(x) is dict else zip(x.start, x.stop, strict=True) if type(x) is slice else enumerate(x)
    for key, child in items:
        yield from _leaf_paths(child, (*prefix, key))


class _Node(NamedTuple):
    keys: Sequence[Any]
    rebuild: Callable[[list[Any]], Any]
    span: slice  # of the leaves
    spec: optree.PyTreeSpec | _Skeleton | None  # None if the children are themselves the leaves
    nested: dict[int, _Node]  # by position in the span, where the leaves hold None
    height: int


def _too_deep() -> UnsupportedArrayError:
    return UnsupportedArrayError(f"the tree is nested more than {MAX_DEPTH} levels deep. Flatten it first.")


class _Walk:
    def __init__(self, target: str | None, snapshot: bool) -> None:
        self._target, self._open = target, open_snapshot if snapshot else open_container
        self.leaves: list[Any] = []
        self.unopened_types: set[type] = set()
        self.leaf_types = set(ATOMS)
        self._inlined: dict[int, Any] = {}
        self._nodes: dict[int, tuple[Any, _Node | None]] = {}  # None while it is being walked

    def visit(self, x: Any, depth: int) -> _Node | None:
        """The node for container `x`, or None if it is a leaf."""
        if id(x) in self._nodes:
            node = self._nodes[id(x)][1]
            if node is None:
                raise UnsupportedArrayError(
                    f"the tree has a cycle: a {type(x).__name__} contains itself. Remove that reference first."
                )
            return node
        is_leaf = type(x) in ATOMS or (type(x) not in _PLAIN and is_array(x))
        opened = None if is_leaf else self._open(x, self._target)
        if opened is None:
            self.leaf_types.add(type(x))
            if not is_leaf:
                self.unopened_types.add(type(x))
            return None
        if depth >= MAX_DEPTH:
            raise _too_deep()
        self._nodes[id(x)] = (x, None)
        node = self._walk_children(*opened, depth)
        self._nodes[id(x)] = (x, node)
        return node

    def _walk_children(
        self, keys: Sequence[Any], children: Sequence[Any], rebuild: Callable[[list[Any]], Any], depth: int
    ) -> _Node:
        plain = accelerator and accelerator.flatten_plain(children, _known_leaf_types, {}, MAX_DEPTH - depth)
        if not plain:
            return self._walk_unknown(keys, children, rebuild, depth)
        leaves, skeleton, height = plain
        return _Node(
            keys, rebuild, self._append(leaves), None if height == 1 else _Skeleton(skeleton, len(leaves)), {}, height
        )

    def _append(self, leaves: Sequence[Any]) -> slice:
        self.leaves += leaves
        return slice(len(self.leaves) - len(leaves), len(self.leaves))

    def _walk_unknown(
        self, keys: Sequence[Any], children: Sequence[Any], rebuild: Callable[[list[Any]], Any], depth: int
    ) -> _Node:
        spec, height = None, 1
        kinds = set(map(type, children))
        if not kinds.isdisjoint(_PLAIN):
            before = len(self._inlined)
            children, spec = self._flatten_plain(list(children))
            kinds = set(map(type, children))
            height = len(self._inlined) - before  # an upper bound, which is usually enough
        span = self._append(children)
        samples = dict(zip(map(type, children), children, strict=True)) if kinds - self.leaf_types else {}
        arrays = [kind for kind, x in samples.items() if reader_of(x).is_array]
        self.leaf_types.update(arrays)
        if len(_known_leaf_types) < _MAX_TYPES:
            _known_leaf_types.update(arrays)
        levels = None
        if spec is not None and (depth or height > MAX_DEPTH or not kinds <= self.leaf_types):
            levels = list(map(len, spec.paths()))
            height = max(levels, default=1)
        nested = {}
        for position, child in enumerate(children if not kinds <= self.leaf_types else ()):
            level = 1 if levels is None else levels[position]
            node = None if type(child) in self.leaf_types else self.visit(child, depth + level)
            if node is not None:
                nested[position], self.leaves[span.start + position] = node, None
                height = max(height, level + node.height)
        if depth + height > MAX_DEPTH:
            raise _too_deep()
        return _Node(keys, rebuild, span, spec, nested, height)

    def _flatten_plain(self, children: list[Any]) -> tuple[list[Any], optree.PyTreeSpec]:
        inlined = self._inlined

        def is_leaf(x: Any) -> bool:
            if type(x) not in _PLAIN or id(x) in inlined:
                return True
            inlined[id(x)] = x
            return False

        return optree.tree_flatten(children, is_leaf, none_is_leaf=True)  # type: ignore[arg-type]


class FlatTree:
    """A tree's leaves, with the means to put other leaves in their places: arrays of `target`, if that is named.

    With `snapshot`, containers are rebuilt as they are now, even if they are changed first.
    """

    unopened_types: Set[type] = frozenset()  # of the leaves that are neither arrays, numbers nor text

    def __init__(self, tree: Any, target: str | None = None, *, snapshot: bool = False) -> None:
        self._root: _Node | None = None  # for a tree that is neither plain nor a single leaf
        openers = {} if snapshot else known_openers
        plain = accelerator and accelerator.flatten_plain(tree, _known_leaf_types, openers, MAX_DEPTH)
        self.leaves: list[Any]
        self._containers: Any
        self.leaves, self._containers, _ = plain or ([tree], None, 0)
        if not plain:
            walk = _Walk(target, snapshot)
            try:
                self._root = walk.visit(tree, 0)
            except RecursionError:
                raise _too_deep() from None
            self.unopened_types = walk.unopened_types
            if self._root is not None:
                self.leaves = walk.leaves

    def array_positions(self) -> list[int]:
        return [n for n, leaf in enumerate(self.leaves) if type(leaf) not in ATOMS and is_array(leaf)]

    def rebuild(self, leaves: list[Any]) -> Any:
        if self._root is not None:
            return _build(self._root, leaves, {})
        return leaves[0] if self._containers is None else accelerator.fill_plain(self._containers, leaves)

    def paths(self, visited: set[int] | None = None) -> Iterator[tuple[int, Path]]:
        """Each leaf's number, with the keys that lead to it. A leaf of a shared subtree comes more than once."""
        if self._root is not None:
            return _paths(self._root, (), visited)
        paths = [()] if self._containers is None else _Skeleton(self._containers, len(self.leaves)).paths()
        return enumerate(paths)

    def replace(self, positions: Sequence[int], values: Sequence[Any]) -> Any:
        leaves = list(self.leaves)
        for position, value in zip(positions, values, strict=True):
            leaves[position] = value
        return self.rebuild(leaves)

    def path(self, index: int) -> str:
        """Where leaf number `index` is, as Python would spell it: ``['layers'][0].weight``."""
        return next(spell(path) for n, path in self.paths(set()) if n == index)

    def leaves_by_path(self) -> dict[str, Any]:
        return {spell(path): self.leaves[n] for n, path in self.paths()}

    def locate(self, error: BridgeError, index: int, root: str = "tree") -> BridgeError:
        return type(error)(f"at {root}{self.path(index)}: {error}")


def _build(node: _Node, leaves: list[Any], built: dict[int, Any]) -> Any:
    if id(node) not in built:
        values = leaves[node.span]
        for position, child in node.nested.items():
            values[position] = _build(child, leaves, built)
        built[id(node)] = node.rebuild(values if node.spec is None else node.spec.unflatten(values))  # type: ignore[arg-type]
    return built[id(node)]


def spell(keys: Sequence[Any]) -> str:
    return "".join(f".{key}" if isinstance(key, Attribute) else f"[{key!r}]" for key in keys)


def _paths(node: _Node, prefix: Path, visited: set[int] | None) -> Iterator[tuple[int, Path]]:
    """Each leaf's number and path. Given `visited`, a shared subtree is listed only once."""
    if visited is not None:
        visited.add(id(node))
    below = [(n,) for n in range(len(node.keys))] if node.spec is None else node.spec.paths()
    for position, (first, *rest) in enumerate(below):
        path = (*prefix, node.keys[first], *rest)
        child = node.nested.get(position)
        if child is None:
            yield node.span.start + position, path
        elif visited is None or id(child) not in visited:
            yield from _paths(child, path, visited)
