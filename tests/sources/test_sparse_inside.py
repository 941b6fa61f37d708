"""Sparse arrays inside frames, lists and dask arrays, and those of pydata/sparse."""

import collections
import tracemalloc

import numpy as np
import pytest
from oracle import address, among, kind_of, needs, read, torch

import tensorbridge as bridge

pytestmark = [needs("scipy"), pytest.mark.filterwarnings("ignore:Sparse (CS|BS|inv)")]
EVERY_TARGET = pytest.mark.parametrize("target", among("numpy", "torch", "jax", "tensorflow"))
MATRIX = np.float32([[0, 1, 0], [2, 0, 0], [0, 0, 0], [0, 3, 4]])


@pytest.fixture(autouse=True)
def _modules():
    global sp, own_dense, HAS_ANY_RANK
    import scipy.sparse as sp
    from sparse_arrays import HAS_ANY_RANK, own_dense


def assert_honoured(x, target, expected):
    if target != "numpy" or expected.ndim == 2 or HAS_ANY_RANK:
        out = bridge.convert(x, target, sparse=True)
        assert kind_of(out) == ("scipy" if target == "numpy" else target)
        assert own_dense(out).dtype == expected.dtype and np.array_equal(own_dense(out), expected)
        with pytest.raises(bridge.UnsupportedArrayError, match="no dense numeric memory"):
            bridge.convert(out, "numpy")
    made_dense = read(bridge.convert(x, target, sparse=False))
    assert made_dense.dtype == expected.dtype and np.array_equal(made_dense, expected)


def frame_of(matrix):
    import pandas as pd

    return pd.DataFrame(matrix).astype(pd.SparseDtype(matrix.dtype, 0))


@needs("pandas")
class TestPandas:
    @EVERY_TARGET
    def test_frames_and_columns(self, target):
        import pandas as pd

        frame = frame_of(MATRIX)
        assert_honoured(frame, target, MATRIX)
        assert_honoured(frame.iloc[:0], target, MATRIX[:0])
        for column in (frame[1], frame[1].array, pd.arrays.SparseArray(MATRIX[:, 1], fill_value=0, kind="block")):
            assert_honoured(column, target, MATRIX[:, 1])
        assert_honoured(bridge.convert_tree({"x": frame}, target, sparse=True)["x"], target, MATRIX)

    @EVERY_TARGET
    def test_dummies_beside_a_dense_column(self, target):
        import pandas as pd

        frame = pd.DataFrame({"age": np.float32([30, 0, 41]), "city": list("aba")})
        expected = pd.get_dummies(frame).to_numpy("float32")
        assert_honoured(pd.get_dummies(frame, sparse=True), target, expected)

    def test_memory_follows_the_entries(self):
        import pandas as pd

        column = pd.arrays.SparseArray(np.float32(np.arange(200_000) == 7), fill_value=0)
        frame = pd.DataFrame(dict.fromkeys(range(100), column))
        tracemalloc.start()
        try:
            out = bridge.to_numpy(frame, sparse=True)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert out.nnz == 100 and peak < 4e6  # dense, it takes 80e6

    def test_the_result_does_not_write_to_the_frame(self):
        frame = frame_of(MATRIX)
        bridge.to_numpy(frame[[1]], sparse=True).data[:] = 9
        assert np.array_equal(frame.to_numpy(), MATRIX)
        with pytest.raises(bridge.CopyRequiredError, match="gathered"):
            bridge.to_numpy(frame, sparse=True, copy=False)

    @pytest.mark.parametrize("fill", [1, np.nan])
    def test_a_fill_value_that_is_not_zero(self, fill):
        import pandas as pd

        frame = pd.DataFrame({"a": pd.arrays.SparseArray([fill, 2.0], fill_value=fill)})
        with pytest.raises(bridge.UnsupportedArrayError, match=r"column 'a' has .* fill value of 0"):
            bridge.to_numpy(frame, sparse=True)
        if fill == 1:
            assert bridge.to_numpy(frame, sparse=False).tolist() == [[1], [2]]

    def test_columns_that_cannot_be_joined_are_named(self):
        frame = frame_of(MATRIX)
        with pytest.raises(bridge.LossyConversionError, match="column 'id'"):
            bridge.to_numpy(frame.assign(id=2**53 + 1), sparse=True)
        with pytest.raises(bridge.UnsupportedArrayError, match="column 'name'"):
            bridge.to_numpy(frame.assign(name="a"), sparse=True)

    def test_a_dense_frame_stays_dense(self):
        import pandas as pd

        assert np.array_equal(bridge.to_numpy(pd.DataFrame(MATRIX), sparse=True), MATRIX)


class TestLists:
    @EVERY_TARGET
    def test_items_are_stacked(self, target):
        rows, columns = sp.csr_array(MATRIX), sp.csc_matrix(MATRIX * 2)
        both = np.stack([MATRIX, MATRIX * 2])
        for items in ([rows, columns], (rows, MATRIX * 2), collections.deque([MATRIX, columns])):
            assert_honoured(items, target, both)
        assert_honoured([[rows, columns]], target, both[None])
        assert bridge.to_numpy([rows, (MATRIX * 2).tolist()], sparse=False).tolist() == both.tolist()

    def test_without_the_option_they_are_refused(self):
        for items in ([sp.csr_array(MATRIX)] * 2, [[sp.dok_array(MATRIX)]], [MATRIX, sp.csr_array(MATRIX)]):
            with pytest.raises(bridge.UnsupportedArrayError, match=r"sparse=True .* sparse=False"):
                bridge.to_numpy(items)
            with pytest.raises(bridge.UnsupportedArrayError, match="sparse=True"):
                bridge.describe(items)

    def test_a_dense_list_stays_dense(self):
        assert np.array_equal(bridge.to_numpy(MATRIX.tolist(), sparse=True), MATRIX)

    def test_what_cannot_be_stacked(self):
        x = sp.csr_array(MATRIX)
        with pytest.raises(bridge.UnsupportedArrayError, match="vstack"):
            bridge.to_numpy([x, x[:2]], sparse=True)
        for cycle in ([x], []):
            cycle += [cycle, cycle]
            with pytest.raises(bridge.UnsupportedArrayError, match="nested"):
                bridge.to_numpy(cycle, sparse=True)

    @needs("torch")
    def test_a_gradient_is_not_cut(self):
        x = torch.eye(2).to_sparse().requires_grad_()
        with pytest.raises(bridge.UnsupportedArrayError, match="Stack them"):
            bridge.to_torch([x, x], sparse=True)
        assert bridge.to_torch(torch.stack([x, x]), sparse=True).requires_grad


@needs("dask")
class TestDask:
    def blocks(self, make, **options):
        import dask.array

        return dask.array.from_array(MATRIX, chunks=(3, 2)).map_blocks(make, **options)

    @EVERY_TARGET
    def test_blocks_are_joined(self, target):
        assert_honoured(self.blocks(sp.csr_matrix), target, MATRIX)

    @needs("xarray")
    def test_inside_xarray(self):
        import xarray

        assert_honoured(xarray.DataArray(self.blocks(sp.csr_array)), "numpy", MATRIX)

    def test_the_format_of_the_blocks_is_kept(self):
        for format in ("csr", "csc", "coo"):
            assert bridge.to_numpy(self.blocks(getattr(sp, f"{format}_array")), sparse=True).format == format

    def test_without_the_option_it_is_refused(self):
        x = self.blocks(sp.csr_matrix)
        with pytest.raises(bridge.UnsupportedArrayError, match=r"sparse=True .* sparse=False"):
            bridge.to_numpy(x)
        assert bridge.to_numpy(x, unsupported="keep") is x

    def test_blocks_that_are_said_to_be_dense(self):
        x = self.blocks(sp.csr_matrix, meta=MATRIX[:0, :0])
        with pytest.raises(bridge.UnsupportedArrayError, match=r"compute\(\)"):
            bridge.to_numpy(x, sparse=True)

    def test_a_damaged_block_is_refused(self):
        def spoil(block):
            return sp.csr_matrix(([1.0], [7], [0] + [1] * len(block)), block.shape)

        with pytest.raises(bridge.UnsupportedArrayError, match="valid indices"):
            bridge.to_numpy(self.blocks(spoil, meta=sp.csr_matrix((0, 0))), sparse=False)

    @needs("sparse")
    def test_blocks_of_pydata(self):
        import sparse

        assert_honoured(self.blocks(sparse.COO.from_numpy), "numpy", MATRIX)


@needs("sparse")
class TestPydata:
    def test_values_are_shared(self):
        import sparse

        x = sparse.COO.from_numpy(MATRIX)
        assert address(bridge.to_numpy(x, sparse=True).data) == address(x.data)
        with pytest.raises(bridge.UnsupportedArrayError, match=r"sparse=True .* sparse=False"):
            bridge.to_numpy(x)

    def test_a_fill_value_that_is_not_zero(self):
        import sparse

        x = sparse.COO.from_numpy(MATRIX + 1, fill_value=1)
        with pytest.raises(bridge.UnsupportedArrayError, match="sparse=False"):
            bridge.to_numpy(x, sparse=True)
        assert np.array_equal(bridge.to_numpy(x, sparse=False), MATRIX + 1)
        assert np.array_equal(bridge.to_numpy([x, x], sparse=False), [MATRIX + 1] * 2)


@needs("torch", "astropy")
@pytest.mark.parametrize("sparse", [True, False])
def test_the_dense_items_of_a_list_lose_no_meaning(sparse):
    from astropy import units

    row, weight = torch.tensor([1.0, 0]).to_sparse(), torch.ones((), requires_grad=True)
    refused = {
        "gradient": [[weight, weight], (1.0, weight)],
        "unit": [[1, 2] * units.km, [1 * units.m, 2 * units.km]],
        "mask": [np.ma.array([5.0, 2], mask=[1, 0]), [np.ma.masked, 2.0]],
    }
    for words, items in refused.items():
        for item in items:
            with pytest.raises(bridge.BridgeError, match=words):
                bridge.to_torch([row, item], sparse=sparse)
    stacked = bridge.to_torch([row, np.ma.array([5.0, 2]), [weight.detach(), 3.0]], sparse=sparse)
    assert stacked.to_dense().tolist() == [[1, 0], [5, 2], [1, 3]]


@needs("torch")
def test_scipy_gets_the_index_width_that_its_constructors_give():
    for x in (torch.eye(4).to_sparse_csr(), torch.eye(4).to_sparse_csc(), torch.eye(4).to_sparse()):
        for options in ({}, {"copy": True}):
            out = bridge.to_numpy(x, sparse=True, **options)
            indices = (out.row, out.col) if out.format == "coo" else (out.indices, out.indptr)
            assert {each.dtype.name for each in indices} == {"int32"} and np.array_equal(out.toarray(), np.eye(4))
    far = torch.sparse_coo_tensor([[2**31], [0]], [1.0], (2**31 + 1, 1))
    assert bridge.to_numpy(far, sparse=True).row.tolist() == [2**31]


def test_a_scipy_matrix_in_a_tree_needs_the_option():
    matrix = sp.csr_array(MATRIX)
    with pytest.warns(RuntimeWarning, match="sparse=True or sparse=False"):
        assert bridge.convert_tree({"a": matrix}, "numpy")["a"] is matrix
    with pytest.raises(bridge.UnsupportedArrayError, match=r"convert\(source, destination, sparse=False\)"):
        bridge.copy_into(np.zeros_like(MATRIX), matrix)
    with pytest.raises(bridge.InvalidArgumentError, match=r"array at source\['b'\]"):
        bridge.copy_into({"a": np.zeros(1)}, {"a": np.ones(1), "b": matrix})


@needs("torch")
def test_a_scipy_matrix_is_an_example():
    out = bridge.convert_tree({"a": torch.tensor(MATRIX).to_sparse()}, {"a": sp.csr_array(MATRIX)}, sparse=True)["a"]
    assert sp.issparse(out) and np.array_equal(out.toarray(), MATRIX)
