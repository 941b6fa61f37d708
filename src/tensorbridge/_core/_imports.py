"""Importing at first use, safely beside a fork.

A child that is forked in the middle of another thread's import inherits a lock that nobody will release.
So a fork waits for the imports that we began. They do not exclude each other, because one may need another.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import threading
from collections.abc import Iterator
from typing import Any

from ._threads import Condition

_PATIENCE_SECONDS = 60  # the forking thread may itself be inside an import that ours needs

_changed = Condition()
_importers: list[int] = []


def _wait_for_imports() -> None:
    me = threading.get_ident()
    _changed.wait_for(lambda: set(_importers) <= {me}, _PATIENCE_SECONDS)


def _forget_other_threads() -> None:
    _importers[:] = [each for each in _importers if each == threading.get_ident()]


def _watch_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_wait_for_imports, after_in_child=_forget_other_threads)
        # The newest `before` runs first. These are the lock's own methods, which Ctrl-C cannot cut short.
        os.register_at_fork(before=_changed.acquire, after_in_parent=_changed.release, after_in_child=_changed.release)


@functools.cache
def _go_before_logging() -> None:
    """The newest hook runs first, and logging's takes a lock that every framework's import needs."""
    importlib.import_module("logging")
    _watch_forks()


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Holds back a fork while the block, which may import, runs."""
    me = threading.get_ident()
    is_listed = False
    try:
        with _changed:
            is_listed = True
            _importers.append(me)
        _go_before_logging()
        yield
    finally:
        with _changed:
            if is_listed:
                _importers.remove(me)
            _changed.notify_all()


@functools.cache
def load(name: str, package: str | None = None) -> Any:
    with importing():
        return importlib.import_module(name, package)


_watch_forks()
