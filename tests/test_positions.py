"""`packed_positions`."""

import numpy as np
import pytest

import ropewalk as rw


def test_packed_positions(backend):
    bounds = backend.put(np.array([0, 3, 3, 5], np.int32))
    found = rw.packed_positions(bounds, offsets=backend.put([10, 20, -1]))
    assert type(found) is type(bounds)
    assert found.tolist() == [10, 11, 12, -1, 0]
    assert rw.packed_positions(bounds, 4).tolist() == [4, 5, 6, 4, 5]
    assert rw.packed_positions(bounds[:1]).tolist() == []


def test_context_parallel_shards():
    assert rw.packed_positions([0, 8, 12], cp_rank=0, cp_size=2).tolist() == [0, 1, 6, 7, 0, 3]
    assert rw.packed_positions([0, 8, 12], [100, 0], cp_rank=1, cp_size=2).tolist() == [102, 103, 104, 105, 1, 2]


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("starts at 0", {"cu_seqlens": [3, 5]}),
        ("never falls", {"cu_seqlens": [0, 5, 4]}),
        ("integer", {"cu_seqlens": [0.0, 5.0]}),
        ("offsets has shape", {"cu_seqlens": [0, 4, 8], "offsets": [1]}),
        ("pad it", {"cu_seqlens": [0, 6], "cp_size": 2}),
        ("cp_rank", {"cu_seqlens": [0, 8], "cp_rank": 2, "cp_size": 2}),
    ],
)
def test_bad_packing(message, arguments):
    with pytest.raises(rw.RopeError, match=message):
        rw.packed_positions(**arguments)
