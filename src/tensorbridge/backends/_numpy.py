"""NumPy, which is also the hub for host memory."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from .._devices import Device
from .._dtypes import DType, NDArray
from .._errors import UnsupportedArrayError
from ._hooks import Adopter, Guard, Reader
from ._protocol import ArrayInfo, Backend, Capabilities

_CAPABILITIES = Capabilities("numpy", access="flagged", dtypes=None, layout="any")


def _is_masked(kind: type) -> bool:
    return "numpy.ma" in sys.modules and issubclass(kind, np.ma.MaskedArray)


class NumPyBackend(Backend):
    name = "numpy"

    def owns(self, x: object) -> bool:
        return isinstance(x, np.ndarray | np.generic) and not isinstance(x, str | bytes)

    def capabilities(self) -> Capabilities:
        return _CAPABILITIES

    def describe(self, x: Any) -> ArrayInfo:
        if isinstance(x, np.generic):
            return ArrayInfo.of_view(self.name, self.export(x), obstacle="it is a scalar", fresh=True)
        refusal = None
        if _is_masked(type(x)):
            refusal = UnsupportedArrayError(
                "cannot convert a masked array: the mask would be lost. "
                "Convert x.filled(value), or x.data and x.mask separately."
            )
        return ArrayInfo.of_view(self.name, np.asarray(x), refusal=refusal)

    def export(self, x: Any) -> NDArray:
        return np.array(x) if isinstance(x, np.generic) else np.asarray(x)

    def adopt(self, view: NDArray, device: Device) -> NDArray:
        return view

    def _readers(self, kind: type) -> tuple[Reader, ...]:
        if kind is np.ndarray:
            return (Reader("array", np.asarray),)
        return (Reader("call", np.asarray),) if kind is np.memmap else ()

    def _adopter(self, dtype: DType, device: Device, row_major: bool) -> Adopter:
        return Adopter("array", np.asarray)

    def _example_guards(self, example: Any) -> tuple[Guard, ...]:
        return ()


BACKEND = NumPyBackend()
