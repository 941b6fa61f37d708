"""What people really hold, from the real libraries: nothing in it changes or is dropped without a word."""

import datetime
import importlib

import numpy as np
import pytest
from oracle import BACKENDS, among, assert_same, dtype_named, jax, jnp, make, needs, read, run_python, tf, torch

import tensorbridge as bridge

LIBRARIES = needs("astropy", "dask", "h5py", "netCDF4", "pandas", "PIL", "pint", "polars", "pyarrow", "scipy", "xarray")
BIG = 2**53 + 1


class Library:
    def __init__(self, name):
        self.name = name

    def __getattr__(self, attribute):
        if attribute.startswith(("_", "pytest")):
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self.name), attribute)


pd, pa, pl, xr, da, pint = map(Library, ("pandas", "pyarrow", "polars", "xarray", "dask.array", "pint"))
units, tables, masked, nddata = (Library(f"astropy.{name}") for name in ("units", "table", "utils.masked", "nddata"))


def each(**makers):
    return pytest.mark.parametrize("make_input", makers.values(), ids=makers)


def subclass_of(x):
    return type("Mine", (type(x),), {})(x)


@LIBRARIES
@each(
    numpy=lambda mask: np.ma.array([1, -999], mask=mask),
    dask=lambda mask: da.from_array(np.ma.array([1, -999], mask=mask), chunks=1),
    astropy_masked=lambda mask: masked.Masked(np.array([1, -999]), mask=mask),
    astropy_column=lambda mask: tables.MaskedColumn([1, -999], mask=mask),
    astropy_nddata=lambda mask: nddata.NDDataArray(np.array([1, -999]), mask=np.array(mask)),
    in_a_list=lambda mask: [np.ma.array([1], mask=mask[:1]), np.ma.array([-999], mask=mask[1:])],
)
def test_a_mask_is_refused_unless_it_hides_nothing(make_input):
    for target in BACKENDS:
        assert read(bridge.convert(make_input([False, False]), target, copy=True)).ravel().tolist() == [1, -999]
        x = make_input([False, True])
        if target == "numpy" and isinstance(x, np.ndarray):
            assert bridge.convert(x, target, copy=True).mask.tolist() == [False, True]
            continue
        with pytest.raises(bridge.UnsupportedArrayError, match="mask would be lost"):
            bridge.convert(x, target, copy=True)


@LIBRARIES
def test_masks_in_tables_and_files(tmp_path):
    with pytest.raises(bridge.UnsupportedArrayError, match="mask would be lost"):
        bridge.to_numpy(tables.Table({"a": tables.MaskedColumn([1, 2], mask=[0, 1])}))
    with Library("netCDF4").Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("n", 2)
        variable = file.createVariable("v", "i4", "n", fill_value=-999)
        variable.units, variable[0] = "m", 1
        with pytest.raises(bridge.UnsupportedArrayError, match="mask would be lost"):
            bridge.to_torch(variable)
        variable[1] = 2
        assert bridge.to_torch(variable).tolist() == bridge.to_torch(variable[:]).tolist() == [1, 2]
    with Library("h5py").File(tmp_path / "a.h5", "w") as file:
        assert bridge.to_torch(file.create_dataset("v", data=np.array([1, 2], ">i4"))).tolist() == [1, 2]
    assert bridge.to_torch(xr.DataArray([1, 2], {"mask": ("n", [True, True])}, "n")).tolist() == [1, 2]


def dictionary(values):
    return pa.DictionaryArray.from_arrays([0, 1], values)


def rows(values):
    return pa.array([values], pa.list_(pa.int64(), 2))


@LIBRARIES
@each(
    dictionary=dictionary,
    chunked_dictionary=lambda values: pa.chunked_array([dictionary(values)]),
    table_of_dictionary=lambda values: pa.table({"a": dictionary(values)}),
    fixed_size_list=rows,
    list=lambda values: pa.array([values]),
    struct=lambda values: pa.array([{"a": value} for value in values]),
    tensor=lambda values: pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.int64(), [2]), rows(values)),
    pandas_of_arrow=lambda values: pd.Series(pd.arrays.ArrowExtensionArray(rows(values))),
    pandas_subclass=lambda values: subclass_of(pd.Series(values, dtype="Int64")),
    frame_subclass=lambda values: subclass_of(pd.DataFrame({"a": pd.array(values, "Int64")})),
    polars_array=lambda values: pl.Series([values], dtype=pl.Array(pl.Int64, 2)),
    polars_list=lambda values: pl.Series([values, []]),
    polars_struct=lambda values: pl.Series([{"a": value} for value in values]),
    polars_subclass=lambda values: subclass_of(pl.DataFrame({"a": values})),
)
def test_a_null_is_refused_at_any_depth(make_input):
    assert str(BIG) in repr(bridge.to_numpy(make_input([BIG, 2])).tolist())
    with pytest.raises(bridge.UnsupportedArrayError, match="nulls"):
        bridge.to_numpy(make_input([BIG, None]))


@LIBRARIES
def test_a_null_that_is_not_used_is_no_obstacle():
    assert bridge.to_torch(pa.array([[None, 1], [2, 3]], pa.list_(pa.int64(), 2))[1:]).tolist() == [[2, 3]]


@LIBRARIES
@pytest.mark.parametrize(
    "other", [datetime.datetime(2020, 1, 1), datetime.timedelta(1), datetime.date(2020, 1, 1), BIG]
)
@each(arrow=lambda c: pa.table(c), polars=lambda c: pl.DataFrame(c), subclass=lambda c: subclass_of(pl.DataFrame(c)))
def test_columns_do_not_change_to_share_a_dtype(make_input, other):
    with pytest.raises(bridge.BridgeError):
        bridge.to_torch(make_input({"a": [other], "b": [0.5]}))
    assert bridge.to_torch(make_input({"a": [True], "b": [0.5], "c": [2]})).tolist() == [[1, 0.5, 2]]


@LIBRARIES
def test_frames_that_pandas_would_give_as_objects():
    dummies = pd.get_dummies(pd.DataFrame({"x": np.float32([0.5, 1.5]), "kind": ["a", "b"]}))
    assert_same(bridge.to_torch(dummies), np.float32([[0.5, 1, 0], [1.5, 0, 1]]))
    nullable = pd.DataFrame({"a": pd.array([BIG, 2], "Int64"), "b": pd.array([3, 4], "Int8")})
    assert_same(bridge.to_torch(nullable), np.int64([[BIG, 3], [2, 4]]))
    with pytest.raises(bridge.LossyConversionError, match=str(BIG)):
        bridge.to_torch(nullable.assign(c=0.5))
    assert bridge.to_numpy(nullable.assign(c="text")).dtype == object


@LIBRARIES
def test_an_arrow_column_of_embeddings_is_a_matrix():
    values = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
    lists = pa.FixedSizeListArray.from_arrays(values.ravel(), 6)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(values)
    permuted = pa.FixedShapeTensorArray.from_numpy_ndarray(values.transpose(0, 2, 1))
    nested = pa.FixedSizeListArray.from_arrays(pa.FixedSizeListArray.from_arrays(values.ravel(), 3), 2)
    cases = [(lists, values.reshape(4, 6)), (tensors, values), (nested, values), (permuted, values.transpose(0, 2, 1))]
    for column, expected in cases:
        for shared in (column[1:], pa.chunked_array([column[1:]])):
            assert_same(view := bridge.to_numpy(shared, copy=False), expected[1:])
            assert np.shares_memory(view, values) and not view.flags.writeable
        assert_same(bridge.to_torch(pa.chunked_array([column[:1], column[1:]])), expected)
        assert bridge.to_torch(pa.chunked_array([], column.type)).shape == (0, *expected.shape[1:])


@LIBRARIES
@each(
    astropy=lambda: [45] * units.deg,
    astropy_percent=lambda: [45] * units.percent,
    astropy_column=lambda: tables.Column([45.0], unit="deg"),
    pint=lambda: pint.Quantity(np.array([45.0]), "deg"),
    pint_of_jax=lambda: pint.Quantity(jnp.array([45.0]), "deg"),
    xarray_of_pint=lambda: xr.DataArray(pint.Quantity(np.array([45.0]), "deg")),
    in_a_list=lambda: [45 * units.deg],
)
@pytest.mark.filterwarnings("error:The unit of the quantity is stripped")
def test_a_unit_is_dropped_under_the_lossy_policy(make_input):
    for target in BACKENDS:
        if target == "numpy" and isinstance(make_input(), np.ndarray):
            with bridge.policy(lossy="raise"):
                assert bridge.convert(make_input(), target, dtype="float32", copy=True).unit == make_input().unit
            continue
        with pytest.warns(bridge.LossyConversionWarning, match="unit of this"):
            assert read(bridge.convert(make_input(), target, dtype="float32", copy=True, sync="allow")).tolist() == [45]
        with bridge.policy(lossy="raise"), pytest.raises(bridge.LossyConversionError, match="unit of this"):
            bridge.convert(make_input(), target, dtype="float32", copy=True)


@LIBRARIES
def test_what_has_no_unit_or_keeps_it_is_not_warned_of():
    for x in (
        [1] * units.one,
        pint.Quantity(np.ones(1)),
        tables.Column([1.0]),
        xr.DataArray([1], attrs={"units": "m"}),
    ):
        assert bridge.to_torch(x).tolist() == [1]
    angle = [45] * units.deg
    assert bridge.to_numpy(angle) is angle and bridge.to_numpy(angle, dtype="float64") is angle
    assert bridge.to_numpy(pd.to_datetime(["2020"])).dtype.kind == "M"
    with pytest.warns(bridge.LossyConversionWarning, match=r"x\.magnitude"):
        assert type(bridge.to_numpy(pint.Quantity(np.ones(1), "m"))) is np.ndarray


@pytest.mark.parametrize("target", BACKENDS)
def test_every_copy_of_booleans_normalises_them(target):
    odd = (np.eye(300, dtype=np.uint8) * 255).view(bool)
    for source in (odd, odd.T, odd[::2], odd[:2, :2]):
        assert read(bridge.convert(source, target, copy=True)).view(np.uint8).max() == 1
        assert read(bridge.convert(source, target, dtype="float32")).max() == 1


@LIBRARIES
def test_images():
    image = Library("PIL.Image")
    assert tf.reduce_sum(tf.cast(bridge.to_tensorflow(image.fromarray(np.eye(40, dtype=bool))), tf.int32)) == 40
    palette = image.new("P", (2, 1), 3)
    palette.putpalette([200] * 12)
    assert bridge.to_torch(palette).tolist() == [[3, 3]]


@pytest.mark.parametrize("target", among("numpy", "tensorflow"))
def test_text_keeps_its_trailing_zeros(target):
    assert read(bridge.convert([b"\x01\x00\x00", b"ab", b""], target)).tolist() == [b"\x01\x00\x00", b"ab", b""]
    for text in ([["a\0"]], "a\0"):
        assert len(bridge.to_numpy(bridge.convert(text, target)).item()) == 2


class TestListsCarryGradients:
    @needs("torch")
    def test_torch(self):
        p = torch.ones(2, requires_grad=True)
        for options in ({}, {"copy": True}, {"dtype": "float64"}):
            stacked = bridge.to_torch([[p, 2 * p], [np.ones(2, np.float32), [p[0], 0.5]]], **options)
            assert torch.autograd.grad(stacked.sum(), p)[0].tolist() == [4, 3] and stacked[1, 1, 1] == 0.5
        assert bridge.explain([p, p], "torch").copies == 1 and bridge.to_numpy([p, p]).tolist() == [[1, 1]] * 2
        assert torch.func.grad(lambda x: bridge.to_torch([x, 2 * x]).sum())(torch.ones(())) == 3
        with pytest.raises(bridge.CopyRequiredError):
            bridge.to_torch([p, p], copy=False)
        with pytest.raises(bridge.UnsupportedArrayError):
            bridge.to_torch([p, p[:1]])

    @needs("torch")
    def test_a_dual_that_is_cast(self):
        forward = torch.autograd.forward_ad
        with forward.dual_level():
            dual = forward.make_dual(torch.ones(1), torch.full((1,), 3.0))
            for result in (bridge.to_torch(dual, dtype="float64"), bridge.to_torch([dual])):
                assert forward.unpack_dual(result).tangent.item() == 3

    @needs("jax")
    def test_jax(self):
        assert jax.jit(jax.grad(lambda x: bridge.to_jax([x, 2 * x, 1.0]).sum()))(1.0) == 3

    @needs("tensorflow")
    def test_tensorflow(self):
        x = tf.Variable(1.0)
        with tf.GradientTape() as tape:
            total = tf.reduce_sum(bridge.to_tensorflow([x, 2 * x]))
        assert tape.gradient(total, x) == 3
        assert tf.function(lambda y: bridge.to_tensorflow([y, y]))(tf.ones(())).numpy().tolist() == [1, 1]


@needs("keras", "torch", "tensorflow")
@pytest.mark.once
def test_a_keras_variable_is_its_backends_array():
    run_python(
        """
        import keras, numpy as np, pytest, torch, tensorbridge as bridge
        v = keras.Variable(np.ones(2, "float32"))
        assert bridge.to_torch(v) is v.value and np.shares_memory(bridge.to_numpy(v), v.value.detach().numpy())
        magnitude = bridge.accepts("torch")(torch.abs)
        for result in (bridge.to_torch(v, dtype="float64"), bridge.to_torch([v]), magnitude(v)):
            assert torch.autograd.grad(result.sum(), v.value)[0].tolist() == [1, 1]
        with pytest.raises(bridge.GradientError):
            bridge.accepts("numpy")(np.abs)(v)
        """,
        KERAS_BACKEND="torch",
    )


@needs("torch")
@pytest.mark.once
def test_a_distributed_tensor_that_is_all_here_converts():
    run_python(r"""
        import torch, torch.distributed as dist, tensorbridge as bridge
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        from torch.testing._internal.distributed.fake_pg import FakeStore
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
        x = distribute_tensor(torch.ones(2), init_device_mesh("cpu", (1,)), [Shard(0)])
        assert bridge.to_numpy(x).tolist() == [1, 1]
    """)


@pytest.mark.parametrize("borrower", among("numpy", "torch"))
@pytest.mark.parametrize("owner", among("numpy", "torch", "mxnet"))
def test_a_loan_with_a_cast_changes_only_what_was_written(owner, borrower):
    values = np.array([0.1, 1e300, np.nan, 0.0, 0.3])
    x = make(owner, values.copy())
    with bridge.borrow(x, borrower, dtype="float32", sync="allow"):
        pass
    assert_same(x, values)
    with bridge.borrow(x, borrower, dtype="float32", sync="allow") as loan:
        loan[3], loan[4] = -0.0, 2
    assert_same(x, np.array([0.1, 1e300, np.nan, -0.0, 2]))


@needs("torch", "jax", "scipy")
def test_containers_that_check_what_they_are_given():
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(1)])
    result = bridge.convert_tree(packed, "jax")
    assert type(result) is type(packed) and isinstance(result.data, jax.Array) and result.batch_sizes.tolist() == [2, 1]
    stats = Library("scipy.stats")
    for outcome in (stats.pearsonr([1, 2, 4], [1, 2, 3]), stats.linregress([1, 2, 4], [1, 2, 3])):
        result = bridge.convert_tree(outcome, "torch")
        assert type(result) is type(outcome) and result.pvalue == outcome.pvalue
        assert isinstance(result.pvalue, torch.Tensor) and all(isinstance(each, torch.Tensor) for each in result)
    assert isinstance(result.intercept_stderr, torch.Tensor)


@LIBRARIES
def test_a_lazy_array_is_computed_once():
    calls = []
    lazy = da.ones(2, chunks=2).map_blocks(lambda block: calls.append(1) or block[::-1], meta=np.ones(0))
    for source, count in [(lazy, 1), ([lazy, lazy + 1], 2), (xr.DataArray(lazy), 1)]:
        calls.clear()
        assert bridge.to_torch(source).min() == 1 and len(calls) == count


@pytest.mark.parametrize("target", among("torch", "jax", "mxnet"))
def test_advice_about_a_dtype_is_safe_to_follow(target):
    durations, dates = np.array([10**12], "m8[ns]"), np.array(["2020", "2021"], "M8[s]")
    for x, advice in [(durations, "timedelta64"), (dates, "x - x.min"), (np.array(["a"]), "np.unique")]:
        with pytest.raises(bridge.UnsupportedDtypeError, match=advice) as caught:
            bridge.convert(x, target)
        assert "dtype=" not in str(caught.value)
    advised = 0
    for name in ("uint16", "uint32", "bfloat16", "float8_e4m3b11fnuz", "int4", "float4_e2m1fn"):
        if not hasattr(np if name.startswith("uint") else importlib.import_module("ml_dtypes"), name):
            continue
        dtype = dtype_named(name)
        patterns = np.arange(16 if name.startswith(("int4", "float4")) else 256).astype(np.uint8)
        x = np.repeat(patterns, dtype.itemsize).view(dtype)
        try:
            bridge.convert(x, target)
        except bridge.UnsupportedDtypeError as error:
            for wide in str(error).rpartition("every value: ")[2].rstrip(".").split(", "):
                result = read(bridge.convert(x, target, dtype=wide))
                assert np.array_equal(result.real.astype(float), x.astype(float), equal_nan=True), (name, wide)
                advised += 1
    assert advised or target == "jax"


@needs("jax")
@pytest.mark.parametrize("name", ["int4", "uint4", "float4_e2m1fn"])
def test_four_bit_dtypes_between_numpy_and_jax(name):
    if not hasattr(jnp, name):
        pytest.skip("this JAX lacks it")
    values = np.array([[0, 1, 2], [3, 4, 6]]).astype(dtype_named(name))
    for view in (values, values.T):
        x = bridge.to_jax(view)
        assert x.dtype == view.dtype
        assert_same(bridge.to_numpy(x, sync="allow"), view)


def test_what_no_array_can_be_gets_our_errors():
    with pytest.raises(bridge.InvalidArgumentError, match="smaller"):
        bridge.empty((2**40, 2**40))
    assert bridge.to_numpy(2**70, dtype="float64") == 2.0**70
    assert bridge.to_numpy([[BIG, 0.5]], dtype="float32").tolist() == [[2.0**53, 0.5]]
    with pytest.raises(bridge.LossyConversionError):
        bridge.to_numpy(10**400, dtype="float64")


@needs("tensorflow")
def test_and_in_tensorflow():
    with pytest.raises(bridge.UnsupportedArrayError, match="axes"):
        bridge.to_numpy(tf.zeros([1] * 70))
    for text in ("\ud800", ["\ud800"], np.array(["\ud800"], object)):
        with pytest.raises(bridge.UnsupportedDtypeError, match="surrogate"):
            bridge.to_tensorflow(text)


@LIBRARIES
def test_a_polars_frame_is_built_once_and_its_own_memory_is_never_written(monkeypatch):
    calls, original = [], pl.DataFrame.to_numpy
    monkeypatch.setattr(pl.DataFrame, "to_numpy", lambda x, **options: calls.append(1) or original(x, **options))
    assert bridge.to_numpy(pl.DataFrame({"a": [1.0, 2], "b": [3.0, 4]})).tolist() == [[1, 3], [2, 4]] and calls == [1]
    for frame in (pl.DataFrame({"a": [1.0, 2]}), pl.from_numpy(np.array([[1.0, 3], [2, 4]], order="F"))):
        bridge.to_numpy(frame, writable=True)[:] = 0
        assert frame[0, 0] == 1
