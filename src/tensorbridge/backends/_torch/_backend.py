"""PyTorch."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.utils.dlpack

from ..._core import _dtypes, _layout, _memory
from ..._core._autodiff import Autodiff
from ..._core._devices import CPU, Device, no_such_device
from ..._core._dtypes import DType, NDArray
from ..._core._errors import BridgeError, UnsupportedDtypeError, unholdable
from ..._core._hooks import Blocker, FastReader, TreeNode, TypeTraits
from ..._core._imports import load
from ..._core._protocol import ArrayInfo, Backend, Capabilities, foreign_kind, refusal
from ..._core._sparse import SparseAdapter, sparse_refusal
from ..._native._records import Adopter
from . import _devices, _hooks, _shards, _tensors

_LAZY_CHUNK_BYTES = 1 << 18
_PLACEHOLDERS = ("FakeTensor", "FunctionalTensor")  # what torch.export runs a program on
_CAPABILITIES = Capabilities(
    "torch",
    dtypes=frozenset(_tensors.DTYPES),
    layout="forward",
    dlpack_devices=frozenset({"cuda"} if _devices.HAS_CUDA_DRIVER else ()),
    orders_streams=True,
    downloads_in_place=True,
    names_stream=_devices.HAS_CUDA_DRIVER,
    uploads="blocking",
    constant=True,
)
_WITHOUT_FLOAT64 = _CAPABILITIES._replace(
    dtypes=frozenset(_tensors.DTYPES) - set(_tensors.NARROWING),
    narrowing=_tensors.NARROWING,
    narrowing_remedy="Use a device that has float64",
)
_from_capsule = getattr(torch._C, "_from_dlpack", torch.from_dlpack)  # what the public call ends in


def _defines(kind: type, name: str) -> bool:
    return getattr(kind, name, None) is not getattr(torch.Tensor, name, None)


def _why_no_memory(x: Any) -> BridgeError | None:
    kind = type(x)
    if x.is_nested:
        return foreign_kind("a nested (ragged) torch tensor", "Pad it with x.to_padded_tensor(value)")
    if _shards.spans(x):
        return refusal("a DTensor here", 'Take this rank\'s part first, with to_torch(x, part="local")')
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        if kind.__name__ == "MaskedTensor":
            return refusal("a masked torch tensor", "Fill it with x.to_tensor(value)")
        call = next((name for name in ("dequantize", "wait") if _defines(kind, name)), None)
        remedy = f"Call x.{call}() first" if call else "Unwrap it to a plain tensor"
        return refusal(f"the torch wrapper subclass {kind.__name__}", remedy)
    if x.layout is not torch.strided:
        dense = foreign_kind("an mkldnn torch tensor", "Call x.to_dense() first")
        return dense if x.is_mkldnn else sparse_refusal("a sparse torch tensor")
    if x.is_quantized:
        return foreign_kind("a quantized torch tensor", "Call x.dequantize() or x.int_repr() first")
    if x.is_meta:
        return refusal("a meta torch tensor", "Load or create it on a real device")
    if _tensors.numpy_dtype(x.dtype) is _tensors.OPAQUE:
        remedy = "Call x.to(torch.complex64)" if x.is_complex() else "Unpack its bytes, x.view(torch.uint8),"
        return unholdable(UnsupportedDtypeError(f"no other framework holds {x.dtype} as torch does. {remedy} first."))
    if x.ndim > _memory.MAX_DIMS:
        return refusal(f"a tensor with more than {_memory.MAX_DIMS} axes", "Reshape it first")
    return None


def _has_values(x: Any) -> bool:
    """False for the wrappers that torch.func and functionalization pass around."""
    try:
        # Tensors on a lazy device are functional by nature, and compute their values when these are read.
        return x.device.type in ("lazy", "xla") if _tensors.is_functional(x) else x.data_ptr() is not None
    except RuntimeError:
        return False


def _lazy_flag(x: Any) -> str | None:
    if x.is_neg() or x.is_conj():
        return f"its {'negation' if x.is_neg() else 'conjugation'} is lazy, and not yet in memory"
    return "its zeros are implicit, and not in memory" if _tensors.is_implicit_zeros(x) else None


def _is_freed(x: Any, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    """Sharded training shrinks a tensor's storage and keeps its shape."""
    reach = sum(map(operator.mul, shape, strides)) - sum(strides) + itemsize
    return 0 not in shape and x.storage_offset() * itemsize + reach > x.untyped_storage().nbytes()


def _can_copy_itself(x: Any) -> bool:
    """For a tensor that we cannot read: whether torch can."""
    if x.is_nested or x.layout is not torch.strided or _defines(type(x), "__torch_dispatch__"):
        return not x.is_meta
    size = x.element_size()
    return not (x.is_meta or _is_freed(x, tuple(x.shape), tuple([step * size for step in x.stride()]), size))


def _moves_to_host(x: Any, *args: Any, **kwargs: Any) -> bool:
    """For Tensor.to: whether this call blocks to bring `x` to the host."""
    where, blocks = _devices.read_move(args, kwargs)
    return blocks and _devices.is_cpu(where.device if isinstance(where, torch.Tensor) else where)


def _unflatten(node: Any, context: Any, children: list[Any]) -> Any:
    return node.unflatten_fn(children, context)


class TorchBackend(Backend):
    name = "torch"

    def owns(self, x: object) -> bool:
        return isinstance(x, torch.Tensor)

    def capabilities(self) -> Capabilities:
        return _CAPABILITIES

    def describe(self, x: Any) -> ArrayInfo:
        return self._hold_and_describe(x)[1]

    def _hold_and_describe(self, x: Any) -> tuple[Any, ArrayInfo]:
        if type(x) is not torch.Tensor and torch.nn.parameter.is_lazy(x):
            problem = refusal("an uninitialized torch parameter", "Run the lazy module once first")
            return x, ArrayInfo(self.name, (), _tensors.OPAQUE, refusal=problem)
        if type(x) is not torch.Tensor and _defines(type(x), "as_tensor") and _defines(type(x), "numpy"):
            # A wrapper that offers its values, as PyG's indices do. A write would falsify what it knows of their order.
            held, info = self._hold_and_describe(x.as_tensor())
            return held, info._replace(access="readonly") if info.access == "writable" else info
        access: Any = "autograd" if x.requires_grad else "writable"
        device, traced = CPU if x.is_cpu else Device(x.device.type, x.device.index), _tensors.is_recording()
        device = _shards.layout_of(x) if _shards.spans(x) else device
        traced = traced or _tensors.is_dual(x)
        placeholder = type(x).__name__ in _PLACEHOLDERS
        why = None if placeholder else _why_no_memory(x)
        if why is not None:
            dtype, shape = _tensors.numpy_dtype(x.dtype), () if x.is_nested else tuple(x.shape)
            return x, ArrayInfo(
                self.name, shape, dtype, device=device, access=access, refusal=why, traced=_can_copy_itself(x)
            )
        real = not placeholder and _has_values(x)
        addressed = real and device.kind in ("cpu", "cuda")
        x = _tensors.snapshot(x) if addressed else x
        dtype, shape = _tensors.numpy_dtype(x.dtype), tuple(x.shape)
        strides, address, lazy = tuple([step * dtype.itemsize for step in x.stride()]), None, None
        if not real:
            why, traced = refusal("a traced torch tensor", "Convert outside torch.func and torch.export"), True
        elif not addressed:
            address = None if _tensors.is_functional(x) else x.data_ptr()
        elif not _tensors.is_implicit_zeros(x) and _is_freed(x, shape, strides, dtype.itemsize):
            why, traced = refusal("a torch tensor whose storage was freed", "Gather it first"), False
        else:
            address, lazy = x.data_ptr(), _lazy_flag(x)
        ready = why is not None or device is CPU or self.is_ready(x)
        return x, ArrayInfo(self.name, shape, dtype, strides, address, device, access, ready, lazy, why, traced)

    def export(self, x: Any) -> NDArray:
        return _tensors.to_view(x)

    def adopt(self, view: NDArray, device: Device) -> Any:
        return _tensors.from_view(view)

    def fast_reader(self, kind: type) -> FastReader | None:
        return None if _hooks.is_predicting() else _tensors.fast_reader(kind)

    def is_ready(self, x: Any) -> bool | None:
        return self._on_host(x) or _devices.is_idle(Device(x.device.type, x.device.index))

    def wait(self, x: Any) -> None:
        if not self._on_host(x):
            _devices.drain(Device(x.device.type, x.device.index))

    def assign(self, x: Any, value: Any) -> None:
        with torch.inference_mode(x.is_inference()), torch.no_grad():
            x.copy_(value)

    def device_of(self, x: Any) -> Device | None:
        if _shards.spans(x):
            return _shards.layout_of(x)
        return CPU if x.is_cpu else None if x.is_meta else self.parse_device(x.device)

    def parse_device(self, device: Any) -> Device | None:
        if not isinstance(device, torch.device):
            return None
        return CPU if device.type == "cpu" else Device(device.type, device.index)

    def resolve_device(self, device: Device | None) -> Device:
        if device is not None and _shards.is_layout(device):
            return device
        if device is None or device.is_host:
            return CPU
        count = _devices.count(device.kind)
        if (device.number or 0) >= count or device.spread > 1:
            raise no_such_device(self.name, device, ["cpu", *(f"{device.kind}:{n}" for n in range(count))])
        return Device(device.kind, _devices.current(device.kind) if device.number is None else device.number)

    def transform(self, x: Any, dtype: DType, order: str, device: Device) -> Any:
        try:
            return _tensors.copy_as(x, _dtypes.name_of(dtype), order, _devices.torch_device(device))
        except (RuntimeError, TypeError) as error:
            if isinstance(error, torch.cuda.OutOfMemoryError) or (why := _why_no_memory(x)) is None:
                raise
            raise type(why)(f"{why} torch cannot copy it as asked either ({str(error).partition('. ')[0]}).") from error

    def upload(self, view: NDArray, device: Device) -> Any:
        return _tensors.from_view(view).to(_devices.torch_device(device))

    def download(self, x: Any, out: NDArray) -> None:
        _tensors.from_view(out).copy_(x.detach().cpu() if _tensors.is_functional(x) else x.detach())

    allocator = staticmethod(_devices.allocator)  # type: ignore[assignment]
    consumer_stream = staticmethod(_devices.consumer_stream)  # type: ignore[assignment]

    def export_dlpack(self, x: Any, stream: int | None) -> object:
        if stream is not None and stream != (ours := _devices.consumer_stream(Device("cuda", x.device.index))):
            load("..._cuda._driver", __package__).order(x.device.index, ours, stream)
        # The detached tensor holds the storage even if `x` is later pointed elsewhere.
        return torch.utils.dlpack.to_dlpack(x.detach())

    def adopt_dlpack(self, capsule: object, device: Device) -> Any:
        return _from_capsule(capsule)

    def _on_host(self, x: Any) -> bool:
        return x.is_cpu or x.is_meta

    def _pieces(self, x: Any, info: ArrayInfo) -> Iterator[tuple[Any, NDArray]]:
        if info.obstacle is None:
            yield ..., _memory.view_at(x.data_ptr(), info.shape, info.strides, info.dtype, x.untyped_storage())
            return
        for index in _layout.blocks(info.shape, max(1, _LAZY_CHUNK_BYTES // info.dtype.itemsize)):
            with _tensors.outside_transforms():
                part = x.detach()[index]
                resolved = torch.empty(part.shape, dtype=x.dtype, device="cpu").copy_(part)
            yield index, _tensors.to_view(resolved)

    def _capabilities_on(self, device: Device) -> Capabilities:
        return _CAPABILITIES if _devices.has_float64(device.kind, device.number) else _WITHOUT_FLOAT64

    def _traits(self, kind: type) -> TypeTraits:
        return TypeTraits(
            is_intact=True,
            is_ordinary=lambda x: not (_tensors.is_recording() or _tensors.is_dual(x)),
            is_subclass=kind not in (torch.Tensor, torch.nn.Parameter),
            exchange=_tensors.exchange(),
        )

    def _adopter(self, dtype: DType, device: Device, row_major: bool) -> Adopter:
        exchange = _tensors.exchange()
        return Adopter(
            from_view=_tensors.from_tidy_view if _dtypes.name_of(dtype) in _dtypes.STANDARD else _tensors.from_view,
            exchange_api=exchange.api if exchange else None,
            is_tracing=_tensors.count_modes,  # a fake mode must see a constant being made
        )

    def blockers(self) -> Sequence[Blocker]:
        names = "item numpy cpu __array__ __float__ __int__ __bool__ __index__ __complex__ __repr__ __format__"
        on_host = operator.attrgetter("is_cpu")  # an optimizer calls item() for each parameter in each step
        return [
            *(Blocker(torch.Tensor, name, harmless=on_host) for name in names.split()),
            Blocker(torch.Tensor, "tolist", copies=True),
            Blocker(torch.Tensor, "to", applies=_moves_to_host, harmless=on_host),
        ]

    def _tape_hooks(self) -> _hooks.Tape:
        return _hooks.Tape(self)

    def _constructor_hooks(self) -> _hooks.Constructors:
        return _hooks.Constructors(self)

    def _stream_hooks(self) -> _hooks.Streams:
        return _hooks.Streams(self)

    def _background_hooks(self) -> _hooks.Background:
        return _hooks.Background(self)

    def _storage_hooks(self) -> _hooks.Storage:
        return _hooks.Storage(self)

    def _watch_hooks(self) -> _hooks.Watching:
        return _hooks.Watching(self)

    def _shard_hooks(self) -> Any:
        return _shards

    def _tree_node(self, x: object) -> TreeNode | None:
        node = getattr(getattr(torch.utils, "_pytree", None), "SUPPORTED_NODES", {}).get(type(x))
        if node is None:
            return None
        children, context = node.flatten_fn(x)
        keys: Sequence[Any] = range(len(children))
        if with_keys := getattr(node, "flatten_with_keys_fn", None):
            entries = [entry for entry, _ in with_keys(x)[0]]
            keys = [getattr(entry, "key", getattr(entry, "name", n)) for n, entry in enumerate(entries)]
        return keys, children, functools.partial(_unflatten, node, context)

    def _sparse_adapter(self) -> SparseAdapter:
        return load("._sparse", __package__).ADAPTER

    def autodiff(self) -> Autodiff:
        return load("._autodiff", __package__)

    def _fast_routes(self) -> dict[str, str | None]:
        reason = "it needs the accelerator and a torch that has DLPack's C exchange API"
        return {
            "C exchange API": None if _tensors.exchange() else reason,
            "watching operators": load("._operators", __package__).why_unavailable(),
        }


BACKEND = TorchBackend()
