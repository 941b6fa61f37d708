"""What `watch` costs, and how its `recoverable` compares with the gain from really removing the wait."""

from __future__ import annotations

import contextlib
import functools
import runpy
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from common import bridge, measure, torch
from figures import table

from tensorbridge.backends._torch import _operators

LOOP = runpy.run_path(str(Path(__file__).parent.parent / "examples/training_loop.py"))
STEPS, ROUNDS = 60, 9


def jax_step() -> Callable[[], object]:
    layers, batches = LOOP["initial_layers"](), LOOP["batches"](10**9)

    def step() -> float:
        layers[:], loss = LOOP["step"](layers, *next(batches))
        return float(loss)

    return step


def torch_step() -> Callable[[], object]:
    images, labels = torch.from_numpy(LOOP["IMAGES"]).flatten(1), torch.from_numpy(LOOP["DIGITS"].target)
    model = torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.ReLU(), torch.nn.Linear(512, 10))
    optimizer = torch.optim.Adam(model.parameters())

    def step() -> float:
        batch = torch.randint(len(images), (256,))
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images[batch]), labels[batch])
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


@contextlib.contextmanager
def as_on_a_device() -> Any:
    with mock.patch.object(_operators, "_has_device", return_value=True), bridge.watch():
        yield


def slowdown(step: Callable[[], object], watch: Callable[[], Any], repeats: int) -> list[str]:
    """Many short turns, because the difference is far smaller than a machine's drift."""
    with contextlib.ExitStack() as active:

        def switch(task: str) -> None:
            active.close()
            with watch():  # so that both turns follow the same disturbance
                pass
            if task == "watched":
                active.enter_context(watch())
            step(), step()  # entering and leaving a watch empties Python's method caches

        bare, watched = measure({"bare": step, "watched": step}, repeats=repeats, before=switch).values()
    return [f"{bare.seconds * 1e3:.1f}", f"{watched.seconds / bare.seconds - 1:+.1%}"]


def costs() -> None:
    rows = [
        ["JAX", *slowdown(jax_step(), bridge.watch, 600)],
        ["torch", *slowdown(torch_step(), bridge.watch, 600)],
        [
            "torch, with the operator hooks that a device other than CUDA gets",
            *slowdown(torch_step(), as_on_a_device, 200),
        ],
        ["torch, `predict=True`", *slowdown(torch_step(), functools.partial(bridge.watch, predict=True), 30)],
    ]
    table(["Training on digits", "Step, ms", "Under `watch`"], rows)


def train(batches: list[Any], loading: float, read: Callable[[Any], Any]) -> float:
    """The loader sleeps, as one that reads files does, so that it takes no core from JAX."""
    layers, losses = bridge.wait(LOOP["initial_layers"]()), []
    started = time.perf_counter()
    for batch in batches:
        if loading:
            time.sleep(loading)
        layers, loss = LOOP["step"](layers, *batch)
        losses.append(read(loss))
    if read is bridge.fetch:
        losses[-1].result()
    return (time.perf_counter() - started) / len(batches)


def recoverable() -> None:
    batches, rows = list(LOOP["batches"](STEPS)), []
    computing = min(train(batches, 0, float) for _ in range(3))
    for name, share in {"compute-bound": 0, "between": 0.6, "loader-bound": 3}.items():
        rounds = []
        for _ in range(ROUNDS):
            with bridge.watch() as watching:
                blocking = train(batches, share * computing, float)
            (site,) = (site for site in watching.report().sites if site.op == "float")
            gain = blocking - train(batches, share * computing, bridge.fetch)
            rounds.append((blocking, site.seconds / STEPS, site.recoverable / STEPS, gain))
        rows.append([name, *(f"{statistics.median(column) * 1e3:.1f}" for column in zip(*rounds, strict=True))])
    table(["Loop, ms a step", "Step", "Waited", "`recoverable`", "Gained with `fetch`"], rows)


if __name__ == "__main__":
    costs()
    recoverable()
