"""Moving arrays to, from and between frameworks on a GPU, against each framework's best idiom and the bus.

Usage: python benchmarks/devices.py [overhead] [bandwidth] [pinning] [trees] [prefetch]
On the stand-in (scripts/on-standin) only `overhead` means anything: it is the host's share of a call.
"""

from __future__ import annotations

import os
import statistics
import sys
import warnings
from collections.abc import Callable
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import cupy
import cupyx
import jax
import numpy as np
import torch
from figures import on_fresh_inputs, summary, table

import tensorbridge as bridge
from tensorbridge.bench import measure

NAMES = {"np": np, "torch": torch, "cupy": cupy, "jax": jax, "bridge": bridge, "gpu": jax.devices("cuda")[0]}
MEBIBYTE = 1 << 20
finish = torch.cuda.synchronize  # every framework's streams, for they share one context


def on_host(n: int) -> Any:
    return np.ones([(256,), (16, 16), (4, 8, 8)][n % 3], ["float32", "int32"][n % 2])


def in_torch(n: int) -> Any:
    return torch.from_numpy(on_host(n)).cuda()


def in_cupy(n: int) -> Any:
    return cupy.asarray(on_host(n))


def in_jax(n: int) -> Any:
    return jax.device_put(on_host(n), NAMES["gpu"])


Row = tuple[str, Callable[[int], Any], str, list[str]]
TO_CUPY: Row = ("torch → CuPy", in_torch, "bridge.to_cupy(x)", ["cupy.from_dlpack(x)", "cupy.asarray(x)"])
TO_TORCH: Row = ("CuPy → torch", in_cupy, "bridge.to_torch(x)", ["torch.from_dlpack(x)", "torch.as_tensor(x)"])
DOWNLOAD = "bridge.to_numpy(x, sync='allow')"
CALLS: list[Row] = [
    TO_CUPY,
    TO_TORCH,
    ("upload to torch", on_host, "bridge.to_torch(x, device='cuda')", ["torch.from_numpy(x).cuda()"]),
    ("upload to CuPy", on_host, "bridge.to_cupy(x)", ["cupy.asarray(x)"]),
    ("download from torch", in_torch, DOWNLOAD, ["x.cpu().numpy()", "x.numpy(force=True)"]),
    ("download from CuPy", in_cupy, DOWNLOAD, ["x.get()"]),
]
OTHER_CALLS: list[Row] = [
    ("download from torch, warned about", in_torch, "bridge.to_numpy(x)", ["x.cpu().numpy()"]),
    ("torch → JAX, shared", in_torch, "bridge.to_jax(x, copy=False)", ["jax.dlpack.from_dlpack(x)"]),
    ("JAX → torch, for reading", in_jax, "bridge.to_torch(x, writable=False)", ["torch.from_dlpack(x)"]),
    ("upload to JAX", on_host, "bridge.to_jax(x, device='cuda')", ["jax.device_put(x, gpu)"]),
    ("download from JAX", in_jax, DOWNLOAD, ["np.array(x)"]),
]
# The second idiom of each orders nothing, so here it is wrong.
ON_TWO_STREAMS = [(f"{name}, two streams", make, ours, rivals[:1]) for name, make, ours, rivals in (TO_CUPY, TO_TORCH)]


def compare(row: Row) -> list[Any]:
    name, make, ours, rivals = row
    seconds = on_fresh_inputs([ours, *rivals], make, 200, NAMES, settle=finish)
    best = min(rivals, key=seconds.__getitem__)
    return [name, f"{seconds[ours] * 1e6:.1f}", f"{seconds[best] * 1e6:.1f}", seconds[ours] / seconds[best], best]


def overhead() -> None:
    warnings.simplefilter("ignore", bridge.HostSyncWarning)
    rows = [compare(row) for row in CALLS + OTHER_CALLS]
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
        rows += [compare(row) for row in ON_TWO_STREAMS]
    columns = ["1 KiB", "Ours, us", "Direct, us", "Ratio", "Direct call"]
    table(columns, [[*row[:3], f"{row[3]:.2f}x", f"`{row[4]}`"] for row in rows])
    summary(f"The first {len(CALLS)} rows", [row[3] for row in rows[: len(CALLS)]])


def timed(tasks: dict[str, str], **names: Any) -> dict[str, float]:
    finished = {name: f"jax.block_until_ready({code}); finish()" for name, code in tasks.items()}
    timings = measure(finished, {**NAMES, **names, "finish": finish}, repeats=7, batch_seconds=0)
    return {name: timing.seconds for name, timing in timings.items()}


def bandwidth() -> None:
    """The bus is a copy between pinned memory and the device, with both already allocated."""
    rows, shares = [], []
    for size in (16, 128, 512):
        x = np.ones(size * MEBIBYTE // 4, np.float32)
        pinned, there = torch.from_numpy(x).pin_memory(), torch.from_numpy(x).cuda()
        up, down = "there.copy_(pinned, non_blocking=True)", "pinned.copy_(there, non_blocking=True)"
        upload = "bridge.to_{}(x, device='cuda', sync='allow')".format
        cases = [
            ("upload to torch", x, upload("torch"), "torch.from_numpy(x).cuda()", up),
            ("upload to CuPy", x, upload("cupy"), "cupy.asarray(x)", up),
            ("upload to JAX", x, upload("jax"), "jax.device_put(x, gpu)", up),
            ("download from torch", there, DOWNLOAD, "x.cpu().numpy()", down),
            ("download from CuPy", cupy.asarray(x), DOWNLOAD, "x.get()", down),
        ]
        for name, source, ours, idiom, bus in cases:
            found = timed({"ours": ours, "idiom": idiom, "bus": bus}, x=source, pinned=pinned, there=there)
            rates = [f"{x.nbytes / found[each] / 1e9:.1f}" for each in ("ours", "idiom", "bus")]
            shares += [found["bus"] / found["ours"]] * name.startswith(("upload to torch", "upload to CuPy"))
            rows.append([name, f"{size} MiB", *rates, f"{found['bus'] / found['ours']:.0%}"])
    table(["Pageable memory", "Size", "Ours, GB/s", "Idiom", "Bus", "Ours over bus"], rows)
    print(f"\nUploads to torch and CuPy: median {statistics.median(shares):.0%} of the bus (the goal is 90%)")


def pinned_upload_to_torch(x: Any) -> Any:
    return torch.from_numpy(x).pin_memory().cuda(non_blocking=True)


def pinned_upload_to_cupy(x: Any) -> Any:
    return cupy.asarray(x, blocking=False)  # which stages through CuPy's own pinned pool


def pinned_download_from_torch(x: Any) -> Any:
    pinned = torch.empty(x.shape, dtype=x.dtype, pin_memory=True)
    return pinned.copy_(x).numpy()


def pinned_download_from_cupy(x: Any) -> Any:
    return x.get(out=cupyx.empty_pinned(x.shape, x.dtype))


def pinning() -> None:
    """Our pinned pool against each framework's. It is worth its code only if it wins by more than a tenth."""
    ratios: dict[str, list[float]] = {"upload": [], "download": []}
    rows, upload = [], "bridge.to_{}(x, device='cuda', sync='allow')".format
    for kibibytes in (4, 256, 4 << 10, 32 << 10, 128 << 10):
        x = np.arange(kibibytes * 256, dtype=np.int32)
        cases = [
            ("upload to torch", x, upload("torch"), pinned_upload_to_torch),
            ("upload to CuPy", x, upload("cupy"), pinned_upload_to_cupy),
            ("download from torch", torch.from_numpy(x).cuda(), DOWNLOAD, pinned_download_from_torch),
            ("download from CuPy", cupy.asarray(x), DOWNLOAD, pinned_download_from_cupy),
        ]
        for name, source, ours, idiom in cases:
            for result in (idiom(source), eval(ours, {**NAMES, "x": source})):
                np.testing.assert_array_equal(bridge.to_numpy(result, sync="allow"), x)
            found = timed({"ours": ours, "idiom": "idiom(x)"}, x=source, idiom=idiom)
            ratio = found["ours"] / found["idiom"]
            ratios[name.split()[0]].append(ratio)
            rows.append([name, f"{kibibytes} KiB", *(f"{each * 1e6:.0f}" for each in found.values()), f"{ratio:.2f}x"])
    table(["Until it has arrived", "Size", "Our pool, us", "The framework's, us", "Ratio"], rows)
    print("\nThe frameworks' downloads stay in pinned memory, and ours end in ordinary memory.")
    for direction, found in ratios.items():
        mean = statistics.geometric_mean(found)
        verdict = "wins" if mean < 0.9 else "ties" if mean < 1.1 else "loses"
        print(f"Our pinned pool, {direction}s: {mean:.2f}x the time of the frameworks' own, so it {verdict}")


def trees() -> None:
    idioms = {
        "torch": (in_torch, "[leaf.cpu().numpy() for leaf in x]"),
        "CuPy": (in_cupy, "[leaf.get() for leaf in x]"),
        "JAX": (in_jax, "jax.device_get(x)"),
    }
    rows, ours = [], "bridge.convert_tree(x, 'numpy', writable=False, sync='allow')"
    for name, (make, idiom) in idioms.items():
        found = on_fresh_inputs([ours, idiom], lambda _, make=make: [*map(make, range(200))], 3, NAMES, settle=finish)
        times = [f"{found[code] * 1e3:.2f}" for code in (ours, idiom)]
        rows.append([name, *times, f"{found[ours] / found[idiom]:.2f}x", f"`{idiom}`"])
    table(["200 leaves from", "Ours, ms", "Idiom, ms", "Ratio", "Idiom"], rows)
    print(f"\nA tree from torch: {rows[0][3]} the loop's time (the goal is 0.50x)")


def prefetch() -> None:
    """The step is a queued copy about as long as a batch's upload, so that it needs no kernel."""
    batches = [np.ones((64, 3, 224, 224), np.float32) for _ in range(4)] * 4
    pinned, there = torch.from_numpy(batches[0]).pin_memory(), torch.from_numpy(batches[0]).cuda()

    def train(loader: Any) -> None:
        for batch in loader:
            there.copy_(batch)
            pinned.copy_(there, non_blocking=True)

    loops = {
        "`prefetch`": "train(bridge.prefetch(x, 'torch', device='cuda'))",
        "`.cuda()`": "train(torch.from_numpy(b).cuda() for b in x)",
        "pinned, non-blocking": "train(torch.from_numpy(b).pin_memory().cuda(non_blocking=True) for b in x)",
    }
    found = timed(loops, x=batches, train=train)
    table(["16 batches of 37 MiB", "ms"], [[name, f"{seconds * 1e3:.0f}"] for name, seconds in found.items()])
    ours, *others = found.values()
    print(f"\nA loop with prefetch: {ours / min(others):.2f}x the best other loop's time")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (overhead, bandwidth, pinning, trees, prefetch)}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
