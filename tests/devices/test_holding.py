"""Memory is held until every stream that was given work on it has finished, no longer, and for good after an error."""

import itertools
import weakref

import gpu
import numpy as np
import pytest
from gpu import (
    ORDERING,
    WITH_STREAMS,
    Slow,
    address,
    assert_all,
    cupy,
    eventually,
    jax_step,
    own_stream,
    queue_read,
    queue_write,
    read,
    require,
    serial,
    stream_of,
    upload,
)
from oracle import jax, run_python, torch

import tensorbridge as bridge

A_FEW = 12 * 512  # arrays, as the allocators round them
ZEROS = np.zeros(64, np.float32)


def full(name, value):
    return upload(name, np.full(64, value, np.float32))


def empty(name):
    return torch.empty(64, device="cuda") if name == "torch" else cupy.empty(64, np.float32)


def scribble(name):
    """Write to whatever the allocator hands out next."""
    arrays = [jax.device_put(ZEROS) if name == "jax" else empty(name) for _ in range(4)]
    for x in arrays if name != "jax" else ():
        queue_write(x, 0)
    return arrays


def donate(x):
    return jax_step(donates=True)(x, ZEROS)


class TestPrefetch:
    @pytest.mark.parametrize("options", [{}, {"donate": True, "writable": False}])
    @pytest.mark.parametrize("changes_stream", [False, True])
    @pytest.mark.parametrize(("source", "target"), list(itertools.product(ORDERING, WITH_STREAMS)))
    def test_a_dropped_batch_outlives_its_reads(self, source, target, changes_stream, options):
        require(source, target)
        values, seen, scratch = [serial() for _ in range(8)], [], []
        with own_stream(source):
            sources = [full(source, value) for value in values]
            batches = iter(bridge.prefetch((sources.pop(0) for _ in values), target, device="cuda", **options))
            seen.append(queue_read(next(batches), stream_of(target)))
            reader = own_stream(target if changes_stream else None)
            with reader:
                slow, reading = Slow(target), stream_of(target)
            with slow:
                for _ in values[1:]:
                    with reader:
                        batch = next(batches)
                    seen.append(queue_read(batch, reading))
                    gpu.overtake(reading)
                    del batch
                    scratch.append(scribble(source))
                    gpu.overtake(reading)
                assert_all(np.array([result()[0] for result in seen]), values)

    @pytest.mark.parametrize("target", [*ORDERING, "numpy"])
    @pytest.mark.parametrize("source", WITH_STREAMS)
    def test_a_loader_may_drop_what_the_loops_stream_made(self, source, target):
        require(source, target)
        values, batches = [serial() for _ in range(6)], []
        with own_stream(source):
            sources = [empty(source) for _ in values]
            for n, value in enumerate(values):
                queue_write(sources[n], value)
            loader = (sources.pop(0) for _ in values)
            for batch in bridge.prefetch(loader, target, device="cpu" if target == "numpy" else "cuda"):
                batches.append((batch, scribble(source)))
                gpu.call("cuStreamSynchronize", stream_of(source))
            assert_all(np.array([read(batch)[0] for batch, _ in batches]), values)

    @pytest.mark.parametrize("target", [*ORDERING, "numpy"])
    @pytest.mark.parametrize("name", WITH_STREAMS)
    def test_the_loader_has_the_stream_that_it_would_have_had(self, name, target):
        require(name, target)
        with own_stream(name):
            loader = (stream_of(name) for _ in range(2))
            device = "cpu" if target == "numpy" else "cuda"
            assert list(bridge.prefetch(loader, target, device=device)) == [stream_of(name)] * 2

    def test_foreign_memory_keeps_its_subclass_on_another_stream(self):
        require("torch", "cupy")
        kind, value = type("Image", (torch.Tensor,), {}), serial()
        cupy.get_default_memory_pool().free_all_blocks()  # so that the batch's memory would be the next to be used
        sources = [torch.from_dlpack(full("cupy", value)).as_subclass(kind) for _ in range(2)]
        batches = iter(bridge.prefetch((sources.pop() for _ in range(2)), "torch", donate=True))
        next(batches)
        with own_stream("torch"):
            [batch] = batches
            assert type(batch) is kind
            with Slow("torch"):
                seen = queue_read(batch.as_subclass(torch.Tensor), stream_of("torch"))
                del batch
                scribble("cupy")
                gpu.overtake(stream_of("torch"))
                assert_all(seen(), value)


class TestDonation:
    @pytest.mark.parametrize("source", WITH_STREAMS)
    def test_a_source_that_was_donated_to_jax_can_still_be_read(self, source):
        require(source, "jax")
        value = serial()
        x = full(source, value)
        assert not bridge.explain(x, "jax", donate=True).shares
        donate(bridge.to_jax(x, donate=True)).block_until_ready()
        assert_all(read(x), value)

    @pytest.mark.parametrize("source", WITH_STREAMS)
    def test_but_not_one_that_was_shared_on_demand(self, source):
        require(source, "jax")
        x = full(source, serial())
        donate(bridge.to_jax(x, copy=False)).block_until_ready()
        assert_all(read(x), 0)

    @pytest.mark.parametrize("is_busy", [False, True])
    @pytest.mark.parametrize("target", WITH_STREAMS)
    def test_it_works_as_soon_as_a_view_is_gone(self, target, is_busy):
        require("jax", target)
        donate(full("jax", 0))
        with own_stream(target):
            for _ in range(20 if gpu.ON_STANDIN else 2):
                value = serial()
                x = full("jax", value)
                view = bridge.convert(x, target, writable=False)
                assert address(view) == address(x)
                with Slow(target):
                    seen = queue_read(view, stream_of(target))
                    if not is_busy:
                        seen()
                    del view
                    result = donate(x)
                assert x.is_deleted()
                assert_all(read(result), 0)
                assert_all(seen(), value)


class TestRelease:
    @pytest.mark.parametrize("copy", [False, True])
    @pytest.mark.parametrize(("source", "target"), list(itertools.permutations(ORDERING, 2)))
    def test_results_do_not_pile_up_on_idle_streams(self, source, target, copy):
        require(*ORDERING)
        with own_stream("torch"), own_stream("cupy"):
            before = gpu.live_bytes()
            for _ in range(200):
                bridge.convert(full(source, 1), target, copy=copy)
                assert gpu.live_bytes() - before <= A_FEW

    @pytest.mark.parametrize(("source", "target"), list(itertools.permutations(WITH_STREAMS)))
    def test_nor_do_copies_behind_a_busy_reader(self, source, target):
        require(*ORDERING)
        values, seen = [serial() for _ in range(100)], []
        with own_stream(source), own_stream(target):
            x, before = empty(source), gpu.live_bytes()
            with Slow(target) as slow:
                for value in values:
                    queue_write(x, value)
                    seen.append(queue_read(bridge.convert(x, target, copy=True), stream_of(target)))
                assert gpu.live_bytes() - before <= A_FEW and slow.count() == 0
                gpu.call("cuStreamSynchronize", stream_of(source))
                assert_all(np.array([result()[0] for result in seen]), values)


@gpu.needs_standin
class TestErrors:
    @pytest.mark.parametrize("failing", ["cuEventCreate", "cuEventRecord", "cuEventSynchronize", "cuStreamIsCapturing"])
    def test_memory_is_kept_until_a_wait_succeeds(self, failing):
        require("torch", "cupy")
        with own_stream("torch"), own_stream("cupy"):
            x = full("torch", 1)
            storage, result = weakref.ref(x.untyped_storage()), bridge.to_cupy(x)
            queue_read(result, stream_of("cupy"))
            with gpu.refusing(failing) as refusals:
                del x, result
                assert eventually(lambda: refusals() >= 3) and storage() is not None
        assert eventually(lambda: storage() is None)

    @pytest.mark.parametrize("knows_the_stream", [True, False])
    def test_the_transfer_guard_of_jax_neither_frees_nor_leaks(self, knows_the_stream):
        require("torch", "jax")
        run_python(
            f"""
            import sys, time, weakref, gpu, jax, numpy as np, tensorbridge as bridge
            if not {knows_the_stream}:
                sys.modules["jax.experimental.buffer_callback"] = None
            gpu.finish_everything()
            gpu.jax_step()(bridge.to_jax(gpu.upload("torch", np.ones(64, np.float32)))).block_until_ready()
            jax.config.update("jax_transfer_guard", "disallow_explicit")
            x = gpu.upload("torch", np.full(64, 7, np.float32))
            storage = weakref.ref(x.untyped_storage())
            with gpu.Slow("torch"):
                y = gpu.jax_step()(bridge.to_jax(x, copy=False))
                del x
                time.sleep(0.2)
                assert storage() is not None
            assert gpu.eventually(lambda: storage() is None)
            with jax.transfer_guard("allow"):
                gpu.assert_all(np.asarray(y), 7)
            """,
            PYTHONPATH=gpu.FOLDER,
        )

    def test_after_a_fault_every_call_gives_the_real_error_and_nothing_is_freed(self):
        require("torch", "cupy")
        run_python(
            """
            import ctypes, os, time, weakref, gpu, numpy as np, pytest, tensorbridge as bridge
            values = np.ones(64, np.float32)
            with gpu.own_stream("torch"), gpu.own_stream("cupy"), bridge.policy(sync="allow"):
                x, y, lent = (gpu.upload(name, values) for name in ("torch", "cupy", "torch"))
                storage, result = weakref.ref(lent.untyped_storage()), bridge.to_cupy(lent)
                calls = [
                    lambda: bridge.to_numpy(x),
                    lambda: bridge.to_numpy(y),
                    lambda: bridge.convert_tree([x, x[1:]], "numpy"),
                    lambda: bridge.fetch(x).result(),
                    lambda: bridge.convert(values, x),
                    lambda: bridge.is_ready(x),
                    lambda: bridge.to_cupy(x),
                ]
                kept = [call() for call in calls]
                gpu.call("standin_queue_fault", gpu.stream_of("torch"))
                for call in calls:
                    with pytest.raises(Exception, match="device-side assert"):
                        call()
                del lent, result
                time.sleep(0.2)
                assert storage() is not None
                os._exit(0)  # the frameworks abort when they cannot destroy their streams
            """,
            PYTHONPATH=gpu.FOLDER,
        )


def test_a_forked_child_is_told_why_it_cannot_use_the_gpu_and_can_use_the_host():
    require("torch", "cupy")
    done = run_python(
        """
        import os, gpu, numpy as np, pytest, torch, tensorbridge as bridge
        values = np.ones(64, np.float32)
        with gpu.own_stream("cupy"), bridge.policy(sync="allow"):
            x = bridge.to_torch(values, device="cuda")
            shared, future = bridge.to_cupy(x), bridge.fetch(x)
            future.result()
            if (child := os.fork()) == 0:
                del shared
                assert [batch.sum() for batch in bridge.prefetch([values], "torch")] == [64]
                assert bridge.fetch(torch.ones(2)).result().sum() == 2
                with pytest.raises(bridge.DeviceError, match="spawn"):
                    bridge.to_numpy(x)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
            assert bridge.to_numpy(shared).sum() == 64
        """,
        PYTHONPATH=gpu.FOLDER,
    )
    assert "Exception" not in done.stderr


def test_prefetch_on_the_host_does_not_start_cuda_and_so_leaves_forks_usable():
    require("torch", "cupy")
    run_python("""
        import os, cupy, numpy as np, torch, tensorbridge as bridge
        assert len(list(bridge.prefetch([np.ones(2)], "torch"))) == 1
        if (child := os.fork()) == 0:
            os._exit(int(bridge.to_cupy(np.ones(2)).get().sum()))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    """)


@gpu.needs_standin
def test_a_thread_of_xla_never_enters_the_interpreter():
    require("torch", "jax")
    run_python(
        """
        import threading, weakref, gpu, numpy as np, tensorbridge as bridge
        from tensorbridge._cuda import _leases
        threads, take_back = set(), _leases._releaser.take_back
        _leases._releaser.take_back = lambda hold: (threads.add(threading.current_thread().name), take_back(hold))
        step = gpu.jax_step()
        step(bridge.to_jax(gpu.upload("torch", np.ones(64, np.float32)))).block_until_ready()
        for copy in [False, True] * 3:
            x = gpu.upload("torch", np.full(64, 7, np.float32))
            storage = weakref.ref(x.untyped_storage())
            with gpu.Slow("torch"):
                y = step(bridge.to_jax(x, copy=copy))
                del x
            gpu.assert_all(np.asarray(y), 7)
            assert gpu.eventually(lambda: storage() is None and not _leases._holds)
        assert threads and threads <= {"MainThread", "tensorbridge-leases"}, threads
        """,
        PYTHONPATH=gpu.FOLDER,
    )


@gpu.needs_standin
def test_exit_while_jax_finishes_with_borrowed_memory():
    require("torch", "jax")
    run_python(
        """
        import atexit, ctypes, sys

        @atexit.register  # first, so it runs last
        def finish_the_work_and_keep_the_gil():
            ctypes.PyDLL(gpu.driver._name).standin_resume()
            ctypes.PyDLL(None).usleep(300_000)

        sys.setswitchinterval(5)
        import gpu, numpy as np, tensorbridge as bridge
        step, x = gpu.jax_step(), gpu.upload("torch", np.ones(64, np.float32))
        step(bridge.to_jax(x)).block_until_ready()
        gpu.Slow("torch").__enter__()
        y = step(bridge.to_jax(x, copy=False))
        """,
        PYTHONPATH=gpu.FOLDER,
    )
