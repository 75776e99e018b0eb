"""From the keys of a RoPE dict to a scheme."""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields, replace
from functools import partial
from typing import Any

from ropewalk.errors import RopeError, finite, non_negative, positive
from ropewalk.readers.families import Family
from ropewalk.readers.keys import Check, Keys, Scope, boolean, list_of, lowercase, nearest, show, whole_number
from ropewalk.readers.vocabulary import snake_case, topic
from ropewalk.rope_parameters import MAXIMUM, ORIGINAL
from ropewalk.scaling import (
    NTK,
    DynamicNTK,
    Ladder,
    Linear,
    Llama3,
    LongRoPE,
    PerPair,
    Proportional,
    Scaling,
    YaRN,
    registered,
)

ALIASES = {"rope_type": ("type",), "factor": ("scaling_factor",), "mrope_interleaved": ("interleaved",)}

GEOMETRY_KEYS = frozenset({"rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved", "interleaved"})
"""The keys that do not belong to the scheme, and so outlive it when one dict replaces another."""

INERT_KEYS = frozenset({"finetuned", MAXIMUM})
"""Written by the YaRN authors' code and by Mistral's converter, and read by no static scheme."""

KNOWN_KEYS = frozenset(
    {*GEOMETRY_KEYS, *INERT_KEYS, "rope_type", "type", "factor", "scaling_factor", ORIGINAL, "llama_4_scaling_beta"}
    | {"beta_fast", "beta_slow", "truncate", "extrapolation_factor", "mscale", "mscale_all_dim"}
    | {"attention_factor", "attn_factor", "apply_yarn_scaling", "alpha", "low_freq_factor", "high_freq_factor"}
    | {"short_factor", "long_factor", "short_mscale", "long_mscale"}
)

_SYNONYMS = {"su": "longrope", "mrope": "default"}


def original_length(keys: Keys) -> int:
    """The length that the model was trained at before scaling."""
    purpose = f"nor an {ORIGINAL}, and the scaling needs the trained length"
    return keys.get(ORIGINAL, whole_number, "original_length") or keys.require(
        MAXIMUM, whole_number, purpose, "original_length"
    )


def _factor(keys: Keys) -> float:
    return keys.require("factor", positive, "which this rope_type needs")


def _present(keys: Keys, **checks: Check[Any]) -> dict[str, Any]:
    return {name: value for name, check in checks.items() if (value := keys.get(name, check)) is not None}


def _dynamic(keys: Keys) -> Scaling:
    if alpha := keys.get("alpha", non_negative):
        return NTK(alpha)
    # transformers and vLLM both start at the configured maximum, even beside an original length.
    name = ORIGINAL if keys.in_file(ORIGINAL) and not keys.in_file(MAXIMUM) else MAXIMUM
    return DynamicNTK(
        _factor(keys), keys.require(name, whole_number, "where dynamic scaling starts", "original_length")
    )


def _yarn(keys: Keys, each_mscale_counts: bool = False) -> Scaling:
    length = original_length(keys)
    if not (keys.entries("factor") or keys.entries(ORIGINAL)):
        raise RopeError(f"the config has no factor, nor an {ORIGINAL} to work it out from, and YaRN needs one")
    factor = keys.get("factor", positive) or keys.require(MAXIMUM, whole_number, "nor a factor for YaRN") / length
    betas = {
        name: beta for name, beta in _present(keys, beta_fast=non_negative, beta_slow=non_negative).items() if beta
    }
    mscales = _present(keys, mscale=non_negative, mscale_all_dim=non_negative)
    if mscales and not (each_mscale_counts or (mscales.get("mscale") and mscales.get("mscale_all_dim"))):
        keys.evidence.notes.append("mscale and mscale_all_dim change the amplitude only when both are non-zero")
        mscales = {}
    ramp = _present(keys, truncate=boolean, extrapolation_factor=non_negative)
    amplitude = keys.get("attention_factor", positive, "amplitude")
    if amplitude is None and keys.get("apply_yarn_scaling", boolean) is False:  # Mistral's way of saying 1
        amplitude = 1.0
    scheme = YaRN(factor, length, **betas, **ramp, **mscales, amplitude=amplitude)
    if (multiplier := keys.get("attn_factor", positive) or 1) != 1:
        return replace(scheme, amplitude=multiplier * scheme.stretch(Ladder.of(10, [2]))[1])
    return scheme


def _llama3(keys: Keys) -> Scaling:
    bounds = _present(keys, low_freq_factor=positive, high_freq_factor=positive)
    return Llama3(_factor(keys), original_length(keys), **bounds)


def _longrope(keys: Keys) -> Scaling:
    lists = list_of(positive)
    short, long = (keys.require(name, lists, "which longrope needs") for name in ("short_factor", "long_factor"))
    length, factor = original_length(keys), keys.get("factor", positive)
    if factor is None:
        maximum = keys.require(MAXIMUM, whole_number, "nor a factor, and longrope's amplitude needs one")
    else:
        maximum = round(min(factor * length, 2.0**63))
    both = keys.get("attention_factor", positive, "amplitude")
    amplitudes = (keys.get(name, positive) or both for name in ("short_mscale", "long_mscale"))
    scheme = LongRoPE(short, long, length, maximum, *amplitudes)
    if (multiplier := keys.get("attn_factor", positive) or 1) != 1:
        before, after = (multiplier * scheme.at_length(n).amplitude for n in (length, length + 1))
        return replace(scheme, short_amplitude=before, long_amplitude=after)
    return scheme


def _proportional(keys: Keys) -> Scaling:
    fraction = keys.get("partial_rotary_factor", non_negative, "fraction")
    return Proportional(1.0 if fraction is None else fraction, keys.get("factor", positive) or 1.0)


def whole_ladder_ntk(factor: float, width: int) -> Scaling:
    """The "ntk" of Alibaba's GTE models: the base grows by `factor`, and every pair slows by one more step of it."""
    return PerPair([factor ** ((2 * pair + 2) / width) for pair in range(width // 2)])


_READERS: dict[str, Callable[[Keys], Scaling | None]] = {
    "default": lambda keys: None,
    "linear": lambda keys: Linear(_factor(keys)),
    "dynamic": _dynamic,
    "yarn": _yarn,
    "deepseek_yarn": partial(_yarn, each_mscale_counts=True),
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
}


def _users_scheme(keys: Keys, name: str, inner: Scope) -> Scaling:
    scheme: Any = registered[name]
    arguments = {}
    for field in fields(scheme):
        if field.init and field.name in inner:
            arguments[field.name] = keys.evidence.take(inner[field.name], partial(_frozen, field.type), field.name)
        elif field.init and field.default is MISSING and field.default_factory is MISSING:
            raise RopeError(f"the config has no {field.name}, which rope_type {name!r} needs")
    try:
        built: Scaling = scheme(**arguments)
    except TypeError as error:
        raise RopeError(f"rope_type {name!r} cannot take the config's values: {error}") from error
    return built


def _frozen(annotation: Any, name: str, value: Any) -> Any:
    """A value of the field's type, with JSON's lists as tuples, since a scheme must be hashable."""
    if isinstance(value, list | tuple):
        return tuple(_frozen(None, name, item) for item in value)
    if isinstance(value, Mapping):
        raise TypeError(f"{name} must be a number, a string or a list")
    checks: dict[str, Check[Any]] = {"int": partial(whole_number, minimum=-(2**63)), "float": finite, "bool": boolean}
    check = checks.get(getattr(annotation, "__name__", annotation))
    return check(name, value) if check else value


def refuse_unknown_keys(inner: Scope, known: frozenset[str] = KNOWN_KEYS) -> None:
    """Raise for the first key of a RoPE dict that nothing reads."""
    for key, entry in inner.items():
        if key not in known:
            raise RopeError(f"unknown key {show(entry.source)}: the nearest known key is {nearest(key, known)!r}")


def refuse_keys_not_overridden(inner: Scope, overrides: Mapping[str, Any]) -> None:
    """`scaling=` stands for the scheme's keys, known or not, but not for the rest of a RoPE dict."""
    topics = {key: topic(snake_case(key)) or topic(snake_case(f"rope_{key}")) for key in inner}
    own = {key for key, about in topics.items() if about in overrides or about in ("other", "scaling")}
    refuse_unknown_keys(inner, KNOWN_KEYS | {key for key in own if "layer" not in key})


def read_scheme(keys: Keys, inner: Scope, family: Family, width: Callable[[], int]) -> Scaling | None:
    """The scheme that the RoPE dict `inner` names. `keys` finds its values, and `width` counts the rotated channels."""
    spelled = keys.get("rope_type", lambda name, value: _SYNONYMS.get(found := lowercase(name, value), found), "scheme")
    keys.evidence.types |= {entry.value for entry in keys.entries("rope_type")[:1]}
    name = family.rope_type_aliases.get(spelled or "", spelled or "default")
    if name in registered:
        scheme: Any = registered[name]
        refuse_unknown_keys(inner, KNOWN_KEYS | {field.name for field in fields(scheme) if field.init})
        return _users_scheme(keys, name, inner)
    if name == "whole_ladder_ntk":
        refuse_unknown_keys(inner)
        return whole_ladder_ntk(_factor(keys), width())
    if name not in _READERS:
        raise RopeError(
            f"unknown rope_type {show(name)}: the nearest known type is {nearest(name, [*_READERS, *registered])!r}. "
            "A scheme of your own gets a name with @rw.register"
        )
    refuse_unknown_keys(inner)
    if not spelled:
        for key in ("factor", "scaling_factor", "alpha", "long_factor"):
            if key in inner and inner[key].value != 1:
                raise RopeError(f"{inner[key].source} is set, but no rope_type says which scheme it belongs to")
    return _READERS[name](keys)
