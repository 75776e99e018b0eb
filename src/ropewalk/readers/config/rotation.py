"""The `Rope` of one layer of a config."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ropewalk.axes import MAX_HEAD_DIM, mrope, take_turns
from ropewalk.errors import RopeError, finite, integer, non_negative, positive
from ropewalk.readers.config.axial import axial_arguments
from ropewalk.readers.config.dialects import own_query_scaling, own_scheme
from ropewalk.readers.config.layers import NOT_ATTENTION, Layer
from ropewalk.readers.config.model import Model
from ropewalk.readers.config.schemes import INERT_KEYS, original_length, read_scheme, refuse_keys_not_overridden
from ropewalk.readers.config.scopes import layer_keys, rope_dict
from ropewalk.readers.keys import Evidence, Keys, Scope, boolean, list_of, show, whole_number
from ropewalk.readers.overrides import MissingValue, Override, OverrideError
from ropewalk.readers.reading import Group, Origin
from ropewalk.rope import Rope
from ropewalk.rope_parameters import MAXIMUM, ORIGINAL, softmax_gain
from ropewalk.scaling import DynamicNTK, Linear, Llama3, LongRoPE, Proportional, Scaling, YaRN


def read_layer(model: Model, layer: Layer, evidence: Evidence, overrides: Mapping[str, Any]) -> Group:
    """The group of `layer`, with its layer numbers left empty."""
    label = model.family.label(layer.kind)
    found = None if layer.why_nope else rope_dict(model, layer, label, evidence)
    if found is None:
        reason = Origin(False, layer.why_nope or f"the RoPE dict has null for {label}")
        return Group((), None, layer.kind, layer.kind not in NOT_ATTENTION, origins={"rotates": reason})

    keys = layer_keys(model, layer, label, evidence, found)
    base = positive("base", overrides["base"]) if "base" in overrides else _base(keys)
    if "scaling" in overrides:
        refuse_keys_not_overridden(found.inner, overrides)
        scaling = overrides["scaling"]
    else:
        scaling = _scheme(model, keys, found.inner, lambda: _slice(model, keys, None, base, overrides)["rotary_dim"])
    geometry = _slice(model, keys, scaling, base, overrides)
    arguments = {"scaling": scaling, **_conventions(model, keys), **_attention_factors(model, keys, scaling, overrides)}
    if model.family.axial and "axes" not in overrides:
        arguments |= axial_arguments(model.family, model.keys(keys.evidence), geometry["rotary_dim"], base)
        if arguments["scaling"] is not scaling and "scaling" in overrides:
            raise RopeError(
                f"a {model.family.name} model's own frequencies are {arguments['scaling']!r}, which scaling= would "
                "drop: load it without, and build on that scheme"
            )
    elif "axes" not in overrides:
        arguments["axes"] = _axes(model, keys, geometry["rotary_dim"] // 2, "pairing" in overrides)
    rope = Rope(**{**arguments, **overrides, **geometry})

    trained, extended = _lengths(keys, scaling)
    evidence.origins |= {name: Origin(value, "override") for name, value in overrides.items()}
    for key, entry in found.inner.items():
        if entry.key and entry.source not in evidence.seen:
            evidence.inert[entry.source] = (
                "an override decides" if "scaling" in overrides else "the scheme has no use for it"
            )
            evidence.notes += [f"{entry.source} = {show(entry.value)} has no effect here"] * (key not in INERT_KEYS)
    return Group((), rope, layer.kind, True, trained, extended, evidence.origins)


def _scheme(model: Model, keys: Keys, inner: Scope, width: Callable[[], int]) -> Scaling | None:
    family = model.family
    scheme = read_scheme(keys, inner, family, width)
    if scheme is None:
        return own_scheme(model, keys.evidence)
    if family.axial:
        raise RopeError(f"{keys.evidence.origins['scheme'].source} names a scheme, but {family.name} models take none")
    if not model.has_custom_code or not any(entry.key for entry in inner.values()):
        return scheme
    defaults = (family.remote_code or {}).get(model.remote_module or "")
    if defaults is None or not isinstance(scheme, YaRN) or ("mscale" in defaults and scheme.amplitude):
        raise RopeError(
            f"auto_map shows that this checkpoint brings its own code, {show(model.remote_module)}, which need not "
            f"scale as {family.name} models do ({type(scheme).__name__}): pass scaling= as that code has it; or, to "
            "run it on transformers' own code, load a copy of the config without auto_map"
        )
    missing: dict[str, Any] = {name: value for name, value in defaults.items() if name not in inner}
    keys.evidence.origins |= {name: Origin(value, f"{model.remote_module} default") for name, value in missing.items()}
    return replace(scheme, **missing)


def _base(keys: Keys) -> float:
    base = keys.get("rope_theta", positive, "base")
    if not keys.in_file("rope_theta") and (ratio := keys.get("rope_ratio", positive, "base")):
        # Nothing else in their configs tells ChatGLM2's long variant from its successors.
        if ratio > 1 and keys.get(MAXIMUM, whole_number) == 2048 * ratio:
            raise OverrideError(
                f"rope_ratio = {ratio:g} divides the positions in ChatGLM2 but multiplies the base in later models, "
                "and this looks like the former: pass ",
                Override("base", 10000),
                f" and scaling=rw.Linear({ratio:g}), or the base alone",
            )
        keys.evidence.origins["base"] = Origin(10000 * ratio, f"10000 * {keys.evidence.origins['base'].source}")
        return 10000 * ratio
    if base is None:
        keys.evidence.origins["base"] = Origin(10000.0, "the usual default")
    return base or 10000.0


def _head_dim(model: Model, keys: Keys) -> int:
    if head_dim := keys.get("head_dim", whole_number):
        return head_dim
    hidden, heads = (keys.get(name, whole_number) for name in ("hidden_size", "num_attention_heads"))
    if not (hidden and heads):
        missing = "num_attention_heads" if hidden else "hidden_size"
        raise MissingValue(f"the config has no {missing}, nor a head_dim: pass ", Override("head_dim"))
    head_dim = model.family.head_multiple * hidden // heads
    keys.evidence.origins["head_dim"] = Origin(head_dim, "from hidden_size and num_attention_heads")
    return head_dim


def _slice(
    model: Model, keys: Keys, scaling: Scaling | None, base: float, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """The head, the channels in it that rotate, and the base that goes with that width."""
    place = model.family.rotary_slice
    latent = keys.get("qk_rope_head_dim", whole_number, "head_dim") if place == "latent" else None
    head_dim = integer(
        "head_dim", overrides["head_dim"] if "head_dim" in overrides else latent or _head_dim(model, keys)
    )
    if head_dim > MAX_HEAD_DIM:
        raise RopeError(f"the head has {head_dim} channels, past the limit of {MAX_HEAD_DIM}")
    start = integer("rotary_start", overrides.get("rotary_start", 0), minimum=0)
    if "rotary_dim" in overrides:
        width = integer("rotary_dim", overrides["rotary_dim"])
    elif latent or isinstance(scaling, Proportional):
        width = min(latent or head_dim, head_dim)
    else:
        width = _width(keys, head_dim) or head_dim - start
    if width % 2 and width < head_dim and "rotary_dim" not in overrides and isinstance(scaling, Linear | Llama3 | None):
        # transformers rounds an odd width up to whole pairs, but divides the exponents by the odd number.
        keys.evidence.notes.append(f"the odd rotated width {width} is read as {width + 1}, with the base to match")
        base, width = min(base, 1e100) ** ((width + 1) / width), width + 1
    if place == "latent" and "head_dim" not in overrides:
        head_dim = width
    if place != "leading" and "rotary_start" not in overrides:
        start = max(head_dim - width, 0)
    return {"head_dim": head_dim, "rotary_dim": width, "rotary_start": start, "base": base}


def _width(keys: Keys, head_dim: int) -> int | None:
    if keys.entries("rotary_dim") and not keys.in_file("partial_rotary_factor"):
        return keys.get("rotary_dim", whole_number)
    fraction = keys.get("partial_rotary_factor", positive)
    if fraction is None:
        return None
    source = keys.evidence.origins["partial_rotary_factor"].source
    if fraction > 1 or head_dim * fraction < 1:
        raise RopeError(f"{source} must be at most 1 and leave some of the {head_dim} channels, got {fraction}")
    width = int(head_dim * fraction)
    for entry in keys.entries("rotary_dim"):
        keys.evidence.seen.add(entry.source)
        if entry.key and entry.value != width:
            keys.evidence.notes.append(f"{entry.source} = {show(entry.value)} is overridden by {source} = {fraction}")
    return width


def _conventions(model: Model, keys: Keys) -> dict[str, Any]:
    family = model.family
    pairing, source = family.pairing, f"{family.name} family"
    # Elsewhere the key may be left over from a training framework, with the weights permuted since.
    if "rope_interleave" in family.obeyed_keys or (family.rotary_slice == "latent" and pairing == "interleaved"):
        for entry in keys.entries("rope_interleave")[:1]:
            pairing, source = "interleaved" if keys.evidence.take(entry, boolean) else "half", entry.source
    elif "rope_interleave" in family.aliases and keys.get("rope_interleave", boolean):
        pairing, source = "interleaved", keys.evidence.origins.pop("rope_interleave").source
    keys.evidence.origins["pairing"] = Origin(pairing, source)
    if family.reverse:
        keys.evidence.origins["reverse"] = Origin(True, f"{family.name} family")
    return {"pairing": pairing, "reverse": family.reverse}


def _attention_factors(
    model: Model, keys: Keys, scaling: Scaling | None, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """What the checkpoint asks of attention besides the rotation."""
    factors: dict[str, Any] = {}
    if model.family.scales_softmax and scaling is not None:
        if "scaling" in overrides or not keys.entries("rope_type"):
            mscale = getattr(scaling, "mscale_all_dim", 0)
        elif keys.get("apply_yarn_scaling", boolean) is False:
            mscale = 0
        else:
            mscale = keys.get("mscale_all_dim", non_negative)
        if mscale:
            gain = softmax_gain(getattr(scaling, "factor", None) or keys.get("factor", positive) or 1, mscale)
            factors["softmax_scale_factor"] = gain
            keys.evidence.origins["softmax_scale_factor"] = Origin(gain, "mscale_all_dim, in latent attention")
    if beta := keys.get("llama_4_scaling_beta", finite):
        factors["query_scaling"] = beta, original_length(keys)
    elif query_scaling := own_query_scaling(model, keys.evidence):
        factors["query_scaling"] = query_scaling
    return factors


def _axes(model: Model, keys: Keys, pairs: int, pairing_given: bool) -> tuple[int, ...] | None:
    layout = model.family.axes
    if layout == "alternating":
        return tuple(pair % 2 for pair in range(pairs))
    sections = keys.get("mrope_section", list_of(whole_number))
    if sections is None:
        if not model.known and ("mrope" in keys.evidence.types or keys.in_file("mrope_interleaved")):
            raise RopeError("the config asks for M-RoPE, but has no mrope_section: pass axes=")
        for entry in keys.entries("mrope_interleaved"):
            if entry.key == "interleaved" and entry.value and not pairing_given:
                raise OverrideError(
                    f"{entry.source} has no mrope_section to interleave: if it means channels, pass ",
                    Override("pairing"),
                )
        return None
    if (interleaved := keys.get("mrope_interleaved", boolean)) is not None and layout != "time_last":
        layout = "interleaved" if interleaved else "chunked"
    source = keys.evidence.origins["mrope_section"].source
    if layout is None and not model.known:
        raise RopeError(f"only the model's code says whether the axes of {source} are interleaved: pass axes=")
    if layout == "interleaved" and len(sections) == 3:
        return take_turns(sections, pairs)
    if sum(sections) != pairs:
        raise RopeError(f"mrope_section {show(list(sections))} ({source}) must add up to the {pairs} rotated pairs")
    if layout != "time_last":
        return mrope(sections, layout == "interleaved")
    if len(sections) != 3 or sections[0] != sections[1]:
        raise RopeError(f"{source} must be (height, width, time) with height = width, got {show(list(sections))}")
    return (1, 2) * sections[0] + (0,) * sections[2]


def _lengths(keys: Keys, scaling: Scaling | None) -> tuple[int | None, int | None]:
    """The trained length, and what the scaling extends it to."""
    maximum = keys.get(MAXIMUM, whole_number)
    if isinstance(scaling, LongRoPE):
        return scaling.original_length, scaling.max_length
    if isinstance(scaling, Llama3) and maximum and maximum > scaling.original_length:
        return scaling.original_length, maximum  # its factor is not the ratio of the lengths
    if isinstance(scaling, YaRN | Llama3 | DynamicNTK | Linear):
        # Under linear scaling, files differ on whether the maximum is the length before or after.
        trained = keys.get(ORIGINAL, whole_number) if isinstance(scaling, Linear) else scaling.original_length
        if trained:
            return trained, round(min(trained * scaling.factor, 2.0**63))
    return maximum, None
