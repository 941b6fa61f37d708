"""Which parts of its state a module itself writes. A compiled call reads those afresh, and the rest as traced."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from ._snapshot import Items, Snapshot, as_dict, read
from ._stage import ABSENT, Change

_lock = threading.RLock()
# Of all modules, as functions may be made of several methods, of a module and its parts, or of two that share a cache.
_of_traces: weakref.WeakSet[Written] = weakref.WeakSet()
_of_functions: weakref.WeakSet[Written] = weakref.WeakSet()


class Written:
    """The places in a snapshot that runs have been seen to write."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._names: dict[int, set[str | None]] = {}  # by their holder's id, which the snapshot keeps alive

    def __bool__(self) -> bool:
        return bool(self._names)

    def has(self, change: Change) -> bool:
        return not self._names.get(id(change.holder), set()).isdisjoint((None, change.name))

    def learn(self, changes: Sequence[Change]) -> None:
        for change in changes:
            if id(change.holder) in self._snapshot.items and not self.has(change):
                # Where the user puts an empty list in the place of one that the module fills, it must fill that.
                for holder, name in (change[:2], *self._snapshot.slots_above(change.holder)):
                    self._names.setdefault(id(holder), set()).add(name)

    def read(self, holder: Any) -> Items:
        """What the module itself writes is read as it is now, and all else as it was in the snapshot."""
        items, names = self._snapshot.items.get(id(holder)), self._names.get(id(holder), ())
        if items is None or None in names:
            return read(holder)
        if not names:
            return items
        merged = as_dict(items) | {name: holder.get(name, ABSENT) for name in list(names)}
        merged = {name: x for name, x in merged.items() if x is not ABSENT}
        return [*merged, *merged.values()]

    def keep_for_function(self, snapshot: Snapshot) -> None:
        """Hold what any run writes in `snapshot`, the module's latest, for the traces to come."""
        with _lock:
            self._names = {key: names for key, names in self._names.items() if key in snapshot.items}
            self._snapshot = snapshot
            _of_functions.add(self)

    def keep_for_trace(self) -> None:
        """Take in what earlier runs wrote, and what later ones will."""
        modules = [vars(x) for x in self._snapshot.objects if isinstance(x, torch.nn.Module)]
        # Modes and hooks are set round a traced call, whoever has set them before.
        hooks = {id(x) for each in modules for name, x in each.items() if name.startswith("_") and "_hooks" in name}
        with _lock:
            for other in _of_functions:
                for key in (other._names.keys() & self._snapshot.items.keys()) - hooks:
                    if names := other._names[key] - {"training"}:
                        self._names.setdefault(key, set()).update(names)
            _of_traces.add(self)


def announce(changes: Sequence[Change]) -> None:
    """Tell every function and trace of changes that are kept."""
    with _lock:
        for each in (*_of_functions, *_of_traces):
            each.learn(changes)
