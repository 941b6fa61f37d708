"""Setting a snapshot up for one run with other tensors, and finding what the run changed."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

from ..._runtime._executor import ATOMS
from ._snapshot import Items, Snapshot, are_identical, as_dict, has_names, parts_of, read, with_parts, write

ABSENT = object()


class Change(NamedTuple):
    """An assignment to one name in a dict. If `name` is None, `old` and `new` are all the items of the holder."""

    holder: Any
    name: str | None
    old: Any
    new: Any

    def starts_from_present(self) -> bool:
        if self.name is None:
            return _same_items(self.holder, read(self.holder), self.old)
        return _same(self.holder.get(self.name, ABSENT), self.old)

    def apply(self) -> None:
        if self.name is None:
            write(self.holder, self.new)
        elif self.new is ABSENT:
            self.holder.pop(self.name, None)
        else:
            self.holder[self.name] = self.new


def _same(x: Any, y: Any) -> bool:
    return x is y or (type(x) is type(y) and type(x) in ATOMS and x == y)


def _same_items(holder: Any, first: Items, second: Items) -> bool:
    if type(holder) is set:
        return set(map(id, first)) == set(map(id, second))
    return len(first) == len(second) and all(map(_same, first, second))


def _translate(x: Any, counterparts: dict[int, Any]) -> Any:
    """The counterpart of `x`. A wrapper gets one, if any of its parts has."""
    if id(x) in counterparts or type(x) in ATOMS:
        return counterparts.get(id(x), x)
    if type(x) is weakref.ref and id(x()) in counterparts:
        new = weakref.ref(counterparts[id(x())])
    else:
        parts = parts_of(x)
        translated = [_translate(part, counterparts) for part in parts]
        if are_identical(parts, translated):
            return x
        new = with_parts(x, translated)
    counterparts[id(x)] = new
    return new


class Stage:
    """A block in which the recorded state holds `tensors` in the places of those whose ids are its keys.

    `in_place`, the objects themselves have that state, and are put back as they were when the block ends. Otherwise
    they are untouched, and each has a counterpart, which keeps it.
    """

    def __init__(self, snapshot: Snapshot, tensors: dict[int, Any], in_place: bool) -> None:
        self._snapshot, self._counterparts, self._in_place = snapshot, dict(tensors), in_place
        self._present: dict[int, Items] | None = None  # if it is in place, and differs from the snapshot
        self._has_released = False

    def __enter__(self) -> Stage:
        snapshot, counterparts = self._snapshot, self._counterparts
        if self._in_place:
            self._holders = snapshot.holders
            if not snapshot.is_current():
                self._present = {id(holder): read(holder) for holder in snapshot.holders}
                self._restore(snapshot.items)
        else:
            self._holders = [copier() for copier in snapshot.copiers]
            counterparts.update(zip(map(id, snapshot.holders), self._holders, strict=True))
            for x in snapshot.objects:
                if type(x) is SimpleNamespace:  # its dict cannot be replaced, so that one is the holder
                    twin: Any = SimpleNamespace()
                    self._adopt(x, twin)
                else:
                    twin = object.__new__(type(x))
                    object.__setattr__(twin, "__dict__", counterparts[id(vars(x))])
                counterparts[id(x)] = twin
        for x in snapshot.with_attributes:
            if id(x) in counterparts:
                counterparts[id(x)].__dict__ = self.counterpart(vars(x))
        self._link(counterparts)
        self._summary = snapshot.summarise(self._holders)
        return self

    def __exit__(self, *error: object) -> None:
        if not self._in_place:
            return
        if self._present is None and self._snapshot.matches(self._holders, self._summary):
            self._link({})
        else:
            self._restore(self._present or self._snapshot.items)

    def _adopt(self, x: SimpleNamespace, twin: SimpleNamespace) -> None:
        copied = self._counterparts[id(vars(x))]
        vars(twin).update(copied)
        self._counterparts[id(vars(x))] = vars(twin)
        self._holders = [vars(twin) if holder is copied else holder for holder in self._holders]

    def _link(self, counterparts: dict[int, Any]) -> None:
        holders = self._holders
        for n, name, value in self._snapshot.tensor_links if self._in_place else self._snapshot.links:
            if name is not None:
                key = id(value)
                holders[n][name] = counterparts[key] if key in counterparts else _translate(value, counterparts)
            elif not are_identical(items := [_translate(x, counterparts) for x in value], read(holders[n])):
                write(holders[n], items)

    def _restore(self, items: dict[int, Items]) -> None:
        for holder in self._holders:
            if not are_identical(read(holder), items[id(holder)]):
                write(holder, items[id(holder)])

    def counterpart(self, x: Any) -> Any:
        return self._counterparts.get(id(x), x)

    def release(self, tensors: Collection[int]) -> None:
        """The counterparts of the tensors with these ids stand for them no more, and are a change wherever they are."""

        def refers(x: Any) -> bool:
            return id(x) in tensors or any(map(refers, parts_of(x)))

        linked = [x for _, name, value in self._snapshot.tensor_links for x in (value if name is None else [value])]
        for x in filter(refers, linked):
            self._counterparts.pop(id(x), None)
            self._has_released = True

    def changes(self) -> list[Change]:
        """What has changed since the block began. The holders are the originals, and the new values are the run's."""
        if not self._has_released and self._snapshot.matches(self._holders, self._summary):
            return []
        return [
            change for pair in zip(self._snapshot.holders, self._holders, strict=True) for change in self._in(*pair)
        ]

    def _in(self, original: Any, holder: Any) -> Iterator[Change]:
        recorded, after = self._snapshot.items[id(original)], read(holder)
        if not recorded and not after:
            return
        before = [_translate(x, self._counterparts) for x in recorded]
        if _same_items(holder, before, after):
            return
        if not (has_names(holder, before) and has_names(holder, after)):
            yield Change(original, None, recorded, after)
            return
        old, given, new = as_dict(recorded), as_dict(before), as_dict(after)
        for name in given | new:
            if not _same(given.get(name, ABSENT), new.get(name, ABSENT)):
                yield Change(original, name, old.get(name, ABSENT), new.get(name, ABSENT))

    def for_originals(self, changes: list[Change]) -> tuple[list[Change], list[Any]]:
        """The changes with every counterpart in them turned back into its original, and their new tensors."""
        found = self._snapshot.found
        originals = {id(new): found[key] for key, new in self._counterparts.items() if key in found}
        values = [[change.new] if change.name is not None else change.new for change in changes]
        made = Snapshot([x for items in values for x in items], known={*originals, *found})
        for holder in made.holders:
            items = [_translate(x, originals) for x in made.items[id(holder)]]
            if not are_identical(items, made.items[id(holder)]):
                write(holder, items)
        translated = [[_translate(x, originals) for x in items] for items in values]
        pairs = zip(changes, translated, strict=True)
        return [
            change._replace(new=items if change.name is None else items[0]) for change, items in pairs
        ], made.tensors
