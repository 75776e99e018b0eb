"""`permute_weights`."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ropewalk as rw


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
