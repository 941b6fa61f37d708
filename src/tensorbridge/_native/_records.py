"""The records that the accelerator reads. accelerator.h declares the same names, which are compared at import."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

Function = Callable[..., Any]


class Leaf(enum.IntEnum):
    """What a tree does with an object of some type."""

    KEPT = 0
    ARRAY = 1
    NUMBER = 2  # an array too, but equal numbers are often one object, and must not become one array
    UNKNOWN = 3  # only an instance can say


class Action(enum.IntEnum):
    """The recipes that C can run. From TRANSFORM on, it only calls the recipe's `step`."""

    KEEP = 0
    VIEW = 1
    COPY = 2
    TRANSFORM = 3
    HAND_OVER = 4
    SEND = 5
    RECEIVE = 6


class Exchange(NamedTuple):
    """How to read a tensor through DLPack's C exchange API, which gives a layout but keeps nothing alive."""

    api: int  # the address of its table
    storage: Function  # of the tensor: holding it keeps the memory, unless it is resized
    start: Function  # of the storage, as are the next two
    nbytes: Function
    resizable: Function
    is_negated: Function  # of the tensor: flags that the layout does not show
    is_conjugated: Function
    lock: Function  # gives a NumPy view, which ends resizing; it refuses those flags
    lock_detached: Function  # the same for a tensor that needs a gradient; for those flags it gives other memory
    lock_extended: Function  # the same for the dtypes that NumPy lacks


class NativeReader(NamedTuple):
    """What C needs to read one type of array for one request. The first three fields are the Reader's."""

    as_is: Function | bool
    fast: Function | None
    exchange: Exchange | None
    leaf: Leaf
    alignment: int  # the target's
    context: Function | None  # gives what else a recipe depends on, such as the current GPU, as an object to compare


class Kernel(NamedTuple):
    """What the copy kernel does to each element."""

    swap: int = 0  # bytes to reverse at a time
    cast: int = -1  # the cast's number, if there is one
    lanes: int = 1  # casts for each element


class Output(NamedTuple):
    """The host memory that a recipe gives to the target."""

    dtype: Any  # None: the source's own
    type_code: int  # DLPack's, or -1 for what is no number
    order: str
    alignment: int
    kernel: Kernel | None  # None leaves a copy to NumPy
    read_only: bool


class Adopter(NamedTuple):
    """The ways from a view to the target's array. C takes the last that is given, and Python the first."""

    from_view: Function | None = None  # None: the view is the result
    from_capsule: Function | None = None
    exchange_api: int | None = None
    is_tracing: Function | None = None  # if it says so, only `from_view` will do


class NativeRecipe(NamedTuple):
    """A recipe that C can run."""

    action: Action
    copies: bool
    ties: bool
    loss: str | None
    output: Output
    adopter: Adopter
    step: Function | None = None
    send_bytes: Function | None = None  # SEND's step for a small array that needs no change
    open_view: Function | None = None  # gives the View of a download, which Python starts together with others


def declarations() -> dict[str, str]:
    """Each of the above as accelerator.h must spell it."""
    records = (Exchange, NativeReader, Kernel, Output, Adopter, NativeRecipe)
    fields = {kind.__name__: [f"*{name}" for name in kind._fields] for kind in records}
    fields |= {kind.__name__: [f"{kind.__name__.upper()}_{each.name}" for each in kind] for kind in (Leaf, Action)}
    return {name: ", ".join(each) for name, each in fields.items()}
