"""The settings of a loop's thread that change what `prefetch` makes, and that the loop may change between batches."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from .._runtime import _policy, _sites


class Modes(NamedTuple):
    """Enough to tell that the settings have changed. Each backend's `settings` hook is what applies them."""

    lossy: Any
    records_gradients: bool
    is_inference: bool
    has_x64: bool
    jax_device: Any


def current_modes() -> Modes:
    # Either framework may be absent, or half imported by the loader's thread.
    torch, config = sys.modules.get("torch"), getattr(sys.modules.get("jax"), "config", None)
    return Modes(
        _policy.lossy_mode(),
        getattr(torch, "is_grad_enabled", lambda: True)(),
        getattr(torch, "is_inference_mode_enabled", bool)(),
        getattr(config, "jax_enable_x64", False),
        getattr(config, "jax_default_device", None),
    )


def warn_if_outdated(made: Modes, taken: Modes) -> None:
    """Warn of a batch that may lack something, because it was read ahead before the loop changed its settings."""
    if taken.records_gradients and not made.records_gradients:
        cause = "under torch's no_grad or inference_mode, so it has no gradient"
    elif taken.has_x64 and not made.has_x64:
        cause = "while JAX's 64-bit types were off, so it has none"
    else:
        return
    _sites.warn_once(
        f"prefetch read this batch ahead {cause}. If it needs that, prefetch each phase of the loop apart, "
        "as in prefetch(itertools.islice(source, steps), ...).",
        RuntimeWarning,
    )
