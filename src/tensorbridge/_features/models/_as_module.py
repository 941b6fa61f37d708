"""A function of JAX or TensorFlow as a torch module. `_layer` has the module, and needs torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..._core._errors import InvalidArgumentError
from ..._core._imports import load
from ..._sources import _wrappers
from ...backends import _registry
from ..trees._tree import FlatTree

if TYPE_CHECKING:
    from ._layer import Layer


def as_module(function: Callable[..., Any], params: Any, /, *, state: Any = None, backend: str | None = None) -> Layer:
    """Return a `torch.nn.Module` that computes `function(params, *args, **kwargs)` in JAX or TensorFlow.

    Its `unwrap()` returns the current `(params, state)`, as the trees that were given.

    Args:
        function: If it has an argument named `training` or `train` that a call leaves out, it gets the module's mode.
        params: Any tree. Its real and complex arrays are copied into parameters, and its other arrays into buffers.
        state: A tree of the arrays, random keys and numbers that the function updates, such as a batch norm's
            statistics. They become buffers. The call is then
            `result, state = function(params, state, *args, **kwargs)`.
        backend: The function's framework, if the arrays in `params` do not show it.
    """
    if not callable(function):
        raise InvalidArgumentError(
            f"as_module needs function(params, *args) first, not {type(function).__name__}. Pass the parameters second."
        )
    _registry.get("torch")
    backend = _framework_of((params, state)) if backend is None else backend
    if _registry.get(backend).autodiff() is None:
        raise InvalidArgumentError(
            f'{backend} cannot differentiate the function. Write it in JAX or TensorFlow, and pass backend="jax" or '
            '"tensorflow".'
        )
    return load("._layer", __package__).Layer(function, params, state, backend)


def _framework_of(trees: Any) -> str:
    tree = FlatTree(trees)
    owners = {_registry.find(_wrappers.framework_array(tree.leaves[n])) for n in tree.array_positions()}
    names = sorted(owner.name for owner in owners if owner is not None and owner.name not in ("numpy", "torch"))
    if len(names) != 1:
        found = f"arrays of {' and '.join(names)}" if names else "no array of JAX or TensorFlow"
        raise InvalidArgumentError(
            f'params has {found}, so as_module cannot tell what the function is written in. Pass backend="jax" or '
            '"tensorflow".'
        )
    return names[0]
