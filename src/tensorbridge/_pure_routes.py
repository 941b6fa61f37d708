"""Cached routes without the accelerator. Only sharing is cached, keyed by NumPy's own flags."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from . import _memory
from ._dtypes import NDArray
from ._execute import Job
from .backends._hooks import Guard

if TYPE_CHECKING:
    from ._routes import Entry

_CONTIGUOUS = 0b11  # NumPy's flags for C and Fortran order


class _Routes(NamedTuple):
    """`Entry.routes` maps a reader's number to one of these."""

    any_layout: bool
    aligned: bool
    adopters: dict[Any, tuple[tuple[Guard, ...], bool, Callable[[NDArray], Any] | None]]


def add(job: Job, entry: Entry) -> None:
    if job.plan.route != "host-view":
        return
    target, options = job.target.capabilities(), job.options
    # With these, whether it shares cannot depend on the layout of an array that a framework made.
    lenient = target.layout in ("any", "forward") and options.order == "K" and options.dtype is None
    for number, (guards, export, fits_all) in enumerate(entry.readers):
        try:
            if not hold(guards, job.original):
                continue
            view = export(job.original)
        except Exception:
            continue
        if type(view) is not np.ndarray:
            continue
        if target.layout != "any" and not (view.flags.num & _CONTIGUOUS and _suits_any_target(view)):
            return
        if fits_all is not None and options.dtype is not None:
            return
        adopter = job.target._adopter(view.dtype, job.plan._steps.device, view.flags.c_contiguous)
        routes = entry.routes.setdefault(number, _Routes(lenient, target.alignment > 1, {}))
        call = None if adopter.kind == "array" else adopter.call
        routes.adopters[view.dtype, view.flags.num] = (adopter.guards, job.flags_read_only, call)
        return


def _suits_any_target(view: NDArray) -> bool:
    """NumPy's flag for alignment is weaker than the planner's rule only for complex numbers."""
    return view.flags.aligned and view.dtype.kind != "c"


def hold(guards: tuple[Guard, ...], x: Any) -> bool:
    return all(probe(x) == answer for probe, answer in guards)


def replay(entry: Entry, x: Any) -> Any:
    """Follow a cached route in Python, or return None. Loops are spelled out because calls are the cost."""
    if entry.identity_guards is not None:
        for probe, answer in entry.identity_guards:
            if probe(x) != answer:
                return None
        return x
    for number, routes in tuple(entry.routes.items()):
        guards, export, fits_all = entry.readers[number]
        try:
            for probe, answer in guards:
                if probe(x) != answer:
                    break
            else:
                if fits_all is not None and not routes.any_layout and not fits_all(x):
                    return None
                view = export(x)
                target_guards, read_only, adopt = routes.adopters[view.dtype, view.flags.num]
                if type(view) is not np.ndarray or not view.size:
                    continue
                for probe, answer in target_guards:
                    if probe() != answer:
                        return None
                if routes.aligned and _memory.address_of(view) % _memory.ALIGNMENT:
                    return None
                if adopt is not None:
                    return adopt(view)
                return _memory.read_only(view) if read_only else view
        except Exception:  # the planner will meet it again, and explain it
            continue
    return None
