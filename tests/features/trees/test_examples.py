"""A tree of examples as the target."""

import collections

import numpy as np
import pytest
from oracle import BACKENDS, kind_of, make, needs, read, torch

import tensorbridge as bridge

A = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_each_leaf_goes_where_its_example_is():
    tree = collections.OrderedDict({name: (A + n, "note") for n, name in enumerate(BACKENDS)}, step=3)
    examples = {name: [make(name, A.astype(np.int32))] for name in reversed(BACKENDS)}
    result = bridge.convert_tree(tree, examples)
    assert type(result) is collections.OrderedDict and list(result) == list(tree) and result["step"] == 3
    for n, name in enumerate(BACKENDS):
        x, note = result[name]
        assert (kind_of(x), read(x).dtype, read(x).tolist(), note) == (name, np.float32, (A + n).tolist(), "note")


@pytest.mark.parametrize(
    ("examples", "words"),
    [
        ({"a": A}, r"at tree\['b'\]\[0\], and none at examples\['b'\]\[0\]"),
        ({"a": A, "b": [A, A]}, r"at examples\['b'\]\[1\], and none at tree\['b'\]\[1\]"),
        ({"a": A, "b": [A.T]}, r"at tree\['b'\]\[0\]: its shape is \(2, 3\), and its example's is \(3, 2\)"),
        ({"a": A, "b": [None]}, r"at tree\['b'\]\[0\]: its example is a NoneType"),
        ({"a": A, "b": A}, r"at tree\['b'\]\[0\], and none"),
    ],
)
def test_a_mismatch_names_the_leaf(examples, words):
    with pytest.raises(bridge.InvalidArgumentError, match=words):
        bridge.convert_tree({"a": A, "b": [A]}, examples)


@needs("torch")
def test_options_apply_and_ties_stay():
    layer = torch.nn.Linear(2, 2, bias=False)
    weight, examples = np.ones((2, 2)), {"a": layer.weight, "b": layer.weight}
    result = bridge.convert_tree({"a": weight, "b": weight[:]}, examples, dtype="float32")
    assert result["a"] is result["b"] and result["a"].dtype == torch.float32
