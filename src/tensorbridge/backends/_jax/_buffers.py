"""Getting memory into and out of JAX, and finding how JAX has laid it out."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._core import _dlpack, _layout, _memory
from ..._core._devices import CPU, Device
from ..._core._dtypes import DType, NDArray
from ..._core._imports import importing, load
from ._placement import (
    UNCOMMITTED,
    devices_of,
    is_committed,
    jax_device,
    placement,
    single_device_sharding,
    without_mesh,
)


def _put_publicly(view: NDArray, device: Any, committed: bool) -> Any:
    # Under a trace, device_put would otherwise give a tracer.
    with jax.ensure_compile_time_eval():
        if committed:
            return jax.device_put(view, device)
        with jax.default_device(device):
            return jax.device_put(view)


def _sample() -> NDArray:
    sample = _memory.empty((2, 3), "int32")
    sample[...] = np.arange(6).reshape(2, 3)
    return sample


@functools.cache
@importing()
def private_put() -> Callable[..., Any] | None:
    """The call at the bottom of device_put, if a trial through it gives the right array."""
    try:
        from jax._src.lib import xla_client

        put = xla_client.batched_device_put
        sample, device = _sample(), devices_of("cpu")[0]
        with jax.transfer_guard("allow"):
            x = put(
                jax.core.ShapedArray(sample.shape, sample.dtype),
                single_device_sharding(device),
                [sample],
                [device],
                False,
            )
            shared = x.unsafe_buffer_pointer() == _memory.address_of(sample)
            return put if shared and not is_committed(x) and np.array_equal(x, sample) else None
    except Exception:
        return None


@functools.lru_cache(maxsize=256)
def _putter(device: Any, committed: bool, dtype: DType) -> Callable[[NDArray], Any]:
    """Adopts row-major memory. Unlike after a DLPack import, it is safe to exit while JAX computes on it."""
    private, sharding, devices = private_put(), single_device_sharding(device), [device]
    abstract = functools.lru_cache(maxsize=1024)(functools.partial(jax.core.ShapedArray, dtype=dtype))

    def put(view: NDArray) -> Any:
        if private is not None:
            try:
                return private(abstract(view.shape), sharding, [view], devices, committed)
            except Exception:  # a transfer guard, say, which exempts only the public call
                pass
        return _put_publicly(view, device, committed)

    return put


def host_putter(device: Device, dtype: DType) -> Callable[[NDArray], Any]:
    return _putter(jax_device(device), device.number is not None and device.detail != UNCOMMITTED, dtype)


@functools.cache
def ready_stream(device: Any) -> int | None:
    """JAX has several streams for waiting on imports, and names another each time it is asked. We keep to one."""
    try:
        return device.get_stream_for_external_ready_events()
    except RuntimeError:
        return None


class _ReadyOnStream(_dlpack.Exported):
    def __init__(self, capsule: object, number: int, stream: int) -> None:
        super().__init__(capsule)
        self._number, self._stream = number, stream

    def __dlpack__(self, stream: int | None = None, **_: Any) -> Any:
        if stream is not None and stream != self._stream:
            load("..._cuda._driver", __package__).order(self._number, self._stream, stream)
        return self._capsule


def import_from_gpu(capsule: object, device: Device) -> Any:
    """The producer has ordered `ready_stream`, and the stream that JAX names now is put behind that."""
    stream = ready_stream(jax_device(device))
    producer = _dlpack.Exported(capsule) if stream is None else _ReadyOnStream(capsule, device.number or 0, stream)
    with jax.ensure_compile_time_eval():
        return jax.dlpack.from_dlpack(producer)


def export_from_gpu(x: Any, stream: int) -> object:
    """By way of a stream of ours: after a copy between GPUs, XLA would take a default stream to be the other GPU's."""
    driver, number = load("..._cuda._driver", __package__), placement(x.sharding).number
    relay = driver.side_stream(number, "exports of JAX")
    capsule = x.__dlpack__(stream=relay)
    driver.order(number, relay, stream)
    return capsule


def adopt_permuted(view: NDArray, device: Device) -> Any:
    """Only DLPack carries a layout. The capsule comes from JAX itself, so its deleter is safe at exit.

    The result is committed to its device, and must stay so: JAX takes any other array to be row-major.
    """
    axes = _layout.memory_order(view.shape, view.strides)
    capsule = host_putter(device, view.dtype)(view.transpose(axes)).__dlpack__()
    _dlpack.set_layout(capsule, view.shape, _layout.dense_strides(view.shape, 1, axes))
    with jax.ensure_compile_time_eval():
        return jax.dlpack.from_dlpack(_dlpack.Exported(capsule))


@functools.cache
@importing()
def adopts_permuted() -> bool:
    """Older versions accept a Fortran-ordered import, and misreport it or fail in the first operation on it."""
    if not hasattr(jax.Array, "format") and not hasattr(concrete_type(), "format"):
        return False
    sample = _sample()
    try:
        x = adopt_permuted(sample.T, CPU)
        in_place = x.unsafe_buffer_pointer() == _memory.address_of(sample) and strides_of(x) == sample.T.strides
        with jax.transfer_guard("allow"):
            return in_place and np.array_equal(x, sample.T)
    except Exception:
        return False


@functools.cache
@importing()
def scrambles_permuted() -> bool:
    """Whether device_put keeps such an array's layout in name only, as it does up to JAX 0.10 at least."""
    sample = _sample()
    with without_mesh(), jax.transfer_guard("allow"), jax.ensure_compile_time_eval():
        return not np.array_equal(put_copy(adopt_permuted(sample.T, CPU), None) + np.int32(0), sample.T)


def concrete_type() -> type:
    """Found without making an array where possible, because that starts JAX's runtime."""
    try:
        from jax._src.array import ArrayImpl

        return ArrayImpl
    except ImportError:
        return type(_put_publicly(np.zeros(()), devices_of("cpu")[0], False))


def strides_of(x: Any) -> tuple[int, ...]:
    axes = None
    if x.ndim > 1:
        # Both attributes have been renamed between versions.
        outer = getattr(x, "format", None) or getattr(x, "layout", None)
        layout = getattr(outer, "layout", None) or getattr(outer, "device_local_layout", None)
        axes = getattr(layout, "major_to_minor", None)
    return _layout.dense_strides(x.shape, x.dtype.itemsize, axes)


def put_copy(tree: Any, where: Any) -> Any:
    """Queue copies. device_put does so without the limit on computations in flight, which would block."""
    if "may_alias" in _PUT_PARAMETERS:
        return jax.device_put(tree, where, may_alias=False)
    return jax.device_put(jax.tree_util.tree_map(jnp.copy, tree), where)


_PUT_PARAMETERS = inspect.signature(jax.device_put).parameters
