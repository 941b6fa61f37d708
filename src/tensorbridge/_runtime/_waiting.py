"""Deciding whether a call really makes the host wait."""

from __future__ import annotations

import functools
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from .._core._imports import load
from .._core._protocol import Backend
from .._core._view import View
from .._plan._recipe import Recipe
from . import _events, _policy

_NOTICEABLE_SECONDS = 1e-3


def _times_slept() -> int | None:
    """How often this thread gave up the CPU of its own accord. Being preempted does not count."""
    if sys.platform != "linux":
        return None
    resource = load("resource")
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def _time_wait(wait: Callable[[], None]) -> tuple[float, bool]:
    slept, started, worked = _times_slept(), time.perf_counter(), time.thread_time()
    wait()
    seconds = time.perf_counter() - started
    # A lazy framework computes in the waiting thread, and a GPU driver may spin.
    busy = time.thread_time() - worked > _NOTICEABLE_SECONDS
    return seconds, busy or slept is None or _times_slept() != slept


def timed_wait(backend: Backend, x: Any) -> bool:
    """Wait for an array whose readiness cannot be asked, and say whether there was work to wait for."""
    return _had_work(functools.partial(backend.wait, x))


def _had_work(wait: Callable[[], None]) -> bool:
    """Call `wait`, and judge by the clock.

    A slow call is not enough on a busy machine. The thread must have slept or worked, and for much
    longer than other threads could have held the interpreter, or than waiting again takes.
    """
    seconds, engaged = _time_wait(wait)
    if seconds < _NOTICEABLE_SECONDS or not engaged:
        return False
    rivals = threading.active_count() - 1
    noise = max(_time_wait(wait)[0] for _ in range(3))
    return seconds > 4 * noise + 2 * rivals * sys.getswitchinterval()


class Waits:
    """The waits of one call, to which the policy is applied once."""

    def __init__(self, op: str, sync: str | None) -> None:
        self._op, self._sync, self._is_nested = op, sync, _events.state.quiet
        self.happened = False

    def report(self, backend: str, blocker: str) -> None:
        """Say that the host is about to wait. It raises under sync="raise"."""
        if not (self.happened or self._is_nested):
            self.happened = True
            _policy.report_sync(_policy.sync_mode(self._sync), self._op, backend, blocker)

    def foresee(self, planned: Sequence[tuple[Recipe, View, Backend]]) -> None:
        """Find out whether recipes that may wait really will, each with its source and its target."""
        if self._is_nested or (_policy.sync_mode(self._sync) == "allow" and not _events.observers):
            return
        unknown = []
        for recipe, view, _ in planned:
            ready = False if recipe.syncs else view.backend.is_ready(view.held)
            if ready is False:
                return self.report(view.state.name, "download" if recipe.leaves_device else "work")
            if ready is None:
                unknown.append(view)
        if waited := [view for view in unknown if timed_wait(view.backend, view.held)]:
            return self.report(waited[0].state.name, "work")
        uploads = {recipe.device[:2]: (recipe.device, target) for recipe, _, target in planned if recipe.upload_waits}
        for device, target in uploads.values():
            streams = target._stream_hooks()
            idle = streams.is_idle(device)
            if idle is False or (idle is None and _had_work(functools.partial(streams.drain, device))):
                return self.report(target.name, "upload")
