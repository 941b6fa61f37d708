"""`tensorbridge watch`: run a program as Python would, and report where it waited."""

from __future__ import annotations

import argparse
import atexit
import builtins
import functools
import importlib.machinery
import importlib.util
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._core import _stored
from .._core._errors import BridgeError, InvalidArgumentError
from .._core._text import printable
from .._runtime import _sites
from ..backends import _registry

if TYPE_CHECKING:
    from .._features.watch._baseline import Baseline
    from .._features.watch._records import Site

SYNC_FOUND = 3


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "watch",
        help="run a program, and name the lines that make the host wait",
        usage="%(prog)s [options] (script.py | -m module) [args ...]",
        description="Run a program, then report on standard error. All that follows the script is the script's.",
        allow_abbrev=False,
    )
    parser.add_argument("--json", metavar="FILE", help="also save the report as JSON")
    parser.add_argument("--trace", metavar="FILE", help="also save a trace that Perfetto opens")
    parser.add_argument(
        "--fail-on-sync",
        action="store_true",
        help=f"exit with status {SYNC_FOUND} if the program succeeds but made an implicit sync",
    )
    parser.add_argument(
        "--baseline", metavar="FILE", help="like --fail-on-sync, but only for sites that this baseline or report lacks"
    )
    parser.add_argument(
        "--save-baseline", metavar="FILE", help="if the program succeeds, save the lines that waited, for --baseline"
    )
    parser.add_argument(
        "--predict", action="store_true", help="for torch on the CPU: also find what would wait on a GPU"
    )
    parser.add_argument(
        "--package",
        metavar="NAME",
        action="append",
        default=[],
        help="an installed package that is yours, so that its lines are named; may be repeated",
    )
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(run=run)


def _set_search_path(first: str) -> None:
    if getattr(sys.flags, "safe_path", False):
        return
    sys.path[0] = first


def _module_runner(name: str) -> Callable[[], object]:
    _set_search_path(os.getcwd())
    try:
        # Found without importing its parents, which would run before the watch begins.
        parts = name.split(".")
        spec = importlib.util.find_spec(parts[0])
        for depth in range(2, len(parts) + 1):
            locations = spec.submodule_search_locations if spec else None
            spec = importlib.machinery.PathFinder.find_spec(parts[depth - 1], locations) if locations else None
    except (ImportError, ValueError):
        spec = None
    if spec is None:
        raise InvalidArgumentError(f"there is no module named {name!r}. Check the spelling and the current folder.")
    return lambda: runpy.run_module(name, run_name="__main__", alter_sys=True)


def _script_runner(script: str) -> Callable[[], object]:
    path = os.path.abspath(script)
    if os.path.exists(path) and (pkgutil.get_importer(path) is not None or path.endswith(".pyc")):
        _set_search_path(path)
        return lambda: runpy.run_path(path, run_name="__main__")
    try:
        source = Path(path).read_bytes()
    except OSError as error:
        raise InvalidArgumentError(
            f"cannot open the script {script}: {error.strerror}. Check the path, or use -m for a module."
        ) from None
    _set_search_path(os.path.dirname(os.path.realpath(path)))

    def run_script() -> None:
        # Unlike runpy's, this module stays __main__ for threads, pickling and exit handlers.
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
        exec(compile(source, path, "exec", dont_inherit=True), vars(main))

    return run_script


def _print_as_python_would(error: BaseException) -> None:
    traceback = error.__traceback__
    while traceback is not None and not _sites.is_users(traceback.tb_frame):
        traceback = traceback.tb_next
    sys.excepthook(type(error), error.with_traceback(traceback), traceback)


def _run_program(program: Callable[[], object], on_error: Callable[[BaseException], None]) -> Any:
    """The argument that Python would give to exit."""
    try:
        program()
    except SystemExit as stop:
        return stop.code
    except KeyboardInterrupt as interrupt:
        _print_as_python_would(interrupt)
        # Raised on, but not printed again, so that the process ends by the signal as Python's would.
        sys.excepthook = lambda *_: None
        raise
    except BaseException as error:
        on_error(error)
        _print_as_python_would(error)
        return 1
    return 0


def _own_package(module: str) -> list[str]:
    """The package that -m runs, unless it only launches others, as cProfile and torch.distributed.run do."""
    package = module.partition(".")[0]
    is_launcher = package in sys.stdlib_module_names or package in _registry.PACKAGES
    return [package] if package.isidentifier() and not is_launcher else []


def _comparison(path: str, baseline: Baseline, sites: Sequence[Site]) -> str:
    from .._features.watch._display import library_line

    new, unused = baseline.new_stalls(sites), baseline.unused(sites)
    lines = []
    if baseline.is_old_report:
        lines += [f"{path} is an old report, which cannot tell apart the waits inside a library. Use --save-baseline."]
    if unused:
        lines += ["In the baseline, but did not wait. If these are fixed, --save-baseline keeps them from coming back:"]
        lines += ["  " + "  ".join(filter(None, entry)) for entry in unused]
    lines += [f"Not in the baseline {path}:" if new else f"No implicit sync beyond the baseline {path}."]
    lines += dict.fromkeys(f"  {s.filename}:{s.lineno}  {s.source}  {library_line(s)}".rstrip() for s in new)
    return "\n".join(map(printable, lines))


def run(parsed: argparse.Namespace) -> Any:
    from .._features.watch._baseline import Baseline
    from .._features.watch._report import Report
    from .._features.watch._watch import watch

    command = (
        parsed.command[parsed.command[:1] == ["--"] :] if parsed.module is None else parsed.module + parsed.command
    )
    if not command:
        raise InvalidArgumentError("there is nothing to run. Give a script, or -m and a module.")
    outputs = (parsed.json, parsed.trace, parsed.save_baseline)
    json_path, trace_path, baseline_path = (None if path is None else _stored.check_writable(path) for path in outputs)
    for path in (json_path, trace_path, baseline_path):
        if path is not None and parsed.module is None and path.resolve() == Path(command[0]).resolve():
            raise InvalidArgumentError(f"the report would overwrite the script {command[0]}. Give it another name.")
    program = (_script_runner if parsed.module is None else _module_runner)(command[0])
    known = Baseline.load(parsed.baseline)
    packages = [*parsed.package, *_own_package(command[0] if parsed.module is not None else "")]
    watching, process = watch(predict=parsed.predict, packages=packages), os.getpid()
    sys.argv[:] = command
    folder, succeeded, is_status_zero = Path.cwd(), False, False

    def objections(report: Report) -> tuple[Any, ...]:
        return known.new_stalls(report.sites) if parsed.fail_on_sync or parsed.baseline is not None else ()

    def report_at_exit() -> None:
        """Registered first, so it runs last: after the program's threads and its own exit handlers."""
        if os.getpid() != process:
            return
        watching.__exit__()
        report = watching.report()
        failed = False
        saves = [(json_path, report.save), (trace_path, report.save_trace)]
        if succeeded:  # a run that stopped early has not reached all its waits
            saves.append((baseline_path, functools.partial(report.save_baseline, root=folder)))
        for path, save in saves:
            try:
                if path is not None:
                    save(path)
            except (BridgeError, OSError) as error:
                print(f"tensorbridge: error: {error}", file=sys.__stderr__)
                failed = True
        if sys.stdout is not None and not getattr(sys.stdout, "closed", False):
            sys.stdout.flush()
        print(f"\ntensorbridge watch: {report}", file=sys.__stderr__, flush=True)
        if parsed.baseline is not None:
            print(f"\n{_comparison(parsed.baseline, known, report.sites)}", file=sys.__stderr__, flush=True)
        if is_status_zero and (failed or objections(report)):
            os._exit(2 if failed else SYNC_FOUND)  # the only way left to change the status

    watching.__enter__()
    atexit.register(report_at_exit)
    status = _run_program(program, watching._note_failure)
    succeeded = status in (0, None)
    if succeeded and objections(watching.report()):
        return SYNC_FOUND
    is_status_zero = succeeded
    return status
