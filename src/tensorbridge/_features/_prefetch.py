"""Converting batches ahead of their use: `prefetch`, and the objects that stand in for its source."""

from __future__ import annotations

import functools
import importlib
import inspect
import operator
import pickle
import sys
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

from .._core._devices import Device
from .._core._errors import InvalidArgumentError
from .._core._options import OptionArguments
from .._core._text import type_name
from .._runtime import _targets
from .._runtime._cache import request_at, request_for
from ..backends import _registry
from . import _loaders
from ._feed import Feed, Loop

if TYPE_CHECKING:
    from typing_extensions import Unpack


def prefetch(batches: Iterable[Any], to: Any, /, *, depth: int = 2, **options: Unpack[OptionArguments]) -> Prefetched:
    """Return `batches` with each one converted as by `convert_tree`, on a background thread, ahead of its use.

    Batches keep their order, and an error is raised in the place of its batch. Uploads to a GPU run on a stream of
    their own. The result stands in for the source: it has its `len` and attributes, can be looped over as often,
    and its `state_dict()` is the source's as of the last batch that the loop took.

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
    _loaders.refuse_if_closed(batches)
    _loaders.note_prefetched(batches)
    request = request_for(to, options)
    request.backend.resolve_device(request.device)
    if request.options.copy is False and not request.options.donate:
        raise InvalidArgumentError(
            "prefetch with copy=False would share buffers that the source may refill. "
            "Pass donate=True if it never does, or leave out copy=False."
        )
    given = {name: value for name, value in options.items() if name != "device"}
    feed = Feed(batches, request, {**given, "sync": options.get("sync") or "allow"}, slots)
    feed.place = request.backend._watch_hooks().placer("prefetch", to, {**options, "sync": "allow"})
    return _stand_in(feed, to.__name__ if isinstance(to, ModuleType) else request.backend.name)


class Prefetched:
    """What `prefetch` returns. The attributes that it lacks are the source's, to read and to write."""

    # Prefixed, so as to hide none of the source's.
    _prefetch_feed: Feed
    _prefetch_target: str  # a backend's name, or a module's

    def __init__(self, feed: Feed, target: str) -> None:
        own = vars(self)
        own.update(_prefetch_feed=feed, _prefetch_target=target)
        # Real attributes, because `isinstance` with a protocol, as in Lightning, does not ask `__getattr__`.
        for names, method in ((_loaders.STATE_GETTERS, feed.get_state), (_loaders.STATE_SETTERS, feed.set_state)):
            own.update({name: functools.partial(method, name) for name in _loaders.methods(feed.source, names)})

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return _loaders.class_to_report(self._prefetch_feed.source) or type(self)

    def __iter__(self) -> Iterator[Any]:
        feed, caller = self._prefetch_feed, sys._getframe().f_back
        _loaders.refuse_if_combined(feed.source, caller)
        return iter(()) if _loaders.is_probe(feed.source, caller) else feed.open()

    def __len__(self) -> int:
        return len(self._prefetch_feed.source)

    def __bool__(self) -> bool:
        return True  # the source may have no length

    def __repr__(self) -> str:
        feed = self._prefetch_feed
        return f"prefetch(<{type_name(feed.source)}>, {self._prefetch_target!r}, depth={feed.depth})"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_prefetch_feed":  # the source's protocols would not convert
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        feed = self._prefetch_feed
        value = getattr(feed.source, name)
        if name in ("dataset", "batch_sampler"):
            _loaders.check_reader(feed.source, name, sys._getframe().f_back)
        if not isinstance(feed.source, Iterator):
            return value
        if name in _loaders.ADVANCING:
            raise AttributeError(f"{name}() would skip the batches that prefetch has read ahead. Use next(batches).")
        return functools.partial(feed.call, name) if inspect.isroutine(value) else value

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(self._prefetch_feed.source, Iterator):
            self._prefetch_feed.prepare_for_change(f"set {name}")
        setattr(self._prefetch_feed.source, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._prefetch_feed.source, name)

    def __dir__(self) -> list[str]:
        return list({*dir(type(self)), *(name for name in dir(self._prefetch_feed.source) if name[:2] != "__")})

    def __reduce__(self) -> tuple[Any, ...]:
        feed = self._prefetch_feed
        if feed.is_ahead():
            raise InvalidArgumentError(
                f"cannot pickle or copy this {type_name(feed.source)} in the middle of an epoch, because prefetch has "
                "read ahead in it. Do so between epochs, or save its state_dict() through what prefetch returned."
            )
        try:
            device = pickle.dumps(feed.request.device)
        except (TypeError, pickle.PicklingError) as error:
            raise InvalidArgumentError(
                f"cannot pickle a prefetch to {feed.request.device}, because the device is this process's ({error}). "
                "Pickle the loader, and call prefetch in the other process."
            ) from error
        return _unpickle, (feed.source, self._prefetch_target, device, feed.given, feed.depth)


class PrefetchedIterator(Prefetched):
    """Stands in for a source that is its own iterator, such as a generator. Each loop goes on from the last."""

    _prefetch_loop: Loop | None = None  # it outlasts a `for` statement

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        try:
            if self._prefetch_loop is None or self._prefetch_loop.is_stale or self._prefetch_loop.has_ended:
                vars(self)["_prefetch_loop"] = self._prefetch_feed.open()
            return next(self._prefetch_loop)  # type: ignore[arg-type]
        finally:
            del self  # an error's traceback must not keep the thread alive

    def close(self) -> None:
        """End the thread, and close the source if it can be closed."""
        if self._prefetch_loop is not None:
            self._prefetch_loop.close()
        if callable(close := getattr(self._prefetch_feed.source, "close", None)):
            close()

    def __del__(self) -> None:
        if self._prefetch_loop is not None:
            self._prefetch_feed.source = None  # so that the thread that advanced it is the one to free it
            self._prefetch_loop.close()


def _stand_in(feed: Feed, target: str) -> Prefetched:
    return (PrefetchedIterator if feed.is_iterator else Prefetched)(feed, target)


def _unpickle(source: Any, target: str, pickled_device: bytes, given: dict[str, Any], depth: int) -> Prefetched:
    backend, _ = _targets.identify(target if _registry.is_known(target) else importlib.import_module(target))
    device: Device | None = pickle.loads(pickled_device)
    return _stand_in(Feed(source, request_at((backend, device), given), given, depth), target)
