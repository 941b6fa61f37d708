"""Cached routes without the accelerator. Only sharing is cached, keyed by NumPy's own flags."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _memory
from ._dtypes import NDArray
from ._options import Options
from ._route_tables import numpy_views
from .backends._hooks import Guard

if TYPE_CHECKING:
    from ._execute import Job
    from ._routes import Entry

_CONTIGUOUS = 0b11  # NumPy's flags for C and Fortran order
_PLAIN_OPTIONS = (Options(), Options(copy=False))


def add(job: Job, entry: Entry) -> None:
    for number, (guards, export, complete) in enumerate(entry.readers):
        try:
            view = export(job.original) if hold(guards, job.original) else None
        except Exception:
            continue
        if type(view) is not np.ndarray:
            continue
        # NumPy's flag for alignment is weaker than the planner's rule only for complex numbers.
        flags_suffice = view.flags.num & _CONTIGUOUS and view.flags.aligned and view.dtype.kind != "c"
        if job.target.capabilities().layout != "any" and not flags_suffice:
            return
        if complete and not guards and job.plan.target == "numpy" and job.options in _PLAIN_OPTIONS:
            numpy_views[type(job.original)] = export
        known = [routes for _, _, routes, reader in entry.routes if reader == number]
        if not known:
            known.append({})
            entry.routes.append((guards, export, known[0], number))
        known[0][view.dtype, view.flags.num] = _finisher(job, view)
        return


def _finisher(job: Job, view: NDArray) -> Callable[[NDArray], Any] | None:
    """What is left to do with a view like this one; None for nothing."""
    adopter = job.target._adopter(view.dtype, job.plan._steps.device, view.flags.c_contiguous)
    if adopter.kind == "array":
        return _memory.read_only if job.flags_read_only and view.flags.writeable else None
    alignment = job.target.capabilities().alignment

    def adopt_if_fit(view: NDArray) -> Any:
        fits = _memory.address_of(view) % alignment == 0 and all(ask() == answer for ask, answer in adopter.guards)
        return adopter.call(view) if fits and view.size else None

    return adopt_if_fit if alignment > 1 or adopter.guards else adopter.call


def hold(guards: tuple[Guard, ...], x: Any) -> bool:
    return all(probe(x) == answer for probe, answer in guards)


def replay(entry: Entry, x: Any) -> Any:
    """Follow a cached route, or return None."""
    for guards, export, routes, _ in entry.routes:
        try:
            if not guards or hold(guards, x):
                view = export(x)
                finish = routes[view.dtype, view.flags.num]
                return view if finish is None else finish(view)
        except Exception:  # not this reader's kind of array, or an error that the planner will explain
            continue
    guards = entry.identity_guards
    return x if guards is not None and (not guards or hold(guards, x)) else None
