"""PyTorch."""

from __future__ import annotations

import functools
import inspect
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from .. import _dlpack, _dtypes, _layout, _memory
from .._devices import CPU, Device
from .._dtypes import DType, NDArray
from .._errors import BridgeError, UnsupportedDtypeError
from .._native import accelerator
from ._hooks import Adopter, Autodiff, Blocker, Exchange, Guard, Reader, TreeNode
from ._protocol import ArrayInfo, Backend, Capabilities, refusal

_DTYPES = {name: getattr(torch, name) for name in _dtypes.NUMERIC if hasattr(torch, name)}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_ORDINARY = frozenset(_dtypes.STANDARD) - {"uint64"}
_BITS = {1: torch.int8, 2: torch.int16}
_LAZY_CHUNK_BYTES = 1 << 18
_HIGH_ADDRESS = 1 << 40
_CAPABILITIES = Capabilities(
    "torch",
    dtypes=frozenset(_DTYPES),
    layout="forward",
    # ROCm builds also call their devices "cuda", but number streams differently.
    dlpack_devices=frozenset() if torch.version.hip else frozenset({"cuda"}),
    orders_streams=True,
    downloads_in_place=True,
)


def _member(name: str, kind: type = torch._C.TensorBase) -> Any:
    """The C implementation, which `watch` never wraps."""
    return inspect.getattr_static(kind, name)


_numpy = _member("numpy")


def _to_view(x: Any) -> NDArray:
    """Tensor.numpy() locks the storage against resizing, which is what keeps the view valid."""
    x = x.detach()
    name = _NAMES[x.dtype]
    if name in _dtypes.EXTENDED:
        return _numpy(x.view(_BITS[x.element_size()])).view(_dtypes.from_name(name))
    return _numpy(x)


def _from_view(view: NDArray) -> Any:
    view = _memory.tidy(view, unlock=True)
    name = _dtypes.name_of(view.dtype)
    if name in _dtypes.EXTENDED:
        return torch.from_numpy(_memory.as_bits(view)).view(_DTYPES[name])
    # By name, because torch knows only one of the two C types that NumPy calls uint64.
    return torch.from_numpy(view.view(name) if name == "uint64" else view)


def _from_ordinary(view: NDArray) -> Any:
    if 1 in view.shape:
        return _from_view(view)
    if view.flags.num & _memory.WRITEABLE:
        return torch.from_numpy(view)
    return torch.from_dlpack(view.__dlpack__(max_version=(1, 0))) if _takes_read_only() else _from_view(view)


@functools.cache
def _takes_read_only() -> bool:
    """Whether NumPy can export read-only memory in a capsule that torch can import."""
    try:
        return torch.from_dlpack(np.frombuffer(b"a", np.uint8).__dlpack__(max_version=(1, 0))).item() == ord("a")
    except Exception:
        return False


def _why_no_memory(x: Any) -> BridgeError | None:
    kind = type(x)
    if x.is_nested:
        return refusal("a nested (ragged) torch tensor", "Pad it with x.to_padded_tensor(value)")
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        if kind.__name__ == "MaskedTensor":
            return refusal("a masked torch tensor", "Fill it with x.to_tensor(value)")
        return refusal(f"the torch wrapper subclass {kind.__name__}", "Unwrap it to a plain tensor")
    if x.layout != torch.strided:
        layout = "an mkldnn" if x.is_mkldnn else "a sparse"
        return refusal(f"{layout} torch tensor", "Call x.to_dense() first")
    if x.is_quantized:
        return refusal("a quantized torch tensor", "Call x.dequantize() or x.int_repr() first")
    if x.is_meta:
        return refusal("a meta torch tensor", "Load or create it on a real device")
    if x.dtype not in _NAMES:
        return UnsupportedDtypeError(f"{x.dtype} has no NumPy dtype. Cast the tensor with x.to(dtype) first.")
    if x.ndim > _memory.MAX_DIMS:
        return refusal(f"a tensor with more than {_memory.MAX_DIMS} axes", "Reshape it first")
    return None


def _address(x: Any) -> int | None:
    """None for the wrappers that torch.func and functionalization pass around."""
    try:
        return None if torch._is_functional_tensor(x) else x.data_ptr()
    except RuntimeError:
        return None


def _lazy_flag(x: Any) -> str | None:
    if x.is_neg() or x.is_conj():
        return f"its {'negation' if x.is_neg() else 'conjugation'} is lazy, and not yet in memory"
    return "its zeros are implicit, and not in memory" if x._is_zerotensor() else None


def _is_freed(x: Any) -> bool:
    """Sharded training shrinks a tensor's storage to nothing and keeps its shape."""
    last = x.storage_offset() + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    return bool(x.numel()) and x.untyped_storage().nbytes() < (last + 1) * x.element_size()


def _torch_device(device: Device) -> Any:
    return torch.device("cpu") if device.is_host else torch.device(device.kind, device.number)


@functools.cache
def _exchange() -> Exchange | None:
    """The C exchange API, if this torch has it and a trial through it gives the right tensor."""
    api = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    sample = np.arange(6, dtype=np.float32).reshape(2, 3).T
    try:
        if accelerator is None or not accelerator.exchange_works(api, sample):
            return None
    except Exception:
        return None
    return Exchange(
        api,
        guards=((_member("is_neg"), False),),
        complex_guards=((_member("is_conj"), False),),
        offset=_member("storage_offset"),
        storage=_member("untyped_storage"),
        movable=_member("resizable", torch._C.StorageBase),
    )


def _has_memory(x: Any) -> bool:
    offset = x.storage_offset()
    return x.data_ptr() != (offset and offset * x.element_size())


def _read_ordinary(x: Any) -> NDArray | None:
    """The commonest case in one call. No freed storage leaves so high an address."""
    return _numpy(x) if x.is_cpu and not x.requires_grad and x.data_ptr() > _HIGH_ADDRESS else None


def _fits_all(x: Any) -> bool:
    return x.is_contiguous() and not x.data_ptr() % _memory.ALIGNMENT


def _moves_to_host(x: Any, *args: Any, **kwargs: Any) -> bool:
    """For Tensor.to: whether this call blocks to bring `x` to the host."""
    if kwargs.get("non_blocking") or any(value is True for value in args[1:3]):
        return False
    where = kwargs.get("device", kwargs.get("other", args[0] if args else None))
    where = where.device if isinstance(where, torch.Tensor) else where
    return isinstance(where, str | torch.device) and str(where).startswith("cpu")


class TorchBackend(Backend):
    name = "torch"

    def owns(self, x: object) -> bool:
        return isinstance(x, torch.Tensor)

    def capabilities(self) -> Capabilities:
        return _CAPABILITIES

    def describe(self, x: Any) -> ArrayInfo:
        if torch.nn.parameter.is_lazy(x):
            problem = refusal("an uninitialized torch parameter", "Run the lazy module once first")
            return ArrayInfo(self.name, (), np.dtype("V1"), refusal=problem)
        dtype = _dtypes.from_framework(x.dtype) or np.dtype("V1")
        shape = () if x.is_nested else tuple(x.shape)
        device = self.parse_device(x.device) or CPU
        access: Any = "autograd" if x.requires_grad else "writable"
        known = functools.partial(ArrayInfo, self.name, shape, dtype, device=device, access=access)
        why = _why_no_memory(x)
        if why is not None:
            return known(refusal=why)
        address = _address(x)
        if address is None:
            return known(refusal=refusal("a traced torch tensor", "Convert outside torch.func"), traced=True)
        obstacle = _lazy_flag(x)
        if not x._is_zerotensor() and _is_freed(x):
            return known(refusal=refusal("a torch tensor whose storage was freed", "Gather it first"))
        strides = tuple(step * dtype.itemsize for step in x.stride())
        return known(strides=strides, address=address, ready=self.is_ready(x), obstacle=obstacle)

    def export(self, x: Any) -> NDArray:
        return _to_view(x)

    def adopt(self, view: NDArray, device: Device) -> Any:
        return _from_view(view)

    def is_ready(self, x: Any) -> bool | None:
        if self._on_host(x):
            return True
        return torch.cuda.current_stream(x.device).query() if x.device.type == "cuda" else None

    def wait(self, x: Any) -> None:
        kind = x.device.type
        if kind == "cuda":
            torch.cuda.current_stream(x.device).synchronize()
        elif kind not in ("cpu", "meta") and hasattr(torch, kind):
            getattr(torch, kind).synchronize()

    def assign(self, x: Any, value: Any) -> None:
        with torch.inference_mode(x.is_inference()):
            x.copy_(value)

    def device_of(self, x: Any) -> Device | None:
        return None if x.is_meta else self.parse_device(x.device)

    def parse_device(self, device: Any) -> Device | None:
        if not isinstance(device, torch.device):
            return None
        return CPU if device.type == "cpu" else Device(device.type, device.index)

    def resolve_device(self, device: Device | None) -> Device:
        if device is None or device.is_host:
            return CPU
        runtime = getattr(torch, device.kind, None)
        count = runtime.device_count() if hasattr(runtime, "device_count") and runtime.is_available() else 0  # type: ignore[union-attr]
        if (device.number or 0) >= count or device.spread > 1:
            raise self._no_such_device(device, ["cpu", *(f"{device.kind}:{n}" for n in range(count))])
        if device.number is None:
            return Device(device.kind, getattr(runtime, "current_device", int)())
        return Device(device.kind, device.number)

    def transform(self, x: Any, dtype: DType, order: str, device: Device) -> Any:
        if order == "F":
            axes = tuple(reversed(range(x.ndim)))
            return self.transform(x.permute(axes), dtype, "C", device).permute(axes)
        if x.is_complex() and dtype.kind not in "cb":
            x = x.real
        layout = torch.contiguous_format if order == "C" else torch.preserve_format
        return x.to(_torch_device(device), _DTYPES[_dtypes.name_of(dtype)], copy=True, memory_format=layout)

    def upload(self, view: NDArray, device: Device) -> Any:
        host = _from_view(view)
        # CUDA has read pageable memory by the time it returns, but reads pinned memory later.
        return host.to(_torch_device(device), non_blocking=device.kind == "cuda" and not host.is_pinned())

    def download(self, x: Any, out: NDArray) -> None:
        _from_view(out).copy_(x.detach())

    def consumer_stream(self, device: Device) -> int | None:
        return torch.cuda.current_stream(_torch_device(device)).cuda_stream or _dlpack.LEGACY_STREAM

    def export_dlpack(self, x: Any, stream: int | None) -> object:
        # torch refuses the per-thread stream, which CUDA orders behind the legacy one anyway.
        stream = _dlpack.LEGACY_STREAM if stream == _dlpack.PER_THREAD_STREAM else stream
        with torch.cuda.device(x.device):
            # The detached tensor holds the storage even if `x` is later pointed elsewhere.
            return x.detach().__dlpack__(stream=-1 if stream is None else stream)

    def adopt_dlpack(self, capsule: object, device: Device) -> Any:
        return torch.from_dlpack(capsule)

    def _from_cuda_interface(self, x: Any, interface: dict[str, Any]) -> Any:
        # torch refuses the read-only flag and may ignore the stream, so both are handled here.
        plain = {**interface, "data": (interface["data"][0], False), "stream": None}
        wrapped = torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=plain, owner=x))
        stream = interface.get("stream")
        if stream is not None:
            default = stream in (_dlpack.LEGACY_STREAM, _dlpack.PER_THREAD_STREAM)
            where = wrapped.device
            producer = torch.cuda.default_stream(where) if default else torch.cuda.ExternalStream(stream, where)
            torch.cuda.current_stream(where).wait_stream(producer)
        return wrapped

    def _on_host(self, x: Any) -> bool:
        return x.is_cpu or x.is_meta

    def _pieces(self, x: Any, info: ArrayInfo) -> Iterator[tuple[Any, NDArray]]:
        if info.obstacle is None:
            yield (
                ...,
                _memory.view_at(x.data_ptr(), info.shape, info.strides, info.dtype, x.untyped_storage()),
            )
            return
        for index in _layout.blocks(info.shape, max(1, _LAZY_CHUNK_BYTES // info.dtype.itemsize)):
            part = x.detach()[index]
            yield index, _to_view(torch.empty(part.shape, dtype=x.dtype, device="cpu").copy_(part))

    def _note_written(self, x: Any) -> None:
        # Autograd then notices if the tensor was saved for a backward pass.
        if not x.is_inference():
            torch.autograd.graph.increment_version(x)

    def _start_fetch(self, arrays: Sequence[Any]) -> Callable[[], list[NDArray]]:
        snapshots = [x.detach().clone(memory_format=torch.contiguous_format) for x in arrays]
        events = []
        for device in {x.device for x in snapshots if x.device.type == "cuda"}:
            side = _side_stream(device)
            side.wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(side):
                for n, snapshot in enumerate(snapshots):
                    if snapshot.device == device:
                        snapshot.record_stream(side)
                        pinned = torch.empty(snapshot.shape, dtype=snapshot.dtype, device="cpu", pin_memory=True)
                        snapshots[n] = pinned.copy_(snapshot, non_blocking=True)
            events.append(side.record_event())

        def finish() -> list[NDArray]:
            for event in events:
                event.synchronize()
            # Copied out, so that results the caller keeps do not hold scarce pinned memory.
            return [_to_view(snapshot.cpu()).copy() for snapshot in snapshots]

        return finish

    def _readers(self, kind: type) -> tuple[Reader, ...]:
        if kind not in (torch.Tensor, torch.nn.Parameter):
            return ()
        exchange = _exchange()
        plain = ((_member("requires_grad"), False),)
        needs_grad = ((_member("requires_grad"), True),)
        if exchange is not None:
            return (
                Reader("exchange", _to_view, plain, exchange._replace(standard_export=_numpy)),
                Reader("exchange", _to_view, needs_grad, exchange),
            )
        ordinary = Reader("call", _read_ordinary, complete=True, fits_all=_fits_all)
        if accelerator is not None:  # it tries every reader, and not only those that have shared before
            return (ordinary,)
        on_host = ((_member("is_cpu"), True), (_has_memory, True))
        return (
            ordinary,
            *(Reader("call", _to_view, guards + on_host, fits_all=_fits_all) for guards in (plain, needs_grad)),
        )

    def _adopter(self, dtype: DType, device: Device, row_major: bool) -> Adopter:
        exchange = _exchange()
        if exchange is not None:
            return Adopter("exchange", _from_view, exchange.api)
        return Adopter("call", _from_ordinary if _dtypes.name_of(dtype) in _ORDINARY else _from_view)

    def _example_guards(self, example: Any) -> tuple[Guard, ...] | None:
        plain = type(example) in (torch.Tensor, torch.nn.Parameter)
        return ((_member("is_cpu"), True),) if plain else None

    def _blockers(self) -> Sequence[Blocker]:
        names = "item numpy cpu __array__ __float__ __int__ __bool__ __index__ __complex__ __repr__ __format__"
        on_host = operator.attrgetter("is_cpu")  # an optimizer calls item() for each parameter in each step
        return [
            *(Blocker(torch.Tensor, name, harmless=on_host) for name in names.split()),
            Blocker(torch.Tensor, "tolist", copies=True),
            Blocker(torch.Tensor, "to", applies=_moves_to_host, harmless=on_host),
        ]

    def _tree_node(self, x: object) -> TreeNode | None:
        node = getattr(getattr(torch.utils, "_pytree", None), "SUPPORTED_NODES", {}).get(type(x))
        if node is None:
            return None
        children, context = node.flatten_fn(x)
        return range(len(children)), children, lambda new: node.unflatten_fn(new, context)

    def _is_differentiated(self, x: Any) -> bool:
        if x.requires_grad and torch.is_grad_enabled():
            return True
        return torch.autograd.forward_ad.unpack_dual(x).tangent is not None

    def _autodiff(self) -> Autodiff:
        from . import _torch_autodiff

        return _torch_autodiff

    def _fast_routes(self) -> dict[str, str | None]:
        reason = "it needs the accelerator and a torch that has DLPack's C exchange API"
        return {"C exchange API": None if _exchange() else reason}


@functools.cache
def _side_stream(device: Any) -> Any:
    return torch.cuda.Stream(device)


BACKEND = TorchBackend()
