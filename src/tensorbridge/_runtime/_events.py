"""The channel from the places where time is lost to the active watches."""

from __future__ import annotations

import sys
import threading
from typing import Any, NamedTuple

from .._core._hooks import Cause
from .._core._threads import Condition


class Frame(NamedTuple):
    """One line of an event's stack."""

    filename: str
    lineno: int
    name: str  # of the function


class _EventFields(NamedTuple):
    kind: str  # "sync", "transfer", "copy" or "predicted"
    op: str
    backend: str
    filename: str
    lineno: int
    seconds: float
    nbytes: int
    implicit: bool = False  # it blocked the host, and nobody said that was meant
    start: float = 0.0  # seconds since the watch began
    thread: int = 0


class Event(_EventFields):
    """One call that waited, crossed between host and device, or copied, or that would wait on a GPU."""

    # Attributes and not fields, because released programs unpack an event into ten names.
    stack: tuple[Frame, ...] = ()
    """From the user's line down to the call that waited, each with `filename`, `lineno` and `name`."""
    background: bool = False
    """It happened on a thread that was not holding up the program."""


class RawEvent(NamedTuple):
    """An event before a watch has placed it."""

    kind: str
    op: str
    backend: str
    seconds: float
    nbytes: int
    waited: bool = False
    meant: bool = False  # the call itself said so
    copied: bool = False
    cause: Cause = "values"


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.lock: Any = Condition()

    quiet = property(lambda self: self.lock._is_owned())


observers: list[Any] = []
state = _ThreadState()


def Quiet() -> Any:
    """A block in which nested calls are neither recorded nor policed. It is a lock, so Ctrl-C cannot skip its end."""
    return state.lock


def locate(backend: str) -> list[tuple[Any, Any]]:
    """Each watch, with the place that it gives to the present call."""
    return [(observer, observer._locate(sys._getframe(), backend)) for observer in tuple(observers)]


def record(raw: RawEvent, places: list[tuple[Any, Any]] | None = None) -> None:
    if not state.quiet:
        for observer, place in places or locate(raw.backend):
            observer._add(raw, place)


def note_asynchronous() -> None:
    """There is queued work or a device, though nothing waited for it."""
    for observer in tuple(observers):
        observer._is_asynchronous = True
