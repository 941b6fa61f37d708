"""Writing to an array through another framework."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

import numpy as np

from .._core._dtypes import NDArray
from .._core._imports import load
from .._core._options import OptionArguments
from .._plan import _loans
from .._runtime import _executor
from .._runtime._cache import Request, request_at, request_for
from .._runtime._steps import Job, prepare

if TYPE_CHECKING:
    from typing_extensions import Unpack


def borrow(x: Any, to: Any, /, **options: Unpack[OptionArguments]) -> contextlib.AbstractContextManager[Any, None]:
    """Lend `x` to a `with` block as a writable array of framework `to`. Its changes are in `x` after the block.

    The array shares memory where it can. Otherwise it is a copy, written back when the block ends normally
    and dropped if the block raises. An `x` that is immutable or read-only, or needs a gradient, is refused on entry.
    `to` and the options are those of `convert`.
    """
    return _Loan(x, to, options)


class _Loan(contextlib.ContextDecorator):
    def __init__(self, x: Any, to: Any, options: Any) -> None:
        self._array, self._to, self._options = x, to, options

    def __enter__(self) -> Any:
        job = self._job = _prepare(self._array, request_for(self._to, self._options))
        self._loan = _executor.run(job)
        self._as_lent = _bring_back(job, self._loan, copy=True) if job.dtype != job.view.info.dtype else None
        return self._loan

    def __exit__(self, failure: object, *_: object) -> None:
        job, loan = self._job, self._loan
        if job.recipe.copies:
            if failure is None:
                _write_back(job, loan, self._as_lent)
        elif job.recipe.route != "identity":
            if not _order_streams(job, loan):
                job.target.backend.wait(loan)
            job.view.backend._storage_hooks().note_written(job.view.array)


def _prepare(x: Any, request: Request) -> Job:
    _loans.check_options(request.options)
    job = prepare(x, request.variant(writable=None, copy=request.options.copy or None))
    view, info = job.view, job.view.info
    is_assignable = view.backend._storage_hooks().is_assignable(view.array, info.access)
    _loans.check_loan(info, is_assignable, job.recipe, job.target.capabilities)
    return (
        job
        if job.recipe.route == "identity"
        else Job(x, view, request.variant(writable=True).target_for(view.state, view))
    )


def _order_streams(job: Job, loan: Any) -> bool:
    """Writes that the borrower's framework has only queued must come before the owner's next read."""
    if job.recipe.route != "dlpack" or not job.target.capabilities.orders_streams:
        return False
    if job.bound.hand_over is not None:
        job.bound.hand_over.hand_back()
        return True
    stream = job.view.backend.consumer_stream(job.view.info.device)
    if stream is not None:
        job.target.backend.export_dlpack(loan, stream)
    return stream is not None


def _bring_back(job: Job, loan: Any, copy: bool | None) -> Any:
    """The loan's values, as an array like the source."""
    info = job.view.info
    options = {"dtype": info.dtype, "writable": False, "copy": copy, "sync": job.target.options.sync}
    return _executor.convert(loan, request_at((job.view.backend, info.device), options))


def _write_back(job: Job, loan: Any, as_lent: Any) -> None:
    """`as_lent` is what an untouched loan comes back as. A cast there and back must not change the source."""
    owner, source = job.view.backend, job.view.array
    values = _bring_back(job, loan, owner.capabilities().access == "immutable" or None)
    if as_lent is None:
        owner.assign(source, values)
    elif job.view.state.carrier.names_stream:
        untouched = (values == as_lent) | ((values != values) & (as_lent != as_lent))
        owner.assign(source, load("array_api_compat").array_namespace(source).where(untouched, source, values))
    else:
        on_host = request_for("numpy", {"copy": True, "order": "C", "sync": "allow"})
        merged, now, before = (_executor.convert(x, on_host) for x in (source, values, as_lent))
        np.copyto(merged, now, where=_differ(now, before))
        owner.assign(source, _bring_back(job, merged, None))


def _differ(a: NDArray, b: NDArray) -> Any:
    """By their bits, so that a NaN equals itself and a zero has a sign."""
    return a != b if a.dtype.hasobject else a.view(f"V{a.itemsize}") != b.view(f"V{b.itemsize}")
