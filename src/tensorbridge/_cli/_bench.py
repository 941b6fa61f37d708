"""`tensorbridge bench`, with its `sync` and `compare` commands."""

from __future__ import annotations

import argparse
import importlib
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._core import _stored
from .._core._errors import InvalidArgumentError

if TYPE_CHECKING:
    from ..bench import Results

INTERRUPTED = 130
_CONSTANTS = {"true": True, "false": False, "none": None}
_LISTS = {
    "pairs": "source:target pairs (default: all that are installed)",
    "targets": "frameworks to convert to, in place of --pairs",
    "inputs": "array (the default), list, pandas, polars, pyarrow, tree, sparse, batches; or all",
    "sizes": "bytes in an input, such as 4096 or 64MiB (default: 1KiB,256KiB,16MiB)",
    "shapes": "shapes such as 32x3x224x224, in place of the default sizes",
    "dtypes": "of the inputs (default: float32)",
    "layouts": "dense (the default), transposed, stepped, reversed, channel-flip, nhwc-to-nchw, nchw-to-nhwc, "
    "misaligned, byte-swapped, read-only",
    "devices": "cpu (the default), cuda, cuda:1",
    "strategies": "bridge-share, bridge-copy, dlpack, constructor, via-numpy, autoray, bridge-c-order, opencv, "
    "bridge-prefetch, thread, bridge-auto (default: all that apply)",
}


def _comma_separated(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _add_common(parser: argparse.ArgumentParser) -> None:
    # Suppressed, so that `bench --json F sync` is not overwritten by the subcommand's default.
    parser.add_argument("--repeats", type=int, default=argparse.SUPPRESS, help="timed turns for each row (default: 7)")
    for name in ("json", "csv"):
        parser.add_argument(f"--{name}", metavar="FILE", default=argparse.SUPPRESS, help=f"save as {name.upper()}")


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("bench", help="compare ways of converting arrays")
    for name, text in _LISTS.items():
        parser.add_argument(f"--{name}", type=_comma_separated, action="extend", metavar="A,B", help=text)
    parser.add_argument("--sample", metavar="FILE.npy", help="convert this array, in place of generated inputs")
    parser.add_argument(
        "--options",
        type=_comma_separated,
        action="extend",
        default=[],
        metavar="NAME=VALUE,...",
        help="options of convert, which say what the right result is, as in dtype=float32,order=C,copy=true",
    )
    parser.add_argument(
        "--add",
        action="append",
        default=[],
        metavar="[NAME=]WHERE:FUNCTION",
        help="also try function(x, target) from a module or a .py file",
    )
    parser.add_argument("--timeout", type=float, help="seconds after which a strategy has hung (default: 60)")
    parser.add_argument("--plots", metavar="FOLDER", help="draw sizes.png and pairs.png there")
    _add_common(parser)
    parser.set_defaults(run=_run_strategies)

    more = parser.add_subparsers(title="other benchmarks", metavar="[sync | compare]")
    sync = more.add_parser("sync", help="what blocking costs on each asynchronous framework")
    sync.add_argument("--backends", type=_comma_separated, metavar="A,B", help="default: all that queue work here")
    sync.add_argument("--side", type=int, help="rows and columns of the matrix (default: 1000)")
    sync.add_argument("--steps", type=int, help="steps in the loops (default: 10)")
    _add_common(sync)
    sync.set_defaults(run=_run_sync)

    compare = more.add_parser("compare", help="flag changes beyond the noise between two saved runs")
    compare.add_argument("before", metavar="A.json")
    compare.add_argument("after", metavar="B.json")
    compare.add_argument("--fail-on-regression", action="store_true", help="exit with 1 if a row is slower or broken")
    compare.set_defaults(run=_run_compare)


def _load_function(text: str) -> tuple[str, Callable[..., Any]]:
    name, _, reference = text.rpartition("=")
    where, _, attribute = reference.rpartition(":")
    try:
        if where.endswith(".py"):
            sys.path.insert(0, os.path.dirname(os.path.abspath(where)))
            function = runpy.run_path(where)[attribute]
        else:
            sys.path.insert(0, os.getcwd())
            function = getattr(importlib.import_module(where), attribute)
    except Exception as error:
        raise InvalidArgumentError(
            f"cannot load the strategy {text} ({type(error).__name__}: {error}). "
            "Write it as module:function or file.py:function."
        ) from error
    return name or attribute, function


def _read_option(text: str) -> tuple[str, Any]:
    name, _, value = (part.strip() for part in text.partition("="))
    if not name or not value:
        raise InvalidArgumentError(f"{text!r} is not an option. Write NAME=VALUE, as in dtype=float32 or copy=true.")
    value = value.strip("'\"")  # as the table's heading spells it
    return name, _CONSTANTS.get(value.lower(), value)


def _given(parsed: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(parsed, name) for name in names if getattr(parsed, name, None) is not None}


def _measure(parsed: argparse.Namespace, benchmark: Callable[..., Results], options: dict[str, Any]) -> Results:
    from ..bench._tables import progress_bar

    paths = {name: _stored.check_writable(path) for name, path in _given(parsed, "json", "csv").items()}
    with progress_bar() as progress:
        results = benchmark(progress=progress, **options)
    # An earlier run's file is worth more than an empty one.
    if results.measurements or results.sync:
        for name, path in paths.items():
            (results.save if name == "json" else results.save_csv)(path)
    results.show()
    return results


def _plot_folder(path: str) -> Path:
    from ..bench._plots import require_plotting

    require_plotting()
    try:
        os.makedirs(path, exist_ok=True)
    except OSError as error:
        raise InvalidArgumentError(f"cannot make the folder {path}: {error.strerror}. Choose another.") from None
    return _stored.check_writable(Path(path, "sizes.png")).parent


def _run_strategies(parsed: argparse.Namespace) -> int:
    from ..bench import run

    if parsed.shapes and len(parsed.shapes) > 1 and all(map(str.isdigit, parsed.shapes)):
        raise InvalidArgumentError(
            f"--shapes {','.join(parsed.shapes)} could be one shape or several. Write {'x'.join(parsed.shapes)} for "
            "one, or use --sizes for several lengths."
        )
    options = _given(parsed, *_LISTS, "sample", "repeats", "timeout")
    options |= {"custom": dict(map(_load_function, parsed.add)), "options": dict(map(_read_option, parsed.options))}
    folder = None if parsed.plots is None else _plot_folder(parsed.plots)
    results = _measure(parsed, run, options)
    if folder is not None and results.best():
        results.plot_sizes(folder / "sizes.png")
        results.plot_pairs(folder / "pairs.png")
    return INTERRUPTED if results.interrupted else 0


def _run_sync(parsed: argparse.Namespace) -> int:
    from ..bench import run_sync

    results = _measure(parsed, run_sync, _given(parsed, "backends", "side", "steps", "repeats"))
    return INTERRUPTED if results.interrupted else 0


def _run_compare(parsed: argparse.Namespace) -> int:
    from ..bench import Results, compare
    from ..bench._tables import show_changes

    before, after = Results.load(parsed.before), Results.load(parsed.after)
    changes = compare(before, after)
    show_changes(changes, before, after)
    return int(parsed.fail_on_regression and any(change.is_regression for change in changes))
