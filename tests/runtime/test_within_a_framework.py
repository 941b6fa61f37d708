"""A conversion that stays in its framework keeps what that framework's own copy keeps."""

import warnings

import numpy as np
import pytest
from oracle import jax, needs, tf, torch

import tensorbridge as bridge

OPTIONS = [{"copy": True}, {"dtype": "float64"}, {"order": "F"}, {"copy": True, "writable": False}]


def ways(x, to, options):
    yield bridge.convert(x, to, **options)
    yield bridge.convert(x, to, **options)  # now from the cache
    yield bridge.convert_tree([x], to, **options)[0]
    yield next(iter(bridge.prefetch([x], to, **options)))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_masked_array_keeps_its_mask(options):
    x = np.ma.array([[1, 2], [3, 4]], "float32", mask=[[0, 1], [0, 0]])
    for y in (*ways(x, "numpy", options), bridge.fetch(x).result()):
        assert y.tolist() == x.tolist() == [[1, None], [3, 4]]
        assert not np.shares_memory(x, y) and not np.shares_memory(x.mask, y.mask)


@needs("astropy")
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_quantity_keeps_its_unit(options):
    from astropy import units

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert {y.unit for y in ways(np.ones((2, 2), "float32") * units.m, "numpy", options)} == {units.m}


@needs("torch")
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_tensor_keeps_its_class(options):
    kind = type("Boxes", (torch.Tensor,), {})
    x = torch.arange(4.0).reshape(2, 2).as_subclass(kind)
    for y in ways(x, "torch", options):
        assert type(y) is kind and y.tolist() == x.tolist() and y.data_ptr() != x.data_ptr()
        assert y.T.is_contiguous() == ("order" in options)


def odd_tensors():
    yield torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged), lambda x: x.values()
    if hasattr(torch, "float4_e2m1fn_x2"):
        yield torch.arange(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2), lambda x: x.view(torch.uint8)
    yield torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.quint8), lambda x: x.int_repr()


@needs("torch")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_only_torch_can_hold_is_copied_by_torch():
    for x, raw in odd_tensors():
        for y in ways(x, "torch", {"copy": True}):
            assert (type(y), y.dtype, raw(y).tolist()) == (type(x), x.dtype, raw(x).tolist())
            assert raw(y).data_ptr() != raw(x).data_ptr()
        with pytest.raises(bridge.BridgeError):
            bridge.to_numpy(x)
    with pytest.raises(bridge.UnsupportedArrayError, match=r"dequantize.*torch cannot copy it as asked"):
        bridge.to_torch(x, dtype="float64")


@needs("jax")
def test_a_random_key_is_copied_and_never_cast():
    key = jax.random.key(1)
    for y in ways(key, "jax", {"copy": True}):
        assert y is not key and y == key
    with pytest.raises(bridge.UnsupportedDtypeError, match="by kind"):
        bridge.to_jax(key, dtype="float32")
    assert bridge.convert_tree([key], "jax", dtype={"numeric": "float32"})[0] is key


@needs("tensorflow")
def test_a_ragged_tensor_is_cast():
    for y in ways(tf.ragged.constant([[1], [2, 3]]), "tensorflow", {"dtype": "float64"}):
        assert y.dtype == tf.float64 and y.to_list() == [[1], [2, 3]]
