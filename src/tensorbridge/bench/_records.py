"""What a benchmark run holds, apart from the ways to show and store it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Progress = Callable[[int, int, str], object]


class Case(NamedTuple):
    """One input, with where it goes and how. `Measurement` describes the fields."""

    source: str
    target: str
    size: int
    dtype: str
    layout: str  # an array's, or the name of another kind of input
    device: str
    shape: str = ""
    sample: str = ""
    options: str = ""


@dataclass(frozen=True)
class Measurement:
    """One strategy on one case. Only a strategy whose status is "ok" is timed.

    Attributes:
        shape: The shape that was asked for, or a lone sample's, as in "32x3x224x224".
        sample: A fingerprint of the sample's structure, dtypes, shapes and strides. Its values do not count.
        options: The options of `convert`, as they are written in a call.
    """

    source: str
    target: str
    size: int  # the input's bytes, as asked for; `nbytes` is what the result came to
    dtype: str
    layout: str
    device: str
    strategy: str
    status: str
    nbytes: int
    detail: str = ""
    code: str = ""
    shared: bool | None = None
    peak_bytes: int | None = None
    seconds: float | None = None
    spread: float | None = None
    memcpy_seconds: float | None = None  # for the same bytes into new memory, in the same turns
    shape: str = ""
    sample: str = ""
    options: str = ""

    @property
    def job(self) -> str:
        """The shape, sample and options in words. It is empty if the run was given none of them."""
        return ", ".join(filter(None, (self.shape, self.sample and f"#{self.sample}", self.options)))

    @property
    def case(self) -> tuple[Any, ...]:
        """What the strategies that compete have in common: the first six fields, and then any `job`."""
        fields = (self.source, self.target, self.size, self.dtype, self.layout, self.device)
        return (*fields, self.job) if self.job else fields


@dataclass(frozen=True)
class SyncMeasurement:
    """One row of `run_sync`: the seconds that `work` takes on matrices of `side` x `side`."""

    backend: str
    device: str
    side: int
    work: str
    seconds: float
    spread: float


@dataclass
class Records:
    environment: dict[str, str]
    measurements: list[Measurement] = field(default_factory=list)
    sync: list[SyncMeasurement] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    interrupted: bool = False

    def by_case(self) -> dict[tuple[Any, ...], list[Measurement]]:
        cases: dict[tuple[Any, ...], list[Measurement]] = {}
        for row in self.measurements:
            cases.setdefault(row.case, []).append(row)
        return cases

    def best(self) -> list[Measurement]:
        """For each case, the fastest correct strategy that shares, and the fastest that copies."""
        winners = []
        for rows in self.by_case().values():
            for shared in (True, False):
                rivals = [row for row in rows if row.status == "ok" and row.shared is shared]
                winners += sorted(rivals, key=lambda row: row.seconds or 0.0)[:1]
        return winners
