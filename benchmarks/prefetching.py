"""What `prefetch` gains on the CPU: with a loader that waits for input, and with one that competes for the cores.

Usage: prefetching.py [STEPS]
"""

from __future__ import annotations

import functools
import runpy
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from figures import table

import tensorbridge as bridge
from tensorbridge.bench import measure

STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 100
EXAMPLE = runpy.run_path(str(Path(__file__).parent.parent / "examples/prefetch_digits.py"))
BATCHES = np.random.default_rng(0).normal(size=(STEPS, 256, 512)).astype("float32")


class SlowInput:
    """A loader that waits for each batch, as for a disk or a network."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def __len__(self) -> int:
        return STEPS

    def __iter__(self) -> Iterator[np.ndarray]:
        for batch in BATCHES:
            time.sleep(self.seconds)
            yield batch


def train(batches: Iterable[torch.Tensor]) -> list[float]:
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(512, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 512))
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.01), []
    for batch in batches:
        loss = torch.nn.functional.mse_loss(model(batch), batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def compare(name: str, plain: Callable[[], Any], ahead: Callable[[], Any]) -> list[str]:
    if plain() != ahead():
        raise AssertionError("the losses differ")
    timings = measure({"plain": plain, "ahead": ahead}, repeats=9, batch_seconds=0)
    without, with_us = timings["plain"].seconds, timings["ahead"].seconds
    return [name, f"{without:.2f}", f"{with_us:.2f}", f"{with_us / without:.2f}x"]


def with_slow_input() -> list[str]:
    """The loader waits as long as a step computes, so a perfect overlap would give 0.5x."""
    alone = measure({"steps": lambda: train(map(torch.from_numpy, BATCHES))}, repeats=5, batch_seconds=0)
    loader = SlowInput(alone["steps"].seconds / STEPS)
    return compare(
        f"waits for input as long as it computes, {loader.seconds * 1e3:.0f} ms a step",
        lambda: train(map(torch.from_numpy, loader)),
        lambda: train(bridge.prefetch(loader, "torch")),
    )


def with_busy_cores(name: str, reads_loss: bool) -> list[str]:
    loops = [functools.partial(EXAMPLE["train"], EXAMPLE[way], reads_loss) for way in ("one_by_one", "ahead")]
    return compare(name, *loops)


table(
    ["The loop", "Plain, s", "`prefetch`, s", "Ratio"],
    [
        with_slow_input(),
        with_busy_cores("the example, reading the loss every step", reads_loss=True),
        with_busy_cores("the example, never waiting", reads_loss=False),
    ],
)
