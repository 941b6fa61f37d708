"""JAX with two host devices, which gives real sharding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from oracle import aligned, assert_same

import tensorbridge as bridge

FIRST, SECOND = jax.devices()
MESH = Mesh(np.array([FIRST, SECOND]), ("x",))
VALUES = np.arange(64, dtype=np.float32).reshape(4, 16)
SPECS = [PartitionSpec("x"), PartitionSpec(None, "x"), PartitionSpec()]


def sharded(spec, dtype="float32"):
    return jax.device_put(jnp.array(VALUES, dtype), NamedSharding(MESH, spec)).block_until_ready()


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("target", ["numpy", "torch"])
def test_a_sharded_array_is_gathered(spec, dtype, target):
    for _ in range(2):
        bridge.convert(jnp.ones((4, 16), dtype).block_until_ready(), target, copy=False)
        x = sharded(spec, dtype)
        assert_same(bridge.convert(x, target), np.asarray(x))
        with pytest.raises(bridge.CopyRequiredError, match="spread over 2 cpu devices"):
            bridge.convert(x, target, copy=False)
    assert bridge.to_jax(x) is x and bridge.convert(x, x) is x and bridge.to_jax(x, device="cpu") is x
    assert bridge.to_jax(x, copy=True).sharding == x.sharding
    assert bridge.shares_memory(x, x.addressable_shards[1].data)
    assert_same(bridge.fetch(x).result(), np.asarray(x))


@pytest.mark.parametrize("spec", SPECS)
def test_an_example_gives_its_sharding_where_the_shape_allows(spec):
    example, source = sharded(spec), aligned(VALUES)
    for x in (source, jnp.array(VALUES).block_until_ready(), sharded(SPECS[0])):
        result = bridge.convert(x, example)
        assert result.sharding.is_equivalent_to(example.sharding, 2)
    result = bridge.convert(source, example)
    source[...] = 0
    assert_same(result, VALUES)
    for shape in ((3, 5), (), (3,)):
        odd = bridge.convert(np.ones(shape, np.float32), example)
        assert odd.is_fully_replicated and odd.devices() == example.devices()


def test_single_devices():
    for device in (SECOND, FIRST) * 2:
        example = jax.device_put(VALUES, device)
        for options in ({"to": example}, {"to": "jax", "device": device}, {"to": "jax", "device": f"cpu:{device.id}"}):
            for x in (VALUES, aligned(VALUES.T).T, jax.device_put(VALUES, FIRST), jax.device_put(VALUES, SECOND)):
                result = bridge.convert(bridge.wait(x), options["to"], device=options.get("device"), donate=True)
                assert result.devices() == {device}
                assert_same(result, VALUES)
                assert_same(jax.device_put(result, FIRST if device == SECOND else SECOND) + 0, VALUES)
        with jax.default_device(device):
            assert bridge.to_jax(VALUES).devices() == {device}
        assert bridge.to_jax(bridge.wait(example), copy=True).devices() == {device}
    with pytest.raises(bridge.DeviceError, match="cpu:2"):
        bridge.to_jax(VALUES, device="cpu:2")


def test_accepts_answers_on_the_callers_device():
    add = bridge.accepts("numpy")(lambda x, y: x + y)
    here, there = (bridge.wait(jax.device_put(VALUES, device)) for device in (FIRST, SECOND))
    assert add(there, there).devices() == {SECOND}
    assert add(sharded(SPECS[0]), sharded(SPECS[0])).sharding == sharded(SPECS[0]).sharding
    with pytest.raises(bridge.DeviceError, match="cpu:1"):
        add(here, there)
