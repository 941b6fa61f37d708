"""`tensorbridge watch`: run a program as Python would, and report where it waited."""

from __future__ import annotations

import argparse
import atexit
import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._core._errors import BridgeError, InvalidArgumentError
from .._core._text import printable
from ..backends import _registry
from . import _ranks
from ._program import module_runner, run_program, script_runner

if TYPE_CHECKING:
    from .._features.watch._baseline import Baseline
    from .._features.watch._records import Site
    from .._features.watch._report import Report

SYNC_FOUND = 3


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "watch",
        help="run a program, and name the lines that make the host wait",
        usage="%(prog)s [options] (script.py | -m module) [args ...]",
        description="Run a program, then report on standard error. All that follows the script is the script's.",
        epilog="With several processes, the first reports, and {rank} in a FILE gives each its own.",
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


def _own_package(module: str) -> list[str]:
    """The package that -m runs, unless it only launches others, as cProfile and torch.distributed.run do."""
    package = module.partition(".")[0]
    is_launcher = package in sys.stdlib_module_names or package in _registry.PACKAGES
    return [package] if package.isidentifier() and not is_launcher else []


def _lines_of(sites: Sequence[Site]) -> list[str]:
    from .._features.watch._display import library_line

    lines = (f"  {s.filename}:{s.lineno}  {s._statement or s.source}  {library_line(s)}" for s in sites)
    return list(dict.fromkeys(line.rstrip() for line in lines))


def _comparison(path: str, baseline: Baseline, sites: Sequence[Site]) -> str:
    new, unused = baseline.new_stalls(sites), baseline.unused(sites)
    lines = []
    if baseline.is_old_report:
        lines += [
            f"{path} is an old report, which lets through the waits that its release missed. Use --save-baseline."
        ]
    if unused:
        lines += ["In the baseline, but did not wait. If these are fixed, --save-baseline keeps them from coming back:"]
        lines += ["  " + "  ".join(filter(None, entry)) for entry in unused]
    lines += [f"Not in the baseline {path}:" if new else f"No implicit sync beyond the baseline {path}."]
    lines += _lines_of(new)
    return "\n".join(map(printable, lines))


class _Files:
    """The files that one process reads and writes. All are checked as soon as its rank is known."""

    def __init__(self, parsed: argparse.Namespace, rank: _ranks.Rank, folder: Path) -> None:
        from .._features.watch._baseline import Baseline

        self.rank, self._folder = rank, folder
        self._json, self._trace, self._baseline = (
            rank.path_to_save(name, folder) for name in (parsed.json, parsed.trace, parsed.save_baseline)
        )
        self.known_name = None if parsed.baseline is None else rank.fill(parsed.baseline)
        self.known = Baseline.load(
            None if parsed.baseline is None else rank.path(parsed.baseline, folder), parsed.predict
        )

    def save(self, report: Report, succeeded: bool) -> bool:
        """Whether every file was written."""
        saves = [(self._json, report.save), (self._trace, report.save_trace)]
        if succeeded:  # a run that stopped early has not reached all its waits
            saves.append((self._baseline, functools.partial(report.save_baseline, root=self._folder)))
        are_saved = True
        for path, save in saves:
            try:
                if path is not None:
                    save(path)
            except (BridgeError, OSError) as error:
                _say(f"tensorbridge: error: {error}")
                are_saved = False
        return are_saved


def _say(text: str) -> None:
    if sys.stdout is not None and not getattr(sys.stdout, "closed", False):
        sys.stdout.flush()
    print(f"{text}\n", end="", file=sys.__stderr__, flush=True)  # in one write, as processes share the terminal


def _print_report(report: Report, files: _Files, objections: Sequence[Site]) -> None:
    """The first process prints its report, and the others only what fails them."""
    rank = files.rank
    title = "tensorbridge watch" + (f", process {rank.number} of {rank.processes}" if rank.processes > 1 else "")
    if rank.number == 0:
        _say(f"\n{title}: {report}")
        if files.known_name is not None:
            _say(f"\n{_comparison(files.known_name, files.known, report.sites)}")
    elif objections:
        _say("\n".join([f"\n{title}: failed by these waits:", *map(printable, _lines_of(objections))]))


def _check_names(parsed: argparse.Namespace, command: list[str], rank: _ranks.Rank) -> None:
    if not command:
        raise InvalidArgumentError("there is nothing to run. Give a script, or -m and a module.")
    if parsed.module is not None and command[0] in _ranks.LAUNCHERS:
        remedy = "To watch those, write: torchrun [options] -m tensorbridge watch script.py"
        _say(f"tensorbridge: {command[0]} only starts other processes. {remedy}")
    for name in (parsed.json, parsed.trace, parsed.save_baseline):
        if name is not None and parsed.module is None and Path(rank.fill(name)).resolve() == Path(command[0]).resolve():
            raise InvalidArgumentError(f"the report would overwrite the script {command[0]}. Give it another name.")


def run(parsed: argparse.Namespace) -> Any:
    from .._features.watch._watch import watch

    command = (
        parsed.command[parsed.command[:1] == ["--"] :] if parsed.module is None else parsed.module + parsed.command
    )
    launched, folder = _ranks.from_launcher(), Path.cwd()
    _check_names(parsed, command, launched or _ranks.Rank())
    files = _Files(parsed, launched or _ranks.Rank(), folder)
    program = (script_runner if parsed.module is None else module_runner)(command[0])
    packages = [*parsed.package, *_own_package(command[0] if parsed.module is not None else "")]
    watching, process = watch(predict=parsed.predict, packages=packages), os.getpid()
    # A new baseline must list every wait, even if the old one then fails.
    watching._places_own_results = not files.known.is_old_report or parsed.save_baseline is not None
    sys.argv[:] = command
    succeeded, is_status_zero = False, False

    def objections(report: Report) -> Sequence[Site]:
        return files.known.new_stalls(report.sites) if parsed.fail_on_sync or parsed.baseline is not None else ()

    def report_at_exit() -> None:
        """Registered first, so it runs last: after the program's threads and its own exit handlers."""
        if os.getpid() != process:
            return
        watching.__exit__()
        report = watching.report()
        are_saved = files.save(report, succeeded)
        _print_report(report, files, objections(report))
        if is_status_zero and (not are_saved or objections(report)):
            os._exit(SYNC_FOUND if are_saved else 2)  # the only way left to change the status

    watching.__enter__()
    atexit.register(report_at_exit)
    status = run_program(program, watching._note_failure)
    succeeded = status in (0, None)
    if launched is None and (joined := _ranks.from_frameworks()) != files.rank:
        try:
            files = _Files(parsed, joined, folder)
        except BridgeError:
            atexit.unregister(report_at_exit)  # it would write the first process's files
            raise
    if succeeded and objections(watching.report()):
        return SYNC_FOUND
    is_status_zero = succeeded
    return status
