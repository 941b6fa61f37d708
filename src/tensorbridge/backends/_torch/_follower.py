"""The dispatch mode of prediction. It follows what is computed from tensors on the device, and applies the rules."""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..._core._hooks import Observe, Wait
from . import _inner_waits, _residence, _spelling, _waits
from ._residence import is_unplaced, on_device
from ._tensors import tensors_in

_aten = torch.ops.aten
_LITERAL = _aten.lift_fresh.default  # all that a mode sees of torch.tensor, or of a list that is used as an index
_KEYS = torch.DispatchKey
_AUTOCASTS = frozenset((_KEYS.AutocastCPU, _KEYS.AutocastCUDA))

# A torch that lacks one of these is predicted without what it gives.
_exclude_key = getattr(torch._C, "_SetExcludeDispatchKeyGuard", lambda key, excludes: contextlib.nullcontext())
_running_node = getattr(torch._C, "_current_autograd_node", lambda: None)


class _Operator(NamedTuple):
    """What is worked out once for each operator."""

    name: str
    rule: _waits.WaitRule | None
    is_composite: bool
    writes_lists: bool
    autocasts: frozenset[Any]  # the keys under which autocast has a rule for it


@functools.cache
def _about(operator: Any) -> _Operator:
    name = operator.overloadpacket.__name__
    is_dispatched = torch._C._dispatch_has_kernel(operator.name())
    return _Operator(
        name=name,
        rule=_inner_waits.rule_for(operator),
        is_composite=operator.namespace == "aten" and _waits.is_composite(operator),
        writes_lists=name.startswith(("_foreach_", "_fused_", "_amp_foreach_")) and operator._schema.is_mutable,
        autocasts=frozenset(filter(operator.has_kernel_for_dispatch_key, _AUTOCASTS if is_dispatched else ())),
    )


def _with_keys(keys: Iterable[Any], call: Callable[[], Any]) -> Any:
    """Run `call` with dispatch keys that a mode turns off, and that its kernel relies on."""
    with contextlib.ExitStack() as guards:
        for key in keys:
            guards.enter_context(_exclude_key(key, False))
        return call()


def _autocasts_of_caller() -> frozenset[Any]:
    try:
        with torch.overrides.enable_reentrant_dispatch():  # restores the state in which the program made its call
            return frozenset(itertools.filterfalse(torch._C._dispatch_tls_is_dispatch_key_excluded, _AUTOCASTS))
    except RuntimeError:  # the mode was not reached through the dispatcher
        return frozenset()


class Follower(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, observe: Observe) -> None:
        super().__init__()
        self._observe = observe
        self._was_on_device = False  # where the last operator that had a place ran
        self._autocasts = _AUTOCASTS  # those that no enclosing operator's rule has turned off
        self._last_node = None  # the number of the last autograd node that waited
        self._lists: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # as in x[[0, 2]]

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = tensors_in([*args, *kwargs.values()])
        call = functools.partial(operator, *args, **kwargs)
        if not isinstance(operator, torch._ops.OpOverload):  # cond, flex_attention and the like
            return _follow(call(), inputs, any(map(on_device, inputs)))
        about = _about(operator)
        is_inference = torch.is_inference_mode_enabled()
        if about.is_composite and is_inference:
            parts = functools.partial(operator._op_dk, _KEYS.CompositeImplicitAutograd, *args, **kwargs)
            with self:  # autograd, which usually takes these apart, is skipped
                return self._with_autocast(about, parts)
        if is_inference or operator.namespace != "aten":  # others may be parts of one whose rule we did not see
            call = functools.partial(self._with_autocast, about, call)
        if operator is _LITERAL:
            return self._place_literal(args[0])
        if about.writes_lists:  # the operators that it calls for each tensor count the writes
            call = functools.partial(_with_keys, (_KEYS.ADInplaceOrView, _KEYS.Conjugate, _KEYS.Negative), call)
        elif any(x.dtype.is_complex for x in inputs):  # its kernel may make a lazy conjugate
            call = functools.partial(_with_keys, (_KEYS.Conjugate, _KEYS.Negative), call)
        is_on_device = self._settle(about, inputs)
        wait = self._find_wait(about, args, kwargs, inputs) if is_on_device else None
        result = self._observe(wait, call) if wait and wait.array.is_cpu else call()
        if wait and wait.op == "indexing":  # the uploaded copy is kept, so the backward pass does not wait again
            for x in inputs:
                if self._lists.pop(id(x), None) is x:
                    _residence.mark(x, True)
        if operator is _aten.copy_.default or about.name == "fill_":
            return result
        if about.name == "set_" and result.is_cpu and _spelling.is_unpickling():
            return self._place_loaded(result)
        if "device" in kwargs and self._place_new(about.name, result, inputs):
            return result
        return _follow(result, inputs, is_on_device)

    def _with_autocast(self, about: _Operator, call: Callable[[], Any]) -> Any:
        """A mode turns autocast off. Without one, it stays on inside an operator that it has no rule for."""
        outer = self._autocasts
        self._autocasts = (outer & _autocasts_of_caller()) - about.autocasts
        try:
            return _with_keys(self._autocasts, call)
        finally:
            self._autocasts = outer

    def _settle(self, about: _Operator, inputs: list[Any]) -> bool:
        """Whether the operator has an input on the device. If so, its unplaced inputs are there too."""
        is_on_device = any(map(on_device, inputs))
        if about.name == "equal" and all(map(is_unplaced, inputs)):  # how C++ tests a number that it has worked out
            is_on_device = self._was_on_device
        if is_on_device:
            for x in filter(is_unplaced, inputs):
                _residence.mark(x, True)
        if is_on_device or not all(map(is_unplaced, inputs)):
            self._was_on_device = is_on_device
        return is_on_device

    def _mask_from_list(self, inputs: list[Any]) -> Any:
        """Unlike a mask that is a tensor on the host, it is uploaded before it is used."""
        return next((x for x in inputs[1:] if x.dtype is torch.bool and self._lists.get(id(x)) is x), None)

    def _find_wait(self, about: _Operator, args: Any, kwargs: Any, inputs: list[Any]) -> Wait | None:
        nodes = _inner_waits.DERIVATIVES.get(about.name)
        if nodes and (node := _running_node()) is not None and node.name() in nodes:
            is_new, self._last_node = node._sequence_nr() != self._last_node, node._sequence_nr()
            return Wait(nodes[node.name()], inputs[0], "check") if is_new else None
        if about.name == "equal" and _spelling.calls("quantile", "nanquantile"):  # only the CPU checks the fractions
            return None
        if about.name == "copy_" and _spelling.calls("wait") and not _spelling.calls("copy_"):
            return None  # gloo ends a collective with a copy from a buffer of its own
        if about.name == "gather" and _spelling.calls("cross_entropy_loss"):  # without a mode, it selects by a mask
            return Wait("cross_entropy", inputs[0], "shape")
        if about.name.startswith(("index", "_index_put")) and (mask := self._mask_from_list(inputs)) is not None:
            return Wait("indexing", mask, "upload")
        return about.rule and about.rule(args, kwargs, on_device)  # type: ignore[return-value]

    def _place_literal(self, x: Any) -> Any:
        if x.is_cpu and _spelling.literal_goes_to_device(on_device):
            if x.numel():
                self._observe(Wait("upload", x, "upload"), lambda: None)
            _residence.mark(x, True)
        elif _spelling.calls(*_spelling.CONSTRUCTORS):
            _residence.mark(x, False)
        elif x.ndim:
            self._lists[id(x)] = x
        return x

    def _place_loaded(self, x: Any) -> Any:
        place = _spelling.loads_to_device()
        if place and x.numel():
            self._observe(Wait("upload", x, "upload"), lambda: None)
        _residence.mark(x, place)
        return x

    def _place_new(self, name: str, result: Any, inputs: list[Any]) -> bool:
        """Mark the result of a constructor, unless it just follows its inputs. Returns whether it did."""
        if not isinstance(result, torch.Tensor) or not result.is_cpu:
            return False
        callee = "tensor" if name == "_to_copy" else name  # the wrappers of `to` and its kin place their own results
        is_called = _spelling.calls(callee)
        if not _spelling.gives_device() or (name == "_to_copy" and not is_called):
            if not inputs:
                _residence.mark(result, False if is_called else None)
            return not inputs
        owner = _spelling.device_owner()
        if not inputs and (_residence.is_on_host(owner) or is_unplaced(owner)):
            _residence.mark(result, None)
            return True
        goes_to_device = not _spelling.names_host()
        if name == "_to_copy" and goes_to_device != on_device(inputs[0]) and result.numel():
            wait = Wait("upload", result, "upload") if goes_to_device else Wait("download", result)
            self._observe(wait, lambda: None)
        _residence.mark(result, goes_to_device)
        return True


def _follow(result: Any, inputs: list[Any], is_on_device: bool) -> Any:
    """Place an operator's results where its inputs are."""
    place: bool | None = is_on_device
    if not is_on_device:
        unplaced = list(map(is_unplaced, inputs))
        if not any(unplaced) and not any(x.requires_grad for x in inputs):
            return result  # no mark means the host
        place = None if all(unplaced) else False
    for x in tensors_in(result):
        if not isinstance(x, torch.nn.Parameter):
            _residence.mark(x, place)
    return result
