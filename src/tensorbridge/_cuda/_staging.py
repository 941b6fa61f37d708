"""A bounded pool of pinned memory, through which the device reads and writes while the host goes on."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from .._core._dtypes import NDArray
from .._core._threads import Condition
from . import _driver

BLOCK_BYTES = 8 << 20  # also the chunk of a large transfer
MAX_BLOCKS = 32
_SPACING = 64


class Block:
    """It is reused when nothing on the host refers to it, and every copy that was queued on it has run."""

    def __init__(self, address: int) -> None:
        self.address = address
        self.events: dict[object, _driver.CudaEvent] = {}
        self._lent: Callable[[], object] = lambda: None

    def lend(self) -> NDArray:
        """Every piece holds the result, so a transfer that is dropped or cancelled gives its pieces back."""
        span = np.frombuffer(memoryview((ctypes.c_char * BLOCK_BYTES).from_address(self.address)), np.uint8)
        self._lent = weakref.ref(span)
        self.events = {}
        return span

    def add_event(self, number: int, stream: int) -> _driver.CudaEvent:
        """One for each stream that uploads from this block, to be recorded again behind each copy.

        The per-thread streams of all threads share one: `copy_up` records it on the legacy stream, behind them all.
        """
        return self.events.setdefault((number, stream), _driver.CudaEvent(number, None))

    def is_held(self) -> bool:
        return self._lent() is not None

    def is_free(self) -> bool:
        return not self.is_held() and all(event.is_done() for event in self.events.values())


Piece = tuple[Any, int, Block]  # what holds the block, and where in it the piece starts


class Pool:
    """Pieces are cut from one open block after another."""

    def __init__(self) -> None:
        self._lock = Condition()  # for its `with` block, which Ctrl-C cannot leave locked
        self._blocks: list[Block] = []  # the oldest first; the last is the open one
        self._span: NDArray | None = None
        self._used = BLOCK_BYTES
        self._cannot_grow = False

    def take(self, number: int, nbytes: int) -> Piece | None:
        """At most a block, or None if that would mean waiting."""
        with self._lock:
            if self._used + nbytes > BLOCK_BYTES and not self._open_block(number):
                return None
            start = self._used
            self._used = (start + nbytes + _SPACING - 1) & -_SPACING
            return self._span, start, self._blocks[-1]

    def _open_block(self, number: int) -> bool:
        self._span, self._used = None, BLOCK_BYTES
        block = next((block for block in self._blocks if block.is_free()), None)
        if block is not None:
            self._blocks.remove(block)
        elif len(self._blocks) < MAX_BLOCKS:
            address = _driver.allocate_pinned(number, BLOCK_BYTES)
            self._cannot_grow = address is None
            block = None if address is None else Block(address)
        if block is None:
            return False
        self._blocks.append(block)
        self._span, self._used = block.lend(), 0
        return True

    def has_room(self, number: int, nbytes: int, chunks: int) -> bool:
        with self._lock:
            if self._used + nbytes <= BLOCK_BYTES:
                return True
            if not self._blocks and not self._open_block(number):  # only trying tells whether memory can be pinned
                return False
            needed = chunks - (not self._used) - (0 if self._cannot_grow else MAX_BLOCKS - len(self._blocks))
            return needed <= 0 or needed <= sum(block.is_free() for block in self._blocks)

    def has_room_for_little(self, number: int, sizes: list[int]) -> bool:
        """Whether these pieces come to less than a block, and can all be had now."""
        nbytes = sum(sizes) + _SPACING * len(sizes)
        return nbytes < BLOCK_BYTES and self.has_room(number, nbytes, 1)

    def wait_for_block(self) -> bool:
        """False if there is none to wait for: one that is held may never come back."""
        with self._lock:
            oldest = next((block for block in self._blocks if not block.is_held()), None)
            events = [] if oldest is None else list(oldest.events.values())
        for event in events:
            event.wait()
        return oldest is not None


pool = Pool()
