"""Columns and tables of every dtype, chunked, sliced and nested, against their own library's Python values.

A result equals those exactly, or the refusal names a remedy, which is carried out here.
"""

import collections
import datetime
import decimal
import math
import random
import re
import uuid
import warnings

import numpy as np
import pytest
from oracle import needs, read
from test_inputs import pa, pd, pl

import tensorbridge as bridge

pytestmark = [needs("pandas", "polars", "pyarrow", "torch"), pytest.mark.once]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "float32", "float64"]
PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
YEAR_9999 = 253402214400
EPOCH = datetime.datetime(1970, 1, 1)


def numbers(draw, name, n):
    if name == "bool":
        return np.array([draw.random() < 0.5 for _ in range(n)], bool)
    if name in INTEGERS:
        limits = np.iinfo(name)
        pool = [0, 1, 101] if draw.random() < 0.5 else [limits.min, limits.max, limits.max // 1024 + 2, 7]
    else:
        pool = [0.1, -2.5, 65504, math.inf, -math.inf]
    return np.array(draw.choices(pool, k=n), name)


def counts(draw, unit, n):
    """Times in `unit`, some of which nanoseconds cannot reach. polars' Python values end at microseconds."""
    seconds = draw.choices([0, -86400, 1700006400] + [YEAR_9999] * (unit != "ns"), k=n)
    return [each * PER_SECOND[unit] + {"s": 1, "ms": 1, "us": 1, "ns": 1000}[unit] for each in seconds]


def arrow_leaves():
    def of(kind, *pool):
        return lambda draw, n: pa.array(draw.choices(pool, k=n), kind)

    def wrapped(kind, storage):
        return lambda draw, n: pa.ExtensionArray.from_storage(kind, storage(draw, n))

    def times(kind, unit):
        return lambda draw, n: pa.array(counts(draw, unit, n), kind)

    def union(draw, n):
        codes = pa.array(draw.choices([0, 1], k=n), "int8")
        return pa.UnionArray.from_sparse(codes, [pa.array([2**53 + 1] * n, "int64"), pa.array([0.5] * n, "float64")])

    leaves = {
        name: lambda draw, n, name=name: pa.array(numbers(draw, name, n)) for name in ("bool", *INTEGERS, *FLOATS)
    }
    kinds = [(kind, "a", "", "b\0") for kind in (pa.string(), pa.large_string(), pa.string_view())]
    kinds += [(kind, b"a\0", b"bc") for kind in (pa.binary(), pa.large_binary(), pa.binary_view(), pa.binary(2))]
    kinds += [(kind, datetime.date(9999, 12, 31), datetime.date(1969, 1, 1)) for kind in (pa.date32(), pa.date64())]
    kinds += [(kind, 0, 3000) for kind in (pa.time32("s"), pa.time32("ms"), pa.time64("us"), pa.time64("ns"))]
    for bits in (32, 64, 128, 256):
        kinds.append((getattr(pa, f"decimal{bits}")(5, 2), decimal.Decimal("9.50"), decimal.Decimal("-0.10")))
    kinds += [(pa.null(), None), (pa.month_day_nano_interval(), (1, 2, 3))]
    kinds.append((pa.map_(pa.string(), pa.int64()), [("a", 2**53 + 1)], []))
    leaves |= {str(kind): of(kind, *pool) for kind, *pool in kinds}
    for unit in PER_SECOND:
        for kind in (pa.timestamp(unit), pa.timestamp(unit, "America/Lima"), pa.duration(unit)):
            leaves[str(kind)] = times(kind, unit)
    return leaves | {
        "bool8": wrapped(pa.bool8(), of(pa.int8(), 0, 1)),
        "uuid": wrapped(pa.uuid(), of(pa.binary(16), bytes(range(16)))),
        "json": wrapped(pa.json_(), of(pa.string(), "{}")),
        "tensor": wrapped(pa.fixed_shape_tensor(pa.int8(), [2]), of(pa.list_(pa.int8(), 2), [1, 2], [3, 4])),
        "union": union,
    }


def arrow_array(draw, leaf, n, depth):
    """`n` rows, cut out of a longer array at every level."""
    before, n = draw.randrange(2), n + 2
    shape = draw.choice(["list", "large", "view", "fixed", "struct", "dictionary", "runs"]) if depth else "leaf"

    def inner(count, leaf=leaf):
        return arrow_array(draw, leaf, count, depth - 1)

    mask = pa.array([draw.random() < 0.3 for _ in range(n)]) if draw.random() < 0.1 else None
    if shape == "leaf":
        array = leaf(draw, n)
        if mask is not None and (pa.types.is_primitive(array.type) or array.type == pa.string()):
            array = array.take(pa.array(np.arange(n), mask=mask.to_numpy(zero_copy_only=False)))
    elif shape == "fixed":
        size = draw.randrange(1, 3)
        array = pa.FixedSizeListArray.from_arrays(inner(n * size), size, mask=mask)
    elif shape == "struct":
        array = pa.StructArray.from_arrays([inner(n), inner(n, draw.choice(USUAL))], ["p", "q"], mask=mask)
    elif shape == "dictionary":
        array = pa.DictionaryArray.from_arrays(pa.array(draw.choices(range(3), k=n), "int8"), inner(3))
    elif shape == "runs":
        values = inner(2)
        is_allowed = not pa.types.is_run_end_encoded(values.type)
        array = pa.RunEndEncodedArray.from_arrays([1, n], values) if is_allowed else inner(n)
    else:
        lengths = draw.choices(draw.choice([[2], [2], [0], [0, 1, 2]]), k=n)
        ends = np.cumsum([0, *lengths])
        items = inner(int(ends[-1]))
        if shape == "view":
            array = pa.ListViewArray.from_arrays(pa.array(ends[-2::-1], "int32"), lengths[::-1], items, mask=mask)
        else:
            array = (pa.ListArray if shape == "list" else pa.LargeListArray).from_arrays(ends, items, mask=mask)
    return array.slice(before, n - 2)


USUAL = [
    *(lambda draw, n, name=name: pa.array(numbers(draw, name, n)) for name in ("bool", "int8", "int64", "float32")),
    lambda draw, n: pa.array(counts(draw, "ns", n), pa.timestamp("ns")),
]


def arrow_column(draw, leaf, n, depth):
    array, cut = arrow_array(draw, leaf, n, depth), draw.randrange(n + 1)
    return draw.choice([array, pa.chunked_array([array]), pa.chunked_array([array[:cut], array[cut:]])])


def polars_leaves():
    def of(dtype, *pool):
        return lambda draw, n: pl.Series(draw.choices(pool, k=n), dtype=dtype)

    def times(dtype, unit):
        return lambda draw, n: pl.Series(counts(draw, unit, n), dtype=pl.Int64).cast(dtype)

    leaves = {
        name: lambda draw, n, name=name: pl.Series(numbers(draw, name, n)) for name in ("bool", *INTEGERS, *FLOATS)
    }
    kinds = [(kind, "a", "b\0") for kind in (pl.String, pl.Categorical, pl.Enum(["b\0", "a"]))]
    kinds += [(pl.Int128, -(2**100) - 1, 1), (pl.UInt128, 2**127 + 1, 1), (pl.Binary, b"a\0", b""), (pl.Null, None)]
    kinds += [(pl.Decimal(5, 2), decimal.Decimal("9.50")), (pl.Time, datetime.time(1, 2, 3, 4))]
    kinds += [(pl.Date, datetime.date(9999, 12, 31), datetime.date(1969, 1, 1)), (pl.Object, range(2), "a")]
    leaves |= {str(kind): of(kind, *pool) for kind, *pool in kinds}
    for unit in ("ms", "us", "ns"):
        for kind in (pl.Datetime(unit), pl.Datetime(unit, "America/Lima"), pl.Duration(unit)):
            leaves[str(kind)] = times(kind, unit)
    return leaves | {
        "Map": of(pl.Map(pl.String, pl.Int64), {"a": 2**53 + 1}, {}),
        "Extension": lambda draw, n: leaves["int64"](draw, n).ext.to(pl.Extension("example.id", pl.Int64)),
    }


def polars_column(draw, leaf, n, depth):
    before, n = draw.randrange(2), n + 2
    shape = draw.choice(["list", "array", "struct"]) if depth and leaf(draw, 1).dtype != pl.Object else "leaf"
    if shape == "leaf":
        series = leaf(draw, n)
    elif shape == "struct":
        other = pl.from_arrow(draw.choice(USUAL)(draw, n))
        series = pl.DataFrame({"p": polars_column(draw, leaf, n, depth - 1), "q": other}).to_struct()
    else:
        items = polars_column(draw, leaf, 2 * n, depth - 1)
        lengths = draw.choices(draw.choice([[2], [0, 1, 2]]) if shape == "list" else [2], k=n)
        series = pl.concat([items.slice(2 * row, length).implode() for row, length in enumerate(lengths)], rechunk=True)
        series = series.list.to_array(2) if shape == "array" else series
    if draw.random() < 0.1:
        series = series.gather([None if draw.random() < 0.3 else row for row in range(n)])
    if draw.random() < 0.4:
        series = pl.concat([series[:2], series[2:]], rechunk=False)
    return series.slice(before, n - 2)


def pandas_leaves():
    def of(dtype, *pool):
        return lambda draw, n: pd.Series(draw.choices(pool, k=n), dtype=dtype)

    def typed(name, dtype):
        return lambda draw, n: pd.Series(numbers(draw, name, n)).astype(dtype)

    def times(kind, unit, zone=None):
        def make(draw, n):
            series = pd.Series(np.array(counts(draw, unit, n), f"{kind}8[{unit}]"))
            return series.dt.tz_localize("UTC").dt.tz_convert(zone) if zone else series

        return make

    leaves = {name: typed(name, name) for name in ("bool", *INTEGERS, *FLOATS, "complex64", "complex128")}
    for name in (*INTEGERS, *FLOATS[1:]):
        leaves[f"nullable {name}"] = typed(name, name.title().replace("Uint", "UInt"))
    leaves |= {f"sparse {name}": typed(name, pd.SparseDtype(name)) for name in ("bool", "int64", "float32")}
    leaves |= {name: of(name, "a", "b\0") for name in ("str", "string[python]", "string[pyarrow]")}
    for unit in PER_SECOND:
        leaves |= {f"{kind} {unit}": times(kind, unit) for kind in "mM"}
        leaves[f"zoned {unit}"] = times("M", unit, "America/Lima")
    return leaves | {
        "boolean": typed("bool", "boolean"),
        "period": of("period[D]", "2020-01-01"),
        "interval": of("interval[int64]", pd.Interval(0, 1)),
        "object numbers": of(object, 2**70 + 1, 0.5, True),
        "object decimals": of(object, decimal.Decimal("9.50"), decimal.Decimal("0.10")),
        "object text": of(object, "a", "b"),
        "object lists": of(object, [1, 2**53 + 1], [3, 4]),
        "object arrays": of(object, np.float32([1, 2]), np.int8([3, 101]), np.int8([5])),
    }


def pandas_column(draw, leaf, n, depth):
    if leaf in arrow_leaf_set():
        return pd.Series(pd.arrays.ArrowExtensionArray(arrow_column(draw, leaf, n, depth)))
    series = leaf(draw, 2 * n + 1)
    can_be_category = not (series.dtype in (object, "float16") or isinstance(series.dtype, pd.SparseDtype))
    series = series.astype("category") if depth == 1 and can_be_category else series
    if draw.random() < 0.15 and not isinstance(series.dtype, np.dtype | pd.SparseDtype | pd.IntervalDtype):
        series = series.where(np.array([draw.random() < 0.7 for _ in series]))
    return series.iloc[1::2].reset_index(drop=True)


LEAVES = {}


def leaves_of(library):
    if not LEAVES:
        arrow = arrow_leaves()
        LEAVES.update(arrow=arrow, polars=polars_leaves(), pandas=pandas_leaves(), pandas_of_arrow=arrow)
    return LEAVES[library]


def arrow_leaf_set():
    return [*leaves_of("arrow").values(), *USUAL]


LIBRARIES = {
    "arrow": (arrow_column, lambda columns: pa.table(columns)),
    "polars": (polars_column, lambda columns: pl.DataFrame(columns)),
    "pandas": (pandas_column, lambda columns: pd.DataFrame(columns)),
    "pandas_of_arrow": (pandas_column, lambda columns: pd.DataFrame(columns)),
}


def is_table(x):
    return hasattr(x, "columns")


def names_of(table):
    return list(getattr(table, "column_names", None) or table.columns)


def as_arrow(column):
    return column.array.__arrow_array__() if isinstance(getattr(column, "dtype", None), pd.ArrowDtype) else column


def python_values(x):
    if is_table(x):
        return [list(row) for row in zip(*(python_values(x[name]) for name in names_of(x)), strict=True)]
    if isinstance(x, pl.Series):
        return x.to_list()
    x = as_arrow(x)
    if not isinstance(x, pd.Series):
        return x.to_pylist()
    return x.tolist() if isinstance(x.dtype, np.dtype) else [None if pd.isna(v) else v for v in x.tolist()]


Time = collections.namedtuple("Time", "kind nanoseconds")


def plain(value, rounds=False):
    """Python values in one spelling: containers as lists, and times as exact counts."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, np.ndarray | list | tuple):
        return [plain(item, rounds) for item in value]
    if isinstance(value, pd.Timestamp | pd.Timedelta):
        value = value.to_numpy()
    elif isinstance(value, datetime.datetime):
        value = np.datetime64(value.replace(tzinfo=None) - (value.utcoffset() or datetime.timedelta()))
    elif isinstance(value, datetime.date | datetime.timedelta):
        value = (np.datetime64 if isinstance(value, datetime.date) else np.timedelta64)(value)
    if isinstance(value, np.datetime64 | np.timedelta64):
        unit = np.datetime_data(value.dtype)[0]
        return Time(
            value.dtype.kind, int(value.astype("i8")) * (86400 * 10**9 if unit == "D" else 10**9 // PER_SECOND[unit])
        )
    value = value.item() if isinstance(value, np.generic) else value.bytes if isinstance(value, uuid.UUID) else value
    return float(value) if rounds and isinstance(value, int | decimal.Decimal) else value


def flat(values):
    return [leaf for value in values for leaf in flat(value)] if isinstance(values, list) else [values]


def has_zone(value):
    if isinstance(value, dict | list):
        return any(map(has_zone, value.values() if isinstance(value, dict) else value))
    return getattr(value, "tzinfo", None) is not None


def rows_of(x):
    return [getattr(x, "iloc", x)[n : n + 1] for n in range(len(x))]


def opened(column):
    """A nested column, one level down: the fields of a struct, or the items of lists."""
    if isinstance(column, pl.Series):
        return column.struct.unnest().get_columns() if column.dtype == pl.Struct else list(column)
    column = as_arrow(column)
    if isinstance(column, pd.Series):
        return [np.asarray(row) for row in column]
    parts = []
    for chunk in getattr(column, "chunks", [column]):
        if hasattr(chunk, "dictionary"):
            parts += [chunk.dictionary.slice(n, 1) for n in chunk.indices.to_pylist()]
        elif hasattr(chunk, "run_ends"):
            parts.append(chunk.values.slice(chunk.find_physical_offset(), chunk.find_physical_length()))
        elif hasattr(chunk, "storage"):
            parts.append(chunk.storage)
        elif pa.types.is_struct(chunk.type):
            parts += chunk.flatten()
        else:
            parts += [row.flatten() for row in rows_of(chunk)]
    return parts


def separately(x):
    return [x[name] for name in names_of(x)] if is_table(x) else opened(x)


def check(x, target, met, **options):
    """Convert `x`, or carry out the remedy until everything has been converted. `met` counts the outcomes."""
    if isinstance(x, np.ndarray):
        assert read(bridge.convert(x, target, **options)).tolist() == x.tolist()
        return
    values = python_values(x)
    try:
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            result = read(bridge.convert(x, target, **options))
    except bridge.BridgeError as error:
        follow(str(error), x, values, target, met, options)
        return
    met["converted"] += 1
    assert plain(result, "dtype" in options) == plain(values, "dtype" in options), (x, result)
    assert None not in flat(plain(values))
    assert all(each.category is bridge.LossyConversionWarning and "zone" in str(each.message) for each in warned)
    assert warned or has_zone(result.tolist()) == has_zone(values)
    if target == "numpy" and not options:
        described = bridge.describe(x)
        assert described.shape == result.shape
        assert described.dtype == result.dtype or described.dtype.kind == "U"  # its width is in the values


def follow(message, x, values, target, met, options):
    named = re.search(r"its column '(\w+)'(\.)?", message)
    leaves = flat(plain(values))
    assert named or not is_table(x), message
    if "drop the rows" in message:
        met["nulls"] += 1
        assert None in leaves, message
        for row, value in zip(rows_of(x), values, strict=True):
            if None not in flat(plain(value)):
                check(row, target, met, **options)
    elif 'dtype="float64"' in message:
        met["rounding"] += 1
        assert not options, message
        check(x, target, met, dtype="float64")
    elif "ext.storage()" in message and isinstance(getattr(x, "dtype", None), pl.Extension):
        check(x.ext.storage(), target, met, **options)
    elif named or "ext.storage()" in message or "convert each of them" in message:
        met["apart"] += 1
        assert not is_table(x) or named[1] in names_of(x)
        for part in separately(x):
            check(part, target, met)
    elif "np.unique(column" in message:
        met["text"] += 1
        assert all(isinstance(leaf, str | bytes) for leaf in leaves), message
        codes = np.unique(bridge.to_numpy(x), return_inverse=True)[1]
        assert len(set(bridge.convert(codes, target).ravel().tolist())) == len(set(leaves))
    elif formula := re.search(r"as in (.*), where t = ", message):
        met["times"] += 1
        with bridge.policy(lossy="allow"):
            t = bridge.to_numpy(x)
        if t.size:
            start = min(leaves).nanoseconds if "min" in formula[1] else 0
            seconds = bridge.convert(eval(formula[1], {"np": np, "t": t}), target).ravel().tolist()
            assert seconds == pytest.approx([(leaf.nanoseconds - start) / 10**9 for leaf in leaves])
    elif "tz_convert(None)" in message:
        met["times"] += 1
        series = x.astype(x.cat.categories.dtype) if x.dtype == "category" else x
        check(series.dt.tz_convert(None), target, met, **options)
    else:
        assert "not numbers" in message, message
        assert not leaves or not all(isinstance(item, int | float | str) for item in bridge.to_numpy(x).flat)


@pytest.mark.parametrize("library", LIBRARIES)
def test_every_column_is_exact_or_has_a_remedy(library):
    met = collections.Counter()
    for name, leaf in leaves_of(library).items():
        draw = random.Random(name)
        for depth in (0, 0, 0, 1, 1, 1, 1, 2, 2, 2):
            column = LIBRARIES[library][0](draw, leaf, draw.choice([0, 1, 4, 4, 4]), depth)
            for target in ("numpy", "torch"):
                check(column, target, met)
    assert set(met) == {"converted", "nulls", "rounding", "apart", "text", "times"}


@pytest.mark.parametrize("library", LIBRARIES)
def test_every_table_is_exact_or_has_a_remedy(library):
    (make_column, make_table), leaves, met = LIBRARIES[library], leaves_of(library), collections.Counter()
    plain_numbers = [leaves[name] for name in ("bool", *INTEGERS, *FLOATS)]
    for name, leaf in leaves.items():
        draw = random.Random(name)
        for others in ([leaf], plain_numbers, plain_numbers, list(leaves.values()), list(leaves.values())):
            rows, chosen = draw.choice([0, 1, 4, 4, 4]), [leaf, *draw.choices(others, k=draw.randrange(3))]
            depths = draw.choices([0, 0, 0, 1], k=3)
            table = make_table(
                {n: make_column(draw, c, rows, d) for n, c, d in zip("abc", chosen, depths, strict=False)}
            )
            for target in ("numpy", "torch"):
                check(table, target, met)
    assert {"converted", "nulls", "rounding", "apart"} <= set(met) and met["converted"] > 5 * len(leaves)
