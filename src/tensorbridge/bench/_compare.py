"""What changed between two runs."""

from __future__ import annotations

from typing import Any, NamedTuple

from .._core._errors import InvalidArgumentError
from .._core._text import format_bytes, format_seconds
from ._records import Measurement, Records

# Two runs differ by more than the repeats within one do, so the spread alone would cry wolf.
_LEAST_RATIO = 1.15
_SPREADS = 3


class Change(NamedTuple):
    """`verdict` is "slower", "faster", "broken", "fixed", "changed", "added", "removed" or "same"."""

    label: str
    verdict: str
    before: str
    after: str
    ratio: float | None

    @property
    def is_change(self) -> bool:
        """Whether both runs have the row, and it differs beyond the noise."""
        return self.verdict not in ("same", "added", "removed")

    @property
    def is_regression(self) -> bool:
        """Whether the row became slower, or stopped being right."""
        return self.verdict in ("slower", "broken")


def _rows(results: Records) -> dict[tuple[Any, ...], tuple[str, Any]]:
    rows: dict[tuple[Any, ...], tuple[str, Any]] = {}
    for row in results.measurements:
        label = " ".join((f"{row.source}:{row.target}", format_bytes(row.size), *row.case[3:], row.strategy))
        rows[(*row.case, row.strategy)] = (label, row)
    for timed in results.sync:
        label = f"{timed.backend} {timed.device} {timed.side}x{timed.side} {timed.work}"
        rows[label,] = (label, timed)
    return rows


def _summary(row: Any) -> str:
    if row is None or row.seconds is None:
        return "" if row is None else row.status
    sharing = (" shared" if row.shared else " copied") if isinstance(row, Measurement) else ""
    return f"{format_seconds(row.seconds)} ± {format_seconds(row.spread)}{sharing}"


def _verdict(before: Any, after: Any) -> str:
    if before is None or after is None:
        return "added" if before is None else "removed"
    if before.seconds is None or after.seconds is None:
        if before.status == after.status:
            return "same"
        return "broken" if before.status == "ok" else "fixed" if after.status == "ok" else "changed"
    low, high = sorted((before.seconds, after.seconds))
    if high > low * _LEAST_RATIO and high - low > _SPREADS * (before.spread + after.spread):
        return "slower" if after.seconds > before.seconds else "faster"
    return "same" if getattr(before, "shared", None) == getattr(after, "shared", None) else "changed"


def compare(before: Records, after: Records) -> list[Change]:
    """One `Change` for each row. A time has changed if it moved by over 15% and by over three spreads.

    Rows are compared only if their case and job are the same. The others are "added" or "removed".
    """
    old, new = _rows(before), _rows(after)
    if not old.keys() & new.keys():
        first, second = (next((label for label, _ in rows.values()), "nothing") for rows in (old, new))
        raise InvalidArgumentError(
            f"the two runs have no case in common: one starts with {first}, and the other with {second}. "
            "Run both with the same flags, sample and options."
        )
    changes = []
    for key, (label, _) in (old | new).items():
        a, b = (rows[key][1] if key in rows else None for rows in (old, new))
        ratio = b.seconds / a.seconds if a and b and a.seconds and b.seconds else None
        changes.append(Change(label, _verdict(a, b), _summary(a), _summary(b), ratio))
    return changes
