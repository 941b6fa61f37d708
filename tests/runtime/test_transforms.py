"""Conversions inside other frameworks' compilers and transforms, and layouts that JAX mishandles."""

import importlib
import warnings

import numpy as np
import pytest
from oracle import BACKENDS, address, aligned, among, assert_same, forget, jax, jnp, make, needs, read, tf

import tensorbridge as bridge

torch = importlib.import_module("torch") if "torch" in BACKENDS else None  # the real module, for its compiler to see
VALUES = np.arange(32, dtype=np.float32).reshape(4, 8)


@bridge.accepts("torch")
def doubled(x, by=2):
    return x * by


def within_torch(x):
    tree = bridge.convert_tree({"a": x, "b": [x, 1, None]}, "torch", dtype="float16")
    return (
        bridge.to_torch(x) + bridge.convert(x, "torch", copy=False) + bridge.convert(x, x) + doubled(x, by=3),
        bridge.to_torch(x, dtype=torch.float64),
        bridge.convert(x.T, torch, order="C", device="cpu"),
        bridge.to_torch(x, copy=True, order="F").add_(1),
        tree["a"] + tree["b"][0],
    )


def by_export(function, x, strict):
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, x: function(x)})()
    return torch.export.export(module, (x,), strict=strict).module()


TRACERS = {
    "compile": lambda function, x: torch.compile(function, fullgraph=True, backend="aot_eager"),
    "export": lambda function, x: by_export(function, x, False),
    "strict export": lambda function, x: by_export(function, x, True),
    "make_fx": lambda function, x: torch.fx.experimental.proxy_tensor.make_fx(function)(x),
    "jit.trace": lambda function, x: torch.jit.trace(function, x),
}


@needs("torch")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:.*trace")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_conversion_within_torch_is_traced(tracer):
    importlib.import_module("torch.fx.experimental.proxy_tensor")
    forget()
    for _ in ("cold", "warm"):
        torch.compiler.reset()
        traced, other = TRACERS[tracer](within_torch, torch.zeros(4, 8)), make("torch", VALUES)
        for found, expected in zip(traced(other), within_torch(other), strict=True):
            assert_same(found, read(expected))
            assert found.stride() == expected.stride()
        assert_same(other, VALUES)


@needs("torch")
@pytest.mark.filterwarnings("ignore")
def test_under_torch_compile_gradients_flow_and_errors_are_ours():
    x = torch.ones(3, requires_grad=True)
    cast = torch.compile(lambda x: bridge.to_torch(x, dtype="float64").sum() * 2, fullgraph=True, backend="aot_eager")
    cast(x).backward()
    assert x.grad.tolist() == [2, 2, 2]
    with pytest.raises(bridge.CopyRequiredError):
        torch.compile(lambda x: bridge.to_torch(x, dtype="int8", copy=False), backend="eager")(torch.ones(2))


@needs("torch")
@pytest.mark.filterwarnings("ignore")
def test_a_graph_keeps_its_dynamic_shapes_and_calls_that_need_nothing():
    scale = bridge.accepts("torch")(lambda x, dtype: x.to(dtype) * 2)
    scale(torch.ones(1), torch.float64)
    graphs = []

    def function(x):
        return scale(bridge.to_torch(x, dtype=np.float16, order="C"), torch.float64)

    compiled = torch.compile(
        function, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    assert [compiled(torch.ones(n, 3)).sum().item() for n in (2, 5, 7)] == [12, 30, 42] and len(graphs) == 1


def inside(transform, body):
    """Run `body()` once, in a function that is being transformed."""
    framework, name = transform.split(".")

    def function(x):
        body()
        return x * 1

    if framework == "tensorflow":
        tf.function(function)(tf.ones(()))
    elif framework == "jax":
        (jax.jacfwd if name == "jvp" else getattr(jax, name))(function)(jnp.ones((2,) if name == "vmap" else ()))
    elif name == "export":
        by_export(function, torch.ones(()), False)
    else:
        getattr(torch.func, name)(function)(torch.ones((2,) if name == "vmap" else ()))


TRANSFORMS = {
    "torch": ["grad", "jacfwd", "vmap", "functionalize", "export"],
    "jax": ["jit", "grad", "jvp", "vmap"],
    "tensorflow": ["function"],
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("transform", [f"{each}.{name}" for each in among(*TRANSFORMS) for name in TRANSFORMS[each]])
def test_a_constant_gives_its_values_inside_a_transform(transform):
    sources = [make(name, VALUES) for name in BACKENDS]
    if "torch" in BACKENDS:
        sources += [torch.nn.Parameter(make("torch", VALUES)), make("torch", VALUES).bfloat16()]
        sources += [torch._neg_view(make("torch", -VALUES))]
    results = []

    def body():
        for x in sources:
            for options in ({}, {"copy": True}, {"dtype": "float64"}):
                results.append(bridge.to_numpy(x, sync="allow", **options))
            for to in BACKENDS:
                if to != bridge.backend_of(x) and not transform.startswith(to):
                    results.append(bridge.convert(x, to, dtype="float32", sync="allow"))

    inside(transform, body)
    assert len(results) >= 3 * len(sources)
    assert all(np.array_equal(read(result).astype("f4"), VALUES) for result in results)


@needs("jax")
class TestJaxLayouts:
    @pytest.mark.parametrize("source", among("numpy", "torch"))
    def test_results_are_row_major_and_placed_alike(self, source):
        shares_permuted = not jax.__version__.startswith(("0.4.", "0.5.", "0.6."))
        for options in ({"donate": True}, {"writable": False}, *[{"order": "F"}] * shares_permuted):
            straight, turned = (bridge.to_jax(x, **options) for x in (make(source, VALUES), make(source, VALUES).T))
            assert straight._committed is turned._committed is False
            moved = jax.device_put(turned, may_alias=False) if shares_permuted else turned
            assert_same(moved + 0, VALUES.T)

    def test_a_copy_within_jax_is_placed_as_its_source(self):
        for x in (jnp.array(VALUES).block_until_ready(), make("jax", VALUES)):
            for options in ({"copy": True}, {"dtype": "int32"}):
                assert bridge.to_jax(x, **options)._committed == x._committed

    def test_insisting_shares_and_warns_if_jax_would_scramble_it(self):
        if jax.__version__.startswith(("0.4.", "0.5.", "0.6.")):
            pytest.skip("this JAX cannot share it at all")
        array = aligned(VALUES)
        for _ in range(2):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                x = bridge.to_jax(array.T, copy=False)
            assert address(x) == address(array)
            assert_same(x + 0, VALUES.T)
            scrambled = not np.array_equal(jax.device_put(x, may_alias=False) + 0, VALUES.T)
            assert [(w.category, w.filename) for w in caught] == [(RuntimeWarning, __file__)] * scrambled
