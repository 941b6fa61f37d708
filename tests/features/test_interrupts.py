"""Real SIGINTs, at random moments in `fetch` and `prefetch`, leave nothing hung."""

import os
import signal

import pytest
from oracle import ROOT, needs, run_python

pytestmark = pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")


@pytest.mark.parametrize("count", [200, pytest.param(2000, marks=[pytest.mark.once, pytest.mark.release])])
@pytest.mark.parametrize("loop", ["prefetch", "fetch_worker", "deferred", pytest.param("fetch", marks=needs("jax"))])
def test_a_tight_loop(loop, count):
    done = run_python(arguments=[ROOT / "tests/isolated/interrupts.py", loop, count], JAX_PLATFORMS="cpu")
    assert done.stdout == f"{count} interrupts\n" and "Traceback" not in done.stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_one_during_a_fork_does_not_lock_other_threads_out_of_importing():
    run_python("""
        import ctypes, functools, os, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        # The first hook after the fork. It leaves the signal pending, for the next Python code to handle.
        os.register_at_fork(after_in_parent=functools.partial(getattr(ctypes.CDLL(None), "raise"), signal.SIGINT))
        import tensorbridge as bridge
        try:
            if not os.fork():
                os._exit(0)
            os.wait()
        except KeyboardInterrupt:
            pass
        thread = threading.Thread(target=lambda: bridge.convert_tree, daemon=True)
        thread.start()
        thread.join(60)
        assert not thread.is_alive()
    """)


def test_one_at_the_start_of_a_block_does_not_leave_its_lock_held():
    run_python("""
        import random, signal
        from tensorbridge._core._threads import Condition
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        random.seed(0)

        def spin(condition):
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-4))
            while True:
                with condition:
                    pass

        for _ in range(500):
            condition = Condition()
            try:
                spin(condition)
            except KeyboardInterrupt:
                assert not condition._is_owned()
    """)
