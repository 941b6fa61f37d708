"""The items of a list share a dtype by the rule for a table's columns, in every sequence and at every depth."""

import collections
import itertools
import math
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from oracle import assert_same, needs, torch

import tensorbridge as bridge

BIG = 2**53 + 1
SMALL = [name for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2", "int4", "uint4") if hasattr(ml_dtypes, name)]
DTYPES = [*map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split())]
DTYPES += [np.dtype(getattr(ml_dtypes, name)) for name in SMALL]


class Indexable:
    """NumPy opens it, though it is no Sequence."""

    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


NESTINGS = pytest.mark.parametrize(
    "nest",
    [
        list,
        collections.deque,
        lambda items: [collections.deque(items)],
        lambda items: ([collections.UserList(items)],),
        lambda items: [Indexable(items)],
        lambda items: [[item] for item in items] * 20,
    ],
)


def extremes(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if "int" in dtype.name:
        return np.array([ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max], dtype)
    limits = ml_dtypes.finfo(dtype)
    return np.array([limits.max, 1 + float(limits.eps)], dtype)


def test_every_pair_of_dtypes_is_exact_or_refused():
    for first, second in itertools.product(map(extremes, DTYPES), repeat=2):
        for items in ([first, second], [list(first), list(second)], [first, second.tolist()]):
            try:
                result = bridge.to_numpy(items)
            except bridge.LossyConversionError:
                assert any(each.dtype in ("i8", "u8") for each in (first, second))
            else:
                assert result.dtype != object and result.tolist() == [first.tolist(), second.tolist()], items


@NESTINGS
def test_small_floats_do_not_swallow_integers(nest):
    result = bridge.to_numpy(nest([np.int8([101]), np.ones(1, ml_dtypes.float8_e4m3fn)]))
    assert result.ravel()[:2].tolist() == [101, 1]


@NESTINGS
@pytest.mark.parametrize("wrap", [lambda value: value, lambda value: np.array(value)[()], lambda v: np.array([v])])
def test_an_integer_is_rounded_only_on_request(nest, wrap):
    for other in (0.5, -math.inf, math.nan):
        with pytest.raises(bridge.LossyConversionError, match=str(BIG)):
            bridge.to_numpy(nest([wrap(BIG), wrap(other)]))
        assert bridge.to_numpy(nest([wrap(BIG), wrap(other)]), dtype="float64").flat[0] == 2**53
        assert bridge.to_numpy(nest([wrap(2**60), wrap(other)])).flat[0] == 2**60


@NESTINGS
def test_times(nest):
    fine, far = np.datetime64(1, "ns"), np.datetime64("9999-12-31")
    for options in ({}, {"dtype": "float64"}):
        with pytest.raises(bridge.LossyConversionError, match="convert them separately"):
            bridge.to_numpy(nest([far, fine]), **options)
    for items in (
        [np.datetime64("2020-01-01"), fine],
        [np.datetime64("2020-02"), np.datetime64("2020-01-02", "W")],
        [np.timedelta64(1, "s"), fine],
        [np.timedelta64(1, "s"), 1],
    ):
        for kept, item in zip(bridge.to_numpy(nest(items)).flat, items, strict=False):
            assert type(kept) is type(item) and kept == item
    assert bridge.to_numpy(nest([np.array([fine]), np.array([None])])).flat[0] == fine


@NESTINGS
def test_a_mask_and_text_are_seen(nest):
    with pytest.raises(bridge.UnsupportedArrayError, match="mask"):
        bridge.to_numpy(nest([np.ma.array([1], mask=True)]))
    with pytest.raises(bridge.UnsupportedArrayError, match="mixes text and numbers"):
        bridge.to_numpy(nest(["a", 1]))
    assert bridge.to_numpy(nest(["a", b"b"])).ravel()[:2].tolist() == ["a", b"b"]


@needs("torch")
def test_integers_beside_a_gradient():
    weight, large = torch.ones(1, requires_grad=True), torch.tensor([2**24 + 1])
    assert bridge.to_torch([weight, torch.tensor([3])]).tolist() == [[1], [3]]
    with pytest.raises(bridge.LossyConversionError, match="Cast the items to one dtype"):
        bridge.to_torch([weight, large])
    assert bridge.to_torch([weight.double(), large.double()]).tolist() == [[1], [2**24 + 1]]


def test_a_mapping_is_not_read_as_its_keys():
    with pytest.raises(bridge.UnsupportedArrayError, match="convert_tree"):
        bridge.to_numpy([collections.UserDict({0: 5, 1: 6})])


@pytest.mark.parametrize("dtype", ["f8", "f4", "i8"])
def test_large_arrays_never_become_python_numbers(dtype):
    items = [np.ones(10**5, dtype), np.full(10**5, -math.inf)]
    items[1][0] = 1e300
    bridge.to_numpy(items)
    tracemalloc.start()
    try:
        result = bridge.to_numpy(items)
        assert tracemalloc.get_traced_memory()[1] < 1.1 * result.nbytes
    finally:
        tracemalloc.stop()
    assert_same(result, np.array(items))
