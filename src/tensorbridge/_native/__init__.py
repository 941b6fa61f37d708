"""Loads the C accelerator. Without it everything works, only slower."""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any

from ._records import declarations

_COMPILERS = {
    "darwin": "Apple's compiler (xcode-select --install)",
    "win32": "MinGW-w64's GCC, with gcc on PATH",
}
_COMPILER = _COMPILERS.get(sys.platform, "GCC or Clang and Python's headers (apt install gcc python3-dev)")

accelerator: Any = None
absence: str | None = None  # why there is no accelerator
remedy: str | None = None

if os.environ.get("TENSORBRIDGE_PURE", "0") not in ("", "0"):
    absence, remedy = "TENSORBRIDGE_PURE is set", "Unset it"
elif sys.maxsize < 2**32:
    absence, remedy = "this Python is 32-bit", "Use a 64-bit Python"
else:
    try:
        _module = importlib.import_module(f"{__name__}._accelerator")
        if getattr(_module, "declarations", None) != declarations():
            raise ImportError("it was built from another version's source")
        accelerator = _module
    except ImportError as error:
        is_missing = isinstance(error, ModuleNotFoundError) and error.name == f"{__name__}._accelerator"
        absence = "it was not built for this Python" if is_missing else f"it failed to load ({error})"
        # pip would otherwise reuse the wheel that it built without a compiler.
        remedy = (
            f"Install a wheel for this platform. Or install {_COMPILER}, and repeat your pip install with "
            "--force-reinstall --no-deps --no-cache-dir. Set TENSORBRIDGE_REQUIRE_ACCELERATOR=1 for it to "
            "stop with the compiler's message if the build fails"
        )
