"""Seeing the waits inside torch's operators, from any thread and in compiled code.

A dispatch mode would put Python in front of every operator. Instead, only those that can wait get a kernel, under
a dispatch key that all calls pass and that these operators leave empty. That is done once a device is in use, so
a program on the CPU pays nothing.

A few of them are also called all the time on the host, as when an optimizer reads its step counters. Where CUDA is the
only device, their kernel goes in front of CUDA's own instead, so that those calls never reach Python.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..._core._devices import Device
from ..._core._hooks import Observe
from ..._core._patching import replaced
from . import _devices, _waits

_KEY = "BackendSelect"
_FREQUENT = ("copy_", "_local_scalar_dense", "index", "index_put_", "_index_put_impl_")
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
# These wrap their number in a tensor on the device, which torch cannot hand to a Python kernel, such as ours for the
# copy that casts it. Each has the number's position, and its twin that takes a tensor there.
_aten = torch.ops.aten
_WRAPPING = {
    _aten.searchsorted.Scalar: (1, _aten.searchsorted.Tensor),
    _aten.searchsorted.Scalar_out: (1, _aten.searchsorted.Tensor_out),
    _aten.bucketize.Scalar: (0, _aten.bucketize.Tensor),
}

_lock = threading.RLock()
_library: Any = None
_hooked: set[tuple[Any, str]] = set()  # each operator that has our kernel, with the key
_listeners: tuple[Observe, Callable[[], None]] | None = None


def why_unavailable() -> str | None:
    has_calls = hasattr(torch._C, "_dispatch_get_all_op_names") and hasattr(torch._ops.OpOverload, "redispatch")
    if has_calls and "with_keyset" in inspect.signature(torch.library.Library.impl).parameters:
        return None
    return f"torch {torch.__version__} cannot pass a call on from a Python kernel, so only its methods are watched"


def _on_device(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and not (x.is_cpu or x.is_meta)


def _as_tensor(number: Any) -> Any:
    """torch hands Python the scalar operand of an operator as a number, and does not take it back as one."""
    dtype = torch.uint64 if type(number) is int and number >= 2**63 else _NUMBERS[type(number)]
    return torch.scalar_tensor(number, dtype=dtype, device="cpu")


def _kernel(operator: Any, rule: _waits.WaitRule, pass_on: Callable[..., Any]) -> Callable[..., Any]:
    tensors = [
        n for n, each in enumerate(operator._schema.arguments) if str(each.type) == "Tensor" and not each.kwarg_only
    ]

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        for n in tensors:
            if type(args[n]) in _NUMBERS:
                args = (*args[:n], _as_tensor(args[n]), *args[n + 1 :])
        listeners = _listeners
        if listeners is None or (wait := rule(args, kwargs, _on_device)) is None:
            return pass_on(keys, *args, **kwargs)
        if wait.cause == "upload" and _devices.is_idle(Device(args[0].device.type, args[0].device.index)):
            wait = wait._replace(blocks=False)
        return listeners[0](wait, lambda: pass_on(keys, *args, **kwargs))

    return torch.compiler.disable(kernel)


def _unwrapping_kernel(position: int, twin: Any, pass_on: Callable[..., Any]) -> Callable[..., Any]:
    """Calls `twin` with the number as an ordinary tensor, of the dtype that torch would cast it to."""

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        number, edges = args[position], args[1 - position]
        if not _on_device(edges):
            return pass_on(keys, *args, **kwargs)
        cast = _as_tensor(number).to(torch.result_type(edges, number))  # unlike a constructor, it may overflow
        x = torch.scalar_tensor(cast.item(), dtype=cast.dtype, device=edges.device)
        return twin(*args[:position], x, *args[position + 1 :], **kwargs)

    return torch.compiler.disable(kernel)


@functools.cache
def _operators() -> list[tuple[Any, _waits.WaitRule]]:
    key = getattr(torch.DispatchKey, _KEY)
    return [each for each in _waits.operators_with_rules() if not each[0].has_kernel_for_dispatch_key(key)]


def _passing_on(operator: Any, key: str) -> Callable[..., Any]:
    """What a call under `key` would run without our kernel."""
    if key != _KEY:
        return torch.library.get_kernel(operator, key).call_boxed
    ours = getattr(torch.DispatchKey, _KEY)
    return lambda keys, /, *args, **kwargs: operator.redispatch(keys.remove(ours), *args, **kwargs)


def _register() -> None:
    global _library
    operators = _operators()
    is_cuda_alone = torch.cuda.is_initialized() and not _has_other_device() and hasattr(torch.library, "get_kernel")
    with _lock, warnings.catch_warnings():
        if _listeners is None:
            return
        _listeners[1]()
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        _library = _library or torch.library.Library("aten", "IMPL")
        for operator, (position, twin) in _WRAPPING.items():
            if (operator, _KEY) not in _hooked:
                kernel = _unwrapping_kernel(position, twin, _passing_on(operator, _KEY))
                _library.impl(operator, kernel, _KEY, with_keyset=True)
                _hooked.add((operator, _KEY))
        for operator, rule in operators:
            key = "CUDA" if is_cuda_alone and operator.overloadpacket.__name__ in _FREQUENT else _KEY
            if _hooked.isdisjoint([(operator, key), (operator, _KEY)]):
                _library.impl(operator, _kernel(operator, rule, _passing_on(operator, key)), key, with_keyset=True)
                _hooked.add((operator, key))


def _registering_after(original: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that starts a device. torch calls some of these again and again."""
    is_first = True

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_first
        result = original(*args, **kwargs)
        if is_first and _has_device():
            is_first = False
            _register()
        return result

    return wrapper


def _has_other_device() -> bool:
    custom = torch._C._get_privateuse1_backend_name()
    return torch.xpu.is_initialized() or torch.backends.mps.is_available() or hasattr(torch, custom)


def _has_device() -> bool:
    """Without asking CUDA, which would then refuse to work in a forked child."""
    return torch.cuda.is_initialized() or _has_other_device()


@contextlib.contextmanager
def watching(observe: Observe, note_device: Callable[[], None]) -> Iterator[None]:
    global _library, _listeners
    if why_unavailable():
        yield
        return
    starts = ((torch.cuda, "_lazy_init"), (torch.xpu, "_lazy_init"), (torch, "_register_device_module"))
    with contextlib.ExitStack() as patches:
        _listeners = observe, note_device
        try:
            if _has_device() or not all(hasattr(*start) for start in starts):
                _register()
            for owner, name in starts:
                if hasattr(owner, name):
                    patches.enter_context(replaced(owner, name, _registering_after(getattr(owner, name))))
            yield
        finally:
            with _lock:
                _listeners = None
                # Removing a kernel that another thread is entering would crash it. Left in place, it passes calls on.
                if _library is not None and threading.active_count() == 1:
                    _library._destroy()
                    _library = None
                    _hooked.clear()
