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
from .._core._sparse import COMPRESSED, Format, Parts, SparseAdapter
from .._core._text import format_bytes
from .._plan import _casts
from .._plan._explanation import Plan
from .._sources import _entries, _sparse, _sparse_inside, open_view
from ._cache import Request, request_at
from ._pending import Finished, Locate, Pending
from ._steps import Job, prepare

Start = Callable[[Sequence[Any], Request, Locate, str], Finished | Pending]  # the executor's
_SURELY_FITS = 1 << 20  # elements
_DENSIFIED = "sparse=False makes it dense"
_INDICES_COULD_CHANGE = "they could change in place, and then point outside the other array"


def open_sparse(x: Any, request: Request, start: Start) -> Converting | Densifying | None:
    """The conversion that `sparse=` asks for, or None if `x` is dense."""
    stays_sparse, source = bool(request.options.sparse), _sparse.adapter_of(x)
    if source is None:
        if not _sparse_inside.holds(x, stays_sparse):
            return None
        source, x = _sparse_inside.read(x, stays_sparse, functools.partial(_to_host, request, start, _IN_ITEM))
    return (Converting if stays_sparse else Densifying)(x, source, request, start)


def _in_part(name: str, error: BridgeError, n: int = 0) -> BridgeError:
    cause = str(error).replace("Leave out dtype=, or pass", "Pass") if name == "indices" else error
    return type(error)(f"in the {name} of a sparse array: {cause}")


_IN_VALUES, _IN_INDICES, _IN_ITEM = (functools.partial(_in_part, name) for name in ("values", "indices", "items"))


def _to_host(request: Request, start: Start, locate: Locate, arrays: Sequence[Any]) -> list[Any]:
    to_host = request_at("numpy", {"sync": request.options.sync} if request.options.sync else {})
    return start(arrays, to_host, locate, f"to_{request.backend.name}").finish()


class _Conversion:
    """What both conversions do: check the indices, and only then let NumPy or the framework follow them."""

    _request: Request
    _sample: Job  # for the values, which have the array's dtype and device
    _waits = False  # for the indices

    def __init__(self, x: Any, source: SparseAdapter, request: Request, start: Start) -> None:
        self._x, self._source, self._start, self._op = x, source, start, f"to_{request.backend.name}"

    def _require_copy(self, request: Request, cause: str) -> None:
        if request.options.copy is False:
            raise CopyRequiredError(
                f"cannot share this sparse {self._source.name} array with {request.backend.name}: {cause}. "
                "Pass copy=None to allow a copy."
            )

    def _check(self, parts: Parts, is_needed: bool, may_wait: bool) -> tuple[Parts | None, str | None]:
        """The parts with checked host indices, and their fault. If those are not at hand, it may only guess."""
        states = [open_view(each).state for each in parts.indices if type(each) is not np.ndarray]
        is_traced = bool(states) and any(state.traced for state in states)
        if is_traced or (states and not all(state.is_at_hand for state in states)):
            self._waits = is_needed and not is_traced
            if not (self._waits and may_wait):
                return None, None if parts.canonical else _entries.DISORDERED
        host = self._with_host_indices(parts) if states else parts
        return host, _entries.check(host, self._source.padding)

    def _with_host_indices(self, parts: Parts) -> Parts:
        return parts._replace(indices=tuple(_to_host(self._request, self._start, _IN_INDICES, parts.indices)))

    def _on_host(self, parts: Parts, checked: Parts | None) -> Parts:
        """Checked parts that are all NumPy's."""
        if checked is None:
            checked = self._with_host_indices(parts)
            _entries.check(checked, self._source.padding)
        return checked._replace(values=_to_host(self._request, self._start, _IN_VALUES, [parts.values])[0])

    def _by_framework(self, operation: Callable[[Any], Any], is_misled: bool) -> Any:
        """The result of the framework's own operation, or None if NumPy must do the work and may."""
        view, cause = self._sample.view, "it is marked as having no duplicates, and has some"
        if not is_misled:
            try:
                return operation(self._x)
            except Exception as error:  # each lacks kernels for some dtypes and shapes
                if isinstance(error, MemoryError) or not view.state.device.is_host:
                    raise
                cause = str(error)
        if view.backend is self._request.backend and (view.state.traced or _sparse.needs_gradient(view)):
            raise UnsupportedArrayError(
                f"{self._source.name} cannot convert this sparse array ({cause}), and we would lose its gradient or "
                "its trace. Convert it before it is traced or needs a gradient."
            )
        return None

    def _aim(self) -> None:
        """Send parts that are built on the host to where the values would have gone."""
        if not (self._sample.view.state.device.is_host and self._sample.target.device.is_host):
            self._request = self._request.variant(device=self._sample.target.device)


class Densifying(_Conversion):
    """A sparse array being made dense: where it can be, by its own operation, which keeps its device and queue."""

    def __init__(self, x: Any, source: SparseAdapter, request: Request, start: Start) -> None:
        super().__init__(x, source, request, start)
        self._require_copy(request, _DENSIFIED)
        self._request = request.variant(sparse=None, copy=None, donate=True)
        self._sample = prepare(source.values_of(x), self._request)
        self._count = math.prod([n if isinstance(n, int) else 0 for n in source.shape_of(x)])
        self._must_check = not source.guards_indices or self._sample.recipe.syncs is not False
        if self._count > _SURELY_FITS:
            self._check_room()

    def _check_room(self) -> None:
        sample, source = self._sample, self._source
        nbytes = self._count * max(sample.dtype.itemsize, sample.view.info.dtype.itemsize)
        if (sample.view.state.device.is_host or sample.target.device.is_host) and nbytes > _memory.host_capacity():
            raise UnsupportedArrayError(
                f"made dense, this sparse {source.name} array would take {format_bytes(nbytes)}, and this machine "
                f"has {format_bytes(_memory.host_capacity())}. Pass sparse=True, or convert it in slices."
            )

    def run(self) -> Any:
        parts = self._source.split(self._x)
        checked, fault = self._check(parts, self._must_check, may_wait=True)
        is_misled = bool(checked and fault and checked.canonical and _entries.has_duplicates(checked))
        dense = None if parts.rebuilt else self._by_framework(self._source.densify, is_misled)
        if dense is None:
            dense = _entries.densify(self._on_host(parts, checked))
            self._aim()
        return self._start([dense], self._request, _IN_VALUES, self._op).finish()[0]

    def explain(self) -> Plan:
        self._check(self._source.split(self._x), self._must_check, may_wait=False)
        plan, nbytes = self._sample.explain(), self._count * self._sample.dtype.itemsize
        route = "native" if plan.route == "identity" else plan.route
        writable = self._sample.target.capabilities.access != "immutable"
        outcome = (False, plan.copies + 1, nbytes, writable, self._waits or plan.syncs)
        return Plan(self._source.name, plan.target, *outcome, route, (_DENSIFIED, *plan.reasons))


def _plan_part(x: Any, request: Request, locate: Locate) -> Plan:
    try:
        return prepare(x, request).explain()
    except BridgeError as error:
        raise locate(error, 0) from error


class Converting(_Conversion):
    """A sparse array on its way to the target's sparse type."""

    _new_values = _new_indices = _copies_indices = False
    _causes: tuple[str, ...] = ()

    def __init__(self, x: Any, source: SparseAdapter, request: Request, start: Start) -> None:
        super().__init__(x, source, request, start)
        target = request.backend._sparse_adapter()
        if target is None:
            problem = f"{request.backend.name} cannot be given a sparse array. Pass sparse=False to make it dense."
            raise unholdable(UnsupportedArrayError(problem))
        self._target, self._request = target, request.variant(sparse=None, unsupported="raise", order="C")
        self._sample = sample = prepare(source.values_of(x), self._request.variant(copy=None, order="K"))
        self._stays = source is target and sample.recipe.route == "identity" and not request.options.copy
        self._stays &= request.options.writable is None
        if target.dtypes is not None and _dtypes.name_of(sample.dtype) not in target.dtypes and not self._stays:
            can = sample.target.capabilities._replace(name=f"{target.name}'s sparse type", dtypes=target.dtypes)
            asked = request.options.dtype_asked_for(sample.view.info.dtype)
            raise _casts.cannot_hold(sample.view.info.dtype, can, request.options._replace(dtype=asked))
        self._is_native = source is target and sample.view.state.name != "numpy"
        self._aim()

    def _note(self, cause: str, values: bool) -> None:
        self._require_copy(self._request, cause)
        self._causes += (cause,)
        self._new_indices, self._new_values = True, self._new_values or values

    def _casts(self) -> bool:
        """If so, duplicates must be summed first: they mean their sum."""
        return bool(self._sample.dtype != self._sample.view.info.dtype)

    def _arrange(self, parts: Parts, may_wait: bool) -> Parts:
        """The parts as the target needs them, but still in the source's framework or in NumPy."""
        if parts.rebuilt:
            self._note(parts.rebuilt, values=True)
        cause, target = _entries.why_irregular(parts), self._target
        format = parts.format if parts.format in COMPRESSED and target.compresses and not cause else target.coo
        lands = self._sample.target.device.is_host and not self._sample.view.state.device.is_host
        if self._is_native:
            return self._arrange_natively(parts, format, lands, may_wait)
        expands = parts.format in COMPRESSED and format != parts.format
        if parts.canonical and not (self._sample.view.state.device.is_host or lands or cause or expands):
            return self._lay_out(parts, format, self._source.stack)  # from device to device, with no index read
        checked, fault = self._check(parts, True, may_wait)
        if checked is None:
            return self._with_host_indices(parts) if may_wait else parts  # which refuses traced ones
        if expands and parts.format == "csc":
            cause = cause or f"{target.name} needs COO, in the order of rows"
        if fault and (fault == _entries.PADDED or format in COMPRESSED or target.needs_canonical_coo or self._casts()):
            cause = cause or fault
        if cause:
            return self._rebuild(parts, checked, format, cause, may_wait)
        parts = parts if format == parts.format else checked
        return self._lay_out(parts._replace(canonical=not fault), format, np.stack)

    def _arrange_natively(self, parts: Parts, format: Format, lands: bool, may_wait: bool) -> Parts:
        """Within a framework the layout stays, unless duplicates must be summed."""
        # In torch, only values that have been summed carry the gradient.
        for_gradient = self._sample.view.state.access == "autograd" and not parts.canonical
        may_sum = for_gradient or (self._casts() and not parts.canonical)
        checked, fault = self._check(parts, lands or (may_sum and not self._source.guards_indices), may_wait)
        if not (for_gradient or (fault and self._casts() and (checked is None or _entries.has_duplicates(checked)))):
            return parts
        self._note(_entries.DISORDERED, values=True)
        if not may_wait:
            return parts
        if (summed := self._by_framework(self._source.sum_duplicates, parts.canonical)) is not None:
            return self._source.split(summed)
        self._is_native = False
        return _entries.rebuild(self._on_host(parts, checked), format)

    def _rebuild(self, parts: Parts, checked: Parts, format: Format, cause: str, may_wait: bool) -> Parts:
        self._note(cause, values=True)
        if may_wait or self._sample.view.state.is_at_hand:
            return _entries.rebuild(self._on_host(parts, checked), format)
        self._waits = True
        return parts

    def _lay_out(self, parts: Parts, format: Format, stack: Any) -> Parts:
        if format == parts.format:
            return parts
        if (parts.format, format) != ("rows", "axes"):
            self._note(f"{self._target.name} lays its indices out in another way", values=False)
        axes = _entries.coordinates(parts)
        if format == "axes" and self._new_indices:
            axes = tuple(stack(axes, 0))
        return parts._replace(format=format, indices=_entries.lay_out(axes, format, stack))

    def _index_dtype(self, parts: Parts, own: Parts, is_copied: bool) -> DType:
        largest = max((*parts.shape, parts.values.shape[0] if parts.format in COMPRESSED else 0))
        held = [name for name in self._target.index_dtypes(parts.format) if name == "int64" or largest < 2**31]
        if not held:
            remedy = self._sample.target.capabilities.narrowing_remedy
            raise LossyConversionError(
                f"the indices of this sparse array reach {largest}, and {self._target.name} holds them in 32 bits. "
                f"{remedy + ', or convert' if remedy else 'Convert'} it in slices."
            )
        # SciPy's constructors narrow indices that fit, and scikit-learn takes no others.
        narrows = is_copied and self._target.name == "scipy" and self._source is not self._target
        name = None if own.rebuilt or narrows else _dtypes.name_of(_dtypes.resolve(own.indices[-1].dtype))
        return _dtypes.resolve(name if name in held else held[0])

    def _prepare(self, may_wait: bool) -> tuple[Parts, Request, Request]:
        """The arranged parts, the request for their values, and that for their indices."""
        own, request = self._source.split(self._x), self._request
        parts, options = self._arrange(own, may_wait), request.options
        could_change = self._sample.view.state.access != "immutable" and not options.donate
        self._copies_indices = could_change and options.copy is None and not self._new_indices
        is_copied = self._new_indices or self._copies_indices or bool(options.copy)
        for_indices = request.variant(
            copy=None if self._new_indices else self._copies_indices or options.copy,
            donate=self._new_indices or options.donate,
            dtype=None if self._is_native else self._index_dtype(parts, own, is_copied),
            by_kind=(),
            in_tree=False,
        )
        return parts, request.variant(copy=None, donate=True) if self._new_values else request, for_indices

    def run(self) -> Any:
        if self._stays:
            return self._x
        parts, for_values, for_indices = self._prepare(may_wait=True)
        values = self._start([parts.values], for_values, _IN_VALUES, self._op)
        indices = self._start(parts.indices, for_indices, _IN_INDICES, self._op)
        parts = Parts(parts.format, parts.shape, values.finish()[0], tuple(indices.finish()), *parts[4:])
        try:
            return self._target.assemble(parts, self._x if self._source is self._target else None)
        except (TypeError, ValueError, RuntimeError) as error:
            if isinstance(error, BridgeError):
                raise
            raise UnsupportedArrayError(
                f"{self._target.name} cannot hold this sparse array of shape {parts.shape} ({error}). "
                "Reshape it to a matrix, or pass sparse=False."
            ) from error

    def explain(self) -> Plan:
        if self._stays:
            parts = self._source.split(self._x)
            for_values = for_indices = self._request.variant(order="K", dtype=None, by_kind=())
        else:
            parts, for_values, for_indices = self._prepare(may_wait=False)
        plans = [_plan_part(parts.values, for_values, _IN_VALUES)]
        plans += [_plan_part(each, for_indices, _IN_INDICES) for each in parts.indices]
        found = [f"for its values, {why}" for why in plans[0].reasons]
        for why in (why for plan in plans[1:] for why in plan.reasons):
            is_ours = self._copies_indices and why.startswith("copy=True")
            found.append(f"for its indices, {_INDICES_COULD_CHANGE if is_ours else why}")
        waits = {plan.syncs for plan in plans} | {self._waits}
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
