"""A program gives under prediction what it gives without. The unwatched program is the oracle."""

import pickle

import pytest
from oracle import have

import tensorbridge as bridge

if not have("torch"):
    pytest.skip("this environment has no torch", allow_module_level=True)

import torch
from torch.nn import functional

pytestmark = pytest.mark.filterwarnings("ignore")
device = "cpu"


class Labelled(torch.Tensor):
    """Keeps its label through `to` alone, as torchvision's classes do."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        if func is torch.Tensor.to and not isinstance(result, cls):
            result = result.as_subclass(cls)
            result.label = args[0].label
        return result


class Slotted(torch.Tensor):
    __slots__ = ("label",)


def subclass(kind, layer):
    x = layer(torch.ones(3)).as_subclass(kind)
    x.label = 7
    results = [x.cpu(), x.to(device), x.to("cpu", torch.float32), x.to(device).to("cpu")]
    return [(type(y) is kind, y.label, y.tolist()) for y in results]


def nested(layout, layer):
    x = torch.nested.nested_tensor([torch.rand(2, 3), torch.rand(1, 3)], layout=layout).to(device)
    y = layer(x).cpu()
    return [part.detach() for part in y.to(device).unbind()], len(repr(y)) > 0


def detached_in_place(layer):
    y = layer(torch.ones(3)) * 2
    on_host = y.cpu()
    return on_host.detach_() is on_host, on_host.numpy(), y.requires_grad


def versions_after_a_step(layer):
    layer(torch.ones(3)).sum().backward()
    stale = layer(torch.ones(3, requires_grad=True)).sum()
    torch.optim.Adam(layer.parameters(), foreach=True).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
    return [each._version for each in layer.parameters()]


def complex_kernels(layer):
    z = torch.complex(layer.weight, layer.weight.T.square())
    inverse = torch.linalg.pinv(z)
    return inverse.detach(), torch.autograd.grad(inverse.abs().sum(), layer.weight)


def branch(layer):
    x = layer(torch.ones(3))
    y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
    return y.detach(), torch.autograd.grad(y.sum(), layer.weight)


def branch_with_a_closure(layer):
    x = torch.ones(3, requires_grad=True)
    y = torch.cond(x.sum() > 0, lambda x: layer(x).sin(), lambda x: layer(x).cos(), (x,))
    return y.detach(), torch.autograd.grad(y.sum(), [x, layer.weight])


def scripted(layer):
    def classes(x):
        return functional.one_hot(torch.as_tensor(x).argmax(0), 3)

    return torch.jit.script(classes)(layer(torch.ones(3)))


def default_device(layer):
    with torch.device("meta"):
        return torch.as_tensor([1.0]).is_meta, torch.asarray([1.0]).is_meta


def autocast_in_inference_mode(layer):
    x = torch.rand(2, 30, 3)
    with torch.inference_mode(), torch.autocast("cpu"):
        return [
            layer(x),
            torch.einsum("bij,bkj->bik", x, x),
            torch.nn.GRU(3, 2)(x),
            torch.linalg.multi_dot([layer.weight] * 3),
            torch.linalg.pinv(x),
            # Autocast runs these in float32, and is off for their parts.
            torch.cdist(x, x),
            torch.pinverse(x),
        ]


def autocast_in_a_custom_operator(layer):
    with torch.library._scoped_library("transparency", "FRAGMENT") as library, torch.no_grad(), torch.autocast("cpu"):
        library.define("square(Tensor x) -> Tensor")
        library.impl("square", lambda x: x @ x, "CPU")
        return torch.ops.transparency.square(layer.weight)


PROGRAMS = {
    "a subclass with its own rules": lambda layer: subclass(Labelled, layer),
    "a subclass with slots": lambda layer: subclass(Slotted, layer),
    "nested": lambda layer: nested(torch.strided, layer),
    "jagged": lambda layer: nested(torch.jagged, layer),
    "one_hot by keyword": lambda layer: functional.one_hot(input=layer(torch.ones(3)).argmax(), num_classes=3),
    "sparse": lambda layer: layer.weight.to_sparse().cpu().to(device).to_dense().detach(),
    "pickled": lambda layer: pickle.loads(pickle.dumps(layer)).weight.detach(),
    **{
        each.__name__: each
        for each in (
            detached_in_place,
            versions_after_a_step,
            complex_kernels,
            branch,
            branch_with_a_closure,
            scripted,
            default_device,
            autocast_in_inference_mode,
            autocast_in_a_custom_operator,
        )
    },
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_result_is_the_unwatched_programs(name):
    def run():
        torch.manual_seed(0)
        return PROGRAMS[name](torch.nn.Linear(3, 3))

    with bridge.watch(predict=True):  # first, so that no cache of torch's hides a failure
        result = run()
    bridge.testing.assert_equal(result, run())


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU to move to")
def test_a_program_written_for_cuda_runs_on_the_cpu():
    def train(move):
        torch.manual_seed(0)
        layer, scaler = move(torch.nn.Linear(3, 1)), torch.amp.GradScaler()
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        scaler.scale(layer(move(torch.ones(3))).sum()).backward()
        scaler.step(optimizer)
        return layer.weight.detach()

    expected = train(lambda x: x)
    for op, move in [("cuda", lambda x: x.cuda()), ("cuda", lambda x: x.cuda(0)), ("to", lambda x: x.to("cuda:0"))]:
        with bridge.watch(predict=True) as watching:
            result = train(move)
        assert [event.op for event in watching.events] == [op, "item"]
        assert torch.equal(result, expected)
    with pytest.raises((AssertionError, RuntimeError)):
        torch.ones(1).cuda()
