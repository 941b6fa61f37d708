"""torch's transforms, for a function that another framework calls. `_function` has torch as the caller.

Plain autograd is used wherever it can be, because torch.func refuses much that real models do: updating a buffer,
checkpointing, and autograd functions of the older style. Only inside one of its transforms is there no choice.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..._core._autodiff import Function, Mask, Pullback, jvp_by_transposing
from ..._core._errors import GradientError
from ..._core._imports import load
from . import _tensors
from ._function import attach as attach
from ._function import is_wrapped as is_wrapped
from ._function import stop_gradient as stop_gradient

nests = True
zeros_like, stack, isolate = torch.zeros_like, torch.stack, torch.clone

_in_vjp = contextvars.ContextVar("in_vjp", default=False)  # so what is computed now will be differentiated
_in_jvp = contextvars.ContextVar("in_jvp", default=False)
_in_func = contextvars.ContextVar("in_func", default=False)  # in torch.func, where plain autograd cannot be used
_by_forward_rules = contextvars.ContextVar("by_forward_rules", default=False)


@contextlib.contextmanager
def _inside(transform: contextvars.ContextVar[bool]) -> Iterator[None]:
    token = transform.set(True)
    try:
        yield
    finally:
        transform.reset(token)


def _recording() -> Any:
    """Leaving inference mode turns gradients on too."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else torch.enable_grad()


def vjp(function: Function, primals: Sequence[Any]) -> tuple[list[Any], Pullback, list[Any]]:
    if _in_vjp.get() or _in_jvp.get():
        function = _twice_differentiable(function)
    if _in_func.get():
        return _functional_vjp(function, primals)
    is_nested = _in_vjp.get()
    with _recording(), _inside(_in_vjp):
        # A node of its own for each, or an array that is given twice would get the sum of both gradients.
        leaves = [x.view_as(x) if is_nested and x.requires_grad else _leaf(x) for x in primals]
        outputs, extras = function(leaves)

    def pullback(cotangents: Sequence[Any]) -> list[Any]:
        pairs = [(y, g) for y, g in zip(outputs, cotangents, strict=True) if g is not None and y.requires_grad]
        gradients = [None] * len(leaves)
        if pairs and leaves:
            ends, seeds = zip(*pairs, strict=True)
            if nested := _in_vjp.get():  # only with such seeds does a backward pass show that it cannot be followed
                seeds = tuple(g if g.requires_grad else g.detach().requires_grad_() for g in seeds)
            gradients = torch.autograd.grad(ends, leaves, seeds, True, create_graph=nested, allow_unused=True)
        return [torch.zeros_like(x) if g is None else _dense(g) for g, x in zip(gradients, leaves, strict=True)]

    return outputs, pullback, [x.detach() for x in extras]


def _dense(gradient: Any) -> Any:
    return gradient if gradient.layout is torch.strided else gradient.to_dense()


def _leaf(x: Any) -> Any:
    return (x.clone() if x.is_inference() else x.detach()).requires_grad_()


def _functional_vjp(function: Function, primals: Sequence[Any]) -> tuple[list[Any], Pullback, list[Any]]:
    with _inside(_in_vjp):
        outputs, transpose, extras = torch.func.vjp(function, list(primals), has_aux=True)

    def pullback(cotangents: Sequence[Any]) -> list[Any]:
        seeds = [torch.zeros_like(y) if g is None else g for y, g in zip(outputs, cotangents, strict=True)]
        return transpose(seeds, create_graph=_in_vjp.get())[0]

    return outputs, pullback, extras


def jvp(function: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """By default the transpose of the pullback: more operations have a second backward pass than a forward rule."""
    if _by_forward_rules.get():
        with _inside(_in_func):
            dense = [x.contiguous() for x in primals]  # a broadcast array cannot be given a tangent
            return torch.func.jvp(function, (dense,), (list(tangents),), has_aux=True)[1:]
    with _inside(_in_jvp):
        return jvp_by_transposing(vjp, zeros_like, function, primals, tangents)


def forward_rules() -> contextlib.AbstractContextManager[None]:
    return _inside(_by_forward_rules)


def _twice_differentiable(function: Function) -> Function:
    def run(primals: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        with sdpa_kernel(SDPBackend.MATH):  # the fused kernels have only a first derivative
            outputs, extras = function(primals)
        _guard_custom_functions(outputs, primals)
        return outputs, extras

    return run


def _guard_custom_functions(outputs: Sequence[Any], primals: Sequence[Any]) -> None:
    """A backward pass that autograd cannot follow would count as a constant, and its derivative as zero."""
    seen, waiting = {None, *(x.grad_fn for x in primals)}, [y.grad_fn for y in outputs]
    while waiting:
        node = waiting.pop()
        if node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                node.register_hook(_guard(node.name().removesuffix("Backward")))


def _guard(name: str) -> Callable[..., None]:
    def check(gradients: Sequence[Any], cotangents: Sequence[Any]) -> None:
        if not torch.is_grad_enabled():
            return
        given = [g for g in gradients if g is not None]
        is_marked = any(g.grad_fn is not None and g.grad_fn.name().endswith("::Error") for g in given)
        is_followed = any(g is not None and g.requires_grad for g in cotangents)
        if is_marked or (is_followed and given and not any(g.requires_grad for g in given)):
            raise GradientError(
                f"the autograd function {name} has only a first derivative, in reverse mode. Write its backward pass "
                "with differentiable torch operations."
            )

    return check


def vmap(function: Pullback, arrays: Sequence[Any], mapped: Mask, same_random: bool) -> list[Any]:
    axes = [0 if is_mapped else None for is_mapped in mapped]
    with _inside(_in_func):
        return torch.func.vmap(function, (axes,), randomness="same" if same_random else "different")(list(arrays))


def _generators() -> list[Any]:
    return [torch.default_generator, *torch.cuda.default_generators]


def random_state() -> tuple[bytes, ...]:
    return tuple([_tensors.to_view(generator.get_state()).tobytes() for generator in _generators()])


def set_random_state(state: tuple[bytes, ...]) -> None:
    with _tensors.outside_transforms():
        for generator, each in zip(_generators(), state, strict=False):  # CUDA may have started since
            generator.set_state(torch.frombuffer(bytearray(each), dtype=torch.uint8))


def seed(number: int) -> None:
    for generator in _generators():
        generator.manual_seed(number)


def journal(only_generators: bool) -> contextlib.AbstractContextManager[Callable[[], None] | None]:
    """It slows every operation, so a first run goes without."""
    return contextlib.nullcontext() if only_generators else load("._journal", __package__).undoable()
