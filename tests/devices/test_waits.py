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

# Every disagreement with this torch. With another, the difference shows which rules to revise.
KNOWN = {
    "watched": [],
    "predicted": [],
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
def test_precision_and_recall(rows, mode):
    import wait_sweep

    assert min(wait_sweep.score([row for row in rows if row["part"] != "first"], mode)) >= 0.95
    assert wait_sweep.disagreements(rows, mode) == KNOWN[mode]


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
