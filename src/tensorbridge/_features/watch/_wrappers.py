"""Turning a framework's blocking call into an event."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._core import _dtypes
from ..._core._hooks import Blocker, Wait
from ..._core._protocol import Backend
from ..._runtime import _events, _policy, _sites, _waiting
from ..._runtime._events import RawEvent

_SPELLINGS = {"__array__": "np.asarray", "__repr__": "print", "__str__": "print", "__reduce__": "pickle"}


def nbytes_of(x: Any) -> int:
    dtype = _dtypes.from_framework(x.dtype) if not isinstance(x.dtype, type) else np.dtype(x.dtype)
    size = x.numel() if getattr(x, "is_nested", False) else math.prod(x.shape)  # a ragged tensor has no shape
    return size * (0 if dtype is None else dtype.itemsize)


def at_users_line() -> contextlib.AbstractContextManager[None]:
    """Inside, a warning is placed where the watches place an event."""
    return _sites.warning_at_own_line(frozenset().union(*(observer._packages for observer in _events.observers)))


def _enforce(backend: Backend, kind: str, wait: Wait) -> None:
    if mode := _policy.watched_mode():
        with at_users_line():
            _policy.report_wait(mode, kind, wait, backend.name)


def observe(backend: Backend, kind: str, wait: Wait, call: Callable[[], Any], copies: bool = False) -> Any:
    """Run a call that waits, or that would on a GPU."""
    if _events.state.quiet or not _events.observers:
        return call()
    started = time.perf_counter()
    with _events.Quiet():
        if wait.blocks:
            _enforce(backend, kind, wait)
        # Before the wait, this costs the program nothing.
        places, nbytes = _events.locate(backend.name), nbytes_of(wait.array)
        copied = copies or (kind == "transfer" and wait.cause in ("values", "upload"))
        result = call()
    seconds = 0.0 if kind == "predicted" else time.perf_counter() - started
    raw = RawEvent(kind, wait.op, backend.name, seconds, nbytes, wait.blocks, False, copied, wait.cause)
    _events.record(raw, places)
    return result


def _read_unfinished(
    backend: Backend, op: str, x: Any, on_host: bool, ready: bool | None, copies: bool, call: Callable[[], Any]
) -> Any:
    """Run a call on an array that is not known to be finished host data."""
    operation = backend._watch_hooks().sizing_operation(sys._getframe())
    wait = Wait(op, x) if operation is None else Wait(operation, x, "shape")
    if not on_host or ready is False:
        return observe(backend, "sync" if on_host else "transfer", wait, call, copies)
    started = time.perf_counter()
    with _events.Quiet():
        if waited := _waiting.timed_wait(backend, x):
            _enforce(backend, "sync", wait)
        result = call()
    if waited:
        seconds = time.perf_counter() - started
        _events.record(RawEvent("sync", wait.op, backend.name, seconds, nbytes_of(x), True, False, copies, wait.cause))
    return result


def wrap(backend: Backend, blocker: Blocker, original: Callable[..., Any]) -> Callable[..., Any]:
    op = _SPELLINGS.get(blocker.attribute, blocker.attribute.strip("_"))
    is_on_host, is_ready, state = backend._on_host, backend.is_ready, _events.state
    copies, applies, harmless = blocker.copies, blocker.applies, blocker.harmless

    @functools.wraps(original)
    def wrapper(x: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (harmless is not None and harmless(x)) or state.quiet or not _events.observers:
            return original(x, *args, **kwargs)
        try:
            on_host = is_on_host(x)
            ready = on_host and is_ready(x)
            ignored = not ready and applies is not None and not applies(x, *args, **kwargs)
        except Exception:  # an array in no state to be asked: the original says so better
            ready, ignored = True, True
        if not ready and not ignored:
            return _read_unfinished(backend, op, x, on_host, ready, copies, lambda: original(x, *args, **kwargs))
        # Frameworks read their own small constants this way all the time, which is nobody's to fix.
        if ignored or not copies or not _sites.is_users(sys._getframe(1)):
            return original(x, *args, **kwargs)
        started = time.perf_counter()
        result = original(x, *args, **kwargs)
        _events.record(RawEvent("copy", op, backend.name, time.perf_counter() - started, nbytes_of(x), copied=True))
        return result

    return wrapper


def before_buffer(backend: Backend, x: Any) -> None:
    if _events.state.quiet:
        return
    if not backend._on_host(x):
        raise BufferError("the array is on a device")  # NumPy then calls __array__, which is wrapped
    if backend.is_ready(x) is False:
        _read_unfinished(backend, "np.asarray", x, True, False, False, lambda: backend.wait(x))
