"""Converting batches ahead of their use."""

from __future__ import annotations

import atexit
import contextlib
import contextvars
import operator
import queue
import threading
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from .._core._errors import InvalidArgumentError
from .._core._options import OptionArguments
from .._core._text import type_name
from .._runtime import _sites
from .._runtime._cache import Request, request_for
from ._batches import BatchConverter, ConvertedBatch

if TYPE_CHECKING:
    from typing_extensions import Unpack

_PATIENCE_SECONDS = 10.0  # for a loader that is in the middle of a batch when the loop ends
_running: set[_Epoch] = set()


def prefetch(batches: Iterable[Any], to: Any, /, *, depth: int = 2, **options: Unpack[OptionArguments]) -> Prefetched:
    """Return `batches` with each one converted as by `convert_tree`, on a background thread, ahead of its use.

    Batches keep their order, and an error is raised in the place of its batch. Uploads to a GPU run on a stream of
    their own. The result has the source's `len`, and can be looped over as often as the source can.

    Args:
        batches: Any iterable of arrays or trees, such as a DataLoader, a `tf.data.Dataset` or a generator.
        to: The target, as for `convert`.
        depth: The most batches that may be ahead of the loop.
        **options: Those of `to_numpy`. Batches are copied so that the source may refill its buffers;
            `donate=True` says that it does not.
    """
    try:
        slots = 0 if isinstance(depth, bool) else operator.index(depth)
    except TypeError:
        slots = 0
    if slots < 1:
        raise InvalidArgumentError(f"depth={depth!r} is not a number of batches. Pass a whole number, 1 or more.")
    if not any(hasattr(type(batches), name) for name in ("__iter__", "__getitem__")):
        remedy = "Call it first" if callable(batches) else "Pass a loader, a dataset, a generator or a list"
        raise InvalidArgumentError(f"cannot prefetch from a {type_name(batches)}: it is not iterable. {remedy}.")
    request = request_for(to, options)
    request.backend.resolve_device(request.device)
    if request.options.copy is False and not request.options.donate:
        raise InvalidArgumentError(
            "prefetch with copy=False would share buffers that the source may refill. "
            "Pass donate=True if it never does, or leave out copy=False."
        )
    given = {name: value for name, value in options.items() if name != "device"}
    return Prefetched(batches, request, {**given, "sync": options.get("sync") or "allow"}, slots)


class Prefetched:
    """What `prefetch` returns. Each loop over it has a thread, which ends with the loop."""

    def __init__(self, batches: Iterable[Any], request: Request, given: dict[str, Any], depth: int) -> None:
        self._batches, self._request, self._given, self._depth = batches, request, given, depth

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True  # the source may have no length

    def __iter__(self) -> Iterator[Any]:
        # `iter` runs on the caller's thread, where a DataLoader forks its workers and draws its seed.
        epoch = _Epoch(iter(self._batches), BatchConverter(self._request, self._given), self._depth)
        try:
            epoch.start()
            while (ready := epoch.take()) is not None:
                yield ready.pop().claim()  # keeping no reference, so that the loop decides when it is freed
        finally:
            epoch.stop()


class _Epoch:
    """One pass over the source."""

    def __init__(self, source: Iterator[Any], converter: BatchConverter, depth: int) -> None:
        self._free_slots = threading.Semaphore(depth)
        self._ready: queue.SimpleQueue[list[ConvertedBatch] | BaseException | None] = queue.SimpleQueue()
        self._stopping = False
        context = contextvars.copy_context()
        context.run(_sites.act_for_caller)
        # A daemon, or exit would wait for a loop that was left unfinished. `_stop_all` ends it in good time.
        self._thread = threading.Thread(
            target=context.run, args=(self._work, source, converter), name="tensorbridge-prefetch", daemon=True
        )

    def start(self) -> None:
        if not _running:  # again each time, to run before the handlers of frameworks that were imported since
            atexit.unregister(_stop_all)
            atexit.register(_stop_all)
        _running.add(self)
        self._thread.start()

    def _work(self, source: Iterator[Any], converter: BatchConverter) -> None:
        end = object()
        try:
            with contextlib.ExitStack() as stack:
                for settings in converter.settings:
                    stack.enter_context(settings)
                while self._free_slots.acquire() and not self._stopping and (tree := next(source, end)) is not end:
                    self._ready.put([converter.convert(tree)])
                    del tree
        except BaseException as error:
            self._ready.put(error)
        self._ready.put(None)

    def take(self) -> list[ConvertedBatch] | None:
        item = self._ready.get()
        if isinstance(item, BaseException):
            try:
                raise item
            finally:
                del item  # its traceback holds this frame, and the loader with its workers
        self._free_slots.release()
        return item

    def stop(self) -> None:
        if self._stopping:  # at exit, an unfinished loop is dropped after this module has been emptied
            return
        self._stopping = True
        self._free_slots.release()
        if self in _running and self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(_PATIENCE_SECONDS)
            if self._thread.is_alive():
                message = "prefetch has stopped, but its source is still working on a batch. Its thread will end then."
                _sites.warn_once(message, RuntimeWarning)
        _running.discard(self)


def _stop_all() -> None:
    for epoch in list(_running):
        epoch.stop()
