"""Passing device memory from one framework to another, by DLPack."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .._core import _dlpack
from .._core._devices import Device
from .._core._facts import shared_state
from .._core._protocol import ArrayInfo, Backend
from .._core._view import View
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


class ForeignView(View):
    """Another library's memory, in a carrier's array. `stream` is the one on which that library writes, if it says."""

    def __init__(self, carrier: Backend, wrapped: Any, info: ArrayInfo, stream: int | None) -> None:
        super().__init__(carrier, wrapped, wrapped, info)
        self.stream = stream
        self.state = shared_state(**vars(self.state) | {"producer": "unknown" if stream is None else "named"})


def hold_back(views: Iterable[View]) -> None:
    """Put the later writes of other libraries behind the copies that have just been queued from these views.

    Where a library names no stream, only waiting here can do that.
    """
    foreign = [view for view in views if isinstance(view, ForeignView)]
    lanes = {
        (view.info.device.number or 0, view.backend.consumer_stream(view.info.device), view.stream) for view in foreign
    }
    for number, ours, theirs in lanes:
        assert ours is not None
        if theirs is None:
            with _driver.On(number):
                if not _driver.is_capturing(ours):
                    _driver.CudaEvent(number, ours).wait()
        elif theirs != ours:
            _driver.order(number, ours, theirs)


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
