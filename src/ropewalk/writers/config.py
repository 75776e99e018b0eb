"""A checkpoint's config with other ropes in it."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ropewalk.errors import RopeError, integer
from ropewalk.methods import Blend, Native
from ropewalk.readers import read
from ropewalk.readers.keys import Evidence
from ropewalk.readers.model import find_model
from ropewalk.readers.schemes import ORIGINAL
from ropewalk.rope import Rope
from ropewalk.scaling import PerPair

LONGEST = "max_position_embeddings"
_NOT_SCALING = ("partial_rotary_factor", "mrope_section", "mrope_interleaved", "interleaved")


def native_context(config: Mapping[str, Any]) -> Native:
    """What extending a model starts from. Raises `RopeError` for a model without RoPE."""
    model, reading = find_model(config, False), read(config)
    if reading.why_no_rope:
        raise RopeError(reading.why_no_rope)
    rotating = [group for group in reading.groups if group.rope is not None]
    sliding = [group for group in rotating if group.kind == "sliding_attention"]
    separate = model.family.scaled is not None or _by_kind(model.config.get(_key(model.config)))
    local = [layer for group in sliding for layer in group.layers] if separate and len(sliding) < len(rotating) else []
    return Native(tuple(reading.layers), _declared_length(config), frozenset(local), model.family.softmax)


def text_model_type(config: Mapping[str, Any]) -> str:
    """The `model_type` of the text model, which may be nested."""
    return find_model(config, False).model_type or ""


def _declared_length(config: Mapping[str, Any]) -> int:
    length: int | None = find_model(config, False).keys(Evidence()).get(LONGEST, integer)
    if length is None:
        raise RopeError(f"the config has no {LONGEST}, so the trained length is unknown")
    return length


def changed_keys(config: Mapping[str, Any], layers: Sequence[Rope | None], length: int) -> dict[str, Any]:
    """The keys of the text model that give its layers these fixed ropes up to `length`, in the config's own schema.

    The result is read back, and `RopeError` raised unless it means the same.
    """
    text = find_model(config, False).config
    key = _key(text)
    changes: dict[str, Any] = {LONGEST: max(length, _declared_length(config))}
    reading = read(config)
    for group in reading.groups:
        rope, own = layers[group.layers[0]], group.rope
        # A length-dependent scheme that has not changed by `length` stays, or the config would lose its long range.
        if rope is None or (own is not None and own.at_length(1) == rope == own.at_length(length)):
            continue
        old = changes.get(key, text.get(key)) or {}
        new = _parameters(rope, _of_kind(old, group.kind))
        # transformers drops rope_parameters beside rope_scaling, and the base with it.
        outside = key == "rope_scaling" and "rope_theta" not in old and not text.get("rope_parameters")
        if outside and new["rope_theta"] == rope.base:
            del new["rope_theta"]
        changes[key] = {**old, group.kind: new} if _by_kind(old) else new
        if ORIGINAL in text and ORIGINAL in new:
            changes[ORIGINAL] = new[ORIGINAL]
    try:
        read_back = read(with_keys(config, changes))
    except RopeError as error:
        raise RopeError(f"this family's config cannot express the scaling ({error})") from error
    for index, (wanted, found) in enumerate(zip(layers, read_back.layers, strict=True)):
        if wanted and not (found and all(alike(wanted, found.at_length(n)) for n in (1, length))):
            raise RopeError(f"this family's config cannot express the scaling: layer {index} would load as {found!r}")
    for difference in read_back.differences:
        if difference not in reading.differences:
            raise RopeError(f"this family's config cannot express the scaling: {difference.partition(', but')[0]}")
    return changes


def overrides(config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that put the RoPE of `config` into a loaded transformers 5 config.

    There a RoPE dict replaces the old one whole, so unlike in a file it must repeat the base and the rotated fraction.
    """
    text = find_model(config, False).config
    old = text.get(_key(text)) or {}
    by_kind = {}
    for group in read(config).groups:
        if rope := group.rope:
            partial = (
                {"partial_rotary_factor": rope.rotary_dim / rope.head_dim} if rope.rotary_dim < rope.head_dim else {}
            )
            by_kind[group.kind] = partial | _parameters(rope, _of_kind(old, group.kind))
    first = next(iter(by_kind.values()))
    flat = not _by_kind(old) and all(parameters == first for parameters in by_kind.values())
    nested: dict[str, Any] = {"rope_parameters": first if flat else by_kind, LONGEST: _declared_length(config)}
    for key in reversed(_text_path(config)):
        nested = {key: nested}
    return nested


def with_keys(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `config` with `changes` made in its text model."""
    result = copy.deepcopy(dict(config))
    text = result
    for key in _text_path(config):
        text = text[key]
    text.update(changes)
    return result


def _text_path(config: Mapping[str, Any]) -> list[str]:
    """The keys that lead to the text model."""
    return find_model(config, False).path.split(".")[:-1]


def _key(text: Mapping[str, Any]) -> str:
    return "rope_parameters" if text.get("rope_parameters") and not text.get("rope_scaling") else "rope_scaling"


def _by_kind(parameters: Any) -> bool:
    return isinstance(parameters, Mapping) and any(isinstance(value, Mapping) for value in parameters.values())


def _of_kind(parameters: Mapping[str, Any], kind: str) -> Mapping[str, Any]:
    return parameters.get(kind) or {} if _by_kind(parameters) else parameters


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
    spectrum = Rope(rope.rotary_dim, rope.base, rope.scaling, query_scaling=rope.query_scaling)
    new = spectrum.to_config() | {key: old[key] for key in _NOT_SCALING if key in old}
    if "type" in old:  # the code that comes with checkpoints such as DeepSeek's knows only this spelling
        new["type"] = new["rope_type"]
    return new


def alike(first: Rope, second: Rope) -> bool:
    """Whether two fixed ropes turn and scale alike, however their schemes are spelled."""
    return (
        all(getattr(first, name) == getattr(second, name) for name in ("rotary_dim", "axes", "query_scaling"))
        and np.allclose(first.inv_freq, second.inv_freq, rtol=1e-9, atol=0)
        and math.isclose(first.amplitude, second.amplitude)
        and math.isclose(first.softmax_scale_factor, second.softmax_scale_factor)
    )
