"""Programs, plug-ins and pickles made with a release keep working. tests/data records what was released."""

import importlib
import json
import pickle

import numpy as np
import pytest
from oracle import ROOT, run_python
from surface import surface

import tensorbridge as bridge

RELEASED = {name: json.loads((ROOT / f"tests/data/surface-{name}.json").read_text()) for name in ("df10bde", "40ce90d")}


def breaks(old, new):
    """What a caller of `old` would trip over in `new`."""
    if new is None:
        return ["it is gone"]
    found = [f"it is no longer a {base}" for base in old.get("bases", ()) if base not in new["bases"]]
    found += [f"subclasses must now define {name}" for name in new.get("abstract", ()) if name not in old["abstract"]]
    before, after = old.get("parameters"), new.get("parameters") or []
    if before is None:
        return found
    for position, parameter in enumerate(before):
        if parameter not in (after[position : position + 1] if parameter[1].startswith("POSITIONAL") else after):
            found.append(f"{parameter[0]} has changed")
    required = [p for p in after if len(p) == 2 and not p[1].startswith("VAR")]
    return found + [f"{p[0]} is now required" for p in required if p[0] not in [each[0] for each in before]]


@pytest.mark.parametrize("release", RELEASED)
def test_every_released_name_signature_and_flag_is_still_there(release):
    now = surface()
    assert {name: found for name, old in RELEASED[release].items() if (found := breaks(old, now.get(name)))} == {}


@pytest.mark.parametrize(
    "change",
    [
        lambda parameters: parameters[1:],
        lambda parameters: parameters[::-1],
        lambda parameters: [*parameters, ["new", "KEYWORD_ONLY"]],
        lambda parameters: [*parameters[:-1], [*parameters[-1][:2], "'another default'"]],
    ],
)
def test_the_comparison_notices_a_break(change):
    old = RELEASED["df10bde"]["tensorbridge.to_numpy"]
    assert breaks(old, {"parameters": change(old["parameters"])})
    assert not breaks(old, {"parameters": [*old["parameters"], ["new", "KEYWORD_ONLY", "None"]]})


def test_pickles_of_public_objects_open():
    """A saved pipeline or checkpoint names our functions and classes by the module that held them."""
    stored = pickle.loads((ROOT / "tests/data/objects-df10bde.pickle").read_bytes())
    assert all(value is getattr(bridge, name) for name, value in stored["names"].items())
    assert stored["info"].device == bridge.backends.Device("cuda", 1)
    assert stored["report"] == bridge.Report.load(ROOT / "tests/data/watch-v1.json")
    assert type(stored["error"]) is bridge.CopyRequiredError


def test_pickles_of_the_second_release_open():
    stored = pickle.loads((ROOT / "tests/data/objects-40ce90d.pickle").read_bytes())
    names = stored["names"]
    assert len(names) > 50 and all(value is getattr(importlib.import_module(m), n) for (m, n), value in names.items())
    assert stored["info"].device == bridge.backends.Device("cuda", 1)
    assert stored["blocker"] == bridge.backends.Blocker(dict, "items", copies=True)
    assert stored["plan"] == bridge.explain(np.ones(2), "numpy", copy=True)
    assert stored["description"] == bridge.describe(np.ones(2))
    assert (stored["event"].op, stored["event"].stack[0].filename) == ("to_numpy", "program.py")
    assert stored["report"] == bridge.Report.load(ROOT / "tests/data/watch-v2.json")
    assert stored["results"] == bridge.bench.Results.load(ROOT / "tests/data/bench-v1.json")
    assert type(stored["error"]) is bridge.CopyRequiredError


def test_a_plug_in_with_every_released_method():
    run_python("""
        import numpy as np, pytest, tensorbridge as bridge
        from released_plugin import Bay, Crate, Crates, Device
        crates = Crates()
        bridge.register_backend(crates)
        bridge.testing.check_backend("crates")
        values = np.arange(6, dtype=np.float32).reshape(2, 3)
        for _ in range(2):
            crates.calls.clear()
            far = bridge.convert(values.T, "crates", device="xpu:1")
            assert far.device == bridge.convert([1], far).device == Device("xpu", 1)
            assert bridge.convert(values, "crates", device=Bay(1)).device == Device("xpu", 1)
            assert bridge.convert(far, "crates", dtype="int8").cells.dtype == np.int8
            with pytest.raises(bridge.HostSyncError):
                bridge.to_numpy(far, sync="raise")
            with bridge.borrow(far, "numpy", sync="allow") as loan:
                loan += 1
            assert bridge.fetch(far).result().tolist() == (values.T + 1).tolist()
            queued = Crate(values, finished=False)
            assert not bridge.is_ready(queued) and bridge.explain(queued, "numpy").syncs
            assert bridge.to_numpy(queued, sync="allow") is values and queued.finished
            assert crates.calls >= {"upload", "download", "transform", "assign", "wait"}
    """)
