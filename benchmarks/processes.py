"""64 MiB from a DTensor to a JAX array: shard by shard, against full_tensor and make_array_from_callback.

Usage: python benchmarks/processes.py
It starts 2 processes and then 4, with the loopback launcher of tests/processes. It needs Linux, to read peak memory.
"""

from __future__ import annotations

import json
import os
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from figures import table

TESTS = Path(__file__).resolve().parent.parent / "tests/processes"
SHAPE, REPEATS = (4096, 4096), 9


def mebibytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def seconds_and_memory(call: Callable[[Any], Any], x: Any) -> tuple[float, float]:
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, started = mebibytes("VmRSS"), time.perf_counter()
    call(x).block_until_ready()
    return time.perf_counter() - started, mebibytes("VmHWM") - before


def work() -> None:
    sys.path.insert(0, str(TESTS / "inside"))
    import jax
    import numpy as np
    import torch
    import world
    from torch.distributed.tensor import DTensor, Shard

    import tensorbridge as bridge

    mesh = torch.distributed.init_device_mesh("cpu", (world.COUNT,))
    devices = jax.sharding.Mesh(np.ravel(world.DEVICES_BY_RANK), ("x",))
    sharding = jax.sharding.NamedSharding(devices, jax.sharding.PartitionSpec("x"))
    ways = {
        "by hand": lambda x: jax.make_array_from_callback(SHAPE, sharding, x.full_tensor().numpy().__getitem__),
        "copied": lambda x: bridge.to_jax(x, device=sharding),
        "donated": lambda x: bridge.to_jax(x, device=sharding, donate=True),
    }
    found: dict[str, list[tuple[float, float]]] = {name: [] for name in ways}
    for _ in range(REPEATS):
        for name, call in ways.items():
            x = DTensor.from_local(torch.rand(SHAPE[0] // world.COUNT, SHAPE[1]), mesh, [Shard(0)])
            jax.device_put(0.0).block_until_ready()  # JAX lets go of borrowed memory at its next call
            torch.distributed.barrier()
            found[name].append(seconds_and_memory(call, x))
            if not np.array_equal(call(x).addressable_data(0), x.to_local()):
                raise AssertionError(f"{name} is wrong")
    print(json.dumps({name: [*map(statistics.median, zip(*each, strict=True))] for name, each in found.items()}))


def main() -> None:
    sys.path.insert(0, str(TESTS))
    from launching import assert_all_succeed, launch

    rows = []
    for count in (2, 4):
        with tempfile.TemporaryDirectory() as folder:
            # Or the allocator would keep freed blocks, and the next call's memory would not show.
            outcomes = launch(
                count, [Path(__file__).resolve()], Path(folder), DEVICES="1", MALLOC_MMAP_THRESHOLD_="65536"
            )
        assert_all_succeed(outcomes)
        ranks = [json.loads(re.findall(r"^\{.*", output, re.MULTILINE)[0]) for _, output in outcomes]
        worst = {name: [max(rank[name][n] for rank in ranks) for n in (0, 1)] for name in ranks[0]}
        rows += [
            [count, name, f"{seconds / worst['by hand'][0]:.3f}", f"{seconds * 1e3:.1f}", f"{memory:.0f}"]
            for name, (seconds, memory) in worst.items()
        ]
    table(["Processes", "Way", "Ratio", "Slowest process, ms", "Extra memory, MiB"], rows)


if __name__ == "__main__":
    work() if "RANK" in os.environ else main()
