"""Trains the models of the manual's recipes for as_module, in both modes, to compare with their own frameworks."""

import pickle
import re

import numpy as np
from oracle import ROOT, jax, torch

from tensorbridge.testing import assert_close

X = np.random.default_rng(0).normal(1, 2, (8, 4)).astype("f4")
MODES = [True, True, False, True, False]
RATE = 0.1


def recipe(heading):
    """The names that the manual's snippet defines, so that what is tested is what it says."""
    page, names = (ROOT / "docs/models.md").read_text(encoding="utf-8"), {"__name__": "recipe"}
    exec("import jax, torch, jax.numpy as jnp, tensorbridge as bridge", names)
    exec(re.search(rf"(?ms)^### {heading}$.*?^```python\n(.*?)^```", page)[1], names)
    return names


def train_in_torch(layer):
    optimizer, outputs = torch.optim.SGD(layer.parameters(), RATE), []
    for training in MODES:
        outputs.append(layer.train(training)(torch.tensor(X)))
        optimizer.zero_grad(), outputs[-1].sin().mean().backward(), optimizer.step()
        layer.load_state_dict(pickle.loads(pickle.dumps(layer.state_dict())))
    return outputs


def descend(params, gradients):
    return jax.tree.map(lambda p, g: p - RATE * g, params, gradients)


def assert_alike(found, expected):
    """Both are the outputs of each step, and the final variables."""

    def plain(x):
        return jax.random.key_data(x) if str(x.dtype).startswith("key") else x

    assert_close(found[0], expected[0], atol=1e-5)
    assert jax.tree.structure(found[1]) == jax.tree.structure(expected[1])
    assert_close(
        *([plain(x) for x in jax.tree.leaves(each[1]) if hasattr(x, "dtype")] for each in (found, expected)), atol=1e-5
    )
    dropped = [np.asarray(y) == 0 for y in expected[0]]
    assert [each.any() for each in dropped] == MODES and (dropped[0] != dropped[1]).any()
