"""Calling a function later, once the values of its arguments have reached the host."""

from __future__ import annotations

import collections
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from .._core import _threads
from .._core._errors import InvalidArgumentError, check_choice
from .._core._imports import load
from .._core._options import Part, Unsupported
from .._core._text import type_name
from .._runtime._compilers import call_uncompiled
from ._deferred_arguments import join_tied, refuse_live, set_numpy_aside
from ._fetch import flatten, host_request, start_fetch
from ._fetch_worker import Fetched

# Set by `watch`. It gets the calls that a flush, or the end of a block, is about to wait for.
on_flush: Callable[[Sequence[Fetched[Any]]], None] | None = None


class deferred:
    """A stand-in for `function` that does not wait for its arguments, for use in a ``with`` block.

    ```python
    with bridge.deferred(print) as log:
        for step, batch in enumerate(batches):
            log(step, train_step(batch))
    ```

    Each call takes a snapshot of its arrays, as `fetch` does, and returns at once. `function` is called once they have
    arrived: during a later call, in `flush` or at the end of the block, on the thread that is doing that, and in order.
    An error from the computation or from `function` is raised there too. No call is lost when the block is left by an
    exception.

    Args:
        function: Gets Python numbers for arrays that have no axes, and NumPy arrays for the others. What it returns is
            dropped.
        to: A framework. `function` then gets that framework's arrays, on the host. NumPy's arrays and scalars stay
            NumPy's.
        max_pending: A call waits for the oldest when more than this many are outstanding.
        unsupported: With "keep", arrays that cannot be converted are passed as they are, and so are objects that
            cannot be opened, such as a module. `function` sees those as they are when it runs.
        part: With "local", `function` gets this process's part of an array that spans processes.
    """

    def __init__(
        self,
        function: Callable[..., object],
        /,
        *,
        to: Any = None,
        max_pending: int = 64,
        unsupported: Unsupported = "raise",
        part: Part | None = None,
    ) -> None:
        if not callable(function):
            raise InvalidArgumentError(f"a {type_name(function)} cannot be deferred. Pass a function, such as print.")
        if inspect.iscoroutinefunction(function):
            raise InvalidArgumentError("nothing would await a deferred coroutine. Use `await fetch(tree)` inside it.")
        if type(max_pending) is not int or max_pending < 1:
            raise InvalidArgumentError(f"max_pending={max_pending!r} is not allowed. Pass a whole number, 1 or more.")
        check_choice("unsupported", unsupported, ("raise", "keep"))
        check_choice("part", part, (None, "local", "whole"))
        self._function, self._max_pending, self._unsupported = function, max_pending, unsupported
        self._target, self._scalars = host_request("numpy" if to is None else to, unsupported), to is None
        self._part = part
        self._calls: collections.deque[Fetched[dict[Any, Any]]] = collections.deque()
        self._lock = _threads.Condition()  # for its `with` block, which Ctrl-C cannot leave locked
        self._is_open = self._is_calling = False

    def __enter__(self) -> deferred:
        if self._is_open:
            raise InvalidArgumentError("this deferred is already in use. Make another with deferred() to nest them.")
        self._is_open = True
        return self

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        """Queue a call of the function, and make the earlier ones whose values have arrived."""
        call_uncompiled(self._defer, args, kwargs)

    def flush(self) -> None:
        """Wait for all the calls so far, and make them."""
        call_uncompiled(self._flush)

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        errors, is_drained = [], False
        try:
            with self._lock:
                while self._calls and not self._is_calling:
                    try:
                        self.flush()
                    except Exception as error:
                        errors.append(error)
            is_drained = True
        finally:
            self._is_open = False
            # Only one exception can leave the block, and the first is the likeliest cause of the rest.
            if hidden := errors[kind is None and is_drained :]:
                message = "%d more deferred calls failed as the block ended. The first:"
                load("logging").getLogger("tensorbridge").error(message, len(hidden), exc_info=hidden[0])
        if errors and kind is None:
            raise errors[0]

    def _defer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # One dict, so that the path in an error names the argument.
        arguments = dict([*enumerate(args), *kwargs.items()])
        with self._lock:
            if not self._is_open:
                raise InvalidArgumentError(
                    "this call might never be made. Put it inside `with tensorbridge.deferred(function) as call:`."
                )
            self._calls.append(self._snapshot(arguments))
            self._call_all_but(self._max_pending)

    def _snapshot(self, arguments: dict[Any, Any]) -> Fetched[dict[Any, Any]]:
        flat, aside = flatten(arguments, self._target), None
        if self._unsupported != "keep":
            refuse_live(flat)
        if not self._scalars:  # with `to`, as for a checkpoint
            join_tied(flat.leaves)
            aside = set_numpy_aside(flat.leaves)
        return start_fetch(flat, self._target, self._scalars, self._unsupported, "deferred", self._part, aside)

    def _flush(self) -> None:
        with self._lock:
            if on_flush is not None and not self._is_calling:
                on_flush(self._calls)
            self._call_all_but(0)

    def _call_all_but(self, most: int) -> None:
        """Make calls until at most `most` are left, and then those that need no wait.

        The newest is left even so: a program must not come to rely on a promptness that it would lose on a GPU.
        """
        calls = self._calls
        with self._lock:
            if self._is_calling:  # the function has called its own stand-in
                return
            try:
                self._is_calling = True
                while len(calls) > most or (len(calls) > 1 and calls[0].done()):
                    calls[0].exception()  # the wait comes first, so that an interrupt in it loses no call
                    arguments = calls.popleft().result()
                    args = [arguments.pop(key) for key in list(arguments) if type(key) is int]
                    self._function(*args, **arguments)
            finally:
                self._is_calling = False
