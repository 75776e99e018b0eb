"""The checks on shapes and dtypes that every framework and engine shares. Sizes may be symbolic."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ropewalk.engines.layout import by_axis, cache_layout, check_layout, extents
from ropewalk.engines.plan import Geometry
from ropewalk.engines.signature import PER_TOKEN, POSITIONS, ArraySpec, CallSignature
from ropewalk.errors import ArrayTypeError, RopeError

FLOATS = ("float64", "float32", "float16", "bfloat16")
FLOAT8_LIMITS = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0}
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (64, 32, 16, 8))

Sizes = tuple[int, ...]

_dtype_names: dict[type, dict[Any, str]] = {}


def dtype_name(dtype: Any) -> str:
    """Any framework's dtype as "float32" and the like. NumPy takes microseconds to print one, so names are cached."""
    names = _dtype_names.setdefault(type(dtype), {})
    return names.get(dtype) or names.setdefault(dtype, str(dtype).rpartition(".")[2])


class Shapes(NamedTuple):
    """The sizes of a call whose operands fit together."""

    batch: int
    seq: int
    heads: dict[str, Sizes]
    """Sources, targets and caches by name, each as (b, s, h, d)."""
    per_token: dict[str, tuple[int, int, int]]
    """Per-token operands as (axes, batch, seq), with 1 where they broadcast."""


def check_shapes(geometry: Geometry, signature: CallSignature, operands: Sequence[Any]) -> Shapes:
    """Raise unless the operands fit together. Only their `shape` and `dtype` are read."""
    named = dict(zip(signature.names, operands, strict=True))
    heads: dict[str, Sizes] = {}
    for spec in signature.specs:
        heads |= _check_array(geometry, signature, spec, named)
    first = signature.specs[0].source
    batch, seq = heads[first][:2]
    for name in (spec.source for spec in signature.specs):
        if heads[name][:2] != (batch, seq):
            raise RopeError(
                f"{first} and {name} must hold the same tokens, but in layout {signature.layout!r} their shapes are "
                f"{tuple(named[first].shape)} and {tuple(named[name].shape)}"
            )
    packed = "t" in signature.layout
    if signature.gathers:
        chosen = tuple(named["slots"].shape)
        if len(chosen) not in (1, 2):
            raise RopeError(f"slots must have shape [N] or [B, S], got {chosen}")
        packed, (batch, seq) = len(chosen) == 1, (1, *chosen)[-2:]
    per_token = {
        name: _check_per_token(name, named[name], geometry.axes, packed, batch, seq)
        for name in signature.names
        if name in PER_TOKEN
    }
    return Shapes(batch, seq, heads, per_token)


def check_position_dtype(name: str, positions: Any) -> None:
    """Raise unless the dtype can hold positions."""
    found = dtype_name(positions.dtype)
    if found not in (*INTEGERS, "float64", "float32"):
        reason = ": 16-bit floats cannot tell neighbouring positions apart" if found in FLOATS else ""
        raise ArrayTypeError(f"{name} must be integers, float32 or float64, got {found}{reason}")


def check_angles(arrays: dict[str, Any], angles: Any, layout: str, start: int) -> tuple[int, ...]:
    """Raise unless a caller's own `angles` fit the arrays. Returns their shape with every dimension of `layout`."""
    check_layout(layout)
    if "h" not in layout:
        raise RopeError(f"layout {layout!r} does not say how wide a head is: give the heads a dimension of their own")
    _check_dtype("angles", angles, FLOATS[:2])
    given = tuple(angles.shape)
    if len(given) not in (2, len(layout)) or not given[-1]:
        # Three dimensions could be rows, tokens and pairs as well as heads, tokens and pairs.
        raise RopeError(f"angles has shape {given}, but must be [tokens, pairs] or have all dimensions of {layout!r}")
    shape = given if len(given) > 2 else (*(given[0] if axis in "st" else 1 for axis in layout[:-1]), given[1])
    rows, tokens, groups, pairs = by_axis(layout, shape, 1)
    for name, array in arrays.items():
        _check_dtype(name, array, FLOATS)
        batch, seq, heads, width = extents(name, layout, array.shape, None)
        if tokens != seq or rows not in (1, batch) or not groups or heads % groups:
            raise RopeError(
                f"angles has shape {given} for {name} of shape {tuple(array.shape)}: in layout {layout!r} it needs "
                "the same tokens, 1 row or as many, and a number of heads that divides the array's"
            )
        if start + 2 * pairs > width:
            raise RopeError(
                f"angles has {pairs} pairs from channel {start} on, but a head of {name} has {width} channels"
            )
    return shape


def _check_dtype(name: str, array: Any, allowed: Sequence[str]) -> str:
    found = dtype_name(array.dtype)
    if found not in allowed:
        wanted = "an integer dtype" if allowed is INTEGERS else f"dtype {' or '.join(allowed)}"
        raise ArrayTypeError(f"{name} must have {wanted}, got {found}")
    return found


def _check_array(
    geometry: Geometry, signature: CallSignature, spec: ArraySpec, named: dict[str, Any]
) -> dict[str, Sizes]:
    source = named[spec.source]
    dtype = _check_dtype(spec.source, source, (*FLOATS, *FLOAT8_LIMITS) if signature.gathers else FLOATS)
    width = geometry.head_dim if spec.rotates else None
    found = {}
    if spec.cache is not None and not signature.gathers:
        cache = named[spec.cache]
        _check_dtype(spec.cache, cache, (dtype, *FLOAT8_LIMITS))
        layout = cache_layout(spec.cache, cache.shape)
        found[spec.cache] = extents(spec.cache, layout, cache.shape, width)
        # Values may be wider or narrower than keys, and when flattened only their cache says how wide.
        width = width if spec.rotates or "h" in signature.layout else max(cache.shape[-1], 1)
    own = found[spec.source] = extents(spec.source, signature.layout, source.shape, width)
    if spec.cache is not None and found[spec.cache][2:] != own[2:]:
        raise RopeError(
            f"{spec.cache} has shape {tuple(named[spec.cache].shape)}, but {spec.source} has {own[2]} heads of {own[3]}"
        )
    if spec.target is not None:
        found[spec.target] = own
        if (out := named.get(spec.target)) is not None:
            _check_dtype(spec.target, out, (dtype,))
            if tuple(out.shape) != tuple(source.shape):
                raise RopeError(
                    f"{spec.target} has shape {tuple(out.shape)}, but {spec.source} has {tuple(source.shape)}"
                )
    if spec.norm is not None:
        weight = named[spec.norm]
        _check_dtype(spec.norm, weight, FLOATS)
        if tuple(weight.shape) != (width,):
            raise RopeError(f"{spec.norm} must be one weight per channel, shape ({width},), got {tuple(weight.shape)}")
    return found


def _check_per_token(name: str, array: Any, axes: int, packed: bool, batch: int, seq: int) -> tuple[int, int, int]:
    if name in POSITIONS:
        check_position_dtype(name, array)
    else:
        _check_dtype(name, array, FLOATS if name == "q_scale" else INTEGERS)
    options = _shape_options(name, axes if name in POSITIONS else 0, packed, batch, seq)
    shape = tuple(array.shape)
    if name == "by" and not packed and len(shape) == 1 and shape[0] == batch == seq != 1:
        raise RopeError(f"by has shape {shape} for {batch} rows of {seq} tokens: say which with [B, 1] or [1, S]")
    per_token = name == "positions" or (name == "by" and seq != 1)
    if per_token and not packed and axes > 1 and len(shape) == 2 and shape == (axes, seq):
        raise RopeError(
            f"{name} has shape {shape}, which could be axes or rows: say which with [axes, 1, S], or with [1, B, S] "
            "for the same position on every axis"
        )
    for option, meaning in options:
        if len(option) == len(shape) and option == shape:
            return meaning
    tokens = f"{seq} tokens" if packed else f"{batch} rows of {seq} tokens"
    accepted = " or ".join(dict.fromkeys(str(option) for option, _ in options))
    hint = "; for consecutive positions use offset=" if name == "positions" else ""
    raise RopeError(f"{name} has shape {shape}, but for {tokens} it must be {accepted}{hint}")


def _shape_options(
    name: str, axes: int, packed: bool, batch: int, seq: int
) -> list[tuple[tuple[int, ...], tuple[int, int, int]]]:
    """Each shape that the operand may have, with its meaning as (axes, batch, seq)."""
    scalar, rows, shared, full = (1, 1, 1), (1, batch, 1), (1, 1, seq), (1, batch, seq)
    if name == "offset":
        return [((), scalar), ((1,), scalar), ((batch,), rows), ((batch, 1), rows)]
    options: list[tuple[tuple[int, ...], tuple[int, int, int]]]
    if packed:
        options = [((seq,), shared)] + [((axes, seq), (axes, 1, seq))] * bool(axes)
    elif name == "which":
        options = [((batch,), rows), ((batch, 1), rows), ((batch, seq), full)]
    elif name == "slots":
        options = [((batch, seq), full), ((batch * seq,), full)]
    else:
        options = [((seq,), shared), ((1, seq), shared), ((batch, seq), full)]
        options += [((axes, n, seq), (axes, n, seq)) for n in (1, batch) if axes]
        options += [((1, batch, seq), full)] * bool(axes)
        options += [((batch, 1), rows)] * (name != "positions")
        options += [((batch,), rows)] * (name == "by")
    return options + [((), scalar)] * (name in ("by", "q_scale", "which"))
