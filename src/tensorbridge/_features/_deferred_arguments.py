"""Making sure that a deferred call gets its arguments as they were, and as its function would have got them at once."""

from __future__ import annotations

import copy
import sys
import types
from collections.abc import MappingView
from typing import Any

import numpy as np

from .._core._errors import UnsupportedArrayError
from .._core._text import type_name
from .._sources import is_array
from .trees._tree import FlatTree
from .trees._unopened import holds_live_arrays

_LAZY = (MappingView, types.GeneratorType, map, filter, zip, enumerate)


def refuse_live(flat: FlatTree) -> None:
    """Raise for a leaf whose values the function would read later than the call."""
    for n, leaf in enumerate(flat.leaves if flat.unopened_types else ()):
        if type(leaf) not in flat.unopened_types or is_array(leaf):
            continue
        if isinstance(leaf, _LAZY) or holds_live_arrays(leaf):
            if hasattr(leaf, "state_dict"):
                remedy = "Pass its state_dict()"
            else:
                remedy = "Pass a list of it" if isinstance(leaf, (*_LAZY, set, frozenset)) else "Pass the arrays in it"
            error = UnsupportedArrayError(
                f"deferred cannot take a snapshot of a {type_name(leaf)}, so the function would see later values. "
                f'{remedy}, or give deferred unsupported="keep" if that is meant.'
            )
            raise flat.locate(error, n, "arguments")


def set_numpy_aside(leaves: list[Any]) -> dict[int, Any]:
    """Replace NumPy's arrays and scalars by None, and give copies of them by position."""
    positions = [n for n, x in enumerate(leaves) if isinstance(x, np.ndarray | np.generic)]
    copies = {key: copy.copy(x) for key, x in {id(leaves[n]): leaves[n] for n in positions}.items()}
    aside = {n: copies[id(leaves[n])] for n in positions}
    for n in positions:
        leaves[n] = None
    return aside


def join_tied(leaves: list[Any]) -> None:
    """Make one object of torch tensors that are the same view of the same memory, as tied weights are."""
    torch, seen = sys.modules.get("torch"), dict[tuple[Any, ...], Any]()
    for n, x in enumerate(leaves):
        if torch is not None and type(x) in (torch.Tensor, torch.nn.Parameter):
            try:
                view = (x.data_ptr(), x.device, x.dtype, x.shape, x.stride(), x.is_conj(), x.is_neg())
            except RuntimeError:  # it has no plain memory, as a sparse tensor has not
                continue
            if view[0]:
                leaves[n] = seen.setdefault(view, x)
