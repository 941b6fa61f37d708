"""The array-API tests that ship in scikit-learn's wheel, with its converter and with ours."""

import json
from pathlib import Path

import sklearn
from oracle import run_python

ROOT = Path(sklearn.__file__).parent
FILES = [  # of the many that convert, these fit in the suite's time
    "utils/tests/test_array_api.py",
    "preprocessing/tests/test_label.py",
    "preprocessing/tests/test_data.py",
    "linear_model/tests/test_ridge.py",
    "metrics/tests/test_common.py",
]
LEFT_OUT = [
    *"gpu cuda cupy mps xpu dpnp".split(),
    "test_array_api_compliance",  # each metric on each namespace, which would double the time
    "negative_strides",  # it runs in another interpreter, without the plug-in
]
SELECTED = f"array_api and not ({' or '.join(LEFT_OUT)})"


def run_their_tests(converter, folder, files):
    options = ["-p", "sklearn_plugin", f"--converter={converter}", f"--outcomes={folder / converter}"]
    options += ["-q", "-p", "no:cacheprovider", "--tb=line", "--disable-warnings"]
    options += [f"--rootdir={ROOT}", "-k", SELECTED]
    done = run_python(
        arguments=["-m", "pytest", *options, *(ROOT / name for name in files)],
        status=None,
        cwd=folder,
        PYTHONPATH=str(Path(__file__).parent),
        SCIPY_ARRAY_API="1",
        OMP_NUM_THREADS="1",
    )
    print(done.stdout[-4000:], done.stderr[-4000:])
    record = json.loads((folder / converter).read_text())
    return record["outcomes"], record["conversions"]


def test_the_outcomes_are_the_same_and_a_broken_converter_changes_them(tmp_path):
    expected, _ = run_their_tests("theirs", tmp_path, FILES)
    found, conversions = run_their_tests("ours", tmp_path, FILES)
    assert found == expected and "failed" not in found.values()
    passed = [name for name, outcome in found.items() if outcome == "passed"]
    assert {name.partition("::")[0] for name in passed} == set(FILES) and conversions > 100
    assert all(any(namespace in name for name in passed) for namespace in ("torch", "array_api_strict"))

    broken, _ = run_their_tests("broken", tmp_path, FILES[1:2])
    assert "failed" in broken.values()
