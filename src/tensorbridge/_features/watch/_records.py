"""A report's rows."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from typing import Any

READ_AT_ONCE = "fetch().result()"  # the `op` of a fetch that hides a wait
FLUSHED_AT_ONCE = "deferred().flush()"  # and that of a deferred call that does
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\](.*)")
_LOOP_CALLS = 3
_NEGLIGIBLE_SHARE = 0.1


@dataclass(frozen=True)
class Site:
    """The exact totals of one kind of call on one line of yours, and on one line of any library beneath it."""

    kind: str
    op: str
    backend: str
    filename: str
    lineno: int
    count: int
    seconds: float
    nbytes: int
    implicit: int
    """How many of the calls blocked the host unasked."""
    copied: int
    """How many of them copied the array, be it after a wait or across devices."""
    source: str
    fix: str
    recoverable: float = math.inf
    """At most this many of `seconds` could be saved."""
    via: str = ""
    """The library that the line went through, if any."""
    background: bool = False
    """The calls were on threads that did not hold up the program."""
    library_filename: str = ""
    """With `library_lineno` and `library_source`, the line inside a library that made the calls, if any."""
    library_lineno: int = 0
    library_source: str = ""
    # For baselines: the whole statement, if `source` is only a line of it, and whether old releases missed it.
    _statement: str = field(default="", repr=False)
    _is_newly_seen: bool = field(default=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "recoverable", min(self.recoverable, self.seconds))

    def __setstate__(self, state: dict[str, Any]) -> None:
        Site.__init__(self, **state)  # a pickle from an earlier release lacks the last fields


def short_path(filename: str) -> str:
    """An installed file's path from site-packages, which is the same in any environment. Any other stays as it is."""
    installed = _INSTALLED.match(filename)
    return installed[1].replace("\\", "/") if installed else filename


def is_compute_bound(site: Site) -> bool:
    return site.count >= _LOOP_CALLS and not site.background and site.recoverable < _NEGLIGIBLE_SHARE * site.seconds


def is_stall(site: Site) -> bool:
    """Whether a check for syncs objects to it."""
    return site.implicit > 0 and not site.background
