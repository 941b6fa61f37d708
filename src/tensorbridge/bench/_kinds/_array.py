"""One dense array. The other kinds of input say how they differ from it."""

from __future__ import annotations

from typing import Any

from ..._core import _dtypes
from ..._core._dtypes import DType
from ..._runtime._api import to_numpy
from ..._sources import backend_of
from ...backends import _registry
from .. import _inputs, _job, _opencv, _strategies
from .._records import Case
from .._strategies import Route


def _shape(case: Case) -> tuple[int, ...] | None:
    return _inputs.parse_shape(case.shape) if case.shape else None


class Array:
    arrays_of_shape = 1  # how many arrays of the case's shape an input holds; 0 if it cannot be given a shape

    def can_exist(self, case: Case) -> bool:
        return _inputs.can_exist(case.source, case.layout)

    def held_bytes(self, nbytes: int, dtype: DType) -> int:
        """The memory that an input with `nbytes` of values takes."""
        return nbytes

    def backends(self, case: Case) -> tuple[str, ...]:
        """Those that stand for the sources, and last the target."""
        return case.source, case.target

    def make(self, case: Case, device: str) -> tuple[Any, list[Any]]:
        """The input, and the values of each array in it."""
        x, values = _inputs.make_input(case.source, _shape(case) or case.size, case.dtype, case.layout, device)
        return x, [values]

    def route(self, case: Case, options: _job.Options, source_device: str, target_device: str) -> Route:
        cast = _job.cast_of(_dtypes.resolve(case.dtype), options)
        source, target = self.backends(case)
        return Route(source, target, source_device, target_device, options, cast)

    def expected(self, values: list[Any], route: Route) -> list[Any]:
        """The values of each array that should come of the input."""
        return [_job.cast(each, route.options) for each in values]

    def nbytes(self, expected: list[Any]) -> int:
        return sum(values.nbytes for values in expected)

    def expression(self, strategy: str, case: Case, route: Route) -> str | None:
        """How `strategy` converts `x`; None if it has no way to try."""
        if strategy == "bridge-c-order" and case.layout in _inputs.PERMUTATIONS:
            return _strategies.bridge_call(route, copy=True, order="C") if "order" not in route.options else None
        if strategy == "opencv" and case.source == "numpy" and (host := _opencv.expression(case.layout, _shape(case))):
            return _strategies.from_numpy(host, route)
        return _strategies.expression(strategy, route)

    def custom_expression(self, call: str) -> str:
        return call

    def names(self, strategy: str, case: Case, x: Any) -> dict[str, Any]:
        """What the expression needs besides the frameworks."""
        return _opencv.names(x, case.layout) if strategy == "opencv" else {}

    def with_wait(self, code: str, route: Route) -> str:
        """The statement that is timed: a result counts only once it is computed."""
        waiting = _strategies.waiting(route)
        return code if waiting is None else waiting.format(code)

    def arrays(self, result: Any) -> list[Any]:
        return [result]

    def memory(self, result: Any) -> list[Any]:
        """The dense arrays that hold the values."""
        return self.arrays(result)

    def fault(self, array: Any, expected: Any, backend: str, device: str) -> str | None:
        """What is wrong with one of the arrays of a result."""
        if _registry.find(array) is None or backend_of(array) != backend:
            return f"it gave a {type(array).__name__}"
        landed = _registry.get(backend).device_of(array)
        if landed is None or landed.kind != device.partition(":")[0]:
            return f"the result is on {landed}"
        values = to_numpy(array)
        if values.shape != expected.shape:
            return f"the shape became {values.shape}"
        if _dtypes.native(values.dtype) != expected.dtype:
            return f"the dtype became {values.dtype}"
        return None if _job.same_values(values, expected) else "the values differ"

    def is_intact(self, x: Any, values: list[Any]) -> bool:
        pairs = zip(self.arrays(x), values, strict=True)
        return all(_job.same_values(to_numpy(array, copy=True), before) for array, before in pairs)

    def pairs(self, x: Any, result: Any) -> list[tuple[Any, Any]]:
        """Each dense array of a right result, after the one that it came from."""
        return list(zip(self.memory(x), self.memory(result), strict=True))
