"""A crossing under some transforms, as the caller's backend sees it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np

from ...._core import _copy, _memory
from ...._core._autodiff import Mask, Spec, spread
from ...._core._devices import Device
from ...._core._errors import BridgeError, GradientError, InvalidArgumentError
from ...._core._imports import load
from ...._runtime import _executor, _targets
from ...._runtime._api import convert
from ...._runtime._cache import request_at, request_for
from .. import _results
from .._call import Call
from . import _shapes, _transforms
from ._crossing import Crossing
from ._custom_vjp import only_first_derivatives
from ._reruns import RandomState, Start, agree, replay_and_roll_back
from ._runs import NO_RUN, Tape
from ._transforms import Jvp, Transform, Vjp, Vmap, dtype_of

_TICKET = Spec((), np.dtype(np.int32))
_REFUSALS = (RuntimeError, NotImplementedError, TypeError, ValueError, LookupError)  # how frameworks lack a derivative


def cross(call: Call, is_traced: bool = True) -> Any:
    """The results of the call, in the caller's framework and followed by its transforms."""
    crossing = Crossing(call)
    operation, arrays = Operation(crossing), [each.array for each in crossing.inputs]
    results = crossing.caller.autodiff().attach(operation, arrays) if is_traced else operation(arrays)
    assert crossing.structure is not None
    tree, positions = crossing.structure
    _results.refuse_iterator(call.contract, tree, "where neither a trace nor a gradient can follow it")
    if call.contract.detach:  # or a graph's backward pass would still come through here
        results = [crossing.caller._tape_hooks().stop_gradient(y) for y in results]
    return tree.replace(positions, results)


# JAX caches by an operation's identity, and holds it weakly only because it can be called.
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Operation:
    """See the protocol `StagedOperation`."""

    crossing: Crossing
    transforms: tuple[Transform, ...] = ()
    wrt: Mask | None = None  # of a first run that is recorded
    has_ticket: bool = False
    is_derivative: bool = False

    def __repr__(self) -> str:
        name = self.crossing.contract.name
        for transform in self.transforms:
            name = f"{type(transform).__name__.lower()}({name})"
        return name

    @property
    def gpu(self) -> Device | None:
        asked, backend = self.crossing.contract.options.get("device"), self.crossing.callee.backend
        device = None if asked is None else _targets.resolve(backend.name, asked)
        return device if device is not None and device.kind == "cuda" and backend.capabilities().names_stream else None

    def split(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        if not (self.is_derivative and self.has_ticket):
            return [], list(operands)
        assert self.crossing.structure is not None
        count = len(self.crossing.structure[1]) + 1
        return list(operands[:count]), list(operands[count:])

    def results(self, outputs: Sequence[Any]) -> list[Any]:
        return list(outputs[:-1] if self._gives_ticket else outputs)

    @property
    def _gives_ticket(self) -> bool:
        return self.has_ticket and not self.is_derivative

    # Making other operations.

    def check_differentiable(self) -> None:
        self.crossing.call.check_differentiable()

    def refused(self, values: Sequence[Spec]) -> Mask:
        count = len(self.crossing.inputs)
        return (*self.crossing.refused(values[:count]), *[False] * (len(values) - count))

    def recorded(self, wrt: Sequence[bool], ticket: bool = False) -> Operation:
        if self.is_derivative or not self.crossing.contract.is_differentiable:
            return self
        both = tuple(wrt if self.wrt is None else map(max, wrt, self.wrt))
        return Operation(self.crossing, self.transforms, both, ticket)

    def vjp(self, wrt: Sequence[bool], outputs: Sequence[bool]) -> Operation:
        return self._derived(Vjp(tuple(wrt), tuple(outputs)))

    def jvp(self, wrt: Sequence[bool], outputs: Sequence[bool]) -> Operation:
        return self._derived(Jvp(tuple(wrt), tuple(outputs)))

    def _derived(self, transform: Transform) -> Operation:
        self.check_differentiable()
        if self.is_derivative and self.crossing.contract.vjp is not None:
            raise only_first_derivatives(self.crossing.contract.name)
        if self.is_derivative and not self.crossing.callee.autodiff.nests:
            raise GradientError(
                f"{self.crossing.contract.backend} gives {self.crossing.contract.name} only first derivatives. "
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
        arguments = tuple(values[: len(crossing.inputs)])
        same_random = same_random or crossing.contract.is_seeded or not any(arguments)
        if not self.is_derivative:
            crossing.let_numbers_vary()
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
        found = _transforms.output_specs(self.transforms, values, trail[:-1] if trail else self.crossing.result_specs)
        return [*found, _TICKET] if self._gives_ticket else found

    def check_runnable(self) -> None:
        """JAX makes a jvp on its way to a vjp, so this is known only when one is about to run."""
        contract = self.crossing.contract
        if contract.vjp is not None and any(isinstance(transform, Jvp) for transform in self.transforms):
            raise only_first_derivatives(contract.name)

    # Running, for each kind of caller.

    def __call__(self, operands: Sequence[Any]) -> list[Any]:
        crossing = self.crossing
        trail, values = self.split(operands)
        outputs = self._evaluate(trail, values, in_graph=False, lent=False)
        if outputs is None:
            return [convert(y, values[0]) for y in self._zeros(operands)]
        if self.is_derivative:
            return self._to_examples(
                outputs, _transforms.examples(self.transforms, values, trail[:-1] or [None] * len(outputs))
            )
        example = next(x for x, each in zip(values, crossing.inputs, strict=True) if each is crossing.call.example)
        # The caller may write to its results, and a derivative needs them as they were.
        is_kept = self.wrt is not None and crossing.callee.backend.capabilities().access != "immutable"
        home = _targets.identify(example)
        return _results.convert_arrays(crossing.contract, home, outputs, crossing.locate, copy=is_kept)

    def _zeros(self, operands: Sequence[Any]) -> list[Any]:
        specs: Any = self.output_specs([Spec(tuple(x.shape), dtype_of(x)) for x in operands])
        return [np.zeros(*spec) for spec in specs]

    def _to_examples(self, outputs: list[Any], examples: list[Any]) -> list[Any]:
        """Each with the dtype and on the device of its example. They are ours alone, so they are given away."""
        crossing, caller = self.crossing, self.crossing.caller
        options = {"sync": "allow", "donate": True}
        if caller.capabilities().access != "immutable":
            options["writable"] = True
        fallback = crossing.call.example.array
        groups: dict[Any, list[int]] = {}
        for n, (y, x) in enumerate(zip(outputs, examples, strict=True)):
            cast = None if x is None or dtype_of(y) == dtype_of(x) else dtype_of(x)
            groups.setdefault((caller.device_of(fallback if x is None else x), cast), []).append(n)
        converted = list(outputs)
        for (device, cast), members in groups.items():
            request = request_at((caller, device), options | {"dtype": cast})
            found = _executor.start([outputs[n] for n in members], request, crossing.locate, repr(self)).finish()
            for n, y in zip(members, found, strict=True):
                converted[n] = y
        return converted

    def run_in_graph(self, operands: Sequence[Any], specs: Sequence[Spec], to: str, lent: bool) -> list[Any]:
        crossing = self.crossing
        outputs = self._evaluate(*self.split(operands), in_graph=True, lent=lent)
        if outputs is None:
            outputs = self._zeros(operands)
        outputs = [y if hasattr(y, "dtype") else convert(y, "numpy") for y in outputs]
        shapes = [tuple(y.shape) for y in outputs]
        if len(shapes) != len(specs) or not all(map(_shapes.fits, shapes, specs)):
            raise InvalidArgumentError(
                f"{crossing.contract.name} returned shapes {self.results(shapes)}, but was traced with "
                f"{self.results([spec.shape for spec in specs])}. Under tracing they cannot depend on the values; "
                "check result_shapes=."
            )
        outputs = [y if dtype_of(y) == spec.dtype else _cast(y, spec) for y, spec in zip(outputs, specs, strict=True)]
        request = request_for(to, {"sync": "allow", "donate": self.is_derivative and not lent})
        return _executor.start(outputs, request, crossing.locate, repr(self)).finish()

    def run_on_gpu(self, operands: Sequence[Any], outputs: Sequence[Any], specs: Sequence[Spec], stream: int) -> None:
        backend, device = self.crossing.callee.backend, self.gpu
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

    # Running, in the callee's framework.

    def _evaluate(self, trail: list[Any], values: list[Any], in_graph: bool, lent: bool) -> list[Any] | None:
        """None stands for zeros."""
        if not self.is_derivative:
            return self._run_first(values, in_graph, lent)
        self.check_runnable()
        crossing, runs = self.crossing, self.crossing.runs
        ticket = int(convert(trail[-1], "numpy", sync="allow")) if trail else runs.latest
        if ticket == NO_RUN:
            return None
        count = len(crossing.inputs)
        arguments, seeds = values[:count], crossing.load_seeds(values[count:], lent)
        tape = runs.tape(ticket)
        if tape is not None and self._can_use(tape, arguments, lent):
            if tape.is_spent_by_use:
                runs.spend(ticket)
            with self._refusing():
                return self._pull_back(tape, seeds)
        if tape is not None and tape.addresses and not self._has_memory_of(tape, arguments, lent):
            runs.spend(ticket)
        loaded = crossing.load(arguments, in_graph, lent)
        with (
            self._refusing(),
            replay_and_roll_back(crossing.callee.autodiff, crossing.contract.is_pure, runs.start(ticket)),
        ):
            outputs, again = self._run_again(loaded, seeds)
        self._check_same_run(trail[:-1] if trail else runs.results, again)
        return outputs

    def _run_first(self, values: list[Any], in_graph: bool, lent: bool) -> list[Any]:
        crossing, callee = self.crossing, self.crossing.callee
        loaded = crossing.load(values, in_graph, lent)
        if self.wrt is None:
            return self._run_plainly(loaded)
        autodiff, tape = callee.autodiff, None
        before = RandomState.now(autodiff)
        with contextlib.nullcontext() if autodiff is None else autodiff.journal(True) as rewind:
            if any(self.wrt):
                results, pullback = crossing.linearize(self.transforms, loaded, self.wrt)  # type: ignore[arg-type]
                tape = Tape(pullback, self.wrt, self.transforms, self._addresses(values) if lent else None, in_graph)
            else:
                results = self._run_plainly(loaded)
        # A graph may run for ever, so it keeps only the states that matter.
        ticket = crossing.runs.add(tape, Start(before.used_since(autodiff) if in_graph else before, rewind))
        if self.has_ticket:
            return [*results, np.array(ticket, _TICKET.dtype)]
        crossing.runs.results = results
        return results

    def _run_plainly(self, values: list[Any]) -> list[Any]:
        crossing = self.crossing
        return (
            crossing.callee.compose(crossing.function, self.transforms)(values)[0]
            if self.transforms
            else crossing.run(values)
        )

    def _addresses(self, arguments: Sequence[Any]) -> tuple[int, ...]:
        describe = self.crossing.callee.backend.describe
        shared = compress(arguments, self.crossing.shared)
        return tuple(_memory.address_of(x) if type(x) is np.ndarray else describe(x).address or 0 for x in shared)

    def _has_memory_of(self, tape: Tape, arguments: Sequence[Any], lent: bool) -> bool:
        """Memory that was lent to the first run holds the same values again if the same operands are lent in it."""
        return not tape.addresses or (lent and tape.addresses == self._addresses(arguments))

    def _can_use(self, tape: Tape, arguments: Sequence[Any], lent: bool) -> bool:
        """Whether this is the tape's pullback, perhaps for batches of cotangents."""
        depth = len(tape.batches)
        if self.transforms[:depth] != tape.batches:
            return False
        transform, *outer = self.transforms[depth:]
        return (
            isinstance(transform, Vjp)
            and all(compress(tape.wrt, transform.wrt))
            and all(isinstance(each, Vmap) and not any(each.mapped[: len(arguments)]) for each in outer)
            and self._has_memory_of(tape, arguments, lent)
        )

    def _pull_back(self, tape: Tape, seeds: list[Any]) -> list[Any]:
        depth = len(tape.batches)
        transform: Any = self.transforms[depth]
        count = len(transform.wrt)

        def pull_back(cotangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            gradients = spread(tape.wrt, tape.pullback(spread(transform.outputs, cotangents)))
            return list(compress(gradients, transform.wrt)), []

        batches: Any = self.transforms[depth + 1 :]
        over_seeds = [dataclasses.replace(batch, mapped=batch.mapped[count:]) for batch in batches]
        return self.crossing.callee.compose(pull_back, over_seeds, self.transforms[: depth + 1])(seeds)[0]

    def _run_again(self, arguments: list[Any], seeds: list[Any]) -> tuple[list[Any], list[Any]]:
        """The outputs, and the function's results with an axis for each batch."""
        crossing = self.crossing
        if crossing.contract.vjp is None:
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
            raise GradientError(
                f"{self.crossing.contract.name} had to run again for this derivative, and gave other results than the "
                "first time, so the derivative would be wrong. It draws from a generator that cannot be wound back, "
                "or reads something that has changed. Pass its random numbers and its state as arguments."
            )

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        """The function has run before, so what fails now is its derivative."""
        try:
            yield
        except _REFUSALS as error:
            contract = self.crossing.contract
            if type(error) not in _REFUSALS or isinstance(error, BridgeError) or contract.vjp is not None:
                raise
            raise GradientError(
                f"{contract.backend} cannot compute {self!r} ({type(error).__name__}: {error}). Rewrite that part of "
                "the function with operations that have this derivative."
            ) from error


def _cast(y: Any, spec: Spec) -> Any:
    values, out = convert(y, "numpy", sync="allow"), _memory.empty(tuple(y.shape), spec.dtype)
    narrows = values.dtype.kind == spec.dtype.kind and values.itemsize > spec.dtype.itemsize
    _copy.copy_into(out, values, "Return a narrower dtype from the function" if narrows else None)
    return out
