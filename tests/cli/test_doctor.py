import re
import shutil
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import pytest
from oracle import BACKENDS, have, needs, run_python, torch

import tensorbridge as bridge
from tensorbridge._cli import main
from tensorbridge._native import accelerator


@pytest.mark.once
@pytest.mark.parametrize(
    ("library", "words"),
    [(None, "it was not built for this Python"), (b"not a library", "it failed to load (")],
)
def test_it_says_how_to_get_a_missing_accelerator(tmp_path, library, words):
    package = tmp_path / "tensorbridge"
    shutil.copytree(Path(bridge.__file__).parent, package, ignore=shutil.ignore_patterns("_accelerator*"))
    if library:
        (package / f"_native/_accelerator{EXTENSION_SUFFIXES[0]}").write_bytes(library)
    only_numpy = "from tensorbridge.backends import _registry; _registry.names = lambda: ['numpy']"
    code = f"{only_numpy}; from tensorbridge._cli import main; main(['doctor'])"
    printed = " ".join(run_python(code, PYTHONPATH=str(tmp_path), TENSORBRIDGE_PURE="0").stdout.split())
    assert f"Accelerator inactive: {words}" in printed and "--force-reinstall --no-deps --no-cache-dir" in printed
    assert {"win32": "MinGW", "darwin": "xcode-select"}.get(sys.platform, "python3-dev") in printed
    assert re.search(r"numpy \d\S+ cpu", printed)


@needs("torch", "jax", "tensorflow")
def test_doctor(capsys):
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert ("Accelerator active" if accelerator else "Accelerator inactive: TENSORBRIDGE_PURE is set") in printed
    assert all(re.search(rf"{name} +\d\S+ +cpu", printed) for name in BACKENDS)
    assert re.search(r"\n  numpy +- +shares +donate=True +donate=True", printed)
    assert re.search(r"\n  jax +shares +writable=False +- +shares", printed)
    if have("mlx"):
        assert re.search(r"mlx +\d\S+ +cpu", printed) and re.search(r"\n  mlx +shares +writable=False", printed)
        assert len(re.findall(r"(asking readiness|noticing traces) +active", printed)) == 2
    # A private call that stops passing its self-check costs speed and nothing else, so only this would notice.
    assert len(re.findall(r"direct (import|view) +active", printed)) == 3
    if hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        assert re.search(
            r"C exchange API +" + ("active" if accelerator else "inactive: it needs the accelerator"), printed
        )
