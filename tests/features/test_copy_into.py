"""`copy_into`, judged by NumPy's own assignment and by Python's own numbers."""

import array
import collections
import dataclasses
import itertools
import math
import tracemalloc
import warnings

import numpy as np
import pytest
from oracle import (
    BACKENDS,
    STANDARD,
    address,
    among,
    dtype_named,
    make,
    needs,
    pending,
    queueing_backends,
    read,
    tf,
    torch,
)

import tensorbridge as bridge

A = np.arange(24, dtype=np.float32).reshape(4, 3, 2)
WRITABLE = among("numpy", "torch", "tensorflow", "mxnet")
INDICES = [
    None,
    1,
    -1,
    np.int64(2),
    slice(1, 3),
    slice(None, None, 2),
    (1, 2),
    (1, 2, 0),
    (..., 1),
    [3, 0],
    np.array([-1]),
]


def writable(backend, values):
    return tf.Variable(values) if backend == "tensorflow" else make(backend, values)


@pytest.mark.parametrize("source", BACKENDS)
@pytest.mark.parametrize("backend", WRITABLE)
def test_it_writes_as_numpy_does(backend, source):
    for index in INDICES:
        expected, where = A.copy(), ... if index is None else index
        values = np.asarray(-expected[where]).astype(np.int32)
        expected[where] = values
        x = writable(backend, A)
        before = address(x) if backend in ("numpy", "torch") else None
        bridge.copy_into(x, make(source, values), index=index, sync="allow")
        assert read(x).dtype == np.float32 and read(x).tolist() == expected.tolist(), index
        assert before is None or address(x) == before


def test_sources_are_whatever_convert_takes():
    buffers = {"reward": np.zeros(2, "f4"), "done": np.zeros(2, bool), "seen": np.zeros((2, 2), "u1"), "note": "text"}
    bridge.copy_into(buffers, {"reward": 0.5, "done": True, "seen": [1, 255], "note": None}, index=1)
    assert bridge.convert_tree(buffers, "numpy")["seen"].tolist() == [[0, 0], [1, 255]]
    assert (buffers["reward"].tolist(), buffers["done"].tolist()) == ([0, 0.5], [False, True])
    raw = array.array("h", [0, 0])
    bridge.copy_into(raw, collections.deque([1, 2]))
    assert raw.tolist() == [1, 2]


def test_only_the_keys_of_two_trees_must_agree():
    pair = dataclasses.make_dataclass("Pair", ["a", "b"])(np.zeros(1), (np.zeros(2),))
    bridge.copy_into(pair, {"b": [np.ones(2)], "a": np.full(1, 2), "name": "unused"})
    assert (pair.a.tolist(), pair.b[0].tolist()) == ([2], [1, 1])


EDGES = [
    0,
    1,
    -1,
    2,
    127,
    128,
    255,
    300,
    -129,
    2049,
    65520,
    2**24 + 1,
    2**31,
    2**53 + 1,
    2**63 - 1,
    -(2**63),
    2**63,
    2**64 - 1,
]
EDGES += [0.5, -0.5, 0.1, 255.5, 1e5, 1e39, -1e300, math.inf, math.nan, 1j]
DTYPES = [*STANDARD, "bfloat16", "float8_e4m3fn"]


def as_python(x):
    return (x if x.dtype.name in STANDARD else x.astype(np.float64)).item()


@pytest.mark.parametrize("target", DTYPES)
def test_a_value_arrives_or_the_caller_is_told(target):
    for name, edge in itertools.product(DTYPES, EDGES):
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            source = np.array([edge]).astype(dtype_named(name))
        given, x = as_python(source), np.ones(1, dtype_named(target))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                with bridge.policy(lossy="raise"):
                    bridge.copy_into(x, source)
            except bridge.LossyConversionError as error:
                assert as_python(x) == 1, (name, given)
                with np.errstate(all="ignore"):
                    cast = as_python(bridge.to_numpy(source, dtype=target))
                assert cast != given, f"{given} of {name} fits"
                if "rounds" in str(error):
                    assert isinstance(given, float | complex) and abs(cast - given) <= max(1, abs(given) / 8), (
                        name,
                        given,
                    )
                continue
        assert not caught and (as_python(x) == given or given != given), (name, given)
        assert given == given or np.isnan(as_python(x))


def test_rounding_follows_the_policy():
    x = np.zeros(1, np.float32)
    with pytest.warns(bridge.LossyConversionWarning, match="rounds"):
        bridge.copy_into(x, [0.1])
    assert x[0] == np.float32(0.1)
    with warnings.catch_warnings(), bridge.policy(lossy="allow"):
        warnings.simplefilter("error")
        bridge.copy_into(x, [0.2])
        with pytest.raises(bridge.LossyConversionError, match="300 does not fit"):
            bridge.copy_into(np.zeros(1, np.uint8), [300])


def test_a_misfit_is_found_in_any_block():
    values = np.full((300, 400), 0.1).T
    values[-1, -1] = 1e300
    with bridge.policy(lossy="allow"), pytest.raises(bridge.LossyConversionError, match="1e\\+300"):
        bridge.copy_into(np.zeros(values.shape, np.float32), values)


def read_only():
    return np.frombuffer(bytes(2), np.uint8)


@pytest.mark.parametrize(
    ("last", "value", "error", "words"),
    [
        (lambda: np.zeros(2, "u1"), [1, 300], bridge.LossyConversionError, "300 does not fit"),
        (lambda: np.zeros(2, "u1"), [1, 2, 3], bridge.InvalidArgumentError, "shape"),
        (lambda: np.zeros(2, "u1"), 1, bridge.InvalidArgumentError, "shape"),
        (lambda: np.zeros(2, "u1"), ["a", "b"], bridge.UnsupportedDtypeError, "Cast them first"),
        (lambda: np.zeros(2, "u1"), np.ma.array([1, 2], mask=[0, 1]), bridge.UnsupportedArrayError, "mask"),
        (read_only, [1, 2], bridge.UnsupportedArrayError, "read-only"),
        (
            lambda: np.lib.stride_tricks.as_strided(np.zeros(1), (2,), (0,)),
            [1, 2],
            bridge.UnsupportedArrayError,
            "overlap",
        ),
        (lambda: np.float32(1), 1, bridge.UnsupportedArrayError, "no memory of its own"),
        (
            lambda: type("Holder", (), {"__init__": lambda x: setattr(x, "a", A)})(),
            A,
            bridge.UnsupportedArrayError,
            "Holder",
        ),
        *[
            (lambda name=name: make(name, A), A, bridge.UnsupportedArrayError, "convert_tree")
            for name in among("jax", "tensorflow")
        ],
    ],
)
def test_a_refusal_names_the_leaf_and_writes_nothing(last, value, error, words):
    first = np.zeros(2)
    with pytest.raises(error, match=rf"destination\['last'\].*{words}"):
        bridge.copy_into({"first": first, "last": last()}, {"first": [1, 2], "last": value})
    assert not first.any()


def test_a_missing_leaf_is_named():
    x = np.zeros(1)
    with pytest.raises(bridge.InvalidArgumentError, match=r"at destination\['b'\], and none at source\['b'\]"):
        bridge.copy_into({"a": x, "b": x}, {"a": x + 1})
    with pytest.raises(bridge.InvalidArgumentError, match=r"at source\['b'\]\[0\], and none at destination"):
        bridge.copy_into({"a": x}, {"a": x + 1, "b": [x]})
    assert not x.any()


@pytest.mark.parametrize(
    "index", [4, (0, 0, 0, 0), 0.5, True, "a", [[0]], [4], np.ones(4, bool), (None,), ([0], [1])], ids=repr
)
def test_a_bad_index_is_ours_to_refuse(index):
    with pytest.raises(bridge.InvalidArgumentError, match="index"):
        bridge.copy_into(A.copy(), A[0], index=index)


@pytest.mark.parametrize("backend", WRITABLE)
def test_leaves_can_swap(backend):
    a, b = writable(backend, A), writable(backend, -A)
    bridge.copy_into([a, b], [b, a], sync="allow")
    assert (read(a).tolist(), read(b).tolist()) == ((-A).tolist(), A.tolist())


@pytest.mark.parametrize("backend", among("numpy", "torch"))
def test_overlapping_memory_comes_out_right(backend):
    random = np.random.default_rng(0)
    for _ in range(200):
        x = make(backend, np.arange(4096, dtype=np.float32).reshape(64, 64))
        host, (i, j, k, m) = bridge.to_numpy(x), random.integers(0, 24, 4)
        source = random.choice([lambda a: a, np.transpose, np.flipud, lambda a: a.view(np.int32) >> 20])(
            host[k : k + 40, m : m + 40]
        )
        expected = host.copy()
        expected[i : i + 40, j : j + 40] = source.copy()
        bridge.copy_into(x, source, index=(slice(i, i + 40), slice(j, j + 40)))
        assert np.array_equal(host, expected)


@pytest.mark.parametrize("dtype", ["uint8", "float64", "int64"])
def test_there_is_no_temporary(dtype):
    source, x = np.ones((1024, 2048), dtype).T, np.zeros((2, 2048, 1024), np.float32)
    bridge.copy_into(x, source, index=0)
    tracemalloc.start()
    bridge.copy_into(x, source, index=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert x.all() and peak < x[1].nbytes / 4


@pytest.mark.parametrize("backend", queueing_backends())
def test_unfinished_work_falls_under_the_policy(backend):
    x = np.zeros((), np.float32)
    with pytest.raises(bridge.HostSyncError, match="copy_into"):
        bridge.copy_into(x, pending(backend), sync="raise")
    assert x == 0
    bridge.copy_into(x, pending(backend), sync="allow")
    assert x == pytest.approx(3)


@needs("torch")
class TestTorch:
    def test_autograd_is_told(self):
        weight, saved = torch.ones(2, requires_grad=True), torch.ones(2)
        loss = (weight * saved).sum()
        bridge.copy_into(saved, np.zeros(2))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    def test_weights_load_only_where_no_gradient_is_recorded(self):
        layer, weights = torch.nn.Linear(2, 1), {"weight": np.ones((1, 2)), "bias": np.ones(1)}
        with pytest.raises(bridge.GradientError, match="no_grad"):
            bridge.copy_into(dict(layer.named_parameters()), weights)
        with torch.no_grad():
            bridge.copy_into(dict(layer.named_parameters()), weights)
        assert layer(torch.ones(2)).item() == 3 and layer.weight.requires_grad and layer.weight.is_leaf

    def test_neither_storage_is_locked(self):
        x, source = torch.zeros(2), torch.ones(2, dtype=torch.float64)
        bridge.copy_into(x, source)
        assert x.untyped_storage().resizable() and source.untyped_storage().resizable()

    def test_lazy_flags_are_honoured(self):
        x = torch.zeros(2, dtype=torch.complex64).conj()
        bridge.copy_into(x, torch.tensor([1j, 2j]).conj())
        bridge.copy_into(x, 3j, index=1)
        assert x.tolist() == [-1j, 3j]

    def test_a_trace_records_the_write(self):
        from torch.fx.experimental.proxy_tensor import make_fx

        def program(x, y):
            out = torch.zeros_like(x)
            bridge.copy_into(out, y * 2)
            return out + x

        assert make_fx(program)(torch.ones(2), torch.ones(2))(torch.zeros(2), torch.full((2,), 5.0)).tolist() == [
            10,
            10,
        ]


@needs("tensorflow")
def test_a_variable_takes_every_index_that_numpy_does():
    slices = [slice(np.array(1), None), slice(np.uint8(1), np.int64(3)), slice(-(2**70), 2**70), slice(0, 9, 2**70)]
    cases = [("float32", (4, 3), index) for index in (*slices, (..., slice(1, 2**70)), slice(tf.constant(1), None))]
    cases += [("float8_e5m2", (2,), [1]), ("float8_e5m2", (2,), 1), ("float32", (1,) * 9, 0)]
    for dtype, shape, index in cases:
        first, variable = np.zeros(shape, dtype_named(dtype)), tf.Variable(np.zeros(shape, dtype_named(dtype)))
        expected = first.copy()
        expected[index] = 1
        bridge.copy_into([first, variable], [np.asarray(expected[index])] * 2, index=index)
        assert first.tobytes() == variable.numpy().tobytes() == expected.tobytes()


@needs("torch")
@pytest.mark.parametrize("dtype", ["uint16", "uint64", "float8_e5m2"])
def test_torch_writes_rows_of_dtypes_that_it_cannot_scatter(dtype):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Passing(TorchDispatchMode):  # under a mode, as on a GPU, torch does the writing
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            return function(*args, **(kwargs or {}))

    x, values = torch.zeros(2, dtype=getattr(torch, dtype)), torch.ones(1).to(getattr(torch, dtype))
    with Passing():
        bridge.copy_into(x, values, index=[1])
    assert x.float().tolist() == [0, 1]


def test_a_masked_index_is_refused():
    x, hidden = np.zeros(3), np.ma.array(1, mask=True)
    for index, source in ((np.ma.array([0, 1], mask=[0, 1]), [1, 2]), (hidden, 1), (slice(hidden, None), [1, 2])):
        with pytest.raises(bridge.InvalidArgumentError, match="masked"):
            bridge.copy_into(x, source, index=index)
    assert not x.any()


def test_a_container_that_hands_out_copies_is_refused(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros(2))
    first = np.zeros(2)
    with np.load(tmp_path / "a.npz") as file, pytest.raises(bridge.UnsupportedArrayError, match="would be lost"):
        bridge.copy_into([first, file], [np.ones(2), {"x": np.ones(2)}])
    assert not first.any()
