"""Objects that a tree cannot open are not passed over in silence."""

import pathlib
import types
import warnings

import numpy as np
import pytest

import tensorbridge as bridge

CALLS = {
    "convert_tree": lambda tree, **options: bridge.convert_tree(tree, "numpy", **options),
    "fetch": lambda tree, **options: bridge.fetch(tree, **options).result(),
    "prefetch": lambda tree, **options: next(iter(bridge.prefetch([tree], "numpy", **options))),
}


class Slotted:
    __slots__ = ("never_set", "rows")

    def __init__(self):
        self.rows = [{"x": np.ones(1)}]


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    "tree", [object(), Slotted(), {"x": np.ones(1), "graph": types.SimpleNamespace(edges=np.ones(1))}], ids=range(3)
)
def test_it_warns_unless_that_is_meant(name, tree):
    with pytest.warns(RuntimeWarning, match=f"{name} converted nothing in the"):
        CALLS[name](tree)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        CALLS[name](tree, unsupported="keep")


@pytest.mark.parametrize("name", CALLS)
def test_objects_without_arrays_are_ordinary_leaves(name):
    loop = types.SimpleNamespace()
    loop.itself = loop
    tree = {"x": np.ones(1), "path": pathlib.Path("a"), "loop": loop, "module": np, "class": Slotted, "f": print}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert CALLS[name](tree)["loop"] is loop
