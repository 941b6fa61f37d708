"""Results as pictures."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._core import _stored
from .._core._errors import InvalidArgumentError
from .._core._text import format_bytes, printable
from ._extras import require
from ._records import Measurement, Records


def require_plotting() -> Any:
    return require("matplotlib.figure", "plotting").Figure


def _label(text: str) -> str:
    """Matplotlib reads dollar signs as mathematics, and hides a label that starts with an underscore."""
    return " " * text.startswith("_") + printable(text).replace("$", r"\$")


def _timed(results: Records) -> list[Measurement]:
    rows = [row for row in results.measurements if row.status == "ok"]
    if not rows:
        raise InvalidArgumentError("there is nothing to plot: no strategy was timed. See the table for why.")
    return rows


def _variant(row: Measurement) -> str:
    """What sets a case apart, other than its pair and its size."""
    return _label(", ".join(filter(None, (row.dtype, row.layout, row.device, row.sample, row.options))))


def plot_sizes(results: Records, path: _stored.PathLike) -> None:
    rows = _timed(results)
    variants = {_variant(row) for row in rows}
    panels: dict[str, list[Measurement]] = {}
    for row in rows:
        variant = f"\n{_variant(row)}" if len(variants) > 1 else ""
        panels.setdefault(_label(f"{row.source} → {row.target}") + variant, []).append(row)
    strategies = list(dict.fromkeys(row.strategy for row in rows))
    columns = min(3, len(panels))
    lines = math.ceil(len(panels) / columns)
    figure = require_plotting()(figsize=(max(6.5, 3.6 * columns), 2.5 * lines + 0.8), layout="constrained")
    grid = list(figure.subplots(lines, columns, sharey=True, squeeze=False).flat)
    legend = {}
    for axes, (title, panel) in zip(grid, panels.items(), strict=False):
        for n, strategy in enumerate(strategies):
            points = sorted((row.size, (row.seconds or 0) * 1e6) for row in panel if row.strategy == strategy)
            if points:
                style = {"linewidth": 2.4} if strategy.startswith("bridge-") else {"linewidth": 1.1, "linestyle": "--"}
                (legend[_label(strategy)],) = axes.loglog(*zip(*points, strict=True), f"C{n}", marker=".", **style)
        sizes = sorted({row.size for row in panel})
        shown = sizes[:: math.ceil(len(sizes) / 4)]
        axes.set_xticks(shown, [format_bytes(size).replace(".0", "") for size in shown])
        axes.minorticks_off()
        axes.set_title(title, fontsize=10)
        axes.grid(alpha=0.25)
    for axes in grid[len(panels) :]:
        axes.set_visible(False)
    figure.supylabel("microseconds for one conversion")
    figure.legend(
        legend.values(),
        legend,
        loc="outside upper center",
        ncols=min(6, len(legend), 2 * columns + 1),
        frameon=False,
    )
    figure.savefig(_stored.check_writable(path), dpi=100)


def _ratios(results: Records, shared: bool) -> dict[tuple[str, str], float]:
    """For each pair, the geometric mean of our time over the best other strategy's with the same outcome."""
    logs: dict[tuple[str, str], list[float]] = {}
    for case, rows in results.by_case().items():
        alike = [
            (row.strategy.startswith("bridge-"), row.seconds) for row in rows if row.shared is shared and row.seconds
        ]
        ours, theirs = ([seconds for is_ours, seconds in alike if is_ours is side] for side in (True, False))
        if ours and theirs:
            logs.setdefault(case[:2], []).append(math.log(min(ours) / min(theirs)))
    return {pair: math.exp(sum(values) / len(values)) for pair, values in logs.items()}


def plot_pairs(results: Records, path: _stored.PathLike) -> None:
    rows = _timed(results)
    names = list(dict.fromkeys(name for row in rows for name in (row.source, row.target)))
    figure = require_plotting()(figsize=(3 + 1.7 * len(names), 1.4 + 0.7 * len(names)), layout="constrained")
    for axes, shared in zip(figure.subplots(1, 2), (True, False), strict=True):
        grid = np.full((len(names), len(names)), np.nan)
        for (source, target), ratio in _ratios(results, shared).items():
            line, column = names.index(source), names.index(target)
            grid[line, column] = math.log2(ratio)
            color = "white" if abs(math.log2(ratio)) > 2 else "black"
            axes.text(column, line, f"{ratio:.2f}x", ha="center", va="center", color=color)
        axes.imshow(grid, cmap="RdBu_r", vmin=-3.5, vmax=3.5, aspect="auto")
        axes.set_xticks(range(len(names)), map(_label, names))
        axes.set_yticks(range(len(names)), map(_label, names))
        axes.set(title="sharing" if shared else "copying", xlabel="to", ylabel="from")
    figure.suptitle(
        "tensorbridge's time over the best other strategy's (blue is faster; blank has no rival)", fontsize=10
    )
    figure.savefig(_stored.check_writable(path), dpi=100)
