"""Where transformers reads a config differently from ropewalk."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ropewalk.readers.config.model import Model
from ropewalk.readers.config.scopes import ROPE_DICT_KEYS, is_nested
from ropewalk.readers.keys import Evidence, show
from ropewalk.readers.reading import Cause, Reading
from ropewalk.rope_parameters import ORIGINAL
from ropewalk.scaling import DynamicNTK, Proportional, YaRN

OPTIONAL_KEYS = frozenset(
    {"head_dim", "partial_rotary_factor", "rotary_pct", "rope_pct", "rotary_emb_fraction", "rotary_dim"}
    | {"rope_theta", "rope_scaling", "rotary_emb_base", "rope_ratio", "rope_interleave", "rope_local_base_freq"}
    | {"local_rope_theta", "global_rope_theta", "swa_rope_theta", "layer_rope_theta", "no_rope_layers"}
    | {"no_rope_layer_interval", "use_rope_layers", "hybrid_layer_pattern", "attn_type_list", "rope_parameters"}
)
"""Outer keys that ropewalk always applies, but that transformers obeys only in some families."""

OPTIONAL_INNER_KEYS = frozenset(
    {"partial_rotary_factor", "alpha", "llama_4_scaling_beta", "mrope_section", "mrope_interleaved", "short_mscale"}
    | {"long_mscale", "attn_factor", "extrapolation_factor", "scaling_factor", "apply_yarn_scaling"}
)
"""The same, inside the RoPE dict."""

_TYPES = ("default", "linear", "dynamic", "yarn", "llama3", "longrope", "proportional")


def differences(
    model: Model, reading: Reading, evidence: Evidence, ropes_differ: Callable[[Model], bool]
) -> Iterator[tuple[Cause, str]]:
    """Each with its cause. `ropes_differ` says whether a variant of the model has other ropes than `reading`."""
    family = model.family
    obeyed = set(family.obeyed_keys)
    if any(group.rope and isinstance(group.rope.scaling, Proportional) for group in reading.groups):
        obeyed.add("partial_rotary_factor")
    if is_nested(model.config.get("rope_parameters")):
        obeyed.add("rope_parameters")  # `obeyed_keys` speaks of a flat one
    if "rope_theta" in family.parameters and not evidence.used & set(ROPE_DICT_KEYS):
        obeyed.discard("rope_theta")  # the default dict brings its own
    for key in sorted(evidence.used & (OPTIONAL_KEYS | OPTIONAL_INNER_KEYS) - obeyed):
        if ropes_differ(_without(model, key)):
            yield _ignored(model, key)
    for key in sorted(evidence.used & {"rotary_scaling_factor", "rotary_emb_interleaved"}):
        if model.config[key]:
            yield _ignored(model, key)
    if model.remote_module in (family.remote_code or {}):
        yield (
            Cause("auto_map"),
            f"transformers runs its own code in place of {model.remote_module}, unless remote code is trusted",
        )
    yield from ((Cause(key), text) for key, text in family.differences.items() if key in evidence.used)
    for spelled in sorted(evidence.types - {*_TYPES, *family.rope_type_aliases, *(["mrope"] if family.axes else [])}):
        yield (
            Cause("rope_type", spelled),
            f"transformers does not know the rope_type {show(spelled)} in {family.name} models",
        )
    yield from _misplaced(model, reading, evidence)


def _ignored(model: Model, key: str) -> tuple[Cause, str]:
    return Cause(key), f"transformers does not follow {key} in {model.family.name} models"


def _without(model: Model, key: str) -> Model:
    def strip(values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: strip(v) if isinstance(v, Mapping) else v for name, v in values.items() if name != key}

    config = {name: value for name, value in model.config.items() if name != key}
    if key in OPTIONAL_INNER_KEYS:
        config |= {name: strip(config[name]) for name in ROPE_DICT_KEYS if isinstance(config.get(name), Mapping)}
    return replace(model, config=config)


def _misplaced(model: Model, reading: Reading, evidence: Evidence) -> Iterator[tuple[Cause, str]]:
    """Keys that transformers knows, but does not look for where they stand."""
    family = model.family
    replaced = set(ROPE_DICT_KEYS) <= evidence.used and not family.kind_defaults
    for group in reading.groups:
        scaling = group.rope and group.rope.scaling
        for name, (value, source) in group.origins.items():
            inner = source.removeprefix(model.path).startswith(ROPE_DICT_KEYS)
            if replaced and source.startswith(f"{model.path}rope_parameters."):
                yield (
                    Cause(source),
                    f"transformers drops rope_parameters beside rope_scaling, and so loses {source} = {show(value)}",
                )
            if name == "original_length" and inner and family.defaults.get(ORIGINAL, value) != value:
                yield (
                    Cause(source, value),
                    f"transformers replaces {source} = {value} by its outer default, {family.defaults[ORIGINAL]}",
                )
            if name == "original_length" and source.endswith(ORIGINAL) and isinstance(scaling, DynamicNTK):
                yield Cause(source), f"transformers starts dynamic scaling at max_position_embeddings, not at {source}"
        if family.kind_defaults and isinstance(scaling, YaRN) and not scaling.truncate:
            yield (
                Cause("truncate"),
                "transformers rounds YaRN's ramp in spite of truncate, when each layer type has its own RoPE dict",
            )
