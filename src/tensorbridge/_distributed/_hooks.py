"""What a framework whose arrays can span processes tells us. Its backend's `_shard_hooks` gives it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from .._core._devices import Device
from .._core._protocol import Backend
from ..backends import _registry
from ._boxes import Box


class Sharding(Protocol):
    """A *layout* is a Device whose detail says how an array is split. Only `replicate` may communicate."""

    RESHARD: str  # the framework's own call that moves pieces between processes

    def spans(self, x: Any) -> bool:
        """Whether `x`, one of the framework's arrays, is more than what this process holds of it."""

    def is_layout(self, device: Device) -> bool: ...

    def leaves_process(self, layout: Device) -> bool:
        """Whether other processes hold pieces of an array in this layout."""

    def stays(self, x: Any, device: Device) -> bool:
        """Whether a conversion within the framework to this single device keeps the layout of `x`."""

    def pieces(self, x: Any) -> list[tuple[Box, Any]]:
        """What this process holds, with an ordinary array for each device. It refuses a pending sum."""

    def join(self, grid: Mapping[tuple[int, ...], Any]) -> Any:
        """Equal pieces on several devices, by their positions, as one array of this process."""

    def local_shape(self, x: Any) -> tuple[int, ...]: ...

    def global_shape(self, layout: Device, local: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the array of which this process's part has the shape `local`."""

    def fit(self, layout: Device, shape: tuple[int, ...], is_strict: bool) -> Device:
        """The layout for a whole array: replicated if it has too few axes or, unless `is_strict`, does not divide."""

    def wanted(self, layout: Device, shape: tuple[int, ...]) -> list[tuple[Box, Device]]:
        """What this process must hold, on each of its devices."""

    def assemble(self, layout: Device, shape: tuple[int, ...], pieces: Sequence[Any]) -> Any:
        """The array that spans processes, from a piece in C order for each of the `wanted`."""

    def replicate(self, x: Any) -> Any:
        """All of `x`, finished, as an ordinary array. Every process must call this, in the same order."""

    def rank(self) -> tuple[int, int] | None:
        """This process's number and how many there are, or None if the framework runs in one."""


def sharding_of(x: Any) -> Sharding | None:
    """The hooks for `x` if it spans processes, and otherwise None."""
    owner = _registry.find(x)
    hooks = None if owner is None else owner._shard_hooks()
    return hooks if hooks is not None and hooks.spans(x) else None


def spans_processes(backend: Backend, device: Device | None) -> bool:
    """Whether `device` is a layout in which other processes hold pieces."""
    hooks = backend._shard_hooks()
    return hooks is not None and device is not None and hooks.is_layout(device) and hooks.leaves_process(device)
