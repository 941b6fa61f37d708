"""The thread that finishes fetches, and the futures that it settles."""

from __future__ import annotations

import collections
import os
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any

from .._core._errors import DeviceError
from .._core._imports import load
from .._runtime import _events

MAX_PENDING_BYTES = 1 << 28
MAX_PENDING_FETCHES = 1024
_LINGER_SECONDS = 0.05


class Fetched(Future[Any]):
    """A future that can also be awaited."""

    def __await__(self) -> Generator[Any, None, Any]:
        import asyncio

        return asyncio.wrap_future(self).__await__()


def _settle(setter: Callable[[Any], None], outcome: Any) -> None:
    """A future logs what its callbacks raise, except SystemExit and the like, which would end the worker."""
    try:
        setter(outcome)
    except BaseException:
        load("logging").getLogger("concurrent.futures").exception("exception calling a callback of fetch")


class _Worker:
    """One thread that finishes fetches in order.

    It is not a daemon, so the interpreter lets it finish before any framework shuts down; and it ends
    when idle, so it does not keep the interpreter alive.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._queue: collections.deque[tuple[Fetched, Callable[[], Any], int]] = collections.deque()
        self._thread: threading.Thread | None = None
        self._bytes = self._count = 0

    def reserve(self, nbytes: int) -> None:
        """Hold back a caller who is too far ahead. The worker itself, in a callback, must never wait."""
        with self._changed:
            while self._count and threading.current_thread() is not self._thread:
                if self._count < MAX_PENDING_FETCHES and self._bytes + nbytes <= MAX_PENDING_BYTES:
                    break
                self._changed.wait()
            self._bytes += nbytes
            self._count += 1

    def release(self, nbytes: int) -> None:
        with self._changed:
            self._bytes -= nbytes
            self._count -= 1
            self._changed.notify_all()

    def submit(self, future: Fetched, finish: Callable[[], Any], nbytes: int) -> None:
        with self._changed:
            self._queue.append((future, finish, nbytes))
            self._changed.notify_all()
            if self._thread is not None:
                return
            self._thread = threading.Thread(target=self._work, name="tensorbridge-fetch", daemon=False)
            try:
                self._thread.start()
                return
            except RuntimeError:  # the interpreter is shutting down
                self._thread = None
        self._finish_next()

    def _work(self) -> None:
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._queue, _LINGER_SECONDS):
                    self._thread = None
                    return
            self._finish_next()

    def _finish_next(self) -> None:
        future, finish, nbytes = self._queue.popleft()
        try:
            if future.set_running_or_notify_cancel():
                try:
                    with _events.Quiet():
                        result = finish()
                except BaseException as error:
                    _settle(future.set_exception, error)
                else:
                    _settle(future.set_result, result)
        finally:
            self.release(nbytes)


_worker = _Worker()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_worker.reset)


def submit(nbytes: int, start: Callable[[], Callable[[], Any]]) -> Fetched:
    """Call `start` once there is room for `nbytes`, and the function that it returns on the worker's thread."""
    future = Fetched()
    _worker.reserve(nbytes)
    try:
        finish = start()
    except BaseException as error:
        _worker.release(nbytes)
        if isinstance(error, DeviceError) or not isinstance(error, Exception):
            raise
        future.set_exception(error)  # the computation had already failed
        return future
    _worker.submit(future, finish, nbytes)
    return future
