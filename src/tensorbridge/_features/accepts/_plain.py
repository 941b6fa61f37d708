"""Calls whose arrays are all of one other framework and in one place, with nothing following them.

Most calls are so. They need no `Call`, which takes four times as long.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._core._devices import Device
from ..._core._errors import BridgeError
from ..._core._protocol import Backend
from ..._runtime import _executor
from ..._runtime._targets import Target
from ..._sources._native_dtypes import NUMBERS
from ...backends import _registry
from . import _results
from ._arguments import Arguments
from ._contract import WRITTEN_AT_ONCE, Role

NOT_PLAIN = object()
_LENT = Role.LENT
_MAX_TYPES = 256


class _Owner(NamedTuple):
    """The backend of a type of array, and what each call asks of it."""

    backend: Backend
    is_symbolic: Callable[[Any], bool]
    is_differentiated: Callable[[Any], bool]
    stop_gradient: Callable[[Any], Any]
    device_of: Callable[[Any], Device | None]
    note_written: Callable[[Any], None]


_owners: dict[type, _Owner] = {}
_registry.on_register.append(_owners.clear)


def _find_owner(x: Any) -> _Owner | None:
    backend = _registry.find(x)
    if backend is None:
        return None
    if len(_owners) >= _MAX_TYPES:
        _owners.clear()
    tape = backend._tape_hooks()
    owner = _owners[type(x)] = _Owner(
        backend=backend,
        is_symbolic=tape.is_symbolic,
        is_differentiated=tape.is_differentiated,
        stop_gradient=tape.stop_gradient,
        device_of=backend.device_of,
        note_written=backend._storage_hooks().note_written,
    )
    return owner


def _common_home(arguments: Arguments, arrays: list[Any]) -> Target | None:
    """The framework and device of `arrays`, in which it also cuts the gradients that are to be detached."""
    contract, literals, home = arguments.contract, arguments.literals, None
    follows = contract.mixed == "follow" and contract.follow is None
    for n, x in enumerate(arrays):
        kind = type(x)
        if n in literals:
            if not (kind in NUMBERS or (follows and kind in (list, tuple) and NUMBERS.issuperset(map(type, x)))):
                return None
            arrays[n] = None
        elif not (follows and kind is np.ndarray):
            owner = _owners.get(kind) or _find_owner(x)
            if owner is None or owner.backend.name == contract.backend or owner.is_symbolic(x):
                return None
            if owner.is_differentiated(x):
                if not contract.detach or contract.inplace:
                    return None
                arrays[n] = owner.stop_gradient(x)
            here = owner.backend, owner.device_of(x)
            if home is not None and here != home:
                return None
            home = here
    if (follows or literals or contract.inplace) and home is not None and not (home[1] and home[1].is_host):
        return None  # what gives way would have to join the others on their device, and a loan to order streams
    return home


def _lend(arguments: Arguments, arrays: list[Any], home: Target) -> dict[int, tuple[Any, Any]] | None:
    """Put a loan in the place of each array of inplace=, and give each with its array, by the loan's id.

    None unless all are whole arguments whose memory the function can write to, so that nothing is written back.
    """
    contract, lent = arguments.contract, {}
    if not contract.shares_loans or home[0].capabilities().access not in WRITTEN_AT_ONCE:
        return None
    for n, (key, _) in enumerate(arguments.places):
        if contract.roles[key] is _LENT:
            x = arrays[n]
            if not arguments.is_whole(key) or type(x) not in _owners or list(map(id, arrays)).count(id(x)) > 1:
                return None
            try:
                arrays[n] = loan = _executor.convert(x, contract.requests.for_shared_loans())
            except BridgeError:
                return None
            lent[id(loan)] = loan, x
    return lent


def call(arguments: Arguments) -> Any:
    """The function's result for its caller; or `NOT_PLAIN`, and then the function has not run."""
    contract, arrays = arguments.contract, list(arguments.found)
    home = _common_home(arguments, arrays)
    if home is None or (lent := _lend(arguments, arrays, home) if contract.inplace else {}) is None:
        return NOT_PLAIN
    if not lent:
        arrays = _executor.start(arrays, contract.requests.for_arguments(), arguments.locate, contract.name).finish()
    elif len(lent) < len(arrays):
        others = [None if id(x) in lent else x for x in arrays]
        others = _executor.start(others, contract.requests.for_arguments(), arguments.locate, contract.name).finish()
        arrays = [x if id(x) in lent else other for x, other in zip(arrays, others, strict=True)]
    for n in arguments.literals:
        try:
            arrays[n] = _executor.convert(arguments.found[n], contract.requests.for_literals())
        except BridgeError as error:
            raise arguments.locate(error, n) from error
    args, kwargs = arguments.replace(arrays)
    try:
        result = contract.function(*args, **kwargs)
    except RuntimeError as error:
        contract.advise(error, arrays)
        raise
    finally:
        for _, x in lent.values():
            (_owners.get(type(x)) or _find_owner(x)).note_written(x)  # type: ignore[union-attr]
    if arguments.trees:
        arguments.warn_of_writes(arrays, args, kwargs, result)
    return _results.convert(contract, home, result, lent, arguments)
