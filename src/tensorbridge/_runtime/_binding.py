"""Binding a recipe to the functions that its steps will call, once for all the arrays that share it."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

from .._core import _copy, _dlpack, _dtypes, _memory
from .._core._dtypes import DType
from .._core._facts import Facts
from .._core._imports import load
from .._core._protocol import Backend, Capabilities
from .._native import accelerator
from .._native._records import Action, Adopter, NativeRecipe, Output
from .._plan._recipe import Recipe
from ..backends import _registry
from . import _policy

if TYPE_CHECKING:
    from .._cuda._downloads import Download
    from .._cuda._handover import Handover
    from .._cuda._uploads import Upload

# The runs of steps that the accelerator has. As it adopts, it also protects, and warns of a loss.
_ACTIONS: dict[tuple[str, ...], Action] = {
    ("keep",): Action.KEEP,
    ("view", "adopt"): Action.VIEW,
    ("gather", "adopt"): Action.VIEW,
    ("copy", "adopt"): Action.COPY,
    ("empty", "adopt"): Action.COPY,
    ("transform",): Action.TRANSFORM,
    ("hand over",): Action.HAND_OVER,
    ("gather", "send"): Action.SEND,
    ("receive", "adopt"): Action.RECEIVE,
}


class BoundRecipe(NamedTuple):
    """A recipe, with the form of its result and the functions for its steps."""

    recipe: Recipe
    output: Output
    adopter: Adopter
    hand_over: Handover | None = None  # these three are our own transfers on CUDA
    send: Upload | None = None
    receive: Download | None = None
    native: NativeRecipe | None = None  # the same for the accelerator, if it has all the steps


def bind(recipe: Recipe, facts: Facts, target: Backend, capabilities: Capabilities, sync: str | None) -> BoundRecipe:
    source, dtype = _dtypes.plain(facts.dtype), _result_dtype(recipe, facts)
    is_numeric = {_dtypes.name_of(source), _dtypes.name_of(dtype)} <= set(_dtypes.NUMERIC)
    output = Output(
        dtype=recipe.dtype,
        type_code=_dlpack.type_code(dtype)[0] if is_numeric else -1,
        order="C" if recipe.order == "K" and facts.is_dense("C") else recipe.order,
        # A NumPy result is an ordinary array that owns its data. Others get memory that any backend adopts.
        alignment=1 if capabilities.layout == "any" else max(capabilities.alignment, _memory.ALIGNMENT),
        kernel=_copy.kernel_for(source, _dtypes.plain(dtype), recipe.narrows),
        read_only="protect" in recipe.steps,
    )
    adopter = Adopter()
    if "adopt" in recipe.steps:
        row_major = output.order == "C" if {"copy", "receive"} & set(recipe.steps) else facts.is_dense("C")
        adopter = (type(target) if is_numeric else Backend)._adopter(target, dtype, recipe.device, row_major)
    bound = _with_transfers(BoundRecipe(recipe, output, adopter), facts, target, capabilities, sync)
    if accelerator is None or recipe.checks or not (is_numeric or recipe.steps == ("keep",)):
        return bound
    if is_numeric:
        accelerator.add_dtype(_dtypes.plain(_dtypes.native(source)), *_dlpack.type_code(source))
    return bound._replace(native=_for_accelerator(bound, facts, target, sync))


def _with_transfers(
    bound: BoundRecipe, facts: Facts, target: Backend, can: Capabilities, sync: str | None
) -> BoundRecipe:
    recipe, output, state = bound.recipe, bound.output, facts.state
    if "hand over" in recipe.steps and state.carrier.names_stream and can.names_stream:
        source = _registry.get(state.reader)
        return bound._replace(hand_over=load(".._cuda._handover", __package__).Handover(source, target, recipe.device))
    if {"send", "receive"} & set(recipe.steps):
        form = load(".._cuda._chunks", __package__).Form(_result_dtype(recipe, facts), output.order, recipe.remedy)
    if "send" in recipe.steps:
        on_wait = functools.partial(_policy.report_alone, sync, f"to_{target.name}", target.name, "upload")
        bound = bound._replace(send=load(".._cuda._uploads", __package__).Upload(target, recipe.device, form, on_wait))
    if "receive" in recipe.steps:
        download = load(".._cuda._downloads", __package__).Download
        bound = bound._replace(receive=download(_registry.get(state.reader), facts, form, output.alignment))
    return bound


def _result_dtype(recipe: Recipe, facts: Facts) -> DType:
    return _dtypes.plain(facts.dtype) if recipe.dtype is None else recipe.dtype


def _for_accelerator(bound: BoundRecipe, facts: Facts, target: Backend, sync: str | None) -> NativeRecipe | None:
    recipe, output, dtype = bound.recipe, bound.output, _result_dtype(bound.recipe, facts)
    action = _ACTIONS.get(tuple(step for step in recipe.steps if step not in ("protect", "warn of loss")))
    if action is None:
        return None
    on_host, is_plain = facts.state.device.is_host, not recipe.loss and not output.read_only
    native = functools.partial(
        NativeRecipe,
        action,
        copies=recipe.copies > 0,
        ties=recipe.ties,
        loss=recipe.loss,
        output=output,
        adopter=bound.adopter,
    )
    can_copy = output.kernel is not None and not output.alignment & (output.alignment - 1)
    if (action is Action.KEEP and is_plain) or (
        on_host and (action is Action.VIEW or (action is Action.COPY and can_copy))
    ):
        return native()
    if action is Action.TRANSFORM and is_plain and on_host and recipe.device.is_host:
        how = dtype, recipe.order, recipe.device
        return native(step=lambda x: target._present(target.transform(x, *how), recipe.device))
    if action is Action.HAND_OVER and bound.hand_over is not None:
        return native(step=bound.hand_over)
    if action is Action.SEND and bound.send is not None and on_host and not recipe.narrows:
        keeps_bytes = facts.dtype == dtype and dtype.kind != "b" and output.order == "C" and facts.is_dense("C")
        return native(step=bound.send, send_bytes=bound.send.send_bytes if keeps_bytes else None)
    if action is Action.RECEIVE and (receive := bound.receive) is not None and not recipe.narrows:

        def receive_alone(*where: Any) -> Any:
            _policy.report_alone(sync, f"to_{target.name}", facts.state.name, "download")
            return receive(*where)

        return native(step=receive if sync == "allow" else receive_alone, open_view=receive.open_view)
    return None
