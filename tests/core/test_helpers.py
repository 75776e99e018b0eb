"""`packed_positions` and `permute_weights`."""

import dataclasses
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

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


@pytest.mark.parametrize("heads", [4, 2])
def test_rows_of_each_head(backend, heads):
    rows = backend.put(np.arange(8 * heads)[:, None], "float32")
    found = rw.permute_weights(rows, rw.Rope(8, pairing="interleaved"), to="half")
    assert_array_equal(backend.get(found).reshape(heads, 8) % 8, [[0, 2, 4, 6, 1, 3, 5, 7]] * heads)
    assert_array_equal(backend.get(rw.permute_weights(found, rw.Rope(8), to="interleaved")), backend.get(rows))


@pytest.mark.parametrize(("pairing", "to"), [("half", "interleaved"), ("interleaved", "half"), ("half", "half")])
def test_scores_are_unchanged(pairing, to):
    rng = np.random.default_rng(0)
    rope = rw.Rope(16, rotary_dim=12, rotary_start=2, pairing=pairing)
    hidden, parameters = rng.standard_normal((5, 7)), [rng.standard_normal(s) for s in ((7, 64), 64, (7, 32), 32)]

    def scores(rope, wq, bq, wk, bk):
        q, k = rope(hidden @ wq + bq, hidden @ wk + bk, offset=3, layout="td")
        return np.einsum("sgrd,tgd->grst", q.reshape(5, 2, 2, 16), k.reshape(5, 2, 16))

    permuted = [rw.permute_weights(p, rope, to=to, axis=-1) for p in parameters]
    assert_allclose(scores(dataclasses.replace(rope, pairing=to), *permuted), scores(rope, *parameters), atol=1e-11)


def test_bad_weights():
    with pytest.raises(rw.RopeError, match="whole heads"):
        rw.permute_weights(np.zeros((12, 16)), rw.Rope(8), to="half")


def test_a_rope_of_the_whole_head_stays_so_under_replace():
    assert replace(rw.Rope(64), head_dim=128) == replace(rw.Rope(64, rotary_dim=64), head_dim=128) == rw.Rope(128)
    rope = rw.Rope(64)
    for changes in ({"head_dim": 128, "rotary_dim": rope.rotary_dim}, {"rotary_start": 0, "head_dim": 128}):
        assert replace(rope, **changes) == rw.Rope(128, rotary_dim=64)
    assert replace(rw.Rope(64, rotary_dim=32), head_dim=128).rotary_dim == 32


def test_a_length_may_be_an_array(backend):
    rope = rw.Rope(8, scaling=rw.DynamicNTK(2, 4))
    assert rope.at_length(backend.put([3, 9]).max() + 1) == rope.at_length(10)
