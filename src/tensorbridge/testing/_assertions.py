"""Assertions across frameworks, and on what a block of code cost."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from .._core import _dtypes
from .._core._dtypes import NDArray
from .._core._stored import PathLike
from .._features.trees._tree import FlatTree
from .._features.watch._baseline import Baseline
from .._features.watch._records import Site
from .._features.watch._watch import watch
from .._runtime import _sites
from .._runtime._api import to_numpy
from .._sources import is_array

_NUMBERS = (bool, int, float, complex)
_SAW_NOTHING = (
    "no_sync could not have failed: torch is on the CPU here, where nothing waits. "
    "Pass predict=True to check for what would wait on a GPU."
)


def _pairs(actual: Any, expected: Any) -> Iterator[tuple[str, Any, Any]]:
    """Corresponding leaves with their path. Opposite an array, a nested list is one array."""
    if is_array(actual) or is_array(expected):
        yield "", actual, expected
        return
    trees = FlatTree(actual), FlatTree(expected)
    ours, theirs = (tree.leaves_by_path() for tree in trees)
    if ours.keys() != theirs.keys():
        raise AssertionError(f"the trees differ at: {', '.join(sorted(ours.keys() ^ theirs.keys())) or 'the root'}")
    for path, leaf in ours.items():
        yield path, leaf, theirs[path]


def _comparable(array: NDArray) -> NDArray:
    return array.astype(np.float32) if _dtypes.name_of(array.dtype) in _dtypes.EXTENDED else array


def _compare(actual: Any, expected: Any, check_dtype: bool, check: Callable[[NDArray, NDArray, str], None]) -> None:
    for path, ours, theirs in _pairs(actual, expected):
        where = f" at {path}" if path else ""
        if not any(is_array(leaf) or isinstance(leaf, _NUMBERS) for leaf in (ours, theirs)):
            if ours != theirs:
                raise AssertionError(f"values differ{where}: {ours!r} != {theirs!r}")
            continue
        if ours is None or theirs is None:
            raise AssertionError(f"only one side is None{where}")
        a, b = to_numpy(ours, sync="allow"), to_numpy(theirs, sync="allow")
        if a.shape != b.shape:
            raise AssertionError(f"shapes differ{where}: {a.shape} != {b.shape}")
        # Python numbers and lists have no dtype of their own.
        if check_dtype and is_array(ours) and is_array(theirs) and _dtypes.name_of(a.dtype) != _dtypes.name_of(b.dtype):
            raise AssertionError(f"dtypes differ{where}: {a.dtype} != {b.dtype}. Pass check_dtype=False to allow it.")
        check(a, b, where.strip())


def assert_equal(actual: Any, expected: Any, /, *, check_dtype: bool = True) -> None:
    """Assert that two arrays or trees, of any frameworks, have the same shapes, dtypes and values.

    NaN equals NaN. Nothing is broadcast.
    """

    def check(a: NDArray, b: NDArray, where: str) -> None:
        np.testing.assert_array_equal(_comparable(a), _comparable(b), err_msg=where)

    _compare(actual, expected, check_dtype, check)


def _epsilon(array: NDArray) -> float:
    import ml_dtypes

    return float(ml_dtypes.finfo(_dtypes.native(array.dtype)).eps) if _dtypes.is_inexact(array.dtype) else 0.0


def assert_close(
    actual: Any,
    expected: Any,
    /,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    check_dtype: bool = True,
) -> None:
    """Like `assert_equal`, within ``atol + rtol * abs(expected)``.

    Both default to the coarser dtype's epsilon to the power 2/3: 2.4e-5 for float32, 3.7e-11 for float64.
    """

    def check(a: NDArray, b: NDArray, where: str) -> None:
        default = max(_epsilon(a), _epsilon(b)) ** (2 / 3)
        relative, absolute = (default if given is None else given for given in (rtol, atol))
        if relative or absolute:
            np.testing.assert_allclose(_comparable(a), _comparable(b), relative, absolute, err_msg=where)
        else:
            np.testing.assert_array_equal(_comparable(a), _comparable(b), err_msg=where)

    _compare(actual, expected, check_dtype, check)


@contextlib.contextmanager
def _forbid(
    what: str,
    offenders: Callable[[tuple[Site, ...]], Iterable[Site]],
    needs_a_queue: bool = False,
    is_old_report: bool = False,
    **options: Any,
) -> Iterator[None]:
    watching = watch(max_events=0, **options)
    watching._places_own_results = not is_old_report
    with watching:
        yield
    report = watching.report()
    if offending := tuple(offenders(report.sites)):
        raise AssertionError(
            f"the block was to make no {what}. {dataclasses.replace(report, sites=offending, notes=())}"
        )
    if needs_a_queue and watching._saw_only_torch_on_a_cpu():
        _sites.warn_once(_SAW_NOTHING, RuntimeWarning)


def no_copy() -> contextlib._GeneratorContextManager[None]:
    """Fail, naming the lines, if the block copies or transfers an array in any way that `watch` sees."""
    return _forbid("copy", lambda sites: (site for site in sites if site.copied))


def no_sync(
    *, predict: bool = False, baseline: PathLike | None = None, packages: str | Iterable[str] = ()
) -> contextlib._GeneratorContextManager[None]:
    """Fail, naming the lines, if the block makes the host wait without saying that it is meant.

    It warns if it cannot fail, because the only framework in use is torch on the CPU and `predict` is off.

    Args:
        predict: For torch on the CPU, also fail on what would wait on a GPU.
        baseline: A saved baseline or report, whose sites are let through. One saved with `predict` needs it here too.
        packages: Installed packages that are yours, as for `watch`.
    """
    what = "implicit sync" if baseline is None else "new implicit sync"
    known = Baseline.load(baseline, predict)
    return _forbid(
        what,
        known.new_stalls,
        needs_a_queue=True,
        is_old_report=known.is_old_report,
        predict=predict,
        packages=packages,
    )
