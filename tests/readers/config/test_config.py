"""What a config's keys mean. The first tests are inputs that other RoPE code has got wrong."""

import copy
from dataclasses import dataclass

import numpy as np
import pytest

import ropewalk as rw
from ropewalk.readers import read
from ropewalk.scaling import registered

L0, MAX = "original_max_position_embeddings", "max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, L0: 32768}
MLA = {"type": "yarn", "factor": 40, L0: 4096, "mscale": 1, "mscale_all_dim": 1}
FACTORS = {"short_factor": [1] * 48, "long_factor": [4] * 48}


def config(model_type="llama", **keys):
    return {"model_type": model_type, "head_dim": 128, "num_hidden_layers": 4, **keys}


def qwen(**inner):
    return config("qwen3", rope_theta=1e6, max_position_embeddings=40960, rope_scaling=YARN | inner)


def close(value):
    return pytest.approx(value, rel=2e-6)


def test_an_explicit_factor_beats_the_ratio_of_lengths():
    rope = rw.load(qwen())
    assert (rope.amplitude, rope.inv_freq[63]) == (close(1.138629), close(3.102344e-7))
    assert rw.load(qwen(factor=None)).scaling.factor == 1.25


def test_the_inner_base_wins_and_the_outer_is_shown():
    reading = read(config(rope_theta=1e4, rope_parameters={"rope_theta": 5e5}))
    assert reading.shared().inv_freq[1] == close(0.814617)
    assert reading.notes == ("rope_theta = 10000.0 is overridden by rope_parameters.rope_theta = 500000.0",)


def test_rotary_dim_narrows_the_ladder():
    rope = rw.load(config("minimax_m2", rotary_dim=64, rope_theta=1e4))
    assert rope.inv_freq[1] == close(0.749894)
    x = np.zeros((1, 1, 128))
    x[..., 0], x[..., 64:] = 1, 2
    turned = rope(x, offset=1, layout="thd")[0, 0]
    assert np.flatnonzero(turned[:64]).tolist() == [0, 32]
    assert (turned[64:] == 2).all()


@pytest.mark.parametrize(
    ("source", "wrong", "meant"),
    [
        (qwen(beta_fats=32), "beta_fats", "beta_fast"),
        (qwen(rope_thetta=1e6), "rope_thetta", "rope_theta"),
        (qwen(Factor=2), "Factor", "factor"),
        (qwen(rope_type="yran"), "yran", "yarn"),
        (config(rope_thetta=1e6), "rope_thetta", "rope_theta"),
        (config(rope_scalling=YARN), "rope_scalling", "rope_scaling"),
        (config("gemma3_text", rope_parameters={"sliding_attention": {"rope_tehta": 1e4}}), "rope_tehta", "rope_theta"),
    ],
)
def test_a_misspelling_is_refused_with_the_nearest_key(source, wrong, meant):
    with pytest.raises(rw.RopeError, match=f"{wrong}'.*'{meant}'"):
        rw.load_layers(source)


def test_yarn_survives_partial_rotary_and_sections():
    inner = YARN | {L0: 262144, "rope_theta": 1e6, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
    rope = rw.load(config("qwen3_5_text", head_dim=256, rope_parameters=inner))
    assert (rope.inv_freq[31], rope.amplitude) == (close(3.849816e-7), close(1.138629))
    x, positions = np.random.default_rng(0).normal(size=(3, 1, 256)), np.array([0, 9, 70000])
    flat = rw.Rope(256, 1e6, rw.YaRN(4, 262144), rotary_dim=64)
    expected = flat(x, positions=positions, layout="thd")
    np.testing.assert_allclose(rope(x, positions=np.stack([positions] * 3), layout="thd"), expected, atol=1e-12)


@pytest.mark.parametrize("spelled", ["longrope", "su", "yarn"])
def test_phi_reads_alike_in_both_schemas(spelled):
    old = config(
        "phi3", head_dim=96, rope_theta=1e4, rope_scaling={"type": spelled, **FACTORS}, **{L0: 4096, MAX: 131072}
    )
    new = config("phi3", head_dim=96, rope_parameters={"rope_type": "longrope", "rope_theta": 1e4, L0: 4096, **FACTORS})
    assert rw.load(old) == rw.load(new | {MAX: 131072})
    assert rw.load(old).at_length(1).amplitude == close(1.190238)


def test_only_latent_attention_takes_the_softmax_factor():
    deepseek = rw.load(config("deepseek_v3", qk_rope_head_dim=64, rope_scaling=MLA))
    assert (deepseek.head_dim, deepseek.amplitude, deepseek.softmax_scale_factor) == (64, 1, close(1.873854))
    ministral = rw.load(config("ministral3", rope_parameters=MLA | {"factor": 16, "llama_4_scaling_beta": 0.1}))
    assert (ministral.amplitude, ministral.softmax_scale_factor, ministral.query_scaling) == (1, 1, (0.1, 4096))


@pytest.mark.parametrize(
    ("inner", "amplitude"),
    [
        ({"attn_factor": 0.8782488562869419}, 1),
        ({"attention_factor": 2}, 2),
        ({"attention_factor": 2, "attn_factor": 3}, 6),
        ({"apply_yarn_scaling": False}, 1),
        ({"mscale": 2}, 1.138629),
        ({"mscale": 2, "rope_type": "deepseek_yarn"}, 1.277259),
        ({"mscale_all_dim": 1, "rope_type": "deepseek_yarn"}, 1),
        ({"mscale": 2, "mscale_all_dim": 1}, 1.277259 / 1.138629),
    ],
)
def test_yarn_amplitude(inner, amplitude):
    assert rw.load(qwen(**inner)).amplitude == close(amplitude)


def test_an_unrounded_ramp():
    rope = rw.load(
        config(
            "gpt_oss", head_dim=64, rope_theta=150000, rope_scaling=YARN | {"factor": 32, L0: 4096, "truncate": False}
        )
    )
    assert (rope.inv_freq[17], rope.amplitude) == (close(1.293187e-4), close(1.346574))


def test_a_flat_dict_covers_olmo3s_full_layers_only():
    *sliding, full = rw.load_layers(config("olmo3", rope_scaling=YARN | {"factor": 8}))
    assert [rope.scaling for rope in sliding] == [None] * 3
    assert full.amplitude == close(1.207944)


def test_dynamic_scaling_starts_at_the_maximum():
    rope = rw.load(config(max_position_embeddings=2048, rope_scaling={"type": "dynamic", "factor": 2, L0: 512}))
    assert rope.at_length(4096).inv_freq[1] == close(30527.737 ** (-1 / 64))


def test_llama3():
    rope = rw.load(config(rope_theta=5e5, rope_scaling={"rope_type": "llama3", "factor": 8, L0: 8192}))
    assert rope.inv_freq[63] == close(3.068926e-7)


def test_sections_with_interleaved_pairs():
    rope = rw.load(config("glm4v", head_dim=8, rope_scaling={"type": "default", "mrope_section": [2, 1, 1]}))
    turned = rope(np.eye(8)[:1, None], positions=np.ones((3, 1), dtype=int), layout="thd")
    assert turned[0, 0, :2] == pytest.approx([0.540302, 0.841471], abs=1e-6)


def test_the_original_length_outside_wins_and_the_maximum_stands_in():
    assert rw.load(qwen() | {L0: 100}).scaling.original_length == 100
    assert rw.load(qwen(**{L0: None})).scaling.original_length == 40960


def test_rope_scaling_replaces_the_scheme_but_not_the_base():
    reading = read(config(rope_parameters={"rope_type": "default", "rope_theta": 5e5}, rope_scaling=YARN))
    assert reading.shared() == rw.Rope(128, 5e5, rw.YaRN(4, 32768))
    assert "loses rope_parameters.rope_theta" in reading.differences[0]


def test_a_key_of_another_scheme_is_inert_and_said_so():
    reading = read(config(rope_scaling={"type": "linear", "scaling_factor": 2, "beta_fast": 8, "finetuned": True}))
    assert reading.shared().scaling == rw.Linear(2)
    assert reading.notes == ("rope_scaling.beta_fast = 8 has no effect here",)


@pytest.mark.parametrize(
    ("source", "named"),
    [
        (qwen(attn_factor=0.9), "attn_factor"),
        (qwen(extrapolation_factor=0.5), "extrapolation_factor"),
        (qwen(rope_type="YaRN"), "'YaRN'"),
        (config(partial_rotary_factor=0.5), "partial_rotary_factor"),
        (config(rope_scaling={"type": "dynamic", "alpha": 8}), "alpha"),
        (config("gptj", head_dim=None, rope_theta=5e4), "rope_theta"),
        (config("olmo3", rope_theta=1e4), "rope_theta"),
        (config("olmo3", rope_parameters=YARN), "rope_parameters"),
        (config("apertus", rope_theta=1e4), "rope_theta"),
        (config("deepseek_v2", rope_interleave=False), "rope_interleave"),
        (config("dbrx", attn_config={"rope_theta": 5e5}), "attn_config"),
        (config("phi3", head_dim=96, rope_scaling={"type": "longrope", L0: 512, **FACTORS}), L0),
        (config("phimoe", head_dim=96, rope_scaling={"type": "longrope", L0: 512, **FACTORS}), "long_factor"),
        (config("olmo3", rope_scaling=YARN | {"truncate": False}), "truncate"),
    ],
)
def test_says_where_transformers_differs(source, named):
    (difference,) = read(source).differences
    assert named in difference


@pytest.mark.parametrize(
    "source",
    [qwen(), qwen(attn_factor=1), config(partial_rotary_factor=1.0), config("phi", partial_rotary_factor=0.25)],
)
def test_no_difference_is_claimed_where_there_is_none(source):
    assert read(source).differences == ()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"head_dim": 64}, "no model_type.*pairing="),
        (config("lama"), "'lama'.*'llama'.*pairing="),
        (config("gpt2"), "does not use RoPE"),
        (config("sam3_vit_model"), "not a text model"),
        (config("nemotron_h", rope_theta=1e4), "does not use RoPE: nemotron_h attention never rotates"),
        (config("falcon", alibi=True), "alibi is True"),
        (config("gemma3_text", num_hidden_layers=6), "load_layers"),
        (config("smollm3"), "3: no rotation.*load_layers"),
        ({"model_type": "llava"}, "no text_config"),
        (config(rope_scaling={"factor": 4}), "no rope_type"),
        (config(rope_scaling={"type": "linear"}), "no factor"),
        (config(rope_scaling={"type": "yarn"}), "no factor"),
        (config(rope_scaling="yarn"), "rope_scaling must be an object"),
        (config(rope_theta="1e6"), "rope_theta must be a number"),
        (config(rope_theta=float("nan")), "rope_theta must be finite"),
        (config(head_dim=64.5), "head_dim must be an integer"),
        (config(partial_rotary_factor=25), "partial_rotary_factor must be at most 1"),
        (qwen(truncate="false"), "truncate must be True or False"),
        (config("smollm3", no_rope_layers=[1, 0]), "2 entries for 4 layers"),
        (config("cohere2", layer_types=["slidng_attention"] * 4), "slidng_attention"),
        (config("gemma3_text", layer_types=["slidng_attention"] * 4), "slidng_attention'.*'sliding_attention'"),
        (config("chatglm", rope_ratio=16, seq_length=32768), r"Linear\(16\)"),
        (config("qwen2_vl", rope_scaling={"mrope_section": [1, 2, 3]}), "add up to the 64"),
        (config("olmo3", rope_parameters={"full_attention": {}}), "nothing for 'sliding_attention'"),
        (config("olmo3", rope_parameters={"full_attention": {}, "sliding_attention": {}, "factor": 2}), "beside"),
    ],
)
def test_errors_name_the_cause(source, message):
    with pytest.raises(rw.RopeError, match=message):
        rw.load(source)


def test_load_passes_over_layers_without_self_attention():
    source = config("qwen3_next")
    assert rw.load_layers(source) == [None, None, None, rw.load(source)]


def test_text_configs_are_found_at_any_depth():
    text = {"head_dim": 128, "num_hidden_layers": 2, "rope_theta": 5e4}
    deep = {"model_type": "qwen2_5_omni", "talker_config": config(), "thinker_config": {"text_config": text}}
    assert rw.load(deep) == rw.Rope(128, 5e4, axes=rw.mrope([16, 24, 24]))
    assert rw.load({"model_type": "somebodys_vlm", "llm_config": config("glm4")}).pairing == "interleaved"
    assert rw.load({"model_type": "voxtral", "text_config": {"model_type": "llama"}}).base == 1e8


def test_an_unknown_model_in_a_known_wrapper_is_not_guessed():
    with pytest.raises(rw.RopeError, match="pairing="):
        rw.load({"model_type": "llava", "text_config": config("novel")})


def test_overrides_fill_in_and_replace():
    assert rw.load({"rope_theta": 5e4}, pairing="interleaved", head_dim=32) == rw.Rope(32, 5e4, pairing="interleaved")
    assert rw.load(config("phi"), head_dim=64).rotary_dim == 32
    assert rw.load(qwen(), scaling=None, base=100, rotary_start=64) == rw.Rope(128, 100, rotary_start=64)
    assert rw.load(qwen(), pairing=None) == rw.load(qwen())
    assert read(qwen(), reverse=True).groups[0].origins["reverse"] == (True, "override")
    with pytest.raises(TypeError, match=r"paring=.*pairing="):
        rw.load(qwen(), paring="half")
    with pytest.raises(TypeError, match="head_dim"):
        rw.load(qwen(), head_dim="64")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"num_hidden_layers": 2}, "head_dim="),
        ({"head_dim": 64}, "may not use RoPE.*base="),
        ({"head_dim": 64, "rope_theta": 1e4}, "num_hidden_layers"),
        (config("novel", rope_embedding_base=1e6), "rope_embedding_base.*base="),
        (config("novel", rope_local_base_freq=1e4), "no layer_types"),
    ],
)
def test_an_unknown_family_gets_no_silent_defaults(source, message):
    with pytest.raises(rw.RopeError, match=message):
        rw.load_layers(source, pairing="half")


def test_the_source_is_left_as_it_was():
    source = {
        "model_type": "gemma3",
        "text_config": {"rope_scaling": {"type": "linear", "factor": 8, "attn_factor": 2}},
    }
    before = copy.deepcopy(source)
    rw.load_layers(source)
    assert source == before


def test_a_users_scheme():
    @dataclass(frozen=True)
    class Floored(rw.Scaling):
        floor: float
        skip: int = 0
        marks: tuple = ()

        def stretch(self, ladder):
            return np.maximum(ladder.inv_freq, self.floor), 1.0

    try:
        rw.register("Floored")(Floored)
        inner = {"rope_type": "floored", "floor": 0.5, "skip": 2.0, "marks": [1, 2]}
        rope = rw.load(config(rope_scaling=inner))
        assert repr(rope.scaling) == repr(Floored(0.5, 2, (1, 2)))
        assert rw.load(config(rope_parameters=rope.to_config())) == rope
        for change, message in [
            ({"flor": 1}, "flor'.*'floor'"),
            ({"floor": None}, "no floor"),
            ({"floor": "x"}, "must be a number"),
        ]:
            with pytest.raises(rw.RopeError, match=message):
                rw.load(config(rope_scaling=inner | change))
    finally:
        registered.pop("floored")
