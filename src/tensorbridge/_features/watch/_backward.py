"""torch's backward pass on a device, which runs on a thread of autograd's while the caller waits for it."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from ..._runtime import _policy, _sites

_allowing: dict[int, int] = {}  # the serial of the policy(sync="allow") block that each thread is in, if it is


def runs_for(owner: int) -> bool:
    """Whether this is another thread, and is running a backward pass that the thread `owner` waits for."""
    running_task = getattr(getattr(sys.modules.get("torch"), "_C", None), "_current_graph_task_id", lambda: -1)
    if threading.get_ident() == owner or running_task() == -1:
        return False
    frames = _sites.outward(sys._current_frames().get(owner))
    return any(frame.f_code.co_name == "_engine_run_backward" for frame in frames)


def noting_policy(original: Callable[..., None]) -> Callable[..., None]:
    """For entering and leaving a `policy` block, whose context variable autograd's thread cannot read."""

    @functools.wraps(original)
    def method(*args: Any) -> None:
        original(*args)
        setting = _policy._scope.get().sync
        if setting is not None and setting.mode == "allow":
            _allowing[threading.get_ident()] = setting.serial
        else:
            _allowing.pop(threading.get_ident(), None)

    return method


def is_allowed_since(owner: int, serial: int) -> bool:
    """Whether `owner` is in a block, entered after `serial`, which says that syncs are meant."""
    return _allowing.get(owner, -1) > serial
