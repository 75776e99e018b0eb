"""No config key is silently dropped: one that may affect positions is used, known to be inert, or refused."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ropewalk.errors import RopeError
from ropewalk.readers.config.layers import LAYER_KEYS, PER_LAYER_KEYS
from ropewalk.readers.config.model import ALIASES, Model
from ropewalk.readers.config.scopes import KIND_KEYS, ROPE_DICT_KEYS
from ropewalk.readers.keys import Evidence, show
from ropewalk.readers.overrides import Override, OverrideError
from ropewalk.readers.reading import Reading
from ropewalk.readers.vocabulary import Topic, affirms_rope, is_switch, snake_case, topic, why_inert
from ropewalk.rope import Rope

MAX_KEYS = 20_000
"""At all depths of the model that is read. Other parts and quantisation settings do not count."""

_OTHER_PARTS = re.compile(
    r"(?:^|_)(?:vision|visual|vit|image|img|video|audio|speech|talker|code2wav|token2wav|encoder|projector|resampler"
    r"|perceiver|vq|codec|multimodal|quantization|quant|compression|id2label|label2id|auto_map|task_specific_params"
    r"|generation)(?:_|$)"
)
"""Dicts that describe something other than this model's attention."""

_HEAD_SIZES = ("head_size", "d_head", "dim_head", "d_kv", "size_per_head", "qk_head_dim", "attention_head_size")
_PATCHES = ("spatial_patch_size", "temporal_patch_size", "spatial_merge_size")
_RECURRENT = ("mamba_", "ssm_", "linear_conv_", "kda_")
_BY_KIND = frozenset(key for keys in KIND_KEYS.values() for names in keys.values() for key in names)
_OVERRIDABLE = frozenset(
    {*LAYER_KEYS, *ROPE_DICT_KEYS, *PER_LAYER_KEYS, *(key for keys in ALIASES.values() for key in keys)}
    - {"rope_ratio", "rope_interleave", "qk_rope_head_dim", "rotary_dim"}
)
"""Keys with a place in the order of precedence: one that was not consulted has lost to another."""


@dataclass
class Audit:
    """Judges the keys that `reading` did not use."""

    model: Model
    reading: Reading
    evidence: Evidence
    overrides: Mapping[str, Any]
    ropes_differ: Callable[[Model], bool]
    """Whether a variant of the model has other ropes than `reading`."""

    def inert_keys(self) -> dict[str, str]:
        """Why each of them has no effect, by its path. Raises `RopeError` for one of which that is not known."""
        model, inert = self.model, dict(self.evidence.inert)
        unknown: list[tuple[str, Any, Topic | str]] = []
        counter = itertools.count()
        for path, config in (*model.wrappers, (model.path, model.config)):
            for key, value in _leaf_values(config, model.path.removeprefix(path).partition(".")[0], counter):
                about = self._topic(key)
                if path != model.path and _concerns_wrapper(config, key):
                    continue
                if about is None or path + key in self.evidence.seen:
                    continue
                if path != model.path and (key in _OVERRIDABLE or value == model.config.get(key)):
                    reason = self._outside(path, key, value)
                else:
                    reason = self._why_inert(key, value, about)
                if reason:
                    inert[path + key] = reason
                else:
                    unknown.append((path + key, value, about))
        if unknown:
            raise self._refusal(unknown)
        return inert

    @cached_property
    def ropes(self) -> list[Rope]:
        """The rope of each group that rotates."""
        return [group.rope for group in self.reading.groups if group.rope]

    def _topic(self, key: str) -> Topic | str | None:
        if not self.model.known and key in _HEAD_SIZES:
            return "head_dim"
        if not self.model.known and key in _PATCHES:
            return "other"  # a stack that takes patches among its tokens has axes that only its code knows
        if not self.model.known and key.startswith(_RECURRENT) and all(g.attends for g in self.reading.groups):
            return "attending"  # some layers are recurrent, and no list says which
        return topic(snake_case(key)) or (topic(snake_case(key.rpartition(".")[2])) if "." in key else None)

    def _outside(self, path: str, key: str, value: Any) -> str | None:
        """For a key of the text model that stands in a config around it. Many files repeat them there."""
        reason = f"the text model is described by {self.model.path[:-1]}"
        if self.model.config.get(key) is not None and (key not in ROPE_DICT_KEYS or value == self.model.config[key]):
            return reason
        if (key in ROPE_DICT_KEYS and any(rope.scaling for rope in self.ropes)) or not value:
            return reason
        if self.ropes_differ(replace(self.model, config={**self.model.config, key: value})):
            raise RopeError(
                f"{path}{key} = {show(value)} disagrees with {self.model.path[:-1]}, which describes the text model: "
                "move it there, or remove it"
            )
        return reason

    def _why_inert(self, key: str, value: Any, about: str) -> str | None:
        family, name = self.model.family, snake_case(key)
        if reason := family.inert.get(key) or why_inert(name):
            return reason
        if key in family.inert_if and value == family.inert_if[key]["value"]:
            return str(family.inert_if[key]["reason"])
        if about in self.overrides:
            return f"{about}= takes its place"
        own = re.sub(r"^per_layer_config\.\d+\.(?!rope_scaling)", "", key)
        if own in (_OVERRIDABLE if own == key else {*LAYER_KEYS, "rope_parameters"}) or own in self.model.own_spellings:
            return "no layer depends on it"
        if key in _BY_KIND and any(group.kind for group in self.reading.groups):
            return "no layer is of that kind, or another key decides"
        if key == "attn_type_list" and isinstance(value, list) and all(flag == 1 for flag in value):
            return "it gives every layer softmax attention"
        if about in ("attending", "sliding"):
            return self._about_layers(value, about)
        if affirms_rope(name, value) or all(_agrees(rope, name, value, about) for rope in self.ropes):
            return "it agrees with the rope"
        return "it is switched off" if _is_off(name, value, about) else None

    def _about_layers(self, value: Any, about: str) -> str | None:
        groups = self.reading.groups
        if self.model.config.get("layer_types") and (about == "sliding" or len({g.kind for g in groups}) > 1):
            return "layer_types lists the layers"
        if about == "sliding" and self.model.known and len({group.rope for group in groups if group.attends}) == 1:
            return "sliding layers rotate like the others"
        return "it is switched off" if value is False or _empty(value) else None

    def _refusal(self, unknown: list[tuple[str, Any, Topic | str]]) -> RopeError:
        keys = ", ".join(f"{show(key)} = {show(value)}" for key, value, _ in unknown[:4])
        keys += f" and {len(unknown) - 4} more" * (len(unknown) > 4)
        topics = dict.fromkeys(about for *_, about in unknown)
        advice: list[str | Override] = []
        if topics.keys() <= vars(self.ropes[0]).keys():  # each is an argument of Rope
            for about in topics:
                advice += [" and " if advice else "pass ", Override(about)]
            advice.append(" as the model's code has it; or, ")
        where = f"in {self.model.family.name} models" if self.model.known else "for this model"
        return OverrideError(
            f"{keys} may bear on positions, and has no known meaning {where}: ",
            *advice,
            "if the model's code ignores that, load a copy of the config without it",
        )


def _concerns_wrapper(config: Mapping[str, Any], key: str) -> bool:
    """A wrapper's scale_factor shrinks images, and a few have a RoPE dict of their own, for their other inputs."""
    return key == "scale_factor" or (
        key in ROPE_DICT_KEYS and config.get("model_type") in ("fuyu", "molmo3", "musicflamingo")
    )


def _leaf_values(config: Mapping[str, Any], text_key: str, counter: Iterator[int]) -> Iterator[tuple[str, Any]]:
    """Every value that is set, by its path. The RoPE dicts count as one value, as their reader checks their keys."""
    pending = [("", config)]
    while pending:
        path, values = pending.pop()
        for key, value in values.items():
            if next(counter) == MAX_KEYS:
                raise RopeError(f"the config is past the limit of {MAX_KEYS} keys in one model")
            if value is None or (not path and key == text_key):
                continue
            children = _children(f"{path}{key}", value)
            if not children or key == "rope_parameters" or (key in ROPE_DICT_KEYS and not path):
                yield f"{path}{key}", value
            elif not _OTHER_PARTS.search(snake_case(str(key))):
                pending += [child for child in children if key == "attn_config" or not child[1].get("model_type")]


def _children(path: str, value: Any) -> list[tuple[str, Mapping[str, Any]]]:
    if isinstance(value, list | tuple):
        return [(f"{path}.{index}.", item) for index, item in enumerate(value) if type(item) is dict and item]
    return [(f"{path}.", value)] if isinstance(value, Mapping) and value else []


def _empty(value: Any) -> bool:
    return isinstance(value, str | list | tuple | Mapping) and not value


def _agrees(rope: Rope, name: str, value: Any, about: str) -> bool:
    """Whether the key only repeats what other keys have said."""
    if isinstance(value, bool):
        return about == "pairing" and (value != ("neox" in name)) == (rope.pairing == "interleaved")
    if isinstance(value, str):
        return about == "scaling" and rope.scaling is None and value.lower() in ("default", "none", "origin")
    repeated: dict[str, list[float]] = {
        "base": [rope.base],
        "head_dim": [rope.head_dim],
        "rotary_dim": [rope.rotary_dim, rope.rotary_dim / rope.head_dim],
        "scaling": [getattr(rope.scaling, "factor", 1)],
    }
    return isinstance(value, int | float) and value in repeated.get(about, [1] if name == "rope_ratio" else [])


def _is_off(name: str, value: Any, about: str) -> bool:
    if about == "pairing" or is_switch(name) or name.startswith("apply_"):
        return False  # these change the model when false
    if name == "qk_rope_head_dim" or about == "encoding":
        return value is False or (isinstance(value, int | float) and value == 0)
    return value is False or (about != "other" and _empty(value))
