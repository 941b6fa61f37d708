"""Uploads, downloads, the pinned pool, `fetch` and `prefetch`."""

import itertools
import threading
import weakref

import gpu
import numpy as np
import pytest
from gpu import (
    ORDERING,
    WITH_STREAMS,
    Slow,
    assert_all,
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
from oracle import assert_same, random_bits, torch

import tensorbridge as bridge

MEGABYTE = 1 << 18  # of float32
EACH_WITH_STREAMS = pytest.mark.parametrize("name", WITH_STREAMS)


def to_gpu(x, name, **options):
    return bridge.convert(x, name, device="cuda", **options)


@pytest.mark.parametrize("count", [64, MEGABYTE, 10 * MEGABYTE])
@pytest.mark.parametrize("pin", [False, True])
@pytest.mark.parametrize("name", ORDERING)
def test_an_upload_has_read_its_source_and_has_not_waited(name, pin, count):
    require("torch", name)
    source = torch.empty(count, pin_memory=pin)
    for is_warm in (False, True):
        value = serial()
        source[...] = value
        with Slow(name, "torch") as slow:
            result = to_gpu(source, name, sync="raise")
            source.zero_()
        assert slow.waits == 0 or not (is_warm or gpu.ON_STANDIN)
        assert_all(read(result), value)


@EACH_WITH_STREAMS
def test_casts_and_layouts_ride_in_the_chunks(name, small_pool):
    require(name)
    rng = np.random.default_rng(0)
    for shape in [(7,), (300_001,), (3, 70_000), (50, 31, 40), (40_000, 3)]:
        values = rng.integers(0, 100, shape).astype(np.float32)
        views = [values, values.T, values[::-1], values[..., ::2], values.astype(">f4")]
        for view, dtype, order in itertools.product(views, ("float32", "int8", "float64"), "KF"):
            x = to_gpu(view, name, dtype=dtype, order=order, sync="allow")
            there = read(x)
            assert_same(there, view.astype(dtype))
            assert there.flags.f_contiguous if order == "F" else there.flags.c_contiguous
            for back_as, back_order in [(None, "K"), ("float16", "C"), (None, "F")]:
                back = bridge.to_numpy(x, dtype=back_as, order=back_order, sync="allow")
                assert_same(back, view.astype(back_as or dtype))
                assert back.flags[order if back_order == "K" != order else back_order.replace("K", "C")]


@EACH_WITH_STREAMS
def test_a_transposed_download_needs_no_kernel(name):
    require(name)
    values = random_bits((3, 4, 5), "float32")
    x = upload(name, values)
    for axes in itertools.permutations(range(3)):
        view = x.permute(axes) if name == "torch" else x.transpose(axes)
        assert bridge.explain(view, "numpy").copies == 1
        for target in ("numpy", "torch", "jax"):
            assert_same(read(bridge.convert(view, target, device="cpu", sync="allow")), values.transpose(axes))


@EACH_WITH_STREAMS
def test_a_value_that_does_not_fit_names_its_leaf(name):
    require(name, "jax")
    tree = {"fine": upload(name, np.arange(3)), "big": upload(name, np.array([2**40]))}
    with pytest.raises(bridge.LossyConversionError, match=r"tree\['big'\].*1099511627776"):
        bridge.convert_tree(tree, "jax", device="cpu", sync="allow")
    with pytest.raises(bridge.LossyConversionError, match="1099511627776"):
        bridge.to_jax(tree["big"], device="cpu", sync="allow")


@pytest.mark.parametrize("extra", [[], [object()]], ids=["only arrays", "with other leaves"])
@pytest.mark.parametrize("target", ["numpy", "torch", "jax"])
@EACH_WITH_STREAMS
def test_a_tree_waits_once(name, target, extra):
    require(name, target)
    values = [serial() for _ in range(50)]
    with Slow(name) as slow, pytest.warns(bridge.HostSyncWarning, match="convert_tree") as caught:
        tree = [slow.array(name, value) for value in values]
        result = bridge.convert_tree([*tree, tree[0], tree[1][:], *extra], target, device="cpu")
    assert slow.waits == 1 == len(caught)
    assert [read(leaf)[-1] for leaf in result[:50]] == values and result[50] is result[0] and result[51] is result[1]


@gpu.needs_standin
def test_a_tree_of_jax_arrays_starts_every_copy_first(monkeypatch):
    require("jax")
    tree, calls = [upload("jax", np.full(4, n, np.float32)) for n in range(5)], []
    for method in ("copy_to_host_async", "block_until_ready"):
        original = getattr(type(tree[0]), method)
        monkeypatch.setattr(type(tree[0]), method, lambda x, f=original, name=method: calls.append(name) or f(x))
    assert [leaf[0] for leaf in bridge.convert_tree(tree, "numpy", sync="allow")] == [0, 1, 2, 3, 4]
    assert calls[:5] == ["copy_to_host_async"] * 5


class TestPool:
    @EACH_WITH_STREAMS
    def test_a_block_is_reused_only_after_its_copies(self, name, small_pool):
        require(name)
        values, pinned = [serial() for _ in range(40)], gpu.pinned_bytes()
        with own_stream(name):
            with Slow(name):
                results = [to_gpu(np.full(10_000, value, np.float32), name, sync="allow") for value in values]
            assert [set(read(x)) for x in results] == [{value} for value in values]
        assert not gpu.ON_STANDIN or gpu.pinned_bytes() - pinned == 4 << 17

    @EACH_WITH_STREAMS
    def test_the_plan_and_the_policy_say_when_it_has_run_out(self, name, small_pool):
        require(name)
        values, refused = np.arange(20_000, dtype=np.float32), 0
        with Slow(name) as slow:
            for _ in range(8):
                if bridge.explain(values, name, device="cuda").syncs is False:
                    to_gpu(values, name, sync="raise")
                else:
                    with pytest.raises(bridge.HostSyncError, match=r"upload has to wait.*prefetch"):
                        to_gpu(values, name, sync="raise")
                    refused += 1
        assert (slow.waits, refused) == (0, 4)

    @EACH_WITH_STREAMS
    def test_waiting_for_its_own_chunks_is_no_sync(self, name, small_pool):
        require(name)
        values = np.arange(MEGABYTE, dtype=np.float32)
        assert bridge.explain(values, name, device="cuda").syncs is None
        assert_same(read(to_gpu(values, name, sync="raise")), values)

    @gpu.needs_standin
    @EACH_WITH_STREAMS
    def test_without_pinned_memory(self, name, small_pool):
        require(name)
        gpu.driver.standin_refuse_to_pin(True)
        try:
            for count in (8, MEGABYTE):
                values = np.arange(count, dtype=np.float32)
                assert bridge.explain(values, name, device="cuda").syncs is None
                with Slow(name), pytest.raises(bridge.HostSyncError):
                    to_gpu(values, name, sync="raise")
                x = to_gpu(values[::-1], name, sync="allow")
                with Slow(name) as slow:
                    future = bridge.fetch(x)
                assert slow.waits == 0
                for back in (future.result(), *bridge.convert_tree([x, x[:]], "numpy", sync="allow")):
                    assert_same(back, values[::-1])
        finally:
            gpu.driver.standin_refuse_to_pin(False)

    @EACH_WITH_STREAMS
    def test_threads_share_it(self, name, small_pool):
        require(name)
        wrong = []

        def work(seed):
            with own_stream(name):
                for count in np.random.default_rng(seed).integers(1, 60_000, 60):
                    values = np.full(count, seed * 100_000 + count, np.float32)
                    back = bridge.to_numpy(to_gpu(values, name, sync="allow"), sync="allow")
                    wrong.append(not np.array_equal(back, values))

        threads = [threading.Thread(target=work, args=(seed,)) for seed in range(6)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert wrong == [False] * 360


class TestFetch:
    @pytest.mark.parametrize("count", [64, 40_000], ids=["little", "much"])
    @EACH_WITH_STREAMS
    def test_it_has_the_values_as_of_the_call(self, name, count, small_pool):
        require(name)
        value = serial()
        with own_stream(name):
            with Slow(name) as slow:
                arrays = [slow.array(name, value, (count,)) for _ in range(3)]
                future = bridge.fetch({"arrays": arrays, "first": arrays[0][0]}, scalars=True)
                for x in arrays:
                    queue_write(x, 0)
            assert slow.waits == 0
            assert_all(read(arrays[-1]), 0)
        assert_all(np.stack(future.result()["arrays"]), value)
        assert type(future.result()["first"]) is float and future.result()["first"] == value

    def test_it_lets_its_source_go(self):
        require("torch")
        with Slow("torch") as slow:
            x = slow.array("torch", 1)
            future, storage = bridge.fetch(x), weakref.ref(x.untyped_storage())
            del x
            assert storage() is None
        assert_all(future.result(), 1)

    def test_from_jax(self):
        require("torch", "jax")
        value = serial()
        with Slow("torch") as slow:
            x = slow.array("jax", value)
            future = bridge.fetch(x)
            x.delete()
        assert slow.waits == 0
        assert_all(future.result(), value)

    @EACH_WITH_STREAMS
    def test_a_cancelled_one_does_not_land_in_an_upload(self, name, small_pool):
        require(name)
        from tensorbridge._features import _fetch_worker

        gate = threading.Event()
        _fetch_worker.submit(0, gate.wait)  # so the next can be cancelled
        stalled, other = own_stream(name), own_stream(name)
        with stalled:
            slow = Slow(name)
        with slow:
            with stalled:
                stream, future = stream_of(name), bridge.fetch(slow.array(name, 1, (30_000,)))
            assert future.cancel()
            gate.set()
            while _fetch_worker._worker._queue:
                gate.wait()
            with other:
                slow.stall(stream_of(name))
                uploads = [to_gpu(np.full(30_000, 3, np.float32), name, sync="raise") for _ in range(3)]
            gpu.call("cuStreamSynchronize", stream)
        with other:
            assert_all(np.stack([read(x) for x in uploads]), 3)


def refilled(values, count=64):
    """A loader that has one buffer."""
    buffer = np.empty(count, np.float32)
    for value in values:
        buffer[...] = value
        yield {"x": buffer, "name": str(value)}


class TestPrefetch:
    @race
    @EACH_WITH_STREAMS
    def test_the_loop_reads_behind_the_upload_and_the_host_does_not_wait(self, name):
        require(name)
        values = [serial() for _ in range(6)]
        with own_stream(name), Slow(name) as slow:
            batches = bridge.prefetch(refilled(values), name, device="cuda")
            seen = [queue_read(batch["x"], stream_of(name)) for batch in batches]
            assert slow.count() == 0
            seen = np.array([result()[0] for result in seen])
        assert_all(seen, values)

    @EACH_WITH_STREAMS
    def test_uploads_overtake_a_busy_stream_and_spare_what_it_will_read(self, name):
        require(name)
        values, seen, overtook, side = [serial() for _ in range(8)], [], [], side_stream(name)
        with own_stream(name):
            batches = iter(bridge.prefetch(refilled(values), name, device="cuda"))
            next(batches)
            with Slow(name) as slow:
                for batch in batches:
                    seen.append(queue_read(batch["x"], stream_of(name)))
                    gpu.call("cuStreamSynchronize", side)
                    overtook.append(not slow.is_over())
            assert all(overtook)
            assert_all(np.array([result()[0] for result in seen]), values[1:])

    @pytest.mark.parametrize("target", [*ORDERING, "numpy"])
    @pytest.mark.parametrize("source", [*WITH_STREAMS, "numpy"])
    def test_every_pair(self, source, target):
        require(source, target)
        values = [serial() for _ in range(5)]

        def on_device():
            buffer = upload(source, np.zeros(64, np.float32))
            for value in values:
                queue_write(buffer, value)
                yield {"x": buffer}

        loader = refilled(values) if source == "numpy" else on_device()
        with own_stream(target):
            batches = list(bridge.prefetch(loader, target, device="cpu" if target == "numpy" else "cuda"))
            assert [read(batch["x"])[0] for batch in batches] == values
        assert {gpu.device_number(batch["x"]) for batch in batches} == {None if target == "numpy" else 0}

    @EACH_WITH_STREAMS
    def test_cuda_means_the_callers_device(self, name):
        require(name, devices=2)
        with torch.cuda.device(1) if name == "torch" else gpu.cupy.cuda.Device(1):
            [batch] = bridge.prefetch(refilled([5]), name, device="cuda")
            assert gpu.device_number(batch["x"]) == 1 and read(batch["x"])[0] == 5


def side_stream(name):
    from tensorbridge.backends import Device, _registry

    with _registry.get(name)._background_hooks().side_stream(Device("cuda", 0)):
        return stream_of(name)
