"""Schemes and query scales that some families spell with keys of their own, outside the RoPE dict."""

from collections.abc import Callable
from typing import Any

from ropewalk.errors import RopeError, finite, positive
from ropewalk.readers.config.model import Model
from ropewalk.readers.keys import Evidence, Keys, boolean, whole_number
from ropewalk.rope_parameters import MAXIMUM, ORIGINAL
from ropewalk.scaling import DynamicNTK, Llama3, Scaling, YaRN


def _nomic(model: Model, keys: Keys) -> Scaling | None:
    factor = keys.get("rotary_scaling_factor", positive, "factor")
    trained = keys.get("max_trained_positions", whole_number, "original_length") if factor else None
    return DynamicNTK(factor, trained or 2048) if factor else None


def _qwen(model: Model, keys: Keys) -> Scaling | None:
    if not keys.get("use_dynamic_ntk", boolean, "scheme"):
        return None
    return DynamicNTK(
        2, keys.require(MAXIMUM, whole_number, "where dynamic scaling starts", "original_length"), stepped=True
    )


def _meta(model: Model, keys: Keys) -> Scaling | None:
    """The numbers are in Meta's code, which has other ones for Llama 4."""
    if not keys.get("use_scaled_rope", boolean, "scheme"):
        return None
    fourth = any(key in model.entries for key in ("moe_args", "nope_layer_interval", "attention_chunk_size"))
    factor = keys.get("rope_scaling_factor", positive, "factor")
    if factor is None and (model.config["dim"], model.config["n_layers"]) in ((2048, 16), (3072, 28)):
        keys.evidence.notes.append("Meta's code scales Llama 3.2 1B and 3B by 8, as here; their config.json says 32")
    high = keys.get("rope_high_freq_factor", positive) or (1 if fourth else 4)
    return Llama3(factor or (16 if fourth else 8), 8192, high_freq_factor=high)


def _mistral(model: Model, keys: Keys) -> Scaling | None:
    yarn = Keys(keys.evidence, model.inside("yarn"))
    if not yarn.scopes[0]:
        return None
    factor = yarn.require("factor", positive, "which yarn needs")
    length = yarn.require(ORIGINAL, whole_number, "which yarn needs", "original_length")
    betas = yarn.get("beta", positive, "beta_fast") or 32, yarn.get("alpha", positive, "beta_slow") or 1
    if yarn.get("apply_scale", boolean) is False:
        return YaRN(factor, length, *betas, amplitude=1)
    # Under latent attention the gain moves to the softmax scale, as in DeepSeek's models.
    return YaRN(factor, length, *betas, mscale_all_dim=float(model.family.scales_softmax))


_SCHEMES: dict[str, Callable[[Model, Keys], Scaling | None]] = {
    "nomic": _nomic,
    "qwen": _qwen,
    "meta": _meta,
    "mistral": _mistral,
}


def own_scheme(model: Model, evidence: Evidence) -> Scaling | None:
    """The scheme that the keys of the family's dialect ask for."""
    return _SCHEMES[model.family.dialect](model, model.keys(evidence)) if model.family.dialect else None


def own_query_scaling(model: Model, evidence: Evidence) -> tuple[Any, int] | None:
    """`Rope.query_scaling` as the first Qwen and Mistral's files state it."""
    keys = model.keys(evidence)
    if model.family.dialect == "qwen" and keys.get("use_logn_attn", boolean):
        return "logn", keys.require(MAXIMUM, whole_number, "where the log-n scale starts")
    if not (scope := model.inside("llama_4_scaling")):
        return None
    if not {"beta", ORIGINAL} <= scope.keys():
        raise RopeError(f"{model.path}llama_4_scaling needs both beta and {ORIGINAL}")
    return evidence.take(scope["beta"], finite, "query_scaling"), evidence.take(scope[ORIGINAL], whole_number)
