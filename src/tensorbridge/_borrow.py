"""Writing to an array through another framework."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from . import _convert, _layout, _options, _targets
from ._errors import InvalidArgumentError, UnsupportedArrayError
from ._execute import Job
from ._targets import Target

if TYPE_CHECKING:
    from typing_extensions import Unpack

_REFUSALS = {
    "readonly": ("it is read-only", "Borrow a writable copy"),
    "immutable": ("it can never change", "Convert it with writable=True, and convert the result back"),
    "autograd": ("autograd may need its values", "Borrow x.detach()"),
}


def _check_writable(job: Job) -> None:
    info = job.info
    if info.fresh or (info.backend == "python" and info.obstacle):
        cause, remedy = "it has no memory of its own to write to", "Make it an array first"
    elif not job.source._is_assignable(job.array, info):
        cause, remedy = _REFUSALS[info.access]
    elif (
        not job.plan.shares
        and info.strides
        and _layout.may_overlap_itself(info.shape, info.strides, info.dtype.itemsize)
    ):
        cause, remedy = "its elements overlap, so a copy cannot be written back", "Borrow a contiguous copy"
    else:
        return
    raise UnsupportedArrayError(f"cannot borrow this {info.backend} array: {cause}. {remedy}.")


def _plan_loan(x: Any, to: Any, given: _options.OptionArguments) -> Job:
    options = _options.parse(given)
    if options.writable is False or options.donate:
        raise InvalidArgumentError("borrow() is for writing. Leave out writable=False and donate=True.")
    target = _targets.resolve(to, options.device)
    job = _convert.prepare(x, target, options._replace(writable=None, copy=options.copy or None))
    _check_writable(job)
    if job.plan.route == "identity":
        return job
    if job.target.capabilities().access == "immutable":
        raise InvalidArgumentError(
            f"cannot borrow as {job.plan.target}: its arrays cannot be written. Borrow as numpy or torch."
        )
    return _convert.prepare(x, target, options._replace(writable=True))


@contextlib.contextmanager
def borrow(x: Any, to: Any, /, **options: Unpack[_options.OptionArguments]) -> Iterator[Any]:
    """Give a writable array of framework `to` whose changes are in `x` after the block.

    It shares memory where it can. Otherwise it is a copy, written back when the block ends normally
    and dropped if the block raises. An immutable or read-only `x` is refused on entry.
    """
    job = _plan_loan(x, to, options)
    loan = _convert.run(job)
    try:
        yield loan
    finally:
        if job.plan.shares and job.plan.route != "identity":
            _order_after_writes(job, loan)
            job.source._note_written(job.array)
    if not job.plan.shares:
        back = _options.Options(dtype=job.info.dtype, writable=False, sync=job.options.sync)
        if job.source.capabilities().access == "immutable":
            back = back._replace(copy=True)
        value = _convert.run(_convert.prepare(loan, Target(job.source, job.info.device), back))
        job.source.assign(job.array, value)


def _order_after_writes(job: Job, loan: Any) -> None:
    """Writes that the borrower's framework has only queued must come before the owner's next read."""
    if job.plan.route == "dlpack" and job.target.capabilities().orders_streams:
        stream = job.source.consumer_stream(job.info.device)
        if stream is not None:
            job.target.export_dlpack(loan, stream)
            return
    job.target.wait(loan)
