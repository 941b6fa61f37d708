"""A torch model is trained through a loss written in JAX, and matches the all-torch run."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from sklearn.datasets import load_digits

import tensorbridge as bridge


@bridge.accepts("jax", grad=True)
@jax.jit
def jax_loss(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()


def train(loss_of, steps=100):
    digits = load_digits()
    images, labels = bridge.to_torch(digits.data / 16, dtype="float32"), bridge.to_torch(digits.target)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.Tanh(), torch.nn.Linear(32, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = loss_of(model(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return np.array(losses), model.state_dict()


if __name__ == "__main__":
    mixed_losses, mixed_weights = train(jax_loss)
    torch_losses, torch_weights = train(torch.nn.functional.cross_entropy)
    bridge.testing.assert_close(mixed_losses, torch_losses, rtol=1e-4)
    bridge.testing.assert_close(mixed_weights, torch_weights, atol=1e-4)
    print(f"loss {mixed_losses[0]:.4f} -> {mixed_losses[-1]:.4f} through JAX")
    print(f"loss {torch_losses[0]:.4f} -> {torch_losses[-1]:.4f} in torch alone")
