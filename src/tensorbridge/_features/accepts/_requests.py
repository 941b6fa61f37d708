"""The conversions that one `accepts` function asks of the engine, each put together once."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from ..._core._dtypes import DType
from ..._distributed import spans_processes
from ..._runtime._cache import Request, request_at
from ..._runtime._targets import Target
from ...backends import _registry

Overrides = tuple[tuple[str, Any], ...]
_MOST_REQUESTS = 64
_NOT_FOR_LOANS = ("writable", "donate", "unsupported", "sparse")
_all: weakref.WeakSet[Requests] = weakref.WeakSet()


def _forget() -> None:
    for each in list(_all):
        each.known.clear()


_registry.on_register.append(_forget)


def _once(make: Callable[..., Request]) -> Callable[..., Request]:
    """Keep what a method of `Requests` gives, by its arguments."""

    @functools.wraps(make)
    def find(self: Requests, *arguments: Any) -> Request:
        try:
            return self.known[make, arguments]
        except KeyError:
            if len(self.known) >= _MOST_REQUESTS:
                self.known.clear()
            return self.known.setdefault((make, arguments), make(self, *arguments))
        except TypeError:  # a device that cannot be hashed
            return make(self, *arguments)

    return find


class Requests:
    """Makes the requests of a function that is written for `backend`, and was decorated with `options`."""

    def __init__(self, backend: str, options: dict[str, Any]) -> None:
        self._backend, self.literal_options = backend, options
        # In a tree, literals= would make an array of every number, and so of every width and axis.
        self.options = {name: value for name, value in options.items() if name != "literals"}
        self.loan_options = {name: value for name, value in self.options.items() if name not in _NOT_FOR_LOANS}
        self.known: dict[Any, Request] = {}
        _all.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Requests, (self._backend, self.literal_options)

    def _part_at(self, home: Target) -> str | None:
        """The function got whole arrays, so its results are whole too."""
        return "whole" if spans_processes(*home) else None

    @_once
    def for_arguments(self, overrides: Overrides = ()) -> Request:
        return request_at(self._backend, self.options | dict(overrides))

    @_once
    def for_literals(self) -> Request:
        return request_at(self._backend, self.literal_options)

    @_once
    def for_shared_loans(self) -> Request:
        """For an argument of inplace= whose own memory the function can be given."""
        return request_at(self._backend, self.loan_options | {"copy": False, "writable": True})

    @_once
    def for_results(self, home: Target, on_host: bool, copy: bool, unsupported: str) -> Request:
        # Waiting on the host for the function's own result is what calling it means.
        sync = "allow" if on_host else self.options.get("sync")
        options = {"sync": sync, "unsupported": unsupported, "copy": copy or None, "part": self._part_at(home)}
        if home[0].name != self._backend and home[0].capabilities().access != "immutable":
            options["writable"] = True  # as a result of the caller's own framework would be
        return request_at(home, options).variant(of_result=True)

    @_once
    def for_seeds(self, copy: bool) -> Request:
        """For tangents and cotangents."""
        return request_at(self._backend, {"sync": "allow", "device": self.options.get("device"), "copy": copy or None})

    @_once
    def for_derivatives(self, home: Target, dtype: DType | None) -> Request:
        """They are ours alone, so they are given away."""
        writable = home[0].capabilities().access != "immutable" or None
        return request_at(
            home, {"sync": "allow", "donate": True, "writable": writable, "dtype": dtype, "part": self._part_at(home)}
        )

    @_once
    def for_graph(self, to: str, donate: bool) -> Request:
        """For what a callback returns."""
        return request_at(to, {"sync": "allow", "donate": donate})
