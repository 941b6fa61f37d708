"""The short way through `accepts` does what the general one does."""

import collections
import itertools

import numpy as np
import pytest
from oracle import BACKENDS, kind_of, make, needs, read, torch

import tensorbridge as bridge
from tensorbridge._features.accepts import _plain

Pair = collections.namedtuple("Pair", "first second")
CONTRACTS = [
    {},
    {"detach": True},
    {"ignore": "b"},
    {"arrays": "b"},
    {"arrays": ("a", "b"), "mixed": "follow"},
    {"arrays": "b", "mixed": "follow", "literals": "native", "dtype": "float16"},
    {"follow": "b"},
    {"copy": False},
]


def arguments(backend):
    x, host = make(backend, np.arange(3, dtype=np.float32)), np.ones(3, np.float32)
    yield from (x, host, 2.5, None, (2, 3), [1.0, 2.0], np.float32(1), {"x": x, "n": 1}, [x, host], Pair(x, "text"))
    if backend == "torch":
        yield torch.ones(3, requires_grad=True)


def seen(value):
    if isinstance(value, dict):
        return {key: seen(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [seen(each) for each in value]
    if bridge.is_array(value):
        return kind_of(value), str(value.dtype), read(value).tolist(), getattr(value, "requires_grad", None)
    return value


def outcome(options, a, b):
    given = []

    def function(a, b):
        given.append((seen(a), seen(b), b is original))
        return a, {"b": b}

    original = b
    try:
        return seen(bridge.accepts("numpy", **options)(function)(a, b=b)), given
    except bridge.BridgeError as error:
        return type(error), str(error)


@pytest.mark.parametrize("options", CONTRACTS, ids=str)
@pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "numpy"])
@pytest.mark.filterwarnings("ignore::tensorbridge.LossyConversionWarning")
def test_both_ways_agree(backend, options, monkeypatch):
    convert, taken = _plain.call, []

    def spy(given):
        result = convert(given)
        taken.append(result is not _plain.NOT_PLAIN)
        return result

    for a, b in itertools.product(list(arguments(backend)), repeat=2):
        monkeypatch.setattr(_plain, "call", spy)
        short = outcome(options, a, b)
        monkeypatch.setattr(_plain, "call", lambda given: _plain.NOT_PLAIN)
        assert short == outcome(options, a, b), (a, b)
    assert any(taken) and not all(taken)


def lendable(backend):
    values = np.arange(4, dtype=np.float32)
    yield lambda: make(backend, values)
    yield lambda: [make(backend, values)]
    if backend == "numpy":
        yield lambda: values.copy()[::-1]
        yield lambda: np.broadcast_to(values, (2, 4))
        yield lambda: np.ma.masked_less(values.copy(), 1)
    if backend == "torch":
        yield lambda: torch.arange(8.0)[::2]
        yield lambda: torch.arange(4.0).bfloat16()
        yield lambda: torch.ones(4, requires_grad=True)
        yield lambda: (torch.ones(4) * 1j).conj().imag


@needs("torch")
@pytest.mark.parametrize("options", [{}, {"detach": True}, {"copy": True}, {"dtype": "float64"}], ids=str)
@pytest.mark.parametrize(("caller", "callee"), [*((name, "numpy") for name in BACKENDS[1:]), ("numpy", "torch")])
def test_both_ways_lend_alike(caller, callee, options, monkeypatch):
    def add(out, other, fails):
        (out[0] if isinstance(out, list) else out)[...] += 1
        if fails:
            raise KeyError(seen(other))
        return out if other is None else (out, seen(other), other is out)

    def lend(source, other, fails, mode):
        out = source()
        other = {"none": None, "same": out, "own": make(caller, np.ones(2, "f4"))}[other]
        with mode():
            try:
                result = bridge.accepts(callee, inplace="out", **options)(add)(out, other, fails)
                found = seen(result), result is out
            except (bridge.BridgeError, KeyError) as error:
                found = type(error), str(error)
        return found, repr(out), getattr(out, "_version", None)

    modes = torch.enable_grad, torch.no_grad
    cases = list(itertools.product(lendable(caller), ["none", "same", "own"], [False, True], modes))
    short = [lend(*case) for case in cases]
    monkeypatch.setattr(_plain, "call", lambda given: _plain.NOT_PLAIN)
    assert short == [lend(*case) for case in cases]
