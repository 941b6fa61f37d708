"""Asking about an array or a dtype without converting anything."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from .._core import _dlpack, _dtypes
from .._core._devices import CPU
from .._core._dtypes import DType
from .._core._options import Options
from .._core._protocol import Backend
from .._distributed import sharding_of
from .._plan import _casts
from .._runtime import _targets
from .._sources import _protocols, _sparse, _tables, _wrappers, open_view
from ..backends import _registry


@dataclass(frozen=True)
class Description:
    """What `describe` returns.

    Attributes:
        backend: The name that `backend_of` gives.
        shape: The lengths of the axes, with None or a symbol for one that is not known.
        dtype: NumPy's dtype for it, or None if NumPy has none.
        device: Its device, such as `"cuda:0"`, or None for a placeholder that lives nowhere.
        ready: Whether its values have been computed, or None if the framework cannot tell.
    """

    backend: str
    shape: tuple[Any, ...]
    dtype: DType | None
    device: str | None
    ready: bool | None

    local_shape: ClassVar[tuple[int, ...] | None] = None
    """For an array that spans processes, the shape of this process's part."""


@dataclass(frozen=True)
class SpanningDescription(Description):
    """Apart, because programs unpack a description into five names."""

    local_shape: tuple[int, ...] | None = None  # type: ignore[misc]


def describe(x: Any, /) -> Description:
    """Return the backend, shape, NumPy dtype, device and readiness of anything that `convert` takes.

    It never waits, and computes, loads or transfers nothing. Lists and images have to be read on the host.
    """
    x = _wrappers.framework_array(x)
    if (owner := _registry.find(x)) is not None:
        return _describe_owned(x, owner)
    name = _protocols.name_of(x)
    if _sparse.matrix_backend(type(x)) == "cupy":
        return Description(name, x.shape, x.dtype, describe(x.data).device, describe(x.data).ready)
    if (table := _tables.describe(x)) is not None:
        return Description(name, *table, str(CPU), True)
    if isinstance(getattr(x, "dtype", None), np.dtype) and hasattr(x, "shape") and _is_on_host(x):
        is_lazy = hasattr(x, "compute") and bool(getattr(x, "chunks", None))
        return Description(name, tuple(x.shape), x.dtype, str(CPU), not is_lazy)
    info = open_view(x).info
    return Description(name, info.shape, info.dtype, str(info.device), info.ready)


def _is_on_host(x: Any) -> bool:
    if hasattr(x, "__dlpack_device__"):
        return x.__dlpack_device__()[0] in _dlpack.HOST_TYPES
    return not hasattr(x, "__cuda_array_interface__")


def _describe_owned(x: Any, owner: Backend) -> Description:
    if (adapter := _sparse.adapter_of(x)) is not None:
        values = describe(adapter.values_of(x))
        return Description(owner.name, adapter.shape_of(x), values.dtype, values.device, values.ready)
    info = owner.describe(x)
    device = info.device if info.refusal is None else owner.device_of(x)
    dtype = None if info.dtype == np.dtype("V1") and info.refusal is not None else info.dtype
    ready = owner.is_ready(x) if info.ready is None and info.refusal is None else info.ready
    if (hooks := sharding_of(x)) is not None:
        where = f"{info.device} across processes"
        return SpanningDescription(owner.name, info.shape, dtype, where, owner.is_ready(x), hooks.local_shape(x))
    return Description(owner.name, info.shape, dtype, device and str(device), ready)


def dtype_for(dtype: Any, to: Any, /) -> Any:
    """Return the target's own object for a dtype: `dtype_for("bfloat16", "torch")` is `torch.bfloat16`.

    `dtype` is a name or any framework's dtype, and `to` is as for `convert`. A dtype that the target cannot hold
    raises `UnsupportedDtypeError`.
    """
    wanted, (backend, device) = _dtypes.resolve(dtype), _targets.identify(to)
    can = backend.capabilities() if device is None else backend._capabilities_on(device)
    if can.dtypes is not None and (_dtypes.name_of(wanted) not in can.dtypes or not wanted.isnative):
        raise _casts.cannot_hold(wanted, can, Options(dtype=wanted))
    return backend._constructor_hooks().own_dtype(wanted)
