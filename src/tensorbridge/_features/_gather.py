"""Bringing arrays that span processes together: the one call that communicates."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._core._errors import BridgeError, InvalidArgumentError
from .._core._options import OptionArguments
from .._distributed import Sharding, sharding_of
from .._runtime import _events, _executor
from .._runtime._cache import Request, request_for
from .._runtime._compilers import call_uncompiled
from .._sources._wrappers import framework_array
from ..backends import _registry
from .trees._tree import FlatTree, spell
from .trees._unopened import warn_of_unopened

if TYPE_CHECKING:
    from typing_extensions import Unpack


def gather(tree: Any, /, to: Any = "numpy", *, root: int | None = None, **options: Unpack[OptionArguments]) -> Any:
    """Return `tree` with each array whole, on the host, in memory of its own. **Every process must call it.**

    Arrays that span processes are gathered by their own framework, one at a time, so a device needs room for only
    one of them. Uneven shards and pending sums come out right. Other arrays are converted as by `convert_tree`.

    Args:
        tree: An array or a tree. Every process must give the same keys. Strings and integers may come in any order.
        to: The target, as for `convert`.
        root: The one process that is to get the result, while the others get None. It is JAX's `process_index` if
            only JAX's arrays span processes, or if torch has no process group. Otherwise it is torch's rank.
        **options: Those of `convert`, apart from `copy` and `part`.
    """
    if unwanted := {"copy", "part"} & options.keys():
        raise InvalidArgumentError(f"gather always gives a copy of the whole. Leave out {unwanted.pop()}=.")
    request = request_for(to, {"device": "cpu", "sync": "allow", **options, "copy": True})
    return call_uncompiled(_gather, tree, request.variant(in_tree=True, part="whole"), root)


def _gather(tree: Any, request: Request, root: int | None) -> Any:
    flat = FlatTree(tree, request.backend.name)
    leaves = list(map(framework_array, flat.leaves))
    spanning = {n: hooks for n, x in enumerate(leaves) if (hooks := sharding_of(x)) is not None}
    is_keeper = root is None or _is_root(root, [_registry.find(leaves[n]) for n in spanning])
    results: dict[int, Any] = {}  # by the id of an array, which may come twice
    failure: Exception | None = None
    for _, n in sorted((_spelled_alike(path), n) for n, path in flat.paths() if n in spanning):
        if id(leaves[n]) not in results:
            wanted = request if is_keeper and failure is None else None
            results[id(leaves[n])], problem = _gather_leaf(leaves[n], spanning[n], wanted)
            if problem is not None and failure is None:  # raising now would leave the others waiting for ever
                failure = flat.locate(problem, n) if isinstance(problem, BridgeError) else problem
    if failure is not None:
        raise failure
    if not is_keeper:
        return None
    warn_of_unopened(flat, request, "gather")
    others = [None if n in spanning else x for n, x in enumerate(leaves)]
    converted = _executor.start(others, request, flat.locate, "gather").finish()
    return flat.rebuild([results[id(leaves[n])] if n in spanning else x for n, x in enumerate(converted)])


def _is_plain(key: Any) -> bool:
    return all(map(_is_plain, key)) if isinstance(key, tuple) else isinstance(key, str | int)


def _spelled_alike(path: Sequence[Any]) -> str:
    """What orders the leaves, since the keys of a dict may come in another order on each process.

    It ends before a key such as a Parameter, whose text differs between them. From there on, position decides.
    """
    return spell(list(itertools.takewhile(_is_plain, path)))


def _gather_leaf(x: Any, hooks: Sharding, request: Request | None) -> tuple[Any, Exception | None]:
    """The converted array if there is a request for it, or what stopped this process from having it."""
    try:
        with _events.Quiet():
            whole = hooks.replicate(x)
    except BridgeError as error:  # a failure of the collective itself is raised at once
        return None, error
    if request is None:
        return None, None
    try:
        return _executor.convert(whole, request), None
    except Exception as error:  # also a warning that was made an error, and a lack of memory
        return None, error.with_traceback(None)  # which would hold the gathered array


def _is_root(root: Any, owners: list[Any]) -> bool:
    """torch's numbering comes first. With no array that spans processes, it is any framework's that has several."""
    backends = sorted(set(owners) or _registry.imported(), key=lambda backend: backend.name != "torch")
    ranks = (hooks.rank() for backend in backends if (hooks := backend._shard_hooks()) is not None)
    rank, count = next(filter(None, ranks), (0, 1))
    if type(root) is not int or not 0 <= root < count:
        raise InvalidArgumentError(f"root={root!r} is not a process. Pass None, or a number from 0 to {count - 1}.")
    return root == rank
