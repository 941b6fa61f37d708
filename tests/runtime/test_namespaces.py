"""Array-API targets that offer no more than they must."""

import enum

import numpy as np
import pytest
from oracle import assert_same, needs

import tensorbridge as bridge
from tensorbridge._runtime import _namespace

A = np.arange(6, dtype=np.float32).reshape(2, 3)
NAMES = ["bool", "int32", "int64", "float32", "float64"]


def library(dtypes):
    """It has no devices, makes 32-bit arrays of Python numbers, and has no complex dtype."""

    class Array:
        def __init__(self, values):
            if isinstance(values, int | float):
                values = np.array(values, np.int32 if isinstance(values, int) else np.float32)
            self.values, self.dtype = values, dtypes[values.dtype.name]

        def __array__(self, dtype=None, copy=None):
            return self.values

        def __array_namespace__(self, api_version=None):
            return namespace

    namespace = type("sparing", (), {"__name__": "sparing", "asarray": Array, **dtypes})()
    return namespace


@pytest.fixture(params=["capitals, as Paddle has", "opaque"])
def xp(request):
    if request.param == "opaque":
        return library({name: object() for name in NAMES})
    return library(dict(zip(NAMES, enum.Enum("DataType", [name.upper() for name in NAMES]), strict=True)))


def test_dtypes_are_known_by_equality(xp):
    for name in NAMES:
        y = bridge.convert(A.astype(name), xp)
        assert y.dtype is getattr(xp, name)
        assert_same(y.values, A.astype(name))
    with pytest.raises(bridge.UnsupportedDtypeError, match=r"cannot hold dtype int8.*int32"):
        bridge.convert(A.astype(np.int8), xp)


def test_an_example_without_a_device(xp):
    example = xp.asarray(A)
    assert_same(bridge.convert(A + 1, example).values, A + 1)
    assert bridge.convert(example, example) is example
    assert isinstance(bridge.accepts("numpy")(lambda x: x * 2)(example), xp.asarray)
    with pytest.raises(bridge.DeviceError):
        bridge.convert(A, xp, device=object())


def test_its_own_dtypes(xp):
    backend = _namespace.backend_for(xp)
    assert backend._constructor_hooks().literal_dtypes() == {"int64": "int32", "float64": "float32"}
    assert backend._constructor_hooks().own_dtype(np.dtype("float64")) is xp.float64
    with pytest.raises(bridge.UnsupportedDtypeError, match="float32"):
        backend._constructor_hooks().own_dtype(np.dtype("complex64"))


@needs("array_api_strict")
def test_the_standards_own_dtypes():
    import array_api_strict as xp

    backend = _namespace.backend_for(xp)
    assert (
        backend._constructor_hooks().literal_dtypes() == {}
        and backend._constructor_hooks().own_dtype(np.dtype("int16")) == xp.int16
    )
