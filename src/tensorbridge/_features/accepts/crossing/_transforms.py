"""Batches and derivatives as data, and what each does to a function of the callee's framework.

Transforms are listed from the function outwards. The extras of the function, its results, pass through all of them,
so that a rerun can be compared with the first run.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np

from ...._core import _dtypes
from ...._core._autodiff import Function, Mask, Pullback, Spec, merge, spread
from ...._core._dtypes import DType
from ...._core._protocol import Backend
from ...._runtime._api import convert
from ._reruns import RandomState, on_trial


@dataclasses.dataclass(frozen=True)
class Vmap:
    mapped: Mask
    size: int
    same_random: bool
    in_trail: bool = True  # the first run's results have this axis too


@dataclasses.dataclass(frozen=True)
class Vjp:
    wrt: Mask
    outputs: Mask
    unused: frozenset[int] = frozenset()  # the seeds that only stand in for a missing cotangent

    def cotangents(self, seeds: Sequence[Any]) -> list[Any]:
        """One for each output, or None."""
        return spread(self.outputs, [None if n in self.unused else g for n, g in enumerate(seeds)])


@dataclasses.dataclass(frozen=True)
class Jvp:
    wrt: Mask
    outputs: Mask


Transform = Vmap | Vjp | Jvp


def spell(name: str, transforms: Sequence[Transform]) -> str:
    """A function under transforms, as in ``vjp(vmap(name))``."""
    for transform in transforms:
        name = f"{type(transform).__name__.lower()}({name})"
    return name


@functools.lru_cache(maxsize=256)
def _resolve(dtype: Any) -> DType:
    return _dtypes.resolve(dtype)


def dtype_of(x: Any) -> DType:
    dtype = x.dtype
    return dtype if isinstance(dtype, np.dtype) else _resolve(dtype)


def is_inexact(x: Any) -> bool:
    return _dtypes.is_inexact(dtype_of(x))


def output_specs(
    transforms: Sequence[Transform],
    values: Sequence[Spec],
    results: Sequence[Spec] | Callable[[Sequence[Spec]], list[Spec]],
) -> list[Spec]:
    """`results` are those of the trail, or a function that finds them from the function's own arguments."""
    if not transforms:
        return results(values) if callable(results) else list(results)
    *inner, transform = transforms
    if isinstance(transform, Vjp):
        return list(compress(values, transform.wrt))
    if isinstance(transform, Jvp):
        return list(compress(output_specs(inner, values[: len(transform.wrt)], results), transform.outputs))

    def row(spec: Spec) -> Spec:
        return Spec((spec.shape or ())[1:], spec.dtype)

    if transform.in_trail and not callable(results):
        results = [row(spec) for spec in results]
    found = output_specs(inner, merge(transform.mapped, map(row, compress(values, transform.mapped)), values), results)
    return [Spec((transform.size, *(spec.shape or ())), spec.dtype) for spec in found]


def examples(transforms: Sequence[Transform], values: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    """For each output of a derivative, the operand whose dtype and device it has."""
    for n in reversed(range(len(transforms))):
        transform = transforms[n]
        if isinstance(transform, Vjp):
            return list(compress(values, transform.wrt))
        if isinstance(transform, Jvp):
            return list(compress(examples(transforms[:n], values, results), transform.outputs))
    return list(results)


class Callee:
    """Carries transforms out in the function's framework."""

    def __init__(self, backend: Backend, is_pure: bool, vectorises: bool) -> None:
        self.backend, self.is_pure = backend, is_pure
        self.autodiff: Any = backend.autodiff()
        self._vectorises = vectorises and self.autodiff is not None
        self._looped: set[tuple[Transform, ...]] = set()

    def compose(self, function: Function, transforms: Sequence[Transform], below: Sequence[Transform] = ()) -> Function:
        """`below` are the transforms that `function` already has."""
        for n, transform in enumerate(transforms):
            if isinstance(transform, Vmap):
                function = functools.partial(self._batch, function, transform, (*below, *transforms[: n + 1]))
            elif isinstance(transform, Vjp):
                function = functools.partial(self._vjp, function, transform)
            else:
                function = functools.partial(self._jvp, function, transform)
        return function

    def like(self, x: Any, example: Any) -> Any:
        """The caller's dtypes and devices may not be the function's."""
        if x.dtype == example.dtype and self.backend._on_host(x) and self.backend._on_host(example):
            return x
        return convert(x, example, dtype=dtype_of(example), sync="allow")

    def stack(self, rows: Sequence[Any]) -> Any:
        if self.autodiff is not None:
            return self.autodiff.stack(rows)
        return convert(np.stack([convert(row, "numpy", sync="allow") for row in rows]), rows[0], donate=True)

    def zeros(self, shape: Sequence[int], example: Any) -> Any:
        return convert(np.zeros(shape, dtype_of(example)), example, donate=True, sync="allow")

    def linearize(
        self, function: Function, values: Sequence[Any], wrt: Mask, outputs: Mask | None = None
    ) -> tuple[list[Any], Pullback, list[Any]]:
        """All outputs, a pullback from a cotangent or None for each of them, and the extras."""
        part = _InexactPart(function, values, wrt, outputs)
        _, pullback, everything = self.autodiff.vjp(part, part.primals)
        results, extras = part.divide(everything)
        chosen, kept, zeros_like = part.chosen, part.kept, self.autodiff.zeros_like
        uncast = [
            x if asked and not is_chosen else None for x, asked, is_chosen in zip(values, wrt, chosen, strict=True)
        ]

        def pull_back(cotangents: Sequence[Any]) -> list[Any]:
            pairs = compress(zip(cotangents, results, strict=True), kept)
            gradients = spread(chosen, pullback([None if g is None else self.like(g, y) for g, y in pairs]))
            return [zeros_like(x) if g is None else g for g, x in compress(zip(gradients, uncast, strict=True), wrt)]

        return results, pull_back, extras

    def _vjp(self, function: Function, transform: Vjp, values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        count = len(transform.wrt)
        _, pullback, extras = self.linearize(function, values[:count], transform.wrt, transform.outputs)
        return pullback(transform.cotangents(values[count:])), extras

    def _jvp(self, function: Function, transform: Jvp, values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        count = len(transform.wrt)
        part = _InexactPart(function, values[:count], transform.wrt, transform.outputs)
        given = compress(spread(transform.wrt, values[count:]), part.chosen)
        tangents, everything = self.autodiff.jvp(part, part.primals, list(map(self.like, given, part.primals)))
        results, extras = part.divide(everything)
        pairs = compress(zip(spread(part.kept, tangents), results, strict=True), transform.outputs)
        return [self.autodiff.zeros_like(y) if tangent is None else tangent for tangent, y in pairs], extras

    def _batch(
        self, function: Function, transform: Vmap, transforms: tuple[Transform, ...], values: Sequence[Any]
    ) -> tuple[list[Any], list[Any]]:
        count = 0

        def flat(row: Sequence[Any]) -> list[Any]:
            nonlocal count
            outputs, extras = function(row)
            count = len(outputs)
            return [*outputs, *extras]

        found = (
            self._vectorised(flat, transform, values) if self._vectorises and transforms not in self._looped else None
        )
        if found is None:
            self._looped.add(transforms)
            found = self.stack_rows(self.each_row(flat, transform, values), transform)
        return found[:count], found[count:]

    def _vectorised(self, function: Pullback, transform: Vmap, values: Sequence[Any]) -> list[Any] | None:
        with on_trial(self.autodiff, self.is_pure) as (before, undo):
            try:
                found = self.autodiff.vmap(function, values, transform.mapped, transform.same_random)
                # What Python or NumPy drew would be the same in every row.
                if transform.same_random or before.used_since(self.autodiff)[:2] == (None, None):
                    return found
            except Exception:  # a fault of the function's own shows again in the loop
                pass
            undo()
            return None

    def each_row(self, function: Callable[[Sequence[Any]], Any], transform: Vmap, values: Sequence[Any]) -> list[Any]:
        """An empty batch has one row, of zeros, to find the shapes."""
        mapped = list(compress(values, transform.mapped))
        if not transform.size:
            with on_trial(self.autodiff, self.is_pure) as (_, undo):
                found = function(merge(transform.mapped, [self.zeros(tuple(x.shape)[1:], x) for x in mapped], values))
                undo()
            return [found]
        start, rows = RandomState.now(self.autodiff) if transform.same_random else None, []
        for n in range(transform.size):
            if start is not None and n:
                start.restore(self.autodiff)
            rows.append(function(merge(transform.mapped, [x[n, ...] for x in mapped], values)))
        return rows

    def stack_rows(self, rows: Sequence[Sequence[Any]], transform: Vmap) -> list[Any]:
        stacked = [self.stack(column) for column in zip(*rows, strict=True)]
        return stacked if transform.size else [x[:0] for x in stacked]


class _InexactPart:
    """A function as autodiff wants it: of the values that are differentiated, to the outputs that count."""

    def __init__(self, function: Function, values: Sequence[Any], wrt: Mask, outputs: Mask | None) -> None:
        self._function, self._values, self._outputs = function, values, outputs
        self.chosen = [asked and is_inexact(x) for asked, x in zip(wrt, values, strict=True)]  # dtype= may have cast it
        self.primals = list(compress(values, self.chosen))
        self.kept: list[bool] = []

    def __call__(self, primals: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        outputs, extras = self._function(merge(self.chosen, primals, self._values))
        asked = self._outputs or [True] * len(outputs)
        self.kept = [is_asked and is_inexact(y) for is_asked, y in zip(asked, outputs, strict=True)]
        return list(compress(outputs, self.kept)), [*outputs, *extras]

    def divide(self, everything: list[Any]) -> tuple[list[Any], list[Any]]:
        return everything[: len(self.kept)], everything[len(self.kept) :]
