"""The built-in MLX backend, on real MLX."""

import gc
import threading
import warnings

import numpy as np
import pytest
from oracle import BACKENDS, assert_same, dtype_named, have, make, needs, random_bits, run_python, torch

import tensorbridge as bridge

pytestmark = needs("mlx")
if have("mlx"):
    import mlx.core as mx

    from tensorbridge.backends import _mlx

A = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(autouse=True)
def any_wait_is_an_error():
    with bridge.policy(sync="raise"):
        yield


def evaluated(x):
    mx.eval(x)
    return x


def test_conformance():
    bridge.testing.check_backend("mlx")


def test_every_way_to_name_it():
    results = [bridge.convert(A, to) for to in ("mlx", mx, mx.zeros(1))]
    for y in [*results, bridge.to_mlx(A), bridge.to_mlx(A, device=mx.cpu), bridge.to_mlx(A, device=mx.Device(mx.cpu))]:
        assert type(y) is mx.array and bridge.backend_of(y) == "mlx"
        assert_same(y, A)
    assert bridge.to_numpy(A, dtype=mx.float16).dtype == np.float16
    with pytest.raises(bridge.DeviceError):
        bridge.to_mlx(A, device="cuda")


@pytest.mark.parametrize("other", BACKENDS)
def test_with_every_other_framework(other):
    @bridge.accepts("mlx")
    def flip(x):
        return mx.transpose(x * 2)[::-1]

    with bridge.policy(sync="allow"):
        assert_same(flip(make(other, A)), (A * 2).T[::-1])
    x = mx.array(A)
    for view, expected in [(x.T, A.T), (x[::-1, ::2], A[::-1, ::2]), (x[0, 1], A[0, 1]), (x[:0], A[:0])]:
        assert_same(bridge.convert(evaluated(view), other), expected)


@pytest.mark.parametrize("other", [name for name in BACKENDS if name != "mxnet"])
@pytest.mark.parametrize("shape", [(), (0, 2), (4, 8)])
def test_bfloat16_keeps_every_bit(other, shape):
    bits = random_bits(shape, "bfloat16")
    x = bridge.to_mlx(make(other, bits))
    assert x.dtype == mx.bfloat16
    assert_same(x.view(mx.uint16), bits.view(np.uint16))
    assert_same(bridge.convert(evaluated(x.T), other), bits.T)


@pytest.mark.parametrize("dlpack_types", ["as they are", ()])
def test_bfloat16_is_shared_with_or_without_dlpack(dlpack_types, monkeypatch):
    if not dlpack_types:
        monkeypatch.setattr(_mlx._dlpack, "HOST_TYPES", dlpack_types)
    x = evaluated(mx.array(A).astype(mx.bfloat16))
    assert np.shares_memory(bridge.to_numpy(x), np.asarray(x.view(mx.uint16)))
    assert_same(bridge.to_numpy(evaluated(x[::-1].T)), A.astype(dtype_named("bfloat16"))[::-1].T)


def test_a_view_is_read_only_and_outlives_an_assignment():
    x = mx.array(A)
    view = bridge.to_numpy(x)
    assert np.shares_memory(view, np.asarray(x)) and not view.flags.writeable
    x[0, 0] = 9
    x += 1
    assert bridge.to_numpy(evaluated(x))[0, 0] == 10
    del x
    gc.collect()
    assert_same(view, A)
    with pytest.raises(bridge.CopyRequiredError, match="cannot adopt"):
        bridge.to_mlx(A, copy=False)


@needs("torch")
def test_torch_cannot_write_to_it_except_by_borrowing():
    x = mx.array(A)
    bridge.to_torch(x).zero_()
    assert_same(x, A)
    before = bridge.to_numpy(x)
    with bridge.borrow(x, torch) as loan:
        loan += 1
    assert_same(x, A + 1)
    assert_same(before, A)


def test_wide_dtypes(monkeypatch):
    assert_same(bridge.to_mlx(np.float64([1 / 3])), np.float64([1 / 3]))
    assert_same(bridge.to_mlx(np.int64([2**60 + 1])), np.int64([2**60 + 1]))
    with pytest.warns(bridge.LossyConversionWarning, match="complex64"):
        assert bridge.to_mlx(np.complex128([1j / 3])).dtype == mx.complex64
    monkeypatch.setattr(mx, "default_device", lambda: mx.Device(mx.gpu))
    with pytest.warns(bridge.LossyConversionWarning, match="set_default_device"):
        assert bridge.to_mlx(np.float64([1 / 3])).dtype == mx.float32


def test_shapes_out_of_reach():
    with pytest.raises(bridge.UnsupportedArrayError, match="Reshape"):
        bridge.to_mlx(np.zeros((2**31, 0), np.uint8))
    with pytest.raises(bridge.UnsupportedArrayError, match="Reshape"):
        bridge.to_numpy(evaluated(mx.zeros((1,) * 70)))


def test_an_unevaluated_array_is_not_ready():
    y = mx.array(A) * 2
    for _ in range(2):  # asking evaluates nothing
        assert not bridge.is_ready(y) and bridge.explain(y, "numpy").syncs
        with pytest.raises(bridge.HostSyncError):
            bridge.to_numpy(y)
    with pytest.warns(bridge.HostSyncWarning):
        assert_same(bridge.to_numpy(y, sync="warn"), A * 2)
    assert bridge.is_ready(y) and not bridge.explain(y, "numpy").syncs
    assert_same(bridge.to_numpy(y), A * 2)
    assert_same(bridge.convert_tree(bridge.wait({"y": y + 1}), "numpy")["y"], A * 2 + 1)


def test_a_tree_warns_once():
    x = mx.array(A)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tree = bridge.convert_tree([x * 2, x * 3, x], "numpy", sync="warn")
    assert [each.category for each in caught] == [bridge.HostSyncWarning]
    assert_same(np.stack(tree), [A * 2, A * 3, A])


def test_readiness_that_cannot_be_asked(monkeypatch):
    monkeypatch.setattr(_mlx, "_can_ask", lambda: False)
    y = mx.array(A) * 2
    assert bridge.explain(y, "numpy").syncs is None
    assert_same(bridge.to_numpy(y, sync="allow"), A * 2)


def test_within_mlx_nothing_is_evaluated():
    y = mx.array(A) * 2
    assert bridge.to_mlx(y) is y
    cast, copied, stacked = bridge.to_mlx(y, dtype="float16"), bridge.to_mlx(y, copy=True), bridge.to_mlx([y, A])
    assert not bridge.is_ready(y)
    assert_same(cast, (A * 2).astype(np.float16))
    assert_same(stacked, [A * 2, A])
    assert_same(copied, A * 2)
    assert not np.shares_memory(np.asarray(copied), np.asarray(y))


def test_a_list_rounds_no_integer():
    assert_same(bridge.to_mlx([mx.array(2**24 + 1), mx.array(0.5)]), np.float64([2**24 + 1, 0.5]))


def test_gradients_pass_through_copies_casts_and_lists():
    def loss(x):
        cast, copied = bridge.to_mlx(x, dtype="bfloat16"), bridge.to_mlx(x * 2, copy=True)
        return cast.sum() + copied.sum() + bridge.to_mlx([x[0, 0], 1.0]).sum()

    assert_same(mx.grad(loss)(mx.array(A)), np.float32([[4, 3, 3], [3, 3, 3]]))
    assert_same(mx.compile(lambda x: bridge.to_mlx(x, dtype="int32"))(mx.array(A)), A.astype(np.int32))


@pytest.mark.parametrize("transform", ["grad", "vmap", "compile"])
def test_what_a_transform_follows_is_refused(transform):
    constant = mx.array(A)
    bridge.to_numpy(constant)

    @bridge.accepts("numpy")
    def double(x):
        return x * 2

    def function(x):
        for followed in (x, x * 2, mx.stop_gradient(x) * x):
            for call in (bridge.to_numpy, bridge.fetch, double, lambda x: bridge.to_numpy([x])):
                with pytest.raises(bridge.GradientError, match="outside the transformed function"):
                    call(followed)
        assert_same(bridge.to_numpy(constant), A)
        assert_same(bridge.to_numpy(constant * 2, sync="allow"), A * 2)
        if transform == "grad":
            assert_same(bridge.to_numpy(mx.stop_gradient(x * 2), sync="allow"), A * 2)
            assert_same(bridge.fetch(mx.stop_gradient(x * 3)).result(), A * 3)
        else:
            with pytest.raises(bridge.GradientError):
                bridge.to_numpy(mx.stop_gradient(x), sync="allow")
        return x.sum()

    assert bridge.to_numpy(evaluated(getattr(mx, transform)(function)(mx.array(A)))).size


def test_a_custom_function_may_compute_elsewhere():
    def on_host(x):
        return bridge.to_numpy(mx.stop_gradient(x), sync="allow")

    square = mx.custom_function(lambda x: bridge.to_mlx(on_host(x) ** 2))
    square.vjp(lambda x, cotangent, _: bridge.to_mlx(2 * on_host(x) * on_host(cotangent)))
    assert_same(mx.grad(lambda x: square(x).sum())(mx.array(A)), 2 * A)


def test_watch_sees_a_conversion_wait():
    with bridge.policy(sync="allow"), bridge.watch() as report:
        y = mx.array(A) * 2
        bridge.to_numpy(y), bridge.to_numpy(y)
    assert [(event.kind, event.backend) for event in report.events] == [("sync", "mlx")]


def test_fetch_gives_the_values_as_they_were():
    y = mx.array(A) * 2
    future = bridge.fetch({"y": y, "half": y.astype(mx.bfloat16), "sum": y.sum()}, scalars=True)
    y += 1
    result = future.result()
    assert result["sum"] == 30 and result["y"].flags.writeable
    assert_same(result["y"], A * 2)
    assert_same(result["half"], (A * 2).astype(dtype_named("bfloat16")))


@pytest.mark.parametrize("options", [{}, {"dtype": "float16"}])
def test_prefetched_batches_can_be_used_on_the_callers_thread(options):
    def loader():
        yield A * 2
        yield mx.array(A) * 2

    batches = list(bridge.prefetch(loader(), "mlx", **options))
    assert [(batch + 1).tolist() for batch in batches] == [(A * 2 + 1).tolist()] * 2


def test_another_threads_unevaluated_array():
    made, finished, done = [], threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: (made.append(mx.array(A) * 2), finished.set(), done.wait()))
    thread.start()
    try:
        assert finished.wait(60)
        with pytest.raises(bridge.UnsupportedArrayError, match="on that thread"):
            bridge.to_numpy(made[0], sync="allow")
    finally:
        done.set()
        thread.join()


def test_its_own_dtypes():
    assert bridge.dtype_for(bool, "mlx") == mx.bool_ and bridge.dtype_for("bfloat16", mx) == mx.bfloat16
    for number in (True, 1, 1.0, 1j):
        assert bridge.to_mlx([number], literals="native").dtype == mx.array([number]).dtype
    assert bridge.to_mlx([2**40], literals="native").tolist() == [2**40]
    with pytest.raises(bridge.UnsupportedDtypeError):
        bridge.dtype_for("float8_e5m2", "mlx")


def test_a_long_graph_a_first_use_in_a_trace_and_a_clean_exit():
    done = run_python("""
        import pytest, mlx.core as mx, tensorbridge as bridge
        def function(x):
            with pytest.raises(bridge.GradientError):
                bridge.to_numpy(x)
            return x
        one = total = mx.compile(function)(mx.array(1))
        for _ in range(150_000):
            total = total + one
        assert not bridge.is_ready(total)
        kept = bridge.to_numpy(total, sync="allow"), bridge.fetch(one + 1)
        assert kept[0] == 150_001
    """)
    assert not done.stderr


def test_first_use_on_a_thread_that_ends():
    done = run_python("""
        import threading, pytest, mlx.core as mx, tensorbridge as bridge
        thread = threading.Thread(target=lambda: bridge.to_numpy(bridge.to_mlx([1.0])))
        thread.start(), thread.join()
        x = mx.array(1.0)
        assert bridge.is_ready(x) and not bridge.is_ready(x + 1) and bridge.to_numpy(x) == 1
        with pytest.raises(bridge.GradientError):
            mx.grad(bridge.to_numpy)(x)
    """)
    assert not done.stderr


# Written for the released protocol, before MLX was built in.
PLUG_IN = """
import mlx.core as mx, numpy as np
from tensorbridge.backends import ArrayInfo, Backend, Capabilities

calls = []

class Theirs(Backend):
    name = "mlx"
    def owns(self, x): return isinstance(x, mx.array)
    def capabilities(self): return Capabilities("mlx", "immutable", frozenset({"float32"}), frozenset({"float32"}))
    def describe(self, x): return ArrayInfo("mlx", x.shape, np.dtype("float32"), access="immutable", ready=None)
    def export(self, x): return calls.append("export") or np.asarray(x)
    def adopt(self, view, device): return calls.append("adopt") or mx.array(view)
"""


@pytest.mark.parametrize("how", ["installed", "registered", "registered after ours was used"])
def test_a_plug_in_of_the_same_name_wins(how, tmp_path):
    (tmp_path / "theirs.py").write_text(PLUG_IN)
    if how == "installed":
        (tmp_path / "theirs-1.dist-info").mkdir()
        (tmp_path / "theirs-1.dist-info/METADATA").write_text("Name: theirs\nVersion: 1\n")
        (tmp_path / "theirs-1.dist-info/entry_points.txt").write_text("[tensorbridge.backends]\nmlx = theirs:Theirs\n")
    run_python(
        f"""
        import numpy as np, mlx.core as mx, pytest, theirs, tensorbridge as bridge
        a = np.ones(2, np.float32)
        def use():
            bridge.to_numpy(mx.array(a)), bridge.to_mlx(a), bridge.convert(a, mx), bridge.convert(a, mx.array(a))
        if "after" in {how!r}:
            use()
        if "registered" in {how!r}:
            bridge.register_backend(theirs.Theirs())
        use()
        assert theirs.calls == ["export", "adopt", "adopt", "adopt"], theirs.calls
        with pytest.raises(bridge.InvalidArgumentError, match="already a backend"):
            bridge.register_backend(theirs.Theirs())
        """,
        PYTHONPATH=str(tmp_path),
    )


def test_an_unrelated_package_of_that_name_is_left_alone(tmp_path):
    (tmp_path / "mlx").mkdir()
    (tmp_path / "mlx/__init__.py").write_text("class Thing: pass")
    run_python(
        """
        import mlx, pytest, tensorbridge as bridge
        from tensorbridge.backends import _registry
        thing = mlx.Thing()
        assert not _registry.is_installed("mlx") and bridge.convert_tree([thing], "numpy") == [thing]
        with pytest.raises(bridge.BackendUnavailableError, match=r"tensorbridge\\[mlx"):
            bridge.to_mlx([1])
        """,
        PYTHONPATH=str(tmp_path),
    )
