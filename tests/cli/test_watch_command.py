import json
import signal
import sys
import textwrap

import pytest
from oracle import needs, queueing_backends, run_python

BY_CTRL_C = 0xC000013A if sys.platform == "win32" else -signal.SIGINT
PROGRAM = """
    import atexit, os, pickle, sys, threading, time
    import tensorbridge as bridge
    class Mine: pass
    def later():
        time.sleep(0.1)
        bridge.to_numpy([1])
        print("pickled", len(pickle.dumps(Mine())) > 0)
    threading.Thread(target=later).start()
    atexit.register(print, "at exit")
    print(__name__, sys.argv, sys.path[0], __file__, flush=True)
    os.chdir("..")
"""


def watch(folder, *arguments, **options):
    return run_python(arguments=["-m", "tensorbridge", "watch", *arguments], cwd=folder, **options)


def write(folder, code, name="script.py"):
    (folder / name).write_text(textwrap.dedent(code))
    return name


def test_a_script_runs_as_under_python(tmp_path):
    command = [write(tmp_path, PROGRAM), "--json", "theirs", "-m", "x", "--", "-h"]
    watched = watch(tmp_path, "--json", "out.json", "--trace", "trace.json", "--fail-on-sync", *command)
    assert watched.stdout == run_python(arguments=command, cwd=tmp_path).stdout
    assert "script.py:7" in watched.stderr
    assert json.loads((tmp_path / "out.json").read_text())["sites"][0]["lineno"] == 7
    assert len(json.loads((tmp_path / "trace.json").read_text())["traceEvents"]) == 2


def test_so_do_a_module_and_a_folder(tmp_path):
    (tmp_path / "package").mkdir()
    write(tmp_path, "import sys; print(__name__, __package__, sys.argv[1:], sys.path[0])", "package/__main__.py")
    for command in (["-m", "package", "-m", "--json", "a"], ["-m", "package.__main__"], ["package", "a"]):
        assert watch(tmp_path, *command).stdout == run_python(arguments=command, cwd=tmp_path).stdout


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("raise SystemExit(7)", 7),
        ("raise SystemExit('goodbye')", 1),
        ("1 / 0", 1),
        ("import signal; signal.signal(2, signal.default_int_handler); signal.raise_signal(2)", BY_CTRL_C),
    ],
)
def test_any_ending_keeps_its_status_and_is_reported(tmp_path, ending, status):
    script = write(tmp_path, f"import tensorbridge\ntensorbridge.to_numpy([1])\n{ending}\n")
    watched = watch(tmp_path, "--json", "out.json", script, status=status)
    assert watched.stderr.startswith(run_python(arguments=[script], cwd=tmp_path, status=status).stderr)
    assert "script.py:2" in watched.stderr and (tmp_path / "out.json").exists()


@pytest.mark.parametrize("backend", queueing_backends())
def test_fail_on_sync(tmp_path, backend):
    script = write(tmp_path, f"import oracle\nprint(float(oracle.pending({backend!r})))\n")
    watched = watch(tmp_path, "--fail-on-sync", script, status=3)
    assert watched.stdout == "3.0\n" and "script.py:2  sync in float" in watched.stderr
    in_a_thread = f"""
        import oracle, threading
        oracle.pending({backend!r})
        threading.Timer(0.3, lambda: float(oracle.pending({backend!r}))).start()
    """
    watch(tmp_path, "--fail-on-sync", write(tmp_path, in_a_thread), status=3)


@pytest.mark.parametrize(
    ("arguments", "environment", "words"),
    [
        ([], {}, "nothing to run"),
        (["absent.py"], {}, "cannot open the script absent.py"),
        (["-m", "json.absent"], {}, "no module named 'json.absent'"),
        (["--json", "nowhere/out.json", "script.py"], {}, "cannot write nowhere/out.json"),
        (["--trace", ".", "script.py"], {}, "cannot write ."),
        (["--json", "script.py", "script.py"], {}, "overwrite the script"),
        (["--baseline", "absent.json", "script.py"], {}, "cannot read absent.json"),
        (["--baseline", "script.py", "script.py"], {}, "not valid JSON"),
        (["--package", "scikit-learn", "script.py"], {}, "not the name of a package"),
        (["script.py"], {"TENSORBRIDGE_SYNC": "loud"}, "TENSORBRIDGE_SYNC='loud'"),
    ],
)
def test_bad_input_is_refused_before_any_work(tmp_path, arguments, environment, words):
    write(tmp_path, "print('ran')")
    done = watch(tmp_path, *arguments, status=2, **environment)
    assert done.stdout == "" and words in done.stderr and "Traceback" not in done.stderr
    assert (tmp_path / "script.py").read_text() == "print('ran')"


@pytest.mark.once
@needs("torch")
def test_a_baseline_survives_moved_lines_and_another_checkout(tmp_path):
    start, known = "import torch\ny = torch.nn.Linear(2, 1)(torch.ones(2))\n", "y.item()\n"
    unpredicted = watch(tmp_path, "--fail-on-sync", write(tmp_path, start + known))
    assert "shows nothing about a run on a GPU" in unpredicted.stderr
    first = watch(tmp_path, "--predict", "--fail-on-sync", "--json", "known.json", "script.py", status=3)
    assert "script.py:3  predicted wait in item (torch): 1 call, 4 B" in first.stderr
    (elsewhere := tmp_path / "elsewhere").mkdir()
    check = ["--predict", "--baseline", "../known.json"]
    watch(elsewhere, *check, write(elsewhere, f"\n\n{start}for _ in range(3):\n    {known}"))
    failed = watch(elsewhere, *check, write(elsewhere, f"{start}print(y)\n{known}"), status=3)
    assert failed.stderr.partition("Not in the baseline")[2].splitlines()[1:] == [
        f"  {elsewhere}/script.py:3  print(y)"
    ]


def test_an_installed_package_is_the_users_when_it_is_run_or_named(tmp_path):
    package = tmp_path / "site-packages/tool"
    package.mkdir(parents=True)
    write(package, "import tensorbridge\ndef work():\n    tensorbridge.to_numpy([1])\n", "__init__.py")
    write(package, "import tool\ntool.work()\n", "__main__.py")
    script, path = write(tmp_path, "import tool\ntool.work()\n"), {"PYTHONPATH": str(package.parent)}
    assert "script.py:2  copy in to_numpy (python) via tool" in watch(tmp_path, script, **path).stderr
    for arguments in (["-m", "tool"], ["--package", "tool", script]):
        assert "__init__.py:3  copy in to_numpy (python):" in watch(tmp_path, *arguments, **path).stderr


@pytest.mark.once
@pytest.mark.parametrize("backend", queueing_backends()[:1])
def test_saving_a_baseline_and_keeping_a_wait_fixed(tmp_path, backend):
    start, wait = "import os, oracle\nos.chdir('..')\n", f"float(oracle.pending({backend!r}))\n"
    (folder := tmp_path / "app").mkdir()
    write(folder, start + wait, "train.py")
    watch(tmp_path, "--fail-on-sync", "--save-baseline", "known.json", "app/train.py", status=3)
    saved = (tmp_path / "known.json").read_text()
    assert json.loads(saved)["sites"] == [{"file": "app/train.py", "source": wait.strip()}]
    write(folder, "1 / 0", "train.py")
    watch(tmp_path, "--save-baseline", "known.json", "app/train.py", status=1)
    assert (tmp_path / "known.json").read_text() == saved
    fixed = watch(folder, "--baseline", "../known.json", write(folder, "", "train.py"))
    assert f"app/train.py  {wait}" in fixed.stderr.partition("did not wait")[2]


@pytest.mark.once
def test_pytest_with_warnings_as_errors(tmp_path):
    write(tmp_path, "[pytest]\nfilterwarnings = error\n", "pytest.ini")
    write(tmp_path, "import tensorbridge\ndef test_it(awkward_array):\n    tensorbridge.to_numpy([1])\n", "test_it.py")
    done = watch(tmp_path, "-m", "pytest", "-q")
    assert " passed" in done.stdout and "test_it.py:3  copy" in done.stderr
