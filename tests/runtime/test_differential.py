"""Any sequence of conversions and changes of state looks the same cold, warm and without the accelerator."""

import functools
import json
import os

import pytest
from oracle import BACKENDS, ROOT, forget, run_python
from programs import Program
from released_plugin import Crates

from tensorbridge._native import accelerator
from tensorbridge._sources import _readers
from tensorbridge.backends import _registry

SEEDS = range(int(os.environ.get("TENSORBRIDGE_TEST_SEEDS", "6")))


@functools.cache
def warm(seed):
    return Program(seed).run()


def assert_alike(first, second):
    for step, (a, b) in enumerate(zip(first, second, strict=True)):
        assert a == b, f"call {step} differs:\n{a}\n{b}"


@pytest.mark.parametrize("seed", SEEDS)
def test_warm_is_cold(seed):
    assert_alike(warm(seed), Program(seed).run(forget))


@pytest.mark.skipif(accelerator is None, reason="the accelerator is off")
def test_the_accelerator_changes_nothing():
    printed = run_python(arguments=[ROOT / "tests/programs.py", *SEEDS], TENSORBRIDGE_PURE="1").stdout
    for seed, pure in zip(SEEDS, json.loads(printed), strict=True):
        assert_alike(warm(seed), pure)


@pytest.mark.parametrize("seed", SEEDS[:3])
def test_fast_readers_agree_with_full_ones(seed, monkeypatch):
    expected = warm(seed)
    monkeypatch.setattr(Crates, "fast_reader", lambda self, kind: None)
    for name in set(BACKENDS) - {"mxnet"}:  # only its fast reader can tell that an array is finished
        monkeypatch.setattr(_registry.get(name), "fast_reader", lambda kind: None)
    try:
        assert_alike(expected, Program(seed).run())  # registering its plug-in makes readers be chosen again
    finally:
        _readers._by_type.clear()
        forget()


def test_the_programs_reach_every_kind_of_outcome():
    seen = "".join(line for seed in SEEDS for line in warm(seed))
    expected = ["'shares': True", "'shares': False", "'writable': False", "'same': True", "LossyConversionWarning"]
    expected += [f"{name}Error" for name in ("CopyRequired", "LossyConversion", "UnsupportedArray", "InvalidArgument")]
    assert [words for words in expected if words not in seen] == []
