"""Tiny random transformers models."""

import copy
import functools

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

TRAINED = 32
VOCAB = 96
CACHE = (
    "cache" if "cache" in transformers.modeling_outputs.BaseModelOutputWithPast.__annotations__ else "past_key_values"
)

SMALL = {
    "vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": TRAINED, "initializer_range": 0.1,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None, "original_max_position_embeddings": TRAINED,
    "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, "intermediate_size_mlp": 32,
    "num_experts": 4, "num_local_experts": 4, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1,
    "topk_group": 1, "first_k_dense_replace": 1, "kv_lora_rank": 24, "q_lora_rank": 16, "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 8, "v_head_dim": 16, "linear_key_head_dim": 8, "linear_value_head_dim": 8,
    "linear_num_key_heads": 2, "linear_num_value_heads": 2, "vocab_size_per_layer_input": VOCAB,
    "hidden_size_per_layer_input": 8,
}  # fmt: skip
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
LATENT = {"num_key_value_heads": 4}
VISION = {"depth": 1, "num_heads": 2, "patch_size": 2, "temporal_patch_size": 1, "spatial_merge_size": 1}
MERGED = VISION | {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 64}
MARKERS = {"image_token_id": 92, "video_token_id": 93, "vision_start_token_id": 94, "vision_end_token_id": 95}


def rope(kind="default", base=1e4, **keys):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": base, **keys}}


def yarn(**keys):
    return rope("yarn", factor=2.0, original_max_position_embeddings=TRAINED // 2, **keys)


FAMILIES = {
    **{name: {} for name in (
        "llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "gemma", "phi", "phi3", "phimoe",
        "gpt_neox", "cohere", "glm", "glm4", "glm4_moe", "olmo", "olmo2", "olmoe", "granite", "granitemoe", "stablelm",
        "starcoder2", "persimmon", "nemotron", "helium", "ernie4_5", "arcee", "seed_oss", "nanochat", "bitnet",
    )},
    "falcon": {"head_dim": None},
    "apertus": rope(),
    "gemma2": MIXED,
    "gemma3_text": MIXED,
    "cohere2": MIXED,
    "olmo3": MIXED,
    "exaone4": MIXED,
    "gpt_oss": MIXED | yarn(truncate=False),
    "smollm3": {"no_rope_layers": [1, 0]},
    "llama4_text": {"no_rope_layers": [1, 0], "attention_chunk_size": 24},
    "ministral3": yarn(mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1),
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT | yarn(mscale=1.0, mscale_all_dim=1.0),
    "minicpm3": LATENT,
    "qwen3_next": HYBRID,
    "qwen3_5_text": HYBRID | rope(partial_rotary_factor=0.5, mrope_section=[2, 1, 1], mrope_interleaved=True),
    "gemma4_text": MIXED | {"head_dim": 16, "global_head_dim": 32},
    "bamba": {"attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen2_vl": rope(mrope_section=[4, 2, 2]),
    "qwen2_5_vl": rope(mrope_section=[4, 2, 2]),
    "qwen3_vl": rope(mrope_section=[4, 2, 2], mrope_interleaved=True),
    "gemma3": MIXED,
}  # fmt: skip

TOWERS = {
    "qwen2_vl": {"vision_config": VISION | {"embed_dim": 16, "hidden_size": 64}, **MARKERS},
    "qwen2_5_vl": {"vision_config": MERGED, **MARKERS},
    "qwen3_vl": {
        "vision_config": MERGED | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
        **MARKERS,
    },
    "gemma3": {
        "vision_config": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2,
                          "image_size": 4, "patch_size": 2},
        "mm_tokens_per_image": 4, "image_token_index": 92,
    },
}  # fmt: skip


@functools.cache
def keys_of(family):
    config = AutoConfig.for_model(family).get_text_config()
    return {*config.to_dict(), *config.attribute_map}


def configure(family, **changes):
    known = keys_of(family)
    settings = {key: value for key, value in SMALL.items() if key in known} | FAMILIES.get(family, {}) | changes
    settings = copy.deepcopy({key: value for key, value in settings.items() if (key, value) != ("head_dim", None)})
    if family in TOWERS:
        return AutoConfig.for_model(family, text_config=settings, **copy.deepcopy(TOWERS[family]))
    return AutoConfig.for_model(family, **settings)


def build(family="llama", attention=None, **changes):
    """The same weights on every call, whatever the RoPE settings."""
    torch.manual_seed(0)
    auto = AutoModelForImageTextToText if family in TOWERS else AutoModelForCausalLM
    return auto.from_config(configure(family, **changes), attn_implementation=attention).eval()


def tokens(length, rows=1, seed=0):
    return torch.randint(2, 90, (rows, length), generator=torch.Generator().manual_seed(seed))
