"""What `watch` and its prediction report, against the synchronising calls of torch's own CUDA code."""

import json
import os

import gpu
import pytest
from oracle import run_python

pytestmark = [
    pytest.mark.skipif(not gpu.ON_STANDIN, reason="only the stand-in counts synchronising calls"),
    pytest.mark.skipif(bool(os.environ.get("TENSORBRIDGE_PURE")), reason="the accelerator plays no part"),
]

# CUDA's code for a non-square LU and a batched Cholesky solve waits without calling an operator.
LINALG = [
    "missed: cholesky_inverse 1: forward",
    *(f"missed: cholesky_solve 1: {step}" for step in ("forward", "backward")),
    *(f"missed: lu {n}: forward" for n in range(3)),
    *(f"missed: linalg.lu_factor_ex {n}: forward" for n in (1, 3)),
]
# Every disagreement with this torch. With another, the difference shows which rules to revise.
KNOWN = {
    "watched": [
        *LINALG,
        # These wait, and then fail on the stand-in's zeros. A call that raises leaves no event.
        *(f"missed: linalg.{name} {n}: forward" for name in ("eig", "eigvals") for n in range(4)),
        "missed: mode 1: forward",
        "missed: repeat_interleave 3: forward",
        "missed: x[:2].repeat_interleave(index, 0): line",
        "false alarm: x[:0].tolist(): line",
    ],
    "predicted": [
        *LINALG,
        "missed: prod 3: backward",  # of an empty tensor
        # A module counts as on the device from when it is made.
        "missed: nn.CrossEntropyLoss(weight=host[0]).to(device): line",
        "missed: nn.Linear(4, 4).to(device): line",
        'missed: nn.Linear(4, 4, bias=False).load_state_dict({"weight": x}): line',
        "missed: nn.BatchNorm1d(4, device=device)(x): line",
        "false alarm: torch.optim.swa_utils.AveragedModel(nn.Linear(4, 4, device=device))"
        ".update_parameters(nn.Linear(4, 4, device=device)): line",
    ],
}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    gpu.require("torch")
    path = tmp_path_factory.mktemp("waits") / "rows.json"
    print(run_python(arguments=[os.path.join(gpu.FOLDER, "wait_sweep.py"), "--json", path]).stdout)
    return json.loads(path.read_text())


def test_every_group_was_judged(rows):
    for group in ("operators", "modules", "lines", "distributions", "optimizers", "AMP"):
        verdicts = [row["waits"] for row in rows if row["group"] == group]
        assert True in verdicts and False in verdicts, group
    assert len(rows) > 5000 and sum(row["waits"] for row in rows) > 400


@pytest.mark.parametrize("mode", KNOWN)
def test_the_disagreements_are_the_known_ones(rows, mode):
    import wait_sweep

    assert sorted(wait_sweep.disagreements(rows, mode)) == sorted(KNOWN[mode])


def test_a_call_that_fails_only_when_watched_is_a_disagreement():
    from wait_sweep import Outcome, disagreements, verdict

    for waits in (False, True):
        watched = verdict("call", {"call": Outcome(waits, fails=True)}, {"call": Outcome(waits, fails=False)})
        assert disagreements([{"call": "call", "waits": waits, "watched": watched}], "watched") == ["failed: call"]


def test_operators_that_put_a_number_on_the_device():
    gpu.require("torch")
    run_python("""
        import itertools, os, idle_kernels
        os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
        idle_kernels.start()
        import torch, tensorbridge as bridge

        def run():
            results = []
            for dtype, number in itertools.product((torch.float16, torch.float32, torch.int64), (0.5, 2, 1e300)):
                x = torch.zeros(64, dtype=dtype, device="cuda")
                positions = x.new_empty((), dtype=torch.int64)
                results += [
                    torch.searchsorted(x, number, side="right"),
                    torch.searchsorted(x, number, out=positions),
                    torch.bucketize(number, x, out_int32=True),
                    torch.ops.aten.bucketize.Scalar_out(number, x, out=positions),
                    torch.isin(number, x[:2], invert=True),
                ]
            return [(y.shape, y.dtype, y.device) for y in results], torch.bucketize(1.5, torch.arange(4)).item()

        expected = run()
        with bridge.watch() as watching:
            assert run() == expected
        assert not watching.events
    """)


def test_calls_on_the_host_do_not_enter_the_hooks():
    gpu.require("torch")
    run_python("""
        import sys, threading, warnings, torch, tensorbridge as bridge
        warnings.simplefilter("error")
        on_gpu, on_host = torch.ones(2).cuda(), torch.ones(2)

        def hooks_entered(x):
            names = []
            sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
            x[0].item(), x.clone()
            sys.setprofile(None)
            return names.count("kernel")

        for _ in range(2):
            with bridge.watch():
                assert (hooks_entered(on_host), hooks_entered(on_gpu)) == (0, 2)
            assert hooks_entered(on_gpu) == 0 and on_gpu[0].item() == 1
    """)
