"""A sparse matrix: CSR, or COO from TensorFlow, which has nothing else."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from ..._core._dtypes import DType, NDArray
from ..._runtime._api import convert, to_numpy
from ..._sources._sparse import adapter_of
from .. import _inputs, _strategies
from .._records import Case
from .._strategies import Route
from ._array import Array

_IN_A_ROW = 16
_GAP = 100  # between the columns of a row's entries, so that 1% are stored
_TO_SCIPY = {
    "numpy": "x",
    "torch": "sp.csr_array(tuple(t.cpu().numpy() for t in (x.values(), x.col_indices(), x.crow_indices())), x.shape)",
    "jax": "sp.csr_array((np.asarray(x.data), np.asarray(x.indices), np.asarray(x.indptr)), x.shape)",
    "tensorflow": "sp.coo_array((np.asarray(x.values), np.asarray(x.indices).T), x.shape)",
    "cupy": "x.get()",
}
_FROM_CSR = {
    "numpy": "m",
    "torch": "torch.sparse_csr_tensor(*map(torch.from_numpy, (m.indptr, m.indices, m.data)), m.shape, device=device)",
    "jax": "jsparse.BCSR((jnp.asarray(m.data), jnp.asarray(m.indices), jnp.asarray(m.indptr)), shape=m.shape)",
    "tensorflow": "tf.SparseTensor(np.stack(((m := m.tocoo()).row, m.col), 1).astype(np.int64), m.data, m.shape)",
    "cupy": "csparse.csr_matrix(m)",
}
_FROM_COO = _FROM_CSR | {
    "torch": "torch.sparse_coo_tensor(np.stack((m.row, m.col)), m.data, m.shape, device=device)",
    "jax": "jsparse.BCOO((jnp.asarray(m.data), jnp.asarray(np.stack((m.row, m.col), 1))), shape=m.shape)",
    "cupy": "csparse.coo_matrix(m)",
}
_MODULES = {"jax": {"jsparse": "jax.experimental.sparse"}, "cupy": {"csparse": "cupyx.scipy.sparse"}}


def _differs(array: Any, expected: Any) -> bool:
    return bool((to_numpy(array, sparse=True) != expected).nnz)


class Sparse(Array):
    arrays_of_shape = 0

    def can_exist(self, case: Case) -> bool:
        return case.source in _TO_SCIPY and case.target in _FROM_CSR

    def held_bytes(self, nbytes: int, dtype: DType) -> int:
        return nbytes + nbytes // dtype.itemsize * 16  # two coordinates for each value

    def make(self, case: Case, device: str) -> tuple[Any, list[Any]]:
        values = _inputs.make_rows(case.size, case.dtype, _IN_A_ROW)
        rows: NDArray = np.arange(len(values) + 1, dtype=np.int32 if values.size < 2**31 else np.int64)
        columns = rows[:-1, None] % _GAP + _GAP * np.arange(_IN_A_ROW, dtype=rows.dtype)
        parts = values.ravel(), columns.ravel(), rows * _IN_A_ROW
        matrix = importlib.import_module("scipy.sparse").csr_array(parts, (len(values), _GAP * _IN_A_ROW))
        return convert(matrix, case.source, device=device, sparse=True, copy=True), [matrix]

    def nbytes(self, expected: list[Any]) -> int:
        return expected[0].data.nbytes

    def expression(self, strategy: str, case: Case, route: Route) -> str | None:
        if strategy.startswith("bridge-"):
            return _strategies.bridge_expression(strategy, route, sparse=True)
        build = (_FROM_COO if case.source == "tensorflow" else _FROM_CSR)[case.target]
        matrix, cast = _TO_SCIPY[case.source], f".astype({route.cast!r})" if route.cast else ""
        host = {"via-numpy": matrix + cast, "constructor": matrix + (cast or ".copy()")}.get(strategy)
        return host and f"(lambda m: {build})({host})"

    def names(self, strategy: str, case: Case, x: Any) -> dict[str, Any]:
        modules = {"sp": "scipy.sparse", **_MODULES.get(case.target, {})}
        return {alias: importlib.import_module(name) for alias, name in modules.items()} | {"memory": self.memory}

    def with_wait(self, code: str, route: Route) -> str:
        if route.target == "jax":
            return f"jax.block_until_ready({code})"
        return code if _strategies.waiting(route) is None else f"wait(*memory({code}))"

    def memory(self, result: Any) -> list[Any]:
        kit = adapter_of(result)
        assert kit is not None
        return [kit.split(result).values]

    def fault(self, array: Any, expected: Any, backend: str, device: str) -> str | None:
        if adapter_of(array) is None:
            return f"it gave a dense {type(array).__name__}"
        if tuple(array.shape) != expected.shape:
            return f"the shape became {tuple(array.shape)}"
        (stored,) = self.memory(array)
        # Any order of the entries is right, so the stored values answer only for their kind, place and dtype.
        fault = super().fault(stored, to_numpy(stored).astype(expected.dtype), backend, device)
        return fault or ("the values differ" if _differs(array, expected) else None)

    def is_intact(self, x: Any, values: list[Any]) -> bool:
        return not _differs(x, values[0])
