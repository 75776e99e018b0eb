"""The table of model families: what only a model's code knows.

`probed.json` is written by `tools/probe_families`, which runs transformers' own models. `stated.toml` holds what
a probe cannot discover, and the families whose code comes with the checkpoint. `towers.toml` holds the models of
images and video.
"""

import json
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ropewalk.rope import Pairing


@dataclass(frozen=True)
class Family:
    """One model type. A "kind" is an entry of `layer_types`, such as "sliding_attention"."""

    name: str
    in_transformers: bool = True
    """Whether transformers has the code."""
    pairing: Pairing = "half"
    reverse: bool = False
    rotary_slice: Literal["leading", "trailing", "latent"] = "leading"
    """Where in the head the rotated channels lie. For "latent" they trail, and the `Rope` covers them alone."""
    scales_softmax: bool = False
    """Whether `mscale_all_dim` raises the softmax scale."""
    axes: Literal["chunked", "interleaved", "time_last", "alternating"] | None = None
    """How `mrope_section` shares the pairs among position axes."""
    axial: Literal["listed", "halves", "thirds", "eighths", "staggered", "alternating", "turns"] | None = None
    """How a model of images or video shares a head among its position axes: see config/axial.py."""
    axis_names: str = ""
    """What the positions on those axes are."""
    parent_types: Sequence[str] = ()
    """The model types whose vision tower this is."""
    layer_count_keys: Sequence[str] = ()
    """The keys that add up to the number of layers, where there are several."""
    sublayers: int = 1
    """Attention layers in each of the `num_layers` blocks."""
    head_multiple: int = 1
    """Without `head_dim`, a head has this many times `hidden_size / num_attention_heads` channels."""

    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The values of keys that a config leaves out."""
    kind_defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The same, for one kind of layer."""
    parameters: Mapping[str, Any] = field(default_factory=dict)
    """The RoPE dict of a config that has none."""
    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The family's own spellings of the usual keys. A dot reaches into a nested dict."""
    shadowed: Sequence[str] = ()
    """Usual keys that mean something else in this family."""
    inert: Mapping[str, str] = field(default_factory=dict)
    """Why a key has no effect although its name suggests one."""
    inert_if: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The same for one value of a key, as `{"value": ..., "reason": ...}`."""
    dialect: str | None = None
    """Whose keys outside the RoPE dict give the scheme: see config/dialects.py."""
    remote_code: Mapping[str, Mapping[str, float]] | None = None
    """The modules in `auto_map` whose YaRN is known, with its defaults there.

    None: a remote module that is named after the family is taken to match transformers' code.
    """
    rope_type_aliases: Mapping[str, str] = field(default_factory=dict)
    """What the family means by a `rope_type`."""
    obeyed_keys: Sequence[str] = ()
    """Of the keys that only some families obey in transformers, the ones that this one does."""

    pattern: Mapping[str, Any] = field(default_factory=dict)
    """The kinds of a config without `layer_types`.

    `cycle` is repeated over the layers, counted `from_end` if that is set. `period` names a config key that changes
    the cycle's length. `first` and `last` replace the kinds of the leading layers and of the final one.
    """
    kinds_from: Mapping[str, str] = field(default_factory=dict)
    """A `key` that stands for `layer_types`: it holds names, or flags or indices that choose `on` over `off`."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """The names that a nested RoPE dict has for the kinds, where they differ. "*" is any other kind."""
    scaled_layer_types: Sequence[str] | None = None
    """The kinds that a flat RoPE dict covers; None for all."""
    own_base_layer_types: Sequence[str] = ()
    """The kinds that the outer `rope_theta` does not reach."""
    nope_layer_types: Sequence[str] = ()
    """The kinds that attend without rotating (NoPE). "*" is all."""
    nope_requires: str | None = None
    """If this key is null, the `nope_layer_types` rotate after all."""
    nope_by_pattern: bool = False
    """Whether `nope_layer_types` goes by `pattern` even where the config lists other `layer_types`."""
    dense_prefix: bool = False
    """Whether the leading dense layers follow a pattern of their own."""
    padding_layer_type: str | None = None
    """A kind that pads `layer_types` and is not a layer."""
    rotates_if: Mapping[str, Any] = field(default_factory=dict)
    """Nothing rotates unless these keys have these values."""
    null_base_is_off: bool = False
    """Whether an explicit `"rope_theta": null` turns RoPE off."""

    refused: str | None = None
    """Why no `Rope` describes the family."""
    refused_if: Mapping[str, str] = field(default_factory=dict)
    """The same, by the key that brings it about when true."""
    notes: Sequence[str] = ()
    differences: Mapping[str, str] = field(default_factory=dict)
    """Where transformers departs from the checkpoint's meaning, by the key that brings it about."""

    def label(self, kind: str) -> str:
        """The key of a kind of layer in a nested RoPE dict."""
        return self.labels.get(kind, self.labels.get("*", kind))


class Wrapper(NamedTuple):
    """A model type that holds a text model."""

    text: str
    """The text model's type, where its config does not say."""
    fixed: bool = False
    """Whether it can hold no other."""
    defaults: Mapping[str, Any] = {}


class FamilyTable(NamedTuple):
    """Every model type that is known, in lower case."""

    families: Mapping[str, Family]
    wrappers: Mapping[str, Wrapper]
    without_rope: frozenset[str]
    not_text: frozenset[str]
    """Vision and audio models whose code has some rotary embedding."""
    towers: Mapping[str, Family]
    """The models of images and video that are read, or refused for a reason."""


FOLDER = Path(__file__).parent

UNKNOWN = Family(
    "unknown",
    in_transformers=False,
    defaults={"alibi": False},
    aliases={"head_dim": ["head_dim", "attention_head_dim", "kv_channels"], "hidden_size": ["hidden_size", "dim"]},
    rotates_if={"alibi": False},
)


def stated(file: str = "stated.toml") -> dict[str, dict[str, Any]]:
    """The written part of the table, by model type. One that is `like` an earlier one starts from its fields."""
    written = tomllib.loads((FOLDER / file).read_text(encoding="utf-8"))
    for name, fields in written.items():
        written[name] = _overlay(written.get(fields.pop("like", None), {}), fields)
    return written


def _overlay(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    both = {
        key: {**under[key], **over[key]} for key in ("defaults", "aliases", "inert") if key in under and key in over
    }
    return {**under, **over, **both}


def merge(name: str, probed: Mapping[str, Any], written: Mapping[str, Any]) -> Family:
    """The family whose written fields lie over its probed ones."""
    return Family(name, **_overlay(probed, written))


@cache
def table() -> FamilyTable:
    """The whole table."""
    probed, written = json.loads((FOLDER / "probed.json").read_bytes()), stated()
    native = probed["families"]
    families = {
        name: merge(name, native.get(name, {"in_transformers": False}), written.get(name, {}))
        for name in native | written
    }
    wrappers = {name: Wrapper(**fields) for name, fields in probed["wrappers"].items()}
    tower = {"in_transformers": False, "rope_type_aliases": {"axial": "default"}}
    towers = {name: merge(name, tower, fields) for name, fields in stated("towers.toml").items()}
    return FamilyTable(families, wrappers, frozenset(probed["without_rope"]), frozenset(probed["not_text"]), towers)
