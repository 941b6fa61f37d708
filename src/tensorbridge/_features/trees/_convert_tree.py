"""Converting every array in a tree, with one wait and one warning."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..._core._options import OptionArguments
from ..._runtime import _compilers, _executor
from ..._runtime._cache import request_for
from ._tree import FlatTree

if TYPE_CHECKING:
    from typing_extensions import Unpack


def convert_tree(tree: Any, to: Any, /, **options: Unpack[OptionArguments]) -> Any:
    """Return `tree` with each array converted as by `convert`, and everything else kept.

    A tree is any nesting of dicts, lists, tuples, dataclasses, and nodes registered with optree, JAX or torch.
    `to` and the options are those of `convert`.

    Containers keep their types and their order. An array that appears twice, or two tensors over the
    same elements, become one object. An error names the path of the leaf.
    """
    if _compilers.is_tracing():
        traced, result = _compilers.trace_tree(tree, to, dict(options), [])
        if traced:
            return result
    return _compilers.call_uncompiled(_convert_tree, tree, to, options)


def _convert_tree(tree: Any, to: Any, given: dict[str, Any]) -> Any:
    flat, request = FlatTree(tree), request_for(to, given).variant(in_tree=True)
    return flat.rebuild(_executor.start(flat.leaves, request, flat.locate, "convert_tree").finish())
