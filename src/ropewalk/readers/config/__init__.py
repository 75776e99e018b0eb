"""Reading a transformers-style config."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from ropewalk.errors import RopeError
from ropewalk.readers.config.audit import Audit
from ropewalk.readers.config.differences import differences
from ropewalk.readers.config.layers import Layer, count_layers, find_layers
from ropewalk.readers.config.model import Model, find_model, unknown_type
from ropewalk.readers.config.rotation import read_layer
from ropewalk.readers.keys import Entry, Evidence
from ropewalk.readers.overrides import PAIRING_ADVICE, MissingValue, Override, OverrideError, in_unknown_model
from ropewalk.readers.reading import Group, Reading

MAX_SETTINGS = 128
"""How many layers may each have settings of their own."""

_MAX_NOTES = 40
_BASES = {"rope_theta", "rotary_emb_base", "layer_rope_theta"}


def read_config(
    config: Mapping[str, Any], overrides: Mapping[str, Any] = MappingProxyType({}), compare: bool = True,
    part: str | None = None,
) -> Reading:  # fmt: skip
    """The RoPE of the text model in `config`, or of its `part`. `compare` adds where transformers differs."""
    model = find_model(config, part, allow_unknown=True)
    if model.known or "pairing" in overrides:
        return _read_and_audit(model, overrides, compare)
    # A pairing is advised only if nothing else is in doubt.
    try:
        reading = _read_and_audit(model, {**overrides, "pairing": "half"}, compare=False)
    except RopeError as error:
        raise in_unknown_model(unknown_type(model), error) from None
    if reading.why_no_rope:
        return reading
    raise OverrideError(f"{unknown_type(model)}, and ", *PAIRING_ADVICE)


def _read_and_audit(model: Model, overrides: Mapping[str, Any], compare: bool) -> Reading:
    evidence = Evidence()
    try:
        reading = read_model(model, overrides, evidence)
    except MissingValue:
        _require_base(model, overrides, evidence, " and ", Override("head_dim"))
        raise
    if reading.why_no_rope:
        return reading

    layers = reading.layers

    def ropes_differ(other: Model) -> bool:
        try:
            for group in _layer_groups(other, overrides, Evidence(lists=evidence.lists)):
                ropes = {id(rope): rope for rope in map(layers.__getitem__, group.layers)}
                if any(rope != group.rope for rope in ropes.values()):
                    return True
        except (RopeError, IndexError):
            return True
        return False

    inert = Audit(model, reading, evidence, overrides, ropes_differ).inert_keys()
    _require_base(model, overrides, evidence)
    notes = [*model.notes, *model.family.notes, *evidence.notes, *_family_notes(model)]
    departures = differences(model, reading, evidence, ropes_differ) if compare and model.family.in_transformers else ()
    return replace(
        reading,
        notes=tuple(dict.fromkeys(notes))[:_MAX_NOTES],
        differences_by_cause=dict(departures),
        inert={key: reason for key, reason in inert.items() if key not in evidence.seen},
    )


def _require_base(model: Model, overrides: Mapping[str, Any], evidence: Evidence, *more: str | Override) -> None:
    if not (model.known or "base" in overrides or evidence.used & _BASES):
        raise MissingValue(
            "without rope_theta the model may not use RoPE at all: if its code does, pass ", Override("base"), *more
        )


def read_model(model: Model, overrides: Mapping[str, Any], evidence: Evidence) -> Reading:
    """The groups of `model`'s layers. Notes go to `evidence`."""
    count = count_layers(model, model.keys(evidence))
    merged: dict[Any, tuple[Group, list[int]]] = {}
    for group in _layer_groups(model, overrides, evidence):
        merged.setdefault((group.rope, group.kind), (group, []))[1].extend(group.layers)
    groups = tuple(replace(group, layers=tuple(sorted(numbers))) for group, numbers in merged.values())
    return Reading(model.model_type, groups, counted=count is not None)


def _layer_groups(model: Model, overrides: Mapping[str, Any], evidence: Evidence) -> Iterator[Group]:
    """A group for each set of layers that have the same keys, read when it is asked for."""
    keys = model.keys(evidence)
    alike: dict[Any, tuple[Layer, list[int]]] = {}
    for number, layer in enumerate(find_layers(model, keys, count_layers(model, keys) or 1)):
        alike.setdefault(_signature(layer), (layer, []))[1].append(number)
    if len(alike) > MAX_SETTINGS:
        raise RopeError(f"the config's layers differ in more ways than the limit of {MAX_SETTINGS}")
    for layer, numbers in alike.values():
        group = read_layer(model, layer, replace(evidence, origins=dict(evidence.origins)), overrides)
        yield replace(group, layers=tuple(numbers))


def _signature(layer: Layer) -> tuple[Any, ...]:
    return layer.kind, layer.why_nope, *((key, _identity(entry)) for key, entry in layer.own.items())


def _identity(entry: Entry) -> Any:
    return (type(entry.value), entry.value) if isinstance(entry.value, int | float) else id(entry.value)


def _family_notes(model: Model) -> Iterator[str]:
    if not model.known:
        yield "the family is unknown, so the usual conventions are assumed: confirm them with rw.check"
    if model.family.rotary_slice == "latent":
        yield "latent attention: the Rope covers only the rotated channels, which are the last of each head"
    if model.family.axis_names:
        yield f"the position axes are: {model.family.axis_names}"
