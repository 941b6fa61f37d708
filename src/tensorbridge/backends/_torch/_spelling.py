"""Reading what a call meant by its device, on a machine where every device is the CPU.

``x.to(device)`` and ``x.to("cpu")`` then pass the same value, and only their spelling tells them apart.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from ._bytecode import Arguments, Words, arguments_of_call, words_of_call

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
_OWN_CALLS = ("to_torch", "convert", "convert_tree", "prefetch")


def _is_machinery(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_MACHINERY) or frame.f_code.co_name == "__torch_function__"


def _caller(start: FrameType | None = None) -> FrameType:
    frame = start or sys._getframe(1)
    while frame.f_back is not None and _is_machinery(frame):
        frame = frame.f_back
    return frame


def _arguments_in(frame: FrameType) -> Arguments:
    return arguments_of_call(frame.f_code, frame.f_lasti)


def _variable(frame: FrameType, name: str) -> Any:
    """Its value, or `...` if there is none."""
    return frame.f_locals.get(name, frame.f_globals.get(name, ...))


def _mean_host(words: Words) -> bool:
    """``"cuda" if available else "cpu"`` names the device."""
    return any("cpu" in word.lower() for word in words) and not any(word.startswith(_ACCELERATORS) for word in words)


def calls(*callees: str) -> bool:
    frame = _caller()
    return not words_of_call(frame.f_code, frame.f_lasti, callees).isdisjoint(callees)


def names_host() -> bool:
    """Whether the device argument of the running call means the host."""
    return _mean_host(_arguments_in(_caller()).place())


def names_host_type() -> bool:
    """Whether the running call is given ``torch.FloatTensor`` or the like. A variable may hold CUDA's on a GPU."""
    words = {part for word in _arguments_in(_caller()).place() for part in word.split(".")}
    return "torch" in words and "cuda" not in words and any(word.endswith("Tensor") for word in words)


def gives_device() -> bool:
    """Whether the running call has a ``device=``, other than a variable that is None."""
    frame = _caller()
    words = _arguments_in(frame).device
    return words is not None and not (len(words) == 1 and _variable(frame, *words) is None)


def device_owner() -> Any:
    """The `x` of ``device=x.device`` in the running call, if that is how it is written."""
    frame = _caller()
    words = _arguments_in(frame).device or frozenset()
    return _variable(frame, *words - {"device"}) if len(words) == 2 and "device" in words else None


def literal_goes_to_device(on_device: Callable[[Any], bool]) -> bool:
    """Whether the running call makes a tensor from Python or NumPy values on the device."""
    frame = _caller()
    if frame.f_globals.get("__name__") == "torch.distributions.utils":  # it passes the device in a dict
        for each in (frame, frame.f_back):
            if each is not None and each.f_code.co_name == "broadcast_all":
                return any(map(on_device, each.f_locals.get("values", ())))
    words = words_of_call(frame.f_code, frame.f_lasti, (*CONSTRUCTORS, *_OWN_CALLS))
    return not words.isdisjoint(CONSTRUCTORS) and gives_device() and not names_host()


def is_unpickling() -> bool:
    frame = _caller()
    return frame.f_globals.get("__name__") == "torch._utils" and frame.f_code.co_name.startswith("_rebuild")


def loads_to_device() -> bool | None:
    """Where the running `torch.load` puts tensors. None if it does not say, or if something else unpickles them."""
    frame: FrameType | None = _caller()
    while frame and (frame.f_globals.get("__name__"), frame.f_code.co_name) != ("torch.serialization", "load"):
        frame = frame.f_back
    if frame is None or frame.f_locals.get("map_location") is None:
        return None
    words = _arguments_in(_caller(frame.f_back)).place(1)
    return False if _mean_host(words) else any("device" in word.lower() for word in words) or None
