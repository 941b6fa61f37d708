"""A column of a Hugging Face `Dataset`, which is an Arrow column unless reading it runs code."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_STORED = frozenset({"Value", "ClassLabel", "Array2D", "Array3D", "Array4D", "Array5D"})
_LISTS = frozenset({"List", "LargeList", "Sequence"})


def arrow_column(x: Any) -> Any:
    """None if a format, a transform or a decoder stands between what is stored and the column's values."""
    names, dataset = [x.column_name], x.source
    while hasattr(dataset, "column_name"):  # a field of a struct
        names.insert(0, dataset.column_name)
        dataset = dataset.source
    if dataset.format["type"] not in (None, "arrow") or not _is_stored(x.features):
        return None
    column = dataset.with_format("arrow")[names[0]]
    for name in names[1:]:
        column = column.flatten()[column.type.get_field_index(name)]
    return column


def _is_stored(feature: Any) -> bool:
    if isinstance(feature, Mapping):
        return all(map(_is_stored, feature.values()))
    name = type(feature).__name__
    return _is_stored(feature.feature) if name in _LISTS else name in _STORED
