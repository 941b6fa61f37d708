"""The cache: every kind of call uses it, it stays bounded, and a warm call is as safe as a cold one."""

import gc
import os
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import BACKENDS, address, aligned, assert_same, forget, have, make, needs, read, run_python, tf, torch
from released_plugin import Bay, Crate, Crates

import tensorbridge as bridge
from tensorbridge._core._facts import OFF_BOUNDARY
from tensorbridge._plan import _rules
from tensorbridge._runtime import _cache
from tensorbridge.backends import Device

Parcel = type("Parcel", (Crate,), {})
PARCELS = Crates("parcels", Parcel)
bridge.register_backend(PARCELS)


def values(n, dtype="float32"):
    return aligned(np.arange(3 * n, dtype=dtype).reshape(n, 3))


SOURCES = {
    **{name: lambda n, name=name: make(name, values(n)) for name in BACKENDS},
    "list": lambda n: [[1, 2]] * n,
    "bool": lambda n: n > 2,
    "list of arrays": lambda n: [make(name, values(n)) for name in BACKENDS],
    "scalar": np.float32,
    "buffer": lambda n: memoryview(values(n)),
    "subclass": lambda n: values(n).view(np.recarray),
    "empty": lambda n: values(n)[:0],
    "nine axes": lambda n: values(n).reshape(n, 3, *[1] * 7),
    "plug-in": lambda n: Parcel(values(n)),
    "unfinished": lambda n: Parcel(values(n), finished=False),
    "on a device": lambda n: Parcel(values(n), Device("xpu", 0)),
}
if have("torch"):
    SOURCES["parameter"] = lambda n: torch.nn.Parameter(make("torch", values(n)))
if have("tensorflow"):
    SOURCES["variable"] = lambda n: tf.Variable(values(n))
if have("pandas") and have("pyarrow") and have("array_api_strict"):
    import array_api_strict as xp
    import pandas as pd
    import pyarrow as pa

    SOURCES["series"] = lambda n: pd.Series(values(n).ravel(), copy=False)
    SOURCES["frame"] = lambda n: pd.DataFrame(values(n), copy=False)
    SOURCES["arrow"] = lambda n: pa.array(values(n).ravel())
    SOURCES["array API"] = lambda n: xp.asarray(values(n))


@pytest.fixture
def plans(monkeypatch):
    """The arguments of each call of the planner."""
    asked, plan = [], _rules.plan
    monkeypatch.setattr(_rules, "plan", lambda *arguments: asked.append(arguments) or plan(*arguments))
    forget()
    with bridge.policy(sync="allow"):
        yield asked


@pytest.mark.parametrize("to", [*BACKENDS, "parcels", *["array_api_strict"] * ("arrow" in SOURCES)])
def test_every_source_and_target_is_planned_once(to, plans):
    for kind, source in SOURCES.items():
        plans.clear()
        for n in range(2, 12):
            x = source(n)
            assert bridge.to_numpy(bridge.convert(x, to, copy=True)).shape == bridge.to_numpy(x).shape
        assert all(plans.count(each) == 1 for each in plans), kind
        # By chance, memory lands on or off the target's boundary, and work has finished or not.
        settled = {
            (facts.state.name, facts.dtype, facts.layout & ~OFF_BOUNDARY, options) for facts, *_, options in plans
        }
        assert len(settled) <= 3, kind  # one for each of the three calls


def test_so_are_devices_loans_trees_and_decorated_functions(plans):
    double = bridge.accepts("numpy")(lambda x: x * 2)
    for n in range(2, 12):
        example = bridge.convert(values(n), "parcels", device=Bay(1))
        bridge.convert_tree({"a": [values(n)], "none": values(n)[:0]}, example)
        bridge.explain(example, "numpy")
        with bridge.borrow(example, "numpy") as loan:
            loan += 1
        assert_same(double(example).cells, 2 * values(n) + 2)
        if n == 2:
            at_first = len(plans)
    assert 0 < at_first <= len(plans) <= at_first + 2  # for memory that lands on a boundary by chance, or off it


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(_cache, "MAX_ENTRIES", 200)
    kinds = []
    for n in range(1, 2500):
        kind = type("Made", (np.ndarray,), {})
        kinds.append(weakref.ref(kind))
        bridge.to_numpy(values(1).view(kind), copy=True), bridge.to_numpy([], dtype=f"U{n}")
    gc.collect()
    assert len(_cache.requests) < 200 and kinds[0]() is None


def test_an_emptied_cache_has_all_its_room(monkeypatch, plans):
    monkeypatch.setattr(_cache, "MAX_ENTRIES", 50)
    for _ in range(50):
        forget()
        plans.clear()
        for n in range(2, 5):
            bridge.to_numpy(values(n), copy=True)
        assert len(plans) == 1


@pytest.mark.parametrize("to", BACKENDS)
def test_an_example_is_not_kept_alive(to):
    example = make(to, values(2))
    alive = weakref.ref(example)
    for _ in range(3):
        bridge.convert(values(2), example)
    del example
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("to", BACKENDS)
@pytest.mark.parametrize("options", [{}, {"copy": True}, {"donate": True}])
def test_what_a_dtype_carries_never_passes_to_another_array(to, options):
    plain = values(2, "int32")
    for odd in (np.dtype(("i4", [("low", "i2"), ("high", "i2")])), np.dtype("i4", metadata={"unit": "m"})):
        forget()
        for x, dtype in [(plain.view(odd), None), (plain, None), (values(2), odd), (values(2), np.dtype("i4"))] * 2:
            result = bridge.convert(x, to, dtype=dtype, **options)
            expected = (x.dtype if dtype is None else dtype) if to == "numpy" else plain.dtype
            found = result.dtype if to in ("numpy", "jax") else read(result).dtype
            assert (found.names, found.metadata) == (expected.names, expected.metadata)


@needs("torch")
def test_a_storage_that_has_shrunk_is_refused_warm_as_cold():
    run_python(f"""
        import pytest, torch, tensorbridge as bridge
        Mine = type("Mine", (torch.Tensor,), {{}})
        wraps = [lambda t: t, torch.nn.Parameter, lambda t: t.as_subclass(Mine), lambda t: t[-4:], lambda t: t[::999]]
        for wrap in wraps:
            def shrunk():
                whole = torch.empty(10**7)
                part = wrap(whole)
                whole.untyped_storage().resize_(64)
                return part
            for to in {[name for name in BACKENDS if name != "tensorflow"]}:
                for options in [{{"copy": True}}] + [{{}}, {{"copy": False}}] * (to != "torch"):
                    for convert in (bridge.convert, bridge.convert_tree):
                        if to == "numpy" or options.get("copy") is not False:
                            convert(wrap(torch.ones(2000)), to, **options)
                        with pytest.raises(bridge.UnsupportedArrayError, match="freed"):
                            convert(shrunk(), to, **options)
            with pytest.raises(bridge.UnsupportedArrayError, match="freed"):
                bridge.to_numpy([shrunk()])
            with pytest.raises(bridge.UnsupportedArrayError, match="freed"):
                bridge.to_torch([shrunk().requires_grad_()])
        packed = torch.empty(10**7, dtype=torch.uint8).view(torch.uint4)
        packed.untyped_storage().resize_(64)
        with pytest.raises(bridge.UnsupportedDtypeError):
            bridge.to_torch(packed, copy=True)
    """)


@needs("torch")
def test_memory_is_held_while_another_thread_replaces_it():
    run_python("""
        import sys, threading, numpy as np, torch, tensorbridge as bridge
        sys.setswitchinterval(1e-5)
        torch.ones(1).numpy()  # torch 2.3 deadlocks if two threads are the first to look for NumPy
        for p in (torch.ones(1), torch.nn.Parameter(torch.ones(1))):
            stop = threading.Event()
            def replace():
                n = 0
                while not stop.is_set():
                    n = n % 2 + 1
                    p.data = torch.full((9_000_000 * n,), float(n))
            thread = threading.Thread(target=replace)
            thread.start()
            try:
                for options in [{"copy": True}, {"dtype": "float16"}, {"dtype": "complex64"}, {}] * 4:
                    for a in (bridge.to_numpy(p, **options), *bridge.convert_tree([p], "numpy", **options)):
                        assert len(a) == 1 or a[0] == a[-1] == len(a) // 9_000_000
            finally:
                stop.set()
                thread.join()
    """)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    ("module", "call"),
    [
        ("ml_dtypes", "bridge.to_numpy([1], dtype='bfloat16')"),
        ("optree", "bridge.convert_tree([np.ones(1)], 'numpy')"),
        ("importlib.metadata", "bridge.to_numpy(array.array('f', [1]))"),
        pytest.param("torch", "bridge.to_torch([1])", marks=needs("torch")),
    ],
)
def test_a_fork_while_another_thread_makes_the_first_conversion(module, call):
    run_python(f"""
        import array, os, signal, sys, threading, time, numpy as np, tensorbridge as bridge
        importing = threading.Event()
        class Slow:
            def find_spec(self, name, path=None, target=None):
                spec = name == {module!r} and sys.meta_path[-1].find_spec(name, path)
                if spec:
                    run = spec.loader.exec_module
                    spec.loader.exec_module = lambda module: (importing.set(), time.sleep(0.3), run(module))
                return spec or None
        sys.meta_path = [Slow(), *sys.meta_path, __import__("importlib.machinery").machinery.PathFinder]
        threading.Thread(target=lambda: {call}).start()
        assert importing.wait(60)
        child = os.fork()
        if not child:
            signal.alarm(20)
            {call}
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    """)


NUMBERS = st.one_of(st.booleans(), st.integers(-5, 5), st.integers(-(2**64), 2**64), st.floats())
ROWS = st.integers(0, 3).flatmap(lambda n: st.lists(st.lists(NUMBERS, min_size=n, max_size=n).map(tuple), max_size=3))


@given(st.one_of(NUMBERS, st.lists(NUMBERS, max_size=4), ROWS))
def test_literals_are_numpys_or_refused_as_inexact(literal):
    expected = np.array(literal)
    exact = np.array(literal, object).ravel().tolist()
    if expected.dtype == object or any(a != b for a, b in zip(exact, expected.ravel().tolist(), strict=True) if a == a):
        with pytest.raises(bridge.LossyConversionError):
            bridge.to_numpy(literal)
    else:
        assert_same(bridge.to_numpy(literal), expected)


@needs("pandas", "pyarrow")
@pytest.mark.parametrize("rows", [2, 200])
@pytest.mark.parametrize("dtype", ["Float64", "Int64", "float64[pyarrow]", "category", "Sparse[float64]", "string"])
def test_a_frame_with_nulls_is_refused_however_it_is_stored(dtype, rows):
    column = pd.Series([1] * rows + [None]).astype(dtype)
    for frame in (column.to_frame(), pd.DataFrame({"a": column, "b": 0.5}), pd.DataFrame({"a": 1, "b": column})):
        with pytest.raises(bridge.UnsupportedArrayError, match="nulls"):
            bridge.to_numpy(frame)
    assert np.isnan(bridge.to_numpy(pd.DataFrame({"a": [np.nan] * rows, "b": 1}))[:, 0]).all()


def test_a_list_that_holds_itself_anywhere_is_refused():
    first, last = [], [[1]]
    first += [first, first]
    last += [last, last]
    for cycle in (first, last, [[first]], [[[1]], last]):
        with pytest.raises(bridge.UnsupportedArrayError, match="nested"):
            bridge.to_numpy(cycle)


def test_a_fast_reader_spares_a_plug_in_its_description():
    class Quick(Crates):
        described = 0

        def describe(self, x):
            self.described += 1
            return super().describe(x)

        def fast_reader(self, kind):
            return lambda x: (x.access, x.cells) if x.finished else None

    kind = type("Tracked", (Crate,), {"access": "autograd"})
    bridge.register_backend(backend := Quick("quick", kind))
    x = kind(values(2))
    view = bridge.to_numpy(x)
    assert address(view) == address(x.cells) and not view.flags.writeable and x.cells.flags.writeable
    assert backend.described == 0
    assert bridge.to_numpy(kind(values(2), finished=False), sync="allow").shape == (2, 3) and backend.described == 1
    with pytest.raises(AssertionError, match="fast reader"):
        bridge.testing.check_backend("quick")  # describe() calls the same arrays writable
