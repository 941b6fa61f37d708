"""Runs on sample values, for what a graph must know before there are real ones. They leave no trace."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...._core import _dtypes
from ...._core._autodiff import Mask, Spec
from ...._core._errors import InvalidArgumentError
from ...._runtime._api import convert
from . import _shapes
from ._crossing import Crossing
from ._record import Results
from ._reruns import replay_and_roll_back
from ._transforms import is_inexact


def result_specs(crossing: Crossing, specs: Sequence[Spec]) -> list[Spec]:
    """The specs of the results in the caller's graph, for values of these specs."""
    function, record, key = crossing.function, crossing.record, tuple(specs)
    if key not in record.specs:
        record.expect_many()
        if function.contract.result_shapes is None:
            found = _shapes.generalise(_run_for_specs(crossing, specs), specs)
        else:
            tree, positions, found = _shapes.read_declared(function.give_to(function.contract.result_shapes, specs))
            record.first = Results(tree, positions)
        narrowing = function.caller.capabilities().narrowing
        record.specs[key] = [
            spec._replace(dtype=_dtypes.resolve(narrowing.get(spec.dtype.name, spec.dtype))) for spec in found
        ]
    return record.specs[key]


def _run_for_specs(crossing: Crossing, specs: Sequence[Spec]) -> list[Spec]:
    contract, samples = crossing.function.contract, _load(crossing, specs)
    try:
        with _unnoticed(crossing):
            results = [convert(y, "numpy", sync="allow") for y in crossing.run(samples).arrays()]
    except Exception as error:
        raise InvalidArgumentError(
            f"{contract.name} failed on the sample values used to find its result shapes "
            f"({type(error).__name__}: {error}). {contract.without_samples}."
        ) from error
    return [Spec(y.shape, y.dtype) for y in results]


def without_derivative(crossing: Crossing, specs: Sequence[Spec]) -> Mask:
    """The values in which the function cannot be differentiated, such as a batch norm's running mean.

    Only a tape outside tf.function needs this: it asks for every gradient, and does not say which it will use. No
    framework can tell without trying, so there is one trial, and more to halve the suspects only if that fails.
    """
    record, key = crossing.record, tuple(specs)
    if key not in record.refused:
        found: list[int] = []
        if crossing.function.contract.result_shapes is None:
            inexact = [n for n, spec in enumerate(specs) if is_inexact(spec)]
            found = _failing(crossing, _load(crossing, specs), inexact)
            found = [] if found == inexact else found  # then the fault is not theirs, and should be raised
        record.refused[key] = tuple(n in found for n in range(len(specs)))
    return record.refused[key]


def _failing(crossing: Crossing, samples: Sequence[Any], suspects: list[int]) -> list[int]:
    try:
        with _unnoticed(crossing):
            results, pullback = crossing.linearize((), samples, tuple(n in suspects for n in range(len(samples))))
            pullback([None] * len(results))
    except Exception:
        half = len(suspects) // 2
        if not half:
            return suspects
        return _failing(crossing, samples, suspects[:half]) + _failing(crossing, samples, suspects[half:])
    return []


def _load(crossing: Crossing, specs: Sequence[Spec]) -> list[Any]:
    return crossing.function.load(_shapes.samples(specs), in_graph=True, lent=False)


@contextlib.contextmanager
def _unnoticed(crossing: Crossing) -> Iterator[None]:
    with np.errstate(all="ignore"), replay_and_roll_back(crossing.callee.autodiff, crossing.callee.is_pure):
        yield
