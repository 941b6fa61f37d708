"""Bringing a function's results back to its caller's framework and device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..._core import _dtypes, _meaning
from ..._core._errors import UnsupportedArrayError
from ..._core._protocol import Backend
from ..._runtime import _executor
from ..._runtime._executor import ATOMS, Locate
from ..._runtime._targets import Target
from ..._sources import _wrappers
from ...backends import _registry
from ..trees._tree import FlatTree
from . import _iterators
from ._arguments import Arguments
from ._contract import Contract


def is_for_caller(y: Any, caller: Backend) -> bool:
    """Whether a result is to be converted. A table, an image or an array of labels or of objects is not.

    Those would lose what makes them useful, so only a framework's array is, and only if the caller's can hold it.
    """
    backend = _registry.find(y)
    if backend is None:
        return _wrappers.framework_array(y) is not y
    if backend.name != "numpy" or (held := caller.capabilities().dtypes) is None:
        return True
    if _dtypes.kind_of(y.dtype):
        return type(y) is np.ndarray or _meaning.mask_error(y) is None
    is_text = y.dtype.kind != "O" or all(isinstance(item, str | bytes) for item in y.flat)
    return is_text and _dtypes.name_of(y.dtype) in held


def convert_arrays(
    contract: Contract,
    home: Target,
    arrays: Sequence[Any],
    locate: Locate,
    copy: bool = False,
    unsupported: str = "raise",
) -> list[Any]:
    on_host = all(backend is None or backend._on_host(x) for x in arrays for backend in [_registry.find(x)])
    request = contract.requests.for_results(home, on_host, copy, unsupported)
    return _executor.start(arrays, request, locate, contract.name).finish()


def refuse_iterator(contract: Contract, tree: FlatTree, why: str) -> None:
    for n, leaf in enumerate(tree.leaves):
        if _iterators.is_lazy(leaf):
            problem = f"this {type(leaf).__name__} would run after the call, {why}. Return a list of its items."
            raise tree.locate(UnsupportedArrayError(problem), n, f"the result of {contract.name}")


def convert(
    contract: Contract, home: Target, result: Any, lent: Mapping[int, tuple[Any, Any]], arguments: Arguments | None
) -> Any:
    """A function's result for its caller. `lent` has each loan and the array behind it, by the loan's id."""
    if type(result) in ATOMS:
        return result
    if id(result) in lent:
        return lent[id(result)][1]
    is_numeric = type(result) is np.ndarray and result.dtype.kind in "biufc"
    if is_numeric or (isinstance(result, np.number) and home[0].name != "numpy"):
        request = contract.requests.for_results(home, True, False, "keep")
        return _executor.start((result,), request, contract.locate_result, contract.name).finish()[0]
    tree = FlatTree(result, home[0].name)
    positions = [n for n, y in enumerate(tree.leaves) if id(y) in lent or is_for_caller(y, home[0])]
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
        unsupported="keep",
    )
    homecoming = zip(arrays, converted, strict=True)
    values = [lent[id(x)][1] if id(x) in lent else new for x, new in homecoming]
    return tree.replace([*positions, *(n for n, _ in lazy)], [*values, *(items for _, items in lazy)])


def _convert_iterators(
    contract: Contract, home: Target, tree: FlatTree, arguments: Arguments | None
) -> list[tuple[int, Any]]:
    """By position. One that was passed in, such as `self`, is the caller's own."""
    given = () if arguments is None else (*arguments.args, *arguments.kwargs.values())
    return [
        (n, _iterators.converting(leaf, lambda item: convert(contract, home, item, {}, None)))
        for n, leaf in enumerate(tree.leaves)
        if type(leaf) not in ATOMS and _iterators.is_lazy(leaf) and not any(leaf is each for each in given)
    ]
