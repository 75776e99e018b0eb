"""Ollama's dialects, with the keys that its converter writes, against the configs that they were converted from."""

import json

import pytest
from gguf_writing import YARN, write_gguf

import ropewalk as rw
from ropewalk.checking.comparison import compare
from ropewalk.readers import read

L0 = "original_max_position_embeddings"
HF_YARN = {"rope_type": "yarn", "factor": 4.0, L0: 32768}
GEMMA = {"attention.key_length": 256, "attention.sliding_window": 1024, "rope.freq_base": None}
LAYERS = ["sliding_attention"] * 3 + ["full_attention"]
PATTERN = {"attention.sliding_window": 512, "attention.sliding_window_pattern": [True, True, True, False]}

CASES = {
    "gemma 3 4b": (
        "gemma3", {**GEMMA, "block_count": 34, "mm.tokens_per_image": 256, "vision.block_count": 27},
        {"model_type": "gemma3_text", "num_hidden_layers": 34, "head_dim": 256,
         "rope_scaling": {"type": "linear", "factor": 8}},
    ),
    "gemma 3 1b": (
        "gemma3", {**GEMMA, "block_count": 26, "rope.local.freq_base": 2e4, "rope.global.freq_base": 2e6},
        {"model_type": "gemma3_text", "num_hidden_layers": 26, "head_dim": 256, "rope_theta": 2e6,
         "rope_local_base_freq": 2e4},
    ),
    "gemma 3 with yarn": (
        "gemma3", {**PATTERN, **YARN, "rope.scaling.beta_fast": 64.0, "rope.scaling.beta_slow": 2.0,
                   "rope.scaling.extrapolation_factor": 1.0, "rope.local.freq_base": 1e4},
        {"model_type": "gemma3_text", "layer_types": LAYERS,
         "rope_scaling": HF_YARN | {"beta_fast": 64, "beta_slow": 2}},
    ),
    "gemma 3n": (
        "gemma3n", {**PATTERN, "head_dim": 256, "rope.freq_base_local": 2e4},
        {"model_type": "gemma3n_text", "head_dim": 256, "layer_types": LAYERS, "rope_local_base_freq": 2e4},
    ),
    "gpt-oss": (
        "gptoss", {**YARN, "rope.scaling.type": None, "attention.sliding_window": 128},
        {"model_type": "gpt_oss", "rope_scaling": HF_YARN},
    ),
    "olmo 3": (
        "olmo3", {**PATTERN, **YARN, "rope.scaling.attn_factor": 1.25},
        {"model_type": "olmo3", "rope_parameters": {
            "full_attention": HF_YARN | {"attention_factor": 1.25}, "sliding_attention": {"rope_theta": 1e4}}},
    ),
    "ministral 3": (
        "mistral3", {**YARN, "rope.scaling.mscale": 1.0, "rope.scaling.mscale_all_dim": 1.0, "rope.scaling_beta": 0.1,
                     "rope.scaling.beta_fast": 32.0, "vision.rope.freq_base": 1e4},
        {"model_type": "ministral3",
         "rope_parameters": HF_YARN | {"mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}},
    ),
    "mistral small": (
        "mistral3", {"rope.scaling.type": "", "rope.scaling.factor": 0.0, "rope.scaling.yarn_beta_fast": 0.0},
        {"model_type": "mistral"},
    ),
    "qwen2.5-vl": ("qwen25vl", {"rope.mrope_section": [16, 24, 24]}, {"model_type": "qwen2_5_vl_text"}),
    "qwen3-vl": ("qwen3vl", {"vision.block_count": 27}, {"model_type": "qwen3_vl_text"}),
    "qwen3.5": (
        "qwen35", {"mrope_sections": [6, 5, 5], "rope.dimension_sections": [6, 5, 5, 0], "rope.dimension_count": 32,
                   "rope.mrope_section": [6, 5, 5], "rope.mrope_interleaved": True, "full_attention_interval": 4},
        {"model_type": "qwen3_5_text", "rope_parameters": {"mrope_section": [6, 5, 5], "partial_rotary_factor": 0.25}},
    ),
    "glm-ocr": (
        "glmocr", {"rope.mrope_section": [8, 12, 12], "rope.partial_rotary_factor": 0.5, "attention.key_length": 128},
        {"model_type": "glm_ocr_text", "partial_rotary_factor": 0.5},
    ),
    "llama 3.2 vision": (
        "mllama", {"attention.cross_attention_layers": [1]},
        {"model_type": "mllama_text_model", "cross_attention_layers": [1]},
    ),
    "laguna": (
        "laguna", {**PATTERN, **YARN, "rope.scaling.attn_factor": 1.0, "rope.partial_rotary_factor": 0.5,
                   "rope.dimension_count": 64, "rope.swa.dimension_count": 128, "rope.swa.freq_base": 2e4,
                   "rope.swa.scaling.type": "linear", "rope.swa.scaling.factor": 1.0,
                   "rope.swa.partial_rotary_factor": 1.0},
        {"model_type": "laguna", "layer_types": LAYERS, "rope_parameters": {
            "full_attention": HF_YARN | {"attention_factor": 1.0, "partial_rotary_factor": 0.5},
            "sliding_attention": {"rope_theta": 2e4, "partial_rotary_factor": 1.0}}},
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_a_file_rotates_like_its_config(tmp_path, name):
    architecture, keys, config = CASES[name]
    base = 1e6 if name == "gemma 3 4b" else 1e4
    (tmp_path / "config.json").write_text(
        json.dumps({"num_hidden_layers": 4, "head_dim": 128, "rope_theta": base} | config)
    )
    assert compare(tmp_path, write_gguf(tmp_path / "blob", architecture, keys)).differences == ()


def test_what_the_loader_supplies_is_shown_as_such(tmp_path):
    path = write_gguf(tmp_path / "blob", *CASES["gemma 3 4b"][:2])
    assert rw.load_layers(path)[4:6] == [rw.Rope(256), rw.Rope(256, 1e6, rw.Linear(8))]
    assert read(path).groups[1].origins["factor"] == (8, "Ollama's loader")


def test_llama_cpps_own_gemma_gets_no_scaling_that_it_lacks(tmp_path):
    path = write_gguf(tmp_path / "blob", "gemma3", {**GEMMA, "block_count": 34, "rope.freq_base": 1e6})
    assert rw.load_layers(path)[5] == rw.Rope(256, 1e6)
