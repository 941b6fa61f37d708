"""The state of an as_module moves on as it does when the function is called in its own framework."""

import copy
import pickle

import numpy as np
import pytest
from oracle import ROOT, among, jax, jnp, make, needs, torch

import tensorbridge as bridge
from tensorbridge.testing import assert_close, assert_equal

pytestmark = [needs("torch"), pytest.mark.filterwarnings("ignore::tensorbridge.HostSyncWarning")]
X = np.linspace(1, 2, 32, dtype="f4")


def dropout(w, state, x):
    key, used = jax.random.split(state["key"])
    return w * x * jax.random.bernoulli(used, 0.5, x.shape), {"key": key}


@needs("jax")
@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize("kind", ["key", "rbg", "raw"])
def test_a_key_moves_on_and_is_saved(kind, jitted):
    key = jax.random.PRNGKey(0) if kind == "raw" else jax.random.key(0, impl="rbg" if kind == "rbg" else None)
    w, state, x = jnp.float32(2), {"key": key}, torch.tensor(X)
    layer, fresh = (bridge.as_module(jax.jit(dropout) if jitted else dropout, w, state=state) for _ in range(2))
    for _ in range(3):
        expected, state = dropout(w, state, X)
        y = layer(x)
        assert_close([y, torch.autograd.grad(y.sum(), layer.params)[0]], [expected, expected.sum() / 2])
    assert (layer.unwrap()[1]["key"] == state["key"]).all()
    fresh.load_state_dict(layer.state_dict())
    copies = [fresh, copy.deepcopy(layer)] + ([] if jitted else [pickle.loads(pickle.dumps(layer))])
    for each in copies:
        assert_close(each(x), dropout(w, state, X)[0])


@needs("jax")
def test_a_checkpoint_may_not_draw_again():
    layer = bridge.as_module(dropout, jnp.float32(2), state={"key": jax.random.key(0)})
    y = torch.utils.checkpoint.checkpoint(lambda x: layer(x).square(), torch.tensor(X), use_reentrant=False)
    with pytest.raises(bridge.GradientError, match=r"jax\.checkpoint"):
        y.sum().backward()


@pytest.mark.parametrize("to", among("jax", "tensorflow"))
def test_numbers_and_one_array_in_several_places(to):
    def count(params, state, x):
        y = params["w"] * x[: state["width"]] * state["step"] + state["total"] + state["a"]["n"] * state["b"]["n"]
        moved = {"a": {"n": state["a"]["n"] + 1}, "b": {"n": state["b"]["n"] + 2}, "c": state["c"] + 3}
        return y, state | moved | {"step": state["step"] + 1, "total": state["total"] + x[1], "first": False}

    shared, params = {"n": make(to, np.float32(1))}, {"w": make(to, np.float32(2)), "note": "text"}
    state = {"a": shared, "b": shared, "c": shared["n"], "step": 1, "total": 0, "width": 3, "first": True, "no": None}
    layer, fresh = (bridge.as_module(count, params, state=state) for _ in range(2))
    for _ in range(3):
        expected, state = count(params, state, make(to, X))
        assert_close(layer(torch.tensor(X)), expected)
    assert_close(layer.unwrap(), (params, state | {"total": float(state["total"])}))
    assert type(layer.unwrap()[1]["step"]) is int and layer.state_dict()["step"] == 4
    fresh.load_state_dict(layer.state_dict())
    assert_equal(fresh.unwrap(), layer.unwrap())


@pytest.mark.parametrize("to", among("jax", "tensorflow"))
def test_unwrap_gives_copies_of_the_current_values(to):
    w = make(to, X)
    layer = bridge.as_module(lambda p, x: p[0]["w"] * p[1] * x, ({"w": w}, w))
    before = layer.unwrap()
    layer(torch.ones(())).sum().backward()
    torch.optim.SGD(layer.parameters(), 0.25).step()
    assert_equal([before, layer.unwrap()], [(({"w": X}, X), None), (({"w": X / 2}, X / 2), None)])
    assert bridge.backend_of(before[0][1]) == to


@needs("jax")
def test_state_that_cannot_be_kept_is_not_lost_in_silence():
    w = jnp.ones(2)
    with pytest.raises(bridge.InvalidArgumentError, match=r"changed state\['h'\].*Start it as an array"):
        bridge.as_module(lambda w, state: (w, {"h": w}), w, state={"h": None})()
    with pytest.raises(bridge.InvalidArgumentError, match=r"shape \(\) for state\['h'\]"):
        bridge.as_module(lambda w, state: (w, {"h": w}), w, state={"h": 0})()
    with pytest.warns(UserWarning, match=r"state\['h'\].*not kept"):
        bridge.as_module(lambda w, state: (w, {"h": w}), w, state={})()


@needs("jax")
def test_a_state_dict_from_before_keys_were_in_it_loads():
    layer = bridge.as_module(dropout, jnp.float32(2), state={"key": jax.random.key(0)})
    saved = layer.state_dict()
    del saved["key"]
    with pytest.raises(RuntimeError, match="Missing"):
        layer.load_state_dict(saved)
    saved["params"], saved._metadata[""]["version"] = torch.tensor(5.0), 1
    layer.load_state_dict(saved)
    assert layer.params == 5


@needs("jax")
def test_pickles_of_each_format_unwrap():
    first, second = (pickle.loads((ROOT / f"tests/data/module-{n}.pickle").read_bytes()) for n in (1, 2))
    assert first.unwrap()[0].tolist() == [2, 3]
    params, state = second.unwrap()
    assert params.tolist() == [2, 3] and state["step"] == 4 and state["key"] == jax.random.key(7)
