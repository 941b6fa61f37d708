"""The rows of a baseline, and the file that keeps them."""

from __future__ import annotations

import collections
import os
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from ..._core import _stored
from ._records import Site, is_stall, short_path

_FORMAT_VERSION = 1


class Entry(NamedTuple):
    """What a site is known by. It has no line numbers or counts, so it changes only when the waits do."""

    file: str
    source: str
    library_file: str = ""
    library_source: str = ""
    op: str = ""  # only inside a library, where one line may run different operators for different callers


def _library_file(filename: str) -> str:
    """A framework that was built from source is not in site-packages, and then only the name is portable."""
    short = short_path(filename)
    return short if short != filename else PureWindowsPath(filename).name


def entry_of(site: Site, file: str, in_detail: bool = True) -> Entry:
    if not in_detail:
        return Entry(file, site.source)
    source = site._statement or site.source
    if not site.library_filename:
        return Entry(file, source)
    return Entry(file, source, _library_file(site.library_filename), site.library_source, site.op)


def without_spaces(entry: Entry) -> Entry:
    return entry._replace(source="".join(entry.source.split()), library_source="".join(entry.library_source.split()))


def count_lines(sites: Iterable[tuple[Entry, Site]]) -> collections.Counter[Entry]:
    """How many different lines each entry stands for."""
    lines = {(entry, site.filename, site.lineno, entry.library_file and site.library_lineno) for entry, site in sites}
    return collections.Counter(entry for entry, *_ in lines)


def path_parts(filename: str) -> tuple[str, ...]:
    return PureWindowsPath(filename).parts  # which splits at either kind of slash


def _relative(filename: str, root: Path) -> str:
    """The end of the path that is the same in any checkout: from `root`, or from site-packages."""
    if (short := short_path(filename)) != filename or not os.path.isabs(filename):
        return "/".join(path_parts(short))
    path = Path(filename)
    shared = next((folder for folder in (root, *root.parents[:-1]) if path.is_relative_to(folder)), path.parent)
    return path.relative_to(shared).as_posix()


def to_json(sites: Iterable[Site], root: Path, is_predicted: bool) -> str:
    counts = count_lines((entry_of(site, _relative(site.filename, root)), site) for site in sites if is_stall(site))
    rows = [entry._asdict() | {"lines": count} for entry, count in sorted(counts.items())]
    required = ("file", "source")
    brief = [{key: value for key, value in row.items() if key in required or value not in ("", 1)} for row in rows]
    return _stored.dump("baseline", _FORMAT_VERSION, ({"predicted": True} if is_predicted else {}) | {"sites": brief})


def load(path: _stored.PathLike) -> tuple[collections.Counter[Entry], bool]:
    """How many lines each entry of the file stands for, and whether it was saved under prediction."""
    document, lines = _stored.read(path, "baseline", _FORMAT_VERSION), collections.Counter[Entry]()
    for n, given in enumerate(_stored.rows(path, document, "sites")):
        row, where = {**Entry._field_defaults, "lines": 1, **given}, f"sites[{n}]."
        if unknown := sorted(row.keys() - {*Entry._fields, "lines"}):
            raise _stored.damaged(path, f"sites[{n}] has the unknown key {unknown[0][:40]!r}")
        entry = Entry(*(_stored.field(path, row, name, str, where) for name in Entry._fields))
        lines[entry] += _stored.field(path, row, "lines", int, where)
    return lines, _stored.field(path, {"predicted": False, **document}, "predicted", bool)
