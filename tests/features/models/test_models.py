"""as_function and as_module."""

import copy
import functools
import io
import pickle
import sys

import numpy as np
import pytest
from derivatives import compiled, ops
from oracle import ROOT, among, jax, jnp, make, needs, read, run_python, tf, torch

import tensorbridge as bridge
from tensorbridge.testing import assert_close, assert_equal

OTHERS = pytest.mark.parametrize("to", among("jax", "tensorflow"))
X = np.random.default_rng(0).normal(size=(6, 4)).astype("f4")
LABELS = np.array([0, 1, 2, 3, 0, 1], "i4")

pytestmark = [needs("torch"), pytest.mark.filterwarnings("ignore::tensorbridge.HostSyncWarning")]


def network():
    """With buffers, dropout, a write to its input, a tied weight, a frozen bias, and trees in and out."""

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            nn = torch.nn
            self.body = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3))
            self.head = nn.Linear(4, 4)
            self.head.weight = self.body[1].weight
            self.head.bias.requires_grad_(False)

        def forward(self, batch, *, scale=1.0):
            scores = self.head(self.body(batch["x"])) * scale
            return {"loss": torch.nn.functional.cross_entropy(scores, batch["labels"]), "best": scores.argmax(1)}

    torch.manual_seed(0)
    return Network()


def gradient_of(to, loss, params):
    """`loss` gives a value and anything else."""
    if to == "jax":
        return jax.grad(loss, has_aux=True)(params)
    with tf.GradientTape() as tape:
        tape.watch(params)
        value, more = loss(params)
    return tape.gradient(value, params), more


def batch_for(to):
    return {"x": make(to, X), "labels": make(to, LABELS if to == "jax" else LABELS.astype("i8"))}


@OTHERS
@pytest.mark.parametrize("in_graph", [False, True])
def test_training_matches_torch_step_for_step(to, in_graph):
    module, alone = network(), network()
    f, batch = bridge.as_function(module, to), batch_for(to)
    assert list(f.params) == ["body.1.weight", "body.1.bias", "body.2.weight", "body.2.bias"]
    assert list(f.state) == ["head.bias", "body.2.running_mean", "body.2.running_var", "body.2.num_batches_tracked"]

    def step(params, state, seed):
        def loss(params):
            result, new = f(params, state, batch, scale=2.0, seed=seed)
            return result["loss"], new

        gradients, state = gradient_of(to, loss, params)
        return {name: x - 0.1 * gradients[name] for name, x in params.items()}, state

    step, params, state = compiled(to, step) if in_graph else step, f.params, f.state
    optimizer = torch.optim.SGD(alone.parameters(), 0.1)
    for n in range(3):
        random = torch.get_rng_state()
        params, state = bridge.wait(step(params, state, make(to, np.int32(n))))
        assert torch.equal(random, torch.get_rng_state())
        torch.manual_seed(n), optimizer.zero_grad()
        alone(batch_for("torch"), scale=2.0)["loss"].backward()
        optimizer.step()
    assert_equal(module.state_dict(), network().state_dict())
    assert all(p.grad is None for p in module.parameters()) and np.array_equal(batch["x"], X)
    weight = module.head.weight
    f.store(params, state)
    assert_close(module.state_dict(), alone.state_dict(), atol=1e-6)
    assert module.head.weight is module.body[1].weight is weight
    assert_equal(f.params, {name: params[name] for name in f.params})


@OTHERS
def test_modes_and_seeds(to):
    module = network()
    f, batch = bridge.as_function(module, to), batch_for(to)

    def loss(**seed):
        return float(f(f.params, f.state, batch, **seed)[0]["loss"])

    seeds = [1, 2, make(to, np.uint32([1, 2])), make(to, np.uint32([2, 2]))] + (
        [jax.random.key(7)] if to == "jax" else []
    )
    losses = [loss(seed=seed) for seed in seeds]
    assert losses == [loss(seed=seed) for seed in seeds] and len({*losses, loss(), loss()}) == len(seeds) + 2
    module.eval()
    result, state = f(f.params, f.state, batch)
    assert_close(result, module(batch_for("torch")), check_dtype=False)
    assert_equal(state, f.state)
    with pytest.raises(bridge.InvalidArgumentError, match="not a seed"):
        loss(seed=0.5)


@OTHERS
def test_bfloat16_numpy_batches_and_no_parameters(to):
    module = torch.nn.Linear(4, 2).bfloat16()
    f, x = bridge.as_function(module, to), torch.tensor(X).bfloat16()
    found, _ = gradient_of(to, lambda params: (ops(to).sum(f(params, {}, read(x))[0][0, 0]), None), f.params)
    module(x)[0, 0].backward()
    assert_equal([found["weight"], found["bias"]], [module.weight.grad, module.bias.grad])
    y, state = bridge.as_function(torch.nn.Tanh(), to)({}, {}, X)
    assert bridge.backend_of(y) == to and np.allclose(y, np.tanh(X), atol=1e-6) and state == {}
    with pytest.raises(bridge.GradientError, match="Detach it"):
        f(f.params, {}, x.requires_grad_())


@needs("jax")
def test_sparse_gradients_and_inference_mode():
    f = bridge.as_function(torch.nn.Embedding(3, 1, sparse=True), "jax")
    with torch.inference_mode():
        found = jax.grad(lambda params: f(params, {}, np.array([1, 1]))[0].sum())(f.params)
    assert found["weight"].tolist() == [[0], [2], [0]]


@needs("tensorflow")
def test_variables_as_parameters_and_autograph_leaves_it_alone(caplog):
    f = bridge.as_function(torch.nn.Linear(4, 1), "tensorflow")
    params, step = {name: tf.Variable(x) for name, x in f.params.items()}, tf.function(f)
    found, _ = gradient_of("tensorflow", lambda params: step(params, {}, tf.constant(X)), params)
    assert_close(found, {"weight": X.sum(0)[None], "bias": np.float32([6])})
    assert "AutoGraph" not in caplog.text


def awkward_modules():
    nn = torch.nn

    class Closure(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
            self.run = lambda x: self.layers(x)

        def forward(self, x):
            return self.run(x)

    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False)

    class Clamping(nn.Linear):
        def forward(self, x):
            self.weight.data.clamp_(-0.6, 0.6)
            self.calls = self.calls + 1
            return super().forward(x)

    class Recurrent(nn.LSTM):
        def forward(self, x):
            return super().forward(x)[0]

    clamping = Clamping(4, 4)
    clamping.register_buffer("calls", torch.tensor(0))
    return {
        "closure": Closure(),
        "checkpointed": Checkpointed(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)),
        "clamping": clamping,
        "recurrent": Recurrent(4, 3),
        "spectral": nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
        "attention": nn.TransformerEncoderLayer(4, 2, 8),
    }


@needs("jax")
@pytest.mark.parametrize("kind", ["closure", "checkpointed", "clamping", "recurrent", "spectral", "attention"])
def test_awkward_modules_on_other_parameters_than_their_own(kind):
    module, alone = (torch.manual_seed(0) and awkward_modules()[kind] for _ in range(2))
    f, before = bridge.as_function(module, "jax"), copy.deepcopy(module.state_dict())
    params = {name: x * 3 + 0.1 for name, x in f.params.items()}
    given = {name: np.array(x) for name, x in params.items()}
    alone.load_state_dict(bridge.convert_tree(given, "torch"), strict=False)
    torch.manual_seed(1)
    alone(torch.tensor(X)).sin().sum().backward()

    def loss(params):
        y, state = f(params, f.state, X, seed=1)
        return jnp.sin(y).sum(), state

    for step in (jax.grad(loss, has_aux=True), jax.jit(jax.grad(loss, has_aux=True))):
        found, state = step(params)
        assert_close(found, {name: p.grad for name, p in sorted(alone.named_parameters())}, atol=1e-5)
        assert_close(state, dict(sorted(alone.named_buffers())), check_dtype=False)
    assert_equal(params, given)
    assert_equal(module.state_dict(), before)


@needs("jax")
def test_a_module_under_vmap_jvp_and_hessian():
    module = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh(), torch.nn.Linear(3, 1))
    f, own, rows = bridge.as_function(module, "jax"), dict(module.named_parameters()), torch.tensor(X)

    def programs(api, g, params, x):
        ensemble = {name: p[None] * x[:2, 0].reshape(2, *[1] * p.ndim) for name, p in params.items()}
        return [
            api.vmap(api.grad(g), (None, 0))(params, x)["0.weight"],
            api.vmap(g, (0, None))(ensemble, x),
            api.jvp(lambda params: g(params, x), (params,), (params,))[1],
            api.hessian(g, 1)(params, x[0]),
        ]

    ours = jax.jit(lambda params, x: programs(jax, lambda params, x: f(params, {}, x)[0].sum(), params, x))
    native = programs(torch.func, lambda params, x: torch.func.functional_call(module, params, x).sum(), own, rows)
    assert_close(ours(f.params, X), native, atol=1e-5)


@needs("jax")
def test_a_compiled_step_runs_the_module_once_on_the_callers_parameters():
    module, seen = torch.nn.Linear(64, 64), []
    module.register_forward_pre_hook(lambda layer, args: seen.append(layer.weight.data_ptr()))
    f, x = bridge.as_function(module, "jax"), jnp.ones(64)
    gradient = jax.grad(lambda params: f(params, {}, x)[0].sum())
    for step in (gradient, jax.jit(gradient)):
        bridge.wait(step(f.params)), seen.clear(), bridge.wait(step(f.params))
        assert len(seen) == 1
        if step is gradient or not jax.__version__.startswith("0.4."):
            assert seen == [f.params["weight"].unsafe_buffer_pointer()]


@OTHERS
def test_a_tree_that_does_not_fit_names_the_leaf(to):
    module = network()
    f, name = bridge.as_function(module, to), "body.1.bias"
    zeros = {key: x * 0 for key, x in f.params.items()}
    without = {key: x for key, x in zeros.items() if key != name}
    for params, words in [
        (without, r"params\['body.1.bias'\].*missing"),
        (without | {"body.1.bais": zeros[name]}, r"'body.1.bais'.*Rename it to 'body.1.bias'"),
        (zeros | {name: make(to, X)}, r"'body.1.bias'.*shape \(6, 4\).*\(4,\)"),
        (zeros | {name: make(to, LABELS[:4])}, "'body.1.bias'.*dtype int32.*float32"),
        (zeros | {name: None}, "'body.1.bias'.*NoneType"),
        (zeros | {"head.weight": zeros["body.1.weight"]}, "'head.weight'.*tied to 'body.1.weight'"),
        (zeros | {"head.bias": zeros[name]}, "'head.bias'.*belongs in state"),
        (list(zeros.values()), "is a list"),
    ]:
        for call in (f.store, lambda *trees: f(*trees, batch_for(to))):
            with pytest.raises(bridge.InvalidArgumentError, match=words):
                call(params, f.state)
    with pytest.raises(bridge.InvalidArgumentError, match=r"state\['head.bias'\]"):
        f.store(zeros, {})
    assert_equal(module.state_dict(), network().state_dict())


@OTHERS
def test_what_cannot_become_a_function_or_a_module(to):
    for call, words in [
        (lambda: bridge.as_function(torch.sin, to), "accepts"),
        (lambda: bridge.as_function(network(), "numpy"), "'jax', 'tensorflow'"),
        (lambda: bridge.as_function(torch.nn.LazyLinear(2), to), "'weight' has no shape yet"),
        (lambda: bridge.as_function(torch.nn.Linear(2, 2, device="meta"), to), "'weight' is on the meta device"),
        (lambda: bridge.as_module({}, dense), "parameters second"),
        (lambda: bridge.as_module(dense, {"w": X}), "backend="),
        (lambda: bridge.as_module(dense, {"w": X}, backend="numpy"), "cannot differentiate"),
        (lambda: bridge.as_module(lambda p, s: p, make(to, X), state=[make(to, X)])(), r"\(result, state\)"),
        (lambda: bridge.as_module(lambda p, s: (p, []), make(to, X), state=[make(to, X)])(), r"state\[0\]"),
    ]:
        with pytest.raises(bridge.InvalidArgumentError, match=words):
            call()
    assert bridge.convert_tree(module := network(), to) is module


def dense(params, batch, training=False, *, to):
    x = batch["x"]
    for layer in params["layers"]:
        x = (tf if to == "tensorflow" else ops(to)).tanh(x @ layer["w"] + layer["float"])
    return {"y": x * (2 if training else 1), "count": params["count"], "note": params["note"]}


def parameters_for(to):
    w, biases = make(to, X[:4]), [make(to, X[4]), make(to, X[5])]
    return {"layers": [{"w": w, "float": b} for b in biases], "count": make(to, np.int32(3)), "note": "text"}


@OTHERS
def test_a_module_trains_like_its_torch_twin(to):
    params, twin, batch = parameters_for(to), parameters_for("torch"), {"x": torch.tensor(X)}
    layer = bridge.as_module(functools.partial(dense, to=to), params)
    assert list(layer.state_dict()) == ["count", "layers.0.float_", "layers.0.w", "layers.1.float_", "layers.1.w"]
    layer.get_parameter("layers.1.float_").requires_grad_(False)
    trained = [twin["layers"][0][key].requires_grad_() for key in ("float", "w")]
    optimizers = [torch.optim.Adam(each, 0.01) for each in (layer.parameters(), trained)]
    for _ in range(3):
        for optimizer, result in zip(optimizers, [layer(batch), dense(twin, batch, True, to="torch")], strict=True):
            optimizer.zero_grad(), result["y"].square().sum().backward(), optimizer.step()
    assert_close(list(layer.parameters()), [*trained, twin["layers"][1]["float"]], atol=1e-5)
    assert_equal(params, parameters_for(to))
    expected = dense(twin, batch, to="torch")
    assert_close([layer(batch, False), layer(batch, training=False), layer.eval()(batch)], [expected] * 3, atol=1e-5)
    assert layer.to(torch.bfloat16)({"x": batch["x"].bfloat16()})["y"].dtype == torch.bfloat16


@OTHERS
def test_a_module_is_saved_copied_and_pickled(to, monkeypatch):
    layer, batch = bridge.as_module(functools.partial(dense, to=to), parameters_for(to)), {"x": torch.tensor(X)}
    expected, file = layer(batch), io.BytesIO()
    torch.save(layer.state_dict(), file), file.seek(0)
    copies = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    torch.nn.init.zeros_(layer.get_parameter("layers.0.w"))
    assert not torch.equal(layer(batch)["y"], expected["y"])
    layer.load_state_dict(torch.load(file), assign=True)
    assert_equal([each(batch) for each in (layer, *copies)], [expected] * 3)
    assert [len(list(each.parameters())) for each in copies] == [3, 3]
    monkeypatch.setitem(sys.modules, "cloudpickle", None)
    monkeypatch.setattr("tensorbridge._features.models._layer.load", __import__)
    with pytest.raises(bridge.InvalidArgumentError, match="state_dict instead"):
        pickle.dumps(bridge.as_module(lambda w: w, make(to, X)))


@needs("jax")
def test_a_pickle_of_the_first_format_opens():
    layer = pickle.loads((ROOT / "tests/data/module-1.pickle").read_bytes())
    assert layer(torch.tensor([1.0, 10.0])).tolist() == [2, 30] and list(layer.state_dict()) == ["params"]


@OTHERS
def test_state_is_updated_once_even_under_a_penalty(to):
    def running(w, state, x, train):
        return ops(to).sin(w * x * state["scale"]), {"scale": state["scale"] + train}

    layer = bridge.as_module(running, make(to, np.float32(0.5)), state={"scale": make(to, np.float32(2))})
    x = torch.tensor(0.7, requires_grad=True)
    torch.autograd.grad(layer(x), x, create_graph=True)[0].backward()
    layer.eval()(x)
    assert layer.scale == 3 and np.isclose(layer.params.grad, 2 * np.cos(0.7) - 1.4 * np.sin(0.7))


@needs("tensorflow")
def test_tensorflow_variables_keep_their_freezing():
    layer = bridge.as_module(lambda p, x: p[0] * x + p[1], [tf.Variable(2.0), tf.Variable(1.0, trainable=False)])
    layer(torch.tensor(3.0)).backward()
    assert {name: p.grad for name, p in layer.named_parameters()} == {"params.0": 3, "params.1": None}


@pytest.mark.once
@OTHERS
def test_a_module_under_torch_compile_and_torch_func(to):
    layer = bridge.as_module(lambda w, x: ops(to).tanh(x @ w), make(to, X[:4]))
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), layer, torch.nn.Linear(4, 1)), torch.tensor(X)
    own = dict(model.named_parameters())
    expected = torch.autograd.grad(model[2](torch.tanh(model[0](x) @ layer.params)).sum(), own.values())
    assert_close(torch.autograd.grad(torch.compile(model, backend="aot_eager")(x).sum(), own.values()), expected)
    per_row = torch.vmap(torch.func.grad(lambda p, x: torch.func.functional_call(model, p, x[None]).sum()), (None, 0))
    assert_close(tuple(g.sum(0) for g in per_row(own, x).values()), expected, atol=1e-5)


@pytest.mark.once
@needs("jax", "flax", "equinox", "cloudpickle")
def test_flax_and_equinox_models():
    import equinox
    from flax import linen, nnx

    x, key = torch.tensor(X), jax.random.key(0)
    mlp = equinox.nn.MLP(4, 2, 8, 1, key=key)
    layer = bridge.as_module(lambda model, x: jax.vmap(model)(x), mlp)
    assert list(layer.state_dict()) == ["layers.0.weight", "layers.0.bias", "layers.1.weight", "layers.1.bias"]
    assert_close(pickle.loads(pickle.dumps(layer))(x), jax.vmap(mlp)(X))

    model = nnx.Sequential(nnx.Linear(4, 2, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, deterministic=True, rngs=nnx.Rngs(0)))
    definition, variables = nnx.split(model)
    layer = bridge.as_module(lambda variables, x: nnx.merge(definition, variables)(x), variables)
    assert_close(layer(x), model(X))
    assert len(torch.autograd.grad(layer(x).sum(), layer.parameters())) == 2

    norm = linen.BatchNorm()
    variables = norm.init(key, X, False)

    def normalise(params, state, x, train):
        return norm.apply({"params": params, **state}, x, not train, mutable=list(state))

    layer = bridge.as_module(normalise, variables["params"], state={"batch_stats": variables["batch_stats"]})
    y, state = normalise(variables["params"], {"batch_stats": variables["batch_stats"]}, X, True)
    assert_close([layer(x), layer.batch_stats.mean], [y, state["batch_stats"]["mean"]])


@pytest.mark.once
@needs("jax", "flax", "optax", "transformers", "sklearn")
@pytest.mark.parametrize("example", ["optax_trains_torch", "torch_trains_flax"])
def test_examples(example):
    assert "step for step" in run_python(arguments=[ROOT / f"examples/{example}.py"]).stdout


@needs("torch", "jax")
def test_a_write_that_begins_late_is_not_silent():
    class Late(torch.nn.Linear):
        def forward(self, x):
            if len(x) > 1:
                with torch.no_grad():
                    self.weight.zero_()
            return super().forward(x)

    f = bridge.as_function(Late(2, 2), "jax")
    f(f.params, f.state, jnp.ones((1, 2)))
    with pytest.raises(bridge.InvalidArgumentError, match="wrote to its parameter 'weight'"):
        f(f.params, f.state, jnp.ones((2, 2)))
    params = f.params | {"weight": jnp.ones((2, 2))}
    f(params, f.state, jnp.ones((2, 2)))
    assert params["weight"].sum() == 4
