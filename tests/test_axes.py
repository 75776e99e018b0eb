"""Positions for images and video, and a scheme for each axis."""

import math
import pickle

import numpy as np
import pytest
import torch
import transformers

import ropewalk as rw

AXES = rw.axial([16, 56, 56])


def test_a_grid_in_blocks():
    assert rw.grid_positions((1, 2, 4), merge=2)[1:].tolist() == [[0, 0, 1, 1] * 2, [0, 1, 0, 1, 2, 3, 2, 3]]
    with pytest.raises(rw.RopeError, match="multiples of merge=2"):
        rw.grid_positions((3, 4), merge=2)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize("seed", range(4))
def test_mrope_positions_equal_transformers(family, seed):
    rng, grids, rows = np.random.default_rng(seed), {1: [], 2: []}, []
    # Earlier releases let the text after a long video overlap its last frames.
    longest = 6 if tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27) else 1
    for _ in range(2):
        rows.append([0] * rng.integers(3))
        for kind in rng.permutation([1, 2, 2]):
            frames, high, wide = (rng.integers(1, longest + 1) if kind == 2 else 1, *rng.integers(1, 4, 2))
            grids[kind].append([frames, 2 * high, 2 * wide])
            rows[-1] += ([kind] * (high * wide) + [0] * (family == "qwen3_vl")) * frames + [0] * rng.integers(1, 3)
    width = max(map(len, rows))
    types = torch.tensor([[0] * (width - len(row)) + row for row in rows])
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])
    images, videos, seconds = torch.tensor(grids[1]), torch.tensor(grids[2]), torch.tensor([0.1, 0.5, 0.7, 2.0])
    config = transformers.AutoConfig.for_model(family, text_config={"num_hidden_layers": 1}, vision_config={"depth": 1})
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    timed = family == "qwen2_5_vl" and longest > 1
    expected, _ = model.get_rope_index(
        types, types, images, videos, attention_mask=mask, **{"second_per_grid_ts": seconds} if timed else {}
    )
    step = seconds * config.vision_config.tokens_per_second if timed else 1
    assert torch.equal(rw.mrope_positions(types, images, videos, merge=2, time_step=step, mask=mask), expected)


def test_mrope_positions_keep_their_framework(backend):
    types = backend.put([0, 2, 2, 0])
    positions = rw.mrope_positions(types, videos=[(2, 1, 1)], merge=1, time_step=5)
    assert type(positions) is type(types)
    assert backend.get(positions).tolist() == [[0, 1, 6, 7], [0, 1, 1, 7], [0, 1, 1, 7]]


@pytest.mark.parametrize(
    ("types", "images", "message"),
    [
        ([0, 1], None, "more tokens of type 1"),
        ([0, 1], [(1, 2, 2)] * 2, "more frames"),
        ([1, 0, 1], [(1, 4, 2)], "frame of 2 by 1"),
        ([0, 3], None, "0 for text"),
        ([1], [(2, 2)], r"\[count, 3\]"),
    ],
)
def test_grids_that_do_not_fit_the_tokens(types, images, message):
    with pytest.raises(rw.RopeError, match=message):
        rw.mrope_positions(types, images, merge=2)


def test_each_axis_is_scaled_as_a_rope_of_its_own():
    yarn, plain = rw.YaRN(4, 64), rw.Rope(128, 256, axes=AXES)
    rope = rw.Rope(128, 256, rw.PerAxis([None, yarn, rw.NTK(3)], amplitude=1.1), axes=AXES)
    parts = [plain.inv_freq[:8], rw.Rope(56, 256, yarn).inv_freq, rw.Rope(56, 256, rw.NTK(3)).inv_freq]
    assert (rope.inv_freq.tolist(), rope.amplitude) == (np.concatenate(parts).tolist(), 1.1)
    assert eval(repr(rope), vars(rw)) == pickle.loads(pickle.dumps(rope)) == rope
    shared = rw.Rope(12, scaling=rw.PerAxis([rw.Linear(2), None, None]), axes=rw.mrope([2, 2, 2], interleaved=True))
    assert (rw.Rope(12).inv_freq / shared.inv_freq).tolist() == [2, 1, 1, 2, 1, 1]


def test_riflex_keeps_one_pair_within_a_turn():
    plain = rw.Rope(128, 256, axes=AXES)  # HunyuanVideo's, whose fourth pair repeats after 50 frames
    expected = plain.inv_freq
    expected[3] = 0.9 * 2 * math.pi / 66
    for length, inv_freq in ((66, expected), (33, plain.inv_freq)):
        rope = rw.Rope(128, 256, rw.PerAxis([rw.RIFLEx(4, length), None, None]), axes=AXES)
        assert rope.inv_freq.tolist() == inv_freq.tolist()


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        (lambda: rw.PerAxis([None, None]), "2 schemes.*3 position axes"),
        (lambda: rw.PerAxis([rw.YaRN(4, 64), None, None]), "amplitude="),
        (lambda: rw.PerAxis([rw.DynamicNTK(2, 64), None, None]), "at_length"),
        (lambda: rw.PerAxis([rw.RIFLEx(9, 64), None, None]), "only 8 pairs"),
        (lambda: rw.RIFLEx(4, 64), "PerAxis"),
    ],
)
def test_bad_schemes(scheme, message):
    with pytest.raises(rw.RopeError, match=message):
        rw.Rope(128, scaling=scheme(), axes=AXES)


@pytest.mark.parametrize("batch", [1, 2, 3])
def test_axes_are_never_taken_for_rows(backend, batch):
    rope, positions = rw.Rope(8, axes=rw.axial([4, 4])), np.arange(5 * batch).reshape(batch, 5)
    x = backend.put(np.ones((batch, 5, 1, 8)), "float32")
    with pytest.raises(rw.RopeError, match=r"axes or rows.*\[axes, 1, S\]"):
        rope(x, positions=backend.put(np.zeros((2, 5), int)), layout="bshd")
    same, each = (rope(x, positions=backend.put([positions] * n), layout="bshd") for n in (1, 2))
    np.testing.assert_array_equal(backend.get(same), backend.get(each))
