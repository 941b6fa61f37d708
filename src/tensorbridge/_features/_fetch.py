"""Waiting on purpose, and getting values without waiting."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from .._core._errors import BridgeError, check_choice, is_unholdable
from .._core._options import Unsupported
from .._core._protocol import Backend
from .._runtime import _detached, _events, _executor
from .._runtime._compilers import call_uncompiled
from .._runtime._steps import Job
from .._sources._sparse import kit_of
from ..backends import _registry
from ._fetch_worker import Fetched, submit
from .trees._tree import FlatTree

_Tree = TypeVar("_Tree")

_SPARSE_REFUSAL = 'cannot fetch a sparse array. Pass unsupported="keep", or use convert_tree with sparse=.'


def _owned_leaves(tree: Any) -> list[tuple[Backend, Any]]:
    return [(backend, x) for x in FlatTree(tree).leaves if (backend := _registry.find(x)) is not None]


def wait(tree: _Tree, /) -> _Tree:
    """Block until every array in `tree` is computed, and return `tree`. No policy objects to this wait."""
    with _events.Quiet():
        for backend, x in _owned_leaves(tree):
            backend.wait(x)
    return tree


def is_ready(tree: Any, /) -> bool:
    """False if any array in `tree` is known to be unfinished. It never waits."""
    return all(backend.is_ready(x) is not False for backend, x in _owned_leaves(tree))


def fetch(tree: Any, /, *, scalars: bool = False, unsupported: Unsupported = "raise") -> Fetched:
    """Start bringing `tree` to the host, and return a future of it with NumPy arrays for leaves.

    With `scalars`, arrays that have no axes arrive as Python numbers. With unsupported="keep", those
    that NumPy cannot hold, such as random keys, stay as they are.

    The values are those as of this call, even if a source is then updated in place or donated. The
    future is a `concurrent.futures.Future` that can also be awaited, and it carries any error in the
    computation. The call blocks only when 1,024 fetches or 256 MiB are already outstanding.
    """
    check_choice("scalars", scalars, (False, True))
    check_choice("unsupported", unsupported, ("raise", "keep"))
    return call_uncompiled(_fetch, tree, scalars, unsupported == "keep")


def _fetch(tree: Any, scalars: bool, keeps: bool) -> Fetched:
    flat, request, future = FlatTree(tree), _detached.request(), Fetched()
    places: dict[int, list[int]] = {}
    for n in flat.array_positions():
        places.setdefault(id(flat.leaves[n]), []).append(n)

    def put(value: Any, positions: list[int]) -> None:
        for n in positions:
            flat.leaves[n] = value.item() if scalars and value is not None and value.ndim == 0 else value

    unfinished: list[Job] = []
    awaited: list[list[int]] = []
    for positions in places.values():
        try:
            job = _executor.prepare(flat.leaves[positions[0]], request)
            is_here = job.view.origin.ready and job.view.origin.device.is_host
            with _events.Quiet():
                put(_executor.run(job) if is_here else None, positions)  # the source is let go either way
        except BridgeError as error:
            if keeps and is_unholdable(error):
                continue
            if kit_of(flat.leaves[positions[0]]) is not None:
                error.args = (_SPARSE_REFUSAL,)
            raise flat.locate(error, positions[0]) from error
        except Exception as error:  # the computation had already failed
            future.set_exception(error)
            return future
        if not is_here:
            unfinished.append(job)
            awaited.append(positions)
    if not unfinished:
        future.set_result(flat.rebuild(flat.leaves))
        return future

    _events.note_asynchronous()

    def start() -> Callable[[], Any]:
        with _events.Quiet():
            arrive = _detached.start(unfinished)

        def finish() -> Any:
            for value, positions in zip(arrive(), awaited, strict=True):
                put(value, positions)
            return flat.rebuild(flat.leaves)

        return finish

    return submit(sum(map(_detached.size_of, unfinished)), start)
