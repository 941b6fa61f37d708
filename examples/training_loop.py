"""A JAX training loop on scikit-learn's digits that logs its loss each step, with or without a stall.

tensorbridge watch examples/training_loop.py               # names the line that stalls
tensorbridge watch examples/training_loop.py --deferred    # the same losses, and nothing to name
"""

import argparse
import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
from scipy import ndimage
from sklearn.datasets import load_digits

import tensorbridge as bridge

DIGITS = load_digits()
IMAGES = (DIGITS.images / 16).astype(np.float32)
WIDTHS = (64, 512, 512, 10)


def batches(steps):
    """The host's share of a step: choosing images, and shifting each a little."""
    random = np.random.default_rng(0)
    for _ in range(steps):
        chosen = random.integers(len(IMAGES), size=256)
        shifted = [ndimage.shift(image, random.uniform(-0.5, 0.5, 2), order=1) for image in IMAGES[chosen]]
        yield np.reshape(shifted, (-1, 64)), DIGITS.target[chosen].astype(np.int32)


def initial_layers():
    random = np.random.default_rng(1)
    shapes = itertools.pairwise(WIDTHS)
    return [bridge.to_jax(random.normal(0, (2 / n) ** 0.5, (n, m)), dtype="float32") for n, m in shapes]


def loss_of(layers, x, labels):
    for weights in layers[:-1]:
        x = jax.nn.relu(x @ weights)
    return -jnp.take_along_axis(jax.nn.log_softmax(x @ layers[-1]), labels[:, None], 1).mean()


@jax.jit
def step(layers, x, labels):
    loss, gradients = jax.value_and_grad(loss_of)(layers, x, labels)
    return [weights - 0.1 * gradient for weights, gradient in zip(layers, gradients, strict=True)], loss


def train_blocking(steps):
    layers, losses = initial_layers(), []
    for x, labels in batches(steps):
        layers, loss = step(layers, x, labels)
        losses.append(float(loss))
    return losses


def train_deferred(steps):
    layers, losses = initial_layers(), []
    with bridge.deferred(losses.append) as log:
        for x, labels in batches(steps):
            layers, loss = step(layers, x, labels)
            log(loss)
    return losses


def train_fetching(steps):
    """The same with futures, for a program that decides itself when to read them."""
    layers, losses = initial_layers(), []
    for x, labels in batches(steps):
        layers, loss = step(layers, x, labels)
        losses.append(bridge.fetch(loss))
    return [float(future.result()) for future in losses]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--deferred", dest="train", action="store_const", const=train_deferred, default=train_blocking)
    parser.add_argument("--fetch", dest="train", action="store_const", const=train_fetching)
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    started = time.perf_counter()
    losses = arguments.train(arguments.steps)
    print(f"first loss {losses[0]!r}, last {losses[-1]!r}, sum {sum(losses)!r}")
    print(f"{arguments.steps} steps in {time.perf_counter() - started:.2f} s")
