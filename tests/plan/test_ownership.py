"""Who may write, and what a write shows in."""

import gc
import weakref

import numpy as np
import pytest
from oracle import BACKENDS, address, aligned, among, assert_same, jax, jnp, make, mx, needs, read, tf, torch

import tensorbridge as bridge

VALUES = np.arange(32, dtype=np.float32).reshape(4, 8)


def source_of(kind):
    if kind == "read-only":
        array = aligned(VALUES)
        array.flags.writeable = False
        return array
    return make("torch", VALUES).requires_grad_() if kind == "autograd" else make(kind, VALUES)


# What makes each cell share: nothing (""), an option, or only copy=False (None).
TABLE = {
    "numpy": {"torch": "", "jax": "donate", "tensorflow": "donate", "mxnet": "donate"},
    "torch": {"numpy": "", "jax": "donate", "tensorflow": "donate", "mxnet": "donate"},
    "read-only": {"numpy": "", "torch": "writable", "jax": "donate", "tensorflow": "donate", "mxnet": None},
    "jax": {"numpy": "", "torch": "writable", "tensorflow": "", "mxnet": None},
    "tensorflow": {"numpy": "", "torch": "writable", "jax": "", "mxnet": None},
    "autograd": {"numpy": "", "jax": None, "tensorflow": None, "mxnet": None},
    "mxnet": {"numpy": None, "torch": None, "jax": None, "tensorflow": None},
}
OWNERS = {"read-only": "numpy", "autograd": "torch"}
CELLS = [
    (kind, target, key)
    for kind, row in TABLE.items()
    for target, key in row.items()
    if {OWNERS.get(kind, kind), target} <= set(BACKENDS)
]


@pytest.mark.parametrize(("kind", "target", "key"), CELLS)
def test_ownership_table(kind, target, key):
    protected = kind in ("read-only", "jax", "tensorflow", "autograd")
    for _ in range(2):
        x = source_of(kind)
        for options, shares in [
            ({}, key == ""),
            ({"donate": True}, key in ("", "donate")),
            ({"writable": False}, key in ("", "writable")),
            ({"writable": True}, key == "" and not protected),
            ({"copy": False}, True),
        ]:
            result = bridge.convert(x, target, **options)
            assert (address(result) == address(x)) == shares, options
            assert_same(result, VALUES)
            if target == "numpy":
                assert result.flags.writeable == (options.get("writable") is not False and not (shares and protected))
        if protected:
            with pytest.raises(bridge.CopyRequiredError, match="you will write"):
                bridge.convert(x, target, copy=False, writable=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_array_with_nothing_to_change_is_itself(backend):
    x = make(backend, VALUES)
    for options in ({}, {"copy": False}, {"dtype": "float32"}, {"device": "cpu"}, {"order": "C"}) * 2:
        assert bridge.convert(x, backend, **options) is x
        assert bridge.convert(x, x, **options) is x


def test_writable_false_does_not_touch_the_source():
    array = VALUES.copy()
    for _ in range(2):
        view = bridge.to_numpy(array, writable=False)
        assert (array.flags.writeable, view.flags.writeable, np.shares_memory(array, view)) == (True, False, True)


@pytest.mark.parametrize("target", BACKENDS)
@pytest.mark.parametrize("size", [4, 1 << 22])
def test_a_write_the_instant_a_copy_returns_does_not_show(target, size):
    for _ in range(3):
        array = aligned(np.ones(size, np.float32))
        result = bridge.convert(array, target, copy=True)
        array[:] = 0
        assert read(result).all()
        assert array.flags.writeable


@needs("torch")
def test_read_only_memory_is_never_written(tmp_path):
    raw = b"abcd"
    np.arange(4, dtype=np.uint8).tofile(tmp_path / "data")
    mapped = np.memmap(tmp_path / "data", mode="r")
    for _ in range(2):
        for source in (np.frombuffer(raw, "u1"), raw, mapped, np.broadcast_arrays(np.ones(1), np.ones(4))[0]):
            before = np.array(memoryview(source))
            bridge.to_torch(source).add_(1)
            assert np.array_equal(memoryview(source), before)


@needs("torch")
class TestTorchSources:
    @pytest.mark.parametrize("reallocate", ["set_", "data", "resize_"])
    @pytest.mark.parametrize("target", among("numpy", "jax", "tensorflow"))
    def test_a_view_survives_reallocation(self, target, reallocate):
        # Enough rounds to go both through the export and through a storage that is already locked.
        for round_ in range(80):
            tensor = torch.ones(4096)
            if round_ > 20:
                tensor.numpy()
            view = bridge.convert(tensor, target, copy=False)
            if reallocate == "set_":
                tensor.set_(torch.zeros(2))
            elif reallocate == "data":
                tensor.data = torch.zeros(2)
            else:
                with pytest.raises(RuntimeError, match="resiz"):
                    tensor.resize_(1 << 20)
            del tensor
            churn = [torch.zeros(4096) for _ in range(4)]
            assert read(view).all() and not churn[0].any()

    @pytest.mark.parametrize("target", BACKENDS)
    def test_copies_plans_and_failures_leave_the_storage_resizable(self, target):
        bridge.convert(torch.ones(16), target, copy=False)
        for _ in range(3):
            tensor = torch.ones(17)
            bridge.explain(tensor, target)
            bridge.shares_memory(tensor, bridge.convert(tensor, target, copy=True))
            if target in ("jax", "tensorflow"):
                bridge.convert(tensor, target)
                with pytest.raises(bridge.CopyRequiredError, match="4 bytes past a 64-byte boundary"):
                    bridge.convert(tensor[1:], target, copy=False)
            assert tensor.resize_(1000).numel() == 1000

    @pytest.mark.parametrize("target", [name for name in BACKENDS if name not in ("torch", "mxnet")])
    def test_lazy_flags(self, target):
        plain = torch.full((300, 300), 1 + 2j)
        plain.numpy()
        cases = [
            (plain.conj().imag, -2),
            (plain.conj(), 1 - 2j),
            (torch._C._VariableFunctions._neg_view(plain), -1 - 2j),
        ]
        for lazy, value in cases:
            for _ in range(40):  # so that routes cached for the plain tensors are tried on the lazy ones
                for copy in (None, True):
                    bridge.convert(plain, target, copy=copy), bridge.convert(plain.imag, target, copy=copy)
            for copy in (None, True):
                assert (read(bridge.convert(lazy, target, copy=copy)) == value).all()
            with pytest.raises(bridge.CopyRequiredError, match="lazy"):
                bridge.convert(lazy, target, copy=False)

    def test_a_tensor_saved_for_backward_cannot_be_altered(self):
        for make_leaf in (lambda: torch.ones(3, requires_grad=True), lambda: torch.nn.Parameter(torch.ones(3))) * 2:
            x = make_leaf()
            y = (x * x).sum()
            with torch.no_grad(), pytest.raises(ValueError, match="read-only"):
                bridge.to_numpy(x)[:] = 5
            bridge.to_numpy(x, writable=True)[:] = 5
            y.backward()
            assert x.grad.tolist() == [2, 2, 2]

    def test_a_change_within_torch_keeps_the_gradient(self):
        x = torch.ones(3, requires_grad=True)
        for _ in range(2):
            (bridge.to_torch(x, dtype="float64") + bridge.to_torch(x, copy=True)).sum().backward()
        assert x.grad.tolist() == [4, 4, 4]


@needs("jax")
def test_a_view_of_jax_survives_deletion_and_donation():
    for name in ("float32", "bfloat16") * 2:
        x, y = (jnp.full(4096, 2, name).block_until_ready() for _ in range(2))
        views = bridge.to_numpy(x), bridge.to_numpy(y)
        x.delete()
        jax.jit(lambda v: v * 0, donate_argnums=0)(y).block_until_ready()
        assert all((view == 2).all() for view in views)
        with pytest.raises(bridge.UnsupportedArrayError, match="deleted"):
            bridge.to_numpy(x)
        assert bridge.is_ready(x)


@needs("jax")
@pytest.mark.parametrize("end", [lambda x: x.delete(), lambda x: jax.jit(lambda v: v + 1, donate_argnums=0)(x)])
def test_a_jax_array_known_to_be_finished_can_still_be_deleted_donated_and_freed(end):
    x = jnp.full(4096, 2.0).block_until_ready()
    for _ in range(3):
        assert bridge.to_numpy(x)[0] == 2
    jax.block_until_ready(end(x))
    assert x.is_deleted()
    with pytest.raises(bridge.UnsupportedArrayError, match="deleted"):
        bridge.to_numpy(x)
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None


@needs("tensorflow")
def test_a_variable_gives_its_values_as_of_the_call():
    variable = tf.Variable(VALUES)
    for update in (lambda: variable.assign_add(VALUES), lambda: variable.scatter_nd_add([[0, 0]], [1.0])) * 2:
        before, view = variable.numpy(), bridge.to_numpy(variable, copy=False)
        update()
        assert np.array_equal(view, before) and not np.array_equal(view, variable.numpy())
    assert bridge.to_tensorflow(variable) is variable


@needs("tensorflow")
def test_a_change_within_tensorflow_keeps_the_gradient():
    x = tf.constant([1.0, 2.0])
    for _ in range(2):
        bridge.to_tensorflow(x, copy=True)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = bridge.to_tensorflow(bridge.to_tensorflow(x, copy=True), dtype="float64") * 3
        assert tape.gradient(y, x).numpy().tolist() == [3, 3]


@needs("mxnet")
class TestMXNet:
    @pytest.mark.parametrize("copy", [None, False])
    def test_pending_writes_are_waited_for(self, copy):
        x = mx.np.zeros((1000, 1000))
        for _ in range(20):
            x += 1
        assert (bridge.to_numpy(x, copy=copy, sync="allow") == 20).all()

    def test_both_array_classes(self):
        legacy = mx.nd.array(VALUES)
        legacy.wait_to_read()
        assert type(bridge.to_mxnet(legacy)) is mx.np.ndarray
        assert address(bridge.to_mxnet(legacy)) == address(legacy)
        assert type(bridge.convert(VALUES, legacy)) is mx.nd.NDArray
        assert bridge.convert(legacy, legacy) is legacy
        assert_same(bridge.to_numpy(legacy), VALUES)

    def test_a_parameter(self):
        parameter = mx.gluon.Parameter("w", shape=(2, 3))
        parameter.initialize(mx.init.One())
        assert bridge.to_numpy(parameter, sync="allow").tolist() == [[1] * 3] * 2

    def test_adopted_memory_goes_through_optimised_operators(self):
        image = bridge.convert(aligned(np.ones((1, 8, 16, 16), np.float32), 4), mx.nd.ones(1), copy=False)
        y = mx.nd.Convolution(image, mx.nd.ones((16, 8, 3, 3)), kernel=(3, 3), num_filter=16, no_bias=True)
        assert (bridge.to_numpy(y, sync="allow") == 72).all()


class TestBorrow:
    @pytest.mark.parametrize("target", among("numpy", "torch", "mxnet"))
    @pytest.mark.parametrize("source", among("numpy", "torch", "mxnet"))
    @pytest.mark.parametrize("options", [{}, {"copy": True}, {"dtype": "float64"}])
    def test_changes_arrive(self, source, target, options):
        x = make(source, VALUES)
        with bridge.borrow(x, target, sync="allow", **options) as loan:
            loan += 1
        assert_same(x, VALUES + 1)

    @needs("torch")
    def test_a_copy_is_written_back_only_on_normal_exit(self):
        array = VALUES.copy()
        with pytest.raises(KeyError), bridge.borrow(array[::-1], "torch") as loan:
            loan.zero_()
            raise KeyError
        assert np.array_equal(array, VALUES)
        with bridge.borrow(array[::-1, ::2], "torch") as loan:
            loan[0] = -1
        assert array[3].tolist() == [-1, 25, -1, 27, -1, 29, -1, 31]

    @needs("tensorflow")
    def test_a_variable(self):
        variable = tf.Variable(VALUES)
        snapshot = bridge.to_numpy(variable)
        with bridge.borrow(variable, "numpy") as loan:
            loan *= 2
        loan[...] = 0
        assert np.array_equal(variable.numpy(), VALUES * 2) and np.array_equal(snapshot, VALUES)

    @pytest.mark.parametrize("kind", ["read-only", *among("jax", "tensorflow"), *["autograd"] * len(among("torch"))])
    def test_what_must_not_be_written_is_refused_on_entry(self, kind):
        with (
            pytest.raises(bridge.UnsupportedArrayError, match="cannot borrow"),
            bridge.borrow(source_of(kind), "numpy"),
        ):
            pytest.fail("the block ran")

    @pytest.mark.parametrize("x", [[1, 2], 3.0, b"ab", np.float32(1)])
    def test_so_is_what_has_no_writable_memory(self, x):
        with pytest.raises(bridge.UnsupportedArrayError), bridge.borrow(x, "numpy"):
            pytest.fail("the block ran")

    @needs("jax")
    def test_an_immutable_target_is_refused(self):
        with pytest.raises(bridge.InvalidArgumentError, match="cannot be written"), bridge.borrow(VALUES, "jax"):
            pytest.fail("the block ran")

    @needs("torch")
    def test_autograd_notices(self):
        data, weight = torch.ones(3), torch.ones(3, requires_grad=True)
        loss = (data * weight).sum()
        with bridge.borrow(data, "numpy") as loan:
            loan[:] = 2
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("target", BACKENDS)
def test_empty_is_adopted_by_everyone(target):
    for shape in (7, (3, 5), [1 << 20]):
        array = bridge.empty(shape, "int32")
        assert address(bridge.convert(array, target, copy=False)) == address(array)


@pytest.mark.parametrize("other", among("numpy", "torch"))
def test_shares_memory_is_exact(other):
    array = np.zeros(10)
    twin = array if other == "numpy" else torch.from_numpy(array)
    assert bridge.shares_memory(array[::2], twin[4:5])
    assert not bridge.shares_memory(array[::2], twin[1::2])
    assert not bridge.shares_memory(array[:5], twin[5:])
    assert not bridge.shares_memory(array, [0.0])
