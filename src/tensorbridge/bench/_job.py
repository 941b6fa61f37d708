"""The options of `convert` that a benchmark is given, and what they make the right result."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._core import _devices, _dtypes, _options
from .._core._dtypes import DType, NDArray
from .._core._errors import InvalidArgumentError, UnsupportedDtypeError
from .._runtime import _targets
from ..backends import _registry

Options = dict[str, Any]


def numeric_name(dtype: Any) -> str:
    name = _dtypes.name_of(_dtypes.resolve(dtype))
    if name not in _dtypes.NUMERIC:
        raise UnsupportedDtypeError(f"cannot benchmark {name}. Use one of: {', '.join(_dtypes.NUMERIC)}.")
    return name


def _device_name(device: Any) -> str:
    """Our name for any framework's device, since its own object means nothing in the benchmark's process."""
    _, found = _targets.read("numpy", device)
    if found is None or found.spread > 1 or found.kind in _devices.HOST_MEMORIES:
        raise InvalidArgumentError(f'cannot benchmark device={device!r}. Name one device, such as "cpu" or "cuda:0".')
    return str(found)


def normalise(given: Mapping[str, Any]) -> Options:
    """The options as plain literals, sorted and without defaults, so that one job has one spelling."""
    if not isinstance(given, Mapping):
        raise InvalidArgumentError(f"options={given!r} is not a dict. Pass one such as {{'dtype': 'float32'}}.")
    parsed, defaults = _options.parse(given), _options.Options()
    options = {name: getattr(parsed, name) for name in given}
    if parsed.by_kind:
        options["dtype"] = {kind: numeric_name(dtype) for kind, dtype in sorted(parsed.by_kind)}
    elif parsed.dtype is not None:
        options["dtype"] = numeric_name(parsed.dtype)
    if parsed.device is not None:
        options["device"] = _device_name(parsed.device)
    return {name: options[name] for name in sorted(options) if options[name] != getattr(defaults, name)}


def spell(options: Options) -> str:
    """The options as they are written in a call."""
    return ", ".join(f"{name}={value!r}" for name, value in options.items())


def cast_dtypes(options: Options) -> list[str]:
    """Every dtype that the options can cast to."""
    asked = options.get("dtype", {})
    return list(asked.values()) if isinstance(asked, dict) else [asked]


def cast_of(dtype: DType, options: Options) -> str | None:
    """The dtype that an array of `dtype` must be cast to, or None if it keeps its own."""
    asked = options.get("dtype")
    cast = asked.get(_dtypes.kind_of(dtype)) if isinstance(asked, dict) else asked
    return None if cast == _dtypes.name_of(dtype) else cast


def cast(values: Any, options: Options) -> Any:
    """What should come of `values`, worked out by NumPy."""
    name = cast_of(values.dtype, options)
    return values if name is None else values.astype(_dtypes.resolve(name))


def same_values(a: NDArray, b: NDArray) -> bool:
    """Whether the elements are equal, where a NaN equals any other NaN, and -0.0 differs from 0.0."""
    a, b = np.asarray(a), np.asarray(b)  # a subclass, such as one with a unit, has its own idea of equal
    if a.shape != b.shape:
        return False
    if a.dtype.kind == b.dtype.kind == "c":
        return same_values(a.real, b.real) and same_values(a.imag, b.imag)
    equal = a == b
    if all(_dtypes.is_inexact(x.dtype) and x.dtype.kind != "c" for x in (a, b)):
        equal &= np.signbit(a) == np.signbit(b)
    return bool(np.all(equal | ((a != a) & (b != b))))


def _is_protected(array: Any) -> bool:
    owner = _registry.find(array)
    return owner is not None and owner.describe(array).access in ("readonly", "immutable")


def unmet_demand(source: Any, result: Any, shared: bool, options: Options) -> str | None:
    """Which of `copy`, `order` and `writable` an array with the right values fails to honour."""
    backend = _registry.find(result)
    assert backend is not None
    info = backend.describe(result)
    if 0 in info.shape:
        return None
    if options.get("copy") is shared:
        return "it shares memory, against copy=True" if shared else "it copies, against copy=False"
    order = options.get("order")
    is_excused = order == "F" and backend.capabilities().layout == "c-preferred" and not shared  # JAX copies to C
    if order and not is_excused and not info.is_dense(order):
        return f"the result is not in {order} order"
    if options.get("writable") and (_is_protected(result) or (shared and _is_protected(source))):
        return "the result must not be written, against writable=True"
    return None
