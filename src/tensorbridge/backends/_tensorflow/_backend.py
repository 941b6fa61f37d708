"""TensorFlow."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ..._core import _devices, _dlpack, _dtypes, _memory
from ..._core._autodiff import Autodiff
from ..._core._devices import CPU, Device, no_such_device
from ..._core._dtypes import DType, NDArray
from ..._core._errors import BridgeError, DeviceError, UnsupportedDtypeError, unholdable
from ..._core._hooks import Blocker, FastRead, FastReader, TypeTraits, checked
from ..._core._imports import importing, load
from ..._core._protocol import ArrayInfo, Backend, Capabilities, foreign_kind, refusal
from ..._core._sparse import SparseAdapter, sparse_refusal
from ..._native._records import Adopter
from . import _hooks
from ._hooks import value_of


def _eager_tensor_type() -> Any:
    """Found without making a tensor where possible, because that starts TensorFlow and fixes its devices."""
    if (kind := getattr(getattr(tf, "__internal__", None), "EagerTensor", None)) is not None:
        return kind
    with tf.init_scope():
        return type(tf.constant(0))


_EagerTensor = _eager_tensor_type()
_to_capsule = tf.experimental.dlpack.to_dlpack
_FLOAT8 = frozenset(name for name in _dtypes.FLOAT8 if hasattr(tf.dtypes.experimental, name))
_HOST = "/job:localhost/replica:0/task:0/device:CPU:0"
_CAPABILITIES = Capabilities(
    "tensorflow",
    access="immutable",
    dtypes=frozenset({*_dtypes.STANDARD, "bfloat16", _dtypes.STRING, *_FLOAT8}),
    copied_dtypes=_FLOAT8 | {_dtypes.STRING},
    alignment=_memory.ALIGNMENT,
    dlpack_devices=frozenset({"cuda"}),
    uploads="blocking",
    constant=True,
)
_ORDINARY = frozenset(tf.as_dtype(name).as_datatype_enum for name in (*_dtypes.STANDARD, "bfloat16"))
_SPARSE = (tf.SparseTensor, tf.IndexedSlices)


def _why_no_memory(x: Any) -> BridgeError | None:
    if isinstance(x, _SPARSE):
        return sparse_refusal(f"TensorFlow's sparse {type(x).__name__}")
    if isinstance(x, tf.RaggedTensor):
        return foreign_kind("a ragged TensorFlow tensor", "Pad it with x.to_tensor()")
    if not isinstance(x, _EagerTensor):
        remedy = "Convert outside tf.function, or call the code through @tensorbridge.accepts"
        return refusal("a symbolic TensorFlow tensor", remedy)
    if x.dtype.is_quantized:
        return foreign_kind("a quantized TensorFlow tensor", "Call tf.quantization.dequantize first")
    if _dtypes.from_framework(x.dtype) is None:
        is_handle = x.dtype in (tf.resource, tf.variant)
        remedy = "Convert the values that it refers to" if is_handle else "Widen it with tf.cast first"
        return unholdable(UnsupportedDtypeError(f"TensorFlow does not export tf.{x.dtype.name} memory. {remedy}."))
    if x.ndim > _memory.MAX_DIMS:
        return refusal(f"a tensor with more than {_memory.MAX_DIMS} axes", "Reshape it first")
    return None


@functools.cache
def _from_name(name: str) -> Device:
    device = _devices.from_text(name) or CPU
    return CPU if device.is_host and not device.number else device


def _name(device: Device) -> str:
    return f"/device:{'GPU' if device.kind == 'cuda' else device.kind.upper()}:{device.number or 0}"


def _view_scalar(x: Any) -> NDArray:
    return _dlpack.view_of(_dlpack.Exported(_to_capsule(x)))


def _to_view(x: Any) -> NDArray:
    if x.ndim:
        return np.asarray(x)
    # Read in the ordinary way, a scalar gives a copy.
    if _from_name(x.backing_device).is_host and x.dtype.name not in _CAPABILITIES.copied_dtypes:
        return _view_scalar(x)
    with tf.init_scope(), tf.device(_name(CPU)):
        return np.asarray(tf.reshape(x, [1])).reshape(())


def _read_ordinary(x: Any) -> FastRead | None:
    if x._datatype_enum() not in _ORDINARY or x.backing_device != _HOST or x._rank() > _memory.MAX_DIMS:
        return None
    return FastRead("immutable", x._numpy_internal() if x._rank() else _view_scalar(x))


def _read_variable(x: Any) -> FastRead | None:
    value = value_of(x) if tf.executing_eagerly() else None
    return _read_ordinary(value) if type(value) is _EagerTensor else None


def _fast_reader(kind: Any) -> FastReader | None:
    if kind is not _EagerTensor:
        return _read_variable if issubclass(kind, tf.Variable) else None
    checks: list[Any] = [(kind._datatype_enum, _ORDINARY)]
    if len(tf.config.list_logical_devices()) > 1 or tf.config.list_physical_devices("GPU"):
        checks.append((kind.backing_device, {_HOST}))
    scalars = checked(_read_ordinary, [(kind._rank, {0}), *checks], "immutable", _view_scalar)
    return checked(scalars, checks, "immutable", kind._numpy_internal)


_encode = np.frompyfunc(lambda item: item.encode() if isinstance(item, str) else item, 1, 1)


def _construct(view: NDArray) -> Any:
    if view.dtype.kind in "OTU":
        view = view.astype(object)
        if not all(isinstance(item, str | bytes) for item in view.flat):
            raise unholdable(
                UnsupportedDtypeError(
                    "tensorflow can hold strings, but not other objects. "
                    'If they are numbers, such as decimals, pass dtype="float64" to round them.'
                )
            )
        try:
            view = np.asarray(_encode(view), object)
        except UnicodeEncodeError as error:
            raise UnsupportedDtypeError(
                "tensorflow holds text as UTF-8, and this has a lone surrogate. "
                'Pass bytes, as from text.encode(errors="surrogatepass").'
            ) from error
    with tf.init_scope(), tf.device(_name(CPU)):
        return tf.constant(view, dtype=tf.string if _dtypes.name_of(view.dtype) == _dtypes.STRING else None)


@functools.cache
@importing()
def _direct_import() -> Callable[[object], Any] | None:
    """The call behind from_dlpack, if a trial gives the right tensor."""
    try:
        from tensorflow.python import pywrap_tfe
        from tensorflow.python.eager import context

        context.ensure_initialized()
        entry = pywrap_tfe.TFE_FromDlpackCapsule

        def from_capsule(capsule: object) -> Any:
            handle = context._context._context_handle  # None after a reset, until the public call makes another
            return tf.experimental.dlpack.from_dlpack(capsule) if handle is None else entry(capsule, handle)

        sample = _memory.empty(3, "int32")
        return from_capsule if np.shares_memory(np.asarray(from_capsule(_dlpack.from_view(sample))), sample) else None
    except Exception:
        return None


@functools.cache
@importing()
def _direct_view() -> bool:
    """Whether a trial of the call behind the buffer protocol gives a view."""
    try:
        sample = _memory.empty(3, "int32")
        fast_read = _read_ordinary(BACKEND.adopt(sample, CPU))
        return fast_read is not None and np.shares_memory(fast_read[1], sample)
    except Exception:
        return False


def _copy_on_device(x: Any) -> Any:
    """tf.identity would alias `x`. DeepCopy has no gradient of its own, and on a GPU no kernel for the first two."""
    if x.dtype.is_bool:
        return tf.logical_or(x, x)
    if x.dtype.is_integer:
        return tf.bitwise.bitwise_or(x, x)
    if x.dtype.is_floating or x.dtype.is_complex:
        return tf.grad_pass_through(lambda value: tf.raw_ops.DeepCopy(x=value))(x)
    return tf.raw_ops.DeepCopy(x=x)


def _is_on(x: Any, device: Device) -> bool:
    here = _from_name(x.backing_device)
    return (here.kind, here.number or 0) == (device.kind, device.number or 0)


def _placed(x: Any, device: Device) -> Any:
    """Soft placement runs an operation wherever it has a kernel, and says nothing."""
    for move in (tf.identity, _copy_on_device):
        if not _is_on(x, device):
            with tf.device(_name(device)):
                x = move(x)
    if not _is_on(x, device):
        raise DeviceError(f"tensorflow cannot keep {x.dtype.name} values on {device}. Pass another dtype= or device=.")
    return x


class TensorFlowBackend(Backend):
    name = "tensorflow"

    def owns(self, x: object) -> bool:
        return isinstance(x, (tf.Tensor, tf.Variable, tf.RaggedTensor, *_SPARSE))

    def capabilities(self) -> Capabilities:
        return _CAPABILITIES

    def describe(self, x: Any) -> ArrayInfo:
        x = value_of(x)
        dtype = _dtypes.from_framework(x.dtype) or np.dtype("V1")
        known = functools.partial(ArrayInfo, self.name, dtype=dtype, access="immutable")
        problem = _why_no_memory(x)
        if problem is not None:
            symbolic = isinstance(x, tf.Tensor) and not isinstance(x, _EagerTensor)
            shape = () if isinstance(x, _SPARSE) or x.shape.rank is None else tuple(x.shape)
            return known(shape, refusal=problem, traced=symbolic or isinstance(x, tf.RaggedTensor))
        device = _from_name(x.backing_device)
        known = functools.partial(known, tuple(x.shape), device=device, traced=_hooks.is_recorded(x))
        if not device.is_host:
            return known(ready=None)
        if dtype.hasobject:
            return known(obstacle="its strings must be made into Python objects")
        return known(address=_memory.address_of(_to_view(x)))

    def export(self, x: Any) -> NDArray:
        return _to_view(value_of(x))

    def adopt(self, view: NDArray, device: Device) -> Any:
        if _dtypes.name_of(view.dtype) in _CAPABILITIES.copied_dtypes:
            x = _construct(view)
        else:
            x = tf.experimental.dlpack.from_dlpack(_dlpack.from_view(view))
        if not device.number:
            return x
        with tf.init_scope():
            return _placed(x, device)

    def fast_reader(self, kind: type) -> FastReader | None:
        return _fast_reader(kind) if _direct_view() else None

    def is_ready(self, x: Any) -> bool | None:
        return True if self._on_host(x) else None

    def wait(self, x: Any) -> None:
        x = value_of(x)
        if not self._on_host(x):
            # The export blocks until the device is done, and moves no data.
            exportable = _dtypes.name_of(_dtypes.resolve(x.dtype)) not in _CAPABILITIES.copied_dtypes
            _ = _to_capsule(x) if exportable else x.numpy()

    def assign(self, x: Any, value: Any) -> None:
        x.assign(value)

    def device_of(self, x: Any) -> Device | None:
        if isinstance(x, _EagerTensor):
            return _from_name(x.backing_device)
        return _from_name(x.device) if isinstance(x, tf.Variable) else None

    def parse_device(self, device: Any) -> Device | None:
        if isinstance(device, tf.DeviceSpec):
            return _devices.from_text(device.to_string())
        if isinstance(device, tf.config.LogicalDevice | tf.config.PhysicalDevice):
            return _devices.from_text(device.name.replace("physical_", ""))
        return None

    def resolve_device(self, device: Device | None) -> Device:
        if device is None or (device.is_host and not device.number):
            return CPU if device is None or device.number is None else Device("cpu", 0)
        available = [_from_name(each.name) for each in tf.config.list_logical_devices()]
        wanted = Device(device.kind, device.number or 0, device.spread)
        if wanted not in available:
            raise no_such_device(self.name, device, [str(each) for each in available])
        return wanted

    def transform(self, x: Any, dtype: DType, order: str, device: Device) -> Any:
        x = value_of(x)
        if isinstance(x, tf.RaggedTensor):
            return x.with_flat_values(self.transform(x.flat_values, dtype, order, device))
        if x.dtype.is_complex and dtype.kind not in "cb":
            x = tf.math.real(x)
        if not isinstance(x, _EagerTensor):
            return tf.cast(x, tf.as_dtype(dtype))
        with tf.device(_name(device)):
            copy = _copy_on_device(x) if x.dtype == tf.as_dtype(dtype) else tf.cast(x, tf.as_dtype(dtype))
        return _placed(copy, device)

    def upload(self, view: NDArray, device: Device) -> Any:
        with tf.init_scope():
            return _placed(_construct(view), device)

    def export_dlpack(self, x: Any, stream: int | None) -> object:
        return _to_capsule(value_of(x))

    def adopt_dlpack(self, capsule: object, device: Device) -> Any:
        return tf.experimental.dlpack.from_dlpack(capsule)

    def _hold_and_describe(self, x: Any) -> tuple[Any, ArrayInfo]:
        return super()._hold_and_describe(value_of(x))

    def _traits(self, kind: type) -> TypeTraits:
        return TypeTraits(is_intact=True, is_ordinary=kind is _EagerTensor and (lambda x: not _hooks.is_recorded(x)))

    def _adopter(self, dtype: DType, device: Device, row_major: bool) -> Adopter:
        direct = _direct_import()
        if direct is None or device.number or _dtypes.name_of(dtype) in _CAPABILITIES.copied_dtypes:
            return super()._adopter(dtype, device, row_major)
        return Adopter(from_view=lambda view: direct(_dlpack.from_view(view)), from_capsule=direct)

    def blockers(self) -> Sequence[Blocker]:
        names = "__array__ __float__ __int__ __bool__ __index__ __complex__ __repr__ __str__ __format__"
        return [
            *(Blocker(_EagerTensor, name) for name in [*names.split(), "cpu", "__buffer__"]),
            Blocker(_EagerTensor, "numpy", copies=True),
        ]

    def _tape_hooks(self) -> _hooks.Tape:
        return _hooks.Tape(self)

    def _constructor_hooks(self) -> _hooks.Constructors:
        return _hooks.Constructors(self)

    def _background_hooks(self) -> _hooks.Background:
        return _hooks.Background(self)

    def _storage_hooks(self) -> _hooks.Storage:
        return _hooks.Storage(self)

    def _sparse_adapter(self) -> SparseAdapter:
        return load("._sparse", __package__).ADAPTER

    def autodiff(self) -> Autodiff:
        return load("._autodiff", __package__)

    def _fast_routes(self) -> dict[str, str | None]:
        failed = f"it failed its self-check on TensorFlow {tf.__version__}"
        return {
            "direct import": None if _direct_import() else failed,
            "direct view": None if _direct_view() else failed,
        }


BACKEND = TensorFlowBackend()
