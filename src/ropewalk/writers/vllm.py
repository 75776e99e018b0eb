"""A static extension as options of `vllm serve`. The facts are those of vLLM 0.36."""

import json
from collections.abc import Mapping
from typing import Any

from ropewalk.scaling import NTK, YaRN
from ropewalk.writers.config import loaded_keys, text_model
from ropewalk.writers.static import Options, StaticExtension

_NEVER_SCALED = {"chatglm", "ergo", "mimo_v2_flash", "muse_spark_text"}
"""vLLM's own code for these takes no scaling from `rope_parameters`."""
_YARN_ONLY = {"deepseek_v4", "gpt_oss"}
_KNOWN_WITHOUT_TRANSFORMERS = {"internlm2", "kimi_k2", "minicpm"}
_TRUE_MROPE_RAMP = ("qwen3_vl", "qwen3_5", "qwen4_exp")
"""Other M-RoPE families get a table four times as long, and vLLM places YaRN's ramp by the table's length."""
_SERVED_AS_THINKER = {"qwen2_5_omni", "qwen3_asr", "qwen3_omni_moe"}


def options(config: Mapping[str, Any], extension: StaticExtension) -> Options:
    """What to add to vLLM's command for the unextended checkpoint, to get the extended `config`."""
    model, scheme, rope = text_model(config), extension.scheme, extension.rope
    if model.model_type in _NEVER_SCALED:
        return Options(remarks=(f"it does not scale {model.model_type} models.",))
    if not (model.in_transformers or model.model_type in _KNOWN_WITHOUT_TRANSFORMERS):
        return Options(remarks=(f"it is not known to scale {model.model_type} models.",))
    # NTK is written as a larger base. Any other type is taken for YaRN under latent attention, and loses M-RoPE's axes.
    if not isinstance(scheme, YaRN) and (
        model.model_type in _YARN_ONLY or ((model.latent or rope.axes) and not isinstance(scheme, NTK))
    ):
        return Options(remarks=(f"it does not apply this method to {model.model_type} models. Use yarn.",))

    overrides, remarks = loaded_keys(config), []
    if model.model_type == "gpt_oss" and isinstance(scheme, YaRN):  # read there without defaults
        overrides["rope_parameters"] |= {"beta_fast": scheme.beta_fast, "beta_slow": scheme.beta_slow}
    if model.model_type == "deepseek_v4" and rope.amplitude != 1:
        remarks.append("vLLM applies no attention factor in this family.")
    if rope.axes and isinstance(scheme, YaRN) and not model.model_type.startswith(_TRUE_MROPE_RAMP):
        remarks.append("In this family vLLM places YaRN's ramp as if the trained length were four times as long.")
    for key in reversed(_loaded_path(config)):
        overrides = {key: overrides}
    return Options(("--hf-overrides", json.dumps(overrides), "--max-model-len", str(extension.length)), tuple(remarks))


def _loaded_path(config: Mapping[str, Any]) -> list[str]:
    """The attributes that lead to the text model once vLLM has loaded the config."""
    model, outer = text_model(config), config.get("model_type")
    if not model.path:  # older multimodal files keep the text model's keys at the top, and loading moves them
        return [] if outer == model.model_type else ["text_config"]
    return list(model.path[1:] if outer in _SERVED_AS_THINKER and model.path[0] == "thinker_config" else model.path)
