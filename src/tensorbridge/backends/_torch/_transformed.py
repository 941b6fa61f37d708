"""The plain tensors behind those of torch.func, for a module whose buffers must outlast a transform."""

from __future__ import annotations

from typing import Any

from ._function import _functorch, _is_batched, _is_tracked
from ._function import _is_transforming as is_transforming

__all__ = ["is_mapped", "is_transforming", "peel"]


def is_mapped(x: Any) -> bool:
    """Whether a vmap has `x`, also below another transform."""
    return is_mapped(_functorch.get_unwrapped(x)) if _is_tracked(x) else _is_batched(x)


def peel(x: Any) -> tuple[Any, list[int]]:
    """`x`'s memory with a leading axis for each vmap that maps it, and their levels. Call it outside the transforms."""
    if _is_tracked(x):
        return peel(_functorch.get_unwrapped(x))
    if not _is_batched(x):
        return x, []
    rows, levels = peel(_functorch.get_unwrapped(x))
    axis = len(levels)
    return rows.movedim(axis + _functorch.maybe_get_bdim(x), axis), [*levels, _functorch.maybe_get_level(x)]
