"""Results in the terminal."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from .._core._text import format_bytes, format_seconds, printable
from ._compare import Change
from ._extras import require
from ._records import Measurement, Progress, Records

_PURPOSE = "showing benchmark results"
_STYLES = {"wrong": "red", "aborted": "red", "hung": "red", "refused": "dim"}


def _console(**options: Any) -> Any:
    # With markup off, users' text stays text.
    console = require("rich.console", _PURPOSE).Console(markup=False, emoji=False, highlight=False, **options)
    if not console.is_terminal:
        console.width = max(console.width, 140)
    return console


def _table(columns: Sequence[str], rows: Iterable[tuple[Sequence[str], str | None]]) -> Any:
    table = require("rich.table", _PURPOSE).Table(box=None, pad_edge=False)
    for column in columns:
        numeric = column in ("time", "spread", "GB/s", "memcpy", "peak", "ratio")
        table.add_column(column, justify="right" if numeric else "left", no_wrap=numeric, overflow="fold")
    for cells, style in rows:
        table.add_row(*map(printable, cells), style=style)
    return table


@contextlib.contextmanager
def progress_bar() -> Iterator[Progress]:
    progress = require("rich.progress", _PURPOSE)
    console = _console(stderr=True)
    columns = (progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn())
    label = progress.TextColumn("{task.description}", markup=False)
    # Redrawn only between cases: a refreshing thread would take time from what is being measured.
    with progress.Progress(
        *columns, label, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("")
        yield lambda done, total, text: bar.update(task, completed=done, total=total, description=text, refresh=True)


def _cells(row: Measurement, best: bool) -> list[str]:
    if row.seconds is None or row.spread is None or row.memcpy_seconds is None:
        detail = row.detail[:70] if row.status == "refused" else row.detail  # an error's remedy is for other callers
        return [row.strategy, row.status, "", "", "", "", "", detail]
    copied = not row.shared
    return [
        row.strategy,
        "right, " + ("copied" if copied else "shared"),
        format_seconds(row.seconds),
        f"±{row.spread / row.seconds:.0%}",
        f"{row.nbytes / row.seconds / 1e9:.1f}" if copied else "",
        f"{row.nbytes / row.memcpy_seconds / 1e9:.1f}" if copied else "",
        "" if row.peak_bytes is None else format_bytes(row.peak_bytes),
        "; ".join(filter(None, (f"best {'copy' if copied else 'share'}" if best else "", row.detail))),
    ]


def show_results(results: Records) -> None:
    console, best = _console(), set(results.best())
    for (source, target, size, *rest), rows in results.by_case().items():
        console.print(printable(f"{source} -> {target}, {format_bytes(size)}, {', '.join(rest)}"), style="bold")
        columns = ("strategy", "result", "time", "spread", "GB/s", "memcpy", "peak", "")
        styled = ((_cells(row, row in best), "green" if row in best else _STYLES.get(row.status)) for row in rows)
        console.print(_table(columns, styled))
        console.print()
    if results.sync:
        lines = [
            ([t.backend, t.device, t.work, format_seconds(t.seconds), f"±{format_seconds(t.spread)}"], None)
            for t in results.sync
        ]
        console.print(_table(("backend", "device", "work", "time", "spread"), lines))
    for note in results.notes + (["Interrupted: these are the cases that had finished."] * results.interrupted):
        console.print(printable(note))


def show_changes(changes: list[Change], before: Records, after: Records) -> None:
    console = _console()
    for name in sorted((before.environment.keys() | after.environment.keys()) - {"date"}):
        old, new = (results.environment.get(name, "absent") for results in (before, after))
        if old != new:
            console.print(printable(f"{name} differs: {old} -> {new}"))
    flagged = [change for change in changes if change.is_change]
    if flagged:
        rows = (
            (
                [c.label, c.verdict, c.before, c.after, "" if c.ratio is None else f"{c.ratio:.2f}x"],
                "red" if c.is_regression else None,
            )
            for c in flagged
        )
        console.print(_table(("case", "change", "before", "after", "ratio"), rows))
    for verdict, run in (("removed", "first"), ("added", "second")):
        if alone := [([c.label, c.before or c.after], None) for c in changes if c.verdict == verdict]:
            console.print(_table((f"only in the {run} run", "result"), alone))
    compared = sum(change.verdict not in ("added", "removed") for change in changes)
    console.print(f"{len(flagged)} of {compared} rows changed beyond the noise.")
    if compared < len(changes):
        console.print(f"Rows that only one run has, and that were not compared: {len(changes) - compared}.")
