"""Placing the results of tensorbridge's own conversions under prediction, as `Tensor.to` places its results."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..._core._hooks import Observe, Wait
from . import _residence
from ._residence import on_device


def place(
    observe: Observe, op: str, to_device: bool | None, is_meant: bool, sources: Sequence[Any], results: Sequence[Any]
) -> list[Any]:
    """The results, marked. With `to_device` None, each is where its source is. Our uploads do not wait."""

    @functools.cache  # a tensor that appears twice stays one object
    def placed(n: int) -> Any:
        source, result = sources[n], results[n]
        destination = on_device(source) if to_device is None else to_device
        if result is source:
            return result if destination == on_device(source) else _residence.moved(result, destination)
        _residence.mark(result, destination)
        return result

    first = {id(x): n for n, x in reversed(list(enumerate(results))) if isinstance(x, torch.Tensor) and x.is_cpu}
    if to_device is False and not is_meant:
        leaving = [sources[n] for n in first.values() if on_device(sources[n])]
        if leaving:
            observe(Wait(op, leaving[0]), lambda: None)
    return [placed(first[id(x)]) if id(x) in first else x for x in results]
