"""Real libraries' batches go through our calls, and are then used as those libraries use them."""

import runpy

import attrs
import jax.numpy as jnp
import numpy as np
import pydantic
import pydantic.v1
import pytest
import tensordict
import tokenizers
import torch
import torch_geometric
import transformers
from oracle import ROOT
from torch_geometric.data import Batch, Data, HeteroData
from torchvision import tv_tensors
from torchvision.transforms import v2

import tensorbridge as bridge

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

WITHIN_TORCH = {
    "copy": lambda batch: bridge.convert_tree(batch, "torch", copy=True),
    "order": lambda batch: bridge.convert_tree(batch, "torch", copy=True, order="F"),
    "cast": lambda batch: bridge.convert_tree(batch, "torch", copy=True, dtype={"real floating": "float32"}),
    "prefetch": lambda batch: next(iter(bridge.prefetch([batch], "torch"))),
}
TO_NUMPY = {
    "convert_tree": lambda batch: bridge.convert_tree(batch, "numpy", copy=True),
    "prefetch": lambda batch: next(iter(bridge.prefetch([batch], "numpy"))),
    "fetch": lambda batch: bridge.fetch(batch).result(),
}
within_torch = pytest.mark.parametrize("call", WITHIN_TORCH.values(), ids=WITHIN_TORCH)
to_numpy = pytest.mark.parametrize("call", TO_NUMPY.values(), ids=TO_NUMPY)


def detection():
    boxes = tv_tensors.BoundingBoxes([[0.0, 1, 5, 4], [1, 1, 2, 2]], format="XYXY", canvas_size=(8, 8))
    return {"image": tv_tensors.Image(torch.arange(192.0).reshape(3, 8, 8)), "boxes": boxes}


@within_torch
def test_boxes_flip_with_their_image(call):
    flip = v2.RandomHorizontalFlip(1)
    ours, theirs = flip(call(detection())), flip(detection())
    assert theirs["boxes"].tolist() != detection()["boxes"].tolist()
    assert [(type(x), x.tolist()) for x in ours.values()] == [(type(x), x.tolist()) for x in theirs.values()]


@to_numpy
def test_boxes_leave_torch_as_their_values(call):
    assert {name: x.tolist() for name, x in call(detection()).items()} == {
        n: x.tolist() for n, x in detection().items()
    }


def graphs():
    edges = torch.tensor([[0, 1, 2], [1, 2, 0]])
    return Batch.from_data_list(
        [Data(x=torch.arange(6.0).reshape(3, 2) + n, edge_index=edges, name="g") for n in (0, 1)]
    )


@within_torch
def test_a_graph_batch_is_convolved_and_taken_apart(call):
    layer, source = torch_geometric.nn.GCNConv(2, 2), graphs()
    batch = call(source)
    source.x.zero_()
    assert torch.allclose(layer(batch.x, batch.edge_index), layer(graphs().x, graphs().edge_index))
    assert [(each.x.tolist(), each.name) for each in batch.to_data_list()] == [
        (each.x.tolist(), each.name) for each in graphs().to_data_list()
    ]


@to_numpy
def test_a_graph_batch_leaves_torch(call):
    source = graphs()
    batch = call(source)
    assert (type(batch), type(batch["x"]), type(source.x)) == (dict, np.ndarray, torch.Tensor)
    assert (batch["ptr"].tolist(), batch["name"]) == ([0, 3, 6], ["g", "g"])
    assert torch.equal(Data.from_dict(bridge.convert_tree(batch, "torch")).edge_index, source.edge_index)


@pytest.mark.parametrize(
    "call", [*TO_NUMPY.values(), lambda batch: bridge.convert_tree(batch, "jax")], ids=[*TO_NUMPY, "jax"]
)
def test_graph_indices_leave_torch_as_their_values(call):
    edges = torch_geometric.EdgeIndex([[0, 1], [1, 0]], sort_order="row")
    for x in (edges, torch_geometric.Index([0, 1])):
        assert call({"x": x})["x"].tolist() == x.tolist() == bridge.to_numpy(x).tolist()
    with pytest.raises(bridge.UnsupportedArrayError):  # it would still claim to be sorted
        bridge.copy_into(edges, [[1, 0], [0, 1]])


@within_torch
def test_a_heterogeneous_graph_keeps_its_edge_index(call):
    source = HeteroData()
    source["paper"].x = torch.ones(3, 2)
    source["paper", "cites", "paper"].edge_index = torch_geometric.EdgeIndex(
        [[0, 1], [1, 2]], sparse_size=(3, 3), sort_order="row"
    )
    graph = call(source)
    source["paper"].x.zero_()
    edges = graph["cites"].edge_index
    assert graph.validate() and graph["paper"].x.all() and edges is not source["cites"].edge_index
    assert (type(edges), edges.sort_order, edges.sparse_size()) == (torch_geometric.EdgeIndex, "row", (3, 3))


@tensordict.tensorclass
class Step:
    reward: torch.Tensor
    task: str


def rollouts():
    first = tensordict.TensorDict({"seen": torch.arange(6.0).reshape(2, 3), "next": {"done": torch.ones(2, 1)}}, [2])
    return [first, tensordict.lazy_stack([first, first + 1]), Step(torch.ones(2), "walk", batch_size=[2])]


@within_torch
def test_tensordicts_are_indexed_and_stacked(call):
    for ours, theirs in zip(map(call, rollouts()), rollouts(), strict=True):
        assert type(ours) is type(theirs) and ours.batch_size == theirs.batch_size
        assert (torch.stack([ours[1], ours[0]]) == torch.stack([theirs[1], theirs[0]])).all()


@pytest.mark.parametrize(
    "call", [*TO_NUMPY.values(), lambda batch: bridge.convert_tree(batch, "jax")], ids=[*TO_NUMPY, "jax"]
)
def test_tensordicts_leave_torch_as_dicts(call):
    plain, stacked, step = map(call, rollouts())
    assert {type(each) for each in (plain, plain["next"], stacked, stacked["next"], step)} == {dict}
    assert stacked["seen"].tolist() == rollouts()[1]["seen"].tolist() and not torch.is_tensor(stacked["seen"])
    assert (step["reward"].tolist(), step["task"]) == ([1, 1], "walk")


def test_a_tensordict_is_a_replay_buffer():
    buffer = rollouts()[0]
    bridge.copy_into(buffer, {"next": {"done": [0]}, "seen": jnp.array([7, 8, 9])}, index=1, sync="allow")
    assert (buffer[1]["seen"].tolist(), buffer["next", "done"].tolist()) == ([7, 8, 9], [[1], [0]])


def lazy(dim, start=0):
    members = [{"a": torch.arange(3.0) + start + 10 * n, "next": {"b": torch.ones(3, 2) * start}} for n in range(3)]
    return tensordict.lazy_stack([tensordict.TensorDict(each, [3]) for each in members], dim)


STACKS = {
    "rows": lambda start: lazy(0, start),
    "columns": lambda start: lazy(1, start),
    "plain": lambda start: lazy(1, start).contiguous(),
    "picked": lambda start: lazy(0, start).contiguous()._get_sub_tensordict(torch.tensor([2, 0, 1])),
}


@pytest.mark.parametrize("index", [None, 1, slice(1, None), (slice(None), 2), [2, 0]], ids=str)
@pytest.mark.parametrize("kind", STACKS)
def test_a_lazy_tensordict_is_written_as_its_contiguous_form_is(kind, index):
    where = slice(None) if index is None else index
    for make_source in STACKS.values():
        whole = make_source(100)
        part = whole if index is None else whole.to_tensordict()[where]
        for source in (part, part.to_dict()):
            destination, expected = STACKS[kind](0), STACKS[kind](0).to_tensordict()
            expected[where] = part.to_tensordict()
            bridge.copy_into({"data": destination}, {"data": source}, index=index)
            assert (destination.to_tensordict() == expected).all()


def test_a_lazy_stack_that_cannot_take_its_values_back_is_refused():
    def member(x, **more):
        return tensordict.TensorDict(a=x, **more)

    first = member(torch.zeros(2))
    others = first, member(torch.zeros(2).char()), member(torch.zeros(3)), member(torch.zeros(1).expand(2))
    for other in (*others, member(torch.zeros(2), b=torch.zeros(1))):
        with pytest.raises(bridge.BridgeError):
            bridge.copy_into(tensordict.lazy_stack([first, other]), {"a": torch.full((2, 2), 300.0)})
        assert not first["a"].any()


def test_private_attributes_of_a_model_are_converted():
    class Private(pydantic.BaseModel):
        _x: torch.Tensor = pydantic.PrivateAttr(default_factory=lambda: torch.ones(1))

    source = Private()
    assert (type(bridge.convert_tree(source, "numpy")._x), type(source._x)) == (np.ndarray, torch.Tensor)


def test_scikit_learn_takes_a_sparse_tensor():
    from sklearn import ensemble, svm

    for model, x in (
        (svm.SVC(), torch.eye(4).to_sparse_csr()),
        (ensemble.RandomForestClassifier(2), torch.eye(4).to_sparse()),
    ):
        assert model.fit(bridge.to_numpy(x, sparse=True), [0, 1, 0, 1]).n_features_in_ == 4


@pytest.mark.parametrize("call", [*WITHIN_TORCH.values(), *TO_NUMPY.values()], ids=[*WITHIN_TORCH, *TO_NUMPY])
def test_a_tokenizers_batch_feeds_a_model_and_knows_its_words(call):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0, "a": 1, "b": 2}, "pad"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad")
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=3, **sizes)).eval()
    source = tokenizer(["a b a", "b"], padding=True, return_tensors="pt")
    batch = call(source)
    assert batch["input_ids"] is not source["input_ids"] and batch.word_ids(1) == source.word_ids(1)
    assert tokenizer.batch_decode(batch["input_ids"]) == tokenizer.batch_decode(source["input_ids"])
    assert torch.equal(model(**bridge.convert_tree(batch, "torch", order="C"))[0], model(**source)[0])


@attrs.frozen
class Attributes:
    x: torch.Tensor = attrs.field(validator=attrs.validators.instance_of(torch.Tensor))
    name: str = "a"


class Model(pydantic.BaseModel, arbitrary_types_allowed=True, frozen=True, extra="allow"):
    x: torch.Tensor
    name: str = "a"


class OldModel(pydantic.v1.BaseModel, arbitrary_types_allowed=True):
    x: torch.Tensor
    name: str = "a"


@to_numpy
@pytest.mark.parametrize("kind", [Attributes, Model, OldModel])
def test_records_count_as_dataclasses(kind, call):
    source = kind(x=torch.ones(2), **({"more": torch.ones(1)} if kind is Model else {}))
    record = call(source)
    assert (type(record), type(record.x), record.name, type(source.x)) == (kind, np.ndarray, "a", torch.Tensor)
    assert kind is not Model or (type(record.more), type(source.more)) == (np.ndarray, torch.Tensor)


def test_the_reinforcement_learning_example_matches_hand_written_glue():
    def store(replay, transitions, rows):
        for name, column in replay.items():
            column[rows] = torch.from_numpy(np.array(transitions[name]))

    def send_weights(policy, weights):
        return {name: jnp.array(x.numpy()) for name, x in policy.state_dict().items()}

    train = runpy.run_path(str(ROOT / "examples/replay_buffer.py"))["train"]
    ours = train()
    assert torch.equal(ours, train(store, send_weights))
    assert not torch.equal(ours, train(store, lambda policy, weights: weights))
