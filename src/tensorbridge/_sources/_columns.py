"""Columns of Arrow, polars and pandas: where their nulls can hide, and which nested ones are really dense."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._core._dtypes import NDArray
from .._core._hooks import FastRead
from .._core._view import reraise
from . import _protocols


def arrow_has_nulls(x: Any) -> bool:
    """`null_count` sees only the top level."""
    kind = x.type
    if x.null_count:
        return True
    if not (kind.num_fields or hasattr(kind, "value_type") or hasattr(kind, "storage_type")):
        return False
    if hasattr(x, "chunks"):
        return any(map(arrow_has_nulls, x.chunks))
    if hasattr(x, "storage"):
        return arrow_has_nulls(x.storage)
    if hasattr(x, "dictionary"):
        return arrow_has_nulls(x.dictionary) and arrow_has_nulls(x.dictionary_decode())
    if hasattr(x, "run_ends"):
        return arrow_has_nulls(x.values.slice(x.find_physical_offset(), x.find_physical_length()))
    children = x.flatten() if hasattr(x, "flatten") and not hasattr(x, "keys") else []
    return any(map(arrow_has_nulls, children if isinstance(children, list) else [children]))


def polars_has_nulls(x: Any) -> bool:
    if x.null_count() or not x.dtype.is_nested() or not len(x):
        return bool(x.null_count())
    if hasattr(x.dtype, "fields"):
        return any(map(polars_has_nulls, x.struct.unnest().get_columns()))
    lengths = x.arr.len() if hasattr(x.dtype, "size") else x.list.len()
    rows = x.filter(lengths > 0)  # an empty row would explode to a null
    return bool(len(rows)) and polars_has_nulls(rows.explode())


def pandas_has_nulls(x: Any) -> bool:
    """In a plain NumPy column, NaN is a value. In any other, a missing entry is a mask."""
    if isinstance(x.dtype, np.dtype):
        return False
    return bool(x.isna().any()) or (hasattr(x.dtype, "pyarrow_dtype") and arrow_has_nulls(_as_arrow(x)))


def _as_arrow(x: Any) -> Any:
    return getattr(x, "array", x).__arrow_array__()


def _has_fixed_rows(kind: Any) -> bool:
    """Whether an Arrow type is a tensor, or a list of fixed size, of numbers."""
    kind = getattr(kind, "storage_type", kind)
    if not hasattr(kind, "list_size"):
        return False
    inner = kind.value_type
    return _has_fixed_rows(inner) or str(inner).startswith(("bool", "int", "uint", "halffloat", "float", "double"))


def _rows(x: Any, kind: Any) -> NDArray:
    """`x` is an array of type `kind`, or the storage of one."""
    x = getattr(x, "storage", x)
    if not _has_fixed_rows(kind):
        return x.to_numpy(zero_copy_only=False)
    items = _rows(x.flatten(), x.type.value_type)
    if not hasattr(kind, "permutation"):
        return items.reshape(len(x), x.type.list_size, *items.shape[1:])
    tensors = items.reshape(len(x), *kind.shape)
    return tensors.transpose(0, *(axis + 1 for axis in kind.permutation)) if kind.permutation else tensors


def read_arrow(x: Any) -> FastRead | None:
    kind = x.type
    if arrow_has_nulls(x):
        raise _protocols.nulls_error(x)
    if not _has_fixed_rows(kind):
        return _protocols.read(False, x)
    try:
        chunks = getattr(x, "chunks", [x]) or [x.cast(getattr(kind, "storage_type", kind)).combine_chunks()]
        parts = [_rows(chunk, kind) for chunk in chunks]
    except Exception as error:
        reraise(x, error)
    rows = parts[0] if len(parts) == 1 else np.concatenate(parts)
    return "built" if rows.flags.writeable else "readonly", rows  # Arrow's own memory is never writable


def read_polars(x: Any) -> FastRead | None:
    if polars_has_nulls(x):
        raise _protocols.nulls_error(x)
    return _protocols.read(False, x)


def read_pandas(x: Any) -> FastRead | None:
    if pandas_has_nulls(x):
        raise _protocols.nulls_error(x)
    if _has_fixed_rows(getattr(x.dtype, "pyarrow_dtype", None)):
        return read_arrow(_as_arrow(x))
    return _protocols.read(False, x)
