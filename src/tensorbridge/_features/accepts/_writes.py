"""Finding what a function wrote to its copy of a container, where its caller will never see it."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from ..._core._errors import BridgeError
from ..._runtime._executor import ATOMS
from ..._sources import is_array
from ..trees._containers import open_container
from ..trees._tree import FlatTree, Path


def find_lost(tree: FlatTree, leaves: list[Any], given: Any, result: Any, backend: str) -> Path | None:
    """The place of a write to `given`, which `tree` built around `leaves`. A container that is returned has none."""
    if given is result:
        return None
    try:
        now = FlatTree(given, backend).leaves
        if len(now) == len(leaves) and all(map(operator.is_, now, leaves)):
            return None
        return _Comparison(leaves, result, backend).difference(tree.rebuild(leaves), given)
    except BridgeError:  # the function has left something there that cannot be walked
        return ()


class _Comparison:
    """Of a container with another that is built in the same way, and so shares the parts that were not copied."""

    def __init__(self, leaves: Sequence[Any], result: Any, backend: str) -> None:
        self._backend, self._leaves = backend, set(map(id, leaves))
        self._returned: dict[int, Any] = {}
        waiting = [result]
        while waiting:
            x = waiting.pop()
            if id(x) not in self._returned and (items := self._items(x)) is not None:
                self._returned[id(x)] = x
                waiting += items.values()

    def _items(self, x: Any) -> dict[Any, Any] | None:
        opened = None if type(x) in ATOMS or is_array(x) else open_container(x, self._backend)
        return None if opened is None else dict(zip(opened[0], opened[1], strict=True))

    def difference(self, fresh: Any, given: Any) -> Path | None:
        if fresh is given:
            return None
        before, after = self._items(fresh), self._items(given)
        if before is None:  # some containers make new leaves each time that they are opened
            return () if id(fresh) in self._leaves else None
        if after is None:
            return ()
        if id(given) in self._returned:
            return None
        for key in before | after:
            below = self.difference(before[key], after[key]) if key in before and key in after else ()
            if below is not None:
                return (key, *below)
        return None
