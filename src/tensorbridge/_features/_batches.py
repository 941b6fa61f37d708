"""One batch of `prefetch`: converted on its thread, and claimed on the loop's."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .._core._devices import Device
from .._core._dlpack import PER_THREAD_STREAM
from .._core._imports import load
from .._core._protocol import Backend
from .._runtime import _executor, _policy
from .._runtime._cache import Request, request_at
from .._sources._sparse import adapter_of
from ..backends import _registry
from ._modes import current_modes
from .trees._tree import FlatTree
from .trees._unopened import warn_of_unopened


def _device_of(x: Any, backend: Backend) -> Device | None:
    """None for a leaf that was kept."""
    adapter = adapter_of(x)
    x = adapter.values_of(x) if adapter is not None and adapter is backend._sparse_adapter() else x
    return backend.device_of(x) if backend.owns(x) else None


def _claim(x: Any, backend: Backend, device: Device) -> Any:
    adapter = adapter_of(x)
    if adapter is None:
        claimed = backend._background_hooks().claim(x, device)
        return load(".._cuda._leases", __package__).on_lease(x, backend, device) if claimed is None else claimed
    parts = adapter.split(x)
    values, *indices = (_claim(each, backend, device) for each in (parts.values, *parts.indices))
    if values is parts.values and all(new is old for new, old in zip(indices, parts.indices, strict=True)):
        return x  # the parts alone do not always carry the gradient
    return adapter.assemble(parts._replace(values=values, indices=tuple(indices)), x)


def _needs_the_loaders_stream(x: Any, backend: Backend) -> bool:
    """Whether `x` may be GPU memory that `backend` computes, and will reuse, in the order of its current stream."""
    if (device := _device_of(x, backend)) is not None:
        return not device.is_host
    return _registry.find(x) is None and (hasattr(x, "__dlpack__") or hasattr(x, "__cuda_array_interface__"))


def _copy_of_kept(x: Any) -> Any:
    """A copy of an array that the target cannot hold, by its own library. Arrow's, which never change, offer none."""
    if isinstance(x, np.ndarray):
        return x.copy("K")
    method = getattr(x, "clone", None) or getattr(x, "copy", None)
    return method() if callable(method) else x


class ConvertedBatch(NamedTuple):
    """Converted, but perhaps still arriving on the background thread's streams."""

    flat: FlatTree
    backend: Backend
    arriving: dict[Device, tuple[int, Any, list[int]]]  # the stream, an event on it, and the leaves' positions

    def claim(self) -> Any:
        leaves, claimed = self.flat.leaves, {}
        for device, (stream, event, positions) in self.arriving.items():
            ours = self.backend.consumer_stream(device)
            if ours != stream or stream == PER_THREAD_STREAM:
                event.hold_back(ours)
                for x in {id(leaves[n]): leaves[n] for n in positions}.values():
                    claimed[id(x)] = _claim(x, self.backend, device)
        return self.flat.rebuild([claimed.get(id(x), x) for x in leaves] if claimed else leaves)


class BatchConverter:
    """Made on the caller's thread, whose current device and settings it keeps."""

    def __init__(self, request: Request, given: dict[str, Any]) -> None:
        self._request, self._given, self.modes = request, given, current_modes()
        self._backend, device = request.backend, request.device
        can = self._backend.capabilities()
        self._names_stream = can.names_stream
        gpu = None
        if request.leaves_host:
            resolved = self._backend.resolve_device(device)
            gpu = resolved if can.names_stream and resolved.kind == "cuda" else None
            device = resolved if device is not None else None
        self._gpu = gpu
        backends = dict.fromkeys([*_registry.imported(), self._backend])
        self.settings = [each._background_hooks().settings(gpu if each is self._backend else None) for each in backends]
        self.settings.append(_policy.policy(lossy=self.modes.lossy))
        if gpu is not None:
            self.settings.append(load(".._cuda._driver", __package__).apart_from_captures())
        self._sharing = request_at((self._backend, device), given).variant(in_tree=True)
        self._copying = self._sharing
        if not (request.options.donate or request.options.copy):
            self._copying = self._sharing.variant(copy=True)

    def renewed(self) -> BatchConverter:
        """Another like it, with the settings that this thread has now."""
        return BatchConverter(self._request, self._given)

    def convert(self, tree: Any) -> ConvertedBatch:
        flat, backend = FlatTree(tree, self._backend.name, snapshot=True), self._backend
        warn_of_unopened(flat, self._sharing, "prefetch")
        arrays = filter(self._sharing.converts, flat.leaves)
        if self._gpu is None or any(_needs_the_loaders_stream(x, backend) for x in arrays):
            return self._convert(flat)
        with backend._background_hooks().side_stream(self._gpu):  # so that uploads overtake the loop's work
            return self._convert(flat)

    def _convert(self, flat: FlatTree) -> ConvertedBatch:
        groups: dict[bool, list[int]] = {}
        for n, leaf in enumerate(flat.leaves):
            if self._sharing.converts(leaf):
                owner = _registry.find(leaf)
                groups.setdefault(owner is not None and owner.capabilities().access == "immutable", []).append(n)
        for never_changes, positions in groups.items():
            sources, request = [flat.leaves[n] for n in positions], self._sharing if never_changes else self._copying
            results = _executor.start(
                sources,
                request,
                lambda error, index: flat.locate(error, positions[index], "batch"),  # noqa: B023
                "prefetch",
            ).finish()
            if request.options.copy and request.options.unsupported == "keep":
                kept = {id(x): x for x, result in zip(sources, results, strict=True) if result is x}
                copies = {key: _copy_of_kept(x) for key, x in kept.items()}
                results = [copies.get(id(x), x) for x in results]
            for n, result in zip(positions, results, strict=True):
                flat.leaves[n] = result
        converted = [n for positions in groups.values() for n in positions] if self._names_stream else []
        return ConvertedBatch(flat, self._backend, self._mark(flat.leaves, converted))

    def _mark(self, leaves: list[Any], positions: list[int]) -> dict[Device, tuple[int, Any, list[int]]]:
        by_device: dict[Device, list[int]] = {}
        for n in positions:
            device = _device_of(leaves[n], self._backend)
            if device is not None and device.kind == "cuda":
                by_device.setdefault(device, []).append(n)
        marks = {}
        for device, members in by_device.items():
            driver, stream = load(".._cuda._driver", __package__), self._backend.consumer_stream(device) or 0
            marks[device] = stream, driver.CudaEvent(device.number, stream), members
        return marks
