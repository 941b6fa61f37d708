"""Derivatives that others bring: a rule given with vjp=, and a plug-in's autodiff."""

import numpy as np
import pytest
from derivatives import ops
from oracle import among, jax, jnp, needs, run_python, torch, x64
from test_gradients import gradients

import tensorbridge as bridge

CALLERS = pytest.mark.parametrize("caller", among("torch", "jax", "tensorflow"))
A, B = np.array([[3.0, 1.0], [0.5, 2.0]]), np.array([1.0, -2.0])

pytestmark = pytest.mark.filterwarnings("ignore::tensorbridge.HostSyncWarning")


@pytest.fixture(autouse=True)
def wide_jax():
    with x64():
        yield


def solve_rule(cotangent, x, a, b):
    weights = np.linalg.solve(a.T, cotangent)
    return -np.outer(weights, x), weights


@CALLERS
@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_solver(caller, by_keyword):
    calls = []
    solve = bridge.accepts("numpy", vjp=solve_rule)(lambda a, b: calls.append(a) or np.linalg.solve(a, b))

    def loss(a, b):
        return ops(caller).sum((solve(b=b, a=a) if by_keyword else solve(a, b)) ** 2)

    x = np.linalg.solve(A, B)
    weights = np.linalg.inv(A).T @ (2 * x)
    bridge.testing.assert_close(gradients(caller, loss, [A, B]), [-np.outer(weights, x), weights])
    assert len(calls) == 1 and type(solve(A, B)) is np.ndarray


@CALLERS
def test_trees_defaults_and_arguments_without_a_gradient(caller):
    def rule(cotangent, result, pair, power, scale):
        assert result["best"] == 0 and power == 3
        slope = cotangent["value"] * scale
        return {"x": slope * power * pair["x"] ** 2 * pair["w"], "w": (slope * pair["x"] ** 3).sum()}, None, None

    @bridge.accepts("numpy", vjp=rule)
    def weighted(pair, power, scale=2.0):
        return {"value": scale * pair["x"] ** power * pair["w"], "best": np.argmax(pair["x"])}

    found = gradients(caller, lambda x, w: ops(caller).sum(weighted({"w": w, "x": x}, 3)["value"]), [B, np.array(5.0)])
    bridge.testing.assert_close(found, [30 * B**2, np.array(2 * (B**3).sum())])


@CALLERS
def test_it_replaces_the_derivative_of_a_function_in_the_callers_framework(caller):
    straight_through = bridge.accepts(caller, vjp=lambda cotangent, result, x: (cotangent,))(lambda x: x * 0)
    assert gradients(caller, lambda x: ops(caller).sum(straight_through(x) * 3), [B])[0].tolist() == [3, 3]


@CALLERS
@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (lambda g, y, a, b: g, "no tuple"),
        (lambda g, y, a, b: (g,), "1 gradients for 2 arguments"),
        (lambda g, y, a, b: (g, None), "no gradient for b"),
        (lambda g, y, a, b: (g, g[:1]), r"shape \(1,\) for b, which has shape \(2,\)"),
    ],
)
def test_a_wrong_rule_is_named(caller, rule, words):
    add = bridge.accepts("numpy", vjp=rule)(lambda a, b: a + b)
    with pytest.raises(bridge.GradientError, match=words):
        gradients(caller, lambda a, b: ops(caller).sum(add(a, b)), [B, B])


@needs("jax")
def test_an_argument_shared_by_a_batch_gets_the_sum():
    solve = bridge.accepts("numpy", vjp=solve_rule)(np.linalg.solve)
    found, native = (
        jax.jit(jax.grad(lambda a, f=f: jax.vmap(f, (None, 0))(a, A).sum()))(A) for f in (solve, jnp.linalg.solve)
    )
    np.testing.assert_allclose(found, native, rtol=1e-12)


@needs("torch")
def test_the_rule_sees_the_result_as_it_was():
    exp = bridge.accepts("numpy", vjp=lambda cotangent, result, x: (cotangent * result,))(lambda x: np.exp(x))
    x = torch.tensor(B, requires_grad=True)
    exp(x).mul_(3).sum().backward()
    np.testing.assert_allclose(x.grad, 3 * np.exp(B))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [({"vjp": 3}, "not a function"), ({"vjp": print, "detach": True}, "one of them"), ({"grad": True}, "vjp=")],
)
def test_mistakes_show_at_decoration(arguments, words):
    with pytest.raises(bridge.InvalidArgumentError, match=words):
        bridge.accepts("numpy", **arguments)


@pytest.mark.once
@needs("torch", "jax")
def test_a_plug_in_as_callee_and_as_caller():
    run_python(
        """
        import jax, jax.numpy as jnp, numpy as np, torch
        import tensorbridge as bridge
        from tensorbridge.backends import ArrayInfo, Autodiff, Backend, Capabilities

        class Var:
            def __init__(self, value, parents=None):  # parents are (Var, pullback) pairs; None for a constant
                self.value, self.parents = np.asarray(value), parents
                self.shape, self.dtype = self.value.shape, self.value.dtype

            def __mul__(a, b):
                return Var(a.value * b.value, [(a, lambda g: g * b.value), (b, lambda g: g * a.value)])

            def __getitem__(self, index):
                def scatter(g):
                    out = np.zeros_like(self.value)
                    out[index] = g
                    return out
                return Var(self.value[index], [(self, scatter)])

            def gradient(self, leaf, g):
                if self is leaf:
                    return g
                return sum((x.gradient(leaf, back(g)) for x, back in self.parents or ()), 0 * leaf.value)

        class VarAutodiff(Autodiff):
            def vjp(self, function, primals):
                leaves = [Var(x.value, []) for x in primals]
                outputs, extras = function(leaves)

                def pullback(cotangents):
                    seeded = [(y, g.value) for y, g in zip(outputs, cotangents) if g is not None]
                    return [Var(sum(y.gradient(x, g) for y, g in seeded)) for x in leaves]

                return outputs, pullback, extras

            def zeros_like(self, x):
                return Var(np.zeros_like(x.value))

            def stack(self, arrays):
                parents = [(x, lambda g, n=n: g[n]) for n, x in enumerate(arrays)]
                return Var(np.stack([x.value for x in arrays]), parents)

            def is_wrapped(self, x):
                return x.parents is not None

            def stop_gradient(self, x):
                return Var(x.value)

            def attach(self, operation, arrays):
                wrt = [self.is_wrapped(x) for x in arrays]
                operation = operation.recorded(wrt)
                (y,) = operation(arrays)
                pullback = operation.vjp(wrt, [True])
                watched = enumerate(filter(self.is_wrapped, arrays))
                return [Var(y.value, [(x, lambda g, n=n: pullback([*arrays, Var(g)])[n].value) for n, x in watched])]

        class VarBackend(Backend):
            name = "var"
            owns = lambda self, x: isinstance(x, Var)
            capabilities = lambda self: Capabilities("var")
            describe = lambda self, x: ArrayInfo.of_view("var", x.value)
            export = lambda self, x: x.value
            adopt = lambda self, view, device: Var(view)
            autodiff = lambda self: VarAutodiff()

        bridge.register_backend(VarBackend())
        bridge.set_policy(sync="allow")
        cube = bridge.accepts("var", grad=True)(lambda x: x * x * x)
        x = torch.tensor([1.0, 2.0], requires_grad=True)
        assert torch.autograd.grad(cube(x).sum(), x)[0].tolist() == [3, 12]
        assert jax.jit(jax.vmap(jax.grad(cube)))(jnp.float32([1, 2])).tolist() == [3, 12]
        try:
            jax.grad(jax.grad(cube))(2.0)
        except bridge.GradientError as error:
            assert "first derivatives" in str(error)
        else:
            raise AssertionError("its pullback cannot be differentiated")

        leaf, ones = Var(np.float32([1, 2]), []), np.ones(2, "f4")
        assert bridge.accepts("torch", grad=True)(lambda x: x**3)(leaf).gradient(leaf, ones).tolist() == [3, 12]
        assert bridge.accepts("torch", detach=True)(lambda x: x**3)(leaf).parents is None
        """
    )
