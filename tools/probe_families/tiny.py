"""Tiny versions of transformers' models, in which all that concerns RoPE is left to the family's defaults."""

import copy
import dataclasses
import importlib
import inspect
import re
from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, MODEL_MAPPING, PreTrainedModel

LAYERS = 7

# Sizes that have nothing to do with RoPE, by a pattern for their names.
_SMALL = {
    r"(intermediate|ffn_hidden|ffn|mlp)_(size|dim)(_mlp|_moe)?$|^n_inner$|lora_rank$": 16,
    r"vocab_size(_per_layer_input|_base)?$": 64,
    r"^(n|num|moe_num|zero_expert)_(routed_|local_)?(experts|num)$": 4,
    r"experts_per_tok(en)?$|^moe_(top_?)?k$|^top_k(_experts)?$": 2,
    r"^(n_group|topk_group|o_groups|n_shared_experts)$": 1,
    r"(num|n)_(attention_|key_value_|kv_)?heads?$|^linear_num_\w+_heads$": 2,
    r"^num_kv_shared_layers$": 0,
}

_HYBRID = ["mamba", "attention"] * 3 + ["mamba"]
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
_EVOLLA = {"protein_encoder_config": _TOWER, "resampler_depth": 1, "aligner_num_add_layers": 1}

# What a tiny model of a type needs besides, in order to run or to rotate at all.
_EXTRA: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 4]},
    "chameleon": {"vocabulary_map": {"<image>": 1}, "vq_config": {"base_channels": 32, "channel_multiplier": [1]}},
    "codegen": {"n_head": 4, "n_embd": 512},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 5e4}}},
    "csm_depth_decoder_model": {"backbone_hidden_size": 256},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"ffn_hidden_size": 16}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense"] * LAYERS},
    "dots3_note_text": {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_kv_lora_rank": 16},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [16, 16]},
    "esm": {"position_embedding_type": "rotary", "pad_token_id": 0},
    "evolla": _EVOLLA,
    "EvollaModel": _EVOLLA,
    "glm4v_moe_text": {"head_dim": 128},
    "glm4v_text": {"partial_rotary_factor": 0.5},
    "glm_image_text": {"partial_rotary_factor": 0.5},
    "gradium_phonon_tts": {"flow_head_config": {"condition_dim": 128}},
    "granitemoehybrid": {"position_embedding_type": "rope", "layer_types": _HYBRID},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "idefics": {"vision_config": {"embed_dim": 16, **_TOWER}, "cross_layer_interval": 1},
    "jetmoe": {"num_experts_per_tok": 1},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2": {"full_attn_idxs": [2, 5]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3 + ["conv"]},
    "longcat_flash": {"num_layers": 3},
    "ministral": {"head_dim": 128},
    "moonshine_streaming": {"num_key_value_heads": 2, "encoder_config": _TOWER | {"hidden_size": 80}},
    "nemotron3_5_transcribe_word_timestamp": {"upsampling_factor": 1},
    "nemotron_h": {"layers_block_type": _HYBRID, "n_groups": 1},
    "phi4_multimodal": {
        "vision_config": _TOWER,
        "audio_config": _TOWER | {"num_blocks": 1, "ext_pw_out_channel": 16, "nemo_conv_channels": 16},
    },
    "pocket_tts": {"flow_head_config": {"condition_dim": 128}},
    "qwen2_5_omni_talker": {"embedding_size": 256},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 16, "head_dim": 128},
    "qwen3_omni_moe_text": {"head_dim": 128},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 64,
        "indexer_compress_ratio": 2,
    },
    "step3p5": {"sliding_window": 64},
    "t5_gemma_module": {"dropout_rate": 0.0, "is_decoder": False},
    "t5gemma2_decoder": {"dropout_rate": 0.0},
    "t5gemma2_text": {"dropout_rate": 0.0},
    "zaya": {"num_experts_per_tok": 1},
    "zamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "zamba2": {"use_mem_rope": True, "layers_block_type": ["mamba", "hybrid"] * 3 + ["mamba"]},
}

# Stacks whose class does not name its config.
_CLASSES = {
    "t5_gemma_module": "T5GemmaEncoder",
    "moonshine": "MoonshineDecoder",
    "moonshine_streaming": "MoonshineStreamingDecoder",
}


def field_defaults(model_type: str) -> dict[str, Any]:
    """The declared defaults of a config class."""
    return {
        field.name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        for field in dataclasses.fields(CONFIG_MAPPING[model_type])
    }


def build_config(values: dict[str, Any]) -> Any:
    """The transformers config for a config.json's contents."""
    return CONFIG_MAPPING[values["model_type"]].from_dict(copy.deepcopy(values))


def tiny(model_type: str) -> dict[str, Any]:
    """The config.json of a tiny model."""
    declared, spelled = field_defaults(model_type), CONFIG_MAPPING[model_type].attribute_map
    values: dict[str, Any] = {"model_type": model_type}
    for name, default in declared.items():
        if name.endswith("token_id") and isinstance(default, int):
            values[name] = 0
        for pattern, size in _SMALL.items():
            if re.search(pattern, name) and type(default) in (int, type(None)):
                values[name] = size
    hidden, heads, layers = (spelled.get(n, n) for n in ("hidden_size", "num_attention_heads", "num_hidden_layers"))
    values[hidden] = 2 * (declared[hidden] // (declared.get(heads) or 32))
    counted = layers in declared and model_type != "longcat_flash"  # which derives it from num_layers
    return values | ({layers: LAYERS} if counted else {}) | _EXTRA.get(model_type, {})


@cache
def model_class(model_type: str) -> Any:
    """The bare stack of layers for a config type."""
    config = CONFIG_MAPPING[model_type]
    found = []
    for file in Path(inspect.getfile(config)).parent.glob("modeling_*.py"):
        module = importlib.import_module(f"{config.__module__.rpartition('.')[0]}.{file.stem}")
        if model_type in _CLASSES:
            return getattr(module, _CLASSES[model_type])
        found += [
            kind
            for kind in vars(module).values()
            if inspect.isclass(kind) and issubclass(kind, PreTrainedModel) and "forward" in vars(kind)
            if config in (kind.config_class, inspect.get_annotations(kind.__init__).get("config"))
        ]
    if not found:
        return MODEL_MAPPING[config]
    return min(found, key=lambda kind: ("For" in kind.__name__, "Encoder" in kind.__name__, len(kind.__name__)))


def build_model(values: dict[str, Any]) -> Any:
    """A random model for a config.json's contents."""
    config = build_config(values)
    config._attn_implementation = "sdpa" if config.model_type == "falcon" else "eager"
    config._experts_implementation = "eager"
    torch.manual_seed(0)
    model = model_class(values["model_type"])(config).float().eval().requires_grad_(False)
    for weight in model.parameters():
        if weight.ndim == 1 and not weight.any():  # a gain that starts at zero would blank the keys
            weight.fill_(0.01)
        elif weight.ndim == 3:  # some families leave their experts uninitialised
            weight.normal_(std=0.02)
    return model


def inputs_for(model: Any, tokens: int) -> dict[str, Any]:
    """Arguments for `model`, other than positions."""
    config, wanted = model.config, inspect.signature(model.forward).parameters
    states = torch.randn(1, tokens, config.hidden_size, generator=torch.Generator().manual_seed(0))
    ids = torch.arange(1, tokens + 1)[None]
    special = {
        "blt_local_encoder": {"input_ids": ids, "patch_ids": 0 * ids, "num_patches": 1},
        "blt_local_decoder": {
            "inputs_embeds": states,
            "patch_embeds": torch.ones(1, 1, getattr(config, "hidden_size_global", None) or 1),
        },
        "csm_depth_decoder_model": {"inputs_embeds": states},
        "dia_decoder": {"input_ids": ids[..., None].expand(-1, -1, getattr(config, "num_channels", 1))},
        "idefics": {
            "input_ids": ids,
            "image_encoder_embeddings": torch.ones(1, 1, 1, 16),
            "image_attention_mask": torch.ones(1, tokens, 1),
        },
        "muse_glimmer_assistant": {
            "noise_embeds": states,
            "context_hidden_states": torch.ones(
                1, 0, config.hidden_size * len(getattr(config, "target_layer_ids", None) or "1")
            ),
        },
        "voxtral_realtime_text": {"input_ids": ids, "t_cond": states[:, :1]},
    }
    takes_ids = "input_ids" in wanted and not re.search("talker|higgs|kyutai|^csm$|^moshi$", config.model_type)
    inputs = special.get(config.model_type) or ({"input_ids": ids} if takes_ids else {"inputs_embeds": states})
    if "Decoder" in type(model).__name__ and "encoder_hidden_states" in wanted:
        inputs["encoder_hidden_states"] = torch.ones(
            1, tokens, getattr(config, "cross_hidden_size", config.hidden_size)
        )
    return inputs | {"use_cache": False}
