"""DLPack producers on a device that no backend can use. They are asked to copy themselves to the host."""

from __future__ import annotations

from typing import Any

from .._core import _dlpack, _dtypes
from .._core._devices import Device, no_such_device
from .._core._dtypes import NDArray
from .._core._errors import DeviceError
from .._core._protocol import ArrayInfo, Backend, Capabilities
from .._core._text import type_name
from .._core._view import View, reraise
from . import _protocols

_KINDS = {4: "opencl", 7: "vulkan", 8: "metal", 10: "rocm", 14: "oneapi", 15: "webgpu"}


class _Downloader(Backend):
    name = "dlpack"

    def owns(self, x: object) -> bool:
        return False

    def capabilities(self) -> Capabilities:
        return Capabilities(self.name, dtypes=None)

    def describe(self, x: Any) -> ArrayInfo:
        kind, number = map(int, x.__dlpack_device__())
        shape, dtype = getattr(x, "shape", None), _dtypes.from_framework(getattr(x, "dtype", None))
        if shape is None or dtype is None:
            capsule = _dlpack.request(x)  # of the memory where it is
            tensor = _dlpack.managed_tensor(capsule).tensor
            shape, dtype = tensor.shape[: tensor.ndim] if tensor.ndim else (), _dlpack.dtype_of(tensor)
        device = Device(_KINDS.get(kind, f"DLPack device type {kind}"), number)
        return ArrayInfo(_protocols.name_of(x), tuple(shape), dtype, device=device, access="readonly", ready=None)

    def export(self, x: Any) -> NDArray:
        try:
            return _dlpack.consume(_dlpack.request(x, dl_device=(_dlpack.CPU, 0)))
        except (BufferError, TypeError, ValueError, NotImplementedError) as error:
            raise DeviceError(
                f"this {type_name(x)} is on a device other than the CPU or CUDA, and cannot copy itself to the host "
                f"({error}). Move it with its own library."
            ) from error

    def adopt(self, view: NDArray, device: Device) -> Any:
        raise no_such_device(self.name, device, [])


_DOWNLOADER = _Downloader()


def open_elsewhere(x: Any) -> View:
    try:
        return View(_DOWNLOADER, x, x, _DOWNLOADER.describe(x))
    except Exception as error:
        reraise(x, error)
