"""`copy_into`: check every leaf, and then write them all."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from ..._core import _layout
from ..._core._errors import BridgeError, InvalidArgumentError, LossyConversionError, UnsupportedArrayError
from ..._core._options import Mode
from ..._core._protocol import ArrayInfo
from ..._core._text import type_name
from ..._core._view import View
from ..._runtime import _executor, _policy
from ..._runtime._cache import Request, request_at
from ..._runtime._compilers import call_uncompiled
from ..._sources import _sparse, _sparse_inside, is_array, open_view
from ..._sources._wrappers import framework_array
from ..trees._containers import BY_KEYS
from ..trees._matching import Matching
from ..trees._tree import FlatTree
from ..trees._unopened import holds_arrays
from . import _fit
from ._destination import Destination, parse_index
from ._write_backs import plan_write_backs


def copy_into(destination: Any, source: Any, /, *, index: Any = None, sync: Mode | None = None) -> None:
    """Write the values of `source` into `destination`, which keeps its dtype, its device and its memory.

    Every leaf is checked before any is written, so a refusal leaves them all as they were. A value that does not fit
    is an error, and rounded floats follow the `lossy` policy. The two may overlap.

    Args:
        destination: A writable array of any framework, on any device, or a tree of them.
        source: Anything that `convert` takes, with the same shape; or a tree of those with the same keys.
        index: The part of each array to write: an integer, a slice, a tuple of those, or a row of integers.
        sync: As for `to_numpy`.
    """
    call_uncompiled(_copy_into, destination, source, index, sync)


@dataclasses.dataclass
class _Write:
    """One leaf of the destination, and what goes into it."""

    position: int
    destination: Destination
    source: Any
    view: View
    values: Any = None  # the source on the host, if it is written or checked there; in the end, what is written


class _Call:
    def __init__(self, destination: Any, sync: str | None) -> None:
        self._tree, self._flat, self._sync = destination, FlatTree(destination, BY_KEYS), sync
        self._to_host = request_at("numpy", {"sync": sync})
        self._writes: list[_Write] = []
        self._write_backs: list[Callable[[], Any]] = []

    @contextlib.contextmanager
    def _at(self, position: int) -> Iterator[None]:
        try:
            yield
        except BridgeError as error:
            raise self._flat.locate(error, position, "destination") from error

    def pair(self, source: Any, index: Any) -> None:
        """Find the source of each leaf, and check that the shapes agree."""
        flat, positions = self._flat, self._flat.array_positions()
        for n, leaf in enumerate(flat.leaves):
            if not positions or (type(leaf) in flat.unopened_types and holds_arrays(leaf)):
                with self._at(n):
                    raise UnsupportedArrayError(
                        f"a {type_name(leaf)} cannot be written into. Pass arrays, or a tree such as a state_dict()."
                    )
        matching = Matching(("destination", "source"), BY_KEYS)
        for n, x in matching.counterparts(self._tree, flat, positions, source).items():
            with self._at(n):
                target, x = Destination(flat.leaves[n], index), framework_array(x)
                view = _open_source(x)
                if view.info.shape != target.shape:
                    raise InvalidArgumentError(
                        f"the source has shape {view.info.shape}, and the place for it has {target.shape}. "
                        "Reshape the source, or pass another index=."
                    )
                self._writes.append(_Write(n, target, x, view))
        self._write_backs = plan_write_backs(self._tree, flat, positions)

    def _convert(self, writes: list[_Write], arrays: list[Any], requests: list[Request]) -> None:
        """Set the `values` of each."""
        groups: dict[Request, list[int]] = {}
        for n, request in enumerate(requests):
            groups.setdefault(request, []).append(n)

        def locate(group: list[int], error: BridgeError, n: int) -> BridgeError:
            return self._flat.locate(error, writes[group[n]].position, "destination")

        started = [
            _executor.start([arrays[n] for n in group], request, functools.partial(locate, group), "copy_into")
            for request, group in groups.items()
        ]
        for group, pending in zip(groups.values(), started, strict=True):
            for n, values in zip(group, pending.finish(), strict=True):
                writes[n].values = values

    def read_and_check(self) -> None:
        """Bring to the host what is written or must be looked at there, and refuse what does not fit."""
        away = []
        for write in self._writes:
            with self._at(write.position):
                risk = _fit.risk_of(write.view.info.dtype, write.destination.dtype)
                if write.view.state.is_at_hand:
                    write.values = write.view.values()
                elif not is_array(write.source):  # a list of arrays, which `start` would pass over
                    write.values = _executor.convert(write.source, self._to_host)
                elif write.destination.memory is not None or risk == "value":
                    away.append(write)
        self._convert(away, [write.source for write in away], [self._to_host] * len(away))
        for write in self._writes:
            with self._at(write.position):
                _apply_lossy_policy(write)

    def stage(self) -> None:
        """Make the values fit to be written: apart from every destination, and in the framework that will write."""
        targets = _Extents([write.destination.region() for write in self._writes])
        by_framework, arrays, requests = [], [], []
        for write in self._writes:
            destination, view = write.destination, write.view
            if destination.memory is not None:
                if targets.meet(ArrayInfo.of_view("numpy", write.values)):
                    write.values = write.values.copy()
                continue
            with self._at(write.position):
                destination.stage_index(self._sync)
            # A framework's own array goes as it is, so that a trace sees it.
            is_values = write.values is not None and view.backend.name in ("numpy", "python")
            must_copy = is_values or targets.meet(view.info)
            by_framework.append(write)
            arrays.append(write.values if is_values else view.backend._tape_hooks().stop_gradient(view.array))
            requests.append(destination.request(sync=self._sync, dtype=destination.dtype, copy=must_copy or None))
        self._convert(by_framework, arrays, requests)

    def write(self) -> None:
        for write in self._writes:
            write.destination.write(write.values)
        for write_back in self._write_backs:
            write_back()


def _open_source(x: Any) -> View:
    """A conversion's errors advise its options, which `copy_into` does not have."""
    try:
        view = open_view(x)
        if view.info.refusal is not None:
            raise view.info.refusal
    except LossyConversionError as error:
        raise LossyConversionError(f"the source must go through convert() first: {error}") from error
    except UnsupportedArrayError as error:
        if _sparse.adapter_of(x) is None and not _sparse_inside.holds(x, stays_sparse=False):
            raise
        raise UnsupportedArrayError(
            "the source is sparse. Make it dense first, with convert(source, destination, sparse=False)."
        ) from error
    return view


def _apply_lossy_policy(write: _Write) -> None:
    source, target = write.view.info.dtype, write.destination.dtype
    losses = [write.view.state.loss] if write.view.state.loss else []
    # Waiting for a device, only to learn whether floats are rounded, would cost more than a warning.
    is_sure = write.values is not None
    if _fit.is_rounded(write.values, target) if is_sure else _fit.risk_of(source, target) == "rounding":
        losses.append(
            f"writing these {source} values into {target} {'rounds' if is_sure else 'may round'} them. "
            'Use a wider destination, or say that it is meant with policy(lossy="allow").'
        )
    for loss in losses:
        _policy.refuse_lossy(loss)
        _policy.warn_lossy(loss)


def _extent(info: ArrayInfo) -> tuple[float, float]:
    """From the first byte of an array to past its last. With no address, it could be anywhere."""
    if info.address is None:
        return -float("inf"), float("inf")
    strides = info.strides or _layout.dense_strides(info.shape, info.dtype.itemsize)
    reaches = [(n - 1) * step for n, step in zip(info.shape, strides, strict=True)]
    below, above = sum(each for each in reaches if each < 0), sum(each for each in reaches if each > 0)
    return info.address + below, info.address + above + info.dtype.itemsize


class _Extents:
    """Stretches of memory, sorted so that a thousand leaves do not make a million comparisons."""

    def __init__(self, regions: list[ArrayInfo]) -> None:
        extents = sorted(map(_extent, regions))
        self._starts = [start for start, _ in extents]
        self._furthest = list(itertools.accumulate((end for _, end in extents), max))

    def meet(self, region: ArrayInfo) -> bool:
        start, end = _extent(region)
        earlier = bisect.bisect_left(self._starts, end)
        return bool(earlier) and self._furthest[earlier - 1] > start


def _copy_into(destination: Any, source: Any, index: Any, sync: str | None) -> None:
    call = _Call(destination, sync)
    call.pair(source, parse_index(index, sync))
    call.read_and_check()
    call.stage()
    call.write()
