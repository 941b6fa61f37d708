"""jax.experimental.sparse."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ..._core._imports import load
from ..._core._sparse import Format, Parts, SparseAdapter
from ._placement import x64

_MODULE = "jax.experimental.sparse"  # slow to import, and not needed to tell that an array is dense


class _Jax(SparseAdapter):
    name, pads = "jax", True
    coo: Format = "entries"

    def holds(self, x: Any) -> bool:
        return not isinstance(x, (jax.Array, jax.core.Tracer))

    def split(self, x: Any) -> Parts:
        sparse, shape, rebuilt = load(_MODULE), tuple(x.shape), None
        if isinstance(x, sparse.COO):
            return Parts("axes", shape, x.data, (x.row, x.col))
        if hasattr(x, "indptr") and len(shape) == 2:
            return Parts("csc" if isinstance(x, sparse.CSC) else "csr", shape, x.data, (x.indptr, x.indices))
        if isinstance(x, sparse.BCSR) or x.n_batch:
            x = x.to_bcoo() if isinstance(x, sparse.BCSR) else x
            x, rebuilt = x.update_layout(n_batch=0, on_inefficient=None), "batches become COO"
        return Parts("entries", shape, x.data, (x.indices,), False, rebuilt)

    def assemble(self, parts: Parts, like: Any) -> Any:
        sparse = load(_MODULE)
        if parts.format == "entries":
            known = {"indices_sorted": parts.canonical, "unique_indices": parts.canonical}
            return sparse.BCOO((parts.values, *parts.indices), shape=parts.shape, **known)
        if parts.format == "axes":
            return sparse.COO((parts.values, *parts.indices), shape=parts.shape)
        kind = sparse.CSC if parts.format == "csc" else sparse.CSR if isinstance(like, sparse.CSR) else sparse.BCSR
        return kind((parts.values, *reversed(parts.indices)), shape=parts.shape)

    def densify(self, x: Any) -> Any:
        return x.todense()

    def stack(self, arrays: Sequence[Any], axis: int) -> Any:
        return jnp.stack(list(arrays), axis)

    def values_of(self, x: Any) -> Any:
        return x.data

    def index_dtypes(self, format: Format) -> tuple[str, ...]:
        return ("int32", "int64") if x64() else ("int32",)


ADAPTER = _Jax()
