"""Replacing an attribute of someone else's class or module for a while."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

_ABSENT = object()


class Impersonator:
    """A method that equals the one it wraps. Tensor subclasses look methods up in tables that they built earlier."""

    def __init__(self, original: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._original, self._wrapper = original, wrapper

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self._wrapper, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or self._original == other

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> Any:  # a function goes by its name, which now finds this
        return self.__dict__["__qualname__"] if inspect.isfunction(self._original) else self._original.__reduce__()


@contextlib.contextmanager
def replaced(owner: Any, attribute: str, replacement: Any) -> Iterator[None]:
    """If someone wraps the replacement meanwhile, theirs stays, so ours must then pass calls through."""
    before = vars(owner).get(attribute, _ABSENT)
    setattr(owner, attribute, replacement)
    try:
        yield
    finally:
        if vars(owner).get(attribute) is replacement:
            if before is _ABSENT:
                delattr(owner, attribute)
            else:
                setattr(owner, attribute, before)
