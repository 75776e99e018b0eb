"""Which keys may bear on positions, going by their names alone. Configs and GGUF files share these words."""

import re
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

Topic: TypeAlias = Literal[
    "encoding", "attending", "sliding", "axes", "pairing", "query_scaling", "rotary_dim", "scaling", "base", "other"
]
"""What a key is about. Some are arguments of `Rope`, and an override of that name replaces the key."""


def _words(alternatives: str) -> re.Pattern[str]:
    return re.compile(rf"(?:^|_)(?:{'|'.join(alternatives.split())})(?:_|$)")


_ROTARY = _words(r"""
    (?:m|xd|long|i|no|use|\dd)?ropes?(?:\dd)? rotary rotate yarn ntk logn mscale theta inv_freqs? freq_(?:base|scale)
    axes neox llama_4_scaling beta_(?:fast|slow) (?:freq|short|long|attn|extrapolation)_factor dual_chunk self_extend
    pos(?:itions?|itional)?_(?:scal[a-z]+|interp[a-z]*) compress_pos_emb ^scal(?:e|ing)_factor$ ^interleaved?$
""")
_ENCODING = _words(r"""
    alibi nope xpos scale_base relative_(?:attention|pos[a-z]*)
    (?<!max_)pos(?:itions?|itional)?_(?:emb[a-z]*|enc[a-z]*|bias|type)
""")
_ATTENDING = _words(r"""
    ^(?:layers?|blocks?|mixer)_(?:block_)?types?(?:_list)?$ ^(?:attn|attention)_(?:layer_)?type(?:s|_list)
    hybrid_[a-z_]*(?:pattern|layers|ratio|ids) (?:attn|attention)_(?:layer_(?:ind|id|per|off)[a-z]*|idxs|interval)
    ^(?:(?:full|linear|cross|self)_)?(?:attn|attention)_layers (?:gqa|kda|mamba|recurrent|linear|conv)_layers$
    layer_group_size no_op replace_with_linear per_layer_config_\d+_skip
""")
_SLIDING = _words(r"""
    (?:sliding|swa|window|layer|attn|attention)_pattern (?:sliding|swa|local|global)_(?:[a-z]+_)?layer(?:s|_ids)$
    global_(?:attn|attention)_every layer_switch interleaved_(?:sliding_window|layers)
""")
_TOPICS: dict[Topic, re.Pattern[str]] = {
    "other": _words("layers? local global swa sliding pattern interval values?"),
    "axes": _words(r"mrope xdrope axes axial sections? \dd rope\dd"),
    "pairing": _words("interleaved? traditional neox gptj"),
    "query_scaling": _words("logn llama_4_scaling"),
    "rotary_dim": _words("dims? dimension pct percent percentage fraction partial"),
    "scaling": _words("scaled? scaling factor yarn ntk longrope mscale alpha beta type compress interpolation"),
    "base": _words("theta base freq frequency"),
}
_SWITCH = re.compile(
    r"(?:(?:use|apply|enable|has|add|with)_)?(?:qk_)?(?:rope|rotary)(?:_pos[a-z]*)?(?:_emb[a-z]*)?(?:_enabled)?"
)
_ROTARY_NAMES = ("rope", "rotary", "rope_gpt_neox", "rope_gptj")

INERT = {
    _words("^(?:[a-z]+_)?qk_nope_head_dim$ per_layer_config_\\d+_qk_nope_head_dim"): "it counts unrotated channels",
    _words("(?:rope|rotary)_(?:max|cache)_(?:seq_)?(?:len|length|pos[a-z_]*)$"): "it only sizes a table",
    _words("(?:fused?|fusion)_(?:[a-z]+_)?(?:rope|rotary) (?:rope|rotary)_(?:fusion|dtype|fp32|full_precision)$"): (
        "it chooses how the same rotation is computed"
    ),
    _words("num_pos[a-z]*_embeddings$ pos[a-z]*_emb[a-z]*_size$"): "it sizes a learned embedding",
    _words("^dual_chunk_attention_config"): "it asks an engine for another attention method over the same rope",
    _words("^(?:vision|visual|vit|audio|encoder|indexer|index|dsa|mtp|eagle|draft|projector|resampler|perceiver)"): (
        "it describes another part of the model"
    ),
}
"""Why keys of these names never change a layer's rope."""


def snake_case(key: str) -> str:
    """A key or a path in lower case, with underscores between its words.

    >>> snake_case("attn_config.ropeTheta")
    'attn_config_rope_theta'
    """
    return re.sub(r"[^A-Za-z0-9]+|(?<=[a-z]{3})(?=[A-Z])", "_", key[:200]).lower().strip("_")


def topic(name: str) -> Topic | None:
    """What a key of this `snake_case` name is about, or None if nothing in it suggests positions.

    >>> topic("rope_freq_constant"), topic("attn_config_alibi"), topic("routed_scaling_factor")
    ('base', 'encoding', None)
    """
    if _ENCODING.search(name) and not _ROTARY.search(name.replace("scale_base", "").replace("rotary_emb", "")):
        return "encoding"
    if _ROTARY.search(name):
        return next((found for found, words in _TOPICS.items() if words.search(name)), "other")
    return "attending" if _ATTENDING.search(name) else "sliding" if _SLIDING.search(name) else None


def why_inert(name: str) -> str | None:
    """The reason, if every key of this `snake_case` name is inert."""
    return next((reason for words, reason in INERT.items() if words.search(name)), None)


def is_switch(name: str) -> bool:
    """Whether a key of this `snake_case` name turns RoPE as a whole on or off."""
    return bool(_SWITCH.fullmatch(name))


def affirms_rope(name: str, value: Any) -> bool:
    """Whether a key says no more than that the model uses RoPE."""
    if isinstance(value, str):
        return topic(name) == "encoding" and value.lower() in _ROTARY_NAMES
    return value is True and is_switch(name)


def affirming_key(config: Mapping[str, Any]) -> str | None:
    """The first key that says that the model uses RoPE."""
    return next((key for key, value in config.items() if affirms_rope(snake_case(str(key)), value)), None)
