"""Randomness and state, when a function runs for its shapes, for a batch or for a derivative."""

import copy
import gc
import itertools
import random
import weakref

import numpy as np
import pytest
from derivatives import compiled, ops
from oracle import address, among, jax, jnp, make, needs, read, tf, torch

import tensorbridge as bridge

X = np.random.default_rng(0).uniform(1, 2, (8, 4)).astype("f4")
CALLERS = pytest.mark.parametrize("caller", among("jax", "tensorflow"))

pytestmark = [needs("torch"), pytest.mark.filterwarnings("ignore::tensorbridge.HostSyncWarning")]


def with_gradient(caller, f):
    """Gives f(x), and the gradient of its sum."""

    def both(x):
        if caller == "jax":
            y, pullback = jax.vjp(f, x)
            return y, pullback(jnp.ones_like(y))[0]
        if caller == "torch":
            x = x if x.requires_grad else x.clone().requires_grad_()
            y = f(x)
            return y, torch.autograd.grad(y.sum(), x, create_graph=True)[0]
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = f(x)
        return y, tape.gradient(y, x)

    return both


def with_curvature(caller, f):
    """For an elementwise f: its value and its second derivative, which needs another run."""

    def both(x):
        kept = []

        def slope(x):
            if caller == "jax":
                y, pullback = jax.vjp(f, x)
                return pullback(jnp.ones_like(y))[0], y
            y, gradient = with_gradient(caller, f)(x)
            kept.append(y)
            return gradient

        if caller == "jax":
            _, pullback, y = jax.vjp(slope, x, has_aux=True)
            return y, pullback(jnp.ones_like(x))[0]
        second = with_gradient(caller, slope)(x)[1]
        return kept[0], second

    return both


def in_torch(function):
    return bridge.accepts("torch", grad=True)(function)


MASKS = {
    "torch": lambda x: torch.nn.functional.dropout(torch.ones_like(x)),
    "numpy": lambda x: torch.tensor(np.random.rand(*x.shape), dtype=x.dtype),
    "python": lambda x: random.random(),
}


@CALLERS
@pytest.mark.parametrize("generator", MASKS)
def test_derivatives_use_the_first_runs_mask_and_the_generator_moves_once(caller, generator):
    def seed():
        torch.manual_seed(0), np.random.seed(0), random.seed(0)

    seed()
    masks = [np.asarray(MASKS[generator](torch.tensor(X))) for _ in range(4)]
    dropped, x = in_torch(lambda x: x * x * MASKS[generator](x)), make(caller, X)
    first, second = (compiled(caller, derive(caller, dropped)) for derive in (with_gradient, with_curvature))
    seed()
    for step, factor, mask in zip([first, second, second, first], [2 * X, 2, 2, 2 * X], masks, strict=True):
        y, derivative = map(read, step(x))
        np.testing.assert_allclose(y, X * X * mask, rtol=1e-6)
        np.testing.assert_allclose(derivative, np.broadcast_to(factor * mask, X.shape), rtol=1e-6)


@needs("jax")
def test_each_turn_of_a_loop_and_each_row_has_its_own_mask():
    dropped = in_torch(lambda x: torch.nn.functional.dropout(x))
    x = jnp.tile(X.ravel(), (9, 1))
    for f in (jax.vmap(dropped), lambda x: jax.lax.map(dropped, x), jax.checkpoint(dropped)):
        step = jax.jit(with_gradient("jax", f))
        for _ in range(2):  # the first time, a long loop has outrun its tapes
            y, gradient = step(x)
            np.testing.assert_array_equal(y, gradient * x)
            assert len(np.unique(gradient, axis=0)) == 9


@CALLERS
@pytest.mark.parametrize("derive", [with_gradient, with_curvature])
def test_a_batch_norm_is_updated_once_a_step(caller, derive):
    norm = torch.nn.BatchNorm1d(4)
    alone = copy.deepcopy(norm)
    step = compiled(caller, derive(caller, in_torch(lambda x: norm(x) ** 3)))
    for _ in range(2):
        read(step(make(caller, X))[1]), alone(torch.tensor(X))
        bridge.testing.assert_close(norm.state_dict(), alone.state_dict())


@needs("tensorflow")
@pytest.mark.parametrize("caller", among("jax", "torch"))
@pytest.mark.parametrize("in_graph", [False, True])
def test_a_tensorflow_variable_and_generator_move_once(caller, in_graph):
    count, generator = tf.Variable(0), tf.random.Generator.from_seed(0)

    def noisy(x):
        count.assign_add(1)
        return x * x * generator.uniform(x.shape)

    step = with_curvature(caller, bridge.accepts("tensorflow", grad=True)(tf.function(noisy) if in_graph else noisy))
    y, second = map(read, (jax.jit(step) if caller == "jax" else step)(make(caller, X)))
    mask = tf.random.Generator.from_seed(0).uniform(X.shape).numpy()
    np.testing.assert_allclose([y, second], [X * X * mask, 2 * mask], rtol=1e-6)
    assert count.numpy() == 1


@pytest.mark.parametrize(
    ("caller", "callee"), [("jax", "torch"), ("tensorflow", "torch"), ("torch", "jax"), ("torch", "tensorflow")]
)
@needs("jax", "tensorflow")
def test_a_rerun_that_differs_raises_and_a_first_derivative_needs_none(caller, callee):
    private = np.random.default_rng(0)
    noisy = bridge.accepts(callee, grad=True)(lambda x: x * x * private.uniform(1, 2))
    step = with_gradient(caller, noisy)
    y, gradient = map(read, (step if caller == "torch" else compiled(caller, step))(make(caller, X)))
    np.testing.assert_allclose(gradient, 2 * y / X, rtol=1e-5)
    with pytest.raises(bridge.GradientError, match="other results than the first time"):
        with_curvature(caller, noisy)(make(caller, X))


@CALLERS
@pytest.mark.parametrize("how", ["eagerly", "compiled", "from outside"])
def test_only_what_is_differentiated_gets_a_gradient_and_arguments_are_unchanged(caller, how):
    def normalise(x, mean, variance):
        return torch.nn.functional.batch_norm(torch.relu_(x), mean, variance, training=True) ** 3

    values = X - 1.2, np.zeros(4, "f4"), np.ones(4, "f4")
    x, mean, variance = arrays = [make(caller, each) for each in values]
    if how == "from outside":
        inner = compiled(caller, lambda *arrays: in_torch(normalise)(*arrays))
        step = with_gradient(caller, lambda x: inner(x, mean, variance))
    else:
        step = with_gradient(caller, lambda x: in_torch(normalise)(x, mean, variance))
    found = (compiled(caller, step) if how == "compiled" else step)(x)[1]
    native = with_gradient("torch", lambda x: normalise(x.clone(), *map(torch.tensor, values[1:])))
    np.testing.assert_allclose(found, read(native(torch.tensor(values[0]))[1]), atol=1e-4)
    assert all(np.array_equal(read(array), value) for array, value in zip(arrays, values, strict=True))


@needs("jax", "tensorflow")
@pytest.mark.parametrize(
    ("caller", "callee"), [("jax", "torch"), ("jax", "tensorflow"), ("torch", "jax"), ("torch", "tensorflow")]
)
def test_a_batch_is_one_call_or_a_loop_if_it_must_be(caller, callee):
    api, calls = jax if caller == "jax" else torch.func, []

    def square(x):
        calls.append(x)
        return ops(callee).sum(x * x)

    f, x = bridge.accepts(callee, grad=True)(square), make(caller, X)
    np.testing.assert_allclose(api.vmap(f)(x), (X * X).sum(1), rtol=1e-6)
    assert len(calls) == 1
    np.testing.assert_allclose(api.vmap(api.grad(f))(x), 2 * X, rtol=1e-6)
    assert len(calls) == 2
    branching = bridge.accepts(callee, grad=True)(lambda x: square(x) * (2 if x[0] > 1.5 else 1))
    np.testing.assert_allclose(api.vmap(api.grad(branching))(x), 2 * X * (1 + (X[:, :1] > 1.5)), rtol=1e-6)
    assert tuple(api.vmap(f)(x[:0]).shape) == (0,)


@CALLERS
def test_a_compiled_step_runs_the_function_once_and_keeps_no_tapes(caller):
    seen = []

    def square(x):
        seen.append(weakref.ref(hidden := x + 1))
        return hidden * hidden

    step = compiled(caller, with_gradient(caller, in_torch(square)))
    read(step(make(caller, X))[1]), seen.clear()
    for _ in range(3):
        np.testing.assert_allclose(step(make(caller, X))[1], 2 * X + 2)
    gc.collect()
    assert [each() for each in seen] == [None] * 3


@CALLERS
def test_a_callback_reads_the_callers_own_buffer(caller):
    if caller == "jax" and jax.__version__.startswith("0.4."):
        pytest.skip("this JAX cannot lend its buffers")
    seen, x = [], make(caller, X)
    sharing = bridge.accepts("torch", copy=False, writable=False)(lambda x: seen.append(x.data_ptr()) or x + 1)
    np.testing.assert_array_equal(compiled(caller, sharing)(x), X + 1)
    assert seen[-1] == address(x)


@needs("jax")
@pytest.mark.parametrize("callee", among("numpy", "torch", "tensorflow"))
@pytest.mark.parametrize("options", [{}, {"writable": False}])
def test_an_argument_that_is_kept_outlives_the_graphs_buffer(callee, options):
    kept = []
    keep = bridge.accepts(callee, **options)(lambda x: kept.append(x) or x)
    jax.jit(lambda xs: jax.lax.map(lambda x: keep(x + 1), xs))(X).block_until_ready()
    np.testing.assert_array_equal([read(x) for x in kept[1:]], X + 1)


@needs("jax", "tensorflow")
@pytest.mark.parametrize("caller", ["jax", "tensorflow", "torch"])
@pytest.mark.parametrize("by_rule", [False, True])
def test_an_eager_step_frees_its_activations_without_the_collector(caller, by_rule):
    seen, callee = [], "numpy" if by_rule else "tensorflow" if caller == "torch" else "torch"

    def grow(x):
        seen.append(weakref.ref(y := ops(callee).exp(x)))
        return y

    f = bridge.accepts(callee, **({"vjp": lambda g, y, x: (g * y,)} if by_rule else {"grad": True}))(grow)
    gc.disable()
    try:
        for _ in range(3):
            np.testing.assert_allclose(read(with_gradient(caller, f)(make(caller, X))[1]), np.exp(X), rtol=1e-6)
        assert [each() is None for each in seen[:2]] == [True, True]
    finally:
        gc.enable()


@needs("jax")
def test_a_derivative_that_the_callee_lacks_is_a_gradient_error():
    class Once(torch.autograd.Function):
        forward = staticmethod(lambda context, x: context.save_for_backward(x) or x * x)
        backward = staticmethod(lambda context, g: torch.tensor(2 * read(g) * read(context.saved_tensors[0])))

    square, x = in_torch(Once.apply), jnp.float32(3)
    assert jax.grad(square)(x) == 6
    for derive in (jax.jacfwd, lambda f: jax.grad(jax.grad(f))):
        with pytest.raises(bridge.GradientError, match="Once has only a first derivative"):
            derive(square)(x)
    with pytest.raises(bridge.GradientError, match="torch cannot compute vjp"):
        jax.grad(in_torch(lambda x: torch.special.zeta(x, 2.0)))(x)
    with pytest.raises(bridge.GradientError, match="grad=True"):
        jax.jvp(bridge.accepts("torch")(torch.sin), (x,), (x,))


@CALLERS
@pytest.mark.parametrize("declared", [False, True])
def test_results_are_matched_by_name_and_not_by_their_order(caller, declared):
    orders = itertools.cycle(["ab", "ba"])

    def both(x):
        return {key: x * {"a": 2, "b": 3}[key] for key in next(orders)}

    shapes = (lambda x: {"b": x, "a": x}) if declared else None
    step = compiled(caller, bridge.accepts("torch", result_shapes=shapes)(both))
    for _ in range(2):
        bridge.testing.assert_equal(step(make(caller, X)), {"a": 2 * X, "b": 3 * X})


@CALLERS
def test_the_public_fallbacks_give_the_same_gradient(caller, monkeypatch):
    where = {"jax": "_jax._callbacks._lends_buffers", "tensorflow": "_tensorflow._gradients._recorder"}[caller]
    monkeypatch.setattr(f"tensorbridge.backends.{where}", lambda: None)
    f = bridge.as_function(torch.nn.Dropout(), caller)
    y, gradient = map(read, compiled(caller, with_gradient(caller, lambda x: f({}, {}, x)[0]))(make(caller, X)))
    assert np.array_equal(y, gradient * X) and set(gradient.flat) == {0, 2}
