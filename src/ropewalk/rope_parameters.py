"""A `Rope` as transformers' `rope_parameters`. `rope.py` imports this module, which therefore cannot name its type."""

import math
from collections import Counter
from dataclasses import fields
from typing import Any, NoReturn

from ropewalk.axes import Axial, mrope
from ropewalk.errors import RopeError
from ropewalk.scaling import NTK, DynamicNTK, Linear, Llama3, LongRoPE, Proportional, YaRN, registered, yarn_gain

ORIGINAL, MAXIMUM = "original_max_position_embeddings", "max_position_embeddings"
"""The config keys for the length before scaling, and for the longest context."""


def to_config(rope: Any) -> dict[str, Any]:
    """The `rope_parameters` under which transformers computes `rope`'s frequencies and amplitude.

    The head size and the pairing belong to the model. So does the length at which `DynamicNTK` starts: transformers
    takes it from the model's `max_position_embeddings`, which must equal the scheme's `original_length`.

    >>> from ropewalk import Rope
    >>> Rope(128, 1e6, Linear(4)).to_config()
    {'rope_type': 'linear', 'rope_theta': 1000000.0, 'factor': 4.0}
    """
    if rope.reverse:
        _refuse("reverse=True", "the direction belongs to the model's code")
    if rope.rotary_start:
        _refuse(f"rotary_start={rope.rotary_start}", "the rotated channels always lead")
    config: dict[str, Any] = {"rope_type": "default", "rope_theta": rope.base, **_scheme(rope), **_sections(rope)}
    if rope.rotary_dim != rope.head_dim:
        if isinstance(rope.scaling, Proportional):
            _refuse("Proportional with a rotary_dim", "both use partial_rotary_factor")
        fraction = rope.rotary_dim / rope.head_dim
        # Readers round the product down, so it must not fall a hair short.
        exact = int(rope.head_dim * fraction) == rope.rotary_dim
        config["partial_rotary_factor"] = fraction if exact else math.nextafter(fraction, 1)
    if rope.query_scaling is not None:
        if rope.query_scaling[0] == "logn":
            _refuse("the log-n query scale", "it belongs to the first Qwen's own code")
        config["llama_4_scaling_beta"], length = rope.query_scaling
        if config.setdefault(ORIGINAL, length) != length:
            _refuse(f"query_scaling={rope.query_scaling}", f"it shares the scheme's length, {config[ORIGINAL]}")
    gain = softmax_gain(config.get("factor", 1), config.get("mscale_all_dim", 0))
    if rope.softmax_scale_factor != 1 and not math.isclose(rope.softmax_scale_factor, gain):
        _refuse(f"softmax_scale_factor={rope.softmax_scale_factor}", "it follows only from YaRN's mscale_all_dim")
    return config


def softmax_gain(factor: float, mscale_all_dim: float) -> float:
    """What `mscale_all_dim` multiplies the softmax scale by under latent attention: the gain on queries and on keys."""
    gain = yarn_gain(factor, mscale_all_dim)
    return gain * gain  # overflows to inf, which Rope refuses, where ** would raise


def _refuse(what: str, why: str) -> NoReturn:
    raise RopeError(f"rope_parameters cannot express {what}: {why}")


def _scheme(rope: Any) -> dict[str, Any]:
    scheme: Any = rope.scaling
    kind = type(scheme)  # exactly, since a subclass may stretch in its own way
    for name in registered:
        if registered[name] is kind:
            values = {field.name: getattr(scheme, field.name) for field in fields(scheme) if field.init}
            return {"rope_type": name} | {k: list(v) if isinstance(v, tuple) else v for k, v in values.items()}
    if scheme is None:
        return {}
    if kind is NTK:  # transformers reads `alpha` only for Hunyuan, but a larger base everywhere
        width = rope.rotary_dim
        return {"rope_theta": rope.base * scheme.alpha ** (width / max(width - 2, 1))}
    if kind is Linear:
        return {"rope_type": "linear", "factor": scheme.factor}
    if kind is DynamicNTK and not scheme.stepped:
        return {"rope_type": "dynamic", "factor": scheme.factor, ORIGINAL: scheme.original_length}
    if kind is Proportional:
        return {"rope_type": "proportional", "partial_rotary_factor": scheme.fraction, "factor": scheme.factor}
    if kind is Llama3:
        bounds = {"low_freq_factor": scheme.low_freq_factor, "high_freq_factor": scheme.high_freq_factor}
        return {"rope_type": "llama3", "factor": scheme.factor, ORIGINAL: scheme.original_length} | bounds
    if kind is YaRN:
        return _yarn(scheme, rope.amplitude)
    if kind is LongRoPE:
        return _longrope(scheme)
    return _refuse(f"the scheme {kind.__name__}", "no rope_type stands for it (name your own with @rw.register)")


def _yarn(scheme: YaRN, amplitude: float) -> dict[str, Any]:
    if scheme.ramp is not None:
        _refuse(f"ramp={scheme.ramp}", "give YaRN an original_length and betas instead")
    if scheme.extrapolation_factor != 1:
        _refuse(f"extrapolation_factor={scheme.extrapolation_factor}", "transformers ignores that key")
    config = {"rope_type": "yarn", "factor": scheme.factor, ORIGINAL: scheme.original_length}
    optional = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
    config |= {name: getattr(scheme, name) for name, default in optional.items() if getattr(scheme, name) != default}
    has_mscales = (scheme.mscale, scheme.mscale_all_dim) != (1, 0)
    if has_mscales:
        config |= {"mscale": scheme.mscale, "mscale_all_dim": scheme.mscale_all_dim}
    # transformers counts the two mscales only when both are non-zero.
    if scheme.amplitude is not None or (has_mscales and not (scheme.mscale and scheme.mscale_all_dim)):
        config["attention_factor"] = amplitude
    return config


def _longrope(scheme: LongRoPE) -> dict[str, Any]:
    length = scheme.original_length
    short, long = scheme.at_length(length).amplitude, scheme.at_length(length + 1).amplitude
    if short != long:
        _refuse(f"the two amplitudes {short} and {long}", "transformers has one attention_factor")
    config = {"rope_type": "longrope", "factor": scheme.max_length / length, ORIGINAL: length}
    config |= {"short_factor": list(scheme.short_factor), "long_factor": list(scheme.long_factor)}
    return config | ({"attention_factor": short} if scheme.short_amplitude or scheme.long_amplitude else {})


def _sections(rope: Any) -> dict[str, Any]:
    if rope.axes is None:
        return {}
    if not isinstance(rope.axes, Axial):
        sections = [count for _, count in sorted(Counter(rope.axes).items())]
        if rope.axes == mrope(sections):
            return {"mrope_section": sections}
        if rope.axes == mrope(sections, interleaved=True):
            return {"mrope_section": sections, "mrope_interleaved": True}
    return _refuse("these axes", "mrope_section stands for consecutive or interleaved runs on one ladder")
