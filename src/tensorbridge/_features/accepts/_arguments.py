"""Finding the arrays among a call's arguments, and putting others in their places."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..._core._errors import BridgeError
from ..._runtime._executor import ATOMS
from ..._runtime._sites import warn_once
from ..._sources import is_array, reader_of
from ...backends import _registry
from ..trees._tree import FlatTree, spell
from . import _writes
from ._contract import Contract, Role, is_literal

Key = int | str  # an argument's position, or its keyword
Place = tuple[Key, int]  # and a position among that argument's leaves
_MAX_TYPES = 256
_IGNORED, _ARRAY = Role.IGNORED, Role.ARRAY
_array_types: set[type] = set()
_registry.on_register.append(_array_types.clear)


def _is_array(value: Any) -> bool:
    """Whether all of its type are arrays. A NumPy scalar is a number: one beside a tensor is no mix of frameworks."""
    found = not isinstance(value, np.generic) and reader_of(value).is_array
    if found and len(_array_types) < _MAX_TYPES:
        _array_types.add(type(value))
    return found


def _has_own_protocol(value: Any) -> bool:
    return not isinstance(value, np.generic) and is_array(value)


class Arguments:
    """A call's arguments, sorted by what the contract says of them.

    Attributes:
        found: Each array, and each list or number that arrays= names, in the order of the call.
        places: Where each of those is.
        literals: The positions in `found` of the lists and numbers.
    """

    def __init__(self, contract: Contract, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.contract, self.args, self.kwargs = contract, args, kwargs
        self.found: list[Any] = []
        self.places: list[Place] = []
        self.literals: set[int] = set()
        self.trees: dict[Key, FlatTree] = {}  # of the containers that hold arrays
        roles = contract.roles
        given: Iterable[tuple[Any, Any]] = (*enumerate(args), *kwargs.items()) if kwargs else enumerate(args)
        for key, value in given:
            role, kind = roles[key], type(value)
            if role is _IGNORED:
                continue
            if role is _ARRAY and is_literal(value):
                self.literals.add(len(self.found))
            elif kind not in _array_types:
                if kind in ATOMS or (kind is tuple and ATOMS.issuperset(map(type, value))):
                    continue
                if kind is dict or not _is_array(value):
                    self._search(key, value)
                    continue
            self.found.append(value)
            self.places.append((key, 0))

    def _search(self, key: Key, value: Any) -> None:
        tree = FlatTree(value, self.contract.backend)
        for n, leaf in enumerate(tree.leaves):
            kind = type(leaf)
            if kind in _array_types or (kind not in ATOMS and (_is_array(leaf) or _has_own_protocol(leaf))):
                self.trees[key] = tree
                self.found.append(leaf)
                self.places.append((key, n))
        if key not in self.trees and len(tree.leaves) == 1 and tree.leaves[0] is value:
            self.learn_untouched([type(value)])

    def learn_untouched(self, kinds: Sequence[type]) -> None:
        """Note types that a later call can pass straight to the function."""
        if len(self.contract.untouched_types) < _MAX_TYPES:
            self.contract.untouched_types.update(kinds)

    def is_whole(self, key: Key) -> bool:
        """Whether what was found in this argument is the argument itself, and not something inside it."""
        return key not in self.trees

    def locate(self, error: BridgeError, n: int) -> BridgeError:
        """`error`, as about what was found `n`th."""
        return self.contract.locate(error, self.describe(*self.places[n]))

    def path(self, key: Key, position: int) -> str:
        """Where a leaf is within its argument."""
        return self.trees[key].path(position) if key in self.trees else ""

    def describe(self, key: Key, position: int) -> str:
        return self.contract.name_of(key) + self.path(key, position)

    def replace(self, arrays: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The positional and keyword arguments, with `arrays` in the places of what was found."""
        args, kwargs = list(self.args), dict(self.kwargs)
        leaves = self._leaves_with(arrays) if self.trees else {}
        for n, (key, _) in enumerate(self.places):
            if key not in leaves:
                (args if type(key) is int else kwargs)[key] = arrays[n]  # type: ignore[index]
        for key in leaves:
            (args if type(key) is int else kwargs)[key] = self.trees[key].rebuild(leaves[key])  # type: ignore[index]
        return args, kwargs

    def warn_of_writes(self, arrays: Sequence[Any], args: list[Any], kwargs: dict[str, Any], result: Any) -> None:
        """After a call with what `replace` gave. A write is no error: it may be meant for the function alone."""
        contract = self.contract
        if contract.has_warned_of_write:
            return
        for key, leaves in self._leaves_with(arrays).items():
            given = args[key] if isinstance(key, int) else kwargs[key]
            path = _writes.find_lost(self.trees[key], leaves, given, result, contract.backend)
            if path is not None and contract.name_of(key) not in contract.inplace:
                warn_once(
                    f"{contract.name} changed {contract.name_of(key)}{spell(path)}, but it has a converted copy of "
                    "that container, so its caller will not see the change. Return the container and use that. If the "
                    "change is only for the function, make it in a copy, such as dict(batch).",
                    UserWarning,
                )
                contract.has_warned_of_write = True
                return

    def _leaves_with(self, arrays: Sequence[Any]) -> dict[Key, list[Any]]:
        leaves = {key: list(tree.leaves) for key, tree in self.trees.items()}
        for x, (key, position) in zip(arrays, self.places, strict=True):
            if key in leaves:
                leaves[key][position] = x
        return leaves
