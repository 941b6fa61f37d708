"""Every pair, dtype, layout and copy mode, judged by the oracle. Each runs twice: with the cache empty, then warm."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import (
    BACKENDS,
    EXTENDED,
    STANDARD,
    address,
    aligned,
    assert_same,
    dtype_named,
    forget,
    holds,
    jax,
    kind_of,
    make,
    poke,
    random_bits,
    read,
    x64,
)

import tensorbridge as bridge

pytestmark = pytest.mark.filterwarnings("ignore:JAX .* scrambles")
PAIRS = list(itertools.product(BACKENDS, BACKENDS))
IMMUTABLE = ("jax", "tensorflow")


@pytest.fixture(autouse=True)
def wide_jax():
    with x64(), bridge.policy(sync="allow"):
        yield


def cold_then_warm():
    forget()
    yield "cold"
    yield "warm"


def layouts(source, name):
    """(layout, array, its values)"""
    values = random_bits((4, 6, 8), name)
    yield "dense", make(source, values), values
    yield "scalar", make(source, values[0, 0, 0, ...]), values[0, 0, 0, ...]
    yield "empty", make(source, values[:0]), values[:0]
    yield "unit", make(source, values[:1, :, :1]), values[:1, :, :1]
    if source in ("numpy", "torch"):
        permute = np.transpose if source == "numpy" else lambda x, axes: x.permute(axes)
        yield "fortran", permute(make(source, values), (2, 1, 0)), values.T
        yield "permuted", permute(make(source, values), (1, 0, 2)), values.transpose(1, 0, 2)
        yield "stepped", make(source, values)[:, ::2, 1::3], values[:, ::2, 1::3]
    if source in ("numpy", "torch", "mxnet"):
        yield "misaligned", make(source, values.ravel())[1:], values.ravel()[1:]
    if source == "torch":
        yield "expanded", make(source, values[0]).expand(3, 6, 8), np.broadcast_to(values[0], (3, 6, 8))
    if source == "numpy":
        yield "reversed", aligned(values)[::-1, :, ::-1], values[::-1, :, ::-1]
        yield "flipped-unit", aligned(values[:1])[::-1], values[:1]
        yield "broadcast", np.broadcast_to(aligned(values[0]), (3, 6, 8)), np.broadcast_to(values[0], (3, 6, 8))
        frozen = aligned(values)
        frozen.flags.writeable = False
        yield "read-only", frozen, values
        if values.itemsize > 1:
            yield "odd-address", aligned(values, 1), values
            packed = np.zeros(values.shape, [("value", values.dtype), ("flag", "u1")])["value"]
            packed[...] = values
            yield "packed", packed, values
            if name in STANDARD:
                yield "swapped", aligned(values.byteswap().view(values.dtype.newbyteorder())), values


def can_share(source, target, layout, name):
    if source == target or target == "numpy":
        return True
    if target == "tensorflow" and name.startswith("float8"):
        return False
    fit = {"dense", "scalar", "empty", "unit", "flipped-unit", "read-only"}
    if target in ("torch", "mxnet"):
        fit |= {"misaligned"}
    if target == "torch":
        fit |= {"fortran", "permuted", "stepped", "expanded", "broadcast"}
    if target == "jax" and not jax.__version__.startswith(("0.4.", "0.5.", "0.6.")):
        fit |= {"fortran", "permuted"}
    return layout in fit


def shares_by_default(source, target, layout):
    """The ownership table."""
    if source == target:
        return True
    if "mxnet" in (source, target):
        return False
    if target in IMMUTABLE:
        return source in IMMUTABLE
    return target == "numpy" or not (source in IMMUTABLE or layout in ("read-only", "broadcast"))


@pytest.mark.parametrize("name", STANDARD + EXTENDED)
@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_values_and_sharing(source, target, name):
    if not holds(source, name):
        source = "numpy"
    if not holds(target, name):
        with pytest.raises(bridge.UnsupportedDtypeError, match=name):
            bridge.convert(make(source, random_bits((3,), name)), target)
        return
    convert = getattr(bridge, f"to_{target}")
    for (layout, x, values), copy, cache in (
        (a, c, n) for a in layouts(source, name) for c in (None, True, False) for n in cold_then_warm()
    ):
        case = (layout, copy, cache)
        possible = can_share(source, target, layout, name)
        if copy is False and not possible:
            with pytest.raises(bridge.CopyRequiredError):
                convert(x, copy=False)
            continue
        result, plan = convert(x, copy=copy), bridge.explain(x, target, copy=copy)
        assert kind_of(result) == target
        assert_same(result, values)
        assert (plan.source, plan.target, plan.nbytes) == (source, target, values.nbytes)
        if not values.size:
            continue
        expected = possible and (copy is False or (copy is None and shares_by_default(source, target, layout)))
        assert (address(result) == address(x)) == expected, case
        assert (plan.shares, bool(plan.reasons), bridge.shares_memory(x, result)) == (
            expected,
            not expected,
            expected,
        ), case
        assert plan.copies == (0 if expected else 1) or (target, name[:6]) == ("tensorflow", "float8"), case
        if target == "numpy":
            assert result.flags.writeable == plan.writable, case
        # JAX keeps what it has once read from an array that is not in row-major order.
        if not (target == "jax" and layout in ("fortran", "permuted") and expected):
            poke(x)
            assert (read(result).tobytes() == read(x).tobytes()) == expected, case
            poke(x)


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_casts_are_numpys(source, target):
    values = np.random.default_rng(0).uniform(0, 100, (5, 7))
    names = ["bool", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64", "complex64"]
    for before, after in itertools.product(names, names):
        if holds(source, before) and holds(target, after):
            start = values.astype(dtype_named(before))
            expected = (start.real if after != "complex64" else start).astype(dtype_named(after))
            for _ in cold_then_warm():
                assert_same(bridge.convert(make(source, start), target, dtype=after), expected)


@pytest.mark.parametrize("target", BACKENDS)
def test_a_cast_out_of_range_is_numpys_too(target):
    values = np.array([-1.5, 300.0, np.nan, np.inf, 1e300, 7.9] * 20)
    for name in ("uint8", "int32", "float32", "float16"):
        with np.errstate(all="ignore"):
            expected = values.astype(name)
        for _ in cold_then_warm():
            assert_same(bridge.convert(values, target, dtype=name), expected)


@st.composite
def strided_arrays(draw):
    """Any shape, strides and offset that stay inside a block, overlapping and unaligned ones too."""
    name = draw(st.sampled_from(["uint8", "float16", "int32", "float32", "float64", "complex128"]))
    dtype = np.dtype(name)
    shape = draw(st.lists(st.integers(0, 5), max_size=4))
    unit = draw(st.sampled_from([dtype.itemsize, dtype.itemsize, 1]))
    strides = [unit * draw(st.integers(-12, 12)) for _ in shape]
    offset = 4096 + unit * draw(st.sampled_from([0, 0, 1, 3, 16]))
    array = np.ndarray(shape, dtype, random_bits((8192,), "uint8").data, offset, strides)
    array.flags.writeable = draw(st.booleans())
    return array


@pytest.mark.parametrize("target", BACKENDS)
@given(
    array=strided_arrays(),
    options=st.fixed_dictionaries(
        {},
        optional={
            "copy": st.booleans(),
            "writable": st.booleans(),
            "donate": st.booleans(),
            "order": st.sampled_from("CF"),
        },
    ),
)
def test_any_view_with_any_options(target, array, options):
    expected = array.copy()
    try:
        plan = bridge.explain(array, target, **options)
    except bridge.BridgeError as refusal:
        with pytest.raises(type(refusal)):
            bridge.convert(array, target, **options)
        return
    for _ in cold_then_warm():
        result = bridge.convert(array, target, **options)
        assert_same(result, expected)
        if array.size:
            assert (address(result) == address(array)) == plan.shares
        if target == "numpy":
            assert result.flags.writeable == plan.writable
            assert "order" not in options or result.flags[options["order"]]
        if target == "torch" and "order" in options:
            axes = list(range(result.ndim))
            assert result.permute(axes if options["order"] == "C" else axes[::-1]).is_contiguous()
