"""The scheme that a GGUF file spreads over its `rope.scaling` keys and its tensors of divisors."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ropewalk.errors import RopeError, each, finite, flag, integer, non_negative, positive
from ropewalk.readers.gguf.architectures import Architecture
from ropewalk.readers.gguf.file import DIVISORS
from ropewalk.readers.gguf.metadata import Metadata, count
from ropewalk.readers.keys import lowercase
from ropewalk.readers.reading import Origin
from ropewalk.rope import Rope
from ropewalk.rope_parameters import softmax_gain
from ropewalk.scaling import NTK, Floats, Linear, Llama3, LongRoPE, PerPair, Proportional, Scaling, YaRN, yarn_gain

FIXED, SHORT, LONG = DIVISORS
_TYPES = ("none", "linear", "yarn", "longrope")


def original_length(keys: Metadata) -> int:
    """The length that the model was trained to before scaling."""
    key = "rope.scaling.original_context_length"
    return keys.require(key if keys.get(key, count, 0) else "context_length", integer, "original_length")


def scaled(plain: Rope, keys: Metadata, architecture: Architecture, tensors: Mapping[str, list[float]]) -> Rope:
    """`plain` with the file's scaling, and with the softmax factor that goes with it."""
    kind = keys.get("rope.scaling.type", lowercase, "linear", "scaling" if "rope.scaling.type" in keys else None)
    if kind not in _TYPES:
        raise RopeError(f"{keys.prefix}rope.scaling.type is {kind!r}: it must be one of {', '.join(_TYPES)}")
    if FIXED not in tensors and (kind == "longrope" or tensors) and not (SHORT in tensors and LONG in tensors):
        raise RopeError(f"longrope needs the tensors {SHORT} and {LONG}, and the file lacks one: convert it again")

    if architecture.needs_divisors and FIXED not in tensors:
        raise RopeError(f"the file lacks the tensor {FIXED}, which says which pairs turn: give the whole model's file")
    if (
        keys.architecture in ("phi3", "phimoe")
        and not tensors
        and original_length(keys) < keys.require("context_length", count)
    ):
        raise RopeError(f"the file's context is extended, but it lacks the tensor {LONG}: convert it again")

    factor_key = next((key for key in ("rope.scaling.factor", "rope.scale_linear") if key in keys), None)
    factor = (keys.require(factor_key, non_negative, "factor") if factor_key and kind != "none" else 0) or 1.0
    gain = (
        keys.require("rope.scaling.attn_factor", positive, "amplitude") if "rope.scaling.attn_factor" in keys else 1.0
    )
    scheme: Scaling | None = Linear(factor) if factor != 1 else None
    if kind == "yarn":
        scheme = _yarn(keys, architecture, factor, gain)
        if architecture.softmax_gain:
            plain = replace(plain, softmax_scale_factor=softmax_gain(factor, scheme.mscale_all_dim))
    if keys.get("rope.scaling.alpha", non_negative, 0.0):
        if scheme is not None:
            raise RopeError(f"{keys.prefix}rope.scaling.alpha cannot be combined with {kind} scaling")
        scheme = NTK(keys.require("rope.scaling.alpha", positive, "alpha"))
    rope = replace(plain, scaling=scheme)
    if architecture.softmax_gain and (rope.amplitude != 1 or (kind != "yarn" and factor * gain != 1)):
        keys.notes.append(
            "llama.cpp also folds this file's scaling into the softmax scale, beyond the factor read here"
        )
    if not tensors and (gain == 1 or kind == "yarn"):
        return rope

    # ggml divides by the tensor and then applies the keys, so the two multiply.
    slowdown, amplitude = plain.inv_freq / rope.inv_freq, rope.amplitude if kind == "yarn" else gain

    def divisors(name: str) -> Floats:
        values = tensors[name][: len(slowdown)] if architecture.width == "half" else tensors[name]
        if len(values) != len(slowdown):
            raise RopeError(f"the tensor {name} has {len(values)} entries for {len(slowdown)} rotated pairs")
        keys.origins[name.removesuffix(".weight")] = Origin(f"{len(values)} divisors", f"the tensor {name}")
        return np.multiply(each(name, values, positive), slowdown, dtype=np.float64)

    if FIXED in tensors or not tensors:
        return _recognise_scheme(plain, divisors(FIXED) if tensors else slowdown, amplitude)
    keys.notes.append("llama.cpp chooses the long factors by the size of its context, not by the length of a sequence")
    lengths = original_length(keys), keys.require("context_length", integer)
    short, long = divisors(SHORT).tolist(), divisors(LONG).tolist()
    return replace(plain, scaling=LongRoPE(short, long, *lengths, amplitude, amplitude))


def _yarn(keys: Metadata, architecture: Architecture, factor: float, gain: float) -> YaRN:
    extrapolation = keys.get("rope.scaling.yarn_ext_factor", finite, -1.0)
    log_multiplier = keys.get("rope.scaling.yarn_log_multiplier", non_negative, 0.0)
    all_dim = round(log_multiplier * 10, 12) if architecture.softmax_gain else log_multiplier
    if not keys.get("rope.scaling.original_context_length", count, 0):
        raise RopeError(
            f"the file has no {keys.prefix}rope.scaling.original_context_length, and its context_length may be the "
            "length before or after YaRN: read the config.json" + ", or pass scaling=" * (not architecture.softmax_gain)
        )
    if all_dim:
        keys.origins["mscale_all_dim"] = Origin(all_dim, f"{keys.prefix}rope.scaling.yarn_log_multiplier")
    yarn = YaRN(
        factor,
        original_length(keys),
        keys.get("rope.scaling.yarn_beta_fast", positive, architecture.beta_fast, "beta_fast"),
        keys.get("rope.scaling.yarn_beta_slow", positive, 1.0, "beta_slow"),
        keys.get("rope.scaling.yarn_truncate", flag, True, "truncate"),
        extrapolation if extrapolation >= 0 else 1.0,  # negative is llama.cpp's "not set"
        mscale=keys.get("rope.scaling.mscale", non_negative, 0.0) or (architecture.equal_mscales and all_dim) or 1.0,
        mscale_all_dim=all_dim,
    )
    usual = yarn_gain(factor, yarn.mscale) / yarn_gain(factor, all_dim)
    amplitude = _amplitude(keys, architecture, usual)
    unusual = {
        "yarn_beta_fast": yarn.beta_fast != architecture.beta_fast,
        "yarn_beta_slow": yarn.beta_slow != 1,
        "yarn_log_multiplier": bool(all_dim) and not architecture.reads_log_multiplier,
        "yarn_truncate": not yarn.truncate,
        "yarn_ext_factor": yarn.extrapolation_factor != 1,
        "yarn_attn_factor": amplitude != usual and "rope.scaling.yarn_attn_factor" in keys,
    }
    keys.notes += [
        f"llama.cpp ignores {keys.prefix}rope.scaling.{key}, so it does not rotate as the file says"
        for key, differs in unusual.items()
        if differs and key not in architecture.yarn_keys
    ]
    return yarn if amplitude * gain == usual else replace(yarn, amplitude=amplitude * gain)


def _amplitude(keys: Metadata, architecture: Architecture, usual: float) -> float:
    """The converter stores `attention_factor`, which replaces the amplitude, and `attn_factor` under one key."""
    if "rope.scaling.amplitude" in keys:
        stored = keys.require("rope.scaling.amplitude", positive, "amplitude")
        return usual if math.isclose(stored, usual, rel_tol=1e-6) else stored
    key = "rope.scaling.yarn_attn_factor"
    if key not in keys:
        return usual
    stored = keys.require(key, positive, "amplitude")
    if "yarn_ext_factor" in architecture.yarn_keys:  # Grok's converter only ever stores the multiplier
        return usual * stored
    # Only one meaning makes sense of a value that is YaRN's own amplitude, or that cancels it.
    for value, amplitude in ((usual, usual), (1 / usual, 1.0)):
        if math.isclose(stored, value, rel_tol=1e-6):
            return amplitude
    raise RopeError(
        f"{keys.prefix}{key}={stored} is ambiguous: the amplitude is {stored} if the config said attention_factor, "
        f"{usual * stored:.7g} if it said attn_factor, and {usual:.7g} in llama.cpp, which ignores the key. "
        "Read the config.json, or pass scaling=YaRN(..., amplitude=...)"
    )


def _recognise_scheme(plain: Rope, divisors: Floats, amplitude: float) -> Rope:
    """The scheme that converters turn into these divisors, if it is one of their two, or else the divisors."""
    rope = replace(plain, scaling=PerPair(divisors.tolist(), amplitude))
    # A pair of frequency zero is written with a divisor of 1e30.
    stopped = divisors > 1e20
    known = (
        Proportional(float(np.mean(~stopped)), float(divisors[0]))
        if stopped.any()
        else Llama3(float(divisors.max()), 8192)
    )
    named = replace(plain, scaling=known)
    alike = np.allclose(named.inv_freq, rope.inv_freq, rtol=5e-6, atol=1e-20)
    return named if alike and amplitude == 1 and divisors.max() > 1 else rope
