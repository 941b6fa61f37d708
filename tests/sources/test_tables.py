"""Tables and columns: what is refused and how, what is shared, and what a large one allocates."""

import datetime
import decimal
import tracemalloc

import numpy as np
import pytest
from oracle import BACKENDS, assert_same, needs, read
from test_inputs import BIG, each, pa, pd, pl

import tensorbridge as bridge
from tensorbridge._sources._tables import _matrix, _pandas

pytestmark = [needs("pandas", "polars", "pyarrow", "torch"), pytest.mark.filterwarnings("error")]
TABLES = each(pandas=lambda c: pd.DataFrame(c), polars=lambda c: pl.DataFrame(c), arrow=lambda c: pa.table(c))
SIZES = pytest.mark.parametrize("rows", [2, _matrix.FEW_ROWS + 1, 300_001])
NOON = datetime.datetime(2020, 1, 1, 12)


@pytest.mark.parametrize(("value", "other"), [(True, False), (1, 2), (True, 2), (1, 0.5)])
def test_a_missing_category_is_a_null(value, other):
    with pytest.raises(bridge.UnsupportedArrayError, match="column 'b' has nulls"):
        bridge.to_numpy(pd.DataFrame({"a": other, "b": pd.Categorical([value, None])}))


@SIZES
@pytest.mark.parametrize("value", [True, 1, 0.5])
def test_a_null_in_the_last_row_is_found(rows, value):
    column = pa.array(np.full(rows, value), mask=np.arange(rows) == rows - 1)
    for other in (np.full(rows, value), np.ones(rows)):
        table = pa.table({"a": other, "b": column})
        for x in (table, pl.from_arrow(table), table.to_pandas(types_mapper=pd.ArrowDtype)):
            with pytest.raises(bridge.UnsupportedArrayError, match="column 'b' has nulls"):
                bridge.to_numpy(x)


@pytest.mark.parametrize("dtype", ["bool", "int64", "float32"])
def test_none_among_objects_is_never_cast(dtype):
    series = pd.Series([True, None])
    assert bridge.to_numpy(series).tolist() == [True, None]
    for x in (series, series.to_frame(), pd.DataFrame({"a": series, "b": 1})):
        with pytest.raises(bridge.UnsupportedArrayError, match="nulls"):
            bridge.to_numpy(x, dtype=dtype)
    assert np.isnan(bridge.to_numpy(pd.Series([1, np.nan], dtype=object), dtype="float32")[1])


@TABLES
@SIZES
def test_a_mixed_table_in_every_layout(make_input, rows):
    counts = np.arange(rows)
    columns = {"a": counts % 3 == 0, "b": counts - 2**53, "c": np.float32(counts) / 4, "d": np.uint8(counts % 251)}
    columns["c"][0] = -np.inf
    table, expected = make_input(columns), np.stack(list(columns.values()), axis=1, dtype=np.float64)
    assert_same(bridge.to_numpy(table), expected)
    for order in "CF":
        assert_same(result := bridge.to_numpy(table, order=order), expected)
        assert result.flags[f"{order}_CONTIGUOUS"] and result.flags.writeable
    for target in BACKENDS:
        assert_same(read(bridge.convert(table, target, dtype="float32")), expected.astype(np.float32))


@TABLES
@SIZES
@pytest.mark.parametrize("value", [np.int64(BIG), np.int64(-BIG), np.int64(2**63 - 1), np.uint64(2**64 - 1)])
def test_an_integer_is_rounded_only_on_request(make_input, rows, value):
    integers = np.zeros(rows, value.dtype)
    integers[-1] = value
    table = make_input({"x": np.full(rows, 0.5), "id": integers})
    with pytest.raises(bridge.LossyConversionError, match=f"column 'id' holds {value},"):
        bridge.to_numpy(table)
    assert bridge.to_numpy(table, dtype="float64")[-1].tolist() == [0.5, float(value)]
    assert bridge.to_numpy(table, dtype=value.dtype)[-1].tolist() == [0, value]
    if rows == 2:
        assert bridge.to_numpy(table, dtype=object)[-1].tolist() == [0.5, int(value)]


@TABLES
def test_a_dtype_for_a_tree_still_tells_of_rounded_integers(make_input):
    with pytest.warns(bridge.LossyConversionWarning, match="rounds"):
        bridge.convert_tree([make_input({"a": [2**24 + 1], "b": np.int8([1])})], "torch", dtype="float32")


@TABLES
def test_times_share_the_finest_unit_if_it_reaches_them(make_input):
    fine = np.array([1], "M8[ns]")
    near, far = (np.array([day], "M8[us]") for day in ("2020-01-01", "9999-12-31"))
    assert_same(bridge.to_numpy(make_input({"a": near, "b": fine})), np.array([[near[0], fine[0]]]))
    with pytest.raises(bridge.LossyConversionError, match="column 'a' holds 9999-12-31"):
        bridge.to_numpy(make_input({"a": far, "b": fine}))
    assert bridge.to_numpy(make_input({"a": ["text"], "b": fine}))[0, 1] == fine[0]


@each(
    arrow=lambda: pa.array([NOON], pa.timestamp("us", "Asia/Tokyo")),
    table=lambda: pa.table({"a": pa.array([NOON], pa.timestamp("us", "Asia/Tokyo"))}),
    polars=lambda: pl.Series([NOON]).dt.convert_time_zone("Asia/Tokyo"),
    frame=lambda: pl.Series([NOON]).dt.convert_time_zone("Asia/Tokyo").to_frame(),
    in_a_list=lambda: [pl.Series([NOON]).dt.convert_time_zone("Asia/Tokyo")],
)
def test_a_time_zone_is_dropped_under_the_lossy_policy(make_input):
    for _ in range(2):
        with pytest.warns(bridge.LossyConversionWarning, match="Asia/Tokyo"):
            assert bridge.to_numpy(make_input()).item() == NOON
    with bridge.policy(lossy="raise"), pytest.raises(bridge.LossyConversionError, match="time zone"):
        bridge.to_numpy(make_input())


def test_the_remedies_for_a_zone_and_for_nanoseconds_of_the_day():
    zoned = pa.array([NOON], pa.timestamp("us", "UTC"))
    for x in (zoned.cast(pa.timestamp("us")), pl.Series(zoned).dt.replace_time_zone(None)):
        assert bridge.to_numpy(x).item() == NOON
    times = pa.array([1], pa.time64("ns"))
    for x, integers in [(times, pa.int64()), (pl.Series(times), pl.Int64)]:
        with pytest.raises(bridge.LossyConversionError, match=r"Cast it to [iI]nt64"):
            bridge.to_numpy(x)
        assert bridge.to_numpy(x.cast(integers)).item() == 1


@each(
    arrow=lambda rows: pa.array(rows),
    chunked=lambda rows: pa.chunked_array([rows[:1], rows[1:]]),
    polars=lambda rows: pl.Series(rows),
    pandas=lambda rows: pd.Series(rows),
    pandas_of_arrays=lambda rows: pd.Series(list(map(np.array, rows))),
    pandas_of_arrow=lambda rows: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(rows))),
)
def test_lists_of_one_length_are_a_matrix(make_input):
    rows = [[0.5, 1.0], [2.0, 3.0], [4.0, 5.0]]
    for target in BACKENDS:
        assert_same(read(bridge.convert(make_input(rows), target, dtype="float32")), np.float32(rows))
    ragged = make_input([[0.5], [1.0, 2.0], [3.0, 4.0, 5.0]])
    assert list(map(len, bridge.to_numpy(ragged))) == [1, 2, 3]
    with pytest.raises(bridge.UnsupportedDtypeError, match="Pad the rows"):
        bridge.to_torch(ragged)
    assert bridge.to_torch(ragged, unsupported="keep") is ragged


@TABLES
def test_advice_names_the_column_and_keeps_the_values(make_input):
    columns = {"area": [52.5], "price": [decimal.Decimal("9.50")]}
    with pytest.raises(bridge.UnsupportedDtypeError, match=r"column 'price' .* dtype=\"float64\"") as caught:
        bridge.to_torch(make_input(columns))
    assert "np.unique" not in str(caught.value)
    assert bridge.to_torch(make_input(columns), dtype="float64").tolist() == [[52.5, 9.5]]
    for options, problem in [({}, "holds text"), ({"dtype": "float64"}, "cannot be cast")]:
        with pytest.raises(bridge.UnsupportedDtypeError, match=f"column 'town' {problem}"):
            bridge.to_torch(make_input(columns | {"town": ["Bath"]}), **options)


@TABLES
@needs("tensorflow")
def test_tensorflow_takes_text_but_not_beside_numbers(make_input):
    assert bridge.to_tensorflow(make_input({"a": ["x"], "b": ["y"]})).numpy().tolist() == [[b"x", b"y"]]
    with pytest.raises(bridge.UnsupportedDtypeError, match="column 'b' holds text"):
        bridge.to_tensorflow(make_input({"a": [1], "b": ["y"]}))


def test_a_query_is_not_run():
    query = pl.LazyFrame({"a": [1]})
    for call in (bridge.to_numpy, bridge.describe):
        with pytest.raises(bridge.UnsupportedArrayError, match=r"x\.collect\(\)"):
            call(query)
    assert bridge.to_numpy(query.collect()).tolist() == [[1]]
    with pytest.raises(bridge.UnsupportedArrayError, match="not an array"):
        bridge.to_numpy(pl.col("a"))


def test_an_extension_with_values_of_its_own_is_not_read_as_its_storage():
    class Cents(pa.ExtensionScalar):
        def as_py(self, **_):
            return decimal.Decimal(self.value.as_py()) / 100

    class Money(pa.ExtensionType):
        def __init__(self):
            super().__init__(pa.int64(), "example.money")

        def __arrow_ext_serialize__(self):
            return b""

        @classmethod
        def __arrow_ext_deserialize__(cls, *_):
            return cls()

        def __arrow_ext_scalar_class__(self):
            return Cents

    money = pa.ExtensionArray.from_storage(Money(), pa.array([950]))
    assert bridge.to_torch(money, dtype="float64").tolist() == [9.5]
    frame = pd.DataFrame({"a": pd.arrays.ArrowExtensionArray(money), "b": [1]})
    with pytest.raises(bridge.UnsupportedDtypeError, match="column 'a'"):
        bridge.to_torch(frame)


@SIZES
@each(
    series=lambda v: pd.Series(v, copy=False),
    nullable=lambda v: pd.Series(pd.arrays.FloatingArray(v, np.zeros(len(v), bool)), copy=False),
    nullable_frame=lambda v: pd.Series(pd.arrays.FloatingArray(v, np.zeros(len(v), bool)), copy=False).to_frame(),
    frame=lambda v: pd.DataFrame(v.reshape(-1, 2), copy=False),
    pandas_of_arrow=lambda v: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(v))).to_frame(),
    arrow=lambda v: pa.array(v),
    arrow_times=lambda v: pa.array(v.view("M8[us]")),
    arrow_lists=lambda v: pa.ListArray.from_arrays(np.arange(0, len(v) + 1, 2), v),
    polars=lambda v: pl.Series(v),
    polars_array=lambda v: pl.Series(pa.FixedSizeListArray.from_arrays(v, 2)),
    polars_column=lambda v: pl.DataFrame({"a": v}),
    polars_frame=lambda v: pl.from_numpy(v.reshape(2, -1).T, orient="row"),
)
def test_what_can_be_shared_is_and_stays_protected(make_input, rows):
    values = np.zeros(2 * rows)
    x = make_input(values)
    shared = bridge.to_numpy(x, copy=False)
    assert np.shares_memory(shared, values) and shared.size == values.size
    assert shared.flags.writeable <= (np.shares_memory(own := np.asarray(x), values) and own.flags.writeable)


@each(
    chunks=lambda: pa.chunked_array([[1], [2]]),
    dictionary=lambda: pa.array([1, 1]).dictionary_encode(),
    list_view=lambda: pa.ListViewArray.from_arrays([1, 0], [1, 1], [1, 2]),
    polars_list=lambda: pl.Series([[1], [2]]),
    polars_chunks=lambda: pl.concat([pl.Series([[1]], dtype=pl.Array(pl.Int64, 1))] * 2, rechunk=False),
    category=lambda: pd.Series([1, 1], dtype="category"),
    sparse=lambda: pd.Series([0, 1], dtype="Sparse[int]"),
)
def test_what_has_to_be_built_is_not_called_shared(make_input):
    with pytest.raises(bridge.CopyRequiredError):
        bridge.to_numpy(make_input(), copy=False)
    assert bridge.to_numpy(make_input()).flags.writeable


@TABLES
@pytest.mark.parametrize("options", [{}, {"dtype": "float32"}, {"order": "C"}], ids=str)
def test_columns_go_straight_into_the_result(make_input, options):
    counts = np.arange(10**6)
    table = make_input({"a": counts % 2 == 0, "b": counts, "c": counts / 2, "d": np.int8(counts % 100)})
    bridge.to_numpy(table[:1], **options)
    tracemalloc.start()
    try:
        result = bridge.to_numpy(table, **options)
        assert result.nbytes <= tracemalloc.get_traced_memory()[1] < 1.1 * result.nbytes
    finally:
        tracemalloc.stop()


def test_pandas_frames_are_read_alike_through_its_public_interface(monkeypatch):
    frame = pd.DataFrame({"a": [np.nan], "b": pd.array([2], "Int8"), "c": pd.Categorical([3]), "d": [True]})
    assert _pandas._knows_blocks()
    monkeypatch.setattr(_pandas, "_knows_blocks", lambda: False)
    assert_same(bridge.to_numpy(frame), np.array([[np.nan, 2, 3, 1]]))


def test_python_objects_can_still_be_shared():
    lists, text = pd.Series([[1, 2], [3, 4]]), pd.DataFrame({"a": ["x"]}, dtype="string[python]")
    for x, options in [(lists, {"copy": False}), (lists, {"dtype": object}), (text, {"copy": False})]:
        assert np.shares_memory(bridge.to_numpy(x, **options), x.to_numpy())


@pytest.mark.parametrize("row", [None, [None], [[None]]])
def test_a_null_at_each_level_of_a_polars_array(row):
    column = pl.Series([[[0.5]], row], dtype=pl.Array(pl.Float32, (1, 1)))
    assert bridge.to_numpy(column[:1]).tolist() == [[[0.5]]]
    with pytest.raises(bridge.UnsupportedArrayError, match="nulls"):
        bridge.to_numpy(column)


def objects(*items):
    return np.fromiter(items, object, len(items))


HOLDERS = each(
    array=lambda items: objects(*items),
    series=lambda items: pd.Series(objects(*items), dtype=object),
    frame=lambda items: pd.DataFrame({"a": pd.Series(objects(*items), dtype=object), "b": 1}),
)


@HOLDERS
@pytest.mark.parametrize("dtype", ["bool", "int64", "float32", ">f8", "longdouble"])
def test_only_plain_numbers_are_cast_from_objects(make_input, dtype):
    import torch

    durations = np.timedelta64(1, "s"), np.timedelta64(1, "ms")
    hidden = [(1, None), (1, np.ma.masked), (1, np.ma.array(5, mask=True)), (1, pd.NA), (1, object()), durations]
    for items in (*hidden, (1, torch.ones((), requires_grad=True)), *[("False", "0")] * (dtype == "bool")):
        for call in (bridge.to_numpy, lambda x, **options: bridge.explain(x, "numpy", **options)):
            with pytest.raises((bridge.UnsupportedArrayError, bridge.UnsupportedDtypeError)):
                call(make_input(items), dtype=dtype)
    numbers = True, 0, 2.0, decimal.Decimal(3), np.int8(4), np.array(5.0), torch.tensor(6.0)
    result = bridge.to_numpy(make_input(numbers), dtype=dtype).reshape(len(numbers), -1)[:, 0]
    assert result.tolist() == np.array([1, 0, 2, 3, 4, 5, 6]).astype(dtype).tolist()


@pytest.mark.parametrize("target", BACKENDS)
def test_none_in_a_list_is_a_null(target):
    for x, dtype in (([True, None], "bool"), ([[1.0], [None]], "float32")):
        with pytest.raises(bridge.UnsupportedArrayError, match="has nulls"):
            bridge.convert(x, target, dtype=dtype)


@needs("astropy")
@HOLDERS
def test_quantities_among_objects_are_not_cast(make_input):
    from astropy import units

    with pytest.raises(bridge.UnsupportedDtypeError):
        bridge.to_numpy(make_input([1 * units.percent, 2 * units.percent]), dtype="float64")


@pytest.mark.parametrize("options", [{}, {"dtype": "float32"}])
@pytest.mark.parametrize("target", ["numpy", "torch"])
def test_an_unknown_extension_is_not_read_as_its_storage(target, options):
    periods, intervals = pd.period_range("2020-01", periods=2, freq="M"), pd.interval_range(0, 2)
    for values in (periods, intervals):
        table = pa.table(pd.DataFrame({"x": [0.5, 1.0], "p": values}))
        frame = pl.from_arrow(table)
        for x in (table, table["p"], frame, frame["p"], pd.Series(pd.arrays.ArrowExtensionArray(table["p"]))):
            with pytest.raises(bridge.UnsupportedDtypeError, match=r"extension type 'pandas\."):
                bridge.convert(x, target, **options)
    column = pa.array(periods)
    for storage in (column.cast(column.type.storage_type), pl.from_arrow(column).ext.storage()):
        assert bridge.convert(storage, target, **options).tolist() == periods.asi8.tolist()
