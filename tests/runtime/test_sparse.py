"""Sparse arrays, made and read with each framework's own calls."""

import warnings

import numpy as np
import pytest
from oracle import address, among, forget, jax, jnp, kind_of, needs, read, tf, torch, x64

import tensorbridge as bridge

pytestmark = [needs("scipy", "jax"), pytest.mark.filterwarnings("ignore:Sparse (CS|BS|inv)")]
HOLDERS = among("numpy", "torch", "jax", "tensorflow")
SOURCES = [
    (name, format) for name in HOLDERS for format in ("coo", "csr", "csc") if name != "tensorflow" or format == "coo"
]
EVERY_SOURCE = pytest.mark.parametrize(("source", "format"), SOURCES)
EVERY_TARGET = pytest.mark.parametrize("target", HOLDERS)


@pytest.fixture(autouse=True)
def _modules():
    global sp, jsp
    import scipy.sparse as sp
    from jax.experimental import sparse as jsp


def build(source, format, rows, columns, values, shape, width="int32"):
    """With the entries exactly as given, within each row or column."""
    rows, columns, values = np.array(rows, width), np.array(columns, width), np.array(values)
    if format == "coo":
        both = np.stack([rows, columns])
        if source == "numpy":
            return sp.coo_array((values, (rows, columns)), shape=shape)
        if source == "torch":
            return torch.sparse_coo_tensor(both, torch.tensor(values), shape)
        if source == "jax":
            return jax.block_until_ready(jsp.BCOO((jnp.array(values), jnp.array(both.T)), shape=shape))
        return tf.SparseTensor(both.T.astype("int64"), values, shape)
    major, minor, length = (rows, columns, shape[0]) if format == "csr" else (columns, rows, shape[1])
    order = np.argsort(major, kind="stable")
    parts = values[order], minor[order], np.searchsorted(major[order], np.arange(length + 1)).astype(width)
    if source == "numpy":
        return getattr(sp, f"{format}_array")(parts, shape=shape)
    if source == "torch":
        return getattr(torch, f"sparse_{format}_tensor")(*map(torch.tensor, parts[::-1]), shape)
    return jax.block_until_ready((jsp.BCSR if format == "csr" else jsp.CSC)(tuple(map(jnp.array, parts)), shape=shape))


def dense(x):
    if kind_of(x) == "tensorflow":
        return read(tf.sparse.to_dense(x))  # which checks the order, and refuses duplicates
    if kind_of(x) == "torch" and not x.is_sparse:
        parts = (x.crow_indices(), x.col_indices()) if format_of(x) == "csr" else (x.ccol_indices(), x.row_indices())
        torch.sparse_compressed_tensor(*parts, x.values(), x.shape, layout=x.layout, check_invariants=True)
    return read(x.to_dense() if kind_of(x) == "torch" else x.todense())


def values_of(x):
    if kind_of(x) == "torch":
        return x._values() if x.is_sparse else x.values()
    return x.values if kind_of(x) == "tensorflow" else x.data


def format_of(x):
    name = str(x.layout) if kind_of(x) == "torch" else type(x).__name__.lower()
    return next((format for format in ("csr", "csc") if format in name), "coo")


def tidy(source, format):
    return build(source, format, [0, 0, 2], [1, 3, 0], np.float32([1, 0, 3]), (3, 4))


TIDY = np.float32([[0, 1, 0, 0], [0, 0, 0, 0], [3, 0, 0, 0]])


@EVERY_SOURCE
@EVERY_TARGET
def test_the_format_the_values_and_explicit_zeros_arrive(source, format, target):
    x = tidy(source, format)
    for options in ({}, {}, {"copy": True}, {"dtype": "int32"}, {"dtype": {"real floating": "complex64"}}):
        plan, out = bridge.explain(x, target, sparse=True, **options), bridge.convert(x, target, sparse=True, **options)
        assert kind_of(out) == ("scipy" if target == "numpy" else target) and len(read(values_of(out))) == 3
        assert format_of(out) == ("coo" if target == "tensorflow" else format) and np.array_equal(dense(out), TIDY)
        assert (read(values_of(out)).dtype == np.float32) == ("dtype" not in options)
        shared = address(values_of(out)) == address(values_of(x))
        assert (shared or not plan.shares) and not (shared and options)
        assert (out is x) == (source == target and not options)
    if bridge.explain(x, target, sparse=True).shares:
        assert address(values_of(bridge.convert(x, target, sparse=True, copy=False))) == address(values_of(x))


@EVERY_SOURCE
@EVERY_TARGET
def test_duplicate_and_unsorted_indices(source, format, target):
    random = np.random.default_rng(0)
    for count in (0, 1, 12, 12, 12):
        rows, columns, values = (
            random.integers(0, 3, count),
            random.integers(0, 4, count),
            random.integers(-2, 9, count),
        )
        expected = np.zeros((3, 4), "float32")
        np.add.at(expected, (rows, columns), values)
        x = build(source, format, rows, columns, values.astype("float32"), (3, 4))
        before = read(values_of(x)).copy()
        made_dense = bridge.convert(x, target, sparse=False)
        assert kind_of(made_dense) == target and np.array_equal(read(made_dense), expected)
        if source != target:
            assert np.array_equal(dense(bridge.convert(x, target, sparse=True)), expected)
        assert np.array_equal(read(values_of(x)), before)


@EVERY_SOURCE
@EVERY_TARGET
def test_duplicates_are_summed_before_a_cast(source, format, target):
    x = build(source, format, [0, 0], [0, 0], np.float32([0.6, 0.6]), (1, 1))
    assert dense(bridge.convert(x, target, sparse=True, dtype="int32", sync="allow")).item() == 1
    assert read(bridge.convert(x, target, sparse=False, dtype="int32", sync="allow")).item() == 1


@pytest.mark.parametrize("format", ["BCOO", "BCSR", "COO", "CSR", "CSC"])
def test_duplicates_are_summed_before_a_cast_under_jit(format):
    zeros, values = jnp.zeros(2, "int32"), jnp.float32([0.6, 0.6])
    indices = {"BCOO": [jnp.zeros((2, 2), "int32")], "COO": [zeros, zeros]}.get(format, [zeros, jnp.int32([0, 2, 2])])
    x = getattr(jsp, format)((values, *indices), shape=(2, 2))
    out = jax.jit(lambda x: bridge.to_jax(x, sparse=True, dtype="int32"))(x)
    assert type(out) is type(x) and dense(out).tolist() == [[1, 0], [0, 0]]


@needs("tensorflow")
def test_summing_keeps_tensorflows_trace_and_gradient():
    def cast(values, dtype):
        return bridge.to_tensorflow(tf.SparseTensor([[1], [1]], values, [2]), sparse=True, dtype=dtype)

    values = tf.constant([0.6, 0.6])
    assert dense(tf.function(cast)(values, "int32")).tolist() == [0, 1]
    with tf.GradientTape() as tape:
        tape.watch(values)
        total = tf.reduce_sum(cast(values, "float64").values)
    assert read(tape.gradient(total, values)).tolist() == [1, 1]


@needs("tensorflow")
def test_text_is_not_summed():
    x = tf.SparseTensor([[1], [1]], ["a", "b"], [2])
    for target in ("numpy", "tensorflow"):
        with pytest.raises(bridge.UnsupportedArrayError, match="not numbers"):
            bridge.convert(x, target, sparse=False)
    assert bridge.to_numpy(tf.SparseTensor([[1]], ["a"], [2]), sparse=False).tolist() == [b"", b"a"]


@needs("torch")
@pytest.mark.parametrize("options", [{}, {"writable": False}])
@pytest.mark.parametrize("format", ["coo", "csr", "csc"])
def test_indices_that_can_change_are_copied_and_values_shared(format, options):
    for source, target in (("numpy", "torch"), ("torch", "numpy")):
        x = tidy(source, format)
        out = bridge.convert(x, target, sparse=True, **options)
        matrix = x if source == "numpy" else out
        assert address(values_of(out)) == address(values_of(x))
        if not (options and source == "torch"):  # that result is read-only
            for indices in (matrix.row, matrix.col) if format == "coo" else (matrix.indptr, matrix.indices):
                indices[:] = 1
        assert np.array_equal(dense(out if source == "numpy" else x), TIDY)


@needs("torch")
def test_the_plan_says_when_indices_are_copied():
    x = tidy("numpy", "csr")
    plan = bridge.explain(x, "torch", sparse=True)
    assert not plan.shares and plan.copies == 1
    assert plan.reasons == ("for its indices, they could change in place, and then point outside the other array",)
    assert bridge.explain(x, "torch", sparse=True, donate=True).shares
    assert address(bridge.to_torch(x, sparse=True, donate=True).col_indices()) == address(x.indices)
    frozen = tidy("jax", "csr")
    assert address(bridge.to_numpy(frozen, sparse=True).indices) == address(frozen.indices)


@needs("torch")
def test_a_result_stays_valid_when_its_source_drops_zeros():
    x = tidy("numpy", "csr")
    out = bridge.to_torch(x, sparse=True)
    x.eliminate_zeros()
    assert out.crow_indices().tolist() == [0, 2, 2, 3] and out.col_indices().tolist() == [1, 3, 0]


@needs("torch")
@EVERY_TARGET
def test_valid_but_unusual_arrays(target):
    one_for_all = jsp.BCOO((jnp.float32([[1], [2], [3]]), jnp.int32([[[1]]])), shape=(3, 2))
    samples = [
        (one_for_all, [[0, 1], [0, 2], [0, 3]]),
        (jsp.BCOO((jnp.array([True, True]), jnp.int32([[1], [1]])), shape=(2,)), [False, True]),
        (jsp.BCOO((jnp.ones(2), jnp.uint8([[255], [0]])), shape=(300,)), np.isin(range(300), [0, 255])),
        (torch.sparse_coo_tensor([[1]], torch.tensor([7], dtype=torch.uint16), (2,)), [0, 7]),
        (torch.zeros(0, 3).to_sparse_csr(), np.zeros((0, 3))),
        (torch.zeros(2, 0).to_sparse(1), np.zeros((2, 0))),
        (torch.tensor(2.0).to_sparse(), 2),
    ]
    for x, expected in jax.block_until_ready(samples):
        with bridge.policy(sync="allow"):
            assert np.array_equal(read(bridge.convert(x, target, sparse=False)), expected)
            if target != "numpy" or len(x.shape):
                out = bridge.convert(x, target, sparse=True, copy=True)
                assert np.array_equal(bridge.to_numpy(out, sparse=False), expected)


@needs("torch")
def test_within_a_framework_blocks_and_batches_are_kept():
    blocks = torch.eye(4).to_sparse_bsc((2, 2))
    out = bridge.to_torch(blocks, sparse=True, dtype="float64")
    assert out.layout == blocks.layout and torch.equal(out.to_dense(), torch.eye(4, dtype=torch.float64))
    batched = jax.block_until_ready(jsp.BCOO.fromdense(TIDY, n_batch=1))
    assert bridge.to_jax(batched, sparse=True, copy=True).n_batch == 1


@needs("torch")
def test_values_that_autograd_needs_are_protected_before_they_are_summed():
    x = torch.sparse_coo_tensor([[1, 0], [0, 0]], torch.ones(2, requires_grad=True), (2, 1))
    assert not bridge.to_numpy(x, sparse=True).data.flags.writeable


@pytest.mark.parametrize("parts", [{"indices": np.float32([1, 3, 0])}, {"indices": [1, 3, 0]}, {"data": [1, 0, 3]}])
def test_parts_of_the_wrong_type_are_refused(parts):
    x = tidy("numpy", "csr")
    vars(x).update(parts)
    for sparse in (True, False):
        with pytest.raises(bridge.UnsupportedArrayError, match="not an array"):
            bridge.to_jax(x, sparse=sparse)


@needs("torch")
def test_explain_refuses_what_convert_would():
    x = torch.sparse_coo_tensor([[9]], [1.0], (2,))
    for sparse in (True, False):
        with pytest.raises(bridge.UnsupportedArrayError, match="valid indices"):
            bridge.explain(x, "jax", sparse=sparse)


@needs("torch")
@pytest.mark.parametrize("width", ["int32", "int64"])
def test_every_part_is_shared_between_scipy_and_torch(width):
    x = build("numpy", "csr", [0, 1], [1, 0], [1.0, 2.0], (2, 2), width)
    there = bridge.to_torch(x, sparse=True, copy=False)
    back = bridge.to_numpy(there, sparse=True, copy=False)
    own = [address(part) for part in (x.data, x.indices, x.indptr)]
    assert [address(part) for part in (there.values(), there.col_indices(), there.crow_indices())] == own
    assert [address(part) for part in (back.data, back.indices, back.indptr)] == own
    coo = there.to_sparse_coo()
    assert address(bridge.to_numpy(coo, sparse=True, copy=False).data) == address(coo._values())


@needs("torch")
def test_ownership_covers_the_parts():
    x = tidy("numpy", "csr")
    frozen = bridge.to_jax(x, sparse=True)
    x.data[:], x.indices[:] = 9, 0
    assert np.array_equal(dense(frozen), TIDY)
    assert not bridge.to_numpy(frozen, sparse=True).data.flags.writeable
    assert address(bridge.to_torch(frozen, sparse=True).values()) != address(frozen.data)
    plan = bridge.explain(frozen, "torch", sparse=True)
    assert not plan.shares and any("its indices" in reason for reason in plan.reasons) and "jax -> torch" in str(plan)


@needs("torch")
def test_copy_false_says_which_part_is_in_the_way():
    unsorted = build("numpy", "csr", [0, 0], [1, 0], [1.0, 2.0], (1, 2))
    for x, options, cause in (
        (unsorted, {"sparse": True}, "sorted"),
        (tidy("numpy", "coo"), {"sparse": True}, "lays its indices out"),
        (tidy("numpy", "csr"), {"sparse": True, "dtype": "float64"}, "in the values"),
        (tidy("numpy", "csr"), {"sparse": False}, "dense"),
    ):
        for call in (bridge.convert, bridge.explain):
            with pytest.raises(bridge.CopyRequiredError, match=cause):
                call(x, "torch", copy=False, **options)


@EVERY_TARGET
def test_a_huge_shape_costs_only_its_entries(target):
    x = build("numpy", "coo", [2**40, 5], [7, 2**21], np.float32([1, 2]), (2**41, 2**21 + 1), "int64")
    with x64():
        back = bridge.to_numpy(bridge.convert(x, target, sparse=True), sparse=True)
    assert sorted(zip(back.row.tolist(), back.col.tolist(), back.data.tolist(), strict=True)) == [
        (5, 2**21, 2),
        (2**40, 7, 1),
    ]
    with pytest.raises(bridge.UnsupportedArrayError, match=r"would take .*TiB.*sparse=True"):
        bridge.convert(x, target, sparse=False)
    with pytest.raises(bridge.LossyConversionError, match=r"32 bits.*jax_enable_x64"):
        bridge.to_jax(x, sparse=True)


@EVERY_SOURCE
def test_the_refusal_names_the_option(source, format):
    with pytest.raises(bridge.UnsupportedArrayError, match=r"sparse=True .* sparse=False"):
        bridge.convert(tidy(source, format), "jax" if source != "jax" else "numpy")


@EVERY_TARGET
def test_dense_arrays_stay_dense_and_trees_work(target):
    x = sp.dok_array(TIDY)
    for sparse in (True, False):
        tree = {"a": x, "again": x, "b": TIDY, "c": None}
        for out in (bridge.convert_tree(tree, target, sparse=sparse), *bridge.prefetch([tree], target, sparse=sparse)):
            assert np.array_equal((dense if sparse else read)(out["a"]), TIDY) and out["a"] is out["again"]
            assert kind_of(out["b"]) == target and np.array_equal(read(out["b"]), TIDY) and out["c"] is None


@needs("torch", "tensorflow")
@EVERY_TARGET
def test_other_formats_padding_and_dense_axes(target):
    square = np.float32([[1, 0], [0, 2]])
    samples = [(getattr(sp, f"{name}_matrix")(square), square) for name in ("bsr", "dia", "lil")]
    samples += [
        (torch.tensor(square).to_sparse_bsr((1, 2)), square),
        (torch.tensor(square).to_sparse(1), square),
        (jsp.BCOO.fromdense(square, nse=5), square),
        (jsp.BCSR.fromdense(square, nse=5), square),
        (jsp.BCOO.fromdense(square, n_batch=1), square),
        (jsp.BCOO.fromdense(square, n_dense=1), square),
        (jsp.COO.fromdense(square, nse=4), square),
        (jsp.CSR.fromdense(square, nse=4), square),
        (tf.IndexedSlices(tf.constant(square), tf.constant([1, 1]), tf.constant([2, 2])), [[0, 0], [1, 2]]),
    ]
    for x, expected in jax.block_until_ready(samples):
        with bridge.policy(sync="allow"):
            assert np.array_equal(read(bridge.convert(x, target, sparse=False)), expected)
            out = bridge.convert(x, target, sparse=True)
            assert out is x or np.array_equal(dense(out), expected)
            copied = bridge.convert(x, target, sparse=True, copy=True)
            assert np.array_equal(bridge.to_numpy(copied, sparse=False), expected)


@needs("torch")
def test_damaged_indices_are_refused_before_a_framework_follows_them():
    def csr(pointers, indices):
        return torch.sparse_csr_tensor(torch.tensor(pointers), torch.tensor(indices), torch.ones(2), (2, 2))

    coo = torch.sparse_coo_tensor([[0], [10**9]], [1.0], (2, 2))
    for x in (csr([0, 1, 2], [0, 10**9]), csr([0, 1, 2], [0, -1]), csr([0, 9, 2], [0, 1]), csr([0, 1, 9], [0, 1]), coo):
        for sparse in (True, False):
            with pytest.raises(bridge.UnsupportedArrayError, match="valid indices"):
                bridge.to_numpy(x, sparse=sparse)


@needs("torch")
def test_within_a_framework_gradients_and_classes_are_kept():
    for sparse in (True, False):
        values = torch.ones(2, requires_grad=True)
        out = bridge.to_torch(torch.sparse_coo_tensor([[1, 1]], values, (2,)), sparse=sparse, dtype="float64")
        out.to_dense().sum().backward()
        assert values.grad.tolist() == [1, 1] and out.is_sparse == sparse
    x = tidy("jax", "coo")
    assert np.array_equal(jax.jit(lambda x: bridge.to_jax(x, sparse=False))(x), TIDY)
    assert jax.jit(lambda x: bridge.to_jax(x, sparse=True, dtype="int32"))(x).dtype == np.int32
    assert type(bridge.to_numpy(sp.csr_matrix(TIDY), sparse=True, copy=True)) is sp.csr_matrix


def test_values_obey_the_dtype_rules():
    with pytest.warns(bridge.LossyConversionWarning, match="narrows float64"):
        bridge.to_jax(sp.csr_array(np.eye(2)), sparse=True)
    halves = jax.block_until_ready(jsp.BCOO.fromdense(jnp.eye(2, dtype="bfloat16")))
    with pytest.raises(bridge.UnsupportedDtypeError, match=r"cannot hold dtype bfloat16.*float32"):
        bridge.to_numpy(halves, sparse=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert np.array_equal(dense(bridge.to_numpy(halves, sparse=True, dtype="float32")), np.eye(2))


@needs("array_api_strict")
def test_a_target_with_no_sparse_type():
    import array_api_strict as xp

    x = tidy("numpy", "csr")
    with pytest.raises(bridge.UnsupportedArrayError, match="sparse=False"):
        bridge.convert(x, xp, sparse=True)
    assert bridge.convert(x, xp, sparse=True, unsupported="keep") is x
    assert np.array_equal(np.from_dlpack(bridge.convert(x, xp, sparse=False)), TIDY)


@needs("scipy", "torch")
@pytest.mark.parametrize("seed", range(20))
def test_a_cached_decision_gives_what_a_first_call_does(seed):
    from scipy import sparse

    draw = np.random.default_rng(seed)
    options = [{}, {"copy": False}, {"copy": True}, {"dtype": "float32"}, {"unsupported": "keep"}][seed % 5]

    def matrix():
        x = sparse.random_array((4, 5), density=0.5, format=draw.choice(["csr", "csc"]), rng=draw)
        x = x.astype(draw.choice(["f4", "f8"]))
        x.indices, x.indptr = (each.astype(draw.choice(["i4", "i8"])) for each in (x.indices, x.indptr))
        x.indices[0] = draw.choice([x.indices[0]] * 4 + [3, 99, -1])
        return x

    def outcome(x):
        try:
            y = bridge.to_torch(x, sparse=True, **options)
        except bridge.BridgeError as error:
            return str(error)
        return repr(y), y.values().data_ptr() == x.data.ctypes.data, bridge.to_numpy(y, sparse=True).indices.dtype

    matrices = [matrix() for _ in range(20)]
    assert [outcome(x) for x in matrices] == [forget() or outcome(x) for x in matrices]
