"""Snapshots of arrays on a GPU, which another thread brings to the host."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from .._core._dtypes import NDArray
from .._core._feature_hooks import Arrivals
from .._core._protocol import ArrayInfo
from .._core._view import View
from . import _driver, _handover, _staging
from ._downloads import Download, Downloads

_Source = tuple[Download, Any, ArrayInfo]  # with the array that holds the memory


def start_fetch(sources: Sequence[tuple[Download, View]]) -> Arrivals:
    """Start bringing the arrays over as they are now.

    A little is copied straight behind the work that makes it. More would hold up the caller's stream, or wait for
    pinned memory, so it is copied on the device and brought over later.
    """
    views = [view for _, view in sources]
    sizes = [math.prod(view.info.shape) * view.info.dtype.itemsize for view in views]
    is_little = _staging.pool.has_room_for_little(views[0].info.device.number or 0, sizes)
    dense = [(download, *_dense(view, must_copy=not is_little)) for download, view in sources]
    if is_little:
        arrivals = _queue(dense, on_side_stream=False)
    else:
        lanes = {(view.info.device.number or 0, view.backend.consumer_stream(view.info.device)) for view in views}
        arrivals = functools.partial(_bring_over, dense, [_driver.CudaEvent(*lane, sleeps=True) for lane in lanes])
    _handover.hold_back(views)
    return arrivals


def _dense(view: View, must_copy: bool) -> tuple[Any, ArrayInfo]:
    info = view.info
    is_dense = info.is_dense("K") and not info.obstacle
    if is_dense and not must_copy:
        return view.held, info
    copy = view.backend.transform(view.held, info.dtype, "K" if is_dense else "C", info.device)
    return copy, view.backend.describe(copy)


def _bring_over(snapshots: list[_Source], events: list[_driver.CudaEvent]) -> list[NDArray]:
    for event in events:
        event.wait()
    return _queue(snapshots, on_side_stream=True)()


def _queue(sources: list[_Source], on_side_stream: bool) -> Arrivals:
    with Downloads(in_background=True, on_side_stream=on_side_stream) as downloads:
        arrays = [
            download.start(downloads, info.address or 0, info.shape, None if info.is_dense("C") else info.strides)
            for download, _, info in sources
        ]

    def arrivals() -> list[NDArray]:
        downloads.finish()
        return arrays

    return arrivals
