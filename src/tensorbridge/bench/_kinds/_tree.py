"""A model's parameters: a dict of layers, each a dict of arrays."""

from __future__ import annotations

from typing import Any

from .. import _inputs, _strategies
from .._records import Case
from .._strategies import Route
from ._array import Array

_LAYERS = [f"layer{n}" for n in range(16)]
_LEAVES = ("weight", "bias")


class Tree(Array):
    arrays_of_shape = len(_LAYERS) * len(_LEAVES)

    def can_exist(self, case: Case) -> bool:
        return True

    def make(self, case: Case, device: str) -> tuple[Any, list[Any]]:
        arrays, values = _inputs.make_several(case, device, self.arrays_of_shape)
        return {layer: {name: arrays.pop(0) for name in _LEAVES} for layer in _LAYERS}, values

    def expression(self, strategy: str, case: Case, route: Route) -> str | None:
        if strategy.startswith("bridge-"):
            return _strategies.bridge_expression(strategy, route, "convert_tree")
        each = _strategies.expression(strategy, route)
        return each and f"{{key: {{name: {each} for name, x in layer.items()}} for key, layer in x.items()}}"

    def with_wait(self, code: str, route: Route) -> str:
        waiting = _strategies.waiting(route)
        if waiting is None:
            return code
        return f"[{waiting.format('leaf')} for layer in ({code}).values() for leaf in layer.values()]"

    def arrays(self, result: Any) -> list[Any]:
        return [result[layer][name] for layer in _LAYERS for name in _LEAVES]
