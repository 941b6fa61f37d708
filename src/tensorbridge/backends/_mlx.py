"""MLX. Its arrays are lazy, lie in memory that the host can read, and never change: assigning gives new memory."""

from __future__ import annotations

import contextlib
import copy
import functools
import io
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import mlx.core as mx
import numpy as np

from .._core import _dlpack, _dtypes, _memory
from .._core._devices import CPU, Device
from .._core._dtypes import DType, NDArray
from .._core._errors import GradientError, UnsupportedArrayError, UnsupportedDtypeError
from .._core._feature_hooks import Arrivals, Background, Constructors, Storage, Tape
from .._core._hooks import Blocker, FastRead, FastReader, TypeTraits
from .._core._protocol import ArrayInfo, Backend, Capabilities, refusal

_NAMES = ("bool", *_dtypes.INTEGERS, "float16", "bfloat16", "float32", "float64", "complex64")
_TO_MLX = {name: getattr(mx, "bool_" if name == "bool" else name) for name in _NAMES}
_TO_NUMPY = {dtype: _dtypes.resolve(name) for name, dtype in _TO_MLX.items()}
_LITERALS = MappingProxyType({"int64": "int32", "float64": "float32", "complex128": "complex64"})


def _capabilities(wide: Sequence[str], remedy: str) -> Capabilities:
    held = frozenset(_NAMES).difference(wide)
    narrowing = MappingProxyType({name: _dtypes.NARROWER[name] for name in wide})
    return Capabilities("mlx", "immutable", held, held, narrowing=narrowing, narrowing_remedy=remedy)


_ON_CPU = _capabilities(["complex128"], "Convert the real and imaginary parts separately")
_ON_GPU = _capabilities(["float64", "complex128"], "Call mx.set_default_device(mx.cpu), where MLX has float64")


class _Thread(threading.local):
    asked: Any = None  # the argument of `_ask_if_evaluated`, and then its answer
    works_for_another = False
    probe_ran = False


_thread = _Thread()
_SCALAR = mx.array(0.0)


# MLX has no call that says whether an array is evaluated, or traced. Both show in what async_eval refuses, and
# both questions pass a self-check. Its export_to_dot shows the first too, but overflows the stack on a long graph.


def _is_refused(x: Any) -> bool:
    try:
        mx.async_eval(x)
    except ValueError:
        return True
    return False


@mx.custom_function
def _question(x: Any) -> Any:
    return x


@_question.vjp
def _answer(primal: Any, cotangent: Any, result: Any) -> Any:
    """Within a derivative's rule, async_eval refuses any array that it would have to compute."""
    _thread.asked = not _is_refused(_thread.asked)
    return cotangent


def _ask_if_evaluated(x: Any) -> bool:
    _thread.asked = x
    try:
        mx.vjp(_question, [_SCALAR], [_SCALAR])
        return _thread.asked is True
    finally:
        _thread.asked = None


@functools.cache  # not at import: evaluating starts threads, which a later fork would lack
def _can_ask() -> bool:
    try:
        lazy = _SCALAR + 1
        return _ask_if_evaluated(_SCALAR) and not _ask_if_evaluated(lazy) and not _ask_if_evaluated(lazy)
    except Exception:
        return False


def _is_evaluated(x: Any) -> bool | None:
    return _ask_if_evaluated(x) if _can_ask() else None


def _acts_as_tracer(x: Any) -> bool:
    """If it does not, this starts its evaluation."""
    return _is_refused(mx.stop_gradient(x))


@mx.compile
def _probe(x: Any) -> Any:
    _thread.probe_ran = True
    return x


def _may_act_as_tracer(x: Any) -> bool:
    """A quick no: a compiled function skips its Python body only for an argument that is not a tracer."""
    _thread.probe_ran = False
    _probe(x)
    return _thread.probe_ran and _acts_as_tracer(x)


@functools.cache
def _witness() -> Any:
    """An evaluated array left over from a trace, which acts as a tracer just while another is under way."""
    left = []

    def trace(x: Any) -> Any:
        left.append(x + 1)
        mx.eval(left)
        return x

    def check(x: Any) -> Any:
        left.append(_may_act_as_tracer(left[0]))
        return x

    with contextlib.suppress(Exception):
        mx.grad(trace)(_SCALAR)
        _probe(left[0])  # from now on it is compiled
        mx.grad(check)(_SCALAR)
        if left[1]:
            return left[0]
    return None


def _is_traced(x: Any) -> bool:
    """Whether grad, vmap or compile would lose track of `x`."""
    witness = _witness()
    if (witness is not None and not _may_act_as_tracer(witness)) or not _acts_as_tracer(x):
        return False
    # A stopped gradient is still a tracer. The graph is no longer than the transform itself has to walk.
    graph = io.StringIO()
    mx.export_to_dot(graph, x)
    return not graph.getvalue().rpartition("label =")[2].startswith('"StopGradient"')


def _tracer_error() -> GradientError:
    return GradientError(
        "cannot convert an MLX array that grad, vmap or compile is following, because they would lose track of it. "
        "Convert outside the transformed function. Under grad alone, mx.stop_gradient(x) converts."
    )


def _evaluate(arrays: Any, how: Callable[[Any], None] = mx.eval) -> None:
    try:
        how(arrays)
    except ValueError as error:
        if "transformation" not in str(error) and "without a primitive" not in str(error):
            raise
        raise _tracer_error() from error
    except RuntimeError as error:
        if "current thread" not in str(error):
            raise
        raise UnsupportedArrayError(
            "cannot evaluate this MLX array: another thread made it. Call mx.eval(x) on that thread first."
        ) from error


def _start(arrays: Any) -> None:
    if _is_refused(arrays):  # a stopped gradient can be evaluated, but only at once
        mx.eval(arrays)


def _leaves(item: Any) -> Iterator[Any]:
    if isinstance(item, list):
        for each in item:
            yield from _leaves(each)
    else:
        yield item


def _view(x: Any) -> NDArray:
    """Through a handle of our own, which keeps the memory if `x` is assigned to."""
    handle, dtype = copy.copy(x), _TO_NUMPY[x.dtype]
    if x.dtype == mx.bfloat16:  # NumPy cannot read its buffer format
        if x.size and handle.__dlpack_device__()[0] in _dlpack.HOST_TYPES:
            return _memory.read_only(_dlpack.consume(_dlpack.request(handle)))
        handle = mx.view(handle, mx.uint16, stream=mx.cpu)
    return _memory.read_only(np.asarray(memoryview(handle)).view(dtype))


def _read_ordinary(x: Any) -> FastRead | None:
    ordinary = x.size and x.ndim <= _memory.MAX_DIMS and _is_evaluated(x) and not _is_traced(x)
    return FastRead("immutable", _view(x)) if ordinary else None


class _Tape(Tape):
    def is_differentiated(self, x: Any) -> bool:
        return False  # a conversion refuses what is traced

    def stop_gradient(self, x: Any) -> Any:
        return mx.stop_gradient(x) if _is_traced(x) else x


class _Constructors(Constructors):
    def stack(self, items: list[Any], like: Any) -> Any:
        # NumPy's promotion, because MLX's would round wide integers to float32.
        dtype = np.result_type(*(_TO_NUMPY[x.dtype] if isinstance(x, mx.array) else x for x in _leaves(items)))
        wanted = self.own_dtype(dtype)

        def stacked(item: Any) -> Any:
            if isinstance(item, list):
                return mx.stack([stacked(each) for each in item])
            return (
                item.astype(wanted) if isinstance(item, mx.array) else self.backend.adopt(np.asarray(item, dtype), CPU)
            )

        return stacked(items)

    def literal_dtypes(self) -> Mapping[str, str]:
        return _LITERALS

    def own_dtype(self, dtype: DType) -> Any:
        own = _TO_MLX.get(_dtypes.name_of(dtype))
        if own is None:
            raise UnsupportedDtypeError(f"mlx has no dtype {dtype}. Use one of: {', '.join(_NAMES)}.")
        return own


class _Background(Background):
    def start_fetch(self, arrays: Sequence[Any]) -> Arrivals:
        handles = [copy.copy(x) for x in arrays]
        _evaluate(handles, _start)
        return lambda: [_view(x).copy() for x in handles]

    @contextlib.contextmanager
    def settings(self, device: Device | None) -> Iterator[None]:
        _thread.works_for_another = True
        try:
            yield
        finally:
            _thread.works_for_another = False


class _Storage(Storage):
    def is_assignable(self, x: Any, access: str) -> bool:
        return True


class MLXBackend(Backend):
    name = "mlx"

    def owns(self, x: object) -> bool:
        return isinstance(x, mx.array)

    def capabilities(self) -> Capabilities:
        return _ON_CPU if mx.default_device().type == mx.cpu else _ON_GPU

    def describe(self, x: Any) -> ArrayInfo:
        # Any of them may be in a lazy graph, so copies and casts within MLX are left to MLX.
        known = functools.partial(ArrayInfo, self.name, x.shape, _TO_NUMPY[x.dtype], access="immutable", traced=True)
        ready = _is_evaluated(x)
        if _is_traced(x):
            return known(ready=ready, refusal=_tracer_error())
        if x.ndim > _memory.MAX_DIMS:
            return known(refusal=refusal(f"an array with more than {_memory.MAX_DIMS} axes", "Reshape it first"))
        if not ready:
            return known(ready=ready)
        view = _view(x)
        return known(strides=view.strides, address=_memory.address_of(view))

    def export(self, x: Any) -> NDArray:
        return _view(x)

    def adopt(self, view: NDArray, device: Device) -> Any:
        try:
            return mx.array(view, dtype=_TO_MLX[_dtypes.name_of(view.dtype)])
        except OverflowError as error:
            raise UnsupportedArrayError(
                f"mlx cannot hold the shape {view.shape}: an axis has fewer than 2**31 elements. Reshape or split it."
            ) from error

    def fast_reader(self, kind: type) -> FastReader | None:
        return _read_ordinary

    def is_ready(self, x: Any) -> bool | None:
        return _is_evaluated(x)

    def wait(self, x: Any) -> None:
        _evaluate(x)

    def blockers(self) -> Sequence[Blocker]:
        names = "item __float__ __int__ __bool__ __repr__ __format__ __buffer__"
        return [*(Blocker(mx.array, name) for name in names.split()), Blocker(mx.array, "tolist", copies=True)]

    def assign(self, x: Any, value: Any) -> None:
        x[()] = value  # MLX 0.32.0 cannot assign to x[...]

    def parse_device(self, device: object) -> Device | None:
        kind = device.type if isinstance(device, mx.Device) else device
        return CPU if isinstance(kind, mx.DeviceType) and kind == mx.cpu else None

    def transform(self, x: Any, dtype: DType, order: str, device: Device) -> Any:
        wanted = _Constructors(self).own_dtype(dtype)
        with mx.stream(mx.cpu) if x.dtype == mx.float64 else contextlib.nullcontext():
            # astype alone would give an array of that dtype back as it is.
            return self._present(mx.contiguous(mx.array(x) if x.dtype == wanted else x.astype(wanted)), device)

    def _hold_and_describe(self, x: Any) -> tuple[Any, ArrayInfo]:
        held = copy.copy(x)
        return held, self.describe(held)

    def _present(self, result: Any, device: Device) -> Any:
        if _thread.works_for_another:  # only the thread that made an array can evaluate it
            _evaluate(result)
        return result

    def _traits(self, kind: type) -> TypeTraits:
        return TypeTraits(is_intact=lambda x: not _thread.works_for_another)

    def _tape_hooks(self) -> _Tape:
        return _Tape(self)

    def _constructor_hooks(self) -> _Constructors:
        return _Constructors(self)

    def _background_hooks(self) -> _Background:
        return _Background(self)

    def _storage_hooks(self) -> _Storage:
        return _Storage(self)

    def _fast_routes(self) -> dict[str, str | None]:
        failed = f"it failed its self-check on MLX {mx.__version__}"
        return {
            "asking readiness": None if _can_ask() else failed,
            "noticing traces": failed if _witness() is None else None,
        }


BACKEND = MLXBackend()
