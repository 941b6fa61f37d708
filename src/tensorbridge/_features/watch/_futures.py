"""Seeing a fetch whose result is read at once, or a deferred call that is flushed at once. Both stall the host.

Any later read is meant: it may wait, but the program has done something in the meantime. The two are told apart by the
code and not by the clock, so a check gives the same answer on every machine, and under prediction.
"""

from __future__ import annotations

import functools
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, NamedTuple

from ..._runtime import _events, _policy, _sites
from ...backends import _registry
from .._fetch_worker import Fetched
from . import _bytecode, _wrappers
from ._records import FLUSHED_AT_ONCE, READ_AT_ONCE

_PROBLEM = (
    f"{READ_AT_ONCE} blocks the host: nothing happens between the two calls. Use tensorbridge.deferred(), read the "
    'result a step later, or say that the wait is meant with policy(sync="allow").'
)
_FLUSH_PROBLEM = (
    "a deferred call is flushed at once, again and again, which blocks the host. Put the `with` block around the loop, "
    'with no flush inside it, or say that the wait is meant with policy(sync="allow").'
)


class _Fetch(NamedTuple):
    """What reading a fetch at once would wait for."""

    kind: str
    backend: str
    nbytes: int


class _Run(threading.local):
    """The fetches that this thread has started since it last did anything but start and read them."""

    def __init__(self) -> None:
        self.fetches: weakref.WeakKeyDictionary[object, _Fetch] = weakref.WeakKeyDictionary()
        self._last: tuple[int, CodeType | None, int] = (0, None, 0)

    def advance(self) -> None:
        """Move to the present call, and start afresh unless it follows straight from the last."""
        frame = _sites.user_frame()
        (last, code, offset), self._last = self._last, (id(frame), frame.f_code, getattr(frame, "f_lasti", 0))
        if (last, code) != self._last[:2] or not _bytecode.follows_at_once(frame.f_code, offset, self._last[2]):
            self.fetches.clear()


_run, _deferred_run = _Run(), _Run()


def _describe(leaves: list[Any], pending_bytes: int | None) -> _Fetch | None:
    """None if there is nothing to wait for, here or on a GPU."""
    arrays = [(backend, x) for x in leaves if (backend := _registry.find(x)) is not None]
    if pending_bytes is not None and arrays:
        backend = next((each for each, x in arrays if not each._on_host(x) or not each.is_ready(x)), arrays[0][0])
        return _Fetch("sync", backend.name, pending_bytes)
    if predicted := [(each, x) for each, x in arrays if each._watch_hooks().is_predicted_on_device(x)]:
        return _Fetch("predicted", predicted[0][0].name, sum(_wrappers.nbytes_of(x) for _, x in predicted))
    return None


def note_started(op: str, future: object, leaves: list[Any], pending_bytes: int | None) -> None:
    run = _run if op == "fetch" else _deferred_run
    run.advance()
    if (fetch := _describe(leaves, pending_bytes)) is not None:
        run.fetches[future] = fetch


def note_flush(calls: Sequence[Fetched[Any]]) -> None:
    """A program's last call has nothing to overlap with, so a watch counts a place only from its second flush on."""
    if _events.state.quiet or not _deferred_run.fetches:
        return
    _deferred_run.advance()
    fetches = [fetch for call in calls if (fetch := _deferred_run.fetches.pop(call, None)) is not None]
    if not fetches:
        return
    kind, backend, _ = fetches[0]
    started = time.perf_counter()
    places = [(observer, place) for observer, place in _events.locate(backend) if observer._flushes_again(place)]
    if not places:
        return
    with _wrappers.at_users_line():
        _policy.object_to(_policy.watched_mode(), _FLUSH_PROBLEM)
    for call in calls:
        call.exception()
    seconds, nbytes = 0.0 if kind == "predicted" else time.perf_counter() - started, sum(f.nbytes for f in fetches)
    _events.record(_events.RawEvent(kind, FLUSHED_AT_ONCE, backend, seconds, nbytes, True), places)


def wrap_result(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def result(future: object, timeout: float | None = None) -> Any:
        if _events.state.quiet or not _run.fetches:
            return original(future, timeout)
        _run.advance()
        if (fetch := _run.fetches.pop(future, None)) is None or timeout == 0:
            return original(future, timeout)
        with _wrappers.at_users_line():
            _policy.object_to(_policy.watched_mode(), _PROBLEM)
        started, places = time.perf_counter(), _events.locate(fetch.backend)
        value = original(future, timeout)
        seconds = 0.0 if fetch.kind == "predicted" else time.perf_counter() - started
        _events.record(_events.RawEvent(fetch.kind, READ_AT_ONCE, fetch.backend, seconds, fetch.nbytes, True), places)
        return value

    return result
