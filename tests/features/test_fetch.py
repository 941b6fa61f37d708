import asyncio
import concurrent.futures
import threading

import numpy as np
import pytest
from oracle import BACKENDS, jax, make, mx, needs, pending, poke, queueing_backends, run_python

import tensorbridge as bridge
from tensorbridge._features import _fetch_worker

QUEUEING = pytest.mark.parametrize("backend", queueing_backends())


@pytest.mark.parametrize("backend", BACKENDS)
def test_finished_arrays_are_snapshots(backend):
    x = make(backend, np.zeros(3, np.uint8))
    future = bridge.fetch({"x": x, "again": [x], "step": 7, "name": "a"})
    result = future.result()
    poke(x)
    assert isinstance(future, concurrent.futures.Future)
    assert (result["x"].tolist(), result["step"], result["name"]) == ([0, 0, 0], 7, "a")
    assert result["again"][0] is result["x"] and result["x"].flags.writeable


@QUEUEING
def test_it_returns_before_the_work_is_done_and_keeps_the_values_of_the_call(backend):
    overwrite = jax.jit(lambda v: v * 0, donate_argnums=0) if backend == "jax" else lambda v: v.__imul__(0)
    bridge.fetch(overwrite(pending(backend, [1, 2]))).result()
    x = pending(backend, [1, 2])
    with bridge.watch(sync="raise") as watching:
        future = bridge.fetch([x, pending(backend)])
        assert not future.done() and not bridge.is_ready(x)
        overwrite(x)
        assert [array.tolist() for array in future.result()] == [[1, 2], 3]
    assert watching.events == []


@QUEUEING
def test_many_small_arrays(backend):
    many = [pending(backend)] + [make(backend, np.float32(n)) for n in range(200)]
    assert bridge.fetch(many).result() == [3, *range(200)]


@QUEUEING
def test_awaiting_leaves_the_event_loop_running(backend):
    async def main():
        ticks, task = 0, asyncio.ensure_future(bridge.fetch(pending(backend)))
        while not task.done():
            ticks += 1
            await asyncio.sleep(0.001)
        return ticks, await task

    ticks, value = asyncio.run(main())
    assert ticks > 1 and value == 3


@needs("mxnet")
def test_an_error_in_mxnets_engine_reaches_the_result():
    run_python("""
        import time, mxnet as mx, pytest, tensorbridge as bridge
        for seconds_to_fail in (0, 0, 0.2):
            broken = mx.nd.random.normal(0, -1, (2, 2))
            time.sleep(seconds_to_fail)
            future = bridge.fetch(broken)
            with pytest.raises(mx.MXNetError):
                future.result()
        assert bridge.fetch(mx.np.ones(1)).result() == 1
    """)
    assert bridge.fetch(mx.np.empty((0, 2))).result().shape == (0, 2)


@needs("mxnet")
def test_no_call_swallows_the_error_that_mxnet_raises_only_once():
    run_python("""
        import time, mxnet as mx, numpy as np, pytest, tensorbridge as bridge
        calls = [
            bridge.to_numpy,
            lambda x: bridge.to_numpy([x, x]),
            lambda x: bridge.convert_tree({"a": x}, "numpy"),
            lambda x: bridge.fetch([x]).result(),
            lambda x: list(bridge.prefetch([x], "numpy")),
            lambda x: bridge.copy_into(np.zeros((2, 2), "f4"), x),
            bridge.accepts("numpy")(np.sum),
        ]
        for call in calls * 2:  # to be planned, and then from the cache
            broken = mx.nd.random.normal(0, -1, (2, 2))
            while not bridge.is_ready(broken):
                time.sleep(0.001)
            with pytest.raises(mx.MXNetError):
                call(broken)
    """)


@pytest.mark.skipif("jax" not in queueing_backends(), reason="needs an asynchronous JAX")
def test_an_error_in_a_jax_computation_reaches_the_result():
    def fail(x):
        raise ValueError("no such luck")

    program = jax.jit(lambda x: jax.pure_callback(fail, x, x))
    try:
        broken = program(pending("jax"))
    except jax.errors.JaxRuntimeError:
        pytest.skip("this JAX runs a program with a callback before it returns")
    with pytest.raises(Exception, match="no such luck"):
        bridge.fetch(broken).result()
    with pytest.raises(Exception, match="no such luck"):
        bridge.fetch(broken).result()  # now that it has failed
    assert bridge.fetch(pending("jax")).result() == 3


def test_a_leaf_that_cannot_be_fetched_is_named_at_once():
    class Masked:
        def __array__(self, dtype=None, copy=None):
            return np.ma.array([1], mask=True)

    with pytest.raises(bridge.UnsupportedArrayError, match=r"tree\['a'\]\[1\].*masked"):
        bridge.fetch({"a": [1, Masked()]})


@QUEUEING
def test_outstanding_memory_is_bounded(backend, monkeypatch):
    monkeypatch.setattr(_fetch_worker, "MAX_PENDING_BYTES", 10_000)
    futures = []
    for n in range(4):
        futures.append(bridge.fetch(pending(backend, [n] * 1000)))
        assert sum(not future.done() for future in futures) <= 2
    assert [future.result()[0] for future in futures] == [0, 1, 2, 3]


@QUEUEING
def test_cancelling_and_fetching_from_a_callback(backend, monkeypatch):
    first, second = bridge.fetch(pending(backend)), bridge.fetch(pending(backend))
    assert second.cancel()
    monkeypatch.setattr(_fetch_worker, "MAX_PENDING_FETCHES", 1)
    inner, called = [], threading.Event()
    first.add_done_callback(lambda _: (inner.append(bridge.fetch(pending(backend, 5))), called.set()))
    assert called.wait(60) and inner[0].result(60) == 5


@QUEUEING
def test_exit_with_fetches_pending(backend):
    done = run_python(f"""
        import oracle, tensorbridge as bridge
        for n in range(3):
            bridge.fetch(oracle.pending({backend!r}, n)).add_done_callback(lambda future: print(future.result()))
    """)
    assert done.stdout.split() == ["0.0", "1.0", "2.0"] and "Traceback" not in done.stderr


@QUEUEING
def test_the_cost_of_blocking_can_be_measured(backend):
    rows = bridge.bench.run_sync(backends=[backend], side=32, steps=2, repeats=3).sync
    assert len({row.work for row in rows}) == 7 and all(row.seconds > 0 for row in rows)


@QUEUEING
def test_scalars_arrive_as_python_numbers(backend):
    tree = {"loss": pending(backend), "step": np.int8(2), "done": np.array(True), "row": np.ones(1), "name": "a"}
    found = bridge.fetch(tree, scalars=True).result()
    assert [type(value) for value in found.values()] == [float, int, bool, np.ndarray, str] and found["step"] == 2
    assert type(bridge.fetch(tree).result()["step"]) is np.ndarray
    with pytest.raises(bridge.InvalidArgumentError):
        bridge.fetch(tree, scalars="yes")


@pytest.mark.parametrize("backend", queueing_backends())
def test_a_callback_that_exits_does_not_stop_later_fetches(backend):
    done = run_python(f"""
        import sys, oracle, tensorbridge as bridge
        bridge.fetch(oracle.pending({backend!r})).add_done_callback(lambda future: sys.exit(1))
        assert bridge.fetch(oracle.pending({backend!r})).result(timeout=60) == 3
    """)
    assert "SystemExit" in done.stderr


def test_a_future_that_was_finished_from_the_start_is_like_any_other():
    futures, called = [bridge.fetch(np.int8(n), scalars=True) for n in range(2)], []
    assert concurrent.futures.wait(futures).done == set(concurrent.futures.as_completed(futures)) == set(futures)
    futures[1].add_done_callback(called.append)
    assert called == futures[1:] and not futures[1].cancel() and futures[1].exception() is None

    async def main():
        return await futures[1]

    assert asyncio.run(main()) == 1 and "returned int" in repr(futures[0])
