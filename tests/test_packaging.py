"""Installed outside the checkout, in each way, it converts; and type checkers see the right types."""

import itertools
import shutil
import subprocess
import sys
import sysconfig

import pytest
from oracle import ROOT, needs

pytestmark = [pytest.mark.once, needs("build", "mypy", "pyright")]
SMOKE = """
import numpy as np, tensorbridge as bridge
from tensorbridge._native import accelerator
assert "site-packages" in bridge.__file__
assert bridge.convert_tree({"a": np.arange(3)[::-1]}, "numpy", order="C", dtype="bfloat16")["a"].tolist() == [2, 1, 0]
print(accelerator is not None)
"""
TYPES = """
from collections.abc import Callable
from typing import Any, assert_type
import numpy as np
import numpy.typing as npt
import tensorbridge as bridge

example: npt.NDArray[np.int8] = np.zeros(1, np.int8)
assert_type(bridge.to_numpy([1]), npt.NDArray[Any])
assert_type(bridge.convert([1], "numpy", copy=True), npt.NDArray[Any])
assert_type(bridge.convert([1], example), npt.NDArray[np.int8])
# pyright gives Any for a dict whose values' type holds Any, as NDArray does for the shape.
row: np.ndarray[tuple[int], np.dtype[np.int8]] = np.zeros(1, np.int8)
assert_type(bridge.convert_tree({"a": row}, "numpy"), dict[str, npt.NDArray[Any]])
assert_type(bridge.convert_tree([example], "numpy"), list[npt.NDArray[Any]])
assert_type(bridge.convert_tree({"a": example, "id": "text"}, "numpy"), Any)
assert_type(bridge.fetch({"a": row}).result(), dict[str, npt.NDArray[Any]])
assert_type(bridge.fetch(example, scalars=True).result(), Any)
assert_type(bridge.explain([1], "jax").shares, bool)
bridge.to_cupy([1]), bridge.to_mxnet([1]), bridge.to_tensorflow([1]), bridge.to_torch([1]), bridge.to_jax([1])

@bridge.accepts("numpy")
def smooth(x: npt.NDArray[Any], width: int = 3) -> float:
    return 1.0

# mypy takes a decorated method for Any if its annotations hold Any, as NDArray does for the shape.
Vector = np.ndarray[tuple[int], np.dtype[np.int8]]

class Model:
    @bridge.accepts("numpy", arrays="y", mixed="follow", detach=True)
    def score(self, x: Vector, y: Vector, average: str = "macro") -> float:
        return 1.0

    @classmethod
    @bridge.accepts("numpy")
    def of_class(cls, x: Vector) -> int:
        return 1

    @staticmethod
    @bridge.accepts("numpy")
    def plain(x: Vector) -> int:
        return 1

    @bridge.accepts("numpy")
    async def later(self, x: Vector) -> int:
        return 1

class Child(Model):
    @bridge.accepts("numpy")
    def score(self, x: Vector, y: Vector, average: str = "macro") -> float:
        return assert_type(super().score(x, y), float)

async def wait() -> int:
    return assert_type(await Model().later(example), int)

assert_type(smooth(example), float)
assert_type(Model().score(example, y=example), float)
Model.score(Model(), example, example)
assert_type(Model.of_class(example) + Model().of_class(example) + Model.plain(example) + Model().plain(example), int)
Model().score(example, [1, 2], average="micro")
callback: Callable[[npt.NDArray[Any]], float] = smooth
name: str = smooth.__name__
# Each of these must be an error, or the comment that silences it is reported.
smooth(example, width="3")  # type: ignore[call-overload]
Model().score(example, example, average=3)  # type: ignore[call-overload]
smooth(example, widht=3)  # type: ignore[call-overload]
smooth("text")  # type: ignore[call-overload]
bridge.accepts("numpy", mixed="maybe")  # type: ignore[call-overload]
bridge.to_torch([1], order="Z")  # type: ignore[arg-type]
bridge.explain([1], "numpy", copy="yes")  # type: ignore[arg-type]
"""
FRAMEWORK_TYPES = """
import jax, torch
assert_type(bridge.to_torch([1]), torch.Tensor)
assert_type(bridge.to_jax([1]), jax.Array)
assert_type(bridge.convert([1], "torch"), torch.Tensor)
assert_type(bridge.convert([1], torch.ones(1)), torch.Tensor)
assert_type(bridge.convert([1], bridge.to_jax([1])), jax.Array)

@bridge.accepts("torch")
def energy(x: torch.Tensor, power: int = 2) -> torch.Tensor:
    return x

tensor, array = torch.ones(3), bridge.to_jax([1])
smooth(tensor).requires_grad, smooth(array, width=2), smooth(x=tensor, width=2), energy(example), energy(array, 3)
Model().score(example, tensor, average="micro"), Model().score(x=array, y=array, average="micro")
Model.of_class(tensor), Model().plain(tensor)
assert_type(energy(tensor), torch.Tensor)
energy(tensor, power="3")  # type: ignore[call-overload]
"""


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """A git repository of the sources, the sdist and wheel of scripts/wheel, and an environment with the wheel."""
    folder = tmp_path_factory.mktemp("packaging")
    shutil.copytree(
        ROOT / "src", folder / "repo/src", ignore=shutil.ignore_patterns("*.so", "*.egg-info", "__pycache__")
    )
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "repo")
    for arguments in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@test.invalid", "commit", "-m."],
    ):
        run("git", *arguments, cwd=folder / "repo")
    shutil.copytree(run(ROOT / "scripts/wheel", sys.executable, cwd=ROOT).strip(), folder / "dist")
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    run("venv/bin/pip", "install", "--no-compile", *folder.glob("dist/*.whl"), cwd=folder)
    return folder


@pytest.mark.parametrize("frameworks", [False, True])
def test_types(place, frameworks):
    python = sys.executable if frameworks else place / "venv/bin/python"
    (place / "usage.py").write_text(TYPES + FRAMEWORK_TYPES * frameworks)
    (place / "pyrightconfig.json").write_text('{"reportUnnecessaryTypeIgnoreComment": true}')
    run(sys.executable, "-m", "mypy", "--strict", "--python-executable", python, "usage.py", cwd=place)
    run(sys.executable, "-m", "pyright", "--pythonpath", python, "usage.py", cwd=place)


@pytest.mark.parametrize(
    ("source", "compiler"),
    [
        ("wheel", False),
        ("sdist", False),
        ("git", True),
        pytest.param("sdist", True, marks=pytest.mark.release),
        pytest.param("git", False, marks=pytest.mark.release),
    ],
)
def test_installs(place, source, compiler, monkeypatch):
    monkeypatch.setenv("CC", str(ROOT / "scripts/cc") if compiler else "no-such-compiler")
    pattern = {"wheel": "dist/*.whl", "sdist": "dist/*.tar.gz"}.get(source)
    location = next(place.glob(pattern)) if pattern else f"git+file://{place}/repo"
    run("venv/bin/pip", "install", "--no-deps", "--force-reinstall", "--no-cache-dir", location, cwd=place)
    accelerated = compiler or source == "wheel"
    assert run("venv/bin/python", "-c", SMOKE, cwd=place) == f"{accelerated}\n"
    diagnosis = run("venv/bin/tensorbridge", "doctor", cwd=place)
    assert ("Accelerator active" in diagnosis) == accelerated == ("--no-cache-dir" not in diagnosis)
    done = subprocess.run([place / "venv/bin/tensorbridge", "bench"], capture_output=True, text=True)
    assert done.returncode == 2 and 'pip install "tensorbridge[bench]"' in done.stderr
    # This environment lends its frameworks. Its own tensorbridge is behind a .pth file, which PYTHONPATH does not read.
    monkeypatch.setenv("PYTHONPATH", sysconfig.get_path("platlib"))
    assert str(place) in run("venv/bin/python", "-c", "import tensorbridge; print(tensorbridge.__file__)", cwd=place)
    assert "matches plain NumPy" in run("venv/bin/python", ROOT / "examples/round_trip.py", cwd=place)


def test_a_required_accelerator_fails_the_build(place, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("TENSORBRIDGE_REQUIRE_ACCELERATOR", "1")
    command = [sys.executable, "setup.py", "build_ext", "--build-temp", place / "objects", "--build-lib", place / "lib"]
    done = subprocess.run(command, cwd=place / "repo", capture_output=True, text=True)
    assert done.returncode == 1 and "no-such-compiler" in done.stderr


def test_the_floors_suite_pins_every_floor():
    import tomllib
    from packaging.requirements import Requirement
    from packaging.version import Version

    def versions(lines, operator):
        return {
            (each.name.removesuffix("-cpu"), Version(limit.version))
            for each in map(Requirement, lines)
            for limit in each.specifier
            if limit.operator == operator
        }

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    floors = versions(itertools.chain(project["dependencies"], *project["optional-dependencies"].values()), ">=")
    pinned = [line for line in (ROOT / "scripts/requirements/floors.txt").read_text().splitlines() if "==" in line]
    assert len(floors) > 10 and floors - versions(pinned, "==") == set()
