"""Getting host memory into and out of torch."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from ..._core import _dtypes, _memory
from ..._core._dtypes import DType, NDArray
from ..._core._errors import UnsupportedArrayError
from ..._core._hooks import FastRead, FastReader, checked
from ..._native import accelerator
from ..._native._records import Exchange

DTYPES = {name: getattr(torch, name) for name in _dtypes.NUMERIC if hasattr(torch, name)}
OPAQUE = np.dtype("V1")
NARROWING = types.MappingProxyType({"float64": "float32", "complex128": "complex64"})
_EXTENDED = frozenset(DTYPES[name] for name in _dtypes.EXTENDED if name in DTYPES)
_KNOWN = frozenset(DTYPES.values())
_BITS = {1: torch.int8, 2: torch.int16}

count_modes = getattr(torch._C, "_len_torch_dispatch_stack", lambda: 0)
_count_function_modes = getattr(torch._C, "_len_torch_function_stack", lambda: 1)  # quick, and an early mode adds one
_count_early_modes = getattr(getattr(torch, "_ops", None), "_len_torch_dispatch_stack_pre_dispatch", lambda: 0)
_is_jit_tracing = getattr(torch._C, "_is_tracing", torch.jit.is_tracing)
_skip_subclass = getattr(torch._C, "DisableTorchFunctionSubclass", contextlib.nullcontext)
# A torch that lacks one of these has no such tensors to tell apart.
is_functional = getattr(torch, "_is_functional_tensor", lambda x: False)
is_implicit_zeros = (
    operator.methodcaller("_is_zerotensor") if hasattr(torch.Tensor, "_is_zerotensor") else lambda x: False
)
_GUARDS = [
    getattr(torch._C, name) for name in ("_DisableFuncTorch", "_DisableTorchDispatch") if hasattr(torch._C, name)
]


def _member(name: str, kind: type = torch._C.TensorBase) -> Any:
    """The C implementation, which `watch` never wraps."""
    return inspect.getattr_static(kind, name)


_numpy = _member("numpy")


@functools.cache
def numpy_dtype(dtype: Any) -> DType:
    found = _dtypes.from_framework(dtype)
    return OPAQUE if found is None else found


def is_recording() -> bool:
    """Whether operations are being traced, so that a copy made behind torch's back would become a constant."""
    return bool(count_modes() or (_count_function_modes() and _count_early_modes())) or _is_jit_tracing()


def tensors_in(value: Any) -> list[Any]:
    """Of an operator's argument or result, which may be a list."""
    if isinstance(value, list | tuple):
        return [x for item in value for x in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def is_differentiated(x: Any) -> bool:
    return (x.requires_grad and torch.is_grad_enabled()) or is_dual(x)


def is_dual(x: Any) -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0 and forward_ad.unpack_dual(x).tangent is not None


class outside_transforms:
    """A block hidden from torch.func and torch.export, under which even detaching gives a wrapper with no memory."""

    def __enter__(self) -> None:
        self._guards = [guard() for guard in _GUARDS]
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *exception: object) -> None:
        while self._guards:
            self._guards.pop().__exit__(None, None, None)


# torch's first use of NumPy imports it inside a C++ static's initialiser. Two threads doing that at once deadlock.
with outside_transforms(), contextlib.suppress(RuntimeError):
    torch.from_numpy(np.empty(0))


@contextlib.contextmanager
def outside_jit() -> Iterator[None]:
    """Hide what is done inside from torch.jit.trace."""
    if not torch.jit.is_tracing():
        yield
        return
    if not hasattr(torch._C, "_get_tracing_state") or not hasattr(torch._C, "_set_tracing_state"):
        raise UnsupportedArrayError("this torch cannot pause torch.jit.trace for an upload. Convert before tracing.")
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)


def snapshot(x: Any) -> Any:
    """A tensor of our own over the same storage, which another thread's ``x.data = ...`` leaves alone."""
    if not count_modes():
        return x.data
    with outside_transforms():
        return x.data


def to_view(x: Any) -> NDArray:
    """Tensor.numpy() locks the storage against resizing, which is what keeps the view valid."""
    if not count_modes():  # under a fake mode, torch 2.3 does not refuse: it gives uninitialised memory
        try:
            return _export(x)
        except (RuntimeError, TypeError):
            pass
    with outside_transforms():
        return _export(x)


def _export(x: Any) -> NDArray:
    x = x.detach() if x.requires_grad else x
    if x.dtype in _EXTENDED:
        return _numpy(x.view(_BITS[x.element_size()])).view(numpy_dtype(x.dtype))
    return _numpy(x)


def from_view(view: NDArray) -> Any:
    view = _memory.tidy(view, unlock=True)
    name = _dtypes.name_of(view.dtype)
    if name in _dtypes.EXTENDED:
        return torch.from_numpy(_memory.as_bits(view)).view(DTYPES[name])
    # By name, because torch knows only one of the two C types that NumPy calls uint64.
    return torch.from_numpy(view.view(name) if name == "uint64" else view)


def from_tidy_view(view: NDArray) -> Any:
    """For NumPy's own dtypes, where a read-only view goes quickest by DLPack."""
    if _memory.is_writable(view):
        return torch.from_numpy(view)
    if count_modes() or not _takes_read_only():  # a fake mode must see a constant being made
        return from_view(view)
    return torch.from_dlpack(view.__dlpack__(max_version=(1, 0)))


@functools.cache
def _takes_read_only() -> bool:
    try:
        return torch.from_dlpack(np.frombuffer(b"a", np.uint8).__dlpack__(max_version=(1, 0))).item() == ord("a")
    except Exception:
        return False


def copy_as(x: Any, dtype: str, order: str, device: Any) -> Any:
    """A copy by torch's own operations, which a compiler can trace. A dtype that we have no name for stays."""
    if order == "F":
        axes = tuple(range(x.ndim))[::-1]
        copy = copy_as(x.permute(axes), dtype, "C", device).permute(axes)
        return copy if type(x) in (type(copy), torch.nn.Parameter) else _in_class_of(x, copy)
    if x.dtype.is_complex and dtype in DTYPES and not dtype.startswith(("complex", "bool")):
        x = x.real
    layout = torch.contiguous_format if order == "C" else torch.preserve_format
    return x.to(device, DTYPES.get(dtype, x.dtype), copy=True, memory_format=layout)


def _in_class_of(x: Any, values: Any) -> Any:
    """Some subclasses survive `to`, and not `permute`."""
    result = x.to(values.device, values.dtype, copy=True)
    result.data = values.data
    return result


@functools.cache
def exchange() -> Exchange | None:
    """The C exchange API, if this torch has it and a trial through it gives the right tensor."""
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    sample = np.arange(6, dtype=np.float32).reshape(2, 3).T
    try:
        with outside_transforms():
            api = accelerator and accelerator.try_exchange(capsule, sample)
    except Exception:
        return None
    if not api:
        return None
    return Exchange(
        api=api,
        storage=_member("untyped_storage"),
        start=_member("data_ptr", torch._C.StorageBase),
        nbytes=_member("nbytes", torch._C.StorageBase),
        resizable=_member("resizable", torch._C.StorageBase),
        is_negated=_member("is_neg"),
        is_conjugated=_member("is_conj"),
        lock=_numpy,
        lock_detached=functools.partial(_numpy, force=True),
        lock_extended=_export,
    )


def _read(x: Any) -> FastRead | None:
    """The exchange API gives a dtype that torch packs, such as uint4, as plain bytes."""
    return FastRead("autograd" if x.requires_grad else "writable", x) if x.dtype in _KNOWN else None


def _read_subclass(x: Any) -> FastRead | None:
    """Each call on a subclass would go through its __torch_function__, at many times the cost."""
    with _skip_subclass():
        return FastRead("autograd" if x.requires_grad else "writable", x.data) if x.dtype in _KNOWN else None


def fast_reader(kind: Any) -> FastReader | None:
    if exchange() is None:
        return None
    if kind in (torch.Tensor, torch.nn.Parameter):
        return checked(_read, [(_member("requires_grad"), {False}), (_member("dtype"), _KNOWN)], "writable")
    hooks = ("__torch_function__", "__torch_dispatch__", "is_cpu")
    plain = all(
        any(_member(name, kind) is _member(name, base) for base in (torch.Tensor, torch.nn.Parameter)) for name in hooks
    )
    return _read_subclass if plain else None
