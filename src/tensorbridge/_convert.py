"""A conversion from end to end: identify, describe, plan, check the policy, execute."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from . import _dtypes, _options, _targets
from ._execute import Job, execute
from ._options import Options
from ._plan import make_plan
from ._sources import open_source
from ._sync import _events, _policy, _waiting
from ._targets import Target
from .backends import _registry

_TRANSFERS = ("upload", "download", "staged")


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


def convert(x: Any, to: Any, given: Mapping[str, Any]) -> Any:
    return run(plan_call(x, to, given))


def leaves_device(job: Job) -> bool:
    """Whether the values come to the host, for good or on their way."""
    plan = job.plan
    to_host = plan.route == "native" and plan._steps.device.is_host and not job.info.device.is_host
    return to_host or plan.route in ("download", "staged")


def run(job: Job, *, settled: bool = False) -> Any:
    """Execute `job` under the policy. `settled` says that its wait is already accounted for."""
    plan, steps = job.plan, job.plan._steps
    _policy.check_environment()
    lossy = steps.narrows and _dtypes.is_inexact(steps.dtype)
    if lossy:
        _policy.refuse_lossy(job.info.dtype, steps.dtype, job.target.capabilities())
    if settled or (plan.syncs is False and not _events.observers):
        result = execute(job)
    else:
        result = _run_observed(job)
    if lossy:
        _policy.warn_lossy(job.info.dtype, steps.dtype, job.target.capabilities())
    return result


def _run_observed(job: Job) -> Any:
    plan = job.plan
    op = f"to_{plan.target}"
    started = time.perf_counter()
    with _events.Quiet() as outermost:
        synced = outermost and plan.syncs is not False and _waiting.settle([job], op, job.options.sync)
        result = execute(job)
    crosses = leaves_device(job) or plan.route in _TRANSFERS
    if outermost and (synced or plan.copies):
        kind = "transfer" if crosses else "sync" if synced else "copy"
        seconds = time.perf_counter() - started
        _events.record(kind, op, plan.source, seconds, plan.nbytes, synced, job.options.sync)
    return result
