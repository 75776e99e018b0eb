"""`attention_inputs`: from its arguments to a `CallSignature` and operands."""

from functools import lru_cache
from numbers import Real
from typing import Any

from ropewalk import frameworks
from ropewalk.engines.plan import Plan
from ropewalk.engines.shapes import FLOAT8_LIMITS, dtype_name
from ropewalk.engines.signature import ArraySpec, CallSignature, Scalars, signature_of
from ropewalk.errors import RopeError, each, finite, non_negative, positive
from ropewalk.frameworks.dispatch import as_graph_node, in_dynamo, outputs, position_operands


def serving_call(
    plan: Plan, q: Any, k: Any, v: Any, layout: str, positions: Any, offset: Any, which: Any, q_norm: Any, k_norm: Any,
    eps: float, norm_offset: float, q_scale: Any, cache: Any, slots: Any, cache_scales: Any, out: Any,
) -> Any:  # fmt: skip
    """`attention_inputs`, for a plan."""
    if in_dynamo():
        return as_graph_node(
            "fused.serving_call", plan, q, k, v, layout, positions, offset, which, q_norm, k_norm, eps, norm_offset,
            q_scale, cache, slots, cache_scales, out,
        )  # fmt: skip
    framework = frameworks.by_type.get(type(q)) or frameworks.of("q", q)
    if cache is not None and len(cache) != 2:
        raise TypeError("cache must be the pair (keys, values)")
    keys, values = (None, None) if cache is None else (cache[0], cache[1])
    q_out = k_out = v_out = None
    if out is not None:
        q_out, k_out, v_out = (*out, None) if isinstance(out, tuple | list) and len(out) == 2 else outputs(out, 3)
    if v is not None and not isinstance(v, framework.array_type):
        raise framework.wrong_type_error("v", v)
    # Without a cache or an out of its own, v has no work to do.
    moved = None if values is None and (v_out is None or v_out is v) else v
    if (v is None and v_out is not None) or (cache is not None and (v is None) != (values is None)):
        raise RopeError("v and its cache or out must be given together")
    q_gain, gains = None, (1.0, 1.0)
    if q_scale is not None and not hasattr(q_scale, "shape") and not isinstance(q_scale, list | tuple):
        q_gain, q_scale = finite("q_scale", q_scale), None
    if cache_scales is not None:
        gains = _cache_gains(cache_scales, keys, values)
    names, extras, step, where = position_operands(positions, offset)
    optional = {
        "v": moved, "out[0]": q_out, "out[1]": k_out, "out[2]": None if moved is None else v_out,
        "q_norm": q_norm, "k_norm": k_norm, "q_scale": q_scale, "which": which,
        "key_cache": keys, "value_cache": values, "slots": slots,
    }  # fmt: skip
    given = {name: operand for name, operand in optional.items() if operand is not None}
    signature = _signature(layout, step, q_gain is not None, cache_scales is not None, *names, *given)
    scaled = () if q_gain is None and cache_scales is None else (1.0 if q_gain is None else q_gain, *gains)
    numbers = where.offset, non_negative("eps", eps), finite("norm_offset", norm_offset), scaled[: len(signature.specs)]
    scalars = tuple.__new__(Scalars, numbers)  # a third of the constructor's time
    allocated = framework.rotate(plan, signature, (q, k, *extras, *given.values()), scalars)
    if q_out is None:
        q_out = allocated[0]
    if cache is not None:
        return q_out, k_out, v_out
    return q_out, allocated[-1] if k_out is None else k_out, v if v_out is None else v_out


def _cache_gains(cache_scales: Any, keys: Any, values: Any) -> tuple[float, float]:
    pair = cache_scales if isinstance(cache_scales, tuple | list) else (cache_scales,) * 2
    if any(hasattr(scale, "shape") and not isinstance(scale, Real) for scale in pair):
        raise TypeError("cache_scales must be floats, as reading an array would stall a GPU: use float(scale) once")
    scales = each("cache_scales", pair, positive)
    if len(scales) != 2:
        raise RopeError(f"cache_scales must be (key_scale, value_scale), got {len(scales)} entries")
    dtypes = [dtype_name(getattr(half, "dtype", None)) for half in (keys, values) if half is not None]
    if not dtypes or any(dtype not in FLOAT8_LIMITS for dtype in dtypes):
        raise RopeError(f"cache_scales is for a float8 cache, but the cache is {' and '.join(dtypes) or 'missing'}")
    return 1 / scales[0], 1 / scales[1]


@lru_cache(maxsize=256)
def _signature(layout: str, step: int, q_scaled: bool, cache_scaled: bool, *names: str) -> CallSignature:
    def maybe(name: str) -> str | None:
        return name if name in names else None

    keys = maybe("key_cache")
    if ("slots" in names) != (keys is not None) or (keys is None and "value_cache" in names):
        raise RopeError("cache=(keys, values) and slots must be given together")
    specs = [
        ArraySpec("q", "out[0]", scaled=q_scaled, norm=maybe("q_norm"), token_scaled="q_scale" in names),
        ArraySpec("k", maybe("out[1]") if keys else "out[1]", keys, scaled=cache_scaled, norm=maybe("k_norm")),
        ArraySpec("v", maybe("out[2]"), maybe("value_cache"), scaled=cache_scaled, rotates=False),
    ]
    return signature_of(layout, ("q", "k", *names), tuple(specs[: 2 + ("v" in names)]), step)
