"""Hooking into each framework while a watch is active, whenever it is imported, and putting everything back."""

from __future__ import annotations

import contextlib
import functools
import importlib.abc
import inspect
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._core._patching import Impersonator, replaced
from ..._core._protocol import Backend
from ..._native import accelerator
from ..._runtime import _events, _policy
from ...backends import _registry
from .. import _deferred, _fetch
from .._fetch_worker import Fetched
from . import _backward, _futures, _old_reports, _wrappers

_NUMPY_READERS = ("array", "asarray", "asanyarray", "ascontiguousarray")

_lock = threading.RLock()
_undo = contextlib.ExitStack()
_patched: set[str] = set()
_buffer_callbacks: dict[type, Callable[[Any], None]] = {}


def _wrap_numpy_reader(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if args and type(args[0]) in _buffer_callbacks:
            with contextlib.suppress(BufferError, KeyError):
                _buffer_callbacks[type(args[0])](args[0])
        return original(*args, **kwargs)

    return wrapper


def _hook_buffer(backend: Backend, kind: type) -> None:
    """Only C can wrap the buffer slot. Without it, NumPy's own entry points are the next best place."""
    callback = functools.partial(_wrappers.before_buffer, backend)
    if accelerator is not None:
        if accelerator.hook_buffer(kind, callback):
            _undo.callback(accelerator.hook_buffer, kind, None)
        return
    if not _buffer_callbacks:
        for name in _NUMPY_READERS:
            _undo.enter_context(replaced(np, name, _wrap_numpy_reader(getattr(np, name))))
        _undo.callback(_buffer_callbacks.clear)
    _buffer_callbacks[kind] = callback


def _hook(backend: Backend) -> None:
    with _lock:
        if backend.name in _patched or _finder not in sys.meta_path:
            return
        _patched.add(backend.name)
        for blocker in backend.blockers():
            if blocker.attribute == "__buffer__":
                _hook_buffer(backend, blocker.owner)
            elif (original := inspect.getattr_static(blocker.owner, blocker.attribute, None)) is not None:
                wrapper = Impersonator(original, _wrappers.wrap(backend, blocker, original))
                _undo.enter_context(replaced(blocker.owner, blocker.attribute, wrapper))
        observe = functools.partial(_wrappers.observe, backend, "transfer")
        _undo.enter_context(backend._watch_hooks().operators(observe, _events.note_asynchronous))


def _start_predicting(backend: Backend) -> None:
    """For the watches of this thread, because torch follows operators thread by thread."""
    for observer in tuple(_events.observers):
        if observer._predict and observer._owner == threading.get_ident() and not observer._predicts:
            prediction = backend._watch_hooks().predict(functools.partial(_wrappers.observe, backend, "predicted"))
            if prediction is not None:
                observer._predicts = observer._has_predicted = True
                observer._predictions.callback(setattr, observer, "_predicts", False)
                observer._predictions.callback(_registry.forget_choices)  # fast readers would go around the prediction
                observer._predictions.enter_context(prediction)
                if backend.name == "torch" and not observer._places_own_results:
                    observer._predictions.enter_context(_old_reports.leaving_results_unplaced())
                _registry.forget_choices()


def _patch(name: str) -> None:
    try:
        backend = _registry.get(name)
        _hook(backend)
    except Exception as error:  # watching must not stop a program from running
        warnings.warn(f"tensorbridge cannot watch {name}: {error}", stacklevel=2)
    else:
        _start_predicting(backend)


def _patch_those_in_use() -> None:
    for name in _registry.names():
        if _registry.is_loaded(name) or sys.modules.get(_registry.module_of(name)) is not None:
            _patch(name)


class _Loader:
    """Stands in for a framework's loader just long enough to learn when the import ends."""

    def __init__(self, loader: Any, backend: str) -> None:
        self._loader, self._backend = loader, backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if _finder in sys.meta_path:
            _patch(self._backend)


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.backends: dict[str, str] = {}  # by the module that a program imports

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        # A framework that its own backend is importing is patched when that is loaded.
        if name not in self.backends or _registry.is_loading(self.backends[name]):
            return None
        for finder in sys.meta_path:
            spec = None if finder is self or not hasattr(finder, "find_spec") else finder.find_spec(name, path, target)
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader, self.backends[name])  # type: ignore[assignment]
                return spec
        return None


_finder = _Finder()
_registry.on_load.append(lambda name: _patch(name) if _events.observers else None)


def attach(observer: object) -> None:
    with _lock:
        _events.observers.append(observer)
        if _finder not in sys.meta_path:
            _finder.backends = {_registry.module_of(name): name for name in _registry.names()}
            sys.meta_path.insert(0, _finder)
            _undo.enter_context(replaced(_fetch, "on_start", _futures.note_started))
            _undo.enter_context(replaced(Fetched, "result", _futures.wrap_result(Fetched.result)))
            _undo.enter_context(replaced(_deferred, "on_flush", _futures.note_flush))
            for name in ("__enter__", "__exit__"):
                noting = _backward.noting_policy(getattr(_policy.policy, name))
                _undo.enter_context(replaced(_policy.policy, name, noting))
    _patch_those_in_use()


def detach(observer: object) -> None:
    with _lock:
        _events.observers.remove(observer)
        if _events.observers:
            return
        if _finder in sys.meta_path:
            sys.meta_path.remove(_finder)
        _patched.clear()
        _undo.close()
