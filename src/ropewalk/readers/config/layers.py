"""How many layers a model has, of which kinds, and which of them rotate."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ropewalk.errors import RopeError, non_negative
from ropewalk.readers.config.model import Model
from ropewalk.readers.keys import (
    Check,
    Entry,
    Keys,
    Scope,
    boolean,
    file_entries,
    list_of,
    lowercase,
    mapping,
    nearest,
    non_negative_int,
    sequence,
    show,
    whole_number,
)
from ropewalk.readers.reading import MAX_LAYERS, Origin
from ropewalk.readers.vocabulary import affirming_key

FULL, SLIDING = "full_attention", "sliding_attention"

NOT_ATTENTION = frozenset({"linear_attention", "mamba", "conv", "recurrent", "moe", "mlp", "cross_attention"})
ATTENTION = frozenset(
    {FULL, SLIDING, "chunked_attention", "indexed_attention", "reference_sliding_attention", "hybrid", "hybrid_sliding"}
    | {"compressed_sparse_attention", "heavily_compressed_attention"}
)
_OLD_KINDS = {"attention": FULL} | dict.fromkeys(
    ("deepseek_sparse_attention", "qwen_sparse_attention", "minimax_m3_sparse"), "indexed_attention"
)

LAYER_KEYS = frozenset(
    {"rope_theta", "rope_ratio", "partial_rotary_factor", "rotary_dim", "rope_interleave"}
    | {"head_dim", "qk_rope_head_dim", "hidden_size", "num_attention_heads"}
    | {"original_max_position_embeddings", "max_position_embeddings"}
)
"""The keys outside the RoPE dict that shape a layer's rope."""

_ONE_PER_LAYER = ("layer_types", "layers_block_type", "hybrid_override_pattern")

# Lists with one value per layer, and the key that each value stands for.
_PER_LAYER = {
    "rope_theta": "rope_theta",
    "layer_rope_theta": "rope_theta",
    "partial_rotary_factors": "partial_rotary_factor",
}

PER_LAYER_KEYS = frozenset(
    {*_PER_LAYER, "no_rope_layers", "use_rope_layers", "no_rope_layer_interval", "yarn_only_types"}
)
"""The keys that set layers apart in every family."""


class Layer(NamedTuple):
    """What sets one layer apart."""

    kind: str
    why_nope: str | None
    """Why it has no rotation (NoPE), or None if it rotates."""
    own: Scope
    """The keys that hold for it alone."""


def count_layers(model: Model, keys: Keys) -> int | None:
    """The number of layers, if the config or the family says."""
    listed = [model.entries[key] for key in _ONE_PER_LAYER if key in model.entries]
    if listed and not keys.in_file("num_hidden_layers"):
        entry = listed[0]
        count: int | None = len(entry.value if isinstance(entry.value, str) else entry.checked(sequence)) or None
    elif model.family.layer_count_keys:
        count = sum(keys.get(key, non_negative_int) or 0 for key in model.family.layer_count_keys) or None
    else:
        count = keys.get("num_hidden_layers", whole_number)
        if count and keys.entries("num_hidden_layers")[0].key == "num_layers":
            count *= model.family.sublayers
    if count is not None and count > MAX_LAYERS:
        raise RopeError(f"the config has {count} layers, past the limit of {MAX_LAYERS}")
    return count


def find_layers(model: Model, keys: Keys, count: int) -> list[Layer]:
    """Each of the model's `count` layers."""
    kinds = [kind for kind in _kinds(model, keys, count) if kind != model.family.padding_layer_type]
    if not kinds:
        raise RopeError(f"layer_types has nothing but {model.family.padding_layer_type!r} entries")
    if not model.known and len({kind for kind in kinds if kind not in NOT_ATTENTION}) > 1:
        dicts = (model.config.get(key) for key in ("rope_scaling", "rope_parameters"))
        if not any(isinstance(values, Mapping) and kinds[0] in values for values in dicts):
            raise RopeError(
                "layer_types lists several kinds of attention, and only the model's code says which of them rotate or "
                "are scaled: load a copy of the config with rope_parameters for each kind, and null where none applies"
            )
    own = _own_keys(model, keys, len(kinds))
    return list(map(Layer, kinds, _nope_reasons(model, keys, kinds, own), own))


def _per_layer(keys: Keys, name: str, count: int) -> list[Entry]:
    """The first `count` items of a list. Some go on, for the layers of a multi-token prediction head."""
    entry = next(iter(keys.entries(name)), None)
    if entry is None or not (values := keys.evidence.take(entry, sequence)):
        return []
    if len(values) < count:
        raise RopeError(f"{entry.source} has {len(values)} entries for {count} layers: give one per layer")
    return [entry._replace(value=value) for value in values[:count]]


def _kind(name: str, value: Any) -> str:
    return _OLD_KINDS.get(kind := lowercase(name, value), kind)


def _flag(name: str, value: Any) -> bool:
    return value is True or non_negative(name, value) > 0


def _kinds(model: Model, keys: Keys, count: int) -> list[str]:
    family = model.family
    rule = family.kinds_from
    form = rule.get("holds")
    if named := _per_layer(keys, "layer_types", count):
        keys.evidence.origins["layer_types"] = Origin("listed", named[0].source)
        return [entry.checked(_kind) for entry in named]
    if form == "flags" and (flags := _per_layer(keys, rule["key"], count)):
        return [rule["on" if entry.value not in (None, False) and entry.checked(_flag) else "off"] for entry in flags]
    if form == "indices" and keys.entries(rule["key"]):
        chosen = set(keys.get(rule["key"], list_of(non_negative_int)) or ())
        return [rule["on" if layer in chosen else "off"] for layer in range(count)]
    if form == "names" and (names := keys.get(rule["key"], list_of(_kind))):
        return _repeat(names, count)
    if family.dense_prefix:
        dense = min(keys.get("first_k_dense_replace", non_negative_int) or 0, count)
        prefix = {**family.pattern, "period": "prefix_dense_sliding_window_pattern"}
        return follow_pattern(prefix, keys, dense) + follow_pattern(family.pattern, keys, count - dense)
    if family.pattern:
        keys.evidence.origins["layer_types"] = Origin("a pattern", f"{family.name} default")
    return follow_pattern(family.pattern, keys, count)


def _repeat(cycle: Sequence[str], count: int) -> list[str]:
    return [cycle[layer % len(cycle)] for layer in range(count)]


def follow_pattern(pattern: Mapping[str, Any], keys: Keys, count: int) -> list[str]:
    """The kinds of `count` layers under a `Family.pattern`."""
    cycle = pattern.get("cycle", [""])
    period = keys.get(pattern["period"], _period) if "period" in pattern else None
    if isinstance(period, str):
        cycle = [SLIDING if letter == "L" else FULL for letter in period[:MAX_LAYERS]]
    elif period is not None:
        # The cycle has one layer of the rarer kind, at its start or at its end.
        run = min(period, count + 1) - 1
        cycle = [cycle[0]] * run + [cycle[-1]] if cycle[0] == cycle[1] else [cycle[0]] + [cycle[-1]] * run
    kinds = _repeat(cycle, count)[:: -1 if pattern.get("from_end") else 1]
    first = pattern.get("first", [])[:count]
    kinds[: len(first)] = first
    return [*kinds[:-1], pattern["last"]] if kinds and "last" in pattern else kinds


def _period(name: str, value: Any) -> int | str:
    """A cycle's length, or its layers spelled as local and global, "LLLG"."""
    return value if isinstance(value, str) and value and set(value) <= {"L", "G"} else whole_number(name, value)


def _own_keys(model: Model, keys: Keys, count: int) -> list[Scope]:
    own: list[Scope] = [{} for _ in range(count)]
    for key, name in _PER_LAYER.items():
        if key != name or isinstance(model.config.get(key), list | tuple):
            for scope, entry in zip(own, _per_layer(keys, key, count), strict=False):
                scope[name] = entry
    for entry in keys.entries("per_layer_config"):
        for number, values in entry.checked(mapping).items():
            if not (str(number).isdecimal() and len(str(number)) < 9):
                raise RopeError(f"{entry.source} is keyed by layer number, but has the key {show(number)}")
            if int(number) < count and values is not None:
                scope = file_entries(Entry(values, entry.source).checked(mapping), f"{entry.source}.{number}.")
                own[int(number)] |= {key: scope[key] for key in scope if key in {*LAYER_KEYS, "rope_parameters"}}
    return own


def _switched_off(model: Model, keys: Keys) -> str | None:
    family = model.family
    if "*" in family.nope_layer_types:
        if key := affirming_key(model.config):
            raise RopeError(f"{show(key)} says that this model uses RoPE, but {family.name} attention never rotates")
        return f"{family.name} attention never rotates, whatever the config's keys say"
    for key, wanted in family.rotates_if.items():
        check: Check[Any] = (
            boolean if isinstance(wanted, bool) else whole_number if isinstance(wanted, int) else lowercase
        )
        if (found := keys.get(key, check)) != wanted:
            return f"{key} is {show(found)}"
    if family.null_base_is_off:
        inner = model.config.get("rope_parameters")
        holder = inner if isinstance(inner, Mapping) and "rope_theta" in inner else model.config
        if holder.get("rope_theta", True) is None:
            return "rope_theta is null"
    return None


def _nope_reasons(model: Model, keys: Keys, kinds: Sequence[str], own: Sequence[Scope]) -> list[str | None]:
    """Why each layer does not rotate."""
    family, count = model.family, len(kinds)
    if off := _switched_off(model, keys):
        return [off] * count
    nope = () if model.config.get(family.nope_requires or "", True) is None else family.nope_layer_types
    # Despite its name, no_rope_layers has 1 for a layer that rotates.
    flags = _per_layer(keys, "no_rope_layers", count) or _per_layer(keys, "use_rope_layers", count)
    if not model.known and model.config.get("no_rope_layers") == []:
        raise RopeError("no_rope_layers is empty, which leaves it to the model's code: list 1 or 0 for each layer")
    interval = None if flags else keys.get("no_rope_layer_interval", whole_number)
    usual = follow_pattern(family.pattern, keys, count) if family.nope_by_pattern else kinds
    forced = _forced_layers(keys, count) if family.dense_prefix else set()

    def reason(layer: int, kind: str) -> str | None:
        base = own[layer].get("rope_theta")
        if kind in NOT_ATTENTION:
            return "no self-attention"
        if flags and not flags[layer].checked(boolean):
            return f"{flags[layer].source} has 0"
        if interval and (layer + 1) % interval == 0:
            return f"no_rope_layer_interval is {interval} ({keys.evidence.origins['no_rope_layer_interval'].source})"
        if base is not None:
            return None if base.value != 0 or base.key != "layer_rope_theta" else f"{base.source} has 0"
        if (nope or family.kind_defaults) and not family.labels and kind not in ATTENTION:
            raise RopeError(f"unknown layer type {show(kind)}: the nearest known one is {nearest(kind, ATTENTION)!r}")
        return f"{family.name} does not rotate in {kind}" if usual[layer] in nope and layer not in forced else None

    return [reason(layer, kind) for layer, kind in enumerate(kinds)]


def _forced_layers(keys: Keys, count: int) -> set[int]:
    """A dense prefix that has only full attention rotates, although later layers of that kind do not."""
    if keys.get("prefix_dense_sliding_window_pattern", whole_number) != 1:
        return set()
    if mlps := _per_layer(keys, "mlp_layer_types", count):
        return {layer for layer, entry in enumerate(mlps) if entry.value == "dense"}
    return set(range(min(keys.get("first_k_dense_replace", non_negative_int) or 0, count)))
