"""The derivative that an author gives with vjp=."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np

from ...._core._autodiff import Mask, Pullback
from ...._core._errors import GradientError
from ...._runtime._api import convert
from ...._sources import is_array
from ...trees._tree import FlatTree
from ._function import FlatFunction
from ._record import Results
from ._transforms import Callee, Vmap, dtype_of, is_inexact

Run = Callable[[Sequence[Any]], Results]


def only_first_derivatives(name: str) -> GradientError:
    return GradientError(
        f"vjp= gives {name} only first derivatives, in reverse mode. Use grad or jacrev once, or write it in torch, "
        "JAX or TensorFlow and pass grad=True instead."
    )


class CustomVjp:
    """Pullbacks by the author's rule. A tape refers to it, so it must not refer to the record, which has the tape."""

    def __init__(self, function: FlatFunction, callee: Callee) -> None:
        self._function, self._call, self._callee = function, function.call, callee

    def linearize(
        self, run: Run, batches: Sequence[Vmap], values: Sequence[Any], wrt: Mask
    ) -> tuple[list[Any], Pullback]:
        if not batches:
            returned = run(values)
            results = list(map(self._function.adopt, returned.arrays()))
            return results, functools.partial(self._pull_back, values, wrt, results, returned.around)
        *inner, batch = batches
        callee = self._callee
        rows = callee.each_row(lambda row: self.linearize(run, inner, row, wrt), batch, values)

        def pull_back(cotangents: Sequence[Any]) -> list[Any]:
            if not batch.size:
                return [callee.zeros(tuple(x.shape), x) for x in compress(values, wrt)]
            each = [row[1]([g if g is None else g[n, ...] for g in cotangents]) for n, row in enumerate(rows)]
            columns = zip(zip(*each, strict=True), compress(batch.mapped, wrt), strict=True)
            return [callee.stack(column) if mapped else sum(column[1:], column[0]) for column, mapped in columns]

        return callee.stack_rows([results for results, _ in rows], batch), pull_back

    def _pull_back(
        self, values: Sequence[Any], wrt: Mask, results: list[Any], arrange: Any, cotangents: Sequence[Any]
    ) -> list[Any]:
        callee = self._callee
        seeds = [
            callee.zeros(tuple(y.shape), y) if g is None or not is_inexact(y) else callee.like(g, y)
            for g, y in zip(cotangents, results, strict=True)
        ]
        ask = functools.partial(self._ask, arrange(seeds), arrange(results))
        gradients, leaves = self._function.give_to(ask, values), {}
        found = []
        for each, x in compress(zip(self._function.inputs, values, strict=True), wrt):
            gradient = gradients.get(each.argument)
            if path := self._call.path(each):
                if each.argument not in leaves:
                    leaves[each.argument] = FlatTree(gradient).leaves_by_path()
                gradient = leaves[each.argument].get(path)
            found.append(self._checked(gradient, x, self._call.describe(each)))
        return found

    def _ask(self, cotangent: Any, result: Any, /, *args: Any, **kwargs: Any) -> dict[int | str, Any]:
        """The gradients, by the position or keyword under which each argument was passed."""
        contract = self._call.contract
        assert contract.vjp is not None
        positional, keywords, names = _as_positional(contract.function, contract.vjp, args, kwargs)
        gradients = contract.vjp(cotangent, result, *positional, **keywords)
        if not isinstance(gradients, tuple | list) or not len(args) <= len(gradients) <= max(len(args), len(names)):
            got = f"{len(gradients)} gradients" if isinstance(gradients, tuple | list) else "no tuple"
            raise GradientError(
                f"the vjp= rule of {contract.name} gave {got} for {len(positional)} arguments. Return a tuple with "
                "one gradient an argument, and None for those that have none."
            )
        return {**dict(enumerate(gradients)), **dict(zip(names, gradients, strict=False))}

    def _checked(self, gradient: Any, x: Any, argument: str) -> Any:
        rule = f"the vjp= rule of {self._call.contract.name}"
        if not is_array(gradient) and not isinstance(gradient, int | float | complex):
            raise GradientError(
                f"{rule} gave no gradient for {argument}, which is being differentiated. Return one (zeros, if the "
                "result does not depend on it) for this positional argument, or detach it before the call."
            )
        if not hasattr(gradient, "shape"):
            gradient = np.asarray(gradient)
        if tuple(gradient.shape) != tuple(x.shape):
            raise GradientError(
                f"{rule} gave a gradient of shape {tuple(gradient.shape)} for {argument}, which has shape "
                f"{tuple(x.shape)}. Sum it over the axes that were broadcast."
            )
        if dtype_of(gradient).kind == "c" and dtype_of(x).kind != "c":
            gradient = convert(gradient, "numpy", sync="allow").real
        # A copy, because the rule may hand back its cotangent, or memory that it will use again.
        return convert(gradient, x, dtype=dtype_of(x), copy=True, sync="allow")


def _as_positional(
    function: Any, rule: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any], list[str]]:
    """The arguments as the rule takes them, and the names of those that can be positional.

    However they were passed, they go by position. Defaults are filled in up to the last that was passed,
    and further as long as the rule needs them.
    """
    try:
        signature, takes = inspect.signature(function), inspect.signature(rule).parameters.values()
    except ValueError:  # some functions written in C have none
        return args, kwargs, []
    names = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    needed = sum(p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in takes) - 2
    by_keyword = {p.name for p in takes if p.kind is p.KEYWORD_ONLY}
    count = max(len(args), needed, *(n + 1 for n, name in enumerate(names) if name in kwargs.keys() - by_keyword))
    rest = dict(kwargs)
    filled = [rest.pop(name, signature.parameters[name].default) for name in names[len(args) : count]]
    return (*args, *filled), rest, names
