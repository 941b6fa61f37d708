"""JAX."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._core import _dlpack, _dtypes, _layout, _memory
from ..._core._autodiff import Autodiff
from ..._core._devices import CPU, Device, no_such_device
from ..._core._dtypes import DType, NDArray
from ..._core._errors import DeviceError, UnsupportedArrayError, UnsupportedDtypeError, unholdable
from ..._core._hooks import Blocker, FastRead, FastReader, TreeNode, TypeTraits, checked
from ..._core._imports import load
from ..._core._protocol import ArrayInfo, Backend, Capabilities, refusal
from ..._core._sparse import SparseAdapter, sparse_refusal
from ..._native._records import Adopter
from . import _hooks, _shards
from ._buffers import (
    adopt_permuted,
    adopts_permuted,
    concrete_type,
    export_from_gpu,
    host_putter,
    import_from_gpu,
    private_put,
    put_copy,
    ready_stream,
    scrambles_permuted,
    strides_of,
)
from ._placement import (
    UNCOMMITTED,
    as_destination,
    default_device,
    destination_for,
    devices_of,
    fitted,
    is_committed,
    is_in_host_memory,
    is_sharding,
    jax_device,
    neutral,
    numbered,
    placement,
    without_mesh,
    x64,
)


@functools.cache
def _capabilities(wide: bool) -> Capabilities:
    held = {name for name in _dtypes.NUMERIC if hasattr(jnp, name) or name == "bool"}
    packed = frozenset(name for name in _dtypes.PACKED if hasattr(jnp, name))
    return Capabilities(
        "jax",
        access="immutable",
        dtypes=frozenset(held if wide else held - set(_dtypes.NARROWER)) | packed,
        copied_dtypes=packed,
        layout="c-preferred" if adopts_permuted() else "c",
        alignment=_memory.ALIGNMENT,
        narrowing=MappingProxyType({} if wide else _dtypes.NARROWER),
        narrowing_remedy='Call jax.config.update("jax_enable_x64", True)',
        dlpack_devices=frozenset({"cuda"}),
        orders_streams=True,
        uploads="deferred",
        reuses_memory=True,
    )


def _read_finished(x: Any) -> FastRead | None:
    """Through the buffer protocol, which raises rather than copy, gather or transfer."""
    if x.is_deleted() or not x.is_ready() or not placement(x.sharding).is_host:
        return None
    try:
        return FastRead("immutable", memoryview(x))
    except Exception:
        return FastRead("immutable", np.asarray(x)) if _is_plain_extended(x) else None


def _is_plain_extended(x: Any) -> bool:
    """bfloat16 and float8 have no buffer format, so the same facts are checked by hand."""
    if not isinstance(x.dtype, np.dtype) or _dtypes.name_of(x.dtype) not in _dtypes.EXTENDED:
        return False
    device = placement(x.sharding)
    return device.is_host and device.spread == 1 and strides_of(x) == _layout.dense_strides(x.shape, x.dtype.itemsize)


def _is_dense_array(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)


def _check_local(devices: set[Any]) -> None:
    first, *others = devices
    if not others and first.process_index != first.client.process_index():
        raise DeviceError(f"{first!r} belongs to another process. Pass one of jax.local_devices().")


def _cast(x: Any, dtype: DType) -> Any:
    return jnp.array(x.real if x.dtype.kind == "c" and dtype.kind not in "cb" else x, dtype=dtype, copy=True)


class JaxBackend(Backend):
    name = "jax"

    def owns(self, x: object) -> bool:
        sparse = any(base.__name__ == "JAXSparse" for base in type(x).__mro__)
        return sparse or isinstance(x, (jax.Array, jax.core.Tracer))

    def capabilities(self) -> Capabilities:
        return _capabilities(x64())

    def describe(self, x: Any) -> ArrayInfo:
        ordinary = isinstance(x.dtype, np.dtype)
        dtype = x.dtype if ordinary else np.dtype("V1")
        known = functools.partial(ArrayInfo, self.name, tuple(x.shape), dtype, access="immutable")
        if isinstance(x, jax.core.Tracer):
            remedy = "Convert outside jit, grad and vmap, or call the code through @tensorbridge.accepts"
            return known(refusal=refusal("a JAX tracer", remedy), traced=True)
        if not isinstance(x, jax.Array):
            return known(refusal=sparse_refusal("a sparse JAX array"))
        if x.is_deleted():
            raise UnsupportedArrayError(
                "cannot convert this JAX array: it has been deleted, or donated to a jitted function. "
                "Convert it before the donation, or use that function's result."
            )
        device = self._placement(x)
        if not ordinary:
            problem = UnsupportedDtypeError(f"{x.dtype} has no NumPy dtype. Convert jax.random.key_data(x).")
            return known(device=device, refusal=unholdable(problem), traced=True)
        if not x.is_fully_addressable and not x.is_fully_replicated:
            remedy = 'Take this process\'s part with to_jax(x, part="local"), or use tensorbridge.gather'
            return known(device=device, refusal=refusal("a JAX array held by other processes", remedy))
        ready = x.is_ready()
        if device.spread > 1:
            return known(device=device, ready=ready, obstacle=f"it is spread over {device}")
        if _dtypes.name_of(dtype) not in _dtypes.NUMERIC:
            return known(device=device, ready=ready, obstacle=f"JAX packs {dtype} values")
        try:
            address = x.unsafe_buffer_pointer() if ready and device.kind in ("cpu", "cuda") else None
        except RuntimeError:  # the computation failed, which `wait` will report
            address, ready = None, False
        return known(strides=strides_of(x), address=address, device=device, ready=ready)

    def export(self, x: Any) -> NDArray:
        ordinary = x.ndim < 2 or not x.size or _dtypes.name_of(x.dtype) not in _dtypes.NUMERIC
        if ordinary or not self._on_host(x) or strides_of(x) == _layout.dense_strides(x.shape, x.dtype.itemsize):
            return np.asarray(x)
        return _memory.read_only(_dlpack.view_of(x))

    def adopt(self, view: NDArray, device: Device) -> Any:
        if _dtypes.name_of(view.dtype) in _dtypes.PACKED:
            return self.upload(view.copy(), device)
        if is_sharding(device):
            return self.upload(view, device)
        return host_putter(device, view.dtype)(view) if view.flags.c_contiguous else adopt_permuted(view, device)

    def fast_reader(self, kind: type) -> FastReader | None:
        if kind is not concrete_type():
            return None
        checks = [(kind.is_deleted, {False}), (kind.is_ready, {True})]  # type: ignore[attr-defined]
        return checked(_read_finished, checks, "immutable", memoryview)

    def is_ready(self, x: Any) -> bool:
        # is_ready() on a deleted array crashes the interpreter, and a random key does not have it.
        return not _is_dense_array(x) or x.is_deleted() or not hasattr(x, "is_ready") or x.is_ready()

    def wait(self, x: Any) -> None:
        if _is_dense_array(x):
            x.block_until_ready()

    def device_of(self, x: Any) -> Device | None:
        return as_destination(self._placement(x)) if _is_dense_array(x) else None

    def _placement(self, x: Any) -> Device:
        device = placement(x.sharding)
        return device if is_sharding(device) or is_committed(x) else Device(device.kind, device.number, 1, UNCOMMITTED)

    def parse_device(self, device: Any) -> Device | None:
        if isinstance(device, jax.sharding.Sharding):
            _check_local(device.device_set)
            return as_destination(placement(device))
        if isinstance(device, jax.Device):
            _check_local({device})
            return neutral(device)
        return None

    def resolve_device(self, device: Device | None) -> Device:
        if device is None:
            return CPU if devices_of("cpu") else neutral(default_device() or jax.local_devices()[0])
        if is_sharding(device):
            return device
        known = numbered(device.kind)
        if device.spread > 1 or not known or (device.number is not None and device.number not in known):
            local = dict.fromkeys([*devices_of("cpu"), *jax.local_devices()])
            raise no_such_device(self.name, device, [str(neutral(each)) for each in local])
        if device.number is None and not device.is_host:
            return neutral(jax_device(device))
        return device

    def transform(self, x: Any, dtype: DType, order: str, device: Device) -> Any:
        if isinstance(x, jax.core.Tracer):
            return _cast(x, dtype)
        if not isinstance(x.dtype, np.dtype):  # a random key, which can be moved and not cast
            if dtype.kind != "V":
                raise UnsupportedDtypeError(f"cannot cast {x.dtype} to {dtype}. Give dtype= by kind, which skips keys.")
            return put_copy(x, None if as_destination(device).covers(placement(x.sharding)) else jax_device(device))
        with without_mesh(), jax.ensure_compile_time_eval():  # under a trace, a concrete array would become a tracer
            # device_put copies without compiling, but cannot be trusted with a layout.
            is_plain = x.dtype == dtype and strides_of(x) == _layout.dense_strides(x.shape, dtype.itemsize)
            if not is_plain:
                x = _cast(put_copy(x, destination_for(x, neutral(*x.devices()))) if is_in_host_memory(x) else x, dtype)
            if not as_destination(device).covers(placement(x.sharding)):
                return put_copy(x, destination_for(x, device))
            return put_copy(x, None) if is_plain else x

    def upload(self, view: NDArray, device: Device) -> Any:
        with jax.ensure_compile_time_eval():
            return jax.device_put(view, jax_device(device))

    def consumer_stream(self, device: Device) -> int | None:
        return ready_stream(jax_device(device))

    def export_dlpack(self, x: Any, stream: int | None) -> object:
        return x.__dlpack__() if stream is None else export_from_gpu(x, stream)

    def adopt_dlpack(self, capsule: object, device: Device) -> Any:
        return import_from_gpu(capsule, device)

    def _on_host(self, x: Any) -> bool:
        return not _is_dense_array(x) or placement(x.sharding).is_host

    def _pieces(self, x: Any, info: ArrayInfo) -> Iterator[tuple[Any, NDArray]]:
        if info.device.spread == 1 or not x.is_fully_addressable:
            yield ..., self.export(x)
            return
        for shard in x.addressable_shards:
            if shard.replica_id == 0:
                yield (*shard.index, ...), self.export(shard.data)

    def _fit(self, device: Device, shape: tuple[int, ...]) -> Device:
        return fitted(device, shape)

    def _traits(self, kind: type) -> TypeTraits:
        if kind is concrete_type():
            return TypeTraits(is_intact=lambda x: not x.is_deleted())
        return TypeTraits(is_intact=issubclass(kind, jax.core.Tracer))

    def _layout_fault(self) -> str | None:
        fault = "scrambles a shared array that is not in C order, if it is later moved with device_put"
        return f"JAX {jax.__version__} {fault}" if scrambles_permuted() else None

    def _adopter(self, dtype: DType, device: Device, row_major: bool) -> Adopter:
        if not row_major or is_sharding(device) or len(devices_of("cpu")) > 1:  # the default device can change
            return super()._adopter(dtype, device, row_major)
        return Adopter(from_view=host_putter(device, dtype))

    def blockers(self) -> Sequence[Blocker]:
        names = "item __array__ __float__ __int__ __bool__ __index__ __complex__ __repr__ __str__ __format__"
        kind = concrete_type()
        return [
            *(Blocker(kind, name) for name in [*names.split(), "__reduce__", "__buffer__"]),
            *(Blocker(kind, name, copies=True) for name in ("tolist", "tobytes")),
            # On a GPU, the consumer's stream waits and the host does not.
            Blocker(kind, "__dlpack__", applies=lambda x, *args, **kwargs: self._on_host(x)),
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
        if jax.tree_util.all_leaves([x]):
            return None
        found, structure = jax.tree_util.tree_flatten_with_path(x, is_leaf=lambda node: node is not x)
        keys = [getattr(path[0], "name", getattr(path[0], "key", n)) for n, (path, _) in enumerate(found)]
        return keys, [child for _, child in found], functools.partial(jax.tree_util.tree_unflatten, structure)

    def _sparse_adapter(self) -> SparseAdapter:
        return load("._sparse", __package__).ADAPTER

    def autodiff(self) -> Autodiff:
        return load("._autodiff", __package__)

    def _fast_routes(self) -> dict[str, str | None]:
        failed = f"it failed its self-check on JAX {jax.__version__}"
        return {
            "direct import": None if private_put() else failed,
            "transposed import": None if adopts_permuted() else failed,
        }


BACKEND = JaxBackend()
