"""One call as a function of flat lists of the callee's arrays, and the way there and back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np

from ...._core import _dtypes
from ...._core._autodiff import Mask, Pullback, Spec, merge
from ...._core._errors import BridgeError, InvalidArgumentError
from ...._runtime import _executor
from ...._runtime._api import convert
from ...._runtime._cache import request_for
from ...._runtime._executor import ATOMS
from ...._sources import is_array
from ....backends import _registry
from ...trees._tree import FlatTree, Path
from .._call import Call
from . import _shapes
from ._custom_vjp import CustomVjp
from ._reruns import replay_and_roll_back
from ._runs import Runs
from ._transforms import Callee, Vmap, dtype_of, is_inexact

_NUMBERS = (bool, int, float, complex)


class Crossing:
    """Its values are the arguments of the caller's framework. Any others are constants."""

    def __init__(self, call: Call) -> None:
        contract, options = call.contract, call.contract.options
        self.call, self.contract = call, contract
        self.caller: Any = call.example.backend
        self.callee = Callee(_registry.get(contract.backend), contract.is_pure, vectorises=contract.vjp is None)
        self.runs = Runs()
        self.structure: tuple[FlatTree, list[int]] | None = None  # of the results, and where their arrays are
        self._paths: list[Path] = []
        self._numbers_vary = False  # in a graph or a batch, a Python number in the results is a value too
        self._specs: dict[tuple[Spec, ...], list[Spec]] = {}
        self._refused: dict[tuple[Spec, ...], Mask] = {}

        # What the function may write to is shared on the way in, and copied for each run: a copy made earlier would
        # be a leaf to autograd, and would carry one row's writes to the next.
        access = self.callee.backend.capabilities().access
        only_read = options.get("copy") is False or options.get("writable") is False
        asks_to_write = bool(options.get("writable") or options.get("copy"))
        self._writes = not only_read and (asks_to_write if access == "flagged" else access != "immutable")
        self._sharing: dict[str, Any] = {} if only_read or access == "immutable" else {"writable": False, "copy": None}
        self._only_read = [only_read or contract.name_of(each.argument) in contract.only_read for each in call.inputs]

        self._is_value = [each.backend is self.caller for each in call.inputs]
        self.inputs = list(compress(call.inputs, self._is_value))
        # Memory that a graph lends is gone after the call, so only a function that keeps nothing is given it.
        keeps_nothing = options.get("copy") is False
        self.shared = [keeps_nothing or contract.name_of(each.argument) in contract.only_read for each in self.inputs]
        others = [each for each in call.inputs if each.backend is not self.caller]
        constants = call.to_callee(others, [each.array for each in others], **self._sharing) if others else []
        around = merge([not is_value for is_value in self._is_value], constants, self._is_value)
        self._complete = functools.partial(merge, self._is_value, others=around)  # from the values to all arrays

    def load(self, values: Sequence[Any], in_graph: bool, lent: bool) -> list[Any]:
        """The function's arguments in its framework. Of lent memory, only what is `shared` outlasts a run."""
        overrides = self._sharing | {"sync": "allow"} if in_graph else self._sharing
        loaded = self.call.to_callee(self.inputs, values, **overrides)
        if lent and (self.contract.vjp is not None or not self._writes):
            name = self.callee.backend.name
            return [x if shared else convert(x, name, copy=True) for x, shared in zip(loaded, self.shared, strict=True)]
        return loaded

    def load_seeds(self, seeds: Sequence[Any], lent: bool) -> list[Any]:
        """Tangents and cotangents. Any narrowing was announced for their primals."""
        backend = self.callee.backend
        options = {"sync": "allow", "device": self.contract.options.get("device")}
        if lent or self.caller.capabilities().access != "immutable":  # a backward pass may write to them
            options["copy"] = True
        narrowing = backend.capabilities().narrowing
        if not any(_dtypes.name_of(dtype_of(x)) in narrowing for x in seeds):
            return _executor.start(seeds, request_for(backend.name, options), self.locate, self.contract.name).finish()
        return [convert(x, backend.name, dtype=narrowing.get(dtype_of(x).name), **options) for x in seeds]  # type: ignore[arg-type]

    def locate(self, error: BridgeError, n: int) -> BridgeError:
        return type(error)(f"in a result or gradient of {self.contract.name}: {error}")

    def _isolate(self, x: Any) -> Any:
        autodiff = self.callee.autodiff
        if autodiff is None:
            return convert(x, self.callee.backend.name, copy=True, writable=True, sync="allow")
        return autodiff.isolate(x)

    def _run(self, values: Sequence[Any]) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
        """The user's function: its flat results, and a way to put other arrays in their places."""
        arrays = self._complete(values)
        if self._writes:
            arrays = [x if read else self._isolate(x) for x, read in zip(arrays, self._only_read, strict=True)]
        tree = FlatTree(self.call.invoke(arrays), self.caller.name)
        numbers = _NUMBERS if self._numbers_vary else ()
        positions = [n for n, x in enumerate(tree.leaves) if (type(x) in numbers if type(x) in ATOMS else is_array(x))]
        if self.structure is None:
            self.structure = tree, positions
        elif len(positions) > 1:
            positions = self._in_first_order(tree, positions)
        results = [np.asarray(y) if type(y) in _NUMBERS else y for y in map(tree.leaves.__getitem__, positions)]
        return results, functools.partial(tree.replace, positions)

    def _in_first_order(self, tree: FlatTree, positions: list[int]) -> list[int]:
        """The leaves of a dict may come in another order in each run."""
        assert self.structure is not None
        if not self._paths:
            paths = dict(self.structure[0].paths())
            self._paths = [paths[n] for n in self.structure[1]]
        numbers = {path: n for n, path in tree.paths()}
        ordered = [numbers.get(path, -1) for path in self._paths]
        return ordered if sorted(ordered) == positions else positions

    def run(self, values: Sequence[Any]) -> list[Any]:
        """The results may be of any framework."""
        return self._run(values)[0]

    def _own(self, y: Any) -> Any:
        backend = self.callee.backend
        if _registry.find(y) is backend and not isinstance(y, np.generic):
            return y
        narrower = backend.capabilities().narrowing.get(dtype_of(y).name) if hasattr(y, "dtype") else None
        return convert(y, backend.name, dtype=narrower if narrower and is_inexact(y) else None, sync="allow")

    def function(self, values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Run the user's function, and return (outputs, extras) as a transform takes them."""
        return [self._own(y) for y in self.run(values)], []

    def witnessed(self, values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """As `function`, with the results also as extras, so that a rerun can be compared with the first run."""
        results = self.function(values)[0]
        return results, results

    def _for_rule(self, values: Sequence[Any]) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
        results, arrange = self._run(values)
        return [self._own(y) for y in results], arrange

    def linearize(self, batches: Sequence[Vmap], values: Sequence[Any], wrt: Mask) -> tuple[list[Any], Pullback]:
        if self.contract.vjp is None:
            return self.callee.linearize(self.callee.compose(self.function, batches), values, wrt)[:2]
        rule = CustomVjp(self.call, self.callee, self.inputs, self._complete)
        return rule.linearize(self._for_rule, batches, values, wrt)

    def let_numbers_vary(self) -> None:
        self._numbers_vary |= self.structure is None

    def result_specs(self, specs: Sequence[Spec]) -> list[Spec]:
        key = tuple(specs)
        if key not in self._specs:
            self.let_numbers_vary()
            if self.contract.result_shapes is None:
                found = _shapes.generalise(self._try_samples(specs), specs)
            else:
                declared = self.call.invoke(self._complete(specs), self.contract.result_shapes)
                tree, positions, found = _shapes.read_declared(declared)
                self.structure = tree, positions
            narrowing = self.caller.capabilities().narrowing
            self._specs[key] = [
                spec._replace(dtype=_dtypes.resolve(narrowing.get(spec.dtype.name, spec.dtype))) for spec in found
            ]
        return self._specs[key]

    def _try_samples(self, specs: Sequence[Spec]) -> list[Spec]:
        samples = self.load(_shapes.samples(specs), in_graph=True, lent=False)
        try:
            with np.errstate(all="ignore"), replay_and_roll_back(self.callee.autodiff, self.contract.is_pure):
                results = [convert(y, "numpy", sync="allow") for y in self.run(samples)]
        except Exception as error:
            raise InvalidArgumentError(
                f"{self.contract.name} failed on the sample values used to find its result shapes "
                f"({type(error).__name__}: {error}). {self.contract.without_samples}."
            ) from error
        return [Spec(y.shape, y.dtype) for y in results]

    def refused(self, specs: Sequence[Spec]) -> Mask:
        """The values in which it cannot be differentiated, such as a batch norm's running mean. Found by halving."""
        key = tuple(specs)
        if key not in self._refused:
            found: list[int] = []
            if self.contract.result_shapes is None:
                samples = self.load(_shapes.samples(specs), in_graph=True, lent=False)
                inexact = [n for n, spec in enumerate(specs) if is_inexact(spec)]
                found = self._refused_among(samples, inexact)
                found = [] if found == inexact else found  # then the fault is not theirs, and should be raised
            self._refused[key] = tuple(n in found for n in range(len(specs)))
        return self._refused[key]

    def _refused_among(self, samples: Sequence[Any], suspects: list[int]) -> list[int]:
        try:
            with np.errstate(all="ignore"), replay_and_roll_back(self.callee.autodiff, self.contract.is_pure):
                results, pullback = self.linearize((), samples, tuple(n in suspects for n in range(len(samples))))
                pullback([None] * len(results))
        except Exception:
            half = len(suspects) // 2
            if not half:
                return suspects
            return self._refused_among(samples, suspects[:half]) + self._refused_among(samples, suspects[half:])
        return []
