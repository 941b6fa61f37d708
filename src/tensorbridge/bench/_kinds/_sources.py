"""Inputs that belong to no framework: nested lists and tables."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from ..._core._dtypes import DType, NDArray
from ..._runtime._api import to_numpy
from .. import _inputs, _strategies
from .._records import Case
from .._strategies import Route
from ._array import Array

_COLUMNS = 16
_PYTHON_NUMBER_BYTES = 48  # with its place in a list
_FROM_LIST = {
    "numpy": "np.array(x, x_dtype)",
    "torch": "torch.tensor(x, dtype=torch.{dtype}, device=device)",
    "jax": "jnp.array(x, x_dtype)",
    "tensorflow": "tf.constant(x, x_dtype)",
    "mxnet": "mx.np.array(x, dtype=x_dtype)",
    "cupy": "cupy.array(x, x_dtype)",
    "mlx": "mlx.array(x, mlx.{dtype})",
}


class _Rows(Array):
    arrays_of_shape = 0

    def can_exist(self, case: Case) -> bool:
        return True

    def backends(self, case: Case) -> tuple[str, str]:
        return "numpy", case.target

    def _values(self, case: Case) -> NDArray:
        return _inputs.make_rows(case.size, case.dtype, _COLUMNS)


class List(_Rows):
    def held_bytes(self, nbytes: int, dtype: DType) -> int:
        return nbytes // dtype.itemsize * _PYTHON_NUMBER_BYTES

    def make(self, case: Case, device: str) -> tuple[Any, list[Any]]:
        values = self._values(case)
        return values.tolist(), [values]

    def expression(self, strategy: str, case: Case, route: Route) -> str | None:
        # Python's numbers have no dtype, so each strategy reads them straight into the result's.
        dtype = route.cast or case.dtype
        route = route._replace(options=route.options | {"dtype": dtype}, cast=None)
        if strategy == "bridge-copy":
            return _strategies.bridge_call(route)
        if strategy == "constructor" and case.target in _FROM_LIST:
            return _strategies.finish(_FROM_LIST[case.target].format(dtype=dtype), route)
        return _strategies.from_numpy("np.array(x, x_dtype)", route) if strategy == "via-numpy" else None

    def is_intact(self, x: Any, values: list[Any]) -> bool:
        return x == values[0].tolist()


class Table(_Rows):
    def make(self, case: Case, device: str) -> tuple[Any, list[Any]]:
        values, library = self._values(case), importlib.import_module(case.source)
        columns = {f"column{n}": column.copy() for n, column in enumerate(values.T)}
        return (library.table if case.source == "pyarrow" else library.DataFrame)(columns), [values]

    def expression(self, strategy: str, case: Case, route: Route) -> str | None:
        host = "np.asarray(x)" if case.source == "pyarrow" else "x.to_numpy()"
        if strategy == "via-numpy":
            return _strategies.from_numpy(host, route)
        if strategy == "constructor":
            return _strategies.constructor(host, route)
        return _strategies.expression(strategy, route) if strategy.startswith("bridge-") else None

    def is_intact(self, x: Any, values: list[Any]) -> bool:
        return np.array_equal(to_numpy(x), values[0])
