"""Finding, on the CPU, the calls that would make the host wait on a GPU.

A dispatch mode, in _follower.py, sees the operators. Moves and reads call none on the CPU, so they are wrapped here.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..._core._hooks import Observe, Wait
from ..._core._patching import Impersonator, replaced
from . import _devices, _residence, _spelling
from ._follower import Follower
from ._residence import on_device
from ._tensors import tensors_in

_READS = {
    **{name: name.strip("_") for name in "item tolist numpy __float__ __int__ __bool__ __index__ __complex__".split()},
    **{"__array__": "np.asarray", "__repr__": "print", "__format__": "format", "__reduce_ex__": "pickle"},
}
_Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]

_lock = threading.RLock()
_patches = contextlib.ExitStack()
_modes: dict[int, int] = {}  # how many watches predict in each thread
_wanted_scalers: weakref.WeakSet[Any] = weakref.WeakSet()  # GradScalers that are off only because there is no GPU
observe: Observe  # set while there is a prediction


def is_active() -> bool:
    return bool(_modes)


@functools.cache
def _has_cuda() -> bool:
    """By a count, which does not start CUDA."""
    return torch.cuda.device_count() > 0


def _would_wait(x: Any) -> bool:
    return bool(_modes) and on_device(x) and not torch.nn.parameter.is_lazy(x) and x.is_cpu


def _reader(op: str, original: Callable[..., Any]) -> Callable[..., Any]:
    def read(x: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _would_wait(x) or not x.numel():
            return original(x, *args, **kwargs)
        return observe(Wait(op, x), lambda: original(x, *args, **kwargs))

    return read


def _names_cuda(where: Any) -> bool:
    return isinstance(where, str | torch.device) and str(where).startswith("cuda")


def _without_cuda(original: Callable[..., Any]) -> Callable[..., Any]:
    """`Tensor.to` or `Module.to`, which takes CUDA to mean the CPU."""

    def to(x: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _modes and args and _names_cuda(args[0]):
            args = ("cpu", *args[1:])
        if _modes and _names_cuda(kwargs.get("device")):
            kwargs["device"] = "cpu"
        return original(x, *args, **kwargs)

    return to


def _cuda_on_cpu(original: Callable[..., Any]) -> Callable[..., Any]:
    def cuda(
        x: Any, /, device: Any = None, non_blocking: bool = False, memory_format: Any = torch.preserve_format
    ) -> Any:
        if _modes and x.is_cpu:
            return torch._C.TensorBase.to(x, memory_format=memory_format)
        return original(x, device, non_blocking, memory_format=memory_format)

    return cuda


def _pin_on_cpu(original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, /, *args, **kwargs: x.clone() if _modes else original(x, *args, **kwargs)


def _destination(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool | None:
    """Whether a move goes to the device. None if it names no place, or a real device."""
    if method in ("cpu", "cuda"):
        return False if method == "cpu" else None if _has_cuda() else True
    if method == "type":
        return False if args and not isinstance(args[0], torch.dtype) and _spelling.names_host_type() else None
    where, _ = _devices.read_move(args, kwargs)
    if isinstance(where, torch.Tensor):
        return on_device(where) if where.is_cpu else None
    if _names_cuda(where):
        return None if _has_cuda() else True
    if not _devices.is_cpu(where):
        return None
    return not _spelling.names_host()


def _move(op: str, x: Any, uploads: bool | None, blocks: bool, call: Callable[[], Any]) -> Any:
    """Run a call that gives the values of the tensor `x` on the device, on the host, or for None where they are."""
    if uploads is None or uploads == on_device(x):
        return call()
    result = observe(Wait(op, x, "upload" if uploads else "values"), call) if blocks and x.numel() else call()
    if result is x:
        return _residence.moved(x, uploads)
    _residence.mark(result, uploads)
    return result


def _is_followed(x: Any) -> bool:
    return bool(_modes) and isinstance(x, torch.Tensor) and not torch.nn.parameter.is_lazy(x) and x.is_cpu


def _tensor_mover(method: str, original: Callable[..., Any]) -> Callable[..., Any]:
    def move(x: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _is_followed(x):
            return original(x, *args, **kwargs)
        _, blocks = _devices.read_move(args, kwargs)
        return _move(method, x, _destination(method, args, kwargs), blocks, lambda: original(x, *args, **kwargs))

    return move


def _converter(original: Callable[..., Any]) -> Callable[..., Any]:
    """`as_tensor` or `asarray`, which on the CPU hand a tensor back without calling an operator."""

    def convert(*args: Any, **kwargs: Any) -> Any:
        if not (args and _is_followed(args[0]) and _devices.is_cpu(kwargs.get("device"))):
            return original(*args, **kwargs)
        uploads = not _spelling.names_host()
        return _move("upload" if uploads else "download", args[0], uploads, True, lambda: original(*args, **kwargs))

    return convert


def _maker(original: Callable[..., Any]) -> Callable[..., Any]:
    """`new_tensor` or `new`, which put their data where the tensor is that they are called on."""

    def make(x: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(x, *args, **kwargs)
        if not _is_followed(x) or not result.is_cpu or kwargs.get("device") is not None:
            return result
        data = args[0] if args else kwargs.get("data")
        is_size = original.__name__ == "new" and isinstance(data, int | torch.Size)
        if result.numel() and not is_size and on_device(x) != on_device(data):
            observe(Wait("upload", result, "upload") if on_device(x) else Wait("download", result), lambda: None)
        _residence.mark(result, on_device(x))
        return result

    return make


def _as_subclass(original: Callable[..., Any]) -> Callable[..., Any]:
    """Each result of a subclass's operators is made by this call, which hides from modes."""

    def as_subclass(x: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(x, *args, **kwargs)
        if _modes:
            _residence.mark(result, on_device(x))
        return result

    return as_subclass


def _detach_in_place(original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x: x if _residence.detach_view(x) else original(x)


def _module_mover(method: str, original: Callable[..., Any]) -> Callable[..., Any]:
    def move(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        uploads = _destination(method, args, kwargs) if _modes else None
        if uploads is None:
            return original(module, *args, **kwargs)
        leaving = None if uploads else next(filter(_would_wait, module.parameters()), None)
        if leaving is not None:
            observe(Wait(method, leaving), lambda: None)
        # With the marks already where they will be, moving each tensor is no event.
        _residence.mark_modules(module.modules(), uploads or method != "cpu")
        result = original(module, *args, **kwargs)
        _residence.mark_modules(module.modules(), uploads)
        return result

    return move


def _one_hot(original: Callable[..., Any]) -> Callable[..., Any]:
    """Only on the CPU does it read the classes to check them."""

    def one_hot(input: Any, num_classes: int = -1) -> Any:
        if not _would_wait(input):
            return original(input, num_classes)
        if num_classes == -1:
            return observe(Wait("one_hot", input, "shape"), lambda: original(input, num_classes))
        with _disable_current_modes():
            result = original(input, num_classes)
        _residence.mark(result, True)
        return result

    return one_hot


def _gradient_maker(original: Callable[..., Any]) -> Callable[..., Any]:
    """`backward` and `grad` accept a host gradient with no axes for a result on the device, and upload it."""

    def make_grads(outputs: Any, gradients: Any, /, *args: Any, **kwargs: Any) -> Any:
        for y, gradient in zip(outputs, gradients, strict=False):
            if _would_wait(y) and _is_followed(gradient) and not gradient.ndim and _residence.is_on_host(gradient):
                observe(Wait("upload", gradient, "upload"), lambda: None)
        return original(outputs, gradients, *args, **kwargs)

    return make_grads


def _scaler_maker(original: Callable[..., Any]) -> Callable[..., Any]:
    def __init__(scaler: Any, /, *args: Any, **kwargs: Any) -> None:
        original(scaler, *args, **kwargs)
        is_wanted = inspect.signature(original).bind(scaler, *args, **kwargs).arguments.get("enabled", True)
        if is_wanted and not scaler.is_enabled():
            _wanted_scalers.add(scaler)

    return __init__


def _scaler_step(original: Callable[..., Any]) -> Callable[..., Any]:
    """With a GPU, it reads whether a gradient overflowed, unless the optimizer is fused and can skip its own step."""

    def step(scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if _modes and scaler in _wanted_scalers and not getattr(optimizer, "_step_supports_amp_scaling", False):
            observe(Wait("item", torch.zeros(())), lambda: None)
        return original(scaler, optimizer, *args, **kwargs)

    return step


def _unfollowed(original: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with _disable_current_modes():
            return original(*args, **kwargs)

    return call


def _cond(original: Callable[..., Any]) -> Callable[..., Any]:
    """It relies on the compiler, which a mode turns off, to trace its branches. It reads its predicate."""

    def cond(pred: Any, *args: Any, **kwargs: Any) -> Any:
        def call() -> Any:
            with _disable_current_modes(), _stance("default"):
                return original(pred, *args, **kwargs)

        if not _modes or torch.compiler.is_compiling():
            return original(pred, *args, **kwargs)
        is_on_device = any(map(on_device, tensors_in([pred, *args, *kwargs.values()])))
        result = observe(Wait("cond", pred, "check"), call) if _would_wait(pred) else call()
        for x in tensors_in(result):
            _residence.mark(x, is_on_device)
        return result

    return cond


def _stance(name: str) -> contextlib.AbstractContextManager[Any]:
    return torch.compiler.set_stance(name) if hasattr(torch.compiler, "set_stance") else contextlib.nullcontext()


def _mark_buffer(module: Any, name: str, buffer: Any) -> None:
    if buffer is not None:
        _residence.mark(buffer, True)


def _wrap(owner: Any, name: str, make: _Wrap) -> None:
    original = getattr(owner, name)
    wrapper: Any = functools.wraps(original)(make(original))
    if owner is torch.Tensor or inspect.isbuiltin(original):
        wrapper = Impersonator(original, wrapper)
    if inspect.isbuiltin(original):  # TorchScript knows these by their address
        builtins = torch.jit._builtins._get_builtin_table()
        builtins[id(wrapper)] = f"aten::{name}"
        _patches.callback(builtins.pop, id(wrapper), None)
    _patches.enter_context(replaced(owner, name, wrapper))


def _patch() -> None:
    if not _has_cuda():
        _wrap(torch.Tensor, "cuda", _cuda_on_cpu)
        _wrap(torch.Tensor, "pin_memory", _pin_on_cpu)
        _wrap(torch.Tensor, "to", _without_cuda)
        _wrap(torch.nn.Module, "to", _without_cuda)
        _wrap(torch.amp.GradScaler, "__init__", _scaler_maker)
        _wrap(torch.amp.GradScaler, "step", _scaler_step)
    for name, op in _READS.items():
        _wrap(torch.Tensor, name, functools.partial(_reader, op))
    for name in ("to", "cpu", "cuda", "type", "type_as"):
        _wrap(torch.Tensor, name, functools.partial(_tensor_mover, name))
    for name in ("to", "cpu", "cuda"):
        _wrap(torch.nn.Module, name, functools.partial(_module_mover, name))
    for name in ("as_tensor", "asarray"):
        _wrap(torch, name, _converter)
    for name in ("new_tensor", "new"):
        _wrap(torch.Tensor, name, _maker)
    _wrap(torch.Tensor, "as_subclass", _as_subclass)
    _wrap(torch.Tensor, "detach_", _detach_in_place)
    _wrap(torch.nn.functional, "one_hot", _one_hot)
    _wrap(torch, "cond", _cond)
    if hasattr(torch.autograd, "_make_grads"):
        _wrap(torch.autograd, "_make_grads", _gradient_maker)
    _wrap(torch.jit, "trace", _unfollowed)  # its tracer fails under any mode
    _patches.enter_context(torch.nn.modules.module.register_module_buffer_registration_hook(_mark_buffer))
    # A mode makes compiled code run eagerly anyway, which fullgraph=True would refuse.
    _patches.enter_context(_stance("force_eager"))
    _patches.callback(_residence.forget)
    _residence.mark_existing_modules()


@contextlib.contextmanager
def predicting(listener: Observe) -> Iterator[None]:
    global observe
    thread = threading.get_ident()
    with _lock:
        if not _modes:
            observe = listener
            _patch()
        depth = _modes[thread] = _modes.get(thread, 0) + 1
    try:
        with Follower(listener) if depth == 1 else contextlib.nullcontext():
            yield
    finally:
        with _lock:
            _modes[thread] -= 1
            if not _modes[thread]:
                del _modes[thread]
            if not _modes:
                _patches.close()
