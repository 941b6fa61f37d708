"""The stream on which XLA computes, and in whose order it reuses memory. It names other streams to DLPack."""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Any

import jax
import numpy as np

from ..._core._imports import load
from ._placement import single_device_sharding


def compute_stream(device: Any) -> int | None:
    """The stream of this GPU, or None if this JAX does not tell, or has not yet."""
    found = _ask(device)
    return found[0] if found else None


@functools.cache
def _ask(device: Any) -> list[int]:
    """Run a program that is only a callback, which is told its stream. It needs nothing that the GPU has queued."""
    found: list[int] = []
    try:
        buffer_callback = load("jax.experimental.buffer_callback").buffer_callback
    except ImportError:
        return found
    driver = load("..._cuda._driver", __package__)

    def note(context: Any, output: Any) -> None:
        with contextlib.suppress(Exception):
            found.extend(filter(None, [int(context.stream)]))

    def run() -> None:
        with contextlib.suppress(Exception), driver.apart_from_captures():
            program = buffer_callback(note, jax.ShapeDtypeStruct((1,), np.uint8))
            jax.jit(program, out_shardings=single_device_sharding(device)).lower().compile()()

    thread = threading.Thread(target=run, name="tensorbridge-xla-stream")  # clear of the caller's trace and mesh
    with contextlib.suppress(RuntimeError):  # the interpreter is shutting down
        thread.start()
        thread.join()
    return found
