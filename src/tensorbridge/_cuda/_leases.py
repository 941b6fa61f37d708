"""Holding device memory until every stream that was given work on it has finished that work.

A framework drops an array when its last use is queued, not when that has run, and its allocator makes up for this
only on its own stream. So any other stream is given a lease. When that is dropped, the memory goes back at once if the
stream is idle, and otherwise when a thread has waited it out. Only success lets go of it: an error keeps it.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import os
import queue
import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from .._core import _dlpack, _memory
from .._core._devices import Device
from .._core._imports import load
from .._core._protocol import Backend
from .._native import accelerator
from . import _driver

_BYTE = np.dtype(np.uint8)
_RETRY_SECONDS = 0.02
_MOST_COPIES_WAITING = 8


class Hold:
    """Keeps `memory` for the work of `consumer`, until `release` is called."""

    __slots__ = ("device", "event", "home", "home_owner", "hooks", "memory", "stream", "stream_owner", "view")

    def __init__(self, memory: object, consumer: Backend, device: Device) -> None:
        self.memory, self.device, self.hooks = memory, device, consumer._stream_hooks()
        stream, self.stream_owner = self.hooks.work_stream(device)
        self.stream = stream and _driver.seen_from_any_thread(stream)  # None if the consumer cannot say
        self.event: _driver.CudaEvent | None = None  # behind the consumer's last use
        self.home: int | None = None  # the stream on which the memory will be reused, if that is known
        self.home_owner: object = None
        self.view: object = None  # an export that its producer wants back as soon as the consumer has dropped it
        _holds.add(self)

    def release(self) -> None:
        self.memory = self.view = None
        _holds.discard(self)

    def mark(self) -> bool:
        """Set `event`, unless it would fall into a capture, where it must not be waited for."""
        assert self.stream is not None
        if not _driver.is_capturing(self.stream):
            event = _driver.CudaEvent(self.device.number or 0, self.stream, sleeps=True)
            self.event = None if _driver.is_capturing(self.stream) else event
        return self.event is not None

    def stall_home(self) -> bool:
        """Put all reuse of the memory behind `event`. The device then does the waiting, and the host need not."""
        event = self.event
        with _driver.On(self.device.number or 0):
            if event is None or self.home is None or _driver.is_capturing(self.home):
                return False
            event.hold_back(self.home)
        return True


_holds: set[Hold] = set()


class _Releaser:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None
        self.is_running = self._is_stopping = False
        self._poll: Callable[[], None] | None = None
        # Both of these are safe in a __del__, where a lock is not.
        self._returned: queue.SimpleQueue[Hold | None] = queue.SimpleQueue()  # None only wakes the thread
        self._latest_copies: collections.deque[Hold] = collections.deque()

    def start(self) -> None:
        with self._starting, contextlib.suppress(RuntimeError):  # the interpreter is shutting down
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="tensorbridge-leases", daemon=True)
                self._thread.start()
                self.is_running = True
                atexit.register(self._stop)  # later than the frameworks registered theirs, so it runs before them

    def _stop(self) -> None:
        if self.is_running and self._thread is not None:
            self.is_running, self._is_stopping = False, True
            self._returned.put(None)
            self._thread.join()

    def poll(self, drop_leases: Callable[[], None]) -> None:
        """Have the thread call this now and then, for as long as anything is held."""
        self._poll = drop_leases
        self._returned.put(None)

    def take_back(self, hold: Hold) -> None:
        """Called on whichever thread drops a lease. It never waits."""
        try:
            if hold.stream is not None:
                self._release_without_waiting(hold, hold.stream)
        except Exception:  # the thread tries again
            pass
        finally:
            if hold in _holds:
                self._returned.put(hold)

    def _release_without_waiting(self, hold: Hold, stream: int) -> None:
        number = hold.device.number or 0
        if _driver.is_idle(number, stream):
            hold.release()
            return
        with _driver.On(number):
            if not hold.mark() or hold.home is None:
                return
        if hold.view is not None:
            if hold.stall_home():
                hold.view = None
            return
        # A host that runs far ahead of the consumer would otherwise fill the device with copies.
        self._latest_copies.append(hold)
        if len(self._latest_copies) > _MOST_COPIES_WAITING:
            oldest = self._latest_copies.popleft()
            if oldest in _holds and oldest.stall_home():
                oldest.release()

    def _work(self) -> None:
        waiting: list[Hold | None] = []
        while not self._is_stopping:
            if self._poll is not None:
                self._poll()
            waiting = [*self._release(filter(None, waiting))]
            looks_again = waiting or (self._poll and _holds)
            with contextlib.suppress(queue.Empty):
                waiting.append(self._returned.get(timeout=_RETRY_SECONDS if looks_again else None))
            waiting += [self._returned.get() for _ in range(self._returned.qsize())]

    def _release(self, holds: Iterable[Hold]) -> list[Hold]:
        """Wait for each and release it. Returns those that have to be tried again."""
        outcomes: dict[object, bool] = {}  # by queue of work: one drain, or one failure, stands for all its holds
        kept = []
        for hold in filter(_holds.__contains__, holds):
            work = hold.stream or hold.hooks.backend, hold.device.number
            is_over = outcomes[work] if work in outcomes else _wait_out(hold)
            if hold.stream is None or not is_over:
                outcomes[work] = is_over
            if is_over:
                hold.release()
            else:
                kept.append(hold)
        return kept


def _wait_out(hold: Hold) -> bool:
    """Whether the consumer's work is known to have run. If its device has failed, its framework reports why."""
    try:
        with _driver.On(hold.device.number or 0), _driver.apart_from_captures():
            if hold.stream is None:
                hold.hooks.drain(Device("cuda", hold.device.number or 0))
                return True
            if hold.event is None and not hold.mark():
                return False
            hold.event.wait()  # type: ignore[union-attr]
    except Exception:
        return False
    return True


_releaser = _Releaser()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_releaser.reset)


class Lease:
    """Holds `memory` until this is dropped and the work that `consumer` had queued by then has run."""

    def __init__(self, memory: object, consumer: Backend, device: Device) -> None:
        self.hold = Hold(memory, consumer, device)
        if not _releaser.is_running:
            _releaser.start()

    def __del__(self, releaser: _Releaser = _releaser) -> None:
        if releaser.is_running and hasattr(self, "hold"):
            releaser.take_back(self.hold)


def leased(capsule: object, consumer: Backend, device: Device, home: Backend | None = None, x: object = None) -> Any:
    """A capsule of the same tensor, whose deleter drops a lease on `capsule`.

    `home` is a framework whose present stream is known to come before any reuse of the memory. If `x`, the array that
    was exported, is given too, then only that is held after the drop, and `capsule` is not.
    """
    if consumer.capabilities().access == "queued":  # such an engine holds what it will read
        return capsule
    lease = Lease(capsule, consumer, device)
    if home is not None:
        hold = lease.hold
        stream, hold.home_owner = home._stream_hooks().work_stream(device)
        hold.home = stream and _driver.seen_from_any_thread(stream)
        if x is not None:
            hold.memory, hold.view = x, capsule
    if accelerator is not None and (outer := accelerator.with_owner(capsule, lease)) is not None:
        return outer
    tensor = _dlpack.managed_tensor(capsule).tensor
    if not tensor.data:
        return capsule
    # A consumer that names no stream drops arrays on its own threads, where taking the GIL at exit aborts the process.
    defers = x is None and not consumer.capabilities().names_stream
    # NumPy only lends its deleter. Nothing reads through the view.
    outer = _dlpack.from_view(_memory.view_at(tensor.data, (1,), None, _BYTE, lease), defers)
    _dlpack.managed_tensor(outer).tensor = tensor
    if defers:
        _releaser.poll(load(".._core._deferred", __package__).reap_all)
    return outer


def on_lease(x: Any, backend: Backend, device: Device) -> Any:
    """An array over the memory of `x` that may be dropped while the current stream still uses it."""
    capsule = backend.export_dlpack(x, backend.consumer_stream(device))
    return backend.adopt_dlpack(leased(capsule, backend, device), device)
