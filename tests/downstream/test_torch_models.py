"""transformers and peft models, run from JAX, against the same in torch, step for step."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import peft
import pytest
import torch
import transformers

import tensorbridge as bridge
from tensorbridge.testing import assert_close, assert_equal

pytestmark = pytest.mark.filterwarnings("ignore::tensorbridge.HostSyncWarning")
BOTH_WAYS = pytest.mark.parametrize("compile", [lambda function: function, jax.jit], ids=["eager", "jit"])
IDS = np.random.default_rng(0).integers(1, 16, (2, 5), dtype="i4")
SIZES = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}


def bert():
    torch.manual_seed(0)
    return transformers.BertModel(transformers.BertConfig(**SIZES, initializer_range=0.5), add_pooling_layer=False)


def llama():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SIZES, attention_dropout=0.1, initializer_range=0.5)
    )


def assert_trains_alike(make, loss_of, compile):
    """`loss_of(model, call, ids, xp)` gives a loss and more. Returns the model that JAX trained, and its twin."""
    model, alone = make(), make()
    f = bridge.as_function(model, "jax")

    @compile
    def step(params, seed):
        def loss(params):
            return loss_of(model, lambda *args, **kwargs: f(params, f.state, *args, seed=seed, **kwargs)[0], IDS, jnp)

        found, gradients = jax.value_and_grad(loss, has_aux=True)(params)
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, gradients), found

    params, optimizer = f.params, torch.optim.SGD(alone.parameters(), 0.1)
    for seed in range(3):

        def call(*args, seed=seed, **kwargs):
            torch.manual_seed(seed)
            return alone(*args, **kwargs)

        params, found = step(params, seed)
        expected = loss_of(alone, call, torch.tensor(IDS).long(), torch)
        optimizer.zero_grad(), expected[0].backward(), optimizer.step()
        assert_close(found, expected, atol=1e-4)
    assert_equal(model.state_dict(), make().state_dict())
    f.store(params)
    assert_close(model.state_dict(), alone.state_dict(), atol=1e-4)
    return model, alone


@BOTH_WAYS
@pytest.mark.parametrize("checkpoints", [False, True])
def test_hidden_states(compile, checkpoints):
    def make():
        model = bert()
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        return model

    def loss_of(model, call, ids, xp):
        first, second = (call(each, output_hidden_states=True).hidden_states for each in (ids, ids[:1]))
        return sum(xp.sin(x).mean() for x in (*first, *second)), (first, second)

    models = assert_trains_alike(make, loss_of, compile)
    assert [len(each(torch.tensor(IDS), output_hidden_states=True).hidden_states) for each in models] == [3, 3]


@BOTH_WAYS
@pytest.mark.parametrize("checkpoints", [False, True])
def test_adapters_switched_off_for_a_reference(compile, checkpoints):
    def make():
        model = llama()
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        lora = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.2, init_lora_weights=False)
        return peft.get_peft_model(model, lora).train()

    def loss_of(model, call, ids, xp):
        with model.disable_adapter():
            reference = (jax.lax.stop_gradient if xp is jnp else torch.detach)(call(ids).logits)
        logits = call(ids).logits
        return ((logits - reference) ** 2).mean() * 0.1, (logits, reference)

    model, alone = assert_trains_alike(make, loss_of, compile)
    assert model.get_model_status() == alone.get_model_status()


class WithReference(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = peft.get_peft_model(llama(), peft.LoraConfig(r=2, init_lora_weights=False))

    def forward(self, ids):
        with torch.no_grad(), self.model.disable_adapter():
            reference = self.model(ids).logits
        return ((self.model(ids).logits - reference) ** 2).mean() * 0.1


@BOTH_WAYS
def test_adapters_switched_off_inside_the_module(compile):
    assert_trains_alike(WithReference, lambda model, call, ids, xp: (call(ids), ()), compile)
    f = bridge.as_function(model := WithReference().eval(), "jax")
    assert_close(compile(f)(f.params, f.state, IDS)[0], model(torch.tensor(IDS)), atol=1e-4)


@BOTH_WAYS
def test_adapters_inside_a_reentrant_checkpoint_are_refused(compile):
    model = llama().train()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    f = bridge.as_function(peft.get_peft_model(model, peft.LoraConfig(r=2)), "jax")
    with pytest.raises(Exception, match="use_reentrant=False"):
        bridge.wait(compile(jax.grad(lambda params: f(params, f.state, IDS)[0].logits.sum()))(f.params))


@BOTH_WAYS
def test_a_feature_hook(compile):
    def make():
        model = bert()
        model.features = []
        model.encoder.layer[0].register_forward_hook(lambda layer, args, y: model.features.append(y.detach()))
        return model

    def loss_of(model, call, ids, xp):
        return xp.sin(call(ids).last_hidden_state).mean(), ()

    model, alone = assert_trains_alike(make, loss_of, compile)
    assert len(alone.features) == 3
    assert_close(model.features, alone.features, atol=1e-4)


def decode(call, ids):
    """The logits of each token, one at a time."""
    logits, cache = [], None
    for n in range(3):
        output = call(ids[:, n : n + 1], past_key_values=cache, use_cache=True)
        logits, cache = [*logits, output.logits], output.past_key_values
    return logits


def test_a_cache_decodes_eagerly_and_is_refused_where_it_would_be_wrong():
    model = llama().eval()
    f, expected = bridge.as_function(model, "jax"), decode(copy.deepcopy(model), torch.tensor(IDS))

    def ours(params):
        return decode(lambda *args, **kwargs: f(params, f.state, *args, **kwargs)[0], IDS)

    assert_close(ours(f.params), expected, atol=1e-5)
    with pytest.raises(bridge.GradientError, match="in a tuple or a dict"):
        jax.grad(lambda params: ours(params)[-1].sum())(f.params)
    with pytest.raises(bridge.InvalidArgumentError, match=r"DynamicCache.*in a tuple or a dict"):
        jax.jit(ours)(f.params)


class WithPlainCache(torch.nn.Module):
    """The remedy that those refusals give."""

    def __init__(self):
        super().__init__()
        self.model = llama()

    def forward(self, ids, past_key_values, use_cache):
        cache = transformers.DynamicCache()
        for n, (keys, values) in enumerate(past_key_values or ()):
            cache.update(keys, values, n)
        output = self.model(ids, past_key_values=cache, use_cache=use_cache)
        output.past_key_values = [(layer.keys, layer.values) for layer in cache.layers]
        return output


@BOTH_WAYS
def test_training_through_a_cache_of_tuples(compile):
    def loss_of(model, call, ids, xp):
        logits = decode(call, ids)
        return xp.sin(logits[-1]).mean(), logits

    assert_trains_alike(WithPlainCache, loss_of, compile)
