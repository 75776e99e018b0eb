"""Configs that put one RoPE key to the test."""

from collections.abc import Iterator
from typing import Any

from ropewalk import Rope

from .declared import LINEAR
from .tiny import build_config

YARN = {
    "rope_type": "yarn",
    "factor": 8.0,
    "original_max_position_embeddings": 512,
    "mscale": 0.7,
    "mscale_all_dim": 0.7,
    "llama_4_scaling_beta": 0.1,
}
"""Its amplitude is 1, which a norm after the rotation would not keep otherwise."""

_FLAGS = [1, 0, 0, 1, 1, 0, 1]
_BASE = 777.0


def with_inner(values: dict[str, Any], **inner: Any) -> dict[str, Any]:
    """`values` with `inner` laid over its RoPE dict, or over each dict if it is nested."""
    parameters = getattr(build_config(values), "rope_parameters", None) or {}

    def over(old: dict[str, Any]) -> dict[str, Any]:
        geometry = {key: old[key] for key in ("rope_theta", "partial_rotary_factor", "mrope_section") if key in old}
        return (geometry if "rope_type" in inner else old) | inner

    nested = {kind: old and over(old) for kind, old in parameters.items() if isinstance(old, dict | None)}
    return values | {"rope_parameters": nested or over(parameters)}


def trials(values: dict[str, Any], rope: Rope) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each key that a family might obey, with changes to the tiny config `values` under which that key matters.

    `rope` is what `values` gives. A key may come several times, since some families run only with certain others.
    """
    pairs, fraction = rope.rotary_dim // 2, rope.rotary_dim / rope.head_dim
    factors = {"short_factor": [2.0] * pairs, "long_factor": [2.0] * pairs, "original_max_position_embeddings": 4096}
    longrope = {"rope_type": "longrope", **factors, "attention_factor": 1.0}
    mscales = {"rope_type": "longrope", **factors, "short_mscale": 1.3, "long_mscale": 1.3}
    outer = {
        "head_dim": rope.head_dim + 32,
        "partial_rotary_factor": 0.5 if fraction != 0.5 else 0.75,
        "rotary_pct": 0.5,
        "rotary_dim": 16,
        "rope_interleave": rope.pairing == "half",
        "layer_rope_theta": [_BASE * flag for flag in _FLAGS],
        "no_rope_layer_interval": 3,
        **dict.fromkeys(("no_rope_layers", "use_rope_layers", "hybrid_layer_pattern", "attn_type_list"), _FLAGS),
        **dict.fromkeys(("rope_theta", "rotary_emb_base", "rope_local_base_freq", "swa_rope_theta"), _BASE),
        **dict.fromkeys(("local_rope_theta", "global_rope_theta"), _BASE),
    }
    yield from ((key, {key: value}) for key, value in outer.items())
    yield from (("rope_scaling", {"rope_scaling": scaling}) for scaling in (LINEAR, longrope, mscales, YARN))
    yield from (("rope_theta", {"rope_theta": _BASE, "rope_scaling": scaling}) for scaling in (LINEAR, YARN))
    # Only a flat rope_parameters is in question. A family that nests its own may not follow one.
    moved = with_inner(values, rope_theta=_BASE)
    yield (
        "rope_parameters",
        moved if "rope_theta" in moved["rope_parameters"] else {"rope_parameters": LINEAR | {"rope_theta": _BASE}},
    )
    yield "alpha", {"rope_scaling": {"rope_type": "dynamic", "factor": 1.0, "alpha": 50.0}}
    yield from ((key, {"rope_scaling": mscales}) for key in ("short_mscale", "long_mscale"))
    yield "partial_rotary_factor", with_inner(values, partial_rotary_factor=outer["partial_rotary_factor"])
    if rope.axes:  # the sections must still add up
        side = pairs // 4 + 1
        yield "mrope_section", with_inner(values, mrope_section=[side, side, pairs - 2 * side])
        doubled = [2 * side, 2 * side, 2 * pairs - 4 * side]
        yield "head_dim", with_inner(values, mrope_section=doubled) | {"head_dim": 2 * rope.head_dim}
        halved = {"partial_rotary_factor": fraction / 2, "mrope_section": [2, 2, pairs // 2 - 4]}
        yield "partial_rotary_factor", with_inner(values, **halved)
