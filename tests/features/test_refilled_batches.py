"""What `prefetch` and `fetch` deliver later is what they were given, even if its containers are then refilled."""

import collections
import dataclasses
import threading
from collections.abc import Mapping

import numpy as np
import pytest
from oracle import among, pending, queueing_backends

import tensorbridge as bridge


@dataclasses.dataclass
class Record:
    value: object = None


class Table(Mapping):
    def __init__(self):
        self.rows = {}

    def __getitem__(self, key):
        return self.rows[key]

    def __iter__(self):
        return iter(self.rows)

    def __len__(self):
        return len(self.rows)


class Row(list):
    pass


KINDS = [Record, Table, Row, dict, list, collections.UserDict, collections.OrderedDict, collections.deque]


def refill(container, n, value):
    if isinstance(container, Record):
        container.value = value
    elif isinstance(container, Mapping):
        rows = getattr(container, "rows", container)
        rows.clear()
        rows[f"key {n}"] = value
    else:
        container.clear()
        container.append(value)
    return container


def contents(container):
    container = vars(container) if isinstance(container, Record) else container
    return [(k, int(x)) for k, x in (container.items() if isinstance(container, Mapping) else enumerate(container))]


def all_read_first(source, target, **options):
    """The batches, of which all but the first are taken only after the source has made the last."""
    ended = threading.Event()

    def batches():
        yield from source
        ended.set()

    stream = bridge.prefetch(batches(), target, depth=9, **options)
    first = next(stream)
    assert ended.wait(60)
    return [first, *stream]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("target", among("numpy", "torch", "jax"))
def test_prefetch_of_one_container(kind, donate, target):
    def batches():
        arrays, numbers = kind(), kind()
        for n in range(4):
            yield refill(arrays, n, bridge.convert(np.array(n, "i"), target)), [refill(numbers, n, n)]

    for n, (arrays, [numbers]) in enumerate(all_read_first(batches(), target, donate=donate)):
        assert type(arrays) is type(numbers) is kind
        assert contents(arrays) == contents(numbers) == contents(refill(kind(), n, n))


@pytest.mark.parametrize("backend", queueing_backends())
@pytest.mark.parametrize("kind", KINDS)
def test_a_pending_fetch(kind, backend):
    arrays, numbers = refill(kind(), 0, pending(backend)), refill(kind(), 0, 1)
    future = bridge.fetch([arrays, numbers])
    refill(arrays, 1, 7), refill(numbers, 1, 7)
    assert [*map(contents, future.result())] == [contents(refill(kind(), 0, n)) for n in (3, 1)]


def test_what_cannot_be_copied_passes_as_it_is():
    class Handle(Record):
        def __copy__(self):
            raise TypeError("there is only one")

    handle = Handle(1)
    assert bridge.fetch([np.ones(1), handle]).result()[1] is handle


@pytest.mark.parametrize("dtype", ["U3", object, "datetime64[D]"])
@pytest.mark.parametrize("target", among("torch", "jax"))
def test_a_kept_array(dtype, target):
    labels = np.array(["1", "2", "3"] if dtype != "datetime64[D]" else [1, 2, 3], dtype)
    buffer = labels[:1].copy()

    def batches():
        for label in labels:
            buffer[0] = label
            yield buffer, buffer

    found = all_read_first(batches(), target, unsupported="keep")
    assert [first[0] for first, second in found if first is second] == list(labels)
    assert all_read_first(batches(), target, unsupported="keep", donate=True)[0][0] is buffer
