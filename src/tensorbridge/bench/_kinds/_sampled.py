"""The user's own array, or tree of arrays and other leaves."""

from __future__ import annotations

import datetime
import numbers
import pathlib
import pickle
import re
from typing import Any, NamedTuple

import numpy as np

from ..._core import _dtypes
from ..._core._dtypes import NDArray
from ..._core._errors import BridgeError, InvalidArgumentError
from ..._features._describe import describe
from ..._features.trees._convert_tree import convert_tree
from ..._features.trees._tree import FlatTree
from ..._runtime._api import convert, to_numpy
from ..._sources import is_array
from ...backends import _registry
from .. import _job, _strategies
from .._records import Case
from .._sample import Sample, device_name
from .._strategies import Route
from ._array import Array

_PLAIN_VALUES = (str, bytes, numbers.Number, pathlib.PurePath, datetime.date)


class _Kept(NamedTuple):
    """A leaf that must come through as it is."""

    value: Any

    def matches(self, leaf: Any) -> bool:
        if type(leaf) is not type(self.value):
            return False
        if is_array(leaf):
            return _job.same_values(to_numpy(leaf), to_numpy(self.value))
        # `value` is a copy, and an arbitrary object need not equal its copy.
        return not isinstance(leaf, _PLAIN_VALUES) or repr(leaf) == repr(self.value)


class _Leaf(NamedTuple):
    """What should come of one leaf."""

    path: str
    expected: NDArray | _Kept


def _narrowed(values: NDArray, target: str) -> NDArray:
    """The values in the narrower dtype that the target gives them, unless that would overflow."""
    narrower = _registry.get(target).capabilities().narrowing.get(_dtypes.name_of(values.dtype))
    if narrower is None:
        return values
    narrow = values.astype(narrower)
    fits = np.isinf(narrow) == np.isinf(values) if _dtypes.is_inexact(values.dtype) else narrow == values
    return narrow if fits.all() else values


class Sampled(Array):
    """A sample in one case. `make` and then `expected` come first, and the other methods use what they found."""

    def __init__(self, sample: Sample) -> None:
        self._sample = sample
        self._expected: list[_Leaf] = []
        self._leaves: list[Any] = []  # of a copy that no strategy is given

    def backends(self, case: Case) -> tuple[str, ...]:
        sources = [name for name in case.source.split("+") if _registry.is_known(name)]
        return *(sources or ["numpy"]), case.target

    def _load(self, case: Case, device: str) -> Any:
        """A new copy of the sample, in the case's source and on its device."""
        x = pickle.loads(self._sample.pickled)
        if self._sample.is_tree and tuple(FlatTree(x).leaves_by_path()) != self._sample.paths:
            raise InvalidArgumentError(
                "the sample has a container that is not registered in the benchmark's process. Define and register "
                "its class in a module, not in the script."
            )
        if (case.source, case.device) == (self._sample.source, self._sample.device):
            return x
        move = convert_tree if self._sample.is_tree else convert
        return move(x, self.backends(case)[0], device=device, donate=True, unsupported="keep")

    def make(self, case: Case, device: str) -> tuple[Any, list[Any]]:
        self._leaves = self._leaves or self.arrays(self._load(case, device))
        return self._load(case, device), self._leaves

    def route(self, case: Case, options: _job.Options, source_device: str, target_device: str) -> Route:
        devices = {device_name(describe(leaf)) for leaf in self._leaves if is_array(leaf)} or {"cpu"}
        return Route(case.source, case.target, "+".join(devices), target_device, options, None)

    def _expect(self, leaf: Any, route: Route) -> NDArray | _Kept:
        """The values that one leaf should have in the target, or that it should be left alone."""
        options = route.options
        is_literal = isinstance(leaf, numbers.Number) and "literals" in options
        if self._sample.is_tree and not is_array(leaf) and not is_literal:
            return _Kept(leaf)
        values = to_numpy(leaf)
        values = values.astype(_dtypes.native(values.dtype), copy=False)
        is_numeric = _dtypes.name_of(values.dtype) in _dtypes.NUMERIC
        if not is_array(leaf) or not is_numeric or "unsupported" in options:
            # NumPy cannot say what the target makes of Python's numbers, of text, or of a dtype that it lacks.
            typing = {name: options[name] for name in ("dtype", "literals", "unsupported") if name in options}
            try:
                converted = convert(leaf, route.target, **typing)
            except BridgeError:
                return values
            if _registry.find(converted) is not _registry.get(route.target):
                return _Kept(leaf)
            if not is_array(leaf) or not is_numeric:
                return to_numpy(converted)
        return _narrowed(_job.cast(values, options), route.target)

    def expected(self, values: list[Any], route: Route) -> list[Any]:
        pairs = zip(self._sample.paths, values, strict=True)
        self._expected = [_Leaf(path, self._expect(leaf, route)) for path, leaf in pairs]
        return self._expected

    def nbytes(self, expected: list[Any]) -> int:
        return sum(leaf.expected.nbytes for leaf in expected if not isinstance(leaf.expected, _Kept))

    def _rival(self, strategy: str, position: int, name: str, route: Route) -> str | None:
        """How `strategy` converts one leaf, which is called `name`."""
        leaf, expected = self._leaves[position], self._expected[position].expected
        if isinstance(expected, _Kept):
            return name
        found = describe(leaf)
        assert found.dtype is not None
        source, cast = found.backend, _job.cast_of(found.dtype, route.options)
        if _registry.find(leaf) is None or isinstance(leaf, np.generic):
            source, name = "numpy", f"np.asarray({name})"
            cast = None if expected.dtype == found.dtype else expected.dtype.name
        elif source == "torch" != route.target and leaf.requires_grad:
            name += ".detach()"
        code = _strategies.expression(
            strategy, route._replace(source=source, source_device=device_name(found), cast=cast)
        )
        return code and re.sub(r"\bx\b", name, code).replace("x_dtype", repr(expected.dtype.name))

    def expression(self, strategy: str, case: Case, route: Route) -> str | None:
        if strategy.startswith("bridge-"):
            return _strategies.bridge_expression(strategy, route, "convert_tree" if self._sample.is_tree else "convert")
        if not self._sample.is_tree:
            return self._rival(strategy, 0, "x", route)
        each = [self._rival(strategy, n, f"leaves[{n}]", route) for n in range(len(self._leaves))]
        return None if None in each else f"rebuild([{', '.join(map(str, each))}])"

    def names(self, strategy: str, case: Case, x: Any) -> dict[str, Any]:
        if not self._sample.is_tree:
            return {}
        # A rival is handed the leaves, since code that is written for one batch knows where they are.
        flat = FlatTree(x)
        return {"leaves": flat.leaves, "rebuild": flat.rebuild}

    def with_wait(self, code: str, route: Route) -> str:
        if self._sample.is_tree and _strategies.waiting(route):
            return f"bridge.wait({code})"
        return super().with_wait(code, route)

    def arrays(self, result: Any) -> list[Any]:
        """All the leaves, in the sample's order, and then any that the sample lacks."""
        if not self._sample.is_tree:
            return [result]
        found = FlatTree(result).leaves_by_path()
        return [*(found.pop(path) for path in self._sample.paths), *found.values()]

    def memory(self, result: Any) -> list[Any]:
        pairs = zip(self.arrays(result), self._expected, strict=True)
        return [leaf for leaf, (_, expected) in pairs if not isinstance(expected, _Kept) and expected.size]

    def fault(self, array: Any, expected: Any, backend: str, device: str) -> str | None:
        path, wanted = expected
        if isinstance(wanted, _Kept):
            fault = None if wanted.matches(array) else "it was not kept as it is"
        else:
            fault = super().fault(array, wanted, backend, device)
        return f"at {path}: {fault}" if fault and path else fault

    def is_intact(self, x: Any, values: list[Any]) -> bool:
        if self._sample.is_tree and FlatTree(x).leaves_by_path().keys() != set(self._sample.paths):
            return False
        return all(_Kept(before).matches(leaf) for leaf, before in zip(self.arrays(x), values, strict=True))
