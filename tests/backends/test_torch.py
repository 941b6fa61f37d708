"""What torch has and other frameworks lack: packed dtypes, and modes that trace."""

import json

import numpy as np
import pytest
from oracle import needs, run_python, torch

import tensorbridge as bridge

pytestmark = needs("torch")

EVERY_DTYPE = """
    import json, torch, tensorbridge as bridge

    def outcome(call, x):
        try:
            y = bridge.to_numpy(call(x), order="C")
        except bridge.BridgeError as error:
            return type(error).__name__
        return [str(y.dtype), y.tobytes().hex()]

    calls = [
        bridge.to_numpy,
        lambda x: bridge.to_numpy(x, copy=True),
        lambda x: bridge.to_numpy(x, dtype="int16"),
        lambda x: bridge.to_numpy([x, x]),
        lambda x: bridge.convert_tree([x], "numpy")[0],
        lambda x: bridge.fetch(x).result(),
    ]
    found = {}
    for dtype in {each for each in vars(torch).values() if isinstance(each, torch.dtype)}:
        if not str(dtype).startswith("torch.q"):  # these need a quantizer, which a view lacks
            for kind in (torch.Tensor, type("Image", (torch.Tensor,), {})):
                x = torch.ones(32, dtype=torch.uint8).view(dtype).as_subclass(kind)
                found[f"{dtype} {kind.__name__}"] = [outcome(call, x) for call in calls for _ in range(2)]
    print(json.dumps(found))
"""


def test_every_dtype_is_read_alike_with_the_accelerator_and_without():
    fast, pure = (json.loads(run_python(EVERY_DTYPE, TENSORBRIDGE_PURE=flag).stdout) for flag in "01")
    assert fast == pure
    assert set(fast["torch.uint4 Tensor"]) == {"UnsupportedDtypeError"}
    assert fast["torch.uint8 Tensor"][0] == ["uint8", "01" * 32]


def read_only(values):
    values.flags.writeable = False
    return values


TABLES = {
    "shared": lambda table: bridge.to_torch(table),
    "copied": lambda table: bridge.to_torch(table[::-1].copy()[::-1]),
    "read-only": lambda table: bridge.to_torch(read_only(table.copy()), writable=False),
    "a list": lambda table: bridge.to_torch(table.tolist(), literals="native"),
    "in a tree": lambda table: bridge.convert_tree({"table": table}, "torch")["table"],
}


@pytest.mark.parametrize("how", TABLES)
def test_a_result_is_a_constant_to_a_fake_mode(how):
    from torch._subclasses import FakeTensorMode

    table = np.arange(3, dtype=np.float32)
    TABLES[how](table)
    with FakeTensorMode():
        ours, theirs = torch.ones(3) + TABLES[how](table), torch.ones(3) + torch.from_numpy(table)
    assert (type(ours), ours.shape, ours.dtype) == (type(theirs), theirs.shape, theirs.dtype)


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
@pytest.mark.parametrize("how", TABLES)
def test_a_result_is_a_constant_to_make_fx(how, mode):
    from torch.fx.experimental.proxy_tensor import make_fx

    table = np.arange(3, dtype=np.float32)
    graph = make_fx(lambda x: x + TABLES[how](table), tracing_mode=mode)(torch.zeros(3))
    assert graph(torch.ones(3)).tolist() == [1, 2, 3]


def write_into_new(x):
    out = torch.zeros_like(x)
    bridge.copy_into(out, x)
    return out


WITHIN_TORCH = {
    "a list": lambda x: bridge.to_torch([x, x])[0],
    "a cast": lambda x: bridge.to_torch(x, dtype="float64"),
    "a tree": lambda x: bridge.convert_tree([x], "torch", copy=True)[0],
    "copy_into": write_into_new,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", ["make_fx", "before dispatch", "jit"])
@pytest.mark.parametrize("how", WITHIN_TORCH)
def test_a_trace_follows_a_conversion_within_torch(how, tracer):
    from torch.fx.experimental.proxy_tensor import make_fx

    function, sample = WITHIN_TORCH[how], torch.ones(2)
    function(sample)
    if tracer == "jit":
        graph = torch.jit.trace(function, sample)
    else:
        graph = make_fx(function, pre_dispatch=tracer == "before dispatch")(sample)
    assert graph(torch.tensor([7.0, 8.0])).tolist() == [7, 8]
