"""Many threads in the engine at once. On a free-threaded Python they really are."""

import sysconfig

import pytest
from oracle import BACKENDS, run_python

# Each is a process of its own, since a race in C ends in a crash.
TOGETHER = """
import itertools, sys, threading
from concurrent.futures import ThreadPoolExecutor
import numpy as np, oracle, tensorbridge as bridge

ROUNDS = 1000 if getattr(sys, "_is_gil_enabled", lambda: True)() else 30_000

def together(work, meddle=None, threads=4):
    '''Run work(n) on each thread, and meddle() over and over on another.'''
    sys.setswitchinterval(1e-5)
    # The meddler waits too: if it ended early, the pool might count on an idle worker and start too few.
    start, done = threading.Barrier(threads + 1), threading.Event()
    def keep_meddling():
        start.wait()
        while meddle and not done.is_set():
            meddle()
    with ThreadPoolExecutor(threads + 1) as pool:
        meddler = pool.submit(keep_meddling)
        try:
            list(pool.map(lambda n: (start.wait(), work(n)), range(threads)))
        finally:
            done.set()
        meddler.result()
"""


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs a free-threaded Python")
def test_the_gil_stays_off():
    run_python(
        """
        import sys, numpy as np, tensorbridge as bridge, tensorbridge.bench, tensorbridge.testing
        for name in bridge.__all__:
            getattr(bridge, name)
        bridge.convert_tree({"a": np.ones(3)}, "numpy", dtype="bfloat16")
        assert not sys._is_gil_enabled()
    """,
        PYTHON_GIL="",
    )


def test_first_and_later_calls_while_the_cache_is_emptied():
    run_python(f"""{TOGETHER}
targets = {[name for name in BACKENDS if name in ("numpy", "torch", "jax")]}
values = np.arange(24, dtype="int16").reshape(4, 6)
sources = [oracle.make(name, values) for name in targets] + [values[::-1].copy()[::-1], values.tolist()]
def work(n):
    calls = itertools.cycle(itertools.product(sources, targets, ["int16", "float32", "uint8"], [None, True]))
    for x, target, dtype, copy in itertools.islice(calls, 7 * n, 7 * n + 400):
        oracle.assert_same(bridge.convert(x, target, dtype=dtype, copy=copy, sync="allow"), values.astype(dtype))
        assert bridge.convert_tree({{"x": [values, n]}}, "numpy")["x"][1] == n
together(work, oracle.forget)
""")


def test_quick_calls_race_for_the_same_entries_of_the_cache():
    run_python(f"""{TOGETHER}
values = np.arange(4, dtype="int16")
def work(n):
    for _ in range(ROUNDS):
        assert bridge.to_numpy(values, copy=True)[3] == bridge.to_numpy(values, writable=False)[3] == 3
together(work, oracle.forget)
""")


def test_a_list_that_another_thread_changes():
    run_python(f"""{TOGETHER}
rows, fresh = [[0.5] * 50 for _ in range(20)], itertools.count()
def meddle():
    row = [next(fresh) % 2 + 0.5 for _ in range(50)]  # new objects, so that the old ones are freed
    rows[next(fresh) % 20] = row
def work(n):
    for _ in range(ROUNDS // 3):
        result = bridge.to_numpy(rows)
        assert result.shape == (20, 50) and np.isin(result, [0.5, 1.5]).all()
together(work, meddle)
""")


def test_large_copies_compete_for_the_helpers():
    run_python(f"""{TOGETHER}
def work(n):
    source = oracle.random_bits((700 + n, 900), "uint32", seed=n).T
    for _ in range(10):
        assert np.array_equal(bridge.to_numpy(source, order="C"), source)
together(work)
""")


def test_fetch_and_prefetch_from_many_threads():
    run_python(f"""{TOGETHER}
def work(n):
    batches = [{{"x": np.full(3, 100 * n + step)}} for step in range(50)]
    futures = [bridge.fetch(batch) for batch in bridge.prefetch(batches, "numpy")]
    assert [future.result()["x"][0] - 100 * n for future in futures] == list(range(50))
together(work, oracle.forget)
""")
