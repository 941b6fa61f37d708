"""`copy_into` with a GPU on either side."""

import numpy as np
import pytest
from gpu import (
    ORDERING,
    WITH_STREAMS,
    Slow,
    address,
    assert_all,
    own_stream,
    queue_read,
    race,
    read,
    require,
    serial,
    stream_of,
    upload,
)

import tensorbridge as bridge

EACH_WITH_STREAMS = pytest.mark.parametrize("name", WITH_STREAMS)


@EACH_WITH_STREAMS
def test_an_upload_casts_and_rearranges_without_waiting(name):
    require(name)
    x, values = upload(name, np.zeros((3, 8, 4), np.float32)), np.arange(32, dtype=np.uint8).reshape(4, 8)
    before, expected = address(x), values.T.copy()
    bridge.copy_into(x, values.T, index=0)
    with Slow(name) as slow:
        bridge.copy_into(x, values.T, index=1, sync="raise")
        values[...] = 0
    assert slow.waits == 0 and address(x) == before
    assert read(x).tolist() == [expected.tolist(), expected.tolist(), np.zeros((8, 4)).tolist()]


@pytest.mark.parametrize(("source", "name"), [("torch", "cupy"), ("cupy", "torch")])
@race
def test_the_write_follows_the_work_that_makes_the_source(source, name):
    require(source, name)
    value = serial()
    with own_stream(name), own_stream(source):
        x = upload(name, np.zeros(64, np.float32))
        with Slow(source) as slow:
            bridge.copy_into(x, slow.array(source, value), sync="raise")
            seen = queue_read(x, stream_of(name))
        assert_all(seen(), value)
        assert slow.waits == 0


@pytest.mark.parametrize("source", ORDERING)
def test_a_download_falls_under_the_policy(source):
    require(source)
    x, host = upload(source, np.arange(4, dtype=np.int32)), np.zeros((4, 2), np.float32)
    with pytest.raises(bridge.HostSyncError, match="copy_into"):
        bridge.copy_into(host, x, index=(..., 1), sync="raise")
    assert not host.any()
    bridge.copy_into(host, x, index=(..., 1), sync="allow")
    assert host.tolist() == [[0, 0], [0, 1], [0, 2], [0, 3]]


@EACH_WITH_STREAMS
def test_a_misfit_on_the_device_leaves_every_leaf(name):
    require(name)
    buffers = [upload(name, np.zeros(2, dtype)) for dtype in (np.float32, np.uint8)]
    with pytest.raises(bridge.LossyConversionError, match=r"destination\[1\].*300"):
        bridge.copy_into(buffers, [np.ones(2), upload(name, np.array([1, 300]))], sync="allow")
    assert not any(read(x).any() for x in buffers)


@EACH_WITH_STREAMS
def test_overlapping_device_memory_comes_out_right(name):
    require(name)
    x, y = upload(name, np.arange(8, dtype=np.float32)), upload(name, np.zeros(8, np.float32))
    bridge.copy_into(x, x[:6], index=slice(2, None))
    bridge.copy_into([x, y], [y, x])
    assert (read(x).tolist(), read(y).tolist()) == ([0] * 8, [0, 1, 0, 1, 2, 3, 4, 5])
