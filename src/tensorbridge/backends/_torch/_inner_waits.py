"""The waits inside CUDA kernels' host code, which only prediction needs rules for.

These kernels read a value with `item`, `nonzero` or a copy. On a device, `watch` sees that inner call itself. On the
CPU another kernel runs, out of a dispatch mode's sight. tests/devices/wait_sweep.py checks the rules against torch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..._core._hooks import Cause, Wait
from . import _waits
from ._waits import OnDevice, WaitRule, argument

Condition = Callable[[Sequence[Any], Mapping[str, Any]], Any]

# Under a dispatch mode these derivatives use another formula, which does not wait. Each is known by its autograd
# node and by an operator of that formula.
DERIVATIVES = {
    "cumprod": {"CumprodBackward0": "cumprod", "ProdBackward0": "prod", "ProdBackward1": "prod"},
    "where": {"MaskedFillBackward1": "masked_fill"},
    "index_select": {"IndexFillBackward1": "index_fill"},
}


def _reads(op: str, cause: Cause, *positions: int, when: Condition | None = None) -> WaitRule:
    """The rule that `op` waits if its argument at one of `positions` is on the device, and is not empty."""

    def rule(args: Sequence[Any], kwargs: Mapping[str, Any], on_device: OnDevice) -> Wait | None:
        x = next((args[n] for n in positions if n < len(args) and on_device(args[n]) and args[n].numel()), None)
        return Wait(op, x, cause) if x is not None and (when is None or when(args, kwargs)) else None

    return rule


def _fill(args: Sequence[Any], kwargs: Mapping[str, Any], on_device: OnDevice) -> Wait | None:
    return Wait("fill", args[1]) if on_device(args[1]) and not on_device(args[0]) else None


def _copies(args: Sequence[Any], kwargs: Mapping[str, Any], on_device: OnDevice) -> Wait | None:
    waits = (_waits.copy_rule((*pair, *args[2:]), kwargs, on_device) for pair in zip(*args[:2], strict=False))
    return next(filter(None, waits), None)


def _where(args: Sequence[Any], kwargs: Mapping[str, Any], on_device: OnDevice) -> Wait | None:
    """Most operators pass a host tensor with no axes to the kernel as a number. This one uploads it."""
    scalars = [x for x in args if isinstance(x, torch.Tensor) and not x.ndim and not on_device(x)]
    return Wait("where", scalars[0], "upload") if scalars and any(map(on_device, args)) else None


def _sorter(args: Sequence[Any], kwargs: Mapping[str, Any], on_device: OnDevice) -> Wait | None:
    sorter: Any = kwargs.get("sorter")
    return Wait("searchsorted", sorter, "check") if on_device(sorter) and sorter.numel() else None


def _checks_lengths(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    return kwargs.get("lengths") is not None and not kwargs.get("unsafe")


def _sorts_to_search(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """`isin` compares every pair up to this size. Beyond it, it calls `unique`."""
    elements, candidates = (x.numel() if isinstance(x, torch.Tensor) else 1 for x in args[:2])
    return bool(elements) and candidates >= int(10 * elements**0.145) and not kwargs.get("assume_unique")


def _finds_its_range(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    return (argument(args, kwargs, 2, "min") or 0) == (argument(args, kwargs, 3, "max") or 0)


# By an operator's name, for all of its overloads, or by its name and overload. A trailing underscore is dropped.
_RULES: dict[str, WaitRule] = {
    "_foreach_copy": _copies,
    # A tensor in the place of a number.
    "fill.Tensor": _fill,
    "masked_fill.Tensor": _reads("masked_fill", "values", 2),
    "index_fill.int_Tensor": _reads("index_fill", "values", 3),
    **{name: _reads(name, "values", 0, 1) for name in ("linspace", "logspace")},
    "where.self": _where,
    # Checks of the arguments.
    "searchsorted": _sorter,
    "segment_reduce": _reads("segment_reduce", "check", 0, when=_checks_lengths),
    # Checks of a factorisation's status.
    **{name: _reads(name, "check", 0) for name in ("cholesky", "linalg_pinv")},
    **{
        name: _reads("linalg", "check", 0, when=lambda _, kwargs: kwargs.get("check_errors"))
        for name in "linalg_cholesky_ex linalg_inv_ex linalg_lu_factor_ex linalg_ldl_factor_ex _linalg_solve_ex".split()
    },
    # Values that steer the computation.
    "linalg_matrix_exp": _reads("matrix_exp", "check", 0, when=lambda args, _: args[0].shape[-1] > 1),
    "histc": _reads("histc", "check", 0, when=_finds_its_range),
    "_ctc_loss_backward": _reads("ctc_loss", "check", 1),
    # Sizes that depend on values.
    "isin": _reads("isin", "shape", 0, 1, when=_sorts_to_search),
    "masked_scatter_backward": _reads("masked_scatter", "shape", 0),
    "_coalesce": _reads("coalesce", "shape", 0),
    **{
        f"_to_sparse{layout}": _reads("to_sparse", "shape", 0, when=lambda args, _: args[0].layout is torch.strided)
        for layout in ("", "_csr", "_csc", "_bsr", "_bsc")
    },
}
if torch.__version__ < "2.14":  # it then checks on the device that the deviations are not negative
    _RULES["normal"] = _reads("normal", "check", 1)


@functools.cache
def rule_for(operator: Any) -> WaitRule | None:
    """The rule by which prediction judges an operator: one of these, or one that it shares with `watch`."""
    name, _, overload = operator.__name__.partition(".")
    name = name.removesuffix("_")
    own = (_RULES.get(f"{name}.{overload}") or _RULES.get(name)) if operator.namespace == "aten" else None
    return own or _waits.rule_for(operator)
