"""Conversions under `jax.set_mesh`, on two host devices, against the same calls outside it."""

import itertools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import Mesh, NamedSharding
from oracle import assert_same
from sharding import FIRST, MESH, SECOND, SPECS, VALUES

import tensorbridge as bridge
from tensorbridge.backends._jax import _buffers

PARTS = ["local", "whole"]


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("options", [{}, {"dtype": "int8"}, {"copy": True}])
def test_the_current_mesh_changes_nothing(kind, options):
    types = (getattr(jax.sharding.AxisType, kind),)
    mesh, backwards = (Mesh(devices, ("x",), axis_types=types) for devices in (MESH.devices, MESH.devices[::-1]))
    shardings = [NamedSharding(each, spec) for each in (mesh, backwards) for spec in SPECS]
    sources = [VALUES, jnp.array(VALUES), *(jax.device_put(VALUES, where) for where in (SECOND, *shardings))]
    places = [{}, {"device": FIRST}, *({"device": each, "part": part} for each in shardings[:3] for part in PARTS)]
    for x, place in itertools.product(sources, places):
        expected = bridge.to_jax(x, sync="allow", **place, **options)
        with jax.set_mesh(mesh):
            result = bridge.to_jax(x, sync="allow", **place, **options)
            assert jax.sharding.get_abstract_mesh() == mesh.abstract_mesh
        assert (result.sharding, result.committed) == (expected.sharding, expected.committed)
        assert_same(result, VALUES.astype(options.get("dtype", "float32")))


def test_the_current_mesh_under_a_trace_and_in_a_trial():
    def trial():
        return _buffers.adopts_permuted() and _buffers.scrambles_permuted.__wrapped__()

    x, answer = jax.device_put(VALUES, NamedSharding(MESH, SPECS[0])), trial()
    with jax.set_mesh(MESH):
        assert trial() == answer
        assert_same(jax.jit(lambda: bridge.to_jax(x, dtype="int8") + 1)(), VALUES.astype("int8") + 1)
