import collections
import io
import logging
import threading
import types

import numpy as np
import pytest
from oracle import BACKENDS, jax, kind_of, make, needs, pending, poke, queueing_backends, read, torch

import tensorbridge as bridge
from tensorbridge._features import _fetch_worker

QUEUEING = pytest.mark.parametrize("backend", queueing_backends())


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_function_gets_numbers_and_numpy_arrays_as_they_were(backend):
    calls, row = [], make(backend, np.zeros(2, np.uint8))
    metrics = {"loss": make(backend, np.float32(1.5)), "history": [1]}
    with bridge.deferred(lambda *args, **kwargs: calls.append((args, kwargs))) as log:
        assert log(7, "a", metrics, z=row, self=None) is None
        assert not calls
        poke(row)
        metrics["history"].append(2), metrics.clear()
    ((args, kwargs),) = calls
    assert args == (7, "a", {"loss": 1.5, "history": [1]}) and type(args[2]["loss"]) is float
    assert list(kwargs) == ["z", "self"] and type(kwargs["z"]) is np.ndarray and kwargs["z"].tolist() == [0, 0]


@QUEUEING
@pytest.mark.parametrize("container", [dict, collections.OrderedDict, lambda: collections.defaultdict(int)])
def test_a_dict_may_be_used_again_at_once(backend, container):
    seen, metrics = [], container()
    with bridge.deferred(seen.append) as log:
        metrics["loss"] = pending(backend)
        log({"nested": metrics})
        metrics.clear()
        metrics["count"] = 1
        log(metrics)
        metrics["count"] = 2
    assert seen == [{"nested": {"loss": 3}}, {"count": 1}]


@QUEUEING
def test_calls_do_not_wait_and_are_made_in_order_on_this_thread(backend):
    calls = []
    later = bridge.deferred(lambda x: calls.append((x, threading.get_ident())))
    with bridge.watch(sync="raise") as watching, later as log:
        log(x := pending(backend, 0))
        log(1)
        log(pending(backend, 2))
        assert not calls and not bridge.is_ready(x)
        log.flush()
        assert len(calls) == 3
        log(pending(backend, 3))
    assert calls == [(n, threading.get_ident()) for n in range(4)] and watching.events == []


def test_a_later_call_makes_those_that_have_arrived():
    seen = []
    with bridge.deferred(seen.append) as log:
        for n in range(4):
            log(np.int8(n))
            assert seen == list(range(n))


@QUEUEING
def test_it_falls_behind_by_no_more_than_the_bound(backend):
    seen = []
    with bridge.deferred(seen.append, max_pending=2) as log:
        for n in range(5):
            log(pending(backend, n))
            assert len(seen) >= n - 1
    assert seen == [0, 1, 2, 3, 4]


def failing_on(bad, seen):
    def function(n):
        if n in bad:
            raise KeyError(n)
        seen.append(n)

    return function


def test_an_error_in_the_function_comes_at_a_later_call_and_loses_no_other():
    seen = []
    with pytest.raises(KeyError, match="3"), bridge.deferred(failing_on({0, 3}, seen)) as log:
        log(0)
        with pytest.raises(KeyError, match="0"):
            log(1)
        log(2), log(3)
    assert seen == [1, 2]


@QUEUEING
@pytest.mark.parametrize("ending", [None, ZeroDivisionError, KeyboardInterrupt])
def test_leaving_drains_and_the_first_exception_goes_on(backend, ending, caplog):
    seen, gate = [], threading.Event()
    _fetch_worker.submit(0, gate.wait)  # so that nothing arrives early
    with pytest.raises(ending or KeyError), bridge.deferred(failing_on({1, 2}, seen)) as log:
        log(pending(backend, 0)), log(1), log(2), log(3)
        gate.set()
        if ending:
            raise ending
    assert seen == [0, 3]
    assert [record.exc_info[1].args for record in caplog.records] == [(1,) if ending else (2,)]


@QUEUEING
def test_an_error_is_logged_if_the_function_then_exits(backend, caplog):
    def function(error, _):
        raise error

    gate = threading.Event()
    _fetch_worker.submit(0, gate.wait)
    with pytest.raises(SystemExit), bridge.deferred(function) as log:
        log(KeyError, pending(backend)), log(SystemExit, 0)
        gate.set()
    assert [record.exc_info[0] for record in caplog.records] == [KeyError]


def nested(x, depth):
    return nested(types.SimpleNamespace(inner=[x]), depth - 1) if depth else x


@pytest.mark.parametrize(
    ("make_leaf", "remedy"),
    [
        (lambda: {"loss": 1.0}.values(), "a list"),
        (lambda: {"loss": np.ones(1)}.items(), "a list"),
        (lambda: (x for x in [np.ones(1)]), "a list"),
        (lambda: nested(np.ones(1), 20), "the arrays"),
        pytest.param(lambda: {torch.ones(1)}, "a list", marks=needs("torch")),
        pytest.param(
            lambda: torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(1, 1))), "its state_", marks=needs("torch")
        ),
    ],
)
def test_what_would_stay_live_is_refused_unless_that_is_meant(make_leaf, remedy):
    leaf, seen = make_leaf(), []
    with bridge.deferred(seen.append) as log, pytest.raises(bridge.UnsupportedArrayError, match=f"'x'.*Pass {remedy}"):
        log({"x": leaf})
    with bridge.deferred(seen.append, unsupported="keep") as log:
        log(leaf)
    assert len(seen) == 1 and seen[0] is leaf


def test_objects_without_arrays_pass():
    loop, seen = types.SimpleNamespace(rate=np.float64(1)), []
    loop.itself = loop
    objects = [loop, {1}, io.BytesIO(), logging.getLogger(), np, print]
    with bridge.deferred(seen.extend) as log:
        log(objects)
    assert seen == objects


@pytest.mark.skipif("jax" not in queueing_backends(), reason="needs an asynchronous JAX")
def test_an_error_in_the_computation_comes_later_too():
    def fail(x):
        raise ValueError("no such luck")

    try:
        broken = jax.jit(lambda x: jax.pure_callback(fail, x, x))(pending("jax"))
    except jax.errors.JaxRuntimeError:
        pytest.skip("this JAX runs a program with a callback before it returns")
    seen = []
    with pytest.raises(Exception, match="no such luck"), bridge.deferred(seen.append) as log:
        log(broken)
        seen.append("returned")
        log(1)
    assert seen == ["returned", 1]


def test_the_function_may_call_its_stand_in():
    seen = []

    def count_down(n):
        if n:
            log(n - 1), log.flush()
        seen.append(n)

    with bridge.deferred(count_down) as log:
        log(3)
    assert seen == [3, 2, 1, 0]


def test_threads_share_one():
    seen = []
    with bridge.deferred(seen.append) as log:
        threads = [threading.Thread(target=lambda k=k: [log((k, np.int16(n))) for n in range(200)]) for k in range(3)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert all([n for key, n in seen if key == k] == list(range(200)) for k in range(3))


def test_misuse_is_refused():
    class Masked:
        def __array__(self, dtype=None, copy=None):
            return np.ma.array([1], mask=True)

    async def coroutine():
        pass

    for function, options in [(3, {}), (coroutine, {}), (print, {"max_pending": 0}), (print, {"to": "nothing"})]:
        with pytest.raises(bridge.InvalidArgumentError):
            bridge.deferred(function, **options)
    with bridge.deferred(print) as log:
        with pytest.raises(bridge.InvalidArgumentError, match="already"):
            log.__enter__()
        with pytest.raises(bridge.UnsupportedArrayError, match=r"arguments\['loss'\].*masked"):
            log(1, loss=Masked())
    with pytest.raises(bridge.InvalidArgumentError, match="inside `with"):
        log(1)


@pytest.mark.parametrize("source", BACKENDS)
@pytest.mark.parametrize("to", BACKENDS)
def test_fetch_to_another_framework(source, to):
    x = pending(source, [1, 2]) if source in queueing_backends() else make(source, np.float32([1, 2]))
    found = bridge.fetch({"x": x, "again": x, "n": np.int8(3), "name": "a"}, to=to, scalars=True).result()
    assert kind_of(found["x"]) == to and bridge.is_ready(found) and found["again"] is found["x"]
    assert read(found["x"]).tolist() == [1, 2] and not bridge.shares_memory(found["x"], x)
    assert (type(found["n"]), found["name"]) == (int, "a")


@QUEUEING
@needs("jax")
def test_the_callers_policy_holds_on_the_other_thread(backend):
    with bridge.policy(lossy="raise"):
        future = bridge.fetch([pending(backend), np.array([0.1])], to="jax")
    with pytest.raises(bridge.LossyConversionError, match=r"tree\[1\]|float64"):
        future.result()


@needs("torch")
def test_a_checkpoint_loads_as_if_saved_at_once():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).bfloat16()
    optimizer, ours, theirs = torch.optim.Adam(model.parameters()), io.BytesIO(), io.BytesIO()

    def step():
        model(torch.randn(4, 2).bfloat16()).square().sum().backward()
        optimizer.step()
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "rng": torch.get_rng_state()}

    with bridge.deferred(torch.save, to="torch") as save:
        state = step()
        torch.save(state, theirs), save(state, ours)
        step()
    found, expected = (torch.load(io.BytesIO(file.getvalue()), weights_only=True) for file in (ours, theirs))
    assert found["optimizer"].pop("param_groups") == expected["optimizer"].pop("param_groups")
    assert found["model"]._metadata == expected["model"]._metadata
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert not bridge.fetch(model[0].weight, to="torch").result().requires_grad


@needs("torch")
def test_a_checkpoint_keeps_its_numpy_values_and_its_tied_weights():
    model = torch.nn.Sequential(torch.nn.Embedding(64, 64), torch.nn.Linear(64, 64))
    model[1].weight = model[0].weight
    extras = {"mean": np.ones(2), "best": np.float64(0.1), "names": np.array(["a"]), "rng": np.random.get_state()}
    state = {**extras, "model": model.state_dict(), "turned": model[0].weight.detach().T}
    ours, theirs = io.BytesIO(), io.BytesIO()
    with bridge.deferred(torch.save, to="torch") as save:
        torch.save(state, theirs), save(state, ours)
        extras["mean"] += 1
        extras["names"][0] = "b"
    found, expected = (torch.load(io.BytesIO(file.getvalue()), weights_only=False) for file in (ours, theirs))
    assert repr(found) == repr(expected) and type(found["best"]) is np.float64
    assert found["model"]["0.weight"].data_ptr() == found["model"]["1.weight"].data_ptr()


@needs("torch")
def test_inside_a_compiled_function():
    seen = []
    with bridge.deferred(seen.append) as log:
        step = torch.compile(lambda x: (log((x * 2).sum()), x + 1)[1], backend="eager")
        step(step(torch.ones(2)))
    assert seen == [4, 8]
