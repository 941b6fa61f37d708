"""Sparse arrays go to a GPU, between the frameworks there, and back."""

import gpu
import numpy as np
import pytest
from gpu import ORDERING, Slow, address, require
from scipy import sparse

import tensorbridge as bridge

MATRIX = np.float32([[0, 1.5, 0], [2, 0, 3]])
pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def values_of(x):
    return x._values() if "coo" in str(getattr(x, "layout", "")) else x.values() if hasattr(x, "layout") else x.data


@pytest.mark.parametrize("format", ["coo", "csr", "csc"])
@pytest.mark.parametrize("target", ORDERING)
@pytest.mark.parametrize("source", ORDERING)
def test_there_across_and_back(source, target, format):
    require(source, target)
    if gpu.ON_STANDIN and (source, format) == ("torch", "coo") and target != "torch":
        pytest.skip("narrowing the indices needs a kernel")
    x = bridge.convert(sparse.coo_array(MATRIX).asformat(format), source, device="cuda", sparse=True, sync="allow")
    y = bridge.convert(x, target, device="cuda", sparse=True, sync="allow")
    assert gpu.device_number(values_of(y)) == 0
    if {source, target} == {"torch", "cupy"}:
        assert address(values_of(y)) == address(values_of(x))
    back = bridge.to_numpy(y, sparse=True, sync="allow")
    assert back.format == format and np.array_equal(back.toarray(), MATRIX)


@pytest.mark.parametrize("keeps_sparse", [True, False])
def test_damaged_indices_on_a_gpu_are_refused(keeps_sparse):
    require("cupy")
    x = bridge.to_cupy(sparse.csr_array(MATRIX), sparse=True)
    x.indices = bridge.to_cupy(np.int32([1, 0, 2**30]))
    for target in ("numpy",) if keeps_sparse else ("numpy", "cupy"):
        assert bridge.explain(x, target, sparse=keeps_sparse).syncs
        with pytest.raises(bridge.UnsupportedArrayError, match="valid indices"):
            bridge.convert(x, target, sparse=keeps_sparse, sync="allow")


@pytest.mark.parametrize("format", ["coo", "csr"])
def test_an_upload_to_cupy_does_not_wait(format):
    require("cupy")
    matrix = sparse.coo_array(MATRIX).asformat(format)
    bridge.to_cupy(matrix, sparse=True)  # the first of its kind allocates
    with Slow("cupy") as slow:
        bridge.to_cupy(matrix, sparse=True, sync="raise")
    assert slow.waits == 0
