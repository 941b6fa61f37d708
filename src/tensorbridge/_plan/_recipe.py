"""A decision of the planner, as data."""

from __future__ import annotations

from typing import Literal, NamedTuple

from .._core._devices import Device
from .._core._dtypes import DType

Check = Literal["refuse", "check size", "require copy", "check integers", "check objects"]
Step = Literal[
    "keep",  # the source is the result
    "transform",  # the framework's own operation
    "check fit",  # that narrowing loses no value, by the source's own operations
    "compact",  # a dense copy, where the array is
    "copy at source",
    "hold back",  # put the later writes of another library behind the copy
    "hand over",  # by DLPack, on a device
    "copy at target",
    "locate",  # wait for an address, and follow the recipe that then applies
    "view",
    "empty",
    "gather",  # the values on the host, as they come
    "copy",  # the same, in the planned dtype and order
    "receive",  # from a GPU, through pinned memory, in the planned dtype and order
    "protect",
    "adopt",
    "send",  # to a GPU, as "receive"
    "upload",  # by the target's own operation
    "warn of loss",
    "warn of layout",
]


class Obstacle(NamedTuple):
    """A reason to copy, and what would remove it. With a `boundary`, the cause has {} for the distance past it."""

    cause: str
    remedy: str = ""
    boundary: int = 0


class Recipe(NamedTuple):
    route: str
    checks: tuple[Check, ...]  # these need the array itself, and come before any step
    steps: tuple[Step, ...]
    device: Device
    dtype: DType | None = None  # None: the source's own, with any metadata that it has
    order: str = "K"
    narrows: bool = False
    remedy: str | None = None  # if it narrows: what to do about a value that does not fit
    loss: str | None = None  # the warning, if floats are narrowed or a unit is dropped
    copies: int = 0
    syncs: bool | None = False
    writable: bool = False
    obstacles: tuple[Obstacle, ...] = ()
    ties: bool = False  # two arrays over the same elements become one
    leaves_device: bool = False  # the values come to the host, for good or on their way
    upload_waits: bool = False  # the target first waits for what its device has queued
