"""The two ways in: `convert` for one array, and `start` for any number of them.

The accelerator has its own of each. They use the same readers and recipes, run those whose steps C has, and bring the
other arrays here.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from .._core import _copy, _layout
from .._core._errors import BridgeError, LossyConversionError
from .._distributed import Assembling, Engine, open_distributed
from .._native import accelerator
from .._plan import _casts
from .._plan._explanation import Plan
from .._sources import _protocols
from . import _cache, _events, _pending, _policy, _sites, _targets
from ._cache import ATOMS as ATOMS
from ._cache import Request
from ._pending import Finished, Pending
from ._pending import Locate as Locate
from ._sparse import Converting, Densifying, open_sparse
from ._steps import Job, prepare


class _Kept(NamedTuple):
    """What the target cannot hold, under unsupported="keep"."""

    x: Any
    target: str
    cause: str

    def run(self) -> Any:
        return self.x

    def explain(self) -> Plan:
        reason = f'unsupported="keep" hands it back: {self.cause.partition(". ")[0]}'
        return Plan(_protocols.name_of(self.x), self.target, True, 0, 0, False, False, "identity", (reason,))


def _open(x: Any, request: Request, found: Any = ...) -> Job | _Kept | Converting | Densifying | Assembling:
    try:
        if (opened := open_distributed(x, request, _ENGINE)) is not None:
            return opened
        if request.options.sparse is not None and (opened := open_sparse(x, request, start)) is not None:
            return opened
        return prepare(x, request, found)
    except BridgeError as error:
        if _pending.keeps(error, request.options):
            return _Kept(x, request.backend.name, str(error))
        raise


def explain(x: Any, request: Request) -> Plan:
    return _open(x, request).explain()


def run(job: Job) -> Any:
    """Carry out one job, under the policies."""
    if job.recipe.syncs is False and not job.recipe.loss and not _events.observers:
        return _pending.finish(job)
    return Pending([None], {0: job}, {}, f"to_{job.target.backend.name}", None).finish()[0]


def _run_one(x: Any, request: Request, found: Any) -> Any:
    job = _open(x, request, found)
    return run(job) if isinstance(job, Job) else job.run()


def _goes_as_is(x: Any, request: Request) -> bool:
    as_is = request.reader_for(x).as_is
    return as_is(x) if callable(as_is) else as_is


def _convert(x: Any, request: Request) -> Any:
    return x if _goes_as_is(x, request) else _run_one(x, request, request.reader_for(x).read_fast(x))


def _check_integers(job: Job, locate: Locate, n: int) -> None:
    """Tell of integers that a tree's float dtype rounds. Waiting to look at them would cost more than a warning."""
    is_sure = job.view.state.is_at_hand
    if not is_sure or _copy.changes_integers(job.view.values(), job.dtype):
        message = str(locate(LossyConversionError(_casts.integers_rounded(job.view.info.dtype, job.dtype, is_sure)), n))
        _policy.refuse_lossy(message)
        _policy.warn_lossy(message)


def _tie(job: Job) -> object:
    """A key that is equal for tied weights, which a state_dict gives as separate objects over one memory."""
    info = job.view.info
    if not (job.recipe.ties and info.address):
        return id(job.original)
    strides = info.strides and tuple(_layout.live_strides(info.shape, info.strides))
    return type(job.original), info.address, info.shape, strides, info.dtype, info.device[:2], info.access


def _start_some(
    items: list[Any], request: Request, locate: Locate, op: str, found: Mapping[int, Any]
) -> Pending | Finished:
    """Start the items at the positions in `found`, which has what `prepare` takes. Results replace them in `items`."""
    jobs: dict[int, Job] = {}
    twins: dict[int, int] = {}
    first_seen: dict[object, int] = {}
    for n, x in [(n, items[n]) for n in found]:  # the list keeps them alive, so that no id comes twice
        if found[n] is ... and (not request.converts(x) or _goes_as_is(x, request)):
            continue
        is_number = type(x) in ATOMS  # equal numbers are often one object, and must not become one array
        first = n if is_number else first_seen.setdefault(id(x), n)
        if first == n:
            try:
                if not isinstance(opened := _open(x, request, found[n]), Job):
                    items[n] = opened.run()
                    continue
            except BridgeError as error:
                raise locate(error, n) from error
            if not is_number:
                first = first_seen[id(x)] = first_seen.setdefault(_tie(opened), n)
            if "check integers" in opened.recipe.checks:
                _check_integers(opened, locate, n)
            if first == n:
                jobs[n] = opened
                continue
        if first in jobs:
            twins[n] = first
        else:
            items[n] = items[first]
    return Pending(items, jobs, twins, op, locate) if jobs else Finished(items)


def _start(items: Iterable[Any], request: Request, locate: Locate, op: str) -> Pending | Finished:
    """Start converting the arrays among `items`, for the call named `op`. `finish()` gives the items that result.

    An array that appears twice, or is tied to another, is converted once. A refusal comes before any wait.
    """
    results = list(items)
    return _start_some(results, request, locate, op, dict.fromkeys(range(len(results)), ...))


convert: Callable[[Any, Request], Any] = _convert
start: Callable[[Iterable[Any], Request, Locate, str], Pending | Finished] = _start
if accelerator is not None:
    _policies = (_policy.refuse_lossy, _policy.warn_lossy, _events.observers)
    accelerator.connect(BridgeError, _cache.request_at, _targets.identify, _run_one, _start_some, Finished, *_policies)
    convert, start = accelerator.convert, accelerator.start
_ENGINE = Engine(open=_open, start=start, warn=_sites.warn_once)
