"""Finding the arrays among a call's arguments, and putting others in their places."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._runtime._executor import ATOMS
from ..._sources import reader_of
from ..trees._tree import FlatTree
from ._contract import LITERALS, Contract

Key = int | str  # an argument's position, or its keyword
Place = tuple[Key, int]  # and a position among that argument's leaves
_MAX_TYPES = 256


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
        self._trees: dict[Key, FlatTree] = {}  # of the containers that hold arrays
        for n in range(contract.is_method, len(args)):
            self._sort(n, args[n])
        for name, value in kwargs.items():
            self._sort(name, value)

    def _sort(self, key: Key, value: Any) -> None:
        contract = self.contract
        if contract.arrays and isinstance(value, LITERALS) and contract.name_of(key) in contract.arrays:
            self.literals.add(len(self.found))
        elif type(value) in ATOMS or (contract.ignore and contract.name_of(key) in contract.ignore):
            return
        elif isinstance(value, np.generic) or not reader_of(value).is_array:
            return self._search(key, value)
        self.found.append(value)
        self.places.append((key, 0))

    def _search(self, key: Key, value: Any) -> None:
        tree = FlatTree(value, self.contract.backend)
        for n in tree.array_positions():
            # A NumPy scalar is a number here: np.float64(0.5) beside a tensor is not a mix of frameworks.
            if not isinstance(tree.leaves[n], np.generic):
                self._trees[key] = tree
                self.found.append(tree.leaves[n])
                self.places.append((key, n))
        if key not in self._trees and len(tree.leaves) == 1 and tree.leaves[0] is value:
            self.learn_untouched([type(value)])

    def learn_untouched(self, kinds: Sequence[type]) -> None:
        """Note types that a later call can pass straight to the function."""
        if len(self.contract.untouched_types) < _MAX_TYPES:
            self.contract.untouched_types.update(kinds)

    def path(self, key: Key, position: int) -> str:
        """Where a leaf is within its argument."""
        return self._trees[key].path(position) if key in self._trees else ""

    def describe(self, key: Key, position: int) -> str:
        return self.contract.name_of(key) + self.path(key, position)

    def replace(self, arrays: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The positional and keyword arguments, with `arrays` in the places of what was found."""
        args, kwargs = list(self.args), dict(self.kwargs)
        leaves: dict[Key, list[Any]] = {}
        for (key, position), array in zip(self.places, arrays, strict=True):
            if key not in self._trees:
                (args if type(key) is int else kwargs)[key] = array  # type: ignore[index]
            else:
                if key not in leaves:
                    leaves[key] = list(self._trees[key].leaves)
                leaves[key][position] = array
        for key, each in leaves.items():
            (args if type(key) is int else kwargs)[key] = self._trees[key].rebuild(each)  # type: ignore[index]
        return args, kwargs
