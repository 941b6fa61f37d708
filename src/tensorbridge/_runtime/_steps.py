"""The steps of a recipe. Each takes the last one's value. Nothing here decides whether to share."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container
from typing import TYPE_CHECKING, Any

import numpy as np

from .._core import _copy, _dlpack, _dtypes, _layout, _memory
from .._core._devices import Device
from .._core._dtypes import DType, NDArray
from .._core._errors import UnfinishedError
from .._core._facts import Facts, layout_class
from .._core._imports import load
from .._core._protocol import Backend
from .._core._view import View
from .._plan import _explanation, _obstacles
from .._plan._explanation import Plan
from .._plan._recipe import Step
from .._sources import _objects
from ..backends import _registry
from . import _policy, _sites
from ._cache import Request, ResolvedTarget
from ._waiting import Waits

if TYPE_CHECKING:
    from .._cuda._downloads import Downloads


class Job:
    """One array on its way. Making one looks up its recipe, and raises if that refuses it."""

    arrival: Callable[[], NDArray] | None = None  # gives its values, if they are already coming to the host
    downloads: Downloads | None = None  # shared with the other arrays of this call
    waits: Waits | None = None  # the same; for a step that finds that it must wait

    def __init__(self, original: Any, view: View, target: ResolvedTarget) -> None:
        self.original, self.target = original, target
        self.begin(view)

    def begin(self, view: View) -> None:
        """Go to the first step of the recipe for `view`."""
        self.view, self.bound = view, self.target.recipe_for(view.facts(self.target.alignment))
        self.recipe, self.value, self.steps_done = self.bound.recipe, view.held, 0
        if self.recipe.checks:
            _explanation.check(self.recipe, view.info, self.target.capabilities)
        if "check objects" in self.recipe.checks:
            _objects.check(view, self.dtype)

    def advance(self, only: Container[str] | None = None) -> Any:
        """Run the remaining steps, or the next ones that are among `only`, and give the last value."""
        while self.steps_done < len(self.recipe.steps):
            step = self.recipe.steps[self.steps_done]
            if only is not None and step not in only:
                break
            self.steps_done += 1
            self.value = _STEPS[step](self)
        return self.value

    def transform(self, backend: Backend, x: Any, dtype: DType, order: str, device: Device) -> Any:
        """`backend.transform`, which in a plug-in may have to wait."""
        try:
            return backend.transform(x, dtype, order, device)
        except UnfinishedError:
            (self.waits or Waits(f"to_{backend.name}", self.target.options.sync)).report(backend.name, "transform")
        backend.wait(x)
        return backend.transform(x, dtype, order, device)

    @property
    def dtype(self) -> DType:
        return self.view.info.dtype if self.recipe.dtype is None else self.recipe.dtype

    def explain(self) -> Plan:
        recipe, send = self.recipe, self.bound.send
        if send is not None and recipe.syncs is False and not send.has_room(self.view.info.shape):
            recipe = recipe._replace(syncs=None)
        return _explanation.describe_plan(recipe, self.view.info, self.target.capabilities.name)


def prepare(x: Any, request: Request, found: Any = ...) -> Job:
    """Read `x` and plan it. `found` is the fast reader's answer or a View, if the accelerator got that far."""
    view = found if isinstance(found, View) else request.reader_for(x).open(x, found)
    return Job(x, view, request.target_for(view.state, view))


def _locate(job: Job) -> Any:
    host = job.view.share()
    info = job.view.info._replace(strides=host.strides, address=_memory.address_of(host))
    job.begin(View(_registry.get("numpy"), host, host, info))
    return job.value


def _copy_on_host(job: Job) -> NDArray:
    view, recipe, dtype = job.view, job.recipe, job.dtype
    info = view.info
    if _dtypes.name_of(dtype) not in _dtypes.NUMERIC:
        values = view.values()
        try:  # text, objects, records and dates, whose final item size only NumPy knows
            return values.astype(dtype, order=recipe.order)  # type: ignore[call-overload]
        except (TypeError, ValueError) as error:
            raise _copy.cast_error(values.dtype, dtype, error) from error
    axes = None
    if job.bound.output.order == "F":
        axes = list(reversed(range(len(info.shape))))
    elif job.bound.output.order == "K" and info.strides:
        axes = _layout.memory_order(info.shape, info.strides)
    out = _memory.allocate(info.shape, dtype, axes, alignment=job.bound.output.alignment)
    for index, piece in view.pieces():
        _copy.copy_into(out[index], piece, recipe.remedy)
    return out


def _empty(job: Job) -> NDArray:
    job.view.backend.wait(job.view.held)
    return _memory.allocate(job.view.info.shape, job.dtype, alignment=job.bound.output.alignment)


def _tidied(job: Job) -> NDArray:
    """The value as frameworks expect it: with a plain dtype, and no odd strides on unit axes."""
    host, dtype = job.value, job.bound.output.dtype
    if job.bound.output.type_code < 0:
        return host
    if dtype is not None and host.dtype is not dtype:
        host = host.view(dtype)
    return host if job.bound.output.alignment == 1 or 1 not in host.shape else _memory.tidy(host)


def _adopt(job: Job) -> Any:
    from_view = job.bound.adopter.from_view
    return _tidied(job) if from_view is None else from_view(_tidied(job))


def _transform(job: Job) -> Any:
    return job.transform(job.view.backend, job.view.array, job.dtype, job.recipe.order, job.target.device)


def _copy_at_source(job: Job) -> Any:
    as_it_is = "copy at target" in job.recipe.steps
    dtype, order = (job.view.info.dtype, "C") if as_it_is else (job.dtype, job.recipe.order)
    return job.transform(job.view.backend, job.value, dtype, order, job.target.device)


def _compact(job: Job) -> Any:
    return job.transform(job.view.backend, job.view.held, job.view.info.dtype, "C", job.view.info.device)


def _check_fit(job: Job) -> Any:
    """On a device this brings one truth value to the host. Only a failure needs more, to name the value."""
    view, narrow = job.view, job.dtype
    if view.info.device.is_host or view.info.dtype.kind == "u" or _may_not_fit(view.held, narrow).any():
        _copy.copy_into(np.empty(view.info.shape, narrow), view.values(), job.recipe.remedy)
    return job.value


def _may_not_fit(x: Any, narrow: DType) -> Any:
    if narrow.kind == "i":
        return (x < int(np.iinfo(narrow).min)) | (x > int(np.iinfo(narrow).max))
    if narrow.kind == "c":
        half = np.finfo(narrow).dtype
        return _may_not_fit(x.real, half) | _may_not_fit(x.imag, half)
    size = abs(x)
    return (size > float(np.finfo(narrow).max)) & (size != math.inf)


def _receive(job: Job) -> NDArray:
    view, receive = job.view, job.bound.receive
    info = view.backend.describe(job.value) if "compact" in job.recipe.steps else view.info
    where: Any = (info.address, info.shape, None if info.is_dense("C") else info.strides)
    assert receive is not None
    return receive(*where) if job.downloads is None else receive.start(job.downloads, *where, id(job))  # type: ignore[call-arg]


def _send(job: Job) -> Any:
    assert job.bound.send is not None
    on_wait = None if job.waits is None else functools.partial(job.waits.report, job.target.backend.name, "upload")
    return job.bound.send(job.value, on_wait)


def _hand_over(job: Job) -> Any:
    view, target, is_copy = job.view, job.target, "copy at source" in job.recipe.steps
    handover, route = load(".._cuda._handover", __package__), (view.backend, target.backend, target.device)
    capsule = handover.export(job.value, *route)
    if not view.state.located and not is_copy:
        # Only the export, which waits, tells where this array starts.
        info = view.info._replace(address=_dlpack.managed_tensor(capsule).tensor.address)
        facts = Facts(view.state, info.dtype, layout_class(info, target.alignment))
        if obstacles := tuple(_obstacles.of_layout(facts, target.capabilities)):
            raise _explanation.copy_required(job.recipe._replace(obstacles=obstacles), info, target.backend.name)
    return handover.adopt(capsule, job.value, *route, is_copy)


def _warn_of_loss(job: Job) -> Any:
    _policy.warn_lossy(job.recipe.loss or "")
    return job.value


def _warn_of_layout(job: Job) -> Any:
    if (fault := job.target.backend._layout_fault()) is not None:
        _sites.warn_once(f"{fault}. Leave out copy=False, or pass an array in C order.", RuntimeWarning)
    return job.value


_STEPS: dict[Step, Callable[[Job], Any]] = {
    "keep": lambda job: job.view.array,
    "transform": _transform,
    "check fit": _check_fit,
    "compact": _compact,
    "copy at source": _copy_at_source,
    "hold back": lambda job: load(".._cuda._handover", __package__).hold_back([job.view]) or job.value,
    "hand over": _hand_over,
    "copy at target": lambda job: job.target.backend.transform(
        job.value, job.dtype, job.recipe.order, job.target.device
    ),
    "locate": _locate,
    "view": lambda job: job.view.share(),
    "empty": _empty,
    "gather": lambda job: job.view.values(),
    "copy": _copy_on_host,
    "receive": _receive,
    "protect": lambda job: _memory.read_only(job.value),
    "adopt": _adopt,
    "send": _send,
    "upload": lambda job: job.target.backend.upload(_tidied(job), job.target.device),
    "warn of loss": _warn_of_loss,
    "warn of layout": _warn_of_layout,
}
