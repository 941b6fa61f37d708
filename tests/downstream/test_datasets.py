import itertools

import datasets
import numpy as np
import pytest
from compare import assert_transparent, drops_batches_at_a_break, hides, rounds_values, saves_the_threads_position
from torchdata.stateful_dataloader import StatefulDataLoader


def table():
    rows = np.random.default_rng(0).normal(size=(24, 3)).astype("float32")
    return datasets.Dataset.from_dict({"x": rows, "id": range(24), "text": [f"row {n}" for n in range(24)]})


def plain(batches):
    return [{name: np.asarray(value).tolist() for name, value in batch.items()} for batch in batches]


def read_in_parts(wrap, folder, form):
    batches = wrap(table().shuffle(0).with_format(form, ["x", "id"], output_all_columns=True).iter(5))
    return [plain(itertools.islice(batches, 2)) for _ in range(3)]


@pytest.mark.parametrize("form", ["numpy", "torch", "jax"])
def test_batches_of_a_table(form):
    assert_transparent(read_in_parts, form, [rounds_values, drops_batches_at_a_break], form=form)


def stream():
    return table().to_iterable_dataset(num_shards=4).with_format("torch")


def epochs(wrap, folder):
    rows = wrap(stream().shuffle(seed=0, buffer_size=4))
    return [(hasattr(rows, "set_epoch") and rows.set_epoch(epoch), plain(rows))[1] for epoch in range(3)]


def test_a_stream_gets_each_epoch():
    assert_transparent(epochs, "torch", [hides("set_epoch")])


def stop_and_resume(wrap, folder, source):
    first = wrap(source())
    before, state = plain(itertools.islice(first, 3)), first.state_dict()
    second = wrap(source())
    second.load_state_dict(state)
    return before, plain(second), plain(second)


@pytest.mark.parametrize(
    "source",
    [stream, lambda: StatefulDataLoader(stream(), 3), lambda: StatefulDataLoader(stream(), 3, num_workers=2)],
    ids=["itself", "in a loader", "with workers"],
)
def test_resuming_a_stream(source):
    assert_transparent(stop_and_resume, "torch", [saves_the_threads_position], source=source)
