"""Compares `watch` and its prediction with the synchronising calls that torch's CUDA code makes on the stand-in.

Usage: scripts/on-standin python tests/devices/wait_sweep.py [--lines FILE] [--json FILE]

It prints each disagreement, and then precision and recall by group. With --lines, it judges only the statements in a
file like wait_lines.txt. A call either waits or does not: kernels do nothing here, so what torch does after its first
wait rests on wrong values, and is not judged.
"""

import argparse
import contextlib
import json
import os
import warnings
from pathlib import Path
from typing import NamedTuple

import idle_kernels

MODES = ("watched", "predicted")


class Outcome(NamedTuple):
    waits: bool
    fails: bool


NOT_REACHED = Outcome(waits=False, fails=True)


def judge(cases, device, count):
    """For each call, whether `count` rises in it, and whether it fails."""
    outcomes = {}
    for _, label, case in cases:
        with contextlib.suppress(Exception):  # its inputs cannot be made there
            for step, call in case(device):
                before, fails = count(), False
                try:
                    call()
                except Exception:
                    fails = True
                outcomes[label, step] = Outcome(count() > before, fails)
    return outcomes


def verdict(call, outcomes, unwatched):
    """Whether a wait was reported, or None if the call fails only when it is watched."""
    outcome = outcomes.get(call, NOT_REACHED)
    return None if outcome.fails and not unwatched.get(call, NOT_REACHED).fails else outcome.waits


def sweep(lines=None):
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # so that every result is zeros
    synchronizations = idle_kernels.start()

    import wait_cases

    import tensorbridge as bridge

    warnings.simplefilter("ignore")
    cases = wait_cases.line_cases(lines) if lines else wait_cases.all_cases()
    with bridge.watch(max_events=10**7) as live:
        watched = judge(cases, "cuda", Counter(live.events, "sync", "transfer"))
    true = judge(cases, "cuda", synchronizations)  # second, because a library may wait when it starts
    with bridge.watch(predict=True, max_events=10**7) as predicting:
        predicted = judge(cases, "cpu", Counter(predicting.events, "predicted"))
    doubtful = {label for label, step in true if predicted.get((label, step), NOT_REACHED).fails}
    on_cpu = judge([case for case in cases if case[1] in doubtful], "cpu", lambda: 0)
    groups = {label: group for group, label, _ in cases}
    return [
        {
            "group": groups[call[0]],
            "call": ": ".join(call),
            "waits": outcome.waits,
            "watched": verdict(call, watched, true),
            "predicted": verdict(call, predicted, on_cpu),
        }
        for call, outcome in true.items()
        if outcome.waits or not outcome.fails
    ]


class Counter:
    """Counts the events of some kinds in a growing list."""

    def __init__(self, events, *kinds):
        self.events, self.kinds, self.read, self.count = events, kinds, 0, 0

    def __call__(self):
        self.count += sum(event.kind in self.kinds for event in self.events[self.read :])
        self.read = len(self.events)
        return self.count


def disagreements(rows, mode):
    names = {True: "false alarm", False: "missed", None: "failed"}
    return [f"{names[row[mode]]}: {row['call']}" for row in rows if row[mode] is not row["waits"]]


def score(rows, mode):
    """Precision and recall."""
    found = sum(bool(row["waits"] and row[mode]) for row in rows)
    return found / max(1, sum(bool(row[mode]) for row in rows)), found / max(1, sum(row["waits"] for row in rows))


def show(rows):
    for mode in MODES:
        for each in disagreements(rows, mode):
            print(f"{mode}: {each}")
    for group in [*sorted({row["group"] for row in rows}), "all"]:
        some = [row for row in rows if group in (row["group"], "all")]
        figures = "; ".join("{} {:.1%} {:.1%}".format(mode, *score(some, mode)) for mode in MODES)
        print(f"{group}: {len(some)} calls, {sum(row['waits'] for row in some)} wait; {figures}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=Path)
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    rows = sweep(arguments.lines)
    show(rows)
    if arguments.json:
        arguments.json.write_text(json.dumps(rows))
