"""A conversion from end to end: identify, describe, plan, check the policy, execute."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from . import _dtypes, _memory, _options, _targets
from ._execute import Job, execute
from ._options import Options
from ._plan import make_plan
from ._sources import open_source
from ._sync import _events, _policy, _waiting
from ._targets import Target
from .backends import _registry


def prepare(x: Any, target: Target, options: Options) -> Job:
    backend = target.backend
    if _registry.find(x) is None and backend.owns(x) and _asks_nothing(x, target, options):
        # Opening an array of a lazy array-API library would compute it.
        source, array, info = backend, x, backend.describe(x)
        target = Target(backend, None)
    else:
        source, array, info = open_source(x)
    plan = make_plan(info, source.capabilities(), backend.capabilities(), target.device_for(info), options)
    return Job(x, array, source, info, backend, options, plan)


def _asks_nothing(x: Any, target: Target, options: Options) -> bool:
    stays = target.device is None or target.device == target.backend.device_of(x)
    return stays and not options.copy and options.dtype is None and options.order == "K" and not options.writable


def plan_call(x: Any, to: Any, given: Mapping[str, Any]) -> Job:
    options = _options.parse(given)
    return prepare(x, _targets.resolve(to, options.device), options)


def run(job: Job, *, settled: bool = False) -> Any:
    """Execute `job` under the policy. `settled` says that its wait is already accounted for."""
    plan, steps = job.plan, job.plan._steps
    _policy.check_environment()
    lossy = steps.narrows and _dtypes.is_inexact(steps.dtype)
    if lossy:
        _policy.refuse_lossy(job.info.dtype, steps.dtype, job.target.capabilities())
    unobserved = settled or (plan.syncs is False and not _events.observers)
    result = execute(_with_address(job)) if unobserved else _run_observed(job)
    if lossy:
        _policy.warn_lossy(job.info.dtype, steps.dtype, job.target.capabilities())
    return result


def _with_address(job: Job) -> Job:
    """Unfinished work has no address yet, and was planned as if well placed. Wait, and plan on the facts."""
    info = job.info
    if info.address is not None or info.obstacle or not info.device.is_host or job.plan.route in ("identity", "native"):
        return job
    job.source.wait(job.array)
    view, hub = job.source.export(job.array), _registry.get("numpy")
    info = info._replace(strides=view.strides, address=_memory.address_of(view))
    plan = make_plan(info, hub.capabilities(), job.target.capabilities(), job.plan._steps.device, job.options)
    return job._replace(array=view, source=hub, info=info, plan=plan)


def _run_observed(job: Job) -> Any:
    op = f"to_{job.plan.target}"
    started = time.perf_counter()
    with _events.Quiet() as outermost:
        synced = outermost and job.plan.syncs is not False and _waiting.settle([job], op, job.options.sync)
        job = _with_address(job)
        result = execute(job)
    record([job], op, time.perf_counter() - started, synced)
    return result


def record(jobs: list[Job], op: str, seconds: float, synced: bool) -> None:
    """Tell the active watches about one call, if it cost anything."""
    if not _events.observers:
        return
    costly = [job for job in jobs if job.plan.copies or (synced and job.plan.syncs is not False)]
    if costly:
        crosses = any(job.leaves_device or job.plan.route == "upload" for job in costly)
        kind = "transfer" if crosses else "sync" if synced else "copy"
        nbytes = sum(job.plan.nbytes for job in costly)
        implicit, copied = synced and jobs[0].options.sync != "allow", any(job.plan.copies for job in costly)
        _events.record(kind, op, costly[0].plan.source, seconds, nbytes, implicit=implicit, copied=copied)
