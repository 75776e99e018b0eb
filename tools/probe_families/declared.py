"""What transformers' config classes reveal about a family, without building its model."""

import inspect
import itertools
import re
from functools import cache
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING

from ropewalk.readers.config.layers import follow_pattern
from ropewalk.readers.config.model import ALIASES, TEXT_KEYS
from ropewalk.readers.keys import Evidence, Keys

from .tiny import build_config, field_defaults, model_class

SIZES = ("hidden_size", "num_attention_heads", "num_hidden_layers", "max_position_embeddings", "head_dim")
OTHERS = ("qk_rope_head_dim", "original_max_position_embeddings", "no_rope_layer_interval")
PERIODS = (
    *("sliding_window_pattern", "global_attn_every_n_layers", "global_attention_every_n_layers"),
    *("full_attention_interval", "layer_group_size"),
)
MAIN_KINDS = ("full_attention", "indexed_attention", "hybrid", "main")
LINEAR = {"rope_type": "linear", "factor": 2.0}


@cache
def source_of(model_type: str) -> str:
    """The text of a type's config and model code."""
    folder = Path(inspect.getfile(CONFIG_MAPPING[model_type])).parent
    return "".join(
        file.read_text("utf-8") for part in ("configuration", "modeling") for file in folder.glob(f"{part}_*.py")
    )


def try_config(model_type: str, **values: Any) -> Any:
    """A config, or None if transformers rejects it."""
    try:
        return build_config({"model_type": model_type, **values})
    except Exception:
        return None


def declared(model_type: str, written: dict[str, Any]) -> dict[str, Any]:
    """The fields of a `Family` that its config class gives away."""
    spelled, fields = CONFIG_MAPPING[model_type].attribute_map, field_defaults(model_type)
    stock = build_config({"model_type": model_type})
    names = [*SIZES, *OTHERS, *written.get("rotates_if", ()), written.get("kinds_from", {}).get("key")]
    names += [] if hasattr(stock, "rope_parameters") else ["rotary_dim", "rope_theta"]
    defaults = {name: fields[key] for name in names if fields.get(key := spelled.get(name, name)) is not None}
    if "num_hidden_layers" not in defaults and hasattr(stock, "num_hidden_layers"):  # a property in some families
        defaults["num_hidden_layers"] = stock.num_hidden_layers
    rule = written.get("kinds_from", {})
    listed = getattr(stock, rule.get("key", ""), None)
    if listed and listed != list(range(len(listed))):  # a list of all layers is no default of its own
        defaults[rule["key"]] = listed
    aliases = {
        name: [key] for name, key in spelled.items() if name in SIZES + OTHERS and key not in ALIASES.get(name, ())
    }
    found = {"defaults": defaults, "aliases": aliases, "pattern": {}}
    if rule.get("holds") != "names":
        found["pattern"] = _pattern(model_type, stock)
    parameters = getattr(stock, "rope_parameters", None) or {}
    if any(isinstance(value, dict) for value in parameters.values()):
        found |= _by_kind(model_type, stock)
        defaults["rope_theta"] = found["kind_defaults"][_main_kind(found["kind_defaults"])]["rope_theta"]
    elif parameters:
        bare = try_config(model_type, rope_parameters={"rope_type": "default"})
        bare = bare.rope_parameters if bare else parameters
        defaults |= _geometry(bare)
        if parameters["rope_type"] != "default" or _geometry(parameters) != _geometry(bare):
            found["parameters"] = {k: v for k, v in parameters.items() if k not in ("type", "max_position_embeddings")}
    return found


def _geometry(parameters: dict[str, Any] | None) -> dict[str, Any]:
    values = {key: (parameters or {}).get(key) for key in ("rope_theta", "partial_rotary_factor")}
    return {key: value for key, value in values.items() if value is not None and value != 1}


def _main_kind(kinds: Any) -> str:
    return next(kind for kind in (*MAIN_KINDS, *kinds) if kind in kinds)


def _by_kind(model_type: str, stock: Any) -> dict[str, Any]:
    """For a family whose RoPE dict is nested by layer type."""

    def nested(**values: Any) -> dict[str, Any]:
        found = getattr(try_config(model_type, **values), "rope_parameters", None) or {}
        return {kind: value for kind, value in found.items() if kind in parameters}

    parameters = dict(sorted(stock.rope_parameters.items()))
    kinds = [kind for kind, value in parameters.items() if isinstance(value, dict)]
    bare = nested(rope_parameters={kind: {"rope_type": "default"} for kind in kinds})
    own = {kind: _geometry(bare.get(kind)) | {"rope_theta": parameters[kind]["rope_theta"]} for kind in kinds}
    found: dict[str, Any] = {"kind_defaults": own}
    if any(
        not value or value["rope_type"] != "default" or _geometry(value) != own[kind]
        for kind, value in parameters.items()
    ):
        found["parameters"] = parameters
    if getattr(stock, "is_heterogeneous", False):
        for kind, layer in zip(stock.layer_types, stock.per_layer_config, strict=True):
            for name in ("head_dim", "qk_rope_head_dim"):
                if getattr(layer, name, None) != field_defaults(model_type).get(name):
                    own[kind][name] = getattr(layer, name)
    main, moved = _main_kind(kinds), nested(rope_theta=777.0)
    found["own_base_layer_types"] = [
        kind
        for kind in kinds
        if own[kind]["rope_theta"] != own[main]["rope_theta"] and _geometry(moved.get(kind)).get("rope_theta") != 777
    ]
    flat = nested(rope_scaling=LINEAR)
    scaled = sorted(kind for kind, value in flat.items() if value and value["rope_type"] == "linear")
    if scaled and scaled != kinds:
        found["scaled_layer_types"] = scaled
    return found


def _pattern(model_type: str, stock: Any) -> dict[str, Any]:
    """The simplest rule that gives the default `layer_types` at several depths."""
    samples = [getattr(try_config(model_type, num_hidden_layers=n), "layer_types", None) for n in (49, 48, 31, 10)]
    samples = [list(kinds) for kinds in (*samples, getattr(stock, "layer_types", None)) if kinds]
    if not samples:
        return {}
    kinds, keys = samples[0], Keys(Evidence())
    for first, last, from_end, length in itertools.product(range(4), (False, True), (False, True), range(1, 9)):
        cycle = kinds[::-1][:length] if from_end else kinds[length * first :][:length]
        pattern = {"first": kinds[:first], "cycle": cycle, "from_end": from_end, "last": last and kinds[-1]}
        pattern = {key: value for key, value in pattern.items() if value}
        if all(follow_pattern(pattern, keys, len(sample)) == sample for sample in samples):
            for key in PERIODS:
                changed = key in source_of(model_type) and try_config(
                    model_type, num_hidden_layers=len(kinds), **{key: 7}
                )
                if changed and list(changed.layer_types) != kinds:
                    pattern["period"] = key
            return pattern
    raise LookupError(f"no pattern fits the layer types {kinds}")


def default_text_config(model_type: str) -> tuple[str | None, Any]:
    """The key under which a type holds a text model, and the config that it has there by default. Or None for each."""
    child = next((key for key in TEXT_KEYS if key in CONFIG_MAPPING[model_type].sub_configs), None)
    return child, child and getattr(try_config(model_type), child, None)


def wrapper(model_type: str) -> dict[str, Any] | None:
    """The `Wrapper` fields of a type that holds a text model."""
    kind = CONFIG_MAPPING[model_type]
    child, text = default_text_config(model_type)
    if text is None:
        return None
    found = {"text": type(text).model_type.lower(), "fixed": kind.sub_configs[child] is type(text)}
    # A few wrappers lay defaults of their own under a text config that the file gives.
    given = getattr(try_config(model_type, **{child: {"model_type": type(text).model_type}}), child, None)
    if given is not None and (plain := try_config(type(text).model_type)) is not None:
        ours, theirs = (_sizes(config) for config in (given, plain))
        found["defaults"] = {name: value for name, value in ours.items() if theirs.get(name) != value}
    return found


def _sizes(config: Any) -> dict[str, Any]:
    values = config.to_dict()
    return {name: values[name] for name in SIZES if values.get(name)} | _geometry(values.get("rope_parameters"))


def mentions_rope(model_type: str) -> bool:
    """Whether anything in a type's code is rotary."""
    return bool(re.search(r"(?i)rotary|(?<![a-z])rope(?![a-z])", re.sub("#.*", "", source_of(model_type))))


def code_of(model_type: str) -> str:
    """As `source_of`, with the code that a type borrows from other families."""
    kinds = [*CONFIG_MAPPING[model_type].__mro__, model_class(model_type)]
    files = {inspect.getfile(kind) for kind in kinds if ".models." in kind.__module__}
    return "".join(Path(file).read_text("utf-8") for file in files)
