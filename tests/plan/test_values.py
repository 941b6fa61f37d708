"""Values arrive unchanged, or the caller is told."""

import warnings

import numpy as np
import pytest
from oracle import BACKENDS, among, assert_same, jax, jnp, make, mx, needs, read, tf, torch, x64

import tensorbridge as bridge


@needs("jax")
class TestNarrowing:
    @pytest.mark.parametrize("source", among("numpy", "torch", "tensorflow"))
    def test_integers_narrow_quietly_only_if_they_fit(self, source):
        for _ in range(2):
            fits = np.array([2**31 - 1, -(2**31)] * 50)
            assert_same(bridge.to_jax(make(source, fits)), fits.astype(np.int32))
            assert_same(bridge.to_jax(make(source, np.uint64([2**32 - 1]))), np.uint32([2**32 - 1]))
            for bad in (np.int64(2**32 + 9), np.int64(2**31), np.int64(-(2**31) - 1), np.uint64(2**32)):
                values = np.zeros(100, bad.dtype)
                values[77] = bad
                with pytest.raises(bridge.LossyConversionError, match=f"{bad} does not fit.*jax_enable_x64"):
                    bridge.to_jax(make(source, values))

    def test_floats_narrow_with_a_warning_at_the_callers_line(self):
        values = np.array([0.1, np.inf, np.nan, float(np.finfo(np.float32).max) * (1 + 1e-9)])
        for _ in range(2):
            with pytest.warns(bridge.LossyConversionWarning, match="float64 to float32") as caught:
                result = bridge.to_jax(values)
            assert caught[0].filename == __file__
            assert_same(result, values.astype(np.float32))

    @pytest.mark.parametrize("value", [1e300, -1e39, complex(np.inf, 1e300), complex(1e300, 0)])
    def test_overflow_raises_whatever_the_policy(self, value):
        with bridge.policy(lossy="allow"), pytest.raises(bridge.LossyConversionError):
            bridge.to_jax(np.array([0, value]))

    def test_the_policy_sets_the_warning(self):
        with bridge.policy(lossy="allow"):
            assert bridge.to_jax(np.ones(2)).dtype == np.float32
            with bridge.policy(lossy="raise"), pytest.raises(bridge.LossyConversionError):
                bridge.to_jax(np.ones(2))

    def test_other_requests(self):
        with pytest.raises(bridge.CopyRequiredError, match="narrows"):
            bridge.to_jax(bridge.empty(2, "int64"), copy=False)
        with pytest.raises(bridge.UnsupportedDtypeError, match="jax_enable_x64"):
            bridge.to_jax(np.ones(2), dtype="float64")
        assert bridge.to_jax(np.array([2**32 + 9]), dtype="int32").tolist() == [9]

    def test_cached_routes_follow_the_setting(self):
        for enabled in (True, True, False, False, True):
            with x64(enabled):
                assert bridge.to_jax(np.arange(3)).dtype == (np.int64 if enabled else np.int32)


def no_memory_cases():
    def case(backend, words, build):
        return pytest.param(backend, words, build, id=f"{backend}-{words}", marks=needs(backend))

    def freed(offset):
        whole = torch.ones(10_000)
        part = whole[offset:]
        whole.untyped_storage().resize_(0)
        return part

    def jax_sparse():
        from jax.experimental import sparse

        return sparse.BCOO.fromdense(jnp.eye(2))

    return [
        case("numpy", "masked", lambda: np.ma.array([1, 2], mask=[0, 1])),
        case("torch", "masked", lambda: torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False]))),
        case("torch", "meta", lambda: torch.ones(2, device="meta")),
        case("torch", "sparse", lambda: torch.eye(2).to_sparse()),
        case("torch", "a sparse", lambda: torch.eye(2).to_sparse_csr()),
        case("torch", "mkldnn", lambda: torch.eye(2).to_mkldnn()),
        case("torch", "ragged", lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])),
        case("torch", "quantized", lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.quint8)),
        case("torch", "uninitialized", lambda: torch.nn.UninitializedParameter()),
        case("torch", "freed", lambda: freed(0)),
        case("torch", "was freed", lambda: freed(5000)),
        case("jax", "sparse", jax_sparse),
        case("tensorflow", "sparse", lambda: tf.sparse.from_dense([1.0, 0.0])),
        case("tensorflow", "ragged", lambda: tf.ragged.constant([[1], [2, 3]])),
        case("tensorflow", "IndexedSlices", lambda: tf.IndexedSlices(tf.ones((1, 2)), tf.constant([0]))),
        case("tensorflow", "quantized", lambda: tf.quantization.quantize([1.0], 0, 2, tf.quint8)[0]),
        case("mxnet", "sparse", lambda: mx.nd.ones((2, 2)).tostype("csr")),
    ]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("backend", "words", "build"), no_memory_cases())
def test_what_has_no_dense_memory_is_refused_by_name(backend, words, build):
    x = build()
    for target in set(BACKENDS) - {backend}:
        for copy in (None, True):
            for name in ("float32", "uint8") * 2:  # a cached route must not let it through
                bridge.convert(make(backend, np.ones(2, name)), target, copy=copy)
            with pytest.raises(bridge.UnsupportedArrayError, match=words):
                bridge.convert(x, target, copy=copy)
    assert bridge.convert(x, backend) is x


@needs("jax")
def test_tracers():
    def traced(x):
        assert bridge.to_jax(x) is x and bridge.convert(x, x) is x
        with pytest.raises(bridge.UnsupportedArrayError, match="tracer"):
            bridge.to_numpy(x)
        return bridge.to_jax(x, dtype="float16").sum() + bridge.convert(np.float32([2]), x)[0]

    for transform in (jax.jit, jax.grad, jax.vmap):
        assert np.isfinite(transform(traced)(jnp.ones(2))).all()
    with pytest.raises(bridge.UnsupportedDtypeError, match="key_data"):
        bridge.to_numpy(jax.random.key(0))


@needs("jax")
def test_a_transfer_guard_lets_a_conversion_through():
    bridge.to_jax(np.float32([1]))
    with jax.transfer_guard("disallow"):
        result = bridge.to_jax(np.float32([2]))
    assert result.tolist() == [2]


@needs("tensorflow")
def test_symbolic_tensors():
    @tf.function
    def traced(x):
        assert bridge.to_tensorflow(x) is x
        with pytest.raises(bridge.UnsupportedArrayError, match="symbolic"):
            bridge.to_numpy(x)
        return bridge.to_tensorflow(x, dtype="float64") + bridge.convert(np.ones(2), x)

    assert traced(tf.ones(2)).numpy().tolist() == [2, 2]


@needs("torch")
def test_torch_func_wrappers_are_refused():
    def traced(x):
        with pytest.raises(bridge.UnsupportedArrayError, match="traced"):
            bridge.to_numpy(x)
        return x.sum()

    bridge.to_numpy(torch.ones(2))
    for transform in (torch.func.vmap, torch.func.grad, torch.func.functionalize):
        transform(traced)(torch.ones(2, 2))


@pytest.mark.parametrize("target", among("torch", "jax", "mxnet"))
@pytest.mark.parametrize("dtype", ["U1", "S1", object, "datetime64[s]", "i4,i4", np.longdouble])
def test_dtypes_that_only_numpy_holds(target, dtype):
    array = np.zeros(2, dtype)
    with pytest.raises(bridge.UnsupportedDtypeError, match="cannot hold"):
        bridge.convert(array, target)
    copied = bridge.to_numpy(array, copy=True)
    assert copied.dtype == array.dtype and np.array_equal(copied, array) and not np.shares_memory(copied, array)


@needs("tensorflow")
def test_strings():
    words = tf.constant([["a", "bé"]])
    for _ in range(2):
        assert bridge.to_numpy(words).tolist() == [[b"a", "bé".encode()]]
        assert bridge.to_numpy(tf.constant("a")).item() == b"a"
        with pytest.raises(bridge.CopyRequiredError):
            bridge.to_numpy(words, copy=False)
    for target in among("torch", "jax", "mxnet"):
        with pytest.raises(bridge.UnsupportedDtypeError, match="strings"):
            bridge.convert(words, target)
    for array in (np.array([["a", "bé"]]), bridge.to_numpy(words)):
        assert bridge.to_tensorflow(array).numpy().tolist() == words.numpy().tolist()
    with pytest.raises(bridge.UnsupportedDtypeError):
        bridge.to_tensorflow(np.array([None, 1]))


@pytest.mark.parametrize("target", BACKENDS)
def test_an_explicit_cast_is_silent(target):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert read(bridge.convert(np.array([1e300 + 2j]), target, dtype="float32")).tolist() == [np.inf]
        assert read(bridge.convert(np.array([1, 2.5], object), target, dtype="float32")).tolist() == [1, 2.5]


@pytest.mark.parametrize("backend", BACKENDS)
def test_any_frameworks_dtype_object(backend):
    dtype = make(backend, np.ones(1, np.float16)).dtype
    for target in BACKENDS:
        assert read(bridge.convert(np.ones(1), target, dtype=dtype)).dtype == np.float16
