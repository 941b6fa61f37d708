"""The thread that finishes fetches, and the futures that it settles."""

from __future__ import annotations

import _thread
import collections
import os
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from .._core import _threads
from .._core._imports import load
from .._runtime import _events

MAX_PENDING_BYTES = 1 << 28
MAX_PENDING_FETCHES = 1024
_LINGER_SECONDS = 0.05

_Result = TypeVar("_Result")


def _finished_state() -> dict[str, Any]:
    future: Future[None] = Future()
    future.set_result(None)
    return vars(future)


_FINISHED = _finished_state()


class Fetched(Future[_Result]):
    """A future that can also be awaited."""

    def __init__(self) -> None:
        super().__init__()
        self._condition = _threads.Condition()  # or Ctrl-C in `result` could lock the worker out

    @classmethod
    def of(cls, result: _Result) -> Fetched[_Result]:
        """A finished future. Nobody waits on one, so a lock can stand in for the condition, which is slow to make."""
        future = cls.__new__(cls)
        future.__dict__ = {**_FINISHED, "_condition": _thread.RLock(), "_waiters": [], "_result": result}
        return future

    def __await__(self) -> Generator[Any, None, _Result]:
        import asyncio

        return asyncio.wrap_future(self).__await__()


def _settle(setter: Callable[[Any], None], outcome: Any) -> None:
    """A future logs what its callbacks raise, except SystemExit and the like, which would end the worker."""
    try:
        setter(outcome)
    except BaseException:
        load("logging").getLogger("concurrent.futures").exception("exception calling a callback of fetch")


class _Pending(NamedTuple):
    """A fetch that has been started."""

    future: Fetched[Any]
    finish: Callable[[], Any]
    # Running totals over the queue. With no counter beside it, there is none for an interrupt to leave wrong.
    bytes_before: int
    bytes_after: int


def _finish(future: Fetched[Any], finish: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            with _events.Quiet():
                result = finish()
        except BaseException as error:
            _settle(future.set_exception, error)
        else:
            _settle(future.set_result, result)


class _Worker:
    """One thread that finishes fetches in order.

    It is not a daemon, so the interpreter lets it finish before any framework shuts down; and it ends
    when idle, so it does not keep the interpreter alive.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = _threads.Condition()
        self._queue: collections.deque[_Pending] = collections.deque()  # each stays until it is settled
        self._thread: int | None = None

    def wait_for_room(self, nbytes: int) -> None:
        """Hold back a caller who is too far ahead. The worker itself, in a callback, must never wait."""
        with self._changed:
            while self._queue and threading.get_ident() != self._thread:
                pending = self._queue[-1].bytes_after - self._queue[0].bytes_before
                if len(self._queue) < MAX_PENDING_FETCHES and pending + nbytes <= MAX_PENDING_BYTES:
                    break
                self._changed.wait()

    def submit(self, future: Fetched[Any], finish: Callable[[], Any], nbytes: int) -> None:
        with self._changed:
            if self._thread is not None or self._start():
                # Queued last, so that an interrupt never leaves a fetch that no thread will look for.
                self._changed.notify_all()
                before = self._queue[-1].bytes_after if self._queue else 0
                self._queue.append(_Pending(future, finish, before, before + nbytes))
                return
        _finish(future, finish)

    def _start(self) -> bool:
        thread = threading.Thread(target=self._work, name="tensorbridge-fetch", daemon=False)
        try:
            _threads.start(thread)
        except RuntimeError:  # the interpreter is shutting down
            return False
        self._thread = thread.ident
        return True

    def _work(self) -> None:
        while True:
            with self._changed:
                if self._thread != threading.get_ident():  # its start was interrupted
                    return
                if not self._changed.wait_for(lambda: self._queue, _LINGER_SECONDS):
                    self._thread = None
                    return
            try:
                _finish(self._queue[0].future, self._queue[0].finish)
            finally:
                with self._changed:
                    finished = self._queue.popleft()
                    self._changed.notify_all()
                del finished  # outside the lock, as freeing arrays can run any code


_worker = _Worker()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_worker.reset)


def submit(nbytes: int, finish: Callable[[], Any]) -> Fetched[Any]:
    """Call `finish` on the worker's thread, once there is room for `nbytes`."""
    future: Fetched[Any] = Fetched()
    _worker.wait_for_room(nbytes)
    _worker.submit(future, finish, nbytes)
    return future
