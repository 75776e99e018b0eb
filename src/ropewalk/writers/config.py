"""A checkpoint's config with other ropes in it."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ropewalk.errors import RopeError
from ropewalk.methods import Blend, Native
from ropewalk.readers import Reading, read
from ropewalk.readers.config.model import find_model
from ropewalk.readers.config.scopes import is_nested
from ropewalk.readers.keys import Evidence, whole_number
from ropewalk.rope import Rope
from ropewalk.rope_parameters import MAXIMUM, ORIGINAL
from ropewalk.scaling import PerPair, YaRN

_NOT_SCALING = ("partial_rotary_factor", "mrope_section", "mrope_interleaved", "interleaved")
_RAMP = ("beta_fast", "beta_slow", "truncate")
_OTHER_LENGTHS = ("n_positions", "max_seq_len", "seq_length", "model_max_length", "max_sequence_length")
"""vLLM stops at the smallest of these, and some checkpoints' own code sizes its table by one."""


class TextModel(NamedTuple):
    """The part of a config that has the RoPE."""

    model_type: str
    path: tuple[str, ...]
    """The keys that lead to it."""
    in_transformers: bool
    latent: bool
    """Whether it has DeepSeek's latent attention."""


def text_model(config: Mapping[str, Any]) -> TextModel:
    """What and where the text model of `config` is."""
    model = find_model(config)
    path = tuple(model.path.split(".")[:-1])
    return TextModel(model.model_type or "", path, model.family.in_transformers, model.family.rotary_slice == "latent")


def sliding_layers(reading: Reading) -> frozenset[int]:
    """The layers that have a sliding window."""
    return frozenset(layer for group in reading.groups if group.kind == "sliding_attention" for layer in group.layers)


def native_context(config: Mapping[str, Any]) -> Native:
    """What extending a model starts from. Raises `RopeError` for a model without RoPE."""
    model, reading = find_model(config), read(config)
    if reading.why_no_rope:
        raise RopeError(reading.why_no_rope)
    if model.family.axial or model.family.name.endswith("_params"):
        raise RopeError(f"only a text model's config.json can be extended, and this describes {model.family.name}")
    rotating = [group for group in reading.groups if group.rope is not None]
    sliding = [group for group in rotating if group.kind == "sliding_attention"]
    separate = model.family.scaled_layer_types is not None or is_nested(model.config.get(_rope_dict_key(model.config)))
    local = [layer for group in sliding for layer in group.layers] if separate and len(sliding) < len(rotating) else []
    return Native(tuple(reading.layers), _declared_length(config), frozenset(local), model.family.scales_softmax)


def _declared_length(config: Mapping[str, Any]) -> int:
    length: int | None = find_model(config).keys(Evidence()).get(MAXIMUM, whole_number)
    if length is None:
        raise RopeError(f"the config has no {MAXIMUM}, so the trained length is unknown")
    return length


def changed_keys(config: Mapping[str, Any], layers: Sequence[Rope | None], length: int) -> dict[str, Any]:
    """The keys of the text model that give its layers these fixed ropes up to `length`, in the config's own schema.

    The result is read back, and `RopeError` raised unless it means the same.
    """
    model = find_model(config)
    text = model.config
    key = _rope_dict_key(text)
    changes: dict[str, Any] = {MAXIMUM: max(length, _declared_length(config))}
    changes |= {name: length for name in _OTHER_LENGTHS if type(text.get(name)) in (int, float) and text[name] < length}
    reading = read(config)
    for group in reading.groups:
        rope, own = layers[group.layers[0]], group.rope
        # A length-dependent scheme that has not changed by `length` stays, or the config would lose its long range.
        if rope is None or (own is not None and own.at_length(1) == rope == own.at_length(length)):
            continue
        old = changes.get(key, text.get(key)) or {}
        kind = model.family.label(group.kind)
        new = _parameters(rope, _of_kind(old, kind))
        # transformers drops rope_parameters beside rope_scaling, and the base with it.
        outside = key == "rope_scaling" and "rope_theta" not in old and not text.get("rope_parameters")
        if outside and new["rope_theta"] == rope.base:
            del new["rope_theta"]
        changes[key] = {**old, kind: new} if is_nested(old) else new
        if ORIGINAL in text and ORIGINAL in new:
            changes[ORIGINAL] = new[ORIGINAL]
    try:
        read_back = read(with_keys(config, changes))
    except RopeError as error:
        raise RopeError(f"this family's config cannot express the scaling ({error})") from error
    for index, (wanted, found) in enumerate(zip(layers, read_back.layers, strict=True)):
        if wanted and not (found and all(alike(wanted, found.at_length(n)) for n in (1, length))):
            raise RopeError(f"this family's config cannot express the scaling: layer {index} would load as {found!r}")
    for cause, difference in read_back.differences_by_cause.items():
        # A difference that the source has already is tolerated, unless transformers ignores the very key just written.
        if cause not in reading.differences_by_cause or cause.key in changes:
            raise RopeError(f"this family's config cannot express the scaling: {difference}")
    return changes


def loaded_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that put the RoPE of `config` into its text model's loaded transformers 5 config.

    There a RoPE dict replaces the old one whole, so unlike in a file it must repeat the base and the rotated fraction.
    """
    model = find_model(config)
    text = model.config
    old = text.get(_rope_dict_key(text)) or {}
    by_kind = {}
    for group in read(config).groups:
        if rope := group.rope:
            partial = (
                {"partial_rotary_factor": rope.rotary_dim / rope.head_dim} if rope.rotary_dim < rope.head_dim else {}
            )
            kind = model.family.label(group.kind)
            by_kind[kind] = partial | _parameters(rope, _of_kind(old, kind))
    first = next(iter(by_kind.values()))
    nested = is_nested(old) or model.family.kind_defaults or any(other != first for other in by_kind.values())
    lengths = {name: text[name] for name in _OTHER_LENGTHS if text.get(name)}
    return {"rope_parameters": by_kind if nested else first, MAXIMUM: _declared_length(config), **lengths}


def loadable(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """`config`, with a `text_config` if it is an older GLM-4V file that keeps those keys at the top.

    transformers 5.17 cannot load a scaling from there, and 5.27 reads none of the keys.
    """
    model = text_model(config)
    if model.path or config.get("model_type") not in ("glm4v", "glm4v_moe"):
        return config
    outer = {key: value for key, value in config.items() if not key.startswith(("rope_", MAXIMUM))}
    text = {key: value for key, value in config.items() if key not in ("architectures", "vision_config")}
    return outer | {"text_config": text | {"model_type": model.model_type}}


def with_keys(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `config` with `changes` made in its text model."""
    result = copy.deepcopy(dict(config))
    text = result
    for key in text_model(config).path:
        text = text[key]
    text.update(changes)
    return result


def _rope_dict_key(text: Mapping[str, Any]) -> str:
    return "rope_parameters" if text.get("rope_parameters") and not text.get("rope_scaling") else "rope_scaling"


def _of_kind(parameters: Mapping[str, Any], kind: str) -> Mapping[str, Any]:
    return parameters.get(kind) or {} if is_nested(parameters) else parameters


def _parameters(rope: Rope, old: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(rope.scaling, Blend):
        added = type(rope.scaling.added).__name__
        native = "LongRoPE" if isinstance(rope.scaling.native, PerPair) else type(rope.scaling.native).__name__
        raise RopeError(f"no stock config expresses {added} on top of the model's own {native} scaling")
    if isinstance(rope.scaling, PerPair) and "long_factor" in old:
        factors, amplitude = list(rope.scaling.factors), rope.amplitude
        amplitudes = ("short_mscale", "long_mscale") if "long_mscale" in old else ("attention_factor",)
        lists = {"short_factor": factors, "long_factor": factors}
        return {"rope_theta": rope.base, **old, **lists, **dict.fromkeys(amplitudes, amplitude)}
    # Where the rotated channels lie, and which axis they follow, stays as the config has it.
    frequencies_only = Rope(rope.rotary_dim, rope.base, rope.scaling, query_scaling=rope.query_scaling)
    new = frequencies_only.to_config() | {key: old[key] for key in _NOT_SCALING if key in old}
    if isinstance(rope.scaling, YaRN):  # not every reader of a config has defaults for these
        new |= {key: getattr(rope.scaling, key) for key in _RAMP if key in old}
    if "type" in old:  # the code that comes with checkpoints such as DeepSeek's knows only this spelling
        new["type"] = new["rope_type"]
    return new


def alike(first: Rope, second: Rope, tolerance: float = 1e-9) -> bool:
    """Whether two fixed ropes turn and scale alike, however their schemes are spelled."""
    return (
        all(getattr(first, name) == getattr(second, name) for name in ("rotary_dim", "axes", "query_scaling"))
        and np.allclose(first.inv_freq, second.inv_freq, rtol=tolerance, atol=1e-20)
        and math.isclose(first.amplitude, second.amplitude, rel_tol=tolerance)
        and math.isclose(first.softmax_scale_factor, second.softmax_scale_factor, rel_tol=tolerance)
    )
