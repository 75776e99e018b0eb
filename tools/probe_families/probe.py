"""Write the table of model families, src/ropewalk/readers/families/probed.json, from the installed transformers.

    python -m tools.probe_families               every model type
    python -m tools.probe_families llama gemma   only these; on the release that wrote the table

Defaults come from each config class. Conventions come from running a tiny model: the one combination under which the
reader reproduces every layer's scores is kept. A type that none fits is reported, and refused by the table until
stated.toml explains it.
"""

import itertools
import json
import re
from dataclasses import replace
from typing import Any

import transformers
from transformers import CONFIG_MAPPING

from ropewalk import RopeError
from ropewalk.readers.config import read_model
from ropewalk.readers.config.layers import NOT_ATTENTION
from ropewalk.readers.config.model import Model
from ropewalk.readers.families import FOLDER, Family, merge, stated
from ropewalk.readers.keys import Evidence
from ropewalk.readers.reading import Reading

from .declared import code_of, declared, mentions_rope, wrapper
from .observe import Observation, agrees, observe, rotates
from .tiny import field_defaults, tiny
from .trials import YARN, trials, with_inner

TABLE = FOLDER / "probed.json"

UNRUNNABLE = ("roformer", "clvp_decoder", "inkling2_text", "moshi_depth")
"""Their attention cannot be watched in the common way, so stated.toml gives their conventions."""

_TEXT_WITHOUT_VOCABULARY = ("blt_global_transformer", "muse_glimmer_assistant")
_NOT_TEXT = re.compile(
    r"vision$|audio$|_encoder$(?<!dia_encoder)(?<!local_encoder)|wav2vec2|parakeet|lasr|_asr_streaming|alignment_head|seamless"
)


def is_text_model(model_type: str) -> bool:
    """Whether a type is a transformer over tokens whose code has RoPE in it."""
    fields, spelled = field_defaults(model_type), CONFIG_MAPPING[model_type].attribute_map
    has_tokens = "vocab_size" in fields or model_type in _TEXT_WITHOUT_VOCABULARY
    has_heads = fields.get(spelled.get("num_attention_heads", "num_attention_heads")) or "rope_parameters" in fields
    if not (has_tokens and has_heads) or _NOT_TEXT.search(model_type):
        return False
    return "rope_parameters" in fields or mentions_rope(model_type)


def read(family: Family, values: dict[str, Any]) -> Reading:
    """What the reader makes of a config under a candidate family."""
    return read_model(Model(values, family), {}, Evidence())


def fits(family: Family, values: dict[str, Any], observed: Observation | None) -> bool:
    """Whether the reader reproduces what transformers did."""
    try:
        return observed is not None and agrees(read(family, values).layers, observed, family.rotary_slice == "latent")
    except RopeError:
        return False


def try_observe(family: Family, values: dict[str, Any]) -> Observation | None:
    """What transformers does with a config, or None if it cannot run it."""
    try:
        return observe(values, axes=2 if family.axes == "alternating" else 0)
    except Exception:
        return None


def conventions(model_type: str, found: dict[str, Any], written: dict[str, Any]) -> dict[str, Any]:
    """The pairing, direction, slice, axes and unrotated kinds that explain a tiny model."""
    values = tiny(model_type)
    observed = observe(values, axes=2 if written.get("axes") == "alternating" else 0)
    if not any(map(rotates, observed.layers)):
        if "rope_parameters" in field_defaults(model_type) or not any(observed.layers):
            raise LookupError("no rotation was seen")
        return {"defaults": found["defaults"], "nope_layer_types": ["*"]}
    try:
        groups = read(merge(model_type, found, written), values).groups
    except RopeError:
        groups = ()
    unrotated = [g.kind for g in groups if g.rope and not any(rotates(observed.layers[layer]) for layer in g.layers)]
    found = found | {"nope_layer_types": sorted(set(unrotated))}
    if observed.sections:
        found["defaults"] = found["defaults"] | {"mrope_section": list(observed.sections)}
    layouts = ["chunked", "interleaved", "time_last"] if observed.sections else [None]
    places = ["latent"] if "qk_rope_head_dim" in found["defaults"] or "labels" in written else []
    choices = {"reverse": [False, True], "rotary_slice": [*places, "leading", "trailing"], "axes": layouts}
    choices["pairing"] = ["half", "interleaved"]
    for chosen in itertools.product(*choices.values()):
        candidate = found | dict(zip(choices, chosen, strict=True))
        if fits(merge(model_type, candidate, written), values, observed):
            return candidate
    raise LookupError("no convention reproduces its scores")


def scaled_attention(family: Family, values: dict[str, Any]) -> dict[str, Any]:
    """Whether YaRN's keys reach the softmax scale and the queries."""
    config = with_inner(values, **YARN)
    plain, scaled = try_observe(family, with_inner(values, **YARN | {"mscale_all_dim": 0})), try_observe(family, config)
    if plain is None or scaled is None:
        return {}
    softmax = any(
        a and b and a.softmax_scale != b.softmax_scale for a, b in zip(plain.layers, scaled.layers, strict=True)
    )
    return {"scales_softmax": softmax, "obeyed_keys": ["llama_4_scaling_beta"] * fits(family, config, scaled)}


def find_obeyed_keys(model_type: str, family: Family, values: dict[str, Any]) -> set[str]:
    """The optional keys under which transformers still does what the reader says."""
    words = {*re.findall(r"\w+", code_of(model_type)), "rope_theta", "rope_scaling", "rope_parameters"}
    obeyed, usual = set(), read(family, values).layers
    for key, changes in trials(values, next(rope for rope in usual if rope)):
        config, trusting = values | changes, replace(family, obeyed_keys=[key])
        if key in words - obeyed and fits(trusting, config, try_observe(family, config)):
            obeyed |= {key} if read(trusting, config).layers != usual else set()
    return obeyed


def probe(model_type: str, written: dict[str, Any]) -> dict[str, Any]:
    """The probed fields of one family."""
    found = declared(model_type, written)
    if model_type not in UNRUNNABLE:
        found = conventions(model_type, found, written)
    if model_type not in UNRUNNABLE and found["nope_layer_types"] != ["*"]:
        family, values = merge(model_type, found, written), tiny(model_type)
        found |= scaled_attention(family, values)
        found["obeyed_keys"] = sorted([*found.get("obeyed_keys", ()), *find_obeyed_keys(model_type, family, values)])
        kinds = {*found["pattern"].get("cycle", ()), *found["pattern"].get("first", ())}
        if not (family.kind_defaults or family.nope_layer_types or kinds & NOT_ATTENTION):
            del found["pattern"]
    blank = Family("")
    return {key: value for key, value in found.items() if value and value != getattr(blank, key)}


def write(table: dict[str, Any]) -> None:
    """One line per model type, so that a new release gives a readable diff."""

    def section(value: Any) -> str:
        if not isinstance(value, dict):
            return json.dumps(value)
        lines = (f"  {json.dumps(name)}: {json.dumps(value[name], sort_keys=True)}" for name in sorted(value))
        return "{\n" + ",\n".join(lines) + "\n }"

    TABLE.write_text(
        "{\n" + ",\n".join(f' "{key}": {section(value)}' for key, value in table.items()) + "\n}\n",
        "utf-8",
        newline="\n",
    )


def main(chosen: list[str]) -> int:
    """Probe the chosen model types, or all. Returns the number that could not be explained."""
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    for name in chosen:
        if name not in CONFIG_MAPPING or not is_text_model(name):
            raise SystemExit(f"{name} is not a text model with RoPE in transformers {transformers.__version__}")
    old, written, failures = json.loads(TABLE.read_text()), stated(), 0
    if chosen and old["transformers"] != transformers.__version__:  # the rest would be relabelled without a probe
        raise SystemExit(f"the table is from transformers {old['transformers']}: install that, or probe every type")
    families, wrappers, rest = old["families"] if chosen else {}, {}, []
    for model_type in CONFIG_MAPPING:
        name = model_type.lower()
        if not is_text_model(model_type):
            if fields := wrapper(model_type):
                wrappers[name] = {key: value for key, value in fields.items() if value}
            else:
                rest.append(model_type)
        elif written.get(name, {}).keys() & {"refused"}:
            families[name] = {}
        elif model_type in chosen or not chosen:
            try:
                families[name] = probe(model_type, written.get(name, {}))
            except Exception as error:
                failures += 1
                families[name] = {"refused": "its rotation could not be reproduced from transformers' code"}
                print(f"{model_type}: {type(error).__name__}: {' '.join(str(error).split())[:200]}", flush=True)
    rotary = {name for name in rest if mentions_rope(name) or "rope_parameters" in field_defaults(name)}
    lists = {"without_rope": set(rest) - rotary, "not_text": rotary}
    lists = {key: sorted(name.lower() for name in names) for key, names in lists.items()}
    write({"transformers": transformers.__version__, "families": families, "wrappers": wrappers, **lists})
    print(f"{len(families)} families, {failures} unexplained; {len(wrappers)} wrappers")
    return failures
