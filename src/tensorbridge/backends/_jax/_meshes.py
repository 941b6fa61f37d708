"""The types of a crossing's operands and results on a mesh.

Inside shard_map, a type says over which axes a value differs between devices, and JAX sums the gradient of one that
does not. A crossing may mix all of its operands, so each is cast to vary as any of them does, and so do the results.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax

from ..._core._errors import GradientError

_typeof: Any = getattr(jax, "typeof", None)  # a JAX without it has no such types


def _type(x: Any) -> Any:
    return x if _typeof is None or isinstance(x, jax.core.ShapedArray) else _typeof(x)


def _varying(kind: Any) -> frozenset[Any]:
    manual = getattr(kind, "manual_axis_type", None)
    return getattr(kind, "vma", frozenset()) if manual is None else manual.varying


def _is_partial(kind: Any) -> bool:
    """Whether it, or its gradient, is one summand of a sum over devices."""
    holders = getattr(kind, "manual_axis_type", None), getattr(kind.sharding, "spec", None)
    return any(getattr(holder, name, None) for holder in holders for name in ("unreduced", "reduced"))


def _is_on_a_mesh(kind: Any) -> bool:
    return bool(getattr(getattr(getattr(kind, "sharding", None), "mesh", None), "axis_names", ()))


def vary_alike(operands: Sequence[Any], operation: object) -> Sequence[Any]:
    """The operands, each cast to vary over all the axes that any of them does."""
    kinds = [_type(x) for x in operands]
    if _typeof is None or not any(map(_is_on_a_mesh, kinds)):
        return operands
    if any(map(_is_partial, kinds)):
        raise GradientError(f"{operation!r} cannot take an unreduced or reduced array. Sum it over its axes first.")
    axes = frozenset().union(*map(_varying, kinds))
    return [_vary(x, tuple(sorted(axes - _varying(kind), key=str))) for x, kind in zip(operands, kinds, strict=True)]


def _vary(x: Any, axes: tuple[Any, ...]) -> Any:
    if not axes:
        return x
    return jax.lax.pcast(x, axes, to="varying") if hasattr(jax.lax, "pcast") else jax.lax.pvary(x, axes)


def type_like(example: Any, shape: Any, dtype: Any) -> Any:
    """The type of an array that is whole on each device of the example's mesh, and varies as the example does."""
    kind = _type(example)
    if _typeof is None or not _is_on_a_mesh(kind):
        return jax.core.ShapedArray(shape, dtype)
    whole = jax.sharding.NamedSharding(kind.sharding.mesh, jax.sharding.PartitionSpec())
    return kind.update(shape=shape, dtype=dtype, weak_type=False, sharding=whole)


def shard_like(gradient: Any, kind: Any) -> Any:
    """On a mesh with explicit axes, a gradient must be sharded as its argument's type says."""
    if _typeof is None or not _is_on_a_mesh(kind) or all(axes is None for axes in kind.sharding.spec):
        return gradient
    return jax.sharding.reshard(gradient, kind.sharding) if hasattr(jax.sharding, "reshard") else gradient
