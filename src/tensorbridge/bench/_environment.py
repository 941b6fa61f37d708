"""The machine that a benchmark runs on."""

from __future__ import annotations

import contextlib
import datetime
import math
import os
import platform
import re
from importlib import metadata
from pathlib import Path

from .._core._errors import InvalidArgumentError
from .._core._memory import host_capacity
from .._core._text import format_bytes
from .._native import absence, accelerator
from .._version import __version__
from ._timing import read_kib

_COPIES_HELD = 8  # the source and the expected values (twice the size when stepped), results, and memcpy's block
_DISTRIBUTIONS = re.compile(
    r"numpy|torch|jax|jaxlib|tensorflow(-cpu)?|mxnet(-cu\d+)?|cupy(-\w+)?|mlx|autoray|"
    r"opencv(-\w+)+|pandas|polars|pyarrow|scipy"
)


def _processor() -> str:
    with contextlib.suppress(OSError):
        if match := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.processor() or platform.machine()


def describe_accelerator() -> str:
    if accelerator is None:
        return f"inactive: {absence}"
    loops = accelerator.vectors() or "portable loops (no AVX2 or NEON)"
    return f"active: {loops}, up to {accelerator.thread_limit()} threads"


def describe() -> dict[str, str]:
    found = {
        "date": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "tensorbridge": __version__,
        "accelerator": describe_accelerator(),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "processor": _processor(),
        "cpus": str(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()),
    }
    for distribution in metadata.distributions():
        name = str(distribution.name).lower().replace("_", "-")
        if _DISTRIBUTIONS.fullmatch(name):
            found[name] = distribution.version
    return found


def available_memory() -> int | None:
    """What is free now where the system says, and otherwise all that there is."""
    least = min(read_kib("/proc/meminfo", "MemAvailable") or math.inf, host_capacity())
    return None if least == math.inf else int(least)


def check_fits(nbytes: int, copies: int = _COPIES_HELD) -> None:
    available = available_memory()
    if available is not None and nbytes * copies > available:
        raise InvalidArgumentError(
            f"arrays of {format_bytes(nbytes)} need about {format_bytes(nbytes * copies)} of memory, and "
            f"{format_bytes(available)} is available. Use at most {format_bytes(available // copies)}."
        )
