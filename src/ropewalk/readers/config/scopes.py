"""Which of a config's keys hold for one layer, and in what order."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ropewalk.errors import RopeError
from ropewalk.readers.config.layers import ATTENTION, FULL, LAYER_KEYS, NOT_ATTENTION, SLIDING, Layer
from ropewalk.readers.config.model import Model
from ropewalk.readers.config.schemes import ALIASES, GEOMETRY_KEYS, refuse_unknown_keys
from ropewalk.readers.keys import Entry, Evidence, Keys, Scope, file_entries, mapping, renamed, sequence, show
from ropewalk.rope_parameters import MAXIMUM, ORIGINAL

KIND_KEYS: dict[str, dict[str, tuple[str, ...]]] = {
    SLIDING: {
        "rope_theta": ("rope_local_base_freq", "local_rope_theta", "swa_rope_theta"),
        "head_dim": ("swa_head_dim",),
        "qk_rope_head_dim": ("swa_qk_rope_head_dim",),
    },
    FULL: {"rope_theta": ("global_rope_theta",), "head_dim": ("global_head_dim",)},
    "compress": {"rope_theta": ("compress_rope_theta",)},
}
"""Outer keys that hold for one kind of layer."""

ROPE_DICT_KEYS = ("rope_scaling", "rope_parameters")

_WIDTH_KEYS = frozenset({"head_dim", "qk_rope_head_dim"})


class RopeDict(NamedTuple):
    """The RoPE dict of one layer."""

    inner: Scope
    inherited: Scope
    """Keys that still apply from the dict that it replaces or is nested in."""
    nested: bool
    """Whether the config has a dict for each kind of layer."""


def is_nested(parameters: Any) -> bool:
    """Whether a RoPE dict holds one dict for each kind of layer."""
    return isinstance(parameters, Mapping) and any(isinstance(value, Mapping) for value in parameters.values())


def rope_dict(model: Model, layer: Layer, label: str, evidence: Evidence) -> RopeDict | None:
    """The dict for a layer whose kind goes by `label`, or None where it is null."""
    family = model.family
    outer = model.entries | layer.own
    found = [outer[key] for key in ROPE_DICT_KEYS if key in outer and outer[key].value]
    if not found and family.parameters:
        found = [Entry(family.parameters, f"{family.name} default")]
    only = model.entries.get("yarn_only_types")
    covered = evidence.take(only, sequence) if only and only.value else family.scaled_layer_types
    scopes, inherited, nested = list[Scope](), Scope(), False
    for entry in found:
        values, path = evidence.take(entry, mapping), f"{entry.source}."
        if entry.key:  # until some layer takes it
            unused = (path + str(key) for key, value in values.items() if value is not None)
            evidence.inert |= {source: "no layer takes it" for source in unused if source not in evidence.inert}
        if names := [key for key, value in values.items() if isinstance(value, Mapping) or key in ATTENTION]:
            nested, name = True, _nested_name(entry, names, label)
            inherited |= _shared_keys(values, names, path)
            _refuse_unknown_kinds(model, names, path)
            if values[name] is None:
                return None
            evidence.seen.add(f"{path}{name}")
            values, path = values[name], f"{path}{name}."
            values = Entry(values, path[:-1]).checked(mapping)
        elif covered is not None and label not in covered:
            values = {key: values.get(key) for key in GEOMETRY_KEYS if label not in family.own_base_layer_types}
        elif label in family.own_base_layer_types:
            values = {**values, "rope_theta": None}
        if scope := file_entries(values, path):
            scopes.append(scope if entry.key else model.assume({key: values[key] for key in scope}))
    if not nested and family.parameters.get(label, True) is None:
        return None
    if len(scopes) == 2:
        refuse_unknown_keys(scopes[1])
        inherited |= {key: entry for key, entry in scopes[1].items() if key in GEOMETRY_KEYS}
        evidence.notes.append("rope_scaling takes the place of rope_parameters, which keeps only its base and widths")
    return RopeDict(scopes[0] if scopes else {}, inherited, nested)


def _nested_name(entry: Entry, names: list[Any], label: str) -> Any:
    if label in names:
        return label
    if not label and len(names) == 1 and names[0] in ATTENTION:
        return names[0]
    problem = f"has nothing for {show(label)}" if label else "the config has no layer_types"
    raise RopeError(f"{entry.source} is nested by layer type, {show(names)}, but {problem}")


def _refuse_unknown_kinds(model: Model, names: list[Any], path: str) -> None:
    for name in names:
        if name not in model.kinds and name not in ATTENTION and name not in NOT_ATTENTION:
            raise RopeError(f"unknown key {show(f'{path}{name}')}: it is not a layer type of this model")


def _shared_keys(values: Mapping[Any, Any], names: list[Any], path: str) -> Scope:
    """The plain keys that some files leave between the dicts of the layer kinds."""
    beside = file_entries(values, path)
    for name in names:
        beside.pop(str(name), None)
    refuse_unknown_keys(beside)
    for key, entry in beside.items():
        if key not in {"rope_type", "type", ORIGINAL, MAXIMUM, *GEOMETRY_KEYS}:
            raise RopeError(f"{entry.source} stands beside the layer types: put it inside those that it is for")
    return {key: beside[key] for key in beside.keys() & {ORIGINAL, *GEOMETRY_KEYS}}


def _is_proportional(*dicts: Any) -> bool:
    return any(isinstance(values, Mapping) and values.get("rope_type") == "proportional" for values in dicts)


def layer_keys(model: Model, layer: Layer, label: str, evidence: Evidence, rope: RopeDict) -> Keys:
    """All that holds for a layer: its own keys, the RoPE dict, its kind's keys, the outer ones, the defaults."""
    family = model.family
    if not (label or family.in_transformers):
        for entry in (entry for keys in KIND_KEYS.values() for entry in renamed(model.entries, keys).values()):
            raise RopeError(f"{entry.source} holds for some layers, but the config has no layer_types to say which")
    for_kind = renamed(model.entries, KIND_KEYS.get(label, {}))
    kind_defaults = model.assume(family.kind_defaults.get(label, {}))
    if "per_layer_config" in model.entries:  # it then holds every width that differs
        kind_defaults = {key: entry for key, entry in kind_defaults.items() if key not in _WIDTH_KEYS}

    # An outer key that describes the other layers neither counts for this one nor is overridden.
    hidden = {*for_kind, *layer.own, *kind_defaults.keys() & _WIDTH_KEYS}
    hidden |= {"rope_theta"} if label in family.own_base_layer_types else set()
    if _is_proportional(*family.parameters.values()) and not _is_proportional(family.parameters.get(label)):
        hidden.add("partial_rotary_factor")
    outer = [{key: scope[key] for key in LAYER_KEYS - hidden if key in scope} for scope in model.spelled]

    inner = [{key: entry for key, entry in rope.inner.items() if key != MAXIMUM}, renamed(rope.inner, ALIASES)]
    if not any(entry.key for entry in rope.inner.values()):  # a default dict yields to all that the file says
        order = [for_kind, *outer, *inner]
    elif rope.nested:
        order = [*inner, for_kind, *outer]
    else:
        # Phi-3 keeps the true original length outside the dict, and transformers follows that for every flat one.
        outside = {ORIGINAL: outer[1].pop(ORIGINAL)} if ORIGINAL in outer[1] and not family.kind_defaults else {}
        order = [outside, for_kind, *inner, *outer]
    return Keys(evidence, layer.own, *order, rope.inherited, kind_defaults, model.assume(family.defaults))
