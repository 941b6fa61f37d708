"""A recipe and one array's sizes, in words."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from .._core._errors import CopyRequiredError, UnsupportedArrayError
from .._core._protocol import ArrayInfo, Capabilities
from .._core._text import format_bytes
from ._recipe import Obstacle, Recipe

ROUTES = {
    "identity": "returned as it is",
    "native": "the framework's own operation",
    "host-view": "a view of the same host memory",
    "host-copy": "one pass into memory that the target adopts",
    "constructor": "read by the target's own constructor",
    "dlpack": "the same device memory, by DLPack",
    "device-copy": "copied on the device, then handed over by DLPack",
    "upload": "from the host to the device",
    "download": "from the device to the host",
    "staged": "from device to device, through the host",
}


@dataclass(frozen=True)
class Plan:
    """What a conversion will do. `explain` returns it, and the conversion carries it out.

    Attributes:
        source: The name of the backend that the array comes from.
        target: The name of the backend that it goes to.
        shares: Whether the result uses the source's memory.
        copies: How many times the data is copied.
        nbytes: The size of the result.
        writable: Whether you may write to the result.
        syncs: Whether the call waits for unfinished work or for a device. None means that it may.
        route: How the data travels, such as `"host-view"`, `"host-copy"` or `"upload"`.
        reasons: Why it is copied, in words.
    """

    source: str
    target: str
    shares: bool
    copies: int
    nbytes: int
    writable: bool
    syncs: bool | None
    route: str
    reasons: tuple[str, ...]

    def __str__(self) -> str:
        action = "share" if self.shares else "copy" if self.copies == 1 else f"{self.copies} copies of"
        waits = {True: "waits", False: "does not wait", None: "may wait"}[self.syncs]
        writes = "may be written" if self.writable else "must not be written"
        return "\n".join(
            [
                f"{self.source} -> {self.target}: {action} {format_bytes(self.nbytes)}",
                f"  route: {self.route} ({ROUTES[self.route]})",
                *(f"  because {reason}" for reason in self.reasons),
                f"  the result {writes}; the host {waits}",
            ]
        )


def size_of(recipe: Recipe, info: ArrayInfo) -> int:
    count = math.prod([n if isinstance(n, int) else 0 for n in info.shape])  # a ragged or traced axis has no length
    return count * (info.dtype if recipe.dtype is None else recipe.dtype).itemsize


def _causes(obstacles: Sequence[Obstacle], info: ArrayInfo) -> tuple[str, ...]:
    return tuple(
        cause.format((info.address or 0) % boundary) if boundary else cause for cause, _, boundary in obstacles
    )


def describe_plan(recipe: Recipe, info: ArrayInfo, target: str) -> Plan:
    outcome = (not recipe.copies, recipe.copies, size_of(recipe, info), recipe.writable, recipe.syncs)
    return Plan(info.backend, target, *outcome, recipe.route, _causes(recipe.obstacles, info))


def copy_required(recipe: Recipe, info: ArrayInfo, target: str) -> CopyRequiredError:
    remedy = recipe.obstacles[0].remedy if len(recipe.obstacles) == 1 else ""
    return CopyRequiredError(
        f"cannot share this {info.backend} array with {target}: {'; '.join(_causes(recipe.obstacles, info))}. "
        f"{remedy + ', or pass' if remedy else 'Pass'} copy=None to allow a copy "
        f"({format_bytes(size_of(recipe, info))})."
    )


def check(recipe: Recipe, info: ArrayInfo, target: Capabilities) -> None:
    """Raise what the recipe's checks find of this array."""
    if "refuse" in recipe.checks and info.refusal is not None:
        raise info.refusal
    if "check size" in recipe.checks and math.prod(info.shape) > (target.max_elements or 0):
        raise UnsupportedArrayError(
            f"{target.name} holds at most {target.max_elements} elements in an array, and this one has "
            f"{math.prod(info.shape)}. Convert it in slices."
        )
    if "require copy" in recipe.checks:
        raise copy_required(recipe, info, target.name)
