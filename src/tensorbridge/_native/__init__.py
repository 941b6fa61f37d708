"""Loads the C accelerator. Without it everything works, only slower."""

from __future__ import annotations

import importlib
import os
from typing import Any

accelerator: Any = None
absence: str | None = None  # why there is no accelerator

if os.environ.get("TENSORBRIDGE_PURE", "0") not in ("", "0"):
    absence = "TENSORBRIDGE_PURE is set"
else:
    try:
        accelerator = importlib.import_module(f"{__name__}._accelerator")
    except ModuleNotFoundError:
        absence = "it was not built; install GCC or Clang and reinstall tensorbridge"
    except ImportError as error:
        absence = f"it failed to load ({error}); reinstall tensorbridge"
