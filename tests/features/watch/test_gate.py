"""Hidden waits, the waits inside a library, and baselines."""

import importlib.util
import json
import linecache
import pickle
import textwrap
from pathlib import Path

import numpy as np
import pytest
from oracle import ROOT, needs, pending, queueing_backends, run_python, torch

import tensorbridge as bridge
from tensorbridge._features.watch._baseline import Baseline

QUEUEING = pytest.mark.parametrize("backend", queueing_backends())


def chained(make):
    return bridge.fetch(make()).result()


def on_the_next_line(make):
    future = bridge.fetch(make())
    return future.result()


def under_a_condition(make, step=0):
    future = bridge.fetch(make())
    if step % 10 == 0:
        future.result()


def after_another(make):
    x, y = make(), make()
    first, _ = bridge.fetch(x), bridge.fetch(y)
    first.result()


def a_step_later(make):
    last = None
    for _ in range(2):
        new = bridge.fetch(make())
        if last is not None:
            last.result()
        last = new
    last.result()


def in_alternate_steps(make):
    future = None
    for step in range(2):
        x = make()
        if step == 0:
            future = bridge.fetch(x)
        if step == 1:
            future.result()


def after_the_loop(make):
    for future in [bridge.fetch(make()) for _ in range(2)]:
        future.result()


def after_other_work(make):
    future = bridge.fetch(make())
    make()
    future.result()


def on_device():
    return torch.nn.Parameter(torch.ones(1)) * 3


SOURCES = [
    *(pytest.param(lambda b=b: pending(b), "sync", id=b) for b in queueing_backends()),
    pytest.param(on_device, "predicted", marks=needs("torch"), id="torch"),
]


@pytest.mark.parametrize(("make", "kind"), SOURCES)
@pytest.mark.parametrize("program", [chained, on_the_next_line, under_a_condition, after_another])
def test_a_fetch_that_is_read_at_once_is_a_wait(program, make, kind):
    with bridge.watch(predict=kind == "predicted") as watching:
        program(make)
    (site,) = watching.report().sites
    assert (site.kind, site.op, site.implicit, site.nbytes) == (kind, "fetch().result()", 1, 4)
    assert site.filename == __file__ and site.source.endswith(".result()")


@pytest.mark.parametrize(("make", "kind"), SOURCES)
def test_one_that_is_read_later_is_not(make, kind):
    with bridge.watch(sync="raise", predict=kind == "predicted") as watching:
        for program in (a_step_later, in_alternate_steps, after_the_loop, after_other_work):
            program(make)
        chained(lambda: np.ones(2))
    assert watching.events == []


@QUEUEING
def test_the_policy_of_a_watch_covers_it(backend):
    with bridge.watch(sync="raise") as watching:
        with pytest.raises(bridge.HostSyncError, match="deferred"):
            chained(lambda: pending(backend))
        with bridge.policy(sync="allow"):
            assert chained(lambda: pending(backend)) == 3
    assert [event.implicit for event in watching.events] == [False]


def a_block_for_each_step(make):
    for _ in range(3):
        with bridge.deferred(id) as log:
            log(make())


def a_flush_in_each_step(make):
    with bridge.deferred(id) as log:
        for _ in range(3):
            log(make())
            log.flush()


def a_flush_after_other_work(make):
    with bridge.deferred(id) as log:
        for _ in range(3):
            log(make())
            make()
            log.flush()
        log(make())


def a_block_for_each_epoch(make):
    for _ in range(2):
        with bridge.deferred(id) as log:
            for _ in range(2):
                log(make())


@pytest.mark.parametrize(("make", "kind"), SOURCES)
@pytest.mark.parametrize("program", [a_block_for_each_step, a_flush_in_each_step])
def test_a_deferred_call_that_is_flushed_at_once_is_a_wait_when_it_repeats(program, make, kind):
    with bridge.watch(predict=kind == "predicted") as watching:
        program(make)
    (site,) = watching.report().sites
    assert (site.kind, site.op, site.implicit, site.filename) == (kind, "deferred().flush()", 2, __file__)
    assert "around the loop" in site.fix or "compute-bound" in site.fix


@pytest.mark.parametrize(("make", "kind"), SOURCES)
def test_other_flushes_are_meant(make, kind):
    with bridge.watch(sync="raise", predict=kind == "predicted") as watching:
        a_flush_after_other_work(make), a_block_for_each_epoch(make), a_block_for_each_step(lambda: np.ones(2))
        with bridge.policy(sync="allow"):
            a_flush_in_each_step(make)
    assert watching.report().implicit_syncs == 0


@pytest.mark.parametrize(("make", "kind"), SOURCES)
def test_a_policy_that_objects_to_a_flush_loses_no_call(make, kind):
    seen = []
    with bridge.watch(sync="raise", predict=kind == "predicted"), pytest.raises(bridge.HostSyncError, match="around"):
        for _ in range(3):
            with bridge.deferred(seen.append) as log:
                log(make())
    assert len(seen) == 2


LIBRARY = """
    def fit(x, logs=False, read=float):
        read(x())
        if logs:
            int(x())
"""
PROGRAM = """
    def main(trainer, x, **options):
        trainer.fit(x, **options)
"""


def load(path, code):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(code))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(params=[*queueing_backends()[:1]])
def train(request, tmp_path):
    """Runs a program that calls an installed trainer, in the checkout named, and gives the report."""

    def train(checkout="a", blank_lines=0, program=PROGRAM, **options):
        folder, start = tmp_path / checkout, "\n" * blank_lines
        trainer = load(folder / f"env-{checkout}/site-packages/trainer.py", start + LIBRARY)
        with bridge.watch() as watching:
            load(folder / "app/train.py", start + program).main(trainer, lambda: pending(request.param), **options)
        return watching.report()

    return train


def new_in(report, path):
    return [site.library_source or site.source for site in Baseline.load(path, False).new_stalls(report.sites)]


def test_waits_under_one_line_are_told_apart(train):
    report = train(logs=True)
    assert sorted((site.lineno, site.library_lineno) for site in report.sites) == [(3, 3), (3, 5)]
    assert "in trainer.py:5  int(x())" in str(report) and "in trainer.py:5  int(x())" in report.to_html()


@pytest.mark.parametrize("save", ["save_baseline", "save"])
def test_a_baseline_fails_on_what_is_new_inside_a_library_and_on_nothing_else(train, tmp_path, monkeypatch, save):
    report = train()
    monkeypatch.chdir(tmp_path / "a")
    getattr(report, save)(known := tmp_path / "known.json")
    monkeypatch.chdir(tmp_path)
    assert new_in(train("b", blank_lines=3), known) == []
    assert new_in(train("c", logs=True), known) == ["int(x())"]
    assert new_in(train("d", read=bool), known) == ["read(x())"]
    assert new_in(train("e", program=PROGRAM + "        trainer.fit(x, **options)\n"), known) == ["read(x())"] * 2


def test_a_baseline_is_short_and_the_same_in_any_checkout(train, tmp_path):
    for checkout, blank_lines in (("a", 0), ("b", 5)):
        train(checkout, blank_lines, logs=True).save_baseline(tmp_path / "known.json", root=tmp_path / checkout)
        assert (tmp_path / "known.json").read_text() == (ROOT / "tests/data/baseline-v1.json").read_text()
    fixed = train("c")
    assert new_in(fixed, ROOT / "tests/data/baseline-v1.json") == []
    assert [entry.op for entry in Baseline.load(tmp_path / "known.json", False).unused(fixed.sites)] == ["int"]


def test_a_file_of_the_same_name_in_another_folder_is_new(train, tmp_path):
    (known := tmp_path / "known.json").write_text(
        (ROOT / "tests/data/baseline-v1.json").read_text().replace("app/train.py", "tools/train.py")
    )
    assert new_in(train(), known) == ["read(x())"]


@pytest.mark.parametrize("version", [1, 2])
def test_an_old_report_passes_what_it_passed(train, tmp_path, version):
    """It knew neither the lines inside a library nor a fetch that is read at once."""
    document = json.loads((ROOT / f"tests/data/watch-v{version}.json").read_text())
    document["sites"][0].update(filename="C:\\old\\train.py", source="trainer.fit(x, **options)")
    (known := tmp_path / "known.json").write_text(json.dumps(document))
    hidden = "        import tensorbridge\n        tensorbridge.fetch(x()).result()\n"
    report = train(program=PROGRAM + hidden, logs=True)
    assert len(report.sites) == 3 and new_in(report, known) == []
    assert new_in(train("b", program=PROGRAM + "        float(x())\n"), known) == ["float(x())"]


@QUEUEING
def test_a_read_on_a_librarys_thread_excuses_no_other(backend, tmp_path):
    code = """
        import threading
        def read(x):
            return float(x())
        def fit(x):
            (saving := threading.Thread(target=read, args=(x,))).start(), saving.join()
            return [read(x) for _ in range(2)]
    """
    trainer = load(tmp_path / "site-packages/trainer.py", code)
    with bridge.watch() as watching:
        trainer.fit(lambda: pending(backend))
    assert any(site.background for site in watching.report().sites)
    assert watching.report().implicit_syncs == 2


@needs("torch")
@pytest.mark.parametrize("save", ["save_baseline", "save"])
class TestUnderPrediction:
    @pytest.fixture
    def check(self, tmp_path, save):
        def check(before, after, predict=True):
            def run(code):
                load(tmp_path / "train.py", f"def main(x, bridge):{code}").main(on_device(), bridge)

            with bridge.watch(predict=True) as watching:
                run(before)
            getattr(watching.report(), save)(tmp_path / "known.json")
            linecache.clearcache()
            with bridge.testing.no_sync(predict=predict, baseline=tmp_path / "known.json"):
                run(after)

        return check

    @pytest.mark.parametrize("call", ["\n print(\n  {}, x,{}\n )", "\n (\n  x + {}{}\n ).item()"])
    def test_a_line_is_known_by_its_whole_statement(self, check, call):
        check(call.format(1, ""), "\n" + call.format(1, "  # a remark ("))
        with pytest.raises(AssertionError, match="new implicit"):
            check(call.format(1, ""), "\n" + call.format(2, ""))

    def test_a_wait_that_was_meant_is_not_let_through(self, check):
        with pytest.raises(AssertionError, match="new implicit"):
            check("\n with bridge.policy(sync='allow'):\n  x.item()", "\n x.item()")

    def test_the_check_needs_prediction_too(self, check):
        with pytest.raises(bridge.InvalidArgumentError, match="predict=True"):
            check(" pass", " x.item()", predict=False)


@pytest.mark.once
@needs("torch")
def test_a_report_that_the_second_release_saved(tmp_path):
    """By commit 40ce90d, with `watch --predict --json`, which this program passed."""
    folder = Path(__file__).with_name("released")
    known, program = str(folder / "report.json"), (folder / "train.py.txt").read_text()

    def watch(code, *options, status=0):
        (tmp_path / "train.py").write_text(code)
        command = ["-m", "tensorbridge", "watch", "--predict", *options, "train.py"]
        return run_python(arguments=command, cwd=tmp_path, status=status).stderr

    assert "fused=True" in watch(program, "--baseline", known)
    planted = ["loss.tolist()", "model.weight.nonzero()", "torch.ones(1).to(device)"]
    failed = watch(program + "\n".join(planted), "--baseline", known, status=3).partition("Not in the baseline")[2]
    assert sorted(line.split("  ")[2] for line in failed.strip().splitlines()[1:]) == planted
    watch(program, "--baseline", known, "--save-baseline", "new.json", status=3)
    assert "labels.max().item()" in (tmp_path / "new.json").read_text()


@needs("torch")
def test_an_old_report_in_no_sync():
    batches = bridge.prefetch([np.arange(2)], "torch", device=torch.ones(1).device)
    with bridge.testing.no_sync(predict=True, baseline=ROOT / "tests/data/watch-v2.json"):
        [labels.max().item() for labels in batches]
    with pytest.raises(AssertionError), bridge.testing.no_sync(predict=True):
        [labels.max().item() for labels in batches]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2}, "Upgrade"),
        ({"predicted": "no"}, "predicted is 'no'"),
        ({"format": "other"}, "not a tensorbridge baseline"),
        ({"sites": [{"file": "a.py"}]}, r"sites\[0\].source is missing"),
        ({"sites": [{"file": "a.py", "source": "", "lines": "2"}]}, r"sites\[0\].lines is '2'"),
        ({"sites": [{"file": "a.py", "source": "", "line": 2}]}, "unknown key 'line'"),
    ],
)
def test_a_badly_edited_baseline_is_refused(tmp_path, change, words):
    document = json.loads((ROOT / "tests/data/baseline-v1.json").read_text())
    (tmp_path / "known.json").write_text(json.dumps(document | change))
    with pytest.raises(bridge.InvalidArgumentError, match=words):
        bridge.testing.no_sync(baseline=tmp_path / "known.json")


@needs("torch")
@pytest.mark.parametrize("name", ["to", "item", "__format__"])
def test_a_watched_method_can_be_pickled(name):
    original = getattr(torch.Tensor, name)
    with bridge.watch(predict=True):
        pickled = pickle.dumps(getattr(torch.Tensor, name))
        assert pickle.loads(pickled) == original
    assert pickle.loads(pickled) is original


@pytest.mark.once
@needs("torch")
def test_no_sync_says_when_it_could_not_have_failed():
    run_python("""
        import warnings, pytest, torch, tensorbridge.testing as testing
        warnings.simplefilter("error")
        with pytest.warns(RuntimeWarning, match="predict=True") as warned, testing.no_sync():
            torch.ones(1).item()
        assert warned[0].filename == "<string>"
        with testing.no_sync(predict=True), testing.no_copy():
            torch.ones(1).item()
    """)
