"""Passing device memory from one framework to another, by DLPack."""

from __future__ import annotations

from typing import Any

from .._core import _dlpack
from .._core._devices import Device
from .._core._protocol import Backend
from . import _driver, _leases


def export(x: Any, source: Backend, target: Backend, device: Device) -> object:
    """A capsule of `x` for `adopt`. The consumer names its stream, and the producer makes that stream wait."""
    stream = None
    if not _name_streams(source, target):  # those that do are ordered in `adopt`
        stream = target.consumer_stream(device) if source.capabilities().orders_streams else None
        if stream is None:
            source.wait(x)
    capsule = source.export_dlpack(x, stream)
    tensor = _dlpack.managed_tensor(capsule).tensor
    if tensor.device_type == _dlpack.CUDA_MANAGED:
        tensor.device_type = _dlpack.CUDA  # it is valid device memory, and only CuPy knows the other label
    return capsule


def adopt(capsule: object, x: Any, source: Backend, target: Backend, device: Device, is_copy: bool) -> Any:
    """The target's array for the capsule of `x`. `is_copy` says that the source has just allocated `x` for this."""
    if device.kind == "cuda" and (not _name_streams(source, target) or _order(source, target, device)):
        if is_copy:
            capsule = _leases.leased(capsule, target, device, source)
        elif source.capabilities().reuses_memory:  # which it refuses to do while an export lives
            capsule = _leases.leased(capsule, target, device, source, x)
        else:
            capsule = _leases.leased(capsule, target, device)
    return target.adopt_dlpack(capsule, device)


def _name_streams(source: Backend, target: Backend) -> bool:
    return source.capabilities().names_stream and target.capabilities().names_stream


class Handover:
    """The short way to share, between two frameworks that both name their stream."""

    def __init__(self, source: Backend, target: Backend, device: Device) -> None:
        self._source, self._target, self._device = source, target, device

    def __call__(self, capsule: object) -> Any:
        """Adopt a capsule for which nothing has been ordered yet. On one stream there is nothing to do."""
        if _order(self._source, self._target, self._device):
            capsule = _leases.leased(capsule, self._target, self._device)
        return self._target.adopt_dlpack(capsule, self._device)

    def hand_back(self) -> None:
        """Put the source's later work behind the target's."""
        _order(self._target, self._source, self._device)


def _order(first: Backend, then: Backend, device: Device) -> bool:
    earlier: Any = first.consumer_stream(device)
    later: Any = then.consumer_stream(device)
    if earlier != later:
        _driver.order(device.number or 0, earlier, later)
    return earlier != later
