"""`Rope` as a value."""

from dataclasses import replace

import ropewalk as rw


def test_a_rope_of_the_whole_head_stays_so_under_replace():
    assert replace(rw.Rope(64), head_dim=128) == replace(rw.Rope(64, rotary_dim=64), head_dim=128) == rw.Rope(128)
    rope = rw.Rope(64)
    for changes in ({"head_dim": 128, "rotary_dim": rope.rotary_dim}, {"rotary_start": 0, "head_dim": 128}):
        assert replace(rope, **changes) == rw.Rope(128, rotary_dim=64)
    assert replace(rw.Rope(64, rotary_dim=32), head_dim=128).rotary_dim == 32


def test_a_length_may_be_an_array(backend):
    rope = rw.Rope(8, scaling=rw.DynamicNTK(2, 4))
    assert rope.at_length(backend.put([3, 9]).max() + 1) == rope.at_length(10)
