"""MLX as a tensorbridge backend."""

import ml_dtypes
import mlx.core as mx
import numpy as np

from tensorbridge.backends import ArrayInfo, Backend, Capabilities

NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex64".split()
TO_MLX = {name: getattr(mx, "bool_" if name == "bool" else name) for name in NAMES}
TO_NUMPY = {dtype: np.dtype(getattr(ml_dtypes, name, name)) for name, dtype in TO_MLX.items()}


class MLXBackend(Backend):
    name = "mlx"

    def owns(self, x):
        return isinstance(x, mx.array)

    def capabilities(self):
        # MLX keeps arrays in its own allocator, so it copies what it is given. Assigning to an array
        # gives it new memory and leaves the old alone, which makes that memory immutable.
        return Capabilities("mlx", access="immutable", dtypes=frozenset(NAMES), copied_dtypes=frozenset(NAMES))

    def describe(self, x):
        # MLX is lazy: before evaluation there is no address or layout, and no way to ask if it has happened.
        return ArrayInfo("mlx", tuple(x.shape), TO_NUMPY[x.dtype], access="immutable", ready=None)

    def export(self, x):
        # A handle of our own keeps the memory if `x` is later assigned to.
        handle = x.view(mx.uint16 if x.dtype == mx.bfloat16 else x.dtype)
        return np.asarray(handle).view(TO_NUMPY[x.dtype])

    def adopt(self, view, device):
        if view.dtype == ml_dtypes.bfloat16:
            return mx.array(view.view(np.uint16)).view(mx.bfloat16)
        return mx.array(view, dtype=TO_MLX[view.dtype.name])

    def is_ready(self, x):
        return None

    def wait(self, x):
        mx.eval(x)
