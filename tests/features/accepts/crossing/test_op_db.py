"""torch's own samples of its operators, called from JAX under each transform, against the same in torch.

A seeded choice runs with every change, and all of them before a release.
"""

import contextlib
import functools
import random
import zlib

import pytest
from oracle import jax, needs, torch, x64

import tensorbridge as bridge

pytestmark = [needs("torch", "jax", "expecttest"), pytest.mark.once, pytest.mark.filterwarnings("ignore")]

PARTS = 40
CHOSEN = 12
ONCE_WRONG = [("linalg.pinv", "complex128"), ("pow", "float64"), ("float_power", "float64")]
UNINITIALISED = ("empty", "new_empty", "resize_")
# torch's forward rules contradict its backward pass. Ours is then the backward pass's, as docs/gradients.md says.
MODES_DISAGREE = {
    *("linalg.cholesky", "linalg.cholesky_ex", "cholesky_inverse", "linalg.eigh float64", "triangular_solve"),
    *("svd", "linalg.svd", "svd_lowrank", "pca_lowrank", "as_strided_scatter", "scatter_reduce.prod"),
    *(
        f"nn.functional.{name}"
        for name in ("embedding", "max_unpool1d", "max_unpool2d", "linear_cross_entropy.chunked")
    ),
}
REFUSED = {("nn.functional.linear_cross_entropy.chunked_none", "second order")}  # its chunks are written with out=


@functools.cache
def operators():
    """By name and dtype, in a seeded order, so that each part is a fair sample."""
    from torch.testing._internal.common_methods_invocations import op_db

    found = [
        ((op.full_name, name), op)
        for op in op_db
        for name in ("float64", "complex128")
        if op.supports_dtype(getattr(torch, name), "cpu") and not op.name.startswith(UNINITIALISED)
    ]
    random.Random(0).shuffle(found)
    return dict(found)


def is_dense(x):
    return isinstance(x, torch.Tensor) and x.layout is torch.strided and x.dtype is not torch.complex32


def is_inexact(x):
    return x.is_floating_point() or x.is_complex()


def flat(op, sample):
    """The operator as a function of the sample's tensors, and those."""
    leaves, structure = torch.utils._pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [n for n, x in enumerate(leaves) if is_dense(x)]

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        first, args, kwargs = structure.unflatten([given.get(n, x) for n, x in enumerate(leaves)])
        results = torch.utils._pytree.tree_leaves(op(first, *args, **kwargs))
        return [torch.as_tensor(y) for y in results if isinstance(y, torch.Tensor | int | float | complex)]

    return function, [leaves[n].detach().resolve_conj().resolve_neg().contiguous().clone() for n in places]


def choose_sample(op, dtype):
    """One with some values in it, that torch itself can run."""
    seed = zlib.crc32(op.full_name.encode())
    torch.manual_seed(seed)
    samples = [flat(op, sample) for sample in op.sample_inputs("cpu", dtype)]
    random.Random(seed).shuffle(samples)
    for function, tensors in sorted(samples, key=lambda each: not each[1] or each[1][0].numel() < 2):
        with contextlib.suppress(Exception):
            results = function(*(x.clone() for x in tensors))
            if tensors and results and all(map(is_dense, results)):
                return function, tensors, results
    return None


def ways(function, crossed, tensors, results, is_random, modes_disagree):
    """For each transform: torch's answer, and a function of JAX arrays that should give it."""
    varied, counted = ([n for n, x in enumerate(each) if is_inexact(x)] for each in (tensors, results))
    primals = [tensors[n] for n in varied]
    tangents, cotangents = ([torch.randn_like(x) for x in each] for each in (primals, [results[n] for n in counted]))

    def partial(f, arrays, prepare):
        def of_primals(*values):
            given = dict(zip(varied, values, strict=True))
            outputs = f(*(prepare(given.get(n, x)) for n, x in enumerate(arrays)))
            return [outputs[n] for n in counted]

        return of_primals

    def pull_back(outputs, leaves, seeds):
        """In JAX's convention for complex numbers."""
        pairs = [(y, g.conj()) for y, g in zip(outputs, seeds, strict=True) if y.requires_grad]
        ends, seeds = zip(*pairs, strict=True) if pairs else ((), ())
        found = torch.autograd.grad(ends, leaves, seeds, create_graph=True, allow_unused=True) if pairs else ()
        found = found or [None] * len(leaves)
        return [torch.zeros_like(x) if g is None else g.to_dense().conj() for g, x in zip(found, leaves, strict=True)]

    def native_vjp(order):
        leaves = [x.clone().requires_grad_() for x in primals]
        gradients = pull_back(native(*leaves), leaves, cotangents)
        return gradients if order == 1 else pull_back(gradients, leaves, tangents)

    def vjp(arrays, values):
        return list(jax.vjp(partial(crossed, arrays, lambda x: x), *values)[1](as_numpy(cotangents)))

    def second(*arrays):
        return jax.vjp(lambda *values: vjp(arrays, values), *(arrays[n] for n in varied))[1](as_numpy(tangents))

    def jvp(*arrays):
        return jax.jvp(partial(crossed, arrays, lambda x: x), [arrays[n] for n in varied], as_numpy(tangents))[1]

    def native_jvp():
        run = torch.autograd.functional.jvp if modes_disagree else torch.func.jvp
        return run(lambda *values: tuple(native(*values)), tuple(primals), tuple(tangents))[1]

    def native_vmap():
        columns = zip(*(function(*(x[n].clone() for x in rows)) for n in range(2)), strict=True)
        return [torch.stack(column) for column in columns]

    native = partial(function, tensors, torch.clone)
    rows = [torch.stack([x, 0.9 * x if is_inexact(x) else x]) for x in tensors]
    yield "values", lambda: results, crossed
    if not is_random:  # each row would draw its own numbers
        yield "vmap", native_vmap, lambda *arrays: jax.vmap(crossed)(*as_numpy(rows))
    if varied and counted:
        yield "vjp", lambda: native_vjp(1), lambda *arrays: vjp(arrays, [arrays[n] for n in varied])
        yield "jvp", native_jvp, jvp
        yield "second order", lambda: native_vjp(2), second


def as_numpy(tensors):
    return bridge.convert_tree([x.detach() for x in tensors], "numpy")


def difference(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        try:
            bridge.testing.assert_close(ours, theirs.detach().to_dense(), rtol=1e-6, atol=1e-7)
        except AssertionError as error:
            return " ".join(str(error).split())[:200]
    return None


def faults(name, dtype):
    """What is wrong with one operator. Where torch has no answer, ours may be any but a raw error."""
    op = operators()[name, dtype]
    chosen = choose_sample(op, getattr(torch, dtype))
    if chosen is None:
        return
    function, tensors, results = chosen
    is_random = "wrapper_set_seed" in getattr(getattr(op.op, "__code__", None), "co_names", ())
    declared = [(tuple(y.shape), y.dtype) for y in results]  # our own samples suit only some operators
    crossed = bridge.accepts("torch", grad=True, result_shapes=lambda *arrays: declared)(function)
    arrays, right, refusals = bridge.convert_tree(tensors, "jax"), {}, set()
    modes_disagree = not MODES_DISAGREE.isdisjoint({name, f"{name} {dtype}"})
    for way, native, ours in ways(function, crossed, tensors, results, is_random, modes_disagree):
        expected = None
        try:
            expected = native()
        except Exception as error:
            refusals.add(str(error))
        try:
            found = jax.block_until_ready(ours(*arrays))
        except Exception as error:
            # JAX does not say which mode will follow, so a jvp meets torch's own refusal of reverse mode too.
            is_fair = (expected is None or (name, way) in REFUSED) and isinstance(error, bridge.BridgeError)
            if not is_fair and str(error) not in refusals:
                yield f"{name} {dtype} {way}: {type(error).__name__}: {str(error)[:200]}"
            continue
        if expected is not None and (wrong := difference(found, expected)):
            yield f"{name} {dtype} {way}: {wrong}"
        elif expected is not None:
            right[way] = ours, expected
    try:
        compiled = jax.block_until_ready(jax.jit(lambda *xs: {way: right[way][0](*xs) for way in right})(*arrays))
    except Exception as error:
        yield f"{name} {dtype} under jit: {type(error).__name__}: {str(error)[-300:]}"
        return
    for way, (_, expected) in right.items():
        if wrong := difference(compiled[way], expected):
            yield f"{name} {dtype} {way} under jit: {wrong}"


def assert_right(keys):
    with x64(), bridge.policy(sync="allow"):
        found = [fault for key in keys for fault in faults(*key)]
    jax.clear_caches()
    assert keys and not found, "\n".join(found)


def test_a_seeded_choice():
    assert_right([*ONCE_WRONG, *list(operators())[:CHOSEN]])


@pytest.mark.release
@pytest.mark.parametrize("part", range(PARTS))
def test_all(part):
    assert_right(list(operators())[part::PARTS])
