"""A result that nobody uses has no part in a derivative, even where its own is infinite."""

import itertools

import numpy as np
import pytest
from oracle import among, jax, jnp, make, needs, tf, torch

import tensorbridge as bridge
from tensorbridge.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::tensorbridge.HostSyncWarning")
PAIRS = list(itertools.permutations(among("torch", "jax", "tensorflow"), 2))
X = np.float32([0, 1])


def cubes_and_roots(name):
    sqrt = {"torch": torch, "jax": jnp, "tensorflow": tf}[name].sqrt
    return lambda x: ((x + 1) * (x + 1) * (x + 1), x > 0, sqrt(x))


def derivative(name, function):
    """Of a function that acts on each element."""
    if name == "jax":
        return jax.grad(lambda x: function(x).sum())
    if name == "torch":
        return lambda x: torch.autograd.grad(function(x.requires_grad_()).sum(), x, create_graph=True)[0]

    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return tape.gradient(y, x)

    return gradient


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("caller", "callee"), PAIRS)
def test_first_and_second_derivatives(caller, callee, compiled):
    def derivatives(function):
        first = derivative(caller, lambda x: function(x)[0])
        found = [first, derivative(caller, first), derivative(caller, lambda x: function(x)[2])]
        if compiled and caller != "torch":
            found = [jax.jit(f) if caller == "jax" else tf.function(f, autograph=False) for f in found]
        return [f(make(caller, X)) for f in found]

    function = jax.jit(cubes_and_roots(callee)) if compiled and callee == "jax" else cubes_and_roots(callee)
    assert_close(derivatives(bridge.accepts(callee, grad=True)(function)), derivatives(cubes_and_roots(caller)))


@needs("torch")
@pytest.mark.parametrize("callee", among("jax", "tensorflow"))
def test_under_torch_func(callee):
    ours, native, func = (
        bridge.accepts(callee, grad=True)(cubes_and_roots(callee)),
        cubes_and_roots("torch"),
        torch.func,
    )
    for derive in (func.jacrev, func.jacfwd, func.hessian, lambda f: func.vmap(func.grad(f))):
        assert_close(*(derive(lambda x, f=f: f(x)[0])(torch.tensor(X)) for f in (ours, native)))


@needs("torch", "jax")
@pytest.mark.parametrize("jitted", [False, True])
def test_one_run_serves_each_result_in_turn_and_keeps_custom_rules(jitted):
    runs, clipped = [], jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))

    def function(x):
        runs.append(1)
        return 5 * clipped(x), jnp.sqrt(x)

    x = torch.tensor(X, requires_grad=True)
    results = bridge.accepts("jax", grad=True)(jax.jit(function) if jitted else function)(x)
    found = [torch.autograd.grad(results[n].sum(), x, retain_graph=True)[0].tolist() for n in (0, 1, 0)]
    assert found == [[1, 1], [np.inf, 0.5], [1, 1]] and len(runs) == 1


@needs("torch", "tensorflow")
def test_a_zero_cotangent_that_is_differentiated_counts():
    function, x = bridge.accepts("torch", grad=True)(lambda x: (2 * x, 3 * x)), tf.constant(X)
    seeds = [tf.zeros(2), tf.zeros(2)]
    with tf.GradientTape() as outer:
        outer.watch(seeds)
        with tf.GradientTape() as tape:
            tape.watch(x)
            results = list(function(x))
        gradient = tape.gradient(results, x, seeds)
    assert [g.numpy().tolist() for g in outer.gradient(gradient, seeds)] == [[2, 2], [3, 3]]
