"""watch(predict=True) on the CPU. tests/devices/test_waits.py compares it with torch's CUDA code."""

import copy
import io
import sys

import numpy as np
import pytest
from oracle import have, run_python

import tensorbridge as bridge

if not have("torch"):
    pytest.skip("this environment has no torch", allow_module_level=True)

import torch
import torch.utils.checkpoint

# `y` is computed from a module, `host` is not, and `device` is the CPU only because there is no GPU.
WAITS = {
    "y.sum().item()": "item",
    "repr(y)": "print",
    "np.asarray(y.detach())": "np.asarray",
    "y.cpu().detach().numpy().sum()": "cpu",
    "y.to('cpu', torch.float64).sum().item()": "to",
    "y.to(host).tolist()": "to",
    "host.to(device)": "to",
    "host.to('cuda' if torch.cuda.is_available() else 'cpu')": "to",
    "y.new_tensor([1.0])": "upload",
    "host.copy_(y.detach()).sum().item()": "download",
    "y[y > 0]": "indexing",
    "torch.ones(2, device=y.device).tolist()": "tolist",
    "model[1].num_batches_tracked.item()": "item",
    "copy.deepcopy(model)[1].running_mean.tolist()": "tolist",
    "torch.nn.BatchNorm1d(2).running_var.tolist()": "tolist",
    "torch.nn.functional.one_hot(y.argmax(1))": "one_hot",
    "torch.linalg.inv(y[:2] + 9 * torch.eye(2))": "linalg",
    "torch.save(y.detach(), io.BytesIO())": "pickle",
    "model.cpu()[0].weight.sum().item()": "cpu",
    "model.to('cpu')(host).tolist()": "to",
    "bridge.convert_tree([y.detach(), host], 'numpy')": "convert_tree",
    "y.detach().__setitem__(y.argmax(0), 1.0)": "indexing",
    "host.type_as(y)": "type_as",
    "y.type_as(host).tolist()": "type_as",
    "torch.as_tensor(host, device=device)": "upload",
    "torch.tensor([1.0], device=device)": "upload",
    "y[[0, 1]].sum().backward()": "indexing",
    "y.prod().backward()": "prod",
    "y.masked_fill(y > 0, y.max().detach())": "masked_fill",
    "torch.distributions.Normal(y, 1.0, validate_args=False)": "upload",
    "host.pin_memory().cuda(non_blocking=True).sum().item()": "item",
    "(y.as_subclass(type('Kind', (torch.Tensor,), {})) + 1).tolist()": "tolist",
    "y.type(torch.FloatTensor).tolist()": "type",
    "y.type('torch.LongTensor').tolist()": "type",
    "torch._foreach_copy_([y.detach()], [host])": "upload",
    "y.sum().backward(torch.tensor(1.0))": "upload",
    "torch.nn.functional.cross_entropy(y, y.argmax(1), y[0].detach(), label_smoothing=0.1)": "cross_entropy",
    # Only the device argument says where.
    "obs_cpu = numbers; torch.as_tensor(obs_cpu, device=device)": "upload",
    "obs_cpu = numbers; bridge.to_torch(obs_cpu, device=device).tolist()": "tolist",
    "cpus = 2; torch.zeros(cpus, device=device).tolist()": "tolist",
    "torch.tensor(host.cpu().numpy(), device=device)": "upload",
    "cpu_is_slow = False; host.to(device, non_blocking=cpu_is_slow)": "to",
    "nowhere = None; torch.ones(2, device=nowhere).to(device)": "to",
    "torch.load(saved(host), map_location='cpu')[:2].to(device)": "to",
    "torch.load(saved(host))[:2].to(device)": "to",
    "torch.load(saved(host), device).to(device)": "upload",
    "(torch.load(saved(host)) * y).tolist()": "tolist",
    # Our own calls place tensors as torch's do.
    "bridge.to_torch(numbers, device=device).max().item()": "item",
    "bridge.to_torch(host, device=device).max().item(), host.max().item()": "item",
    "bridge.to_torch(y.detach(), copy=True).max().item()": "item",
    "bridge.to_torch(y, device='cpu').max().item()": "to_torch",
    "bridge.convert(numbers, y).max().item()": "item",
    "bridge.convert_tree({'a': numbers}, 'torch', device=device)['a'].max().item()": "item",
    "[x.max().item() for x in bridge.convert_tree([np.ones((4, 2)), np.ones((4, 2))], [y, host])]": "item",
    "[x.max().item() for x, in bridge.prefetch([(numbers,)], 'torch', device=device)]": "item",
    "[x.max().item() for x in bridge.prefetch([host], 'torch', device=device, donate=True)], host.max().item()": "item",
}
HARMLESS = [
    "host.sum().item()",
    "host[host > 0].unique()",
    "torch.load(saved(host), map_location='cpu').tolist(), torch.load(saved(host)).tolist()",
    "torch.tensor(len(y.to(device))).item(), y.type(torch.int32), y.type(y.type()), y.type()",
    "lengths = torch.tensor([2, 1]); torch.nn.utils.rnn.unpad_sequence(y[:2].detach(), lengths)",
    "y.to(device).to(y.device).to(torch.float64)",
    "host.to(device, non_blocking=True), host.sum().item()",
    "torch.ones(2, device='cpu').tolist()",
    "torch.zeros_like(y, device='cpu').tolist()",
    "torch.tensor([], device=device)",
    "y.detach().__setitem__(y > 0, 0)",
    "len(y), y.shape, model.to(device)",
    "(torch.ones(2, requires_grad=True) * 2).sum().item()",
    "bridge.fetch(y), bridge.to_torch(y)",
    "y[host > 0.5], y[True], torch.where(y > 0, y, 0.0), y.quantile(0.5), torch.equal(y, y[0])",
    "host.new_tensor([1.0]).item(), torch.distributions.Normal(host, 1.0).sample()",
    "y[bridge.to_torch(numbers, device=device)], y[next(iter(bridge.prefetch([numbers], 'torch', device=device)))]",
    "bridge.to_torch(numbers).max().item(), bridge.to_torch(numbers, device='cpu').max().item()",
    "next(iter(bridge.prefetch([host], 'torch'))).max().item()",
    "later = bridge.fetch(y.to(device), to='torch'); model(host); later.result().max().item()",
    "bridge.to_torch(y, device='cpu', sync='allow').max().item()",
]


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return io.BytesIO(file.getvalue())


def predicted(code):
    torch.manual_seed(0)
    model, host = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)), torch.rand(4, 2)
    names = {"torch": torch, "np": np, "copy": copy, "io": io, "bridge": bridge, "model": model, "host": host}
    with bridge.watch(predict=True) as watching:
        exec(code, names | {"y": model(host), "device": "cpu", "numbers": np.arange(2), "saved": saved})
    return [event for event in watching.events if event.kind == "predicted"]


@pytest.mark.parametrize("code", WAITS)
def test_one_event_with_no_time(code):
    assert [(event.op, event.seconds, event.implicit) for event in predicted(code)] == [(WAITS[code], 0, True)]


@pytest.mark.parametrize("code", HARMLESS)
def test_no_event(code):
    assert predicted(code) == []


@pytest.mark.parametrize("where", [None, "cpu"])
def test_the_step_counters_of_a_resumed_optimizer_stay_on_the_host(where):
    layer = torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam(layer.parameters())
    layer(torch.ones(2)).sum().backward()
    optimizer.step()
    file = saved(optimizer.state_dict())
    with bridge.watch(predict=True) as watching:
        optimizer.load_state_dict(torch.load(file, map_location=where))
        optimizer.step()
    assert [event.op for event in watching.events] == ["to"] * 4  # two moments of two parameters


@pytest.mark.filterwarnings("ignore")
def test_batches_from_worker_processes_are_on_the_host():
    device = "cpu"
    with bridge.watch(predict=True) as watching:
        for batch in torch.utils.data.DataLoader(torch.ones(2), 2, num_workers=1):
            batch.tolist(), batch.to(device)
    assert [event.op for event in watching.events] == ["to"]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="FSDP2 on the CPU was checked from this version")
def test_a_sharded_model_under_gloo(tmp_path):
    code = f"""
        import subprocess, sys, torch, torch.distributed as dist, tensorbridge as bridge
        from torch.distributed.fsdp import fully_shard

        rank = len(sys.argv) - 1
        other = None if rank else subprocess.Popen([*sys.orig_argv, "second"])
        dist.init_process_group("gloo", "{(tmp_path / "store").as_uri()}", rank=rank, world_size=2)
        model = fully_shard(torch.nn.Linear(4, 6), mesh=dist.init_device_mesh("cpu", (2,)))
        with bridge.watch(predict=True) as watching:
            model(torch.ones(2, 4)).sum().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).full_tensor().item()
        dist.destroy_process_group()
        assert [event.op for event in watching.events] == ["item"], watching.events
        assert rank or other.wait() == 0
    """
    run_python(code, **{"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})


def test_a_loader_that_was_made_and_started_before_the_watch():
    device = "cpu"
    batches = iter(bridge.prefetch([np.arange(2)] * 3, "torch", device=device))
    next(batches)
    with bridge.watch(predict=True) as watching:
        next(batches).max().item()
    assert [event.op for event in watching.events if event.kind == "predicted"] == ["item"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("enabled", "fused", "waits"), [(True, False, 1), (False, False, 0), (True, True, 0)])
def test_a_scaler_that_only_a_gpu_would_turn_on(enabled, fused, waits):
    layer = torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam(layer.parameters(), fused=fused)
    with bridge.watch(predict=True) as watching:
        scaler = torch.amp.GradScaler("cuda", enabled=enabled)
        scaler.scale(layer(torch.ones(2)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert len(watching.events) == waits


def train():
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = torch.nn.Sequential(
        torch.nn.Conv1d(4, 4, 1), torch.nn.BatchNorm1d(4), torch.nn.TransformerEncoder(layer, 1)
    )
    optimizer, x, device = torch.optim.AdamW(model.parameters(), foreach=True), torch.randn(3, 4, 8), "cpu"
    free = torch.ones((), requires_grad=True).to(device)
    for _ in range(2):
        (
            torch.utils.checkpoint.checkpoint(model, x.to(device), use_reentrant=False).cpu() * free
        ).square().mean().backward()
        optimizer.step()
    with torch.inference_mode():
        output = model.eval()(x)
    slopes = torch.func.vmap(torch.func.grad(lambda row: model[0](row.to(device)).sum().cpu()))(x)
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    return output, slopes, free.grad, dict(model.state_dict()), torch.rand(1), len(file.getvalue())


@pytest.mark.filterwarnings("ignore")
def test_results_do_not_change_and_everything_is_put_back():
    def state():
        return [dict(vars(owner)) for owner in (torch.Tensor, torch.nn.Module, torch.nn.functional)]

    expected, before = train(), state()
    with bridge.watch(predict=True):
        bridge.testing.assert_equal(train(), expected)
    assert state() == before and torch._C._len_torch_dispatch_stack() == 0


def one_hot(x):
    return torch.nn.functional.one_hot(x.argmax(1), 3)


def tagged(x):
    x.tag = 1.0
    return torch.tensor(x.to(x.device).tag)


OTHER_MACHINERY = {
    "compile": lambda model, x: torch.compile(model, backend="eager", fullgraph=True)(x),
    "trace": lambda model, x: torch.jit.trace(model, x)(x),
    "script": lambda model, x: torch.jit.script(one_hot)(x),
    "fx": lambda model, x: torch.fx.symbolic_trace(one_hot)(x),
    "jvp": lambda model, x: torch.func.jvp(lambda row: model[0](row.to(x.device)).cpu(), (x,), (x,))[1],
    "lazy": lambda model, x: torch.nn.LazyBatchNorm1d().to(x.device).cpu()(x),
    "attributes": lambda model, x: tagged(x),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("predict", [False, True])
@pytest.mark.parametrize("name", OTHER_MACHINERY)
def test_the_rest_of_torch_still_works(name, predict):
    def run():
        torch.manual_seed(0)
        return OTHER_MACHINERY[name](
            torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)), torch.rand(4, 3)
        )

    with bridge.watch(predict=predict):
        result = run()
    bridge.testing.assert_equal(result, run())


def test_no_sync_the_policy_and_nesting():
    y = torch.nn.Linear(2, 1)(torch.ones(2))
    with bridge.watch() as plain, bridge.watch(predict=True) as outer:
        with pytest.raises(AssertionError, match=r"1 call(.|\n)*y.item\(\)"), bridge.testing.no_sync(predict=True):
            y.item()
        with bridge.testing.no_sync(predict=True), bridge.policy(sync="allow"):
            y.item()
        y.item()
    assert (len(plain.events), len(outer.events)) == (0, 3)
    assert "nothing about a run on a GPU" in str(plain.report()) and "nothing about" not in str(outer.report())
    with bridge.watch(predict=True, sync="raise"), pytest.raises(bridge.HostSyncError, match="on a GPU"):
        y.item()


def test_without_torch_the_report_says_that_nothing_was_predicted():
    run_python("""
        import sys, tensorbridge as bridge
        with bridge.watch(predict=True) as watching:
            pass
        assert "Nothing was predicted" in str(watching.report()) and "torch" not in sys.modules
    """)
