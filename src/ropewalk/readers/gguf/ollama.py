"""Ollama's GGUF dialects, translated to llama.cpp's names.

The facts are those of Ollama fb3076099 (`convert/`, `llama/compat/`) and of its own engine before 9db4bdbad.
"""

from collections.abc import Mapping
from typing import Any

from ropewalk.errors import RopeError, positive
from ropewalk.readers.gguf.metadata import Metadata, count

ARCHITECTURES = {
    "deepseekocr": "deepseek2-ocr",
    "glm4moelite": "deepseek2",
    "glmocr": "glm4",
    "gptoss": "gpt-oss",
    "nemotron_h_omni": "nemotron_h",
    "olmo3": "olmo2",
    "qwen25vl": "qwen2vl",
}

_SPELLINGS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.freq_base_local": "rope.freq_base_swa",
    "rope.swa.freq_base": "rope.freq_base_swa",
    "rope.swa.dimension_count": "rope.dimension_count_swa",
    "rope.swa.partial_rotary_factor": "rope.partial_rotary_factor_swa",
    "rope.mrope_section": "rope.dimension_sections",
    "mrope_sections": "rope.dimension_sections",
    "mrope_interleaved": "rope.mrope_interleaved",
    "rope.type": "rope.scaling.type",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
    "head_dim": "attention.key_length",
}
_ZERO_IS_UNSET = ("rope.freq_base", "rope.freq_base_swa", "rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow")
_LOADER = "Ollama's loader"


def translate(keys: Metadata, metadata: Mapping[str, Any]) -> None:
    """Rename Ollama's keys, and supply the ones that its converter leaves to its loader."""
    name, values = keys.architecture, keys.values
    # llama.cpp writes none of these, and always writes Gemma 3's base.
    from_ollama = "tokenizer.ggml.add_padding_token" in metadata or "rope.freq_base" not in keys
    from_ollama |= any(key in _SPELLINGS or key.startswith(("mm.", "vision.")) for key in values)
    for own, usual in _SPELLINGS.items():
        keys.rename(own, usual)
    if name in ("olmo2", "olmo3") or (name == "laguna" and from_ollama):  # there it is the config's attention_factor
        keys.rename("rope.scaling.attn_factor", "rope.scaling.amplitude")
    for key in _ZERO_IS_UNSET:
        if values.get(key) == 0:
            del values[key]
    if values.get("rope.scaling.type") in ("", "default"):
        values["rope.scaling.type"] = "none"
    if "rope.swa.scaling.type" in keys or "rope.swa.scaling.factor" in keys:
        values.pop("rope.swa.scaling.type", None)
        if values.pop("rope.swa.scaling.factor", 1) not in (0, 1):
            raise RopeError(f"{keys.prefix}rope.swa.scaling.factor scales the sliding layers: read the config.json")
    for layers in ("", "_swa"):
        if (fraction := f"rope.partial_rotary_factor{layers}") in keys and f"rope.dimension_count{layers}" not in keys:
            width = keys.require("attention.key_length", count) * keys.require(fraction, positive)
            keys.supply(f"rope.dimension_count{layers}", int(min(width, 2**31)), keys.source(fraction))

    if name == "gemma3" and from_ollama:
        _gemma3(keys)
    if name == "gptoss":
        keys.supply("rope.scaling.type", "yarn", _LOADER)
    if name in ("qwen3vl", "qwen3vlmoe") and from_ollama:
        keys.supply("rope.dimension_sections", [24, 20, 20], _LOADER)


def _gemma3(keys: Metadata) -> None:
    keys.supply("rope.freq_base", 1e6, _LOADER)
    # The 4B, 12B and 27B models are scaled, and their files do not say so.
    if keys.values.get("block_count") in (34, 48, 62) and not any(key.startswith("rope.scal") for key in keys.values):
        keys.supply("rope.scaling.factor", 8.0, _LOADER)
