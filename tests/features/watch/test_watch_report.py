"""Where an event is placed, which threads count, what could be won back, and the report's forms."""

import concurrent.futures
import dataclasses
import itertools
import json
import logging
import pickle
import queue
import random
import threading

import numpy as np
import pytest
from oracle import ROOT, jnp, needs, pending, queueing_backends, run_python

import tensorbridge as bridge
from tensorbridge._features.watch._places import Place
from tensorbridge._features.watch._totals import Totals
from tensorbridge._native import accelerator
from tensorbridge._runtime._events import RawEvent

QUEUEING = pytest.mark.parametrize("backend", queueing_backends())
ON_JAX = pytest.mark.skipif("jax" not in queueing_backends(), reason="it needs a JAX that queues on the CPU")


def through_tqdm(x):
    from tqdm import tqdm

    tqdm(disable=True).set_postfix(loss=x, refresh=False)


def through_matplotlib(x):
    from matplotlib.figure import Figure

    axes = Figure().subplots()
    axes.plot([x(), 1])


@ON_JAX
@needs("tqdm", "matplotlib")
@pytest.mark.parametrize(
    ("via", "source", "use"),
    [
        ("tqdm", "tqdm(", lambda: through_tqdm(pending("jax"))),
        pytest.param(
            "matplotlib",
            "axes.plot(",
            lambda: through_matplotlib(lambda: pending("jax")),
            marks=pytest.mark.skipif(accelerator is None, reason="only C sees a read from inside NumPy"),
        ),
        ("logging", '("logging"', lambda: logging.makeLogRecord({"msg": pending("jax")}).getMessage()),
    ],
)
def test_an_event_is_at_the_users_line_and_says_what_it_went_through(via, source, use):
    import tqdm.std  # noqa: F401  (so that the array is still unfinished when it is read)

    with bridge.watch() as watching:
        use()
    (event,), (site,) = watching.events, watching.report().sites
    assert (site.filename, site.via) == (__file__, via) and site.source.startswith(source)
    assert event.stack[0][:2] == event[3:5] and via in event.stack[1].filename
    assert not any("tensorbridge/_" in frame.filename for frame in event.stack)
    assert f"via {via}" in str(watching.report()) and site.fix.startswith(f"{via} reads")
    with bridge.watch(sync="warn"), pytest.warns(bridge.HostSyncWarning) as warned:
        use()
    assert warned[0].filename == __file__


@ON_JAX
@needs("tqdm")
def test_a_librarys_author_sees_their_own_lines():
    with bridge.watch(packages="tqdm") as watching:
        through_tqdm(pending("jax"))
    (site,) = watching.report().sites
    assert site.filename.endswith("std.py") and not site.via


@ON_JAX
@pytest.mark.parametrize(
    ("op", "use"),
    [
        ("indexing", lambda x: x[x > 0]),
        ("unique", lambda x: jnp.unique(x)),
        ("nonzero", lambda x: jnp.nonzero(x)),
        ("where", lambda x: jnp.where(x > 0)),
    ],
)
def test_a_shape_that_depends_on_values(op, use):
    use(pending("jax")[None])
    with bridge.watch() as watching:
        use(pending("jax")[None])
    site = max(watching.report().sites, key=lambda site: site.seconds)
    assert site.op == op and "shape depends on the values" in site.fix and "size=" in site.fix


@QUEUEING
def test_a_thread_that_runs_beside_the_program_is_listed_apart(backend):
    done = queue.Queue()
    with bridge.watch() as watching, bridge.testing.no_sync():
        threading.Timer(0.05, lambda: done.put(float(pending(backend)))).start()
        done.get()
    report = watching.report()
    (site,) = report.sites
    assert site.background and watching.events[0].background and (site.recoverable, report.implicit_syncs) == (0, 0)
    assert str(report).startswith("Nothing held up the program") and "did not hold up" in report.to_html()


@QUEUEING
def test_a_thread_that_the_program_waits_for_counts(backend):
    with bridge.watch() as watching, concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(float, pending(backend)).result()
        thread = threading.Thread(target=lambda: float(pending(backend)))
        thread.start()
        thread.join()
    assert watching.report().implicit_syncs == 2 and {event.filename for event in watching.events} == {__file__}


def totals_of(waits):
    """Each of `waits` is a line, a start and a length."""
    totals = Totals()
    for line, start, seconds in waits:
        event = bridge.Event("sync", "float", "jax", "loop.py", line, seconds, 4, True, start)
        totals.add(event, RawEvent("sync", "float", "jax", seconds, 4, waited=True), Place((), "", False))
    return totals


def simulate(steps, blocks):
    """A device with one queue. Returns when the program ends, and its waits."""
    now, busy_until, waits = 0.0, 0.0, []
    for host, device in steps:
        now += host
        busy_until = max(now, busy_until) + device
        if blocks:
            waits.append((1, now, busy_until - now))
            now = busy_until
    return busy_until, waits


@pytest.mark.parametrize("seed", range(30))
def test_recoverable_is_the_gain_on_a_simulated_device(seed):
    draw = random.Random(seed)
    scale = 10 ** draw.uniform(-2, 2)
    steps = [(draw.expovariate(1) * scale, draw.expovariate(1)) for _ in range(50)]
    (slow, waits), (fast, _) = simulate(steps, True), simulate(steps, False)
    totals = totals_of(waits)
    assert totals.sites(slow)[0].recoverable == pytest.approx(slow - fast) == totals.recoverable(slow)


def test_a_compute_bound_loop_says_so_whatever_follows_it():
    (site,) = totals_of([(1, n * 1.01, 1.0) for n in range(20)]).sites(1000)
    assert site.recoverable == pytest.approx(0.2) and "compute-bound" in site.fix


def test_two_waits_in_a_row_each_see_the_steps_host_work_and_the_total_counts_it_once():
    totals = totals_of([(line, n * 5 + line * 2, 2.0) for n in range(10) for line in (0, 1)])
    assert [site.recoverable for site in totals.sites(50)] == pytest.approx([10, 10])
    assert totals.recoverable(50) <= 10


def test_a_total_above_the_wall_time_says_why():
    totals = totals_of([(1, 0.0, 2.0), (2, 0.0, 2.0)])
    assert str(bridge.Report(totals.sites(2), (), 2.0)).startswith("4.00 s (added over threads")


def copy_often(count):
    for _ in range(count):
        bridge.to_numpy(np.ones(2), copy=True)  # <b>$x$</b> [red]


@pytest.fixture
def report():
    with bridge.watch() as watching:
        copy_often(3)
    return watching.report()


def test_users_text_stays_text(report):
    assert "&lt;b&gt;$x$&lt;/b&gt; [red]" in report._repr_html_() and "<b>" not in report._repr_html_()
    texts = ("source", "filename", "op", "via", "fix", "library_filename", "library_source")
    hostile = dict.fromkeys(texts, "<i>\x1b[2J\x9b\r\u202e")
    hostile = dataclasses.replace(report, sites=(dataclasses.replace(report.sites[0], **hostile),), notes=("<i>\x07",))
    assert str(hostile).replace("\n", "").isprintable() and "<i>" not in hostile.to_html()


def test_a_report_comes_back_whole(report, tmp_path):
    report.save(tmp_path / "report.json")
    for again in (bridge.Report.load(tmp_path / "report.json"), pickle.loads(pickle.dumps(report))):
        assert again == report and [e.stack for e in again.events] == [e.stack for e in report.events]
    assert report.events[0].stack[0].name == "copy_often" and len(report.events[0]) == 10
    slices = [event for event in json.loads(report.to_trace())["traceEvents"] if event["ph"] == "X"]
    assert len(slices) == 3 and all(a["ts"] <= b["ts"] and a["dur"] > 0 for a, b in itertools.pairwise(slices))


def is_within(stored, written):
    if isinstance(stored, dict):
        return all(is_within(value, written[key]) for key, value in stored.items() if key != "version")
    if isinstance(stored, list):
        return all(is_within(*pair) for pair in zip(stored, written, strict=True))
    return stored == written


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_report_opens_whole(version):
    path = ROOT / f"tests/data/watch-v{version}.json"
    report = bridge.Report.load(path)
    assert is_within(json.loads(path.read_text()), json.loads(report.to_json()))
    assert report.sites[0].source in str(report) and all(site.recoverable <= site.seconds for site in report.sites)


def slots(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node[:1]):
        yield node, key
        yield from slots(child) if isinstance(child, dict | list) else ()


@pytest.mark.parametrize(
    "absurd", [10**400, 1e308, float("nan"), -1, None, "\ud800" * 9999, [[]], {}, True, 7], ids=itertools.count()
)
def test_a_damaged_file_is_refused_briefly_or_is_usable(report, tmp_path, absurd):
    document, refused = json.loads(report.to_json()), 0
    for node, key in list(slots(document)):
        before, node[key] = node[key], absurd
        (tmp_path / "report.json").write_text(json.dumps(document))
        node[key] = before
        try:
            loaded = bridge.Report.load(tmp_path / "report.json")
        except bridge.InvalidArgumentError as error:
            refused += 1
            assert len(str(error)) < 400
        else:
            assert all(text.encode() for text in (str(loaded), loaded.to_html(), loaded.to_trace(), loaded.to_json()))
    assert refused > 10


@QUEUEING
def test_no_sync_with_a_baseline_counts_lines_of_the_same_text(backend, tmp_path):
    def known():
        float(pending(backend))

    with bridge.watch() as watching:
        known()
    watching.report().save(tmp_path / "known.json")
    with bridge.testing.no_sync(baseline=tmp_path / "known.json"):
        float(pending(backend))
    with pytest.raises(AssertionError, match="new implicit"), bridge.testing.no_sync(baseline=tmp_path / "known.json"):
        known()
        float(pending(backend))


@ON_JAX
@pytest.mark.once
@needs("keras")
def test_a_stock_keras_fit_passes(tmp_path):
    (tmp_path / "fit.py").write_text(
        "import keras, numpy as np\n"
        "model = keras.Sequential([keras.layers.Dense(n, 'relu') for n in (1024, 1024, 1)])\n"
        "model.compile('adam', 'mse')\n"
        "model.fit(np.ones((4096, 256), 'f'), np.ones(4096, 'f'), batch_size=256, epochs=2, validation_split=0.25)\n"
    )
    command = ["-m", "tensorbridge", "watch", "--fail-on-sync", "--json", "out.json", "fit.py"]
    run_python(arguments=command, cwd=tmp_path, KERAS_BACKEND="jax")
    behind = [site for site in bridge.Report.load(tmp_path / "out.json").sites if site.background]
    assert {(site.lineno, site.via) for site in behind} == {(4, "keras")}

    # A callback that makes Keras read each training step at once, while it still reads those of validation aside.
    slow = "callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)], epochs"
    (tmp_path / "fit.py").write_text((tmp_path / "fit.py").read_text().replace("epochs", slow))
    run_python(arguments=command, cwd=tmp_path, status=3, KERAS_BACKEND="jax")
