"""Which tensors would be on the GPU, if there were one.

A mark belongs to a tensor and not to its memory, because on the CPU ``x.to(device)`` leaves both in one place.
Nothing is stored on the tensor, where it would be saved with it.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from . import _tensors
from ._tensors import tensors_in

_marks: dict[int, tuple[bool | None, object]] = {}
_originals: dict[int, tuple[Any, object]] = {}  # of the views that `moved` has made


def mark(x: Any, is_on_device: bool | None) -> None:
    """None is for a tensor whose place we cannot see, such as one that torch's C++ made for itself."""
    key, marks = id(x), _marks
    marks[key] = is_on_device, weakref.ref(x, lambda _: marks.pop(key, None))
    if _is_distributed(x):  # the operators on its piece run out of a mode's sight
        mark(x._local_tensor, is_on_device)


def _is_distributed(x: Any) -> bool:
    return type(x).__name__ == "DTensor" and hasattr(x, "_local_tensor")


def is_unplaced(x: Any) -> bool:
    known = _marks.get(id(x))
    return known is not None and known[0] is None


def is_on_host(x: Any) -> bool:
    """Whether it was seen to be put there. One with no mark may have been moved before the watch."""
    known = _marks.get(id(x))
    return known is not None and known[0] is False


def on_device(x: Any) -> bool:
    known = _marks.get(id(x))
    if known is not None:
        return known[0] is True
    if _is_distributed(x):
        return True
    # A graph that has no mark was built before the watch, presumably by a module.
    return isinstance(x, torch.Tensor) and (isinstance(x, torch.nn.Parameter) or (x.requires_grad and not x.is_leaf))


def moved(x: Any, is_on_device: bool) -> Any:
    """`x` as another tensor over the same memory, so that the original stays where it was."""
    if type(x) not in (torch.Tensor, torch.nn.Parameter) or x.is_nested:  # only its class knows how to make another
        mark(x, is_on_device)
        return x
    if not (x.requires_grad or _tensors.is_dual(x)):
        twin = x.detach()
    elif (x.grad_fn is not None or not x.requires_grad) and torch.is_grad_enabled() and x.layout is torch.strided:
        twin = x.view_as(x)
        key, originals = id(twin), _originals
        originals[key] = x, weakref.ref(twin, lambda _: originals.pop(key, None))
    else:  # a leaf must stay itself to get its gradient
        mark(x, is_on_device or on_device(x))
        return x
    vars(twin).update(vars(x))
    mark(twin, is_on_device)
    return twin


def detach_view(x: Any) -> bool:
    """Do `x.detach_()` if `moved` made `x` as a view, which torch would refuse. Returns whether it did."""
    if id(x) not in _originals or not hasattr(torch._C, "_swap_tensor_impl"):
        return False
    _originals[id(x)][0].detach_()  # without prediction, the two are one tensor
    torch._C._swap_tensor_impl(x, x.detach())
    del _originals[id(x)]
    return True


def mark_modules(modules: Iterable[Any], is_on_device: bool) -> None:
    for module in modules:
        parameters = tensors_in(list(vars(module).get("_parameters", {}).values()))
        gradients = [each.grad for each in parameters if isinstance(each, torch.nn.Parameter)]
        for x in tensors_in([parameters, gradients, list(vars(module).get("_buffers", {}).values())]):
            if not (is_on_device and isinstance(x, torch.nn.Parameter) and id(x) not in _marks):
                mark(x, is_on_device)


def mark_existing_modules() -> None:
    mark_modules([each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module)], True)


def forget() -> None:
    _marks.clear()
    _originals.clear()
