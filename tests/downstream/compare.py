"""Runs a program with our call and without, and then with the call broken on purpose.

A program takes `wrap`, which it puts round its loader, and a folder. It returns plain values, which must be equal.
Each fault is one that `prefetch` could have, and the program must notice it, or it proves nothing.
"""

import functools
import tempfile
from pathlib import Path

import pytest

import tensorbridge as bridge
from tensorbridge._features import _epoch, _feed, _loaders, _prefetch


def hides(*names):
    """The wrapper does not have these attributes of the loader."""

    def fault(patch):
        forward = _prefetch.Prefetched.__getattr__

        def without(self, name):
            if name in names:
                raise AttributeError(name)
            return forward(self, name)

        patch.setattr(_prefetch.Prefetched, "__getattr__", without)

    fault.__name__ = f"hides_{names[0]}"
    return fault


def _read_ahead_at_once(patch):
    """So that a fault shows however the threads are scheduled."""
    take = _epoch.Epoch.take
    patch.setattr(_epoch.Epoch, "take", lambda self: (take(self), self.settle())[0])


def saves_the_threads_position(patch):
    """`state_dict` counts the batches that are ahead as taken."""
    _read_ahead_at_once(patch)
    patch.setattr(_feed.Feed, "record_position", lambda self, loop, state: None)


def reads_past_the_end(patch):
    """The last batch and the end are read ahead like any other."""
    _read_ahead_at_once(patch)
    patch.setattr(_loaders, "read_on_demand", lambda source: ())


def drops_batches_at_a_break(patch):
    """Each loop over an iterator starts afresh."""
    _read_ahead_at_once(patch)
    patch.setattr(_loaders, "is_plain_iterator", lambda source: False)


def hides_its_class(patch):
    """Accelerate does not know its own loader."""
    patch.setattr(_loaders, "class_to_report", lambda source: None)


def opens_the_loader_for_a_probe(patch):
    """Lightning's check that the wrapper is iterable draws a seed."""
    patch.setattr(_loaders, "is_probe", lambda source, caller: False)


def rounds_values(patch):
    """Floats pass through half precision."""
    import optree

    def rounded(x):
        if not bridge.is_array(x) or bridge.to_numpy(x).dtype.kind != "f":
            return x
        return bridge.convert(bridge.to_numpy(x).astype("float16").astype(bridge.to_numpy(x).dtype), x)

    advance = _feed.Loop.__next__
    patch.setattr(_feed.Loop, "__next__", lambda self: optree.tree_map(rounded, advance(self)))


def run(program, wrap):
    with tempfile.TemporaryDirectory() as folder:
        return program(wrap, Path(folder))


def assert_transparent(program, target, faults, plain=lambda loader: loader, **arguments):
    """`program` gives the same with `prefetch` to `target` as with `plain`, and something else with each fault."""
    program, wrap = functools.partial(program, **arguments), lambda loader: bridge.prefetch(loader, target)
    expected = run(program, plain)
    assert run(program, wrap) == expected
    assert faults
    for fault in faults:
        with pytest.MonkeyPatch.context() as patch:
            fault(patch)
            assert run(program, wrap) != expected, f"the program does not notice a wrapper that {fault.__name__}"
