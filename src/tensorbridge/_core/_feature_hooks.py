"""What each feature asks of a backend. None of it is public, because the defaults are right for any plug-in."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _memory
from ._devices import Device
from ._dtypes import DType, NDArray
from ._errors import GradientError
from ._hooks import Observe

if TYPE_CHECKING:
    from ._protocol import ArrayInfo, Backend

Arrivals = Callable[[], list[NDArray]]  # waits for arrays on their way to the host, and gives memory of their own
Placer = Callable[[Sequence[Any], list[Any]], list[Any]]


class _Hooks:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend


class Tape(_Hooks):
    """What the framework is recording of an array, for `accepts` and for lists."""

    def is_symbolic(self, x: Any) -> bool:
        """Whether `x` stands for values in a trace or a transform. Whether it is differentiated shows later."""
        autodiff = self.backend.autodiff()
        return autodiff is not None and autodiff.is_wrapped(x)

    def is_differentiated(self, x: Any) -> bool:
        return self.backend.describe(x).access == "autograd"

    def forward_rules(self) -> contextlib.AbstractContextManager[None] | None:
        """A block in which `Autodiff.jvp` uses the framework's forward rules, if it otherwise transposes a pullback."""
        return None

    def compiled_vjp(self, function: Callable[..., Any]) -> Any:
        """For a function that is compiled already, a quicker way to its pullback than `Autodiff.vjp`; or None."""

    def stop_gradient(self, x: Any) -> Any:
        """`x` as a constant."""
        return self._detach(x) if self.is_symbolic(x) or self.is_differentiated(x) else x

    def _detach(self, x: Any) -> Any:
        backend = self.backend
        if (autodiff := backend.autodiff()) is not None:
            return autodiff.stop_gradient(x)
        info = backend.describe(x)
        values = _memory.allocate(info.shape, info.dtype)
        backend.wait(x)
        backend.download(x, values)
        return (backend.adopt if info.device.is_host else backend.upload)(values, info.device)


class Constructors(_Hooks):
    """How the framework makes arrays of Python's lists and numbers, and spells dtypes."""

    def stack(self, items: list[Any], like: Any) -> Any:
        """Join nested lists of arrays and numbers, by operations that a tape or a trace follows."""
        name, autodiff = self.backend.name, self.backend.autodiff()
        rows = [self.stack(item, like) if isinstance(item, list) else item for item in items]
        if autodiff is None or not all(map(self.backend.owns, rows)):
            raise GradientError(f"a list would cut what {name} is recording. Stack the arrays with {name} first.")
        return autodiff.stack(rows)

    def literal_dtypes(self) -> Mapping[str, str]:
        """What its constructor now makes of Python numbers, where that is not what NumPy's makes."""
        return self.backend.capabilities().narrowing

    def own_dtype(self, dtype: DType) -> Any:
        return self.backend.adopt(_memory.allocate((1,), dtype), self.backend.resolve_device(None)).dtype

    def size_converter(self, kind: type) -> Callable[[Any], Any] | None:
        """For a type of number that is only a symbol while a program is traced: how to make an array of one."""
        return None


class Streams(_Hooks):
    """The queues of the framework's devices, for uploads and leases."""

    current_gpu: Callable[[], int] | None = None  # a quick way to ask which GPU "cuda" means

    def is_idle(self, device: Device) -> bool | None:
        """Whether `device` has nothing queued; None if there is no way to ask."""
        return None

    def drain(self, device: Device) -> None:
        """Block until what is queued on `device` has run. Fresh memory is written only after that."""
        self.backend.wait(self.backend.upload(np.zeros(1, np.float32), device))

    def work_stream(self, device: Device) -> tuple[int | None, object]:
        """The CUDA stream that it now computes on, if it can say, and what keeps that from being destroyed."""
        return self.backend.consumer_stream(device) if self.backend.capabilities().names_stream else None, None


class Background(_Hooks):
    """Work that goes on behind the caller, for trees, `fetch` and `prefetch`."""

    def start_downloads(self, arrays: Sequence[Any]) -> Arrivals | None:
        """Set device arrays moving to the host. With None, they are then read in the usual way."""
        return None

    def start_fetch(self, arrays: Sequence[Any]) -> Arrivals | None:
        """Snapshot unfinished or device arrays without waiting. With None, `transform` makes the snapshots."""
        return None

    def settings(self, device: Device | None) -> contextlib.AbstractContextManager[Any]:
        """This thread's settings and streams, for another thread to enter. `device` is the GPU that it will fill."""
        return contextlib.nullcontext()

    def side_stream(self, device: Device) -> contextlib.AbstractContextManager[Any]:
        """Inside, its work on `device` goes to a stream apart."""
        return contextlib.nullcontext()

    def claim(self, x: Any, device: Device) -> Any:
        """`x`, made on another stream, as an array that may be dropped while in use on this one. None for a lease."""


class Storage(_Hooks):
    """The memory behind an array, for `shares_memory`, `borrow` and `copy_into`."""

    def regions(self, x: Any) -> list[ArrayInfo]:
        """The blocks of memory behind `x` with their addresses, waiting for those if need be."""
        info = self.backend.describe(x)
        if info.address is None and info.refusal is None and info.device.is_host:
            self.backend.wait(x)
            info = info.of_view(self.backend.name, self.backend.export(x))
        return [info]

    def is_assignable(self, x: Any, access: str) -> bool:
        return access in ("writable", "queued")

    def assign_at(self, x: Any, index: Any, value: Any) -> None:
        """As `Backend.assign`, for a tuple of integers and slices, or for an array of rows."""
        x[index] = value

    def note_written(self, x: Any) -> None:
        """Record that the memory of `x` may have been written through a view."""


class Watching(_Hooks):
    """The waits that `watch` cannot see by wrapping the framework's blockers."""

    def operators(self, observe: Observe, note_device: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
        """Report the waits inside operators."""
        return contextlib.nullcontext()

    def sizing_operation(self, frame: FrameType) -> str | None:
        """The framework's operation on this stack that is reading values to learn its result's shape."""
        return None

    def predict(self, observe: Observe) -> contextlib.AbstractContextManager[None] | None:
        """Report the calls in this thread that would wait on a GPU."""
        return None

    def placer(self, op: str, to: Any, given: Mapping[str, Any]) -> Placer:
        """For the running call of ours: a function of its sources and results, which places these under prediction."""
        return lambda sources, results: results

    def is_predicted_on_device(self, x: Any) -> bool:
        return False
