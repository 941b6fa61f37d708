"""What blocking costs, on each framework that queues its work."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from .._core._errors import BackendUnavailableError, DeviceError, InvalidArgumentError, check_choice
from .._features._fetch import fetch, wait
from .._runtime import _targets
from .._runtime._api import convert, to_numpy
from .._runtime._policy import policy
from ..backends import _registry
from . import _environment, _strategies
from ._cases import as_list
from ._records import Progress, SyncMeasurement
from ._results import Results
from ._timing import check_repeats, measure

# The product, and the devices on which it is asynchronous, best first.
_QUEUEING = {
    "jax": ("jnp.dot", ("cuda", "cpu")),
    "mxnet": ("mx.np.dot", ("cuda", "cpu")),
    "torch": ("torch.matmul", ("cuda",)),
    "cupy": ("cupy.dot", ("cuda",)),
}


def _device(backend: str) -> str | None:
    for device in _QUEUEING[backend][1]:
        try:
            _targets.resolve(backend, device)
        except DeviceError:
            continue
        return device
    return None


def _measure_backend(backend: str, device: str, side: int, steps: int, repeats: int) -> list[SyncMeasurement]:
    dot = eval(_QUEUEING[backend][0], _strategies.modules_for(backend))
    a = wait(convert(np.random.default_rng(0).random((side, side), np.float32), backend, device=device))
    queued: list[Any] = []

    def drain(_: str) -> None:
        wait(queued)
        queued.clear()

    once: dict[str, Callable[[], object]] = {
        "queue b = dot(a, a)": lambda: queued.append(dot(a, a)),
        "queue and wait": lambda: wait(dot(a, a)),
        "to_numpy(b)": lambda: to_numpy(dot(a, a)),
        "b.sum().item()": lambda: dot(a, a).sum().item(),
    }
    timings = measure(once, repeats=3 * repeats, batch_seconds=0, before=drain)
    drain("")

    def loop(each_step: Callable[[Any], Any]) -> list[Any]:
        """Each step first waits for its input as long as a product takes, as a loader would."""
        results = []
        for _ in range(steps):
            time.sleep(timings["queue and wait"].seconds)
            results.append(each_step(dot(a, a)))
        return results

    loops: dict[str, Callable[[], object]] = {
        f"{steps} steps, converting each": lambda: loop(to_numpy),
        f"{steps} steps, fetching each": lambda: [future.result() for future in loop(fetch)],
        f"{steps} steps, converting at the end": lambda: [to_numpy(b) for b in loop(lambda b: b)],
    }
    timings |= measure(loops, repeats=repeats, batch_seconds=0)
    return [SyncMeasurement(backend, device, side, work, *timing) for work, timing in timings.items()]


def run_sync(
    *,
    backends: Iterable[str] | None = None,
    side: int = 1000,
    steps: int = 10,
    repeats: int = 7,
    progress: Progress | None = None,
) -> Results:
    """Time queueing, waiting and converting a product of `side` x `side` matrices, alone and in a loop."""
    check_repeats(repeats)
    for name, value in (("side", side), ("steps", steps)):
        if type(value) is not int or value < 1:
            raise InvalidArgumentError(f"{name}={value!r} is not allowed. Pass a whole number, 1 or more.")
    _environment.check_fits(4 * side * side, copies=2 * steps + 4)
    chosen = list(filter(_registry.is_installed, _QUEUEING)) if backends is None else as_list(backends)
    for name in chosen:
        check_choice("backend", name, tuple(_QUEUEING))
    results = Results(_environment.describe())
    try:
        for done, name in enumerate(chosen):
            if progress is not None:
                progress(done, len(chosen), name)
            device = _device(name)
            if device is None:
                results.notes.append(f"{name} was skipped: it queues work only on a GPU, and it finds none.")
                continue
            with policy(sync="allow"):
                results.sync += _measure_backend(name, device, side, steps, repeats)
    except KeyboardInterrupt:
        results.interrupted = True
    if not results.sync and not results.interrupted:
        raise BackendUnavailableError(
            'no framework chosen queues its work on this machine. Install one with: pip install "tensorbridge[jax]"'
        )
    return results
