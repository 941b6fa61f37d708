"""What `watch` adds to a training step on CUDA. On the stand-in, kernels do nothing, so it is the host's share."""

from __future__ import annotations

import contextlib
import importlib.util

if importlib.util.find_spec("idle_kernels"):  # under scripts/on-standin
    importlib.import_module("idle_kernels").start()

import torch
from figures import table

import tensorbridge as bridge
from tensorbridge.bench import measure

REPEATS = 200


def slowdown(amp: bool) -> list[str]:
    images, labels = torch.rand(1797, 64).cuda(), torch.randint(10, (1797,)).cuda()
    model = torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.ReLU(), torch.nn.Linear(512, 10)).cuda()
    optimizer = torch.optim.Adam(model.parameters())

    def step() -> float:
        batch = torch.randint(len(images), (256,), device="cuda")
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=amp):
            loss = torch.nn.functional.cross_entropy(model(images[batch]), labels[batch])
        loss.backward()
        optimizer.step()
        return loss.item()

    with contextlib.ExitStack() as active:

        def switch(task: str) -> None:
            active.close()
            with bridge.watch():  # so that both turns follow the same disturbance
                pass
            if task == "watched":
                active.enter_context(bridge.watch())
            step(), step()  # entering and leaving a watch empties Python's method caches

        bare, watched = measure({"bare": step, "watched": step}, repeats=REPEATS, before=switch).values()
    return [f"{bare.seconds * 1e3:.2f}", f"{watched.seconds / bare.seconds - 1:+.1%}"]


if __name__ == "__main__":
    table(
        ["Training on CUDA", "Step, ms", "Under `watch`"],
        [["float32", *slowdown(amp=False)], ["with autocast", *slowdown(amp=True)]],
    )
