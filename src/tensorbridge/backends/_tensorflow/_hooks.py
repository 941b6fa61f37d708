"""What TensorFlow does for each feature."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ..._core import _dlpack, _dtypes, _feature_hooks
from ..._core._dtypes import DType
from ..._core._feature_hooks import Arrivals
from ..._core._imports import load
from ..._core._protocol import ArrayInfo

_LITERALS = {"int64": "int32", "float64": "float32"}


def value_of(x: Any) -> Any:
    """A variable's present value. Later assignments leave it alone."""
    if not isinstance(x, tf.Variable):
        return x
    # After a sparse update an ordinary read would copy.
    plain = type(x).__name__ == "ResourceVariable" and tf.executing_eagerly()
    return x.read_value_no_copy() if plain and hasattr(x, "read_value_no_copy") else tf.convert_to_tensor(x)


def is_recorded(x: Any) -> bool:
    """Whether a gradient tape or a forward accumulator follows `x`. If that cannot be asked, assume so."""
    try:
        return bool(load("tensorflow.python.pywrap_tfe").TFE_Py_TapeSetPossibleGradientTypes([x]))
    except (ImportError, AttributeError):
        return True


def is_differentiated(x: Any) -> bool:
    x = value_of(x)
    return isinstance(x, tf.Tensor) and (x.dtype.is_floating or x.dtype.is_complex) and is_recorded(x)


def own_dtype(dtype: DType) -> Any:
    return tf.string if _dtypes.name_of(dtype) == _dtypes.STRING else tf.as_dtype(dtype)


class Tape(_feature_hooks.Tape):
    is_differentiated = staticmethod(is_differentiated)  # type: ignore[assignment]

    def is_symbolic(self, x: Any) -> bool:
        return isinstance(x, tf.Tensor | tf.Variable) and not tf.executing_eagerly()


class Constructors(_feature_hooks.Constructors):
    own_dtype = staticmethod(own_dtype)  # type: ignore[assignment]

    def stack(self, items: list[Any], like: Any) -> Any:
        return tf.convert_to_tensor(items)

    def literal_dtypes(self) -> Mapping[str, str]:
        return _LITERALS


class Background(_feature_hooks.Background):
    def start_fetch(self, arrays: Sequence[Any]) -> Arrivals:
        snapshots = [value_of(x) for x in arrays]
        return lambda: [np.array(self.backend.export(snapshot)) for snapshot in snapshots]


class Storage(_feature_hooks.Storage):
    def regions(self, x: Any) -> list[ArrayInfo]:
        info = self.backend.describe(x)
        if info.device.kind == "cuda" and _dtypes.name_of(info.dtype) not in self.backend.capabilities().copied_dtypes:
            capsule = self.backend.export_dlpack(x, None)
            info = info._replace(address=_dlpack.managed_tensor(capsule).tensor.address)
        return [info]

    def assign_at(self, x: Any, index: Any, value: Any) -> None:
        try:
            if isinstance(index, tuple):
                x[index].assign(value)
            else:
                x.scatter_nd_update(index[:, None], value)
        except (tf.errors.NotFoundError, tf.errors.UnimplementedError, tf.errors.InvalidArgumentError):
            # It has no kernel for some dtypes and ranks, and other leaves may have been written by now.
            whole = np.array(x.numpy())
            whole[index if isinstance(index, tuple) else index.numpy()] = value.numpy()
            x.assign(whole)

    def is_assignable(self, x: Any, access: str) -> bool:
        return isinstance(x, tf.Variable)
