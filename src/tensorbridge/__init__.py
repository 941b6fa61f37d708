"""Move an array between NumPy, PyTorch, JAX, TensorFlow, MXNet and CuPy.

>>> import tensorbridge as bridge
>>> bridge.to_numpy([1, 2, 3])
array([1, 2, 3])
"""

import importlib
from typing import TYPE_CHECKING, Any

from ._api import convert, explain, to_cupy, to_jax, to_mxnet, to_numpy, to_tensorflow, to_torch
from ._errors import (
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
from ._memory import empty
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
    "backend_of",
    "borrow",
    "convert",
    "convert_tree",
    "empty",
    "explain",
    "fetch",
    "is_array",
    "is_ready",
    "policy",
    "register_backend",
    "set_policy",
    "shares_memory",
    "to_cupy",
    "to_jax",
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
    from ._accepts import accepts
    from ._borrow import borrow
    from ._convert_tree import convert_tree
    from ._overlap import shares_memory
    from ._plan import Plan
    from ._sources import backend_of, is_array
    from ._sync._events import Event
    from ._sync._fetch import fetch, is_ready, wait
    from ._sync._policy import policy, set_policy
    from ._sync._report import Report
    from ._sync._watch import watch
else:
    # Imported at first use, to keep `import tensorbridge` cheap.
    _LAZY = {
        "borrow": "._borrow",
        "shares_memory": "._overlap",
        "Plan": "._plan",
        "backend_of": "._sources",
        "is_array": "._sources",
        "policy": "._sync._policy",
        "set_policy": "._sync._policy",
        "accepts": "._accepts",
        "convert_tree": "._convert_tree",
        "Event": "._sync._events",
        "fetch": "._sync._fetch",
        "is_ready": "._sync._fetch",
        "wait": "._sync._fetch",
        "Report": "._sync._report",
        "watch": "._sync._watch",
    }

    def __getattr__(name: str) -> Any:
        if name in ("bench", "testing"):
            return importlib.import_module(f".{name}", __name__)
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_LAZY[name], __name__), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "backends", "bench", "testing"]
