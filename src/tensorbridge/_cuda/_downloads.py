"""From a GPU to the host."""

from __future__ import annotations

import collections
from typing import Any

import numpy as np

from .._core import _copy, _layout, _memory
from .._core._dtypes import DType, NDArray
from .._core._errors import BridgeError, DeviceError
from .._core._facts import Facts
from .._core._protocol import ArrayInfo, Backend
from .._core._view import View
from . import _driver, _staging
from ._chunks import Form, Shape, chunks_of

_SMALL_BYTES = 1 << 16  # below this, the fixed costs are all that counts
_WAVES_IN_FLIGHT = 4


class _Wave:
    """Copies that are waited for together."""

    def __init__(self) -> None:
        self.pieces: list[tuple[NDArray, NDArray, str | None, object]] = []
        self.lanes: set[tuple[int, int, _staging.Block | None]] = set()  # a device, a stream, and a block it writes
        self.events: list[_driver.CudaEvent] = []
        self.nbytes = 0


class Downloads:
    """Downloads under way. Queue them inside a `with` block; `finish` may then be called on any thread, or never."""

    def __init__(self, *, in_background: bool = False, on_side_stream: bool = False) -> None:
        self._sleeps, self._on_side_stream = in_background, on_side_stream
        self._open = _Wave()
        self._sealed: collections.deque[_Wave] = collections.deque()
        self.errors: dict[object, BridgeError] = {}  # by tag, for values that did not fit

    def __enter__(self) -> Downloads:
        return self

    def __exit__(self, *exception: object) -> None:
        self._seal()

    def add(
        self, number: int, stream: int, address: int, dtype: DType, out: NDArray, remedy: str | None, tag: object
    ) -> None:
        """Fill `out` from device memory that has its elements in C order."""
        itemsize = dtype.itemsize
        nbytes = out.size * itemsize
        if nbytes > _staging.BLOCK_BYTES:
            for chunk in chunks_of(out, itemsize):
                self.add(number, stream, address, dtype, chunk, remedy, tag)
                address += chunk.size * itemsize
            return
        if self._open.nbytes + nbytes > _staging.BLOCK_BYTES:
            self._seal()
            if len(self._sealed) >= _WAVES_IN_FLIGHT:
                self._land()
        if self._on_side_stream:
            stream = _driver.side_stream(number, "downloads")
        piece = _staging.pool.take(number, nbytes) or self._wait_for_room(number, nbytes)
        span, start, block = piece or (None, 0, None)  # with no pinned memory to be had, the copy itself waits
        staged = np.ndarray(out.shape, dtype, span, start)
        wave = self._open
        wave.nbytes += nbytes
        wave.lanes.add((number, stream, block))
        wave.pieces.append((out, staged, remedy, tag))
        try:
            _driver.copy_down(number, stream, _memory.address_of(staged), address, nbytes, False)
        except DeviceError:
            wave.lanes.discard((number, stream, block))  # an event there could fall into a capture
            raise

    def _wait_for_room(self, number: int, nbytes: int) -> _staging.Piece | None:
        self._seal()
        while self._land() or _staging.pool.wait_for_block():
            if piece := _staging.pool.take(number, nbytes):
                return piece
        return None

    def _seal(self) -> None:
        wave = self._open
        if wave.pieces:
            self._open = _Wave()
            self._sealed.append(wave)
            for number, stream in {lane[:2] for lane in wave.lanes}:
                wave.events.append(_driver.CudaEvent(number, stream, sleeps=self._sleeps))
            for _, _, block in wave.lanes:
                if block is not None:
                    block.events.update({event: event for event in wave.events})

    def _land(self) -> bool:
        if not self._sealed:
            return False
        wave = self._sealed.popleft()
        for event in wave.events:
            event.wait()
        for out, staged, remedy, tag in wave.pieces:
            if out.dtype is staged.dtype and staged.nbytes < _SMALL_BYTES:
                out[...] = staged
                continue
            try:
                _copy.copy_into(out, staged, remedy)
            except BridgeError as error:
                self.errors.setdefault(tag, error)
        return True

    def finish(self) -> None:
        while self._land():
            pass


class _ReadView(View):
    """A View whose facts are already known."""

    def __init__(
        self, backend: Backend, facts: Facts, x: Any, owner: object, where: tuple[int, Shape, Shape | None]
    ) -> None:
        (address, shape, strides), state = where, facts.state
        self.backend, self.array, self.held, self.state, self._facts, self._owner = backend, x, x, state, facts, owner
        self.info = ArrayInfo(state.name, shape, facts.dtype, strides, address, state.device, state.access, state.ready)

    def facts(self, alignment: int) -> Facts:
        return self._facts


class Download:
    """Brings device memory that is dense in some order of its axes to the host. `strides` may be None for C order."""

    def __init__(self, source: Backend, facts: Facts, form: Form, alignment: int) -> None:
        device, dtype = facts.state.device, facts.dtype
        self._source, self._facts, self._device, self._number = source, facts, device, device.number or 0
        self._stream_on: Any = source.consumer_stream
        self._dtype, self._form, self._alignment = dtype, form, alignment
        self._is_ordinary = form.order == "C" and alignment == 1  # what np.empty gives will do
        self._is_plain = dtype == form.dtype and form.order == "C"

    def open_view(self, x: Any, owner: object, where: tuple[int, Shape, Shape | None]) -> View:
        """The View of an array whose address, shape and strides the accelerator has read."""
        return _ReadView(self._source, self._facts, x, owner, where)

    def _allocate(self, shape: Shape, strides: Shape | None) -> NDArray:
        form = self._form
        return _memory.allocate(shape, form.dtype, form.axes(shape, strides), alignment=self._alignment)

    def start(
        self, downloads: Downloads, address: int, shape: Shape, strides: Shape | None, tag: object = None
    ) -> NDArray:
        """The result, which has its values once `downloads` has finished."""
        out = np.empty(shape, self._form.dtype) if self._is_ordinary else self._allocate(shape, strides)
        if out.size:
            as_it_lies = out.transpose(_layout.memory_order(shape, strides)) if strides else out
            stream = self._stream_on(self._device)
            downloads.add(self._number, stream, address, self._dtype, as_it_lies, self._form.remedy, tag)
        return out

    def __call__(self, address: int, shape: Shape, strides: Shape | None) -> NDArray:
        out = np.empty(shape, self._form.dtype) if self._is_ordinary else self._allocate(shape, strides)
        if self._is_plain and not strides and 0 < (nbytes := out.nbytes) < _SMALL_BYTES:
            stream = self._stream_on(self._device)
            _driver.copy_down(self._number, stream, _memory.address_of(out), address, nbytes, True)
            return out
        with Downloads() as downloads:
            out = self.start(downloads, address, shape, strides)
        downloads.finish()
        if downloads.errors:
            raise downloads.errors[None]
        return out
