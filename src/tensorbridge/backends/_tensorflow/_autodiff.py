"""TensorFlow's transforms, for a function that another framework calls. `_gradients` has TensorFlow as the caller."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import tensorflow as tf

from ..._core._autodiff import Function, Mask, Pullback, jvp_by_transposing, merge
from ..._core._imports import load
from .._staged import StagedOperation

nests = True
seeds_unused_results = True  # with zeros, where the other frameworks give no cotangent
zeros_like, stack, stop_gradient = tf.zeros_like, tf.stack, tf.stop_gradient


def vjp(function: Function, primals: Sequence[Any]) -> tuple[list[Any], Pullback, list[Any]]:
    # One array given twice must be two to the tape, or each would get the sum of both gradients.
    leaves = [tf.identity(x) for x in primals]
    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(leaves)
        outputs, extras = function(leaves)
        outputs = [tf.identity(y) for y in outputs]

    def pullback(cotangents: Sequence[Any]) -> list[Any]:
        seeded = [g is not None for g in cotangents]
        gradients = [None] * len(leaves)
        if any(seeded) and leaves:
            gradients = tape.gradient(list(compress(outputs, seeded)), leaves, list(compress(cotangents, seeded)))
        return [zeros_like(x) if g is None else tf.convert_to_tensor(g) for g, x in zip(gradients, leaves, strict=True)]

    return outputs, pullback, [tf.convert_to_tensor(x) for x in extras]


def jvp(function: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """As ForwardAccumulator does for each operation, but without compiling one function for each."""
    return jvp_by_transposing(vjp, zeros_like, function, primals, tangents)


def vmap(function: Pullback, arrays: Sequence[Any], mapped: Mask, same_random: bool) -> list[Any]:
    @tf.autograph.experimental.do_not_convert
    def of_row(row: Sequence[Any]) -> list[Any]:
        return function(merge(mapped, row, arrays))

    return tf.vectorized_map(of_row, list(compress(arrays, mapped)), warn=False)


def isolate(x: Any) -> Any:
    return x


def random_state() -> None:
    """The state of tf.random's operations is inside their kernels, and cannot be read."""


def set_random_state(state: None) -> None:
    pass


def journal(only_generators: bool) -> contextlib.AbstractContextManager[Callable[[], None]]:
    return load("._journal", __package__).undoable(only_generators)


def variable_watcher() -> Any:
    """A context whose `watched_variables()` are the trainable ones that were read in it. None if there is none."""
    try:
        return load("tensorflow.python.eager.record").VariableWatcher()
    except (ImportError, AttributeError):
        return None


def attach(operation: StagedOperation, arrays: Sequence[Any]) -> list[Any]:
    return load("._gradients", __package__).attach(operation, arrays)


def is_wrapped(x: Any) -> bool:
    return False
