"""A framework-neutral name for where an array lives."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ._errors import DeviceError

KINDS = ("cpu", "cuda", "mps", "xpu", "tpu")
HOST_MEMORIES = ("pinned_host", "unpinned_host")  # JAX's memory kinds. Each is a place of its own, as a device is


class Device(NamedTuple):
    """Where an array lives, or should.

    Attributes:
        kind: `"cpu"`, `"cuda"`, `"mps"` and so on.
        number: Which device of that kind, or None for whichever is current.
        spread: The number of devices that a sharded array covers.
        detail: Private to the backend that made the value; a sharding, say.
    """

    kind: str
    number: int | None = None
    spread: int = 1
    detail: Any = None

    def __str__(self) -> str:
        if self.spread > 1:
            return f"{self.spread} {self.kind} devices"
        unnumbered = self.number is None or (self.kind == "cpu" and self.number == 0)
        return self.kind if unnumbered else f"{self.kind}:{self.number}"

    @property
    def is_host(self) -> bool:
        """Whether this is the CPU."""
        return self.kind == "cpu"

    def covers(self, current: Device) -> bool:
        """Whether an array on `current` is already where this value asks for it."""
        if self.kind in HOST_MEMORIES:
            return bool(self.detail == current.detail)
        if self.kind != current.kind or self.spread != current.spread:
            return False
        if self.spread > 1:
            return bool(self.detail == current.detail)
        return self.number is None or self.number == (current.number or 0)


CPU = Device("cpu")


def no_such_device(backend: str, device: Device, available: Sequence[str]) -> DeviceError:
    remedy = f"Pass device= with one of: {', '.join(available)}" if available else "Use another target"
    return DeviceError(f"{backend} cannot use device {str(device)!r} on this machine. {remedy}.")


def from_text(text: str) -> Device | None:
    """Read "cuda:1", and TensorFlow's spellings such as "/job:localhost/device:GPU:1"."""
    match = re.fullmatch(r"(?:.*/)?(?:device:)?([a-z]+)(?::([0-9]+))?", text.lower())
    if match is None:
        return None
    kind = "cuda" if match[1] == "gpu" else match[1]
    return Device(kind, None if match[2] is None else int(match[2]))
