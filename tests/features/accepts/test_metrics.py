"""`accepts` on everyday metrics: lists, mixed arguments, stopped gradients, scalars and generators."""

import asyncio
import contextlib
import io

import numpy as np
import pytest
from oracle import BACKENDS, among, assert_same, jax, jnp, kind_of, make, mx, needs, read, tf, torch

import tensorbridge as bridge

A = np.float32([1, 2, 3])
OTHERS = BACKENDS[1:]
DIFFERENTIABLE = among("torch", "jax", "tensorflow")


def error_in(callee, **arguments):
    @bridge.accepts(callee, arrays=("y_true", "y_pred", "weight"), **arguments)
    def error(y_true, y_pred, weight=None, axes=(0,), power=1):
        assert kind_of(y_true) == kind_of(y_pred) == callee and (axes, type(power)) == ((0,), int)
        assert weight is None or kind_of(weight) == callee
        with mx.util.np_shape() if callee == "mxnet" else contextlib.nullcontext():  # or it has no 0-d arrays
            return y_pred - y_true if weight is None else (y_pred - y_true) * weight

    return error


@pytest.mark.parametrize("callee", BACKENDS)
def test_lists_and_numbers_become_arrays_and_give_numpy(callee):
    error = error_in(callee, dtype="float32")
    for _ in range(2):
        for result in (error([1, 1, 1], range(2, 5), None, (0,), 1), error(1, y_pred=(2, 3, 4), weight=np.int8(1))):
            assert type(result) is np.ndarray
            assert_same(result, A)


@pytest.mark.parametrize("callee", BACKENDS)
@pytest.mark.parametrize("caller", BACKENDS)
def test_a_number_belongs_to_no_framework(caller, callee):
    error, x = error_in(callee), make(caller, A)
    for _ in range(2):
        assert_same(error(x, x), A * 0)
        result = error(np.float32(1), x, weight=np.float32(2))
        assert kind_of(result) == caller and read(result).tolist() == [0, 2, 4]
    assert kind_of(error_in(callee, dtype="float32")(x, x, 2)) == caller


@pytest.mark.parametrize("caller", OTHERS)
def test_a_list_of_arrays_keeps_their_framework(caller):
    rows = [make(caller, A), make(caller, A)]
    for callee in ("numpy", caller):
        result = error_in(callee)(make(caller, A * 0), rows)
        assert kind_of(result) == caller
        assert_same(result, np.stack([A, A]))


@needs("torch", "jax")
def test_a_list_of_tensors_keeps_its_gradient():
    x = torch.ones(2, requires_grad=True)
    error_in("jax", grad=True)(np.float32(0), [x, 2 * x]).sum().backward()
    assert x.grad.tolist() == [3, 3]
    with pytest.raises(bridge.GradientError, match="detach=True"):
        error_in("numpy")(0, [x, x])
    assert jax.jit(jax.grad(lambda y: error_in("torch", grad=True)(1, [y, 2 * y]).sum()))(1.0) == 3
    with pytest.raises(bridge.InvalidArgumentError, match=r"argument y_pred.*torch and jax"):
        error_in("numpy")(0, [torch.ones(()), jnp.ones(())])


def test_variadic_arguments_text_and_mistakes_in_a_list():
    dtypes = bridge.accepts("numpy", arrays="xs")(lambda *xs: [getattr(x, "dtype", x) for x in xs])
    assert dtypes([True], ["a"], "balanced", None) == [bool, "U1", "balanced", None]
    with pytest.raises(bridge.UnsupportedArrayError, match=r"argument xs.*ragged"):
        dtypes([[1], [1, 2]])


@pytest.mark.parametrize("callee", among("torch", "jax", "tensorflow"))
def test_literals_reaches_only_the_named_arguments(callee):
    error = error_in(callee, literals="native")
    assert_same(error([0.0], [1.0, 2.0, 3.0], power=1), A)
    for caller in BACKENDS:
        assert_same(error(make(caller, A * 0), make(caller, A), power=1), A)


@pytest.mark.parametrize("callee", BACKENDS)
@pytest.mark.parametrize("caller", OTHERS)
def test_numpy_and_lists_give_way(caller, callee):
    follows, x = error_in(callee, mixed="follow", dtype="float32"), make(caller, A)
    for labels in (A, A.tolist()):
        for result in (follows(labels, x), follows(x, y_pred=labels)):
            assert kind_of(result) == caller
            assert_same(result, A * 0)
        with pytest.raises(bridge.InvalidArgumentError, match='mixed="follow"'):
            error_in(callee)(labels, x)
    assert type(follows(A, A.tolist())) is np.ndarray


@needs("torch", "jax")
def test_two_frameworks_do_not():
    for mixed in ("raise", "follow"):
        with pytest.raises(bridge.InvalidArgumentError, match=r"follow=\.\.\.\)\.$"):
            error_in("numpy", mixed=mixed)(A, torch.ones(3), jnp.ones(3))
    assert kind_of(error_in("numpy", mixed="follow", follow="weight")(A, torch.ones(3), jnp.ones(3))) == "jax"
    assert jax.jit(lambda x: error_in("numpy", mixed="follow")([1, 2, 3], x))(jnp.ones(3)).tolist() == [0, -1, -2]


@needs("pandas", "polars", "pyarrow", "torch")
@pytest.mark.parametrize("options", [{}, {"dtype": "float64"}, {"writable": True}])
def test_a_scalar_has_one_type_for_every_numpy_like_caller(options):
    import pandas as pd
    import polars as pl
    import pyarrow as pa

    mean = bridge.accepts("numpy", arrays="x", **options)(lambda x: (x.mean(), {"any": x.any()}))
    in_torch = bridge.accepts("torch", arrays="x", **options)(lambda x: x.mean())
    for kind in (np.array, list, pd.Series, pl.Series, pa.array):
        value, more = mean(kind([1.0, 2.0]))
        assert (type(value), value, type(more["any"])) == (np.float64, 1.5, np.bool_)
        assert type(in_torch(kind([1.0, 2.0]))) is np.ndarray
    assert kind_of(error_in("numpy", mixed="follow")(pd.Series(A), torch.ones(3))) == "torch"


@pytest.mark.parametrize("callee", ["numpy", *DIFFERENTIABLE])
class TestDetach:
    """The derivative of x * stopped(x) is x. If the gradient went through, it would be 2x."""

    def product(self, callee):
        stopped = bridge.accepts(callee, detach=True, arrays="x")(lambda x, scale=1: x * scale)
        return lambda x: x[0] * stopped(x)[0] + x[1] * stopped(x=[x[1]], scale=1)[0]

    @needs("torch")
    def test_torch(self, callee):
        product, x = self.product(callee), torch.tensor([2.0, 3.0], requires_grad=True)
        with bridge.policy(sync="allow"):
            product(x.detach())
            assert torch.autograd.grad(product(x), x)[0].tolist() == torch.func.grad(product)(x).tolist() == [2, 3]
            assert torch.func.jvp(product, (x,), (torch.ones(2),))[1] == 5

    @needs("jax")
    def test_jax(self, callee):
        product = self.product(callee)
        for derive in (jax.grad, jax.jacfwd, lambda f: jax.jit(jax.grad(f)), lambda f: jax.grad(jax.jit(f))):
            with bridge.policy(sync="allow"):
                assert derive(product)(jnp.float32([2, 3])).tolist() == [2, 3]

    @needs("tensorflow")
    def test_tensorflow(self, callee):
        product, x = self.product(callee), tf.Variable([2.0, 3.0])
        for function in (product, tf.function(product, autograph=False)):
            with tf.GradientTape() as tape:
                y = function(x)
            assert tape.gradient(y, x).numpy().tolist() == [2, 3]


@needs("mxnet")
def test_detach_in_mxnet():
    x = mx.np.array([2.0])
    x.attach_grad()
    with mx.autograd.record():
        y = x * bridge.accepts("numpy", detach=True, sync="allow")(lambda x: x * 1)(x)
    y.backward()
    assert x.grad.tolist() == [2]


@needs("torch")
def test_detach_stays_in_a_compiled_graph_and_never_hides_a_write():
    stopped = bridge.accepts("torch", detach=True, arrays="x", ignore="live")(lambda x, more, live: x * more[0] * live)
    x = torch.tensor(2.0, requires_grad=True)
    compiled = torch.compile(lambda x: stopped(x, [x], live=x), fullgraph=True, backend="eager")
    assert torch.autograd.grad(compiled(x), x)[0] == 4
    with pytest.raises(bridge.UnsupportedArrayError, match="writes in place"):
        bridge.accepts("numpy", detach=True, inplace="out")(lambda out: out.fill(0))(x)


@pytest.mark.parametrize("caller", OTHERS)
def test_iterators_are_converted_as_they_run(caller):
    log = []

    def steps(x):
        try:
            log.append((yield {"x": x}))
            yield x + 1
            return x + 2
        finally:
            log.append("closed")

    x, start = make(caller, A), bridge.accepts("numpy")(lambda x: steps(x))
    generator = start(x)
    assert kind_of(next(generator)["x"]) == kind_of(generator.send("sent")) == caller and log == ["sent"]
    with pytest.raises(StopIteration) as end:
        next(generator)
    assert kind_of(end.value.value) == caller
    generator = start(x)
    next(generator), generator.close()
    assert log == ["sent", "closed", "closed"]

    file, mine = io.StringIO(), iter([A])
    result = bridge.accepts("numpy")(lambda x, given: (x, map(np.negative, [x]), file, given))(x, mine)
    assert [kind_of(result[0]), *map(kind_of, result[1])] == [caller] * 2 and result[2:] == (file, mine)

    async def later(x):
        yield x

    async def collect():
        return [kind_of(item) async for item in bridge.accepts("numpy")(lambda x: later(x))(x)]

    assert asyncio.run(collect()) == [caller]


@needs("torch", "jax", "tensorflow")
def test_or_refused_where_they_would_run_too_late():
    def rows(x):
        return (row for row in x)

    for call in (
        lambda: bridge.accepts("numpy", inplace="x")(rows)(torch.ones(2)),
        lambda: bridge.accepts("jax", grad=True)(rows)(torch.ones(2, requires_grad=True)),
        lambda: jax.jit(bridge.accepts("numpy")(rows))(jnp.ones(2)),
        lambda: tf.function(lambda x: bridge.accepts("numpy")(rows)(x), autograph=False)(tf.ones(2)),
    ):
        with pytest.raises(bridge.UnsupportedArrayError, match=r"generator would run after the call.*Return a list"):
            call()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"grad": True, "detach": True}, "Pass one of them"),
        ({"detach": "yes"}, "detach="),
        ({"mixed": True}, "mixed="),
        ({"arrays": "z"}, "no argument 'z'"),
        ({"arrays": "x", "ignore": "x"}, "both ignored and used"),
        ({"arrays": "x", "inplace": "x"}, "would be lost"),
        ({"literals": "native"}, "arrays= names"),
    ],
)
def test_mistakes_show_at_decoration(arguments, words):
    with pytest.raises(bridge.InvalidArgumentError, match=words):
        bridge.accepts("jax", **arguments)(lambda x: x)
