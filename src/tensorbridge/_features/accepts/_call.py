"""One call of an `accepts` function: its arrays, whose they are, and the way there and back."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from ..._core._devices import Device
from ..._core._errors import BridgeError, DeviceError, GradientError, InvalidArgumentError, UnsupportedArrayError
from ..._runtime import _executor
from ..._runtime._cache import request_at, request_for
from ..._runtime._executor import Locate
from ..._runtime._targets import Target, identify
from ..._sources import _wrappers
from ...backends import _registry
from .._borrow import borrow
from ..trees._tree import FlatTree
from . import _results
from ._arguments import Arguments
from ._homes import Input, choose_example
from ._requests import Overrides

_FOR_STACKS = ("literals", "sync")


class Call:
    """The general case: arrays of any frameworks, which may be traced, lent or differentiated."""

    def __init__(self, arguments: Arguments) -> None:
        contract = arguments.contract
        self.contract, self._arguments = contract, arguments
        self._lent: dict[int, tuple[Any, Any]] = {}
        self._lent_trees: list[tuple[int | str, Any, dict[str, Any]]] = []  # each with its leaves before the call
        self.inputs: list[Input] = []
        is_wrapped = bool(arguments.literals)
        for n, (value, (key, position)) in enumerate(zip(arguments.found, arguments.places, strict=True)):
            if n in arguments.literals:
                self._add_literal(key, value)
            else:
                array = _wrappers.framework_array(value)
                is_wrapped |= array is not value
                self._add(array, key, position)
        backends = {each.backend for each in self.inputs}
        self._is_uniform = len(backends) == 1 and None not in backends
        native = all(backend is not None and backend.name == contract.backend for backend in backends)
        self.is_native = not self.inputs or (native and not contract.changes_native and not is_wrapped)
        if self.is_native:
            arguments.learn_untouched([type(each.array) for each in self.inputs])
        else:
            several = len(self.inputs) > 1
            self.example = choose_example(contract, self.inputs, self.describe) if several else self.inputs[0]

    def _add(self, array: Any, key: int | str, position: int) -> None:
        contract, backend = self.contract, _registry.find(array)
        # Writing to a detached array would go behind autograd's back.
        if contract.detach and backend is not None and contract.name_of(key) not in contract.inplace:
            array = backend._tape_hooks().stop_gradient(array)
        self.inputs.append(Input(array, key, position, backend))

    def _add_literal(self, key: int | str, value: Any) -> None:
        """The whole argument is one input. A framework's arrays are stacked there, to keep their home and gradient."""
        contract = self.contract
        try:
            example = _framework_item(value)
            if example is None:
                self.inputs.append(Input(value, key, 0, None, is_literal=True))
            else:
                options = {name: given for name, given in contract.literal_options.items() if name in _FOR_STACKS}
                self._add(_executor.convert(value, request_for(example, options)), key, 0)
        except BridgeError as error:
            raise contract.locate(error, contract.name_of(key)) from error

    def path(self, each: Input) -> str:
        return self._arguments.path(each.argument, each.position)

    def describe(self, each: Input) -> str:
        return self._arguments.describe(each.argument, each.position)

    def locate(self, inputs: Sequence[Input]) -> Locate:
        return lambda error, n: self.contract.locate(error, self.describe(inputs[n]))

    def is_traced(self) -> bool:
        """Whether the caller's framework is differentiating or tracing. Raises if that cannot be honoured."""
        contract, caller = self.contract, self.example.backend
        traced = False
        for each in self.inputs:
            backend = each.backend
            if backend is None or (backend is caller and backend.name == contract.backend and contract.vjp is None):
                continue
            if backend is caller and traced and contract.is_differentiable:
                continue  # it would be carried, whatever follows it
            symbolic = backend._tape_hooks().is_symbolic(each.array)
            if not symbolic and not backend._tape_hooks().is_differentiated(each.array):
                continue
            if backend is caller and traced and symbolic:
                continue  # as the one before; spelling the path of each leaf would be slow
            is_carried = backend is caller and backend.autodiff() is not None
            if is_carried and contract.is_differentiable:
                traced = True
                continue
            what = f"{self.describe(each)} is being {'traced' if symbolic else 'differentiated'} by {backend.name}"
            if not is_carried:
                raise GradientError(
                    f"{what}, and {contract.name} cannot carry that through. Detach it first, or pass every "
                    f"array from one of: {', '.join(_registry.DIFFERENTIABLE)}."
                )
            if not symbolic and not contract.detach:
                self.check_differentiable(what)
            if contract.is_coroutine or contract.inplace:
                raise UnsupportedArrayError(
                    f"{what}, and {contract.name} is async or writes in place. Call it outside the trace."
                )
            traced = True
        return traced

    def check_differentiable(self, what: str = "an argument is being differentiated") -> None:
        contract = self.contract
        if not contract.is_differentiable:
            how = (
                "Give its derivative with @accepts(..., vjp=rule), write it in torch, JAX or TensorFlow"
                if _registry.get(contract.backend).autodiff() is None
                else "Decorate it"
            )
            raise GradientError(
                f"{what}, and {contract.name} would cut the gradient. {how} with @accepts(..., grad=True), "
                "or say that it is meant to stop: pass detach=True there, or detach the argument first."
            )

    def to_callee(self, inputs: Sequence[Input], arrays: Sequence[Any], overrides: Overrides = ()) -> list[Any]:
        """`arrays`, which stand for `inputs`, in the function's framework. None is left as it is."""
        contract, locate = self.contract, self.locate(inputs)
        request = contract.requests.for_arguments(overrides)
        if not self._arguments.literals and (contract.mixed != "follow" or self._is_uniform):
            return _executor.start(arrays, request, locate, contract.name).finish()
        guests = [n for n, each in enumerate(inputs) if arrays[n] is not None and self._gives_way(each)]
        others = list(arrays)
        for n in guests:
            others[n] = None
        converted = _executor.start(others, request, locate, contract.name).finish()
        meeting_place: Any = self._meeting_place() if guests else None
        for n in guests:
            options = contract.literal_options if inputs[n].is_literal else contract.options
            try:
                converted[n] = _executor.convert(arrays[n], request_at(meeting_place, options | dict(overrides)))
            except BridgeError as error:
                raise locate(error, n) from error
        return converted

    def _gives_way(self, each: Input) -> bool:
        if each.is_literal:
            return True
        return self.contract.mixed == "follow" and each.home()[0] == "numpy" and self.example.home()[0] != "numpy"

    def _meeting_place(self) -> Target:
        """What gives way to an array on a device joins it there, if the function's framework can."""
        callee, device = _registry.get(self.contract.backend), self.example.home()[1]
        if device is not None and not device.is_host and device.spread == 1:
            with contextlib.suppress(DeviceError):
                return callee, callee.resolve_device(Device(device.kind, device.number))
        return callee, None

    def convert_inputs(self, loans: contextlib.ExitStack) -> list[Any]:
        contract = self.contract
        lent = {}
        for n, each in enumerate(self.inputs):
            if contract.name_of(each.argument) in contract.inplace and id(each.array) not in lent:
                try:
                    loan = loans.enter_context(borrow(each.array, contract.backend, **contract.requests.loan_options))
                except BridgeError as error:
                    raise self.locate(self.inputs)(error, n) from error
                lent[id(each.array)] = loan
                self._lent[id(loan)] = (loan, each.array)
        converted = self.to_callee(self.inputs, [None if id(i.array) in lent else i.array for i in self.inputs])
        return [lent.get(id(each.array), new) for each, new in zip(self.inputs, converted, strict=True)]

    def invoke(self, arrays: Sequence[Any], function: Callable[..., Any] | None = None) -> Any:
        """Call the function with `arrays` in the places of the inputs."""
        args, kwargs = self._arguments.replace(arrays)
        if self.contract.inplace:
            given: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
            lent = {
                each.argument for each in self.inputs if self.contract.name_of(each.argument) in self.contract.inplace
            }
            self._lent_trees = [(key, tree, FlatTree(tree).leaves_by_path()) for key, tree in given if key in lent]
        try:
            result = (function or self.contract.function)(*args, **kwargs)
        except RuntimeError as error:
            self.contract.advise(error, arrays)
            raise
        if function is None and self._arguments.trees:
            if self.contract.is_coroutine:
                return self._awaited(result, arrays, args, kwargs)
            self._arguments.warn_of_writes(arrays, args, kwargs, result)
        return result

    async def _awaited(self, pending: Any, arrays: Sequence[Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        result = await pending
        self._arguments.warn_of_writes(arrays, args, kwargs, result)
        return result

    def _refuse_assignments(self) -> None:
        """The function got a copy of each container, so the caller would never see what was assigned to one."""
        for key, tree, before in self._lent_trees:
            after = FlatTree(tree).leaves_by_path()
            for path in {**before, **after}:
                if path not in before or path not in after or before[path] is not after[path]:
                    name = self.contract.name_of(key) + path
                    raise UnsupportedArrayError(
                        f"{self.contract.name} assigned to {name}, but inplace= lends only the arrays, and not their "
                        f"container. Write into the array, as in {name}[...] = value, or return the new one."
                    )

    def convert_result(self, result: Any) -> Any:
        self._refuse_assignments()
        return _results.convert(self.contract, self._caller(), result, self._lent, self._arguments)

    def _caller(self) -> Target:
        return identify("numpy" if self.example.home()[0] == "numpy" else self.example.array)


def _framework_item(value: Any) -> Any:
    """An array in a nested list that is not NumPy's or a table, or None."""
    tree = FlatTree(value)
    found: dict[str, Any] = {}
    for n in tree.array_positions():
        item = _wrappers.framework_array(tree.leaves[n])
        found.setdefault(Input(item, 0, n, _registry.find(item)).home()[0], item)
    found.pop("numpy", None)
    if len(found) > 1:
        raise InvalidArgumentError(f"the list holds arrays of {' and '.join(found)}. Convert them to one framework.")
    return next(iter(found.values()), None)
