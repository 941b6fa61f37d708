"""A function gets copies of the containers that hold arrays, and a write that its caller would miss is announced."""

import asyncio
import dataclasses

import numpy as np
import optree
import pytest
from oracle import jnp, needs, torch

import tensorbridge as bridge

pytestmark = [needs("torch"), pytest.mark.filterwarnings("error:.*converted copy")]


@dataclasses.dataclass
class Cache:
    keys: object = None
    offset: int = 0


def count(state):
    state["n"] += 1


def advance(state):
    state["cache"].offset += 1


WRITES = {
    r"\['n'\]": count,
    r"\['cache'\]\.offset": advance,
    r"\['log'\]\[0\]": lambda state: state["log"].append(1),
    r"\['x'\]": lambda state: state.pop("x"),
}


def given():
    return {"n": 0, "x": torch.ones(2), "log": [], "cache": Cache(torch.ones(2))}


@pytest.mark.parametrize("options", [{}, {"follow": "state", "mixed": "follow"}])
@pytest.mark.parametrize("place", WRITES)
def test_a_lost_write_warns_once(place, options):
    function, state = bridge.accepts("numpy", **options)(WRITES[place]), given()
    with pytest.warns(UserWarning, match=f"changed state{place}, .*Return the container"):
        function(state | {"other": np.ones(2)} if options else state)
    function(state=state)
    assert state["n"] == 0 and "x" in state


def test_in_a_coroutine():
    @bridge.accepts("numpy")
    async def later(state):
        await asyncio.sleep(0)
        count(state)

    with pytest.warns(UserWarning, match=r"changed state\['n'\]"):
        asyncio.run(later(given()))


@needs("jax")
def test_in_a_module_and_with_a_gradient():
    class Caching(torch.nn.Module):
        def forward(self, x, cache):
            cache["k"] = cache.get("k", 0) + x
            return cache["k"]

    with pytest.warns(UserWarning, match=r"Caching changed args\[1\]\['k'\]"):
        bridge.as_function(Caching(), "jax")({}, {}, jnp.ones(2), {})
    with pytest.warns(UserWarning, match=r"changed args\[0\]\['x'\]"):
        bridge.as_module(lambda w, batch: w * batch.pop("x"), jnp.ones(2))({"x": torch.ones(2)})


def test_writes_that_reach_the_caller_are_quiet():
    for wrap in (lambda state: state, lambda state: (1, {"new": state})):
        bridge.accepts("numpy")(lambda state, wrap=wrap: count(state) or wrap(state))(given())
    state, plain = given() | {"cache": Cache()}, {"n": 0}
    bridge.accepts("numpy")(lambda state, plain: advance(state) or count(plain))(state, plain)
    assert state["cache"].offset == plain["n"] == 1


def test_a_container_that_makes_its_leaves_anew_is_quiet():
    class Scaled:
        def __init__(self, x, scale):
            self.x, self.half = x, scale / 2

    everywhere = optree.registry.__dict__["__GLOBAL_NAMESPACE"]
    optree.register_pytree_node(
        Scaled, lambda s: ((s.x, s.half * 2), None), lambda _, c: Scaled(*c), namespace=everywhere
    )
    assert bridge.accepts("numpy")(lambda s: s.x * s.half)(Scaled(torch.ones(()), 3.0)) == 1.5
