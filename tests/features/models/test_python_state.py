"""A module's hooks, caches, counters and flags act under as_function as they do in torch."""

import copy
import dataclasses
import functools
import pickle
import random
import threading
import types

import numpy as np
import pytest
from derivatives import compiled
from oracle import ROOT, among, jax, jnp, make, needs, read, torch

import tensorbridge as bridge
from tensorbridge.testing import assert_close, assert_equal

if torch is None:
    pytest.skip("needs torch", allow_module_level=True)

nn = torch.nn
pytestmark = [pytest.mark.filterwarnings("ignore::tensorbridge.HostSyncWarning")]
OTHERS = pytest.mark.parametrize("to", among("jax", "tensorflow"))
BOTH_WAYS = pytest.mark.parametrize("in_graph", [False, True])
X = np.random.default_rng(0).normal(size=(3, 2)).astype("f4")
SEEN, NAMES, MODELS = [], {}, []


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.tensor([2.0, 3.0]))

    def forward(self, x):
        return self.w * x


class Box:
    def __init__(self, value):
        self.value = value


class Stateful(Scale):
    """Keeps state in every kind of place, and its result depends on all of them."""

    def __init__(self):
        super().__init__()
        self.register_buffer("freq", torch.tensor([1.0, 5.0]))
        self.step, self.cache, self.history, self.ticks = 0, {}, [], torch.zeros(())
        self.box, self.space, self.hidden, self.sizes = Box(0), types.SimpleNamespace(n=0), None, set()
        self.inner, calls = Scale(), 0

        def count():
            nonlocal calls
            calls += 1
            return calls

        self.count = count

    def forward(self, x):
        if not hasattr(self, "is_hooked"):
            self.is_hooked = True
            self.inner.register_forward_hook(self.double)
        self.step += 1
        self.ticks += 1
        self.box.value += 2
        self.space.n += 3
        self.history.append(len(x))
        self.sizes.add(len(x))
        table = self.cache.setdefault("table", self.freq * 2)
        y = self.inner(self.w * x) * table + (0 if self.hidden is None else self.hidden)
        self.hidden = y.detach().mean()
        return y * (self.step + self.ticks + self.box.value + self.space.n + len(self.history) + self.count())

    def double(self, layer, args, y):
        return y * 2 + self.step

    def summary(self):
        hooks = [hook.__self__ is self for hook in self.inner._forward_hooks.values()]
        return [self.step, self.cache, self.history, self.ticks, self.box.value, self.hidden, sorted(self.sizes), hooks]


def applied(to, f, in_graph):
    def call(x):
        return f(f.params, f.state, x)[0]

    return compiled(to, call) if in_graph else call


@OTHERS
@BOTH_WAYS
@pytest.mark.parametrize("declared", [False, True])
def test_state_moves_on_as_in_torch(to, in_graph, declared):
    module, alone = Stateful(), Stateful()
    shapes = (lambda x: (x.shape, x.dtype)) if declared else None
    call, own = applied(to, bridge.as_function(module, to, result_shapes=shapes), in_graph), module.w
    for x in (X, X, X[:2], X, X[:2]):  # two traces
        assert_close(call(make(to, x)), alone(torch.tensor(x)))
        assert_close(module.summary(), alone.summary())
    for each in (module, alone):
        each.step, each.history, each.box = 0, [], Box(5)
    assert_close(call(make(to, X)), alone(torch.tensor(X)))
    assert_close(module.summary(), alone.summary())
    assert_close(module(torch.tensor(X)), alone(torch.tensor(X)))
    assert module.w is own and own.grad is None


@needs("jax")
@BOTH_WAYS
@pytest.mark.parametrize("transform", ["grad", "jvp", "hessian"])
def test_a_derivative_counts_as_one_call(transform, in_graph):
    class Counting(Scale):
        step = 0

        def forward(self, x):
            self.step += 1
            return (self.w * x**2).sum() * self.step

    module = Counting()
    f, x = bridge.as_function(module, "jax"), jnp.ones(2)
    derive, first = {
        "grad": (jax.grad, [4, 6]),
        "jvp": (lambda g: lambda x: jax.jvp(g, (x,), (x,))[1], 10),
        "hessian": (jax.hessian, [[4, 0], [0, 6]]),
    }[transform]
    derivative = derive(lambda x: f(f.params, {}, x)[0])
    derivative = jax.jit(derivative) if in_graph else derivative
    for step in (1, 2):
        assert derivative(x).tolist() == (np.array(first) * step).tolist() and module.step == step


@needs("jax")
def test_a_sample_run_leaves_nothing():
    module, seen = Stateful(), []
    module.register_forward_hook(lambda layer, args, y: seen.append(y))
    module.register_forward_hook(lambda layer, args, y: SEEN.append(y))
    SEEN.clear()
    call = applied("jax", bridge.as_function(module, "jax"), in_graph=True)
    call.lower(X)
    assert_equal(module.summary(), Stateful().summary())
    assert seen == SEEN == [] and not hasattr(module, "is_hooked")
    y = call(X)
    assert_equal([seen, SEEN], [[y], [y]])


@OTHERS
def test_a_trace_keeps_the_settings_that_it_was_made_with(to):
    class Switched(Scale):
        def forward(self, x):
            return self.w * x * self.gain * self.options["gain"] * self.config.value

    module = Switched()
    module.gain, module.options, module.config = 1, {"gain": 1}, Box(1)
    f = bridge.as_function(module, to)

    def both(x):
        plain = f(f.params, {}, x)[0]
        module.gain, module.options["gain"], module.config.value = 2, 3, 5
        with module.register_forward_hook(lambda layer, args, y: -y):
            changed = f(f.params, {}, x)[0]
        module.gain, module.options["gain"], module.config.value = 1, 1, 1
        return plain, changed

    step = compiled(to, both)
    for _ in range(2):
        assert_close(step(make(to, X)), (X * np.float32([2, 3]), X * np.float32([-60, -90])))
        module.gain = 7
    assert module.gain == 7 and not module._forward_hooks


@needs("jax")
@BOTH_WAYS
def test_a_hook_knows_its_module(in_graph):
    module, features = nn.Sequential(Scale(), nn.Tanh()), {}
    NAMES.update({module[0]: "scale"})
    module[1].register_forward_hook(lambda layer, args, y: features.update({layer: y}))
    f = bridge.as_function(module, "jax")
    y = applied("jax", f, in_graph)(X)
    assert_equal(features.pop(module[1]), y)
    module[0].register_forward_hook(lambda layer, args, y: features.update({NAMES[layer]: y}))
    applied("jax", f, in_graph)(X)
    assert_close(features["scale"], X * np.float32([2, 3]))


class Indirect(Scale):
    def __init__(self, way):
        super().__init__()
        self.inner, w = Scale(), self.w
        self.reach = {
            "closure": lambda x: self.inner(x) * w,
            "method": self.product,
            "partial": functools.partial(Indirect.product, self),
            "list": lambda x: self.listed[0] * self.listed[1][0] * x,
            "global": lambda x: MODELS[-1].product(x),
        }[way]
        self.listed = [self.w, (self.inner.w,)]

    def product(self, x):
        return self.inner(x) * self.w

    def forward(self, x):
        if self.training:
            return torch.utils.checkpoint.checkpoint(self.reach, x, use_reentrant=False)
        return self.reach(x)


@needs("jax")
@BOTH_WAYS
@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("way", ["closure", "method", "partial", "list", "global"])
def test_every_way_to_a_parameter_leads_to_the_one_that_was_passed(way, checkpoints, in_graph):
    MODELS[:] = [Indirect(way).train(checkpoints)]
    f = bridge.as_function(MODELS[0], "jax")
    gradient = jax.grad(lambda params: f(params, {}, jnp.ones(2))[0].sum())
    gradient, params = jax.jit(gradient) if in_graph else gradient, {"w": jnp.ones(2) * 5, "inner.w": jnp.ones(2) * 7}
    if way == "global" and checkpoints:
        with pytest.raises(bridge.InvalidArgumentError, match="Turn checkpointing off"):
            gradient(params)
    else:
        for _ in range(2):
            assert_equal(gradient(params), {"inner.w": params["w"], "w": params["inner.w"]})
    assert MODELS[0].listed[0] is MODELS[0].w and MODELS[0].eval()(torch.ones(2)).tolist() == [4, 9]


@needs("jax")
def test_a_parameter_that_cannot_be_replaced_is_refused():
    module = Scale()
    SEEN[:] = [module.w]
    module.register_forward_hook(lambda layer, args, y: y * SEEN[0])
    f = bridge.as_function(module, "jax")
    with pytest.raises(bridge.InvalidArgumentError, match=r"'w'.*Reach it through self"):
        f(f.params, {}, X)


class Cached(Scale):
    def forward(self, x, cache=None):
        cache = cache or Box(0)
        cache.value = cache.value + self.w * x
        return cache.value.sum(), cache


@needs("jax")
def test_an_object_carries_values_but_never_loses_a_gradient():
    f, x = bridge.as_function(Cached(), "jax"), jnp.ones(2)

    def twice(params, x, later=None):
        cache = f(params, {}, x)[0][1]
        return f(later or params, {}, jnp.ones(2), cache)[0][0]

    assert twice(f.params, x) == 10
    for gradient in (jax.grad(twice), lambda params, x: jax.grad(twice, 1)(params, x, f.params)):
        with pytest.raises(bridge.GradientError, match="left in an object"):
            gradient(f.params, x)
    for transformed in (jax.jit(twice), lambda params, x: jax.vmap(twice, (None, 0))(params, x[None])):
        with pytest.raises(bridge.InvalidArgumentError, match="tensors inside a Box"):
            transformed(f.params, x)
    with pytest.raises(bridge.InvalidArgumentError, match="tensors inside a Box"):
        jax.jit(lambda x: f(f.params, {}, x)[0][1].value)(x)
    cache = Box(torch.ones(2))
    with pytest.raises(bridge.InvalidArgumentError, match="changes an object"):
        jax.jit(lambda x: f(f.params, {}, x, cache)[0][0])(x)
    assert cache.value.tolist() == [1, 1]
    assert jax.jvp(lambda x: f(f.params, {}, x, cache)[0][0], (x,), (x,)) == (7, 5) and cache.value.tolist() == [3, 4]
    assert jax.jit(jax.grad(lambda x: f(f.params, {}, x)[0][0]))(x).tolist() == [2, 3]


@needs("jax")
def test_an_attribute_never_loses_a_gradient():
    class Remembering(Scale):
        total = 0

        def forward(self, x):
            self.total = self.total + self.w * x
            return self.total.sum()

    f = bridge.as_function(Remembering(), "jax")
    with pytest.raises(bridge.GradientError, match="earlier call"):
        jax.grad(lambda params: f(params, {}, X)[0] + f(params, {}, X)[0])(f.params)


@needs("jax")
@BOTH_WAYS
def test_what_a_module_keeps_is_neither_lent_memory_nor_a_batch(in_graph):
    class Keeping(Scale):
        def forward(self, x):
            self.kept = {"view": self.w[:1], "itself": self.w, "row": x}
            return self.w * x

    module = Keeping()
    f = bridge.as_function(module, "jax")
    call = applied("jax", f, in_graph)
    bridge.wait(call(X)), bridge.wait(call(X))
    module.kept["view"].zero_()
    assert module.kept["itself"] is module.w and f.params["w"].tolist() == [2, 3]
    assert_close(jax.vmap(call)(X), X * np.float32([2, 3]))
    assert_equal(module.kept["row"], X[-1])


@needs("jax")
def test_a_cache_that_outgrows_its_buffer_leaves_the_module_whole():
    class Growing(nn.Module):
        def __init__(self):
            super().__init__()
            self.grow(1)

        def grow(self, length):
            self.length = length
            self.register_buffer("table", torch.arange(1.0, length + 1)[:, None])

        def forward(self, x):
            if len(x) > self.length:
                self.grow(len(x))
            return x * self.table[: len(x)]

    module, expected = Growing(), Growing()(torch.tensor(X))
    call = applied("jax", bridge.as_function(module, "jax"), in_graph=False)
    assert_equal([call(X), call(X), module(torch.tensor(X))], [expected] * 3)


@needs("jax")
def test_a_module_inside_a_seeded_call_keeps_its_state():
    inner = Stateful()
    g = bridge.as_function(inner, "jax")
    f = bridge.as_function(bridge.as_module(lambda params, x: g(params, g.state, x)[0], g.params), "jax")
    assert_close(f(f.params, f.state, X, seed=0)[0], Stateful()(torch.tensor(X)))
    assert inner.step == 1


@pytest.mark.once
@needs("jax")
@BOTH_WAYS
def test_a_module_that_torch_has_compiled(in_graph):
    f = bridge.as_function(torch.compile(Scale(), backend="eager"), "jax")
    step = jax.value_and_grad(lambda params: (f(params, {}, jnp.ones(2))[0] ** 2).sum())
    step = jax.jit(step) if in_graph else step
    for w in (5.0, 7.0):
        value, gradients = step({"_orig_mod.w": jnp.full(2, w)})
        assert value == 2 * w**2 and gradients["_orig_mod.w"].tolist() == [2 * w] * 2


@needs("jax")
def test_a_failed_call_changes_nothing():
    module = Stateful()
    f, own = bridge.as_function(module, "jax"), module.w
    with pytest.raises(RuntimeError, match="size"):
        f(f.params, f.state, jnp.ones(3))
    assert module.w is own and module.step == 0 and not module.inner._forward_hooks


@needs("jax")
def test_a_compiled_call_does_not_overwrite_what_it_has_not_seen():
    module = Stateful()
    call = applied("jax", bridge.as_function(module, "jax", result_shapes=lambda x: x), True).lower(X).compile()
    module(torch.tensor(X))
    with pytest.raises(Exception, match="Call it again"):
        bridge.wait(call(X))
    bridge.wait(call(X))
    assert module.step == 2 and module.summary()[-1] == [True]


@needs("jax")
def test_another_thread_sees_only_the_modules_own_tensors_during_a_compiled_call():
    inside, done, found = threading.Event(), threading.Event(), []

    class Waiting(Scale):
        def forward(self, x):
            inside.set(), done.wait(30)
            return self.w * x * self.training

    module = Waiting()
    f, own = bridge.as_function(module, "jax", result_shapes=lambda x: x), module.w
    thread = threading.Thread(target=lambda: found.append(read(applied("jax", f, True)(X))))
    thread.start(), inside.wait(30)
    seen = module.eval().w
    done.set(), thread.join()
    assert seen is own and not module.training
    assert_close(found, [X * np.float32([2, 3])])


class Coder(nn.Sequential):
    def encode(self, x, ids):
        if not ids.all():
            raise ValueError("an id is zero")
        return {"code": self[1](self[0](x)), "ids": ids}


def encoded_shapes(x, ids):
    return {"ids": ids, "code": ((x.shape[0], 4), x.dtype)}


@OTHERS
def test_a_method_with_declared_shapes(to):
    module = Coder(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    alone, ids = copy.deepcopy(module), np.int32([1, 2, 3])
    f = bridge.as_function(module, to, method="encode")
    with pytest.raises(bridge.InvalidArgumentError, match=r"Coder.encode.*as_function\(..., result_shapes="):
        compiled(to, f)(f.params, f.state, make(to, X), make(to, ids))
    f = bridge.as_function(module, to, method="encode", result_shapes=encoded_shapes)
    result, state = compiled(to, f)(f.params, f.state, make(to, X), make(to, ids))
    assert_close(result["code"], alone.encode(torch.tensor(X), ids)["code"])
    assert_equal([result["ids"], state["1.running_var"]], [ids, alone[1].running_var])
    for options, words in [({"method": "decode"}, "no method 'decode'"), ({"result_shapes": ()}, "Pass a function")]:
        with pytest.raises(bridge.InvalidArgumentError, match=words):
            bridge.as_function(module, to, **options)


@OTHERS
def test_a_function_is_pickled_and_copied(to):
    module, ids = Coder(nn.Linear(2, 4), nn.BatchNorm1d(4)), np.int32([1, 2, 3])
    f = bridge.as_function(module, to, method="encode", result_shapes=encoded_shapes)
    f.params = {name: x + 1 for name, x in f.params.items()}
    expected = f(f.params, f.state, X, ids)
    module.requires_grad_(False)
    for g in (pickle.loads(pickle.dumps(f)), copy.deepcopy(f)):
        assert_equal(g(g.params, g.state, X, ids), expected)
        assert_close(compiled(to, g)(g.params, g.state, X, ids)[0]["code"], expected[0]["code"], atol=1e-4)
        g.store(g.params)
        assert module[1].bias.tolist() == [0] * 4 and bridge.backend_of(g.params["1.bias"]) == to


@needs("jax")
def test_a_pickled_function_of_the_first_format_opens():
    f = pickle.loads((ROOT / "tests/data/function-1.pickle").read_bytes())
    assert f(f.params, f.state, jnp.array([-4.0, 1.0]))[0].tolist() == [-1, 1]


class Empty:
    value = None


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object = None


class Both(Slotted):
    """Has slots and attributes."""


SENTINEL = Empty()


@OTHERS
@BOTH_WAYS
@pytest.mark.parametrize("kind", [Empty, Slotted, Both])
def test_any_object_may_be_a_cache(to, in_graph, kind):
    class Caching(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("freq", torch.tensor([10.0, 20.0]))
            self.cache, self.count, self.default = kind(), kind(), SENTINEL
            self.table = functools.lru_cache(lambda n: self.freq * n)

        def forward(self, x):
            if self.cache.value is None:
                self.cache.value = self.freq * 2
            self.count.value = (self.count.value or 0) + 1
            return x * self.cache.value * self.count.value * (self.default is SENTINEL) + self.table(3)

    module, alone = Caching(), Caching()
    call = applied(to, bridge.as_function(module, to), in_graph)
    for x in (X, X, X[:2], X):
        assert_close(call(make(to, x)), alone(torch.tensor(x)))
    assert_close(module(torch.tensor(X)), alone(torch.tensor(X)))


@needs("jax")
@BOTH_WAYS
@pytest.mark.parametrize(
    ("create", "draw"),
    [
        (lambda: torch.Generator().manual_seed(0), lambda generator: torch.rand((), generator=generator)),
        (lambda: np.random.default_rng(0), lambda generator: generator.random()),
        (lambda: np.random.RandomState(0), lambda generator: generator.randn()),
        (lambda: random.Random(0), lambda generator: generator.random()),
    ],
)
def test_a_module_draws_from_its_own_generator_once_a_call(create, draw, in_graph):
    class Noisy(nn.Module):
        def forward(self, x):
            return x**2 * draw(self.generator)

    module, alone = Noisy(), create()
    module.generator = create()
    f = bridge.as_function(module, "jax")
    for derive, factor in [(lambda g: g, 1), (jax.grad, 2), (jax.hessian, 2)]:
        call = derive(lambda x: f({}, {}, x)[0])
        call = jax.jit(call) if in_graph else call
        for _ in range(2):
            assert float(call(jnp.ones(()))) == pytest.approx(factor * float(draw(alone)))
    assert draw(module.generator) == draw(alone)


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory, self.steps = torch.zeros(2), 0

    def encode(self, x):
        self.memory, self.steps = x * 2, self.steps + 1
        return x

    def forward(self, x):
        return x + self.memory * self.steps


@OTHERS
@pytest.mark.parametrize("through_parent", [False, True])
@pytest.mark.parametrize("traced_first", [False, True])
def test_a_compiled_call_reads_what_another_function_wrote(to, through_parent, traced_first):
    module, alone = Remembers(), Remembers()
    encode = applied(to, bridge.as_function(module, to, method="encode"), True)
    decode = applied(to, bridge.as_function(nn.Sequential(module) if through_parent else module, to), True)
    if traced_first:
        read(decode(make(to, X[0])))
    for x in X:
        read(encode(make(to, x))), alone.encode(torch.tensor(x))
        assert_close(decode(make(to, x)), alone(torch.tensor(x)))
    module.steps = 0
    assert_equal(decode(make(to, X[0])), X[0])


@needs("jax")
def test_a_trace_keeps_its_mode_and_hooks_though_the_module_has_set_some():
    class Setting(Scale):
        def prepare(self, x):
            self.eval().register_forward_hook(lambda layer, args, y: y * 2)
            return x

        def forward(self, x):
            return x + self.training

    module = Setting()
    f, prepare = bridge.as_function(module, "jax"), bridge.as_function(module, "jax", method="prepare")
    prepare(f.params, {}, X)

    @jax.jit
    def call(x):
        with module.train().register_forward_hook(lambda layer, args, y: -y):
            y = f(f.params, {}, x)[0]
        module.eval()
        return y

    assert_close(call(X), (X + 1) * -2)
