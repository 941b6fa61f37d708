"""The manual's Flax recipes, with dropout and batch norm, against the same in JAX, step for step."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from recipes import MODES, X, assert_alike, descend, recipe, train_in_torch

pytestmark = pytest.mark.filterwarnings("ignore::tensorbridge.HostSyncWarning")


def test_linen():
    names = recipe("Flax Linen")
    model, params, statistics = names["model"], names["variables"]["params"], names["variables"]["batch_stats"]
    key, outputs = jax.random.key(1), []
    for train in MODES:
        key, used = jax.random.split(key)

        def loss(params, statistics=statistics, train=train, used=used):
            variables = {"params": params, "batch_stats": statistics}
            y, new = model.apply(variables, X, train, rngs={"dropout": used}, mutable=["batch_stats"])
            return jnp.sin(y).mean(), (y, new["batch_stats"])

        gradients, (y, statistics) = jax.grad(loss, has_aux=True)(params)
        params, outputs = descend(params, gradients), [*outputs, y]
    found = train_in_torch(names["layer"]), names["layer"].unwrap()
    assert_alike(found, (outputs, (params, {"batch_stats": statistics, "key": key})))


def test_nnx():
    names = recipe("Flax NNX")
    model, outputs = nnx.clone(names["model"]), []

    def loss(model):
        y = model(X)
        return jnp.sin(y).mean(), y

    for train in MODES:
        model.train() if train else model.eval()
        gradients, y = nnx.grad(loss, has_aux=True)(model)
        nnx.update(model, descend(nnx.state(model, nnx.Param), gradients))
        outputs.append(y)
    found = train_in_torch(names["layer"])
    nnx.update(names["model"], *names["layer"].unwrap())
    assert_alike((found, nnx.state(names["model"])), (outputs, nnx.state(model)))
