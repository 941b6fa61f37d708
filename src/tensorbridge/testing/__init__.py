"""Helpers for testing code that serves several frameworks. Nothing here needs pytest."""

from ._assertions import assert_close, assert_equal, no_copy, no_sync
from ._awkward import awkward_arrays
from ._conformance import check_backend, installed_backends

__all__ = [
    "assert_close",
    "assert_equal",
    "awkward_arrays",
    "check_backend",
    "installed_backends",
    "no_copy",
    "no_sync",
]
