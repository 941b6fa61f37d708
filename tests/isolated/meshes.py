"""A torch function on a mesh of two host devices, against the same function in JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tensorbridge as bridge

pytestmark = pytest.mark.filterwarnings("ignore::tensorbridge.HostSyncWarning")

MESH = Mesh(np.array(jax.devices()), ("x",))
W, X = jnp.float32(2), jnp.array([1.0, 10.0])

if hasattr(jax, "shard_map"):
    shard_map = jax.shard_map
else:
    from jax.experimental import shard_map as older

    shard_map = functools.partial(older.shard_map, check_rep=False)


def loss(w, x):
    return (w * w * x).sum()


def with_a_count(w, x):
    return loss(w, x), (x > 1).sum()


def mapped(f):
    return shard_map(lambda w, x: jax.lax.pmean(f(w, x), "x"), mesh=MESH, in_specs=(P(), P("x")), out_specs=P())


def gradient_inside(f):
    def step(w, x):
        return jax.lax.pmean(jax.grad(f)(w, x), "x")

    return shard_map(step, mesh=MESH, in_specs=(P(), P("x")), out_specs=P())


WAYS = {
    "grad": lambda f: jax.grad(mapped(f), (0, 1)),
    "grad inside": gradient_inside,
    "jacfwd": lambda f: jax.jacfwd(mapped(f), (0, 1)),
    "grad of grad": lambda f: jax.grad(jax.grad(mapped(f))),
    "vmap inside": lambda f: jax.grad(mapped(lambda w, x: jax.vmap(f, (None, 0))(w, x).sum())),
    "checkpoint": lambda f: jax.grad(mapped(jax.checkpoint(f))),
    "nothing varies": lambda f: jax.grad(mapped(lambda w, x: f(w, w) * x.sum())),
}


@pytest.mark.parametrize("way", WAYS)
def test_under_shard_map(way):
    ours = bridge.accepts("torch", grad=True)(with_a_count)
    found = jax.jit(WAYS[way](lambda w, x: ours(w, x)[0]))(W, X)
    bridge.testing.assert_close(found, jax.jit(WAYS[way](loss))(W, X))


def test_eagerly():
    assert jax.grad(mapped(bridge.accepts("torch", grad=True)(lambda w, x: (w * x).sum())))(W, X) == 5.5


def test_under_pmap():
    def step(f):
        return jax.pmap(lambda w, x: jax.lax.pmean(jax.grad(f)(w, x), "x"), "x", in_axes=(None, 0))(W, X)

    np.testing.assert_allclose(step(bridge.accepts("torch", grad=True)(loss)), step(loss))


def test_each_device_replays_its_own_random_numbers():
    dropped = bridge.accepts("torch", grad=True)(lambda x: x * x * torch.rand_like(x))

    def both(x):
        def slope(x):
            y, pullback = jax.vjp(dropped, x)
            return pullback(x / x)[0].sum(), y

        return jax.grad(slope, has_aux=True)(x)

    step = jax.jit(shard_map(both, mesh=MESH, in_specs=P("x"), out_specs=P("x")))
    for _ in range(5):
        second, y = step(jnp.ones(64))
        np.testing.assert_allclose(second, 2 * y, rtol=1e-6)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"] if hasattr(jax, "set_mesh") else [None])
def test_sharded_arguments_under_jit(kind):
    mesh = Mesh(MESH.devices, ("x",), axis_types=(getattr(jax.sharding.AxisType, kind),)) if kind else MESH
    w, x = jax.device_put((W, X), (NamedSharding(mesh, P()), NamedSharding(mesh, P("x"))))
    with jax.set_mesh(mesh) if kind else mesh:
        ours, theirs = (jax.grad(f, (0, 1)) for f in (bridge.accepts("torch", grad=True)(loss), loss))
        bridge.testing.assert_close(jax.jit(ours)(w, x), jax.jit(theirs)(w, x))


def test_a_result_of_the_program_is_right_on_every_device():
    x = jax.device_put(X, NamedSharding(MESH, P("x")))
    y = jax.jit(lambda x: bridge.accepts("numpy")(lambda total: 2 * total)(x.sum()))(x)
    assert [shard.data for shard in y.addressable_shards] == [2 * X.sum()] * len(y.addressable_shards)
