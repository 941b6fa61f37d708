"""NumPy, which is also the hub for host memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._core._devices import Device
from .._core._dtypes import DType, NDArray
from .._core._feature_hooks import Constructors, Tape
from .._core._hooks import FastRead, FastReader, TypeTraits, checked
from .._core._imports import load
from .._core._protocol import ArrayInfo, Backend, Capabilities
from .._core._sparse import SparseAdapter
from .._native._records import Adopter

_CAPABILITIES = Capabilities("numpy", access="flagged", dtypes=None, layout="any", constant=True)


class _Tape(Tape):
    def is_symbolic(self, x: Any) -> bool:
        return False

    is_differentiated = is_symbolic


class _Constructors(Constructors):
    def own_dtype(self, dtype: DType) -> DType:
        return dtype


class NumPyBackend(Backend):
    name = "numpy"

    def owns(self, x: object) -> bool:
        return isinstance(x, np.ndarray | np.generic) and not isinstance(x, str | bytes)

    def capabilities(self) -> Capabilities:
        return _CAPABILITIES

    def describe(self, x: Any) -> ArrayInfo:
        if isinstance(x, np.generic):
            return ArrayInfo.of_view(self.name, self.export(x), obstacle="it is a scalar", fresh=True)
        return ArrayInfo.of_view(self.name, np.asarray(x))

    def export(self, x: Any) -> NDArray:
        return np.array(x) if isinstance(x, np.generic) else np.asarray(x)

    def adopt(self, view: NDArray, device: Device) -> NDArray:
        return view

    def fast_reader(self, kind: type) -> FastReader | None:
        if issubclass(kind, np.generic):
            return lambda x: FastRead("built", np.array(x))
        return checked(lambda x: FastRead("writable", x), (), "writable")

    def _traits(self, kind: type) -> TypeTraits:
        return TypeTraits(is_intact=issubclass(kind, np.ndarray), is_ordinary=True)

    def _tape_hooks(self) -> _Tape:
        return _Tape(self)

    def _constructor_hooks(self) -> _Constructors:
        return _Constructors(self)

    def _sparse_adapter(self) -> SparseAdapter:
        return load("._sparse_matrices", __package__).SCIPY

    def _adopter(self, dtype: DType, device: Device, row_major: bool) -> Adopter:
        return Adopter()


BACKEND = NumPyBackend()
