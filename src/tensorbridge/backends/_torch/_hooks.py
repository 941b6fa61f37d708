"""What torch does for each feature."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..._core import _dlpack, _dtypes, _feature_hooks
from ..._core._devices import Device
from ..._core._dtypes import DType
from ..._core._feature_hooks import Arrivals
from ..._core._hooks import Observe
from ..._core._imports import load
from . import _devices, _function, _spelling, _tensors

_LITERALS: dict[Any, Mapping[str, str]] = {
    torch.float32: _tensors.NARROWING,
    torch.float16: {"float64": "float16", "complex128": "complex64"},
    torch.bfloat16: {"float64": "bfloat16", "complex128": "complex64"},
}
# torch lacks kernels to scatter these, and so moves their bits as signed integers.
_NOT_SCATTERED = {
    dtype: getattr(torch, f"int{8 * dtype.itemsize}")
    for name, dtype in _tensors.DTYPES.items()
    if name in ("uint16", "uint32", "uint64", *_dtypes.FLOAT8)
}
_SIZES = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}


def is_predicting() -> bool:
    prediction = sys.modules.get(f"{__package__}._prediction")
    return hasattr(prediction, "predicting") and prediction.is_active()  # type: ignore[union-attr]


class Tape(_feature_hooks.Tape):
    is_symbolic = staticmethod(_function.is_symbolic)  # type: ignore[assignment]
    is_differentiated = staticmethod(_tensors.is_differentiated)  # type: ignore[assignment]
    _detach = staticmethod(_function.stop_gradient)  # type: ignore[assignment]

    def forward_rules(self) -> contextlib.AbstractContextManager[None]:
        return load("._autodiff", __package__).forward_rules()


class Constructors(_feature_hooks.Constructors):
    def stack(self, items: Any, like: Any) -> Any:
        if isinstance(items, list):
            return torch.stack([self.stack(item, like) for item in items])
        if isinstance(items, torch.Tensor):
            return items
        dtype = torch.result_type(like, items) if isinstance(items, int | float | complex) else None
        return torch.as_tensor(items, dtype=dtype, device=like.device)

    def literal_dtypes(self) -> Mapping[str, str]:
        return _LITERALS.get(torch.get_default_dtype(), {})

    def own_dtype(self, dtype: DType) -> Any:
        return _tensors.DTYPES[_dtypes.name_of(dtype)]

    def size_converter(self, kind: type) -> Callable[[Any], Any] | None:
        return (lambda x: torch.scalar_tensor(x, dtype=_SIZES[kind])) if kind in _SIZES else None


class Streams(_feature_hooks.Streams):
    current_gpu = staticmethod(getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device))
    is_idle = staticmethod(_devices.is_idle)  # type: ignore[assignment]
    drain = staticmethod(_devices.drain)  # type: ignore[assignment]

    def from_cuda_interface(self, owner: object, interface: dict[str, Any]) -> Any:
        # torch refuses the read-only flag and may ignore the stream, so both are handled here.
        plain = {**interface, "data": (interface["data"][0], False), "stream": None}
        wrapped = torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=plain, owner=owner))
        stream = interface.get("stream")
        if stream is not None:
            default = stream in (_dlpack.LEGACY_STREAM, _dlpack.PER_THREAD_STREAM)
            where = wrapped.device
            producer = torch.cuda.default_stream(where) if default else torch.cuda.ExternalStream(stream, where)
            torch.cuda.current_stream(where).wait_stream(producer)
        return wrapped


class Background(_feature_hooks.Background):
    def start_downloads(self, arrays: Sequence[Any]) -> Arrivals:
        return _devices.start_downloads(arrays)

    start_fetch = start_downloads

    def settings(self, device: Device | None) -> contextlib.AbstractContextManager[Any]:
        return _devices.for_background()

    side_stream = staticmethod(_devices.on_side_stream)  # type: ignore[assignment]

    def claim(self, x: Any, device: Device) -> Any:
        if _devices.is_in_own_allocator(x):
            x.record_stream(torch.cuda.current_stream(device.number))
            return x
        if type(x) is torch.Tensor and not x.requires_grad:
            info = self.backend.describe(x)
            if not (info.obstacle or info.refusal):
                return None
        # DLPack would lose its class or its meaning. The copy is torch's own, and the lease covers its making.
        lease = load("..._cuda._leases", __package__).Lease(x, self.backend, device)
        copy = x.clone()
        del lease
        return copy


class Storage(_feature_hooks.Storage):
    def assign_at(self, x: Any, index: Any, value: Any) -> None:
        if isinstance(index, tuple):
            self.backend.assign(x[index], value)
        else:
            with torch.inference_mode(x.is_inference()), torch.no_grad():
                if x.dtype in _NOT_SCATTERED:
                    x, value = (each.view(_NOT_SCATTERED[x.dtype]) for each in (x, value))
                x[index] = value

    def note_written(self, x: Any) -> None:
        # Autograd then notices if the tensor was saved for a backward pass.
        if not x.is_inference():
            torch.autograd.graph.increment_version(x)


class Watching(_feature_hooks.Watching):
    def operators(self, observe: Observe, note_device: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
        return load("._operators", __package__).watching(observe, note_device)

    def predict(self, observe: Observe) -> contextlib.AbstractContextManager[None]:
        return load("._prediction", __package__).predicting(observe)

    def placer(self, op: str, to: Any, given: Mapping[str, Any]) -> _feature_hooks.Placer:
        to_device = None
        if given.get("device") is not None:  # only now can the call's spelling be read
            to_device = not _spelling.names_host()
        elif isinstance(to, torch.Tensor):
            to_device = load("._residence", __package__).on_device(to)

        def place(sources: Sequence[Any], results: list[Any]) -> list[Any]:
            if not is_predicting():
                return results
            observe, is_meant = load("._prediction", __package__).observe, given.get("sync") == "allow"
            return load("._own_calls", __package__).place(observe, op, to_device, is_meant, sources, results)

        return place

    def is_predicted_on_device(self, x: Any) -> bool:
        return is_predicting() and load("._residence", __package__).on_device(x) and x.is_cpu
