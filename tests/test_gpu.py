"""On a real CUDA device: pytest -m gpu"""

import contextlib
import functools
import itertools

import numpy as np
import pytest
from oracle import assert_same, dtype_named, jax, jnp, random_bits, read, tf, torch

import tensorbridge as bridge

pytestmark = pytest.mark.gpu
FRAMEWORKS = ("torch", "cupy", "jax", "tensorflow", "mxnet")
ORDERING = ("torch", "cupy", "jax")
SIDE = 4096


@functools.cache
def can_use(name, device="cuda"):
    try:
        bridge.explain(np.ones(1, np.float32), name, device=device)
    except (bridge.DeviceError, bridge.BackendUnavailableError):
        return False
    return True


def require(*names, device="cuda"):
    for name in names:
        if not can_use(name, device):
            pytest.skip(f"{name} has no {device} device here")


def upload(name, values):
    if name == "torch":
        return torch.tensor(values, device="cuda")
    if name == "tensorflow":
        with tf.device("GPU:0"):
            return tf.identity(values)
    if name == "mxnet":
        import mxnet

        return mxnet.np.array(values, dtype=values.dtype, ctx=mxnet.gpu())
    return jax.device_put(values, jax.devices("cuda")[0]) if name == "jax" else __import__("cupy").array(values)


def download(x):
    return x.get() if type(x).__module__.startswith("cupy") else read(x)


@contextlib.contextmanager
def own_stream(name):
    """A stream that nothing else is implicitly ordered with."""
    if name == "torch":
        with torch.cuda.stream(torch.cuda.Stream()):
            yield
    elif name == "cupy":
        with __import__("cupy").cuda.Stream(non_blocking=True):
            yield
    else:
        yield


def slow(name, value):
    """A vector of `value`, some hundreds of milliseconds from now."""
    xp = {"torch": torch, "jax": jnp}.get(name) or __import__("cupy")
    options = {"device": "cuda"} if name == "torch" else {}
    matrix = xp.full((SIDE, SIDE), 1 / SIDE, dtype=xp.float32, **options)
    return xp.round(functools.reduce(xp.matmul, [matrix] * 30)[0] * SIDE) * value


@pytest.mark.parametrize("name", ["bool", "uint8", "float16", "float32"])
@pytest.mark.parametrize(("source", "target"), list(itertools.product(FRAMEWORKS, repeat=2)))
def test_device_to_device(source, target, name):
    require(source, target)
    values = random_bits((64, 32), name)
    for copy in (None, True, False):
        x = upload(source, values)
        plan, result = bridge.explain(x, target, copy=copy), bridge.convert(x, target, copy=copy, sync="allow")
        assert_same(download(result), values)
        assert bridge.shares_memory(x, result) == plan.shares == (copy is False or (copy is None and plan.copies == 0))


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_host_to_device_and_back(name):
    require(name)
    for array in bridge.testing.awkward_arrays().values():
        x = bridge.convert(array, name, device="cuda", sync="raise")
        assert_same(download(x), array)
        with pytest.raises(bridge.HostSyncError):
            bridge.to_numpy(x, sync="raise")
        assert_same(bridge.to_numpy(x, sync="allow"), array)


def test_conformance_of_cupy():
    require("cupy")
    bridge.testing.check_backend("cupy")


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(ORDERING, 2)))
def test_a_race_between_streams(source, target, copy):
    """The consumer reads at once, on a stream of its own. Unordered, it would see the memory's old contents."""
    require(source, target)
    with own_stream(source), own_stream(target):
        for value in (1, 2, 3):  # the first round also compiles, which may hide the race
            x = slow(source, value)
            result = bridge.convert(x, target, copy=copy, sync="raise") + 0
            assert value == 1 or not bridge.is_ready(x), "the host waited"
            assert (download(result) == value).all()


@pytest.mark.parametrize("target", ["cupy", "jax"])
def test_views_and_bfloat16_from_torch(target):
    require("torch", target)
    values = np.arange(64, dtype=np.float32).reshape(8, 8)
    x = upload("torch", values)
    for view, expected in [(x.T, values.T), (x[1:, ::3], values[1:, ::3]), (x.ravel()[1:], values.ravel()[1:])]:
        assert_same(download(bridge.convert(view, target, donate=True)), expected)
    assert_same(bridge.to_numpy(x.bfloat16(), sync="allow"), values.astype(dtype_named("bfloat16")))


@pytest.mark.parametrize("target", ["torch", "jax"])
def test_reversed_and_managed_memory_from_cupy(target):
    require("cupy", target)
    import cupy

    x = cupy.ndarray(64, np.float32, cupy.cuda.malloc_managed(256))
    x[...] = cupy.arange(64)
    assert download(bridge.convert(x[::-1], target)).tolist() == list(range(63, -1, -1))
    assert bridge.shares_memory(x, bridge.convert(x, target, copy=False))
    assert bridge.to_numpy(x, copy=False, sync="allow").ctypes.data == x.data.ptr


@pytest.mark.parametrize("target", ORDERING)
def test_pinned_memory_is_read_before_the_call_returns(target):
    require("torch", target)
    pinned = torch.ones(1 << 24).pin_memory()
    slow(target, 1)
    result = bridge.convert(pinned, target, device="cuda")
    pinned.zero_()
    assert download(result).all()


@pytest.mark.parametrize(("source", "target"), list(itertools.product(ORDERING, repeat=2)))
def test_a_second_gpu(source, target):
    require(source, target, device="cuda:1")
    result = bridge.convert(slow(source, 5), target, device="cuda:1")
    assert bridge.explain(result, target, device="cuda:1").route == "identity" and (download(result) == 5).all()


@pytest.mark.parametrize("name", ORDERING)
def test_fetch(name):
    require(name)
    for value in (1, 2):
        x = slow(name, value)
        future = bridge.fetch({"x": x, "more": [x[:n] for n in range(20)]})
        assert value == 1 or not future.done()
        x *= 0
        assert (future.result()["x"] == value).all()


@pytest.mark.parametrize("block", [float, int, bool, print, lambda x: x.item(), lambda x: x.tolist(), "{:.1f}".format])
@pytest.mark.parametrize("name", ORDERING)
def test_watch(name, block):
    require(name)
    x = slow(name, 1)[0]
    with bridge.watch() as watching:
        block(x)
    assert [(event.kind, event.backend, event.filename) for event in watching.events] == [("transfer", name, __file__)]


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_borrow_and_accepts(name):
    require(name)
    x = upload(name, np.ones((4, 4), np.float32))
    with bridge.borrow(x[:, ::2], "numpy", sync="allow") as loan:
        loan += 1
    result = bridge.accepts("numpy", sync="allow")(lambda array: array.sum(0))(x)
    assert result.device == x.device and download(result).tolist() == [8, 4, 8, 4]
