"""Noting what a function writes to tensors that it did not make, such as a batch norm's statistics, to take it back."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from . import _tensors
from ._tensors import tensors_in

try:
    from torch.utils._python_dispatch import TorchDispatchMode as _Mode
except ImportError:  # then only the buffers of modules are restored
    _Mode = contextlib.nullcontext

_STATISTICS = ("running_mean", "running_var")  # several of the norms' schemas do not admit to writing these


def _address(x: Any) -> int | None:
    try:
        return x.untyped_storage().data_ptr() or None
    except (RuntimeError, NotImplementedError):  # sparse, or a wrapper
        return None


@functools.cache
def _effects(operator: Any) -> tuple[list[tuple[int, str]], bool]:
    """The arguments that it may write to, and whether its results are new memory."""
    schema = operator._schema
    written = [
        (n, argument.name)
        for n, argument in enumerate(schema.arguments)
        if (argument.alias_info is not None and argument.alias_info.is_write) or argument.name in _STATISTICS
    ]
    return written, all(result.alias_info is None for result in schema.returns)


@contextlib.contextmanager
def _resolving_lazy_flags() -> Iterator[None]:
    """A mode turns off the keys that resolve a lazy conjugate or negation, so a kernel that makes one would lose it."""
    guard = getattr(torch._C, "_SetExcludeDispatchKeyGuard", None)
    if guard is None:
        yield
        return
    with guard(torch.DispatchKey.Conjugate, False), guard(torch.DispatchKey.Negative, False):
        yield


class Journal(_Mode):  # type: ignore[misc,valid-type]
    supports_higher_order_operators = True

    def __init__(self, avoided: Sequence[Any] = ()) -> None:
        super().__init__()
        self._avoided = {_address(x) for x in avoided} - {None}
        self.has_used_avoided = _Mode is contextlib.nullcontext  # if there is no telling, assume so
        self._made: set[int | None] = {None}
        self._before: dict[tuple[Any, ...], tuple[Any, Any]] = {}
        self._generators: dict[Any, Any] = {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._avoided and not self.has_used_avoided:
            operands = tensors_in([*args, *kwargs.values()])
            self.has_used_avoided = not self._avoided.isdisjoint(map(_address, operands))
        written, is_new = _effects(operator) if hasattr(operator, "_schema") else ([], False)
        for n, name in written:
            for x in tensors_in(args[n] if n < len(args) else kwargs.get(name)):
                self.note(x)
        if (generator := kwargs.get("generator")) is not None and generator not in self._generators:
            self._generators[generator] = generator.get_state()
        with _resolving_lazy_flags():
            result = operator(*args, **kwargs)
        if is_new:
            given = {_address(x) for x in tensors_in(args)}  # a few views do not say that they are
            self._made.update({_address(y) for y in tensors_in(result)} - given)
        return result

    def note(self, x: Any) -> None:
        address = _address(x)
        if address not in self._made:
            key = address, x.storage_offset(), x.shape, x.stride(), x.dtype
            if key not in self._before:
                with _tensors.outside_transforms():
                    self._before[key] = x.data, x.data.clone()

    def may_have_written(self, x: Any) -> bool:
        address = _address(x)
        return address is None or _Mode is contextlib.nullcontext or any(key[0] == address for key in self._before)

    def undo(self) -> None:
        with _tensors.outside_transforms():
            for x, old in reversed(self._before.values()):
                with torch.inference_mode(x.is_inference()):
                    x.copy_(old)
            for generator, state in reversed(self._generators.items()):
                generator.set_state(state)


@contextlib.contextmanager
def undoable() -> Iterator[Callable[[], None]]:
    journal, thread = Journal(), threading.get_ident()
    buffers: dict[Any, list[tuple[str, Any]]] = {}

    def note_buffers(module: Any, arguments: Any) -> None:
        """A module may also put a new tensor in a buffer's place."""
        if threading.get_ident() == thread and module not in buffers and not torch.compiler.is_compiling():
            buffers[module] = list(module.named_buffers(recurse=False, remove_duplicate=False))
            for _, x in buffers[module] if _Mode is contextlib.nullcontext else ():
                journal.note(x)

    def undo() -> None:
        journal.undo()
        for module, found in buffers.items():
            for name, x in found:
                # A cache that has grown goes with attributes that we cannot restore.
                now = getattr(module, name, None)
                if now is not x and now is not None and not torch.nn.parameter.is_lazy(x) and now.shape == x.shape:
                    setattr(module, name, x)

    with torch.nn.modules.module.register_module_forward_pre_hook(note_buffers), journal:
        yield undo
