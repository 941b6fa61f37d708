"""Compares `watch` and its prediction with the synchronising calls that torch's CUDA code makes on the stand-in.

Usage: scripts/on-standin python tests/devices/wait_sweep.py [--parts first second third] [--json FILE]

It prints each disagreement, and then precision and recall, by group and by part of the seeded split.
A call either waits or does not: kernels do nothing here,
so what torch does after its first wait rests on wrong values, and is not judged.
"""

import argparse
import contextlib
import json
import os
import warnings
from pathlib import Path

import idle_kernels

PARTS = ("first", "second", "third")


def judge(cases, device, count):
    """Whether `count` rises in each call. One that fails before it has risen is left out."""
    verdicts = {}
    for _, _, label, case in cases:
        with contextlib.suppress(Exception):  # its inputs cannot be made there
            for step, call in case(device):
                before, has_failed = count(), False
                try:
                    call()
                except Exception:
                    has_failed = True
                if (waits := count() > before) or not has_failed:
                    verdicts[f"{label}: {step}"] = waits
    return verdicts


def sweep(parts):
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # so that every result is zeros
    synchronizations = idle_kernels.start()

    import wait_cases

    import tensorbridge as bridge

    warnings.simplefilter("ignore")
    cases = list(wait_cases.cases(parts))
    with bridge.watch(max_events=10**7) as live:
        watched = judge(cases, "cuda", lambda: len(live.events))
    true = judge(cases, "cuda", synchronizations)  # second, because a library may wait when it starts
    with bridge.watch(predict=True, max_events=10**7) as predicting:
        predicted = judge(cases, "cpu", Counter(predicting.events, "predicted"))
    about = {label: (group, name, wait_cases.part_of(name)) for group, name, label, _ in cases}
    return [
        dict(zip(("group", "name", "part"), about[call.rpartition(": ")[0]], strict=True))
        | {"call": call, "waits": waits, "watched": watched.get(call), "predicted": predicted.get(call)}
        for call, waits in true.items()
    ]


class Counter:
    """Counts the events of one kind in a growing list."""

    def __init__(self, events, kind):
        self.events, self.kind, self.read, self.count = events, kind, 0, 0

    def __call__(self):
        self.count += sum(event.kind == self.kind for event in self.events[self.read :])
        self.read = len(self.events)
        return self.count


def judged(rows, mode):
    """A call that fails on the device's zeros is not held against `watch`. One that fails under prediction is."""
    return [row for row in rows if mode == "predicted" or row[mode] is not None]


def disagreements(rows, mode):
    names = {True: "false alarm", False: "missed", None: "failed"}
    return [f"{names[row[mode]]}: {row['call']}" for row in judged(rows, mode) if bool(row[mode]) != row["waits"]]


def score(rows, mode):
    """Precision and recall."""
    rows = judged(rows, mode)
    found = sum(bool(row["waits"] and row[mode]) for row in rows)
    return found / max(1, sum(bool(row[mode]) for row in rows)), found / max(1, sum(row["waits"] for row in rows))


def show(rows):
    for mode in ("watched", "predicted"):
        for each in disagreements(rows, mode):
            print(f"{mode}: {each}")
    for key in ("group", "part"):
        for value in sorted({row[key] for row in rows}):
            some = [row for row in rows if row[key] == value]
            figures = "; ".join(
                "{} {:.1%} {:.1%}".format(mode, *score(some, mode)) for mode in ("watched", "predicted")
            )
            print(f"{value}: {len(some)} calls, {sum(row['waits'] for row in some)} wait; {figures}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    rows = sweep(arguments.parts)
    show(rows)
    if arguments.json:
        arguments.json.write_text(json.dumps(rows))
