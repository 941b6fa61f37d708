"""torch's devices and their queues: CUDA, and whatever else it has a runtime module for."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..._core import _copy, _dlpack, _dtypes, _layout, _memory
from ..._core._devices import Device
from ..._core._dtypes import DType, NDArray
from ..._core._hooks import Allocator
from ..._core._imports import load
from . import _tensors

# ROCm builds also call their devices "cuda", but have another driver and number streams differently.
HAS_CUDA_DRIVER = not torch.version.hip

_WITH_STREAMS = ("cuda", "xpu")
_counts: dict[str, int] = {}


def torch_device(device: Device) -> Any:
    return torch.device("cpu") if device.is_host else torch.device(device.kind, device.number)


def read_move(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, bool]:
    """From the arguments of Tensor.to: the one that may name a place, and whether the call blocks."""
    where = kwargs.get("device", kwargs.get("other", args[0] if args else None))
    return where, not (kwargs.get("non_blocking") or any(value is True for value in args[1:3]))


def is_cpu(where: Any) -> bool:
    return isinstance(where, str | torch.device) and str(where).startswith("cpu")


def _runtime(kind: str) -> Any:
    return getattr(torch, kind, None)


def _holds(kind: str, number: int | None, dtype: Any) -> bool:
    try:
        with _tensors.outside_transforms():
            return torch.empty(1, dtype=dtype, device=torch.device(kind, number)).dtype is dtype
    except Exception:  # each runtime refuses in its own way
        return False


def count(kind: str) -> int:
    """Kept once there are some, because asking reads the environment."""
    if not _counts.get(kind):
        runtime = _runtime(kind)
        if hasattr(runtime, "device_count") and hasattr(runtime, "is_available"):
            _counts[kind] = runtime.device_count() if runtime.is_available() else 0
        elif kind != "meta":  # lazy tensors have no module, and MPS gained these calls late
            _counts[kind] = int(_holds(kind, None, torch.float32))
    return _counts.get(kind, 0)


def current(kind: str) -> int:
    return getattr(_runtime(kind), "current_device", int)()


@functools.cache
def has_float64(kind: str, number: int | None) -> bool:
    if kind == "xpu":  # it can hold them without being able to compute on them
        return bool(getattr(torch.xpu.get_device_properties(number), "has_fp64", True))
    return kind in ("cpu", "cuda") or _holds(kind, number, torch.float64)


def _public_stream(number: int | None) -> int:
    return torch.cuda.current_stream(number).cuda_stream


def _choose_stream_query(number: int) -> int:
    """The public call builds an object, at twenty times the cost. The first use chooses between the two."""
    global _raw_stream
    stream = _public_stream(number)
    private = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    _raw_stream = private if private is not None and private(number) == stream else _public_stream
    return stream


_raw_stream: Callable[[Any], int] = _choose_stream_query


def consumer_stream(device: Device) -> int:
    return _raw_stream(current("cuda") if device.number is None else device.number) or _dlpack.LEGACY_STREAM


def is_idle(device: Device) -> bool | None:
    if device.kind == "cuda" and HAS_CUDA_DRIVER:
        return load("..._cuda._driver", __package__).is_idle(device.number, consumer_stream(device))
    runtime = _runtime(device.kind)
    return runtime.current_stream(device.number).query() if device.kind in _WITH_STREAMS else None


def drain(device: Device) -> None:
    runtime = _runtime(device.kind)
    if device.kind in _WITH_STREAMS:
        runtime.current_stream(device.number).synchronize()
    elif hasattr(runtime, "synchronize"):
        # Reading its signature would take long enough for the caller's clock to see a wait.
        try:
            runtime.synchronize(device.number)
        except TypeError:
            runtime.synchronize()


def _mark(device: Device) -> Callable[[], None]:
    """How any thread can wait for what this one has queued so far."""
    runtime = _runtime(device.kind)
    if device.kind in _WITH_STREAMS:
        return runtime.current_stream(device.number).record_event().synchronize
    if device.kind == "mps":
        event = runtime.event.Event()
        event.record()
        return event.synchronize
    return functools.partial(drain, device)


def start_downloads(tensors: Sequence[Any]) -> Callable[[], list[NDArray]]:
    """The copies are queued now, so later writes fall behind them, and the thread that finishes only waits."""
    copies = [_queue_download(x.detach()) for x in tensors]
    marks = [_mark(device) for device in {Device(x.device.type, x.device.index) for x in tensors}]

    def finish() -> list[NDArray]:
        settle()
        return [_unpinned(_tensors.to_view(copy)) for copy in copies]

    # It runs once, and also if `finish` is dropped: the device must not write to memory that has been freed.
    settle = weakref.finalize(finish, lambda held: [wait() for wait in marks], copies)
    settle.atexit = False
    return finish


def _queue_download(x: Any) -> Any:
    if _tensors.is_functional(x):  # a lazy device has no queue
        return x.cpu()
    out = torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=x.device.type in _WITH_STREAMS)
    return out.copy_(x, non_blocking=True)


def _unpinned(values: NDArray) -> NDArray:
    out = _memory.allocate(values.shape, values.dtype)
    _copy.copy_into(out, values)
    return out


def allocator(dtype: DType, device: Device) -> Allocator:
    @functools.cache
    def like() -> Any:
        with _tensors.outside_transforms(), _tensors.outside_jit():
            return torch.empty(0, dtype=_tensors.DTYPES[_dtypes.name_of(dtype)], device=torch_device(device))

    def allocate(shape: tuple[int, ...], strides: tuple[int, ...] | None) -> tuple[Any, int]:
        if shape and strides is None and not _tensors.is_recording():
            try:
                x = like().new_empty(*shape)  # the spelling that torch parses soonest
                return x, x.data_ptr()
            except RuntimeError:  # under torch.func, a new tensor is a wrapper with no address
                pass
        steps = [step // dtype.itemsize for step in strides or _layout.dense_strides(shape, dtype.itemsize)]
        # A trace would replay the allocation, and not the copy that fills it.
        with _tensors.outside_transforms(), _tensors.outside_jit():
            x = like().new_empty_strided(shape, steps)
            return x, x.data_ptr()

    return allocate


def for_background() -> contextlib.AbstractContextManager[None]:
    recording, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    number = torch.cuda.current_device() if torch.cuda.is_initialized() else None
    streams = [] if number is None else [torch.cuda.current_stream(each) for each in range(count("cuda"))]

    @contextlib.contextmanager
    def settings() -> Iterator[None]:
        for stream in streams:
            if stream.cuda_stream:  # setting the default stream would start a GPU that may be unused
                torch.cuda.set_stream(stream)
        if number is not None:
            torch.cuda.set_device(number)
        with torch.inference_mode(inference), torch.set_grad_enabled(recording):
            yield

    return settings()


def on_side_stream(device: Device) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.stream(_side_stream(device.number))


def is_in_own_allocator(x: Any) -> bool:
    """Whether `record_stream` protects `x`. For other memory it does nothing, or raises."""
    if type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or x.layout is not torch.strided:
        return False
    return x.untyped_storage().resizable() and torch.cuda.get_allocator_backend() in ("native", "cudaMallocAsync")


@functools.cache
def _side_stream(number: int) -> Any:
    """One for good, because torch caches memory by stream."""
    return torch.cuda.Stream(number)
