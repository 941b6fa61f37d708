"""The kinds of input that are measured, one file each. A case names its kind in the place of a layout."""

from __future__ import annotations

from ._array import Array
from ._batches import Batches
from ._sampled import Sampled
from ._sources import List, Table
from ._sparse import Sparse
from ._tree import Tree

__all__ = ["INPUTS", "Array", "Sampled", "kind_of"]

_BY_LAYOUT = {"list": List(), "table": Table(), "tree": Tree(), "sparse": Sparse(), "batches": Batches()}

# For each choice of `inputs`: the layout that its rows have, the source if not the pair's, and the package it needs.
INPUTS: dict[str, tuple[str | None, str | None, str | None]] = {
    "array": (None, None, None),
    "list": ("list", "python", None),
    "pandas": ("table", "pandas", "pandas"),
    "polars": ("table", "polars", "polars"),
    "pyarrow": ("table", "pyarrow", "pyarrow"),
    "tree": ("tree", None, None),
    "sparse": ("sparse", None, "scipy"),
    "batches": ("batches", None, None),
}


def kind_of(layout: str) -> Array:
    return _BY_LAYOUT.get(layout) or Array()
