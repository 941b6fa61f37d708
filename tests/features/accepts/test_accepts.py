import asyncio
import dataclasses
import inspect

import numpy as np
import pytest
from oracle import BACKENDS, among, assert_same, jax, jnp, kind_of, make, mx, needs, read, tf, torch

import tensorbridge as bridge

A = np.arange(4, dtype=np.float32)
OTHERS = BACKENDS[1:]


@bridge.accepts("numpy")
def total(x, *more, scale: float = 1.0, **named) -> np.ndarray:
    """Adds up."""
    assert all(type(each) is np.ndarray for each in (x, *more, *named.values()))
    return sum([x, *more, *named.values()]) * np.float32(scale)


@pytest.mark.parametrize("callee", BACKENDS)
@pytest.mark.parametrize("caller", BACKENDS)
def test_nested_arguments_go_in_and_results_come_back(caller, callee):
    @bridge.accepts(callee)
    def double(batch, *, extra, label):
        assert kind_of(batch["x"][0]) == kind_of(extra) == callee
        return {"sum": batch["x"][0] + extra, "label": label}, 7

    for _ in range(2):
        result, seven = double({"x": [make(caller, A)]}, extra=make(caller, A), label="a")
        assert (kind_of(result["sum"]), result["label"], seven) == (caller, "a", 7)
        assert_same(result["sum"], A * 2)
        assert caller != "numpy" or result["sum"].flags.writeable


def test_the_function_keeps_its_face():
    assert (total.__name__, total.__doc__, total.__annotations__["scale"]) == ("total", "Adds up.", float)
    assert list(inspect.signature(total).parameters) == ["x", "more", "scale", "named"]


@pytest.mark.parametrize("caller", OTHERS)
def test_scalars_and_containers_without_arrays(caller):
    @bridge.accepts("numpy")
    def mean(x, weight, log):
        log.append("called")
        return x.mean() * np.float32(weight)

    log = []
    assert_same(mean(make(caller, A), np.float64(2), log), np.float32(3))
    assert log == ["called"]


@pytest.mark.parametrize("caller", OTHERS)
def test_methods_and_coroutines(caller):
    @dataclasses.dataclass
    class Model:
        weights: np.ndarray
        calls: int = 0

        @bridge.accepts("numpy")
        def apply(self, x):
            self.calls += 1
            return x * self.weights

        @bridge.accepts("numpy")
        async def later(self, x):
            await asyncio.sleep(0)
            return x * self.weights

        @bridge.accepts("numpy")
        @classmethod
        def of_class(cls, x):
            return x * x

        @staticmethod
        @bridge.accepts("numpy")
        def plain(x):
            return x * x

    model, x = Model(A), make(caller, A)
    for result in (model.apply(x), asyncio.run(model.later(x)), Model.of_class(x), model.plain(x)):
        assert kind_of(result) == caller and read(result).tolist() == [0, 1, 4, 9]
    assert model.calls == 1 and inspect.iscoroutinefunction(model.later)


@pytest.mark.parametrize("caller", OTHERS)
def test_mixed_frameworks_need_an_argument_to_follow(caller):
    with pytest.raises(bridge.InvalidArgumentError, match=f"x from numpy.*y from {caller}.*follow="):
        total(A, y=make(caller, A))
    add = bridge.accepts("numpy", follow="y")(lambda x, y: x + y)
    assert kind_of(add(A, make(caller, A))) == caller and kind_of(add(make(caller, A), y=A)) == "numpy"


@pytest.mark.parametrize("caller", among("torch", "mxnet"))
def test_in_place_and_ignored_arguments(caller):
    @bridge.accepts("numpy", inplace="out", ignore=["key"])
    def square(x, out, key):
        assert kind_of(key) == caller
        return np.multiply(x, x, out=out)

    out = make(caller, A * 0)
    assert square(make(caller, A), out, make(caller, A)) is out
    assert_same(out, A * A)


@needs("tensorflow")
def test_in_place_on_a_variable_and_on_a_constant():
    fill = bridge.accepts("numpy", inplace="out")(lambda out: out.fill(5))
    variable = tf.Variable(A)
    fill(variable)
    assert variable.numpy().tolist() == [5] * 4
    with pytest.raises(bridge.UnsupportedArrayError, match=r"argument out.*cannot borrow"):
        fill(tf.constant(A))


@pytest.mark.parametrize("caller", BACKENDS)
def test_options_apply_to_every_caller(caller):
    @bridge.accepts("numpy", dtype="int32", writable=True)
    def bump(x):
        x += 1
        return x

    for _ in range(2):
        assert_same(bump(make(caller, A)), np.int32([1, 2, 3, 4]))


@needs("pandas", "array_api_strict")
def test_other_libraries():
    import array_api_strict as xp
    import pandas as pd

    assert type(total(pd.Series([1.0]))) is np.ndarray
    assert type(total(xp.ones(2))) is type(xp.ones(2))


@needs("torch")
def test_an_assignment_to_a_lent_container_is_not_lost_in_silence():
    @bridge.accepts("numpy", inplace="totals")
    def add(totals, assigns):
        totals["a"] += 1
        if assigns:
            totals["a"] = totals["a"] + 1

    totals = {"a": torch.zeros(1), "name": "sum"}
    add(totals, False)
    assert totals["a"].tolist() == [1]
    with pytest.raises(bridge.UnsupportedArrayError, match=r"totals\['a'\]\[...\] = value"):
        add(totals, True)


def test_a_native_call_takes_the_short_way(monkeypatch):
    from tensorbridge._features.accepts import _accepts

    echo = bridge.accepts("numpy")(lambda *args, **kwargs: args[0])
    assert echo(A, print) is A
    monkeypatch.setattr(_accepts, "Call", None)
    assert echo(A, (0, 1), [A], print, None, options={"x": A}) is A


@pytest.mark.parametrize(
    ("declare", "words"),
    [
        (lambda: bridge.accepts("numpi"), "unknown backend"),
        (lambda: bridge.accepts(len), "name of a backend"),
        (lambda: bridge.accepts("numpy", grad=True), "cannot differentiate"),
        (lambda: bridge.accepts("numpy", order="Z"), "order="),
        (lambda: bridge.accepts("numpy", follow="z")(lambda x: x), "no argument 'z'"),
        (lambda: bridge.accepts("numpy", inplace="x", ignore="x")(lambda x: x), "both ignored and used"),
        (lambda: bridge.accepts("numpy")(lambda x: (yield x)), "generator"),
        (lambda: bridge.accepts("jax", grad=True, inplace="x")(lambda x: x), "inplace"),
    ],
)
def test_mistakes_show_at_decoration(declare, words):
    with pytest.raises(bridge.InvalidArgumentError, match=words):
        declare()


class TestAGradientIsNeverCutSilently:
    @needs("torch")
    def test_torch(self):
        x = torch.ones(2, requires_grad=True)
        with pytest.raises(bridge.GradientError, match=r"x is being differentiated.*grad=True"):
            total(x)
        with torch.autograd.forward_ad.dual_level(), pytest.raises(bridge.GradientError):
            total(torch.autograd.forward_ad.make_dual(torch.ones(2), torch.ones(2)))
        with pytest.raises(bridge.GradientError):
            bridge.accepts("torch", follow="y")(lambda x, y: x * y)(x, A[:2])
        with torch.no_grad():
            assert total(x).tolist() == [1, 1]

    @needs("jax")
    def test_jax(self):
        def loss(x):
            return total(x).sum()

        for derivative in (jax.grad(loss), jax.jit(jax.grad(loss)), jax.grad(jax.jit(loss)), jax.jacfwd(loss)):
            with pytest.raises(bridge.GradientError, match="grad=True"):
                derivative(jnp.ones(2))
        assert jax.jit(loss)(jnp.ones(2)) == 2
        assert jax.grad(lambda x: loss(jax.lax.stop_gradient(x)) * x.sum())(jnp.ones(2)).tolist() == [2, 2]

    @needs("tensorflow")
    def test_tensorflow(self):
        x = tf.Variable([1.0, 2.0])
        compiled = tf.function(lambda v: total(v))
        assert total(x).numpy().tolist() == compiled(x).numpy().tolist() == [1, 2]
        for function in (total, compiled):
            with pytest.raises(bridge.GradientError), tf.GradientTape() as tape:
                tape.gradient(function(x), x)

    @needs("mxnet")
    def test_mxnet(self):
        x = mx.np.ones(2)
        x.attach_grad()
        with mx.autograd.record(), pytest.raises(bridge.GradientError):
            total(x * 2)
