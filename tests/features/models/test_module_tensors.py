"""The arrays that are passed to as_function's result act as the module's own tensors do, or the call raises."""

import copy

import numpy as np
import pytest
from oracle import jax, jnp, needs, torch

import tensorbridge as bridge
from tensorbridge.testing import assert_close, assert_equal

if torch is None:
    pytest.skip("needs torch", allow_module_level=True)

from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

nn = torch.nn
pytestmark = [needs("jax"), pytest.mark.filterwarnings("ignore::tensorbridge.HostSyncWarning")]
BOTH_WAYS = pytest.mark.parametrize("compile", [lambda g: g, lambda g: jax.jit(g)], ids=["eager", "jit"])
X = np.float32([1, 2])


class Layers(nn.Sequential):
    def __init__(self, forward=None):
        torch.manual_seed(0)
        super().__init__(nn.Linear(2, 2), nn.Linear(2, 2))
        self.run = forward or nn.Sequential.forward

    def forward(self, x):
        return self.run(self, x).sum()


def loss_of(module):
    f = bridge.as_function(module, "jax")
    return f.params, lambda params: f(params, f.state, X)[0]


def assert_acts_alike(make, compile):
    alone, (params, loss) = make(), loss_of(module := make())
    value, gradient = compile(loss), compile(jax.grad(loss))
    for _ in range(2):  # the first call is watched
        assert_close(value(params), alone(torch.tensor(X)))
        alone.zero_grad(), alone(torch.tensor(X)).backward()
        expected = {name: x * 0 if x.grad is None else x.grad for name, x in alone.named_parameters() if name in params}
        assert_close(gradient(params), dict(sorted(expected.items())))
    assert all(type(x) is nn.Parameter and x.grad is None for x in module.parameters())
    return module, alone


@BOTH_WAYS
def test_a_parameters_hook_acts_on_gradients_only(compile):
    def make():
        module = Layers()
        module[0].weight.register_hook(lambda gradient: gradient * torch.tensor([3.0, 0.0]))
        return module

    assert_acts_alike(make, compile)
    found, expected = (jax.jvp(loss, (params,), (params,)) for params, loss in map(loss_of, (make(), Layers())))
    assert_close(found, expected)


@BOTH_WAYS
def test_a_parameter_has_its_type_flag_and_attributes(compile):
    def forward(self, x):
        weight = self[0].weight
        weight.calls += 1
        penalty = sum(x.square().sum() for x in self.parameters() if x.requires_grad and isinstance(x, nn.Parameter))
        assert type(copy.deepcopy(self[1].bias)) is nn.Parameter
        return self[0](x) * weight.calls + penalty

    def make():
        module = Layers(forward)
        module[0].weight.calls = 3
        module[1].bias.requires_grad_(False)
        return module

    assert [each[0].weight.calls for each in assert_acts_alike(make, compile)] == [7, 7]


def test_one_array_may_stand_for_two_parameters():
    module = Layers(lambda self, x: self[0].bias * self[0].bias.scale + self[1].bias * self[1].bias.scale)
    module[0].bias.scale, module[1].bias.scale = 2, 5
    params, loss = loss_of(module)
    params["0.bias"] = params["1.bias"] = jnp.ones(2)
    assert loss(params) == loss(params) == 14


@BOTH_WAYS
def test_a_layer_is_frozen_for_part_of_a_call(compile):
    def forward(self, x):
        x = self[0](x)
        x = self[1].requires_grad_(False)(x)
        self[1].requires_grad_(True)
        return self[0](x).sin()

    assert_acts_alike(lambda: Layers(forward), compile)


def test_freezing_that_cannot_be_followed_is_refused():
    params, loss = loss_of(Layers(lambda self, x: self[1].requires_grad_(False)(self[0](x))))
    assert_close(loss(params), Layers()(torch.tensor(X)))
    with pytest.raises(bridge.GradientError, match=r"'1.weight' frozen.*before as_function"):
        jax.grad(loss)(params)
    with pytest.raises(bridge.GradientError):
        jax.hessian(loss)(params)


@pytest.mark.once
@BOTH_WAYS
def test_torch_compile_reads_data(compile):
    def make():
        return torch.compile(Layers(lambda self, x: self[1](x) * self[0].bias.data), backend="aot_eager")

    torch.compiler.reset()
    assert_acts_alike(make, compile)


@BOTH_WAYS
def test_a_reentrant_checkpoint_never_loses_a_gradient(compile):
    def make():
        return Layers(lambda self, x: self[1](checkpoint(self[0], x.detach().requires_grad_(), use_reentrant=True)))

    params, loss = loss_of(make())
    assert_close(compile(loss)(params), make()(torch.tensor(X)))
    with pytest.raises(Exception, match="Pass use_reentrant=False"):
        bridge.wait(compile(jax.grad(loss))(params))
    module = make()
    module[0].requires_grad_(False)
    assert_acts_alike(lambda: copy.deepcopy(module), compile)


@pytest.mark.parametrize(
    "edit",
    [
        lambda module: module.add_module("1", nn.Linear(2, 2)),
        lambda module: prune.identity(module[1], "weight"),
        lambda module: parametrizations.weight_norm(module[1]),
        lambda module: setattr(module[1], "weight", module[0].weight),
    ],
)
def test_a_module_that_was_edited_is_refused(edit):
    f = bridge.as_function(module := Layers(), "jax")
    f(f.params, f.state, X), edit(module)
    for call in (lambda: f(f.params, f.state, X), lambda: f.store(f.params)):
        with pytest.raises(bridge.InvalidArgumentError, match=r"'1.weight'.*Call as_function again"):
            call()


def test_a_layer_may_be_wrapped_or_removed():
    params, loss = loss_of(module := Layers())
    module[0], module[1] = nn.Sequential(module[0]), nn.Identity()
    assert_close(loss(params), module(torch.tensor(X)))
    assert jax.grad(loss)(params)["0.bias"].tolist() == [1, 1]


def test_parameters_that_overlap_can_be_read_but_not_trained():
    module = Layers()
    module[1].weight = nn.Parameter(module[0].weight.t())
    params, loss = loss_of(module)
    assert_close(loss(params), module(torch.tensor(X)))
    with pytest.raises(bridge.InvalidArgumentError, match=r"'0.weight' shares memory with '1.weight'"):
        jax.grad(loss)(params)


@BOTH_WAYS
def test_disjoint_parts_of_one_tensor_are_trained(compile):
    def make():
        module = Layers()
        module.flat = torch.randn(3, 4)
        for n, layer in enumerate(module):
            layer.weight, layer.bias = nn.Parameter(module.flat[:2, n::2]), nn.Parameter(module.flat[2, n::2])
        return module

    assert_acts_alike(make, compile)


@BOTH_WAYS
@pytest.mark.parametrize("registered", [False, True])
@pytest.mark.parametrize("written", ["mean", "stats", None])
def test_a_view_of_a_buffer_can_be_read_but_not_changed(compile, registered, written):
    def forward(self, x):
        if written:
            getattr(self, written).add_(x)
        return self.stats + self.mean

    module = Layers(forward)
    module.register_buffer("stats", torch.ones(2, 2))
    (module.register_buffer if registered else module.__setattr__)("mean", module.stats[0])
    f = bridge.as_function(module, "jax")
    if written:
        with pytest.raises(Exception, match="shares memory"):
            bridge.wait(compile(f)(f.params, f.state, X))
    else:
        assert compile(f)(f.params, f.state, X)[0] == 8
    if not registered:
        with pytest.raises(Exception, match="shares memory"):
            bridge.wait(compile(f)(f.params, {"stats": jnp.zeros((2, 2))}, X))
    assert_equal(module.stats, np.ones((2, 2), "f4"))


@BOTH_WAYS
@pytest.mark.parametrize("every", [1, 2])
def test_an_attribute_keeps_a_buffer_that_is_replaced(compile, every):
    class Stepping(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("h", torch.zeros(2))
            self.first, self.previous, self.step = (self.h,), self.h, 0

        def forward(self, x):
            y = torch.stack([self.h - self.previous, self.h - self.first[0]])
            if self.step % every == 0:
                self.previous = self.h
            if self.step % every == every - 1:
                self.h = self.h + x
            self.step += 1
            return y

    f, alone = bridge.as_function(module := Stepping(), "jax"), Stepping()
    call, state = compile(f), f.state
    for _ in range(6):
        y, state = call({}, state, X)
        assert_equal(y, alone(torch.tensor(X)))
    assert module.h.tolist() == [0, 0]


def test_a_late_write_to_data_is_not_silent():
    def forward(self, x):
        if self[0].bias.data.max() > 2:
            self[0].bias.data.clamp_(-2, 2)
        return self[0].bias

    params, loss = loss_of(Layers(forward))
    loss(params), loss(params)
    with pytest.raises(bridge.InvalidArgumentError, match=r"wrote to its parameter '0.bias'"):
        loss(params | {"0.bias": jnp.full(2, 5.0)})
    params["0.bias"] = jnp.full(2, 5.0)
    assert loss(params) == 4 and params["0.bias"].sum() == 10
