"""A jitted function's pullback is compiled once, and is the one that jax.vjp gives."""

import functools

import numpy as np
import pytest
from oracle import jax, jnp, needs, torch

import tensorbridge as bridge

pytestmark = [needs("torch", "jax"), pytest.mark.filterwarnings("ignore::tensorbridge.HostSyncWarning")]


def leaves(*values):
    return [torch.tensor(value, requires_grad=True) for value in values]


@pytest.fixture
def vjps(monkeypatch):
    """The calls of jax.vjp."""
    calls, vjp = [], jax.vjp
    monkeypatch.setattr("jax.vjp", lambda *args, **kwargs: calls.append(1) or vjp(*args, **kwargs))
    return calls


def gradients(function, *args, **kwargs):
    w, x, z = leaves([1.0, 2.0], [3.0, 4.0], [1 + 2j, 3j])
    found = function({"w": w}, x, *args, **kwargs), function({"w": z}, x * 1j, *args, **kwargs)["y"]
    loss = (found[0]["y"] + 2 * found[0]["same"] + 3 * found[0]["x"] + found[0]["frozen"]).sum()
    return found, torch.autograd.grad(loss + (found[1] * (1 - 2j)).real.sum() / 100, [w, x, z])


def test_it_is_traced_once_for_each_form_and_agrees_with_the_plain_function(vjps):
    traces = []

    @functools.partial(jax.jit, static_argnames=("activation", "training"))
    def jitted(params, x, scale=1.0, *, activation="sin", training=False):
        traces.append(1)
        y = getattr(jnp, activation)(params["w"] * x * scale) * (2 if training else 1)
        return {"y": y, "same": y, "frozen": jax.lax.stop_gradient(x), "x": x, "best": y.real.argmax(), "none": None}

    ours, plain = (bridge.accepts("jax", grad=True)(f) for f in (jitted, jitted.__wrapped__))
    for options in ({}, {"activation": "cos"}, {"training": True}):
        for turn, scale in enumerate([0.1, 0.2, 0.3]):
            expected = gradients(plain, scale, **options)
            vjps.clear(), traces.clear()
            bridge.testing.assert_close(gradients(ours, scale, **options), expected)
            assert len(vjps) == len(traces) == (0 if turn else 2)  # once real, and once complex


def test_a_function_that_is_not_jitted_runs_every_time():
    factors, (x,) = iter([2.0, 3.0]), leaves(1.0)
    scaled = bridge.accepts("jax", grad=True)(lambda x: jax.jit(jnp.multiply)(x, next(factors)))
    assert [torch.autograd.grad(scaled(x), x)[0] for _ in range(2)] == [2, 3]


def test_static_numbers_and_disabled_jit_are_left_to_jax():
    power, (x,) = (
        bridge.accepts("jax", grad=True)(jax.jit(lambda x, n: x * len(range(n)), static_argnums=1)),
        leaves(1.0),
    )
    assert [torch.autograd.grad(power(x, n), x)[0] for n in (2, 3, 2)] == [2, 3, 2]
    branching = bridge.accepts("jax", grad=True)(jax.jit(lambda x: 2 * x if x > 0 else x))
    with jax.disable_jit():
        assert torch.autograd.grad(branching(x), x)[0] == 2


def test_an_array_or_a_container_that_is_given_twice():
    product, (x,) = bridge.accepts("jax", grad=True)(jax.jit(lambda a, b: a * a * b)), leaves(2.0)
    twin = x.detach().requires_grad_()
    assert torch.autograd.grad(product(x, x), x) == (12,)
    assert torch.autograd.grad(product(x, twin), [x, twin]) == (8, 4)
    assert torch.autograd.grad(product(x, x.detach()), x) == (8,)
    shared, nested = [x], bridge.accepts("jax", grad=True)(jax.jit(lambda p: p["a"][0] ** 2 * p["b"][0]))
    assert torch.autograd.grad(nested({"a": shared, "b": shared}), x) == (12,)


def test_batches_and_higher_derivatives_of_it():
    wave, (x,) = bridge.accepts("jax", grad=True)(jax.jit(jnp.sin)), leaves([1.0, 2.0])
    for derive in (torch.func.jacrev, torch.func.hessian, torch.func.vmap):
        bridge.testing.assert_close(derive(wave)(x), derive(torch.sin)(x))


def test_a_module_of_a_jitted_function_reuses_it(vjps):
    layer = bridge.as_module(jax.jit(lambda params, x: x @ params["w"]), {"w": jnp.eye(2)})
    for _ in range(3):
        layer(torch.ones(2)).sum().backward()
    assert len(vjps) == 1 and np.array_equal(layer.w.grad, np.full((2, 2), 3))
