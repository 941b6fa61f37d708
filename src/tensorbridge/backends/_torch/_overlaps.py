"""Tensors that share memory with a module's own, which the arrays that are passed for those do not."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._core._errors import BridgeError, InvalidArgumentError
from . import _modules
from ._journal import Journal


class Overlap(NamedTuple):
    """One of the module's own tensors, and another that has some of the same elements."""

    name: str
    own: Any
    other_name: str | None  # None if the other is neither a parameter nor a buffer
    other: Any

    def error(self) -> BridgeError:
        other = "a tensor in an attribute" if self.other_name is None else repr(self.other_name)
        return InvalidArgumentError(
            f"the module's {self.name!r} shares memory with {other}, and the array that is passed for it does not, so "
            "a change to one would miss the other. Keep one tensor and take views of it in forward, or clone the other."
        )


def find(tensors: Iterable[Any], names: Mapping[int, str]) -> list[Overlap]:
    """Those among `tensors`, of which the module's own have their ids in `names`."""
    by_storage = collections.defaultdict(list)
    for x in tensors:
        # A view that autograd follows is refused when it is used, as a way to the module's own parameter.
        if _modules.is_plain(x) and x.grad_fn is None and _modules.has_values(x) and x.numel():
            by_storage[x.untyped_storage().data_ptr()].append(x)
    found = []
    for group in by_storage.values():
        if len(group) > 1 and any(id(x) in names for x in group):
            for x, y in _overlapping(group):
                own, other = (x, y) if id(x) in names else (y, x)
                if id(own) in names:
                    found.append(Overlap(names[id(own)], own, names.get(id(other)), other))
    return found


def _overlapping(tensors: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    reaching: list[tuple[int, Any]] = []  # the earlier ones, with where they end
    for y in sorted(tensors, key=lambda x: x.data_ptr()):
        reaching = [(end, x) for end, x in reaching if end > y.data_ptr()]
        yield from ((x, y) for _, x in reaching if np.shares_memory(_outline(x), _outline(y)))
        span = 1 + sum((length - 1) * step for length, step in zip(y.shape, y.stride(), strict=True))
        reaching.append((y.data_ptr() + span * y.element_size(), y))


def _outline(x: Any) -> Any:
    """An array with the addresses of `x`, which may be a device's. It must never be read."""
    size = x.element_size()
    layout = {"shape": tuple(x.shape), "strides": tuple(step * size for step in x.stride()), "typestr": f"|V{size}"}
    return np.asarray(SimpleNamespace(__array_interface__={"version": 3, "data": (x.data_ptr(), True), **layout}))


@contextlib.contextmanager
def refusing_changes(overlaps: Sequence[Overlap], given: Mapping[str, Any]) -> Iterator[None]:
    """Refuse a run on the `given` tensors in which it matters that they do not overlap. Reading constants is fine."""
    pairs = [each for each in overlaps if each.other_name is not None]
    views = [each for each in overlaps if each.other_name is None]
    for each in pairs:
        if given[each.name].requires_grad or given[each.other_name].requires_grad:  # type: ignore[index]
            raise each.error()
    if not views and all(isinstance(x, torch.nn.Parameter) for each in pairs for x in (each.own, each.other)):
        yield  # a write to a parameter is not kept anyway
        return
    with Journal([each.other for each in views]) as journal:
        yield
    for each in overlaps if journal.has_used_avoided else pairs:
        x, other = given[each.name], each.other if each.other_name is None else given[each.other_name]
        is_written = any(_modules.has_values(y) and journal.may_have_written(y) for y in (x, other))
        if is_written or (each.other_name is None and not (_modules.has_values(x) and x.equal(each.own.to(x)))):
            journal.undo()
            raise each.error()
