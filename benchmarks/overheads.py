"""What importing, the policy and `accepts` cost, and what `fetch` and `deferred` save."""

from __future__ import annotations

import functools
import runpy
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from common import NAMES, bridge, measure
from figures import table

from tensorbridge._runtime._cache import forget
from tensorbridge.bench import make_input

LOOP = runpy.run_path(str(Path(__file__).parent.parent / "examples/training_loop.py"))


def added(before: Any, after: Any, names: dict[str, Any] | None = None, **options: Any) -> float:
    timings = measure({"before": before, "after": after}, names, **{"repeats": 21, **options})
    return timings["after"].seconds - timings["before"].seconds


def importing(module: str) -> Callable[[], object]:
    return lambda: subprocess.run([sys.executable, "-c", f"import {module}"], check=True)


def calls() -> None:
    def plain(x: Any, width: int = 3) -> Any:
        return x

    x = make_input("jax", "1KiB")[0]
    names = {
        **NAMES,
        "x": x,
        "a": np.ones(4),
        "plain": plain,
        "forget": forget,
        "decorated": bridge.accepts("numpy")(plain),
    }
    policy = added("bridge.to_numpy(x, sync='allow')", "bridge.to_numpy(x, sync='warn')", names)
    rows = [
        [
            "`import tensorbridge`, over `import numpy`",
            f"{added(importing('numpy'), importing('tensorbridge')) * 1e3:.0f} ms",
        ],
        ['`sync="warn"` over `sync="allow"`, finished JAX array', f"{policy * 1e6:.2f} us"],
        ["JAX's `is_ready()`, which each conversion asks", f"{added('pass', 'x.is_ready()', names) * 1e6:.2f} us"],
        [
            "`@accepts`, call already in its framework",
            f"{added('plain(a, width=5)', 'decorated(a, width=5)', names) * 1e6:.2f} us",
        ],
        [
            "The first call of its kind, which is planned",
            f"{added('forget()', 'forget(); bridge.to_torch(a)', names) * 1e6:.0f} us",
        ],
    ]
    table(["Cost", "Added"], rows)


def logging_a_loss() -> None:
    loops = {"float": LOOP["train_blocking"], "fetch": LOOP["train_fetching"], "deferred": LOOP["train_deferred"]}
    assert loops["float"](20) == loops["fetch"](20) == loops["deferred"](20)
    timings = measure({name: functools.partial(loop, 100) for name, loop in loops.items()})
    rows = [[f"`{name}`", f"{t.seconds:.2f} ± {t.spread:.2f}"] for name, t in timings.items()]
    table(["100 steps of the example, logging with", "s"], rows)

    with bridge.deferred(float) as log:
        names = {**NAMES, "x": LOOP["jnp"].ones(()).block_until_ready(), "log": log}
        reads = {"float": "float(x)", "fetch": "bridge.fetch(x, scalars=True).result()", "deferred": "log(x)"}
        rows = [[f"`{name}`", f"{t.seconds * 1e6:.1f}"] for name, t in measure(reads, names).items()]
    table(["A finished JAX scalar, read with", "us"], rows)


if __name__ == "__main__":
    calls()
    logging_a_loss()
