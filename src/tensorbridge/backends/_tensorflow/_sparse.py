"""TensorFlow's SparseTensor, and the IndexedSlices that an embedding's gradient is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from ..._core._errors import UnsupportedArrayError
from ..._core._sparse import Format, Parts, SparseAdapter


def _summable(values: Any) -> Any:
    return tf.cast(values, tf.int32) if values.dtype == tf.bool else values


class _TensorFlow(SparseAdapter):
    name, compresses, needs_canonical_coo = "tensorflow", False, True
    coo: Format = "entries"
    guards_indices = True

    def holds(self, x: Any) -> bool:
        return isinstance(x, tf.SparseTensor | tf.IndexedSlices)

    def split(self, x: Any) -> Parts:
        return Parts("axes" if isinstance(x, tf.IndexedSlices) else "entries", self.shape_of(x), x.values, (x.indices,))

    def assemble(self, parts: Parts, like: Any) -> Any:
        if parts.format == "axes":
            return tf.IndexedSlices(parts.values, *parts.indices, like.dense_shape)
        return tf.SparseTensor(*parts.indices, parts.values, parts.shape if like is None else like.dense_shape)

    def densify(self, x: Any) -> Any:
        if isinstance(x, tf.IndexedSlices):
            return tf.convert_to_tensor(x)
        if x.dtype == tf.string:
            return tf.sparse.to_dense(tf.sparse.reorder(x))
        # to_dense refuses duplicates.
        return tf.cast(tf.scatter_nd(x.indices, _summable(x.values), x.dense_shape), x.dtype)

    def sum_duplicates(self, x: Any) -> Any:
        indices, places = tf.raw_ops.UniqueV2(x=x.indices, axis=[0])
        values = tf.cast(tf.math.unsorted_segment_sum(_summable(x.values), places, tf.shape(indices)[0]), x.dtype)
        if isinstance(x, tf.IndexedSlices):
            return tf.IndexedSlices(values, indices, x.dense_shape)
        return tf.sparse.reorder(tf.SparseTensor(indices, values, x.dense_shape))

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
