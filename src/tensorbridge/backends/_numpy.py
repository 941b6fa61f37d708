"""NumPy, which is also the hub for host memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._core import _copy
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

    def transform(self, x: Any, dtype: DType, order: str, device: Device) -> Any:
        """For a subclass, whose own `astype` keeps its mask or its unit."""
        try:
            return (x.real if x.dtype.kind == "c" and dtype.kind not in "cbOSU" else x).astype(dtype, order=order)
        except (TypeError, ValueError) as error:
            raise _copy.cast_error(x.dtype, dtype, error) from error

    def fast_reader(self, kind: type) -> FastReader | None:
        if issubclass(kind, np.generic):
            return lambda x: FastRead("built", np.array(x))
        return checked(lambda x: FastRead("writable", x), (), "writable")

    def _traits(self, kind: type) -> TypeTraits:
        is_array = issubclass(kind, np.ndarray)
        return TypeTraits(is_intact=is_array, is_ordinary=True, is_subclass=is_array and kind is not np.ndarray)

    def _tape_hooks(self) -> _Tape:
        return _Tape(self)

    def _constructor_hooks(self) -> _Constructors:
        return _Constructors(self)

    def _sparse_adapter(self) -> SparseAdapter:
        return load("._sparse_matrices", __package__).SCIPY

    def _adopter(self, dtype: DType, device: Device, row_major: bool) -> Adopter:
        return Adopter()


BACKEND = NumPyBackend()
