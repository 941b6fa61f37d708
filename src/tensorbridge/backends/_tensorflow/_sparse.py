"""TensorFlow's SparseTensor, and the IndexedSlices that an embedding's gradient is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from ..._core._errors import UnsupportedArrayError
from ..._core._sparse import Format, Parts, SparseAdapter


class _TensorFlow(SparseAdapter):
    name, compresses, needs_canonical_coo = "tensorflow", False, True
    coo: Format = "entries"

    def holds(self, x: Any) -> bool:
        return isinstance(x, tf.SparseTensor | tf.IndexedSlices)

    def split(self, x: Any) -> Parts:
        return Parts("axes" if isinstance(x, tf.IndexedSlices) else "entries", self.shape_of(x), x.values, (x.indices,))

    def assemble(self, parts: Parts, like: Any) -> Any:
        if isinstance(like, tf.IndexedSlices):
            return tf.IndexedSlices(parts.values, *parts.indices, like.dense_shape)
        return tf.SparseTensor(*parts.indices, parts.values, parts.shape if like is None else like.dense_shape)

    def densify(self, x: Any) -> Any:
        if isinstance(x, tf.IndexedSlices):
            return tf.convert_to_tensor(x)
        if x.dtype in (tf.string, tf.bool):
            return tf.sparse.to_dense(tf.sparse.reorder(x))
        return tf.scatter_nd(x.indices, x.values, x.dense_shape)  # to_dense refuses duplicates

    def stack(self, arrays: Sequence[Any], axis: int) -> Any:
        return tf.stack(list(arrays), axis)

    def values_of(self, x: Any) -> Any:
        return x.values

    def shape_of(self, x: Any) -> tuple[int, ...]:
        if isinstance(x, tf.SparseTensor):
            return tuple(x.shape) if x.shape.rank is not None else ()
        shape = None if x.dense_shape is None else tf.get_static_value(x.dense_shape)
        if shape is None:
            raise UnsupportedArrayError("these IndexedSlices have no known shape. Give them a constant dense_shape.")
        return tuple(shape.tolist())

    def index_dtypes(self, format: Format) -> tuple[str, ...]:
        return ("int64",)


ADAPTER = _TensorFlow()
