"""The planner's decisions about devices. It is a pure function, so none of this needs one."""

import types

import numpy as np
import pytest

import tensorbridge as bridge
from tensorbridge._core import _facts
from tensorbridge._core._options import Options
from tensorbridge._plan import _explanation, _rules
from tensorbridge.backends import ArrayInfo, Capabilities, Device

CPU, GPU, OTHER_GPU = Device("cpu"), Device("cuda", 0), Device("cuda", 1)
CUDA = frozenset({"cuda"})
NARROW = frozenset({"int32", "float32"})
WITH_STREAMS = {"layout": "forward", "dlpack_devices": CUDA, "uploads": "blocking"}
WITH_STREAMS |= dict.fromkeys(("orders_streams", "downloads_in_place", "names_stream"), True)
BACKENDS = {
    "numpy": Capabilities("numpy", "flagged", dtypes=None, layout="any"),
    "torch": Capabilities("torch", **WITH_STREAMS),
    "cupy": Capabilities("cupy", **WITH_STREAMS),
    "jax": Capabilities(
        "jax", "immutable", NARROW, alignment=64, narrowing={"int64": "int32"}, dlpack_devices=CUDA, orders_streams=True
    )._replace(uploads="deferred"),
    "tensorflow": Capabilities("tensorflow", "immutable", alignment=64, dlpack_devices=CUDA, uploads="blocking"),
    "mxnet": Capabilities("mxnet", "queued", dlpack_devices=CUDA, max_elements=100),
}


def recipe_for(info, target, to, options):
    source = types.SimpleNamespace(name=info.backend, capabilities=lambda: BACKENDS[info.backend])
    facts = _facts.Facts(_facts.state_of(info, source), info.dtype, _facts.layout_class(info, target.alignment))
    return _rules.plan(facts, target, to, Options(**options))


def plan(source, target, to=GPU, options=None, **facts):
    access = BACKENDS[source].access.replace("flagged", "writable")
    known = {"shape": (4, 4), "dtype": np.dtype("f4"), "address": 4096, "device": GPU, "access": access, "ready": False}
    info = ArrayInfo(source, **(known | facts))
    recipe = recipe_for(info, BACKENDS[target], to, options or {})
    _explanation.check(recipe, info, BACKENDS[target])
    return _explanation.describe_plan(recipe, info, target)


@pytest.mark.parametrize(
    ("made", "route", "copies", "syncs"),
    [
        (lambda: plan("torch", "cupy"), "dlpack", 0, False),
        (lambda: plan("torch", "jax"), "device-copy", 1, False),
        (lambda: plan("torch", "jax", options={"donate": True}), "dlpack", 0, False),
        (lambda: plan("torch", "jax", options={"donate": True}, address=4100), "device-copy", 1, False),
        (lambda: plan("jax", "torch"), "device-copy", 1, False),
        (lambda: plan("jax", "cupy", options={"writable": False}), "dlpack", 0, False),
        (lambda: plan("cupy", "torch", strides=(-16, 4)), "device-copy", 1, False),
        (lambda: plan("jax", "tensorflow"), "dlpack", 0, True),
        (lambda: plan("jax", "tensorflow", ready=True), "dlpack", 0, False),
        (lambda: plan("tensorflow", "jax", ready=None), "dlpack", 0, None),
        (lambda: plan("torch", "tensorflow", ready=True), "device-copy", 1, True),
        (lambda: plan("mxnet", "torch", ready=None), "device-copy", 1, True),
        (lambda: plan("torch", "cupy", OTHER_GPU), "device-copy", 1, False),
        (lambda: plan("torch", "torch", OTHER_GPU), "native", 1, False),
        (lambda: plan("torch", "torch", CPU, ready=True), "download", 1, True),
        (lambda: plan("torch", "torch", CPU, access="autograd"), "native", 1, True),
        (lambda: plan("torch", "numpy", CPU, ready=True), "download", 1, True),
        (lambda: plan("torch", "jax", CPU), "download", 1, True),
        (lambda: plan("torch", "numpy", CPU, {"dtype": np.dtype("f8")}), "download", 1, True),
        (lambda: plan("torch", "numpy", CPU, strides=(32, 8)), "download", 2, True),
        (lambda: plan("jax", "numpy", CPU), "download", 2, True),
        (lambda: plan("jax", "numpy", CPU, {"writable": False}), "download", 1, True),
        (lambda: plan("numpy", "cupy", device=CPU, ready=True), "upload", 1, False),
        (lambda: plan("numpy", "cupy", device=CPU, ready=True, strides=(-16, 4)), "upload", 1, False),
        (lambda: plan("numpy", "jax", device=CPU, ready=True), "upload", 2, False),
        (lambda: plan("numpy", "jax", options={"donate": True}, device=CPU, ready=True), "upload", 1, False),
        (lambda: plan("numpy", "tensorflow", device=CPU, ready=True), "upload", 1, None),
        (lambda: plan("numpy", "torch", Device("mps", 0), device=CPU, ready=True), "upload", 1, None),
        (lambda: plan("jax", "cupy", device=CPU), "upload", 1, True),
        (lambda: plan("torch", "jax", dtype=np.dtype("i8")), "device-copy", 1, True),
        (lambda: plan("tensorflow", "jax", dtype=np.dtype("i8")), "staged", 3, True),
        (lambda: plan("torch", "jax", Device("tpu", 0), device=Device("mps", 0)), "staged", 2, True),
        (lambda: plan("torch", "numpy", CPU, device=Device("xpu", 0)), "download", 1, True),
        (lambda: plan("jax", "torch", device=Device("cuda", 0, 2), obstacle="sharded"), "staged", 3, True),
        (lambda: plan("cupy", "numpy", CPU, managed=True), "download", 1, True),
        (lambda: plan("cupy", "numpy", CPU, {"copy": False}, managed=True), "host-view", 0, True),
        (lambda: plan("cupy", "numpy", CPU, {"copy": False}, managed=True, ready=True), "host-view", 0, False),
    ],
)
def test_routes(made, route, copies, syncs):
    found = made()
    assert (found.route, found.copies, found.syncs) == (route, copies, syncs)
    assert found.shares == (copies == 0) == (not found.reasons)


def test_a_cast_that_the_source_cannot_hold_is_left_to_the_target():
    info = ArrayInfo("jax", (4,), np.dtype("f4"), device=GPU, access="immutable")
    recipe = recipe_for(info, BACKENDS["torch"], GPU, {"dtype": np.dtype("f8")})
    assert recipe.steps == ("hand over", "copy at target")


def test_refusals():
    with pytest.raises(bridge.CopyRequiredError, match="moves from cuda:0 to cpu"):
        plan("torch", "numpy", CPU, {"copy": False})
    with pytest.raises(bridge.CopyRequiredError, match="moves from cuda:0 to cuda:1"):
        plan("torch", "cupy", OTHER_GPU, {"copy": False})
    with pytest.raises(bridge.UnsupportedArrayError, match="at most 100 elements"):
        plan("torch", "mxnet", shape=(101,))
    with pytest.raises(bridge.InvalidArgumentError, match="Fortran"):
        plan("torch", "tensorflow", options={"order": "F"})
