"""Converting a tree so that each leaf goes where the matching leaf of another tree is."""

from __future__ import annotations

import functools
from typing import Any

from ..._core._errors import BridgeError, InvalidArgumentError
from ..._core._text import type_name
from ..._runtime import _events, _executor, _targets
from ..._runtime._cache import Request, request_at
from ..._sources import is_array
from ..._sources._sparse import adapter_of, matrix_backend
from ..._sources._wrappers import framework_array
from .._describe import describe
from ._containers import BY_KEYS, open_container
from ._matching import Matching
from ._tree import FlatTree
from ._unopened import warn_of_unopened


def is_tree_of_examples(to: Any) -> bool:
    return not (isinstance(to, str) or is_array(to)) and open_container(to) is not None


def _is_example(x: Any) -> bool:
    return is_array(x) or matrix_backend(type(x)) is not None


def _target_of(example: Any) -> _targets.Target:
    adapter = adapter_of(example) if matrix_backend(type(example)) else None
    return _targets.identify(framework_array(example) if adapter is None else adapter.values_of(example))


def _are_alike(first: Any, second: Any) -> bool:
    if not (_is_example(first) and _is_example(second)):
        return False
    return _target_of(first) == _target_of(second) and describe(first).shape == describe(second).shape


def _request_for(x: Any, example: Any, given: dict[str, Any]) -> Request:
    if not _is_example(example):
        raise InvalidArgumentError(f"its example is a {type_name(example)}, and not an array. Give it one.")
    ours, theirs = describe(x), describe(example)
    shapes = ours.shape, theirs.shape
    if given.get("part") == "local" and None in (ours.local_shape, theirs.local_shape):
        shapes = ours.local_shape or ours.shape, theirs.local_shape or theirs.shape
    if shapes[0] != shapes[1]:
        raise InvalidArgumentError(
            f"its shape is {shapes[0]}, and its example's is {shapes[1]}. Transpose or reshape it first."
        )
    return request_at(_target_of(example), given).variant(in_tree=True)


def convert_like(tree: Any, examples: Any, given: dict[str, Any]) -> Any:
    frameworks = {describe(x).backend for each in [FlatTree(examples)] for x in each.leaves if _is_example(x)}
    target = frameworks.pop() if len(frameworks) == 1 else BY_KEYS
    flat, matching = FlatTree(tree, target), Matching(("tree", "examples"), target, _are_alike)
    any_request = request_at("numpy", {name: value for name, value in given.items() if name != "device"})
    warn_of_unopened(flat, any_request, "convert_tree")
    positions = [n for n, leaf in enumerate(flat.leaves) if any_request.converts(leaf)]
    groups: dict[Request, list[int]] = {}
    matched = matching.counterparts(tree, flat, positions, examples)
    for n, example in matched.items():
        try:
            groups.setdefault(_request_for(flat.leaves[n], example, given), []).append(n)
        except BridgeError as error:
            raise flat.locate(error, n) from error

    def locate(group: list[int], error: BridgeError, index: int) -> BridgeError:
        return flat.locate(error, group[index])

    started = [
        _executor.start([flat.leaves[n] for n in group], request, functools.partial(locate, group), "convert_tree")
        for request, group in groups.items()
    ]
    order = [(n, request) for request, group in groups.items() for n in group]
    results = [x for each in started for x in each.finish()]
    if _events.observers:
        results = [
            request.backend._watch_hooks().placer("convert_tree", matched[n], given)([flat.leaves[n]], [result])[0]
            for (n, request), result in zip(order, results, strict=True)
        ]
    return flat.replace([n for n, _ in order], results)
