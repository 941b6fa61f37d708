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


def _as_batched(x: Any) -> Any:
    """`x` as a BCOO or BCSR, transposed if it is CSC. The older types go to cuSPARSE, which trusts their indices."""
    sparse = load(_MODULE)
    if isinstance(x, sparse.COO):
        return sparse.BCOO((x.data, jnp.stack([x.row, x.col], 1)), shape=x.shape)
    if isinstance(x, sparse.CSR | sparse.CSC):
        return sparse.BCSR((x.data, x.indices, x.indptr), shape=x.shape[:: -1 if isinstance(x, sparse.CSC) else 1])
    return x


def _summable(x: Any) -> Any:
    """JAX cannot add booleans."""
    return jax.tree.map(lambda part: part.astype("int32") if part.dtype == bool else part, _as_batched(x))


class _Jax(SparseAdapter):
    name, padding, guards_indices = "jax", "marked", True
    coo: Format = "entries"

    def holds(self, x: Any) -> bool:
        return not isinstance(x, (jax.Array, jax.core.Tracer))

    def split(self, x: Any) -> Parts:
        sparse, shape = load(_MODULE), tuple(x.shape)
        if isinstance(x, sparse.COO):
            return Parts("axes", shape, x.data, (x.row, x.col))
        if isinstance(x, sparse.BCOO):
            return Parts("entries", shape, x.data, (x.indices,), batch=x.indices.ndim - 2)
        batch = x.indices.ndim - 1
        return Parts("csc" if isinstance(x, sparse.CSC) else "csr", shape, x.data, (x.indptr, x.indices), batch=batch)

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
        dense = _summable(x).todense().astype(x.dtype)
        return dense.T if isinstance(x, load(_MODULE).CSC) else dense

    def sum_duplicates(self, x: Any) -> Any:
        """The number of entries stays, as it must under `jit`: those that are left over become padding."""
        sparse, summed = load(_MODULE), _summable(x)
        if isinstance(summed, sparse.BCSR):
            summed = sparse.BCSR.from_bcoo(sparse.bcoo_sum_duplicates(summed.to_bcoo(), nse=summed.nse))
            return type(x)((summed.data.astype(x.dtype), summed.indices, summed.indptr), shape=x.shape)
        summed = sparse.bcoo_sum_duplicates(summed, nse=summed.nse)
        indices = tuple(summed.indices.T) if isinstance(x, sparse.COO) else (summed.indices,)
        return type(x)((summed.data.astype(x.dtype), *indices), shape=x.shape)

    def stack(self, arrays: Sequence[Any], axis: int) -> Any:
        return jnp.stack(list(arrays), axis)

    def values_of(self, x: Any) -> Any:
        return x.data

    def index_dtypes(self, format: Format) -> tuple[str, ...]:
        return ("int32", "int64") if x64() else ("int32",)


ADAPTER = _Jax()
