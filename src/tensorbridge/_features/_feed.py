"""The loops over one prefetched source, and the position in it that they have reached."""

from __future__ import annotations

import copy
import weakref
from typing import Any

from .._core._errors import InvalidArgumentError
from .._runtime._cache import Request
from . import _loaders
from ._batches import BatchConverter
from ._epoch import Epoch


class Feed:
    """A source, how its batches are converted, and the loops that are open on it."""

    def __init__(self, source: Any, request: Request, given: dict[str, Any], depth: int) -> None:
        self.source, self.request, self.given, self.depth = source, request, given, depth
        self.is_iterator = _loaders.is_plain_iterator(source)
        self._loops: tuple[weakref.ref[Loop], ...] = ()  # the newest is last
        # The state after the last batch that was taken, or why that is unknown. None while the source's own is right.
        self._position: _loaders.State | str | None = None

    def open(self) -> Loop:
        """Start a loop, as `iter(source)` does."""
        _loaders.warn_if_unsharded(self.source)
        converter = BatchConverter(self.request, self.given)
        epoch = Epoch(self.source, converter, self.depth, _loaders.read_on_demand(self.source))
        loop, others = Loop(self, epoch), self._open_loops()
        self.wait_for_others(epoch)
        if (error := epoch.open()) is not None:
            epoch.stop()
            try:
                raise error
            finally:
                del error  # its traceback holds this frame
        for other in others:
            if other.epoch.iterator is epoch.iterator:
                # The source has restarted its one iterator, as a DataLoader with persistent workers does. So do we.
                other.epoch.stop()
                other.swap_epochs(loop)
                loop = other
        self._loops = tuple(map(weakref.ref, [*(other for other in others if other is not loop), loop]))
        self._position = None
        return loop

    def wait_for_others(self, epoch: Epoch) -> None:
        """Wait for the threads of other epochs, so that two never run the source's code at once."""
        for other in [loop.epoch for loop in self._open_loops() if loop.epoch is not epoch]:
            other.settle()

    def record_position(self, loop: Loop, state: _loaders.State | None) -> None:
        """Note the source's state after the batch that `loop` has just taken."""
        if self._loops[-1]() is loop:
            self._position = state
        elif state is not None:
            self._position = "an older loop has read ahead in it since the newest began. Use one loop at a time"

    def is_ahead(self) -> bool:
        """Whether the source holds a position that is past the loop's."""
        return self._position is not None or (self.is_iterator and bool(self._open_loops()))

    def get_state(self, getter: str, /, *args: Any, **kwargs: Any) -> Any:
        """What the source's `getter` would return if nothing had been read ahead."""
        if self._position is None:
            return getattr(self.source, getter)(*args, **kwargs)
        if isinstance(self._position, str):
            raise InvalidArgumentError(f"cannot tell the state of this prefetched loader: {self._position}.")
        if args or kwargs:
            raise InvalidArgumentError(
                f"in the middle of an epoch, prefetch has only what {getter}() gave without arguments. "
                "Call it without any, or between epochs."
            )
        state = self._position[getter]
        if isinstance(state, Exception):
            raise state
        return copy.deepcopy(state)

    def set_state(self, setter: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call the source's `setter`, after dropping the batches that came from its present state."""
        for loop in self._open_loops():
            loop.is_stale = True
            loop.close()
        self._position = None
        return getattr(self.source, setter)(*args, **kwargs)

    def _open_loops(self) -> list[Loop]:
        return [loop for each in self._loops if (loop := each()) is not None and not loop.epoch.is_stopped]


class Loop:
    """An iterator of converted batches. Its thread ends when it is exhausted, closed or freed."""

    def __init__(self, feed: Feed, epoch: Epoch) -> None:
        self._feed, self.epoch = feed, epoch
        self.is_stale = False  # the source has been given another state
        epoch.end_with(self)

    def swap_epochs(self, other: Loop) -> None:
        self.epoch, other.epoch = other.epoch, self.epoch
        self.epoch.end_with(self)

    def __iter__(self) -> Loop:
        return self

    def __next__(self) -> Any:
        try:
            if self.is_stale:
                raise InvalidArgumentError(
                    "this loop over prefetch began before the loader's state was loaded, and has read ahead from the "
                    "old one. Load the state first, and then start the loop."
                )
            if self.epoch.is_stopped:
                raise StopIteration
            self._feed.wait_for_others(self.epoch)
            batch, error, state = self.epoch.take()
            self._feed.record_position(self, state)
            if error is not None:
                raise error
            if batch is None:
                self.close()
                raise StopIteration
            return batch.claim()
        finally:
            # A traceback holds this frame, and must not keep the thread and the loader's workers alive.
            self = error = None  # type: ignore[assignment]

    def close(self) -> None:
        self.epoch.stop()

    def __del__(self) -> None:
        if hasattr(self, "epoch"):  # Ctrl-C may have cut `__init__` short
            self.close()
