"""The family table against the models of whichever transformers is installed."""

import json

import numpy as np
import pytest
import torch
import transformers
from packaging.version import Version
from probe_families.declared import default_text_config, try_config
from probe_families.observe import agrees, observe
from probe_families.probe import TABLE, UNRUNNABLE, is_text_model
from probe_families.tiny import build_config, tiny
from probe_families.trials import YARN, with_inner
from transformers import CONFIG_MAPPING

import ropewalk as rw
from ropewalk.readers import read
from ropewalk.readers.families import stated, table

FAMILIES, WRAPPERS = table().families, table().wrappers
INSTALLED, PROBED = Version(transformers.__version__), Version(json.loads(TABLE.read_bytes())["transformers"])
TEXT_TYPES = [name for name in CONFIG_MAPPING if name.lower() not in WRAPPERS and is_text_model(name)]
READABLE = [name for name in TEXT_TYPES if name.lower() in FAMILIES and not FAMILIES[name.lower()].refused]

CHANGED_IN = {
    "cohere_compass_text": ("5.21", "its sections were (height, width, time) runs over reordered frequencies"),
    "hy_v4": ("5.25", "it paired channels by halves"),
}
"""Types that rotated otherwise before a release of transformers. The table describes what they do since."""

OLDER_DEFAULT_TEXT = {
    "colpali": "gemma",  # the text model of its PaliGemma, and not that wrapper
    "granite4_vision": "llama",  # only without a text_config, which the reader refuses
    "pp_formulanet": "pp_formulanet",  # its text config had no type of its own
    # These could not be built without their parts.
    **dict.fromkeys(("encoder-decoder", "speech-encoder-decoder", "vision-encoder-decoder", "nougat")),
    **dict.fromkeys(("vision-text-dual-encoder", "musicgen", "musicgen_melody", "gemma4_unified_assistant")),
    **dict.fromkeys(("pe_video", "pe_audio_video")),
}
"""The default text model of a wrapper in releases before the table's, where it was another."""


def case(model_type):
    """A parameter that must fail on the releases that `CHANGED_IN` lists, and pass on all others."""
    release, reason = CHANGED_IN.get(model_type, ("0", ""))
    changed = pytest.mark.xfail(Version(release) > INSTALLED, reason=reason, raises=AssertionError, strict=True)
    return pytest.param(model_type, marks=changed)


RUNNABLE = [name for name in READABLE if name not in UNRUNNABLE]
SCALING_SOFTMAX = [name for name in RUNNABLE if FAMILIES[name.lower()].rotary_slice == "latent"] + ["ministral3"]


def assert_reproduced(config):
    family = FAMILIES[config["model_type"].lower()]
    observed = observe(config, axes=2 if family.axes == "alternating" else 0)
    assert agrees(rw.load_layers(config), observed, latent=family.rotary_slice == "latent")
    return observed


def test_the_table_covers_the_installed_text_models():
    assert len(READABLE) > (190 if INSTALLED >= PROBED else 160)
    for name in set(TEXT_TYPES) - set(READABLE):
        if name.lower() in FAMILIES:
            assert "refused" in stated()[name.lower()]
        else:
            assert INSTALLED != PROBED, name


def test_a_type_that_the_table_lacks_is_refused_or_leads_to_its_text_model():
    known = {name for section in table() for name in section}
    for name in CONFIG_MAPPING:
        if name.lower() in known and (name.lower() in FAMILIES or name not in TEXT_TYPES):
            continue
        try:
            reading = read(try_config(name) or {"model_type": name})
        except rw.RopeError:
            continue
        assert name not in TEXT_TYPES, name
        assert reading.why_no_rope or reading.model_type == read(default_text_config(name)[1]).model_type, name
    with pytest.raises(rw.RopeError, match="not a known RoPE family"):
        read(build_config({"model_type": "llama"}).to_dict() | {"model_type": "a_later_llama"})


@pytest.mark.parametrize("model_type", [case(name) for name in RUNNABLE])
def test_scores_match_the_models_attention(model_type):
    assert_reproduced(tiny(model_type))


@pytest.mark.parametrize("model_type", CHANGED_IN)
def test_a_change_between_releases_is_told_to_the_user(model_type):
    assert any(f"before {CHANGED_IN[model_type][0]}" in note for note in read({"model_type": model_type}).notes)


@pytest.mark.parametrize("model_type", [case(name) for name in SCALING_SOFTMAX])
def test_softmax_factor_matches_the_models_attention(model_type):
    yarn = {key: value for key, value in YARN.items() if "llama_4" not in key or "istral" in model_type}
    config = with_inner(tiny(model_type), **yarn)
    for rope, seen in zip(rw.load_layers(config), assert_reproduced(config).layers, strict=True):
        if rope is not None:
            assert seen.softmax_scale == pytest.approx(rope.softmax_scale_factor * seen.after.shape[-1] ** -0.5)


LINEAR = {"rope_type": "linear", "factor": 4.0}
FLAGS = [1, 0, 0, 1, 1, 0, 1]


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("gemma3_text", {"rope_scaling": LINEAR, "rope_local_base_freq": 500.0, "sliding_window_pattern": 3}),
        ("olmo3", {"rope_scaling": LINEAR}),
        ("modernbert", {"global_rope_theta": 700.0, "local_rope_theta": 90.0, "global_attn_every_n_layers": 2}),
        ("gemma4_text", {"head_dim": 32, "global_head_dim": 96}),
        ("gemma4_text", {"per_layer_config": {"5": {"head_dim": 64}, "06": {"head_dim": 64}}}),
        ("deepseek_v3", {"rope_interleave": False}),
        (
            "deepseek_v4",
            {
                "compress_ratios": [0, 0, 4, 128, 4, 0, 4, 0],
                "compress_rope_theta": 900.0,
                "qk_rope_head_dim": 32,
                "rope_scaling": {"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 256},
            },
        ),
        (
            "step3p5",
            {
                "layer_types": ["full_attention", "sliding_attention"] * 3 + ["full_attention"],
                "rope_scaling": LINEAR,
                "rope_theta": [5e4, 100.0] * 3 + [5e4],
                "partial_rotary_factors": [0.5, 1.0] * 3 + [0.5],
            },
        ),
        (
            "ultrabert",
            {"attention_windows": [64, 0, 0, 64, 64, 0, 64], "rope_theta": [50.0, 9e3, 9e3, 50.0, 50.0, 9e3, 50.0]},
        ),
        ("granite_swa", {"layer_rope_theta": [100.0, 0, 5e4, 100.0, 0, 0, 7e3]}),
        ("muse_glimmer_text", {"layer_rope_theta": [1e4 * flag for flag in FLAGS]}),
        ("muse_spark_text", {"layer_types": ["full_attention", "sliding_attention"] * 3 + ["full_attention"]}),
        ("ergo", {"rope_scaling": LINEAR}),
        (
            "ergo",
            {
                "rope_parameters": {
                    kind: LINEAR | {"rope_theta": 50.0} for kind in ("full_attention", "sliding_attention")
                }
            },
        ),
        ("molmo2_text", {"rope_scaling": LINEAR, "rope_scaling_layers": [1, 5]}),
        ("smollm3", {"no_rope_layers": FLAGS}),
        ("llama4_text", {"no_rope_layers": []}),
        ("exaone4", {"sliding_window": None, "layer_types": ["full_attention"] * 7}),
        ("cohere2", {"sliding_window_pattern": 2}),
        ("cohere2_moe", {"first_k_dense_replace": 2}),
        ("qwen3_next", {"full_attention_interval": 2}),
        ("mllama_text_model", {"cross_attention_layers": [0, 4]}),
        ("olmo_hybrid", {"rope_parameters": {"rope_theta": None}}),
        ("granitemoehybrid", {"position_embedding_type": "nope"}),
        ("zamba2", {"use_mem_rope": False}),
        ("falcon", {"alibi": True}),
        ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 300}),
        ("glm4_moe", {"head_dim": 42}),
        ("hunyuan_v1_dense", {"rope_scaling": {"type": "dynamic", "alpha": 1000.0, "factor": 1.0}}),
        ("qwen2_vl_text", {"rope_scaling": {"type": "mrope", "mrope_section": [4, 40, 20]}}),
        ("qwen3_vl_text", {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 30, 32]}}),
        ("llama", {"max_position_embeddings": 256, "rope_scaling": {"type": "dynamic", "factor": 2.0}}),
    ],
)
def test_family_keys_match_the_models_attention(model_type, keys):
    if model_type not in CONFIG_MAPPING and INSTALLED < PROBED:
        pytest.skip(f"transformers {INSTALLED} has no {model_type} to run")
    assert_reproduced(tiny(model_type) | keys)


def test_a_wrong_convention_is_noticed():
    config = tiny("qwen2_vl_text")
    observed = observe(config)
    for wrong in (
        {"pairing": "interleaved"},
        {"reverse": True},
        {"base": 9e5},
        {"rotary_dim": 64, "axes": None},
        {"axes": rw.mrope([16, 24, 24], True)},
    ):
        assert not agrees(rw.load_layers(config, **wrong), observed, latent=False)


def test_defaults_match_the_config_classes():
    """A file with nothing but its type reads like the config object, in which transformers has filled in the rest."""
    # These default configs contradict themselves, and transformers cannot run them either.
    broken = {"glm4v_text", "glm4v_moe_text", "glm_image_text", "qwen3_omni_moe_text"}
    # One counts each pass over its layers as a layer; the other declares a rotary_dim that its model ignores.
    for name in set(READABLE) - broken - {"hrm_text", "minimax_m3_vl_text"}:
        bare = {"model_type": name}
        full = read(build_config(bare))
        assert full.layers == rw.load_layers(bare), name
        assert not full.differences, name


def test_every_wrapper_leads_to_its_text_model():
    older = OLDER_DEFAULT_TEXT if INSTALLED < PROBED else {}
    for name, held in WRAPPERS.items():
        if name in CONFIG_MAPPING:
            _, text = default_text_config(name)
            assert (text and type(text).model_type.lower()) in (held.text, older.get(name, held.text)), name


def test_roformer_matches_its_attention():
    from transformers.models.roformer import modeling_roformer as roformer

    rope = rw.load({"model_type": "roformer", "hidden_size": 32, "num_attention_heads": 2})
    table = roformer.RoFormerSinusoidalPositionalEmbedding(9, 16).create_weight()
    x = torch.randn(1, 2, 9, 16, generator=torch.Generator().manual_seed(0))
    expected, _ = roformer.RoFormerSelfAttention.apply_rotary_position_embeddings(table[None, None], x, x)
    np.testing.assert_allclose(rope(x.numpy(), layout="bhsd"), expected, atol=1e-5)


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.refused])
def test_refusals_give_the_name_and_the_reason(name):
    with pytest.raises(rw.RopeError, match=f"{name}.*{FAMILIES[name].refused[:20]}"):
        rw.load_layers({"model_type": name}, pairing="half")


SIZES = {"hidden_size": 512, "num_attention_heads": 4, "num_hidden_layers": 2}
PHI = {"type": "su", "short_factor": [1] * 64, "long_factor": [4] * 64}
MLA = {"type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "mscale": 1, "mscale_all_dim": 1}


@pytest.mark.parametrize(
    ("remote", "keys", "native", "native_keys"),
    [
        (
            "chatglm",
            {"kv_channels": 128, "rope_ratio": 500, "num_layers": 2},
            "glm",
            {"rope_theta": 5e6, "rope_ratio": None},
        ),
        ("hunyuan", {"rope_scaling": {"type": "dynamic", "alpha": 1000.0}}, "hunyuan_v1_moe", {}),
        ("kimi_k2", {"qk_rope_head_dim": 64, "rope_scaling": MLA}, "deepseek_v3", {}),
        (
            "phi3_v",
            {"rope_scaling": PHI, "original_max_position_embeddings": 64, "max_position_embeddings": 512},
            "phi3",
            {},
        ),
        ("phi-msft", {"rotary_dim": 32}, "phi", {"partial_rotary_factor": 0.25}),
        ("deepseek_v2", {"use_mla": False, "qk_rope_head_dim": 0}, "llama", {}),
        *(
            (name, {"rope_theta": 1e6}, "llama", {})
            for name in ("internlm2", "minicpm", "deepseek", "mimo", "orion", "qwen")
        ),
    ],
)
def test_remote_code_families_read_like_their_ports(remote, keys, native, native_keys):
    ported = SIZES | keys | native_keys | {"model_type": native}
    assert rw.load_layers(SIZES | keys | {"model_type": remote}) == rw.load_layers(ported)


@pytest.mark.parametrize(("name", "key"), [(name, key) for name, f in FAMILIES.items() for key in f.refused_if])
def test_refusals_by_key(name, key):
    with pytest.raises(rw.RopeError, match=f"{name}.*{key}"):
        rw.load(SIZES | {"model_type": name, key: True})
