"""Streaming parts to a GPU."""

from contextlib import closing

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpukmeans.core.transfer import stream_to_gpu
from tests.support import strict_streams
from tests.support.reference import mixture

X = mixture(2000, 12, 9, np.float32)


def read_all(parts):
    with closing(stream_to_gpu(parts)) as stream:
        return [(part + 0).get() for part in stream]


@pytest.mark.parametrize("n_parts", [1, 2, 3, 8])
def test_parts_arrive_whole_and_in_order(cupy, n_parts):
    values = np.asfortranarray(X[:1001] * 100).astype(">i4")
    parts = np.array_split(values, n_parts)
    assert_array_equal(np.concatenate(read_all(parts)), values.astype(float), strict=True)
    assert cupy.machine.transfers.max_in_flight == min(n_parts, 2)
    assert cupy.machine.used_bytes == 0
    assert not any(stream.in_flight for stream in cupy.machine.transfers.streams)


def test_a_stream_that_is_abandoned_leaves_no_copy_running(cupy):
    with closing(stream_to_gpu(np.split(X, 10))) as stream:
        next(stream)
        assert cupy.machine.transfers.streams[0].in_flight
    assert not cupy.machine.transfers.streams[0].in_flight


def test_the_stand_in_notices_each_missing_wait(cupy, monkeypatch):
    parts = np.split(X, 10)
    with monkeypatch.context() as patch:
        patch.setattr(strict_streams.Stream, "wait_event", lambda *_: None)
        with pytest.raises(strict_streams.StreamFault, match="overtake"):
            read_all(parts)
    monkeypatch.setattr(strict_streams.Event, "synchronize", lambda _: None)
    with pytest.raises(strict_streams.StreamFault, match="written to"):
        read_all(parts)
