"""All that a crossing remembers: how its results are arranged, and what each run leaves for its derivatives."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...._core._autodiff import Mask, Pullback, Spec
from ...._core._protocol import Backend
from ...._runtime._executor import ATOMS
from ...._sources import is_array
from ...trees._tree import FlatTree
from .. import _results
from ._reruns import Start

NO_RUN = 0  # the ticket of a branch that was not taken
_LAST_TICKET = 2**31 - 1
_FIRST_ROOM = 4  # nothing says that a run's derivative will never come, so the oldest tapes make way
_STARTS = 4096
_NUMBERS = (bool, int, float, complex)


class Results(NamedTuple):
    """What one run of the function returned, and the positions of the leaves that go back to the caller as arrays."""

    tree: FlatTree
    positions: list[int]

    def arrays(self) -> list[Any]:
        return [np.asarray(y) if type(y) in _NUMBERS else y for y in map(self.tree.leaves.__getitem__, self.positions)]

    def around(self, arrays: Sequence[Any]) -> Any:
        """The same result, with other arrays in their places."""
        return self.tree.replace(self.positions, arrays)

    def in_order_of(self, first: Results) -> Results:
        """The leaves of a dict may come in another order in each run."""
        if len(self.positions) < 2:
            return self
        paths, numbers = dict(first.tree.paths()), {path: n for n, path in self.tree.paths()}
        ordered = [numbers.get(paths[n], -1) for n in first.positions]
        return Results(self.tree, ordered) if sorted(ordered) == self.positions else self


class Tape(NamedTuple):
    """The pullback that a run has kept."""

    pullback: Pullback  # from a cotangent for each result to a gradient for each value in `wrt`
    wrt: Mask
    batches: tuple[Any, ...]
    addresses: tuple[int, ...] | None  # of the lent memory that it refers to
    is_spent_by_use: bool


class Record:
    """The changing part of a crossing.

    Attributes:
        first: The results of the first run, or those that result_shapes= declared. Every later run is flattened in
            their order, and the caller gets their containers.
        stands_for_many: Whether `first` stands for other runs too, as in a graph or a batch. Then all that could
            differ between runs must be an array, even a Python number.
        specs: The specs of the results, for each set of the values' specs that a graph has asked about.
        refused: Likewise, the values that have no derivative.
        runs: What the runs have left for their derivatives.
    """

    def __init__(self) -> None:
        self.first: Results | None = None
        self.stands_for_many = False
        self.specs: dict[tuple[Spec, ...], list[Spec]] = {}
        self.refused: dict[tuple[Spec, ...], Mask] = {}
        self.runs = Runs()

    def expect_many(self) -> None:
        """Say that the first run will stand for others. Once it has been made, that cannot change."""
        self.stands_for_many |= self.first is None

    def flatten(self, result: Any, caller: Backend) -> Results:
        """Find the arrays in what the function returned. The first to come is kept as `first`."""
        tree = FlatTree(result, caller.name)
        leaves = enumerate(tree.leaves)
        if self.stands_for_many:
            positions = [n for n, y in leaves if (type(y) in _NUMBERS if type(y) in ATOMS else is_array(y))]
        else:
            positions = [n for n, y in leaves if _results.is_for_caller(y, caller)]
        results = Results(tree, positions)
        if self.first is None:
            self.first = results
            return results
        return results.in_order_of(self.first)


class Runs:
    """The runs of one crossing: one if it is eager, and one for each execution of a graph or turn of its loops.

    Each has a ticket, which travels through the caller's graph to the derivatives of that run.

    Attributes:
        turn: Held by a graph's callback. Devices call back side by side, and a run can be replayed only if no other
            drew from the global generators meanwhile.
    """

    _checkpointed: tuple[weakref.ref[Runs], int] | None = None  # the one tape in the process kept under a checkpoint

    def __init__(self) -> None:
        self._lock, self.turn = threading.Lock(), threading.RLock()
        self._tapes: dict[int, Tape] = {}
        self._starts: dict[int, Start] = {}
        self._room, self._last_dropped = _FIRST_ROOM, NO_RUN
        self.latest = NO_RUN
        self.results: list[Any] = []  # of the latest run, for a caller that passes no trail

    def add(self, tape: Tape | None, start: Start) -> int:
        with self._lock:
            ticket = self.latest = self.latest % _LAST_TICKET + 1
            if tape is not None:
                self._tapes[ticket] = tape
                if len(self._tapes) > self._room:
                    self._last_dropped = next(iter(self._tapes))
                    del self._tapes[self._last_dropped]
            if start.matters:
                self._starts[ticket] = start
                if len(self._starts) > max(self._room, _STARTS):
                    del self._starts[next(iter(self._starts))]
            return ticket

    @staticmethod
    def drop_checkpointed() -> None:
        """Make way for another run under a checkpoint. One tape costs no more memory than making it again will."""
        if (kept := Runs._checkpointed) is not None and (runs := kept[0]()) is not None:
            runs.spend(kept[1])

    def note_checkpointed(self, ticket: int) -> None:
        Runs.drop_checkpointed()
        Runs._checkpointed = weakref.ref(self), ticket

    def tape(self, ticket: int) -> Tape | None:
        with self._lock:
            if ticket <= self._last_dropped:  # a loop: have room for all of its turns the next time
                self._room = max(self._room, self.latest - ticket + 1)
            return self._tapes.get(ticket)

    def spend(self, ticket: int) -> None:
        with self._lock:
            self._tapes.pop(ticket, None)

    def start(self, ticket: int) -> Start | None:
        return self._starts.get(ticket)
