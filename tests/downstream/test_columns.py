"""Columns of a Hugging Face `Dataset`, against the values that iterating over them gives."""

import datetime
import decimal
import random

import numpy as np
import pytest
from oracle import assert_same, needs

import tensorbridge as bridge

pytestmark = needs("datasets", "torch")
NUMBERS = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split()
OTHERS = {
    "string": ["a", "b"],
    "large_binary": [b"a\0", b""],
    "decimal128(5, 2)": [decimal.Decimal("9.50")],
    "date32": [datetime.date(9999, 12, 31)],
    "timestamp[us]": [datetime.datetime(9999, 12, 31, 1)],
    "duration[ms]": [datetime.timedelta(1)],
    "time64[us]": [datetime.time(1, 2)],
}


@pytest.fixture
def datasets():
    import datasets

    return datasets


def dataset_of(datasets, rows, feature):
    return datasets.Dataset.from_dict({"x": rows}, datasets.Features({"x": feature}))


def as_lists(value):
    if isinstance(value, dict):
        value = list(value.values())
    return list(map(as_lists, value)) if isinstance(value, list) else value


@pytest.mark.parametrize("dtype", [*NUMBERS, *OTHERS])
def test_every_dtype_nested_chunked_and_shuffled(datasets, dtype):
    draw, value = random.Random(dtype), datasets.Value(dtype)
    hardest = min(np.iinfo(dtype).max, 2**63 - 1) if "int" in dtype else 0.1  # datasets cannot write a larger one
    pool = OTHERS.get(dtype) or list(np.array([0, 1, hardest], dtype))
    shapes = [
        (value, lambda: draw.choice(pool)),
        (datasets.List(value), lambda: draw.choices(pool, k=3)),
        (datasets.LargeList(datasets.List(value, 2)), lambda: [draw.choices(pool, k=2)]),
        ({"p": value, "q": value}, lambda: {"p": draw.choice(pool), "q": draw.choice(pool)}),
    ]
    for feature, row in shapes:
        whole = datasets.concatenate_datasets([dataset_of(datasets, [row(), row(), row()], feature) for _ in range(2)])
        for dataset in (whole, whole.select(range(1, 5)), whole.shuffle(seed=0)):
            result = bridge.to_numpy(column := dataset["x"])
            assert result.tolist() == as_lists(list(column)) and result.flags.writeable
            assert dtype in OTHERS or result.dtype == dtype
            assert bridge.describe(column).shape == result.shape


def test_embeddings_labels_and_fields(datasets):
    values = np.arange(12, dtype=np.float32).reshape(2, 2, 3)
    assert_same(bridge.to_torch(dataset_of(datasets, values, datasets.Array2D((2, 3), "float32"))["x"]), values)
    labels = dataset_of(datasets, ["dog", "cat"], datasets.ClassLabel(names=["cat", "dog"]))
    assert bridge.to_torch(labels["x"]).tolist() == [1, 0]
    nested = datasets.Dataset.from_dict({"x": [{"name": "a", "at": {"n": n}} for n in (1, 2)]})
    assert bridge.to_torch(nested["x"]["at"]["n"]).tolist() == [1, 2]
    with pytest.raises(bridge.UnsupportedDtypeError, match="column 'name' holds text"):
        bridge.to_torch(nested["x"])


def test_nulls_ragged_rows_and_zones(datasets):
    for rows in ([True, None], [[1, None]], [[1], None], [{"a": None}, {"a": 1}]):
        with pytest.raises(bridge.UnsupportedArrayError, match="nulls"):
            bridge.to_numpy(datasets.Dataset.from_dict({"x": rows})["x"])
    with pytest.raises(bridge.UnsupportedDtypeError, match="Pad the rows"):
        bridge.to_torch(datasets.Dataset.from_dict({"x": [[1], [2, 3]]})["x"])
    zoned = dataset_of(datasets, [0], datasets.Value("timestamp[s, tz=Asia/Tokyo]"))
    with pytest.warns(bridge.LossyConversionWarning, match="Asia/Tokyo"):
        assert bridge.to_numpy(zoned["x"]).item() == datetime.datetime(1970, 1, 1)


def test_a_transform_or_a_format_is_applied(datasets):
    dataset = datasets.Dataset.from_dict({"x": [1.0, 2.0]})
    doubled = dataset.with_transform(lambda batch: {"x": [2 * x for x in batch["x"]]})
    assert bridge.to_torch(doubled["x"]).tolist() == [2, 4]
    assert_same(bridge.to_numpy(dataset.with_format("torch")["x"]), np.float32([1, 2]))


@needs("PIL")
def test_images_are_decoded(datasets):
    pixels = np.arange(24, dtype=np.uint8).reshape(2, 2, 2, 3)
    assert_same(bridge.to_torch(dataset_of(datasets, list(pixels), datasets.Image())["x"]), pixels)
