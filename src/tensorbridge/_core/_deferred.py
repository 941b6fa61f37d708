"""Hearing back from a framework's own threads, without making them enter the interpreter.

A ctypes callback would wait for the GIL, which deadlocks at a fork and crashes at exit. C's time() does
the job instead: it takes one pointer and writes through it, and Python looks for the mark later.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import gc
import sys
from collections.abc import Callable
from typing import Any

libc = ctypes.CDLL("msvcrt" if sys.platform == "win32" else None)
mark = libc.time

_CHECKS_PER_CALL = 8
_waiting: collections.deque[tuple[ctypes.c_int64, int, Callable[[], object] | None]] = collections.deque()


def _reap(count: int) -> None:
    with contextlib.suppress(IndexError):
        for _ in range(min(count, len(_waiting))):
            word, before, action = entry = _waiting.popleft()
            if word.value == before:
                _waiting.append(entry)
            elif action is not None:
                action()


def reap_all() -> None:
    _reap(len(_waiting))


def _on_collection(phase: str, details: dict[str, int]) -> None:
    if phase == "start" and details["generation"] == 2:
        reap_all()


gc.callbacks.append(_on_collection)


def when_marked(word: ctypes.c_int64, before: int, action: Callable[[], object] | None = None) -> None:
    """Keep `word` alive until `mark` has changed it from `before`, and then call `action`."""
    _reap(_CHECKS_PER_CALL)
    _waiting.append((word, before, action))


def defer_deleter(managed: Any) -> None:
    """NumPy's DLPack deleter needs the GIL. Have the consumer only mark the tensor, in its data pointer."""
    address, kind = ctypes.addressof(managed), type(managed.deleter)
    original = kind(ctypes.cast(managed.deleter, ctypes.c_void_p).value)
    managed.deleter = ctypes.cast(mark, kind)
    word = ctypes.c_int64.from_address(address)
    when_marked(word, word.value, functools.partial(original, address))
