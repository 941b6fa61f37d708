"""A crossing as a JAX primitive. Each of its rules binds the same primitive to a derived operation."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import Saveable
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from ..._core._autodiff import Spec, merge, spread
from .._staged import StagedOperation
from . import _callbacks, _meshes
from ._autodiff import conjugate

_crossing = Primitive("tensorbridge")
_crossing.multiple_results = True


def bind(operation: StagedOperation, operands: Sequence[Any]) -> list[Any]:
    return list(_crossing.bind(*_meshes.vary_alike(operands, operation), operation=operation))


def _is_inexact(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


def _is_given(tangent: Any) -> bool:
    return type(tangent) is not ad.Zero and tangent.dtype != jax.dtypes.float0


def _no_tangent(y: Any) -> Any:
    return ad.Zero(_meshes.type_like(y, y.shape, y.dtype if _is_inexact(y) else jax.dtypes.float0))


def _run(*operands: Any, operation: StagedOperation) -> list[Any]:
    # JAX keeps numbers and NumPy arrays as they are until an operation needs them.
    return operation([x if isinstance(x, jax.Array) else jnp.asarray(x) for x in operands])


def _shapes(*operands: Any, operation: StagedOperation) -> list[Any]:
    if not all(isinstance(n, int | np.integer) for x in operands for n in x.shape):  # only jax.export has symbols
        raise _callbacks.cannot_export(operation)
    with jax.ensure_compile_time_eval():  # the function may run on samples, and may itself use JAX
        specs = operation.output_specs([Spec(x.shape, np.dtype(x.dtype)) for x in operands])
    return [_meshes.type_like(operands[0], *spec) for spec in specs]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, operation: StagedOperation) -> tuple[list[Any], list[Any]]:
    (trail, values), tangents = operation.split(primals), operation.split(tangents)[1]
    wrt = [_is_given(tangent) for tangent in tangents]
    if not any(wrt):
        outputs = bind(operation, primals)
        return outputs, [_no_tangent(y) for y in outputs]
    operation.check_differentiable()
    recorded = operation.recorded(wrt, ticket=True)
    everything = bind(recorded, primals)
    outputs = everything if operation.has_ticket else recorded.results(everything)
    inexact = [_is_inexact(y) for y in recorded.results(everything)]
    found = []
    if any(inexact):
        found = bind(recorded.jvp(wrt, inexact), [*(trail or everything), *values, *compress(tangents, wrt)])
    remaining = iter(found)
    return outputs, [next(remaining) if _is_inexact(y) else _no_tangent(y) for y in outputs]


def _transpose(cotangents: Sequence[Any], *operands: Any, operation: StagedOperation) -> list[Any]:
    linear = [ad.is_undefined_primal(x) for x in operands]
    seeded = [_is_given(g) for g in cotangents]
    if not any(seeded):
        return [None] * len(operands)
    seeds = [conjugate(g) for g in compress(cotangents, seeded)]
    transposed, count = operation.transposed(seeded) or (None, 0)
    if transposed is not None:
        gradients = [*[None] * (len(operands) - count), *bind(transposed, [*operands[:-count], *seeds])]
    else:  # a linear function is its own derivative, anywhere
        zeros = [jnp.zeros(x.aval.shape, x.aval.dtype) for x in compress(operands, linear)]
        pullback = operation.vjp(operation.split(linear)[1], seeded)
        gradients = spread(linear, bind(pullback, [*merge(linear, zeros, operands), *seeds]))
    found = zip(compress(gradients, linear), compress(operands, linear), strict=True)
    return spread(linear, [_meshes.shard_like(conjugate(g), x.aval) for g, x in found])


def _batch(operands: Sequence[Any], axes: Sequence[Any], *, operation: StagedOperation) -> tuple[list[Any], list[Any]]:
    mapped = [axis is not None for axis in axes]
    operands = [jnp.moveaxis(x, axis, 0) if axis else x for x, axis in zip(operands, axes, strict=True)]
    rows = list(compress(operands, mapped))
    trail, values = operation.split(mapped)
    if trail and (trail[-1] or not any(values)):  # a batched cond or loop has given each row a ticket of its own
        outputs = jax.lax.map(lambda row: bind(operation, merge(mapped, row, operands)), rows)
        return outputs, [0] * len(outputs)
    size = rows[0].shape[0]
    batched, needed = operation.batched(mapped, size)
    operands = [
        jnp.broadcast_to(x, (size, *np.shape(x))) if is_needed and not is_mapped else x
        for x, is_mapped, is_needed in zip(operands, mapped, needed, strict=True)
    ]
    outputs = bind(batched, operands)
    count = len(batched.results(outputs))
    return outputs, [0 if n < count else None for n in range(len(outputs))]


def _never_recompute(saveable: Any, unknown: Sequence[bool], at_hand: Sequence[bool], equation: Any) -> tuple[Any, ...]:
    """Under jax.checkpoint. A second run would be taken for a first, with other random numbers and its own writes.

    So the results are kept, and what is given up is the pullback, which a derivative makes again by replaying the run.
    """
    count = len(equation.outvars)
    if not any(unknown):
        policy = saveable(_crossing, *(x.aval for x in equation.invars), **equation.params)
        if policy is not True and policy is not Saveable:
            equation = equation.replace(params={"operation": equation.params["operation"].checkpointed()})
        return equation, None, [False] * count, [False] * count, []
    saved = [
        x for x, is_at_hand in zip(equation.invars, at_hand, strict=True) if not is_at_hand and not hasattr(x, "val")
    ]
    return None, equation, [True] * count, [True] * count, saved


_crossing.def_impl(_run)
_crossing.def_abstract_eval(_shapes)
ad.primitive_jvps[_crossing] = _jvp
ad.primitive_transposes[_crossing] = _transpose
batching.primitive_batchers[_crossing] = _batch
partial_eval.partial_eval_jaxpr_custom_rules[_crossing] = _never_recompute
# On a TPU, each callback needs a channel of its own.
_UNCACHED = {"cacheable": False} if "cacheable" in inspect.signature(mlir.register_lowering).parameters else {}
mlir.register_lowering(_crossing, _callbacks.lower, **_UNCACHED)
