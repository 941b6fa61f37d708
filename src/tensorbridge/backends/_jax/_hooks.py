"""What JAX does for each feature."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._core import _feature_hooks
from ..._core._devices import Device
from ..._core._dtypes import DType
from ..._core._feature_hooks import Arrivals
from ..._core._imports import load
from ..._core._protocol import ArrayInfo
from ._buffers import put_copy
from ._compute_stream import compute_stream
from ._placement import jax_device, settings_of_this_thread


class Tape(_feature_hooks.Tape):
    def is_symbolic(self, x: Any) -> bool:
        return isinstance(x, jax.core.Tracer)

    def is_differentiated(self, x: Any) -> bool:
        return False

    def compiled_vjp(self, function: Callable[..., Any]) -> Any:
        compiled = load("._compiled", __package__)
        return compiled.CompiledVjp(function) if compiled.is_jitted(function) else None


class Constructors(_feature_hooks.Constructors):
    def stack(self, items: list[Any], like: Any) -> Any:
        return jnp.array(items)

    def own_dtype(self, dtype: DType) -> DType:
        return dtype

    def size_converter(self, kind: type) -> Callable[[Any], Any] | None:
        return jnp.asarray if kind.__module__.endswith("shape_poly") and hasattr(kind, "__jax_array__") else None


class Streams(_feature_hooks.Streams):
    def drain(self, device: Device) -> None:
        with jax.transfer_guard("allow"):  # the upload is ours, and only a way to wait
            super().drain(device)

    def work_stream(self, device: Device) -> tuple[int | None, object]:
        return compute_stream(jax_device(device)), None


class Background(_feature_hooks.Background):
    def start_downloads(self, arrays: Sequence[Any]) -> None:
        for x in arrays:
            if not self.backend._on_host(x):
                x.copy_to_host_async()

    def start_fetch(self, arrays: Sequence[Any]) -> Arrivals:
        # Copies of our own survive a donation of the originals.
        with jax.ensure_compile_time_eval():
            snapshots = put_copy(list(arrays), None)
        self.start_downloads(snapshots)
        return lambda: [np.array(snapshot) for snapshot in jax.block_until_ready(snapshots)]

    def settings(self, device: Device | None) -> contextlib.AbstractContextManager[Any]:
        return settings_of_this_thread()


class Storage(_feature_hooks.Storage):
    def regions(self, x: Any) -> list[ArrayInfo]:
        info = self.backend.describe(x)
        if info.refusal is not None or info.device.kind not in ("cpu", "cuda"):
            return [info]
        parts = [shard.data for shard in x.addressable_shards] if info.device.spread > 1 else [x]
        return [self.backend.describe(part)._replace(address=part.unsafe_buffer_pointer()) for part in parts]


class Watching(_feature_hooks.Watching):
    def sizing_operation(self, frame: FrameType) -> str | None:
        """jax.numpy reads values for nothing else, except to print them."""
        outermost, is_in_numpy = "", False
        for each, _ in traceback.walk_stack(frame):
            module = str(each.f_globals.get("__name__"))
            if module.startswith("jax."):
                outermost, is_in_numpy = each.f_code.co_name, is_in_numpy or module.startswith("jax._src.numpy")
            elif not module.startswith("tensorbridge."):
                break
        if not is_in_numpy or outermost in ("array", "asarray", "array_repr", "array_str"):
            return None
        return "indexing" if outermost in ("__getitem__", "get", "set", "add") else outermost.strip("_")
