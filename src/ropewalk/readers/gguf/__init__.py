"""The RoPE of a GGUF file, for the weights as that file orders them."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from ropewalk.axes import mrope
from ropewalk.errors import RopeError, finite, flag, integer, positive
from ropewalk.readers.gguf import ollama
from ropewalk.readers.gguf.architectures import ARCHITECTURES, REFUSED, USUAL_BASE, Architecture, Sliding
from ropewalk.readers.gguf.file import read_contents
from ropewalk.readers.gguf.metadata import Metadata, count
from ropewalk.readers.gguf.scaling import original_length, scaled
from ropewalk.readers.keys import lowercase
from ropewalk.readers.overrides import PAIRING_ADVICE, MissingValue, Override, OverrideError, in_unknown_model
from ropewalk.readers.reading import MAX_LAYERS, Group, Origin, Reading
from ropewalk.rope import Rope, check_pairing

_PATTERN = "attention.sliding_window_pattern"


def read_gguf(path: str | os.PathLike[str], /, **overrides: Any) -> Reading:
    """Each layer's `Rope` in a GGUF file, with where its values came from. Overrides are arguments of `Rope`."""
    contents = read_contents(Path(path))
    name = contents.metadata.get("general.architecture")
    if not isinstance(name, str):
        raise RopeError(f"{path} has no general.architecture, so it is not a model")
    if contents.metadata.get("general.type") == "adapter":
        raise RopeError(f"{path} is an adapter: give the file of the model that it adapts")
    keys = Metadata(contents.metadata, name)
    ollama.translate(keys, contents.metadata)
    if (usual := usual_name(name)) in REFUSED:
        raise RopeError(f"this {name} model {REFUSED[usual]}")
    keys.refuse_unknown()
    if usual in ARCHITECTURES:
        return _read(keys, ARCHITECTURES[usual], contents.divisors, overrides)
    # A pairing is advised only if nothing else is in doubt.
    unknown = f"the GGUF architecture {name[:80]!r} is unknown"
    if keys.get("attention.sliding_window", count, 0) and "attention.rope_pattern" not in keys:
        raise RopeError(f"{unknown}, and the file does not say how its sliding layers rotate: read the config.json")
    pairing = check_pairing("pairing", overrides.get("pairing", "half"))
    try:
        reading = _read(keys, Architecture(pairing), contents.divisors, overrides)
    except MissingValue as error:
        raise in_unknown_model(unknown, error, "pairing" not in overrides) from None
    if "pairing" not in overrides and not reading.why_no_rope:
        raise OverrideError(f"{unknown}, and ", *PAIRING_ADVICE)
    return reading


def usual_name(architecture: str) -> str:
    """llama.cpp's name for an architecture."""
    return ollama.ARCHITECTURES.get(architecture, architecture)


def _read(
    keys: Metadata, architecture: Architecture, tensors: dict[str, list[float]], overrides: dict[str, Any]
) -> Reading:
    layers = _layer_count(keys)
    attending, sliding = _attending(keys, architecture, layers), _sliding(keys, architecture, layers)
    rotating = _rotating(keys, architecture, sliding)

    members: dict[tuple[bool, bool, bool], list[int]] = {}
    for layer, role in enumerate(zip(attending, sliding, rotating, strict=True)):
        members.setdefault(role if role[0] else (False, False, False), []).append(layer)
    groups = []
    for (attends, slides, rotates), indices in members.items():
        kind = ("sliding_attention" if slides else "full_attention") if attends and any(sliding) else ""
        group = Group(tuple(indices), None, kind, attends)
        if rotates:
            keys.origins = {}
            rope = _rope(keys, architecture, tensors, slides, layers, overrides)
            trained, extended = _lengths(keys, rope)
            group = replace(group, rope=rope, trained_length=trained, extended_length=extended, origins=keys.origins)
        groups.append(group)
    ropes = {group.rope for group in groups if group.attends}
    inert = keys.inert_keys(layers_alike=len(ropes) == 1 and _known(keys)) if any(ropes) else {}
    return Reading(keys.architecture, tuple(groups), tuple(dict.fromkeys(keys.notes)), inert=inert)


def _known(keys: Metadata) -> bool:
    return usual_name(keys.architecture) in ARCHITECTURES


def _layer_count(keys: Metadata) -> int:
    blocks = keys.require("block_count", integer)
    if blocks > MAX_LAYERS:
        raise RopeError(f"{keys.prefix}block_count={blocks} is past the limit of {MAX_LAYERS} layers")
    # Blocks that predict further tokens come last, and a config does not count them as layers.
    return integer("block_count less nextn_predict_layers", blocks - keys.get("nextn_predict_layers", count, 0))


def _attending(keys: Metadata, architecture: Architecture, layers: int) -> list[bool]:
    if "attention.cross_attention_layers" in keys:
        crossing = set(keys.counts("attention.cross_attention_layers"))
        return [layer not in crossing for layer in range(layers)]
    interval = keys.get("full_attention_interval", integer, architecture.attend_every)
    if recurrent := keys.per_layer("attention.recurrent_layers", layers):
        return [not value for value in recurrent]
    if interval:
        return [(layer + 1) % interval == 0 for layer in range(layers)]
    heads = keys.per_layer("attention.head_count_kv", layers) or keys.per_layer("attention.head_count", layers)
    return [bool(value) for value in heads or [1] * layers]


def _sliding(keys: Metadata, architecture: Architecture, layers: int) -> list[bool]:
    rule = architecture.sliding
    if rule is None and any(key.startswith("rope.") and key.endswith("_swa") for key in keys.values):
        rule = Sliding()  # the file gives sliding layers a rope of their own, so it must also say which they are
    if rule is None or (rule.needs_window and not keys.get("attention.sliding_window", count, 0)):
        return [False] * layers
    if isinstance(keys.values.get(_PATTERN), list):
        return [bool(value) for value in keys.per_layer(_PATTERN, layers) or ()]
    period = keys.require(_PATTERN, count) if rule.period is None else keys.get(_PATTERN, count, rule.period)
    return [period == 0 or layer % period != (0 if rule.full_first else period - 1) for layer in range(layers)]


def _rotating(keys: Metadata, architecture: Architecture, sliding: list[bool]) -> list[bool]:
    layers = len(sliding)
    alibi = keys.get("attention.max_alibi_bias", finite, 0.0)
    if alibi > 0 and _known(keys) and not architecture.alibi_depth:
        raise RopeError(f"{keys.prefix}attention.max_alibi_bias asks for ALiBi, but this architecture rotates")
    switched_off = architecture.finetuned_is_switch and not keys.get("rope.scaling.finetuned", flag, True)
    if alibi > 0 or layers == architecture.alibi_depth or switched_off:
        return [False] * layers
    if listed := keys.per_layer("attention.rope_pattern", layers):
        return [bool(value) for value in listed]
    if (
        architecture.sliding
        and architecture.sliding.others_are_nope
        and (any(sliding) or not architecture.sliding.needs_window)
    ):
        return sliding
    # A window of 0 marks a Llama 4 without chunked attention, in which every layer rotates.
    if architecture.nope_every and keys.get("attention.sliding_window", count, 1):
        return [(layer + 1) % architecture.nope_every != 0 for layer in range(layers)]
    return [True] * layers


def _rope(
    keys: Metadata, architecture: Architecture, tensors: dict[str, list[float]], slides: bool, layers: int,
    overrides: dict[str, Any],
) -> Rope:  # fmt: skip
    rule = architecture.sliding or Sliding()
    arguments = _widths(keys, architecture, slides, layers, overrides)
    if not ("rope.freq_base" in keys or "base" in overrides or usual_name(keys.architecture) in USUAL_BASE):
        if not _known(keys):
            raise MissingValue(
                "without rope.freq_base the model may not use RoPE at all: if it does, pass ", Override("base")
            )
        problem = f"the file has no {keys.prefix}rope.freq_base, and this architecture has no usual one"
        if rule.base:  # one override cannot give two bases
            raise RopeError(f"{problem}: read the config.json")
        raise MissingValue(f"{problem}: pass ", Override("base"))
    arguments["base"] = keys.get("rope.freq_base", positive, 10000.0, "base")
    if slides and (rule.base or "rope.freq_base_swa" in keys):
        arguments["base"] = keys.get("rope.freq_base_swa", positive, rule.base, "base")
    axes = None if "axes" in overrides else _axes(keys, architecture)
    # ggml's multi-axis kernel pairs only by halves.
    arguments |= {"axes": axes, "pairing": "half" if axes else architecture.pairing}
    keys.origins["pairing"] = Origin(arguments["pairing"], f"the {keys.architecture} architecture")
    if beta := keys.get("attention.temperature_scale", finite, 0.0):
        length = keys.get("attention.temperature_length", count, 0) or original_length(keys)
        arguments["query_scaling"] = (beta, length)
        keys.origins["query_scaling"] = Origin((beta, length), f"{keys.prefix}attention.temperature_scale")
    rope = Rope(**arguments | overrides)
    if "scaling" not in overrides and (rule.scaled or not slides):
        rope = replace(scaled(rope, keys, architecture, tensors), **overrides)
    if architecture.fixed_base and (rope.base != architecture.fixed_base or rope.scaling is not None):
        keys.notes.append(
            f"llama.cpp runs this architecture with base {architecture.fixed_base:g} and no scaling, "
            "whatever the file says"
        )
    keys.origins |= {name: Origin(value, "override") for name, value in overrides.items()}
    return rope


def _widths(
    keys: Metadata, architecture: Architecture, slides: bool, layers: int, overrides: dict[str, Any]
) -> dict[str, Any]:
    def own(key: str) -> str:
        return f"{key}_swa" if slides and f"{key}_swa" in keys else key

    rotary_key, head_key = own("rope.dimension_count"), own("attention.key_length")
    if "head_dim" in overrides:
        head_dim = integer("head_dim", overrides["head_dim"])
    elif architecture.width == "latent":
        head_dim = keys.require(rotary_key, integer, "head_dim")
    elif head_key in keys:
        head_dim = keys.require(head_key, integer, "head_dim")
    else:
        heads = next(filter(None, keys.per_layer("attention.head_count", layers) or ()), 0)
        if not heads:
            raise MissingValue(
                f"the file has neither {keys.prefix}{head_key} nor a count of heads: pass ", Override("head_dim")
            )
        head_dim = keys.require("embedding_length", integer) // heads
        keys.origins["head_dim"] = Origin(head_dim, f"{keys.prefix}embedding_length / attention.head_count")
    rotary_dim = None
    if rotary_key in keys and architecture.width != "head":
        rotary_dim = keys.require(rotary_key, integer, "rotary_dim")
    if architecture.width == "half" and not slides:
        rotary_dim = (rotary_dim or head_dim) // 2
        keys.origins["rotary_dim"] = Origin(rotary_dim, f"the {keys.architecture} architecture")
    return {"head_dim": head_dim, "rotary_dim": rotary_dim}


def _axes(keys: Metadata, architecture: Architecture) -> tuple[int, ...] | None:
    key = "rope.dimension_sections"
    if keys.get("rope.section_order", lowercase, "tyxz") != "tyxz":
        raise RopeError(f"{keys.prefix}rope.section_order puts the position axes in another order: pass axes=")
    if architecture.sections in (None, "optional") and not (key in keys and any(keys.counts(key))):
        return None
    interleaved = keys.get("rope.mrope_interleaved", flag, architecture.sections == "interleaved")
    if architecture.sections is None:
        if not _known(keys):
            raise RopeError(f"{keys.prefix}{key} does not say whether its axes are interleaved: pass axes=")
        keys.notes.append(f"{keys.prefix}{key} has no effect in this architecture")
        return None
    sections = list(keys.counts(key))
    while sections and not sections[-1]:  # the list is padded to four
        sections.pop()
    keys.origins["axes"] = Origin(sections, keys.source(key))
    return mrope(sections, interleaved)


def _lengths(keys: Metadata, rope: Rope) -> tuple[int | None, int | None]:
    """The trained length, and the one that the scaling stretches it to."""
    context = keys.get("context_length", count, 0) or None
    if rope.scaling is None:
        return context, None
    trained = getattr(rope.scaling, "original_length", keys.get("rope.scaling.original_context_length", count, 0))
    if trained and "factor" in keys.origins:
        return trained, round(trained * keys.origins["factor"].value)
    return (trained, context) if trained else (context, None)
