"""torch's sparse layouts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..._core._sparse import COMPRESSED, Format, Parts, SparseAdapter
from ._tensors import is_differentiated


class _Torch(SparseAdapter):
    name = "torch"
    coo: Format = "rows"

    def holds(self, x: Any) -> bool:
        return x.layout is not torch.strided and not (x.is_mkldnn or x.is_nested)

    def split(self, x: Any) -> Parts:
        shape, rebuilt = tuple(x.shape), None
        if x.layout is torch.sparse_csr and len(shape) == 2:
            return Parts("csr", shape, x.values(), (x.crow_indices(), x.col_indices()), True)
        if x.layout is torch.sparse_csc and len(shape) == 2:
            return Parts("csc", shape, x.values(), (x.ccol_indices(), x.row_indices()), True)
        if not x.is_sparse:
            x, rebuilt = x.to_sparse_coo(), "blocks and batches become COO"
        if is_differentiated(x) and not x.is_coalesced():  # only coalesced values carry the gradient
            x, rebuilt = x.coalesce(), "its duplicates are summed"
        values = x.values() if x.is_coalesced() else x._values()
        return Parts("rows", shape, values, (x._indices(),), x.is_coalesced(), rebuilt)

    def assemble(self, parts: Parts, like: Any) -> Any:
        how = {"size": parts.shape, "device": parts.values.device, "check_invariants": False}
        if parts.format in COMPRESSED:
            make = torch.sparse_csr_tensor if parts.format == "csr" else torch.sparse_csc_tensor
            return make(*parts.indices, parts.values, **how)
        return torch.sparse_coo_tensor(*parts.indices, parts.values, is_coalesced=parts.canonical, **how)

    def densify(self, x: Any) -> Any:
        return x.to_dense()

    def stack(self, arrays: Sequence[Any], axis: int) -> Any:
        return torch.stack(list(arrays), axis)

    def values_of(self, x: Any) -> Any:
        return x._values() if x.is_sparse else x.values()

    def index_dtypes(self, format: Format) -> tuple[str, ...]:
        return ("int32", "int64") if format in COMPRESSED else ("int64",)


ADAPTER = _Torch()
