"""A condition and a way to start threads that survive Ctrl-C.

KeyboardInterrupt can be raised between any two calls of Python code. `threading.Condition` takes and releases its lock
in Python code, so an interrupt can leave it held for good, and so can events, semaphores, futures, executors and
`Thread.start`, which are built on it. `queue.SimpleQueue` is in C, and so is safe.
"""

from __future__ import annotations

import _thread
import operator
import queue
import threading


class Condition(threading.Condition):
    """A `threading.Condition` whose `with` block always releases the lock."""

    # A property, so that `with` calls the lock's own method, with no Python frame in between.
    __exit__ = property(operator.attrgetter("_lock.__exit__"))  # type: ignore[assignment]

    def __enter__(self) -> bool:
        try:  # after the lock's own `__enter__`, Python 3.14 handles signals before the block has begun
            return self.acquire()
        except BaseException:
            if self._is_owned():  # type: ignore[attr-defined]
                self.release()
            raise

    def wait(self, timeout: float | None = None) -> bool:
        try:
            return super().wait(timeout)
        except BaseException:
            if not self._is_owned():  # type: ignore[attr-defined]
                self.acquire()  # for the caller's block to release
            raise


def start(thread: threading.Thread) -> None:
    """Start `thread` from a short-lived one, where no signal is handled. If this is interrupted, it may still start."""
    failure: queue.SimpleQueue[RuntimeError | None] = queue.SimpleQueue()

    def launch() -> None:
        try:
            thread.start()
        except RuntimeError as error:
            failure.put(error)
        finally:
            failure.put(None)

    _thread.start_new_thread(launch, ())
    if (error := failure.get()) is not None:
        raise error
