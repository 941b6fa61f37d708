"""A watch's findings, and the file that keeps them."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..._core import _stored
from ..._runtime._events import Event, Frame
from . import _display, _entries
from ._records import Site, is_stall

_FORMAT_VERSION = 3
_SITE_FIELDS_SINCE = {
    2: ("recoverable", "via", "background"),
    3: ("library_filename", "library_lineno", "library_source"),
}
_PRIVATE_SITE_FIELDS = ("_statement", "_is_newly_seen")


@dataclass(frozen=True)
class Report:
    """Call sites ranked by the time that could be won back. It prints as text, and shows as a table in a notebook."""

    sites: tuple[Site, ...]
    events: tuple[Event, ...]
    seconds: float
    """How long the watch was active."""
    recoverable: float = math.inf
    """At most this many seconds could be saved in all. Sites in one loop compete for the same host work."""
    notes: tuple[str, ...] = ()
    """What the run could not show."""
    _is_predicted: bool = dataclasses.field(default=False, init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "recoverable", min(self.recoverable, math.fsum(s.recoverable for s in self.sites)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        arguments = {name: value for name, value in state.items() if name != "_is_predicted"}
        Report.__init__(self, **arguments)  # a pickle from the first release lacks the last two
        self._mark_predicted(state.get("_is_predicted", False))

    def _mark_predicted(self, is_predicted: bool) -> Report:
        object.__setattr__(self, "_is_predicted", is_predicted)
        return self

    @property
    def implicit_syncs(self) -> int:
        """How many calls held up the program unasked, or would on a GPU."""
        return sum(site.implicit for site in self.sites if is_stall(site))

    def _paragraphs(self) -> list[str]:
        return [_display.headline(self.sites, self.seconds, self.recoverable), *self.notes]

    def __str__(self) -> str:
        return _display.as_text(self._paragraphs(), self.sites, self.seconds)

    __repr__ = __str__

    def to_html(self) -> str:
        """The tables that a notebook shows."""
        return _display.as_html(self._paragraphs(), self.sites, self.seconds)

    _repr_html_ = to_html

    def to_json(self) -> str:
        """What `save` writes."""
        stacks = {stack: n for n, stack in enumerate(dict.fromkeys(event.stack for event in self.events))}
        body = {
            "seconds": self.seconds,
            "recoverable": self.recoverable,
            "notes": self.notes,
            "predicted": self._is_predicted,
            "sites": [_site_row(site) for site in self.sites],
            "events": [e._asdict() | {"background": e.background, "stack": stacks[e.stack]} for e in self.events],
            "stacks": [{"frames": [frame._asdict() for frame in stack]} for stack in stacks],
        }
        return _stored.dump("watch", _FORMAT_VERSION, body)

    def to_trace(self) -> str:
        """The events in Chrome's trace format, which Perfetto opens."""
        return _display.as_trace(self.events)

    def save(self, path: _stored.PathLike) -> None:
        """Write the JSON that `load` reads."""
        _stored.write(path, self.to_json())

    def save_baseline(self, path: _stored.PathLike, *, root: _stored.PathLike = ".") -> None:
        """Write the lines that made an implicit sync, as a short file to commit, for ``--baseline`` and `no_sync`.

        The paths in it are relative to the folder `root`.
        """
        _stored.write(path, _entries.to_json(self.sites, Path(root).absolute(), self._is_predicted))

    def save_trace(self, path: _stored.PathLike) -> None:
        """Write what `to_trace` gives."""
        _stored.write(path, self.to_trace())

    @classmethod
    def load(cls, path: _stored.PathLike) -> Report:
        """Read a report that this release or an earlier one saved."""
        document = _stored.read(path, "watch", _FORMAT_VERSION)
        version = document["version"]
        absent = tuple(name for since, names in _SITE_FIELDS_SINCE.items() if since > version for name in names)
        sites = tuple(_stored.records(path, document, "sites", Site, without=(*absent, *_PRIVATE_SITE_FIELDS)))
        events = tuple(_stored.records(path, document, "events", Event, without=("stack", "background")))
        seconds = _stored.field(path, document, "seconds", float)
        if version == 1:
            return cls(sites, events, seconds)
        _attach_stacks(path, document, events)
        notes = tuple(map(str, _stored.field(path, document, "notes", list)))
        recoverable = _stored.field(path, document, "recoverable", float)
        if version == 2:
            return cls(sites, events, seconds, recoverable, notes)
        sites = tuple(
            dataclasses.replace(site, _statement=_stored.field(path, row, "statement", str, f"sites[{n}]."))
            for n, (site, row) in enumerate(zip(sites, document["sites"], strict=True))
        )
        is_predicted = _stored.field(path, document, "predicted", bool)
        return cls(sites, events, seconds, recoverable, notes)._mark_predicted(is_predicted)


def _site_row(site: Site) -> dict[str, Any]:
    public = {name: value for name, value in dataclasses.asdict(site).items() if name not in _PRIVATE_SITE_FIELDS}
    return public | {"statement": site._statement}


def _attach_stacks(path: _stored.PathLike, document: dict[str, Any], events: tuple[Event, ...]) -> None:
    stacks = [tuple(_stored.records(path, row, "frames", Frame)) for row in _stored.rows(path, document, "stacks")]
    for n, (event, row) in enumerate(zip(events, document["events"], strict=True)):
        number = _stored.field(path, row, "stack", int, f"events[{n}].")
        if number >= len(stacks):
            raise _stored.damaged(path, f"events[{n}].stack is {number}, and there are {len(stacks)} stacks")
        event.stack = stacks[number]
        event.background = _stored.field(path, row, "background", bool, f"events[{n}].")
