"""torch's own samples of its modules, called from JAX under each transform, against the same in torch.

A seeded choice runs with every change, and all of them before a release.
"""

import copy
import functools
import random

import numpy as np
import pytest
from oracle import jax, needs, torch, x64

import tensorbridge as bridge

pytestmark = [needs("torch", "jax", "expecttest"), pytest.mark.once, pytest.mark.filterwarnings("ignore")]

PARTS = 40
CHOSEN = 12
# What torch computes and we refuse with an error of ours, by module and way.
REFUSED = {
    ("nn.CTCLoss", "under jit"): "result_shapes=",  # sample lengths of zero do not fit its targets
    ("nn.LinearCrossEntropyLoss", "second order"): "torch cannot compute",  # its chunks are written with out=
}


@functools.cache
def samples():
    """The first of each module, mode and dtype come first, so that a short run has many kinds."""
    from torch.testing._internal.common_modules import module_db

    torch.manual_seed(0)
    found = [
        (n, f"{info.name} {dtype} training={training} sample {n}", info, sample, dtype, training)
        for info in module_db
        for dtype in (torch.float64, torch.complex128)
        if dtype in info.dtypes
        for training in ((True, False) if info.train_and_eval_differ else (True,))
        for n, sample in enumerate(
            info.module_inputs_func(info, device="cpu", dtype=dtype, requires_grad=False, training=training)
        )
        if sample.forward_input is not None
    ]
    random.Random(0).shuffle(found)
    return [each[1:] for each in sorted(found, key=lambda each: each[0] > 0)]


def is_inexact(x):
    return isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())


def both_functions(info, sample, dtype, training):
    """The module as a function of its parameters and its real or complex arguments: in torch, in JAX, and those."""
    tree = torch.utils._pytree
    torch.manual_seed(0)
    module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs).to(dtype)
    arguments = sample.forward_input.args, sample.forward_input.kwargs
    if info.is_lazy:
        module(*arguments[0], **arguments[1])
    alone, f = copy.deepcopy(module.train(training)), bridge.as_function(module, "jax")
    leaves, structure = tree.tree_flatten(arguments)
    places, names = [n for n, x in enumerate(leaves) if is_inexact(x)], list(f.params)

    def split(values, constants):
        given = dict(zip(places, values[len(names) :], strict=True))
        args, kwargs = tree.tree_unflatten([given.get(n, x) for n, x in enumerate(constants)], structure)
        return dict(zip(names, values, strict=False)), args, kwargs

    def native(*values):
        params, args, kwargs = split([x.clone() for x in values], leaves)
        state = {name: x.clone() for name, x in alone.named_buffers()}
        torch.manual_seed(0)
        result = torch.func.functional_call(alone, params | state, tuple(args), kwargs)
        return tuple(filter(is_inexact, tree.tree_leaves(result))), [state[name] for name in f.state if name in state]

    def ours(*values):
        params, args, kwargs = split(values, bridge.convert_tree(leaves, "jax"))
        result, state = f(params, f.state, *args, seed=0, **kwargs)
        buffers = [x for name, x in state.items() if name in dict(alone.named_buffers())]
        return tuple(y for y in jax.tree.leaves(result) if y.dtype.kind in "fc"), buffers

    # Not the module's own values, which a wrong run could use unnoticed.
    params = [alone.get_parameter(name).detach() * 0.9 + 0.01 for name in names]
    return native, ours, (*params, *(leaves[n].detach().contiguous() for n in places))


def where_defined(results, derivatives):
    """NaN where the result is: outside a function's domain, torch's two modes give different derivatives."""
    return tuple(derivative + 0 * y for y, derivative in zip(results, derivatives, strict=True))


def ways(native, ours, values):
    """For each transform, a function of torch, the same of JAX, and their argument."""
    functional = torch.autograd.functional
    tangents, cotangents = (tuple(map(torch.randn_like, each)) for each in (values, native(*values)[0]))
    # Other rows than these could be outside a loss's domain.
    rows = tuple(torch.stack([x, x * 0.5]) for x in values)
    in_jax = bridge.convert_tree((tangents, cotangents), "jax")

    def torch_vjp(*values):
        conjugates = tuple(g.conj() for g in cotangents)
        return tuple(g.conj() for g in functional.vjp(lambda *xs: native(*xs)[0], values, conjugates, True)[1])

    def torch_jvp(function, *values):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return functional.jvp(function, values, tangents)[1]

    def torch_vmap(*rows):
        return tuple(map(torch.stack, zip(*(native(*row)[0] for row in zip(*rows, strict=True)), strict=True)))

    def outputs(*values):
        return ours(*values)[0]

    def jax_vjp(*values):
        return jax.vjp(outputs, *values)[1](in_jax[1])

    return {
        "values": (native, ours, values),
        "vjp": (torch_vjp, jax_vjp, values),
        "jvp": (
            lambda *xs: where_defined(native(*xs)[0], torch_jvp(lambda *xs: native(*xs)[0], *xs)),
            lambda *xs: where_defined(*jax.jvp(outputs, xs, in_jax[0])),
            values,
        ),
        "vmap": (torch_vmap, jax.vmap(outputs), rows),
        "second order": (
            functools.partial(torch_jvp, torch_vjp),
            lambda *xs: jax.jvp(jax_vjp, xs, in_jax[0])[1],
            values,
        ),
    }


def difference(found, expected):
    found, expected = jax.tree.leaves(found), jax.tree.leaves(expected)
    if len(found) != len(expected):
        return f"{len(found)} results for {len(expected)}"
    for y, right in zip(map(np.asarray, found), expected, strict=True):
        right = right.detach().resolve_conj().numpy()
        if y.shape != right.shape or not np.allclose(y, right, rtol=1e-6, atol=1e-8, equal_nan=True):
            return f"{y.ravel()[:3]} of shape {y.shape} for {right.ravel()[:3]} of shape {right.shape}"
    return None


def is_known_refusal(name, way, error):
    words = REFUSED.get((name.split()[0], way))
    return words is not None and isinstance(error, bridge.BridgeError) and words in str(error)


def faults(name, *sample):
    """Where torch has no such derivative, we may refuse, or pass on its own refusal."""
    right, given, refusals = {}, {}, set()
    for way, (native, ours, values) in ways(*both_functions(*sample)).items():
        try:
            expected = native(*values)
        except RuntimeError as error:
            expected = None
            refusals.add(str(error))
        arrays = bridge.convert_tree(values, "jax")
        try:
            found = jax.block_until_ready(ours(*arrays))
        except Exception as error:
            may_refuse = expected is None or is_known_refusal(name, way, error)
            if not (may_refuse and isinstance(error, bridge.BridgeError)) and str(error) not in refusals:
                yield f"{name}, {way}: {type(error).__name__}: {str(error)[:300]}"
            continue
        if expected is not None and (wrong := difference(found, expected)):
            yield f"{name}, {way}: {wrong}"
        elif expected is not None:
            right[way], given[way] = (ours, expected), arrays
    try:
        compiled = jax.block_until_ready(
            jax.jit(lambda given: {way: right[way][0](*given[way]) for way in right})(given)
        )
    except Exception as error:
        if not is_known_refusal(name, "under jit", error):
            yield f"{name}, under jit: {type(error).__name__}: {str(error)[-300:]}"
        return
    for way, (_, expected) in right.items():
        if wrong := difference(compiled[way], expected):
            yield f"{name}, {way} under jit: {wrong}"


def assert_right(chosen):
    with x64(), bridge.policy(sync="allow"):
        found = [fault for each in chosen for fault in faults(*each)]
    jax.clear_caches()
    assert chosen and not found, "\n".join(found)


def test_a_seeded_choice():
    assert_right(samples()[:CHOSEN])


@pytest.mark.release
@pytest.mark.parametrize("part", range(PARTS))
def test_all(part):
    assert_right(samples()[part::PARTS])
