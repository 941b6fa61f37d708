"""The benchmark on a user's own job: their sample, their shape, and the options of convert."""

import collections
import csv
import dataclasses
import io
import json
import pickle
import threading

import numpy as np
import pytest
from oracle import BACKENDS, ROOT, have, needs

import tensorbridge as bridge
from tensorbridge import bench
from tensorbridge._cli import main
from tensorbridge.bench import _npy, _pickling, _sample

pytestmark = [pytest.mark.once, needs("rich", "matplotlib", "cloudpickle")]
STORED = ROOT / "tests/data/bench-v2.json"
NOT_WHOLE = "not a whole .npy file"
IMAGES = np.arange(2 * 4 * 5 * 3, dtype=np.uint8).reshape(2, 4, 5, 3)


def run(**arguments):
    results = bench.run(repeats=3, **arguments)
    assert not results.notes
    return results


def verdicts(**arguments):
    """For each strategy: "shared", "copied", or its status and why."""
    rows = run(**arguments).measurements
    return {
        row.strategy: ("shared" if row.shared else "copied") if row.status == "ok" else f"{row.status}: {row.detail}"
        for row in rows
    }


def test_the_options_say_what_is_right():
    custom = {
        "right": lambda x, target: x.astype(np.float32, order="C"),
        "no cast": lambda x, target: x.copy(),
        "scales": lambda x, target: x.astype(np.float32, order="C") / 255,
        "keeps the order": lambda x, target: x.astype(np.float32),
    }
    job = {"sample": IMAGES.transpose(0, 3, 1, 2), "options": {"dtype": np.float32, "order": "C"}}
    found = verdicts(targets="numpy", custom=custom, **job)
    assert {found[name] for name in ("right", "bridge-auto", "bridge-copy", "constructor", "via-numpy")} == {"copied"}
    assert found["bridge-share"].startswith("refused: CopyRequiredError")
    assert found["no cast"] == "wrong: the dtype became uint8" and found["scales"] == "wrong: the values differ"
    assert found["keeps the order"] == "wrong: the result is not in C order"


def test_a_cast_that_was_not_asked_for_names_the_option():
    job = {"pairs": "numpy:numpy", "shapes": "4x5", "dtypes": "uint8", "strategies": []}
    job["custom"] = {"casts": lambda x, target: x.astype(np.float32)}
    assert verdicts(**job) == {"casts": "wrong: the dtype became float32; if that is meant, set the option dtype"}
    assert verdicts(**job, options={"dtype": "float32"}) == {"casts": "copied"}


@needs("jax")
def test_a_device_may_have_any_spelling():
    import jax

    for device in ("/device:CPU:0", jax.devices("cpu")[0]):
        (row,) = run(sample=IMAGES, targets="numpy", options={"device": device}, strategies="bridge-auto").measurements
        assert (row.status, row.options) == ("ok", "device='cpu'")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            {"copy": True},
            {"bridge-copy": "copied", "constructor": "copied", "via-numpy": "copied", "copies": "copied"}
            | {"views": "wrong: it shares memory, against copy=True"},
        ),
        (
            {"copy": False},
            {"bridge-share": "shared", "dlpack": "shared", "via-numpy": "shared", "views": "shared"}
            | {"copies": "wrong: it copies, against copy=False"},
        ),
    ],
)
def test_copy_leaves_out_the_rivals_that_do_the_other_job(options, expected):
    custom = {"views": lambda x, target: x[:], "copies": lambda x, target: x.copy()}
    strategies = [name for name in bench.STRATEGIES if name not in ("autoray", "opencv")]
    assert verdicts(sample=IMAGES, targets="numpy", options=options, strategies=strategies, custom=custom) == expected


def test_a_writable_result_may_not_be_protected_memory():
    sample = np.frombuffer(bytes(64), np.float32)
    custom = {"views": lambda x, target: x[:]}
    found = verdicts(sample=sample, targets="numpy", options={"writable": True}, custom=custom)
    assert found["bridge-auto"] == found["constructor"] == "copied" and "via-numpy" not in found
    assert "against writable=True" in found["views"]


def takes_f_order(target):
    try:
        bridge.explain(IMAGES, target, order="F")
    except bridge.BridgeError:
        return False
    return target != "mlx"  # which has no call of its own for it


@pytest.mark.parametrize(
    "options", [{"dtype": "float32", "order": "C"}, {"dtype": "bool"}, {"order": "C"}, {"order": "F"}]
)
def test_the_rivals_do_the_same_job_for_every_target(options):
    """A rival that was spelt wrongly would be refused, wrong or left out, and hand us the race."""
    targets = [name for name in (*BACKENDS, "mlx") if have(name)]
    if options.get("order") == "F":
        targets = [name for name in targets if takes_f_order(name)]
    strategies = ["bridge-auto", "constructor", "via-numpy"]
    rows = run(
        sample=IMAGES.transpose(0, 3, 1, 2), targets=targets, options=options, strategies=strategies
    ).measurements
    found = {(row.target, row.strategy): row.detail or row.status for row in rows}
    if options.get("order") == "F" and "torch" in targets:
        assert found.setdefault(("torch", "constructor"), "left out") == "left out"  # torch has no call for F order
        del found["torch", "constructor"]
        strategies = strategies[::2]
    assert set(found.values()) == {"ok"} and found.keys() >= {(a, b) for a in targets for b in strategies}


@needs("torch", "scipy", "pandas")
def test_a_cast_applies_to_every_kind_of_input():
    inputs = ["array", "list", "pandas", "tree", "sparse", "batches"]
    job = {"sizes": "2KiB", "dtypes": "uint8", "options": {"dtype": "float32", "copy": True}}
    rows = run(pairs="numpy:torch", inputs=inputs, **job).measurements
    assert {(row.status, row.shared, row.size, row.nbytes) for row in rows} == {("ok", False, 2048, 8192)}
    raced = collections.Counter(row.strategy for row in rows)
    assert [raced[name] for name in ("bridge-copy", "constructor", "via-numpy", "dlpack")] == [6, 6, 6, 3]
    assert raced["bridge-prefetch"] == raced["thread"] == 1


@needs("torch")
def test_a_real_batch():
    import torch

    @dataclasses.dataclass
    class Batch:
        images: object
        labels: object
        extra: object

    scores = np.array([1.5, np.nan, -np.inf])
    extra = {"names": ["a.png", "b.png"], "scores": scores, "none": None, "nan": float("nan"), "empty": np.ones((0, 2))}
    extra |= {"loss": torch.ones(2, requires_grad=True) * 2, "step": np.int64(3), "config": object()}
    sample = Batch(torch.from_numpy(IMAGES).permute(0, 3, 1, 2), torch.tensor([2**40, 1]), extra)
    options = {"dtype": {"unsigned integer": "float32"}}

    def by_hand(x, target, **changes):
        assert x.images.stride() == (60, 1, 15, 3) and x.extra["loss"].requires_grad
        changed = {"loss": x.extra["loss"].detach().numpy(), "step": np.asarray(x.extra["step"])} | changes
        return Batch(x.images.float().numpy(), x.labels.numpy(), dict(reversed((x.extra | changed).items())))

    custom = {
        "right": by_hand,
        "fills": lambda x, target: by_hand(x, target, scores=np.nan_to_num(x.extra["scores"], neginf=-np.inf)),
        "renames": lambda x, target: by_hand(x, target, names=["a.png", "c.png"]),
        "drops": lambda x, target: by_hand(x, target, names=[]),
        "adds": lambda x, target: by_hand(x, target, more=1),
        "vandal": lambda x, target: (by_hand(x, target), x.extra.pop("none"))[0],
    }
    strategies = ["bridge-auto", "bridge-copy", "via-numpy"]
    rows = run(sample=sample, targets="numpy", options=options, strategies=strategies, custom=custom).measurements
    assert [(row.status, row.detail) for row in rows[:4]] == [
        ("ok", "shares 3 of 5 arrays"),
        ("ok", ""),
        ("ok", "shares 3 of 5 arrays"),
        ("ok", "shares 3 of 5 arrays"),
    ]
    assert [row.detail for row in rows[4:] if row.status == "wrong"] == [
        "at .extra['scores']: the values differ",
        "at .extra['names'][1]: it was not kept as it is",
        "it gave a Batch without the input's keys",
        "it gave 12 arrays for 11",
        "it changed its input",
    ]
    assert rows[0].case[:5] == ("numpy+torch", "numpy", 120 + 16 + 24 + 8 + 8, "float32+float64+int64+uint8", "sample")


@needs("torch", "jax", "tensorflow", "pandas")
def test_a_sample_of_every_framework_with_what_the_target_cannot_hold():
    import pandas

    values = np.array([[1, np.nan], [3, 4]], np.float32)
    sample = {name: bridge.convert(values, name, dtype="bfloat16") for name in BACKENDS}
    sample |= {"table": pandas.DataFrame(values), "names": np.array(["a", "bc"]), "count": 3}
    options = {"dtype": {"real floating": "float32"}, "unsupported": "keep", "literals": "native"}
    found = verdicts(sample=sample, targets="torch", options=options, strategies=["bridge-auto", "bridge-copy"])
    assert found == {"bridge-auto": "copied", "bridge-copy": "copied"}


@needs("jax")
def test_jax_narrows_a_sample_as_it_does_in_the_users_program():
    import jax

    job = {"targets": "jax", "strategies": ["bridge-auto", "via-numpy"]}
    assert not jax.config.jax_enable_x64
    assert set(verdicts(sample=np.array([1, 2]), **job).values()) == {"copied"}
    found = verdicts(sample=np.array([1, 2**40]), **job)
    assert found["bridge-auto"].startswith("refused") and found["via-numpy"].startswith("wrong")


@needs("astropy")
def test_a_subclass_is_judged_by_its_numbers():
    from astropy import units

    custom = {"plain": lambda x, target: x.value.copy(), "scales": lambda x, target: x.to_value(units.km)}
    found = verdicts(sample=np.ones(3) * units.m, targets="numpy", strategies=[], custom=custom)
    assert found == {"plain": "copied", "scales": "wrong: the values differ"}


BASE = np.arange(240, dtype=np.float32).reshape(4, 6, 10)
VIEWS = {
    "permuted": BASE.transpose(2, 0, 1),
    "cropped and flipped": BASE[1:3, ::-2, 3:8],
    "broadcast": np.broadcast_to(BASE[0, 0], (3, 10)),
    "byte-swapped": BASE.astype(">f4"),
    "misaligned": np.frombuffer(bytearray(range(41)), np.int32, offset=1),
    "no axes": np.array(2.5),
    "text": np.array(["a", "bcd"])[::-1],
    "dates": np.array(["2020-01-01", "NaT"], "M8[D]"),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_numpy_sample_arrives_as_it_lies_in_memory(name):
    def facts(x):
        return x.tobytes(), x.shape, x.dtype, x.strides, x.flags.writeable, x.ctypes.data % 64

    assert facts(pickle.loads(_pickling.dumps(VIEWS[name]))) == facts(VIEWS[name])


@needs("torch")
def test_a_torch_sample_arrives_as_it_lies_in_memory_and_without_its_dataset():
    import torch

    def facts(x):
        return x.tolist(), x.dtype, x.stride(), x.requires_grad, x.data_ptr() % 64

    data = torch.arange(400_000.0).reshape(-1, 4, 5)
    views = [data[3:5].permute(2, 0, 1), data[7, :, ::2], data[1, 1].expand(3, 5), data[0, 0, 1], data.bfloat16()[1]]
    for x in (*views, data[2].requires_grad_(), (data > 3)[0]):
        pickled = _pickling.dumps(x)
        assert facts(pickle.loads(pickled)) == facts(x) and len(pickled) < 2000


def test_a_fingerprint_tells_jobs_apart_but_not_two_batches_of_one_job():
    def fingerprint(x):
        return _sample.take(x).case("numpy", "numpy", "cpu", x64=False).sample

    x = np.ones((4, 4), np.float32)
    assert fingerprint({"x": x, "id": "a", "s": np.array(["a"])}) == fingerprint(
        {"id": "bc", "x": x * 2, "s": np.array(["bc"])}
    )
    others = [x, x.T, x[::-1], x.reshape(2, 8), x.view(np.int32), x.astype(">f4"), {"x": x}, {"y": x}, [x, x]]
    assert len(set(map(fingerprint, others))) == len(others)


@pytest.mark.parametrize("layout", bench.LAYOUTS)
def test_an_input_has_the_shape_asked_for(layout):
    shape = (6, 5) if layout == "transposed" else (2, 4, 5, 3)
    x, values = bench.make_input("numpy", shape, "int16", layout)
    assert x.shape == shape and np.array_equal(x, values)
    assert x.flags.c_contiguous == (layout in ("dense", "misaligned", "byte-swapped", "read-only"))


def test_shapes_take_the_place_of_the_default_sizes():
    def checks(x, target):
        assert x.shape in ((2, 6), (3, 4))
        return x

    rows = run(pairs="numpy:numpy", shapes=["2x6", (3, 4)], strategies=[], custom={"checks": checks}).by_case()
    assert [(row.shape, row.size, row.status) for (row,) in rows.values()] == [("2x6", 48, "ok"), ("3x4", 48, "ok")]


@needs("torch")
def test_the_command_on_a_file(tmp_path, capsys):
    np.save(tmp_path / "x.npy", np.asfortranarray(IMAGES))
    (tmp_path / "mine.py").write_text(
        "def way(x, target):\n    assert x.stride() == (1, 2, 8, 40)\n    return x.float().contiguous().numpy()\n"
    )
    job = ["--sample", f"{tmp_path}/x.npy", "--pairs", "torch:numpy", "--options", "dtype=float32,order=C,copy=true"]
    files = ["--json", f"{tmp_path}/r.json", "--plots", f"{tmp_path}/plots"]
    assert main(["bench", *job, "--add", f"{tmp_path}/mine.py:way", "--repeats", "3", *files]) == 0
    rows, printed = bench.Results.load(tmp_path / "r.json").measurements, capsys.readouterr().out
    assert {row.status for row in rows} == {"ok"} and {"bridge-copy", "dlpack", "way"} < {row.strategy for row in rows}
    assert "torch -> numpy, 120 B, uint8, sample, cpu, 2x4x5x3, #" in printed
    assert "copy=True, dtype='float32', order='C'" in printed


def saved(array, save=np.save):
    file = io.BytesIO()
    save(file, array)
    return file.getvalue()


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize(
    "array", [IMAGES, np.asfortranarray(BASE), BASE.astype(">f8"), BASE[::-1, 1], np.array(2j), BASE > 9]
)
def test_a_file_gives_what_numpy_loads(tmp_path, array, version):
    def facts(x):
        return type(x), x.tolist(), x.dtype, x.strides, x.flags.writeable

    with open(tmp_path / "x.npy", "wb") as file:
        np.lib.format.write_array(file, array, version)
    assert facts(_npy.load(tmp_path / "x.npy")) == facts(np.load(tmp_path / "x.npy"))


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "No such file"),
        (b"", NOT_WHOLE),
        (b"1,2,3\n", NOT_WHOLE),
        (pickle.dumps(Trap()), NOT_WHOLE),
        (saved(np.array([Trap()])), "Python objects"),
        (saved(IMAGES, np.savez), "Save one array"),
        (saved(IMAGES)[:-20], NOT_WHOLE),
        (saved(IMAGES)[:40], NOT_WHOLE),
        (saved(IMAGES)[:7], NOT_WHOLE),
        (saved(IMAGES).replace(b"}", b" "), NOT_WHOLE),
        (saved(IMAGES).replace(b"(2, 4,", b"(-2,4,"), NOT_WHOLE),
        (saved(IMAGES).replace(b"3), }" + b" " * 12, b"3000000000000), }"), NOT_WHOLE),
        (saved(np.array(["a"])), "its dtype is <U1"),
        (saved(np.ones((0, 3))), "holds no array with numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file(tmp_path, capsys, content, words):
    if content is not None:
        (tmp_path / "x.npy").write_bytes(content)
    assert main(["bench", "--sample", f"{tmp_path}/x.npy"]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--shapes", "3x0"], "not a shape"),
        (["--shapes", "3,224,224"], "Write 3x224x224"),
        (["--shapes", "3x4", "--layouts", "nhwc-to-nchw"], "needs 4 axes"),
        (["--shapes", "3x4", "--inputs", "list"], "cannot be given a shape"),
        (["--shapes", "9999999x9999999"], "is available"),
        (["--options", "float32"], "NAME=VALUE"),
        (["--options", "dtpye=float32"], "unknown option 'dtpye'"),
        (["--options", "dtype=string"], "cannot benchmark string"),
        (["--options", "copy=maybe"], "copy='maybe'"),
        (["--options", "device=cuda:99"], "cuda:99"),
        (["--targets", "numpy"], "only one of them"),
        (["--sample", "x.npy", "--dtypes", "int8"], "use the option dtype"),
        pytest.param(["--inputs", "sparse", "--options", "order=C"], "do not apply", marks=needs("scipy")),
    ],
)
def test_a_bad_job_fails_at_once(arguments, words, capsys, monkeypatch):
    monkeypatch.setattr("subprocess.Popen", None)
    assert main(["bench", "--pairs", "numpy:numpy", *arguments]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("sample", "words"),
    [
        ({"name": "a"}, "holds no array"),
        (iter([IMAGES]), "next\\(iter"),
        ({"x": IMAGES, "lock": threading.Lock()}, "cannot be pickled"),
        ({"x": np.ma.array([1, 2], mask=[0, 1])}, r"sample\['x'\]"),
    ],
)
def test_a_bad_sample(sample, words):
    with pytest.raises(bridge.BridgeError, match=words):
        bench.run(sample=sample, targets="numpy")


@needs("scipy", "torch")
def test_a_sparse_sample_is_refused():
    import scipy.sparse
    import torch

    matrix = scipy.sparse.csr_array(np.eye(2))
    with pytest.raises(bridge.UnsupportedArrayError, match=r"sample\[1\], which is sparse"):
        bench.run(sample=[IMAGES, torch.eye(2).to_sparse()], targets="numpy")
    with pytest.raises(bridge.UnsupportedArrayError, match="sample, which is sparse"):
        bench.run(sample=matrix, targets="numpy")
    with pytest.raises(bridge.InvalidArgumentError, match="Leave out the option sparse"):
        bench.run(sample=[IMAGES, matrix], targets="numpy", options={"sparse": True})


def test_a_users_text_stays_text(tmp_path, capsys):
    text = "=[red]$x^$\x1b[2J"
    custom = {"zeroes": lambda x, target: {key: value * 0 for key, value in x.items()}}
    results = run(sample={text: IMAGES}, targets="numpy", strategies="bridge-auto", custom=custom)
    results.show()
    assert f"at [{text!r}]: the values differ" in capsys.readouterr().out

    # A results file may hold any text in any field.
    fields = dict.fromkeys(("shape", "sample", "options"), text)
    results.measurements.append(dataclasses.replace(results.measurements[0], **fields))
    bench.Results({}, results.measurements[:1]).save(tmp_path / "a.json"), results.save(tmp_path / "b.json")
    results.show(), results.save_csv(tmp_path / "r.csv"), results.plot_sizes(tmp_path / "sizes.png")
    assert main(["bench", "compare", f"{tmp_path}/a.json", f"{tmp_path}/b.json"]) == 0
    printed = capsys.readouterr().out
    assert "\x1b" not in printed and printed.count(repr(text)[1:-1]) >= 6
    *_, last = csv.DictReader((tmp_path / "r.csv").read_text().splitlines())
    assert {last[name] for name in fields} == {f"'{text}"}


def test_stored_results_of_version_2_open_whole(tmp_path):
    results = bench.Results.load(STORED)
    results.save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(STORED.read_text())
    assert {(row.shape, row.options) for row in results.measurements} == {("2x3x4x5", "dtype='float32', order='C'")}


@pytest.mark.parametrize("other", [{"shape": "2x3x5x4"}, {"sample": "0" * 8}, {"options": "dtype='float32'"}])
def test_another_job_is_another_case(other):
    before = bench.Results.load(STORED)
    after = bench.Results({}, [dataclasses.replace(row, **other) for row in before.measurements])
    with pytest.raises(bridge.InvalidArgumentError, match="no case in common"):
        bench.compare(before, after)
    assert len(bench.Results({}, before.measurements + after.measurements).by_case()) == 2


def test_rows_that_one_run_has_are_listed_and_not_counted(tmp_path, capsys):
    first, second, third = [row for row in bench.Results.load(STORED).measurements if row.status == "ok"][:3]
    before, after = bench.Results({}, [first, second]), bench.Results({}, [second, third])
    found = [(change.verdict, change.is_change) for change in bench.compare(before, after)]
    assert found == [("removed", False), ("same", False), ("added", False)]
    before.save(tmp_path / "a.json"), after.save(tmp_path / "b.json")
    assert main(["bench", "compare", f"{tmp_path}/a.json", f"{tmp_path}/b.json", "--fail-on-regression"]) == 0
    _, removed, added = capsys.readouterr().out.split("only in the")
    assert first.strategy in removed and third.strategy in added and "0 of 1 rows changed" in added


def test_a_result_that_is_reused_or_loses_a_sign_is_wrong():
    cache, buffer = {}, np.empty(3)
    custom = {
        "right": lambda x, target: x.copy(),
        "cached": lambda x, target: cache.setdefault(target, x.copy()),
        "one buffer": lambda x, target: np.positive(x, out=buffer)[:],
        "adds zero": lambda x, target: x + 0,
    }
    found = verdicts(sample=np.array([-0.0, 1, np.nan]), targets="numpy", options={"copy": True}, custom=custom)
    assert found["right"] == found["bridge-copy"] == "copied" and found["adds zero"] == "wrong: the values differ"
    assert found["cached"] == found["one buffer"] == "wrong: two results share memory, against copy=True"


@pytest.mark.parametrize("backend", [name for name in ("numpy", "torch") if have(name)])
def test_a_sample_keeps_its_ties(backend):
    weights = bridge.convert(np.arange(4.0), backend)
    first, tied, other = pickle.loads(_pickling.dumps([weights, weights[:], weights + 0]))
    assert first is not tied and bridge.shares_memory(first, tied) and not bridge.shares_memory(first, other)
    assert tied.tolist() == [0, 1, 2, 3]
