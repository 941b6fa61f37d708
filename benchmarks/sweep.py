"""Small calls: each kind of source by each target and common option, with trees, @accepts and fetch.

Each is timed on fresh inputs against the fastest generated idiom that gives the same result. No idiom counts as faster
than torch.from_numpy. A source is included if its library is installed, so MXNet's need .venvs/oldest.
Usage: python benchmarks/sweep.py [--all] [--check] [WORD IN A CALL'S NAME ...]
"""

from __future__ import annotations

import argparse
import collections
import dataclasses
import statistics
import time
import warnings
from typing import Any, NamedTuple

import numpy as np
from common import bridge, on_fresh_inputs, tf
from figures import table
from sweep_cases import HELPERS, Case, all_cases, values

CLIFF_RATIO, CLIFF_SECONDS = 5, 10e-6
FLOOR = "torch.from_numpy(sample)"


class Row(NamedTuple):
    ratio: float
    ours: float
    theirs: float
    idiom: str
    case: Case

    @property
    def is_cliff(self) -> bool:
        return self.ratio > CLIFF_RATIO and self.ours > CLIFF_SECONDS


def leaves(x: Any) -> list[Any]:
    if isinstance(x, dict) or dataclasses.is_dataclass(x):
        return leaves(list((x if isinstance(x, dict) else vars(x)).values()))
    return [leaf for item in x for leaf in leaves(item)] if isinstance(x, list | tuple) else [x]


def outcome(code: str, case: Case) -> tuple[list[Any], list[bool]]:
    """What a caller can see of the result, and which of its arrays use the memory of the input."""
    x = case.make(3)
    result = bridge.wait(eval(code, {**HELPERS, "x": x}))
    seen, shared = [type(result)], []
    for leaf in leaves(result):
        if isinstance(leaf, str | float):
            seen.append(leaf)
            continue
        dense = bridge.to_numpy(leaf, sparse=False)
        is_ordered = dense.flags.c_contiguous or "order=" not in case.ours
        seen += [type(leaf), getattr(leaf, "requires_grad", None), dense.dtype, dense.tolist(), is_ordered]
        is_dense = bridge.is_array(leaf) and not hasattr(leaf, "nse") and not getattr(leaf, "is_sparse_csr", False)
        arrays = [each for each in leaves(x) if bridge.is_array(each)]
        shared.append(leaf is x or (is_dense and any(bridge.shares_memory(leaf, each) for each in arrays)))
    return seen, shared


def fair_idioms(case: Case) -> list[str] | None:
    """Those that give our result, and share no memory that we had to copy. None for a call that we refuse."""
    try:
        expected, may_share = outcome(case.ours, case)
    except bridge.BridgeError:
        return None
    fair = []
    for code in case.idioms:
        try:
            seen, shared = outcome(code, case)
        except Exception:
            continue
        if seen == expected and all(map(bool.__le__, shared, may_share)):
            fair.append(code)
    return fair


def rough_seconds(code: str, case: Case) -> float:
    run, times = eval(f"lambda x: {code}", dict(HELPERS)), []
    for x in bridge.wait([case.make(n % 2) for n in range(8)]):
        started = time.perf_counter()
        run(x)
        times.append(time.perf_counter() - started)
    return min(times)


def time_case(case: Case, fair: list[str]) -> Row:
    rivals = sorted(fair, key=lambda code: rough_seconds(code, case))[:2]
    seconds = on_fresh_inputs([case.ours, FLOOR, *rivals], case.make, 20, **HELPERS, sample=values(0))
    best = min(rivals, key=seconds.__getitem__)
    return Row(seconds[case.ours] / max(seconds[best], seconds[FLOOR]), seconds[case.ours], seconds[best], best, case)


def report(rows: list[Row], prints_all: bool) -> None:
    groups = collections.defaultdict(list)
    for row in rows:
        groups[row.case.group].append(row)
    table(
        ["Calls", "Number", "Geometric mean", "Worst", "Cliffs"],
        [
            [name, len(each), f"{statistics.geometric_mean(ratios):.2f}", f"{max(ratios):.1f}", cliffs]
            for name, each in {**groups, "all": rows}.items()
            for ratios, cliffs in [([row.ratio for row in each], sum(row.is_cliff for row in each))]
        ],
    )
    table(
        ["Call", "Ratio", "Ours, us", "Idiom, us", "Fastest idiom"],
        [
            [row.case.name, f"{row.ratio:.1f}", f"{row.ours * 1e6:.1f}", f"{row.theirs * 1e6:.1f}", f"`{row.idiom}`"]
            for row in sorted(rows, key=lambda row: -row.ratio)
            if prints_all or row.is_cliff
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--all", action="store_true", help="print every call, and not only the cliffs")
    parser.add_argument("--check", action="store_true", help="compare results with the idioms', and time nothing")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # about narrowing
    np.seterr(all="ignore")
    tf.get_logger().setLevel("ERROR")  # about the imaginary parts that a cast drops
    cases = [case for case in all_cases() if any(word in case.name for word in arguments.words or [""])]
    comparable = [(case, fair) for case in cases if (fair := fair_idioms(case)) is not None]
    if alone := [case.name for case, fair in comparable if not fair]:
        raise SystemExit("No idiom gives our result for:\n" + "\n".join(alone))
    print(f"{len(comparable)} calls agree with an idiom, and {len(cases) - len(comparable)} are refused.")
    if not arguments.check:
        report([time_case(case, fair) for case, fair in comparable], arguments.all)


if __name__ == "__main__":
    main()
