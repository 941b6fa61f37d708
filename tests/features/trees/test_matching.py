"""Two trees are paired by what their containers mean, and no array beside a container's fields is passed over."""

import collections
import dataclasses
import functools

import numpy as np
import optree
import pytest
from oracle import among, jax, kind_of, needs, torch

import tensorbridge as bridge

REGISTRIES = pytest.mark.parametrize("registry", among("jax", "torch"))


def full(value):
    return np.full(1, value, np.float32)


def register(registry, kind, flatten, unflatten):
    if registry == "jax":
        jax.tree_util.register_pytree_node(kind, flatten, unflatten)
    elif registry == "torch":
        torch.utils._pytree.register_pytree_node(kind, flatten, lambda values, names: unflatten(names, values))
    else:
        optree.register_pytree_node(kind, flatten, unflatten, namespace=optree.registry.__GLOBAL_NAMESPACE)


@needs("torch")
@REGISTRIES
def test_a_registered_mapping_is_matched_by_its_own_keys(registry):
    class Weights(dict):
        pass

    register(registry, Weights, lambda x: (list(x.values()), tuple(x)), lambda k, v: Weights(zip(k, v, strict=True)))
    for own, other in ((Weights, Weights), (Weights, dict), (dict, Weights)):
        destination = own(w=full(0), b=full(0))
        bridge.copy_into(destination, other(b=full(1), w=full(2)))
        assert (destination["w"].item(), destination["b"].item()) == (2, 1)
        with pytest.raises(bridge.InvalidArgumentError, match=r"none at source\['w'\]"):
            bridge.copy_into(destination, other(x=full(1), y=full(2)))
        result = bridge.convert_tree(destination, other(b=full(0), w=torch.zeros(1)))
        assert (type(result), kind_of(result["w"]), kind_of(result["b"])) == (own, "torch", "numpy")


@pytest.mark.parametrize("registry", [*among("jax", "torch"), "optree"])
def test_children_without_names_need_equal_auxiliary_data(registry):
    class Named:
        def __init__(self, names, values):
            self.names, self.values = names, list(values)

    register(registry, Named, lambda x: (x.values, x.names), Named)
    destination = Named(("w", "b"), [full(0), full(0)])
    with pytest.raises(bridge.InvalidArgumentError, match="order may differ"):
        bridge.copy_into(destination, Named(("b", "w"), [full(1), full(2)]))
    for source, last in ((Named(("w", "b"), [full(1), full(2)]), 2), ([full(1), full(3)], 3)):
        bridge.copy_into(destination, source)
        assert [x.item() for x in destination.values] == [1, last]


@needs("torch")
def test_a_shared_container_has_one_counterpart():
    shared, values = collections.OrderedDict(w=full(0)), {"w": full(1)}
    with pytest.raises(bridge.InvalidArgumentError, match="appears twice"):
        bridge.copy_into([shared, shared], [values, {"w": full(2)}])
    with pytest.raises(bridge.InvalidArgumentError, match="appears twice"):
        bridge.convert_tree([shared, shared], [values, {"w": torch.ones(1)}])
    bridge.copy_into([shared, shared], [values, values])
    first, second = bridge.convert_tree([shared, shared], [{"w": torch.zeros(1)}, {"w": torch.zeros(1)}])
    assert first is second and torch.equal(first["w"], torch.ones(1))


@dataclasses.dataclass
class Derived:
    x: object

    def __post_init__(self):
        self.double, self.same, self.family = {"x": self.x * 2}, self.x, [self, self.x]

    @functools.cached_property
    def next(self):
        return self.x + 1


@needs("torch")
def test_arrays_beside_a_dataclasss_fields_are_converted_and_written():
    source = Derived(full(3))
    assert source.next.item() == 4
    result = bridge.convert_tree(source, "torch", copy=True)
    assert [(kind_of(x), x.item()) for x in (result.double["x"], result.next)] == [("torch", 6), ("torch", 4)]
    assert result.same is result.x and result.family is source.family and kind_of(source.next) == "numpy"
    destination = Derived(full(0))
    bridge.copy_into(destination, Derived(full(5)))
    assert destination.double["x"].item() == 10


class Items(dict):
    pass


class Rows(list):
    pass


@needs("torch")
@pytest.mark.parametrize("kind", [Items, Rows, collections.OrderedDict, collections.UserDict])
def test_arrays_in_a_containers_attributes_are_converted(kind):
    source = kind()
    source.extra = full(2)
    result = bridge.convert_tree(source, "torch")
    assert (type(result), kind_of(result.extra), kind_of(source.extra)) == (kind, "torch", "numpy")


@needs("torch")
def test_items_that_are_attributes_stay_so():
    class Aliased(dict):
        def __init__(self, **items):
            super().__init__(**items)
            self.__dict__ = self

    class Mirrored(dict):
        def __init__(self, **items):
            super().__init__(**items)
            vars(self).update(items)

    for kind in (Aliased, Mirrored):
        source = kind(a=full(1))
        result = bridge.convert_tree(source, "torch")
        assert result.a is result["a"] and (kind_of(result.a), kind_of(source.a)) == ("torch", "numpy")
        assert (vars(result) is result) == (kind is Aliased)
        bridge.copy_into(source, {"a": full(2)})
        assert source.a.item() == 2
