"""What the device tests judge by: data, addresses and host waits, from the driver and each framework's own calls.

The same calls serve a real GPU and the stand-in in tests/standin. Nothing here uses tensorbridge.
"""

import contextlib
import ctypes
import functools
import importlib
import importlib.util
import itertools
import os
import time
from ctypes import byref, c_int, c_size_t, c_void_p

import numpy as np
import pytest
from oracle import REQUIRED, _Lazy, jax, torch
from oracle import read as read_on_host

cupy = _Lazy("cupy")
WITH_STREAMS = ("torch", "cupy")
ORDERING = (*WITH_STREAMS, "jax")
SLOW_SECONDS = 0.15
FOLDER = os.path.dirname(__file__)


def _load_driver():
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return None if library.cuInit(0) else library


driver = _load_driver()
assert driver or not os.environ.get("TENSORBRIDGE_TEST_GPU"), "a CUDA device is required here, and there is none"
ON_STANDIN = hasattr(driver, "standin_pause")
needs_kernels = pytest.mark.skipif(ON_STANDIN, reason="the stand-in runs no kernels")
needs_standin = pytest.mark.skipif(not ON_STANDIN, reason="only the stand-in can be told to do this")
serial = functools.partial(next, itertools.count(1))  # values that no earlier test has left in memory


def call(name, *arguments):
    status = getattr(driver, name)(*(c_void_p(each) if isinstance(each, int) else each for each in arguments))
    assert status == 0, f"{name} failed with CUDA error {status}"


def created(name, *arguments):
    out = c_void_p()
    call(name, byref(out), *arguments)
    return out.value


@functools.cache
def device_count():
    return created("cuDeviceGetCount") or 0


@functools.cache
def can_use(name):
    if not (name in REQUIRED if REQUIRED else importlib.util.find_spec(name)):
        return False
    module = importlib.import_module(name)
    has_gpu = {
        "torch": lambda: module.cuda.is_available(),
        "cupy": lambda: True,
        "jax": lambda: module.default_backend() == "gpu",
        "tensorflow": lambda: module.config.list_physical_devices("GPU"),
        "mxnet": lambda: module.context.num_gpus(),
    }[name]()
    assert has_gpu or not REQUIRED, f"{name} is required here, and sees no GPU"
    return bool(has_gpu)


def require(*names, devices=1):
    for name in set(names) - {"numpy"}:
        if not can_use(name):
            pytest.skip(f"{name} has no GPU here")
    if device_count() < devices:
        pytest.skip(f"needs {devices} GPUs")


def make_current(number=0):
    call("cuCtxSetCurrent", created("cuDevicePrimaryCtxRetain", c_int(number)))


def finish_everything():
    for number in reversed(range(min(device_count(), 2))):
        make_current(number)
        call("cuCtxSynchronize")


# Arrays.


def framework_of(x):
    return type(x).__module__.partition(".")[0].replace("jaxlib", "jax")


def upload(name, values):
    """A finished array on the first GPU."""
    if name == "torch":
        x = torch.from_numpy(values.copy()).cuda()
    elif name == "cupy":
        x = cupy.empty(values.shape, values.dtype)
        x.set(values)
        cupy.cuda.get_current_stream().synchronize()
    elif name == "jax":
        x = jax.device_put(values, jax.devices("cuda")[0]).block_until_ready()
    elif name == "mxnet":
        mxnet = importlib.import_module(name)
        x = mxnet.np.array(values, dtype=values.dtype, ctx=mxnet.gpu())
    else:
        tf = importlib.import_module(name)
        with tf.device("GPU:0"):
            x = tf.identity(values)
    return x


def read(x):
    """As the framework itself reads it, behind whatever its current stream has queued."""
    if framework_of(x) == "cupy":
        with x.device:
            return x.get(order="A")
    if framework_of(x) == "torch" and x.dtype is not torch.bfloat16:
        return x.numpy(force=True)
    return read_on_host(x.cpu() if framework_of(x) == "torch" else x)


def address(x):
    name = framework_of(x)
    if name == "numpy":
        return x.ctypes.data
    return x.data_ptr() if name == "torch" else x.data.ptr if name == "cupy" else x.unsafe_buffer_pointer()


def device_number(x):
    """Where the driver says that the memory is; None for the host."""
    kind, number = c_int(), c_int()
    if driver.cuPointerGetAttribute(byref(kind), 2, c_void_p(address(x))) or kind.value == 1:
        return None
    call("cuPointerGetAttribute", byref(number), c_int(9), address(x))
    return number.value


def assert_all(values, expected):
    assert (values == expected).all(), f"wrong data: {np.ravel(values)[:4]} where {np.ravel(expected)[:4]} was due"


# Streams, and work on them.


def stream_of(name):
    return torch.cuda.current_stream().cuda_stream if name == "torch" else cupy.cuda.get_current_stream().ptr


def own_stream(name):
    """A stream that nothing else is implicitly ordered with. JAX has such streams already."""
    if name == "torch":
        return torch.cuda.stream(torch.cuda.Stream())
    return cupy.cuda.Stream(non_blocking=True) if name == "cupy" else contextlib.nullcontext()


class _Pinned:
    """Never reused, and allocated ahead, because allocating may wait."""

    SIZE = 16 << 20

    def __init__(self):
        start = created("cuMemHostAlloc", c_size_t(self.SIZE), c_int(1))
        self.rest = np.frombuffer((ctypes.c_char * self.SIZE).from_address(start), np.uint8)

    def take(self, count):
        piece, self.rest = self.rest[: 4 * count], self.rest[4 * count :]
        return piece.view(np.float32)


_pinned = functools.cache(_Pinned)


def pinned(count):
    return _pinned().take(count)


def pinned_bytes():
    return driver.standin_pinned_bytes() if ON_STANDIN else None


def queue_write(x, value, stream=None):
    """Fill a dense float32 array."""
    source = pinned(int(np.prod(x.shape)))
    source[...] = value
    stream = stream_of(framework_of(x)) if stream is None else stream
    call("cuMemcpyHtoDAsync_v2", address(x), address(source), source.nbytes, stream)


def queue_read(x, stream):
    """As a kernel would read it. The function that is returned waits, and gives what was seen."""
    seen = pinned(int(np.prod(x.shape)))
    call("cuMemcpyDtoHAsync_v2", address(seen), address(x), seen.nbytes, stream)

    def result():
        call("cuStreamSynchronize", stream)
        return seen

    return result


@functools.cache
def jax_step(*, donates=False):
    """A compiled program that needs no kernel. step(x) copies x, and with `donates`, step(x, y) copies y over x."""
    if donates:
        return jax.jit(lambda x, y: jax.numpy.copy(y), donate_argnums=0, keep_unused=True)
    return jax.jit(jax.numpy.copy)


def live_bytes():
    """What the three allocators have handed out on the first GPU."""
    in_jax = jax.devices("cuda")[0].memory_stats()["bytes_in_use"]
    return torch.cuda.memory_allocated(0) + cupy.get_default_memory_pool().used_bytes() + in_jax


def eventually(condition):
    """For what another thread brings about."""
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.001)
    return condition()


@functools.cache
def _ballast():
    """Two buffers, and how often copying between them takes SLOW_SECONDS."""
    nbytes = 256 if ON_STANDIN else 1 << 30
    arguments = (created("cuMemAlloc_v2", nbytes), created("cuMemAlloc_v2", nbytes), nbytes)
    for _ in range(2):
        started = time.perf_counter()
        call("cuMemcpyDtoDAsync_v2", *arguments, 0)
        call("cuStreamSynchronize", 0)
    return arguments, 1 if ON_STANDIN else min(int(SLOW_SECONDS / (time.perf_counter() - started)) + 1, 400)


@contextlib.contextmanager
def refusing(name):
    """Inside the block, the stand-in fails this call. It gives a function that says how often it has."""
    driver.standin_refuse(name.encode())
    try:
        yield driver.standin_refusals
    finally:
        driver.standin_refuse(b"")


def overtake(*slow):
    """Let all work run but that of these streams. Hardware does so by itself."""
    if ON_STANDIN:
        driver.standin_overtake((c_void_p * len(slow))(*slow), len(slow))


@functools.cache
def xla_compute_stream():
    """On the stand-in. An upload waits for it, which gives it away."""
    driver.standin_awaited_stream.restype = c_void_p
    driver.standin_awaited_stream()
    upload("jax", np.zeros(1, np.float32))
    return driver.standin_awaited_stream()


def resume():
    return ON_STANDIN and driver.standin_resume() & 1


class Slow:
    """Inside the block, the named frameworks' streams are busy with copies. Afterwards, `waits` has the host's waits.

    The stand-in counts them. On hardware it is 1 if the copies had ended when the block did.
    """

    def __init__(self, *names):
        self._streams = {stream_of(name) for name in names if name in WITH_STREAMS}
        self._events = []
        _ballast(), _pinned()

    def __enter__(self):
        if ON_STANDIN:
            driver.standin_pause()
            self._before = driver.standin_host_waits()
        for stream in self._streams:
            self.stall(stream)
        return self

    def stall(self, stream):
        arguments, count = _ballast()
        for _ in range(count):
            call("cuMemcpyDtoDAsync_v2", *arguments, stream)
        self._events.append(created("cuEventCreate", c_int(2)))
        call("cuEventRecord", self._events[-1], stream)

    def array(self, name, value, shape=(64,)):
        """It will be full of `value` when the copies have ended."""
        if name != "jax":
            x = torch.empty(shape, device="cuda") if name == "torch" else cupy.empty(shape, np.float32)
            queue_write(x, value)
            return x
        with own_stream("torch"):
            self.stall(stream_of("torch"))
            imported = jax.dlpack.from_dlpack(self.array("torch", value, shape))
        _kept_for_jax.append(imported)
        return jax.device_put(imported, may_alias=False)

    def is_over(self):
        return any(driver.cuEventQuery(c_void_p(event)) == 0 for event in self._events)

    def count(self):
        return driver.standin_host_waits() - self._before if ON_STANDIN else int(self.is_over())

    def __exit__(self, *exception):
        # A wait for one of XLA's threads shows as a pause that ran out.
        self.waits = self.count() + resume()
        assert self._events, "no stream was made slow, so on hardware no wait could be seen"


_kept_for_jax = []


class Capture:
    """Captures what is queued on a stream into a graph. Leaving the block fails if anything spoiled it."""

    def __init__(self, stream):
        self._stream = stream

    def __enter__(self):
        call("cuStreamBeginCapture_v2", self._stream, c_int(0))
        return self

    def __exit__(self, *exception):
        self._graph = c_void_p()
        call("cuStreamEndCapture", self._stream, byref(self._graph))

    def replay(self):
        call("cuGraphLaunch", created("cuGraphInstantiateWithFlags", self._graph, 0), self._stream)


def race(test):
    """Runs a test twice. The second is the control: the stand-in ignores every wait, and the data must be wrong."""

    @pytest.mark.usefixtures("control")
    @functools.wraps(test)
    def run(*instance, **arguments):
        if not control.active:
            return test(*instance, **arguments)
        with pytest.raises(AssertionError, match="wrong data"):
            test(*instance, **arguments)

    return run


class control:
    active = False
