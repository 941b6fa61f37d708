"""Sending a sample to the benchmark's process as it lies in memory.

Plain pickling makes a NumPy view dense, and takes along the whole dataset that a torch view was cut from.
"""

from __future__ import annotations

import io
import sys
from typing import Any

import numpy as np

from .._core._dtypes import DType, NDArray
from .._core._memory import ALIGNMENT
from ._extras import require


def _rebuild_array(
    data: bytes, shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...], offset: int, writable: bool
) -> NDArray:
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    below = -sum(reach for reach in reaches if reach < 0)
    block = np.empty(sum(map(abs, reaches)) + dtype.itemsize + ALIGNMENT, np.uint8)
    start = below + (offset - block.ctypes.data - below) % ALIGNMENT
    array: NDArray = np.ndarray(shape, dtype, block.data, start, strides)
    array[...] = np.frombuffer(data, dtype).reshape(shape)
    array.flags.writeable = writable
    return array


def _reduce_array(x: NDArray) -> tuple[Any, ...]:
    offset = x.ctypes.data % ALIGNMENT
    return _rebuild_array, (x.tobytes(), x.shape, x.dtype, x.strides, offset, x.flags.writeable)


def _rebuild_tensor(
    span: NDArray, dtype: Any, layout: tuple[Any, ...], device: Any, pinned: bool, requires_grad: bool
) -> Any:
    import torch

    shape, strides, offset = layout
    block = torch.empty(offset + span.size // dtype.itemsize, dtype=dtype, device=device, pin_memory=pinned)
    block[offset:] = torch.from_numpy(span).view(dtype)
    return block.as_strided(shape, strides, offset).detach().requires_grad_(requires_grad)


def _reduce_tensor(x: Any) -> tuple[Any, ...]:
    count = 1 + sum((length - 1) * stride for length, stride in zip(x.shape, x.stride(), strict=True))
    span = x.detach().as_strided((count,), (1,)).to("cpu", copy=True).view(sys.modules["torch"].uint8).numpy()
    layout = tuple(x.shape), x.stride(), x.data_ptr() % ALIGNMENT // x.element_size()
    return _rebuild_tensor, (span, x.dtype, layout, x.device, x.is_pinned(), x.requires_grad)


def _tie_array(first: NDArray) -> NDArray:
    return first.view()


def _tie_tensor(first: Any, requires_grad: bool) -> Any:
    return first.detach().requires_grad_(requires_grad)


def _is_plain_tensor(x: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or type(x) is not torch.Tensor:
        return False
    return x.layout == torch.strided and x.numel() > 0 and not (x.is_conj() or x.is_neg() or x.is_quantized)


def dumps(sample: Any) -> bytes:
    """A pickle whose arrays come back with their strides, alignment, protection and ties."""
    firsts: dict[tuple[Any, ...], Any] = {}  # by the elements that they cover

    class Pickler(require("cloudpickle", "a sample of your own").CloudPickler):  # type: ignore[misc]
        def reducer_override(self, x: Any) -> Any:
            if type(x) in (np.ndarray, np.memmap) and x.nbytes and not x.dtype.hasobject:
                first = firsts.setdefault((x.ctypes.data, x.shape, x.strides, x.dtype, x.flags.writeable), x)
                return _reduce_array(x) if first is x else (_tie_array, (first,))
            if _is_plain_tensor(x):
                first = firsts.setdefault((x.device, x.data_ptr(), x.shape, x.stride(), x.dtype), x)
                return _reduce_tensor(x) if first is x else (_tie_tensor, (first, x.requires_grad))
            return super().reducer_override(x)

    file = io.BytesIO()
    Pickler(file).dump(sample)
    return file.getvalue()
