"""What to do about an implicit sync or a lossy conversion, and who decides."""

from __future__ import annotations

import contextvars
import functools
import inspect
import itertools
import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from .._core._errors import (
    HostSyncError,
    HostSyncWarning,
    InvalidArgumentError,
    LossyConversionError,
    LossyConversionWarning,
    check_choice,
)
from .._core._hooks import Wait
from .._core._options import MODES, Mode
from . import _events
from ._sites import warn_once

_Function = TypeVar("_Function", bound=Callable[..., Any])
_BLOCKERS = {
    "work": "it waits for unfinished {} work. Use tensorbridge.fetch() to get the values without waiting",
    "download": "it copies {} data from a device. Use tensorbridge.fetch() to get the values without waiting",
    "upload": "this upload has to wait for unfinished {} work. Use tensorbridge.prefetch() to upload in the background",
    "transform": "it waits for unfinished {} work, as that backend has no `transform` to queue a copy. Give it one",
}
_CAUSES = {
    "values": ("it needs an array's values", "Use tensorbridge.fetch() to get them without waiting"),
    "shape": ("the shape of its result depends on values", "Keep the shape fixed, with a mask or a stated size"),
    "upload": ("this upload waits for all queued work", "Use non_blocking=True or tensorbridge.prefetch()"),
    "check": ("it reads a status from the device", "Call it less often"),
}


class SyncSetting(NamedTuple):
    """A sync mode, and when it was set: between a block and a watch, the later one wins."""

    mode: str
    serial: int


class _Scope(NamedTuple):
    sync: SyncSetting | None
    lossy: str | None
    outer: _Scope | None


next_serial = itertools.count().__next__
enforced: list[SyncSetting] = []  # by the active watches
_ROOT = _Scope(None, None, None)
_scope = contextvars.ContextVar("tensorbridge_policy", default=_ROOT)
_process: dict[str, str] = {}


def check_environment() -> None:
    """Read TENSORBRIDGE_SYNC at first use, so that a typing mistake in it cannot break an import."""
    if "sync" not in _process:
        mode = os.environ.get("TENSORBRIDGE_SYNC") or "warn"
        check_choice("TENSORBRIDGE_SYNC", mode, MODES)
        _process["sync"] = mode


def _check(sync: object, lossy: object) -> None:
    check_choice("sync", sync, (None, *MODES))
    check_choice("lossy", lossy, (None, *MODES))
    check_environment()


def set_policy(*, sync: Mode | None = None, lossy: Mode | None = None) -> None:
    """Set the policy of the whole process. `policy` blocks and ``sync=`` arguments override it."""
    _check(sync, lossy)
    _process.update({name: mode for name, mode in (("sync", sync), ("lossy", lossy)) if mode is not None})


class policy:
    """Set the policy for a block or a decorated function, in this thread or asyncio task only.

    `sync` covers conversions that make the host wait; `lossy` covers rounded values and dropped units.
    Each is "warn", "raise" or "allow", and None keeps the enclosing setting.
    """

    def __init__(self, *, sync: Mode | None = None, lossy: Mode | None = None) -> None:
        _check(sync, lossy)
        self._sync, self._lossy = sync, lossy

    def __enter__(self) -> None:
        outer = _scope.get()
        sync = outer.sync if self._sync is None else SyncSetting(self._sync, next_serial())
        _scope.set(_Scope(sync, self._lossy or outer.lossy, outer))

    def __exit__(self, *exception: object) -> None:
        _scope.set(_scope.get().outer or _ROOT)

    def __call__(self, function: _Function) -> _Function:
        if inspect.isasyncgenfunction(function):
            raise InvalidArgumentError("policy cannot decorate an async generator. Use a with block inside it.")

        async def run_coroutine(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        def run_generator(*args: Any, **kwargs: Any) -> Any:
            return (yield from _Stepped(function(*args, **kwargs), self))

        def run(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        wrapper: Any = run_generator if inspect.isgeneratorfunction(function) else run
        wrapper = run_coroutine if inspect.iscoroutinefunction(function) else wrapper
        return functools.wraps(function)(wrapper)  # type: ignore[return-value]


class _Stepped:
    """A generator under a policy that lapses at each yield, so that it does not leak to the consumer."""

    def __init__(self, generator: Any, block: policy) -> None:
        self.send, self.throw, self.close = map(block, (generator.send, generator.throw, generator.close))

    def __iter__(self) -> _Stepped:
        return self

    def __next__(self) -> Any:
        return self.send(None)


def sync_mode(argument: str | None = None) -> str:
    """The mode for one of our own calls."""
    check_environment()
    local = _scope.get().sync
    return argument or watched_mode() or (local.mode if local else _process["sync"])


def watched_mode() -> str | None:
    """The mode that a watch imposes on other people's calls, unless a block inside it says otherwise."""
    settings = enforced[-1:]
    if not settings:
        return None
    local = _scope.get().sync
    return local.mode if local is not None and local.serial > settings[0].serial else settings[0].mode


def allowed_since(serial: int) -> bool:
    """Whether a block entered after `serial` says that syncs are meant."""
    local = _scope.get().sync
    return local is not None and local.mode == "allow" and local.serial > serial


def report_sync(mode: str | None, op: str, backend: str, blocker: str) -> None:
    """Apply `mode` to one of our own calls, which is about to wait for one of the `_BLOCKERS`."""
    problem = _BLOCKERS[blocker].format(backend)
    object_to(mode, f'{op} blocks the host: {problem}, or say that the wait is meant with sync="allow".')


def report_alone(sync: str | None, op: str, backend: str, blocker: str) -> None:
    """The same for a transfer that no Pending is looking after, given the call's `sync` option."""
    if not _events.state.quiet:
        report_sync(sync_mode(sync), op, backend, blocker)


def report_wait(mode: str | None, kind: str, wait: Wait, backend: str) -> None:
    """Apply `mode` to a framework's call, which a watch has seen."""
    if wait.cause == "values" and kind != "predicted":
        return report_sync(mode, wait.op, backend, "download" if kind == "transfer" else "work")
    cause, remedy = _CAUSES[wait.cause]
    blocks = "would block the host on a GPU" if kind == "predicted" else "blocks the host"
    object_to(mode, f'{wait.op} {blocks}: {cause}. {remedy}, or say that the wait is meant with policy(sync="allow").')


def object_to(mode: str | None, message: str) -> None:
    if mode == "raise":
        raise HostSyncError(message)
    if mode == "warn":
        warn_once(message, HostSyncWarning)


def lossy_mode() -> str:
    return _scope.get().lossy or _process.get("lossy", "warn")


def refuse_lossy(message: str) -> None:
    if lossy_mode() == "raise":
        raise LossyConversionError(message)


def warn_lossy(message: str) -> None:
    if lossy_mode() == "warn":
        warn_once(message, LossyConversionWarning)
