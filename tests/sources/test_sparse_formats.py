"""Valid and damaged sparse arrays of every format give their own library's dense values, or are refused."""

import os

import pytest
from oracle import needs, run_python

SEEDS = 3 * int(os.environ.get("TENSORBRIDGE_TEST_SEEDS", "4"))  # every third array is damaged
LIBRARIES = ["scipy", "torch", "jax", "tensorflow", "sparse"]


@pytest.mark.parametrize("library", [pytest.param(name, marks=needs("scipy", name)) for name in LIBRARIES])
def test_every_format_gives_its_values_or_is_refused(library):
    run_python(f"import sparse_arrays; sparse_arrays.sweep({library!r}, {SEEDS})")
