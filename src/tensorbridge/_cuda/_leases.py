"""Keeping one framework's device memory until another has finished with it.

A framework drops an array when its last use is queued, not when that has run, and its allocator makes up for this
only on its own stream. So a consumer is given a lease, and when it drops that, a thread waits out its queued work
before the producer gets the memory back.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import queue
import threading
import time
from typing import Any

import numpy as np

from .._core import _dlpack, _memory
from .._core._devices import Device
from .._core._protocol import Backend
from .._native import accelerator
from . import _driver

_BYTE = np.dtype(np.uint8)
_REST_SECONDS = 0.002
_Queue = tuple[Backend, int, int | None]  # a consumer's work: on which GPU, and on which stream if it can say


class _Releaser:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None
        self.is_running = False
        # The one queue that is safe in a __del__. Each item is what to wait for, and what to hold until then.
        self.returned: queue.SimpleQueue[tuple[_Queue, object] | None] = queue.SimpleQueue()

    def start(self) -> None:
        with self._starting, contextlib.suppress(RuntimeError):  # the interpreter is shutting down
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="tensorbridge-leases", daemon=True)
                self._thread.start()
                self.is_running = True
                atexit.register(self._stop)  # later than the frameworks registered theirs, so it runs before them

    def _stop(self) -> None:
        if self.is_running and self._thread is not None:
            self.is_running = False
            self.returned.put(None)
            self._thread.join()

    def _work(self) -> None:
        while self._release_some():
            time.sleep(_REST_SECONDS)  # a busy loop's leases then share a wait, and it keeps the interpreter

    def _release_some(self) -> bool:
        items = [self.returned.get()]
        items += [self.returned.get() for _ in range(self.returned.qsize())]
        for work in dict.fromkeys(item[0] for item in items if item):
            # A device that has failed runs nothing more, and its framework reports why.
            with contextlib.suppress(Exception), _driver.apart_from_captures():
                self._wait_out(*work)
        return all(items)

    def _wait_out(self, consumer: Backend, number: int, stream: int | None) -> None:
        if stream is None:
            consumer._stream_hooks().drain(Device("cuda", number))
            return
        with _driver.On(number):
            while self.is_running:
                # An event that falls into a capture must not be waited for.
                event = None if _driver.is_capturing(stream) else _driver.CudaEvent(number, stream, sleeps=True)
                if event is not None and not _driver.is_capturing(stream):
                    return event.wait()
                time.sleep(_REST_SECONDS)


_releaser = _Releaser()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_releaser.reset)


class Lease:
    """Holds `memory` until this is dropped and the work that `consumer` had queued by then has run."""

    def __init__(self, memory: object, consumer: Backend, device: Device) -> None:
        stream = consumer.consumer_stream(device) if consumer.capabilities().names_stream else None
        work = consumer, device.number or 0, stream and _driver.seen_from_any_thread(stream)
        self._item = work, (memory, consumer._stream_hooks().owner(device))
        if not _releaser.is_running:
            _releaser.start()

    def __del__(self, releaser: _Releaser = _releaser) -> None:
        if releaser.is_running and hasattr(self, "_item"):
            releaser.returned.put(self._item)


def leased(capsule: object, consumer: Backend, device: Device) -> Any:
    """A capsule of the same tensor, whose deleter drops a lease on `capsule`."""
    if consumer.capabilities().access == "queued":  # such an engine holds what it will read
        return capsule
    lease = Lease(capsule, consumer, device)
    if accelerator is not None and (outer := accelerator.with_owner(capsule, lease)) is not None:
        return outer
    tensor = _dlpack.managed_tensor(capsule).tensor
    if not tensor.data:
        return capsule
    # NumPy only lends its deleter, which is safe on any thread. Nothing reads through the view.
    outer = _dlpack.from_view(_memory.view_at(tensor.data, (1,), None, _BYTE, lease))
    _dlpack.managed_tensor(outer).tensor = tensor
    return outer
