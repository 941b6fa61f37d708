"""A torch network trained by JAX on two devices under shard_map, step for step as by torch on the whole batch."""

import os
import subprocess
import sys

import numpy as np

STEPS, RATE = 5, 0.1


def data():
    random = np.random.default_rng(0)
    scale = np.float32([1, 3]).repeat(4)[:, None]  # so that the devices' gradients differ
    return random.normal(size=(STEPS, 8, 4)).astype("f4") * scale, random.integers(3, size=(STEPS, 8))


def network():
    import torch

    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3))


def in_torch():
    import torch

    model, history = network(), []
    optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.9)
    for x, labels in zip(*data(), strict=True):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(torch.tensor(x)), torch.tensor(labels))
        loss.backward()
        optimizer.step()
        history.append((loss.item(), {name: p.detach().numpy().copy() for name, p in model.named_parameters()}))
    return history


def in_jax():
    import jax
    import optax
    import torch
    from jax.sharding import PartitionSpec as P

    import tensorbridge as bridge

    f, optimizer, history = bridge.as_function(network(), "jax"), optax.sgd(RATE, momentum=0.9), []
    criterion = bridge.accepts("torch", grad=True, dtype={"integral": "int64"})(torch.nn.functional.cross_entropy)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    assert mesh.size == 2

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("data"), P("data")), out_specs=P())
    def loss_of(params, x, labels):
        return jax.lax.pmean(criterion(f(params, f.state, x)[0], labels), "data")

    @jax.jit
    def step(params, state, x, labels):
        loss, gradients = jax.value_and_grad(loss_of)(params, x, labels)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, loss

    params, state = f.params, optimizer.init(f.params)
    for x, labels in zip(*data(), strict=True):
        params, state, loss = step(params, state, x, labels)
        history.append((float(loss), jax.device_get(params)))
    return history


def agree(history, expected):
    return all(
        np.allclose(loss, own_loss, atol=1e-5) and all(np.allclose(params[k], own[k], atol=1e-5) for k in own)
        for (loss, params), (own_loss, own) in zip(history, expected, strict=True)
    )


def main():
    from tensorbridge.backends._jax import _meshes

    expected = in_torch()
    assert agree(in_jax(), expected)
    _meshes.vary_alike = lambda operands, operation: operands  # the fault: each device keeps its own gradient
    try:
        noticed = not agree(in_jax(), expected)
    except (TypeError, ValueError):  # JAX's own check of the types
        noticed = True
    assert noticed


def test_data_parallel_training():
    """In an interpreter of its own, as the number of devices is fixed when JAX starts."""
    environment = {**os.environ, "XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    done = subprocess.run([sys.executable, __file__], capture_output=True, text=True, env=environment, timeout=300)
    assert done.returncode == 0, done.stderr[-4000:]


if __name__ == "__main__":
    main()
