"""What may be borrowed for writing, and as what."""

from __future__ import annotations

from .._core import _layout
from .._core._errors import InvalidArgumentError, UnsupportedArrayError
from .._core._options import Options
from .._core._protocol import ArrayInfo, Capabilities
from ._recipe import Recipe

_REFUSALS = {
    "readonly": ("it is read-only", "Borrow a writable copy"),
    "immutable": ("it can never change", "Convert it with writable=True, and convert the result back"),
    "autograd": ("autograd may need its values", "Borrow x.detach()"),
}


def check_options(options: Options) -> None:
    if options.writable is False or options.donate:
        raise InvalidArgumentError("borrow() is for writing. Leave out writable=False and donate=True.")
    if options.literals or options.unsupported == "keep" or options.sparse is not None:
        raise InvalidArgumentError("borrow() writes to dense arrays. Leave out literals=, unsupported= and sparse=.")
    if options.part is not None:
        raise InvalidArgumentError('borrow() takes no part=. Borrow to_torch(x, part="local"), which shares.')


def check_loan(info: ArrayInfo, assignable: bool, recipe: Recipe, target: Capabilities) -> None:
    """`recipe` is that of an ordinary conversion. `assignable` says that the source's backend can write to it."""
    if info.fresh:
        cause, remedy = "it has no memory of its own to write to", "Make it an array first"
    elif not assignable:
        cause, remedy = _REFUSALS[info.access]
    elif recipe.copies and info.strides and _layout.may_overlap_itself(info.shape, info.strides, info.dtype.itemsize):
        cause, remedy = "its elements overlap, so a copy cannot be written back", "Borrow a contiguous copy"
    elif recipe.route == "identity" or target.access != "immutable":
        return
    else:
        raise InvalidArgumentError(
            f"cannot borrow as {target.name}: its arrays cannot be written. Borrow as numpy or torch."
        )
    raise UnsupportedArrayError(f"cannot borrow this {info.backend} array: {cause}. {remedy}.")
