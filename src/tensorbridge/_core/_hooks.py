"""Records through which a backend serves the readers, `watch` and trees."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any, Literal, NamedTuple

from .._native import accelerator
from .._native._records import Exchange


class FastRead(NamedTuple):
    """What a fast reader found. A plug-in gives a plain pair."""

    access: str  # as in ArrayInfo; or "built", for memory that was made for this call
    memory: Any  # a NumPy view or a memoryview; with an Exchange, a tensor; for CUDA memory, a capsule


FastReader = Callable[[Any], FastRead | None]
Allocator = Callable[[tuple[int, ...], tuple[int, ...] | None], tuple[Any, int]]


def checked(reader: FastReader, checks: Iterable[tuple[Any, Set[Any]]], access: str, memory: Any = None) -> FastReader:
    """`reader`, sped up: where each question has an allowed answer, C gives ``(access, memory(x))`` for it."""
    return functools.partial(accelerator.read_checked, reader, tuple(checks), access, memory) if accelerator else reader


class TypeTraits(NamedTuple):
    """How a framework's arrays of one type are read. The first three apply when that framework is the target too."""

    is_intact: Callable[[Any], bool] | bool = False  # it may go back unread to a caller who asks for nothing
    is_ordinary: Callable[[Any], bool] | bool = False  # no tape or trace sets it apart, so the fast reader will do
    is_subclass: bool = False  # only `transform` may copy it, because that keeps its class
    exchange: Exchange | None = None  # how C reads what the fast reader gives, if that is a tensor


class Blocker(NamedTuple):
    """A method of a framework's array that needs its values on the host, for `watch` to wrap."""

    owner: type
    attribute: str
    copies: bool = False
    """It copies the whole array, even a finished one."""
    applies: Callable[..., bool] | None = None
    """Given the call's arguments, whether this call blocks."""
    harmless: Callable[[Any], bool] | None = None
    """A quick test that lets an array straight through."""


# Why the host waits: to read values, to size a result, to copy to the device, or for an operator's status.
Cause = Literal["values", "shape", "upload", "check"]


class Wait(NamedTuple):
    op: str
    array: Any
    cause: Cause = "values"
    blocks: bool = True  # False for an upload to a device that has nothing queued


Observe = Callable[[Wait, Callable[[], Any]], Any]  # runs the call, and tells the watches

# Keys for error messages, children, and the function that rebuilds the node from new children.
TreeNode = tuple[Sequence[Any], Sequence[Any], Callable[[list[Any]], Any]]
