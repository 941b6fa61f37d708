"""Seeded programs that convert arrays while every stream is busy, and then drop, overwrite or donate them."""

import contextlib
import gc
import os
import random
from typing import NamedTuple

import gpu
import numpy as np
import pytest
from gpu import ORDERING, WITH_STREAMS, Slow, assert_all, cupy, jax_step, own_stream, serial, stream_of
from oracle import torch

import tensorbridge as bridge

pytestmark = gpu.needs_standin

SEEDS = int(os.environ.get("TENSORBRIDGE_TEST_SEEDS", "12"))
PROGRAMS_PER_SEED = 100
ARRAYS, SIZE, SCRATCH = 3, 64, -1


class Program(NamedTuple):
    source: str
    target: str
    torch_stream: str
    cupy_stream: str
    call: str
    options: dict
    source_is: str  # once its result is being read
    result_is: str  # once its read is queued
    runs_first: str  # the reader shows a missing wait, and the others show memory that was let go early


def draw(rng):
    options = {
        "copy": rng.choice([None, None, True, False]),
        "donate": rng.choice([False, False, True]),
        "writable": rng.choice([None, True, False]),
    }
    return Program(
        *rng.choices([*ORDERING, "numpy"], [3, 3, 3, 1], k=2),
        rng.choice(["default", "own", "own"]),
        rng.choice(["default", "own", "own", "torch's", "per-thread"]),
        rng.choice(list(CALLS)),
        {name: value for name, value in options.items() if value is not (False if name == "donate" else None)},
        rng.choice(["kept", "dropped", "dropped", "overwritten"]),
        rng.choice(["kept", "dropped", "dropped", "overwritten"]),
        rng.choice(["reader", "others"]),
    )


# What a program does with an array, by its own framework. Nothing here makes the host wait.


def make(name, value):
    values = np.full(SIZE, value, np.float32)
    if name in WITH_STREAMS:
        x = torch.empty(SIZE, device="cuda") if name == "torch" else cupy.empty(SIZE, np.float32)
        gpu.queue_write(x, value)
        return x
    return values if name == "numpy" else jax_step()(values)


def start_reading(x):
    """The function that is returned waits, and gives what was seen."""
    name = gpu.framework_of(x)
    if name in WITH_STREAMS:
        return gpu.queue_read(x, stream_of(name))
    return (x.copy() if name == "numpy" else jax_step()(x)).__array__


def overwrite(x, value=SCRATCH):
    """A JAX array is overwritten by donating it."""
    name = gpu.framework_of(x)
    if name == "jax":
        jax_step(donates=True)(x, np.full(SIZE, value, np.float32))
    elif name == "numpy":
        x[...] = value
    else:
        gpu.queue_write(x, value)


# The calls. Each takes its sources out of the list, and gives each result to `use`.


def by_convert(sources, to, options, use):
    while sources:
        use([bridge.convert(sources.pop(0), to, **options)])


def by_tree(sources, to, options, use):
    results = bridge.convert_tree({"arrays": sources, "name": "text"}, to, **options)["arrays"]
    sources.clear()
    while results:
        use([results.pop(0)])


def by_fetch(sources, to, options, use):
    while sources:
        use([bridge.fetch(sources.pop(0))])


def by_prefetch(sources, to, options, use, around=contextlib.nullcontext):
    batches = iter(bridge.prefetch((sources.pop(0) for _ in range(ARRAYS)), to, **options))
    use([next(batches)])
    for _ in range(ARRAYS - 1):
        with around():
            use([next(batches)])
    assert next(batches, None) is None


def by_prefetch_on_changing_streams(sources, to, options, use):
    by_prefetch(sources, to, options, use, lambda: own_stream(to))


def by_borrow(sources, to, options, use):
    while sources:
        with bridge.borrow(sources.pop(0), to, **options) as loan:
            use([loan])
            del loan


def by_accepts(sources, to, options, use):
    function = bridge.accepts(to, **options)(lambda x: use([x]))
    while sources:
        function(sources.pop(0))


CALLS = {
    call.__name__: call
    for call in (by_convert, by_tree, by_fetch, by_prefetch, by_prefetch_on_changing_streams, by_borrow, by_accepts)
}


def settled(program):
    """The program, less whatever would break a promise of its own, and its plan. None if it is refused."""
    source, target, _, _, call, options, source_is, result_is, _ = program
    if call == "by_fetch":
        target, options = "numpy", {"copy": True}
    planned = options = {**options, "device": "cpu" if target == "numpy" else "cuda"}
    if call == "by_borrow":
        if "jax" in (source, target) or options.get("donate") or options.get("writable") is False:
            return None
        source_is, result_is = "kept", "overwritten"
    elif "prefetch" in call and not options.get("donate"):
        if options.get("copy") is False:
            return None
        planned = options if source == "jax" else {**options, "copy": True}
    try:
        plan = bridge.explain(make(source, 0), target, **planned)
    except bridge.BridgeError:
        return None
    if source_is == "overwritten" and (plan.shares or options.get("donate") or "changing" in call):
        source_is = "dropped"
    may_write = options.get("writable") is not False and call != "by_fetch"
    is_promised = target == "jax" and source != "jax" and options.get("copy") is not False  # to leave the source be
    if result_is == "overwritten" and call != "by_borrow" and (not may_write or (plan.shares and not is_promised)):
        result_is = "dropped"
    return program._replace(target=target, options=options, source_is=source_is, result_is=result_is), plan


@contextlib.contextmanager
def streams_of(program):
    with own_stream("torch" if program.torch_stream == "own" else None):
        choices = {
            "default": contextlib.nullcontext,
            "own": lambda: own_stream("cupy"),
            "torch's": lambda: cupy.cuda.Stream.from_external(torch.cuda.current_stream()),
            "per-thread": lambda: cupy.cuda.Stream.ptds,
        }
        with choices[program.cupy_stream]():
            yield


def run(program, plan):
    values, reads, kept = [serial() for _ in range(ARRAYS)], [], []
    borrows = program.call == "by_borrow"
    # A loan that is copied makes the return journey too. `fetch` does its waiting on another thread.
    may_wait = plan.syncs is not False or (borrows and (program.source == "numpy") != (program.target == "numpy"))
    may_wait = may_wait and program.call != "by_fetch"
    readers = {gpu.xla_compute_stream()} if program.target == "jax" else set()

    def let_others_run():
        if program.runs_first == "others":
            gpu.overtake(*readers)

    def use(box):
        """The box holds the only reference to the result."""
        n = len(reads)
        reads.append(box[0].result if program.call == "by_fetch" else start_reading(box[0]))
        readers.update(stream_of(name) for name in WITH_STREAMS if name == program.target)
        let_others_run()
        if program.result_is == "overwritten":
            overwrite(box[0], -values[n] if borrows else SCRATCH)
        elif program.result_is == "kept":
            kept.append(box[0])
        box.clear()
        if program.source_is == "overwritten":
            overwrite(held[n])
        kept.extend(make(name, SCRATCH) for name in {program.source, program.target} for _ in range(2))
        let_others_run()

    with contextlib.nullcontext() if may_wait else Slow(*WITH_STREAMS) as slow:
        sources = [make(program.source, value) for value in values]
        held = [] if program.source_is == "dropped" else list(sources)
        options = {**program.options, "sync": "allow" if may_wait else "raise"}
        CALLS[program.call](sources, program.target, options, use)
        assert may_wait or slow.count() == 0, "the host waited"
        let_others_run()
        if program.target in WITH_STREAMS:  # before any other thread may run the work in another order
            seen = [result() for result in reads]
    assert may_wait or slow.waits == slow.count(), "the host waited for another thread"
    if program.target not in WITH_STREAMS:
        seen = [result() for result in reads]
    assert_all(np.array(seen).T, values)
    if program.source_is == "kept":
        assert_all(np.array([gpu.read(x) for x in held]).T, np.negative(values) if borrows else values)


def programs(seed):
    rng, count = random.Random(seed), 0
    while count < PROGRAMS_PER_SEED:
        if found := settled(draw(rng)):
            count += 1
            yield found


def check(program, plan):
    try:
        with streams_of(program):
            run(program, plan)
    except Exception as error:
        error.add_note(str(program))
        raise
    finally:
        gpu.finish_everything()


@pytest.fixture(autouse=True)
def compiled():
    gpu.require(*ORDERING)
    gpu.xla_compute_stream()
    overwrite(make("jax", 0))
    start_reading(make("jax", 0))()


@pytest.mark.parametrize("seed", range(SEEDS))
def test_every_reader_sees_its_own_data_and_all_memory_comes_back(seed):
    gc.collect()
    before = gpu.live_bytes()
    for program, plan in programs(seed):
        check(program, plan)
        assert gpu.eventually(lambda: gpu.live_bytes() <= before), program


def calls_that_go_wrong(without=None):
    found = set()
    for program, plan in (*programs(0), *programs(1), *programs(2), *programs(3)):
        if without in (program.source, program.target):
            continue
        try:
            check(program, plan)
        except AssertionError as error:
            assert "wrong data" in str(error)
            found.add(program.call)
    return found


def test_which_fails_when_waits_are_ignored():
    gpu.driver.standin_ignore_waits(True)
    try:
        # XLA would lose its own waits too, and write to memory that it has freed.
        assert calls_that_go_wrong(without="jax") >= set(CALLS) - {"by_fetch"}
    finally:
        gpu.driver.standin_ignore_waits(False)


def test_and_when_nothing_is_held(monkeypatch):
    from tensorbridge._cuda import _leases

    monkeypatch.setattr(_leases, "leased", lambda capsule, *_: capsule)
    assert calls_that_go_wrong() >= {"by_convert", "by_tree", "by_prefetch"}
