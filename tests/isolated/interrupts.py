"""Usage: interrupts.py LOOP COUNT. Runs a tight loop while another process sends SIGINT at random moments.

After each interrupt the loop must still give the right values. A hang, also at exit, prints every stack and fails.
"""

import faulthandler
import itertools
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np

import tensorbridge as bridge
from tensorbridge._features import _fetch_worker
from tensorbridge._runtime import _events

HANG_SECONDS = 60
SENDER = """
import os, random, signal, sys, time
random.seed(0)
while os.read(0, 1):
    time.sleep(random.uniform(0, 0.002))
    os.kill(int(sys.argv[1]), signal.SIGINT)
"""
ROWS = np.arange(12.0).reshape(6, 2)


def prefetch():
    batches = bridge.prefetch(ROWS, "numpy")

    def turn():
        assert [row[0] for row in batches] == [0, 2, 4, 6, 8, 10]
        assert [row[0] for row in itertools.islice(batches, 2)] == [0, 2]
        assert next(bridge.prefetch((row for row in ROWS), "numpy"))[1] == 1

    return turn


def fetch():
    import jax

    matrix = jax.numpy.full((256, 256), 1 / 256)
    step = jax.jit(lambda m: (m @ m)[0, 0] * 256)

    def turn():
        loss = step(matrix)
        futures = [bridge.fetch(loss) for _ in range(3)]
        assert [future.result() for future in futures] == [1, 1, 1]

    return turn


def deferred():
    def turn():
        seen = []
        with bridge.deferred(seen.append, to="numpy", max_pending=2) as log:
            for row in ROWS:
                log(row[::-1])
        assert [row[1] for row in seen] == [0, 2, 4, 6, 8, 10]

    return turn


def fetch_worker():
    """With no array to wait for, nearly every interrupt lands in the hand-over between the threads."""
    _fetch_worker.MAX_PENDING_FETCHES = 2
    _fetch_worker._LINGER_SECONDS = 0.0001  # so that the thread is often being started

    def turn():
        futures = [_fetch_worker.submit(_fetch_worker.MAX_PENDING_BYTES // 2, int) for _ in range(4)]
        futures[-1].done(), futures[-2].cancel()
        assert futures[0].result() == futures[-1].result() == 0

    return turn


def main(turn, count):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    swallowed = []
    sys.unraisablehook = swallowed.append  # Python cannot raise out of a finalizer
    turn()
    with subprocess.Popen([sys.executable, "-c", SENDER, str(os.getpid())], stdin=subprocess.PIPE) as sender:
        for _ in range(count):
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            try:
                os.write(sender.stdin.fileno(), b"!")
                while not swallowed:
                    turn()
                    time.sleep(0)  # CPython can overlook a signal until the GIL next changes hands
            except KeyboardInterrupt:
                pass
            except ValueError as error:  # JAX makes one of an interrupt inside its caches
                assert "KeyboardInterrupt" in str(error)
            assert all(each.exc_type is KeyboardInterrupt for each in swallowed), swallowed
            assert not _events.state.quiet, "the policy and the watches would be off for good"
            swallowed.clear()
            turn()
    for thread in threading.enumerate():
        if thread.name.startswith("tensorbridge") and thread.is_alive():
            thread.join()
    print(count, "interrupts")


if __name__ == "__main__":
    main(globals()[sys.argv[1]](), int(sys.argv[2]))
