"""Calls on which to compare `watch` with torch's CUDA code: torch's own test samples, and lines as people write them.

A case is a function of a device. It prepares its inputs there, and then yields each call to be judged, with a label.
"""

import functools
import itertools
import random
from pathlib import Path

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

SAMPLES_READ, SAMPLES_KEPT = 40, 4
SEED = 21

LINES = Path(__file__).with_name("wait_lines.txt")
DISTRIBUTIONS = """
Bernoulli(p); Beta(p, p); Binomial(4, p); Categorical(logits=p); Cauchy(p, p); Chi2(p); Dirichlet(p); Exponential(p)
Gamma(p, p); Geometric(p); Gumbel(p, p); HalfNormal(p); Laplace(p, p); LogNormal(p, p); Multinomial(3, p); Normal(p, p)
Normal(p, 1.0); OneHotCategorical(p); Poisson(p); StudentT(p); Uniform(p, p + 1); Weibull(p, p); Pareto(p, p)
MultivariateNormal(p, square); MultivariateNormal(p, scale_tril=square); NegativeBinomial(p, p); Kumaraswamy(p, p)
"""


def statements(text):
    rows = [row for row in text.splitlines() if not row.startswith("#")]
    return list(dict.fromkeys(each.strip() for row in rows for each in row.split(";") if each.strip()))


def place(tree, device):
    def move(x):
        return x.detach().clone().to(device).requires_grad_(x.requires_grad)

    return tree_map_only(torch.Tensor, move, tree)


def both_passes(forward):
    results = []
    yield "forward", lambda: results.append(forward())
    outputs = [y for y in tree_leaves(results) if isinstance(y, torch.Tensor) and y.grad_fn is not None]
    if outputs:
        gradients = [torch.ones_like(y) for y in outputs]
        yield "backward", lambda: torch.autograd.backward(outputs, gradients)


def spelling(op, sample):
    """The call as a program would write it, because prediction reads how calls are written."""
    is_public = functools.reduce(lambda owner, name: getattr(owner, name, None), op.name.split("."), torch) is op.op
    device = "device=device, " * ("device" in sample.kwargs)
    return f"{f'torch.{op.name}' if is_public else 'op'}(*args, {device}**kwargs)"


def operator(op, sample, text, device):
    args, kwargs = place(((sample.input, *sample.args), sample.kwargs), device)
    kwargs.pop("device", None)
    yield from both_passes(
        lambda: eval(text, {"torch": torch, "op": op, "args": args, "kwargs": kwargs, "device": device})
    )


def module(info, sample, device):
    made, given = sample.constructor_input, sample.forward_input
    layer = info.module_cls(*made.args, **made.kwargs).to(device)
    args, kwargs = place((given.args, given.kwargs), device)
    yield from both_passes(lambda: layer(*args, **kwargs))


def trained(device):
    weights = [torch.nn.Parameter(torch.rand(4, 4).to(device)) for _ in range(2)]
    for each in weights:
        each.grad = torch.ones_like(each)
    return weights


def line(text, device):
    """On the device are `x`, `mask`, `row_mask`, `index`, `scalar` and the parameters that `trained()` gives."""
    torch.manual_seed(SEED)
    host, host_index = torch.rand(4, 4) + 0.1, torch.tensor([0, 2])
    names = {"host": host, "host_index": host_index, "host_mask": host > 0.5, "host_scalar": torch.tensor(2.0)}
    names |= place({name.removeprefix("host_"): x for name, x in names.items() if name != "host"}, device)
    names |= place({"x": host, "row_mask": host_index.repeat(2) > 0}, device)
    names |= {name: __import__(name) for name in ("torch", "copy", "io")}
    names |= {"nn": torch.nn, "F": torch.nn.functional, "numbers": np.array([0, 2]), "device": device}
    weights = trained(device)
    yield "line", lambda: exec(text, names | {"trained": lambda: weights})


def distribution(text, validates, device):
    names = vars(torch.distributions) | place({"p": torch.full((4,), 0.25), "square": torch.eye(4)}, device)
    made, drawn = [], []
    yield "make", lambda: made.append(eval(f"{text[:-1]}, validate_args={validates})", names))
    if made:
        yield "sample", lambda: drawn.append(made[0].sample())
        yield "log_prob", lambda: made[0].log_prob(drawn[0])
        yield "entropy", made[0].entropy


def optimizer(kind, options, device):
    stepper = kind(trained(device), **options)
    yield "first step", stepper.step
    yield "second step", stepper.step


def mixed_precision(kind, options, device):
    weights, scaler = trained(device), torch.amp.GradScaler(device)
    stepper, losses = kind(weights, **options), []
    with torch.autocast(device):
        yield "forward", lambda: losses.append((weights[0] @ weights[1]).float().sum())
    yield "backward", lambda: scaler.scale(losses[0]).backward()
    yield "unscale", lambda: scaler.unscale_(stepper)
    yield "step", lambda: scaler.step(stepper)
    yield "update", scaler.update
    yield "get_scale", scaler.get_scale


def chosen(name, samples):
    torch.manual_seed(SEED)
    samples = list(itertools.islice(samples(), SAMPLES_READ))
    return random.Random(f"{SEED} {name}").sample(samples, min(SAMPLES_KEPT, len(samples)))


def all_cases():
    """Each as its group, a label, and the function."""
    return [*sample_cases(), *line_cases(LINES), *training_cases()]


def sample_cases():
    from torch.testing._internal.common_methods_invocations import op_db  # slow to import
    from torch.testing._internal.common_modules import module_db

    for op in op_db:
        dtypes = op.supported_dtypes("cpu") & op.supported_dtypes("cuda")
        if dtype := next((each for each in (torch.float32, torch.int64, torch.complex64) if each in dtypes), None):
            samples = functools.partial(op.sample_inputs, "cpu", dtype, op.supports_autograd and dtype != torch.int64)
            for n, sample in enumerate(chosen(op.full_name, samples)):
                yield "operators", f"{op.full_name} {n}", functools.partial(operator, op, sample, spelling(op, sample))
    for info in module_db:
        samples = functools.partial(info.module_inputs_func, info, "cpu", torch.float32, True, True)
        for n, sample in enumerate(chosen(info.name, samples)):
            yield "modules", f"{info.name} {n}", functools.partial(module, info, sample)


def line_cases(path):
    return [("lines", text, functools.partial(line, text)) for text in statements(path.read_text())]


def training_cases():
    from torch.testing._internal.common_optimizers import optim_db

    for text, validates in itertools.product(statements(DISTRIBUTIONS), (True, False)):
        yield "distributions", f"{text} {validates}", functools.partial(distribution, text, validates)
    for info in optim_db:
        kind = info.optim_cls
        for options in [{}, *({each: True} for each in info.supported_impls if each != "differentiable")]:
            label = f"{kind.__name__} {options}"
            yield "optimizers", label, functools.partial(optimizer, kind, options)
            yield "AMP", f"AMP {label}", functools.partial(mixed_precision, kind, options)
