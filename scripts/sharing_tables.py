"""Writes the tables of docs/sharing.md from the planner. With --check, fails if they are out of date.

MXNet cannot be installed beside the others, so each environment handles the tables that it can.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tensorbridge import CopyRequiredError, Plan, UnsupportedDtypeError, testing
from tensorbridge._core import _dtypes, _facts
from tensorbridge._core._options import Options
from tensorbridge._plan import _explanation, _rules
from tensorbridge.backends import ArrayInfo, Device, _registry

PAGE = Path(__file__).parent.parent / "docs/sharing.md"
CPU, GPU = Device("cpu"), Device("cuda", 0)
HOST = ("numpy", "torch", "jax", "tensorflow")
ON_GPU = ("torch", "cupy", "jax", "tensorflow")
ACCESS = {"jax": "immutable", "tensorflow": "immutable", "mxnet": "queued"}
WAYS = {
    "shares": {},
    "`writable=False`": {"writable": False},
    "`donate=True`": {"donate": True},
    "`copy=False`": {"copy": False},
}


def array(backend: str, dtype: str = "float32", **facts: Any) -> ArrayInfo:
    facts = {"address": 4096, "access": ACCESS.get(backend, "writable"), **facts}
    return ArrayInfo(backend, (4, 4), _dtypes.resolve(dtype), **facts)


def plan(info: ArrayInfo, target: str, **options: Any) -> Plan:
    goal = _registry.get(target).capabilities()
    state = _facts.state_of(info, _registry.get(info.backend))
    facts = _facts.Facts(state, info.dtype, _facts.layout_class(info, goal.alignment))
    recipe = _rules.plan(facts, goal, info.device, Options(**options))
    _explanation.check(recipe, info, goal)
    return _explanation.describe_plan(recipe, info, target)


def what_shares(info: ArrayInfo, target: str, ways: dict[str, Any] = WAYS) -> str:
    try:
        for label, options in ways.items():
            found = plan(info, target, **options)
            if found.shares:
                if found.route == "identity":
                    return "itself"
                return (
                    label + ", read-only" * (target == "numpy" and not found.writable) + ", waits" * bool(found.syncs)
                )
    except CopyRequiredError:
        return "copies"
    except UnsupportedDtypeError:
        return "refused"
    raise AssertionError("copy=False neither shared nor raised")


def if_allowed(info: ArrayInfo, target: str) -> str:
    return what_shares(info, target, {"shares": {"copy": False}})


def table(corner: str, rows: dict[str, ArrayInfo], targets: Iterable[str], cell: Callable[..., str]) -> str:
    lines = [[corner, *targets], ["---", *("---" for _ in targets)]]
    lines += [[label, *(cell(info, target) for target in targets)] for label, info in rows.items()]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def sources() -> dict[str, ArrayInfo]:
    special = {
        "read-only numpy": array("numpy", access="readonly"),
        "torch, needing grad": array("torch", access="autograd"),
    }
    return {name: array(name) for name in HOST} | special


def layouts() -> dict[str, ArrayInfo]:
    samples = testing.awkward_arrays()
    del samples["read-only"]
    # Only the samples that are meant to be misaligned have a chosen address.
    infos = {kind: ArrayInfo.of_view("numpy", view, access="writable") for kind, view in samples.items()}
    return {kind: info if "misaligned" in kind else info._replace(address=4096) for kind, info in infos.items()}


def dtypes() -> dict[str, ArrayInfo]:
    return {name: array("numpy", name) for name in _dtypes.NUMERIC}


def mxnet_tables() -> str:
    held = [name for name in _dtypes.STANDARD if if_allowed(array("numpy", name), "mxnet") == "shares"]
    shared = [kind for kind, info in layouts().items() if if_allowed(info, "mxnet") == "shares"]
    parts = [
        table("From", sources(), ["mxnet"], what_shares),
        table("From", {"mxnet": array("mxnet")}, HOST, what_shares),
    ]
    return "\n".join([*parts, f"MXNet holds {', '.join(held)}. It can share these layouts: {', '.join(shared)}.\n"])


def tables() -> dict[str, Callable[[], str]]:
    if _registry.is_installed("mxnet"):
        return {"mxnet": mxnet_tables}
    queued = {name: array(name, device=GPU, ready=False) for name in ON_GPU}
    return {
        "host": lambda: table("From", sources(), HOST, what_shares),
        "layouts": lambda: table("NumPy array", layouts(), HOST[1:], if_allowed),
        "dtypes": lambda: table("NumPy dtype", dtypes(), HOST[1:], if_allowed),
        "cuda": lambda: table("From", queued, ON_GPU, what_shares),
    }


def main() -> None:
    text = stored = PAGE.read_text()
    for name, build in tables().items():
        text, found = re.subn(rf"(?s)(<!-- {name} -->\n).*?(<!-- end -->)", rf"\g<1>{build()}\n\g<2>", text)
        assert found == 1, f"{PAGE} has no place for the table {name!r}"
    if "--check" not in sys.argv:
        PAGE.write_text(text)
    elif text != stored:
        raise SystemExit("docs/sharing.md is out of date. Run scripts/sharing_tables.py in this environment.")


if __name__ == "__main__":
    main()
