"""Transforms and tracers that once gave a wrong result, or a raw error: each is now right or refused."""

import gc
import weakref

import numpy as np
import pytest
from oracle import jax, jnp, needs, run_isolated, tf, torch, x64

import tensorbridge as bridge

pytestmark = [needs("torch"), pytest.mark.filterwarnings("ignore::tensorbridge.HostSyncWarning")]


def in_torch(function):
    return bridge.accepts("torch", grad=True)(function)


@needs("jax")
def test_on_a_mesh():
    run_isolated("meshes.py", XLA_FLAGS="--xla_force_host_platform_device_count=2", JAX_PLATFORMS="cpu")


@needs("jax")
def test_a_rerun_resolves_lazy_conjugates():
    random = np.random.default_rng(0)
    z, tangent = random.normal(size=(2, 3, 4)) + 1j * random.normal(size=(2, 3, 4))
    expected = torch.func.jvp(torch.linalg.pinv, (torch.tensor(z),), (torch.tensor(tangent),))
    with x64():
        bridge.testing.assert_close(jax.jvp(in_torch(torch.linalg.pinv), (z,), (tangent,)), expected)


@needs("jax")
def test_forward_mode_is_torchs_own_where_transposing_fails():
    def powers(x):
        return x ** torch.arange(3.0)

    x = jnp.zeros(3)
    for derive in (lambda f: lambda x: jax.jvp(f, (x,), (x + 1,))[1], lambda f: lambda x: jax.jacfwd(f)(x).sum(1)):
        for step in (derive(in_torch(powers)), jax.jit(derive(in_torch(powers)))):
            assert step(x).tolist() == [0, 1, 0]
    assert np.isnan(jax.jvp(in_torch(torch.sqrt), (x - 1,), (x + 1,))[1]).all()


@needs("jax")
def test_forward_mode_stops_where_the_backward_pass_does():
    def half_frozen(x):
        with torch.no_grad():
            scale = 2 * x
        return x * scale

    assert jax.jacfwd(in_torch(half_frozen))(3.0) == jax.grad(in_torch(half_frozen))(3.0) == 6


@needs("jax")
@pytest.mark.parametrize("unrolled", [False, True])
def test_a_checkpoint_keeps_one_graph_and_the_gradient_has_each_turns_mask(unrolled):
    hidden, alive, turns = [], [], 12 if unrolled else 50

    def layer(x):
        alive.append(sum(each() is not None for each in hidden))
        hidden.append(weakref.ref(mask := 1 + torch.rand_like(x) / turns))
        return x * mask

    def network(x, **options):
        if unrolled:
            for _ in range(turns):
                x = jax.checkpoint(lambda x: in_torch(layer)(x), **options)(x)
            return x.sum()
        step = jax.checkpoint(lambda x, _: (in_torch(layer)(x), None), **options)
        return jax.lax.scan(step, x, None, length=turns)[0].sum()

    def most_alive(**options):
        step = jax.jit(jax.value_and_grad(lambda x: network(x, **options)))
        for _ in range(2):
            gc.collect(), alive.clear(), hidden.clear()
            y, gradient = step(jnp.ones(1))
            np.testing.assert_allclose(gradient, y, rtol=1e-5)
        return max(alive)

    assert most_alive() <= 1
    assert most_alive(policy=jax.checkpoint_policies.everything_saveable) == turns - 1


@needs("jax")
def test_one_checkpoint_needs_no_rerun():
    private = np.random.default_rng(0)
    y, gradient = jax.value_and_grad(jax.checkpoint(in_torch(lambda x: x * private.uniform(1, 2))))(1.0)
    assert y == gradient


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", ["make_fx", "before dispatch", "jit"])
def test_torchs_tracers_are_refused_unless_the_arguments_are_constants(tracer):
    from torch.fx.experimental.proxy_tensor import make_fx

    def trace(function):
        if tracer == "jit":
            return torch.jit.trace(function, torch.ones(2))
        return make_fx(lambda x: function(x), pre_dispatch=tracer == "before dispatch")(torch.ones(2))

    table = torch.tensor([1.0, 2.0])
    for options in ({}, {"detach": True}, {"vjp": lambda g, y, x: (2 * g,)}, {"inplace": "x"}):
        double = bridge.accepts("numpy", **options)(lambda x: 2 * x)
        double(table)
        with pytest.raises(bridge.UnsupportedArrayError, match=r"as a constant|outside the trace"):
            trace(lambda x, double=double: double(x + 1))
    double = bridge.accepts("numpy")(lambda x: 2 * x)
    assert trace(lambda x: x + double(table))(torch.zeros(2)).tolist() == [2, 4]
    assert trace(lambda x: bridge.accepts("torch", dtype="float64")(torch.neg)(x))(table).tolist() == [-1, -2]


def test_a_mode_that_records_no_graph_is_not_a_tracer():
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False):
        assert bridge.accepts("numpy")(np.negative)(torch.ones(1) + 1).tolist() == [-2]


@needs("jax")
def test_jax_export_is_refused():
    from jax import export

    for shape in ((2,), export.symbolic_shape("n")):
        with pytest.raises(bridge.UnsupportedArrayError, match=r"jax\.export cannot hold"):
            export.export(jax.jit(in_torch(torch.sin)))(jax.ShapeDtypeStruct(shape, "float32"))


@needs("tensorflow")
def test_a_saved_model_is_refused(tmp_path):
    wave, module = in_torch(torch.sin), tf.Module()
    module.serve = tf.function(lambda x: wave(x), input_signature=[tf.TensorSpec([2])], autograph=False)
    assert module.serve(tf.zeros(2)).numpy().tolist() == [0, 0]
    with pytest.raises(bridge.UnsupportedArrayError, match="SavedModel cannot hold"):
        tf.saved_model.save(module, str(tmp_path))
    with pytest.raises(ValueError, match="SavedModel cannot hold"):  # traced already, so TensorFlow raises for us
        tf.saved_model.save(tf.Module(), str(tmp_path), signatures=module.serve.get_concrete_function())
