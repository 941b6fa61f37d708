"""Making the tensors that stand in a module's parameters' places look and act like those parameters."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from ..._core._errors import GradientError
from . import _autodiff

NOT_A_LEAF = "requires_grad flags of leaf variables"  # from torch's error

_data: Any = torch.Tensor.data
_data_of: dict[int, list[Any]] = {}  # what each substitute has given as its `.data`, by its id


class _Substitute(torch.nn.Parameter):
    """Remembers what it gives as `.data`, because a write to that does not count in its own version."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return torch.nn.Parameter(*args, **kwargs)  # as deepcopy asks for: a copy stands for nothing

    @property
    def data(self) -> Any:
        alias = _data.__get__(self)
        _data_of.setdefault(id(self), []).append(alias)
        return alias

    @data.setter
    def data(self, value: Any) -> None:
        _data.__set__(self, value)


def _made_real(name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        self.__class__ = _Substitute
        return getattr(self.requires_grad_(), name)(*args, **kwargs)

    return method


class _Undifferentiated(_Substitute):
    """Says that it requires a gradient, as the parameter does, without making autograd record the call."""

    @property
    def requires_grad(self) -> bool:
        return True

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        self.requires_grad_(flag)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        self.__class__ = _Substitute  # type: ignore[assignment]
        return self.requires_grad_(requires_grad)

    register_hook, retain_grad = _made_real("register_hook"), _made_real("retain_grad")


@contextlib.contextmanager
def as_parameters(tensors: Mapping[str, Any], trained: Collection[str]) -> Iterator[list[str]]:
    """In the block they are parameters. After it, the list has the names of those whose `.data` was written to."""
    plain = {name: x for name, x in tensors.items() if type(x) in (torch.Tensor, torch.nn.Parameter)}
    differentiated = {name for name, x in plain.items() if x.requires_grad}
    for name, x in plain.items():
        x.__class__ = _Undifferentiated if name in trained and name not in differentiated else _Substitute
    written: list[str] = []
    frozen = []
    try:
        yield written
    finally:
        for name, x in plain.items():
            x.__class__ = torch.nn.Parameter if name in differentiated else torch.Tensor  # a checkpoint may look again
            if _data_of and any(not y.is_inference() and y._version for y in _data_of.pop(id(x), ())):
                written.append(name)
            if name in differentiated and not x.requires_grad:
                frozen.append(name)
                x.requires_grad_()
    if frozen:
        raise GradientError(
            f"the module leaves its parameter {frozen[0]!r} frozen, and the call is differentiated with respect to it. "
            "Freeze it before as_function."
        )


def copy_as_leaf(x: Any) -> Any:
    """A copy that can be frozen, if `x` can. Only a leaf can, so that is `x` itself, with memory of its own."""
    if not (x.requires_grad and x.is_leaf):
        return x.clone()
    x.data = x.data.clone()
    return x


def distinct(tensors: dict[str, Any]) -> dict[str, Any]:
    """One array that is passed under two names arrives as one tensor, and stands for two."""
    if len(set(map(id, tensors.values()))) == len(tensors):
        return tensors
    return {name: x if x.requires_grad else x.view_as(x) for name, x in tensors.items()}


def hooks_of(parameters: Mapping[str, Any]) -> dict[str, Sequence[Any]]:
    return {name: [*x._backward_hooks.values()] for name, x in parameters.items() if x._backward_hooks}


def add_hooks(x: Any, hooks: Sequence[Any]) -> None:
    is_forward_mode = _autodiff._in_jvp.get() and x.is_leaf  # which has no hooks in torch, but a backward pass here
    if x.requires_grad and not is_forward_mode and not x._backward_hooks:
        for hook in hooks:
            x.register_hook(hook)
