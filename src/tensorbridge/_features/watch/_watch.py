"""Recording where a program loses time to the host, whoever wrote it."""

from __future__ import annotations

import contextlib
import threading
import time
import traceback
from collections.abc import Iterable
from types import FrameType

from ..._core._errors import InvalidArgumentError, check_choice
from ..._core._options import MODES, Mode
from ..._runtime import _policy
from ..._runtime._events import Event, Frame, RawEvent
from ...backends import _registry
from . import _backward, _old_reports, _patches, _places, _threads
from ._report import Report
from ._totals import Totals

_NOT_ASYNCHRONOUS = (
    "No queued work and no device was seen, so this report shows nothing about a run on a GPU. "
    "For torch, predict=True or --predict finds the lines that would wait there."
)
_NOT_PREDICTED = "Nothing was predicted: the thread that began the watch did not import torch."
_UNPLACED = "As the baseline is an old report, tensors were not followed through tensorbridge's conversions."
_CPU_BRANCHES = "Wherever the program or a library tests for a GPU, it took the branch for a CPU."
_ASKED_FOR_CUDA = (
    "The program stopped where it asked for CUDA, and prediction runs on the CPU. Put that call under "
    "`if torch.cuda.is_available():`, and to move a tensor write .to(device)."
)


def _package_names(packages: str | Iterable[str]) -> frozenset[str]:
    names = [packages] if isinstance(packages, str) or not isinstance(packages, Iterable) else list(packages)
    for name in names:
        if not isinstance(name, str) or not all(part.isidentifier() for part in name.split(".")):
            raise InvalidArgumentError(f'{name!r} is not the name of a package. Give it as imported, as in "sklearn".')
    return frozenset(names)


class watch:
    """Record each call that waits, transfers or copies, in any thread, while the block runs.

    It sees the frameworks' own calls (``item``, ``float``, ``print``, ``np.asarray`` and so on) as well as ours.

    Args:
        sync: A policy to enforce on the frameworks' calls too.
        max_events: How many events `events` keeps. The totals in `report()` count them all.
        predict: For torch on the CPU, also record the calls that would wait on a GPU.
        packages: Installed packages that are yours, so that events are placed at their lines.
    """

    def __init__(
        self,
        *,
        sync: Mode | None = None,
        max_events: int = 10_000,
        predict: bool = False,
        packages: str | Iterable[str] = (),
    ) -> None:
        check_choice("sync", sync, (None, *MODES))
        check_choice("predict", predict, (False, True))
        _policy.check_environment()
        if type(max_events) is not int or max_events < 0:
            raise InvalidArgumentError(f"max_events={max_events!r} is not allowed. Pass a whole number, 0 or more.")
        self.events: list[Event] = []
        self._sync, self._max_events, self._predict = sync, max_events, predict
        self._packages = _package_names(packages)
        self._lock = threading.RLock()  # a signal handler or a finalizer may record in the middle of _add
        self._totals = Totals()
        self._stacks: dict[tuple[Frame, ...], tuple[Frame, ...]] = {}
        self._setting: _policy.SyncSetting | None = None
        self._elapsed = self._started = 0.0
        self._is_asynchronous = self._predicts = self._has_predicted = self._asked_for_cuda = False
        self._predictions = contextlib.ExitStack()
        self._places_own_results = True
        self._flushed: set[Frame] = set()

    def __enter__(self) -> watch:
        if self._setting is not None:
            raise InvalidArgumentError("this watch is already active. Make another with watch() to nest them.")
        self._owner = threading.get_ident()
        self._setting = _policy.SyncSetting(self._sync or "allow", _policy.next_serial())
        self._started = time.perf_counter() - self._elapsed
        try:
            if self._sync is not None:
                _policy.enforced.append(self._setting)
            _patches.attach(self)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._note_failure(exception[1] if exception else None)
        if self._setting in _policy.enforced:
            _policy.enforced.remove(self._setting)
        self._elapsed, self._setting = time.perf_counter() - self._started, None
        try:
            self._predictions.close()
        finally:
            _patches.detach(self)

    def _note_failure(self, error: object) -> None:
        """Learn from the exception that ended the program, if one did."""
        frames = [frame for frame, _ in traceback.walk_tb(getattr(error, "__traceback__", None))]
        self._asked_for_cuda |= bool(frames) and frames[-1].f_globals.get("__name__") == "torch.cuda"

    def _locate(self, frame: FrameType, backend: str) -> _places.Place:
        return _places.locate(frame, backend, self._packages, self._owner)

    def _flushes_again(self, place: _places.Place) -> bool:
        is_known = place.stack[0] in self._flushed
        self._flushed.add(place.stack[0])
        return is_known

    def _add(self, raw: RawEvent, place: _places.Place) -> None:
        rule = self._setting
        if rule is None or (raw.kind == "predicted" and not self._predict):
            return
        kind, op, backend, seconds, nbytes = raw[:5]
        start = max(0.0, time.perf_counter() - seconds - self._started)
        is_backward = _backward.runs_for(self._owner)
        is_meant = raw.meant or (is_backward and _backward.is_allowed_since(self._owner, rule.serial))
        implicit = raw.waited and not is_meant and not _policy.allowed_since(rule.serial)
        event = Event(kind, op, backend, *place.stack[0][:2], seconds, nbytes, implicit, start, threading.get_ident())
        event.background = not (is_backward or _threads.holds_up(self._owner, place))
        with self._lock:
            if len(self.events) < self._max_events:
                event.stack = self._stacks.setdefault(place.stack, place.stack)
                self.events.append(event)
            self._totals.add(event, raw, place, is_backward or _old_reports.overlooked(raw, place))
            self._is_asynchronous |= kind in ("sync", "transfer")

    def _notes(self) -> tuple[str, ...]:
        if self._predict:
            if not self._has_predicted:
                return (_NOT_PREDICTED,)
            note = _ASKED_FOR_CUDA if self._asked_for_cuda else _CPU_BRANCHES
            return (note,) if self._places_own_results else (note, _UNPLACED)
        return () if self._is_asynchronous else (_NOT_ASYNCHRONOUS,)

    def _saw_only_torch_on_a_cpu(self) -> bool:
        """Whether no wait could have been seen. With JAX imported, say, finding none may be a true result."""
        frameworks = [backend.name for backend in _registry.imported() if backend.blockers()]
        return frameworks == ["torch"] and not (self._predict or self._is_asynchronous)

    def report(self) -> Report:
        """The call sites so far, starting with the one where most could be won back."""
        with self._lock:
            now = self._elapsed if self._setting is None else time.perf_counter() - self._started
            sites, recoverable = self._totals.sites(now), self._totals.recoverable(now)
            return Report(sites, tuple(self.events), now, recoverable, self._notes())._mark_predicted(
                self._has_predicted
            )
