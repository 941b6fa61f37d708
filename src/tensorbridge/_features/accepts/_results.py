"""Bringing a function's results back to its caller's framework and device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..._core._errors import UnsupportedArrayError
from ..._runtime import _executor
from ..._runtime._cache import request_at
from ..._runtime._executor import ATOMS, Locate
from ..._runtime._targets import Target
from ...backends import _registry
from ..trees._tree import FlatTree
from . import _iterators
from ._contract import Contract


def convert_arrays(
    contract: Contract, home: Target, arrays: Sequence[Any], locate: Locate, copy: bool = False
) -> list[Any]:
    on_host = all(backend is None or backend._on_host(x) for x in arrays for backend in [_registry.find(x)])
    options = contract.result_options(home[0], on_host)
    request = request_at(home, options | {"copy": True} if copy else options)
    return _executor.start(arrays, request, locate, contract.name).finish()


def refuse_iterator(contract: Contract, tree: FlatTree, why: str) -> None:
    for n, leaf in enumerate(tree.leaves):
        if _iterators.is_lazy(leaf):
            problem = f"this {type(leaf).__name__} would run after the call, {why}. Return a list of its items."
            raise tree.locate(UnsupportedArrayError(problem), n, f"the result of {contract.name}")


def convert(
    contract: Contract, home: Target, result: Any, lent: Mapping[int, tuple[Any, Any]], arguments: Sequence[Any]
) -> Any:
    """`lent` has each loan and the array behind it, by the loan's id."""
    if type(result) in ATOMS:
        return result
    if not lent and (type(result) is np.ndarray or (isinstance(result, np.number) and home[0].name != "numpy")):
        request = request_at(home, contract.result_options(home[0], True))
        return _executor.start((result,), request, contract.locate_result, contract.name).finish()[0]
    tree = FlatTree(result, home[0].name)
    positions = tree.array_positions()
    lazy = []
    if len(positions) < len(tree.leaves):
        if lent:
            refuse_iterator(contract, tree, "when the arguments of inplace= are no longer lent")
        lazy = _convert_iterators(contract, home, tree, arguments)
    if home[0].name == "numpy":  # a scalar is what a caller with NumPy arrays gets, so tables and lists get it too
        positions = [n for n in positions if not isinstance(tree.leaves[n], np.generic)]
    if not positions and not lazy:
        return result
    arrays = [tree.leaves[n] for n in positions]
    # A borrowed argument that is handed back is the caller's own array again.
    converted = convert_arrays(
        contract,
        home,
        [None if id(x) in lent else x for x in arrays],
        lambda error, n: tree.locate(error, positions[n], f"the result of {contract.name}"),
    )
    homecoming = zip(arrays, converted, strict=True)
    values = [lent[id(x)][1] if id(x) in lent else new for x, new in homecoming]
    return tree.replace([*positions, *(n for n, _ in lazy)], [*values, *(items for _, items in lazy)])


def _convert_iterators(
    contract: Contract, home: Target, tree: FlatTree, arguments: Sequence[Any]
) -> list[tuple[int, Any]]:
    """By position. One that was passed in, such as `self`, is the caller's own."""
    return [
        (n, _iterators.converting(leaf, lambda item: convert(contract, home, item, {}, ())))
        for n, leaf in enumerate(tree.leaves)
        if type(leaf) not in ATOMS and _iterators.is_lazy(leaf) and not any(leaf is given for given in arguments)
    ]
