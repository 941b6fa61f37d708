"""A flat function and its record, under the transforms of the callee's framework."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

from ...._core._autodiff import Mask, Pullback, merge
from ...._runtime._api import convert
from .._call import Call
from ._custom_vjp import CustomVjp
from ._function import FlatFunction
from ._record import Record, Results
from ._transforms import Callee, Vmap, is_inexact


class Crossing(NamedTuple):
    """One call of an `accepts` function that the caller's framework follows. Its methods take the callee's arrays."""

    function: FlatFunction
    record: Record
    callee: Callee

    @classmethod
    def of(cls, call: Call) -> Crossing:
        function, contract = FlatFunction.of(call), call.contract
        return cls(function, Record(), Callee(function.callee, contract.is_pure, vectorises=contract.vjp is None))

    def run(self, values: Sequence[Any]) -> Results:
        """Run the user's function. Its arrays may be of any framework."""
        return self.record.flatten(self.function(values), self.function.caller)

    def outputs(self, values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Run the user's function, and return (outputs, extras) as a transform takes them."""
        return list(map(self.function.adopt, self.run(values).arrays())), []

    def witnessed(self, values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """As `outputs`, with the results also as extras, so that a rerun can be compared with the first run."""
        results = self.outputs(values)[0]
        return results, results

    def linearize(self, batches: Sequence[Vmap], values: Sequence[Any], wrt: Mask) -> tuple[list[Any], Pullback]:
        """Run the user's function for these batches, and return its outputs and their pullback."""
        if self.function.contract.vjp is not None:
            return CustomVjp(self.function, self.callee).linearize(self.run, batches, values, wrt)
        return self.callee.linearize(self.callee.compose(self.outputs, batches), values, wrt)[:2]

    def linearize_compiled(self, values: Sequence[Any], wrt: Mask) -> tuple[list[Any], Pullback] | None:
        """The same without a batch, for a function that its own framework has compiled. None for any other."""
        function, like = self.function, self.callee.like
        compiled = function.contract.compiled_vjp
        primals = list(compress(values, wrt))
        if compiled is None or not all(map(is_inexact, primals)):
            return None
        if len(set(map(id, values))) < len(values):  # each place of an array that is given twice has its own gradient
            counts = collections.Counter(map(id, values))
            primals = [convert(x, x, copy=True) if counts[id(x)] > 1 else x for x in primals]
            values = merge(wrt, primals, values)
        found = function.give_to(lambda *args, **kwargs: compiled(args, kwargs, primals), values)
        if found is None:
            return None
        result, pullback = found
        outputs = self.record.flatten(result, function.caller).arrays()

        def pull_back(cotangents: Sequence[Any]) -> list[Any]:
            pairs = zip(cotangents, outputs, strict=True)
            return pullback(outputs, [like(g, y) if g is not None and is_inexact(y) else None for g, y in pairs])

        return outputs, pull_back
