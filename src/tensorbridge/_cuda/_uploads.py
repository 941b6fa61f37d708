"""From the host to a GPU."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._core import _copy, _layout, _memory
from .._core._devices import Device
from .._core._dlpack import LEGACY_STREAM
from .._core._dtypes import NDArray
from .._core._protocol import Backend
from . import _driver, _staging
from ._chunks import Form, Shape, chunks_of


class Upload:
    """It has read the host's memory when it returns. It waits only when the pool has run out."""

    def __init__(self, target: Backend, device: Device, form: Form, on_wait: Callable[[], None]) -> None:
        self._device, self._number, self._form, self._on_wait = device, device.number or 0, form, on_wait
        self._stream_on: Any = target.consumer_stream
        self._allocate = target.allocator(form.dtype, device)

    def has_room(self, shape: Shape) -> bool:
        """Whether an array of this shape, in any order, would now go without a wait."""
        itemsize = self._form.dtype.itemsize
        nbytes = math.prod(shape) * itemsize
        orders = (shape, shape[::-1])
        count = max(sum(1 for _ in _layout.blocks(each, _staging.BLOCK_BYTES // itemsize)) for each in orders)
        return _staging.pool.has_room(self._number, nbytes, count if self._form.order != "K" else 2 * count)

    def __call__(self, host: NDArray, on_wait: Callable[[], None] | None = None) -> Any:
        """`on_wait` is called, and may raise, before the host waits for anything but this transfer."""
        form, shape, strides = self._form, host.shape, None
        dtype, stream = form.dtype, self._stream_on(self._device)
        if form.order != "C" and (axes := form.axes(shape, host.strides)):
            host, strides = host.transpose(axes), _layout.dense_strides(shape, dtype.itemsize, axes)
        if stream != LEGACY_STREAM:  # before allocating, which would spoil a capture
            _driver.refuse_capture(self._number, stream)
        result, address = self._allocate(shape, strides)
        nbytes = host.size * dtype.itemsize
        if 0 < nbytes <= _staging.BLOCK_BYTES and (piece := _staging.pool.take(self._number, nbytes)):
            self._send(host, piece, address, stream)
        elif nbytes:
            self._send_in_chunks(host, address, stream, on_wait or self._on_wait)
        return result

    def send_bytes(self, source: int, shape: Shape, nbytes: int) -> Any:
        """For the accelerator, given a small array that needs no change. None if the pool has run out."""
        stream, number = self._stream_on(self._device), self._number
        if stream != LEGACY_STREAM:
            _driver.refuse_capture(number, stream)
        if (piece := _staging.pool.take(number, nbytes)) is None:
            return None
        result, address = self._allocate(shape, None)
        _, start, block = piece
        event = block.events.get((number, stream)) or block.add_event(number, stream)
        _driver.copy_up(number, stream, address, block.address + start, nbytes, event.handle, source)
        return result

    def _send(self, chunk: NDArray, piece: _staging.Piece, address: int, stream: int) -> None:
        span, start, block = piece
        staged, number = np.ndarray(chunk.shape, self._form.dtype, span, start), self._number
        _copy.copy_into(staged, chunk, self._form.remedy)
        event = block.events.get((number, stream)) or block.add_event(number, stream)
        _driver.copy_up(number, stream, address, block.address + start, staged.nbytes, event.handle, 0)

    def _send_in_chunks(self, host: NDArray, address: int, stream: int, on_wait: Callable[[], None]) -> None:
        pool, dtype = _staging.pool, self._form.dtype
        may_wait = _driver.is_idle(self._number, stream)  # asked before our own chunks make it busy
        for chunk in chunks_of(host, dtype.itemsize):
            nbytes = chunk.size * dtype.itemsize
            while (piece := pool.take(self._number, nbytes)) is None:
                if not may_wait:
                    on_wait()
                    may_wait = True
                if not pool.wait_for_block():
                    break
            if piece is None:
                self._send_unpinned(chunk, address, stream)
            else:
                self._send(chunk, piece, address, stream)
            address, piece = address + nbytes, None

    def _send_unpinned(self, chunk: NDArray, address: int, stream: int) -> None:
        staged, event = np.empty(chunk.shape, self._form.dtype), _driver.CudaEvent(self._number, None)
        _copy.copy_into(staged, chunk, self._form.remedy)
        with _driver.apart_from_captures():
            _driver.copy_up(self._number, stream, address, _memory.address_of(staged), staged.nbytes, event.handle, 0)
        event.wait()
