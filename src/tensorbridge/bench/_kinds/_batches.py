"""A loop over batches, where a conversion may hide behind the step before it."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ...backends import _registry
from .. import _inputs, _strategies
from .._records import Case
from .._strategies import Route
from ._array import Array

_BATCHES = 8
_STEP_SECONDS = 0.001


def _step(wait: Callable[[Any], object], batch: Any) -> Any:
    """Stands in for a step on an accelerator, which needs its batch and then leaves the host idle."""
    wait(batch)
    time.sleep(_STEP_SECONDS)
    return batch


def _on_a_thread(convert: Callable[[Any], Any], batches: list[Any]) -> Any:
    with ThreadPoolExecutor(1) as pool:
        yield from pool.map(convert, batches)


class Batches(Array):
    arrays_of_shape = _BATCHES

    def can_exist(self, case: Case) -> bool:
        return True

    def make(self, case: Case, device: str) -> tuple[Any, list[Any]]:
        return _inputs.make_several(case, device, _BATCHES)

    def expression(self, strategy: str, case: Case, route: Route) -> str | None:
        if strategy == "bridge-prefetch":
            call = _strategies.bridge_call(route, "prefetch", copy=route.options.get("copy", True))
            return f"[step(x) for x in {call}]"
        if strategy == "thread":
            each = _strategies.constructor(_strategies.to_numpy(route), route)
            return each and f"[step(x) for x in on_a_thread(lambda x: {each}, x)]"
        each = _strategies.expression(strategy, route)
        return each and self.custom_expression(each)

    def custom_expression(self, call: str) -> str:
        return f"[step({call}) for x in x]"

    def names(self, strategy: str, case: Case, x: Any) -> dict[str, Any]:
        return {"step": functools.partial(_step, _registry.get(case.target).wait), "on_a_thread": _on_a_thread}

    def with_wait(self, code: str, route: Route) -> str:
        return code

    def arrays(self, result: Any) -> list[Any]:
        return result
