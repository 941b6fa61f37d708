"""The little that torch.compile is shown of a conversion. All but `stand_in` must stay traceable."""

from __future__ import annotations

from typing import Any

import torch

from ..._core import _dtypes, _facts
from ..._core._devices import CPU, Device
from ..._core._facts import Facts
from ._tensors import copy_as as copy_as

is_tracing = torch.compiler.is_dynamo_compiling


def _call(function: Any, arguments: tuple[Any, ...]) -> Any:
    return function(*arguments)


call_outside = torch.compiler.disable(_call)


def is_tensor(x: object) -> bool:
    return isinstance(x, torch.Tensor)


def spans(x: object) -> bool:
    """Whether it is a DTensor, whose module may not have been imported."""
    return is_tensor(x) and hasattr(x, "device_mesh")


def from_literal(x: Any, native: bool) -> Any:
    """A number, or a row of numbers of one kind or of like tensors, as a tensor. None for anything else."""
    items = list(x) if isinstance(x, (list, tuple)) else [x]
    if items and all(is_tensor(item) for item in items):
        alike = all((item.dtype, item.shape) == (items[0].dtype, items[0].shape) for item in items)
        return torch.stack(items) if alike else None
    if items and all(isinstance(item, int) and not isinstance(item, bool) for item in items):
        return torch.tensor(x, dtype=torch.int64)
    if items and all(isinstance(item, float) for item in items):
        return torch.tensor(x, dtype=None if native else torch.float64)
    return None


def traits(x: Any, order: object) -> tuple[Any, ...]:
    """What the graph is specialised on. Its layout counts only if an order is asked for."""
    dense = order != "K" and (x.permute(tuple(range(x.ndim))[::-1]) if order == "F" else x).is_contiguous()
    return x.dtype, x.device, x.requires_grad, bool(dense)


def stand_in(dtype: Any, device: Any, requires_grad: bool, in_order: bool) -> Facts:
    place = CPU if device.type == "cpu" else Device(device.type, device.index)
    access: Any = "autograd" if requires_grad else "writable"
    state = _facts.shared_state("torch", "torch", access, device=place, traced=True)
    return Facts(
        state, _dtypes.resolve(dtype), _facts.SEVERAL_AXES | (_facts.ROW_MAJOR | _facts.COLUMN_MAJOR) * in_order
    )
