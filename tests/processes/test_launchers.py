"""`tensorbridge watch` under torchrun, and on processes that join by their own arguments."""

import json

from launching import assert_all_succeed, environment, free_port, run_together

TORCH_PROGRAM = """\
import sys
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
loss = model(torch.ones(4, 2)).sum()
loss.backward()
logged = loss.item()
if dist.get_rank() == 1 and "plant" in sys.argv:
    planted = loss.tolist()
del model
dist.destroy_process_group()
"""

JAX_PROGRAM = """\
import sys
import jax

address = "127.0.0.1:" + sys.argv[2]
jax.distributed.initialize(address, 2, int(sys.argv[1]), coordinator_bind_address=address)
jax.numpy.ones(2)
"""


def torchrun(folder, *arguments):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=static", "--local-addr=127.0.0.1"]
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [*launcher, *meeting, "-m", "tensorbridge", "watch", "--predict", *arguments]
    return run_together([command], folder, [environment()])[0]


def test_one_report_a_file_for_each_rank_and_a_gate_on_each(tmp_path):
    (tmp_path / "train.py").write_text(TORCH_PROGRAM)
    status, output = torchrun(tmp_path, "--json", "r{rank}.json", "--save-baseline", "known.json", "train.py")
    assert status == 0, output
    assert output.count("tensorbridge watch") == 1 and "process 0 of 2" in output
    for rank in range(2):
        sites = json.loads((tmp_path / f"r{rank}.json").read_text())["sites"]
        assert "logged = loss.item()" in [site["source"] for site in sites]
    status, output = torchrun(tmp_path, "--baseline", "known.json", "train.py", "plant")
    failure = output.partition("process 1 of 2: failed by these waits:")[2]
    assert status != 0 and "planted = loss.tolist()" in failure and "logged" not in failure.split("\n\n")[0], output


def test_the_rank_is_asked_of_jax_without_a_launcher(tmp_path):
    (tmp_path / "train.py").write_text(JAX_PROGRAM)
    port = free_port()
    commands = [["-m", "tensorbridge", "watch", "--json", "r{rank}.json", "train.py", n, port] for n in range(2)]
    outcomes = run_together(commands, tmp_path, [environment()] * 2)
    assert_all_succeed(outcomes)
    assert [output.count("tensorbridge watch") for _, output in outcomes] == [1, 0]
    assert sorted(path.name for path in tmp_path.glob("r*.json")) == ["r0.json", "r1.json"]
