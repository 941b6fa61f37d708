"""Running jobs together: all are set going before any is waited for, with one warning and one event for the watches."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterable
from typing import Any

from .._core._errors import BridgeError, is_unholdable
from .._core._facts import shared_state
from .._core._feature_hooks import Arrivals
from .._core._hooks import Cause, Wait
from .._core._imports import load
from .._core._options import Options
from .._core._protocol import Backend
from .._core._view import HostView, View
from .._plan._explanation import size_of
from ..backends import _registry
from . import _events, _policy
from ._steps import Job
from ._waiting import Waits

Locate = Callable[[BridgeError, int], BridgeError]  # adds to an error which of the items it is about
_QUEUED = ("transform", "compact", "copy at source", "receive")  # steps that do not wait, unless they leave a device
_ARRIVED = shared_state("numpy", "numpy", "writable", obstacle="it has just come to the host", fresh=True)


def keeps(error: BridgeError, options: Options) -> bool:
    return options.unsupported == "keep" and is_unholdable(error)


def finish(job: Job) -> Any:
    """Run what is left of a job, whose waits have been accounted for, and give its result."""
    if job.downloads is not None and id(job) in job.downloads.errors:
        raise job.downloads.errors[id(job)]
    if job.arrival is not None:
        values = job.arrival()
        job.begin(HostView(_registry.get("numpy"), values, values, _ARRIVED))
    try:
        return job.target.backend._present(job.advance(), job.target.device)
    except BridgeError as error:  # only its items tell an array of text from one of other objects
        if keeps(error, job.target.options):
            return job.original
        raise


class Finished:
    """Results for which nothing is pending."""

    __slots__ = ("_results",)
    nbytes = None

    def __init__(self, results: list[Any]) -> None:
        self._results = results

    def finish(self) -> list[Any]:
        return self._results


class Pending:
    """Jobs that have been started. `results` has the place of each, and `twins` the places that repeat another."""

    def __init__(
        self, results: list[Any], jobs: dict[int, Job], twins: dict[int, int], op: str, locate: Locate | None
    ) -> None:
        self._results, self._jobs, self._twins, self._op, self._locate = results, jobs, twins, op, locate
        self._options = next(iter(jobs.values())).target.options
        self._waits, self._started, self._downloads = Waits(op, self._options.sync), time.perf_counter(), None
        self.nbytes: int | None = None  # in the background: the size of what is still on its way, if anything is
        self._each(self._admit)
        if self._options.in_background:
            with _events.Quiet():
                self._start_in_background()
            return
        if _events.observers and not _events.state.quiet:
            self._predict()
        with _events.Quiet():
            if may_wait := [(j.recipe, j.view, j.target.backend) for j in jobs.values() if j.recipe.syncs is not False]:
                self._waits.foresee(may_wait)
            if len(jobs) > 1:
                self._start_together()

    def finish(self) -> list[Any]:
        """Wait for the jobs, and give all the results."""
        planned = [(job.recipe, job.view) for job in self._jobs.values()] if _events.observers else []
        with _events.Quiet():
            if self._downloads is not None:
                self._downloads.finish()
            self._each(self._finish_one)
        for n, first in self._twins.items():
            self._results[n] = self._results[first]
        if planned and not self._options.in_background:
            self._record(planned)
        return self._results

    def _each(self, phase: Callable[[int, Job], None]) -> None:
        for n, job in list(self._jobs.items()):
            try:
                phase(n, job)
            except BridgeError as error:
                if self._locate is None:
                    raise
                raise self._locate(error, n) from error

    def _admit(self, n: int, job: Job) -> None:
        job.waits = self._waits
        if job.recipe.loss:
            _policy.refuse_lossy(job.recipe.loss)

    def _finish_one(self, n: int, job: Job) -> None:
        self._results[n] = finish(job)
        del self._jobs[n]

    def _start_together(self) -> None:
        jobs = self._jobs.values()
        unreachable = (job for job in jobs if job.recipe.leaves_device and job.recipe.steps[0] in ("gather", "copy"))
        for backend, group in _by_backend(unreachable).items():
            if len(group) > 1:
                _expect(group, backend._background_hooks().start_downloads([job.view.held for job in group]))
        if any(job.bound.receive for job in jobs):
            self._downloads = load(".._cuda._downloads", __package__).Downloads()
        with self._downloads or contextlib.nullcontext():
            self._each(self._queue)

    def _queue(self, n: int, job: Job) -> None:
        job.downloads = self._downloads
        if not (job.recipe.route == "native" and job.recipe.leaves_device):
            job.advance(_QUEUED)

    def _start_in_background(self) -> None:
        """Take each array's values as they are now, without waiting, and let go of the source where that can be."""
        self._each(lambda n, job: self._finish_one(n, job) if job.recipe.syncs is False else None)
        jobs = list(self._jobs.values())
        self.nbytes = sum(size_of(job.recipe, job.view.info) for job in jobs) if jobs else None
        if on_gpu := [job for job in jobs if job.bound.receive]:
            sources = [(job.bound.receive, job.view) for job in on_gpu]
            _expect(on_gpu, load(".._cuda._fetching", __package__).start_fetch(sources))
        for backend, group in _by_backend(job for job in jobs if not job.bound.receive).items():
            _expect(group, backend._background_hooks().start_fetch([job.view.array for job in group]))
        self._each(self._snapshot)
        for n in (*self._jobs, *self._twins):
            self._results[n] = None

    def _snapshot(self, n: int, job: Job) -> None:
        view, backend = job.view, job.view.backend
        if job.arrival is not None:
            job.original = job.view = job.value = None  # type: ignore[assignment]
        elif not backend.owns(view.array):  # nothing can keep it as it is now
            self._finish_one(n, job)
        elif backend.capabilities().access != "immutable":
            job.original = job.transform(backend, view.array, view.info.dtype, "C", view.info.device)
            job.begin(View(backend, job.original, *backend._hold_and_describe(job.original)))

    def _predict(self) -> None:
        """Report what would be a download in a run on a GPU, where only NumPy is sure to be on the host."""
        jobs = [job for job in self._jobs.values() if job.target.backend.name == "numpy"]
        if jobs := [job for job in jobs if job.view.backend._watch_hooks().is_predicted_on_device(job.original)]:
            source, meant = jobs[0].view.state.name, self._options.sync == "allow"
            if not meant:
                _policy.report_wait(_policy.watched_mode(), "predicted", Wait(self._op, None), source)
            nbytes = sum(size_of(job.recipe, job.view.info) for job in jobs)
            _events.record(_events.RawEvent("predicted", self._op, source, 0.0, nbytes, waited=True, meant=meant))

    def _record(self, planned: list[tuple[Any, View]]) -> None:
        waited = self._waits.happened
        costly = [(recipe, view) for recipe, view in planned if recipe.copies or (waited and recipe.syncs is not False)]
        if not costly:
            return
        recipes = [recipe for recipe, _ in costly]
        crosses = any(recipe.leaves_device or recipe.route == "upload" for recipe in recipes)
        cause: Cause = "upload" if all(recipe.route == "upload" for recipe in recipes) else "values"
        event = _events.RawEvent(
            kind="transfer" if crosses else "sync" if waited else "copy",
            op=self._op,
            backend=costly[0][1].state.name,
            seconds=time.perf_counter() - self._started,
            nbytes=sum(size_of(recipe, view.info) for recipe, view in costly),
            waited=waited,
            meant=self._options.sync == "allow",
            copied=any(recipe.copies for recipe in recipes),
            cause=cause,
        )
        _events.record(event)


def _by_backend(jobs: Iterable[Job]) -> dict[Backend, list[Job]]:
    groups: dict[Backend, list[Job]] = {}
    for job in jobs:
        groups.setdefault(job.view.backend, []).append(job)
    return groups


def _expect(jobs: list[Job], arrivals: Arrivals | None) -> None:
    if arrivals is not None:
        once = functools.cache(arrivals)
        for n, job in enumerate(jobs):
            job.arrival = functools.partial(lambda n: once()[n], n)
