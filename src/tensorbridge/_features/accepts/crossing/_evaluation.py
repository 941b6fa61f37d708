"""Evaluating an operation in the callee's framework: by a first run, by the pullback that it kept, or by a replay."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from ...._core import _memory
from ...._core._autodiff import Mask, spread
from ...._core._errors import BridgeError, GradientError
from ...._runtime._api import convert
from ._crossing import Crossing
from ._record import NO_RUN, Runs, Tape
from ._reruns import RandomState, Start, agree, replay_and_roll_back
from ._transforms import Jvp, Transform, Vjp, Vmap, is_inexact, spell

_REFUSALS = (RuntimeError, NotImplementedError, TypeError, ValueError, LookupError)  # how frameworks lack a derivative
_DREW_NOTHING = Start(RandomState(None, None, None), None)


class Evaluation(NamedTuple):
    """One evaluation of a crossing under some transforms. It takes the caller's arrays, and gives the callee's.

    Attributes:
        in_graph: Whether a compiled program has called back.
        lent: Whether the operands' memory is valid only until that callback returns.
    """

    crossing: Crossing
    transforms: tuple[Transform, ...]
    in_graph: bool
    lent: bool

    # A first run. Its transforms are batches.

    def run(self, values: list[Any]) -> list[Any]:
        """The results, for a call that nothing will differentiate."""
        return self._run(self.crossing.function.load(values, self.in_graph, self.lent))

    def _run(self, loaded: list[Any]) -> list[Any]:
        crossing = self.crossing
        if self.transforms:
            return crossing.callee.compose(crossing.outputs, self.transforms)(loaded)[0]
        return crossing.run(loaded).arrays()

    def record(self, values: list[Any], wrt: Mask, is_checkpointed: bool) -> tuple[list[Any], int]:
        """The results, and the ticket under which the run's pullback and its random state are kept."""
        crossing, runs = self.crossing, self.crossing.record.runs
        if is_checkpointed:
            Runs.drop_checkpointed()
        loaded = crossing.function.load(values, self.in_graph, self.lent)
        compiled = crossing.linearize_compiled(loaded, wrt) if any(wrt) and not self.transforms else None
        if compiled is not None:
            (results, pullback), start = compiled, _DREW_NOTHING
        else:
            results, pullback, start = self._linearize(loaded, wrt)
        addresses = self._addresses(values) if self.lent else None
        tape = Tape(pullback, wrt, self.transforms, addresses, self.in_graph) if any(wrt) else None
        ticket = runs.add(tape, start)
        if is_checkpointed:
            runs.note_checkpointed(ticket)
        return results, ticket

    def _linearize(self, loaded: list[Any], wrt: Mask) -> tuple[list[Any], Any, Start]:
        """The results, their pullback if anything is differentiated yet, and what the run drew from."""
        autodiff, batches = self.crossing.callee.autodiff, self.transforms
        before = RandomState.now(autodiff)
        with contextlib.nullcontext() if autodiff is None else autodiff.journal(True) as rewind:
            results, pullback = self.crossing.linearize(batches, loaded, wrt) if any(wrt) else (self._run(loaded), None)  # type: ignore[arg-type]
        # A graph may run for ever, so it keeps only the states that matter.
        return results, pullback, Start(before.used_since(autodiff) if self.in_graph else before, rewind)

    # A derivative.

    def derive(self, trail: list[Any], values: list[Any]) -> list[Any] | None:
        """The derivative of the run that the trail names, or else of the latest. None stands for zeros."""
        function, runs = self.crossing.function, self.crossing.record.runs
        ticket = int(convert(trail[-1], "numpy", sync="allow")) if trail else runs.latest
        if ticket == NO_RUN:
            return None
        count = len(function.inputs)
        arguments, seeds = values[:count], function.load_seeds(values[count:], self.lent)
        if len(seeds) > 1 and getattr(function.caller.autodiff(), "seeds_unused_results", False):
            self = self._replace(transforms=_without_zero_seeds(self.transforms, [*arguments, *seeds]))
        tape = runs.tape(ticket)
        if tape is not None and not self._has_memory_of(tape, arguments):
            runs.spend(ticket)
            tape = None
        try:
            if tape is None or not self._is_pullback_of(tape, count):
                loaded = function.load(arguments, self.in_graph, self.lent)
                return self._replay(loaded, seeds, runs.start(ticket), trail[:-1] if trail else runs.results)
            if tape.is_spent_by_use:
                runs.spend(ticket)
            return self._pull_back(tape, seeds)
        except _REFUSALS as error:  # the function has run before, so what fails now is its derivative
            contract = function.contract
            if type(error) not in _REFUSALS or isinstance(error, BridgeError) or contract.vjp is not None:
                raise
            raise GradientError(
                f"{contract.backend} cannot compute {spell(contract.name, self.transforms)} ({type(error).__name__}: "
                f"{error}). Rewrite that part of the function with operations that have this derivative."
            ) from error

    def _addresses(self, arguments: Sequence[Any]) -> tuple[int, ...]:
        function = self.crossing.function
        shared, describe = compress(arguments, function.shared), function.callee.describe
        return tuple([_memory.address_of(x) if type(x) is np.ndarray else describe(x).address or 0 for x in shared])

    def _has_memory_of(self, tape: Tape, arguments: Sequence[Any]) -> bool:
        """Memory that was lent to the first run holds the same values again if the same operands are lent in it."""
        return not tape.addresses or (self.lent and tape.addresses == self._addresses(arguments))

    def _is_pullback_of(self, tape: Tape, argument_count: int) -> bool:
        """Whether the transforms ask for the tape's pullback, perhaps for batches of cotangents."""
        depth = len(tape.batches)
        if self.transforms[:depth] != tape.batches:
            return False
        transform, *outer = self.transforms[depth:]
        return (
            isinstance(transform, Vjp)
            and all(compress(tape.wrt, transform.wrt))
            and all(isinstance(each, Vmap) and not any(each.mapped[:argument_count]) for each in outer)
        )

    def _pull_back(self, tape: Tape, seeds: list[Any]) -> list[Any]:
        depth = len(tape.batches)
        transform: Any = self.transforms[depth]
        count = len(transform.wrt)

        def pull_back(cotangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            gradients = spread(tape.wrt, tape.pullback(transform.cotangents(cotangents)))
            return list(compress(gradients, transform.wrt)), []

        batches: Any = self.transforms[depth + 1 :]
        over_seeds = [dataclasses.replace(batch, mapped=batch.mapped[count:]) for batch in batches]
        return self.crossing.callee.compose(pull_back, over_seeds, self.transforms[: depth + 1])(seeds)[0]

    def _replay(self, arguments: list[Any], seeds: list[Any], start: Start | None, first: Sequence[Any]) -> list[Any]:
        """Run the function again under all the transforms, and check that it repeats the `first` results."""
        callee = self.crossing.callee

        def replay() -> list[Any]:
            with replay_and_roll_back(callee.autodiff, callee.is_pure, start):
                outputs, again = self._run_again(arguments, seeds)
            self._check_same_run(first, again)
            return outputs

        is_forward = any(isinstance(transform, Jvp) for transform in self.transforms)
        forward_rules = callee.backend._tape_hooks().forward_rules() if is_forward else None
        if forward_rules is None:
            return replay()

        def by_forward_rules() -> list[Any] | None:
            with contextlib.suppress(Exception), forward_rules:  # the function may have none
                return replay()
            return None

        # Forward mode transposes the pullback. That needs a second backward pass, and gives NaN where the first
        # masks an infinity, as that of x ** 0 does at 0.
        try:
            outputs = replay()
        except _REFUSALS:
            if (found := by_forward_rules()) is None:
                raise
            return found
        return (by_forward_rules() or outputs) if any(map(_has_nan, outputs)) else outputs

    def _run_again(self, arguments: list[Any], seeds: list[Any]) -> tuple[list[Any], list[Any]]:
        """The outputs, and the function's results with an axis for each batch."""
        crossing = self.crossing
        if crossing.function.contract.vjp is None:
            return crossing.callee.compose(crossing.witnessed, self.transforms)([*arguments, *seeds])
        depth = next(n for n, transform in enumerate(self.transforms) if isinstance(transform, Vjp))
        batches: Any = self.transforms[:depth]
        transform: Any = self.transforms[depth]

        def by_rule(values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            results, pullback = crossing.linearize(batches, values[: len(arguments)], transform.wrt)
            return pullback(spread(transform.outputs, values[len(arguments) :])), results

        return crossing.callee.compose(by_rule, self.transforms[depth + 1 :])([*arguments, *seeds])

    def _check_same_run(self, first: Sequence[Any], again: Sequence[Any]) -> None:
        batches = [transform for transform in reversed(self.transforms) if isinstance(transform, Vmap)]
        added = tuple(axis for axis, batch in enumerate(batches) if not batch.in_trail)

        def is_same(old: Any, new: Any) -> bool:
            old, new = np.expand_dims(convert(old, "numpy", sync="allow"), added), convert(new, "numpy", sync="allow")
            return old.shape[len(batches) :] == new.shape[len(batches) :] and agree(old, new)

        if len(first) != len(again) or not all(map(is_same, first, again)):
            name = self.crossing.function.contract.name
            raise GradientError(
                f"{name} had to run again for this derivative, and gave other results than the "
                "first time, so the derivative would be wrong. It draws from a generator that cannot be wound back, "
                "or reads something that has changed. Pass its random numbers and its state as arguments."
            )


def _without_zero_seeds(transforms: tuple[Transform, ...], operands: Sequence[Any]) -> tuple[Transform, ...]:
    """Zero times an infinite derivative would be NaN. A seed that is itself differentiated always counts."""
    found = list(transforms)
    for depth, transform in enumerate(transforms):
        if isinstance(transform, Vjp) and sum(transform.outputs) > 1:
            outer = [each.wrt for each in transforms[depth + 1 :] if not isinstance(each, Vmap)]
            places = range(len(transform.wrt), len(transform.wrt) + sum(transform.outputs))
            unused = [n for n, at in enumerate(places) if not any(wrt[at] for wrt in outer) and _is_zero(operands[at])]
            found[depth] = dataclasses.replace(transform, unused=frozenset(unused))
    return tuple(found)


def _is_zero(seed: Any) -> bool:
    return not convert(seed, "numpy", sync="allow").any()


def _has_nan(y: Any) -> bool:
    return is_inexact(y) and bool(np.isnan(convert(y, "numpy", sync="allow")).any())
