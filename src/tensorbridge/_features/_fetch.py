"""Waiting on purpose, and getting values without waiting."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

import numpy as np

from .._core._errors import BridgeError, check_choice
from .._core._options import Part, Unsupported
from .._core._protocol import Backend
from .._runtime import _events, _executor, _sites
from .._runtime._cache import Request, request_at, request_for, requests
from .._runtime._compilers import call_uncompiled
from .._sources._sparse import adapter_of
from ..backends import _registry
from ._fetch_worker import Fetched, submit
from .trees._tree import FlatTree
from .trees._unopened import warn_of_unopened

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from .trees._typing import AnyArray

_Tree = TypeVar("_Tree")
_Key = TypeVar("_Key")
_Leaf = TypeVar("_Leaf", bound="AnyArray")

_SPARSE_REFUSAL = 'cannot fetch a sparse array. Pass unsupported="keep", or use convert_tree with sparse=.'

# Set by `watch`. It gets each fetch's op, future and leaves, and the size of what is still on its way, if anything is.
on_start: Callable[[str, Fetched[Any], list[Any], int | None], None] | None = None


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


@overload
def fetch(tree: AnyArray, /, *, scalars: Literal[False] = False) -> Fetched[NDArray[Any]]: ...
@overload
def fetch(tree: dict[_Key, _Leaf], /, *, scalars: Literal[False] = False) -> Fetched[dict[_Key, NDArray[Any]]]: ...
@overload
def fetch(tree: list[_Leaf], /, *, scalars: Literal[False] = False) -> Fetched[list[NDArray[Any]]]: ...
@overload
def fetch(
    tree: Any,
    /,
    *,
    to: Any = "numpy",
    scalars: bool = False,
    unsupported: Unsupported = "raise",
    part: Part | None = None,
) -> Fetched[Any]: ...
def fetch(
    tree: Any,
    /,
    *,
    to: Any = "numpy",
    scalars: bool = False,
    unsupported: Unsupported = "raise",
    part: Part | None = None,
) -> Fetched[Any]:
    """Start bringing `tree` to the host, and return a future of it with NumPy arrays for leaves.

    With `to`, the leaves are another framework's arrays, on the host and without gradients. With `scalars`, arrays
    that have no axes arrive as Python numbers. With unsupported="keep", those that NumPy or `to` cannot hold, such as
    random keys, are not converted. With part="local", an array that spans processes gives this one's part.

    The values are those as of this call, even if a source is then updated in place or donated. The
    future is a `concurrent.futures.Future` that can also be awaited, and it carries any error in the
    computation. The call blocks only when 1,024 fetches or 256 MiB are already outstanding.
    """
    check_choice("scalars", scalars, (False, True))
    check_choice("unsupported", unsupported, ("raise", "keep"))
    check_choice("part", part, (None, "local", "whole"))
    return call_uncompiled(_fetch, tree, to, scalars, unsupported, part)


def _fetch(tree: Any, to: Any, scalars: bool, unsupported: str, part: str | None) -> Fetched[Any]:
    target = host_request(to, unsupported)
    flat = flatten(tree, target)
    if flat.unopened_types:
        warn_of_unopened(flat, _snapshot_request(unsupported), "fetch")
    return start_fetch(flat, target, scalars, unsupported, "fetch", part)


def flatten(tree: Any, target: Request | None) -> FlatTree:
    return FlatTree(tree, "numpy" if target is None else target.backend.name, snapshot=True)


def host_request(to: Any, unsupported: str) -> Request | None:
    """The request that hands fetched NumPy arrays on to `to`. None if that is NumPy."""
    if type(to) is str and to == "numpy":
        return None
    request = request_for(to, {"device": "cpu", "donate": True, "unsupported": unsupported})
    return None if request.backend.name == "numpy" else request.variant(in_tree=True)


def _snapshot_request(unsupported: str) -> Request:
    request = request_at("numpy", {}).variant(copy=True, unsupported=unsupported, in_background=True)
    return requests.setdefault(("fetch", unsupported), request)


def start_fetch(
    flat: FlatTree,
    target: Request | None,
    scalars: bool,
    unsupported: str,
    op: str,
    part: str | None,
    given: dict[int, Any] | None = None,
) -> Fetched[Any]:
    """`fetch` with its options checked, for the call named `op`. `given` has results that are known, by position.

    Every array comes to NumPy first. So a result is finished, plain and its own, wherever the source was.
    """
    request = requests.get(("fetch", unsupported)) or _snapshot_request(unsupported)
    request = request if part is None else request.variant(part=part)
    locate = functools.partial(_locate, flat, op)
    try:
        pending = _executor.start(flat.leaves, request, locate, op)
    except BridgeError:
        raise
    except Exception as error:  # the computation had already failed
        future: Fetched[Any] = Fetched()
        future.set_exception(error)
        return future
    hand_on = None if target is None else _handing_on(target, locate, op)

    def finish() -> Any:
        values = pending.finish()
        if scalars:
            values = [x.item() if type(x) is np.ndarray and x.ndim == 0 else x for x in values]
        values = values if hand_on is None else hand_on(values)
        return flat.rebuild([given.get(n, x) for n, x in enumerate(values)] if given else values)

    sources = flat.leaves[:] if on_start is not None else []
    if pending.nbytes is None:
        future = Fetched.of(finish())
    else:
        flat.leaves[:] = [None] * len(flat.leaves)  # the sources are no longer needed
        _events.note_asynchronous()
        future = submit(pending.nbytes, finish)
    if sources and on_start is not None:
        on_start(op, future, sources, pending.nbytes)
    return future


def _handing_on(target: Request, locate: _executor.Locate, op: str) -> Callable[[list[Any]], list[Any]]:
    """A function that converts the NumPy arrays in a list, on any thread, with this one's settings and policy."""
    settings, context = target.backend._background_hooks().settings(None), contextvars.copy_context()
    context.run(_sites.act_for_caller)

    def hand_on(values: list[Any]) -> list[Any]:
        fetched = [x if type(x) is np.ndarray else None for x in values]
        with settings, _events.Quiet():
            results = wait(_executor.start(fetched, target, locate, op).finish())
        return [x if result is None else result for x, result in zip(values, results, strict=True)]

    return lambda values: context.run(hand_on, values)


def _locate(flat: FlatTree, op: str, error: BridgeError, n: int) -> BridgeError:
    if adapter_of(flat.leaves[n]) is not None:
        error.args = (_SPARSE_REFUSAL,)
    return flat.locate(error, n, "tree" if op == "fetch" else "arguments")
