"""CUDA memory that no backend owns. It is wrapped, without a copy, in a framework that can work with it."""

from __future__ import annotations

from typing import Any

from .._core import _dlpack
from .._core._devices import Device
from .._core._errors import BackendUnavailableError, BridgeError, UnsupportedArrayError
from .._core._imports import load
from .._core._protocol import Backend, refusal
from .._core._text import type_name
from .._core._view import View, reraise
from ..backends import _registry
from . import _protocols


def open_on_cuda(x: Any) -> View:
    carrier = _carrier(x)
    try:
        wrapped, read_only = _wrap(x, carrier)
    except Exception as error:
        reraise(x, error)
    info = carrier.describe(wrapped)
    info = info._replace(backend=_protocols.name_of(x), access="readonly" if read_only else "writable")
    return load(".._cuda._handover", __package__).ForeignView(carrier, wrapped, info, _stream_of(x))


def _stream_of(x: Any) -> int | None:
    """DLPack has no way to ask."""
    try:
        return x.__cuda_array_interface__.get("stream")
    except Exception:  # it has only DLPack, or a dtype that only DLPack can name
        return None


def _carrier(x: Any) -> Backend:
    problems = []
    for name in filter(_registry.is_installed, ("cupy", "torch")):
        try:
            _registry.get(name).resolve_device(Device("cuda"))
        except BridgeError as error:
            problems.append(error)
        else:
            return _registry.get(name)
    missing = f'reading a {type_name(x)} on CUDA needs CuPy or torch. Install one: pip install "tensorbridge[cupy]"'
    raise problems[0] if problems else BackendUnavailableError(missing)


def _wrap(x: Any, carrier: Backend) -> tuple[Any, bool]:
    """`x` as an array of `carrier`, ordered on its current stream, and whether it is read-only."""
    leases = load(".._cuda._leases", __package__)
    if not hasattr(x, "__dlpack__"):
        interface = x.__cuda_array_interface__
        if interface.get("mask") is not None:
            raise refusal(f"the masked {type_name(x)}", "Fill it first")
        if carrier.name == "torch":
            _refuse_reversed(x, interface.get("strides"))
        owner = [x]
        wrapped = carrier._stream_hooks().from_cuda_interface(owner, interface)  # type: ignore[attr-defined]
        owner[0] = leases.Lease(x, carrier, carrier.device_of(wrapped))  # only now is the device known
        return wrapped, bool(interface["data"][1])
    device = Device("cuda", x.__dlpack_device__()[1])
    capsule = _dlpack.request(x, stream=carrier.consumer_stream(device))
    managed = _dlpack.managed_tensor(capsule)
    tensor = managed.tensor
    if tensor.strides and carrier.name == "torch":
        _refuse_reversed(x, tensor.strides[: tensor.ndim])
    tensor.device_type = _dlpack.CUDA
    tensor.data, tensor.byte_offset = tensor.address, 0
    read_only = _dlpack.is_read_only(managed)
    return carrier.adopt_dlpack(leases.leased(capsule, carrier, device), device), read_only


def _refuse_reversed(x: object, strides: Any) -> None:
    if min(strides or (), default=0) < 0:  # torch would abort
        raise UnsupportedArrayError(
            f"this {type_name(x)} has a negative stride, and only CuPy can read that on CUDA. "
            "Install CuPy, or make the array contiguous with its own library."
        )
