"""Leaving the outputs that nobody used out of a pullback that was made before that was known.

JAX's pullbacks take only real zeros, and zero times an infinite derivative is NaN. So the outputs pass through a gate,
whose backward rule turns those zeros into the symbolic ones that JAX gives an unused value.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._core._autodiff import merge

_used: contextvars.ContextVar[Sequence[bool]] = contextvars.ContextVar("used")


@jax.custom_vjp
def _gate(primal: Any, outputs: list[Any]) -> list[Any]:
    """With `primal` among its arguments, it belongs to the innermost vjp even if no output depends on that."""
    return outputs


def _only_used(_: None, cotangents: list[Any]) -> tuple[None, list[Any]]:
    return None, [g if is_used else None for g, is_used in zip(cotangents, _used.get(), strict=True)]


_gate.defvjp(lambda primal, outputs: (outputs, None), _only_used)


def _is_inexact(y: Any) -> bool:
    return bool(jnp.issubdtype(y.dtype, jnp.inexact))


def gated(primals: Sequence[Any], outputs: list[Any]) -> list[Any]:
    """What a function under jax.vjp must return, for `pull_back`."""
    if len(outputs) < 2 or not primals:
        return outputs
    inexact = [_is_inexact(y) for y in outputs]
    return merge(inexact, _gate(primals[0], list(compress(outputs, inexact))), outputs) if sum(inexact) > 1 else outputs


def pull_back(transpose: Callable[[list[Any]], Any], outputs: Sequence[Any], cotangents: Sequence[Any]) -> Any:
    """Call the pullback of `gated` outputs, of which only the shapes and dtypes are read. None marks an unused one."""
    pairs = list(zip(outputs, cotangents, strict=True))
    token = _used.set([g is not None for y, g in pairs if _is_inexact(y)])
    try:
        return transpose([_zeros(y) if g is None else g for y, g in pairs])
    finally:
        _used.reset(token)


def _zeros(y: Any) -> Any:
    if not _is_inexact(y):
        return np.zeros(y.shape, jax.dtypes.float0)
    return jnp.zeros_like(y) if isinstance(y, jax.Array) else jnp.zeros(y.shape, y.dtype)
