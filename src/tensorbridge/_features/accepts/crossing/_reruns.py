"""Running a function again so that nobody notices, and checking that it was the same run."""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ...._core import _dtypes
from ...._core._autodiff import Autodiff
from ...._core._dtypes import NDArray
from ...._core._imports import load

# True in a sample run or a rerun. as_function reads it, to throw away what such a run does to a module's Python state.
will_roll_back = contextvars.ContextVar("will_roll_back", default=False)


class _NumPyState:
    """Reads the state of NumPy's global generator.

    `get_state` copies it a word at a time, which costs more than a small layer does. So the answer is kept for as long
    as the generator's memory stays the same.
    """

    _BYTES = 4 * 625  # the Mersenne Twister's words, and its position among them

    def __init__(self) -> None:
        self._generator = getattr(np.random, "get_bit_generator", lambda: None)
        self._last: tuple[bytes, Any] = b"", None

    def read(self) -> Any:
        generator = self._generator()
        if type(generator) is not np.random.MT19937:
            return _frozen(np.random.get_state(legacy=False))
        memory, (known, state) = ctypes.string_at(generator.ctypes.state_address, self._BYTES), self._last
        # A spare normal deviate is kept elsewhere, and is drawn without a change to the generator.
        if memory != known or state["has_gauss"]:
            state = _frozen(np.random.get_state(legacy=False))
            self._last = memory, state
        return state

    def write(self, state: Any) -> None:
        self._last = b"", None
        np.random.set_state(_thawed(state))


_NUMPY = _NumPyState()


class RandomState(NamedTuple):
    """The global generators that a function may draw from. None leaves one alone."""

    python: Any
    numpy: Any
    framework: Any

    @classmethod
    def now(cls, autodiff: Autodiff | None) -> RandomState:
        return cls(random.getstate(), _NUMPY.read(), autodiff and autodiff.random_state())

    def used_since(self, autodiff: Autodiff | None) -> RandomState:
        """Only the generators that have moved on."""
        return RandomState(*(None if old == new else old for old, new in zip(self, self.now(autodiff), strict=True)))

    def restore(self, autodiff: Autodiff | None) -> None:
        python, numpy, framework = self.used_since(autodiff)
        if python is not None:
            random.setstate(python)
        if numpy is not None:
            _NUMPY.write(numpy)
        if framework is not None and autodiff is not None:
            autodiff.set_random_state(framework)


class Start(NamedTuple):
    """What a first run drew from."""

    random: RandomState
    rewind: Callable[[], None] | None  # of generators that are not global

    @property
    def matters(self) -> bool:
        return bool(self.rewind) or any(state is not None for state in self.random)


def _frozen(state: Any) -> Any:
    """A bit generator's state is a dict that holds arrays, which == cannot compare."""
    if type(state) is dict:
        return {key: _frozen(value) for key, value in state.items()}
    return (state.tobytes(), state.dtype) if type(state) is np.ndarray else state


def _thawed(state: Any) -> Any:
    if type(state) is dict:
        return {key: _thawed(value) for key, value in state.items()}
    return np.frombuffer(*state).copy() if type(state) is tuple else state


@contextlib.contextmanager
def on_trial(autodiff: Autodiff | None, is_pure: bool) -> Iterator[tuple[RandomState, Callable[[], None]]]:
    """Gives the random state before the block, and a function that takes back all that the block has changed."""
    before = RandomState.now(autodiff)
    with contextlib.nullcontext() if is_pure or autodiff is None else autodiff.journal(False) as undo_writes:

        def undo() -> None:
            if undo_writes:
                undo_writes()
            before.restore(autodiff)

        yield before, undo


@contextlib.contextmanager
def replay_and_roll_back(autodiff: Autodiff | None, is_pure: bool, first: Start | None = None) -> Iterator[None]:
    """The block draws what the `first` run drew, and leaves no change behind."""
    with on_trial(autodiff, is_pure) as (_, undo):
        token = will_roll_back.set(True)
        try:
            if first is not None:
                first.random.restore(autodiff)
                if first.rewind:
                    first.rewind()
            yield
        finally:
            will_roll_back.reset(token)
            undo()


def agree(first: NDArray, again: NDArray) -> bool:
    """Whether they differ by rounding at most: a transform may choose other kernels."""
    if not _dtypes.is_inexact(first.dtype):
        return bool(np.all(first == again))
    transform = float(load("ml_dtypes").finfo(first.dtype).eps)
    tolerance = transform ** (2 / 3) if first.real.itemsize >= 4 else 2 * transform
    with np.errstate(all="ignore"):
        wide = np.complex128 if first.dtype.kind == "c" else np.float64
        first, again = first.astype(wide), again.astype(first.dtype).astype(wide)
        scale = np.max(abs(first), initial=0, where=np.isfinite(first))
        return bool(np.allclose(again, first, rtol=0, atol=tolerance * scale, equal_nan=True))
