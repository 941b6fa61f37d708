"""What type checkers are told of a tree's leaves. Nothing here runs."""

from __future__ import annotations

from typing import Any, Protocol


class AnyArray(Protocol):
    """An array of any framework."""

    @property
    def shape(self) -> Any: ...
    @property
    def dtype(self) -> Any: ...
    def __array__(self) -> Any: ...
