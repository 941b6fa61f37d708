"""A crossing as an operation with a gradient of its own, which is the same again for a derived operation.

Forward mode needs nothing more: ForwardAccumulator differentiates the gradient.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import compress
from typing import Any

import numpy as np
import tensorflow as tf

from ..._core import _dtypes
from ..._core._autodiff import Spec, merge
from ..._core._errors import GradientError, UnsupportedArrayError
from ..._core._imports import load
from .._staged import StagedOperation
from ._hooks import is_differentiated, own_dtype

_GRADIENT = "TensorbridgeCrossing"
_nodes: weakref.WeakValueDictionary[bytes, _Node] = weakref.WeakValueDictionary()  # by token; their graphs hold them


def _is_inexact(x: Any) -> bool:
    return x is not None and (x.dtype.is_floating or x.dtype.is_complex)


def _specs(arrays: Sequence[Any]) -> list[Spec]:
    return [Spec(None if x.shape.rank is None else tuple(x.shape), _dtypes.resolve(x.dtype)) for x in arrays]


def _may_be_watched(x: Any) -> bool:
    return _is_inexact(x) and not (tf.is_symbolic_tensor(x) and x.op.type == "StopGradient")


def _is_for_xla() -> bool:
    """If that cannot be asked, TensorFlow raises later."""
    return getattr(tf.__internal__, "get_enclosing_xla_context", lambda: None)() is not None


def _refuse_saving(operation: StagedOperation) -> None:
    """Raise if a SavedModel is being traced, and make one that later gets the current graph fail in the same words."""
    problem = (
        f"{operation!r} runs in Python, which a SavedModel cannot hold. Save the weights with tf.train.Checkpoint, "
        "or export the parts before and after it."
    )
    if getattr(sys.modules.get("tensorflow.python.saved_model.save_context"), "in_save_context", bool)():
        raise UnsupportedArrayError(problem)
    if hasattr(graph := tf.compat.v1.get_default_graph(), "mark_as_unsaveable"):
        graph.mark_as_unsaveable(problem)


def attach(operation: StagedOperation, arrays: Sequence[Any], is_spare: bool = False) -> list[Any]:
    """A spare operation is left out of the graph unless its results are used."""
    operands = [tf.convert_to_tensor(x) for x in arrays]
    values = operation.split(operands)[1]
    watched = [_may_be_watched(x) and is_differentiated(x) for x in values]
    if tf.executing_eagerly() and not any(watched):
        return operation(operands)
    node = _Node(operation.recorded(watched, ticket=True), watched, [_may_be_watched(x) for x in values], is_spare)
    if tf.executing_eagerly():
        outputs = node.with_custom_gradient(node.operation, operands)
    elif (record := _recorder()) is None:
        outputs = node.with_custom_gradient(node.add_to_graph, operands)
    else:
        # In a graph, tf.custom_gradient is lost on ForwardAccumulator and vectorized_map, which then give zeros.
        with record.stop_recording():
            outputs = node.add_to_graph(operands)
        record.record_operation(_GRADIENT, outputs, operands, lambda *seeds: node.gradient(operands, outputs, seeds))
    return node.operation.results(outputs)


class _Node:
    def __init__(
        self, operation: StagedOperation, watched: list[bool], may_be_watched: list[bool], is_spare: bool
    ) -> None:
        self.operation, self._watched, self._is_spare = operation, watched, is_spare
        # A tape outside the graph may watch any input, and does not say which.
        in_graph = not tf.executing_eagerly()
        self._others = [in_graph and may and not known for may, known in zip(may_be_watched, watched, strict=True)]

    def with_custom_gradient(self, run: Callable[[Sequence[Any]], list[Any]], operands: Sequence[Any]) -> list[Any]:
        @tf.custom_gradient
        def apply(*inputs: Any) -> tuple[list[Any], Callable[..., list[Any]]]:
            outputs = run(inputs)
            return outputs, lambda *cotangents: self.gradient(inputs, outputs, cotangents)

        return list(apply(*operands))

    def add_to_graph(self, operands: Sequence[Any]) -> list[Any]:
        if _is_for_xla():
            raise GradientError(
                f"{self.operation!r} runs in Python, which TensorFlow's XLA cannot call. Pass jit_compile=False to "
                "tf.function, or to Keras's compile."
            )
        _refuse_saving(self.operation)
        with tf.init_scope():  # the function may run on samples, and may itself use TensorFlow
            specs = self.operation.output_specs(_specs(operands))
        is_spare, gpu = self._is_spare, self.operation.gpu

        def call(*arrays: Any) -> Any:
            outputs = self.operation.run_in_graph(arrays, specs, "numpy" if is_spare else "tensorflow", lent=False)
            return outputs[0] if is_spare and len(outputs) == 1 else outputs

        dtypes = [own_dtype(spec.dtype) for spec in specs]
        overrides = {"EagerPyFunc": _GRADIENT, "PyFuncStateless": _GRADIENT}
        # py_function hands over TensorFlow's own tensors, but is never pruned. numpy_function copies them to the host.
        with tf.compat.v1.get_default_graph().gradient_override_map(overrides):
            if is_spare:
                found = tf.numpy_function(call, operands, dtypes, stateful=False)
            else:
                with tf.device("/device:CPU:0" if gpu is None else f"/device:GPU:{gpu.number}"):
                    found = tf.py_function(call, operands, dtypes)
        outputs = tf.nest.flatten(found)[: len(specs)]  # with no results, it gives the operation itself
        for y, spec in zip(outputs, specs, strict=True):
            y.set_shape(spec.shape)
            _nodes[y.op.get_attr("token")] = self
        return outputs

    def gradient(self, operands: Sequence[Any], outputs: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        operation, watched, others = self.operation, self._watched, self._others
        trail, values = operation.split(operands)
        results = operation.results(outputs)
        seeded = [_is_inexact(y) and g is not None for y, g in zip(results, cotangents, strict=False)]
        gradients: list[Any] = [None] * len(values)

        def find(wrt: list[bool], is_spare: bool) -> None:
            if any(wrt):
                given = [*(trail or outputs), *values, *compress(cotangents, seeded)]
                gradients[:] = merge(wrt, attach(operation.vjp(wrt, seeded), given, is_spare), gradients)

        if any(seeded):
            find(watched, self._is_spare)
            if any(others) and not any(watched):
                operation.check_differentiable()
                with tf.init_scope():
                    refused = operation.refused(_specs(values))
                others = [is_other and not is_refused for is_other, is_refused in zip(others, refused, strict=True)]
                gradients[:] = merge(refused, map(_not_a_number, compress(values, refused)), gradients)
                self.operation = operation.recorded(others, ticket=True)
            find(others, self._is_spare or any(watched))
        return [*[None] * len(trail), *gradients]


@tf.RegisterGradient(_GRADIENT)
def _gradient(op: Any, *cotangents: Any) -> list[Any]:
    """The op may be a copy of ours, in a loop or in another function, so only its own tensors are used."""
    return _nodes[op.get_attr("token")].gradient(list(op.inputs), list(op.outputs), cotangents)


def _not_a_number(x: Any) -> Any:
    """For a gradient that does not exist: harmless if nobody asked for it, and plain to see if someone did."""
    return tf.fill(tf.shape(x), tf.constant(np.nan, x.dtype))


@functools.cache
def _recorder() -> Any:
    """TensorFlow's private way to put an operation on the tapes, if a trial through it gives the right gradient."""
    try:
        record = load("tensorflow.python.eager.record")
    except ImportError:
        return None

    def trial() -> Any:
        x = tf.constant(1.0)
        with tf.GradientTape() as tape:
            tape.watch(x)
            with record.stop_recording():
                y = x + x
            record.record_operation(_GRADIENT, [y], [x], lambda g: [3 * g])
        return record if np.asarray(tape.gradient(y, x)) == 3 else None

    with ThreadPoolExecutor(1) as elsewhere:  # outside this thread's graph and tapes
        done = elsewhere.submit(trial)
    return None if done.exception() else done.result()
