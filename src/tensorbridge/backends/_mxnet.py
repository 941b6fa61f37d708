"""MXNet 1.9. It has no array protocols, so memory is reached through its C API."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.base import _LIB, check_call

from .._core import _deferred, _dlpack, _dtypes, _memory
from .._core._devices import CPU, Device, no_such_device
from .._core._dtypes import DType, NDArray
from .._core._errors import BridgeError, UnsupportedDtypeError
from .._core._feature_hooks import Arrivals, Background, Constructors, Storage, Tape
from .._core._hooks import Blocker, FastRead, FastReader, TypeTraits
from .._core._protocol import ArrayInfo, Backend, Capabilities, foreign_kind, refusal
from .._native._records import Adopter

_LEGACY = "mxnet.nd"
_DTYPES = frozenset({"bool", "int8", "uint8", "int32", "int64", "float16", "float32", "float64"})
_CAPABILITIES = Capabilities(
    "mxnet",
    access="queued",
    dtypes=_DTYPES,
    max_elements=None if mx.runtime.Features().is_enabled("INT64_TENSOR_SIZE") else 2**31 - 2,
    dlpack_devices=frozenset({"cuda"}),
    constant=True,
)
_ASYNC_OPERATOR = ctypes.c_int(4)
_HOST_CONTEXT = (ctypes.c_int32 * 2)(1, 0)
_MX_BOOL = (1, 1)  # MXNet predates DLPack's code for bool, and uses a one-bit unsigned integer


def _context(device: Device) -> Any:
    return mx.cpu() if device.is_host else mx.gpu(device.number or 0)


def _address(x: Any) -> int:
    """Only for a finished array: on any other it would race with the engine to allocate."""
    pointer = ctypes.c_void_p()
    check_call(_LIB.MXNDArrayGetData(x.handle, ctypes.byref(pointer)))
    return pointer.value or 0


def _numpy_shapes() -> Any:
    """Outside this mode, MXNet takes a scalar's shape, and an axis of length 0, for "unknown"."""
    return mx.util.np_shape(True)


def _numpy_style(x: Any) -> Any:
    return x if isinstance(x, mx.np.ndarray) else x.as_np_ndarray()


def _ask_engine(x: Any) -> bool:
    """Whether `x` is finished, which MXNet has no call for.

    An asynchronous operator runs inside the call that pushes it if its inputs are ready, and later if
    not. Ours does nothing, and its clean-up marks a flag.
    """
    flag = ctypes.c_int64()
    callbacks = (_deferred.libc.clock, ctypes.byref(flag), _deferred.mark)
    arrays = ((ctypes.c_void_p * 1)(x.handle), 1, None, 0)
    scheduling = (ctypes.byref(_ASYNC_OPERATOR), 0, b"tensorbridge")
    check_call(_LIB.MXEnginePushSyncND(*callbacks, _HOST_CONTEXT, *arrays, *scheduling))
    if flag.value:
        return True
    _deferred.when_marked(flag, 0)
    return False


@functools.cache
def _can_ask_engine() -> bool:
    try:
        return mx.__version__.startswith("1.9.") and _ask_engine(BACKEND.adopt(np.zeros(1, np.float32), CPU))
    except Exception:
        return False


def _read_finished(x: Any) -> FastRead | None:
    x = _data(x)
    dtype, shape = np.dtype(x.dtype), x.shape
    dense = (
        x.stype == "default" and _dtypes.name_of(dtype) in _DTYPES and shape is not None and min(shape, default=1) > 0
    )
    if not (dense and x.ctx.device_type != "gpu" and _ask_engine(x)):
        return None
    x.wait_to_read()  # at once, but it raises if the computation failed
    return FastRead("queued", _memory.view_at(_address(x), shape, None, dtype, x))


class _Tape(Tape):
    def is_differentiated(self, x: Any) -> bool:
        if not mx.autograd.is_recording():
            return False
        try:
            mx.autograd.get_symbol(_data(x))
        except mx.MXNetError:
            return False
        return True

    def _detach(self, x: Any) -> Any:
        return _data(x).detach()


class _Constructors(Constructors):
    def literal_dtypes(self) -> Mapping[str, str]:
        return {"int64": "float32", "float64": "float32"}

    def own_dtype(self, dtype: DType) -> DType:
        return dtype


class _Background(Background):
    def start_fetch(self, arrays: Sequence[Any]) -> Arrivals:
        # The engine runs each copy before any write that is queued later.
        places = [mx.cpu() if self.backend._on_host(x) else mx.cpu_pinned() for x in arrays]
        with mx.autograd.pause(), _numpy_shapes():
            snapshots = [_numpy_style(_data(x)).copyto(place) for x, place in zip(arrays, places, strict=True)]
        return lambda: [snapshot.asnumpy() for snapshot in snapshots]


class _Storage(Storage):
    def assign_at(self, x: Any, index: Any, value: Any) -> None:
        with mx.autograd.pause(), _numpy_shapes():
            _numpy_style(_data(x))[_numpy_style(index) if isinstance(index, mx.nd.NDArray) else index] = _numpy_style(
                value
            )

    def regions(self, x: Any) -> list[ArrayInfo]:
        info = self.backend.describe(x)
        if info.refusal is not None:
            return [info]
        self.backend.wait(x)
        return [info._replace(address=_address(_data(x)))]


class MXNetBackend(Backend):
    name = "mxnet"

    def owns(self, x: object) -> bool:
        return isinstance(x, mx.nd.NDArray | mx.gluon.Parameter)

    def capabilities(self) -> Capabilities:
        return _CAPABILITIES

    def describe(self, x: Any) -> ArrayInfo:
        x = _data(x)
        dtype = np.dtype(x.dtype)
        problem: BridgeError | None = None
        if x.stype != "default":
            problem = foreign_kind("a sparse MXNet array", 'Call x.tostype("default") first')
        elif _dtypes.name_of(dtype) not in _DTYPES:
            problem = UnsupportedDtypeError(f"MXNet's {dtype} is not supported. Cast it to float32 first.")
        elif x.shape is None or -1 in x.shape:
            problem = refusal("an MXNet array of unknown shape", "Compute it first")
        return ArrayInfo(
            self.name,
            tuple(x.shape or ()),
            dtype,
            device=self.parse_device(x.ctx) or CPU,
            access="queued",
            ready=None,
            refusal=problem,
            traced=_Tape(self).is_differentiated(x),
        )

    def export(self, x: Any) -> NDArray:
        x = _data(x)
        if not self._on_host(x):
            return x.asnumpy()
        x.wait_to_read()
        return _memory.view_at(_address(x), x.shape, None, np.dtype(x.dtype), x)

    def adopt(self, view: NDArray, device: Device) -> Any:
        if not view.size:
            return mx.np.empty(view.shape, view.dtype, ctx=mx.cpu())
        return self.adopt_dlpack(_dlpack.from_view(view), device)

    def fast_reader(self, kind: type) -> FastReader | None:
        return _read_finished if _can_ask_engine() else None

    def is_ready(self, x: Any) -> bool | None:
        return _ask_engine(_data(x)) if _can_ask_engine() else None

    def wait(self, x: Any) -> None:
        _data(x).wait_to_read()

    def assign(self, x: Any, value: Any) -> None:
        if value.size:
            with mx.autograd.pause(), _numpy_shapes():
                value.copyto(_numpy_style(_data(x)))
            # The engine reads `value` later, and the borrower may still hold it.
            self.wait(x)

    def device_of(self, x: Any) -> Device | None:
        x = _data(x)
        device = self.parse_device(x.ctx) or CPU
        return device if isinstance(x, mx.np.ndarray) else device._replace(detail=_LEGACY)

    def parse_device(self, device: Any) -> Device | None:
        if not isinstance(device, mx.Context):
            return None
        return Device("cuda", device.device_id) if device.device_type == "gpu" else CPU

    def resolve_device(self, device: Device | None) -> Device:
        if device is None or device.is_host:
            return CPU if device is None or device.detail != _LEGACY else device
        count = mx.context.num_gpus()
        if device.kind != "cuda" or (device.number or 0) >= count or device.spread > 1:
            raise no_such_device(self.name, device, ["cpu", *(f"cuda:{n}" for n in range(count))])
        return device._replace(number=device.number or 0)

    def transform(self, x: Any, dtype: DType, order: str, device: Device) -> Any:
        x = _numpy_style(_data(x))
        with _numpy_shapes():
            moved = x.as_in_ctx(_context(device))
            return moved.astype(dtype, copy=moved is x)

    def upload(self, view: NDArray, device: Device) -> Any:
        with _numpy_shapes():
            return mx.np.array(view, dtype=view.dtype, ctx=_context(device))

    def export_dlpack(self, x: Any, stream: int | None) -> object:
        capsule = _data(x).to_dlpack_for_write()
        tensor = _dlpack.managed_tensor(capsule).tensor
        if (tensor.code, tensor.bits) == _MX_BOOL:
            tensor.code, tensor.bits = _dlpack.type_code(np.dtype(bool))
        return capsule

    def adopt_dlpack(self, capsule: object, device: Device) -> Any:
        managed = _dlpack.managed_tensor(capsule)
        tensor = managed.tensor
        if (tensor.code, tensor.bits) == _dlpack.type_code(np.dtype(bool)):
            tensor.code, tensor.bits = _MX_BOOL
        tensor.strides = None  # C order was checked, and MXNet objects to any stride on a unit axis
        handle = ctypes.c_void_p()
        check_call(_LIB.MXNDArrayFromDLPackEx(ctypes.byref(managed), False, ctypes.byref(handle)))
        _dlpack.mark_used(capsule)
        return mx.np.ndarray(handle=handle)

    def _present(self, result: Any, device: Device) -> Any:
        result = _data(result)
        if result.stype != "default":
            return result
        return result.as_nd_ndarray() if device.detail == _LEGACY else _numpy_style(result)

    def _adopter(self, dtype: DType, device: Device, row_major: bool) -> Adopter:
        return Adopter(from_view=lambda view: self._present(self.adopt(view, device), device))

    def _traits(self, kind: type) -> TypeTraits:
        return TypeTraits(is_intact=kind is mx.np.ndarray)

    def _tape_hooks(self) -> _Tape:
        return _Tape(self)

    def _constructor_hooks(self) -> _Constructors:
        return _Constructors(self)

    def _background_hooks(self) -> _Background:
        return _Background(self)

    def _storage_hooks(self) -> _Storage:
        return _Storage(self)

    def blockers(self) -> Sequence[Blocker]:
        names = "item asscalar __float__ __int__ __bool__ __repr__ __str__ __format__"
        return [
            Blocker(kind, name, copies=name in ("asnumpy", "tolist"))
            for kind in (mx.nd.NDArray, mx.np.ndarray)
            for name in [*names.split(), "asnumpy", "tolist"]
            if name in vars(kind)
        ]

    def _fast_routes(self) -> dict[str, str | None]:
        reason = f"it failed its self-check on MXNet {mx.__version__}, so waits are timed instead"
        return {"readiness probe": None if _can_ask_engine() else reason}


def _data(x: Any) -> Any:
    return x.data() if isinstance(x, mx.gluon.Parameter) else x


BACKEND = MXNetBackend()
