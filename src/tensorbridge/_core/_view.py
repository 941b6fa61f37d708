"""An array as it has been read, and the reader that is chosen for its type."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .._native import accelerator
from .._native._records import Exchange
from . import _facts, _memory
from ._dtypes import DType, NDArray
from ._errors import BridgeError, UnsupportedArrayError
from ._facts import SourceState, shared_state
from ._hooks import FastRead, FastReader
from ._protocol import ArrayInfo, Backend
from ._text import type_name

_ACCESSES = ("readonly", "immutable", "autograd", "queued")
_CAPSULE = type(np.zeros(0).__dlpack__())
States = Mapping[str, tuple[SourceState, SourceState]]


class View:
    """One array, described, with its memory held for as long as this lives."""

    host: NDArray | None = None  # the memory itself, if it is finished and on the host

    def __init__(self, backend: Backend, array: Any, held: Any, info: ArrayInfo, loss: str | None = None) -> None:
        self.backend, self.array = backend, array  # what came, as an array of the backend that reads it
        self.held = held  # a handle on the same memory that no other thread can point elsewhere
        self.info, self.state = info, _facts.state_of(info, backend, loss)

    def facts(self, alignment: int) -> tuple[SourceState, DType, int]:
        """The fields of its Facts, for a target with this alignment."""
        return self.state, self.info.dtype, _facts.layout_class(self.info, alignment)

    def share(self) -> NDArray:
        """A NumPy view that may outlive the call. It waits if it must."""
        self.backend.wait(self.held)
        return self.backend.export(self.held)

    def pieces(self) -> Iterable[tuple[Any, NDArray]]:
        """The values on the host, as (index, array) parts to be read at once. It waits if it must."""
        if self.state.carrier.downloads_in_place:
            landed = _memory.allocate(self.info.shape, self.info.dtype)
            self.backend.download(self.held, landed)
            return [(..., landed)]
        self.backend.wait(self.held)
        return self.backend._pieces(self.held, self.info)

    def values(self) -> NDArray:
        """The pieces as one array."""
        parts = list(self.pieces())
        if len(parts) == 1:
            return parts[0][1]
        whole = np.empty(self.info.shape, self.info.dtype)
        for index, piece in parts:
            whole[index] = piece
        return whole


class HostView(View):
    """A finished host array, as a fast reader found it. It is described only if someone asks."""

    host: NDArray

    def __init__(self, backend: Backend, array: Any, host: NDArray, state: SourceState) -> None:
        self.backend, self.array, self.held, self.host, self.state = backend, array, array, host, state

    @property
    def info(self) -> ArrayInfo:  # type: ignore[override]
        host, state = self.host, self.state
        layout = (host.shape, host.dtype, host.strides, _memory.address_of(host))
        return ArrayInfo(state.name, *layout, access=state.access, obstacle=state.obstacle, fresh=state.fresh)

    def facts(self, alignment: int) -> tuple[SourceState, DType, int]:
        host, flags = self.host, self.host.flags
        plain = flags.c_contiguous and flags.aligned and host.size and host.dtype.kind in "biuf"
        if plain and (alignment == 1 or not _memory.address_of(host) % alignment):
            return self.state, host.dtype, _facts.ROW if flags.f_contiguous else _facts.ROWS
        return self.state, host.dtype, _facts.layout_class(self.info, alignment)

    def share(self) -> NDArray:
        return self.host

    def pieces(self) -> Iterable[tuple[Any, NDArray]]:
        return [(..., self.host)]


class Reader(NamedTuple):
    """How arrays of one type are read."""

    backend: Backend  # reads what `fast` gives
    full: Callable[[Any], View]
    fast: FastReader | None = None  # None, or a None from it, leaves the array to `full`
    states: States = MappingProxyType({})  # what each access means, for writable memory and for read-only
    exchange: Exchange | None = None
    owned: bool = False  # the type is that backend's own
    is_array: bool = False  # False: only an instance can say, or it never is one
    as_is: Callable[[Any], bool] | bool = False  # given a request: whether an array goes back unread

    def read_fast(self, x: Any) -> FastRead | None:
        return None if self.fast is None else self.fast(x)

    def peek(self, x: Any) -> NDArray | None:
        """The values of a finished host array, to be read at once; or None, which proves nothing."""
        found = self.read_fast(x)
        if found is None or type(found[1]) is _CAPSULE:
            return None
        return _as_array(x, found[1]) if self.exchange is None else accelerator.peek(self.exchange, found[1])

    def open(self, x: Any, found: Any = ...) -> View:
        """Read `x`. `found` is the fast reader's answer, if it has been asked."""
        found = self.read_fast(x) if found is ... else found
        if found is None or self.exchange is not None or type(found[1]) is _CAPSULE:
            return self.full(x)
        access, host = found[0], _as_array(x, found[1])
        return HostView(
            self.backend, x if self.owned else host, host, self.states[access][not _memory.is_writable(host)]
        )


def _as_array(x: object, memory: Any) -> NDArray:
    try:
        return np.asarray(memory)
    except Exception as error:  # a buffer's format
        reraise(x, error)


def reraise(x: object, error: Exception) -> NoReturn:
    """Turn another library's failure to give its array into an error of ours."""
    if isinstance(error, BridgeError | MemoryError):
        raise error
    raise UnsupportedArrayError(
        f"cannot read this {type_name(x)} ({type(error).__name__}: {error}). Convert it to NumPy with its own library."
    ) from error


def host_states(name: str, reader: str, why_built: str) -> States:
    """The states of finished host arrays, by the access that a fast reader gives."""
    states = {access: (shared_state(name, reader, access),) * 2 for access in _ACCESSES}
    states["writable"] = (shared_state(name, reader, "writable"), states["readonly"][0])
    built = (
        shared_state(name, reader, "writable", why_built, True),
        shared_state(name, reader, "readonly", why_built, True),
    )
    return {**states, "built": built}
