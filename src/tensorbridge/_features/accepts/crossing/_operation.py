"""A crossing under some transforms, as the caller's backend sees it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from ...._core import _copy, _memory
from ...._core._autodiff import Mask, Spec, spread
from ...._core._devices import Device
from ...._core._errors import GradientError, InvalidArgumentError
from ...._core._imports import load
from ...._runtime import _executor, _targets
from ...._runtime._api import convert
from .. import _results
from .._call import Call
from .._contract import Contract
from . import _samples, _shapes, _transforms
from ._crossing import Crossing
from ._custom_vjp import only_first_derivatives
from ._evaluation import Evaluation
from ._transforms import Jvp, Transform, Vjp, Vmap, dtype_of

_TICKET = Spec((), np.dtype(np.int32))


def cross(call: Call, is_traced: bool = True) -> Any:
    """The results of the call, in the caller's framework and followed by its transforms."""
    crossing = Crossing.of(call)
    caller: Any = crossing.function.caller
    operation, arrays = Operation(crossing), [each.array for each in crossing.function.inputs]
    results = caller.autodiff().attach(operation, arrays) if is_traced else operation(arrays)
    first = crossing.record.first
    assert first is not None
    if len(first.positions) < len(first.tree.leaves):
        _results.refuse_iterator(call.contract, first.tree, "where neither a trace nor a gradient can follow it")
    if call.contract.detach:  # or a graph's backward pass would still come through here
        results = [caller._tape_hooks().stop_gradient(y) for y in results]
    return first.around(results)


# JAX caches by an operation's identity, and holds it weakly only because it can be called.
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Operation:
    """A crossing, or a batch or derivative of one. The protocol `StagedOperation` describes its methods."""

    crossing: Crossing
    transforms: tuple[Transform, ...] = ()
    wrt: Mask | None = None  # of a first run that is recorded
    has_ticket: bool = False
    is_derivative: bool = False
    is_checkpointed: bool = False

    def __repr__(self) -> str:
        return _transforms.spell(self._contract.name, self.transforms)

    @property
    def _contract(self) -> Contract:
        return self.crossing.function.contract

    @property
    def gpu(self) -> Device | None:
        asked, backend = self._contract.options.get("device"), self.crossing.function.callee
        device = None if asked is None else _targets.resolve(backend.name, asked)
        return device if device is not None and device.kind == "cuda" and backend.capabilities().names_stream else None

    def split(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        if not (self.is_derivative and self.has_ticket):
            return [], list(operands)
        assert self.crossing.record.first is not None
        count = len(self.crossing.record.first.positions) + 1
        return list(operands[:count]), list(operands[count:])

    def results(self, outputs: Sequence[Any]) -> list[Any]:
        return list(outputs[:-1] if self._gives_ticket else outputs)

    @property
    def _gives_ticket(self) -> bool:
        return self.has_ticket and not self.is_derivative

    # Making other operations.

    def check_differentiable(self) -> None:
        self.crossing.function.call.check_differentiable()

    def refused(self, values: Sequence[Spec]) -> Mask:
        count = len(self.crossing.function.inputs)
        return (*_samples.without_derivative(self.crossing, values[:count]), *[False] * (len(values) - count))

    def recorded(self, wrt: Sequence[bool], ticket: bool = False) -> Operation:
        if self.is_derivative or not self._contract.is_differentiable:
            return self
        both = tuple(wrt if self.wrt is None else map(max, wrt, self.wrt))
        return Operation(self.crossing, self.transforms, both, ticket, is_checkpointed=self.is_checkpointed)

    def checkpointed(self) -> Operation:
        return self if self.wrt is None else dataclasses.replace(self, is_checkpointed=True)

    def vjp(self, wrt: Sequence[bool], outputs: Sequence[bool]) -> Operation:
        return self._derived(Vjp(tuple(wrt), tuple(outputs)))

    def jvp(self, wrt: Sequence[bool], outputs: Sequence[bool]) -> Operation:
        return self._derived(Jvp(tuple(wrt), tuple(outputs)))

    def _derived(self, transform: Transform) -> Operation:
        self.check_differentiable()
        if self.is_derivative and self._contract.vjp is not None:
            raise only_first_derivatives(self._contract.name)
        if self.is_derivative and not self.crossing.callee.autodiff.nests:
            raise GradientError(
                f"{self._contract.backend} gives {self._contract.name} only first derivatives. "
                "Differentiate it once, or write it in torch, JAX or TensorFlow."
            )
        return self._with((*self.transforms, transform))

    def _with(self, transforms: tuple[Transform, ...]) -> Operation:
        return Operation(self.crossing, transforms, None, self.has_ticket, is_derivative=True)

    def transposed(self, seeded: Sequence[bool]) -> tuple[Operation, int] | None:
        *inner, transform = self.transforms
        if not isinstance(transform, Jvp):
            return None
        return self._with((*inner, Vjp(transform.wrt, tuple(map(bool, spread(transform.outputs, seeded)))))), sum(
            transform.wrt
        )

    def batched(self, mapped: Sequence[bool], size: int, same_random: bool = False) -> tuple[Operation, Mask]:
        crossing = self.crossing
        trail, values = self.split(mapped)
        arguments = tuple(values[: len(crossing.function.inputs)])
        same_random = same_random or self._contract.is_seeded or not any(arguments)
        if not self.is_derivative:
            crossing.record.expect_many()
            return dataclasses.replace(
                self, transforms=(*self.transforms, Vmap(arguments, size, same_random))
            ), arguments
        in_trail = any(trail) if trail else any(arguments)
        trail = [*[in_trail] * (len(trail) - 1), False] if trail else []
        *inner, last = self.transforms
        is_first = isinstance(last, Vjp) and all(isinstance(transform, Vmap) for transform in inner)
        if is_first and in_trail and all(compress(arguments, last.wrt)):  # type: ignore[union-attr]
            # Each row has gradients of its own, so this is the pullback of the batch, which the first run has kept.
            seeds = [True] * (len(values) - len(arguments))
            return self._with((*inner, Vmap(arguments, size, same_random), last)), (*trail, *arguments, *seeds)
        return self._with((*self.transforms, Vmap(tuple(values), size, same_random, in_trail))), (*trail, *values)

    def output_specs(self, operands: Sequence[Spec]) -> list[Spec]:
        trail, values = self.split(operands)
        results = trail[:-1] if trail else functools.partial(_samples.result_specs, self.crossing)
        found = _transforms.output_specs(self.transforms, values, results)
        return [*found, _TICKET] if self._gives_ticket else found

    def check_runnable(self) -> None:
        """JAX makes a jvp on its way to a vjp, so this is known only when one is about to run."""
        contract = self._contract
        if contract.vjp is not None and any(isinstance(transform, Jvp) for transform in self.transforms):
            raise only_first_derivatives(contract.name)

    # Running, for each kind of caller.

    def __call__(self, operands: Sequence[Any]) -> list[Any]:
        function = self.crossing.function
        trail, values = self.split(operands)
        outputs = self._evaluate(trail, values, in_graph=False, lent=False)
        if outputs is None:
            return [convert(y, values[0]) for y in self._zeros(operands)]
        if self.is_derivative:
            assert self.crossing.record.first is not None
            results = trail[:-1] or [None] * len(self.crossing.record.first.positions)
            return self._to_examples(outputs, _transforms.examples(self.transforms, values, results))
        example = next(x for x, each in zip(values, function.inputs, strict=True) if each is function.call.example)
        # The caller may write to its results, and a derivative needs them as they were.
        is_kept = self.wrt is not None and function.callee.capabilities().access != "immutable"
        home = _targets.identify(example)
        return _results.convert_arrays(function.contract, home, outputs, function.locate, copy=is_kept)

    def _zeros(self, operands: Sequence[Any]) -> list[Any]:
        specs: Any = self.output_specs([Spec(tuple(x.shape), dtype_of(x)) for x in operands])
        return [np.zeros(*spec) for spec in specs]

    def _to_examples(self, outputs: list[Any], examples: list[Any]) -> list[Any]:
        """Each with the dtype and on the device of its example. They are ours alone, so they are given away."""
        function = self.crossing.function
        caller, contract, fallback = function.caller, function.contract, function.call.example.array
        groups: dict[Any, list[int]] = {}
        for n, (y, x) in enumerate(zip(outputs, examples, strict=True)):
            cast = None if x is None or dtype_of(y) == dtype_of(x) else dtype_of(x)
            groups.setdefault((caller.device_of(fallback if x is None else x), cast), []).append(n)
        converted = list(outputs)
        for (device, cast), members in groups.items():
            request = contract.requests.for_derivatives((caller, device), cast)
            found = _executor.start([outputs[n] for n in members], request, function.locate, repr(self)).finish()
            for n, y in zip(members, found, strict=True):
                converted[n] = y
        return converted

    def run_in_graph(self, operands: Sequence[Any], specs: Sequence[Spec], to: str, lent: bool) -> list[Any]:
        function = self.crossing.function
        with self.crossing.record.runs.turn:
            outputs = self._evaluate(*self.split(operands), in_graph=True, lent=lent)
        if outputs is None:
            outputs = self._zeros(operands)
        outputs = [y if hasattr(y, "dtype") else convert(y, "numpy") for y in outputs]
        shapes = [tuple(y.shape) for y in outputs]
        if len(shapes) != len(specs) or not all(map(_shapes.fits, shapes, specs)):
            raise InvalidArgumentError(
                f"{function.contract.name} returned shapes {self.results(shapes)}, but was traced with "
                f"{self.results([spec.shape for spec in specs])}. Under tracing they cannot depend on the values; "
                "check result_shapes=."
            )
        outputs = [y if dtype_of(y) == spec.dtype else _cast(y, spec) for y, spec in zip(outputs, specs, strict=True)]
        request = function.contract.requests.for_graph(to, self.is_derivative and not lent)
        return _executor.start(outputs, request, function.locate, repr(self)).finish()

    def run_on_gpu(self, operands: Sequence[Any], outputs: Sequence[Any], specs: Sequence[Spec], stream: int) -> None:
        backend, device = self.crossing.function.callee, self.gpu
        assert device is not None
        order, ours = load("...._cuda._driver", __package__).order, backend.consumer_stream(device)
        order(device.number, stream, ours)
        try:
            views = [convert(x, backend.name, writable=False, sync="allow") for x in operands]
            for buffer, y in zip(outputs, self.run_in_graph(views, specs, backend.name, lent=True), strict=True):
                out = convert(buffer, backend.name, copy=False, sync="allow")
                backend.assign(out, convert(backend._tape_hooks().stop_gradient(y), out, sync="allow"))
        finally:
            order(device.number, ours, stream)

    def _evaluate(self, trail: list[Any], values: list[Any], in_graph: bool, lent: bool) -> list[Any] | None:
        """The outputs as the callee's arrays. None stands for zeros."""
        evaluation = Evaluation(self.crossing, self.transforms, in_graph, lent)
        if self.is_derivative:
            self.check_runnable()
            return evaluation.derive(trail, values)
        if self.wrt is None:
            return evaluation.run(values)
        results, ticket = evaluation.record(values, self.wrt, self.is_checkpointed)
        if self.has_ticket:
            return [*results, np.array(ticket, _TICKET.dtype)]
        self.crossing.record.runs.results = results
        return results


def _cast(y: Any, spec: Spec) -> Any:
    values, out = convert(y, "numpy", sync="allow"), _memory.empty(tuple(y.shape), spec.dtype)
    narrows = values.dtype.kind == spec.dtype.kind and values.itemsize > spec.dtype.itemsize
    _copy.copy_into(out, values, "Return a narrower dtype from the function" if narrows else None)
    return out
