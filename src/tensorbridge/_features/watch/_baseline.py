"""Comparing a run with the waits that a team has accepted, from another checkout or after an edit."""

from __future__ import annotations

import collections
import contextlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from ..._core import _stored
from . import _entries
from ._entries import Entry, count_lines, entry_of, path_parts, without_spaces
from ._records import READ_AT_ONCE, Site, is_stall
from ._report import Report


def _report_version(path: _stored.PathLike) -> object:
    """None unless the file says that it is a report. The reader of each format explains what is wrong with a file."""
    with contextlib.suppress(OSError, ValueError, RecursionError, TypeError, KeyError):
        document = json.loads(Path(path).read_bytes())
        if document["format"] == "tensorbridge.watch":
            return document.get("version") or 0
    return None


@dataclass(frozen=True)
class Baseline:
    """How many lines may wait, for each entry."""

    allowed: Mapping[Entry, int]
    is_old_report: bool = False  # from a release that saw neither libraries' lines nor fetches that are read at once
    lists_only_waits: bool = False

    @classmethod
    def load(cls, path: _stored.PathLike | None) -> Baseline:
        """Read a baseline or a report. With None, nothing is allowed."""
        if path is None:
            return cls({})
        if (version := _report_version(path)) is None:
            return cls(_entries.load(path), lists_only_waits=True)
        # A report's paths are absolute, so only its files' names count.
        sites = [site for site in Report.load(path).sites if not site.background]
        entries = [(entry_of(site, PureWindowsPath(site.filename).name), site) for site in sites]
        return cls(count_lines(entries), is_old_report=version in (1, 2))

    def _stalls(self, sites: Iterable[Site]) -> list[tuple[Entry, Site]]:
        """Each stall, under the longest path of ours that its own ends with, and with its text as compared."""
        files = {path_parts(entry.file): entry.file for entry in self.allowed}
        found = []
        for site in filter(is_stall, sites):
            parts = path_parts(site.filename)
            file = next((files[parts[n:]] for n in range(len(parts)) if parts[n:] in files), site.filename)
            if not (self.is_old_report and site.op == READ_AT_ONCE):
                found.append((without_spaces(entry_of(site, file, not self.is_old_report)), site))
        return found

    def new_stalls(self, sites: Iterable[Site]) -> tuple[Site, ...]:
        """Where a file has gained another line of the same text, all of them are given: any could be the new one."""
        entries, allowed = self._stalls(sites), collections.Counter[Entry]()
        for entry, count in self.allowed.items():
            allowed[without_spaces(entry)] += count
        now = count_lines(entries)
        return tuple(site for entry, site in entries if now[entry] > allowed[entry])

    def unused(self, sites: Iterable[Site]) -> list[Entry]:
        """The entries that did not wait in this run, and so could come back unnoticed."""
        seen = {entry for entry, _ in self._stalls(sites)}
        return [entry for entry in self.allowed if self.lists_only_waits and without_spaces(entry) not in seen]
