"""The loops over one prefetched source, and the position in it that they have reached."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any

from .._core._errors import InvalidArgumentError
from .._core._feature_hooks import Placer
from .._runtime import _events
from .._runtime._cache import Request
from . import _loaders
from ._batches import BatchConverter
from ._epoch import Epoch
from ._modes import current_modes


class Feed:
    """A source, how its batches are converted, and the loops that are open on it."""

    def __init__(self, source: Any, request: Request, given: dict[str, Any], depth: int) -> None:
        self.source, self.request, self.given, self.depth = source, request, given, depth
        self.is_iterator = _loaders.is_plain_iterator(source)
        self._first_modes = current_modes()  # for an iterator, whose loop begins with its first `next`
        self.place: Placer | None = None  # tells a prediction where the batches would be on a GPU
        self._loops: tuple[weakref.ref[Loop], ...] = ()  # the newest is last
        # The state after the last batch that was taken, or why that is unknown. None while the source's own is right.
        self._position: _loaders.State | str | None = None

    def open(self) -> Loop:
        """Start a loop, as `iter(source)` does."""
        _loaders.warn_if_unsharded(self.source)
        _loaders.warn_if_resumed_without_us(self.source)
        converter = BatchConverter(self.request, self.given)
        modes = self._first_modes if self.is_iterator else converter.modes
        epoch = Epoch(self.source, converter, self.depth, _loaders.read_on_demand(self.source), modes)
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
        return _recall(self._position, getter, *args, **kwargs)

    def set_state(self, setter: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call the source's `setter`, after dropping the batches that came from its present state."""
        for loop in self._open_loops():
            loop.is_stale = True
            loop.close()
        self._position = None
        return getattr(self.source, setter)(*args, **kwargs)

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method of a source that is an iterator, if the result is what it would be without reading ahead."""
        if method in _loaders.RESTARTING:
            return self.set_state(method, *args, **kwargs)
        self.prepare_for_change(f"call {method}()")
        return getattr(self.source, method)(*args, **kwargs)

    def prepare_for_change(self, action: str) -> None:
        """Refuse what may read or move the position of an iterator, unless that position is the loop's."""
        if any(loop.epoch.is_ahead() for loop in self._open_loops()):
            raise InvalidArgumentError(
                f"cannot {action} on this prefetched iterator now: it is up to {self.depth} batches ahead of the loop, "
                "and those would be lost or out of date. Do so before the first batch or after the end; or on the "
                "iterator itself, if it has nothing to do with the batches."
            )
        for loop in self._open_loops():
            loop.epoch.settle()  # after Ctrl-C, a read that nobody waits for may be under way
        self._position = None

    def _open_loops(self) -> list[Loop]:
        return [loop for each in self._loops if (loop := each()) is not None and not loop.epoch.is_stopped]


def _recall(states: _loaders.State, getter: str, /, *args: Any, **kwargs: Any) -> Any:
    """What `getter` gave, or raised, when `states` was taken."""
    if args or kwargs:
        raise InvalidArgumentError(
            f"in the middle of an epoch, prefetch has only what {getter}() gave without arguments. "
            "Call it without any, or between epochs."
        )
    if isinstance(state := states[getter], Exception):
        raise state
    return copy.deepcopy(state)


class Loop:
    """An iterator of converted batches. Its thread ends when it is exhausted, closed or freed."""

    def __init__(self, feed: Feed, epoch: Epoch) -> None:
        self._feed, self.epoch = feed, epoch
        self.is_stale = False  # the source has been given another state
        self.has_ended = False  # the source said so, which may not be its last word
        epoch.end_with(self)

    def swap_epochs(self, other: Loop) -> None:
        self.epoch, other.epoch = other.epoch, self.epoch
        self.epoch.end_with(self)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name in _loaders.STATE_GETTERS and name in self.epoch.iterator_getters:
            return functools.partial(self._get_state, name)
        remedy = ". To set an iterator's state, prefetch iter(loader)" if name in _loaders.STATE_SETTERS else ""
        raise AttributeError(f"a loop over prefetch has no attribute {name!r}{remedy}.")

    def _get_state(self, getter: str, /, *args: Any, **kwargs: Any) -> Any:
        """The state of the source's iterator, as of the last batch that was taken."""
        if self.epoch.iterator_state is not None:
            return _recall(self.epoch.iterator_state, getter, *args, **kwargs)
        if self.epoch.is_stopped:
            raise InvalidArgumentError("this loop was closed before its first batch. Ask the loader for its state.")
        return getattr(self.epoch.iterator, getter)(*args, **kwargs)

    def __iter__(self) -> Loop:
        return self

    def __next__(self) -> Any:
        try:
            if self.is_stale:
                raise InvalidArgumentError(
                    "this loop over prefetch began before the loader's state was loaded or reset, and has read ahead "
                    "from the old one. Load the state first, and then start the loop."
                )
            if self.epoch.is_stopped:
                raise StopIteration
            self._feed.wait_for_others(self.epoch)
            batch, error, state = self.epoch.take()[:3]
            self._feed.record_position(self, state)
            if error is not None:
                raise error
            if batch is None:
                self.has_ended = True
                self.close()
                raise StopIteration
            if _events.observers and self._feed.place is not None:
                batch.flat.leaves[:] = self._feed.place(batch.flat.leaves, batch.flat.leaves)
            return batch.claim()
        finally:
            # A traceback holds this frame, and must not keep the thread and the loader's workers alive.
            self = error = None  # type: ignore[assignment]

    def close(self) -> None:
        self.epoch.stop()

    def __del__(self) -> None:
        if hasattr(self, "epoch"):  # Ctrl-C may have cut `__init__` short
            self.close()
