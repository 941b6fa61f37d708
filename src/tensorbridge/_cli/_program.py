"""Running a script or a module in this process, as Python would."""

from __future__ import annotations

import builtins
import importlib.machinery
import importlib.util
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._core._errors import InvalidArgumentError
from .._runtime import _sites


def _set_search_path(first: str) -> None:
    if getattr(sys.flags, "safe_path", False):
        return
    sys.path[0] = first


def module_runner(name: str) -> Callable[[], object]:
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


def script_runner(script: str) -> Callable[[], object]:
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


def run_program(program: Callable[[], object], on_error: Callable[[BaseException], None]) -> Any:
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
