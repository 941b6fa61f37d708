"""The contract, as checks that any backend must pass."""

from __future__ import annotations

import gc
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from .._core import _dlpack, _dtypes, _memory
from .._core._errors import (
    BackendUnavailableError,
    CopyRequiredError,
    DeviceError,
    UnsupportedArrayError,
    UnsupportedDtypeError,
)
from .._core._protocol import Backend
from .._features._fetch import fetch, is_ready, wait
from .._features._overlap import shares_memory
from .._runtime._api import convert, explain, to_numpy
from .._runtime._policy import policy
from .._sources import backend_of
from ..backends import _registry
from ._awkward import awkward_arrays


def why_unusable(name: str) -> str | None:
    try:
        _registry.get(name).resolve_device(None)
    except (BackendUnavailableError, DeviceError) as error:
        return str(error)
    return None


def installed_backends() -> list[str]:
    """The backends that can make an array on this machine, plug-ins included. It imports them."""
    return [name for name in _registry.names() if _registry.is_installed(name) and why_unusable(name) is None]


def _require(condition: object, failure: str) -> None:
    if not condition:
        raise AssertionError(failure)


def _same_bits(x: Any, expected: Any) -> bool:
    back, expected = to_numpy(x), expected.astype(_dtypes.native(expected.dtype))
    return (back.shape, _dtypes.native(back.dtype)) == (expected.shape, expected.dtype) and (
        back.astype(expected.dtype).tobytes() == expected.tobytes()
    )


def _held_dtypes(backend: Backend) -> list[str]:
    held = backend.capabilities().dtypes
    return [name for name in _dtypes.NUMERIC if (held is None or name in held) and _dtypes.from_name(name) is not None]


def _ramp(backend: Backend) -> Any:
    held = _held_dtypes(backend)
    return awkward_arrays("float32" if "float32" in held else held[0], (64, 64))["dense"]


def _awkward(backend: Backend, dtype: Any) -> dict[str, Any]:
    """A framework whose arrays need an axis may refuse one that has none. It may not add one."""
    arrays = awkward_arrays(dtype)
    try:
        convert(arrays["scalar"], backend.name)
    except UnsupportedArrayError:
        del arrays["scalar"]
    return arrays


def _every_bit_arrives(backend: Backend) -> None:
    random = np.random.default_rng(0)
    for name in _held_dtypes(backend):
        array = _memory.empty((5, 16), name)
        array.view(np.uint8)[...] = random.integers(0, 2 if name == "bool" else 256, (5, 16 * array.itemsize))
        _require(_same_bits(convert(array, backend.name), array), f"{name} does not come back unchanged")


def _every_layout_arrives(backend: Backend) -> None:
    for name in _held_dtypes(backend):
        for kind, array in _awkward(backend, name).items():
            result = convert(array, backend.name)
            _require(backend_of(result) == backend.name, f"owns() does not recognise the result for {name}")
            _require(_same_bits(result, array), f"a {kind} {name} array does not come back unchanged")


def _plans_are_true(backend: Backend) -> None:
    for kind, array in _awkward(backend, _ramp(backend).dtype).items():
        for copy in (None, True, False) if array.size else ():
            try:
                plan = explain(array, backend.name, copy=copy)
            except CopyRequiredError:
                continue
            shared = shares_memory(array, convert(array, backend.name, copy=copy))
            _require(
                shared == plan.shares,
                f"a {kind} array with copy={copy}: planned {plan.route}, shared={shared}",
            )


def _copies_are_independent(backend: Backend) -> None:
    array = _ramp(backend)
    expected = array.copy()
    result = convert(array, backend.name, copy=True)
    array[...] = 0
    _require(_same_bits(result, expected), "a write to the source shows in a copy")
    _require(
        not shares_memory(result, convert(result, backend.name, copy=True)),
        "copy=True shares within the backend",
    )


def _views_outlive_their_sources(backend: Backend) -> None:
    expected = _ramp(backend)
    view = to_numpy(convert(_ramp(backend), backend.name, donate=True))
    gc.collect()
    churn = [convert(np.zeros_like(expected), backend.name) for _ in range(32)]
    _require(np.array_equal(view, expected) and churn, "a view changed after its source was dropped")


def _exports_are_views(backend: Backend) -> None:
    x = convert(_ramp(backend), backend.name)
    if explain(x, "numpy").shares:
        _require(np.shares_memory(to_numpy(x), to_numpy(x)), "export() copies, though describe() gives no obstacle")


def _the_fast_reader_agrees(backend: Backend) -> None:
    x = wait(convert(_ramp(backend), backend.name))
    read, info = backend.fast_reader(type(x)), backend.describe(x)
    fast_read = None if read is None else read(x)
    if fast_read is not None:
        _require(fast_read[0] == info.access, f"it gives the access {fast_read[0]!r}, and describe() {info.access!r}")
        if info.device.is_host:
            is_same = shares_memory(fast_read[1], backend.export(x))
        else:  # it gives a capsule
            is_same = _dlpack.managed_tensor(fast_read[1]).tensor.address == info.address
        _require(is_same, "its view is not of the memory that export() gives")


def _memory_is_released(backend: Backend) -> None:
    array = _ramp(backend).copy()
    alive = weakref.ref(array)
    wait(convert(array, backend.name, copy=True))
    del array
    gc.collect()
    _require(alive() is None, "a copy keeps its source alive")


def _promises_are_kept(backend: Backend) -> None:
    access = backend.capabilities().access
    frozen = np.frombuffer(_ramp(backend).tobytes(), _ramp(backend).dtype)
    if access != "flagged":
        _require(not shares_memory(frozen, convert(frozen, backend.name)), "read-only memory is shared by default")
    if access == "immutable":
        x = convert(_ramp(backend), backend.name)
        view = to_numpy(x)
        _require(not (view.flags.writeable and shares_memory(view, x)), "an immutable array gives a writable view")


def _own_arrays_pass_through(backend: Backend) -> None:
    x = convert(_ramp(backend), backend.name)
    _require(
        convert(x, backend.name) is x and convert(x, x) is x,
        "an array with nothing to change is not returned",
    )
    _require(is_ready(wait(x)), "an array is not ready after wait()")
    _require(np.array_equal(fetch(x).result(), _ramp(backend)), "fetch() gives other values")


def _other_dtypes_are_refused(backend: Backend) -> None:
    for name in set(_dtypes.STANDARD) - set(_held_dtypes(backend)):
        try:
            convert(np.zeros(2), backend.name, dtype=name)
        except UnsupportedDtypeError:
            continue
        raise AssertionError(f"{name} is accepted, though capabilities() does not list it")


def _an_isolated_argument_keeps_its_gradient(backend: Backend) -> None:
    autodiff, x = backend.autodiff(), convert(_ramp(backend), backend.name)
    if autodiff is None or to_numpy(x).dtype.kind != "f":
        return
    try:
        _, pullback, _ = autodiff.vjp(lambda primals: ([autodiff.isolate(primals[0])], []), [x])
    except NotImplementedError:  # it only differentiates other frameworks' functions
        return
    _require(_same_bits(pullback([x])[0], _ramp(backend)), "vjp does not follow isolate(), or stack() and x[0, ...]")


_CHECKS: tuple[Callable[[Backend], None], ...] = (
    _every_bit_arrives,
    _every_layout_arrives,
    _plans_are_true,
    _copies_are_independent,
    _views_outlive_their_sources,
    _exports_are_views,
    _the_fast_reader_agrees,
    _memory_is_released,
    _promises_are_kept,
    _own_arrays_pass_through,
    _other_dtypes_are_refused,
    _an_isolated_argument_keeps_its_gradient,
)


def check_backend(name: str) -> None:
    """Run the conformance suite on a registered backend. Raises an AssertionError that lists every failure."""
    backend = _registry.get(name)
    failures = []
    for check in _CHECKS:
        try:
            with policy(sync="allow"), warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".* not in C order", RuntimeWarning)  # a check insists on sharing
                check(backend)
        except Exception as error:
            failures.append(f"{check.__name__.strip('_').replace('_', ' ')}: {type(error).__name__}: {error}")
    if failures:
        raise AssertionError("\n  ".join([f"the backend {name!r} does not conform:", *failures]))
