"""Families that spell their RoPE in keys of their own, and params.json."""

import json
import math

import numpy as np
import pytest

import ropewalk as rw
from ropewalk.checking.comparison import compare
from ropewalk.writers.config import native_context

L0 = "original_max_position_embeddings"
SIZES = {"hidden_size": 512, "num_attention_heads": 4, "num_hidden_layers": 2}
PARAMS = {"dim": 512, "n_heads": 4, "n_layers": 4}
YARN = {"factor": 36, "beta": 32, "alpha": 1, L0: 8192}
LATENT = {"qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "llama_4_scaling": {"beta": 0.1, L0: 8192}}
NEIGHBOURS = {"pairing": "interleaved"}


@pytest.mark.parametrize(
    ("name", "keys", "rope"),
    [
        ("nomic_bert", {"rotary_scaling_factor": 2, "max_trained_positions": 2048, "n_positions": 8192},
         rw.Rope(128, 1000, rw.DynamicNTK(2, 2048))),
        ("nomic_bert", {"rotary_emb_interleaved": True}, rw.Rope(128, 1000, **NEIGHBOURS)),
        ("nomic_bert", {"rotary_emb_interleaved": False, "rotary_emb_scale_base": None}, rw.Rope(128, 1000)),
        ("xlm-roberta", {"position_embedding_type": "rotary", "rotary_emb_base": 20000}, rw.Rope(128, 20000)),
        ("baichuan", {"hidden_size": 4096, "num_attention_heads": 32}, rw.Rope(128)),
        ("internlm", {"rotary": {"base": 5e4, "type": "origin"}}, rw.Rope(128, 5e4)),
        ("openelm", {"rope_freq_constant": 5e4, "rope_max_length": 4096}, rw.Rope(128, 5e4)),
        ("phi3small", {"rope_embedding_base": 5e4, "rope_position_scale": 1.0}, rw.Rope(128, 5e4)),
        ("minimax_m2", {"attn_type_list": [1, 1], "rope_theta": 1e4}, rw.Rope(128)),
        ("minimax_m1", {"attn_type_list": [0, 1], "rotary_dim": 64}, rw.Rope(128, rotary_dim=64)),
        ("deepseek_v3", {"rope_scaling": {"type": "deepseek_yarn", "factor": 128, L0: 8192, "mscale_all_dim": 1,
                                          "apply_yarn_scaling": False}},
         rw.Rope(64, scaling=rw.YaRN(128, 8192, amplitude=1, mscale_all_dim=1), **NEIGHBOURS)),
    ],
)  # fmt: skip
def test_own_keys(name, keys, rope):
    assert rw.load(SIZES | {"model_type": name} | keys) == rope


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("baichuan", {"hidden_size": 5120}, "does not use RoPE"),
        ("baichuan", {}, "may not use RoPE"),
        ("xlm-roberta", {}, "does not use RoPE"),
        ("bert", {"position_embedding_type": "rotary", "rope_theta": 1e4}, "not a known RoPE family.*pairing="),
        ("nemotron_h", {"use_rope": True}, "use_rope.*never rotates"),
        ("nomic_bert", {"rotary_emb_scale_base": 512}, "rotary_emb_scale_base.*: if the model's code ignores"),
        ("internlm", {"rotary": {"base": 1e4, "type": "dynamic"}}, "rotary.type.*scaling="),
        ("phi3small", {"rope_position_scale": 0.5}, "rope_position_scale"),
    ],
)
def test_refusals(name, keys, message):
    with pytest.raises(rw.RopeError, match=message):
        rw.load(SIZES | {"model_type": name} | keys)


def test_an_outer_fraction_is_for_gemma4s_proportional_layers():
    ropes = rw.load_layers({"model_type": "gemma4_text", "num_hidden_layers": 6, "partial_rotary_factor": 0.5})
    assert ropes[4:] == [rw.Rope(256), rw.Rope(512, 1e6, rw.Proportional(0.5))]


def test_gtes_ntk_slows_the_whole_ladder():
    rope = rw.load(SIZES | {"model_type": "new", "rope_theta": 2e4, "rope_scaling": {"type": "ntk", "factor": 8}})
    np.testing.assert_allclose(rope.inv_freq, 160000 ** -(np.arange(64) / 64) / 8 ** (2 / 128), rtol=1e-12)


def test_the_first_qwen(backend):
    rope = rw.load(SIZES | {"model_type": "qwen", "seq_length": 2048, "use_dynamic_ntk": True, "use_logn_attn": True})
    for length in (1, 2048, 2049, 4096, 4097, 20000):
        alpha = max(2 ** math.ceil(math.log2(length / 2048) + 1) - 1, 1)
        np.testing.assert_allclose(rope.at_length(length).inv_freq, rw.Rope(128, 1e4 * alpha ** (128 / 126)).inv_freq)
    positions = [-3, 0, 2047, 2048, 30000]
    expected = [math.log(p + 1, 2048) if p >= 2048 else 1 for p in positions]
    np.testing.assert_allclose(backend.get(rope.query_scale(backend.put(positions))), expected, rtol=1e-6)
    with pytest.raises(rw.RopeError, match="cannot express"):
        rope.to_config()


@pytest.mark.parametrize(
    ("keys", "rope"),
    [
        ({"multiple_of": 256}, rw.Rope(128, **NEIGHBOURS)),
        ({"rope_theta": 5e5, "use_scaled_rope": True}, rw.Rope(128, 5e5, rw.Llama3(8, 8192), **NEIGHBOURS)),
        ({"hidden_dim": 64, "sliding_window": 4096}, rw.Rope(128, **NEIGHBOURS)),
        ({"hidden_dim": 64, "head_dim": 64, "moe": {"num_experts": 8}}, rw.Rope(64, 1e6, **NEIGHBOURS)),
        ({"rope_theta": 1e6, "yarn": YARN}, rw.Rope(128, 1e6, rw.YaRN(36, 8192), **NEIGHBOURS)),
        ({"rope_theta": 1e4, "yarn": YARN | {"apply_scale": False}, **LATENT},
         rw.Rope(64, 1e4, rw.YaRN(36, 8192, amplitude=1), query_scaling=(0.1, 8192), **NEIGHBOURS)),
    ],
)  # fmt: skip
def test_params_json(tmp_path, keys, rope):
    (tmp_path / "params.json").write_text(json.dumps(PARAMS | keys))
    assert rw.load_layers(tmp_path) == rw.load_layers(tmp_path, **NEIGHBOURS) == [rope] * 4


def test_mistrals_latent_attention_moves_the_gain_to_the_softmax():
    rope = rw.load(PARAMS | LATENT | {"yarn": YARN})
    assert (rope.amplitude, rope.softmax_scale_factor) == pytest.approx((1, (1 + 0.1 * math.log(36)) ** 2))
    with pytest.raises(rw.RopeError, match=r"yarn\.gamma"):
        rw.load(PARAMS | {"yarn": YARN | {"gamma": 2}})


def test_llama4s_params():
    ropes = rw.load_layers(PARAMS | {"rope_theta": 5e5, "use_scaled_rope": True, "nope_layer_interval": 4})
    assert ropes == [rw.Rope(128, 5e5, rw.Llama3(16, 8192, 1, 1), **NEIGHBOURS)] * 3 + [None]


def test_deepseeks_own_format_is_not_taken_for_mistrals():
    with pytest.raises(rw.RopeError, match="no model_type"):
        rw.load(PARAMS | {"inter_dim": 64, "qk_rope_head_dim": 64})


def test_params_json_rotates_like_its_conversion(tmp_path):
    (tmp_path / "params.json").write_text(json.dumps(PARAMS | {"rope_theta": 5e5, "use_scaled_rope": True}))
    scaling = {"rope_type": "llama3", "factor": 8, L0: 8192}
    config = SIZES | {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": scaling}
    (tmp_path / "config.json").write_text(json.dumps(config))
    comparison = compare(tmp_path, tmp_path / "params.json")
    assert not comparison.differences
    assert "permutes" in comparison.notes[0]


def test_params_json_is_not_extended_with_keys_that_its_code_would_ignore():
    with pytest.raises(rw.RopeError, match=r"only a text model's config\.json"):
        native_context(PARAMS | {"multiple_of": 256, "max_seq_len": 2048})
