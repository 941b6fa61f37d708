"""Adapting a type's reader to a request: how an array is read depends a little on where it is going."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from .._core import _dtypes
from .._core._devices import Device
from .._core._errors import BridgeError, is_unholdable
from .._core._facts import SourceState
from .._core._hooks import FastRead
from .._core._options import Options
from .._core._protocol import Backend
from .._core._view import Reader, View
from .._plan import _obstacles, _rules
from . import _literals, _native_dtypes, _sparse, _sparse_inside, _tables
from ._readers import guarded, item_reader


def for_target(reader: Reader, x: Any, target: Backend, device: Device | None, options: Options) -> Reader:
    """The reader for arrays of the type of `x` on their way to `target`."""
    if reader.owned:
        return _for_own_framework(reader, type(x), device, options) if reader.backend is target else reader
    if _obstacles.asks_nothing(options) and target.owns(x):
        return _sparing_lazy_arrays(reader, target, device)
    return _for_unowned(reader, type(x), target, device, options)


def _for_own_framework(reader: Reader, kind: type, device: Device | None, options: Options) -> Reader:
    """The target's own arrays may need no reading at all, or more than a fast reader does."""
    traits, fast = reader.backend._traits(kind), reader.fast
    if traits.is_subclass:
        states = {access: tuple(map(_as_traced, pair)) for access, pair in reader.states.items()}
        reader = reader._replace(states=states, full=functools.partial(_open_as_traced, reader))  # type: ignore[arg-type]
    if fast is not None and callable(is_ordinary := traits.is_ordinary):
        reader = reader._replace(fast=lambda x: fast(x) if is_ordinary(x) else None)
    unread = device is None and _rules.returns_unread(reader.backend.capabilities(), options)
    return reader._replace(as_is=unread and traits.is_intact, fast=reader.fast if traits.is_ordinary else None)


def _as_traced(state: SourceState) -> SourceState:
    return dataclasses.replace(state, traced=True)


def _open_as_traced(reader: Reader, x: Any) -> View:
    view = reader.full(x)
    if view.info.refusal is not None and view.info.address is None:  # its framework could not read it either
        return view
    return View(view.backend, x, view.held, view.info._replace(traced=True), view.state.loss)


def _sparing_lazy_arrays(reader: Reader, target: Backend, device: Device | None) -> Reader:
    """Reading an array of an array-API library through its protocols may compute it."""

    def stays(x: Any) -> bool:
        return device is None or target.resolve_device(device) == target.device_of(x)

    def full(x: Any) -> View:
        return View(target, x, x, target.describe(x)) if stays(x) else reader.open(x)

    return reader._replace(fast=None, as_is=stays, full=full)


def _for_unowned(reader: Reader, kind: type, target: Backend, device: Device | None, options: Options) -> Reader:
    keeps = options.unsupported == "keep"
    if _sparse.matrix_backend(kind) and options.sparse is not None:
        stays = _sparse.matrix_backend(kind) == target.name and device is None and options.writable is None
        return reader._replace(
            fast=None, is_array=True, as_is=stays and _obstacles.asks_nothing(options._replace(order="K"))
        )
    is_text = issubclass(kind, str) and options.dtype is None and not _holds_text(target)
    if keeps and (kind is type(None) or is_text or _sparse.matrix_backend(kind)):
        reader = reader._replace(as_is=True)
    if not reader.is_array and _literals.is_literal(kind):
        reader = _for_literals(reader, kind, target, options)
    elif options.literals and reader.backend._constructor_hooks().size_converter(kind):
        reader = reader._replace(is_array=True)
    if _tables.is_table(kind):
        reader = guarded(_tables.reader_for(kind, reader, _tables.Wanted.of(target.capabilities(), options)), kind)
    if options.sparse is not None and _sparse_inside.may_hold(kind):
        reader = _sparing_sparse_contents(reader, options.sparse)
    return _refusing_late(reader) if keeps else reader


def _sparing_sparse_contents(reader: Reader, stays_sparse: bool) -> Reader:
    """A fast reader would make them dense, before the executor could see them."""
    return reader._replace(fast=lambda x: None if _sparse_inside.holds(x, stays_sparse) else reader.read_fast(x))


def _holds_text(target: Backend) -> bool:
    dtypes = target.capabilities().dtypes
    return dtypes is None or _dtypes.STRING in dtypes


def _for_literals(reader: Reader, kind: type, target: Backend, options: Options) -> Reader:
    asked = options.dtype_asked_for(_dtypes.resolve("int64"))
    rounds = asked is not None and _dtypes.is_inexact(asked)
    fast = _literals.fast_reader(kind, item_reader, target, rounds)
    if options.literals:
        fast = _literals.through_list(kind, functools.partial(_native_dtypes.read, fast, target, options))
    is_leaf = bool(options.literals) and issubclass(kind, int | float | complex)
    stack = functools.partial(_literals.open_stack, item_reader, target=target, rounds=rounds)
    return reader._replace(fast=fast, full=stack, is_array=is_leaf)


def _refusing_late(reader: Reader) -> Reader:
    """The accelerator would raise a fast reader's refusal. The executor, which calls `full`, can keep the object."""

    def fast(x: Any) -> FastRead | None:
        try:
            return reader.read_fast(x)
        except BridgeError as error:
            if is_unholdable(error):
                return None
            raise

    return reader._replace(fast=fast, full=reader.open)
