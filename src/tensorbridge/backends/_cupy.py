"""CuPy, whose arrays live only on CUDA devices."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import cupy
import numpy as np

from .._core import _dlpack, _dtypes, _memory
from .._core._devices import Device, no_such_device
from .._core._dtypes import DType, NDArray
from .._core._feature_hooks import Arrivals, Background, Constructors, Storage, Streams, Tape
from .._core._hooks import Allocator, Blocker, FastRead, FastReader, TypeTraits
from .._core._imports import load
from .._core._protocol import ArrayInfo, Backend, Capabilities
from .._core._sparse import SparseAdapter

_HAS_BFLOAT16 = int(cupy.__version__.split(".")[0]) >= 14 and np.lib.NumpyVersion(np.__version__) >= "2.1.2"
_HAS_CUDA_DRIVER = not cupy.cuda.runtime.is_hip
_CAPABILITIES = Capabilities(
    "cupy",
    dtypes=frozenset(_dtypes.STANDARD) | ({"bfloat16"} if _HAS_BFLOAT16 else set()),
    layout="forward",
    dlpack_devices=frozenset({"cuda"} if _HAS_CUDA_DRIVER else ()),
    orders_streams=True,
    downloads_in_place=True,
    names_stream=_HAS_CUDA_DRIVER,
    uploads="blocking",
    constant=True,
    lives_on_host=False,
)
_current_stream = cupy.cuda.get_current_stream


def _read_dense(x: Any) -> FastRead | None:
    """The export would garble other strides, and refuses other dtypes."""
    if x.size and x.dtype.kind in "biufc" and (x._c_contiguous or x._f_contiguous):
        return FastRead("writable", x.__dlpack__(stream=-1))
    return None


@functools.cache
def _side_stream(number: int | None) -> Any:
    with cupy.cuda.Device(number):
        return cupy.cuda.Stream(non_blocking=True)


@contextlib.contextmanager
def _on_streams(streams: dict[int, Any], current: int) -> Iterator[None]:
    """Give each of these GPUs its stream, and make the GPU `current` so."""
    with contextlib.ExitStack() as stack:
        for number, stream in streams.items():
            stack.enter_context(cupy.cuda.Device(number))
            stack.enter_context(stream)
        with cupy.cuda.Device(current):
            yield


def _copy_on_device(x: Any, dtype: DType, order: str) -> Any:
    """`astype` compiles a kernel even to copy bytes."""
    as_it_lies = (x.flags.c_contiguous and order != "F") or (x.flags.f_contiguous and order != "C")
    if dtype != x.dtype or not as_it_lies:
        return x.astype(dtype, order=order, copy=True)
    out = cupy.empty(x.shape, dtype, "C" if x.flags.c_contiguous else "F")
    out.data.copy_from_device_async(x.data, x.nbytes)
    return out


class _Tape(Tape):
    def is_differentiated(self, x: Any) -> bool:
        return False


class _Constructors(Constructors):
    def own_dtype(self, dtype: DType) -> DType:
        return dtype


class _Streams(Streams):
    current_gpu = staticmethod(cupy.cuda.runtime.getDevice)

    def is_idle(self, device: Device) -> bool:
        if _HAS_CUDA_DRIVER:
            return load(".._cuda._driver", __package__).is_idle(device.number, self.backend.consumer_stream(device))
        with cupy.cuda.Device(device.number):
            return bool(_current_stream().done)

    def drain(self, device: Device) -> None:
        with cupy.cuda.Device(device.number):
            _current_stream().synchronize()

    def work_stream(self, device: Device) -> tuple[int | None, object]:
        stream = _current_stream(device.number)
        return stream.ptr or _dlpack.LEGACY_STREAM, stream

    def from_cuda_interface(self, owner: object, interface: dict[str, Any]) -> Any:
        # Built by hand, because cupy.asarray blocks the host on the producer's stream, and may copy.
        dtype, shape = np.dtype(interface["typestr"]), interface["shape"]
        if 0 in shape:
            return cupy.empty(shape, dtype)
        memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(interface["data"][0], 0, owner), 0)
        with memory.device:
            if interface.get("stream") is not None:
                event = cupy.cuda.Event(disable_timing=True)
                cupy.cuda.runtime.eventRecord(event.ptr, interface["stream"])
                _current_stream().wait_event(event)
            return cupy.ndarray(shape, dtype, memory, interface.get("strides"))


class _Background(Background):
    def start_fetch(self, arrays: Sequence[Any]) -> Arrivals:
        """For ROCm, and for dtypes that are not numbers."""
        snapshots, events = [], []
        for x in arrays:
            with x.device:
                snapshots.append(x.copy())
                events.append(_current_stream().record())

        def finish() -> list[NDArray]:
            for event in events:
                event.synchronize()
            return [snapshot.get() for snapshot in snapshots]

        return finish

    def settings(self, device: Device | None) -> contextlib.AbstractContextManager[Any]:
        if device is None and not load(".._cuda._driver", __package__).is_in_use():
            return contextlib.nullcontext()
        streams = {number: _current_stream(number) for number in range(cupy.cuda.runtime.getDeviceCount())}
        current = cupy.cuda.runtime.getDevice() if device is None or device.number is None else device.number
        # The other thread cannot have this one's per-thread stream, but the legacy stream is ordered with that.
        for number, stream in streams.items():
            streams[number] = cupy.cuda.Stream.null if stream.ptr == _dlpack.PER_THREAD_STREAM else stream
        return _on_streams({n: stream for n, stream in streams.items() if stream.ptr or n == current}, current)

    def side_stream(self, device: Device) -> contextlib.AbstractContextManager[Any]:
        number = device.number or 0
        return _on_streams({number: _side_stream(number)}, number)

    def claim(self, x: Any, device: Device) -> Any:
        # CuPy's pool would give the memory straight back to the stream that allocated it.
        lease = load(".._cuda._leases", __package__).Lease(x, self.backend, device)
        memory = cupy.cuda.UnownedMemory(x.data.mem.ptr, x.data.mem.size, lease, device.number)
        return cupy.ndarray(x.shape, x.dtype, cupy.cuda.MemoryPointer(memory, x.data.ptr - memory.ptr), x.strides)


class _Storage(Storage):
    def assign_at(self, x: Any, index: Any, value: Any) -> None:
        if isinstance(index, tuple):
            self.backend.assign(x[index], value)
        else:
            with x.device:
                x[index] = value


class CuPyBackend(Backend):
    name = "cupy"

    def owns(self, x: object) -> bool:
        return isinstance(x, cupy.ndarray)

    def capabilities(self) -> Capabilities:
        return _CAPABILITIES

    def describe(self, x: Any) -> ArrayInfo:
        managed = bool(x.size) and x.__dlpack_device__()[0] == _dlpack.CUDA_MANAGED
        device = Device("cuda", x.device.id)
        return ArrayInfo(
            self.name,
            x.shape,
            x.dtype,
            x.strides,
            x.data.ptr,
            device,
            ready=self.is_ready(x),
            managed=managed,
        )

    def export(self, x: Any) -> NDArray:
        if self.describe(x).managed:
            return _memory.view_at(x.data.ptr, x.shape, x.strides, x.dtype, x)
        return x.get()

    def adopt(self, view: NDArray, device: Device) -> Any:
        return self.upload(view, device)

    def fast_reader(self, kind: type) -> FastReader | None:
        tells_layout = hasattr(kind, "_c_contiguous") and hasattr(kind, "_f_contiguous")  # `flags` builds an object
        return _read_dense if _HAS_CUDA_DRIVER and tells_layout else None

    def is_ready(self, x: Any) -> bool:
        return _Streams(self).is_idle(self.device_of(x))

    def wait(self, x: Any) -> None:
        _Streams(self).drain(self.device_of(x))

    def assign(self, x: Any, value: Any) -> None:
        with x.device:
            if x.flags.c_contiguous and value.flags.c_contiguous:
                x.data.copy_from_device_async(value.data, x.nbytes)
            else:
                cupy.copyto(x, value)

    def device_of(self, x: Any) -> Device:
        return Device("cuda", x.device.id)

    def parse_device(self, device: Any) -> Device | None:
        return Device("cuda", device.id) if isinstance(device, cupy.cuda.Device) else None

    def resolve_device(self, device: Device | None) -> Device:
        device = device or Device("cuda")
        try:
            count = cupy.cuda.runtime.getDeviceCount()
        except RuntimeError:  # no driver
            count = 0
        if device.kind != "cuda" or (device.number or 0) >= count or device.spread > 1:
            raise no_such_device(self.name, device, [f"cuda:{n}" for n in range(count)])
        return Device("cuda", cupy.cuda.runtime.getDevice() if device.number is None else device.number)

    def transform(self, x: Any, dtype: DType, order: str, device: Device) -> Any:
        with x.device:
            if x.dtype.kind == "c" and dtype.kind not in "cb":
                x = x.real
            if device.number == x.device.id:
                return _copy_on_device(x, dtype, order)
            x = x.astype(dtype, order="F" if order == "F" else "C", copy=False)
            stream = _current_stream()
        with cupy.cuda.Device(device.number):
            out = cupy.empty_like(x)
            allocated = _current_stream().record()
        # The peer copy runs on the source's stream, so later writes to the source queue behind it.
        with x.device:
            stream.wait_event(allocated)
            out.data.copy_from_device_async(x.data, x.nbytes, stream)
            copied = stream.record()
        with out.device:
            _current_stream().wait_event(copied)
        return out

    def upload(self, view: NDArray, device: Device) -> Any:
        with cupy.cuda.Device(device.number):
            out = cupy.empty(view.shape, view.dtype, "C" if view.flags.c_contiguous else "F")
            out.set(view)  # cupy.array would fill a scalar by value, and lose the sign of -0.0
            _current_stream().synchronize()
        return out

    def allocator(self, dtype: DType, device: Device) -> Allocator:
        def allocate(shape: tuple[int, ...], strides: tuple[int, ...] | None) -> tuple[Any, int]:
            if device.number != cupy.cuda.runtime.getDevice():
                with cupy.cuda.Device(device.number):
                    return allocate(shape, strides)
            x = cupy.ndarray(shape, dtype)
            return x if strides is None else cupy.ndarray(shape, dtype, x.data, strides), x.data.ptr

        return allocate

    def download(self, x: Any, out: NDArray) -> None:
        with x.device:
            x.get(out=out)

    def consumer_stream(self, device: Device) -> int:
        return _current_stream(device.number).ptr or _dlpack.LEGACY_STREAM

    def export_dlpack(self, x: Any, stream: int | None) -> object:
        with x.device:
            capsule = x.__dlpack__(stream=-1 if stream is None else stream)
        # CuPy garbles a negative stride, which only an axis of length 1 can still have here.
        _dlpack.set_layout(capsule, x.shape, [abs(step) // x.itemsize for step in x.strides])
        return capsule

    def adopt_dlpack(self, capsule: object, device: Device) -> Any:
        return cupy.from_dlpack(capsule)

    def _traits(self, kind: type) -> TypeTraits:
        return TypeTraits(is_intact=True, is_ordinary=True)

    def _tape_hooks(self) -> _Tape:
        return _Tape(self)

    def _constructor_hooks(self) -> _Constructors:
        return _Constructors(self)

    def _stream_hooks(self) -> _Streams:
        return _Streams(self)

    def _background_hooks(self) -> _Background:
        return _Background(self)

    def _storage_hooks(self) -> _Storage:
        return _Storage(self)

    def _sparse_adapter(self) -> SparseAdapter:
        return load("._sparse_matrices", __package__).CUPY

    def blockers(self) -> Sequence[Blocker]:
        # item, float, bool, repr and asnumpy all go through `get`.
        return [Blocker(cupy.ndarray, "get", applies=lambda x, *args, blocking=True, **kwargs: blocking)]


BACKEND = CuPyBackend()
