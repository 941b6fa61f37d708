"""The pullback of a function that is jitted already, by two compiled programs.

An eager jax.vjp interprets the function's call anew each time. Python runs in a jitted function only when it is
traced, and it is traced for the same types here, so its side effects mean what they meant.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from . import _unused
from ._autodiff import conjugate

_JITTED = type(jax.jit(abs))
_DYNAMIC = (jax.Array, np.ndarray, np.generic, int, float, complex)
_MOST_FORMS = 64


def is_jitted(function: object) -> bool:
    """A function of ours that only rearranges the arguments and results of another names that as `_only_calls`."""
    return type(getattr(function, "_only_calls", function)) is _JITTED


class _Form(NamedTuple):
    """All of a call that is not traced."""

    arguments: Any  # the tree's structure
    static: tuple[tuple[int, type, Any], ...]  # the leaves that are flags or cannot be traced, with their positions
    primals: tuple[tuple[int, ...], ...]  # for each array that is differentiated, its positions among the leaves


@jax.tree_util.register_static
class _Transpose:
    """What a trace of the forward program found, and the backward program that goes with it."""

    def __init__(self, structure: Any, sources: list[int | None], outputs: Sequence[Any]) -> None:
        self.sources = sources  # for each residual, the argument that it is, if any
        kinds = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in outputs]

        def backward(residuals: list[Any], cotangents: list[Any]) -> list[Any]:
            seeds = [None if g is None else conjugate(g) for g in cotangents]
            return [conjugate(gradient) for gradient in _unused.pull_back(structure.unflatten(residuals), kinds, seeds)]

        self.backward = jax.jit(backward)


def _forward(function: Callable[..., Any], form: _Form, leaves: list[Any]) -> tuple[Any, list[Any], _Transpose]:
    """The function's result, the residuals that are new arrays, and how to go on from them."""
    structures = []

    def of_primals(*primals: Any) -> list[Any]:
        given = list(leaves)
        for n, _, x in form.static:
            given[n] = x
        for places, x in zip(form.primals, primals, strict=True):
            for n in places:
                given[n] = x
        args, kwargs = form.arguments.unflatten(given)
        outputs, structure = jax.tree_util.tree_flatten(function(*args, **kwargs))
        structures.append(structure)
        return _unused.gated(primals, outputs)

    outputs, pullback = jax.vjp(of_primals, *(leaves[places[0]] for places in form.primals))
    residuals, structure = jax.tree_util.tree_flatten(pullback)
    # A program that returned its arguments would copy them, and they are mostly weights.
    positions = {id(x): n for n, x in enumerate(leaves)}
    sources = [positions.get(id(x)) for x in residuals]
    new = [x for x, source in zip(residuals, sources, strict=True) if source is None]
    return structures[0].unflatten(outputs), new, _Transpose(structure, sources, outputs)


class CompiledVjp:
    """For a jitted function, or one that only rearranges the arguments and results of such a function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._programs: dict[_Form, Any] = {}  # None for a form that has to be left to jax.vjp

    def __call__(
        self, args: Sequence[Any], kwargs: dict[str, Any], primals: Sequence[Any]
    ) -> tuple[Any, Callable[[Sequence[Any], Sequence[Any]], list[Any]]] | None:
        """The result of the call, and `pullback(outputs, cotangents)`, which gives a gradient for each of `primals`.

        `primals` are distinct arrays among the arguments, and `outputs` arrays of the result. None declines.
        """
        try:
            leaves, form = _read(args, kwargs, primals)
            program = self._programs.get(form, ...)
        except (TypeError, ValueError):  # a static argument cannot be hashed or flattened, or holds a primal
            return None
        is_new = program is ...
        if program is None or jax.config.jax_disable_jit or (is_new and len(self._programs) >= _MOST_FORMS):
            return None
        if is_new:
            program = jax.jit(functools.partial(_forward, self._function, form))
            try:
                program.eval_shape(leaves)
            except Exception:  # a number is static, or the function has a fault that jax.vjp will raise
                self._programs[form] = None
                return None
            self._programs[form] = program
        result, new, transpose = program(leaves)
        remaining = iter(new)
        residuals = [next(remaining) if source is None else leaves[source] for source in transpose.sources]
        everything = jax.tree_util.tree_leaves(result)

        def pullback(outputs: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
            seeds = dict(zip(map(id, outputs), cotangents, strict=True))
            return transpose.backward(residuals, [seeds.get(id(y)) for y in everything])

        return result, pullback


def _read(args: Sequence[Any], kwargs: dict[str, Any], primals: Sequence[Any]) -> tuple[list[Any], _Form]:
    """The leaves of a call, with None for the static ones, and its form."""
    leaves, structure = jax.tree_util.tree_flatten((args, kwargs))
    places: dict[int, tuple[int, ...]] = {id(x): () for x in primals}
    static = []
    for n, x in enumerate(leaves):
        if id(x) in places:
            places[id(x)] += (n,)
        elif type(x) is bool or not isinstance(x, _DYNAMIC):
            static.append((n, type(x), x))
            leaves[n] = None
    if not all(places.values()):
        raise TypeError("a primal is in a container that JAX does not open")
    return leaves, _Form(structure, tuple(static), tuple(places.values()))
