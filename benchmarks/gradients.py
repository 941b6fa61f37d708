"""A transformer's gradient from JAX over torch's own time, and the fixed cost of one crossing.

It downloads all-MiniLM-L6-v2 (90 MB) from huggingface.co, unless it is given --fixed-cost.
torch-jax-interop is timed too if it is installed.
"""

from __future__ import annotations

import functools
import importlib.util
import itertools
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from figures import table
from jax.experimental.buffer_callback import buffer_callback

import tensorbridge as bridge
from tensorbridge.bench import measure

Task = Callable[[], Any]


def transformer_tasks(model: Any, batches: list[Any]) -> dict[str, Task]:
    """Each gives the loss and the gradients of the next batch."""
    f, parameters = bridge.as_function(model, "jax"), dict(model.named_parameters())

    def in_torch(ids: Any) -> Any:
        loss = model(ids).last_hidden_state.square().mean()
        gradients = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
        return loss, dict(zip(parameters, gradients, strict=True))

    @jax.value_and_grad
    def in_jax(params: Any, ids: Any) -> Any:
        return jax.numpy.square(f(params, f.state, ids)[0].last_hidden_state).mean()

    def on_each(step: Callable[[Any], Any], inputs: list[Any]) -> Task:
        turns = itertools.cycle(inputs)
        return lambda: jax.block_until_ready(step(next(turns)))

    converted = bridge.convert_tree(batches, "jax")
    return {
        "torch": on_each(in_torch, batches),
        "eager": on_each(functools.partial(in_jax, f.params), converted),
        "jit": on_each(functools.partial(jax.jit(in_jax), f.params), converted),
    }


def transformer() -> None:
    from transformers import AutoModel

    model, rows = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval(), []
    for shape in ((8, 64), (2, 16)):
        tasks = transformer_tasks(model, [torch.randint(model.config.vocab_size, shape) for _ in range(8)])
        expected = tasks["torch"]()
        for name in ("eager", "jit"):
            bridge.testing.assert_close(tasks[name](), expected, atol=1e-6)
        own, *ours = (timing.seconds for timing in measure(tasks, repeats=21, batch_seconds=0.1).values())
        rows.append(["{} x {}".format(*shape), f"{own * 1e3:.0f}", *(f"{seconds / own:.2f}x" for seconds in ours)])
    table(["Tokens", "torch alone, ms", "From JAX, eagerly", "From JAX, under jit"], rows)


def crossing_tasks(function: Callable[..., Any], params: Any, layer: Any) -> dict[str, Task]:
    """The gradient of a 4 x 4 linear layer that is written in the other framework."""
    x, tensor = jax.numpy.ones((1, 4)), torch.ones(1, 4)
    gradient = jax.grad(lambda params: (function(params, x) ** 2).sum())
    compiled, parameters = jax.jit(gradient), list(layer.parameters())
    return {
        "torch layer, `jax.grad`": lambda: jax.block_until_ready(gradient(params)),
        "torch layer, `jax.grad` under `jit`": lambda: jax.block_until_ready(compiled(params)),
        "JAX layer, torch's autograd": lambda: torch.autograd.grad(layer(tensor).square().sum(), parameters),
    }


def fixed_cost() -> None:
    linear = torch.nn.Linear(4, 4)
    f = bridge.as_function(linear, "jax")
    affine = jax.jit(lambda params, x: x @ params["weight"].T + params["bias"])
    contenders = {
        "tensorbridge": crossing_tasks(lambda p, x: f(p, {}, x)[0], f.params, bridge.as_module(affine, f.params)),
        "No crossing": crossing_tasks(affine, f.params, linear),
    }
    if importlib.util.find_spec("torch_jax_interop"):
        from torch_jax_interop import WrappedJaxFunction, torch_module_to_jax

        wrapped = torch_module_to_jax(linear, example_output=torch.ones(1, 4))
        contenders["torch-jax-interop"] = crossing_tasks(*wrapped, WrappedJaxFunction(affine, f.params, has_aux=False))
    rows = []
    for case in contenders["tensorbridge"]:
        tasks = {name: each[case] for name, each in contenders.items() if _works(each[case], name, case)}
        timings = measure(tasks, repeats=21, batch_seconds=0.05)
        rows.append(
            [case, *(f"{timings[name].seconds * 1e6:.0f}" if name in tasks else "fails" for name in contenders)]
        )
    table(["One gradient of a 4 x 4 layer, us", *contenders], rows)


def jax_in_torch_by_hand(affine: Callable[..., Any]) -> Callable[..., Any]:
    """The barest autograd function around a jitted vjp. It checks nothing, and has no other transform."""
    backward = jax.jit(lambda params, x, cotangent: jax.vjp(lambda params: affine(params, x), params)[1](cotangent)[0])

    class Affine(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, weight: Any, bias: Any, x: Any) -> Any:
            weight, bias, x = (jax.dlpack.from_dlpack(each.detach()) for each in (weight, bias, x))
            context.arguments = {"weight": weight, "bias": bias}, x
            return torch.from_dlpack(affine(*context.arguments))

        @staticmethod
        def backward(context: Any, cotangent: Any) -> Any:
            gradients = backward(*context.arguments, jax.dlpack.from_dlpack(cotangent.contiguous()))
            return torch.from_dlpack(gradients["weight"]), torch.from_dlpack(gradients["bias"]), None

    return Affine.apply


def torch_in_jax_by_hand(linear: Any) -> Callable[..., Any]:
    """The barest pair of callbacks on XLA's buffers. It keeps one graph between them, so calls cannot overlap."""
    kept = []

    def run(context: Any, out: Any, params: Any, x: Any) -> None:
        leaves = {name: torch.from_dlpack(each).requires_grad_() for name, each in params.items()}
        y = torch.nn.functional.linear(torch.from_dlpack(x).clone(), **leaves)
        kept.append((y, leaves))
        np.asarray(out)[...] = y.detach().numpy()

    def pull_back(context: Any, out: Any, params: Any, cotangent: Any) -> None:
        y, leaves = kept.pop()
        gradients = torch.autograd.grad(y, list(leaves.values()), torch.from_dlpack(cotangent))
        for name, gradient in zip(leaves, gradients, strict=True):
            np.asarray(out[name])[...] = gradient.numpy()

    @jax.custom_vjp
    def layer(params: Any, x: Any) -> Any:
        return buffer_callback(run, jax.ShapeDtypeStruct((len(x), linear.out_features), x.dtype))(params, x)

    layer.defvjp(
        lambda params, x: (layer(params, x), params),
        lambda params, cotangent: (buffer_callback(pull_back, params)(params, cotangent), None),
    )
    return layer


def rival_tasks() -> dict[str, dict[str, Task]]:
    """For each direction, the same gradient by us and by hand."""
    linear, x, tensor = torch.nn.Linear(4, 4), jax.numpy.ones((1, 4)), torch.ones(1, 4)
    f = bridge.as_function(linear, "jax")
    affine = jax.jit(lambda params, x: x @ params["weight"].T + params["bias"])
    module, by_hand = bridge.as_module(affine, f.params), jax_in_torch_by_hand(affine)
    parameters = [module.weight, module.bias]

    def in_torch(layer: Callable[[Any], Any]) -> Task:
        return lambda: torch.autograd.grad(layer(tensor).square().sum(), parameters)

    def in_jax(layer: Callable[..., Any]) -> Task:
        gradient = jax.jit(jax.grad(lambda params: (layer(params, x) ** 2).sum()))
        return lambda: jax.block_until_ready(gradient(f.params))

    return {
        "JAX in torch, over a `Function` around a jitted vjp": {
            "ours": in_torch(module),
            "by hand": in_torch(functools.partial(by_hand, *parameters)),
        },
        "torch under `jax.jit`, over two `buffer_callback`s": {
            "ours": in_jax(lambda params, x: f(params, {}, x)[0]),
            "by hand": in_jax(torch_in_jax_by_hand(linear)),
        },
    }


def against_rivals() -> None:
    rows = []
    for case, tasks in rival_tasks().items():
        bridge.testing.assert_close(tasks["ours"](), tasks["by hand"]())
        ours, by_hand = (timing.seconds for timing in measure(tasks, repeats=21, batch_seconds=0.05).values())
        rows.append([case, f"{ours * 1e6:.0f}", f"{by_hand * 1e6:.0f}", f"{ours / by_hand:.1f}x"])
    table(["One gradient of a 4 x 4 layer, us", "tensorbridge", "By hand", "Ratio (target: 2x)"], rows)


def _works(task: Task, name: str, case: str) -> bool:
    try:
        task()
    except Exception as error:
        if name != "torch-jax-interop":
            raise
        print(f"{name} fails on {case}: {type(error).__name__}: {str(error)[:200]}")
        return False
    return True


if __name__ == "__main__":
    bridge.set_policy(sync="allow")
    with jax.default_device(jax.devices("cpu")[0]):
        if "--fixed-cost" not in sys.argv:
            transformer()
        fixed_cost()
        against_rivals()
