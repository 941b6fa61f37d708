"""What a benchmark found, and the files it is kept in."""

from __future__ import annotations

import csv
import dataclasses
import io
from dataclasses import dataclass
from typing import Any

from .._core import _stored
from ._plots import plot_pairs, plot_sizes
from ._records import Measurement, Records, SyncMeasurement
from ._tables import show_results

_FORMAT_VERSION = 2
_ADDED_IN_2 = ("shape", "sample", "options")
_STATUSES = ("ok", "wrong", "refused", "aborted", "hung")


def _as_text(value: Any) -> Any:
    """A spreadsheet would run a cell that starts like a formula."""
    is_formula = isinstance(value, str) and (value.lstrip()[:1] in tuple("=+-@") or value[:1] in tuple("\t\r"))
    return f"'{value}" if is_formula else value


@dataclass
class Results(Records):
    """The rows of `run` or `run_sync`, with the machine they were measured on."""

    def show(self) -> None:
        """Print the tables."""
        show_results(self)

    def plot_sizes(self, path: _stored.PathLike) -> None:
        """Draw time against size, one panel for each pair."""
        plot_sizes(self, path)

    def plot_pairs(self, path: _stored.PathLike) -> None:
        """Draw our time over the best other strategy's, pair by pair."""
        plot_pairs(self, path)

    def save(self, path: _stored.PathLike) -> None:
        """Write the JSON that `load` reads."""
        _stored.write(path, _stored.dump("bench", _FORMAT_VERSION, dataclasses.asdict(self)))

    def save_csv(self, path: _stored.PathLike) -> None:
        """Write the rows for a spreadsheet."""
        rows: list[Any] = self.measurements or self.sync
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(column.name for column in dataclasses.fields(rows[0] if rows else Measurement))
        writer.writerows(map(_as_text, dataclasses.astuple(row)) for row in rows)
        _stored.write(path, text.getvalue())

    @classmethod
    def load(cls, path: _stored.PathLike) -> Results:
        """Read what `save` wrote, in this release or an earlier one."""
        document = _stored.read(path, "bench", _FORMAT_VERSION)
        absent = _ADDED_IN_2 if document["version"] == 1 else ()
        measurements = _stored.records(path, document, "measurements", Measurement, without=absent)
        for n, row in enumerate(measurements):
            timed = bool(row.seconds and row.memcpy_seconds) and row.spread is not None
            if row.status not in _STATUSES or (row.status == "ok") != timed:
                raise _stored.damaged(path, f"measurements[{n}] has status {row.status!r} and seconds {row.seconds!r}")
        return cls(
            {name: str(value) for name, value in _stored.field(path, document, "environment", dict).items()},
            measurements,
            _stored.records(path, document, "sync", SyncMeasurement),
            [str(note) for note in _stored.field(path, document, "notes", list)],
            _stored.field(path, document, "interrupted", bool),
        )
