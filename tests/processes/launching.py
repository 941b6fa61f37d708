"""Starting several processes on loopback, with a time limit."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent
LIMIT_SECONDS = 900


def environment(**extra):
    paths = filter(None, [str(HERE / "site"), os.environ.get("PYTHONPATH")])
    quiet = {"GLOO_SOCKET_IFNAME": "lo", "JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1", "TF_CPP_MIN_LOG_LEVEL": "3"}
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **quiet, **extra}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_together(commands, folder, environments, stop_at_failure=True):
    """The status and output of each command. What is still running at the limit, or after a failure, is killed."""
    logs = [folder / f"output-{n}.txt" for n in range(len(commands))]
    processes = []
    try:
        for command, log, variables in zip(commands, logs, environments, strict=True):
            with log.open("w") as output:
                options = {"stdout": output, "stderr": subprocess.STDOUT, "cwd": folder, "start_new_session": True}
                processes.append(subprocess.Popen([sys.executable, *map(str, command)], env=variables, **options))
        deadline = time.monotonic() + LIMIT_SECONDS
        while None in (statuses := [process.poll() for process in processes]) and time.monotonic() < deadline:
            if stop_at_failure and any(statuses):
                time.sleep(2)  # for the others to say why they fail too
                break
            time.sleep(0.1)
    finally:
        for process in processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return [(process.returncode, log.read_text()) for process, log in zip(processes, logs, strict=True)]


def launch(count, command, folder, stop_at_failure=True, **extra):
    """Run one command as `count` ranks, which find each other as inside/world.py says."""
    shared = environment(WORLD_SIZE=str(count), STORE=str(folder / "store"), PORT=str(free_port()), **extra)
    environments = [{**shared, "RANK": str(rank)} for rank in range(count)]
    return run_together([command] * count, folder, environments, stop_at_failure)


def assert_all_succeed(outcomes):
    assert not any(status for status, _ in outcomes), "\n".join(f"{n}: {text[-5000:]}" for n, text in outcomes)
