"""Placing an event at a line that the user can change."""

from __future__ import annotations

import itertools
import sys
from types import FrameType
from typing import NamedTuple

from ..._runtime import _sites
from ..._runtime._events import Frame
from ...backends import _registry
from . import _bytecode

_COMPILER_GUARD = "torch._dynamo.eval_frame"  # it wraps our own calls, to keep them out of a graph
_TORCH_BACKEND = "tensorbridge.backends._torch."
_THREAD_STARTERS = ("threading", "concurrent", "multiprocessing")
# Modules and functions whose waits have a remedy of their own.
_SITUATIONS = {
    "torch.serialization": "checkpoint",
    "torch.distributions.distribution": "validation",
    "torch.amp.grad_scaler._maybe_opt_step": "loss scaling",
}


class Place(NamedTuple):
    stack: tuple[Frame, ...]  # the first is the event's line
    via: str  # the library between that line and the framework
    is_librarys_thread: bool
    library_line: Frame | None = None  # what tells apart the waits under one line of the user's
    situation: str = ""  # one of the values of _SITUATIONS, or "subscript", for the advice
    is_disabled_scaler: bool = False  # prediction is standing in for a GradScaler that is off without a GPU
    is_last_result: bool = False  # Keras itself is reading, and not after each batch


def _entry(frame: FrameType) -> Frame:
    return Frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _situation(line: FrameType, passed: list[FrameType]) -> str:
    for frame in reversed(passed):
        module = _module(frame)
        if known := _SITUATIONS.get(module) or _SITUATIONS.get(f"{module}.{frame.f_code.co_name}"):
            return known
        if module.startswith("torch.optim"):  # an optimizer's own waits are not those of the scaler that calls it
            break
    return "subscript" if _bytecode.is_subscript(line.f_code, getattr(line, "f_lasti", -1)) else ""


def _is_last_result(passed: list[FrameType]) -> bool:
    for frame in passed:
        package, _, module = _module(frame).rpartition(".")
        if frame.f_code.co_name.endswith("batch_end") or (package.endswith(".callbacks") and module != "callback_list"):
            return False
    return True


def _is_disabled_scaler(innermost: FrameType) -> bool:
    ours = itertools.takewhile(lambda frame: _sites.package_of(frame) == "tensorbridge", _sites.outward(innermost))
    return any(frame.f_code.co_name == "step" and _module(frame).startswith(_TORCH_BACKEND) for frame in ours)


def _place(line: FrameType, passed: list[FrameType], backend: str, is_own_thread: bool) -> Place:
    """`passed` has the frames below the user's `line`, from the outermost."""
    others = [
        frame
        for frame in passed
        if (package := _sites.package_of(frame)) and _registry.PACKAGES.get(package, package) != backend
    ]
    libraries = [frame for frame in others if not _sites.is_standard(frame)]
    # One of Python's own, such as logging, counts only where there is no other.
    via = _sites.package_of((libraries or others)[0]) if others else ""
    # The framework's private modules only carry out an array's methods, and change with each release.
    causes = libraries or [frame for frame in passed if frame not in others and "._" not in _module(frame)]
    stack = tuple(map(_entry, [line, *passed]))
    cause = _entry(causes[-1]) if causes else None
    is_last = via == "keras" and _is_last_result(passed)
    return Place(stack, via, bool(via) and not is_own_thread, cause, _situation(line, passed), is_last_result=is_last)


def locate(frame: FrameType, backend: str, packages: frozenset[str], owner: int) -> Place:
    """`owner` is the thread that began the watch. Its line stands in for a thread that runs none of the user's code."""
    passed: list[FrameType] = []
    for each in _sites.outward(frame):
        if _sites.is_own(each, packages):
            place = _place(each, passed, backend, True)
            is_scaler = _is_disabled_scaler(frame)
            return place._replace(situation="loss scaling", is_disabled_scaler=True) if is_scaler else place
        if _sites.package_of(each) not in ("tensorbridge", *_THREAD_STARTERS) and _module(each) != _COMPILER_GUARD:
            passed.insert(0, each)
    line = _sites.caller() or _sites.own_frame(sys._current_frames().get(owner), packages) or _sites.user_frame()
    return _place(line, passed, backend, False)
