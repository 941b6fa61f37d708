import pickle
import sys
import threading
import time

import numpy as np
import pytest
from oracle import BACKENDS, among, have, jnp, make, mx, needs, pending, queueing_backends, run_python, tf, torch

import tensorbridge as bridge
from tensorbridge._features.watch import _totals

BLOCKERS = {
    "item": lambda x: x.item(),
    "tolist": lambda x: x.tolist(),
    "float": lambda x: float(x),
    "int": lambda x: int(x),
    "bool": lambda x: bool(x),
    "print": lambda x: print(x),
    "repr": lambda x: repr([x]),
    "format": lambda x: f"{x:.2f}",
    "asarray": lambda x: np.asarray(x),
    "array": lambda x: np.array(x, np.float64),
    "pickle": lambda x: len(pickle.dumps(x)),
    "asnumpy": lambda x: x.asnumpy(),
    "asscalar": lambda x: mx.util.use_np_shape(lambda: x.reshape(1))().as_nd_ndarray().asscalar(),
    "numpy": lambda x: x.numpy(),
    "cpu": lambda x: x.cpu(),
}
COMMON = ["float", "int", "bool", "print", "repr", "format"]
OFFERED = {
    "jax": [*COMMON, "item", "tolist", "asarray", "array", "pickle"],
    "mxnet": [*COMMON, "item", "tolist", "asnumpy", "asscalar"],
    "torch": [*COMMON, "item", "tolist", "asarray", "numpy", "cpu"],
    "tensorflow": [*COMMON, "asarray", "numpy"],
}
QUEUEING = pytest.mark.parametrize("backend", queueing_backends())


@pytest.mark.parametrize(("backend", "name"), [(b, name) for b in queueing_backends() for name in OFFERED[b]])
def test_every_blocker_is_caught_once_at_the_users_line(backend, name):
    block = BLOCKERS[name]
    expected = block(bridge.wait(pending(backend)))
    with bridge.watch() as watching:
        result = block(pending(backend))
    assert type(result) is type(expected) and result == expected
    (event,) = watching.events
    assert (event.kind, event.backend, event.nbytes, event.implicit) == ("sync", backend, 4, True)
    assert (event.filename, event.lineno) == (__file__, block.__code__.co_firstlineno) and event.seconds > 0
    x = pending(backend)
    with bridge.watch(sync="raise"), pytest.raises(bridge.HostSyncError):
        block(x)
    assert not bridge.is_ready(x)
    bridge.wait(x)


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_no_sync_in_10_000_calls_on_finished_arrays(backend):
    x = make(backend, np.float32(3))
    names = [name for name in OFFERED[backend] if name not in ("print", "asscalar")]
    with bridge.watch(sync="raise") as watching:
        for n in range(10_000):
            BLOCKERS[names[n % len(names)]](x)
    assert {site.kind for site in watching.report().sites} == {"copy"}


def framework_state():
    classes = {
        "torch": lambda: [torch.Tensor],
        "jax": lambda: [type(jnp.ones(1))],
        "tensorflow": lambda: [type(tf.ones(1))],
        "mxnet": lambda: [mx.nd.NDArray, mx.np.ndarray],
    }
    members = [dict(vars(kind)) for name in BACKENDS[1:] for kind in classes[name]()]
    return members, list(sys.meta_path), np.asarray, np.array


def test_leaving_puts_everything_back_even_after_an_exception():
    with bridge.watch():
        pass
    before = framework_state()
    with pytest.raises(KeyError), bridge.watch(sync="raise"):
        with bridge.watch():
            pass
        assert framework_state() != before
        raise KeyError
    assert framework_state() == before
    for backend in queueing_backends():
        assert float(pending(backend)) == 3


@QUEUEING
def test_a_framework_imported_later(backend):
    run_python(f"""
        import sys, oracle, tensorbridge as bridge
        with bridge.watch() as watching:
            assert {backend!r} not in sys.modules
            float(oracle.pending({backend!r}))
        assert [(event.kind, event.lineno) for event in watching.events] == [("sync", 5)], watching.events
        assert type(sys.modules[{backend!r}].__spec__.loader).__name__ == "SourceFileLoader"
    """)


@QUEUEING
def test_waits_that_are_meant(backend):
    with bridge.watch(sync="raise") as watching:
        bridge.wait(pending(backend))
        bridge.to_numpy(pending(backend), sync="allow")
        with bridge.policy(sync="allow"):
            float(pending(backend))
        with pytest.raises(bridge.HostSyncError):
            bridge.to_numpy(pending(backend))
    assert [(event.kind, event.implicit) for event in watching.events] == [("sync", False)] * 2
    with bridge.watch(sync="warn"), pytest.warns(bridge.HostSyncWarning, match="float"):
        float(pending(backend))


@pytest.mark.parametrize("target", BACKENDS)
def test_our_own_copies_cold_or_warm(target):
    array = np.ones((4, 4), np.float32)
    with bridge.watch() as outer, bridge.watch() as inner:
        for _ in range(3):
            bridge.convert(array, target, copy=True)
        bridge.to_numpy(array)
    assert [(e.kind, e.op, e.nbytes, e.filename) for e in inner.events] == [("copy", f"to_{target}", 64, __file__)] * 3
    assert len(outer.events) == 3


def copy_often(count):
    for _ in range(count):
        bridge.to_numpy(np.ones(2), copy=True)  # <b>$x$</b> [red]


def test_totals_stay_exact_across_threads_while_events_are_capped():
    with bridge.watch(max_events=50) as watching:
        threads = [threading.Thread(target=copy_often, args=(500,)) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    sites = watching.report().sites  # a copy made between two of our joins counts as background, in a site of its own
    site, count, nbytes = sites[0], sum(each.count for each in sites), sum(each.nbytes for each in sites)
    assert (len(watching.events), count, nbytes) == (50, 2000, 32_000)
    assert site.fix.startswith("Many small copies") and site.source.startswith("bridge.to_numpy(")


def test_generated_code_cannot_grow_the_totals_without_bound(monkeypatch):
    monkeypatch.setattr(_totals, "_MAX_SITES", 5)
    with bridge.watch() as watching:
        for n in range(30):
            exec(compile("bridge.to_numpy([1])", f"<generated {n}>", "exec"))
    sites = watching.report().sites
    assert (len(sites), sum(site.count for site in sites)) == (6, 30)


@QUEUEING
def test_the_report_ranks_by_time_that_could_be_won_back(backend):
    with bridge.watch() as watching:
        print(pending(backend))
        time.sleep(0.5)
        float([pending(backend) for _ in range(3)][-1])
    first, second = watching.report().sites
    assert (first.op, first.source, second.op) == ("print", "print(pending(backend))", "float")
    assert "deferred" in first.fix and f"1. {__file__}:{first.lineno}" in str(watching.report())


@needs("torch")
@pytest.mark.filterwarnings("ignore")
def test_torch_behaves_the_same():
    class Logged(torch.Tensor):
        pass

    def work():
        x = torch.arange(3.0, requires_grad=True)
        compiled = torch.compile(lambda t: t.to("cpu", torch.float64) * t.sum().item(), backend="eager")
        return compiled(x).tolist(), repr(x.detach().as_subclass(Logged)), [1, 2][torch.tensor(1)], x.cpu() is x

    expected = work()
    torch.compiler.reset()
    with bridge.watch():
        assert work() == expected
        with pytest.raises(RuntimeError, match="cannot be converted to Scalar"):
            torch.ones(2).item()


@pytest.mark.parametrize("backend", among("jax"))
def test_a_deleted_array_gives_the_frameworks_own_error(backend):
    x = make(backend, np.float32(1))
    x.delete()
    with bridge.watch():
        for block in (float, np.asarray):
            with pytest.raises(RuntimeError, match="deleted"):
                block(x)


def test_cupy_is_watched_without_a_driver():
    if not have("cupy"):
        pytest.skip("this environment has no cupy")
    import cupy

    original = cupy.ndarray.get
    with bridge.watch():
        assert cupy.ndarray.get is not original
    assert cupy.ndarray.get is original


@needs("jax", "torch")
@pytest.mark.parametrize("take", ["torch.as_tensor", "torch.from_dlpack", "np.from_dlpack"])
def test_another_framework_taking_an_unfinished_array(take):
    if "jax" not in queueing_backends():
        pytest.skip("this JAX does not queue on the CPU")
    with bridge.watch() as watching:
        assert eval(take)(pending("jax")) == 3
    assert [(event.kind, event.backend, event.implicit) for event in watching.events] == [("sync", "jax", True)]


@needs("mlx")
@pytest.mark.parametrize("name", ["item", "tolist", "float", "bool", "print", "format", "array"])
def test_reading_a_lazy_mlx_array(name):
    import mlx.core

    x = mlx.core.ones(4).sum()
    with bridge.watch() as watching:
        assert BLOCKERS[name](x) == BLOCKERS[name](x)
    assert [event.backend for event in watching.events if event.kind == "sync"] == ["mlx"]


def test_a_plug_in_names_its_blockers():
    run_python("""
        import numpy as np, tensorbridge as bridge
        from released_plugin import Crate, Crates
        Crate.total = lambda crate: crate.cells.sum()
        Crate.shape, Crate.dtype = property(lambda crate: crate.cells.shape), property(lambda crate: crate.cells.dtype)
        class Watched(Crates):
            def blockers(self):
                return [bridge.backends.Blocker(Crate, "total")]
        with bridge.watch() as watching:
            bridge.register_backend(Watched())
            Crate(np.ones(2), finished=False).total()
            Crate(np.ones(2)).total()
        assert [event[:3] + (event.lineno,) for event in watching.events] == [("sync", "total", "crates", 11)]
    """)
