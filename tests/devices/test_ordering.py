"""Races between streams, the lifetime of memory that is handed over, and graph capture."""

import ctypes
import gc
import itertools
import time
import weakref

import gpu
import numpy as np
import pytest
from gpu import (
    ORDERING,
    WITH_STREAMS,
    Capture,
    Slow,
    address,
    assert_all,
    cupy,
    own_stream,
    queue_read,
    queue_write,
    race,
    read,
    require,
    serial,
    stream_of,
    upload,
)
from oracle import jax, run_python, torch

import tensorbridge as bridge

PAIRS = list(itertools.permutations(WITH_STREAMS))


@race
@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize(("source", "target"), [*PAIRS, ("jax", "torch"), ("jax", "cupy")])
def test_the_consumer_reads_behind_the_producer(source, target, copy):
    require("torch", source, target)
    value = serial()
    with own_stream(source), own_stream(target):
        with Slow(source) as slow:
            result = bridge.convert(slow.array(source, value), target, copy=copy, sync="raise")
            seen = queue_read(result, stream_of(target))()
        assert_all(seen, value)


@race
@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("source", WITH_STREAMS)
def test_jax_reads_behind_the_producer(source, copy):
    require(source, "jax")
    value = serial()
    with own_stream(source):
        with Slow(source) as slow:
            result = bridge.to_jax(slow.array(source, value), copy=copy, sync="raise")
        assert_all(read(result), value)


@pytest.mark.parametrize(("source", "target"), [*PAIRS, ("torch", "jax"), ("cupy", "jax")])
def test_a_later_write_misses_a_copy(source, target):
    require(source, target)
    value = serial()
    with own_stream(source), own_stream(target):
        with Slow(source) as slow:
            x = slow.array(source, value)
            result = bridge.convert(x, target, copy=True)
            queue_write(x, 0)
        assert_all(read(x), 0)
        assert_all(read(result), value)


@race
@pytest.mark.parametrize("name", WITH_STREAMS)
def test_a_second_gpu(name):
    require(name, devices=2)
    value = serial()
    with own_stream(name):
        with Slow(name) as slow:
            result = bridge.convert(slow.array(name, value), name, device="cuda:1")
        assert_all(read(result), value)


@race
@pytest.mark.parametrize(("owner", "borrower"), PAIRS)
def test_the_owner_reads_behind_the_borrower(owner, borrower):
    require(owner, borrower)
    value = serial()
    with own_stream(owner), own_stream(borrower):
        x = upload(owner, np.zeros(64, np.float32))
        with Slow(borrower) as slow, bridge.borrow(x, borrower) as loan:
            queue_write(loan, value)
        assert slow.waits == 0
        assert_all(read(x), value)


class Foreign:
    """An array of a library that we have never heard of, with a stream of its own."""

    def __init__(self, x, stream, protocol):
        self.x, self.stream = x, stream
        if protocol == "interface":
            layout = {"shape": x.shape, "typestr": "<f4", "data": (address(x), False)}
            self.__cuda_array_interface__ = {"version": 3, "stream": stream.ptr, **layout}
        else:
            self.__dlpack__, self.__dlpack_device__ = self.export, x.__dlpack_device__

    def export(self, **options):
        with self.stream:
            return self.x.__dlpack__(**options)


@race
@pytest.mark.parametrize("protocol", ["interface", "dlpack"])
@pytest.mark.parametrize("target", WITH_STREAMS)
def test_a_foreign_producer(target, protocol):
    require("cupy", target)
    value, theirs = serial(), own_stream("cupy")
    with theirs:
        slow = Slow("cupy")
    with own_stream(target), slow:
        with theirs:
            foreign = Foreign(slow.array("cupy", value), theirs, protocol)
        result = bridge.convert(foreign, target, writable=False)
        seen = queue_read(result, stream_of(target))
    assert address(result) == address(foreign.x) and slow.waits == 0
    assert_all(seen(), value)


@race
@pytest.mark.parametrize("call", ["fetch", "cupy", "tree"])
def test_a_foreign_producers_stream_waits_for_a_copy(call):
    overwrite_after_a_copy(call, "interface")


@pytest.mark.parametrize("call", ["fetch", "cupy", "torch", "tree"])
def test_the_host_waits_for_a_copy_if_no_stream_is_named(call):
    overwrite_after_a_copy(call, "dlpack")


def overwrite_after_a_copy(call, protocol):
    require("cupy", "torch")
    calls = {"fetch": bridge.fetch, "tree": lambda x: bridge.convert_tree([x, x.x], "cupy", copy=True, sync="allow")[0]}
    start = calls.get(call, lambda x: bridge.convert(x, call, copy=True, sync="allow"))
    finish = (lambda future: future.result()) if call == "fetch" else read
    value, theirs = serial(), own_stream("cupy")
    with theirs:
        foreign = Foreign(upload("cupy", np.full(64, value, np.float32)), theirs, protocol)
    with own_stream("cupy"), own_stream("torch"):
        finish(start(foreign))
        gpu.finish_everything()
        with Slow("cupy") as slow:
            result = start(foreign)
            queue_write(foreign.x, 0, theirs.ptr)
            gpu.overtake(stream_of("cupy"))
        assert_all(finish(result), value)
        plan = bridge.explain(foreign, "cupy", copy=True)
    assert bool(slow.waits) == plan.syncs == ("names no stream" in str(plan)) == (protocol == "dlpack")


class Boxed:
    def __init__(self, inner):
        self.inner = inner


@pytest.fixture
def plug_in(request):
    """A framework that keeps CuPy arrays in boxes. It has a stream, or like TensorFlow it has none to offer."""
    require("torch", "cupy")
    from tensorbridge.backends import Capabilities, Device, _registry

    inner, has_stream = _registry.get("cupy"), request.param == "with a stream"
    box = type("Box", (Boxed,), {})
    can = {"orders_streams": has_stream, "names_stream": has_stream, "dlpack_devices": frozenset({"cuda"})}

    class PlugIn(bridge.Backend):
        name = f"plug-in {serial()}"
        adopt, resolve_device = None, staticmethod(inner.resolve_device)

        def owns(self, x):
            return type(x) is box

        def capabilities(self):
            return Capabilities(self.name, layout="forward", **can)

        def describe(self, x):
            return inner.describe(x.inner)._replace(backend=self.name)

        def export(self, x):
            return x.inner.get()

        def device_of(self, x):
            return Device("cuda", x.inner.device.id)

        def consumer_stream(self, device):
            return inner.consumer_stream(device) if has_stream else None

        def export_dlpack(self, x, stream):
            return inner.export_dlpack(x.inner, stream)

        def adopt_dlpack(self, capsule, device):
            return box(cupy.from_dlpack(capsule))

        def allocator(self, dtype, device):
            def allocate(shape, strides):
                x, start = inner.allocator(dtype, device)(shape, strides)
                return box(x), start

            return allocate

    bridge.register_backend(PlugIn())
    return PlugIn.name


@race
@pytest.mark.parametrize("plug_in", ["with a stream"], indirect=True)
def test_a_plug_in_that_names_its_stream_is_served_as_cupy_is(plug_in):
    value = serial()
    with own_stream("torch"), own_stream("cupy"):
        with Slow("torch", "cupy") as slow:
            shared = bridge.convert(slow.array("torch", value), plug_in, sync="raise")
            uploaded = bridge.convert(np.full(64, value, np.float32), plug_in, device="cuda", sync="raise")
        assert slow.waits == 0
        assert_all(np.stack(bridge.convert_tree([shared, uploaded], "numpy", sync="allow")), value)


@pytest.mark.parametrize("plug_in", ["with a stream"], indirect=True)
def test_and_its_prefetched_batches_outlive_their_reads(plug_in):
    values = [serial() for _ in range(8)]
    with own_stream("cupy"), Slow("cupy"):
        batches = iter(bridge.prefetch((np.full(64, value, np.float32) for value in values), plug_in, device="cuda"))
        seen = [queue_read(next(batches).inner, stream_of("cupy"))]
        with own_stream("cupy"):
            for batch in batches:
                seen.append(queue_read(batch.inner, stream_of("cupy")))
                gpu.overtake(stream_of("cupy"))
            assert_all(np.array([result()[0] for result in seen]), values)


@pytest.mark.parametrize("plug_in", ["without a stream"], indirect=True)
def test_a_consumer_without_streams_gets_finished_work(plug_in):
    value = serial()
    with own_stream("torch"), Slow("torch") as slow:
        x = slow.array("torch", value)
        with pytest.raises(bridge.HostSyncError):
            bridge.convert(x, plug_in, sync="raise")
        assert slow.count() == 0
        assert_all(read(bridge.convert(x, plug_in, sync="allow").inner), value)
        bridge.convert(x, plug_in, sync="raise")


def overwrite_freed_memory(name):
    """Whatever the allocator hands out next is written at once."""
    zeros = np.zeros(64, np.float32)
    arrays = [jax.device_put(zeros) if name == "jax" else upload(name, zeros) for _ in range(4)]
    return {address(x) for x in arrays}


def reuses(source, target, convert):
    """Whether the producer reuses memory that the consumer has dropped, but not yet read."""
    value = serial()
    with own_stream(source), own_stream(target):
        x = upload(source, np.full(64, value, np.float32))
        with Slow(target):
            result = convert(x)
            where, seen = address(result), queue_read(result, stream_of(target))
            del x, result
            reused = where in overwrite_freed_memory(source)
            assert reused or (seen() == value).all()
    return reused


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize(("source", "target"), [*PAIRS, ("jax", "torch"), ("jax", "cupy")])
def test_memory_outlives_the_consumers_queued_reads(source, target, copy):
    require(source, target)
    assert not reuses(source, target, lambda x: bridge.convert(x, target, copy=copy, sync="raise"))


def test_which_the_direct_call_does_not_ensure():
    require("torch", "cupy")
    assert reuses("cupy", "torch", torch.from_dlpack)


@pytest.mark.parametrize("options", [{}, {"copy": False}])
@pytest.mark.parametrize("source", WITH_STREAMS)
def test_steps_of_jax_each_see_their_own_batch(source, options):
    require(source, "jax")
    if gpu.ON_STANDIN:
        compute = gpu.xla_compute_stream()

        def step(batch):
            return queue_read(batch, compute)
    else:
        matrix = jax.numpy.full((4096, 4096), 1 / 4096, "float32")
        slowly = jax.jit(lambda x, m: x * jax.lax.fori_loop(0, 200, lambda _, y: y @ m, m).max().astype(bool))

        def step(batch):
            return slowly(batch, matrix).__array__

    values, results = [serial() for _ in range(4)], []
    step(bridge.to_jax(upload(source, np.zeros(64, np.float32))))()  # it compiles
    apart = own_stream(source)
    with apart:
        slow = Slow(source)
    with slow:
        for value in values:
            batch = upload(source, np.full(64, value, np.float32))
            before = slow.count()
            results.append(step(bridge.to_jax(batch, sync="raise", **options)))
            assert slow.count() == before and not slow.is_over()
            gpu.call("cuStreamSynchronize", stream_of(source))
            del batch
    for result, value in zip(results, values, strict=True):
        assert_all(result(), value)


@pytest.mark.parametrize("target", ["cupy", "jax"])
def test_and_is_then_given_back(target):
    require("torch", target)
    with own_stream("torch"), own_stream(target):
        x = upload("torch", np.ones(64, np.float32))
        storage = weakref.ref(x.untyped_storage())
        result = bridge.convert(x, target, copy=False)
        del x
        assert storage() is not None
        del result
    deadline = time.monotonic() + 60
    while storage() is not None and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.01)
    assert storage() is None


def test_exit_with_everything_in_flight():
    require(*ORDERING)
    done = run_python("""
        import itertools, cupy, numpy as np, torch, tensorbridge as bridge
        with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
            x = bridge.to_torch(np.ones(64, np.float32), device="cuda")
            kept = [bridge.convert(x, target, copy=copy) for target in ("cupy", "jax") for copy in (False, True)]
            bridge.to_torch(bridge.to_jax(x))
            bridge.fetch(kept)
            batches = iter(bridge.prefetch(itertools.repeat(np.ones(3)), "cupy"))
            next(batches)
    """)
    assert "Traceback" not in done.stderr and "Exception" not in done.stderr


class TestCapture:
    @pytest.mark.parametrize("name", WITH_STREAMS)
    def test_a_query_spoils_it(self, name):
        require(name)
        with own_stream(name), pytest.raises(AssertionError, match="cuStreamEndCapture"), Capture(stream_of(name)):
            gpu.driver.cuStreamQuery(ctypes.c_void_p(stream_of(name)))

    @pytest.mark.parametrize("capturing", WITH_STREAMS)
    @pytest.mark.parametrize(("source", "target"), list(itertools.product(WITH_STREAMS, repeat=2)))
    def test_sharing_does_not(self, source, target, capturing):
        require(source, target, capturing)
        x, value = upload(source, np.zeros(64, np.float32)), serial()
        gpu.pinned(0)
        with own_stream(capturing):
            with Capture(stream_of(capturing)) as graph:
                bridge.explain(x, target), bridge.is_ready(x), bridge.convert_tree([x], target), bridge.convert(x, x)
                result = bridge.convert(x, target)
                assert bridge.shares_memory(x, result)
                queue_write(result, value, stream_of(capturing))
                del result
            assert_all(read(x), 0)
            graph.replay()
            gpu.finish_everything()
        assert_all(read(x), value)

    def test_a_copy_is_replayed(self):
        require("torch", "cupy")
        with own_stream("torch"):
            x = upload("torch", np.zeros(64, np.float32))
            with cupy.cuda.Stream.from_external(torch.cuda.current_stream()):
                with Capture(stream_of("torch")) as graph:
                    result = bridge.to_cupy(x, copy=True)
                for value in (serial(), serial()):
                    queue_write(x, value)
                    graph.replay()
                    assert_all(read(result), value)

    @pytest.mark.parametrize("name", WITH_STREAMS)
    def test_a_transfer_is_refused(self, name):
        require(name)
        values = np.ones(4, np.float32)
        x = upload(name, values)
        calls = [lambda: bridge.convert(values, x), lambda: bridge.to_numpy(x), lambda: bridge.fetch(x)]
        with own_stream(name), Capture(stream_of(name)), bridge.policy(sync="allow"):
            for call in [*calls, lambda: bridge.convert_tree([x, x[1:]], "numpy")]:
                with pytest.raises(bridge.DeviceError, match="graph is being captured"):
                    call()

    def test_our_threads_do_not_spoil_it(self):
        require("torch", "cupy")
        stream = own_stream("cupy")
        with Slow("torch") as slow:
            futures = [bridge.fetch(slow.array("torch", value)) for value in (1, 2)]
            with Capture(stream.ptr):
                gpu.resume()
                assert [future.result()[0] for future in futures] == [1, 2]
