import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from compare import assert_transparent, rounds_values, saves_the_threads_position
from flax import serialization
from flax.training.train_state import TrainState
from torchdata.stateful_dataloader import StatefulDataLoader
from toy import Points

import tensorbridge as bridge

MODEL, OPTIMIZER = nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(1)]), optax.adam(0.01)


@jax.jit
def step(state, batch):
    def loss_of(params):
        return optax.l2_loss(MODEL.apply(params, batch["x"]), batch["labels"]).mean()

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=gradients), loss


def train(wrap, folder, workers, resumes):
    torch.manual_seed(0)
    loader = wrap(StatefulDataLoader(Points(), 4, shuffle=True, num_workers=workers))
    uses_us = not isinstance(loader, StatefulDataLoader)
    state = TrainState.create(apply_fn=None, params=MODEL.init(jax.random.key(0), jnp.ones(4)), tx=OPTIMIZER)
    if resumes:
        weights, position = pickle.loads((folder / "checkpoint").read_bytes())
        state = serialization.from_bytes(state, weights)
        loader.load_state_dict(position)
    losses = []
    for epoch in range(resumes, 3):
        for n, batch in enumerate(loader):
            state, loss = step(state, batch if uses_us else jax.tree.map(lambda x: jnp.asarray(x.numpy()), batch))
            losses.append(bridge.fetch(loss, scalars=True) if uses_us else float(loss))
            if (epoch, n) == (1, 1) and not resumes:
                (folder / "checkpoint").write_bytes(pickle.dumps((serialization.to_bytes(state), loader.state_dict())))
    return [loss.result() if uses_us else loss for loss in losses], serialization.to_bytes(state)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loop_that_prefetches_batches_fetches_losses_and_resumes(workers):
    def program(wrap, folder):
        return train(wrap, folder, workers, resumes=False), train(wrap, folder, workers, resumes=True)

    assert_transparent(program, "jax", [rounds_values, saves_the_threads_position])
