"""Sources that no backend owns: objects with an array protocol, scalars and nested lists.

Each is opened as an array that a backend does own, plus what is known about its origin.
"""

from __future__ import annotations

import array
import sys
from typing import Any

import numpy as np

from .. import _dlpack
from .._devices import Device
from .._dtypes import NDArray
from .._errors import (
    BackendUnavailableError,
    BridgeError,
    DeviceError,
    LossyConversionError,
    UnsupportedArrayError,
)
from .._text import type_name
from . import _registry
from ._protocol import ArrayInfo, Backend, refusal

_PROTOCOLS = (
    "__dlpack__",
    "__cuda_array_interface__",
    "__array_interface__",
    "__array_struct__",
    "__array__",
)
_EXACT_INTEGERS = 2**53  # float64 holds every integer up to here


def has_protocol(x: object) -> bool:
    """Asked of the type where possible, because a protocol property may do real work."""
    if isinstance(x, type | str | bytes):
        return False
    own = getattr(x, "__dict__", None) or ()
    found = any(hasattr(type(x), name) or name in own for name in _PROTOCOLS)
    return found or isinstance(x, memoryview | array.array)


def name_of(x: object) -> str:
    package = type(x).__module__.partition(".")[0]
    return "python" if package == "builtins" else package


def open_array(x: Any) -> tuple[Backend, Any, ArrayInfo]:
    """The backend that can read `x`, the array to give it, and the description of `x`."""
    _refuse_lossy_kinds(x)
    try:
        if _is_on_cuda(x):
            return _open_on_cuda(x)
        view, fresh = host_view(x)
    except (BridgeError, MemoryError):
        raise
    except Exception as error:
        raise UnsupportedArrayError(
            f"cannot read this {type_name(x)} ({type(error).__name__}: {error}). "
            "Convert it to NumPy with its own library."
        ) from error
    _check_columns(x, view)
    obstacle = f"a {type_name(x)} has to build an array to give one" if fresh else None
    info = ArrayInfo.of_view(name_of(x), view, obstacle=obstacle, fresh=fresh)
    return _registry.get("numpy"), view, info


def host_view(x: Any) -> tuple[NDArray, bool]:
    """`x` as a NumPy array, and whether that had to be built for this call."""
    failure = None
    if hasattr(x, "__dlpack__"):
        try:
            return _dlpack_view(x), False
        except Exception as error:  # Arrow's bit-packed booleans, say, which the next protocol reads
            failure = error
    interface = getattr(x, "__array_interface__", None)
    if interface is not None:
        view = np.asarray(_Interface(interface, x))
        # PIL hands over a new bytes object each time.
        return view, isinstance(interface.get("data"), bytes)
    try:
        buffer = memoryview(x)
    except (TypeError, BufferError, ValueError):
        pass
    else:
        return np.asarray(buffer), False
    if hasattr(x, "__array__") or hasattr(x, "__array_struct__"):
        return _array_method_view(x)
    raise failure or UnsupportedArrayError(
        f"cannot convert a {type_name(x)}: it is not an array. Pass an array, an object with an array or "
        "buffer protocol, a number or a nested list; for a container of arrays, use convert_tree."
    )


class _Interface:
    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__ = interface
        self.owner = owner
        if interface.get("data") is None:
            self.__array_interface__ = {**interface, "data": memoryview(owner)}  # type: ignore[arg-type]


def _dlpack_view(x: Any) -> NDArray:
    if hasattr(x, "__dlpack_device__") and x.__dlpack_device__()[0] not in _dlpack.HOST_TYPES:
        raise _unreachable(x)
    capsule = _dlpack.request(x)
    if _dlpack.managed_tensor(capsule).tensor.device_type not in _dlpack.HOST_TYPES:
        raise _unreachable(x)
    return _dlpack.to_view(capsule)


def _unreachable(x: object) -> DeviceError:
    return DeviceError(f"this {type_name(x)} is on a device other than the CPU or CUDA. Move it with its own library.")


def _array_method_view(x: Any) -> tuple[NDArray, bool]:
    """Whether __array__ copies is found by asking twice: NumPy 1 and many libraries cannot say."""
    first = np.asanyarray(x)
    if type(first) is not np.ndarray:
        problem = _registry.get("numpy").describe(first).refusal
        if problem is not None:
            raise problem
        first = np.asarray(first)
    # An array that owns its memory and that only we refer to needs no second opinion.
    private = first.base is None and sys.getrefcount(first) <= _LONE_REFERENCES
    return first, private or (bool(first.size) and not np.may_share_memory(first, np.asarray(x)))


def _count_lone_references() -> int:
    lone = np.empty(0)
    return sys.getrefcount(lone)


_LONE_REFERENCES = _count_lone_references()


def _is_on_cuda(x: Any) -> bool:
    if hasattr(x, "__dlpack_device__"):
        try:
            return x.__dlpack_device__()[0] in (_dlpack.CUDA, _dlpack.CUDA_MANAGED)
        except (TypeError, BufferError, NotImplementedError):
            return False
    return hasattr(x, "__cuda_array_interface__")


def _open_on_cuda(x: Any) -> tuple[Backend, Any, ArrayInfo]:
    """Wrap foreign device memory, without copying, in a framework that can work with it."""
    usable = [name for name in ("cupy", "torch") if _registry.is_installed(name)]
    if not usable:
        raise BackendUnavailableError(
            f'reading a {type_name(x)} on CUDA needs CuPy or torch. Install one: pip install "tensorbridge[cupy]"'
        )
    problems = []
    for name in usable:
        try:
            carrier = _registry.get(name)
            carrier.resolve_device(Device("cuda"))
        except BridgeError as error:
            problems.append(error)
            continue
        wrapped, read_only = _wrap(x, carrier)
        info = carrier.describe(wrapped)
        return (
            carrier,
            wrapped,
            info._replace(backend=name_of(x), access="readonly" if read_only else "writable"),
        )
    raise problems[0]


def _wrap(x: Any, carrier: Backend) -> tuple[Any, bool]:
    """`x` as an array of `carrier`, ordered on its current stream, and whether it is read-only."""
    if not hasattr(x, "__dlpack__"):
        interface = x.__cuda_array_interface__
        if interface.get("mask") is not None:
            raise refusal(f"the masked {type_name(x)}", "Fill it first")
        if carrier.name == "torch":
            _refuse_reversed(x, interface.get("strides"))
        return carrier._from_cuda_interface(x, interface), bool(interface["data"][1])  # type: ignore[attr-defined]
    device = Device("cuda", x.__dlpack_device__()[1])
    capsule = _dlpack.request(x, stream=carrier.consumer_stream(device))
    managed = _dlpack.managed_tensor(capsule)
    tensor = managed.tensor
    if tensor.strides and carrier.name == "torch":
        _refuse_reversed(x, tensor.strides[: tensor.ndim])
    tensor.device_type = _dlpack.CUDA
    tensor.data, tensor.byte_offset = tensor.address, 0
    read_only = _dlpack.is_read_only(managed)
    return carrier.adopt_dlpack(capsule, device), read_only


def _refuse_reversed(x: object, strides: Any) -> None:
    if min(strides or (), default=0) < 0:  # torch would abort
        raise UnsupportedArrayError(
            f"this {type_name(x)} has a negative stride, and only CuPy can read that on CUDA. "
            "Install CuPy, or make the array contiguous with its own library."
        )


def _refuse_lossy_kinds(x: Any) -> None:
    """Kinds whose protocols succeed, and silently give something else."""
    if hasattr(x, "nnz") and (hasattr(x, "toarray") or hasattr(x, "todense")):
        raise refusal(f"the sparse {type_name(x)}", "Call x.toarray() or x.todense() first")
    if _has_nulls(x):
        raise UnsupportedArrayError(
            f"cannot convert this {type_name(x)}: it has nulls, which a dense array cannot mark. "
            "Fill them (fill_null, fillna) or drop them first."
        )


def _columns(x: Any) -> list[Any] | None:
    package = name_of(x)
    if package == "pandas" and hasattr(x, "columns"):
        return [column for _, column in x.items()]
    if package == "pyarrow" and hasattr(x, "columns"):
        return list(x.columns)
    return x.get_columns() if package == "polars" and hasattr(x, "get_columns") else None


def _has_nulls(x: Any) -> bool:
    columns = _columns(x)
    if columns is not None:
        return any(map(_has_nulls, columns))
    if name_of(x) == "pandas":
        # In a plain NumPy column NaN is a value. In any other, a missing entry is a mask.
        return not isinstance(getattr(x, "dtype", None), np.dtype) and bool(x.isna().any())
    count = getattr(x, "null_count", 0)
    return bool(count() if callable(count) else count)


def _check_columns(x: Any, view: NDArray) -> None:
    """A table of mixed columns becomes floats, which cannot hold every 64-bit integer."""
    if view.dtype.kind not in "fc" or view.ndim != 2:
        return
    for column in map(np.asarray, _columns(x) or ()):
        if column.dtype.kind in "iu" and column.size and max(-int(column.min()), int(column.max())) > _EXACT_INTEGERS:
            check_exact([int(value) for value in column], x)


def check_exact(integers: list[int], origin: object) -> None:
    for value in integers:
        if abs(value) > _EXACT_INTEGERS and int(float(value)) != value:
            raise LossyConversionError(
                f"this {type_name(origin)} mixes kinds of number, so it becomes floats, which would change "
                f"{value}. Convert the integers separately, or cast them yourself first."
            )
