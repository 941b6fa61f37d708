"""Waiting on purpose, and getting values without waiting."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

import numpy as np

from .._core._errors import BridgeError, check_choice
from .._core._options import Unsupported
from .._core._protocol import Backend
from .._runtime import _events, _executor
from .._runtime._cache import request_at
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
def fetch(tree: Any, /, *, scalars: bool = False, unsupported: Unsupported = "raise") -> Fetched[Any]: ...
def fetch(tree: Any, /, *, scalars: bool = False, unsupported: Unsupported = "raise") -> Fetched[Any]:
    """Start bringing `tree` to the host, and return a future of it with NumPy arrays for leaves.

    With `scalars`, arrays that have no axes arrive as Python numbers. With unsupported="keep", those
    that NumPy cannot hold, such as random keys, stay as they are.

    The values are those as of this call, even if a source is then updated in place or donated. The
    future is a `concurrent.futures.Future` that can also be awaited, and it carries any error in the
    computation. The call blocks only when 1,024 fetches or 256 MiB are already outstanding.
    """
    check_choice("scalars", scalars, (False, True))
    check_choice("unsupported", unsupported, ("raise", "keep"))
    return call_uncompiled(_fetch, tree, scalars, unsupported)


def _fetch(tree: Any, scalars: bool, unsupported: str) -> Fetched[Any]:
    flat = FlatTree(tree, "numpy")
    request = request_at("numpy", {}).variant(copy=True, unsupported=unsupported, in_background=True)
    warn_of_unopened(flat, request, "fetch")
    try:
        pending = _executor.start(flat.leaves, request, functools.partial(_locate, flat), "fetch")
    except BridgeError:
        raise
    except Exception as error:  # the computation had already failed
        future: Fetched[Any] = Fetched()
        future.set_exception(error)
        return future

    def finish() -> Any:
        values = pending.finish()
        if scalars:
            values = [x.item() if type(x) is np.ndarray and x.ndim == 0 else x for x in values]
        return flat.rebuild(values)

    if pending.nbytes is None:
        future = Fetched()
        future.set_result(finish())
        return future
    flat.leaves[:] = [None] * len(flat.leaves)  # the sources are no longer needed
    _events.note_asynchronous()
    return submit(pending.nbytes, finish)


def _locate(flat: FlatTree, error: BridgeError, n: int) -> BridgeError:
    if adapter_of(flat.leaves[n]) is not None:
        error.args = (_SPARSE_REFUSAL,)
    return flat.locate(error, n)
