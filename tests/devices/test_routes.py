"""Every route gives the right bits in the right place, and the host waits only if the plan said that it may."""

import itertools

import gpu
import numpy as np
import pytest
from gpu import ORDERING, WITH_STREAMS, Slow, address, assert_all, cupy, own_stream, read, require, serial, upload
from oracle import STANDARD, assert_same, dtype_named, jax, random_bits, run_python, torch

import tensorbridge as bridge

FRAMEWORKS = (*ORDERING, "tensorflow", "mxnet")
SOURCES = (*ORDERING, "numpy", "pinned", "torch on the host")
TARGETS = [(name, device) for name in ORDERING for device in ("cuda:0", "cuda:1")]
TARGETS += [(name, "cpu") for name in ("numpy", "torch", "jax")]
OPTIONS = [{}, {"copy": True}, {"donate": True}, {"writable": False}]


def on_host(source, value):
    if source == "pinned":
        x = gpu.pinned(64)
        x[...] = value
        return x
    return np.full(64, value, np.float32) if source == "numpy" else torch.full((64,), float(value))


def is_shared(source, target, device, options):
    """The rules of sharing, for arrays on one GPU."""
    if device != "cuda:0" or options.get("copy"):
        return False
    if source == target or "jax" not in (source, target):
        return True
    return source == "jax" and options.get("writable") is False


@pytest.mark.parametrize(("target", "device"), TARGETS)
@pytest.mark.parametrize("source", SOURCES)
def test_the_host_waits_only_if_the_plan_says_so(source, target, device):
    require("torch", target, *{source} & set(ORDERING), devices=2 if device == "cuda:1" else 1)
    for options, is_warm in itertools.product(OPTIONS, (False, True)):
        value = serial()
        with own_stream("torch"), own_stream("cupy" if "cupy" in (source, target) else None):
            with Slow(source, target, "torch") as slow:
                x = slow.array(source, value) if source in ORDERING else on_host(source, value)
                plan = bridge.explain(x, target, device=device, **options)
                if plan.syncs is False:
                    result = bridge.convert(x, target, device=device, sync="raise", **options)
                else:
                    with pytest.raises(bridge.HostSyncError):
                        bridge.convert(x, target, device=device, sync="raise", **options)
            # On hardware, a first call may outlast the slow work by loading a kernel.
            assert slow.waits == 0 or not (is_warm or gpu.ON_STANDIN)
            assert plan.syncs == (source in ORDERING and device == "cpu")
            if plan.syncs:
                result = bridge.convert(x, target, device=device, sync="allow", **options)
            assert gpu.framework_of(result) == target
            assert_all(read(result), value)
            assert gpu.device_number(result) == (None if device == "cpu" else int(device[-1]))
            if source in ORDERING:
                assert (address(result) == address(x)) == is_shared(source, target, device, options) == plan.shares
        gpu.finish_everything()


@pytest.mark.parametrize(("source", "target"), list(itertools.product(FRAMEWORKS, repeat=2)))
def test_bits_between_frameworks(source, target):
    require(source, target)
    for name, copy in itertools.product(["bool", "uint8", "int32", "float16", "float32"], (None, True, False)):
        values = random_bits((64, 32), name)
        assert_same(read(bridge.convert(upload(source, values), target, copy=copy, sync="allow")), values)


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_awkward_arrays_there_and_back(name):
    require(name)
    for array in bridge.testing.awkward_arrays().values():
        x = bridge.convert(array, name, device="cuda", sync="allow")
        assert_same(read(x), array)
        assert_same(bridge.to_numpy(x, sync="allow"), array)


@pytest.mark.parametrize("name", WITH_STREAMS)
def test_every_dtype_there_and_back(name):
    require(name)
    for dtype in (*STANDARD, "bfloat16"):
        values = random_bits((5, 3), dtype)
        x = bridge.convert(values, name, device="cuda")
        assert str(x.dtype).endswith(dtype)
        assert_same(bridge.to_numpy(x, sync="allow"), values)


@pytest.mark.parametrize("name", ORDERING)
def test_negative_zero_keeps_its_sign(name):
    require(name)
    assert np.signbit(read(bridge.convert(np.array(-0.0, np.float32), name, device="cuda")))


@gpu.needs_kernels
@pytest.mark.parametrize(
    ("source", "target"), [("torch", "cupy"), ("torch", "jax"), ("cupy", "torch"), ("cupy", "jax")]
)
def test_views_and_casts_on_the_device(source, target):
    require(source, target)
    values = np.arange(64, dtype=np.float32).reshape(8, 8)
    views = [lambda x: x.T, lambda x: x[1:, ::3], lambda x: x.ravel()[1:]] + [lambda x: x[::-1]] * (source == "cupy")
    for view in views:
        x = view(upload(source, values))
        assert_same(read(bridge.convert(x, target)), view(values))
        assert_same(bridge.to_numpy(x, sync="allow"), view(values))
        assert_same(bridge.fetch(x).result(), view(values))
    assert_same(read(bridge.convert(x, target, dtype="float16")), view(values).astype(np.float16))


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(WITH_STREAMS)))
def test_views_are_shared_as_they_lie(source, target):
    require(source, target)
    x = upload(source, np.arange(64, dtype=np.float32).reshape(8, 8))
    for view, strides in [(x.T, (1, 8)), (x[1:, ::3], (8, 3))]:
        result = bridge.convert(view, target, copy=False)
        found = result.stride() if target == "torch" else tuple(step // 4 for step in result.strides)
        assert (address(result), tuple(result.shape), found) == (address(view), tuple(view.shape), strides)
    if source == "cupy":
        assert min(bridge.to_torch(x[:1][::-1], copy=False).stride()) >= 0


@pytest.mark.parametrize("source", WITH_STREAMS)
def test_narrowing_for_jax_is_one_copy_and_says_what_the_check_costs(source):
    require(source, "jax")
    ids = upload(source, np.arange(8))
    plan, unchecked = bridge.explain(ids, "jax"), bridge.explain(ids, "jax", dtype="int32")
    assert (plan.copies, plan.syncs, unchecked.copies, unchecked.syncs) == (1, True, 1, False)
    assert 'every value fits, which dtype="int32" would skip' in str(plan)


@gpu.needs_kernels
@pytest.mark.parametrize("source", WITH_STREAMS)
def test_narrowing_for_jax_checks_the_values(source):
    require(source, "jax")
    ends = np.array([-(2**31), 2**31 - 1])
    assert_same(read(bridge.to_jax(upload(source, ends), sync="allow")), ends.astype(np.int32))
    for values in (ends + 1, ends - 1, np.array([np.inf, 1e300])):
        with pytest.raises(bridge.LossyConversionError, match="does not fit"):
            bridge.to_jax(upload(source, values), sync="allow")


@pytest.mark.parametrize("target", ["torch", "jax"])
def test_managed_memory(target):
    require("cupy", target)
    x, value = cupy.ndarray(64, np.float32, cupy.cuda.malloc_managed(256)), serial()
    gpu.queue_write(x, value)
    view = bridge.to_numpy(x, copy=False, sync="allow")
    assert address(view) == address(x) == address(bridge.convert(x, target, copy=False))
    assert_all(view, value)
    assert address(bridge.to_numpy(x, sync="allow")) != address(x)


@pytest.mark.parametrize("name", ORDERING)
def test_a_device_that_is_absent(name):
    require(name)
    with pytest.raises(bridge.DeviceError, match=r"cuda:99.*cuda:0"):
        bridge.convert(np.ones(1, np.float32), name, device="cuda:99")


@pytest.mark.parametrize("name", WITH_STREAMS)
def test_cuda_means_the_current_device(name):
    require(name, devices=2)
    for number in (0, 1, 0, 1):
        with torch.cuda.device(number) if name == "torch" else cupy.cuda.Device(number):
            assert gpu.device_number(bridge.convert(np.ones(1, np.float32), name, device="cuda")) == number


def test_gradients_survive_a_move():
    require("torch")
    weights = torch.ones(4, requires_grad=True)
    with Slow("torch"), pytest.raises(bridge.HostSyncError, match="upload has to wait"):
        assert bridge.explain(weights, "torch", device="cuda").syncs is None
        bridge.to_torch(weights, device="cuda", sync="raise")
    moved = bridge.to_torch(weights, device="cuda", sync="allow")
    assert moved.is_cuda and moved.grad_fn is not None
    assert bridge.to_torch(moved, device="cpu", sync="allow").grad_fn is not None


def test_so_do_a_tangent_and_a_subclass():
    require("torch")
    forward_ad, kind = torch.autograd.forward_ad, type("Image", (torch.Tensor,), {})
    with bridge.policy(sync="allow"), forward_ad.dual_level():
        moved = bridge.to_torch(forward_ad.make_dual(torch.ones(2), torch.full((2,), 5.0)), device="cuda")
        assert_all(read(forward_ad.unpack_dual(bridge.to_torch(moved, device="cpu")).tangent), 5)
        image = bridge.to_torch(torch.ones(2).as_subclass(kind), device="cuda")
        assert image.is_cuda and type(image) is type(bridge.to_torch(image, device="cpu")) is kind


def test_lazy_flags_and_freed_storage():
    require("torch", "cupy")
    x = upload("torch", np.array([1 + 2j], np.complex64))
    assert not bridge.explain(x.conj(), "cupy").shares
    if not gpu.ON_STANDIN:
        assert bridge.to_numpy(x.conj(), sync="allow") == read(bridge.to_cupy(x.conj())) == 1 - 2j
    bridge.to_cupy(x), bridge.to_numpy(x, sync="allow")
    x.untyped_storage().resize_(0)
    for target in ("cupy", "numpy"):
        with pytest.raises(bridge.UnsupportedArrayError, match="freed"):
            bridge.convert(x, target, sync="allow")


def test_an_upload_under_torch_func_has_its_values():
    require("torch")
    seen = []

    def loss(x):
        seen.append(bridge.to_torch(np.full(3, 7, np.float32), device="cuda"))
        return x.sum()

    torch.func.grad(loss)(torch.ones(2))
    assert_all(read(seen[0]), 7)


def test_channels_last_is_kept_within_torch():
    require("torch")
    images = torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    there = bridge.to_torch(images, device="cuda")
    back = bridge.to_torch(there, device="cpu", sync="allow")
    assert there.stride() == back.stride() == images.stride() and torch.equal(back, images)


def test_bfloat16_from_torch_to_cupy():
    require("torch", "cupy")
    x = torch.arange(4).bfloat16().cuda()
    assert_same(read(bridge.to_cupy(x)), np.arange(4).astype(dtype_named("bfloat16")))


def test_conformance_of_cupy():
    require("cupy")
    bridge.testing.check_backend("cupy")


class TestJax:
    @pytest.fixture(autouse=True)
    def jax_is_here(self):
        require("jax", "torch")

    def test_pinned_host_arrays(self):
        values = np.arange(8, dtype=np.float32)
        card = jax.devices("cuda")[0]
        example = jax.device_put(values, jax.sharding.SingleDeviceSharding(card, memory_kind="pinned_host"))
        for target, device in itertools.product(("torch", "jax"), ("cpu", "cuda")):
            result = bridge.convert(example, target, device=device, sync="allow")
            assert_same(read(result), values)
            assert gpu.device_number(result) == (0 if device == "cuda" else None)
        assert_same(bridge.to_numpy(example, sync="allow"), values)
        assert bridge.convert(example, example) is example
        for source in (values, upload("jax", values), upload("torch", values), example):
            result = bridge.convert(source, example, copy=True, sync="allow")
            assert result.sharding.memory_kind == "pinned_host" and address(result) != address(example)
            assert_same(read(result), values)

    def test_a_concrete_array_inside_jit(self):
        x, seen = upload("jax", np.arange(4, dtype=np.float32)), []
        jax.make_jaxpr(lambda: seen.extend([bridge.to_torch(x), bridge.to_jax(x, copy=True)]))()
        assert [read(each).tolist() for each in seen] == [[0, 1, 2, 3]] * 2

    def test_a_download_for_reading_is_one_copy(self):
        x = upload("jax", np.arange(4, dtype=np.float32))
        for_reading = bridge.to_numpy(x, writable=False, sync="allow")
        assert address(for_reading) == address(np.asarray(x)) and not for_reading.flags.writeable
        bridge.to_numpy(x, sync="allow")[...] = 9
        assert read(x).tolist() == [0, 1, 2, 3]

    def test_given_one_gpu_and_no_cpu(self):
        last = gpu.device_count() - 1
        run_python(
            f"""
            import jax, numpy as np, pytest, tensorbridge as bridge
            jax.config.update("jax_cuda_visible_devices", "{last}")
            x = bridge.to_jax(np.arange(3, dtype=np.float32))
            assert [device.local_hardware_id for device in x.devices()] == [{last}]
            assert bridge.to_jax(x, device="cuda:{last}") is x
            tensor = bridge.to_torch(x, writable=False)
            assert (tensor.device.index, tensor.data_ptr()) == ({last}, x.unsafe_buffer_pointer())
            assert np.asarray(bridge.to_jax(tensor)).tolist() == [0, 1, 2]
            for absent in ["cpu"] + ["cuda:0"] * bool({last}):
                with pytest.raises(bridge.DeviceError):
                    bridge.to_jax(x, device=absent)
            """,
            JAX_PLATFORMS="cuda",
        )


@pytest.mark.parametrize("block", [float, int, bool, lambda x: x.item(), lambda x: x.tolist()])
@pytest.mark.parametrize("name", ORDERING)
def test_watch_sees_a_download(name, block):
    require(name)
    x = upload(name, np.array(1, np.float32))
    with bridge.watch() as watching:
        block(x)
    assert [(event.kind, event.backend, event.filename) for event in watching.events] == [("transfer", name, __file__)]


TORCH_COPIES = {
    "copy_": lambda x, host: host.copy_(x),
    "copy_ to pageable memory": lambda x, host: host.copy_(x, non_blocking=True),
    "as_tensor": lambda x, host: torch.as_tensor(x, device="cpu"),
    "cuda": lambda x, host: host.cuda(),
    "literal": lambda x, host: torch.tensor([1.0], device="cuda"),
    "is_nonzero": lambda x, host: torch.is_nonzero(x[0]),
    "to the host, not blocking": lambda x, host: x.to("cpu", non_blocking=True),
    "on the device": lambda x, host: x.clone(),
}


@pytest.mark.parametrize("name", TORCH_COPIES)
def test_watch_sees_a_torch_call_exactly_when_the_host_waits(name):
    require("torch")
    x, host = upload("torch", np.ones(8, np.float32)), torch.ones(8)
    TORCH_COPIES[name](x, host)  # the first of its kind may allocate
    with bridge.watch() as watching, Slow("torch") as slow:
        TORCH_COPIES[name](x, host)
    assert [(event.kind, event.implicit) for event in watching.events] == [("transfer", True)] * bool(slow.waits)


def test_watch_hooks_torch_when_it_first_uses_cuda_and_an_upload_to_an_idle_gpu_is_no_sync():
    require("torch")
    run_python("""
        import tensorbridge as bridge
        with bridge.watch(sync="raise") as watching:
            import torch
            assert not torch.cuda.is_initialized()
            torch.ones(2).cuda()
        assert [(event.op, event.lineno, event.implicit) for event in watching.events] == [("upload", 6, False)]
    """)


@pytest.mark.parametrize("name", WITH_STREAMS)
def test_watch_sees_our_transfers(name):
    require(name)
    with bridge.watch() as watching, pytest.warns(bridge.HostSyncWarning, match="from a device"):
        bridge.to_numpy(bridge.convert(np.ones(8, np.float32), name, device="cuda"))
    assert [(event.kind, event.nbytes, event.implicit) for event in watching.events] == [
        ("transfer", 32, False),
        ("transfer", 32, True),
    ]


@pytest.mark.parametrize("name", WITH_STREAMS)
def test_borrow_and_accepts_on_the_host(name):
    require(name)
    x = upload(name, np.ones((4, 4), np.float32))
    with bridge.borrow(x, "numpy", sync="allow") as loan:
        loan[:, ::2] += 1
    result = bridge.accepts("numpy", sync="allow")(lambda array: array.sum(0))(x)
    assert gpu.device_number(result) == 0 and read(result).tolist() == [8, 4, 8, 4]
