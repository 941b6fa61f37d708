"""torch's sparse layouts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..._core._sparse import COMPRESSED, Format, Parts, SparseAdapter

_BY_ROWS, _IN_BLOCKS = (torch.sparse_csr, torch.sparse_bsr), (torch.sparse_bsr, torch.sparse_bsc)
_LAYOUTS = {"csr": _BY_ROWS, "csc": (torch.sparse_csc, torch.sparse_bsc)}  # of single values, and of blocks


class _Torch(SparseAdapter):
    name = "torch"
    coo: Format = "rows"

    def holds(self, x: Any) -> bool:
        return x.layout is not torch.strided and not (x.is_mkldnn or x.is_nested)

    def split(self, x: Any) -> Parts:
        shape, values = tuple(x.shape), self.values_of(x)
        if x.is_sparse:
            return Parts("rows", shape, values, (x._indices(),), x.is_coalesced())
        by_rows = x.layout in _BY_ROWS
        indices = (x.crow_indices(), x.col_indices()) if by_rows else (x.ccol_indices(), x.row_indices())
        batch = indices[0].ndim - 1
        block = (tuple(values.shape[batch + 1 : batch + 3]) or (0, 0)) if x.layout in _IN_BLOCKS else ()
        return Parts("csr" if by_rows else "csc", shape, values, indices, True, batch=batch, block=block)

    def assemble(self, parts: Parts, like: Any) -> Any:
        how = {"size": parts.shape, "device": parts.values.device, "check_invariants": False}
        if parts.format in COMPRESSED:
            layout = _LAYOUTS[parts.format][bool(parts.block)]
            return torch.sparse_compressed_tensor(*parts.indices, parts.values, layout=layout, **how)
        return torch.sparse_coo_tensor(*parts.indices, parts.values, is_coalesced=parts.canonical, **how)

    def sum_duplicates(self, x: Any) -> Any:
        return x.coalesce()

    def densify(self, x: Any) -> Any:
        return x.to_dense()

    def stack(self, arrays: Sequence[Any], axis: int) -> Any:
        return torch.stack(list(arrays), axis)

    def values_of(self, x: Any) -> Any:
        if not x.is_sparse or x.is_coalesced():
            return x.values()
        # These are cut off from the gradient. They are marked, so that their memory is protected all the same.
        return x._values().detach().requires_grad_() if x.requires_grad else x._values()

    def index_dtypes(self, format: Format) -> tuple[str, ...]:
        return ("int32", "int64") if format in COMPRESSED else ("int64",)


ADAPTER = _Torch()
