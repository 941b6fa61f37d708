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


def checkpointed(layer, reentrant):
    x = torch.tensor(X, requires_grad=True)
    torch.utils.checkpoint.checkpoint(lambda x: layer(x).square(), x, use_reentrant=reentrant).sum().backward()
    return x.grad


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("to", among("jax", "tensorflow"))
def test_a_checkpoint_is_refused_only_if_the_result_depends_on_a_counter(to, reentrant):
    def layer(scale):
        def function(w, state, x):
            return w * x * scale(state["step"]), {"step": state["step"] + 1}

        return bridge.as_module(function, make(to, np.float32(2)), state={"step": 0})

    assert_close(checkpointed(layer(lambda step: 1), reentrant), 8 * X)
    for scale in (lambda step: step, lambda step: min(step, 1)):
        with pytest.raises(bridge.GradientError, match="'step' has moved on"):
            checkpointed(layer(scale), reentrant)


@needs("tensorflow", "keras")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_may_not_draw_again_from_the_seed_of_keras(reentrant):
    import keras

    model = keras.Sequential([keras.Input(()), keras.layers.Dropout(0.5, seed=0)])
    state = model.non_trainable_variables
    layer = bridge.as_module(lambda p, s, x, train: model.stateless_call(p, s, x, training=train), [], state=state)
    with pytest.raises(bridge.GradientError, match="has moved on"):
        checkpointed(layer, reentrant)
    assert_close(checkpointed(layer.eval(), reentrant), 2 * X)


@needs("jax")
@pytest.mark.parametrize("jitted", [False, True])
def test_the_state_has_no_part_in_the_gradient(jitted):
    def function(w, state, x):
        return (w * x).sum(), {"std": 0.9 * state["std"] + 0.1 * (w * x).std()}

    layer = bridge.as_module(jax.jit(function) if jitted else function, jnp.ones(2), state={"std": jnp.ones(())})
    layer(torch.ones(2)).backward()
    assert layer.params.grad.tolist() == [1, 1]


def summing(to, **more):
    def function(w, state, x, train):
        moved = {name: value + (x if name == "total" else 1) for name, value in state.items()}
        return w * x * x + state["total"], moved if train else state

    return bridge.as_module(function, make(to, np.float32(2)), state={"total": make(to, np.float32(1)), **more})


@pytest.mark.parametrize("to", among("jax", "tensorflow"))
def test_state_moves_once_under_torch_func(to):
    func = torch.func
    for derive, expected in ((func.grad, 12), (func.jacrev, 12), (func.jacfwd, 12), (func.hessian, 4)):
        layer = summing(to, step=0)
        assert derive(layer)(torch.tensor(3.0)) == expected
        assert (layer.total.item(), layer.step.item(), layer(torch.tensor(0.0)).item()) == (4, 1, 4)


@pytest.mark.parametrize("to", among("jax", "tensorflow"))
def test_under_vmap_the_rows_must_agree_on_the_state(to):
    layer, x, func = summing(to, step=0), torch.tensor(X), torch.func
    with pytest.raises(bridge.UnsupportedArrayError, match=r"'total'.*differs between the rows"):
        func.vmap(layer)(x)
    assert_close(func.vmap(layer.eval())(x), 2 * X * X + 1)
    assert_close(func.vmap(func.vmap(func.grad(layer)))(x.view(4, 8)), 4 * X.reshape(4, 8))
    assert (layer.total, layer.step) == (1, 0)
    func.vmap(layer.train())(torch.ones(3))
    assert (layer.total, layer.step) == (2, 1)


@pytest.mark.parametrize("to", among("jax", "tensorflow"))
def test_mapped_buffers_each_move_on(to):
    layer, x, totals, func = summing(to), torch.tensor(X), torch.zeros(32), torch.func
    found = func.vmap(func.grad(lambda x, total: func.functional_call(layer, {"total": total}, x)))(x, totals)
    assert_close([found, totals, layer.total], [4 * X, X, np.float32(1)])
    with pytest.raises(bridge.UnsupportedArrayError, match="Start it as an array"):
        func.vmap(lambda step: func.functional_call(summing(to, step=0), {"step": step}, x[0]))(torch.arange(2))


@needs("jax")
def test_a_key_moves_on_under_torch_func():
    w, state, x = jnp.float32(2), {"key": jax.random.key(0)}, torch.tensor(X)
    layer = bridge.as_module(dropout, w, state=state)
    for _ in range(2):
        expected, state = dropout(w, state, X)
        assert_close(torch.func.vmap(torch.func.grad(lambda x: layer(x).sum()))(x.expand(2, -1))[1], expected / X)


@needs("tensorflow", "keras")
@pytest.mark.filterwarnings("error:.*reads variables")
def test_a_function_that_reads_the_original_variables_is_warned_of():
    import keras

    model, x = keras.Sequential([keras.Input((32,)), keras.layers.Dense(1)]), torch.tensor(X[None])
    bridge.as_module(lambda p, x: model.stateless_call(p, [], x)[0], model.trainable_variables)(x)
    layer = bridge.as_module(lambda p, x: model(x), model.trainable_variables)
    with pytest.warns(UserWarning, match="reads variables.*stateless_call"):
        layer(x)
    layer(x)
