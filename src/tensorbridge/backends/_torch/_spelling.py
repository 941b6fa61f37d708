"""Reading what a call meant by its device, on a machine where every device is the CPU.

``x.to(device)`` and ``x.to("cpu")`` then pass the same value, and only their spelling tells them apart.
"""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

_MACHINERY = (
    "tensorbridge.",
    "torch._compile",
    "torch._dynamo",
    "torch._ops",
    "torch.utils._device",
    "torch.overrides",
)
_ACCELERATORS = ("cuda", "mps", "xpu")
CONSTRUCTORS = ("tensor", "as_tensor", "asarray", "new_tensor", "from_numpy", "LongTensor")
OWN_CALLS = ("to_torch", "convert", "convert_tree", "prefetch")


@functools.lru_cache(maxsize=4096)
def _words(code: CodeType, offset: int, callees: tuple[str, ...]) -> frozenset[str]:
    """The names and strings of the call at `offset`, back to the name of its callee or the start of its line."""
    lines = {n: line for start, end, line in code.co_lines() for n in range(start, min(end, offset + 2), 2)}
    words: set[str] = set()
    for step in reversed([step for step in dis.get_instructions(code) if step.offset <= offset]):
        if (lines[step.offset] or sys.maxsize) < (lines[offset] or 0):
            break
        value = code.co_consts[step.arg or 0] if step.opname == "KW_NAMES" else step.argval
        words.update(word for word in (value if isinstance(value, tuple) else [value]) if isinstance(word, str))
        if not words.isdisjoint(callees):
            break
    return frozenset(words)


def _is_machinery(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_MACHINERY) or frame.f_code.co_name == "__torch_function__"


def _caller() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back is not None and _is_machinery(frame):
        frame = frame.f_back
    return frame


def words_of_call(*callees: str) -> frozenset[str]:
    """The names and strings in the running call of one of `callees`."""
    frame = _caller()
    return _words(frame.f_code, frame.f_lasti, callees)


def calls(*callees: str) -> bool:
    return not words_of_call(*callees).isdisjoint(callees)


def literal_goes_to_device(on_device: Callable[[Any], bool]) -> bool:
    """Whether the running call makes a tensor from Python or NumPy values on the device."""
    frame = _caller()
    if frame.f_globals.get("__name__") == "torch.distributions.utils":  # it passes the device in a dict
        for each in (frame, frame.f_back):
            if each is not None and each.f_code.co_name == "broadcast_all":
                return any(map(on_device, each.f_locals.get("values", ())))
    words = _words(frame.f_code, frame.f_lasti, (*CONSTRUCTORS, *OWN_CALLS))
    return "device" in words and not words.isdisjoint(CONSTRUCTORS) and not names_host(words)


def names_host(words: frozenset[str]) -> bool:
    """``"cuda" if available else "cpu"`` names the device."""
    return any("cpu" in word.lower() for word in words) and not any(word.startswith(_ACCELERATORS) for word in words)
