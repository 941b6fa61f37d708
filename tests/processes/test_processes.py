"""Real processes on torch.distributed and jax.distributed. Each runs the tests of inside/ in step with the others."""

import re

import pytest
from launching import HERE, assert_all_succeed, environment, launch, run_together

ROOT = HERE.parent.parent


@pytest.mark.parametrize(("count", "devices"), [(2, 2), (4, 1)])
def test_every_process_passes(count, devices, tmp_path):
    command = ["-m", "pytest", "-qx", "--tb=short", "-p", "no:cacheprovider", "--noconftest", HERE / "inside/cases.py"]
    outcomes = launch(count, command, tmp_path, DEVICES=str(devices))
    assert_all_succeed(outcomes)
    assert all(" passed" in output and " skipped" not in output for _, output in outcomes)


def test_the_example_matches_one_process_step_for_step(tmp_path):
    torch = pytest.importorskip("torch")
    losses, weights = [], []
    for count in (1, 2):
        command = [ROOT / "examples/two_processes.py", "--processes", count, "--save", tmp_path / f"{count}.pt"]
        outcomes = run_together([command], tmp_path, [environment()])
        assert_all_succeed(outcomes)
        losses.append([float(loss) for loss in re.findall(r"step \d+: loss (\S+)", outcomes[0][1])])
        weights.append(torch.load(tmp_path / f"{count}.pt"))
    assert len(losses[0]) == 56 and losses[0][-1] < losses[0][0] / 3
    assert losses[1] == pytest.approx(losses[0], abs=2e-5)
    torch.testing.assert_close(*weights)
