"""Calls on which to compare `watch` with torch's CUDA code: torch's own test samples, and lines as people write them.

A case is a function of a device. It prepares its inputs there, and then yields each call to be judged, with a label.
"""

import functools
import itertools
import random
import zlib

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.common_optimizers import optim_db
from torch.utils._pytree import tree_leaves, tree_map_only

SAMPLES_READ, SAMPLES_KEPT = 40, 4
SEED = 21

# Each runs with the names that `line` gives it.
LINES = """
x[index]; x[host_index]; x[[0, 2]]; x[mask]; x[host_mask]; x[row_mask]; x[:, index]; x[index, index]; x[0]; x[1:]
x[x[0].argmax()]; x[host_index[0]]; x[numbers]; x[True]; x[..., None]; x[index[0], 1]; x[index, host_index]
x[row_mask, 0]; x[: index[0]]; x[host_mask[0]]; x[index[:0]]; host[host_index]; x[[True, False, True, False]]
x[index] = 1.0; x[index] = x[:2]; x[index] = scalar; x[index] = host_scalar; x[host_index] = x[:2]; x[[0, 1]] = 0
x[mask] = 0; x[mask] = scalar; x[mask] = host_scalar; x[host_mask] = 0; x[row_mask] = x[0]; x[row_mask, 0] = 1
x[:, row_mask] = 0; x[0] = 1.0; x[0, 0] = 1.0; x[0, 0] = scalar; x[0] = host[0]; x[:] = 0; x[0, 0] = host_scalar
x[index] += 1; x[mask] += 1; x[0] += 1; x[index, index] = 0; x[index[0]] = 0; host[0] = x[0]; host[0, 0] = scalar
x[0] = scalar; x[0] = host_scalar; x[:, index] = 0; x[1:, 1:] = 2; x[..., 0] = True; scalar[()] = 1
x.index_put_((index,), x[:2], accumulate=True); x.index_fill_(0, index, 1.0); x.index_fill_(0, index, scalar)
x.masked_fill_(mask, scalar); x.masked_fill_(mask, host_scalar); x.fill_(scalar); x.fill_(host_scalar)
torch.tensor([1.0], device=device); torch.tensor(1.0, device=device); torch.tensor([], device=device)
torch.tensor(numbers, device=device); torch.as_tensor(numbers, device=device); torch.as_tensor(host, device=device)
torch.as_tensor(x, device=device); torch.as_tensor(x, device="cpu"); torch.asarray(host, device=device)
torch.tensor([scalar, scalar]); torch.tensor(host, device=device); torch.tensor(x); torch.asarray([1], device=device)
torch.zeros(3, device=device); torch.full((3,), 2.0, device=device); torch.full((3,), scalar, device=device)
torch.arange(4, device=device); torch.arange(index[1], device=device); torch.linspace(0, 1, 4, device=device)
torch.eye(3, device=device); torch.randperm(5, device=device); torch.randint(5, (3,), device=device)
torch.scalar_tensor(1.0, device=device); torch.zeros(index[1]); torch.randn(3, device=device); torch.ones_like(x)
x.new_tensor([1.0]); x.new_tensor(host); host.new_tensor([1.0]); x.new_full((2,), 1.0); x.new([1.0]); x.new_zeros(2)
host.to(device); host.to(device, non_blocking=True); host.to(x); host.to(device, torch.float16); host.type_as(x)
x.type_as(host); x.type_as(index); x.to(host); x.cpu(); x.to("cpu"); x.to("cpu", non_blocking=True); x.to(device)
x.half(); x.to(torch.float64); x.copy_(host); x.copy_(host, non_blocking=True); host.copy_(x); x.copy_(host_scalar)
torch.from_numpy(numbers).to(device); host_scalar.to(device); host[:0].to(device); x.to(device="cpu"); x.clone()
x.tolist(); x[:0].tolist(); scalar.item(); float(scalar); bool(scalar); repr(x); f"{scalar:.2f}"; len(x); list(x)
x.numpy(force=True); 1.0 in x; range(index[1]); max(scalar, scalar + 1); [1, 2, 3][index[0]]; copy.deepcopy(x)
x * host_scalar; host_scalar + x; x > host_scalar; x ** host_scalar; 2 ** x; 1 / x; 1 - x; x.clamp(min=scalar)
torch.where(mask, x, 0.0); torch.where(mask, 1.0, 0.0); torch.where(mask, x, host_scalar); torch.where(mask)
torch.add(x, x, alpha=scalar); x.lerp(x, scalar); x.view(index[1], -1); x.topk(index[1]); x.split([1, 3])
x.repeat_interleave(2); x[:2].repeat_interleave(index, 0); x[:2].repeat_interleave(index, 0, output_size=2)
F.one_hot(index); F.one_hot(index, 4); F.cross_entropy(x[:2], index); F.embedding(index, x, max_norm=1.0)
torch.multinomial(x, 1); torch.multinomial(x, 2, True); torch.normal(x, x); torch.normal(x, 1.0); torch.bernoulli(x)
torch.isin(index, index); torch.bincount(index, minlength=4); torch.nonzero_static(mask, size=2); x.to_sparse()
nn.utils.clip_grad_norm_(trained(), 1.0); nn.utils.clip_grad_norm_(trained(), 1.0, error_if_nonfinite=True)
nn.utils.clip_grad_value_(trained(), 1.0); nn.utils.parameters_to_vector(trained()); torch._assert_async(scalar)
nn.utils.rnn.pad_sequence([x, x[:2]]); nn.utils.rnn.pack_padded_sequence(x, [4, 3, 2, 1])
nn.utils.rnn.pack_padded_sequence(x, [1, 3, 2, 4], enforce_sorted=False); torch.save(x, io.BytesIO())
"""
DISTRIBUTIONS = """
Bernoulli(p); Beta(p, p); Binomial(4, p); Categorical(logits=p); Cauchy(p, p); Chi2(p); Dirichlet(p); Exponential(p)
Gamma(p, p); Geometric(p); Gumbel(p, p); HalfNormal(p); Laplace(p, p); LogNormal(p, p); Multinomial(3, p); Normal(p, p)
Normal(p, 1.0); OneHotCategorical(p); Poisson(p); StudentT(p); Uniform(p, p + 1); Weibull(p, p); Pareto(p, p)
MultivariateNormal(p, square); MultivariateNormal(p, scale_tril=square); NegativeBinomial(p, p); Kumaraswamy(p, p)
"""


def part_of(name):
    """The seeded split. An operator's variants, and its forward and backward passes, stay together."""
    return ("first", "first", "second", "third")[zlib.crc32(f"{SEED} {name}".encode()) % 4]


def statements(text):
    return [each.strip() for row in text.strip().splitlines() for each in row.split(";")]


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


def cases(parts):
    """Each as its group, the name by which it is split, a label, and the function."""
    for op in (op for op in op_db if part_of(op.name) in parts):
        dtypes = op.supported_dtypes("cpu") & op.supported_dtypes("cuda")
        if dtype := next((each for each in (torch.float32, torch.int64, torch.complex64) if each in dtypes), None):
            samples = functools.partial(op.sample_inputs, "cpu", dtype, op.supports_autograd and dtype != torch.int64)
            for n, sample in enumerate(chosen(op.full_name, samples)):
                case = functools.partial(operator, op, sample, spelling(op, sample))
                yield "operators", op.name, f"{op.full_name} {n}", case
    for info in (info for info in module_db if part_of(info.name) in parts):
        samples = functools.partial(info.module_inputs_func, info, "cpu", torch.float32, True, True)
        for n, sample in enumerate(chosen(info.name, samples)):
            yield "modules", info.name, f"{info.name} {n}", functools.partial(module, info, sample)
    yield from (case for case in written_cases() if part_of(case[1]) in parts)


def written_cases():
    for text in statements(LINES):
        yield "lines", text, text, functools.partial(line, text)
    for text, validates in itertools.product(statements(DISTRIBUTIONS), (True, False)):
        name = text.partition("(")[0]
        yield "distributions", name, f"{text} {validates}", functools.partial(distribution, text, validates)
    for info in optim_db:
        kind = info.optim_cls
        for options in [{}, *({each: True} for each in info.supported_impls if each != "differentiable")]:
            name, label = kind.__name__, f"{kind.__name__} {options}"
            yield "optimizers", name, label, functools.partial(optimizer, kind, options)
            yield "AMP", name, f"AMP {label}", functools.partial(mixed_precision, kind, options)
