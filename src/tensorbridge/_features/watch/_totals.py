"""Adding up a watch's events by site."""

from __future__ import annotations

import functools
import linecache
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from ..._core._hooks import Cause
from ..._runtime._events import Event, RawEvent
from . import _advice, _statements
from ._places import Place
from ._records import Site
from ._recovery import HostClock, Recovery

_MAX_SITES = 10_000


class _Key(NamedTuple):
    kind: str
    op: str
    backend: str
    filename: str
    lineno: int
    via: str
    background: bool
    cause: Cause
    library_filename: str
    library_lineno: int


@dataclass
class _Sums:
    situation: str
    count: int = 0
    seconds: float = 0.0
    nbytes: int = 0
    implicit: int = 0
    last_results: int = 0  # how many of the implicit ones may be Keras's wait for its last result
    newly_seen: int = 0  # and how many an old report could not list
    copied: int = 0
    worked: float = 0.0  # the seconds in which the host copied, and did not wait
    recovery: Recovery = field(default_factory=Recovery)


class Totals:
    def __init__(self) -> None:
        self._sites: dict[_Key, _Sums] = {}
        # Where Keras reads its results on a thread of its own, it means to wait for the last of them.
        self._paced: set[tuple[str, int, str]] = set()
        self._clock, self._recovery = HostClock(), Recovery()

    def add(self, event: Event, raw: RawEvent, place: Place, is_newly_seen: bool = False) -> None:
        library_line = place.library_line[:2] if place.library_line else ("", 0)
        key = _Key(*event[:5], place.via, event.background, raw.cause, *library_line)
        if key not in self._sites and len(self._sites) >= _MAX_SITES:
            key = key._replace(filename="<other lines>", lineno=0, via="", library_filename="", library_lineno=0)
        sums = self._sites.get(key) or self._sites.setdefault(key, _Sums(place.situation))
        sums.count += 1
        sums.seconds += event.seconds
        sums.nbytes += event.nbytes
        sums.implicit += event.implicit
        sums.last_results += event.implicit and place.is_last_result and raw.cause == "values"
        sums.newly_seen += event.implicit and is_newly_seen
        sums.copied += raw.copied
        if event.background:
            if place.is_librarys_thread:
                self._paced.add((key.filename, key.lineno, key.via))
            return
        if not raw.waited:
            sums.worked += event.seconds
        elif event.seconds:
            end = event.start + event.seconds
            self._clock.add_wait(event.start, end)
            for recovery in (sums.recovery, self._recovery):
                recovery.add_wait(event.seconds, self._clock.read(end))

    def sites(self, now: float) -> tuple[Site, ...]:
        found, long_statements = [], functools.cache(_statements.long_statements)
        for key, sums in list(self._sites.items()):
            is_paced = (key.filename, key.lineno, key.via) in self._paced and key.kind != "predicted"
            implicit = sums.implicit - (sums.last_results if is_paced and not key.background else 0)
            figures = (sums.count, sums.seconds, sums.nbytes, implicit, sums.copied)
            source = linecache.getline(key.filename, key.lineno).strip()
            recoverable = sums.worked + sums.recovery.total(self._clock.read(now))
            library_source = _statements.continued_line(key.library_filename, key.library_lineno)
            library = (key.library_filename, key.library_lineno, library_source)
            for_baselines = (long_statements(key.filename).get(key.lineno, ""), sums.newly_seen == sums.implicit)
            site = Site(*key[:5], *figures, source, "", recoverable, key.via, key.background, *library, *for_baselines)
            found.append(_advice.with_fix(site, key.cause, sums.situation))
        return tuple(sorted(found, key=_rank))

    def recoverable(self, now: float) -> float:
        worked = math.fsum(sums.worked for sums in list(self._sites.values()))
        return worked + self._recovery.total(self._clock.read(now))


def _rank(site: Site) -> tuple[float, ...]:
    """Predictions have no times, and come first because they were asked for."""
    return site.background, site.kind != "predicted", -site.recoverable, -site.seconds, -site.count
