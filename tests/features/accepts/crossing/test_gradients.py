"""A function of one framework, differentiated and traced by another."""

import itertools

import numpy as np
import pytest
from derivatives import ops
from oracle import among, jax, jnp, make, needs, read, tf, torch, x64

import tensorbridge as bridge

FRAMEWORKS = among("torch", "jax", "tensorflow")
PAIRS = pytest.mark.parametrize(("caller", "callee"), list(itertools.permutations(FRAMEWORKS, 2)))
RANDOM = np.random.default_rng(0)
X, W, INDEX = RANDOM.normal(size=(3, 4)), RANDOM.normal(size=4), np.array([2, 0, 2])
Z = RANDOM.normal(size=3) + 1j * RANDOM.normal(size=3)

pytestmark = pytest.mark.filterwarnings("ignore::tensorbridge.HostSyncWarning")


@pytest.fixture(autouse=True)
def wide_jax():
    with x64():
        yield


def model(name):
    """Several inputs and outputs, some of them integers, one nested, one unused."""
    xp = ops(name)

    def function(x, parameters, index, unused, power=2):
        scores = xp.sum(xp.sin(x) * parameters["w"], 1)
        picked = tf.gather(scores, index) if name == "tensorflow" else scores[index]
        return {"picked": picked**power, "best": xp.argmax(scores), "note": "text"}, xp.exp(parameters["w"])

    return function


def loss_of(function, name):
    index, scale = make(name, INDEX), make(name, np.arange(3.0))

    def loss(x, w, unused):
        results, growth = function(x, {"w": w}, index, unused, power=3)
        assert results["note"] == "text"
        return ops(name).sum(results["picked"] * scale) + ops(name).sum(growth * growth)

    return loss


def gradients(name, loss, arrays, compiled=False):
    inputs = [make(name, array) for array in arrays]
    if name == "jax":
        derivative = jax.grad(loss, tuple(range(len(inputs))))
        found = (jax.jit(derivative) if compiled else derivative)(*inputs)
    elif name == "torch":
        value = (torch.compile(loss, backend="aot_eager") if compiled else loss)(*(x.requires_grad_() for x in inputs))
        value.backward()
        found = [torch.zeros_like(x) if x.grad is None else x.grad for x in inputs]
    else:

        def derivative(*inputs):
            with tf.GradientTape() as tape:
                tape.watch(inputs)
                value = loss(*inputs)
            return tape.gradient(value, inputs, unconnected_gradients="zero")

        found = (tf.function(derivative) if compiled else derivative)(*inputs)
    return [read(gradient) for gradient in found]


def finite_differences(loss, arrays):
    for n, array in enumerate(arrays):
        steps = 1e-6 * np.eye(array.size).reshape(-1, *array.shape)
        moved = [[loss(*arrays[:n], array + sign * step, *arrays[n + 1 :]) for sign in (1, -1)] for step in steps]
        yield (np.subtract(*np.transpose(moved)) / 2e-6).reshape(array.shape)


@PAIRS
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_against_the_native_gradient_and_finite_differences(caller, callee, compiled):
    arrays = [X, W, W]
    found = gradients(caller, loss_of(bridge.accepts(callee, grad=True)(model(callee)), caller), arrays, compiled)
    native = gradients(caller, loss_of(model(caller), caller), arrays)
    numeric = finite_differences(loss_of(model("numpy"), "numpy"), arrays)
    for ours, exact, approximate in zip(found, native, numeric, strict=True):
        np.testing.assert_allclose(ours, exact, rtol=1e-10, atol=1e-12)
        np.testing.assert_allclose(ours, approximate, rtol=1e-5, atol=1e-6)


@PAIRS
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_complex_conventions(caller, callee, compiled):
    def twist(name):
        return lambda z: z * z * (1 + 2j) + ops(name).conj(z) * 3j

    def loss_through(function):
        return lambda z: ops(caller).sum(ops(caller).real(function(z) * (2 - 1j)))

    (found,) = gradients(caller, loss_through(bridge.accepts(callee, grad=True)(twist(callee))), [Z], compiled)
    np.testing.assert_allclose(found, gradients(caller, loss_through(twist(caller)), [Z])[0], rtol=1e-12)


@PAIRS
def test_one_array_given_twice_and_returned_twice(caller, callee):
    function = bridge.accepts(callee, grad=True)(lambda a, b: (a * a * b, a, a))
    (found,) = gradients(caller, lambda x: sum(ops(caller).sum(y) for y in function(x, x)), [W])
    np.testing.assert_allclose(found, 3 * W**2 + 2)


@PAIRS
def test_eagerly_the_function_runs_once(caller, callee):
    factors = iter([2.0, 3.0])
    function = bridge.accepts(callee, grad=True)(lambda x: x * next(factors))
    assert gradients(caller, lambda x: ops(caller).sum(function(x)), [W])[0].tolist() == [2] * 4


@needs("jax")
@pytest.mark.parametrize("callee", among("torch", "tensorflow"))
class TestUnderJax:
    def test_vmap_scan_and_jacobians(self, callee):
        wave = bridge.accepts(callee, grad=True)(lambda x: ops(callee).sin(x) * ops(callee).sum(x))

        def native(x):
            return jnp.sin(x) * x.sum()

        def scanned(f):
            return jax.grad(lambda x: jax.lax.scan(lambda carry, row: (carry + f(row).sum(), None), 0.0, x)[0])

        for transform in (jax.vmap, lambda f: jax.jit(jax.vmap(jax.jacrev(f))), jax.jacrev, scanned):
            np.testing.assert_allclose(transform(wave)(jnp.array(X)), transform(native)(jnp.array(X)), atol=1e-12)

    def test_a_python_number_in_the_results_is_not_frozen_at_trace_time(self, callee):
        compiled = jax.jit(bridge.accepts(callee, grad=True)(lambda x: float(ops(callee).sum(x))))
        assert [compiled(jnp.full(2, n)) for n in (1.0, 4.0)] == [2, 8]


@pytest.mark.parametrize("caller", among("jax", "tensorflow"))
def test_declared_shapes(caller):
    def compile_(function):
        return jax.jit(function) if caller == "jax" else tf.function(lambda x: function(x))

    def factorise(matrix):
        assert np.array_equal(matrix, matrix.T), "not symmetric"
        return {"factor": np.linalg.cholesky(matrix), "size": np.int32(len(matrix))}

    x = make(caller, 4 * np.eye(3))
    with pytest.raises(bridge.InvalidArgumentError, match="result_shapes"):
        compile_(bridge.accepts("numpy")(factorise))(x)
    declared = bridge.accepts("numpy", result_shapes=lambda m: {"factor": m, "size": ((), "int32")})(factorise)
    result = compile_(declared)(x)
    assert read(result["factor"]).tolist() == (2 * np.eye(3)).tolist() and read(result["size"]) == 3
    wrong = bridge.accepts("numpy", result_shapes=lambda m: ((2,), m.dtype))(lambda m: m)
    with pytest.raises(Exception, match="returned shapes"):
        read(compile_(wrong)(x))


@needs("tensorflow")
@pytest.mark.parametrize("callee", among("torch", "jax"))
def test_tensorflow_variables_unknown_lengths_and_jacobians(callee):
    square = bridge.accepts(callee, grad=True)(lambda x, w: x * x * w)
    weight = tf.Variable(np.float64(3))
    compiled = tf.function(lambda x: square(x, weight), input_signature=[tf.TensorSpec([None], tf.float64)])
    for length in (1, 4):
        x = tf.constant(W[:length])
        with tf.GradientTape() as tape:
            y = compiled(x)
        np.testing.assert_allclose(tape.gradient(y, weight), (W[:length] ** 2).sum())
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = square(x, weight)
    np.testing.assert_allclose(tape.jacobian(y, x), np.diag(6 * W))


@needs("tensorflow")
def test_autograph_still_converts_a_native_function():
    @bridge.accepts("tensorflow")
    def magnitude(x):
        if x < 0:
            return -x
        return x

    assert tf.function(lambda x: magnitude(x))(tf.constant(-2.0)) == 2


@needs("torch", "jax")
def test_torch_func_gradcheck_and_float32_jax():
    wave = bridge.accepts("jax", grad=True)(lambda x: jnp.sin(x).sum())
    x = torch.tensor(W, requires_grad=True)
    assert torch.autograd.gradcheck(wave, x)
    np.testing.assert_allclose(torch.func.grad(wave)(x.detach()), np.cos(W))
    with x64(False), pytest.warns(bridge.LossyConversionWarning):
        wave(x).backward()
    assert x.grad.dtype == torch.float64 and np.allclose(x.grad, np.cos(W), atol=1e-6)
