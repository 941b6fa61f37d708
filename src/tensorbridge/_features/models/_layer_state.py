"""Moving the buffers of an `as_module` on, also under torch.func, and refusing a checkpoint that would be misled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..._core._errors import GradientError, UnsupportedArrayError
from ..._runtime._api import convert
from ...backends._torch import _tensors, _transformed
from ..accepts.crossing._reruns import agree
from ..trees._tree import FlatTree

Tensors = dict[str, Any]


def make_room(buffer: Any, value: Any) -> None:
    """A sum that began as the integer 0 must not be truncated."""
    if not torch.can_cast(value.dtype, buffer.dtype):
        buffer.data = buffer.to(value.dtype)


def store(function: str, buffers: Tensors, state: Tensors) -> None:
    """Write the new state into the buffers: all of it, or none."""
    if not _transformed.is_transforming():
        _write([(x, state[name]) for name, x in buffers.items()])
        return
    with _tensors.outside_transforms():
        _write([_plain_pair(f"the state {name!r} of {function}", x, state[name]) for name, x in buffers.items()])


def _write(pairs: list[tuple[Any, Any]]) -> None:
    for buffer, value in pairs:
        make_room(buffer, value)
        buffer.detach().copy_(value)


def _plain_pair(what: str, buffer: Any, value: Any) -> tuple[Any, Any]:
    """A crossing maps all of its results, so a value has rows even where they are all the same."""
    (buffer, own_levels), (value, levels) = _transformed.peel(buffer), _transformed.peel(value)
    if not value.numel():
        return buffer, buffer
    for axis in reversed([n for n, level in enumerate(levels) if level not in own_levels]):
        first = value.narrow(axis, 0, 1)
        if not ((value == first) | ((value != value) & (first != first))).all():
            raise UnsupportedArrayError(
                f"{what} differs between the rows of a vmap, and one buffer cannot hold that. Call eval() first, or "
                "map the buffers too, with torch.func.functional_call."
            )
        value = first.squeeze(axis)
    if own_levels and not torch.can_cast(value.dtype, buffer.dtype):
        raise UnsupportedArrayError(f"{what} became {value.dtype} under a vmap. Start it with that dtype.")
    return buffer, value


def integers_of(state: Tensors) -> Tensors:
    """Any of them may be a seed: Keras's is int64, and a step may be folded into a key."""
    return {name: x for name, x in state.items() if not (x.is_floating_point() or x.is_complex())}


def refuse_other_draws(
    function: str, buffers: Tensors, earlier: Tensors, later: Tensors, result: Any, run: Callable[[Tensors], Any]
) -> None:
    """Raise if a checkpoint's second run, which went from `buffers` to `result` and `later`, is not as the first.

    Keys, and the counters that NNX folds into them, are uint32. Other integers may only count, so `run` shows whether
    the result depends on them. `earlier` has them as they were before the latest first run.
    """
    for other in (earlier, integers_of(later)):
        moved = {name: x for name, x in other.items() if x.tolist() != buffers[name].tolist()}
        keys = [name for name, x in moved.items() if other is not earlier and x.dtype == torch.uint32]
        with torch.no_grad():  # or the checkpoint would count what this run saves
            if keys or (moved and not _is_same(result, run(buffers | moved))):
                raise GradientError(
                    f"a checkpoint is running {function} again, and its state {(keys or list(moved))[0]!r} has moved "
                    "on, so the gradient would be of other random numbers or another step. Use jax.checkpoint or "
                    "tf.recompute_grad inside the function instead."
                )


def _is_same(result: Any, other: Any) -> bool:
    first, second = (
        [convert(y.detach(), "numpy", sync="allow") for y in FlatTree(tree).leaves if isinstance(y, torch.Tensor)]
        for tree in (result, other)
    )
    return [y.shape for y in first] == [y.shape for y in second] and all(map(agree, first, second))
