"""The public surface: arguments, errors and imports."""

import dataclasses
import inspect
import pickle

import numpy as np
import pytest
from oracle import BACKENDS, needs, run_python

import tensorbridge as bridge

X = np.ones(3, np.float32)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"copy": "yes"}, bridge.InvalidArgumentError, "'yes'.*None, True, False"),
        ({"copy": 1}, bridge.InvalidArgumentError, "copy=1"),
        ({"order": "A"}, bridge.InvalidArgumentError, "'K', 'C', 'F'"),
        ({"writable": 0}, bridge.InvalidArgumentError, "writable=0"),
        ({"donate": None}, bridge.InvalidArgumentError, "donate=None"),
        ({"sync": "never"}, bridge.InvalidArgumentError, "'warn', 'raise', 'allow'"),
        ({"dtype": "float33"}, bridge.UnsupportedDtypeError, "float33.*bfloat16"),
        ({"dtype": dict}, bridge.UnsupportedDtypeError, "dict"),
        ({"dtype": [1]}, bridge.UnsupportedDtypeError, "not a known dtype"),
        ({"device": "cudda"}, bridge.DeviceError, "cudda.*cuda"),
        ({"device": 0}, bridge.DeviceError, "device=0"),
        ({"device": "cuda:99"}, bridge.DeviceError, "cuda:99.*cpu"),
    ],
)
@pytest.mark.parametrize("target", BACKENDS)
def test_bad_options_are_refused_even_once_a_route_is_cached(target, options, error, words):
    for good in ({}, {"copy": True}, {"writable": False}) * 2:
        bridge.convert(X, target, **good)
    for call in (bridge.convert, bridge.explain, bridge.convert_tree):
        with pytest.raises(error, match=words):
            call(X, target, **options)
    with pytest.raises(error, match=words):
        getattr(bridge, f"to_{target}")(X, **options)


@pytest.mark.parametrize("to", ["pytorch", None, 3, inspect, [1]])
def test_unknown_targets(to):
    with pytest.raises(bridge.InvalidArgumentError, match="numpy, torch, jax, tensorflow, mxnet, cupy"):
        bridge.convert(X, to)


def test_other_bad_input():
    with pytest.raises(bridge.InvalidArgumentError, match=r"'cpy'.*copy"):
        bridge.convert(X, "numpy", cpy=True)
    for source in (None, {"a": X}, object()):
        with pytest.raises(bridge.UnsupportedArrayError, match="not an array"):
            bridge.to_numpy(source)
    for shape in (-1, (2, 1.5), None):
        with pytest.raises(bridge.InvalidArgumentError, match="not a shape"):
            bridge.empty(shape)
    with pytest.raises(bridge.UnsupportedDtypeError):
        bridge.empty(2, object)


def test_a_missing_framework_names_the_install_command():
    run_python("""
        import sys, pytest, tensorbridge as bridge
        sys.modules["torch"] = None
        with pytest.raises(bridge.BackendUnavailableError, match=r"pip install .tensorbridge.torch"):
            bridge.to_torch([1])
        assert bridge.convert_tree({"a": object(), "b": 1}, "numpy")["b"] == 1
    """)


@pytest.mark.parametrize(
    ("name", "builtins"),
    [
        ("CopyRequiredError", (ValueError, BufferError)),
        ("UnsupportedArrayError", (TypeError,)),
        ("UnsupportedDtypeError", (TypeError,)),
        ("LossyConversionError", (ValueError,)),
        ("DeviceError", (ValueError,)),
        ("BackendUnavailableError", (ImportError,)),
        ("HostSyncError", (RuntimeError,)),
    ],
)
def test_errors_are_also_the_builtins_that_callers_catch(name, builtins):
    assert all(issubclass(getattr(bridge, name), base) for base in (*builtins, bridge.BridgeError))


@pytest.mark.parametrize("target", ["numpy", "torch", "jax", "tensorflow", "mxnet", "cupy"])
def test_converters_pass_for_functions(target):
    function = getattr(bridge, f"to_{target}")
    defaults = {
        name: p.default for name, p in inspect.signature(function).parameters.items() if p.kind is p.KEYWORD_ONLY
    }
    unset = dict.fromkeys(["copy", "dtype", "device", "writable", "sync", "literals", "sparse", "part"])
    assert defaults == unset | {"order": "K", "donate": False, "unsupported": "raise"}
    assert function.__name__ == f"to_{target}" and "donate" in function.__doc__
    assert pickle.loads(pickle.dumps(function)) is function
    with pytest.raises(TypeError):
        function(X, True)


def test_a_plan_is_frozen_and_readable():
    plan = bridge.explain(np.ones((4, 256))[:, ::2], "numpy", order="C")
    assert str(plan).splitlines()[0] == "numpy -> numpy: copy 4.0 KiB" and "not in C order" in str(plan)
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.shares = True


def test_every_public_name_exists():
    assert all(getattr(bridge, name) is not None for name in bridge.__all__)


@needs("jax")
def test_nothing_that_we_call_in_jax_is_deprecated():
    run_python("""
        import warnings, jax, numpy as np, tensorbridge as bridge
        from tensorbridge.backends._jax import _buffers
        warnings.simplefilter("error", DeprecationWarning)
        bridge.testing.check_backend("jax")
        bridge.to_jax([1], device=jax.devices("cpu")[0])
        assert _buffers.private_put() is not None  # a self-check would take the warning for a failure
    """)


@needs("torch")
def test_imports_stay_lean():
    run_python("""
        import sys, numpy, tensorbridge as bridge
        heavy = {"torch", "jax", "tensorflow", "mxnet", "cupy", "optree", "ml_dtypes", "array_api_compat", "rich"}
        bridge.to_numpy(numpy.ones(2), copy=True), bridge.to_numpy([1])
        assert not heavy & set(sys.modules), heavy & set(sys.modules)
        bridge.to_torch(numpy.ones(2))
        assert heavy & set(sys.modules) <= {"torch", "optree"}, heavy & set(sys.modules)
    """)


@needs("torch")
@pytest.mark.filterwarnings("ignore")
def test_a_conversion_inside_torch_compile():
    import torch

    def roundabout(x):
        return bridge.to_torch(bridge.to_numpy(x * 2)[::-1]) + 1

    compiled = torch.compile(roundabout, backend="eager")
    for _ in range(2):
        assert compiled(torch.arange(3.0)).tolist() == [5, 3, 1]
