"""The conversion functions as users call them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar, overload

from .._core._options import Literals, Mode, OptionArguments, Order, Part, Unsupported
from .._native import accelerator
from .._plan._explanation import Plan
from . import _compilers, _events, _executor
from ._cache import request_for

if TYPE_CHECKING:
    import cupy  # type: ignore[import-not-found,import-untyped]
    import jax  # type: ignore[import-not-found]
    import mlx.core  # type: ignore[import-not-found]
    import mxnet  # type: ignore[import-not-found,import-untyped]
    import numpy.typing as npt
    import tensorflow as tf  # type: ignore[import-not-found,import-untyped]
    import torch  # type: ignore[import-not-found]
    from typing_extensions import Unpack

_Example = TypeVar("_Example")
_Result = TypeVar("_Result", covariant=True)

_OPTIONS = """
Args:
    x: An array of any framework, a table, a list, a number, or anything with an array protocol.
    copy: `True` gives the result memory of its own. `False` shares the memory of `x`, or raises
        `CopyRequiredError`. `None` shares where that is safe, and otherwise copies once.
    dtype: A name, or any framework's dtype. It casts as NumPy's `astype` does. A dict such as
        `{"real floating": "bfloat16"}` casts only arrays of those kinds.
    device: `"cpu"`, `"cuda"`, `"cuda:1"`, or any framework's device. By default the data stays where it
        is, if the target can live there.
    order: `"K"` for any layout that the target accepts, `"C"` for row-major or `"F"` for column-major.
        TensorFlow and MXNet refuse `"F"`, and JAX gives C order unless `copy=False`.
    writable: `True` if you will write to the result, so that protected memory is copied. `False` if you
        will only read it, so that protected memory may be shared.
    donate: `True` if you will not write to `x` again. JAX, TensorFlow and MXNet may then share its memory.
    sync: `"warn"`, `"raise"` or `"allow"`: what to do if this call makes Python wait for unfinished work
        or for a device. By default the `policy` decides.
    literals: `"native"` gives Python numbers the dtype that the target's constructor would, and `"exact"`
        NumPy's. With either, an integer never wraps, and the numbers in a tree become arrays.
    unsupported: `"keep"` hands back what the target has no type for, such as None or text.
    sparse: For a sparse array, `True` gives the target's sparse type, and `False` makes it dense.
    part: With several processes, `"local"` means this one's part of the array, and `"whole"` all of it.
"""


def _convert(x: Any, to: Any, given: dict[str, Any]) -> Any:
    request = request_for(to, given)
    result = _executor.convert(x, request)
    if not _events.observers:
        return result
    return request.backend._watch_hooks().placer(f"to_{request.backend.name}", to, given)([x], [result])[0]


def _dispatch(x: Any, to: Any, given: dict[str, Any]) -> Any:
    traced = _compilers.trace(x, to, given) if _compilers.is_tracing() else None
    return _compilers.call_uncompiled(_convert, x, to, given) if traced is None else traced


def _accelerated(function: Callable[..., Any], target: str | None) -> Any:
    """The accelerator's stand-in for `function`, which it calls for a compiler, a watch or wrong arguments."""
    _compilers.opaque(function)
    if accelerator is None:
        return function
    return functools.update_wrapper(accelerator.Converter(function, target), function)


if accelerator is not None:
    # The interpreter goes straight to C. torch.compile looks for this, and can trace it.
    accelerator.show_call(lambda self, *args, **kwargs: self.__wrapped__(*args, **kwargs))


class Converter(Protocol[_Result]):
    """The signature of `to_numpy` and its siblings."""

    __name__: str

    def __call__(
        self,
        x: Any,
        /,
        *,
        copy: bool | None = None,
        dtype: Any = None,
        device: Any = None,
        order: Order = "K",
        writable: bool | None = None,
        donate: bool = False,
        sync: Mode | None = None,
        literals: Literals | None = None,
        unsupported: Unsupported = "raise",
        sparse: bool | None = None,
        part: Part | None = None,
    ) -> _Result: ...


def _converter(name: str, summary: str) -> Converter[Any]:
    def to_backend(x: Any, /, **options: Any) -> Any:
        return _dispatch(x, name, options)

    to_backend.__name__ = to_backend.__qualname__ = f"to_{name}"
    to_backend.__doc__ = f"{summary}\n{_OPTIONS}"
    to_backend.__signature__ = _SIGNATURE  # type: ignore[attr-defined]
    return _accelerated(to_backend, name)


_SIGNATURE = inspect.signature(functools.partial(Converter.__call__, None))  # type: ignore[arg-type]

to_numpy: Converter[npt.NDArray[Any]] = _converter(
    "numpy", "Return `x` as a NumPy array. If it shares memory that must not be written, it is read-only."
)
to_torch: Converter[torch.Tensor] = _converter(
    "torch", "Return `x` as a torch tensor. Memory that must not be written is copied, unless `writable=False`."
)
to_jax: Converter[jax.Array] = _converter(
    "jax", "Return `x` as a JAX array. Memory that could still change is copied, unless `donate=True`."
)
to_tensorflow: Converter[tf.Tensor] = _converter(
    "tensorflow",
    "Return `x` as a TensorFlow tensor. Memory that could still change is copied, unless `donate=True`.",
)
to_mxnet: Converter[mxnet.numpy.ndarray] = _converter(
    "mxnet", "Return `x` as an `mxnet.numpy.ndarray`. It is a copy, unless `donate=True` or `copy=False`."
)
to_cupy: Converter[cupy.ndarray] = _converter(
    "cupy", "Return `x` as a CuPy array. Host memory is uploaded; device memory is shared as by `to_torch`."
)
to_mlx: Converter[mlx.core.array] = _converter("mlx", "Return `x` as an MLX array. MLX copies what it is given.")


@overload
def convert(x: Any, to: Literal["numpy"], /, **options: Unpack[OptionArguments]) -> npt.NDArray[Any]: ...
@overload
def convert(x: Any, to: Literal["torch"], /, **options: Unpack[OptionArguments]) -> torch.Tensor: ...
@overload
def convert(x: Any, to: Literal["jax"], /, **options: Unpack[OptionArguments]) -> jax.Array: ...
@overload
def convert(x: Any, to: Literal["tensorflow"], /, **options: Unpack[OptionArguments]) -> tf.Tensor: ...
@overload
def convert(x: Any, to: Literal["mxnet"], /, **options: Unpack[OptionArguments]) -> mxnet.numpy.ndarray: ...
@overload
def convert(x: Any, to: Literal["cupy"], /, **options: Unpack[OptionArguments]) -> cupy.ndarray: ...
@overload
def convert(x: Any, to: Literal["mlx"], /, **options: Unpack[OptionArguments]) -> mlx.core.array: ...
@overload
def convert(x: Any, to: str | ModuleType, /, **options: Unpack[OptionArguments]) -> Any: ...
@overload
def convert(x: Any, to: _Example, /, **options: Unpack[OptionArguments]) -> _Example: ...
def convert(x: Any, to: Any, /, **options: Any) -> Any:
    """Return `x` in a framework that is chosen at run time.

    Args:
        x: Anything that `to_numpy` takes.
        to: A backend's name such as `"torch"`, a module or array-API namespace, or an example array.
            An example gives its framework and device, but not its dtype. An `mxnet.nd.NDArray` gives that class.
        **options: Those of `to_numpy`.
    """
    return _dispatch(x, to, options)


if not TYPE_CHECKING:
    convert = _accelerated(convert, None)


def explain(x: Any, to: Any, /, **options: Unpack[OptionArguments]) -> Plan:
    """Return the `Plan` that `convert(x, to, **options)` would carry out, or raise the error that it would.

    Print the plan to see whether the memory is shared, and if not, why. This moves no data and never waits.
    """
    return _executor.explain(x, request_for(to, options))
