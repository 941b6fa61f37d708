"""dtype by kind, literals and unsupported; describe and dtype_for; symbolic sizes."""

import collections
import warnings

import numpy as np
import pytest
from oracle import BACKENDS, among, jax, jnp, kind_of, make, mx, needs, pending, queueing_backends, read, tf, torch, x64

import tensorbridge as bridge

EVERY = pytest.mark.parametrize("target", BACKENDS)
FRAMEWORKS = pytest.mark.parametrize("target", among("torch", "jax", "tensorflow", "mxnet"))


def dtypes(tree):
    return {key: read(value).dtype.name for key, value in tree.items()}


class TestDtypeByKind:
    @EVERY
    @pytest.mark.parametrize("source", BACKENDS)
    def test_only_that_kind_is_cast(self, source, target):
        tree = {"w": make(source, np.float32([0.5])), "ids": make(source, np.int32([30523])), "m": np.array([True])}
        for _ in range(2):
            out = bridge.convert_tree(tree, target, dtype={"real floating": "float16"})
            assert dtypes(out) == {"w": "float16", "ids": "int32", "m": "bool"} and read(out["ids"]) == 30523

    def test_the_narrower_name_wins_and_none_exempts(self):
        tree = {name: np.ones(1, name) for name in ("bool", "int8", "uint8", "float16", "complex64")}
        asked = {"unsigned integer": None, "integral": "int32", "numeric": "complex128"}
        found = list(dtypes(bridge.convert_tree(tree, "numpy", dtype=asked)).values())
        assert found == ["bool", "int32", "uint8", "complex128", "complex128"]

    def test_other_kinds_are_shared(self):
        ids = np.arange(3)
        assert bridge.to_numpy(ids, dtype={"real floating": "float16"}, copy=False) is ids

    def test_a_dict_that_changes_is_read_again(self):
        asked = {}
        for name in ("float16", "float32", "float16", "float64"):
            asked["real floating"] = name
            assert [bridge.to_numpy(np.ones(1), dtype=asked).dtype.name for _ in range(3)] == [name] * 3

    def test_an_unknown_kind(self):
        with pytest.raises(bridge.InvalidArgumentError, match=r"'float' in dtype= .*'real floating'"):
            bridge.to_numpy(np.ones(1), dtype={"float": "float16"})

    @needs("torch")
    def test_a_plain_dtype_that_rounds_integers_names_the_leaf(self):
        tree = {"w": np.ones(1), "step": np.array([3]), "ids": np.array([30523])}
        advice = r"""tree\['ids'\].* rounds .*dtype=\{"real floating": "bfloat16"\}"""
        with pytest.warns(bridge.LossyConversionWarning, match=advice) as caught:
            assert bridge.convert_tree(tree, "torch", dtype="bfloat16")["ids"].item() == 30464
        assert len(caught) == 1
        with bridge.policy(lossy="raise"):
            with pytest.raises(bridge.LossyConversionError, match=advice):
                bridge.convert_tree(tree, "torch", dtype="bfloat16")
            with pytest.raises(bridge.LossyConversionError, match="batch"):
                next(iter(bridge.prefetch([tree], "torch", dtype="bfloat16")))
            assert bridge.convert_tree(tree, "torch", dtype="float32")["ids"].item() == 30523
            assert bridge.convert_tree(tree, "torch", dtype={"numeric": "bfloat16"})["ids"].item() == 30464
            assert bridge.to_torch(tree["ids"], dtype="bfloat16").item() == 30464

    @needs("jax")
    def test_advice_for_a_tree_is_by_kind(self):
        with pytest.warns(bridge.LossyConversionWarning, match=r'dtype=\{"real floating": "float32"\}'):
            bridge.convert_tree([np.ones(1)], "jax")
        with pytest.raises(bridge.LossyConversionError, match=r'dtype=\{"signed integer": "int32"\} to let it wrap'):
            bridge.convert_tree([np.array([2**40])], "jax")
        with pytest.warns(bridge.LossyConversionWarning, match='dtype="float32"'):
            bridge.to_jax(np.ones(1))


CONSTRUCTORS = {
    "numpy": np.asarray,
    "torch": lambda x: torch.as_tensor(x),
    "jax": lambda x: jnp.asarray(x),
    "tensorflow": lambda x: tf.convert_to_tensor(x),
    "mxnet": lambda x: mx.np.array(x),
}


class TestLiterals:
    @EVERY
    @pytest.mark.parametrize("wide", [False, True])
    def test_native_is_what_the_constructor_gives(self, target, wide):
        samples = [1, 0.1, [1, 2], [[1, 0.1]], (0.5,), []] + ([] if target == "mxnet" else [True, 1j, [True, False]])
        with x64(wide):
            for x in samples * 2:
                found, expected = read(bridge.convert(x, target, literals="native")), read(CONSTRUCTORS[target](x))
                assert (found.dtype, found.tolist()) == (expected.dtype, expected.tolist())

    @needs("torch")
    def test_torchs_default_dtype_is_followed(self):
        try:
            for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float32):
                torch.set_default_dtype(dtype)
                assert bridge.to_torch(0.5, literals="native").dtype == dtype
        finally:
            torch.set_default_dtype(torch.float32)

    @EVERY
    def test_an_integer_never_wraps(self, target):
        if target == "jax":
            with pytest.raises(bridge.LossyConversionError, match="jax_enable_x64"):
                bridge.convert([2**40 + 1], target, literals="native")
        else:
            assert read(bridge.convert([2**40 + 1], target, literals="native")).tolist() == [2**40 + 1]
        for literals, dtype in (("native", "uint8"), ("exact", {"integral": "int8"})):
            with pytest.raises(bridge.LossyConversionError, match="300 does not fit"):
                bridge.convert([1, 300], target, literals=literals, dtype=dtype)

    @needs("torch")
    def test_a_float_never_overflows_and_is_rounded_once(self):
        with pytest.raises(bridge.LossyConversionError, match='literals="exact"'):
            bridge.to_torch(1e300, literals="native")
        assert bridge.to_torch(1e300, literals="exact").item() == 1e300
        assert bridge.to_torch(0.1, literals="native", dtype="float64").item() == 0.1

    @needs("torch")
    def test_arrays_keep_their_dtype(self):
        for x in (np.float64(1), [np.float64(1)], [np.ones(2), np.ones(2)], np.ones(2)):
            assert bridge.to_torch(x, literals="native").dtype == torch.float64

    @EVERY
    def test_each_number_in_a_tree_is_an_array_of_its_own(self, target):
        tree = {"reward": 1.0, "again": 1.0, "steps": [7, 7], "name": "a", "none": None, "x": np.ones(2, "float32")}
        for out in [bridge.convert_tree(tree, target, literals="native") for _ in range(2)] + list(
            bridge.prefetch([tree], target, literals="native")
        ):
            assert (out["name"], out["none"]) == ("a", None) and out["steps"][0] is not out["steps"][1]
            assert out["reward"] is not out["again"] and kind_of(out["reward"]) == target
            assert (read(out["reward"]).shape, read(out["reward"]).dtype) == ((), read(CONSTRUCTORS[target](1.0)).dtype)
        assert type(bridge.convert_tree(tree, target)["reward"]) is float


class TestUnsupported:
    @FRAMEWORKS
    def test_what_cannot_be_held_comes_back(self, target):
        samples = [None, object(), {"a": 1}, [[1], []], [1, "a"], np.array([None, 1]), np.zeros(1, "M8[s]")]
        for x in [*samples, *([] if target == "tensorflow" else ["a", np.array(["a"])])] * 2:
            assert bridge.convert(x, target, unsupported="keep") is x
            tree = bridge.convert_tree([x, np.ones(1, "float32")], target, unsupported="keep")
            assert type(tree[0]) is type(x) and kind_of(tree[1]) == target
            with pytest.raises(bridge.BridgeError):
                bridge.convert(x, target)
        plan = bridge.explain(None, target, unsupported="keep")
        assert plan.shares and "keep" in plan.reasons[0]

    @needs("scipy")
    @EVERY
    def test_scipy_passes_through(self, target):
        from scipy import sparse

        for x in (sparse.csr_matrix(np.eye(2)), sparse.dok_matrix(np.eye(2))):
            assert bridge.convert(x, target, unsupported="keep", dtype="float32") is x
            assert bridge.convert_tree([x], target, unsupported="keep")[0] is x

    @needs("jax")
    def test_random_keys(self):
        state = {"key": jax.random.key(0), "w": jnp.ones(2)}
        for out in (
            bridge.convert_tree(state, "numpy", unsupported="keep"),
            bridge.fetch(state, unsupported="keep").result(),
        ):
            assert out["key"] is state["key"] and type(out["w"]) is np.ndarray
        with pytest.raises(bridge.UnsupportedDtypeError):
            bridge.fetch(state)

    @needs("jax")
    def test_masks_tracers_and_mistakes_are_still_errors(self):
        with pytest.raises(bridge.UnsupportedArrayError, match="mask"):
            bridge.to_jax(np.ma.array([1], mask=True), unsupported="keep")
        with pytest.raises(bridge.UnsupportedArrayError, match="tracer"):
            jax.jit(lambda x: bridge.to_numpy(x, unsupported="keep"))(1.0)
        with pytest.raises(bridge.UnsupportedDtypeError):
            bridge.to_jax(np.ones(1), dtype="U3", unsupported="keep")

    @needs("pyarrow")
    def test_nulls_are_still_errors(self):
        import pyarrow as pa

        with pytest.raises(bridge.UnsupportedArrayError, match="nulls"):
            bridge.to_numpy(pa.array([1, None]), unsupported="keep")

    @pytest.mark.parametrize("option", [{"literals": "native"}, {"unsupported": "keep"}, {"sparse": False}])
    def test_a_loan_has_no_use_for_them(self, option):
        with pytest.raises(bridge.InvalidArgumentError, match="borrow"), bridge.borrow(np.ones(1), "numpy", **option):
            pass


def facts(x):
    found = bridge.describe(x)
    return found.backend, found.shape, found.dtype, found.device, found.ready


class TestDescribe:
    @EVERY
    def test_a_frameworks_array(self, target):
        assert facts(make(target, np.ones((2, 3), "float32"))) == (target, (2, 3), np.float32, "cpu", True)

    @pytest.mark.parametrize("backend", queueing_backends())
    def test_it_does_not_wait(self, backend):
        bridge.wait(pending(backend))
        x = pending(backend)
        assert bridge.describe(x).ready is False and not bridge.is_ready(x)
        assert bridge.describe(bridge.wait(x)).ready

    def test_literals(self):
        assert facts([[1.0], [2.0]]) == ("python", (2, 1), np.float64, "cpu", True)
        with pytest.raises(bridge.UnsupportedArrayError):
            bridge.describe(None)

    @needs("torch", "jax", "tensorflow")
    def test_what_has_no_dense_memory(self):
        assert facts(torch.eye(3).to_sparse()) == ("torch", (3, 3), np.float32, "cpu", True)
        assert facts(torch.empty(2, device="meta"))[1:4] == ((2,), np.float32, None)
        assert facts(tf.ragged.constant([[1], []]))[1:3] == ((2, None), np.int32)
        assert bridge.describe(jax.random.key(0)).dtype is None
        seen = []
        jax.jit(lambda x: seen.append(facts(x)))(jnp.ones(2))
        tf.function(lambda x: seen.append(facts(x))).get_concrete_function(tf.TensorSpec([None, 2]))
        assert [each[1:4] for each in seen] == [((2,), np.float32, None), ((None, 2), np.float32, None)]

    @needs("dask", "xarray", "pandas", "pyarrow", "polars", "scipy")
    def test_tables_and_lazy_arrays(self):
        import dask
        import dask.array as da
        import pandas as pd
        import polars as pl
        import pyarrow as pa
        import xarray as xr
        from scipy import sparse

        lazy = da.from_delayed(dask.delayed(pytest.fail)("it was computed"), (4, 2), "float32")
        assert facts(lazy) == ("dask", (4, 2), np.float32, "cpu", False)
        assert facts(xr.DataArray(lazy)) == ("xarray", (4, 2), np.float32, "cpu", False)
        assert facts(sparse.csr_array((4, 2))) == ("scipy", (4, 2), np.float64, "cpu", True)
        columns = {"a": [1, 2, 3], "b": [0.5, 1, 2]}
        rows = pa.array([[1.0, 2.0]] * 3, pa.list_(pa.float32(), 2))
        series = (pd.Series([1], dtype="Int32"), pd.Index([1]), pl.Series([1]), rows, pa.chunked_array([rows]))
        for x in (pd.DataFrame(columns), pl.DataFrame(columns), pa.table(columns), *series):
            assert facts(x)[1:3] == (bridge.to_numpy(x).shape, bridge.to_numpy(x).dtype)


class TestDtypeFor:
    @EVERY
    @pytest.mark.parametrize("source", BACKENDS)
    def test_it_is_the_dtype_of_the_targets_arrays(self, source, target):
        example = make(target, np.ones(1, "float16"))
        for to in (target, example):
            found = bridge.dtype_for(make(source, np.ones(1, "float16")).dtype, to)
            assert found == example.dtype and (target == "mxnet" or type(found) is type(example.dtype))

    @needs("jax")
    def test_one_that_the_target_lacks(self):
        with pytest.raises(bridge.UnsupportedDtypeError, match="jax_enable_x64"):
            bridge.dtype_for("float64", "jax")
        with x64():
            assert bridge.dtype_for(float, jnp) == np.float64


@needs("torch")
@pytest.mark.once
class TestSymbolicSizes:
    @pytest.mark.parametrize("strict", [False, True])
    def test_they_stay_symbolic_under_export(self, strict):
        class Model(torch.nn.Module):
            def forward(self, x):
                size, shape = bridge.to_torch(x.shape[0]), bridge.to_torch([x.shape[0], 3], dtype={"integral": "int32"})
                return size, shape, bridge.to_torch([x, x])

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            rows = ({0: torch.export.Dim("rows")},)
            program = torch.export.export(Model(), (torch.ones(4),), dynamic_shapes=rows, strict=strict)
        size, shape, stacked = program.module()(torch.ones(9))
        assert (size.item(), size.dtype, shape.tolist(), shape.dtype) == (9, torch.int64, [9, 3], torch.int32)
        assert stacked.shape == (2, 9)

    @needs("jax")
    def test_and_under_jax_export(self):
        from jax import export

        rows = jax.ShapeDtypeStruct(export.symbolic_shape("rows"), np.float32)
        program = export.export(jax.jit(lambda x: (bridge.to_jax(x.shape[0]), bridge.to_jax([x.shape[0], 3]))))(rows)
        assert [each.tolist() for each in program.call(jnp.ones(9))] == [9, [9, 3]]
        with pytest.raises(bridge.UnsupportedArrayError, match="tracer"):
            export.export(jax.jit(lambda x: bridge.to_numpy(x.shape[0])))(rows)


@pytest.mark.parametrize("target", BACKENDS)
def test_other_sequences_convert_as_lists_do(target):
    kinds = [collections.deque, collections.UserList, *([tf.TensorShape] if "tensorflow" in BACKENDS else [])]
    for kind in kinds:
        for options in ({}, {"literals": "native"}, {"dtype": "float32"}):
            expected = bridge.convert([2, 3], target, **options)
            bridge.testing.assert_equal(bridge.convert(kind([2, 3]), target, **options), expected)
    assert read(bridge.convert(collections.deque([make(target, np.float32([1]))] * 2), target)).tolist() == [[1], [1]]
    with pytest.raises(bridge.UnsupportedArrayError, match="ragged"):
        bridge.convert(collections.deque([[1], [2, 3]]), target)
