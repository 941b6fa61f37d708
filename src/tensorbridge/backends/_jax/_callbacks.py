"""Calling an operation from a compiled JAX program: on XLA's own buffers where JAX lends them, or else by the host."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from ..._core import _copy
from ..._core._autodiff import Spec
from ..._core._errors import UnsupportedArrayError
from ..._core._imports import load
from .._staged import StagedOperation


def cannot_export(operation: StagedOperation) -> UnsupportedArrayError:
    return UnsupportedArrayError(
        f"{operation!r} runs in Python, which jax.export cannot hold. Export the parts before and after it."
    )


def lower(context: Any, *operands: Any, operation: StagedOperation) -> Any:
    operation.check_runnable()
    if getattr(context.module_context.lowering_parameters, "for_export", False):
        raise cannot_export(operation)
    specs = [Spec(y.shape, np.dtype(y.dtype)) for y in context.avals_out]
    module = context.module_context
    # A program that is spread over devices would run such a callback once on each.
    platforms = tuple(module.platforms) if getattr(module.axis_context, "num_devices", None) == 1 else ()
    call: Callable[..., Any] = _by_the_host
    if platforms == ("cpu",) and _lends_buffers():
        call = _on_host_buffers
    elif platforms == ("cuda",) and operation.gpu is not None and _lends_buffers():
        call = _on_gpu_buffers
    return mlir.lower_fun(functools.partial(call, operation, specs), multiple_results=True)(context, *operands)


def _by_the_host(operation: StagedOperation, specs: Sequence[Spec], *operands: Any) -> Any:
    # Here no later callback gets the same memory, so a run that keeps a pullback takes copies instead.
    keeps = operation.has_ticket and not operation.is_derivative

    def callback(*arrays: Any) -> list[Any]:
        return operation.run_in_graph(list(map(np.array if keeps else np.asarray, arrays)), specs, "numpy", not keeps)

    results = jax.pure_callback(callback, _described(specs), *operands)
    # A callback's result that is also the program's would be right on the first device only, and zero on the others.
    return getattr(jax.lax, "optimization_barrier", list)(results)


def _on_host_buffers(operation: StagedOperation, specs: Sequence[Spec], *operands: Any) -> Any:
    def callback(context: Any, outputs: Sequence[Any], *buffers: Any) -> None:
        results = operation.run_in_graph([np.asarray(x) for x in buffers], specs, "numpy", lent=True)
        for out, y in zip(outputs, results, strict=True):
            _copy.copy_into(np.asarray(out), y)

    return _buffer_callback(callback, specs)(*operands)


def _on_gpu_buffers(operation: StagedOperation, specs: Sequence[Spec], *operands: Any) -> Any:
    def callback(context: Any, outputs: Sequence[Any], *buffers: Any) -> None:
        operation.run_on_gpu(buffers, outputs, specs, context.stream)

    return _buffer_callback(callback, specs)(*operands)


def _described(specs: Sequence[Spec]) -> list[Any]:
    return [jax.ShapeDtypeStruct(*spec) for spec in specs]


def _buffer_callback(callback: Callable[..., None], specs: Sequence[Spec]) -> Any:
    return load("jax.experimental.buffer_callback").buffer_callback(callback, _described(specs))


@functools.cache
def _lends_buffers() -> bool:
    """Whether this JAX has the experimental callback, and a trial through it gives the right array."""

    def callback(context: Any, outputs: Sequence[Any], x: Any) -> None:
        np.asarray(outputs[0])[...] = np.asarray(x).T

    sample = np.arange(6, dtype=np.int32).reshape(2, 3)
    try:
        trial = jax.jit(_buffer_callback(callback, [Spec((3, 2), sample.dtype)]))
        with jax.default_device(jax.devices("cpu")[0]), jax.transfer_guard("allow"), jax.ensure_compile_time_eval():
            return np.array_equal(trial.lower(sample).compile()(sample)[0], sample.T)
    except Exception:
        return False
