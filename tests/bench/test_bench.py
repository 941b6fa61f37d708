"""The benchmark's judgements and files. No test here depends on how fast anything is."""

import csv
import dataclasses
import functools
import json
import os
import signal
import sys
import time
import timeit

import numpy as np
import pytest
from oracle import BACKENDS, ROOT, have, needs, read, run_python

import tensorbridge as bridge
from tensorbridge import bench
from tensorbridge._cli import main

pytestmark = [pytest.mark.once, needs("rich", "matplotlib", "cloudpickle")]
STORED = ROOT / "tests/data/bench-v1.json"
SMALL = ["--pairs", "numpy:numpy", "--sizes", "1KiB", "--repeats", "3"]


def test_measure_warms_up_and_interleaves():
    calls = []
    timings = bench.measure({name: lambda name=name: calls.append(name) for name in "ab"}, repeats=3, batch_seconds=0)
    assert "".join(calls) == "aabb" + "abbaab" and all(timing.seconds > 0 for timing in timings.values())


def test_slow_first_calls_do_not_shorten_a_tasks_turns(monkeypatch):
    """Each turn starts cold, so a task with shorter turns than its rivals would seem slower."""
    clock = [0.0]
    monkeypatch.setattr(timeit, "Timer", functools.partial(timeit.Timer, timer=lambda: clock[0]))

    def costing(*first_costs):
        costs = iter(first_costs)
        return lambda: clock.__setitem__(0, clock[0] + next(costs, 0.0001) + (cold.pop() if cold else 0))

    cold = []
    tasks = {"stumbles": costing(0.02, 0.02), "steady": costing()}
    timings = bench.measure(tasks, before=lambda name: cold.append(0.0003))
    assert timings["stumbles"].seconds == pytest.approx(timings["steady"].seconds, rel=0.02)


def test_every_kind_of_failure_is_shown_and_the_run_goes_on():
    def vandal(x, target):
        result = x.copy()
        x += 1
        return result

    def tires(x, target, calls=iter(range(4))):  # noqa: B008
        next(calls)
        return x

    custom = {
        "aborts": lambda x, target: os.abort(),
        "hangs": lambda x, target: time.sleep(600),
        "shuffles": lambda x, target: x[::-1],
        "widens": lambda x, target: x.astype(float),
        "lists": lambda x, target: x.tolist(),
        "vandal": vandal,
        "refuses": lambda x, target: 1 / 0,
        "tires": tires,
        "chatty view": lambda x, target: (print("hello"), x[:])[1],
    }
    results = bench.run(pairs=["numpy:numpy"], sizes=[4096], strategies=["bridge-copy"], custom=custom, timeout=3)
    rows = {row.strategy: row for row in results.measurements}
    statuses = ["ok", "aborted", "hung", "wrong", "wrong", "wrong", "wrong", "refused", "refused", "ok"]
    assert [row.status for row in rows.values()] == statuses
    assert ("exited with status" if sys.platform == "win32" else "SIGABRT") in rows["aborts"].detail
    assert "ZeroDivisionError" in rows["refuses"].detail
    assert [(row.strategy, row.shared) for row in results.best()] == [("chatty view", True), ("bridge-copy", False)]


@needs("torch")
def test_a_real_abort():
    results = bench.run(pairs=[("numpy", "torch")], sizes="1KiB", layouts=["reversed"], repeats=3)
    status = {row.strategy: row.status for row in results.measurements}
    assert (status["bridge-share"], status["bridge-copy"], status["via-numpy"]) == ("refused", "ok", "refused")
    assert status["dlpack"] in ("aborted", "refused")


@needs("mlx")
def test_mlx_is_measured_in_both_directions():
    results = bench.run(pairs=["numpy:mlx", "mlx:numpy"], sizes="1KiB", repeats=3)
    status = {(row.target, row.strategy): row.status for row in results.measurements}
    assert status.pop(("mlx", "bridge-share")) == "refused"
    for strategy in ("bridge-copy", "constructor", "via-numpy"):
        assert status["mlx", strategy] == status["numpy", strategy] == "ok"
    assert status["numpy", "bridge-share"] == "ok" and "mlx" in results.environment


@pytest.mark.parametrize("layout", bench.LAYOUTS)
def test_inputs_hold_the_values_promised(layout):
    for source in BACKENDS:
        try:
            x, values = bench.make_input(source, "48KiB", "float32", layout)
        except bridge.UnsupportedArrayError:
            assert source != "numpy" and layout != "dense"
            continue
        assert (
            np.array_equal(read(x), values) and 40_000 < values.nbytes <= 49_152 and not bridge.shares_memory(x, values)
        )


def outcomes(results):
    return {
        (row.source, row.target, row.layout, row.strategy): row.shared if row.status == "ok" else row.status
        for row in results.measurements
    }


@needs("scipy", "torch", "jax", "tensorflow")
def test_every_strategy_is_right_on_every_kind_of_input(tmp_path):
    """Only a demand to share may be refused. A rival that was spelt wrongly would hand us the race."""
    pairs = ["numpy:torch", "torch:jax", "jax:tensorflow", "tensorflow:numpy", "tensorflow:torch", "tensorflow:jax"]
    tables = [name for name in ("pandas", "polars", "pyarrow") if have(name)]
    strategies = ["bridge-share", "bridge-copy", "constructor", "via-numpy"]
    options = {"sizes": ["8KiB"], "repeats": 3, "strategies": strategies}
    results = bench.run(pairs=pairs, inputs=["list", *tables, "tree", "sparse"], **options)
    found = outcomes(results)
    assert not results.notes and len(results.by_case()) == 4 * (1 + len(tables)) + 2 * len(pairs)
    del found["tensorflow", "torch", "tree", "constructor"]  # torch 2.3 does refuse this one
    assert [key for key, outcome in found.items() if key[3] != "bridge-share" and type(outcome) is not bool] == []
    assert {outcome for key, outcome in found.items() if key[3] == "bridge-copy"} == {False}
    assert {outcome for key, outcome in found.items() if key[3] == "bridge-share"} == {True, "refused"}
    for layout in ("tree", "sparse"):
        assert found["numpy", "torch", layout, "via-numpy"] is found["numpy", "torch", layout, "bridge-share"] is True
    assert {row.nbytes for row in results.measurements} == {8192}
    results.save(tmp_path / "r.json"), results.plot_pairs(tmp_path / "pairs.png")
    assert bench.Results.load(tmp_path / "r.json") == results


def test_prefetch_races_plain_loops_and_a_thread():
    strategies = ["bridge-copy", "bridge-prefetch", "thread"]
    results = bench.run(pairs=["numpy:numpy"], inputs="batches", sizes="8KiB", strategies=strategies, repeats=3)
    assert outcomes(results) == {("numpy", "numpy", "batches", name): False for name in strategies}
    assert ["bridge.prefetch(" in row.code for row in results.measurements] == [False, True, False]


@pytest.mark.parametrize(
    ("kind", "mistake", "words"),
    [
        ("list", lambda x, target: np.array(x), "the dtype became float64"),
        ("list", lambda x, target: (np.float32(x), x.pop())[0], "it changed its input"),
        ("tree", lambda x, target: {**x, "layer15": x["layer0"]}, "the values differ"),
        ("tree", lambda x, target: list(x.values()), "without the input's keys"),
        ("batches", lambda x, target: x * 0, "the values differ"),
        pytest.param("pandas", lambda x, target: x, "it gave a DataFrame", marks=needs("pandas")),
        pytest.param("sparse", lambda x, target: x.toarray(), "it gave a dense ndarray", marks=needs("scipy")),
        pytest.param("sparse", lambda x, target: x.astype(float), "the dtype became", marks=needs("scipy")),
        pytest.param("sparse", lambda x, target: x[:, ::-1], "the values differ", marks=needs("scipy")),
    ],
)
def test_mistakes_are_caught_in_every_kind_of_input(kind, mistake, words):
    options = {"strategies": [], "custom": {"mistake": mistake}, "repeats": 3}
    (row,) = bench.run(pairs=["numpy:numpy"], inputs=[kind], sizes=["4KiB"], **options).measurements
    assert row.status == "wrong" and words in row.detail


@needs("cv2")
def test_opencv_is_a_rival_for_image_layouts():
    layouts = ["transposed", "reversed", "channel-flip", "nhwc-to-nchw", "nchw-to-nhwc"]
    options = {"dtypes": ["uint8", "float32"], "strategies": ["bridge-c-order", "opencv"], "repeats": 3}
    results = bench.run(pairs=["numpy:numpy"], sizes=["2MiB"], layouts=["dense", *layouts], **options)
    assert {(row.status, row.shared) for row in results.measurements} == {("ok", False)}
    assert [row.layout for row in results.measurements if row.strategy == "opencv"] == 2 * layouts
    assert {row.layout for row in results.measurements if "order='C'" in row.code} == {layouts[0], *layouts[3:]}
    assert any(name.startswith("opencv") for name in results.environment)


def test_a_strategy_of_ones_own_may_have_a_name_that_is_now_built_in():
    custom = {"opencv": lambda x, target: x.copy()}
    results = bench.run(pairs=["numpy:numpy"], sizes=["1KiB"], strategies=["opencv"], custom=custom, repeats=3)
    assert outcomes(results) == {("numpy", "numpy", "dense", "opencv"): False}


@pytest.mark.parametrize(
    ("option", "name", "words"), [("inputs", "sparse", "scipy"), ("strategies", "opencv", "opencv-")]
)
def test_a_missing_package_is_named(monkeypatch, option, name, words):
    for module in ("scipy", "cv2"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(bridge.InvalidArgumentError, match=f"pip install {words}"):
        bench.run(pairs=["numpy:numpy"], **{option: [name]})


def test_peak_memory_sees_a_temporary_or_says_that_it_cannot():
    peak = bench.peak_memory(lambda: np.ones(1 << 26, np.uint8).sum())
    assert peak > 1 << 25 if sys.platform == "linux" else peak is None


def test_the_command_over_every_pair(tmp_path, capsys):
    (tmp_path / "mine.py").write_text("import tensorbridge\ndef way(x, target): return tensorbridge.convert(x, target)")
    name = "+[bold]$x^$"
    files = ["--json", f"{tmp_path}/r.json", "--csv", f"{tmp_path}/r.csv", "--plots", f"{tmp_path}/plots"]
    assert main(["bench", "--sizes", "1k,4KiB", "--repeats", "3", f"--add={name}={tmp_path}/mine.py:way", *files]) == 0
    printed, results = capsys.readouterr().out, bench.Results.load(tmp_path / "r.json")
    assert name in printed and "best share" in printed and "best copy" in printed
    ours = [row for row in results.measurements if row.strategy.startswith("bridge-")]
    count = len(BACKENDS) + have("mlx")
    assert len(ours) == 4 * max(1, count * (count - 1)) and results.environment["numpy"] == np.__version__
    ours = [row for row in ours if row.strategy == "bridge-copy" or "mlx" not in row.case]
    assert all(row.status == "ok" and row.shared == (row.strategy == "bridge-share") for row in ours)
    assert f"'{name}" in {row["strategy"] for row in csv.DictReader((tmp_path / "r.csv").read_text().splitlines())}
    assert all((tmp_path / "plots" / plot).read_bytes()[1:4] == b"PNG" for plot in ("sizes.png", "pairs.png"))


@pytest.mark.skipif(sys.platform == "win32", reason="os.kill cannot send Ctrl-C there")
def test_ctrl_c_keeps_what_was_measured(tmp_path):
    (tmp_path / "mine.py").write_text(
        f"import os, time\ndef way(x, target):\n    if x.nbytes > 1024:\n"
        f"        os.kill(os.getppid(), {int(signal.SIGINT)})\n        time.sleep(60)\n    return x\n"
    )
    launch = (
        "import signal, sys, tensorbridge._cli as c; signal.signal(2, signal.default_int_handler); sys.exit(c.main())"
    )
    arguments = ["bench", *SMALL, "--sizes", "2KiB", "--add", "mine:way", "--json", "r.json"]
    done = run_python(launch, arguments=arguments, cwd=tmp_path, status=130)
    results = bench.Results.load(tmp_path / "r.json")
    assert results.interrupted and {row.size for row in results.measurements} == {1024} and "Interrupted" in done.stdout


@needs("jax")
def test_the_sync_command(tmp_path, capsys):
    assert main(["bench", "--json", f"{tmp_path}/s.json", "sync", "--side", "64", "--steps", "2"]) == 0
    rows, printed = bench.Results.load(tmp_path / "s.json").sync, capsys.readouterr().out
    assert rows and all(row.work in printed for row in rows)


def test_stored_results_of_version_1_open_whole(tmp_path):
    bench.Results.load(STORED).save(tmp_path / "again.json")
    old = json.loads(STORED.read_text())
    rows = [row | {"shape": "", "sample": "", "options": ""} for row in old["measurements"]]
    assert json.loads((tmp_path / "again.json").read_text()) == old | {"version": 2, "measurements": rows}
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "saved.json").write_text(STORED.read_text(), encoding, newline="\r\n")
        assert bench.Results.load(tmp_path / "saved.json") == bench.Results.load(STORED)


def test_compare_flags_only_what_is_beyond_the_noise(tmp_path, capsys):
    template = next(row for row in bench.Results.load(STORED).measurements if row.status == "ok")
    cases = {
        "same": (1.1, 0.0),
        "noisy": (2.0, 0.5),
        "slower": (2.0, 0.01),
        "faster": (0.5, 0.01),
        "broken": (None, None),
    }
    before, after = bench.Results({"numpy": "1"}), bench.Results({"numpy": "2"})
    for name, (seconds, spread) in cases.items():
        row = dataclasses.replace(template, strategy=name, seconds=1.0, spread=0.01)
        before.measurements.append(row)
        after.measurements.append(
            dataclasses.replace(row, seconds=seconds, spread=spread, status="ok" if seconds else "wrong")
        )
    assert [change.verdict for change in bench.compare(before, after)] == ["same", "same", "slower", "faster", "broken"]
    before.save(tmp_path / "a.json"), after.save(tmp_path / "b.json")
    assert main(["bench", "compare", f"{tmp_path}/a.json", f"{tmp_path}/b.json", "--fail-on-regression"]) == 1
    assert {"numpy differs: 1 -> 2", "3 of 5 rows changed beyond the noise."} <= set(
        capsys.readouterr().out.splitlines()
    )


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[:200], "not valid JSON"),
        (lambda text: "[]", "not a tensorbridge bench file"),
        (lambda text: text.replace('"version": 1', '"version": 3'), "Upgrade"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "measurements[0].shape is missing"),
        (lambda text: text.replace('"nbytes"', '"bytes"'), "measurements[0].nbytes is missing"),
        (lambda text: text.replace('"size": ', '"size": true, "was": '), "measurements[0].size is True"),
        (lambda text: text.replace('"seconds": ', '"seconds": null, "was": '), "has status 'ok'"),
    ],
)
def test_a_damaged_file(tmp_path, capsys, damage, words):
    (tmp_path / "bad.json").write_text(damage(STORED.read_text()))
    assert main(["bench", "compare", str(STORED), f"{tmp_path}/bad.json"]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--sizes", "4TiB"], "is available"),
        (["--sizes", "big"], "not a size"),
        (["--pairs", "numpy:pytorch"], "unknown backend 'pytorch'"),
        (["--pairs", "numpy"], "source:target"),
        (["--dtypes", "float33"], "not a known dtype"),
        (["--layouts", "diagonal"], "'transposed'"),
        (["--inputs", "table"], "'pandas'"),
        (["--strategies", "magic"], "'dlpack'"),
        (["--devices", "cuda:99"], "cuda:99"),
        (["--repeats", "1"], "3 or more"),
        (["--add", "nowhere:f"], "cannot load the strategy"),
        (["--json", "/nonexistent/r.json"], "cannot write"),
        (["sync", "--side", "10000000"], "is available"),
        (["sync", "--backends", "numpy"], "'jax'"),
    ],
)
def test_bad_arguments_fail_at_once(arguments, words, capsys, monkeypatch):
    monkeypatch.setattr("subprocess.Popen", None)
    assert main(["bench", *SMALL, *arguments]) == 2
    assert words in capsys.readouterr().err
