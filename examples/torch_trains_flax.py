"""torch.optim trains a Flax model with a gradient penalty, and matches the all-JAX run."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import linen
from sklearn.datasets import load_digits

import tensorbridge as bridge

STEPS, RATE, PENALTY = 20, 0.2, 0.5


class Classifier(linen.Module):
    @linen.compact
    def __call__(self, images):
        return linen.Dense(10)(jnp.tanh(linen.Dense(32)(images)))


def train_with_torch(model, params, images, labels):
    layer = bridge.as_module(jax.jit(model.apply), params)
    optimizer, losses = torch.optim.SGD(layer.parameters(), RATE, momentum=0.9), []
    images, labels = bridge.to_torch(images).requires_grad_(), bridge.to_torch(labels)
    for _ in range(STEPS):
        errors = torch.nn.functional.cross_entropy(layer(images), labels, reduction="none")
        (slopes,) = torch.autograd.grad(errors.sum(), images, create_graph=True)
        loss = errors.mean() + PENALTY * slopes.square().sum(1).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    params, _ = layer.unwrap()
    return np.array(losses, np.float32), params


def train_in_jax(model, params, images, labels):
    def total_error(images, params):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, images), labels).sum()

    @jax.jit
    @jax.value_and_grad
    def loss_of(params):
        error, slopes = jax.value_and_grad(total_error)(images, params)
        return (error + PENALTY * jnp.square(slopes).sum()) / len(images)

    optimizer, losses = optax.sgd(RATE, momentum=0.9), []
    momenta = optimizer.init(params)
    for _ in range(STEPS):
        loss, gradients = loss_of(params)
        updates, momenta = optimizer.update(gradients, momenta)
        params = optax.apply_updates(params, updates)
        losses.append(loss)
    return np.array(losses), params


if __name__ == "__main__":
    digits, model = load_digits(), Classifier()
    images, labels = np.float32(digits.data / 16), digits.target
    params = model.init(jax.random.key(0), images)
    mixed, alone = train_with_torch(model, params, images, labels), train_in_jax(model, params, images, labels)
    bridge.testing.assert_close(mixed, alone, rtol=1e-4, atol=1e-5)
    print(f"loss {mixed[0][0]:.4f} -> {mixed[0][-1]:.4f} from torch.optim")
    print(f"loss {alone[0][0]:.4f} -> {alone[0][-1]:.4f} in JAX alone")
    print("They match step for step.")
