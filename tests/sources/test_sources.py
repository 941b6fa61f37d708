"""Sources and targets that are none of the six."""

import array
import ctypes
import gc
import weakref

import numpy as np
import pytest
from oracle import BACKENDS, address, aligned, among, assert_same, dtype_named, jax, jnp, make, needs, read, torch

import tensorbridge as bridge

VALUES = np.arange(12, dtype=np.float32).reshape(3, 4)


def exposing(protocol, base):
    members = {
        "dlpack": {
            "__dlpack__": lambda self, **options: base.__dlpack__(**options),
            "__dlpack_device__": lambda self: (1, 0),
        },
        "interface": {"__array_interface__": property(lambda self: base.__array_interface__)},
        "array": {"__array__": lambda self, dtype=None, copy=None: base},
    }
    return memoryview(base) if protocol == "buffer" else type("Foreign", (), members[protocol])()


@pytest.mark.parametrize("protocol", ["dlpack", "interface", "array", "buffer"])
@pytest.mark.parametrize("target", BACKENDS)
def test_protocols(protocol, target):
    base = aligned(VALUES)
    assert bridge.is_array(exposing(protocol, base))
    assert address(bridge.convert(exposing(protocol, base), target, copy=False)) == address(base)
    assert address(bridge.convert(exposing(protocol, base), target, copy=True)) != address(base)
    assert_same(bridge.convert(exposing(protocol, base[::-1, ::2]), target), VALUES[::-1, ::2])


@pytest.mark.parametrize("copier", [lambda: VALUES.copy(), lambda: VALUES.T.copy().T])
def test_an_array_method_that_copies_is_no_share(copier):
    source = type("Copying", (), {"__array__": lambda self, dtype=None, copy=None: copier()})()
    assert not bridge.explain(source, "numpy").shares
    assert_same(bridge.to_numpy(source, order="C"), VALUES)
    with pytest.raises(bridge.CopyRequiredError):
        bridge.to_numpy(source, copy=False)


class Patched:
    """A DLPack producer that edits the structure of NumPy's capsule, at offsets taken from the ABI."""

    def __init__(self, base, edit):
        self.base, self.edit = base, edit

    def __dlpack_device__(self):
        return (1, 0)

    def __dlpack__(self, stream=None):
        capsule = self.base.__dlpack__()
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        self.edit(pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor"))
        return capsule


@pytest.mark.parametrize("target", BACKENDS)
def test_a_byte_offset(target):
    def move_into_offset(tensor):
        ctypes.c_uint64.from_address(tensor).value -= 16
        ctypes.c_uint64.from_address(tensor + 40).value += 16

    assert_same(bridge.convert(Patched(VALUES.copy()[1:], move_into_offset), target), VALUES[1:])


def test_a_foreign_bfloat16_and_the_producers_deleter():
    def call_it_bfloat16(tensor):
        ctypes.c_uint8.from_address(tensor + 20).value = 4

    values = VALUES.astype(dtype_named("bfloat16"))
    bits = values.view(np.uint16).copy()
    alive, view = weakref.ref(bits), bridge.to_numpy(Patched(bits, call_it_bfloat16))
    del bits
    assert_same(view, values)
    assert alive() is not None
    del view
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("target", BACKENDS)
def test_scalars_lists_and_buffers(target):
    for source, expected in [
        (True, np.array(True)),
        (np.float32(1.5), np.array(1.5, np.float32)),
        ([[True], [False]], np.array([[True], [False]])),
        (array.array("f", [1, 2]), np.float32([1, 2])),
        (bytearray(b"ab"), np.uint8([97, 98])),
        ([make(backend, VALUES) for backend in BACKENDS], np.stack([VALUES] * len(BACKENDS))),
    ]:
        assert_same(bridge.convert(source, target), expected)
    assert read(bridge.convert([(1, 2), range(2)], target)).tolist() == [[1, 2], [0, 1]]
    assert read(bridge.convert([], target, dtype="float32")).shape == (0,)
    assert bridge.explain([1, 2], target).copies == 1
    with pytest.raises(bridge.CopyRequiredError):
        bridge.convert([1, 2], target, copy=False)


def test_lists_that_would_lose_something():
    cycle = []
    cycle.append(cycle)
    for source, error, words in [
        ([[1, 2], [3]], bridge.UnsupportedArrayError, "ragged"),
        ([np.ones(2), np.ones(3)], bridge.UnsupportedArrayError, "ragged"),
        ([np.ma.array([1], mask=[1])], bridge.UnsupportedArrayError, "masked"),
        ([1, "a"], bridge.UnsupportedArrayError, "text and numbers"),
        (cycle, bridge.UnsupportedArrayError, "nested"),
        ([2**63 + 1, -1], bridge.LossyConversionError, str(2**63 + 1)),
        ([np.int64(2**53 + 1), 0.5], bridge.LossyConversionError, str(2**53 + 1)),
        ([2**70], bridge.LossyConversionError, "64 bits"),
    ]:
        with pytest.raises(error, match=words):
            bridge.to_numpy(source)


@needs("pandas", "pyarrow", "PIL", "scipy", "torch")
class TestLibraries:
    def test_pandas(self):
        import pandas as pd

        series = pd.Series([1.0, np.nan])
        assert bridge.backend_of(series) == "pandas"
        assert np.shares_memory(bridge.to_numpy(series, copy=False), series.to_numpy())
        assert bridge.to_torch(pd.Series([1, 2], dtype="Int64")).tolist() == [1, 2]
        assert bridge.to_torch(pd.DataFrame({"a": [1, 2], "b": [0.5, 1.5]})).tolist() == [[1, 0.5], [2, 1.5]]
        for nulls in (pd.Series([1, None], dtype="Int64"), pd.DataFrame({"a": pd.array([1.0, None], "Float64")})):
            with pytest.raises(bridge.UnsupportedArrayError, match="nulls"):
                bridge.to_torch(nulls)
        with pytest.raises(bridge.LossyConversionError):
            bridge.to_torch(pd.DataFrame({"a": [2**53 + 1], "b": [0.5]}))

    def test_arrow(self):
        import pyarrow as pa

        column = pa.array([1, 2, 3])
        bridge.to_torch(column).zero_()
        assert bridge.to_torch(column[1:]).tolist() == [2, 3]
        assert address(bridge.to_numpy(column, copy=False)) == column.buffers()[1].address
        assert bridge.to_torch(pa.array([True, False])).tolist() == [True, False]
        assert bridge.to_torch(pa.chunked_array([[1], [2]])).tolist() == [1, 2]
        for nulls in (pa.array([1, None]), pa.chunked_array([[1], [None]]), pa.table({"a": [1, None]})):
            with pytest.raises(bridge.UnsupportedArrayError, match="fill_null"):
                bridge.to_torch(nulls)

    def test_pil(self):
        from PIL import Image

        image = Image.new("RGB", (3, 2), (1, 2, 3))
        assert bridge.to_torch(image).add_(1)[1, 2].tolist() == [2, 3, 4]
        assert bridge.to_numpy(image).flags.writeable and not bridge.explain(image, "numpy").shares

    def test_scipy_sparse(self):
        from scipy import sparse

        with pytest.raises(bridge.UnsupportedArrayError, match="sparse=True"):
            bridge.to_numpy(sparse.eye(2))


@needs("array_api_strict")
class TestNamespaces:
    @pytest.mark.parametrize("backend", BACKENDS)
    def test_there_and_back(self, backend):
        import array_api_strict as xp

        example = xp.ones(1)
        for to in (xp, example, "array_api_strict"):
            result = bridge.convert(make(backend, VALUES), to)
            assert type(result) is type(example) and result.dtype == xp.float32
            assert_same(bridge.convert(result, backend), VALUES)
        assert bridge.convert(example, xp) is example
        assert bridge.convert(example, xp, dtype=xp.int8).dtype == xp.int8

    def test_sharing_dtypes_and_devices(self):
        import array_api_strict as xp

        base = VALUES.copy()
        assert address(np.from_dlpack(bridge.convert(base, xp, copy=False))) == address(base)
        frozen = np.frombuffer(bytes(4), np.uint8)
        bridge.convert(frozen, xp)[0] = 1
        assert not frozen.any()
        with pytest.raises(bridge.UnsupportedDtypeError):
            bridge.convert(np.ones(1, np.float16), xp)
        elsewhere = xp.ones(1, device=xp.Device("device1"))
        assert bridge.convert(base, elsewhere).device == elsewhere.device


@needs("torch", "jax")
def test_modules_as_targets():
    import array_api_compat.numpy
    import array_api_compat.torch
    import jax.numpy

    for module, kind in [
        (np, np.ndarray),
        (array_api_compat.numpy, np.ndarray),
        (array_api_compat.torch, torch.Tensor),
    ]:
        assert type(bridge.convert(VALUES, module)) is kind
    assert type(bridge.convert(VALUES, jax.numpy)) is type(jnp.ones(1))


@pytest.mark.parametrize("backend", among("numpy", "torch"))
def test_subclasses(backend):
    base = make(backend, VALUES)
    kind = type("Mine", (type(base),), {})
    x = base.view(kind) if backend == "numpy" else base.as_subclass(kind)
    assert bridge.backend_of(x) == backend and bridge.convert(x, backend) is x
    for target in set(BACKENDS) - {backend}:
        assert address(bridge.convert(x, target, copy=False)) == address(base)


@pytest.mark.parametrize("x", [None, 1, 1.5, "a", b"a", [1], {}, np.ndarray, np.dtype("f4"), np.str_("a")])
def test_what_is_not_an_array(x):
    assert not bridge.is_array(x)
    with pytest.raises(bridge.UnsupportedArrayError):
        bridge.backend_of(x)


class OnVulkan:
    def __init__(self, values, can_download=True):
        self.values, self.can_download, self.downloads = values, can_download, 0

    def __dlpack_device__(self):
        return 7, 0

    def __dlpack__(self, dl_device=None, **_):
        if dl_device is not None and not self.can_download:
            raise BufferError("only my own device")
        self.downloads += dl_device == (1, 0)
        return self.values.copy().__dlpack__()


@pytest.mark.parametrize("target", BACKENDS)
def test_a_producer_on_another_device_is_asked_for_a_copy(target):
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    x = OnVulkan(values)
    plan = bridge.explain(x, target)
    with pytest.raises(bridge.HostSyncError):
        bridge.convert(x, target, sync="raise")
    with pytest.raises(bridge.CopyRequiredError, match="vulkan:0"):
        bridge.convert(x, target, copy=False)
    assert (plan.route, plan.nbytes, x.downloads) == ("download", 24, 0)
    assert_same(read(bridge.convert(x, target, sync="allow")), values)
    assert_same(bridge.fetch(x).result(), values)
    with pytest.raises(bridge.DeviceError, match="only my own device"):
        bridge.convert(OnVulkan(values, can_download=False), target, sync="allow")


@needs("array_api_strict")
def test_an_array_api_device_without_float64():
    import array_api_strict as xp

    device = xp.Device("no_float64")
    with pytest.warns(bridge.LossyConversionWarning, match="narrows float64 to float32"):
        x = bridge.convert(np.array([0.5]), xp, device=device)
    assert (x.device, x.dtype, float(x[0])) == (device, xp.float32, 0.5)
    with bridge.policy(lossy="allow"):
        assert bridge.convert(xp.asarray([0.5]), x).dtype == xp.float32
        with pytest.raises(bridge.LossyConversionError, match="does not fit"):
            bridge.convert([1e300], x)
    assert bridge.convert(np.array([0.5]), xp).dtype == xp.float64


@needs("jax")
def test_a_jax_example_gives_its_memory_kind():
    device, values = jax.devices("cpu")[0], np.arange(16, dtype=np.float32)
    if "pinned_host" not in {memory.kind for memory in device.addressable_memories()}:
        pytest.skip("this JAX has one kind of memory on the CPU")
    example = jax.device_put(values, jax.device_put(values, device).sharding.with_memory_kind("pinned_host"))
    assert bridge.convert(example, example) is example and bridge.explain(bridge.wait(example), "numpy").shares
    results = [bridge.convert(source, example) for source in (values, jax.numpy.asarray(values))]
    for result in [*results, bridge.to_jax(example, copy=True), bridge.to_jax(example, dtype="int32")]:
        assert result.sharding.memory_kind == "pinned_host" and np.array_equal(result, values)
