"""What ordinary functions return and are given: tables, labels, deques and narrow dtypes. And pickling them."""

import collections
import pickle

import numpy as np
import pytest
from oracle import BACKENDS, among, jax, jnp, kind_of, make, needs, read, torch

import tensorbridge as bridge

A = np.float32([1, 2, 3])


@pytest.mark.parametrize("caller", BACKENDS[1:])
def test_what_the_caller_cannot_hold_is_returned_as_it_is(caller):
    others = [np.array([object(), print]), np.array(["2020"], "M8[D]"), np.ma.masked_less(A, 2), np.zeros(1, "i4,f4")]
    others += [] if caller == "tensorflow" else [np.array(["cat", "dog"])]
    x = make(caller, A)
    for other in others:
        assert bridge.accepts("numpy")(lambda x, other=other: other)(x) is other
    y, *kept = bridge.accepts("numpy")(lambda x: (x + 1, *others))(x)
    assert kind_of(y) == caller and list(map(id, kept)) == list(map(id, others))


@needs("tensorflow")
def test_text_goes_to_a_caller_that_holds_it():
    labels = bridge.accepts("numpy")(lambda x: np.array(["cat", "dog"], object))(make("tensorflow", A))
    assert labels.numpy().tolist() == [b"cat", b"dog"]


@needs("pandas", "torch")
def test_a_table_stays_a_table_also_beside_a_gradient():
    import pandas as pd

    def summary(x):
        return 2 * x, pd.DataFrame({"x": x}), np.array(["a"])

    x = torch.ones(2, requires_grad=True)
    for given in (x, x.detach(), pd.Series([1.0, 1.0])):
        y, table, labels = bridge.accepts("numpy", vjp=lambda g, y, x: (2 * g[0],))(summary)(given)
        assert (type(table), table["x"].tolist(), labels.tolist()) == (pd.DataFrame, [1, 1], ["a"])
        assert given is not x or torch.autograd.grad(y.sum(), x)[0].tolist() == [2, 2]


@pytest.mark.parametrize("kind", [collections.deque, collections.UserList, bytearray])
def test_arrays_takes_whatever_convert_does(kind):
    @bridge.accepts("numpy", arrays=("truth", "guess"), mixed="follow")
    def accuracy(truth, guess, note=None):
        return np.mean(truth == guess, dtype="float32")

    truth, guess = kind([1, 0, 1, 1]), kind([1, 0, 1, 0])
    assert accuracy(A, A, note=truth) == 1  # which must not teach it to leave that type alone
    assert accuracy(truth, guess) == 0.75
    for caller in BACKENDS:
        assert read(accuracy(truth, make(caller, np.int32([1, 0, 1, 0])))) == 0.75


@needs("jax")
def test_advice_about_a_wide_result_can_be_followed():
    x = jnp.ones(2)
    with pytest.warns(bridge.LossyConversionWarning, match="cast the result to float32 inside the function"):
        bridge.accepts("numpy")(lambda x: x / np.array([3.0]))(x)
    with pytest.raises(bridge.LossyConversionError, match="cast the result to int32 inside the function"):
        bridge.accepts("numpy")(lambda x: np.array([2**40]))(x)
    with bridge.policy(lossy="raise"):
        assert bridge.accepts("numpy")(lambda x: (x / np.array([4.0])).astype("float32"))(x)[0] == 0.25


@needs("torch", "jax")
@pytest.mark.filterwarnings("ignore::tensorbridge.HostSyncWarning")
def test_advice_about_narrow_labels_can_be_followed():
    def loss(logits, labels):
        return torch.nn.functional.cross_entropy(logits, labels)

    logits, labels = jnp.eye(3), jnp.array([0, 2, 1])
    leaf = torch.eye(3, requires_grad=True)
    (expected,) = torch.autograd.grad(loss(leaf, torch.tensor([0, 2, 1])), leaf)
    for transform in (lambda f: f, jax.grad, jax.jit):
        with pytest.raises((RuntimeError, bridge.BridgeError), match=r'dtype=\{"integral": "int64"\}'):
            transform(bridge.accepts("torch", grad=True)(loss))(logits, labels)
    gradient = jax.grad(bridge.accepts("torch", grad=True, dtype={"integral": "int64"})(loss))
    for step in (gradient, jax.jit(gradient)):
        bridge.testing.assert_close(step(logits, labels), expected)


@bridge.accepts("numpy")
def at_the_top(x):
    return x + 1


def test_a_function_of_a_module_pickles_by_name():
    assert pickle.loads(pickle.dumps(at_the_top)) is at_the_top


@needs("cloudpickle")
@pytest.mark.parametrize("caller", among("torch", "jax"))
def test_any_other_pickles_by_value_after_it_has_been_used(caller):
    import cloudpickle

    scaled = bridge.accepts("numpy", arrays="by", ignore="note", mixed="follow", dtype="float32")(
        lambda x, by, note: x * by * (type(note) is type(A) or 2)
    )
    x = make(caller, A)
    expected = scaled(x, [1, 2, 3], x)
    found = pickle.loads(cloudpickle.dumps(scaled))(x, [1, 2, 3], x)
    assert kind_of(found) == caller and read(found).tolist() == read(expected).tolist() == [2, 8, 18]


@needs("cloudpickle", "torch", "jax")
def test_a_differentiated_one_too():
    import cloudpickle

    double, x = bridge.accepts("jax", grad=True)(jax.jit(lambda x: 2 * x)), torch.ones((), requires_grad=True)
    double(x).backward()
    pickle.loads(cloudpickle.dumps(double))(x).backward()
    assert x.grad == 4
