"""The process in which strategies run, so that one that aborts takes nothing else with it.

It reads pickled requests from standard input, and answers with (kind, value) messages.
"""

from __future__ import annotations

import os
import pickle
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._core._errors import BridgeError, DeviceError
from .._features._describe import describe
from .._features._overlap import shares_memory
from .._runtime._policy import set_policy
from .._runtime._targets import resolve
from ..backends import _registry
from . import _job, _strategies
from ._kinds import Array, Sampled, kind_of
from ._records import Case
from ._strategies import Route
from ._timing import measure, peak_memory

Send = Callable[[str, Any], None]
_MEMCPY = "\0memcpy"  # no strategy can have this name


def _home(backend: str, device: str) -> str:
    """`device` if the backend can live there, and otherwise its own default."""
    try:
        resolve(backend, device)
    except DeviceError:
        return _registry.get(backend).resolve_device(None).kind
    return device


def _first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0][:200]}"


class _Reference(NamedTuple):
    """What a strategy's result is judged by."""

    kind: Array
    route: Route
    values: list[Any]  # of the input's arrays
    expected: list[Any]  # of the result's


def _fault(x: Any, result: Any, reference: _Reference) -> str | None:
    kind, route, values, expected = reference
    try:
        arrays = kind.arrays(result)
    except Exception:
        return f"it gave a {type(result).__name__} without the input's keys"
    if len(arrays) != len(expected):
        return f"it gave {len(arrays)} arrays for {len(expected)}"
    for array, wanted in zip(arrays, expected, strict=True):
        if fault := kind.fault(array, wanted, route.target, route.target_device):
            return fault
    return None if kind.is_intact(x, values) else "it changed its input"


def _overlap(kind: Array, first: Any, second: Any) -> bool:
    """Whether two results share memory, as those do that are cached, or written into one buffer."""
    return any(shares_memory(a, b) for a, b in zip(kind.memory(first), kind.memory(second), strict=True))


def _check(code: str, namespace: dict[str, Any], reference: _Reference, is_rival: bool) -> dict[str, Any] | None:
    """A strategy's row, without its times. None for a built-in rival that does another job than the options ask."""
    compiled, kind = compile(code, "<strategy>", "eval"), reference.kind
    x, wait = namespace["x"], namespace["wait"]
    try:
        result = eval(compiled, namespace)
        fault = _fault(x, result, reference)
    except Exception as error:
        return {"status": "refused", "detail": _first_line(error)}
    if fault is not None:
        return {"status": "wrong", "detail": fault}
    shared = []
    for source, array in kind.pairs(x, result):
        if str(describe(array).dtype) in ("float32", "float64", "int32", "int64", "uint8"):
            wait(array + array)  # a misaligned import aborts only when it is used
        shared.append(shares_memory(source, array))
        if unmet := _job.unmet_demand(source, array, shared[-1], reference.route.options):
            return None if is_rival else {"status": "wrong", "detail": unmet}
    try:
        is_reused = reference.route.options.get("copy") and _overlap(kind, result, eval(compiled, namespace))
    except Exception as error:
        return {"status": "refused", "detail": _first_line(error)}
    if is_reused:
        return None if is_rival else {"status": "wrong", "detail": "two results share memory, against copy=True"}
    result = array = None

    def convert_and_wait() -> Any:
        converted = eval(compiled, namespace)
        for each in kind.memory(converted):
            wait(each)
        return converted

    detail = f"shares {sum(shared)} of {len(shared)} arrays" if len(set(shared)) > 1 else ""
    return {
        "status": "ok",
        "shared": set(shared) == {True},
        "detail": detail,
        "peak_bytes": peak_memory(convert_and_wait),
    }


def run_case(
    case: Case, kind: Array, options: _job.Options, strategies: dict[str, Any], repeats: int, send: Send
) -> dict[str, dict[str, Any]] | str:
    """Each strategy's row, or the reason why this case cannot be made."""
    *sources, target = kind.backends(case)
    namespace = _strategies.modules_for(*sources, target)
    try:
        source_device = _home(sources[0], case.device)
        if "device" in options:
            resolve(target, options["device"])
        namespace["x"], values = kind.make(case, source_device)
        route = kind.route(case, options, source_device, options.get("device") or _home(target, case.device))
        reference = _Reference(kind, route, values, kind.expected(values, route))
    except Exception as error:  # such as a table or a sparse array that cannot hold the dtype
        return str(error) if isinstance(error, BridgeError) else _first_line(error)
    x_dtype = getattr(reference.expected[0], "dtype", None)
    namespace.update(x_dtype=x_dtype, device=route.target_device, wait=_registry.get(target).wait)
    nbytes = kind.nbytes(reference.expected)
    rows: dict[str, dict[str, Any]] = {}
    for n, (name, custom) in enumerate(strategies.items()):
        code = (
            kind.custom_expression(f"custom_{n}(x, {target!r})")
            if custom is not None
            else kind.expression(name, case, route)
        )
        if code is None:
            continue
        send("running", name)
        namespace[f"custom_{n}"] = custom
        try:
            namespace.update(kind.names(name if custom is None else "", case, namespace["x"]))
            if name == "autoray":
                namespace["autoray"] = __import__("autoray")
        except ImportError as error:  # installed, but broken
            rows[name] = {"code": code, "nbytes": nbytes, "status": "refused", "detail": _first_line(error)}
            continue
        row = _check(code, namespace, reference, is_rival=custom is None and not name.startswith("bridge-"))
        if row is None:
            continue
        if custom is not None and "dtype" not in options and "the dtype became" in row["detail"]:
            row["detail"] += "; if that is meant, set the option dtype"
        rows[name] = {"code": code, "nbytes": nbytes, **row}
        if row["status"] != "ok":  # it may have changed its input first
            namespace["x"] = kind.make(case, source_device)[0]
            namespace.update(kind.names("", case, namespace["x"]))

    tasks = {name: kind.with_wait(row["code"], route) for name, row in rows.items() if row["status"] == "ok"}
    namespace["block"] = np.ones(nbytes, np.uint8)
    running = ""

    def announce(name: str) -> None:
        nonlocal running
        running = name
        send("running", name)

    while True:
        try:
            timings = measure({**tasks, _MEMCPY: "block.copy()"}, namespace, repeats=repeats, before=announce)
            break
        except Exception as error:  # right at first, and then not
            del tasks[running]
            rows[running].update(status="refused", detail=_first_line(error), shared=None, peak_bytes=None)
    for name in tasks:
        rows[name].update(timings[name]._asdict(), memcpy_seconds=timings[_MEMCPY].seconds)
    return rows


def _die_quietly() -> None:
    """Aborts are expected here, and should leave no core file and open no dialog."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.SetErrorMode(msvcrt.SEM_FAILCRITICALERRORS | msvcrt.SEM_NOGPFAULTERRORBOX)
    else:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def main() -> None:
    # Whatever a framework or a strategy prints must not land among the messages.
    channel = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    _die_quietly()

    def send(kind: str, value: Any) -> None:
        pickle.dump((kind, value), channel)
        channel.flush()

    warnings.simplefilter("ignore")
    set_policy(sync="allow")
    sys.path[:] = pickle.load(sys.stdin.buffer)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        case, sample, options, packed, repeats = pickle.load(sys.stdin.buffer)
        kind = kind_of(case.layout) if sample is None else Sampled(sample)
        try:
            for name in kind.backends(case):
                _registry.get(name)
            strategies = {name: blob and pickle.loads(blob) for name, blob in packed.items()}
        except Exception as error:
            send("failed", _first_line(error))
            continue
        send("done", run_case(case, kind, options, strategies, repeats, send))
    os._exit(0)
