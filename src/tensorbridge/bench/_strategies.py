"""The ways of converting that are compared, as the expressions that people write."""

from __future__ import annotations

import importlib
from typing import Any, NamedTuple

from ..backends import _registry
from . import _job

STRATEGIES = (
    "bridge-share",
    "bridge-copy",
    "dlpack",
    "constructor",
    "via-numpy",
    "autoray",
    "bridge-c-order",
    "opencv",
    "bridge-prefetch",
    "thread",
    "bridge-auto",
)
"""The built-in ways of converting. Each is tried on the cases that it has a way to convert."""

# The module that a strategy needs, and the package that has it.
OPTIONAL = {"autoray": ("autoray", "autoray"), "opencv": ("cv2", "opencv-python-headless")}

_ALIASES = {
    "numpy": {"np": "numpy"},
    "torch": {"torch": "torch"},
    "jax": {"jax": "jax", "jnp": "jax.numpy"},
    "tensorflow": {"tf": "tensorflow"},
    "mxnet": {"mx": "mxnet"},
    "cupy": {"cupy": "cupy"},
    "mlx": {"mlx": "mlx.core"},
}
_CAPSULE = {
    "torch": "torch.to_dlpack(x)",
    "tensorflow": "tf.experimental.dlpack.to_dlpack(x)",
    "mxnet": "x.to_dlpack_for_read()",
}
_DLPACK = {
    "numpy": "np.from_dlpack(x)",
    "torch": "torch.from_dlpack(x)",
    "jax": "jax.dlpack.from_dlpack(x)",
    "tensorflow": "tf.experimental.dlpack.from_dlpack({capsule})",
    "mxnet": "mx.npx.from_dlpack({capsule})",
    "cupy": "cupy.from_dlpack(x)",
    "mlx": "mlx.from_dlpack(x)",
}
_CONSTRUCTOR = {
    "numpy": "np.array({x})",
    "torch": "torch.tensor({x}, device=device)",
    "jax": "jnp.array({x})",
    "tensorflow": "tf.constant({x})",
    "mxnet": "mx.np.array({x})",
    "cupy": "cupy.array({x})",
    "mlx": "mlx.array({x})",
}
_TO_NUMPY = {"numpy": "x", "torch": "x.numpy()", "mxnet": "x.asnumpy()", "cupy": "x.get()"}
_FROM_NUMPY = _CONSTRUCTOR | {
    "numpy": "{x}",
    "torch": "torch.from_numpy({x})",
    "jax": "jnp.asarray({x})",
    "tensorflow": "tf.convert_to_tensor({x})",
    "mxnet": "mx.np.array({x}, dtype=x_dtype)",
    "cupy": "cupy.asarray({x})",
}
# The constructors that can cast as they read, and the way to cast an array that the target already has.
_CASTING_CONSTRUCTOR = {
    "numpy": "np.array({x}, {dtype}{order})",
    "torch": "torch.tensor({x}, dtype={dtype}, device=device)",
    "jax": "jnp.array({x}, {dtype})",
    "mxnet": "mx.np.array({x}, dtype={dtype})",
    "cupy": "cupy.array({x}, {dtype}{order})",
}
_CAST = {"torch": "{x}.to({dtype})", "tensorflow": "tf.cast({x}, {dtype})"}
_DTYPE_MODULES = {"torch": "torch", "tensorflow": "tf", "mlx": "mlx"}
_LIKE_NUMPY = ("numpy", "cupy")
_KEEP_LAYOUT = ("numpy", "torch", "mlx")
_WAIT = {"jax": "({}).block_until_ready()", "mxnet": "({}).wait_to_read()", "mlx": "mlx.eval({})"}


class Route(NamedTuple):
    """Where an array comes from and goes to, and what must happen to it on the way."""

    source: str
    target: str
    source_device: str
    target_device: str
    options: _job.Options
    cast: str | None  # the dtype that `options` give this array, if it is another than its own


def modules_for(*backends: str) -> dict[str, Any]:
    names = {"bridge": "tensorbridge"}
    for backend in ("numpy", *backends):
        names |= _ALIASES.get(backend, {})
    return {alias: importlib.import_module(module) for alias, module in names.items()}


def bridge_call(route: Route, function: str = "convert", **own: Any) -> str | None:
    """Our call with the job's options and the strategy's `own`; None if those contradict each other."""
    if any(route.options.get(name, value) != value for name, value in own.items()):
        return None
    has_own = function == "convert" and route.target in _registry.BUILT_IN
    call = f"bridge.to_{route.target}(x" if has_own else f"bridge.{function}(x, {route.target!r}"
    moves = route.source_device != route.target_device and "device" not in route.options
    return ", ".join(filter(None, (call, _job.spell(own | route.options), "device=device" * moves))) + ")"


def bridge_expression(strategy: str, route: Route, function: str = "convert", **own: Any) -> str | None:
    """The call for one of our three ways with `copy`; None for any other strategy."""
    if strategy == "bridge-auto":
        return None if "copy" in route.options else bridge_call(route, function, **own)
    if strategy in ("bridge-share", "bridge-copy"):
        return bridge_call(route, function, **own, copy=strategy == "bridge-copy")
    return None


def _cast_dtype(route: Route) -> str:
    if route.cast is None or route.target not in _DTYPE_MODULES:
        return repr(route.cast)
    return f"{_DTYPE_MODULES[route.target]}.{route.cast}" + "_" * ((route.target, route.cast) == ("mlx", "bool"))


def _order_argument(route: Route) -> str:
    return f", order={route.options['order']!r}" if "order" in route.options else ""


def finish(x: str, route: Route) -> str:
    """Cast and reorder `x`, an array of the target's, by the target's own operations."""
    order = route.options.get("order")
    if route.target in _LIKE_NUMPY and order:
        if route.cast:
            return f"{x}.astype({route.cast!r}, order={order!r})"
        return f"{'np' if route.target == 'numpy' else 'cupy'}.asarray({x}, order={order!r})"
    if route.target == "torch" and order == "C":
        return (
            f"{x}.to({_cast_dtype(route)}, memory_format=torch.contiguous_format)"
            if route.cast
            else f"{x}.contiguous()"
        )
    if route.cast:
        x = _CAST.get(route.target, "{x}.astype({dtype})").format(x=x, dtype=_cast_dtype(route))
    return f"mlx.contiguous({x})" if route.target == "mlx" and order == "C" else x


def constructor(x: str, route: Route) -> str | None:
    if route.target not in _CONSTRUCTOR:
        return None
    order = _order_argument(route) if route.target in _LIKE_NUMPY else ""
    if route.target not in _CASTING_CONSTRUCTOR or not (route.cast or order):
        return finish(_CONSTRUCTOR[route.target].format(x=x), route)
    made = _CASTING_CONSTRUCTOR[route.target].format(x=x, dtype=_cast_dtype(route), order=order)
    return made if order else finish(made, route._replace(cast=None))


def to_numpy(route: Route) -> str:
    if route.source == "torch" and route.source_device != "cpu":
        return "x.cpu().numpy()"
    return _TO_NUMPY.get(route.source, "np.asarray(x)")


def _prepare(host: str, route: Route) -> str:
    """Cast, reorder or copy `host` with NumPy, where the target would not do it anyway."""
    order = _order_argument(route)
    if route.cast:
        return f"{host}.astype({route.cast!r}{order})"
    if route.target not in _KEEP_LAYOUT or route.target_device != "cpu":
        return host
    if route.options.get("copy") and route.target != "mlx":  # MLX always copies
        return f"np.array({host}{order})"
    return f"np.asarray({host}{order})" if order else host


def from_numpy(host: str, route: Route) -> str | None:
    if route.target not in _FROM_NUMPY:
        return None
    moves = ".to(device)" if route.target == "torch" and route.target_device != "cpu" else ""
    made = _FROM_NUMPY[route.target].format(x=_prepare(host, route)) + moves
    return finish(made, route._replace(cast=None)) if moves else made


def expression(strategy: str, route: Route) -> str | None:
    """How `strategy` converts a dense array `x`; None if it has no way to try."""
    source, target = route.source, route.target
    if strategy.startswith("bridge-"):
        return bridge_expression(strategy, route)
    if strategy == "autoray" and (target in _CONSTRUCTOR or not route.cast):
        return finish(
            "autoray.to_numpy(x)" if target == "numpy" else f"autoray.do('asarray', x, like={target!r})", route
        )
    if strategy == "dlpack" and target in _DLPACK:
        capsule = _CAPSULE.get(source, "x.__dlpack__()")
        if target == "torch" and source in _CAPSULE:
            return finish(f"torch.from_dlpack({capsule})", route)
        return finish(_DLPACK[target].format(capsule=capsule), route)
    if strategy == "constructor":
        # NumPy would walk an MXNet array one element at a time, 32 levels deep.
        return None if source == "mxnet" else constructor("x", route)
    return from_numpy(to_numpy(route), route) if strategy == "via-numpy" else None


def waiting(route: Route) -> str | None:
    """How to wait for an array of the target's, which goes in the braces. None if it is never unfinished."""
    if route.target in _WAIT:
        return _WAIT[route.target]
    return None if route.target_device == "cpu" and route.target in _registry.BUILT_IN else "wait({})"
