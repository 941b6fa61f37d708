"""Tables and columns against their own library's `to_numpy`: time, peak memory and growth.

Pass a number of rows to run it at another size than a million.
"""

from __future__ import annotations

import math
import sys
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
from figures import summary, table

import tensorbridge as bridge
from tensorbridge.bench import measure

OURS = "bridge.to_numpy(x)"
SMALL_ROWS = 100
POOLS: list[Any] = []  # a pool must outlive every buffer that it gave
NUMBERS = ("float64", "int64", "float32", "int32")
WITH_BOOLEANS = ("float64", "int64", "float32", "bool")
# How to make a table of a dict of arrays, and the library's own way to NumPy.
LIBRARIES: dict[str, tuple[Callable[[Any], Any], str]] = {
    "pandas": (pd.DataFrame, "x.to_numpy()"),
    "pandas, nullable": (lambda columns: pd.DataFrame({k: pd.array(v) for k, v in columns.items()}), "x.to_numpy()"),
    "polars": (pl.DataFrame, "x.to_numpy()"),
    "Arrow": (pa.table, "np.asarray(x)"),
}


def columns(rows: int, count: int, dtypes: tuple[str, ...]) -> dict[str, np.ndarray]:
    return {f"c{n}": ((np.arange(rows) + n) % 1000).astype(dtypes[n % len(dtypes)]) for n in range(count)}


def tables(rows: int) -> Iterator[tuple[str, Any, str]]:
    for library, (make, own) in LIBRARIES.items():
        for name, dtypes in {"floats": NUMBERS[:1], "mixed": NUMBERS, "mixed with booleans": WITH_BOOLEANS}.items():
            yield f"{library}, {name}", make(columns(rows, 8, dtypes)), own


def single_columns(rows: int) -> Iterator[tuple[str, Any, str]]:
    values, vectors = np.arange(rows, dtype=np.float64), np.ones((rows, 16), np.float32)
    yield "pandas Series", pd.Series(values), "x.to_numpy()"
    yield "pandas Series, nullable", pd.Series(values, dtype="Float64"), "x.to_numpy()"
    yield "pandas Series, categorical", pd.Series(values % 7, dtype="category"), "x.to_numpy()"
    yield "pandas Series of arrays", pd.Series(list(vectors)), "np.stack(x.to_numpy())"
    yield "polars Series", pl.Series(values), "x.to_numpy()"
    yield "polars Array column", pl.Series(vectors), "x.to_numpy()"
    yield "polars List column", pl.Series(vectors).arr.to_list(), "x.list.to_array(16).to_numpy()"
    yield "Arrow array", pa.array(values), "x.to_numpy()"
    yield "Arrow booleans", pa.array(values % 2 == 0), "x.to_numpy(zero_copy_only=False)"
    lists = pa.FixedSizeListArray.from_arrays(vectors.ravel(), 16)
    for name, column in [("fixed-size lists", lists), ("lists", lists.cast(pa.list_(pa.float32())))]:
        yield f"Arrow {name}", column, "x.flatten().to_numpy().reshape(-1, 16)"


def race(x: Any, own: str) -> tuple[float, float]:
    names = {"x": x, "np": np, "bridge": bridge}
    if not np.array_equal(eval(OURS, names), eval(own, names)):
        raise AssertionError(f"{OURS} differs from {own}")
    timings = measure({code: code for code in (OURS, own)}, names, repeats=7)
    return timings[OURS].seconds, timings[own].seconds


def peak_over_result(x: Any) -> str:
    """tracemalloc sees NumPy's memory, and Arrow's pool keeps its own peak. Neither sees polars' own."""
    default = pa.default_memory_pool()
    pool = pa.proxy_memory_pool(default)
    POOLS.append(pool)
    pa.set_memory_pool(pool)
    tracemalloc.start()
    try:
        result = bridge.to_numpy(x)
        peak = tracemalloc.get_traced_memory()[1] + pool.max_memory()
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(default)
    return "shared" if bridge.explain(x, "numpy").shares else f"{peak / result.nbytes:.2f}"


def small() -> None:
    rows = []
    for name, x, own in (*tables(SMALL_ROWS), *single_columns(SMALL_ROWS)):
        ours, theirs = race(x, own)
        meets = ours < 5 * theirs or ours < 10e-6
        rows.append(
            [name, f"{ours * 1e6:.1f}", f"{theirs * 1e6:.1f}", f"{ours / theirs:.2f}", "yes" if meets else "NO"]
        )
    table([f"{SMALL_ROWS} rows", "Ours, us", "Its own, us", "Ratio", "Under 5x or 10 us"], rows)


def large(count: int) -> None:
    rows, ratios = [], []
    for name, x, own in (*tables(count), *single_columns(count)):
        ours, theirs = race(x, own)
        ratios += [ours / theirs] if "mixed" in name else []
        rows.append([name, f"{ours * 1e3:.3f}", f"{theirs * 1e3:.3f}", f"{ours / theirs:.2f}", peak_over_result(x)])
    table([f"{count:,} rows", "Ours, ms", "Its own, ms", "Ratio", "Peak memory / result"], rows)
    summary("Mixed tables", ratios)


def seconds(x: Any) -> float:
    return measure({"ours": lambda: bridge.to_numpy(x)}, repeats=7)["ours"].seconds


def growth(count: int) -> None:
    rows = []
    for library, (make, _) in LIBRARIES.items():
        shapes = [(count // 2, 8), (5 * count, 8), (count // 100, 400), (count // 100, 4000)]
        short, long, narrow, wide = (seconds(make(columns(*shape, WITH_BOOLEANS))) for shape in shapes)
        rows.append([library, f"{long / short:.1f}", f"{wide / narrow:.1f}"])
    table(["Time grows by", "Ten times the rows", "Ten times the columns"], rows)


def lists(count: int) -> None:
    rows = []
    for dtype in ("float64", "float32", "int64"):
        finite = [np.ones(count, dtype), np.ones(count)]
        infinite = [finite[0], np.append(finite[1][1:], -math.inf)]
        timings = measure({"finite": lambda x=finite: bridge.to_numpy(x), "inf": lambda x=infinite: bridge.to_numpy(x)})
        rows.append([dtype, f"{timings['inf'].seconds / timings['finite'].seconds:.2f}"])
    table(["A list of two arrays: float64, and", "With -inf / finite"], rows)


if __name__ == "__main__":
    size = int(sys.argv[1]) if len(sys.argv) > 1 else 10**6
    small()
    large(size)
    growth(size)
    lists(size)
