"""Copies into C order, against the fastest public idiom and against memcpy.

Usage: python benchmarks/copying.py [large] [small] [shapes] [permutations] [scaling] [into]
"""

from __future__ import annotations

import itertools
import statistics
import sys
import warnings
from typing import Any

import numpy as np
from common import AS_NUMPY, FRAMEWORKS, REPEATS, bridge, measure, race, rest, torch
from figures import summary, table

from tensorbridge.bench import make_input, peak_memory

# Name: layout, the source's dtype, the result's dtype.
WORK = {
    "dense": ("dense", "float32", "float32"),
    "transposed": ("transposed", "float32", "float32"),
    "channel flip": ("channel-flip", "uint8", "uint8"),
    "NHWC to NCHW": ("nhwc-to-nchw", "uint8", "uint8"),
    "NHWC to float16 NCHW": ("nhwc-to-nchw", "uint8", "float16"),
    "NCHW to NHWC": ("nchw-to-nhwc", "uint8", "uint8"),
    "byte swap": ("byte-swapped", "float32", "float32"),
    "cast with a stride": ("stepped", "uint8", "float32"),
}
# Other shapes and item sizes: base shape, dtype, view.
SHAPES = {
    "8191 x 8209 uint8, transposed": ((8191, 8209), "u1", lambda a: a.T),
    "5791 x 5801 float16, transposed": ((5791, 5801), "f2", lambda a: a.T),
    "100003 x 83 float64, transposed": ((100_003, 83), "f8", lambda a: a.T),
    "2039 x 2053 complex128, transposed": ((2039, 2053), "c16", lambda a: a.T),
    "4099 x 4091 float32, rotated": ((4099, 4091), "f4", np.rot90),
    "61 x 67 x 59 x 71 float32, axes 3102": ((61, 67, 59, 71), "f4", lambda a: a.transpose(3, 1, 0, 2)),
    "NHWC to NCHW, 67 channels of float32": ((79, 57, 55, 67), "f4", lambda a: a.transpose(0, 3, 1, 2)),
    "NCHW to NHWC, 13 channels of uint8": ((21, 13, 499, 501), "u1", lambda a: a.transpose(0, 2, 3, 1)),
    "RGBA to BGR, uint16": ((11, 1009, 1013, 4), "u2", lambda a: a[..., 2::-1]),
    "4703 x 4751 RGB uint8, transposed": ((4703, 4751, 3), "u1", lambda a: a.transpose(1, 0, 2)),
    "attention heads, float16": ((61, 509, 17, 64), "f2", lambda a: a.transpose(0, 2, 1, 3)),
    "67108859 uint8, reversed": ((67_108_859,), "u1", lambda a: a[::-1]),
}
ITEM_TYPES = ("u1", "f2", "f4", "f8", "c16")
PERMUTATIONS = 40


def idioms(source: str, target: str, dtype: str, casts: bool) -> list[str]:
    view = AS_NUMPY[source]
    by_numpy = [f"{view}.astype(np.{dtype}, order='C')"] + [f"{view}.copy()"] * (not casts)
    tensor = "x" if source == "torch" else f"torch.from_numpy({view})"
    by_torch = [f"{tensor}.to(torch.{dtype}, copy=True, memory_format=torch.contiguous_format)", f"{tensor}.clone()"]
    dense = f"np.ascontiguousarray({view}, np.{dtype})"
    return {
        "numpy": by_numpy + [f"{code}.numpy()" for code in by_torch] + ["x.numpy()"] * (source == "tensorflow"),
        "torch": [f"torch.from_numpy({code})" for code in by_numpy] + by_torch,
        "jax": [f"jnp.array({view}, '{dtype}')", f"jnp.asarray({view}, '{dtype}')", f"jnp.array({dense})"],
        "tensorflow": [f"tf.constant({view}, '{dtype}')", f"tf.constant({dense})", f"tf.convert_to_tensor({dense})"],
    }[target]


def copy_race(x: Any, values: np.ndarray, source: str, target: str, dtype: str, **more: Any) -> Any:
    casts = dtype != bridge.to_numpy(x).dtype
    options = f", dtype='{dtype}'" * casts + ", order='C'" * (not values.flags.c_contiguous)
    ours = f"bridge.to_{target}(x, copy=True{options})"
    expected = values.astype(dtype)
    return race(ours, idioms(source, target, dtype, casts), x, target, expected, shares=False, **more)


def make(work: str, source: str, nbytes: int) -> tuple[Any, np.ndarray, str]:
    layout, before, after = WORK[work]
    return *make_input(source, nbytes * np.dtype(before).itemsize // np.dtype(after).itemsize, before, layout), after


def memcpy(nbytes: int) -> dict[str, Any]:
    also = {"new": "block.copy()", "mapped": "np.copyto(mapped, block)"}
    return {"also": also, "block": np.ones(nbytes, np.uint8), "mapped": np.ones(nbytes, np.uint8)}


def large() -> None:
    rows, ratios, by_new, by_mapped = [], [], [], []
    for work in WORK:
        x, values, dtype = make(work, "numpy", 64 << 20)
        cells = []
        for target in FRAMEWORKS:
            mine, theirs, _, seconds = copy_race(x, values, "numpy", target, dtype, **memcpy(64 << 20))
            ratios.append(mine / theirs)
            by_new.append(mine / seconds["new"])
            by_mapped.append(mine / seconds["mapped"])
            cells.append(f"{mine * 1e3:.1f} / {theirs * 1e3:.1f} = {ratios[-1]:.2f}")
        rows.append([work, *cells, f"{max(by_new[-4:]):.2f}", f"{max(by_mapped[-4:]):.2f}"])
    table(
        ["64 MiB; ours / idiom, ms", *(f"to {name}" for name in FRAMEWORKS), "Over memcpy", "Over mapped memcpy"], rows
    )
    summary("Large copies", ratios)
    summary("Over memcpy", by_new)
    summary("Over mapped memcpy", by_mapped)
    others = []
    for source, target in itertools.product(FRAMEWORKS[1:], FRAMEWORKS):
        if source != target:
            x, values, dtype = make("dense", source, 64 << 20)
            mine, theirs, *_ = copy_race(x, values, source, target, dtype)
            others.append(mine / theirs)
    summary("Dense, from the other three frameworks", others)


def small() -> None:
    sizes = {"1 KiB": 1 << 10, "16 KiB": 1 << 14, "256 KiB": 1 << 18, "1 MiB": 1 << 20, "1 MiB, no rest": 1 << 20}
    rows, ratios = [], []
    for work in WORK:
        sources = FRAMEWORKS if work == "dense" else ["numpy"]
        pairs = [pair for pair in itertools.product(sources, FRAMEWORKS) if pair[0] != pair[1] or pair[0] == "numpy"]
        cells = []
        for column, nbytes in sizes.items():
            found, rests = [], "no rest" not in column
            for source, target in pairs:
                x, values, dtype = make(work, source, nbytes)
                mine, theirs, *_ = copy_race(x, values, source, target, dtype, rests=rests)
                found.append(mine / theirs)
            ratios += found * rests
            cells.append(f"{min(found):.2f} to {max(found):.2f}")
        rows.append([work, *cells])
    table(["Ratio, best to worst pair", *sizes], rows)
    summary("Small and middling copies", ratios)


def shapes() -> None:
    rows = []
    for name, (shape, dtype, view) in SHAPES.items():
        x = view(np.random.default_rng(0).integers(0, 100, shape, np.uint8).astype(dtype))
        mine, theirs, _, seconds = copy_race(x, x, "numpy", "numpy", x.dtype.name, **memcpy(x.nbytes))
        rows.append(
            [name, f"{mine * 1e3:.1f}", *(f"{mine / each:.2f}" for each in (theirs, seconds["new"], seconds["mapped"]))]
        )
    table(["About 64 MiB, to NumPy", "ms", "Over the idiom", "Over memcpy", "Over mapped memcpy"], rows)


def permuted(seed: int, nbytes: int) -> np.ndarray:
    """Two to five axes of random lengths, in a random order, a few of them reversed."""
    rng = np.random.default_rng(seed)
    dtype = np.dtype(ITEM_TYPES[seed % len(ITEM_TYPES)])
    items = nbytes // dtype.itemsize
    shape = np.maximum(2, items ** rng.dirichlet(np.full(rng.integers(2, 6), 1.5))).astype(int)
    shape[shape.argmax()] = shape.max() * items // shape.prod()
    block = rng.integers(0, 100, shape, np.uint8).astype(dtype)
    steps = rng.choice([1, -1], len(shape), p=[0.85, 0.15])
    return block[tuple(slice(None, None, step) for step in steps)].transpose(rng.permutation(len(shape)))


def permutations() -> None:
    sizes = {"1 KiB": 1 << 10, "16 KiB": 1 << 14, "256 KiB": 1 << 18, "4 MiB": 4 << 20, "64 MiB": 64 << 20}
    rows = []
    for label, nbytes in sizes.items():
        by_idiom, by_memcpy = [], []
        for seed in range(PERMUTATIONS):
            x = permuted(seed, nbytes)
            mine, theirs, _, seconds = copy_race(x, x, "numpy", "numpy", x.dtype.name, **memcpy(x.nbytes))
            by_idiom.append(mine / theirs)
            by_memcpy.append(mine / seconds["new"])
        cells = (f"{statistics.geometric_mean(each):.2f}, {max(each):.2f}" for each in (by_idiom, by_memcpy))
        rows.append([label, *cells])
    table([f"{PERMUTATIONS} arrays; geometric mean, worst", "Over the idiom", "Over memcpy"], rows)


def scaling() -> None:
    rows = []
    for work in WORK:
        tasks, peaks = {}, []
        for nbytes in (64 << 20, 640 << 20):
            x, values, dtype = make(work, "numpy", nbytes)
            tasks[nbytes] = lambda x=x, dtype=dtype: bridge.to_jax(x, copy=True, dtype=dtype)
            tasks[nbytes]()
            peaks.append(f"{peak_memory(tasks[nbytes]) / (values.size * np.dtype(dtype).itemsize):.3f}")
        once, tenfold = measure({str(nbytes): task for nbytes, task in tasks.items()}, repeats=5).values()
        rows.append([work, f"{tenfold.seconds / once.seconds:.1f}", *peaks])
    table(["To JAX", "Time, 640 over 64 MiB", "Peak over result, 64 MiB", "640 MiB"], rows)


def into() -> None:
    """`copy_into` a tensor that exists, against converting and then assigning, with and without our checks."""
    rows = []
    work = {name: each for name, each in WORK.items() if name != "dense"} | {
        "float64 to float32": ("dense", "float64", "float32")
    }
    for name, (layout, before, after) in work.items():
        x, values = make_input(
            "numpy", (64 << 20) * np.dtype(before).itemsize // np.dtype(after).itemsize, before, layout
        )
        out = torch.zeros(values.shape, dtype=getattr(torch, after))
        tasks = {
            "ours": "bridge.copy_into(out, x)",
            "converted": f"out[...] = bridge.to_torch(x, dtype='{after}', order='C')",
            "as it is": "out[...] = bridge.to_torch(x)",
        }
        with bridge.policy(lossy="allow"):
            bridge.copy_into(out, x)
            assert np.array_equal(out.numpy(), values.astype(after))
            timings = measure(tasks, {"bridge": bridge, "out": out, "x": x}, repeats=REPEATS, before=rest)
            peak = peak_memory(lambda out=out, x=x: bridge.copy_into(out, x)) / out.nbytes
        mine, *theirs = (timing.seconds for timing in timings.values())
        rows.append([name, f"{mine * 1e3:.1f}", *(f"{mine / each:.2f}" for each in theirs), f"{peak:.3f}"])
    table(
        [
            "Into 64 MiB",
            "ms",
            "Over convert with options, then assign",
            "Over `out[...] = to_torch(x)`",
            "Extra memory",
        ],
        rows,
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parts = {part.__name__: part for part in (large, small, shapes, permutations, scaling, into)}
    for name in sys.argv[1:] or parts:
        parts[name]()
