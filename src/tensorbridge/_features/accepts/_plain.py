"""Calls whose arrays are all of one other framework and in one place, with nothing following them.

Most calls are so. They need no `Call`, which takes four times as long.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._core._errors import BridgeError
from ..._runtime import _executor
from ..._runtime._cache import request_at
from ..._runtime._targets import Target
from ..._sources._native_dtypes import NUMBERS
from ...backends import _registry
from ._arguments import Arguments


def _common_home(arguments: Arguments, arrays: list[Any]) -> Target | None:
    """The framework and device of `arrays`, in which it also cuts the gradients that are to be detached."""
    contract, home = arguments.contract, None
    follows = contract.mixed == "follow" and contract.follow is None
    for n, x in enumerate(arrays):
        kind = type(x)
        if n in arguments.literals:
            if not (kind in NUMBERS or (follows and kind in (list, tuple) and NUMBERS.issuperset(map(type, x)))):
                return None
            arrays[n] = None
        elif not (follows and kind is np.ndarray):
            backend = _registry.find(x)
            if backend is None or backend.name == contract.backend or (tape := backend._tape_hooks()).is_symbolic(x):
                return None
            if tape.is_differentiated(x):
                if not contract.detach:
                    return None
                arrays[n] = tape.stop_gradient(x)
            here = backend, backend.device_of(x)
            if home is not None and here != home:
                return None
            home = here
    if (follows or arguments.literals) and home is not None and not (home[1] and home[1].is_host):
        return None  # what gives way would have to join the others on their device
    return home


def convert_arguments(arguments: Arguments) -> tuple[Target, list[Any]] | None:
    """Where the result belongs, and what was found as arrays of the function's framework. None unless it is plain."""
    contract, arrays = arguments.contract, list(arguments.found)
    home = None if contract.inplace else _common_home(arguments, arrays)
    if home is None:
        return None

    def locate(error: BridgeError, n: int) -> BridgeError:
        return contract.locate(error, arguments.describe(*arguments.places[n]))

    converted = _executor.start(arrays, request_at(contract.backend, contract.options), locate, contract.name).finish()
    for n in arguments.literals:
        try:
            converted[n] = _executor.convert(arguments.found[n], request_at(contract.backend, contract.literal_options))
        except BridgeError as error:
            raise locate(error, n) from error
    return home, converted
