"""The `sparse` option. A sparse array is taken apart, and its parts go through the executor like any arrays."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._core import _dtypes, _memory
from .._core._dtypes import DType
from .._core._errors import BridgeError, CopyRequiredError, LossyConversionError, UnsupportedArrayError, unholdable
from .._core._sparse import COMPRESSED, Parts, SparseAdapter
from .._core._text import format_bytes
from .._plan import _casts
from .._plan._explanation import Plan
from . import _entries
from ._cache import Request, request_at
from ._pending import Finished, Locate, Pending
from ._steps import Job, prepare

Start = Callable[[Sequence[Any], Request, Locate, str], Finished | Pending]  # the executor's
_SURELY_FITS = 1 << 20  # elements
_DENSIFIED = "sparse=False makes it dense"


def _require_copy(request: Request, source: SparseAdapter, cause: str) -> None:
    if request.options.copy is False:
        raise CopyRequiredError(
            f"cannot share this sparse {source.name} array with {request.backend.name}: {cause}. "
            "Pass copy=None to allow a copy."
        )


class Densifying:
    """A sparse array being made dense by its own operation, which keeps its device, its queue and its gradient."""

    def __init__(self, x: Any, source: SparseAdapter, request: Request, start: Start) -> None:
        _require_copy(request, source, _DENSIFIED)
        self._x, self._source, self._start = x, source, start
        self._request = request.variant(sparse=None, copy=None, donate=True)
        self._count = math.prod([n if isinstance(n, int) else 0 for n in source.shape_of(x)])
        if self._count > _SURELY_FITS:
            self._check_room()

    def _sample(self) -> Job:
        return prepare(self._source.values_of(self._x), self._request)

    def _check_room(self) -> None:
        sample, source = self._sample(), self._source
        nbytes = self._count * max(sample.dtype.itemsize, sample.view.info.dtype.itemsize)
        if (sample.view.state.device.is_host or sample.target.device.is_host) and nbytes > _memory.host_capacity():
            raise UnsupportedArrayError(
                f"made dense, this sparse {source.name} array would take {format_bytes(nbytes)}, and this machine "
                f"has {format_bytes(_memory.host_capacity())}. Pass sparse=True, or convert it in slices."
            )

    def run(self) -> Any:
        state = None if self._source.name == "scipy" else self._sample().view.state
        if state and state.device.is_host and state.ready and not state.traced:
            parts = self._source.split(self._x)  # some frameworks write wherever an index points
            _entries.fault_in(
                _with_host_indices(parts, self._request, self._start), parts.values.shape[0], self._source.pads
            )
        dense, op = self._source.densify(self._x), f"to_{self._request.backend.name}"
        return self._start([dense], self._request, _IN_VALUES, op).finish()[0]

    def explain(self) -> Plan:
        sample = self._sample()
        plan, nbytes = sample.explain(), self._count * sample.dtype.itemsize
        route = "native" if plan.route == "identity" else plan.route
        outcome = (False, plan.copies + 1, nbytes, sample.target.capabilities.access != "immutable", plan.syncs)
        return Plan(self._source.name, plan.target, *outcome, route, (_DENSIFIED, *plan.reasons))


def _to_host(arrays: Sequence[Any], request: Request, start: Start, locate: Locate) -> list[Any]:
    to_host = request_at("numpy", {"sync": request.options.sync})
    return start(arrays, to_host, locate, f"to_{request.backend.name}").finish()


def _with_host_indices(parts: Parts, request: Request, start: Start) -> Parts:
    return parts._replace(indices=tuple(_to_host(parts.indices, request, start, _IN_INDICES)))


def _in_part(name: str, error: BridgeError, n: int = 0) -> BridgeError:
    cause = str(error).replace("Leave out dtype=, or pass", "Pass") if name == "indices" else error
    return type(error)(f"in the {name} of a sparse array: {cause}")


_IN_VALUES, _IN_INDICES = functools.partial(_in_part, "values"), functools.partial(_in_part, "indices")


def _plan_part(x: Any, request: Request, locate: Locate) -> Plan:
    try:
        return prepare(x, request).explain()
    except BridgeError as error:
        raise locate(error, 0) from error


def _assemble(target: SparseAdapter, parts: Parts, arrays: list[Any], like: Any) -> Any:
    try:
        return target.assemble(Parts(parts.format, parts.shape, arrays[0], tuple(arrays[1:]), parts.canonical), like)
    except (TypeError, ValueError, RuntimeError) as error:
        if isinstance(error, BridgeError):
            raise
        raise UnsupportedArrayError(
            f"{target.name} cannot hold this sparse array of shape {parts.shape} ({error}). "
            "Reshape it to a matrix, or pass sparse=False."
        ) from error


class Converting:
    """A sparse array on its way to the target's sparse type."""

    def __init__(self, x: Any, source: SparseAdapter, request: Request, start: Start) -> None:
        target = request.backend._sparse_adapter()
        if target is None:
            problem = f"{request.backend.name} cannot be given a sparse array. Pass sparse=False to make it dense."
            raise unholdable(UnsupportedArrayError(problem))
        self._x, self._source, self._target, self._start = x, source, target, start
        self._request = request.variant(sparse=None, unsupported="raise", order="C")
        self._sample = sample = prepare(source.values_of(x), self._request.variant(copy=None, order="K"))
        self._stays = source is target and sample.recipe.route == "identity" and not request.options.copy
        self._stays &= request.options.writable is None
        if target.dtypes is not None and _dtypes.name_of(sample.dtype) not in target.dtypes and not self._stays:
            can = sample.target.capabilities._replace(name=f"{target.name}'s sparse type", dtypes=target.dtypes)
            asked = request.options.dtype_asked_for(sample.view.info.dtype)
            raise _casts.cannot_hold(sample.view.info.dtype, can, request.options._replace(dtype=asked))
        if not (sample.view.state.device.is_host and sample.target.device.is_host):
            self._request = self._request.variant(device=sample.target.device)  # also for parts built on the host
        self._causes: list[str] = []
        self._new_values = self._new_indices = self._reads_indices = False

    def _note(self, cause: str, values: bool) -> None:
        _require_copy(self._request, self._source, cause)
        self._causes.append(cause)
        self._new_indices, self._new_values = True, self._new_values or values

    def _arrange(self, may_wait: bool) -> Parts:
        """The parts as the target needs them, but still in the source's framework or in NumPy."""
        source, target, state = self._source, self._target, self._sample.view.state
        parts = source.split(self._x)
        if parts.rebuilt:
            self._note(parts.rebuilt, values=False)
        if source is target and state.name != "numpy":
            return parts
        format = parts.format if parts.format in COMPRESSED and target.compresses else target.coo
        is_hybrid, expands = len(parts.values.shape) > 1, parts.format in COMPRESSED and format != parts.format
        if parts.canonical and not (state.device.is_host or is_hybrid or expands):
            return self._lay_out(parts, format, source.stack)
        self._reads_indices = True
        if not may_wait and not all(map(self._is_here, (parts.values, *parts.indices))):
            return parts
        host = _with_host_indices(parts, self._request, self._start)
        fault = _entries.fault_in(host, parts.values.shape[0], source.pads)
        # Duplicates mean their sum, which a cast must come after.
        lenient = not (format in COMPRESSED or target.needs_canonical_coo or self._casts())
        cause = None if lenient and _entries.is_only_disordered(fault) else fault
        if is_hybrid or (expands and parts.format == "csc"):
            cause = "its dense axes become sparse" if is_hybrid else f"{target.name} needs COO, in the order of rows"
        if cause:
            self._note(cause, values=True)
            values = _to_host([parts.values], self._request, self._start, _IN_VALUES)[0]
            return _entries.rebuild(host._replace(values=values), format)
        return self._lay_out(
            (parts if format == parts.format else host)._replace(canonical=not fault), format, np.stack
        )

    def _casts(self) -> bool:
        return bool(self._sample.dtype != self._sample.view.info.dtype)

    def _is_here(self, part: Any) -> bool:
        return prepare(part, request_at("numpy", {})).recipe.syncs is False

    def _lay_out(self, parts: Parts, format: Any, stack: Any) -> Parts:
        if format == parts.format:
            return parts
        if (parts.format, format) != ("rows", "axes"):
            self._note(f"{self._target.name} lays its indices out in another way", values=False)
        axes = _entries.coordinates(parts)
        if format == "axes" and self._new_indices:
            axes = tuple(stack(axes, 0))
        return parts._replace(format=format, indices=_entries.lay_out(axes, format, stack))

    def _index_dtype(self, parts: Parts) -> DType | None:
        if self._source is self._target and self._sample.view.state.name != "numpy":
            return None
        largest = max(*parts.shape, parts.values.shape[0] if parts.format in COMPRESSED else 0)
        held = [name for name in self._target.index_dtypes(parts.format) if name == "int64" or largest < 2**31]
        if not held:
            remedy = self._sample.target.capabilities.narrowing_remedy
            raise LossyConversionError(
                f"the indices of this sparse array reach {largest}, and {self._target.name} holds them in 32 bits. "
                f"{remedy + ', or convert' if remedy else 'Convert'} it in slices."
            )
        own = _dtypes.name_of(_dtypes.resolve(parts.indices[-1].dtype))
        return _dtypes.resolve(own if own in held else held[0])

    def _requests(self, parts: Parts) -> tuple[Request, Request]:
        values = indices = self._request
        if self._new_values:
            values = values.variant(copy=None, donate=True)
        if self._new_indices:
            indices = indices.variant(copy=None, donate=True)
        indices = indices.variant(dtype=self._index_dtype(parts), by_kind=(), in_tree=False)
        return values, indices

    def run(self) -> Any:
        if self._stays:
            return self._x
        parts = self._arrange(may_wait=True)
        (for_values, for_indices), op = self._requests(parts), f"to_{self._request.backend.name}"
        values = self._start([parts.values], for_values, _IN_VALUES, op)
        indices = self._start(parts.indices, for_indices, _IN_INDICES, op)
        like = self._x if self._source is self._target else None
        return _assemble(self._target, parts, [*values.finish(), *indices.finish()], like)

    def explain(self) -> Plan:
        parts = self._source.split(self._x) if self._stays else self._arrange(may_wait=False)
        as_they_are = self._request.variant(order="K", dtype=None, by_kind=())
        for_values, for_indices = (as_they_are, as_they_are) if self._stays else self._requests(parts)
        plans = [_plan_part(parts.values, for_values, _IN_VALUES)]
        plans += [_plan_part(each, for_indices, _IN_INDICES) for each in parts.indices]
        names = ["values", *["indices"] * len(parts.indices)]
        found = [f"for its {name}, {why}" for name, plan in zip(names, plans, strict=True) for why in plan.reasons]
        waits = {plan.syncs for plan in plans} | {self._reads_indices and not self._sample.view.state.device.is_host}
        copies = max(plan.copies for plan in plans) + bool(self._causes)
        return Plan(
            self._source.name,
            plans[0].target,
            not copies,
            copies,
            sum(plan.nbytes for plan in plans),
            plans[0].writable,
            True if True in waits else None if None in waits else False,
            max(plans, key=lambda plan: plan.copies).route,
            tuple(dict.fromkeys([*self._causes, *found])),
        )
