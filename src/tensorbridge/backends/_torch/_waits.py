"""Which of torch's operators make the host wait for a device. Watching and predicting share these rules."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ..._core._hooks import Cause, Wait

OnDevice = Callable[[Any], bool]
WaitRule = Callable[[Sequence[Any], Mapping[str, Any], OnDevice], Wait | None]

_MASKS = (torch.bool, torch.uint8)
_LONGEST_FUSED_MODE = 2048  # beyond it, CUDA sorts each slice and reads the result
_SPELLINGS = {"_local_scalar_dense": "item", "_unique2": "unique", "_linalg_check_errors": "linalg"}
_UNLESS_EMPTY = ("_linalg_eigh", "_linalg_svd", "linalg_lstsq", "linalg_ldl_solve")
_READS_STATUS = ("_linalg_check_errors", "_ctc_loss", "linalg_eig", "_linalg_eigvals", *_UNLESS_EMPTY)


def argument(args: Sequence[Any], kwargs: Mapping[str, Any], position: int, name: str) -> Any:
    return args[position] if len(args) > position else kwargs.get(name)


def copy_rule(args: Sequence[Any], kwargs: Mapping[str, Any], on_device: OnDevice) -> Wait | None:
    destination, source = args[:2]
    downloads = on_device(source)
    if downloads == on_device(destination) or not isinstance(source, torch.Tensor) or not source.numel():
        return None
    if destination.is_meta or source.is_meta:
        return None
    if argument(args, kwargs, 2, "non_blocking"):
        # CUDA finishes a copy into pageable memory before it returns, whatever was asked.
        return Wait("download", source) if source.is_cuda and not destination.is_pinned() else None
    return Wait("download", source) if downloads else Wait("upload", source, "upload")


def _index(args: Sequence[Any], kwargs: Mapping[str, Any], on_device: OnDevice) -> Wait | None:
    if not on_device(args[0]):
        return None
    indices = [index for index in args[1] if index is not None]
    if any(index.dtype in _MASKS and on_device(index) for index in indices):
        return Wait("indexing", args[0], "shape")
    # A mask on the host is turned into indices there, which are uploaded without blocking.
    uploads = (index for index in indices if not on_device(index) and index.dtype not in _MASKS and index.numel())
    return next((Wait("indexing", index, "upload") for index in uploads), None)


def _index_put(args: Sequence[Any], kwargs: Mapping[str, Any], on_device: OnDevice) -> Wait | None:
    masks, value = [index for index in args[1] if index is not None], args[2]
    is_host_number = on_device(args[0]) and not on_device(value) and value.numel() == 1
    is_one_mask = len(masks) == 1 and masks[0].dtype in _MASKS and on_device(masks[0])
    if is_one_mask and is_host_number and not argument(args, kwargs, 3, "accumulate"):
        return None  # torch turns this into masked_fill_
    return _index(args, kwargs, on_device) or (Wait("indexing", value, "upload") if is_host_number else None)


def _equal(args: Sequence[Any], kwargs: Mapping[str, Any], on_device: OnDevice) -> Wait | None:
    x, y = args[:2]
    needs_values = x is not y and x.numel() and x.shape == y.shape
    return next((Wait("equal", each) for each in (x, y) if on_device(each)), None) if needs_values else None


def _mode(args: Sequence[Any], kwargs: Mapping[str, Any], on_device: OnDevice) -> Wait | None:
    x, axis = args[0], argument(args, kwargs, 1, "dim")
    length = x.shape[(-1 if axis is None else axis) % x.ndim] if on_device(x) and x.ndim else 0
    return Wait("mode", x, "check") if length > _LONGEST_FUSED_MODE and x.dtype is not torch.bool else None


def _reading(op: str, cause: Cause, skips_empty: bool = False) -> WaitRule:
    def rule(args: Sequence[Any], kwargs: Mapping[str, Any], on_device: OnDevice) -> Wait | None:
        if kwargs.get("output_size") is not None or (skips_empty and not args[0].numel()):
            return None
        return next((Wait(op, x, cause) for x in args if on_device(x)), None)

    return rule


_BY_NAME: dict[str, WaitRule] = {
    "copy_": copy_rule,
    "equal": _equal,
    "index": _index,
    "mode": _mode,
    **dict.fromkeys(("index_put", "index_put_", "_index_put_impl_"), _index_put),
}


@functools.cache
def rule_for(operator: Any) -> WaitRule | None:
    name, tags = operator.overloadpacket.__name__, operator.tags
    if operator.namespace == "aten" and name in _BY_NAME:
        return _BY_NAME[name] if operator.name() == f"aten::{name}{'.Tensor' * (name == 'index')}" else None
    op = _SPELLINGS.get(name, name.strip("_"))
    if name in _READS_STATUS:
        return _reading(op, "check", skips_empty=name in _UNLESS_EMPTY)
    if torch.Tag.data_dependent_output in tags:
        return _reading(op, "values")
    return _reading(op, "shape") if torch.Tag.dynamic_output_shape in tags else None


def is_composite(operator: Any) -> bool:
    """Whether it only calls other operators, on every device."""
    has = operator.has_kernel_for_dispatch_key
    is_dispatched = torch._C._dispatch_has_kernel(operator.name())  # a mode is also asked for sizes and the like
    return is_dispatched and has(torch.DispatchKey.CompositeImplicitAutograd) and not has(torch.DispatchKey.CPU)


def operators_with_rules() -> Iterator[tuple[Any, WaitRule]]:
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, full_name = qualified.partition("::")
        name, _, overload = full_name.partition(".")
        if namespace == "aten":
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            if (rule := rule_for(operator)) is not None and not is_composite(operator):
                yield operator, rule
