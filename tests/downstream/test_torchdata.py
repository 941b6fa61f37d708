import itertools

import pytest
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

import tensorbridge as bridge


def resets_a_node(wrap):
    node, log = wrap(nodes.IterableWrapper(range(6))), []
    for _ in range(2):
        node.reset()
        log.append(list(node))
    node.reset()
    log.append(list(itertools.islice(node, 2)))
    state = node.state_dict()
    next(node)
    node.reset(state)
    return log, list(node)


def loads_from_a_node(wrap):
    loader = nodes.Loader(wrap(nodes.IterableWrapper(range(6))))
    log = [list(loader), list(itertools.islice(loader, 2))]
    state = loader.state_dict()
    log.append(list(loader))
    loader.load_state_dict(state)
    return log, list(loader), list(loader)


def saves_through_the_iterator(wrap):
    loop = iter(wrap(StatefulDataLoader(range(12), 2)))
    next(loop)
    resumed = wrap(StatefulDataLoader(range(12), 2))
    resumed.load_state_dict(loop.state_dict())
    return [batch.tolist() for batch in resumed]


@pytest.mark.parametrize("program", [resets_a_node, loads_from_a_node, saves_through_the_iterator])
def test_it_is_the_same_with_prefetch(program):
    assert program(lambda source: bridge.prefetch(source, "torch")) == program(lambda source: source)
