"""Lifetimes, leaks, threads, fork and interpreter exit."""

import contextlib
import gc
import itertools
import os
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from oracle import BACKENDS, aligned, among, assert_same, forget, make, needs, read, run_python

import tensorbridge as bridge
from tensorbridge._core import _dlpack
from tensorbridge._native import accelerator
from tensorbridge._runtime._cache import request_at

VALUES = np.arange(4096, dtype=np.float32)
PAIRS = list(itertools.permutations(BACKENDS, 2))


def eventually(condition):
    """JAX and MXNet let go of memory on their own threads, a little later."""
    for _ in range(200):
        gc.collect()
        if condition():
            return True
        for backend in among("jax"):
            make(backend, VALUES)
        time.sleep(0.01)
    return False


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_a_shared_result_keeps_the_memory(source, target):
    results = [bridge.convert(make(source, VALUES), target, copy=False) for _ in range(3)]
    churn = [make(source, VALUES * 0) for _ in range(20)]
    for result in results:
        assert_same(result, VALUES)
    assert not read(churn[0]).any()


@pytest.mark.parametrize("target", BACKENDS[1:])
def test_and_frees_it_with_the_last_holder(target):
    for _ in range(2):
        array = aligned(VALUES)
        alive, result = weakref.ref(array.base), bridge.convert(array, target, copy=False)
        del array
        assert alive() is not None
        del result
        assert eventually(lambda alive=alive: alive() is None)


def allocated_blocks():
    """Without Python's cache of attributes, which keeps up to 4,096 of the names that C code makes for each lookup."""
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    return sys.getallocatedblocks()


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_reference_counts_stay_flat(source, target):
    x, odd = make(source, VALUES[:16]), aligned(VALUES[:16], 1)
    watched = (x, odd, VALUES.dtype, type(x))
    cached = accelerator is not None and "mxnet" not in (source, target)

    def work(rounds):
        for n in range(rounds):
            bridge.convert(x, target, copy=False), bridge.convert(x, target, copy=True)
            if n % 50 == 0:
                bridge.convert_tree([x, x, odd], target)
                _dlpack.from_view(odd)  # a capsule that nobody consumes
                with contextlib.suppress(bridge.CopyRequiredError):
                    bridge.convert(odd, target, copy=False)

    work(51)
    gc.collect()
    counts, blocks = [sys.getrefcount(each) for each in watched], allocated_blocks()
    work(5000 if cached else 400)

    def grown():
        return [sys.getrefcount(each) - count for each, count in zip(watched, counts, strict=True)]

    assert eventually(lambda: max(grown()) <= 4 and allocated_blocks() - blocks < 300), (
        grown(),
        allocated_blocks() - blocks,
    )


@pytest.mark.skipif(accelerator is None, reason="the index is the accelerator's")
def test_a_reader_that_left_the_index_comes_back_as_itself():
    request = request_at("numpy", {})
    assert request.native_reader(VALUES) is request.native_reader(VALUES)


def test_threads_convert_while_the_cache_is_emptied():
    large = np.arange(1 << 21, dtype=np.float32).reshape(1024, -1).T

    def work(seed):
        values = VALUES[:64] + seed
        for source, target in (PAIRS or [("numpy", "numpy")]) * 5:
            assert_same(bridge.convert(make(source, values), target, copy=bool(seed % 2)), values)
            if seed == 0:
                forget()
        return np.array_equal(bridge.to_numpy(large, order="C"), large)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_copies_and_fetches():
    run_python("""
        import os, threading, numpy as np, tensorbridge as bridge
        large = np.arange(1 << 22, dtype=np.float32).reshape(2048, -1).T
        stop = threading.Event()
        def busy():
            while not stop.is_set():
                bridge.to_numpy(large, order="C")
        bridge.fetch(large).result(), bridge.to_numpy(large, order="C")
        threading.Thread(target=busy).start()
        try:
            for _ in range(3):
                child = os.fork()
                if not child:
                    os._exit(not np.array_equal(bridge.fetch(bridge.to_numpy(large, order="C")).result(), large))
                assert os.waitpid(child, 0)[1] == 0
        finally:
            stop.set()
    """)


@pytest.mark.parametrize("target", among("jax", "mxnet"))
def test_exit_while_computing_on_borrowed_memory(target):
    for _ in range(3):
        run_python(f"""
            import numpy as np, tensorbridge as bridge
            for order in "CCF":
                array = bridge.empty((1000, 1000))
                array[...] = 0.001
                x = bridge.convert(array.T if order == "F" else array, {target!r}, donate=True)
                y = x.dot(x).dot(x).dot(x)
            del x, array
        """)


def test_the_cache_lets_go_at_exit():
    """A JAX client that is never freed goes on computing while its libraries are unloaded."""
    done = run_python("""
        import atexit, weakref
        atexit.register(lambda: print(witness() is None))
        import numpy as np, tensorbridge as bridge
        device = type("Name", (str,), {})("cpu")
        for _ in range(3):
            bridge.to_numpy(np.ones(3), device=device)
        witness, device = weakref.ref(device), None
        print(witness() is None)
    """)
    assert done.stdout.split() == ["False", "True"]


@needs("torch", "tensorflow", "jax")
def test_exit_with_chains_of_borrowed_memory():
    run_python("""
        import numpy as np, torch, tensorflow as tf, tensorbridge as bridge
        for _ in range(2):
            chain = [torch.arange(64.0)]
            for target in "tensorflow jax numpy torch jax tensorflow".split():
                chain.append(bridge.convert(chain[-1], target, copy=False, sync="allow"))
            misaligned = bridge.to_tensorflow(torch.arange(9.0)[1:], donate=True)
            assert (misaligned + misaligned).numpy().tolist() == [2, 4, 6, 8, 10, 12, 14, 16]
            assert list(tf.data.Dataset.from_tensor_slices(chain[-1]).map(lambda v: v + 1).prefetch(2))[-1] == 64
        chain.append(chain)
    """)
