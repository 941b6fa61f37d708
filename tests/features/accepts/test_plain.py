"""The short way through `accepts` does what the general one does."""

import collections
import itertools

import numpy as np
import pytest
from oracle import BACKENDS, kind_of, make, read, torch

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
    convert, taken = _plain.convert_arguments, []

    def spy(given):
        taken.append(convert(given))
        return taken[-1]

    for a, b in itertools.product(list(arguments(backend)), repeat=2):
        monkeypatch.setattr(_plain, "convert_arguments", spy)
        short = outcome(options, a, b)
        monkeypatch.setattr(_plain, "convert_arguments", lambda given: None)
        assert short == outcome(options, a, b), (a, b)
    assert any(taken) and not all(taken)
