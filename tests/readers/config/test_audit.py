"""No key that may bear on positions is dropped, and advice leads to the right rope."""

import copy
import random

import pytest
import transformers
from transformers import CONFIG_MAPPING

import ropewalk as rw
from ropewalk.readers import read
from ropewalk.readers.families import table

L0 = "original_max_position_embeddings"
YARN = {"type": "yarn", "factor": 16, L0: 8192}
LLAMA = {"model_type": "llama", "head_dim": 128, "num_hidden_layers": 4, "rope_theta": 1e4}
NOVEL = LLAMA | {"model_type": "novel"}

PLAUSIBLE = {
    **dict.fromkeys(["rope_base", "rotary_base", "ropeTheta", "rope_freq_base", "theta", "rope_theta_local"], 777.0),
    **dict.fromkeys(["rope_local_base_freq", "global_rope_theta", "rotary_emb_base", "rope_theta"], 777.0),
    **dict.fromkeys(["rope_factor", "rope_scale", "ntk_alpha", "rope_ratio", "compress_pos_emb", "scaling_factor"], 3),
    **dict.fromkeys(["rotary_scaling_factor", "rotary_emb_scale_base", "yarn_beta_fast", "nope_layer_interval"], 3),
    **dict.fromkeys(["full_attention_interval", "sliding_window_pattern", "attn_layer_period", "layer_group_size"], 3),
    **dict.fromkeys(["rotary_percentage", "rope_pct", "partial_rotary_factor", "rotary_fraction"], 0.75),
    **dict.fromkeys(["rotary_dim", "rope_dim", "qk_rope_head_dim"], 8),
    **dict.fromkeys(["alibi", "use_alibi", "use_dynamic_ntk", "use_scaled_rope", "rope_3d", "use_logn_attn"], True),
    **dict.fromkeys(["rope_interleave", "rope_traditional", "rotary_emb_interleaved", "mla_use_nope", "xpos"], True),
    **dict.fromkeys(["use_rope", "rotary", "is_neox_style", "apply_yarn_scaling", "rope_interleaved"], False),
    **dict.fromkeys(["attn_type_list", "no_rope_layers", "rope_layers", "hybrid_layer_pattern"], (1, 0, 0, 1)),
    **dict.fromkeys(["mrope_section", "xdrope_section", "axes_dims_rope", "full_attn_idxs"], (2, 3, 3)),
    **dict.fromkeys(["position_embedding_type", "positional_encoding", "pos_emb"], "alibi"),
    "hybrid_override_pattern": "M*M*",
    "rope_type": "yarn",
}
VALID = [
    *(
        {"model_type": name, "num_hidden_layers": 4}
        for name in ("llama", "qwen3", "gemma3_text", "deepseek_v3", "gptj")
    ),
    *({"model_type": name, "num_hidden_layers": 4} for name in ("cohere2", "qwen3_next", "qwen2_vl_text", "pixtral")),
    LLAMA | {"rope_scaling": YARN},
    {"dim": 512, "n_heads": 4, "n_layers": 4, "multiple_of": 256},
    {"_class_name": "FluxTransformer2DModel"},
]


def placed(config, key, value, place):
    return {
        "top": config | {key: value},
        "nested": config | {"attn_config": {key: value}},
        "deep": config | {"model": {"blocks": [{"attention": {key: value}}]}},
        "layer": config | {"per_layer_config": {"3": {key: value}}},
        "dict": config | {"rope_scaling": config.get("rope_scaling", {}) | {key: value}},
        "wrapper": {"model_type": "llava", key: value, "text_config": config},
    }[place]


@pytest.mark.parametrize("place", ["top", "nested", "deep", "layer", "dict", "wrapper"])
def test_an_added_key_changes_the_result_or_is_refused_or_is_listed_as_inert(place):
    rng, outcomes = random.Random(place), set()
    for config in VALID[: 10 if place == "wrapper" else None]:
        before = read(config).layers
        for key, value in rng.sample(sorted(PLAUSIBLE.items()), 40):
            try:
                reading = read(placed(config, key, list(value) if isinstance(value, tuple) else value, place))
            except rw.RopeError as error:
                assert key in str(error) or key == "rope_type" or "must add up" in str(error), (config, key)
                outcomes.add("refused")
                continue
            shown = [*reading.inert, *reading.notes, *(o.source for g in reading.groups for o in g.origins.values())]
            # A key of one layer that repeats what holds already is used, though the first layer's origin is shown.
            repeats = (place, key) == ("layer", "rope_interleave") and "interleaved" in repr(before[3])
            assert reading.layers != before or repeats or any(key in text for text in shown), (config, key)
            outcomes.add("read")
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize(
    "keys",
    [
        {"alibi": True}, {"attn_config": {"alibi": True}}, {"position_embedding_type": "alibi"}, {"use_rope": False},
        {"rope_interleaved": True}, {"is_neox_style": False}, {"rope_freq_base": 5e5}, {"rope_local_base_freq": 5e5},
        {"rope_ratio": 4}, {"attn_type_list": [0, 1, 0, 1]}, {"linear_attn_config": {"full_attn_layers": [1]}},
        {"block_configs": [{"attention": {"no_op": True}}]}, {"per_layer_config": {"1": {"rope_scaling": YARN}}},
        {"yarn": {"factor": 4}}, {"mrope_section": [16, 24, 24]}, {"qk_rope_head_dim": 64}, {"use_dynamic_ntk": True},
        {"rope_scaling": {"interleaved": True}}, {"rope_parameters": {"full_attention": {}, "yarn": {"factor": 4}}},
    ],
    ids=str,
)  # fmt: skip
def test_keys_that_would_matter_are_refused(keys):
    with pytest.raises(rw.RopeError, match=next(iter(keys))):
        rw.load_layers(LLAMA | keys)


def test_inert_keys_are_listed():
    keys = {
        "alibi": False, "rope_interleaved": False, "use_rope": True, "position_embedding_type": "rope",
        "rope_freq_base": 1e4, "rope_max_length": 4096, "vision_rope_theta": 100, "sliding_window_pattern": 4,
    }  # fmt: skip
    others = {"vision_config": {"rope_theta": 9}, "quantization_config": {"rotary_emb": 1}, "routed_scaling_factor": 2}
    reading = read(LLAMA | keys | others)
    assert (reading.shared(), reading.inert.keys()) == (rw.Rope(128), keys.keys())


def test_an_override_settles_only_what_it_names():
    config = LLAMA | {"rope_freq_base": 5e5, "rope_traditional": True}
    with pytest.raises(rw.RopeError, match="pass base= and pairing="):
        rw.load(config)
    with pytest.raises(rw.RopeError, match=r"^'rope_traditional' = True may"):
        rw.load(config, base=5e5)
    assert rw.load(config, base=5e5, pairing="interleaved") == rw.Rope(128, 5e5, pairing="interleaved")
    own = LLAMA | {"rope_scaling": {"type": "novel", "gamma": 2}}
    assert rw.load(own, scaling=rw.Linear(2)).scaling == rw.Linear(2)
    own["rope_scaling"]["xdrope_section"] = [16] * 4
    with pytest.raises(rw.RopeError, match="xdrope_section"):
        rw.load(own, scaling=rw.Linear(2))


@pytest.mark.parametrize(
    "keys",
    [
        {"attn_type_list": [0, 1, 0, 1]},
        {"position_embedding_type": "alibi"},
        {"layer_types": ["sliding_attention", "full_attention"] * 2},
        {"spatial_patch_size": 16, "vocab_size": 9},
        {"mamba_d_state": 16},
        {"no_rope_layers": []},
    ],
    ids=str,
)
def test_no_override_is_advised_or_accepted_where_it_would_not_be_enough(keys):
    for options in ({}, {"pairing": "half"}):
        with pytest.raises(rw.RopeError, match=next(iter(keys))) as caught:
            rw.load_layers(NOVEL | keys, **options)
        assert "pass " not in str(caught.value)


def test_an_unknown_familys_sections_need_their_order():
    with pytest.raises(rw.RopeError, match="pass axes="):
        rw.load(NOVEL | {"rope_scaling": {"mrope_section": [24, 20, 20]}}, pairing="half")


def test_a_wrappers_keys_may_repeat_the_text_models_but_not_contradict_them():
    config = {"model_type": "llava", "rope_theta": 1e4, "rope_scaling": {"type": "default"}, "text_config": LLAMA}
    assert rw.load(config) == rw.Rope(128)
    with pytest.raises(rw.RopeError, match=r"rope_scaling.*disagrees with text_config"):
        rw.load(config | {"rope_scaling": YARN})


def own_code(module, config):
    return config | {"auto_map": {"AutoConfig": "configuration.Config", "AutoModelForCausalLM": f"{module}.Model"}}


def test_a_checkpoints_own_code_need_not_scale_as_its_family_does():
    for module in ("modeling_llama", "owner/name--modeling_flash_llama"):
        assert rw.load(own_code(module, LLAMA)) == rw.Rope(128)
        config = own_code(module, LLAMA | {"rope_scaling": YARN})
        with pytest.raises(rw.RopeError, match=r"auto_map.*pass scaling="):
            rw.load(config)
    assert rw.load(config, scaling=rw.Linear(2)).scaling == rw.Linear(2)
    assert rw.load(transformers.LlamaConfig.from_dict(copy.deepcopy(config))).scaling == rw.YaRN(16, 8192)
    deepseek = {"model_type": "deepseek_v3", "rope_scaling": YARN}
    assert rw.load(own_code("modeling_deepseek", deepseek)) == rw.load(deepseek)
    with pytest.raises(rw.RopeError, match="auto_map"):
        rw.load(own_code("modeling_deepseek_long", deepseek))


def test_yarn_mistrals_code_has_its_own_ramp_and_gain():
    rope = rw.load(own_code("modeling_mistral_yarn", LLAMA | {"model_type": "mistral", "rope_scaling": YARN}))
    assert (rope.amplitude, rope.inv_freq[32]) == pytest.approx((1.1940812, 0.005))


def test_no_stock_config_is_refused_for_its_keys():
    known = table()
    for name in CONFIG_MAPPING:
        if name in known.families or name in known.wrappers:
            try:
                config = CONFIG_MAPPING[name]().to_dict()
            except Exception:  # some have no default, or need another package
                continue
            try:
                rw.load_layers(config)
            except rw.RopeError as error:
                assert not any(text in str(error) for text in ("may bear on", "disagrees", "unknown key")), name
