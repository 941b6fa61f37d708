"""What a backend knows about its framework: how to describe, export and adopt an array."""

from __future__ import annotations

import abc
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from .._native._records import Adopter
from . import _dtypes, _layout, _memory
from ._autodiff import Autodiff
from ._devices import CPU, Device, no_such_device
from ._dtypes import DType, NDArray
from ._errors import BridgeError, UnfinishedError, UnsupportedArrayError, unholdable
from ._feature_hooks import Background, Constructors, Storage, Streams, Tape, Watching
from ._hooks import Allocator, Blocker, FastRead, FastReader, TreeNode, TypeTraits
from ._sparse import SparseAdapter

Access = Literal["writable", "readonly", "immutable", "autograd", "queued"]


class ArrayInfo(NamedTuple):
    """One array, as the planner sees it."""

    backend: str
    shape: tuple[int, ...]
    dtype: DType
    strides: tuple[int, ...] | None = None  # in bytes; None is C order
    address: int | None = None  # None where asking would wait; the plan is then checked after the wait
    device: Device = CPU
    access: Access = "writable"
    ready: bool | None = True  # None: the framework cannot tell
    obstacle: str | None = None  # why `export` cannot give a view
    refusal: BridgeError | None = None  # raised unless the array is returned as it is
    traced: bool = False  # only the framework's own operations keep its meaning
    fresh: bool = False  # the memory was built for this call, and nobody else holds it
    managed: bool = False  # device memory that the host can read too

    @classmethod
    def of_view(cls, backend: str, view: NDArray, **fields: Any) -> ArrayInfo:
        """Describe the array behind a NumPy view of it."""
        access: Access = "writable" if _memory.is_writable(view) else "readonly"
        info = cls(backend, view.shape, view.dtype, view.strides, _memory.address_of(view), access=access)
        return info._replace(**fields) if fields else info

    def is_dense(self, order: str) -> bool:
        """Whether it is gapless in order "C", in order "F", or ("K") in any order of its axes."""
        strides = self.strides or _layout.dense_strides(self.shape, self.dtype.itemsize)
        return _layout.is_dense(self.shape, strides, self.dtype.itemsize, order)


class Capabilities(NamedTuple):
    """What a backend can adopt, as data."""

    name: str
    access: Literal["flagged", "writable", "immutable", "queued"] = "writable"
    dtypes: frozenset[str] | None = frozenset(_dtypes.STANDARD)  # None: any
    copied_dtypes: frozenset[str] = frozenset()  # `adopt` copies these, before it returns
    layout: Literal["any", "forward", "dense", "c-preferred", "c"] = "c"
    alignment: int = 1
    narrowing: Mapping[str, str] = MappingProxyType({})
    narrowing_remedy: str = ""
    max_elements: int | None = None
    dlpack_devices: frozenset[str] = frozenset()
    orders_streams: bool = False  # honours DLPack's `stream`, so a handover needs no host wait
    downloads_in_place: bool = False  # `download` writes straight into the memory it is given
    names_stream: bool = False  # on CUDA, all its work is queued on `consumer_stream`, and it has `allocator`
    uploads: Literal["eager", "blocking", "deferred"] = "eager"  # `upload` waits for the device, or reads later
    constant: bool = False  # none of this ever changes, so it is not asked for again
    lives_on_host: bool = True  # that is its default device
    reuses_memory: bool = False  # on a device, it may write a result over an immutable array, even one it adopted


def refusal(kind: str, remedy: str) -> UnsupportedArrayError:
    return UnsupportedArrayError(f"cannot convert {kind}: it has no dense numeric memory. {remedy}.")


def foreign_kind(kind: str, remedy: str) -> UnsupportedArrayError:
    """The refusal of a sound array whose kind other frameworks lack."""
    return unholdable(refusal(kind, remedy))


class Backend(abc.ABC):
    """One framework. Five methods are enough for one that lives on the host."""

    name: str

    @abc.abstractmethod
    def owns(self, x: object) -> bool:
        """Whether `x` is this framework's. The answer is remembered for the type of `x`."""

    @abc.abstractmethod
    def capabilities(self) -> Capabilities:
        """What `adopt` accepts at present."""

    @abc.abstractmethod
    def describe(self, x: Any) -> ArrayInfo:
        """Describe `x` without moving data or waiting."""

    @abc.abstractmethod
    def export(self, x: Any) -> NDArray:
        """A NumPy view of finished host array `x`, valid whatever then happens to `x`."""

    @abc.abstractmethod
    def adopt(self, view: NDArray, device: Device) -> Any:
        """Wrap host memory that meets `capabilities`, keeping `view` alive."""

    # Frameworks that can tell an ordinary array more quickly than `describe` does.

    def fast_reader(self, kind: type) -> FastReader | None:
        """A function for arrays of exactly this type, or None to describe each of them.

        For a finished host array that `export` would share, it returns ``(access, view)``. For any other it
        returns None, or with `names_stream` it may give a legacy capsule of CUDA memory in place of the view.
        It must not wait, or leave a mark on the array.
        """

        def read(x: Any) -> FastRead | None:
            info = self.describe(x)
            if info.obstacle or info.refusal or info.fresh or info.ready is not True or not info.address:
                return None
            if info.backend != self.name or info.device != CPU or 0 in info.shape:
                return None
            self.wait(x)
            return FastRead(info.access, self.export(x))

        return read

    # Frameworks that queue work.

    def is_ready(self, x: Any) -> bool | None:
        """Whether `x` is computed; None if there is no way to ask."""
        return True

    def wait(self, x: Any) -> None:  # noqa: B027
        """Block until `x` is computed."""

    def blockers(self) -> Sequence[Blocker]:
        """The array methods that wait for values, so that `watch` sees them. Their class must allow patching."""
        return ()

    # Frameworks whose arrays can be written.

    def assign(self, x: Any, value: Any) -> None:
        """Write `value`, an array of this framework like `x`, into `x`."""
        x[...] = value

    # Frameworks with devices.

    def device_of(self, x: Any) -> Device | None:
        """Where arrays go that take `x` as their example; None for a placeholder that lives nowhere."""
        return CPU

    def parse_device(self, device: object) -> Device | None:
        """Read one of this framework's device objects; None for anything else."""
        return None

    def resolve_device(self, device: Device | None) -> Device:
        """Fill in `device` (None asks for the default), or raise DeviceError if it is out of reach."""
        if device is not None and not device.is_host:
            raise no_such_device(self.name, device, ["cpu"])
        return CPU

    def transform(self, x: Any, dtype: DType, order: str, device: Device) -> Any:
        """A copy of `x` made by the framework's own queued operations. The default, by NumPy, has to wait."""
        if self.is_ready(x) is False:
            raise UnfinishedError(f"NumPy cannot copy this {self.name} array before it is computed. Wait for it first.")
        self.wait(x)
        return self.adopt(self.export(x).astype(dtype, order="F" if order == "F" else "C"), device)

    def upload(self, view: NDArray, device: Device) -> Any:
        """Copy contiguous host memory to `device`. Unless uploads are "deferred", it reads before it returns."""
        raise no_such_device(self.name, device, ["cpu"])

    def allocator(self, dtype: DType, device: Device) -> Allocator:
        """A function of a shape and gapless strides (in bytes; None is C order): a new CUDA array, and its address."""
        raise no_such_device(self.name, device, ["cpu"])

    def download(self, x: Any, out: NDArray) -> None:
        """Copy device array `x` into `out`, which has its shape and dtype, in C order."""
        out[...] = self.export(x)

    def consumer_stream(self, device: Device) -> int | None:
        """The DLPack stream on which this framework will next use memory on `device`."""
        return None

    def export_dlpack(self, x: Any, stream: int | None) -> object:
        """A legacy capsule that is safe to use on `stream`. With None, the work has been waited for."""
        return x.__dlpack__(stream=stream)

    def adopt_dlpack(self, capsule: object, device: Device) -> Any:
        """Consume a legacy capsule of device memory."""
        raise no_such_device(self.name, device, ["cpu"])

    # Frameworks that differentiate.

    def autodiff(self) -> Autodiff | None:
        """Its transforms, which let gradients cross between it and other frameworks."""
        return None

    # The rest is not public. First, what the built-in backends add to a conversion.

    def _traits(self, kind: type) -> TypeTraits:
        return TypeTraits()

    def _on_host(self, x: Any) -> bool:
        device = self.device_of(x)
        return device is None or device.is_host

    def _hold_and_describe(self, x: Any) -> tuple[Any, ArrayInfo]:
        """A handle that keeps the memory of `x` whatever is then done to `x`, and its description."""
        return x, self.describe(x)

    def _pieces(self, x: Any, info: ArrayInfo) -> Iterator[tuple[Any, NDArray]]:
        """The values of `x` as (index, host array) parts, to be read at once and not kept."""
        yield ..., self.export(x)

    def _capabilities_on(self, device: Device) -> Capabilities:
        return self.capabilities()

    def _fit(self, device: Device, shape: tuple[int, ...]) -> Device:
        """Adapt an example's placement to an array of another shape."""
        return device

    def _adopter(self, dtype: DType, device: Device, row_major: bool) -> Adopter:
        """The quickest way to adopt host memory of this form."""
        return Adopter(from_view=lambda view: self.adopt(view, device))

    def _layout_fault(self) -> str | None:
        """What goes wrong with an adopted array that is not in C order, where the layout is "c-preferred"."""
        return None

    def _present(self, result: Any, device: Device) -> Any:
        """Give a result the class that the caller expects."""
        return result

    # Then what they hand to each feature.

    def _tape_hooks(self) -> Tape:
        return Tape(self)

    def _constructor_hooks(self) -> Constructors:
        return Constructors(self)

    def _stream_hooks(self) -> Streams:
        return Streams(self)

    def _background_hooks(self) -> Background:
        return Background(self)

    def _storage_hooks(self) -> Storage:
        return Storage(self)

    def _watch_hooks(self) -> Watching:
        return Watching(self)

    def _sparse_adapter(self) -> SparseAdapter | None:
        return None

    def _shard_hooks(self) -> Any:  # noqa: B027
        """A `_distributed.Sharding`, if its arrays can span processes."""

    def _tree_node(self, x: object) -> TreeNode | None:
        """Open a container that users registered here. Its `rebuild` is a `partial` over its auxiliary data."""
        return None

    def _fast_routes(self) -> dict[str, str | None]:
        """For `doctor`: each use of a private API by name, with None if it is active, or the reason why not."""
        return {}
