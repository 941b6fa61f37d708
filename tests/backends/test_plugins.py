"""Plug-ins, the conformance suite and the test helpers."""

import textwrap

import numpy as np
import pytest
from oracle import BACKENDS, among, assert_same, forget, make, needs, pending, queueing_backends, run_python

import tensorbridge as bridge
from tensorbridge import testing
from tensorbridge._native import accelerator
from tensorbridge._plan import _rules
from tensorbridge._runtime import _executor

A = np.arange(6, dtype=np.float32).reshape(2, 3)

BOXES = """
    import tensorbridge as bridge
    from tensorbridge.backends import ArrayInfo, Capabilities

    class Box:
        def __init__(self, view):
            self.view = view

    class Boxes(bridge.Backend):
        name = "boxes"
        def owns(self, x): return isinstance(x, Box)
        def capabilities(self): return Capabilities(self.name, alignment=256)
        def describe(self, x): return ArrayInfo.of_view(self.name, x.view)
        def export(self, x): return x.view
        def adopt(self, view, device): return Box(view)
"""


@pytest.fixture
def site(tmp_path):
    """A folder with one good plug-in and two broken ones installed."""
    (tmp_path / "boxes.py").write_text(textwrap.dedent(BOXES))
    (tmp_path / "broken.py").write_text("raise RuntimeError('out of order')")
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    points = "[tensorbridge.backends]\nboxes = boxes:Boxes\nbroken = broken:B\nfractions = fractions:Fraction\n"
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text(points)
    return str(tmp_path)


def test_entry_points_load_lazily_and_fail_alone(site):
    run_python(
        """
        import fractions, sys, numpy as np, pytest, tensorbridge as bridge
        bridge.to_numpy(np.ones(2), copy=True), bridge.to_numpy([1])
        assert not {"boxes", "broken"} & set(sys.modules)
        with pytest.raises(bridge.BackendUnavailableError, match="out of order.*reinstall mine"):
            bridge.convert(np.ones(2), "broken")
        import boxes
        with pytest.warns(UserWarning, match="ignoring the plug-in 'fractions'"):
            assert not bridge.is_array(fractions.Fraction(1))
        assert bridge.backend_of(boxes.Box(np.ones(2))) == "boxes"
        assert bridge.convert(np.ones(3)[1:], boxes).view.ctypes.data % 256 == 0
        bridge.testing.check_backend("boxes")
        """,
        PYTHONPATH=site,
    )


def test_registering_and_what_the_conformance_suite_catches(site):
    run_python(
        """
        import numpy as np, pytest, boxes, tensorbridge as bridge
        class Rounded(boxes.Box): pass
        class Careless(boxes.Boxes):
            name = "careless"
            def capabilities(self): return boxes.Capabilities(self.name)
            def owns(self, x): return isinstance(x, Rounded)
            def adopt(self, view, device):
                return Rounded(view.astype(np.float32) if view.dtype == np.int64 else view.copy())
        bridge.register_backend(Careless())
        with pytest.raises(AssertionError, match="(?s)int64 does not come back.*plans are true"):
            bridge.testing.check_backend("careless")
        for bad in (Careless(), Careless, object(), type("Usurper", (Careless,), {"name": "numpy"})()):
            with pytest.raises(bridge.InvalidArgumentError):
                bridge.register_backend(bad)
        """,
        PYTHONPATH=site,
    )


@pytest.mark.parametrize("name", [*BACKENDS, pytest.param("warp", marks=needs("tensorbridge_warp"))])
def test_conformance(name):
    testing.check_backend(name)


@needs("tensorbridge_warp")
@pytest.mark.parametrize("other", BACKENDS)
def test_the_example_plug_in(other):
    import warp as wp

    @bridge.accepts("warp")
    def flip(x):
        assert isinstance(x, wp.array)
        return x.transpose()

    assert_same(flip(make(other, A)), A.T)
    assert_same(bridge.convert(wp.array(A, dtype=wp.vec3, device="cpu"), other), A)
    with pytest.raises(bridge.UnsupportedArrayError, match="1 to 4 axes"):
        bridge.convert(make(other, np.float32(1)), wp)


@needs("tensorbridge_warp")
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_plug_in_gets_the_fast_path(requires_grad, monkeypatch):
    import warp as wp
    from tensorbridge_warp import WarpBackend

    x = wp.array(A, device="cpu", requires_grad=requires_grad)
    forget()  # or a full cache might empty itself during the first call
    bridge.to_numpy(x)
    monkeypatch.setattr(WarpBackend, "describe", lambda *_: pytest.fail("it was described"))
    monkeypatch.setattr(_rules, "plan", lambda *_: pytest.fail("it was planned again"))
    if accelerator is not None:
        monkeypatch.setattr(_executor, "prepare", lambda *_: pytest.fail("it went to the Python executor"))
    assert bridge.to_numpy(x).ctypes.data == x.ptr


@needs("tensorbridge_warp", "torch")
def test_a_plug_in_protects_what_needs_a_gradient():
    import warp as wp

    plain, weights = wp.array(A, device="cpu"), wp.array(A, device="cpu", requires_grad=True)
    for _ in range(2):
        assert bridge.to_numpy(plain).flags.writeable and not bridge.to_numpy(weights).flags.writeable
        assert bridge.to_torch(plain).data_ptr() == plain.ptr
        bridge.to_torch(weights).zero_()
        bridge.to_numpy(weights, writable=True).fill(0)
    with pytest.raises(bridge.UnsupportedArrayError, match="autograd"), bridge.borrow(weights, "numpy"):
        pass
    assert_same(weights.numpy(), A)

    with wp.Tape() as tape:
        copied = bridge.convert(weights, "warp", copy=True)
    tape.backward(grads={copied: wp.array(A, device="cpu")})
    assert_same(weights.grad.numpy(), A)
    with pytest.raises(bridge.UnsupportedArrayError, match="cut this gradient"):
        bridge.convert(weights, "warp", dtype="float64")


@pytest.mark.parametrize("backend", BACKENDS)
def test_assertions(backend):
    x = make(backend, A)
    testing.assert_equal({"x": [x], "n": 1, "s": None}, {"s": None, "n": 1, "x": [A]})
    testing.assert_equal(x, A.tolist())
    testing.assert_equal(make(backend, np.float32([np.nan])), np.float64([np.nan]), check_dtype=False)
    testing.assert_close(x, A * np.float32(1 + 1e-6))
    for expected, words in [
        (A + 1e-3, "Mismatch"),
        (A[:1], "shapes"),
        (A.astype(np.float64), "dtypes"),
        (None, "None"),
    ]:
        for check in (testing.assert_equal, testing.assert_close):
            with pytest.raises(AssertionError, match=words):
                check(x, expected)
    with pytest.raises(AssertionError, match=r"\['a'\]\[0\]"):
        testing.assert_equal({"a": [x]}, {"a": [A + 1]})
    with pytest.raises(AssertionError, match="trees differ"):
        testing.assert_equal({"a": x}, {"b": x})
    with pytest.raises(AssertionError):
        testing.assert_close(np.int64([2**60]), np.int64([2**60 + 1]))


@pytest.mark.parametrize("target", among("jax", "tensorflow", "mxnet"))
def test_no_copy(target):
    with testing.no_copy():
        bridge.convert(bridge.empty(4), target, donate=True)
    for _ in range(2):
        with pytest.raises(AssertionError, match=r"(?s)no copy.*test_plugins.py"), testing.no_copy():
            bridge.convert(A, target)


@pytest.mark.parametrize("backend", queueing_backends())
def test_no_sync(backend):
    with testing.no_sync():
        float(bridge.wait(pending(backend))), bridge.to_numpy(pending(backend), sync="allow")
    with pytest.raises(AssertionError, match="implicit sync"), testing.no_sync():
        float(pending(backend))
    with pytest.raises(AssertionError, match="no copy"), testing.no_copy():
        bridge.to_numpy(pending(backend), copy=True, sync="allow")


def test_awkward_arrays_are_what_they_say():
    arrays = testing.awkward_arrays()
    assert arrays["reversed"].strides[0] < 0 and arrays["flipped-unit-axis"].strides[0] < 0
    assert arrays["misaligned"].ctypes.data % 64 == 4 and not arrays["misaligned-elements"].flags.aligned
    assert not arrays["read-only"].flags.writeable and not arrays["byte-swapped"].dtype.isnative
    assert arrays["broadcast"].strides[0] == 0 and arrays["packed-field"].strides[1] == 5
    assert all(np.array_equal(arrays[kind], arrays["dense"]) for kind in ("fortran", "reversed", "stepped"))


@needs("torch")
def test_the_pytest_plugin(pytester):
    pytester.makepyfile("""
        import sys
        def test_nothing_is_imported_until_asked():
            assert not {"torch", "jax", "tensorflow", "mxnet", "cupy", "mlx.core", "warp"} & set(sys.modules)
        def test_each(bridge_backend):
            assert bridge_backend in sys.modules
        def test_awkward(awkward_array):
            assert awkward_array.dtype.itemsize == 4
    """)
    listed = pytester.runpytest_subprocess("--collect-only", "-q").stdout.str()
    assert all(f"test_each[{name}]" in listed for name in BACKENDS)
    pytester.runpytest_subprocess("--bridge-backends=numpy,torch").assert_outcomes(passed=16)
    absent = "cupy" if "mxnet" in BACKENDS else "mxnet"
    pytester.runpytest_subprocess(f"--bridge-backends={absent}", "-k", "each").assert_outcomes(errors=1)
