"""Finding the text model in a config, and its family."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ropewalk.errors import RopeError
from ropewalk.readers.config.parts import TEXT_KEYS, describes_images, find_part, type_of
from ropewalk.readers.families import UNKNOWN, Family, Wrapper, table
from ropewalk.readers.keys import (
    Entry,
    Evidence,
    Keys,
    Scope,
    boolean,
    default_entries,
    file_entries,
    mapping,
    nearest,
    renamed,
    show,
)
from ropewalk.readers.overrides import PAIRING_ADVICE, OverrideError
from ropewalk.readers.vocabulary import affirming_key

ALIASES = {
    "hidden_size": ("n_embd", "d_model"),
    "num_attention_heads": ("n_head", "n_heads"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "max_position_embeddings": ("n_positions", "max_seq_len", "seq_length"),
    "rope_theta": ("rotary_emb_base",),
    "partial_rotary_factor": ("rotary_pct", "rope_pct", "rotary_emb_fraction"),
}

_EASILY_MISSPELT = ("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor", "rotary_emb_base")


@dataclass(frozen=True)
class Model:
    """The part of a config that describes one stack of layers, by default the text model."""

    config: Mapping[str, Any]
    family: Family
    model_type: str | None = None
    path: str = ""
    """The keys that lead to `config`, such as "text_config."."""
    notes: tuple[str, ...] = ()
    wrappers: tuple[tuple[str, Mapping[str, Any]], ...] = ()
    """The configs around it, each with its path."""

    @property
    def known(self) -> bool:
        """Whether the table has the family."""
        return self.family.name != UNKNOWN.name

    @cached_property
    def remote_module(self) -> str | None:
        """The modeling file that `auto_map` names, if the checkpoint has remote code."""
        classes = self.config.get("auto_map")
        for key, target in classes.items() if isinstance(classes, Mapping) else ():
            if str(key).startswith("AutoModel") and isinstance(target, str):
                return target.rpartition("--")[2].partition(".")[0]
        return None

    @property
    def has_custom_code(self) -> bool:
        """Whether the remote code may differ from transformers', judging by the name of its file."""
        if self.remote_module is None or not self.family.in_transformers:
            return False
        stem = re.sub("modell?ing|_", "", self.remote_module.lower())
        return self.family.remote_code is not None or not (stem and self.family.name.replace("_", "").startswith(stem))

    @cached_property
    def own_spellings(self) -> frozenset[str]:
        """The keys that the family is known to have."""
        family = self.family
        aliases = (key for keys in family.aliases.values() for key in keys)
        return frozenset({*aliases, family.kinds_from.get("key", ""), family.pattern.get("period", "")})

    @cached_property
    def kinds(self) -> frozenset[str]:
        """The names that the family or the file has for kinds of layers."""
        listed = self.config.get("layer_types")
        own = (kind for kind in listed if isinstance(kind, str)) if isinstance(listed, list | tuple) else ()
        return frozenset({*own, *self.family.labels.values(), *self.family.kind_defaults})

    def inside(self, key: str) -> Scope:
        """The entries of the dict under `key`, if there is one."""
        entry = self.entries.get(key)
        return file_entries(entry.checked(mapping), f"{entry.source}.") if entry and entry.value else {}

    @cached_property
    def entries(self) -> Scope:
        """The file's keys, as it spells them."""
        return file_entries(self.config, self.path)

    @cached_property
    def spelled(self) -> tuple[Scope, ...]:
        """The file's keys under their usual names, in order of precedence."""
        reach = dict(self.entries)
        for parent in {key.split(".")[0] for keys in self.family.aliases.values() for key in keys if "." in key}:
            if isinstance(child := self.config.get(parent), Mapping):
                reach |= {
                    f"{parent}.{key}": entry._replace(key=f"{parent}.{key}")
                    for key, entry in file_entries(child, f"{self.path}{parent}.").items()
                }
        usual = {key: entry for key, entry in self.entries.items() if key not in self.family.shadowed}
        return renamed(reach, self.family.aliases), usual, renamed(self.entries, ALIASES)

    def assume(self, values: Mapping[str, Any]) -> Scope:
        """`values` as this family's defaults."""
        return default_entries(values, f"{self.family.name} default")

    def keys(self, evidence: Evidence) -> Keys:
        """The file's keys, then the family's defaults."""
        return Keys(evidence, *self.spelled, self.assume(self.family.defaults))


def find_model(config: Mapping[str, Any], part: str | None = None, allow_unknown: bool = False) -> Model:
    """The text model in `config`, which may be nested, or its `part`.

    Raises `RopeError` if it cannot be read, or without `allow_unknown` if its family is not in the table.
    """
    known = table()
    config, path, name = find_part(config, part)
    wrapper, wrappers, notes = None, list[tuple[str, Mapping[str, Any]]](), list[str]()
    while True:
        child = next((key for key in TEXT_KEYS if isinstance(config.get(key), Mapping)), None)
        if name in known.families or name in known.towers or child is None:
            break
        if child.startswith("decoder"):
            notes.append(f"this is the decoder, {path}{child}; name another part to read that")
        wrapper = known.wrappers.get(name, wrapper)
        wrappers.append((path, config))
        config, path = config[child], f"{path}{child}."
        name = type_of(config, path)
        if wrapper and (not name or (wrapper.fixed and name not in known.families and name not in known.wrappers)):
            name = wrapper.text

    while name not in known.families and name in known.wrappers:  # older files keep the text model's keys at the top
        wrapper = known.wrappers[name]
        if not (wrapper.fixed or "hidden_size" in config or "head_dim" in config):
            raise RopeError(f"this {name} config has no text_config, and so does not describe its text model")
        name = wrapper.text
    model = Model(config, _family(name, config, wrapper), name or None, path, tuple(notes), tuple(wrappers))
    if not (model.known or allow_unknown):
        raise OverrideError(f"{unknown_type(model)}, and ", *PAIRING_ADVICE)
    _refuse(model)
    return model


def unknown_type(model: Model) -> str:
    """The start of a message about a model of no known family."""
    if not model.model_type:
        return "the config has no model_type"
    if model.model_type in table().families:
        return f"this {model.model_type} model is of no known size"
    close = nearest(model.model_type, table().families, cutoff=0.8)
    hint = f" (the nearest is {close!r})" if close else ""
    return f"model type {show(model.model_type)} is not a known RoPE family{hint}"


def _family(name: str, config: Mapping[str, Any], wrapper: Wrapper | None) -> Family:
    known = table()
    # A checkpoint that brings its own code may have added RoPE under a familiar name.
    if name in known.without_rope and "auto_map" not in config and not affirming_key(config):
        raise RopeError(f"model type {name!r} does not use RoPE")
    latent: dict[str, Any] = (
        {"rotary_slice": "latent", "scales_softmax": True} if config.get("qk_rope_head_dim") else {}
    )
    if name == "mistral_params":
        if config.get("dsa"):
            return known.families["mistral_large4_text"]
        # Mistral's code tells its first model, whose base is 10000, by the window.
        defaults = {"rope_theta": 1e4 if config.get("sliding_window") else 1e6}
        return replace(known.families[name], defaults=defaults, **latent)
    if name == "baichuan" and config.get("hidden_size") not in (4096, 5120):
        return UNKNOWN  # its size does not tell whether it has RoPE or ALiBi
    if family := known.families.get(name) or known.towers.get(name):
        if family.rotary_slice == "latent" and config.get("use_mla") is False:
            family = Family(name, in_transformers=False, notes=["use_mla is false, so the attention is Llama's"])
        return replace(family, defaults={**family.defaults, **wrapper.defaults}) if wrapper else family
    if "_class_name" in config and "model_type" not in config:
        raise RopeError(f"the diffusers class {show(config['_class_name'])} has no RoPE, or one that is not known here")
    if describes_images(config) or (name in known.not_text and re.search("vis|vit|video|sam|eomt|_dit", name)):
        raise RopeError(
            f"this is not a text model, and how a {show(name or 'nameless')} tower rotates is not known here: "
            "if it does, build its Rope with rw.axial, and confirm it with rw.check(..., axes=True)"
        )
    return replace(UNKNOWN, **latent)


def _refuse(model: Model) -> None:
    family = model.family
    if family.refused:
        raise RopeError(f"no Rope describes model type {family.name!r}: {family.refused}")
    for key, reason in family.refused_if.items():
        if model.keys(Evidence()).get(key, boolean):
            raise RopeError(f"no Rope describes model type {family.name!r} with {key} on: {reason}")
    for key, entry in model.entries.items():
        _refuse_misspelling(key, entry, model.entries)


def _refuse_misspelling(key: str, entry: Entry, entries: Scope) -> None:
    """A misspelt key may no longer look like a RoPE key, so the default would silently apply."""
    if key not in _EASILY_MISSPELT and key.strip()[:1].lower() in "rp":
        similar = [usual for usual in _EASILY_MISSPELT if abs(len(usual) - len(key)) < 3]
        meant = nearest(key, similar, cutoff=0.89)
        if meant and meant not in entries and key != "partial_rotary_factors":
            raise RopeError(f"unknown key {show(entry.source)}: did you mean {meant!r}?")
