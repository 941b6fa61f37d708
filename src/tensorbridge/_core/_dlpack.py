"""Reading and adjusting DLPack capsules, for the cases that NumPy's own import does not cover."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._native import accelerator
from . import _dtypes, _memory
from ._dtypes import DType, NDArray
from ._errors import UnsupportedArrayError, UnsupportedDtypeError
from ._imports import load

CPU, CUDA, CUDA_PINNED, ROCM_PINNED, CUDA_MANAGED = 1, 2, 3, 11, 13
HOST_TYPES = (CPU, CUDA_PINNED, ROCM_PINNED)
LEGACY_STREAM, PER_THREAD_STREAM = 1, 2

_KIND_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_EXTENDED_CODES = {"bfloat16": 4} | {name: 7 + n for n, name in enumerate(_dtypes.FLOAT8)}
_NUMPY_CODES = (0, 1, 2, 5)  # NumPy exports neither bfloat16 nor, before 1.25, bool
_READ_ONLY = 1
_NUMPY_DELETER_NEEDS_GIL = np.__version__.startswith(("1.23.", "1.24."))
# A capsule borrows its name, so these must outlive every capsule.
_USED_NAMES = {b"dltensor": b"used_dltensor", b"dltensor_versioned": b"used_dltensor_versioned"}


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )

    @property
    def address(self) -> int:
        return (self.data or 0) + self.byte_offset


_Deleter = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)


class _Legacy(ctypes.Structure):
    _fields_ = (("tensor", Tensor), ("context", ctypes.c_void_p), ("deleter", _Deleter))


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", _Deleter),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    )


def _python_api(name: str, result: Any, *arguments: Any) -> Any:
    # A prototype of our own, because other libraries change the shared ones on ctypes.pythonapi.
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, *arguments)((name, ctypes.pythonapi))


_get_name = _python_api("PyCapsule_GetName", ctypes.c_char_p)
_get_pointer = _python_api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.c_char_p)
_set_name = _python_api("PyCapsule_SetName", ctypes.c_int, ctypes.c_char_p)


def managed_tensor(capsule: object) -> _Legacy | _Versioned:
    """The structure inside an unused capsule. It is valid only while the capsule lives."""
    name = _get_name(capsule) if type(capsule).__name__ == "PyCapsule" else None
    if name == b"dltensor":
        return _Legacy.from_address(_get_pointer(capsule, name))
    if name == b"dltensor_versioned":
        managed = _Versioned.from_address(_get_pointer(capsule, name))
        if managed.major == 1:
            return managed
    raise UnsupportedArrayError(
        f"__dlpack__ returned {capsule!r}, not an unused capsule of DLPack 0.x or 1.x. "
        "Convert the array to NumPy with its own library."
    )


def mark_used(capsule: object) -> None:
    """Record that the consumer, not the capsule, now calls the deleter."""
    _set_name(capsule, _USED_NAMES[_get_name(capsule)])


def type_code(dtype: DType) -> tuple[int, int]:
    """DLPack's (code, bits) for a numeric dtype."""
    name = _dtypes.name_of(dtype)
    return _EXTENDED_CODES[name] if name in _EXTENDED_CODES else _KIND_CODES[dtype.kind], dtype.itemsize * 8


def dtype_of(tensor: Tensor) -> DType:
    for name in _dtypes.NUMERIC:
        dtype = _dtypes.from_name(name)
        if dtype is not None and (*type_code(dtype), 1) == (tensor.code, tensor.bits, tensor.lanes):
            return dtype
    raise UnsupportedDtypeError(
        f"the DLPack type with code {tensor.code}, {tensor.bits} bits and {tensor.lanes} lanes has no "
        "NumPy dtype. Cast the array with its own library first."
    )


def is_read_only(managed: _Legacy | _Versioned) -> bool:
    """A legacy capsule cannot say, and Arrow's immutable memory comes in one."""
    return isinstance(managed, _Legacy) or bool(managed.flags & _READ_ONLY)


class _Owner:
    def __init__(self, managed: _Legacy | _Versioned) -> None:
        self._managed = managed
        self._address = ctypes.addressof(managed)

    def __del__(self) -> None:
        if self._managed.deleter:
            self._managed.deleter(self._address)


def view_of(producer: Any) -> NDArray:
    """The memory of a producer that is on the host. Ours is the slow way, for bfloat16 and for old NumPy."""
    if _NUMPY_READS_FLAGS:
        try:
            return np.from_dlpack(producer)
        except Exception:
            pass
    return consume(request(producer))


def consume(capsule: object) -> NDArray:
    managed = managed_tensor(capsule)
    tensor = managed.tensor
    if tensor.device_type not in HOST_TYPES:
        raise BufferError("the memory is not on the host")
    dtype = dtype_of(tensor)
    shape = tensor.shape[: tensor.ndim] if tensor.ndim else []
    strides = [step * dtype.itemsize for step in tensor.strides[: tensor.ndim]] if tensor.strides else None
    mark_used(capsule)
    owner = _Owner(managed)
    return _memory.view_at(tensor.address, shape, strides, dtype, owner, writable=not is_read_only(managed))


def from_view(view: NDArray, defers: bool = False) -> object:
    """A legacy capsule of any numeric view, read-only or not, whose deleter is safe on any thread.

    Without the accelerator, the deleter takes the GIL, unless it `defers` to `_deferred.reap_all`.
    """
    code = type_code(view.dtype)[0]
    capsule = None if accelerator is None else accelerator.to_capsule(view, code)
    if capsule is not None:
        return capsule
    view = _memory.tidy(view, unlock=True)
    capsule = (view if code in _NUMPY_CODES else _memory.as_bits(view)).__dlpack__()
    if code not in _NUMPY_CODES:
        managed_tensor(capsule).tensor.code = code
    if defers or _NUMPY_DELETER_NEEDS_GIL:
        load("._deferred", __package__).defer_deleter(managed_tensor(capsule))
    return capsule


def request(producer: Any, **options: Any) -> object:
    """Ask for a versioned capsule, which can say read-only, and settle for a legacy one."""
    try:
        return producer.__dlpack__(max_version=(1, 0), **options)
    except TypeError as error:
        if type(error) is not TypeError:  # the producer's own refusal, not an unknown argument
            raise
        return producer.__dlpack__(**options)


def set_layout(capsule: object, shape: Sequence[int], strides: Sequence[int]) -> None:
    """Overwrite a capsule's shape and element strides, keeping the number of axes."""
    tensor = managed_tensor(capsule).tensor
    for axis in range(tensor.ndim):
        tensor.shape[axis], tensor.strides[axis] = shape[axis], strides[axis]


class Exported:
    """A capsule whose stream ordering is settled, for consumers that accept only a producer object."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        tensor = managed_tensor(self._capsule).tensor
        return tensor.device_type, tensor.device_id


# Before 2.2.5, NumPy's import makes every array read-only.
_NUMPY_READS_FLAGS = np.from_dlpack(np.zeros(1)).flags.writeable and (
    not np.from_dlpack(Exported(np.zeros(1).__dlpack__())).flags.writeable
)
