import collections
import dataclasses
import types
from collections.abc import MutableMapping

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import BACKENDS, address, among, assert_same, jax, kind_of, make, needs, read, tf, torch

import tensorbridge as bridge

A, B = np.arange(3, dtype=np.float32), np.ones((2, 2), np.int32)
Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    images: object
    name: str = "batch"
    total: float = dataclasses.field(init=False, default=0.0)

    def __post_init__(self):
        assert isinstance(self.images, np.ndarray | list)


class Registry(MutableMapping):
    def __init__(self, title, **items):
        self.title, self._items = title, items

    def __getitem__(self, key):
        return self._items[key]

    def __setitem__(self, key, value):
        self._items[key] = value

    def __delitem__(self, key):
        del self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class Row(list):
    pass


@pytest.mark.parametrize("target", BACKENDS[1:])
@pytest.mark.parametrize(
    ("build", "reach"),
    [
        (lambda: A, lambda t: t),
        (lambda: [1, (None, {"z": 0, "a": A})], lambda t: t[1][1]["a"]),
        (lambda: Point(A, "y"), lambda t: t.x),
        (lambda: Batch([A]), lambda t: t.images[0]),
        (lambda: collections.OrderedDict(k=A), lambda t: t["k"]),
        (lambda: collections.defaultdict(list, k=A), lambda t: t["k"]),
        (lambda: collections.UserDict(k=A), lambda t: t["k"]),
        (lambda: collections.ChainMap({}, {"k": A}), lambda t: t["k"]),
        (lambda: collections.deque([A], maxlen=2), lambda t: t[0]),
        (lambda: types.MappingProxyType({"k": A}), lambda t: t["k"]),
        (lambda: Registry("title", k=A), lambda t: t["k"]),
        (lambda: Row([A]), lambda t: t[0]),
    ],
)
def test_containers_keep_their_type_and_the_source_is_untouched(target, build, reach):
    tree = build()
    for _ in range(2):
        result = bridge.convert_tree(tree, target)
        assert kind_of(reach(result)) == target and reach(tree) is A
        assert type(result) is type(tree) or tree is A
        assert_same(reach(result), A)
        for attribute in ("title", "name", "maxlen", "default_factory"):
            assert getattr(result, attribute, None) == getattr(tree, attribute, None) or tree is A


LEAVES = st.sampled_from([A, B, None, 1, 2.5, "text", b"bytes", True, object()])
KEYS = st.one_of(st.text("abc", max_size=2), st.integers(0, 3), st.none())
TREES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(KEYS, inner, max_size=3),
        st.dictionaries(KEYS, inner, max_size=3).map(collections.OrderedDict),
        st.builds(Point, inner, inner),
        inner.map(lambda shared: [shared, {"again": shared}]),
    ),
)


@given(TREES)
def test_any_tree(tree):
    copies = {}

    def compare(before, after):
        assert type(before) is type(after)
        if isinstance(before, dict):
            assert list(before) == list(after)
            compare(list(before.values()), list(after.values()))
        elif isinstance(before, list | tuple):
            for pair in zip(before, after, strict=True):
                compare(*pair)
        elif isinstance(before, np.ndarray):
            assert after is not before and after is copies.setdefault(id(before), after)
            assert_same(after, before)
        else:
            assert after is before

    compare(tree, bridge.convert_tree(tree, "numpy", copy=True))


@needs("torch")
@pytest.mark.parametrize("target", [name for name in BACKENDS if name != "torch"])
@pytest.mark.parametrize("copy", [None, True, False])
def test_a_state_dict_keeps_its_ties_and_metadata(target, copy):
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 16))
    model[1].weight = model[0].weight
    for _ in range(2):
        state = model.state_dict()
        converted = bridge.convert_tree(state, target, copy=copy)
        assert converted["0.weight"] is converted["1.weight"] and converted["0.bias"] is not converted["1.bias"]
        back = bridge.convert_tree(converted, "torch")
        assert back["0.weight"] is back["1.weight"] and back._metadata == state._metadata
        assert not model.load_state_dict(back).missing_keys


@needs("torch")
def test_arrays_that_only_look_alike_stay_apart():
    square, wave = torch.arange(4.0).reshape(2, 2), torch.tensor([1j])
    for tree in ([square, square.T, square[:1], square.view(torch.int32)], [wave, wave], [wave, wave.conj()]):
        for _ in range(2):
            for before, after in zip(tree, bridge.convert_tree(tree, "numpy", copy=True), strict=True):
                assert_same(after, read(before))


@needs("torch", "tensorflow")
def test_equal_constants_over_one_buffer_are_not_tied():
    first = tf.constant([0.0, 0.0])
    second = tf.identity(first)
    assert address(first) == address(second)
    for _ in range(2):
        a, b = bridge.convert_tree([first, second], "torch")
        assert a.add_(1).tolist() == [1, 1] and b.tolist() == [0, 0]


@pytest.mark.parametrize("framework", among("jax", "torch"))
def test_registered_nodes(framework):
    class Layer:
        def __init__(self, weight, static):
            self.weight, self.static = weight, static

    if framework == "jax":
        jax.tree_util.register_pytree_node(Layer, lambda n: ([n.weight], n.static), lambda s, c: Layer(*c, s))
    else:
        torch.utils._pytree.register_pytree_node(Layer, lambda n: ([n.weight], n.static), lambda c, s: Layer(*c, s))
    (layer,) = bridge.convert_tree([Layer({"w": A}, "relu")], framework)
    assert (type(layer), kind_of(layer.weight["w"]), layer.static) == (Layer, framework, "relu")


@needs("transformers", "jax")
def test_a_tokenizer_batch_and_a_model_output():
    from transformers import BatchEncoding
    from transformers.modeling_outputs import BaseModelOutput

    batch = BatchEncoding({"input_ids": torch.tensor([[5, 7]])}, n_sequences=1)
    result, output = bridge.convert_tree((batch, BaseModelOutput(last_hidden_state=torch.ones(2))), "jax")
    assert (type(result), result.n_sequences, kind_of(result.input_ids)) == (BatchEncoding, 1, "jax")
    assert kind_of(batch.input_ids) == "torch"
    assert (type(output), kind_of(output.last_hidden_state), kind_of(output[0])) == (BaseModelOutput, "jax", "jax")


def test_an_error_names_the_path():
    tree = {"ok": A, "layers": [A, Point(1, {"deep": Batch(np.ones(4)[::2])})]}
    with pytest.raises(bridge.CopyRequiredError, match=r"at tree\['layers'\]\[1\]\.y\['deep'\]\.images: cannot share"):
        bridge.convert_tree(tree, "numpy", order="C", copy=False)


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: {"k": x}, lambda x: Point(x, 0), lambda x: Batch([x])])
def test_cycles_and_depth(wrap):
    wide = [A] * 100_000
    wide.append(wrap(wide))
    with pytest.raises(bridge.UnsupportedArrayError, match="cycle"):
        bridge.convert_tree([wide], "numpy")
    tree = A
    for depth in range(1, 3001):
        tree = wrap(tree)
        if depth == 100:
            assert type(bridge.convert_tree(tree, "numpy")) is type(tree)
        if depth in (201, 3000):
            with pytest.raises(bridge.UnsupportedArrayError, match="200 levels"):
                bridge.convert_tree(tree, "numpy")


def test_shared_subtrees_do_not_explode():
    tree = [A]
    for _ in range(90):
        tree = [tree, tree]
    result = bridge.convert_tree(tree, "numpy", copy=True)
    for n in range(90):
        result = result[n % 2]
    assert result[0] is not A and result[0].tolist() == A.tolist()


@pytest.mark.once
def test_100_000_leaves():
    block = np.arange(100_000)
    tree = {n: [block[n : n + 1]] for n in range(len(block))}
    bridge.convert_tree(tree[0], "numpy", copy=True)
    assert np.array_equal(
        np.concatenate([leaf for (leaf,) in bridge.convert_tree(tree, "numpy", copy=True).values()]), block
    )


@pytest.mark.parametrize("target", BACKENDS)
def test_mixed_sources_and_an_example_as_the_target(target):
    tree = [*(make(name, A) for name in BACKENDS), np.float32(1), memoryview(A)]
    for _ in range(2):
        assert {kind_of(leaf) for leaf in bridge.convert_tree(tree, make(target, B))} == {target}


def test_containers_of_known_types_are_walked_as_they_were_at_first():
    Pair = collections.namedtuple("Pair", "a b")
    Record = dataclasses.make_dataclass("Record", ["pair", "rest"])
    Settings = dataclasses.make_dataclass("Settings", ["width"])
    settings, shared = Settings(3), Pair(np.ones(1), "text")
    for _ in range(3):
        tree = Record(Pair(np.zeros(2), [np.ones(3)]), collections.OrderedDict(z=settings, a=np.arange(2.0)))
        result = bridge.convert_tree(tree, "numpy", dtype="int8")
        assert (type(result), type(result.pair), list(result.rest)) == (Record, Pair, ["z", "a"])
        assert result.rest["z"] is settings and result.pair.b[0].tolist() == [1, 1, 1]
        assert {x.dtype.name for x in (result.pair.a, result.pair.b[0], result.rest["a"])} == {"int8"}
        tree.pair.b[0] = np.ones(3)[::-1]
        with pytest.raises(bridge.CopyRequiredError, match=r"tree\.pair\.b\[0\]"):
            bridge.convert_tree(tree, "numpy", order="C", copy=False)
        twice = bridge.convert_tree([shared, shared], "numpy", copy=True)
        assert twice[0] is twice[1] is not shared
        tree.rest = tree
        with pytest.raises(bridge.UnsupportedArrayError, match="cycle"):
            bridge.convert_tree(tree, "numpy")
