"""Whole programs, watched on the toy device and predicted on the CPU, against the waits that the device counts.

It shows that tensors are followed through a program. The rules themselves are judged in tests/devices/test_waits.py.
"""

import collections
import concurrent.futures
import contextlib
import functools
import sys
import threading
import traceback

import pytest
import torch
import toy_device
from oracle import run_python
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import tensorbridge as bridge


def classifier(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4)).to(device)
    return model, TensorDataset(torch.randn(48, 8), torch.randint(4, (48,)))


def training(device):
    model, data = classifier(device)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    yield
    log, running = [], torch.zeros((), device=device)
    for x, y in DataLoader(data, batch_size=16, shuffle=True):
        log.append(int(y.max()))
        x = x.to(device)
        y = y.to(device, non_blocking=True)
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(x), y)
        if not torch.isfinite(loss):
            continue
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        running += loss.detach()
        log.append(loss.item())
        log.append(f"{norm:.3f}")
        log.append(float(model[0].weight.grad.abs().max()))
        log.append(optimizer.state[model[0].weight]["step"].item())
        log.append(optimizer.state[model[0].weight]["exp_avg"].norm().item())
        log.append(model[1].running_mean.tolist())
    log.append(running.to(device).item())
    yield log


def metrics(device):
    model, data = classifier(device)
    model.eval()
    yield
    log, confusion = [], torch.zeros(4, 4, dtype=torch.int64)
    with torch.inference_mode():
        for start in range(0, 48, 16):
            x, labels = data[start : start + 16]
            y = labels.to(device)
            scores = model(x.to(device))
            guess = scores.argmax(1)
            log.append((guess == y).sum().item())
            log.append(labels.tolist())
            wrong = scores[guess != y]
            seen = torch.unique(guess)
            (places,) = torch.where(guess > 0)
            counts = torch.bincount(y * 4 + guess, minlength=16)
            confusion += counts.reshape(4, 4).cpu()
            on_host = scores.softmax(1).to("cpu")
            log.append(on_host.max().item())
            log.append(on_host.numpy().tolist())
            hits = functional.one_hot(guess, 4).sum(0)
            weights = torch.tensor([1.0, 2, 3, 4], device=device)
            chosen = scores[torch.arange(16), y]
            aligned = scores[torch.arange(16, device=scores.device), y]
            scores.masked_fill_(scores < 0, 0)
            clipped = torch.where(scores > 1, 1.0, scores)
            log.append(torch.equal(chosen, aligned))
            log.append((len(wrong), len(seen), len(places), clipped.shape, confusion.trace().item()))
            log.append(bridge.to_numpy(hits * weights, sync="allow").tolist())
    yield log


def generation(device):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device)
    yield
    prompt = tokenizer("The host waits for", return_tensors="pt").to(device)
    tokens = model.generate(**prompt, max_new_tokens=4, do_sample=False, repetition_penalty=1.2)
    yield tokenizer.decode(tokens[0])


def run(program, device, around=contextlib.nullcontext):
    steps = program(device)
    next(steps)
    with around() as observer:
        return next(steps), observer


@contextlib.contextmanager
def counting():
    lines = collections.Counter()

    def note():
        for frame, lineno in traceback.walk_stack(sys._getframe(1)):
            if frame.f_globals["__name__"].startswith((__name__, "transformers")):
                lines[frame.f_code.co_filename, lineno] += 1
                return

    toy_device.on_stall.append(note)
    try:
        yield lines
    finally:
        toy_device.on_stall.clear()


def lines_of(watching, kind):
    return collections.Counter((event.filename, event.lineno) for event in watching.events if event.kind == kind)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("program", [training, metrics, generation])
def test_the_lines_are_those_where_the_device_stalls(program):
    _, true = run(program, "toy", counting)
    _, watching = run(program, "toy", functools.partial(bridge.watch, packages="transformers"))
    result, predicting = run(program, "cpu", functools.partial(bridge.watch, predict=True, packages="transformers"))
    predicted = lines_of(predicting, "predicted")
    print(f"{program.__name__}: {len(true)} true lines, {len(predicted)} predicted, {len(true & predicted)} in both")
    assert len(true) >= 6 and set(lines_of(watching, "transfer")) >= set(true)
    assert {(e.filename, e.lineno) for e in watching.events if e.implicit} <= set(true)
    assert len(true & predicted) >= 0.95 * max(len(true), len(predicted)), true.keys() ^ predicted.keys()
    assert result == run(program, "cpu")[0]


INSIDE_OPERATORS = {
    "download": lambda x: torch.empty(3).copy_(x),
    "as_tensor": lambda x: torch.as_tensor(x, device="cpu"),
    "upload": lambda x: torch.ones(3).to("toy"),
    "literal": lambda x: torch.tensor([1.0], device="toy"),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 1],
    "host indices": lambda x: x[[0, 2]],
    "unique": lambda x: x.unique(),
    "masked_select": lambda x: x.masked_select(x > 1),
    "repeat": lambda x: x.repeat_interleave(x.long()),
    "equal": lambda x: torch.equal(x, x + 0),
    "size": lambda x: torch.arange(x[2].long()),
}
HARMLESS = [
    lambda x: torch.ones(3).to("toy", non_blocking=True),
    lambda x: torch.empty(3).copy_(x, non_blocking=True),
    lambda x: x[x.long() - 1],
    lambda x: x.repeat_interleave(x.long(), output_size=6),
    lambda x: torch.ones(3).nonzero() > 2**40,
    lambda x: concurrent.futures.wait([bridge.fetch(x)]),
]


@pytest.mark.parametrize("name", INSIDE_OPERATORS)
def test_a_wait_inside_an_operator_is_one_event_in_any_thread(name):
    x, call = torch.tensor([1.0, 2, 3], device="toy"), INSIDE_OPERATORS[name]
    with bridge.watch() as watching:
        result = call(x)
        thread = threading.Thread(target=call, args=(x,))
        thread.start()
        thread.join()
    assert [(e.kind, e.implicit, e.lineno) for e in watching.events] == [
        ("transfer", True, call.__code__.co_firstlineno)
    ] * 2
    bridge.testing.assert_equal(result, call(x))
    with bridge.watch(sync="raise"), pytest.raises(bridge.HostSyncError):
        call(x)


def test_what_does_not_wait_is_no_event_and_the_kernels_go():
    x = torch.tensor([1.0, 2, 3], device="toy")
    with bridge.watch(sync="raise") as watching:
        for call in HARMLESS:
            call(x)
        with pytest.raises(IndexError):
            torch.ones(2)[torch.tensor([5])]
    assert watching.events == [] and watching.report().notes == ()
    run_python("""
        import torch, tensorbridge as bridge
        from isolated import toy_device
        is_hooked = lambda: torch.ops.aten.nonzero.default.has_kernel_for_dispatch_key(torch.DispatchKey.BackendSelect)
        with bridge.watch():
            assert is_hooked()
        assert not is_hooked()
    """)


def test_a_device_that_appears_during_the_watch():
    run_python("""
        import tensorbridge as bridge
        with bridge.watch() as watching:
            import torch
            from isolated import toy_device
            torch.ones(3, device="toy").nonzero()
        assert [(event.op, event.lineno) for event in watching.events] == [("nonzero", 6)]
    """)


def test_compiled_code_stays_compiled():
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def positives(x):
        return (x + 1).nonzero() * 2

    with bridge.watch():
        assert positives(torch.tensor([-1.0, 1])).tolist() == [[2]]
    assert graphs and all("redispatch" not in graph.code for graph in graphs)
