"""A static extension as llama.cpp takes it: GGUF keys, and options for a file that lacks them."""

import math
from collections.abc import Sequence

from ropewalk.errors import RopeError
from ropewalk.methods import Blend
from ropewalk.rope import Rope
from ropewalk.scaling import NTK, Linear, YaRN, yarn_gain
from ropewalk.writers.static import Options, StaticExtension

_OWN_NAME = (
    "afmoe apertus arcee bitnet cohere2 dbrx dots1 ernie4_5 exaone4 falcon gemma gemma2 glm4 granite granitemoe "
    "internlm2 laguna lfm2 llama minicpm minicpm3 mistral3 mistral4 nemotron olmo olmo2 olmoe phi3 qwen2 qwen3 "
    "seed_oss smollm3 stablelm starcoder2"
)
_OTHER_NAME = {
    "chatglm": "chatglm glm",
    "command-r": "cohere",
    "deepseek2": "deepseek_v2 deepseek_v3 glm4_moe_lite kimi_k2",
    "deepseek32": "deepseek_v32",
    "ernie4_5-moe": "ernie4_5_moe",
    "falcon-h1": "falcon_h1",
    "gemma3": "gemma3_text",
    "glm4": "glm4v_text",
    "glm4moe": "glm4_moe glm4v_moe_text",
    "gpt-oss": "gpt_oss",
    "gptneox": "gpt_neox",
    "lfm2moe": "lfm2_moe",
    "llama": "internlm3 mistral mixtral",
    "minimax-m2": "minimax_m2",
    "mistral3": "ministral3",
    "olmo2": "olmo3",
    "phi2": "phi",
    "qwen2moe": "qwen2_moe",
    "qwen2vl": "qwen2_vl_text qwen2_5_vl_text qwen2_5_omni_text",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "qwen3moe": "qwen3_moe",
    "qwen3next": "qwen3_next",
    "qwen3vl": "qwen3_vl_text",
    "qwen3vlmoe": "qwen3_vl_moe_text",
}
ARCHITECTURE = {name: name for name in _OWN_NAME.split()} | {
    model_type: name for name, model_types in _OTHER_NAME.items() for model_type in model_types.split()
}
"""What llama.cpp's converter calls each model type, for those whose layers it scales as transformers does."""

Value = int | float | str

_FLAGS = {
    "context_length": "--ctx-size",
    "rope.freq_base": "--rope-freq-base",
    "rope.scaling.type": "--rope-scaling",
    "rope.scaling.factor": "--rope-scale",
    "rope.scaling.original_context_length": "--yarn-orig-ctx",
}
BETA_FLAGS = {"rope.scaling.yarn_beta_fast": "--yarn-beta-fast", "rope.scaling.yarn_beta_slow": "--yarn-beta-slow"}


def gguf_keys(extension: StaticExtension) -> dict[str, Value]:
    """The metadata that states `extension`, without the architecture's prefix."""
    keys: dict[str, Value] = {"context_length": extension.length}
    scheme = extension.scheme
    if isinstance(scheme, NTK):
        return keys | {"rope.freq_base": _ntk_base(extension.rope)}
    if isinstance(scheme, Linear):
        return keys | {"rope.scaling.type": "linear", "rope.scaling.factor": scheme.factor}
    if not (isinstance(scheme, YaRN) and scheme.original_length):
        raise RopeError(f"llama.cpp has no setting for {type(scheme).__name__} scaling: use yarn, linear or ntk")
    keys |= {"rope.scaling.type": "yarn", "rope.scaling.factor": scheme.factor}
    keys["rope.scaling.original_context_length"] = scheme.original_length
    if (betas := (scheme.beta_fast, scheme.beta_slow)) != (YaRN.beta_fast, YaRN.beta_slow):
        keys |= zip(BETA_FLAGS, betas, strict=True)
    return keys


def options(extension: StaticExtension, architectures: Sequence[str]) -> Options:
    """What to add to llama.cpp's command for the unextended GGUF file, which has one of these architectures."""
    if not architectures:
        return Options(remarks=("its name for this family is not known here. Give the GGUF file as the source.",))
    try:
        keys = gguf_keys(extension)
    except RopeError as error:
        return Options(remarks=(f"{error}.",))
    # llama-server cuts each slot to the file's context_length, whatever --ctx-size says. And the --rope options pass
    # over sliding-window layers, which take the file's values.
    overrides = {key: keys[key] for key in keys if key in ("context_length", "rope.scaling.factor", "rope.freq_base")}
    sliding = [rope for index, rope in extension.changed.items() if index in extension.sliding]
    if sliding and "rope.freq_base" in keys:
        overrides["rope.freq_base_swa"] = _ntk_base(sliding[0])
    typed = (
        f"{name}.{key}={type(value).__name__}:{_text(value)}"
        for name in architectures
        for key, value in overrides.items()
    )
    return Options((*_arguments(keys, _FLAGS | BETA_FLAGS), "--override-kv", ",".join(typed)), _remarks(extension))


def remaining_options(extension: StaticExtension) -> Options:
    """What an extended GGUF file still needs: llama.cpp reads a file's betas in only a few architectures."""
    return Options(_arguments(gguf_keys(extension), BETA_FLAGS), _remarks(extension))


def _arguments(keys: dict[str, Value], flags: dict[str, str]) -> tuple[str, ...]:
    return tuple(word for key, flag in flags.items() if key in keys for word in (flag, _text(keys[key])))


def _text(value: Value) -> str:
    return f"{value:.9g}" if isinstance(value, float) else str(value)


def _ntk_base(rope: Rope) -> float:
    scheme = rope.scaling.added if isinstance(rope.scaling, Blend) else rope.scaling
    base: float = Rope(rope.rotary_dim, rope.base, scheme).to_config()["rope_theta"]
    return base


def _remarks(extension: StaticExtension) -> tuple[str, ...]:
    scheme, remarks = extension.scheme, []
    if isinstance(scheme, YaRN):
        if not scheme.truncate:
            remarks.append("llama.cpp always rounds YaRN's ramp to whole pairs, which this model does not.")
        if scheme.amplitude and not math.isclose(scheme.amplitude, yarn_gain(scheme.factor), rel_tol=1e-6):
            remarks.append("llama.cpp uses YaRN's usual attention factor, and not this model's own.")
    return tuple(remarks)
