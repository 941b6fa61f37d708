"""One pass of `prefetch` over its source, and the thread that makes it."""

from __future__ import annotations

import atexit
import collections
import contextlib
import contextvars
import functools
import os
import queue
import threading
import weakref
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

from .._core import _threads
from .._core._errors import InvalidArgumentError
from .._runtime import _sites
from . import _loaders
from ._batches import BatchConverter, ConvertedBatch
from ._modes import Modes, current_modes, warn_if_outdated

_PATIENCE_SECONDS = 10.0  # for a loader that is in the middle of a batch when the loop ends
_running: set[Epoch] = set()


class Outcome(NamedTuple):
    """What came of one request to the thread. With neither a batch nor an error, a read has found the end."""

    batch: ConvertedBatch | None = None
    error: BaseException | None = None
    state: _loaders.State | None = None  # the source's, just after the read
    iterator_state: _loaders.State | None = None  # the same of its iterator, if that is another object
    modes: Modes | None = None  # under which the batch was made


_Reply = queue.SimpleQueue[Outcome]


class Epoch:
    """An iterator of the source, which one thread opens, advances and closes.

    The thread is a small executor: it runs requests in order, and answers each on a queue of its own. Ctrl-C can
    hang the standard one, and that also makes exit wait for a loader that is stuck. Here the loop's side only puts
    and gets, so wherever it is interrupted, no lock is held and every reply that it knows of will come.
    """

    def __init__(
        self, source: Any, converter: BatchConverter, depth: int, on_demand: Container[int], modes: Modes
    ) -> None:
        self.iterator: Iterator[Any] | None = None
        self.iterator_getters: list[str] = []
        self.iterator_state: _loaders.State | None = None  # as of the last read that was taken
        self._last_modes = modes  # the loop's, at its last call
        self._in_force: BatchConverter | None = None  # the one whose settings the thread has entered
        self.is_stopped = False
        self._source, self._converter, self._depth, self._on_demand = source, converter, depth, on_demand
        self._getters = _loaders.methods(source, _loaders.STATE_GETTERS)
        self._settings = contextlib.ExitStack()
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()  # anything but a pair ends the thread
        self._ahead: collections.deque[_Reply] = collections.deque()
        self._reads = 0
        self._process = os.getpid()
        context = contextvars.copy_context()
        context.run(_sites.act_for_caller)
        # A daemon, or exit would wait for a loop that was left unfinished. `_stop_all` ends it in good time.
        self._thread = threading.Thread(
            target=context.run, args=(self._serve,), name="tensorbridge-prefetch", daemon=True
        )

    # On the loop's thread.

    def end_with(self, owner: object) -> None:
        """Have the thread end when `owner` is freed. That runs no Python code, so Ctrl-C cannot prevent it."""
        self._owner = weakref.ref(owner, self._requests.put)

    def open(self) -> BaseException | None:
        """Call `iter`, and wait for it: a DataLoader draws its seed there, and forks its workers."""
        if not _running:  # again each time, to run before the handlers of frameworks that were imported since
            atexit.unregister(_stop_all)
            atexit.register(_stop_all)
        _threads.start(self._thread)
        return self._request(self._open).get().error

    def take(self) -> Outcome:
        """Wait for the next read, and keep `depth` more under way.

        A read has the settings of the call that asks for it. The first call under new settings may be the only one,
        as in `with no_grad(): next(batches)`, so it asks for nothing ahead.
        """
        if self._process != os.getpid():
            raise InvalidArgumentError(
                "cannot go on with a loop over prefetch that began before a fork, because its thread is in the "
                "parent process. Start a new loop over a loader in this process."
            )
        modes = current_modes()
        depth, self._last_modes = self._depth if modes == self._last_modes else 0, modes
        if not self._ahead:
            self._read_ahead()
        outcome = self._ahead.popleft().get()
        while outcome.batch is not None and len(self._ahead) < depth and self._reads not in self._on_demand:
            self._read_ahead()
        self.iterator_state = outcome.iterator_state or self.iterator_state
        if outcome.modes is not None:
            warn_if_outdated(outcome.modes, modes)
        return outcome

    def is_ahead(self) -> bool:
        """Whether it has asked for reads that the loop has not taken."""
        return bool(self._ahead)

    def settle(self) -> None:
        """Wait until the thread has left the source alone. It stays so until the next `take`."""
        if self._process == os.getpid():
            self._request(Outcome).get()

    def stop(self) -> None:
        """Drop the batches that are ahead, and wait for the thread to close the iterator."""
        if self.is_stopped:  # at exit, an unfinished loop is dropped after this module has been emptied
            return
        self.is_stopped = True
        self._requests.put(None)
        if self._thread.is_alive() and self._thread.ident != threading.get_ident():
            self._thread.join(_PATIENCE_SECONDS)
            if self._thread.is_alive():
                message = "prefetch has stopped, but its source is still working on a batch. Its thread will end then."
                _sites.warn_once(message, RuntimeWarning)
        self._ahead.clear()

    def _read_ahead(self) -> None:
        if self._converter.modes != self._last_modes:
            self._converter = self._converter.renewed()
        self._ahead.append(self._request(functools.partial(self._read, self._converter)))
        self._reads += 1

    def _request(self, call: Callable[[], Outcome]) -> _Reply:
        reply = _Reply()
        self._requests.put((call, reply))
        if self.is_stopped:  # the thread may have gone already
            reply.put(Outcome())
        return reply

    # On the epoch's own thread.

    def _serve(self) -> None:
        _running.add(self)
        with self._settings:
            try:
                while isinstance(request := self._requests.get(), tuple):
                    call, reply = request
                    reply.put(Outcome() if self.is_stopped else _attempt(call))
            finally:
                self._close()

    def _open(self) -> Outcome:
        self._enter_settings(self._converter)
        self.iterator = iter(self._source)
        self.iterator_getters = _loaders.methods(self.iterator, _loaders.STATE_GETTERS)
        return Outcome()

    def _enter_settings(self, converter: BatchConverter) -> None:
        """Only when they change, so that those of a `with` block in a generator last from batch to batch."""
        if converter is not self._in_force:
            self._in_force = converter
            self._settings.close()
            for settings in converter.settings:
                self._settings.enter_context(settings)

    def _read(self, converter: BatchConverter) -> Outcome:
        self._enter_settings(converter)
        iterator = self.iterator
        outcome = _attempt(functools.partial(self._convert_next, converter))
        if self._getters and (outcome.batch is not None or outcome.error is not None):
            outcome = outcome._replace(state=_loaders.snapshot(self._source, self._getters))
        if self.iterator_getters and iterator is not None:
            known = outcome.state if iterator is self._source else None
            outcome = outcome._replace(iterator_state=known or _loaders.snapshot(iterator, self.iterator_getters))
        return outcome

    def _convert_next(self, converter: BatchConverter) -> Outcome:
        end = object()
        if self.iterator is None or (tree := next(self.iterator, end)) is end:
            self.iterator = None  # asked again, some would start another epoch
            return Outcome()
        return Outcome(converter.convert(tree), modes=converter.modes)

    def _close(self) -> None:
        try:
            _loaders.close_generator(self._source)
        finally:
            self.iterator = self._source = None  # as a `for` loop lets go of it, which closes it unless it is shared
            _running.discard(self)


def _attempt(call: Callable[[], Outcome]) -> Outcome:
    try:
        return call()
    except BaseException as error:
        return Outcome(error=error)


def _stop_all() -> None:
    for epoch in list(_running):
        epoch.stop()
