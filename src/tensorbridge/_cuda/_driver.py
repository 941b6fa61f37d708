"""The few calls of the CUDA driver API that we use. The library is loaded at the first of them."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from .._core._dlpack import LEGACY_STREAM, PER_THREAD_STREAM
from .._core._errors import DeviceError
from .._native import accelerator

_NOT_INITIALIZED, _NOT_READY, _JOINS_CAPTURE = 3, 600, 906
_CAPTURING = -1  # a status of our own
_RELAXED_CAPTURE = 2
_NON_BLOCKING = _PORTABLE = _SLEEPS_TO_WAIT = 1
_UNTIMED = 2
_PARAMETERS: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorString": (c_int, POINTER(c_char_p)),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxGetDevice": (POINTER(c_int),),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuMemHostAlloc": (POINTER(c_void_p), c_size_t, c_uint),
    "cuMemcpyHtoDAsync_v2": (c_void_p, c_void_p, c_size_t, c_void_p),
    "cuMemcpyDtoHAsync_v2": (c_void_p, c_void_p, c_size_t, c_void_p),
    "cuStreamCreate": (POINTER(c_void_p), c_uint),
    "cuStreamQuery": (c_void_p,),
    "cuStreamSynchronize": (c_void_p,),
    "cuStreamWaitEvent": (c_void_p, c_void_p, c_uint),
    "cuStreamIsCapturing": (c_void_p, POINTER(c_int)),
    "cuThreadExchangeStreamCaptureMode": (POINTER(c_int),),
    "cuEventCreate": (POINTER(c_void_p), c_uint),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuEventQuery": (c_void_p,),
    "cuEventSynchronize": (c_void_p,),
    "cuEventDestroy_v2": (c_void_p,),
}
_ACCELERATED = (  # in the order of _native/driver.c
    "cuCtxGetDevice cuStreamIsCapturing cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2 cuEventRecord cuStreamSynchronize"
).split()


class _Api:
    def __getattr__(self, name: str) -> Callable[..., int]:
        if name not in _PARAMETERS:
            raise AttributeError(name)
        try:
            library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        except OSError as error:
            raise DeviceError(f"cannot load the CUDA driver ({error}). Install NVIDIA's driver.") from error
        for each, parameters in _PARAMETERS.items():
            function = getattr(library, each)
            function.argtypes = parameters
            setattr(self, each, function)
        if accelerator is not None:
            addresses = (ctypes.cast(getattr(library, each), c_void_p).value for each in _ACCELERATED)
            accelerator.connect_driver(*addresses)
        return getattr(library, name)


api = _Api()


def check(status: int) -> None:
    if status == _CAPTURING:
        raise DeviceError(
            "cannot move an array between the host and a GPU while a CUDA graph is being captured: a replay would "
            "not move it again. Convert it before the capture, and copy new values into the result between replays."
        )
    if status == _NOT_INITIALIZED:
        raise DeviceError(
            "CUDA reports error 3: it is not initialised. A process that was forked after CUDA's first use cannot use "
            'it. Start workers with the "spawn" method, or have them give host arrays.'
        )
    if status:
        text = c_char_p()
        api.cuGetErrorString(status, text)
        raise DeviceError(
            f"CUDA reports error {status}: {(text.value or b'unknown').decode()}. It may come from work queued "
            "earlier: run with CUDA_LAUNCH_BLOCKING=1 to find which."
        )


@functools.cache
def _primary_context(number: int) -> c_void_p:
    device, context = c_int(), c_void_p()
    check(api.cuInit(0) or api.cuDeviceGet(device, number) or api.cuDevicePrimaryCtxRetain(context, device))
    return context


class On:
    """Makes a device current in this thread. What takes a stream and no device's number needs this."""

    __slots__ = ("_is_pushed",)

    def __init__(self, number: int) -> None:
        current = c_int()
        self._is_pushed = api.cuCtxGetDevice(current) or current.value != number
        if self._is_pushed:
            check(api.cuCtxPushCurrent_v2(_primary_context(number)))

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        if self._is_pushed:
            api.cuCtxPopCurrent_v2(c_void_p())


@contextlib.contextmanager
def apart_from_captures() -> Iterator[None]:
    """Without this, a query, a wait or an allocation spoils a graph that is being captured on any other stream."""
    mode = c_int(_RELAXED_CAPTURE)
    check(api.cuThreadExchangeStreamCaptureMode(mode))
    try:
        yield
    finally:
        api.cuThreadExchangeStreamCaptureMode(mode)


def is_in_use() -> bool:
    """Whether this thread has used CUDA. Asking does not start it, which would break later forks."""
    try:
        return not api.cuCtxGetDevice(c_int())
    except DeviceError:
        return False


def is_capturing(stream: int) -> bool:
    """Whether work on `stream` would join a capture, or spoil one that the legacy stream waits for."""
    state = c_int()
    status = api.cuStreamIsCapturing(stream, state)
    if status and status != _JOINS_CAPTURE:
        check(status)
    return bool(status or state.value)


def refuse_capture(number: int, stream: int) -> None:
    with On(number):
        check(_CAPTURING if stream != LEGACY_STREAM and is_capturing(stream) else 0)


def copy_up(number: int, stream: int, address: int, staged: int, nbytes: int, event: int, source: int) -> None:
    """Queue a copy from pinned memory, filled from `source` unless that is 0, and record `event` behind it."""
    status = accelerator.copy_up(number, stream, address, staged, nbytes, event, source) if accelerator else None
    if status is None:
        ctypes.memmove(staged, source, nbytes if source else 0)
        with On(number):
            status = api.cuMemcpyHtoDAsync_v2(address, staged, nbytes, stream)
            status = status or api.cuEventRecord(event, seen_from_any_thread(stream))
    if status:
        check(status)


def copy_down(number: int, stream: int, host: int, address: int, nbytes: int, waits: bool) -> None:
    status = accelerator.copy_down(number, stream, host, address, nbytes, waits) if accelerator else None
    if status is None:
        refuse_capture(number, stream)
        with On(number):
            status = api.cuMemcpyDtoHAsync_v2(host, address, nbytes, stream)
            status = status or (waits and api.cuStreamSynchronize(stream))
    if status:
        check(status)


def _is_done(status: int) -> bool:
    check(0 if status == _NOT_READY else status)
    return not status


def is_idle(number: int, stream: int) -> bool:
    with On(number):
        if is_capturing(stream):
            return False
        mode = c_int(_RELAXED_CAPTURE)  # `apart_from_captures`, at a third of its cost: each dropped lease asks this
        try:
            return _is_done(api.cuThreadExchangeStreamCaptureMode(mode) or api.cuStreamQuery(stream))
        finally:
            api.cuThreadExchangeStreamCaptureMode(mode)


def allocate_pinned(number: int, nbytes: int) -> int | None:
    """Memory that lasts as long as the process: freeing it would wait for every device."""
    address = c_void_p()
    with On(number), apart_from_captures():
        return None if api.cuMemHostAlloc(address, nbytes, _PORTABLE) else address.value


@functools.cache
def side_stream(number: int, purpose: str) -> int:
    """One for each purpose, so that none queues behind another."""
    stream = c_void_p()
    with On(number):
        check(api.cuStreamCreate(stream, _NON_BLOCKING))
    return stream.value or 0


class CudaEvent:
    """The point that a stream has reached."""

    handle = 0

    def __init__(self, number: int, stream: int | None, *, sleeps: bool = False) -> None:
        """With no stream it is left for `copy_up` to record. `sleeps` is for a thread that should not spin to wait."""
        self._number, handle = number, c_void_p()
        with On(number):
            check(api.cuEventCreate(handle, _UNTIMED | _SLEEPS_TO_WAIT * sleeps))
            self.handle = handle.value or 0
            if stream is not None:
                check(api.cuEventRecord(handle, stream))

    def hold_back(self, stream: int) -> None:
        with On(self._number):
            check(api.cuStreamWaitEvent(stream, self.handle, 0))

    def is_done(self) -> bool:
        with On(self._number), apart_from_captures():
            return _is_done(api.cuEventQuery(self.handle))

    def wait(self) -> None:
        with On(self._number), apart_from_captures():
            check(api.cuEventSynchronize(self.handle))

    def __del__(self, api: _Api = api) -> None:
        if self.handle:
            api.cuEventDestroy_v2(self.handle)


def seen_from_any_thread(stream: int) -> int:
    """The per-thread stream has one name in every thread, and the legacy stream waits for all of them."""
    return LEGACY_STREAM if stream == PER_THREAD_STREAM else stream


_spare_events: dict[int, list[CudaEvent]] = collections.defaultdict(list)


def order(number: int, first: int, then: int) -> None:
    """Put the later work of stream `then` behind what `first` has queued. A graph cannot cross a capture's edge."""
    with On(number):
        if is_capturing(first) == is_capturing(then):
            spare = _spare_events[number]
            try:
                event = spare.pop()
            except IndexError:
                event = CudaEvent(number, None)
            check(api.cuEventRecord(event.handle, first) or api.cuStreamWaitEvent(then, event.handle, 0))
            spare.append(event)  # a wait is for the point that the event had when the wait was queued
