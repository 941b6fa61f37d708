"""A crossing as an autograd function. Each of its rules applies the same function to a derived operation."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch

from ..._core._autodiff import spread
from ..._core._errors import GradientError, UnsupportedArrayError
from .._staged import StagedOperation
from . import _tensors

_functorch: Any = getattr(torch._C, "_functorch", None)


def _never(x: Any) -> bool:
    return False


def _has_no_memory(x: Any) -> bool:
    try:
        return x.layout is torch.strided and type(x) is torch.Tensor and x.data_ptr() is None
    except RuntimeError:
        return True


_is_batched = getattr(_functorch, "is_batchedtensor", _has_no_memory)
_is_tracked = getattr(_functorch, "is_gradtrackingtensor", _never) if hasattr(_functorch, "get_unwrapped") else _never
_is_transforming = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)
_is_batched_by_autograd = getattr(_functorch, "is_legacy_batchedtensor", _never)


def is_wrapped(x: Any) -> bool:
    """Whether torch.func follows `x`. Under a vmap, `requires_grad` does not tell."""
    return _is_transforming() and (_is_batched(x) or _is_tracked(x))


def is_symbolic(x: Any) -> bool:
    """Whether torch.func follows `x`, or a tracer is recording what becomes of it."""
    return (_is_transforming() and is_wrapped(x)) or (_tensors.is_recording() and _tracer_of(x) is not None)


def _tracer_of(x: Any) -> str | None:
    """The name of the tracer whose graph has `x` as a variable. If that cannot be asked, it is taken to be one."""
    if torch.jit.is_tracing():
        node_of = getattr(torch._C, "_get_value_trace", None)
        is_constant = node_of is not None and not x.requires_grad and node_of(x).node().kind() == "prim::Constant"
        return None if is_constant else "torch.jit.trace"
    proxies: Any = sys.modules.get("torch.fx.experimental.proxy_tensor")
    find_mode = getattr(proxies, "get_proxy_mode", None) or getattr(proxies, "get_innermost_proxy_mode", None)
    mode = find_mode and find_mode()
    if mode is None:
        return None
    is_plain = type(x) is torch.Tensor and hasattr(proxies, "get_proxy_slot")
    is_constant = is_plain and proxies.get_proxy_slot(x, mode.tracer, None) is None
    return None if is_constant else "make_fx or torch.export"


def stop_gradient(x: Any) -> Any:
    x = x.detach()
    # Under torch.func.grad that is still a wrapper with no memory.
    while _is_tracked(x):
        x = _functorch.get_unwrapped(x)
    return x


def _is_inexact(x: Any) -> bool:
    return x.is_floating_point() or x.is_complex()


def attach(operation: StagedOperation, arrays: Sequence[Any]) -> list[Any]:
    if any(map(_is_batched_by_autograd, arrays)):
        raise GradientError(
            "is_grads_batched=True and vectorize=True cannot cross to another framework. Leave them out, or use "
            "torch.func.jacrev, hessian or vmap."
        )
    if _tensors.is_recording() and (tracer := next(filter(None, map(_tracer_of, arrays)), None)):
        raise UnsupportedArrayError(
            f"{operation!r} runs outside torch, so {tracer} would record its result as a constant. Trace the parts "
            "before and after it, or use torch.compile, which breaks its graph there."
        )
    if operation.is_derivative and not any(_tensors.is_differentiated(x) or is_wrapped(x) for x in arrays):
        return list(_run(operation, arrays))
    records = torch.is_grad_enabled()
    function = _Crossing if _is_transforming() else _EagerCrossing
    return list(function.apply(operation.recorded([records and x.requires_grad for x in arrays], False), *arrays))


def _run(operation: StagedOperation, arrays: Sequence[Any]) -> tuple[Any, ...]:
    outputs, seen = [], set()
    for y in operation([x.detach() for x in arrays]):
        # Autograd gives each output its own place in the graph, and may keep a gradient as a `grad` to write to.
        outputs.append(y.clone() if id(y) in seen else y.detach())
        seen.add(id(y))
    return tuple(outputs)


class _Crossing(torch.autograd.Function):
    @staticmethod
    def forward(operation: StagedOperation, *arrays: Any) -> tuple[Any, ...]:
        return _run(operation, arrays)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> None:
        context.operation, context.inexact = inputs[0], [_is_inexact(y) for y in outputs]
        context.save_for_backward(*inputs[1:])
        context.save_for_forward(*inputs[1:])
        context.set_materialize_grads(False)
        if not all(context.inexact):
            context.mark_non_differentiable(*(y for y in outputs if not _is_inexact(y)))

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        wrt, seeded = context.needs_input_grad[1:], [g is not None for g in cotangents]
        if not any(seeded):
            return (None,) * len(context.needs_input_grad)
        operands = [*context.saved_tensors, *compress(cotangents, seeded)]
        return None, *spread(wrt, attach(context.operation.vjp(wrt, seeded), operands))

    @staticmethod
    def jvp(context: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        wrt = [tangent is not None and _is_inexact(tangent) for tangent in tangents]
        operands = [*context.saved_tensors, *compress(tangents, wrt)]
        # Always as a function: torch has turned forward mode off here, also for an outer jvp that needs it.
        found = _Crossing.apply(context.operation.jvp(wrt, context.inexact), *operands)
        return tuple(spread(context.inexact, found))

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], operation: StagedOperation, *arrays: Any) -> tuple[Any, Any]:
        size, axes = info.batch_size, axes[1:]
        batched, needed = operation.batched([axis is not None for axis in axes], size, info.randomness == "same")
        operands = [
            x.movedim(axis, 0) if axis is not None else x.expand(size, *x.shape) if is_needed else x
            for x, axis, is_needed in zip(arrays, axes, needed, strict=True)
        ]
        outputs = attach(batched, operands)
        return tuple(outputs), (0,) * len(outputs)


class _EagerCrossing(torch.autograd.Function):
    """The same in the older style, which torch.func refuses. For the newer, torch inspects a signature at each call."""

    @staticmethod
    def forward(context: Any, operation: StagedOperation, *arrays: Any) -> tuple[Any, ...]:
        outputs = _run(operation, arrays)
        _Crossing.setup_context(context, (operation, *arrays), outputs)
        return outputs

    backward, jvp = staticmethod(_Crossing.backward), staticmethod(_Crossing.jvp)
