"""What llama.cpp knows about each GGUF architecture and the file does not say.

The facts are those of llama.cpp f5e6915c2: `llama_model_rope_type`, `src/models/` and the converters in `conversion/`.
"""

from dataclasses import dataclass, replace
from typing import Literal

from ropewalk.rope import Pairing


@dataclass(frozen=True)
class Sliding:
    """Which layers use a sliding window, unless the file lists them, and how those layers rotate."""

    period: int | None = None
    """One layer in this many has full attention. None if the file must list them."""
    full_first: bool = False
    """Whether that layer starts each period instead of ending it."""
    needs_window: bool = False
    """Whether no layer slides in a file without `attention.sliding_window`."""
    base: float | None = None
    """Their base without `rope.freq_base_swa`. None means that of the other layers."""
    scaled: bool = True
    """Whether the file's scaling covers them."""
    others_are_nope: bool = False
    """Whether they are the only layers that rotate, in a model that has any."""


@dataclass(frozen=True)
class Architecture:
    """The defaults describe a model whose layers all rotate as the file's keys say."""

    pairing: Pairing
    permuted: bool = False
    """Whether conversion reorders query and key weights from the other pairing."""
    sliding: Sliding | None = None
    nope_every: int | None = None
    """The last layer in each run of this many does not rotate."""
    attend_every: int | None = None
    """Only the last layer in each run of this many has softmax attention, unless the file gives another interval."""
    sections: Literal["chunked", "interleaved", "optional"] | None = None
    """How `rope.dimension_sections` share out the pairs. "optional" ones are chunked, and make the pairing half."""
    width: Literal["key", "latent", "half", "head"] = "key"
    """What rotates: `rope.dimension_count` channels of the head, those as a head of their own, half as many in
    full-attention layers, or the whole head whatever the key says."""
    softmax_gain: bool = False
    """DeepSeek's convention: `yarn_log_multiplier` is a tenth of `mscale_all_dim`, and it raises the softmax scale."""
    equal_mscales: bool = False
    """Whether `mscale`, which GGUF does not store, is taken to equal `mscale_all_dim` instead of 1."""
    yarn_keys: tuple[str, ...] = ()
    """Which of YaRN's optional keys llama.cpp reads."""
    reads_log_multiplier: bool = True
    """Whether llama.cpp reads `yarn_log_multiplier`."""
    fixed_base: float | None = None
    """The base that llama.cpp uses, without any scaling, whatever the file says."""
    beta_fast: float = 32.0
    finetuned_is_switch: bool = False
    """Whether `rope.scaling.finetuned` set to false turns RoPE off."""
    needs_divisors: bool = False
    """Whether its converter always writes the tensor of divisors, without which the keys mislead."""
    alibi_depth: int | None = None
    """The layer count of a variant that uses ALiBi instead."""


_HALF, _NEIGHBOURS = Architecture("half"), Architecture("interleaved")
_LLAMA = Architecture("interleaved", permuted=True)
_DEEPSEEK = Architecture("interleaved", width="latent", softmax_gain=True)
_BETAS = ("yarn_beta_fast", "yarn_beta_slow")


def _gemma(period: int | None, needs_window: bool = False) -> Architecture:
    return Architecture("half", sliding=Sliding(period, needs_window=needs_window, base=10000.0, scaled=False))


_TABLE = {
    "apertus bailingmoe2 bitnet codeshell dbrx dots1 dream eurobert exaone falcon falcon-h1 gemma gptneox "
    "grovemoe hunyuan-moe hy_v3 jais2 jina-bert-v3 lfm2 lfm2moe llada-moe minimax-m2 minimax-m3 nemotron nomic-bert "
    "nomic-bert-moe olmoe openelm orion pangu-embedded phi2 phi3 phimoe plamo plamo2 qwen qwen2 qwen2moe qwen3 "
    "qwen3moe rnd1 seed_oss stablelm starcoder2": _HALF,
    "chatglm command-r ernie4_5 ernie4_5-moe maincoder neo-bert": _NEIGHBOURS,
    "arcee arctic bailingmoe chameleon deci deepseek internlm2 llada llama llama-embed minicpm olmo xverse": _LLAMA,
    "mllama": _LLAMA,  # only Ollama has it
    "baichuan": replace(_LLAMA, alibi_depth=40),
    "granite granitehybrid granitemoe granite_swa": replace(_LLAMA, finetuned_is_switch=True),
    "cogvlm": replace(_HALF, fixed_base=10000.0),
    "mistral3": replace(_LLAMA, yarn_keys=_BETAS),
    "k2-horizon": replace(_HALF, yarn_keys=_BETAS),
    "grok": replace(_HALF, yarn_keys=(*_BETAS, "yarn_ext_factor"), beta_fast=8.0),
    # Latent attention
    "deepseek2": replace(_DEEPSEEK, equal_mscales=True),
    "deepseek32 mistral4": _DEEPSEEK,
    "glm-dsa": replace(_DEEPSEEK, reads_log_multiplier=False),
    "minicpm3": replace(_HALF, width="latent"),
    "plm": replace(_NEIGHBOURS, width="latent"),
    "deepseek2-ocr": replace(_HALF, width="head"),
    # Layers that do not rotate
    "smollm3": replace(_LLAMA, nope_every=4),
    "llama4": replace(_NEIGHBOURS, nope_every=4),
    "afmoe": replace(_HALF, nope_every=4, sliding=Sliding(4, needs_window=True)),
    "cohere2": replace(_NEIGHBOURS, sliding=Sliding(4, others_are_nope=True)),
    "exaone4": replace(_HALF, sliding=Sliding(4, needs_window=True, others_are_nope=True)),
    "exaone-moe": replace(_HALF, sliding=Sliding(4, others_are_nope=True)),
    "smallthinker": replace(_HALF, sliding=Sliding(4, full_first=True, needs_window=True, others_are_nope=True)),
    "beam kolibri1 maion-coder maple": replace(_HALF, sliding=Sliding(others_are_nope=True)),
    "qwen3next": replace(_HALF, attend_every=4),
    # Sliding layers with a rope of their own
    "gemma2 gpt-oss": replace(_HALF, sliding=Sliding(2)),
    "gemma3": _gemma(6, needs_window=True),
    "gemma-embedding gemma-embedding2": _gemma(6),
    "gemma3n": _gemma(5),
    "gemma4": replace(_gemma(None), needs_divisors=True),
    "gemma4-assistant lfm3 mimo2": _gemma(None),
    "plamo3": _gemma(8, needs_window=True),
    "step35": replace(_gemma(None), width="half"),
    "spark2_5": replace(_HALF, sliding=Sliding()),
    "modern-bert": replace(_HALF, sliding=Sliding(3, full_first=True, needs_window=True, base=10000.0, scaled=False)),
    "mellum olmo2": replace(_HALF, sliding=Sliding(4, needs_window=True, scaled=False)),
    "laguna": replace(_HALF, sliding=Sliding(4, full_first=True, needs_window=True, scaled=False), yarn_keys=_BETAS),
    # Several position axes
    "paddleocr qwen2vl": replace(_HALF, sections="chunked"),
    "qwen3vl qwen3vlmoe": replace(_HALF, sections="interleaved"),
    "qwen35 qwen35moe": replace(_HALF, sections="interleaved", attend_every=4),
    "glm4moe hunyuan-dense hunyuan_vl": replace(_HALF, sections="optional"),
    "glm4": replace(_NEIGHBOURS, sections="optional", permuted=True),
}
ARCHITECTURES = {name: architecture for names, architecture in _TABLE.items() for name in names.split()}

_USUAL_BASE = (
    "baichuan chatglm codeshell deepseek deepseek2-ocr falcon gemma gemma2 gptneox llama minicpm minicpm3 olmo openelm "
    "orion phi2 phi3 plamo qwen stablelm xverse"
)
USUAL_BASE = frozenset(_USUAL_BASE.split())
"""The architectures whose converters have left out a base of 10000. Elsewhere a missing base is a lost one."""

_NO_ROPE = (
    "arwkv7 bert bloom glm5-next gpt2 inkling2 inkling2_loop jais jamba jina-bert-v2 kimi-k3 kimi-k31 kimi-linear "
    "kokoro mamba mamba2 metis16 mpt nemotron_h nemotron_h_moe refact rwkv6 rwkv6qwen2 rwkv7 starcoder t5 t5encoder "
    "wavtokenizer-dec"
)
REFUSED = {
    **dict.fromkeys(_NO_ROPE.split(), "does not use RoPE"),
    "clip": "is a multimodal projector: give the text model's file",
    **dict.fromkeys(["deepseek4", "deepseek41"], "rotates compressed keys apart from the rest: read its config.json"),
    "sensenova_u1": "rotates several slices of a head with different bases, which one Rope cannot express",
}
