"""The sync policy, on work that really is asynchronous."""

import asyncio
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from oracle import BACKENDS, make, pending, queueing_backends, read, run_python

import tensorbridge as bridge
from tensorbridge._runtime import _policy, _waiting

pytestmark = pytest.mark.filterwarnings("error::tensorbridge.HostSyncWarning")


@pytest.fixture(params=queueing_backends())
def backend(request):
    bridge.wait(pending(request.param))
    return request.param


@pytest.mark.parametrize("target", [name for name in BACKENDS if name not in ("jax", "mxnet")])
def test_a_wait_warns_at_the_callers_line_even_on_a_cached_route(backend, target):
    for _ in range(2):
        bridge.convert(bridge.wait(pending(backend)), target)
    with pytest.warns(bridge.HostSyncWarning, match=f"unfinished {backend}") as caught:
        result = bridge.convert(pending(backend), target)
    assert read(result) == 3
    assert [w.filename for w in caught if w.category is bridge.HostSyncWarning] == [__file__]


def test_once_for_each_call_site(backend):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            bridge.to_numpy(pending(backend))
            with warnings.catch_warnings():  # libraries do this, and it wipes the module's own memory
                pass
        bridge.to_numpy(pending(backend))
    assert len({w.lineno for w in caught}) == len(caught) == 2


def test_raise_comes_before_the_wait_and_explain_never_waits(backend):
    x = pending(backend)
    assert bridge.explain(x, "numpy").syncs is (True if backend == "jax" else None)
    with bridge.policy(sync="raise"), pytest.raises(bridge.HostSyncError, match="fetch"):
        bridge.to_numpy(x)
    assert bridge.convert(x, backend, sync="raise") is x
    queued_copy = bridge.convert(x, backend, copy=True, sync="raise")
    assert backend == "mxnet" or bridge.shares_memory(x, x) != bridge.shares_memory(x, np.ones(1))
    assert not bridge.is_ready({"x": [x]})  # so none of those has waited
    with bridge.policy(sync="raise"):
        assert bridge.to_numpy(x, sync="allow") == bridge.to_numpy(bridge.wait(queued_copy)) == 3
    assert bridge.is_ready(x) and not bridge.shares_memory(x, queued_copy)


def test_a_tree_costs_one_warning(backend):
    with pytest.warns(bridge.HostSyncWarning) as caught, bridge.watch() as watching:
        result = bridge.convert_tree([pending(backend, n) for n in range(3)], "numpy")
    assert result == [0, 1, 2] and len(caught) == 1
    assert [event.kind for event in watching.events] == ["sync"]


@pytest.mark.parametrize("source", BACKENDS)
def test_no_alarm_for_finished_data_while_other_threads_hog_the_interpreter(source):
    x, stop = make(source, np.ones(4, np.float32)), threading.Event()

    def hog():
        while not stop.is_set():
            pass

    thread = threading.Thread(target=hog)
    thread.start()
    try:
        with bridge.policy(sync="raise"):
            assert all(read(bridge.convert(x, target)).sum() == 4 for target in BACKENDS)
    finally:
        stop.set()
        thread.join()


def test_a_timed_wait_tells_work_from_noise():
    class Framework:
        def __init__(self, *delays):
            self.delays = list(delays)

        def wait(self, x):
            if self.delays:
                time.sleep(self.delays.pop(0))

    assert _waiting.timed_wait(Framework(0.3), None)
    assert not _waiting.timed_wait(Framework(), None)
    assert not _waiting.timed_wait(Framework(0.02, 0.02, 0.02, 0.02), None)  # every call is slow


def test_blocks_nest_and_unwind():
    with bridge.policy(sync="raise"):
        with pytest.raises(KeyError), bridge.policy(sync="allow"), bridge.policy(lossy="allow"):
            assert _policy.sync_mode() == "allow"
            raise KeyError
        assert _policy.sync_mode() == "raise"
    assert _policy.sync_mode() == "warn"


def test_a_block_is_local_to_its_thread_and_set_policy_is_not():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with bridge.policy(sync="raise"):
            assert pool.submit(_policy.sync_mode).result() == "warn"
        bridge.set_policy(sync="allow")
        try:
            assert pool.submit(_policy.sync_mode).result() == "allow"
        finally:
            bridge.set_policy(sync="warn")


def test_as_a_decorator_of_coroutines_and_generators():
    async def observe():
        seen = []
        for _ in range(3):
            await asyncio.sleep(0)
            seen.append(_policy.sync_mode())
        return set(seen)

    async def main():
        return await asyncio.gather(
            bridge.policy(sync="raise")(observe)(), bridge.policy(sync="allow")(observe)(), observe()
        )

    @bridge.policy(sync="raise")
    def generate():
        yield _policy.sync_mode()
        yield _policy.sync_mode()

    assert asyncio.run(main()) == [{"raise"}, {"allow"}, {"warn"}]
    assert [(inner, _policy.sync_mode()) for inner in generate()] == [("raise", "warn")] * 2


def test_unknown_values():
    for call in (bridge.policy, bridge.set_policy, bridge.watch):
        with pytest.raises(bridge.InvalidArgumentError, match=r"'error'.*'raise'"):
            call(sync="error")
    code = "import tensorbridge as b; b.to_numpy([1]); print(b._runtime._policy.sync_mode())"
    assert run_python(code, TENSORBRIDGE_SYNC="raise").stdout == "raise\n"
    assert "TENSORBRIDGE_SYNC='loud'" in run_python(code, status=1, TENSORBRIDGE_SYNC="loud").stderr
