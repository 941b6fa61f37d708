"""A pytest plug-in for scikit-learn's own tests, which has its `move_to` convert with tensorbridge."""

import json
import sys
from pathlib import Path

import scipy.sparse
from sklearn.utils import _array_api

import tensorbridge as bridge

outcomes, conversions = {}, 0


def pytest_addoption(parser):
    parser.addoption("--converter", choices=["theirs", "ours", "broken"], required=True)
    parser.addoption("--outcomes", required=True, help="a file for each test's outcome, and the number of conversions")


def pytest_configure(config):
    converter, theirs = config.getoption("converter"), _array_api.move_to

    def move(x, xp, device):
        global conversions
        # The rules about sparse matrices and devices without float64 are scikit-learn's.
        if scipy.sparse.issparse(x) and not _array_api._is_numpy_namespace(xp):
            raise TypeError("Sparse arrays are only accepted (and passed through) when the target namespace is Numpy")
        is_wide = str(getattr(x, "dtype", "")).endswith("float64")
        narrows = is_wide and _array_api._max_precision_float_dtype(xp, device) == xp.float32
        if converter == "broken" and bridge.is_array(x) and getattr(x, "ndim", 0):
            x = bridge.to_numpy(x, unsupported="keep")[::-1]
        result = bridge.convert(x, xp, device=device, dtype="float32" if narrows else None, unsupported="keep")
        conversions += result is not x
        return result

    def move_to(*arrays, xp, device):
        moved = tuple(move(x, xp, device) for x in arrays)
        return moved[0] if len(moved) == 1 else moved

    if converter != "theirs":
        for name, module in list(sys.modules.items()):
            if name.startswith("sklearn") and vars(module).get("move_to") is theirs:
                module.move_to = move_to


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        outcomes[report.nodeid] = report.outcome


def pytest_unconfigure(config):
    Path(config.getoption("outcomes")).write_text(json.dumps({"outcomes": outcomes, "conversions": conversions}))
