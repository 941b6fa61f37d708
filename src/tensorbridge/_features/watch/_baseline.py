"""Comparing a run with the waits that a team has accepted, from another checkout or after an edit."""

from __future__ import annotations

import collections
import contextlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from ..._core import _stored
from ..._core._errors import InvalidArgumentError
from . import _entries
from ._entries import Entry, count_lines, entry_of, path_parts, without_spaces
from ._records import Site, is_stall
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
    is_old_report: bool = (
        False  # from a release that saw neither libraries' lines nor whole statements, and fewer waits
    )
    lists_only_waits: bool = False

    @classmethod
    def load(cls, path: _stored.PathLike | None, predict: bool) -> Baseline:
        """Read a baseline or a report, to check a run with or without `predict`. With None, nothing is allowed."""
        if path is None:
            return cls({})
        if (version := _report_version(path)) is None:
            allowed, is_predicted = _entries.load(path)
            baseline = cls(allowed, lists_only_waits=True)
        else:
            report = Report.load(path)
            baseline, is_predicted = cls._of_report(report, is_old=version in (1, 2)), report._is_predicted
        if is_predicted and not predict:
            raise InvalidArgumentError(
                f"{path} was saved under prediction, and without that the check would miss what is new. "
                "Pass --predict, or predict=True to no_sync, or save a baseline without prediction."
            )
        return baseline

    @classmethod
    def _of_report(cls, report: Report, is_old: bool) -> Baseline:
        """Its paths are absolute, so only its files' names count. An old one admits even the waits that were meant."""
        sites = [site for site in report.sites if (not site.background if is_old else is_stall(site))]
        return cls(count_lines((entry_of(site, PureWindowsPath(site.filename).name), site) for site in sites), is_old)

    def _stalls(self, sites: Iterable[Site]) -> list[tuple[Entry, Site]]:
        """Each stall, under the longest path of ours that its own ends with, and with its text as compared."""
        files = {path_parts(entry.file): entry.file for entry in self.allowed}
        found = []
        for site in filter(is_stall, sites):
            parts = path_parts(site.filename)
            file = next((files[parts[n:]] for n in range(len(parts)) if parts[n:] in files), site.filename)
            if not (self.is_old_report and site._is_newly_seen):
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
