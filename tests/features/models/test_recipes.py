"""The manual's Equinox and Keras recipes, with dropout and batch norm. tests/downstream has those for Flax."""

import pytest
from oracle import jax, jnp, needs, tf
from recipes import MODES, RATE, X, assert_alike, recipe, train_in_torch

pytestmark = [
    needs("torch", "jax"),
    pytest.mark.once,
    pytest.mark.filterwarnings("ignore::tensorbridge.HostSyncWarning"),
]


@needs("equinox")
def test_equinox():
    import equinox as eqx

    names = recipe("Equinox")
    model, statistics, key, outputs = names["model"], names["statistics"], jax.random.key(1), []

    def loss(model, statistics, keys, train):
        batched = jax.vmap(eqx.nn.inference_mode(model, not train), (0, None), (0, None), axis_name="batch")
        y, statistics = batched(X, statistics, key=keys)
        return jnp.sin(y).mean(), (y, statistics)

    for train in MODES:
        key, used = jax.random.split(key)
        gradients, (y, statistics) = eqx.filter_grad(loss, has_aux=True)(
            model, statistics, jax.random.split(used, len(X)), train
        )
        model, outputs = eqx.apply_updates(model, jax.tree.map(lambda g: -RATE * g, gradients)), [*outputs, y]
    found = train_in_torch(names["layer"]), names["layer"].unwrap()
    assert_alike(found, (outputs, (model, {"statistics": statistics, "key": key})))


@needs("tensorflow", "keras")
def test_keras():
    names = recipe("Keras")
    model, outputs = names["model"], []
    found = train_in_torch(names["layer"]), names["layer"].unwrap()
    for training in MODES:
        with tf.GradientTape() as tape:
            outputs.append(model(X, training=training))
            loss = tf.reduce_mean(tf.sin(outputs[-1]))
        for x, gradient in zip(model.trainable_variables, tape.gradient(loss, model.trainable_variables), strict=True):
            x.assign_sub(RATE * gradient)
    variables = tuple([x.numpy() for x in each] for each in (model.trainable_variables, model.non_trainable_variables))
    assert_alike(found, (outputs, variables))
