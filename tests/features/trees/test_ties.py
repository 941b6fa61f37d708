"""Arrays over one memory are not the same array if they differ outside it."""

import numpy as np
import pytest

import tensorbridge as bridge

OPTIONS = pytest.mark.parametrize("options", [{"copy": True}, {"dtype": "float32"}], ids=str)


@OPTIONS
def test_each_keeps_its_mask(options):
    data = np.arange(2.0)
    tree = [np.ma.array(data, mask=[1, 0]), np.ma.array(data, mask=[0, 1])]
    assert [x.tolist() for x in bridge.convert_tree(tree, "numpy", **options)] == [[None, 1], [0, None]]


@OPTIONS
def test_each_keeps_its_unit(options):
    units, data = pytest.importorskip("astropy.units"), np.arange(2.0)
    results = bridge.convert_tree([data << units.m, data << units.s], "numpy", **options)
    assert [x.unit for x in results] == [units.m, units.s]


@OPTIONS
def test_each_keeps_its_gradient(options):
    torch = pytest.importorskip("torch")
    first = torch.ones(2, dtype=torch.float64, requires_grad=True)
    second = first.detach().requires_grad_()
    a, b = bridge.convert_tree([first, second], "torch", **options)
    (2 * a + 3 * b).sum().backward()
    assert (first.grad.tolist(), second.grad.tolist()) == ([2, 2], [3, 3])


@OPTIONS
def test_each_keeps_its_tangent(options):
    torch = pytest.importorskip("torch")
    forward, x = torch.autograd.forward_ad, torch.ones(1, dtype=torch.float64)
    with forward.dual_level():
        tree = [x, forward.make_dual(x, 2 * x), forward.make_dual(x, 3 * x)]
        tangents = [forward.unpack_dual(y).tangent for y in bridge.convert_tree(tree, "torch", **options)]
    assert [each if each is None else each.item() for each in tangents] == [None, 2, 3]
