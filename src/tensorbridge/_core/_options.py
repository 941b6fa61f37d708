"""The options that every conversion takes, checked in one place."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypedDict

from . import _dtypes
from ._dtypes import DType
from ._errors import InvalidArgumentError, check_choice

Mode = Literal["warn", "raise", "allow"]
Order = Literal["K", "C", "F"]
Literals = Literal["native", "exact"]
Unsupported = Literal["raise", "keep"]
Part = Literal["local", "whole"]
MODES = ("warn", "raise", "allow")

_CHOICES: dict[str, tuple[object, ...]] = {
    "copy": (None, True, False),
    "order": ("K", "C", "F"),
    "writable": (None, True, False),
    "donate": (False, True),
    "sync": (None, *MODES),
    "literals": (None, "native", "exact"),
    "unsupported": ("raise", "keep"),
    "sparse": (None, True, False),
    "part": (None, "local", "whole"),
}
# The array API's names for kinds, the wider before the narrower, which overrides it.
_KINDS = {
    "numeric": ("signed integer", "unsigned integer", "real floating", "complex floating"),
    "integral": ("signed integer", "unsigned integer"),
    **{kind: (kind,) for kind in ("bool", "signed integer", "unsigned integer", "real floating", "complex floating")},
}


class OptionArguments(TypedDict, total=False):
    copy: bool | None
    dtype: Any
    device: Any
    order: Order
    writable: bool | None
    donate: bool
    sync: Mode | None
    literals: Literals | None
    unsupported: Unsupported
    sparse: bool | None
    part: Part | None


class Options(NamedTuple):
    copy: bool | None = None
    dtype: DType | None = None
    device: Any = None
    order: str = "K"
    writable: bool | None = None
    donate: bool = False
    sync: str | None = None
    literals: str | None = None
    unsupported: str = "raise"
    sparse: bool | None = None
    part: str | None = None
    by_kind: tuple[tuple[str, DType], ...] = ()  # dtype=, if it was a mapping
    in_tree: bool = False  # the same options serve other arrays too
    of_result: bool = False  # it converts what an `accepts` function returned, so advice cannot be to pass an option
    in_background: bool = False  # another thread will finish, and must get the values as they were at the start

    def dtype_asked_for(self, source: DType) -> DType | None:
        return dict(self.by_kind).get(_dtypes.kind_of(source)) if self.by_kind else self.dtype


def parse(given: Mapping[str, Any]) -> Options:
    for name, value in given.items():
        if name in _CHOICES:
            check_choice(name, value, _CHOICES[name])
        elif name not in OptionArguments.__annotations__:
            known = ", ".join(OptionArguments.__annotations__)
            raise InvalidArgumentError(f"unknown option {name!r}. Use one of: {known}.")
    options, dtype = Options(**given), given.get("dtype")
    if isinstance(dtype, Mapping):
        return options._replace(dtype=None, by_kind=_parse_kinds(dtype))
    return options if dtype is None else options._replace(dtype=_dtypes.resolve(dtype))


def _parse_kinds(asked: Mapping[Any, Any]) -> tuple[tuple[str, DType], ...]:
    for name in asked:
        if name not in _KINDS:
            raise InvalidArgumentError(
                f"{name!r} in dtype= is not a kind of dtype. Use one of: {', '.join(map(repr, _KINDS))}."
            )
    casts = {kind: asked[name] for name, kinds in _KINDS.items() if name in asked for kind in kinds}
    return tuple((kind, _dtypes.plain(_dtypes.resolve(dtype))) for kind, dtype in casts.items() if dtype is not None)
