"""What the benchmarks of host arrays share. All timing is tensorbridge.bench.measure."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import figures
import jax
import numpy as np
import tensorflow as tf
import torch

import tensorbridge as bridge
from tensorbridge.bench import measure

FRAMEWORKS = ("numpy", "torch", "jax", "tensorflow")
REPEATS = 21
NAMES = {
    "np": np,
    "torch": torch,
    "jax": jax,
    "jnp": jax.numpy,
    "tf": tf,
    "tf_import": tf.experimental.dlpack.from_dlpack,
    "tf_export": tf.experimental.dlpack.to_dlpack,
    "bridge": bridge,
}
# Every public way we know to read an array in NumPy without a copy, and to copy from NumPy.
AS_NUMPY = {"numpy": "x", "torch": "x.numpy()", "jax": "np.asarray(x)", "tensorflow": "np.asarray(x)"}


def finished(code: str, target: str) -> str:
    return f"({code}).block_until_ready()" if target == "jax" else code


def works(code: str, names: dict[str, Any], target: str, expected: np.ndarray, shares: bool) -> bool:
    """Whether `code` gives the very result asked for, so that it is a fair rival."""
    try:
        result = bridge.wait(eval(code, names))
        values = bridge.to_numpy(result)
    except Exception:
        return False
    alike = bridge.backend_of(result) == target and values.dtype == expected.dtype and values.flags.c_contiguous
    return alike and bridge.shares_memory(result, names["x"]) == shares and np.array_equal(values, expected)


def rest(_: str) -> None:
    """torch's threads spin for some milliseconds after a copy, and would take a core from the next task."""
    time.sleep(0.012)


def race(
    ours: str,
    rivals: Iterable[str],
    x: Any,
    target: str,
    expected: np.ndarray,
    *,
    shares: bool,
    also: dict[str, str] | None = None,
    rests: bool = True,
    **names: Any,
) -> tuple[float, float, str, dict[str, float]]:
    """Our time, the fastest correct rival's time and code, and the times of `also`, all from the same turns."""
    names = {**NAMES, "x": x, **names}
    if not works(ours, names, target, expected, shares):
        raise AssertionError(f"{ours} is wrong")
    fair = [code for code in dict.fromkeys(rivals) if works(code, names, target, expected, shares)]
    tasks = {code: finished(code, target) for code in [ours, *fair]} | (also or {})
    timings = measure(tasks, names, repeats=REPEATS, before=rest if rests and expected.size > 32_768 else None)
    seconds = {name: timing.seconds for name, timing in timings.items()}
    best = min(fair, key=seconds.__getitem__)
    return seconds[ours], seconds[best], best, seconds


def on_fresh_inputs(codes: Iterable[str], make: Callable[[int], Any], count: int, **names: Any) -> dict[str, float]:
    return figures.on_fresh_inputs(codes, make, count, {**NAMES, **names})
