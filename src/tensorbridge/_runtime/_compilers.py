"""Living under torch.compile and AutoGraph, which would otherwise rewrite our own code."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

from .._core import _dtypes
from .._core._errors import BridgeError
from .._core._imports import load
from .._native import accelerator
from . import _cache
from ._executor import ATOMS

_Function = TypeVar("_Function", bound=Callable[..., Any])
_torch: Any = None  # backends/_torch/_tracing.py, once torch's compiler has been imported
_frames_are_watched: Callable[[], bool] = accelerator.frames_are_watched if accelerator else lambda: True


def opaque(function: _Function) -> _Function:
    """The mark that TensorFlow's do_not_convert leaves."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


def _constant(function: _Function) -> _Function:
    """The mark that torch's assume_constant_result leaves: the tracer calls the function, and keeps the answer."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    # torch 2.3 stores the answer as a global with the code's name, which would replace the function itself.
    function.__code__ = function.__code__.replace(co_name=f"{function.__name__}_answer")
    return function


@opaque
@_constant
def is_loaded() -> bool:
    global _torch
    if _torch is None and "torch._dynamo" in sys.modules:
        _torch = load("..backends._torch._tracing", __package__)
    return _torch is not None


@opaque
def is_tracing() -> bool:
    return is_loaded() and _torch.is_tracing()


@opaque
def call_uncompiled(function: Callable[..., Any], *arguments: Any) -> Any:
    if is_loaded() and (_torch.is_tracing() or _frames_are_watched()):
        return _torch.call_outside(function, arguments)
    return function(*arguments)


@_constant
def _decide(to: Any, given: tuple[tuple[str, Any], ...], *traits: Any) -> tuple[str, ...] | None:
    """The recipe for a tensor in a graph, as constants: () keeps it, and None needs the real array."""
    try:
        request = _cache.request_for(to, dict(given))
        if request.backend.name != "torch":
            return None
        facts = _torch.stand_in(*traits)
        recipe = request.target_for(facts.state).recipe_for(facts).recipe
    except BridgeError:
        return None
    if recipe.checks or recipe.syncs is not False:
        return None
    dtype = _dtypes.name_of(facts.dtype if recipe.dtype is None else recipe.dtype)
    return () if recipe.route == "identity" else (dtype, recipe.order, str(recipe.device))


@_constant
def _is_torch(to: Any) -> bool:
    try:
        return _cache.request_for(to, {}).backend.name == "torch"
    except BridgeError:
        return False


def _trace_literal(x: Any, to: Any, given: dict[str, Any]) -> Any:
    """Sizes, which may be symbols, and lists of tensors must not break the graph."""
    checks_values = given.get("copy") is False or (given.get("literals") and given.get("dtype") is not None)
    if checks_values or not (_torch.is_tensor(to) or (isinstance(to, (str, ModuleType)) and _is_torch(to))):
        return None
    return _torch.from_literal(x, given.get("literals") == "native")


def trace(x: Any, to: Any, given: dict[str, Any]) -> Any:
    """While `is_tracing`: a conversion from torch to torch as operations of the graph. None for any other."""
    if given.get("part") is not None or _torch.spans(to):
        return None
    if not _torch.is_tensor(x):
        x = _trace_literal(x, to, given)
        if x is None:
            return None
    if _torch.is_tensor(to):
        to, given = "torch", {**given, "device": to.device if given.get("device") is None else given["device"]}
    elif not isinstance(to, (str, ModuleType)):
        return None
    how = _decide(to, tuple(given.items()), *_torch.traits(x, given.get("order", "K")))
    return None if how is None else _torch.copy_as(x, *how) if how else x


def trace_tree(tree: Any, to: Any, given: dict[str, Any], done: list[tuple[Any, Any]]) -> tuple[bool, Any]:
    """The same for plain containers of tensors: whether all could be traced, and the result."""
    kind = type(tree)
    if kind in ATOMS:
        if not given.get("literals") or not isinstance(tree, (int, float, complex)):
            return True, tree
        number = trace(tree, to, given)
        return number is not None, number
    if kind is dict or kind is list or kind is tuple:
        traced = [trace_tree(child, to, given, done) for child in (tree.values() if kind is dict else tree)]
        values = [value for _, value in traced]
        return all(each[0] for each in traced), dict(zip(tree, values, strict=True)) if kind is dict else kind(values)
    for x, result in done:
        if x is tree:
            return True, result
    result = trace(tree, to, given) if _torch.is_tensor(tree) else None
    done.append((tree, result))
    return result is not None, result
