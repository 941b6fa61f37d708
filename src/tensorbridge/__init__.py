"""Move an array between NumPy, PyTorch, JAX, TensorFlow, MXNet, CuPy and MLX.

>>> import tensorbridge as bridge
>>> bridge.to_numpy([1, 2, 3])
array([1, 2, 3])

PYTEST_DONT_REWRITE: `tensorbridge watch -m pytest` imports this first, and pytest would warn of that.
"""

from typing import TYPE_CHECKING, Any

from . import _moved  # noqa: F401
from ._core._errors import (
    BackendUnavailableError,
    BridgeError,
    CopyRequiredError,
    DeviceError,
    GradientError,
    HostSyncError,
    HostSyncWarning,
    InvalidArgumentError,
    LossyConversionError,
    LossyConversionWarning,
    UnsupportedArrayError,
    UnsupportedDtypeError,
)
from ._core._imports import load as _load
from ._core._memory import empty
from ._features._borrow import borrow
from ._features._overlap import shares_memory
from ._plan import Plan
from ._runtime._api import convert, explain, to_cupy, to_jax, to_mlx, to_mxnet, to_numpy, to_tensorflow, to_torch
from ._runtime._events import Event
from ._runtime._policy import policy, set_policy
from ._sources import backend_of, is_array
from ._version import __version__
from .backends import Backend
from .backends._registry import register_backend

__all__ = [
    "Backend",
    "BackendUnavailableError",
    "BridgeError",
    "CopyRequiredError",
    "DeviceError",
    "Event",
    "GradientError",
    "HostSyncError",
    "HostSyncWarning",
    "InvalidArgumentError",
    "LossyConversionError",
    "LossyConversionWarning",
    "Plan",
    "Report",
    "UnsupportedArrayError",
    "UnsupportedDtypeError",
    "__version__",
    "accepts",
    "as_function",
    "as_module",
    "backend_of",
    "borrow",
    "convert",
    "convert_tree",
    "copy_into",
    "deferred",
    "describe",
    "dtype_for",
    "empty",
    "explain",
    "fetch",
    "gather",
    "is_array",
    "is_ready",
    "policy",
    "prefetch",
    "register_backend",
    "set_policy",
    "shares_memory",
    "to_cupy",
    "to_jax",
    "to_mlx",
    "to_mxnet",
    "to_numpy",
    "to_tensorflow",
    "to_torch",
    "wait",
    "watch",
]

if TYPE_CHECKING:
    from . import bench as bench
    from . import testing as testing
    from ._features._deferred import deferred
    from ._features._describe import describe, dtype_for
    from ._features._fetch import fetch, is_ready, wait
    from ._features._gather import gather
    from ._features._prefetch import prefetch
    from ._features.accepts._accepts import accepts
    from ._features.copying._copy_into import copy_into
    from ._features.models._as_function import as_function
    from ._features.models._as_module import as_module
    from ._features.trees._convert_tree import convert_tree
    from ._features.watch._report import Report
    from ._features.watch._watch import watch
else:
    # Imported at first use, to keep `import tensorbridge` cheap.
    _LAZY = {
        "accepts": "._features.accepts._accepts",
        "as_function": "._features.models._as_function",
        "as_module": "._features.models._as_module",
        "convert_tree": "._features.trees._convert_tree",
        "copy_into": "._features.copying._copy_into",
        "deferred": "._features._deferred",
        "describe": "._features._describe",
        "dtype_for": "._features._describe",
        "fetch": "._features._fetch",
        "gather": "._features._gather",
        "is_ready": "._features._fetch",
        "wait": "._features._fetch",
        "prefetch": "._features._prefetch",
        "Report": "._features.watch._report",
        "watch": "._features.watch._watch",
    }

    def __getattr__(name: str) -> Any:
        if name in ("bench", "testing"):
            return _load(f".{name}", __name__)
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(_load(_LAZY[name], __name__), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "backends", "bench", "testing"]
