"""JAX's transforms, for a function that another framework calls. `_primitive` has JAX as the caller."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ..._core._autodiff import Function, Mask, Pullback
from ..._core._imports import load
from .._staged import StagedOperation
from . import _unused

nests = True
zeros_like, stack, stop_gradient = jnp.zeros_like, jnp.stack, jax.lax.stop_gradient


def conjugate(x: Any) -> Any:
    """JAX's complex cotangents are the conjugates of torch's and TensorFlow's."""
    return x.conj() if x.dtype.kind == "c" else x


def vjp(function: Function, primals: Sequence[Any]) -> tuple[list[Any], Pullback, list[Any]]:
    def gated(primals: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        outputs, extras = function(primals)
        return _unused.gated(primals, outputs), extras

    outputs, transpose, extras = jax.vjp(gated, list(primals), has_aux=True)

    def pullback(cotangents: Sequence[Any]) -> list[Any]:
        seeds = [None if g is None else conjugate(g) for g in cotangents]
        return [conjugate(gradient) for gradient in _unused.pull_back(transpose, outputs, seeds)[0]]

    return outputs, pullback, extras


def jvp(function: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    return jax.jvp(function, (list(primals),), (list(tangents),), has_aux=True)[1:]


def vmap(function: Pullback, arrays: Sequence[Any], mapped: Mask, same_random: bool) -> list[Any]:
    return jax.vmap(function, ([0 if is_mapped else None for is_mapped in mapped],))(list(arrays))


def isolate(x: Any) -> Any:
    return x


def random_state() -> None:
    """JAX has no global generator."""


def set_random_state(state: None) -> None:
    pass


def journal(only_generators: bool) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def attach(operation: StagedOperation, arrays: Sequence[Any]) -> list[Any]:
    return load("._primitive", __package__).bind(operation, arrays)


def is_wrapped(x: Any) -> bool:
    return False
