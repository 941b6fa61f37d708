"""Run by every process in step. Results are judged by their global values, as each framework itself sees them."""

import contextlib
import datetime
import itertools
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.distributed as dist
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from world import COUNT, DEVICES, DEVICES_BY_RANK, RANK, alone

import tensorbridge as bridge

pytestmark = pytest.mark.filterwarnings("ignore::tensorbridge.HostSyncWarning")
VALUES = np.arange(128, dtype=np.float32).reshape(8, 16)
ROWS = 8 // COUNT
LINE = init_device_mesh("cpu", (COUNT,))
SQUARE = init_device_mesh("cpu", (2, COUNT // 2), mesh_dim_names=("data", "model"))
LIKE_TORCH = np.array(DEVICES_BY_RANK).reshape(-1)
JAX_LINE, JAX_SQUARE = Mesh(LIKE_TORCH, ("x",)), Mesh(LIKE_TORCH.reshape(2, 2), ("x", "y"))
BY_ROWS, BY_COLUMNS, REPLICATED = (NamedSharding(JAX_LINE, spec) for spec in (P("x"), P(None, "x"), P()))
SHARDINGS = [
    BY_ROWS,
    BY_COLUMNS,
    REPLICATED,
    NamedSharding(Mesh(np.array(jax.devices()), ("x",)), P("x")),
    *(NamedSharding(JAX_SQUARE, spec) for spec in (P("x", "y"), P("y"), P(("y", "x")), P(None, "x"))),
]
LAYOUTS = [
    *((LINE, [placement]) for placement in (Shard(0), Shard(1), Replicate())),
    *((SQUARE, list(each)) for each in itertools.product((Shard(0), Shard(1), Replicate()), repeat=2)),
]
each_sharding = pytest.mark.parametrize("sharding", SHARDINGS, ids=lambda each: str(each.spec))
each_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=lambda each: str(each[1]))


def in_jax(sharding, values=VALUES):
    return jax.make_array_from_callback(values.shape, sharding, lambda index: values[index].copy()).block_until_ready()


def in_torch(mesh, placements, values=VALUES):
    return distribute_tensor(torch.tensor(values), mesh, placements)


def global_values(x):
    return x.detach().full_tensor().numpy() if isinstance(x, DTensor) else process_allgather(x, tiled=True)


def assert_global(x, expected=VALUES):
    np.testing.assert_array_equal(global_values(x), expected, strict=True)
    if not isinstance(x, DTensor):  # gathering reads only one of the replicas
        assert all(np.array_equal(shard.data, expected[shard.index]) for shard in x.addressable_shards)


def my_part(sharding):
    """The rows and columns that any of this process's devices has."""
    indices = sharding.addressable_devices_indices_map(VALUES.shape).values()
    chosen = [sorted({n for index in indices for n in range(VALUES.shape[axis])[index[axis]]}) for axis in (0, 1)]
    return VALUES[np.ix_(*chosen)]


def test_a_call_that_communicates_fails_alone():
    group, late = dist.new_group(), []

    def communicate():
        late.append(dist.all_reduce(torch.ones(1), group=group, async_op=True))
        if RANK == 0:
            late[0].wait(datetime.timedelta(seconds=0.5))

    with pytest.raises(RuntimeError, match="imed out") if RANK == 0 else contextlib.nullcontext():
        alone(communicate)


@each_sharding
@pytest.mark.parametrize("source", [np.array, torch.tensor, jnp.array, np.ndarray.tolist, memoryview])
def test_the_whole_and_a_part_go_to_a_sharding(sharding, source):
    options = {"device": sharding, "dtype": "float32"}
    for part, values in (("whole", VALUES), ("local", my_part(sharding))):
        x = source(np.ascontiguousarray(values))
        result = alone(bridge.to_jax, x, part=part, **options)
        assert result.sharding == sharding
        assert_global(result)
        plan = alone(bridge.explain, x, "jax", part=part, **options)
        assert plan.nbytes == sum(shard.data.nbytes for shard in result.addressable_shards)


@each_layout
@pytest.mark.parametrize("shape", [(8, 16), (5, 3), (1, 2)])
def test_the_whole_and_a_part_go_to_a_dtensor(layout, shape):
    values = VALUES[: shape[0], : shape[1]].copy()
    example, expected = in_torch(*layout, values * 0), in_torch(*layout, values).to_local()
    for part, x in (("whole", values), ("whole", bridge.wait(jnp.array(values))), ("local", expected.numpy())):
        result = alone(bridge.convert, x, example, part=part)
        assert result.placements == example.placements and torch.equal(result.to_local(), expected)
        assert_global(result, values)


@each_sharding
@pytest.mark.parametrize("to", ["numpy", "torch", "jax"])
def test_the_local_part_of_a_jax_array(sharding, to):
    x = in_jax(sharding)
    part = alone(bridge.convert, x, to, part="local")
    assert bridge.backend_of(part) == to and np.array_equal(np.asarray(part), my_part(sharding))
    assert bridge.describe(x).local_shape == part.shape and bridge.describe(x).shape == VALUES.shape
    assert bridge.describe(x).device == "4 cpu devices across processes"


@each_layout
def test_the_local_part_of_a_dtensor(layout):
    x = in_torch(*layout)
    part = alone(bridge.to_numpy, x, part="local", copy=False)
    assert np.shares_memory(part, x.to_local().numpy()) and np.array_equal(part, x.to_local())
    assert bridge.shares_memory(x, part) and type(bridge.to_torch(x, part="local")) is torch.Tensor
    described = bridge.describe(x)
    assert (described.shape, described.local_shape, described.dtype) == (VALUES.shape, part.shape, np.float32)
    assert described.device == f"{COUNT} cpu devices across processes"


def test_replicated_arrays_simply_convert_and_fetch():
    for x in (in_jax(REPLICATED), in_torch(LINE, [Replicate()])):
        assert np.array_equal(alone(bridge.to_numpy, x), VALUES)
        assert np.array_equal(alone(lambda: bridge.fetch(x).result()), VALUES)  # noqa: B023
        plain = alone(lambda: bridge.fetch(x, to="torch").result())  # noqa: B023
        assert type(plain) is torch.Tensor and np.array_equal(plain, VALUES)
        assert alone(bridge.explain, x, "numpy").shares


def test_an_unfinished_loss_is_fetched():
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 300_000, lambda n, y: jnp.abs(y), x).sum(), out_shardings=REPLICATED)
    x = in_jax(BY_ROWS)
    slow(x).block_until_ready()
    futures = bridge.fetch(slow(x), scalars=True), bridge.fetch({"rows": x + slow(x) * 0}, part="local")
    assert futures[0].result() == VALUES.sum() and np.array_equal(futures[1].result()["rows"], my_part(BY_ROWS))


def test_what_is_not_held_here_is_refused():
    for x in (in_jax(BY_ROWS), in_torch(LINE, [Shard(0)])):
        for call in (bridge.to_numpy, bridge.fetch, lambda x: bridge.explain(x, "numpy", part="whole")):
            with pytest.raises(bridge.UnsupportedArrayError, match=r'part="local".*gather'):
                alone(call, x)
    with pytest.raises(bridge.UnsupportedArrayError, match="redistribute"):
        alone(bridge.to_jax, in_torch(LINE, [Shard(0)]), device=BY_COLUMNS)
    with pytest.raises(bridge.UnsupportedArrayError, match="out_shardings"):
        alone(bridge.convert, in_jax(BY_COLUMNS), in_torch(LINE, [Shard(0)]))
    with pytest.raises(bridge.UnsupportedArrayError, match="number the processes differently"):
        alone(bridge.to_jax, in_torch(LINE, [Shard(0)]), device=SHARDINGS[3])  # in JAX's own order
    descending = DeviceMesh("cpu", list(range(COUNT))[::-1])
    with pytest.raises(bridge.UnsupportedArrayError, match="descend"):
        alone(bridge.convert, VALUES, in_torch(descending, [Shard(0)]), part="whole")


@each_layout
def test_shard_by_shard_is_exact_or_refused(layout):
    """It must succeed just where the positions that are wanted are among those held, which the values tell."""
    tensor = in_torch(*layout)
    in_rank = set(tensor.to_local().flatten().tolist())
    for sharding in SHARDINGS:
        array = in_jax(sharding)
        in_process = {value for shard in array.addressable_shards for value in np.asarray(shard.data).flat}
        directions = (tensor, array, in_process <= in_rank), (array, tensor, in_rank <= in_process)
        for source, example, is_possible in directions:
            if not is_possible:
                with pytest.raises(bridge.UnsupportedArrayError, match="Reshard"):
                    alone(bridge.convert, source, example)
            elif example is tensor:
                assert torch.equal(alone(bridge.convert, source, example).to_local(), tensor.to_local())
            else:
                shards = alone(bridge.convert, source, example).addressable_shards
                assert all(np.array_equal(shard.data, VALUES[shard.index]) for shard in shards)


def test_shards_are_shared_where_the_rules_allow():
    x = in_torch(LINE, [Shard(0)])
    copied, shared = (alone(bridge.to_jax, x, device=BY_ROWS, donate=donate) for donate in (False, True))
    assert_global(copied)
    assert_global(shared)
    assert bridge.shares_memory(x, shared) and not bridge.shares_memory(x, copied)
    assert bridge.explain(x, shared, donate=True).shares == (DEVICES == 1)  # a second CPU device gets a copy
    assert "must never change" in str(bridge.explain(x, shared))
    back = alone(bridge.convert, copied, x, writable=False)
    assert_global(back)
    assert bridge.shares_memory(back, copied) == (DEVICES == 1)
    assert not bridge.shares_memory(bridge.convert(copied, x), copied)
    with torch.no_grad():
        assert not bridge.to_numpy(torch.nn.Parameter(x), part="local").flags.writeable


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("width", [8, 6])
def test_the_weights_of_fsdp(parallel, width):
    def build():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Linear(width, 3))

    expected, model = build().state_dict(), build()
    if parallel:
        parallelize_module(model, SQUARE["model"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    fully_shard(model, mesh=SQUARE["data"] if parallel else LINE)
    weights = model.state_dict()
    torch.testing.assert_close(bridge.gather(weights, "torch"), expected, rtol=0, atol=0)
    doubled = alone(bridge.convert_tree, {name: 2 * x.numpy() for name, x in expected.items()}, weights, part="whole")
    for name, x in doubled.items():
        assert torch.equal(x.to_local(), 2 * weights[name].to_local())
    sharding = NamedSharding(JAX_SQUARE, P(("y", "x"))) if parallel and COUNT == 4 else BY_ROWS
    if width == 8:
        assert_global(alone(bridge.to_jax, weights["0.weight"], device=sharding), expected["0.weight"].numpy())
    else:
        with pytest.raises(bridge.InvalidArgumentError, match="does not divide"):
            alone(bridge.to_jax, weights["0.weight"], device=sharding, part="whole")
    model.load_state_dict(doubled)


def test_within_a_framework_the_layout_stays():
    for x in (in_jax(BY_ROWS), in_jax(REPLICATED), in_torch(LINE, [Shard(1)]), in_torch(LINE, [Shard(0)], VALUES[:5])):
        name, values = bridge.backend_of(x), global_values(x)
        assert bridge.convert(x, name) is x and bridge.convert(x, x) is x and bridge.convert(x, name, device="cpu") is x
        cast, copy = alone(bridge.convert, x, name, dtype="int32"), alone(bridge.convert, x, x, copy=True)
        assert_global(cast, values.astype("int32"))
        assert_global(copy, values)
        assert not bridge.shares_memory(copy, x)
    weight = torch.nn.Parameter(in_torch(LINE, [Shard(0)]))
    (bridge.to_torch(weight, dtype="float64") ** 2).sum().backward()
    assert_global(weight.grad, 2 * VALUES)
    with pytest.raises(bridge.GradientError, match="its own piece"):
        bridge.convert(torch.ones(8, 16, requires_grad=True), weight, part="whole")


def test_without_part_it_is_the_whole_with_a_warning():
    values = np.where(VALUES == 5, np.nan, VALUES)
    for example in (in_jax(BY_ROWS), in_torch(LINE, [Shard(0)])):
        with pytest.warns(RuntimeWarning, match=r'part="whole".*part="local"'):
            result = alone(bridge.convert, values, example)
        np.testing.assert_array_equal(global_values(result), values)


def test_the_guarantees_hold_for_the_pieces():
    buffer = bridge.empty((ROWS, 16))
    buffer[...] = VALUES[RANK * ROWS :][:ROWS]
    result = bridge.to_jax(buffer, device=BY_ROWS, part="local")
    buffer[...] = 0
    assert_global(result)
    with pytest.raises(bridge.LossyConversionError, match="does not fit"):
        bridge.to_jax(np.full((ROWS, 2), 2**40), device=BY_ROWS, part="local")
    with pytest.raises(bridge.UnsupportedArrayError, match="mask"):
        bridge.to_jax(np.ma.masked_less(VALUES, 1), device=BY_ROWS, part="whole")
    for values, part in ((VALUES[:6], "whole"), *[(VALUES[:3], "local")] * (DEVICES - 1)):
        with pytest.raises(bridge.InvalidArgumentError, match="does not divide"):
            bridge.to_jax(values, device=BY_ROWS, part=part)
    with pytest.raises(bridge.InvalidArgumentError, match="too few axes"):
        bridge.to_jax(np.float32(RANK), device=BY_ROWS, part="local")
    with pytest.raises(bridge.InvalidArgumentError, match="split unevenly"):
        bridge.convert(VALUES[:4], in_torch(LINE, [Shard(0)], VALUES[:5]), part="local")
    assert bridge.to_jax(np.float32(3), device=BY_ROWS, part="whole").is_fully_replicated
    text = np.array(["a"] * 8)
    assert bridge.to_jax(text, device=BY_ROWS, part="whole", unsupported="keep") is text


def test_a_checkpoint_is_read_only_where_it_is_wanted(tmp_path):
    """The other processes' rows hold what could not be converted."""
    stored = np.lib.format.open_memmap(tmp_path / "weights.npy", "w+", np.int64, (8, 16))
    stored[...] = 2**40
    stored[RANK * ROWS :][:ROWS] = VALUES[RANK * ROWS :][:ROWS]
    checkpoint = {"w": np.load(tmp_path / "weights.npy", mmap_mode="r"), "b": VALUES}
    model = alone(bridge.convert_tree, checkpoint, {"w": in_jax(BY_ROWS), "b": in_jax(BY_COLUMNS)}, part="whole")
    assert_global(model["w"], VALUES.astype("int32"))
    assert_global(model["b"])
    parts = alone(bridge.convert_tree, {"b": my_part(BY_COLUMNS)}, {"b": model["b"]}, part="local")
    assert_global(parts["b"])


@pytest.mark.parametrize("target", ["jax", "torch"])
def test_prefetch_beside_a_step_that_communicates(target):
    def loader():
        buffer = bridge.empty((ROWS, 16))
        for n in range(30):
            buffer[...] = VALUES[RANK * ROWS :][:ROWS] + n
            yield {"x": buffer}

    weight = in_jax(BY_ROWS, -VALUES) if target == "jax" else in_torch(LINE, [Shard(0)], -VALUES)
    steps = 0
    for n, batch in enumerate(bridge.prefetch(loader(), weight, part="local", depth=4)):
        assert_global(weight, -VALUES)
        assert_global(batch["x"], VALUES + n)
        steps += 1
    assert steps == 30 and len(alone(lambda: list(bridge.prefetch(loader(), weight, part="local")))) == 30


def pending_sums():
    mesh = Mesh(LIKE_TORCH, ("x",), axis_types=(AxisType.Explicit,))
    terms = [jax.device_put(VALUES / 4, device) for device in jax.local_devices()]
    return (
        DTensor.from_local(torch.tensor(VALUES / COUNT), LINE, [Partial()]),
        jax.make_array_from_single_device_arrays(VALUES.shape, NamedSharding(mesh, P(unreduced={"x"})), terms),
    )


def test_a_pending_sum_is_only_gathered():
    for x in pending_sums():
        for options in ({}, {"part": "local"}):
            with pytest.raises(bridge.UnsupportedArrayError, match="gather"):
                alone(bridge.to_numpy, x, **options)
        with pytest.raises(bridge.UnsupportedArrayError, match="gather"):
            alone(bridge.convert, x, bridge.backend_of(x), dtype="int32")
        assert np.array_equal(bridge.gather(x), VALUES)


def test_gather_whatever_the_order_of_keys():
    tree = {f"jax {n}": in_jax(sharding, VALUES + n) for n, sharding in enumerate(SHARDINGS)}
    tree |= {f"torch {n}": in_torch(*layout, VALUES[:5, :3] + n) for n, layout in enumerate(LAYOUTS)}
    tree = dict(list(tree.items())[:: -1 if RANK % 2 else 1]) | {"own": torch.tensor(RANK), "text": "kept"}
    for _ in range(2):
        result = bridge.gather(tree)
        assert list(result) == list(tree) and result.pop("own") == RANK and result.pop("text") == "kept"
        for name, x in result.items():
            expected = (VALUES if name.startswith("jax") else VALUES[:5, :3]) + int(name.split()[1])
            assert np.array_equal(x, expected) and x.flags.writeable and not bridge.shares_memory(x, tree[name])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_under_another_mesh(kind):
    mesh, backwards = (Mesh(devices, ("x",), axis_types=(kind,)) for devices in (LIKE_TORCH, LIKE_TORCH[::-1]))
    sharding = NamedSharding(mesh, P("x"))
    x, expected = in_jax(sharding), my_part(sharding).astype("int8")
    with jax.set_mesh(backwards):
        part = alone(bridge.to_jax, x, part="local", dtype="int8")
        again = alone(bridge.to_jax, part, device=sharding, part="local", dtype="float32")
        whole = bridge.gather(again)
    assert np.array_equal(part, expected) and part.dtype == expected.dtype
    assert again.sharding == sharding and np.array_equal(whole, VALUES)


def test_root_counts_as_the_arrays_framework_does():
    for x, keeps in ((in_torch(LINE, [Shard(0)]), RANK == 0), (in_jax(BY_ROWS), jax.process_index() == 0)):
        result = bridge.gather([x], "torch", root=0)
        assert np.array_equal(result[0], VALUES) if keeps else result is None
        with pytest.raises(bridge.InvalidArgumentError, match=f"0 to {COUNT - 1}"):
            alone(bridge.gather, x, root=COUNT)


def test_a_refusal_on_one_process_leaves_none_waiting():
    tree = {"a": in_torch(LINE, [Shard(0)], np.full(8, 2**40)), "b": in_torch(LINE, [Shard(0)])}
    if RANK == 0:
        with pytest.raises(bridge.LossyConversionError, match=r"tree\['a'\]"):
            bridge.gather(tree, "jax", root=0)
    else:
        assert bridge.gather(tree, "jax", root=0) is None
    assert_global(tree["b"])


def test_one_gathered_leaf_lives_at_a_time(monkeypatch):
    full_tensor, gathered, alive = DTensor.full_tensor, [], []

    def noting(x):
        alive.append(sum(each() is not None for each in gathered))
        gathered.append(weakref.ref(whole := full_tensor(x)))
        return whole

    monkeypatch.setattr(DTensor, "full_tensor", noting)
    results = bridge.gather([in_torch(LINE, [Shard(0)]) for _ in range(3)])
    assert alive == [0, 0, 0] and all(np.array_equal(x, VALUES) for x in results)


def test_gather_with_parameters_as_keys():
    """Their text shows this rank's values, which here sort the other way on the next."""
    keys = [DTensor.from_local(torch.tensor([float(n if RANK % 2 else 3 - n)]), LINE, [Shard(0)]) for n in range(4)]
    state = {key: {"mean": in_torch(LINE, [Shard(0)], VALUES + n)} for n, key in enumerate(keys)}
    for n, each in enumerate(bridge.gather(state).values()):
        assert np.array_equal(each["mean"], VALUES + n)


def test_gather_of_an_array_that_a_process_does_not_hold():
    on_first = NamedSharding(Mesh(np.array(DEVICES_BY_RANK[0]), ("x",)), P())
    pieces = [jax.device_put(VALUES, device) for device in on_first.addressable_devices]
    some = jax.make_array_from_single_device_arrays(VALUES.shape, on_first, pieces, dtype=VALUES.dtype)
    with pytest.raises(bridge.UnsupportedArrayError, match="no device") if RANK else contextlib.nullcontext():
        assert np.array_equal(bridge.gather({"a": some, "b": in_jax(BY_ROWS)})["b"], VALUES)
    assert_global(in_jax(BY_ROWS))


def test_accepts_takes_whole_arrays():
    double = bridge.accepts("numpy")(lambda x: 2 * x)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert_global(alone(double, in_torch(LINE, [Replicate()])), 2 * VALUES)
        weight = in_torch(LINE, [Replicate()]).requires_grad_()
        bridge.accepts("jax", grad=True)(jnp.square)(weight).sum().backward()
        assert_global(weight.grad, 2 * VALUES)
    assert bridge.fetch(jax.jit(lambda x: double(x.sum()))(in_jax(BY_ROWS))).result() == 2 * VALUES.sum()
    with pytest.raises(bridge.InvalidArgumentError, match="Leave out part="):
        bridge.accepts("numpy", part="local")(np.negative)


def test_a_list_of_dtensors_is_not_stacked():
    items = [in_torch(LINE, [Shard(0)]), in_torch(LINE, [Shard(1)])]
    for call in (bridge.convert, bridge.explain):
        with pytest.raises(bridge.UnsupportedArrayError, match="may communicate"):
            alone(call, items, "torch")


def test_a_piece_does_not_keep_the_whole_alive():
    whole, example = torch.tensor(VALUES), in_torch(LINE, [Shard(0)])
    piece = bridge.convert(whole, example, part="whole").to_local()
    assert piece.untyped_storage().nbytes() < VALUES.nbytes and not bridge.shares_memory(piece, whole)
    assert bridge.shares_memory(bridge.convert(whole, example, part="whole", copy=False), whole)


def test_a_random_key_is_restored():
    example = jax.jit(jax.random.key, out_shardings=REPLICATED)(0)
    key = alone(bridge.convert_tree, {"key": jax.random.key(7)}, {"key": example}, part="whole")["key"]
    assert key.sharding == example.sharding and bridge.describe(key).local_shape == ()
    assert_global(jax.random.key_data(key), np.uint32([0, 7]))
    assert bridge.gather(key, "jax") == jax.random.key(7)
    keys = jax.random.split(jax.random.key(7), 8)
    split = alone(bridge.to_jax, keys, device=BY_ROWS, part="whole")
    assert_global(jax.random.key_data(split), np.asarray(jax.random.key_data(keys)))
    assert all(bridge.gather(split, "jax") == keys)


def test_a_target_that_would_be_silently_local_is_refused():
    for example in (in_jax(BY_ROWS), in_torch(LINE, [Shard(0)])):
        with pytest.raises(bridge.InvalidArgumentError, match="Leave out device="):
            bridge.convert(my_part(BY_ROWS), example, part="local", device="cpu")
    elsewhere = DEVICES_BY_RANK[(RANK + 1) % COUNT][0]
    for device in (elsewhere, jax.sharding.SingleDeviceSharding(elsewhere)):
        with pytest.raises(bridge.DeviceError, match="another process"):
            bridge.to_jax(VALUES, device=device)


def test_the_local_part_is_written_reordered_and_deferred():
    x, seen = in_torch(LINE, [Shard(0)], 0 * VALUES), []
    with pytest.raises(bridge.BridgeError, match='part="local"'):
        bridge.copy_into(x, VALUES)
    bridge.copy_into(bridge.to_torch(x, part="local"), my_part(BY_ROWS))
    assert_global(x)
    assert alone(bridge.to_torch, x.t(), order="C").to_local().is_contiguous()
    with bridge.deferred(seen.append, part="local") as log:
        log(x)
    assert np.array_equal(seen[0], my_part(BY_ROWS))
