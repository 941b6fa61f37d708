"""`prefetch` on the host. Its streams are tested in tests/devices."""

import itertools
import queue
import signal
import sysconfig
import threading
import time
import weakref

import numpy as np
import pytest
from oracle import BACKENDS, among, jax, make, needs, read, run_python, tf, torch, x64

import tensorbridge as bridge
from tensorbridge._features import _epoch


def threads():
    return [thread for thread in threading.enumerate() if thread.name == "tensorbridge-prefetch"]


def numbered(count=None):
    return ({"x": np.full(3, n, np.float32), "id": n} for n in itertools.islice(itertools.count(), count))


@pytest.fixture(autouse=True)
def nothing_is_left_running():
    yield
    assert threads() == []


@pytest.mark.parametrize("target", BACKENDS)
@pytest.mark.parametrize("source", among("numpy", "torch"))
def test_order_is_kept_and_a_reused_buffer_is_safe(source, target):
    memory = bridge.empty(16)
    buffer = memory if source == "numpy" else torch.from_numpy(memory)

    def loader():
        for n in range(20):
            memory[...] = n
            yield {"x": buffer, "both": (buffer[:2], None), "name": f"batch {n}"}

    batches = list(bridge.prefetch(loader(), target, depth=3))
    assert {bridge.backend_of(batch["x"]) for batch in batches} == {target}
    found = [(read(batch["x"])[-1], read(batch["both"][0])[0], batch["name"]) for batch in batches]
    assert found == [(n, n, f"batch {n}") for n in range(20)]


@pytest.mark.parametrize("target", among("numpy", "torch", "jax", "tensorflow"))
def test_what_is_donated_or_immutable_is_shared(target):
    array = bridge.empty(16)
    for options in ({"donate": True}, {"donate": True, "copy": False}):
        [result] = bridge.prefetch([array], target, **options)
        assert bridge.shares_memory(result, array)
    for source in among("jax", "tensorflow"):
        x = make(source, np.ones(64, np.float32))
        [result] = bridge.prefetch([x], target, writable=False)
        assert bridge.shares_memory(result, x)


@pytest.mark.parametrize("depth", [1, 2, 5])
def test_it_runs_exactly_depth_ahead(depth):
    made, taken, leads = queue.SimpleQueue(), 0, []

    def loader():
        for n in range(30):
            leads.append(n - taken)
            made.put(n)
            yield np.zeros(1)

    latest = -1
    for _ in bridge.prefetch(loader(), "numpy", depth=depth):
        while latest < min(taken + depth, 29):
            latest = made.get(timeout=60)
        taken += 1
    assert max(leads) == depth


@pytest.mark.skipif(sysconfig.get_config_var("Py_GIL_DISABLED") == 1, reason="the thread that made it frees it, later")
def test_a_batch_is_freed_when_the_loop_drops_it():
    batches = iter(bridge.prefetch(numbered(3), "numpy"))
    first = weakref.ref(next(batches)["x"])
    is_freed = first() is None
    batches.close()
    assert is_freed


def test_an_error_arrives_at_its_own_batch():
    def failing():
        yield from numbered(3)
        raise KeyError("no such file")

    class Masked:
        def __array__(self, dtype=None, copy=None):
            return np.ma.array([1], mask=True)

    unreadable = [*numbered(3), {"x": [Masked()]}, *numbered(3)]
    cases = [(failing(), KeyError, "no such file"), (unreadable, bridge.BridgeError, r"at batch\['x'\]\[0\].*mask")]
    for source, kind, message in cases:
        seen = []
        with pytest.raises(kind, match=message):
            for batch in bridge.prefetch(source, "numpy", depth=5):
                seen.append(batch["id"])
        assert seen == [0, 1, 2]


@needs("torch", "jax")
@pytest.mark.filterwarnings("ignore:os.fork")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_loader_has_its_length_and_its_epochs(workers):
    dataset = torch.utils.data.TensorDataset(torch.arange(40.0).reshape(20, 2), torch.arange(20))
    loader = torch.utils.data.DataLoader(dataset, batch_size=4, shuffle=True, num_workers=workers)
    batches = bridge.prefetch(loader, "jax")

    def epochs(source):
        torch.manual_seed(0)
        return [[labels.tolist() for _, labels in source] for _ in range(2)]

    first, second = epochs(batches)
    assert len(batches) == 5 and first != second and [first, second] == epochs(loader)
    assert all(isinstance(x, jax.Array) for batch in batches for x in batch)


@needs("tensorflow", "torch")
def test_tf_data():
    batches = bridge.prefetch(tf.data.Dataset.range(6).map(lambda n: {"n": n}).batch(2), "torch")
    assert len(batches) == 3
    assert [[batch["n"].tolist() for batch in batches] for _ in range(2)] == [[[0, 1], [2, 3], [4, 5]]] * 2


def test_a_generator_has_no_length_and_one_epoch():
    batches = bridge.prefetch(numbered(2), "numpy")
    with pytest.raises(TypeError, match="len"):
        len(batches)
    assert batches and (len(list(batches)), len(list(batches))) == (2, 0)


def test_break_and_an_exception_stop_it_and_let_the_source_go():
    closed = []

    def endless():
        try:
            yield from numbered()
        finally:
            closed.append(True)

    for _ in bridge.prefetch(endless(), "numpy"):
        break
    assert (threads(), closed) == ([], [True])
    with pytest.raises(ZeroDivisionError):
        for batch in bridge.prefetch(endless(), "numpy"):
            1 / (3 - batch["id"])
    assert (threads(), closed) == ([], [True, True])


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
def test_ctrl_c_while_waiting_for_a_batch(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def interrupting():
        yield 0
        time.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        yield from range(100_000)

    with pytest.raises(KeyboardInterrupt):
        list(bridge.prefetch(interrupting(), "numpy"))


def test_a_source_that_is_stuck_does_not_hang_the_loops_end(monkeypatch):
    monkeypatch.setattr(_epoch, "_PATIENCE_SECONDS", 0.05)
    stuck, released = threading.Event(), threading.Event()

    def source():
        yield 1
        stuck.set()
        yield released.wait()

    with pytest.warns(RuntimeWarning, match="still working"):
        for _ in bridge.prefetch(source(), "numpy"):
            stuck.wait()
            break
    [thread] = threads()
    released.set()
    thread.join()


@pytest.mark.parametrize("target", among("numpy", "jax"))
def test_exit_in_the_middle_of_an_epoch(target):
    done = run_python(f"""
        import atexit, itertools, threading
        atexit.register(lambda: print(threading.active_count()))
        import numpy as np, tensorbridge as bridge
        batches = iter(bridge.prefetch(itertools.repeat(np.ones(10**6, "f")), {target!r}, depth=50))
        next(batches)
    """)
    assert done.stdout.split() == ["1"] and "Traceback" not in done.stderr


@needs("jax")
def test_the_callers_settings_hold_on_the_thread():
    wide = [np.array([0.1])]
    with pytest.warns(bridge.LossyConversionWarning) as caught:
        list(bridge.prefetch(wide, "jax"))
    assert caught[0].filename == __file__
    with bridge.policy(lossy="raise"), pytest.raises(bridge.LossyConversionError):
        list(bridge.prefetch(wide, "jax"))
    with jax.enable_x64(True) if hasattr(jax, "enable_x64") else x64():
        assert [x.dtype for x in bridge.prefetch(wide, "jax")] == [np.float64]


@needs("torch")
def test_so_does_no_grad():
    weights = torch.ones(1, requires_grad=True)
    with torch.no_grad():
        assert [x.requires_grad for x in bridge.prefetch((weights * n for n in range(2)), "torch")] == [False] * 2


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        *(([], {"depth": depth}, "1 or more") for depth in (0, -1, 1.5, None, True)),
        (numbered, {}, "Call it first"),
        (3, {}, "not iterable"),
        ([], {"copy": False}, "donate=True"),
        ([], {"colour": 1}, "unknown option"),
        ([], {"device": "cuda:9"}, "cannot use device"),
    ],
)
def test_bad_arguments_are_refused_at_once(source, options, message):
    with pytest.raises(bridge.BridgeError, match=message):
        bridge.prefetch(source, "numpy", **options)
