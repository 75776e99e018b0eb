"""Stepwise scaling against stock transformers at each step's factor."""

from functools import partial

import pytest
from hf.common import by_recomputation, chunked, close, differs, logits
from hf.tiny import TRAINED, build, rope, tokens

import ropewalk as rw


def yarn_at(end, trained=TRAINED, **keys):
    return rope("yarn", factor=end / trained, original_max_position_embeddings=trained, **keys)


@pytest.mark.parametrize(
    ("family", "parameters"),
    [
        ("llama", yarn_at),
        ("cohere", yarn_at),
        ("gpt_neox", yarn_at),
        ("nanochat", yarn_at),
        ("deepseek_v3", lambda end: yarn_at(end, TRAINED // 2, mscale=1.0, mscale_all_dim=1.0)),
    ],
)
def test_each_step_is_stock_yarn(family, parameters):
    ids = tokens(48)
    extended = rw.extend(build(family, num_hidden_layers=1, **parameters(TRAINED)), 48, "stepwise")
    close(logits(extended, ids), by_recomputation(family, ids, parameters))


def test_closely_spaced_pairs_end_the_ramp_an_octave_early():
    ids = tokens(40)
    for scaling, beta_slow in [("stepwise", 2), (rw.DynamicYaRN(TRAINED), 1)]:
        model = rw.extend(build(num_hidden_layers=1, head_dim=64), 40, scaling)
        close(logits(model, ids), by_recomputation("llama", ids, partial(yarn_at, beta_slow=beta_slow), head_dim=64))


def test_shipped_dynamic_ntk_gets_a_consistent_cache():
    settings, ids = rope("dynamic", factor=2.0), tokens(48)
    model = rw.extend(build(num_hidden_layers=1, **settings), 64, rw.DynamicNTK(2, TRAINED))
    expected = by_recomputation("llama", ids, lambda end: rope(base=1e4 * (2 * end / TRAINED - 1) ** (16 / 14)))
    close(chunked(model, ids, 1)[0], expected)
    differs(chunked(build(num_hidden_layers=1, **settings), ids, 1)[0], expected)
