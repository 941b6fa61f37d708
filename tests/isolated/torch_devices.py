"""The routes of torch's devices other than CUDA, on a device written in Python and on torch's own lazy one."""

import threading

import numpy as np
import pytest
import torch
import toy_device
from oracle import BACKENDS, assert_same, read
from toy_device import behind

import tensorbridge as bridge
from tensorbridge._core._view import View
from tensorbridge._runtime import _executor, _steps
from tensorbridge._runtime._cache import request_for

pytestmark = pytest.mark.filterwarnings("error::tensorbridge.HostSyncWarning")


def on_toy(values):
    return torch.from_numpy(np.asarray(values)).to("toy")


@pytest.fixture(autouse=True)
def fresh_records():
    toy_device.waits.clear()
    toy_device.reading_threads.clear()


@pytest.mark.parametrize("device", ["toy", "toy:0", torch.device("toy")])
def test_there_and_back(device):
    for array in bridge.testing.awkward_arrays().values():
        x = bridge.to_torch(array, device=device, sync="allow")
        assert x.device == torch.device("toy:0")
        assert_same(behind(x).numpy(), array)
        for target in BACKENDS:
            assert_same(read(bridge.convert(x, target, device="cpu", sync="allow")), array)


def test_absent_devices():
    with pytest.raises(bridge.DeviceError, match="cpu, toy:0"):
        bridge.to_torch([1], device="toy:1")
    for target, device in [("numpy", "toy"), ("torch", "tyo"), ("torch", "nn"), ("torch", "mps")]:
        with pytest.raises(bridge.DeviceError):
            bridge.convert([1], target, device=device)


def test_a_download_is_a_sync_and_an_upload_may_be(monkeypatch):
    values = np.ones(3, np.float32)
    with pytest.raises(bridge.HostSyncError, match="from a device"):
        bridge.to_numpy(on_toy(values), sync="raise")
    assert toy_device.waits == []
    assert bridge.explain(values, "torch", device="toy").syncs is None
    bridge.to_torch(values, device="toy", sync="raise")
    busy = [0.2]
    monkeypatch.setattr(torch.toy, "synchronize", lambda: busy and threading.Event().wait(busy.pop()))
    with pytest.raises(bridge.HostSyncError, match="upload has to wait"):
        bridge.to_torch(values, device="toy", sync="raise")


def test_wait_names_the_arrays_device():
    bridge.wait(on_toy([1]))
    assert toy_device.waits == [0]


def test_a_tree_waits_once():
    tree = [on_toy(np.full((2, 3), n, np.float32)).T for n in range(50)]
    toy_device.waits.clear()
    result = bridge.convert_tree(tree, "numpy", sync="allow")
    assert [leaf.tolist() for leaf in result] == [[[n] * 2] * 3 for n in range(50)] and toy_device.waits == [0]


def test_fetch_queues_its_copies_on_the_callers_thread():
    x = on_toy(np.arange(4, dtype=np.float32))
    future = bridge.fetch([x, x[1]], scalars=True)
    x.zero_()
    whole, second = future.result()
    assert (whole.tolist(), second) == ([0, 1, 2, 3], 1)
    assert toy_device.reading_threads == {threading.current_thread()} and "copy" not in toy_device.waits


@pytest.mark.parametrize("make", [np.array, lambda values: torch.from_numpy(np.array(values)), lambda values: values])
def test_float64_is_narrowed_under_the_lossy_policy(make):
    for values, narrow in [([0.1, np.inf], torch.float32), ([0.1j], torch.complex64)]:
        with pytest.warns(bridge.LossyConversionWarning, match="torch narrows"):
            x = bridge.to_torch(make(values), device="toy", sync="allow")
        assert x.device.type == "toy" and torch.equal(behind(x), torch.tensor(values, dtype=narrow))
    with bridge.policy(lossy="raise"), pytest.raises(bridge.LossyConversionError):
        bridge.to_torch(make([0.1]), device="toy")
    with bridge.policy(lossy="allow"), pytest.raises(bridge.LossyConversionError, match="does not fit"):
        bridge.to_torch(make([1e300]), device="toy", sync="allow")
    with pytest.raises(bridge.UnsupportedDtypeError, match="cannot hold dtype float64"):
        bridge.to_torch(make([0.1]), device="toy", dtype="float64")
    assert bridge.to_torch(make([0.1])).dtype is torch.float64


def test_narrowing_keeps_a_gradient():
    weights = torch.ones(2, dtype=torch.float64, requires_grad=True)
    with bridge.policy(lossy="allow", sync="allow"):
        assert bridge.to_torch(weights, device="toy").grad_fn is not None


@pytest.mark.parametrize(
    ("values", "narrow", "fits"),
    [
        ([-(2**31), 2**31 - 1], "int32", True),
        ([0, 2**31], "int32", False),
        ([-(2**31) - 1], "int32", False),
        ([np.inf, np.nan, 3e38], "float32", True),
        ([1.0, -1e39], "float32", False),
        ([complex(np.inf, 1)], "complex64", True),
        ([complex(np.inf, 1e39)], "complex64", False),
    ],
)
def test_the_range_check_that_runs_on_a_device(values, narrow, fits, monkeypatch):
    """Its operators are run here on the CPU, because neither stand-in has both kernels and 64-bit floats."""
    job = _executor.prepare(torch.from_numpy(np.array(values)), request_for("numpy", {"dtype": narrow}))
    job.view.info = job.view.info._replace(device=bridge.backends.Device("cuda", 0))
    job.recipe, downloads = job.recipe._replace(remedy="Use a wider dtype"), []
    monkeypatch.setattr(View, "values", lambda view: downloads.append(1) or np.array(values))
    if fits:
        _steps._check_fit(job)
    else:
        with pytest.raises(bridge.LossyConversionError, match="does not fit"):
            _steps._check_fit(job)
    assert bool(downloads) != fits


def test_prefetch():
    batches = bridge.prefetch((np.full(2, n, np.float32) for n in range(3)), "torch", device="toy")
    assert [behind(x).tolist() for x in batches] == [[0, 0], [1, 1], [2, 2]]


@pytest.mark.parametrize("block", [float, lambda x: x.tolist(), lambda x: x.cpu(), lambda x: x.to("cpu"), "{}".format])
def test_watch_sees_a_download(block):
    x = on_toy(np.float32(1))
    with bridge.watch() as watching:
        block(x)
        x.to(torch.float16)
    assert [(event.kind, event.implicit) for event in watching.events] == [("transfer", True)]
    with bridge.watch(sync="raise"), pytest.raises(bridge.HostSyncError):
        block(x)


def test_a_lazy_tensor():
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    x = bridge.to_torch(np.arange(3, dtype=np.float32), device="lazy", sync="allow") + 1
    assert x.device.type == "lazy"
    with pytest.raises(bridge.HostSyncError):
        bridge.to_numpy(x, sync="raise")
    assert bridge.to_numpy(x, sync="allow").tolist() == bridge.fetch(x).result().tolist() == [1, 2, 3]
    assert [each.tolist() for each in bridge.convert_tree([x, x * 2], "numpy", sync="allow")] == [[1, 2, 3], [2, 4, 6]]
