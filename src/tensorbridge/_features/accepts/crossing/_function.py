"""One call as a function of a flat list of the callee's arrays, and the way into that framework."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from ...._core import _dtypes
from ...._core._autodiff import Mask, merge
from ...._core._errors import BridgeError
from ...._core._protocol import Backend
from ...._runtime import _executor
from ...._runtime._api import convert
from ....backends import _registry
from .._call import Call
from .._contract import Contract
from .._homes import Input
from ._transforms import dtype_of, is_inexact

_READ_ONLY = (("writable", False), ("copy", None))


class FlatFunction(NamedTuple):
    """The user's function, with all of its arguments fixed but the arrays of the caller's framework: its *values*.

    Attributes:
        inputs: Where each value is in the call.
        is_value: For each array of the call, whether it is a value.
        constants: For each array of the call that is no value, that array in the callee's framework.
        isolated: For each array of the call, whether the function may write to it, and so gets a copy in each run.
            A copy made earlier would be a leaf to autograd, and would carry one row's writes to the next.
        shared: For each value, whether the function keeps no reference to it, and so may be given lent memory.
        writes: Whether the function may write to its arguments at all.
        sharing: The options with which arrays are converted, over those of the contract.
    """

    call: Call
    contract: Contract
    caller: Backend
    callee: Backend
    inputs: list[Input]
    is_value: Mask
    constants: list[Any]
    isolated: Mask
    shared: Mask
    writes: bool
    sharing: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, call: Call) -> FlatFunction:
        contract, options, caller = call.contract, call.contract.options, call.example.backend
        assert caller is not None
        callee = _registry.get(contract.backend)
        access, keeps_nothing = callee.capabilities().access, options.get("copy") is False
        only_read = keeps_nothing or options.get("writable") is False
        asks_to_write = bool(options.get("writable") or options.get("copy"))
        writes = not only_read and (asks_to_write if access == "flagged" else access != "immutable")
        sharing = () if only_read or access == "immutable" else _READ_ONLY

        is_value = tuple([each.backend is caller for each in call.inputs])
        is_read = [contract.name_of(each.argument) in contract.only_read for each in call.inputs]
        others = [None if each.backend is caller else each.array for each in call.inputs]
        return cls(
            call=call,
            contract=contract,
            caller=caller,
            callee=callee,
            inputs=list(compress(call.inputs, is_value)),
            is_value=is_value,
            constants=others if all(is_value) else call.to_callee(call.inputs, others, sharing),
            isolated=tuple([writes and not read for read in is_read]),
            shared=tuple([keeps_nothing or read for read in compress(is_read, is_value)]),
            writes=writes,
            sharing=sharing,
        )

    def __call__(self, values: Sequence[Any]) -> Any:
        """Run the user's function, and give its result as it is."""
        arrays = merge(self.is_value, values, self.constants)
        if self.writes:
            arrays = [self._copy(x) if isolated else x for x, isolated in zip(arrays, self.isolated, strict=True)]
        return self.call.invoke(arrays)

    def give_to(self, other: Callable[..., Any], values: Sequence[Any]) -> Any:
        """Call `other` with the arguments that the user's function would get."""
        return self.call.invoke(merge(self.is_value, values, self.constants), other)

    def _copy(self, x: Any) -> Any:
        autodiff = self.callee.autodiff()
        if autodiff is None:
            return convert(x, self.callee.name, copy=True, writable=True, sync="allow")
        return autodiff.isolate(x)

    def load(self, values: Sequence[Any], in_graph: bool, lent: bool) -> list[Any]:
        """The values in the callee's framework. Of lent memory, only what is `shared` outlasts a run."""
        overrides = (*self.sharing, ("sync", "allow")) if in_graph else self.sharing
        loaded = self.call.to_callee(self.inputs, values, overrides)
        if lent and (self.contract.vjp is not None or not self.writes):
            name = self.callee.name
            return [x if shared else convert(x, name, copy=True) for x, shared in zip(loaded, self.shared, strict=True)]
        return loaded

    def load_seeds(self, seeds: Sequence[Any], lent: bool) -> list[Any]:
        """Tangents and cotangents in the callee's framework. Any narrowing was announced for their primals."""
        copies = lent or self.caller.capabilities().access != "immutable"  # a backward pass may write to them
        request, narrowing = self.contract.requests.for_seeds(copies), self.callee.capabilities().narrowing
        narrower = [narrowing.get(_dtypes.name_of(dtype_of(x))) for x in seeds] if narrowing else ()
        if not any(narrower):
            return _executor.start(seeds, request, self.locate, self.contract.name).finish()
        requests = [request.variant(dtype=_dtypes.resolve(name)) if name else request for name in narrower]
        return list(map(_executor.convert, seeds, requests))

    def adopt(self, y: Any) -> Any:
        """A result, which may be of any framework, as an array that the callee's transforms can take."""
        if _registry.find(y) is self.callee and not isinstance(y, np.generic):
            return y
        narrower = self.callee.capabilities().narrowing.get(dtype_of(y).name) if hasattr(y, "dtype") else None
        return convert(y, self.callee.name, dtype=narrower if narrower and is_inexact(y) else None, sync="allow")

    def locate(self, error: BridgeError, n: int) -> BridgeError:
        return type(error)(f"in a result or gradient of {self.contract.name}: {error}")
