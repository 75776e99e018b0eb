"""From the arguments of a public call to a signature, its operands and the framework that runs them."""

import sys
from collections.abc import Sequence
from functools import lru_cache
from numbers import Integral
from typing import Any

from ropewalk import frameworks
from ropewalk.engines.layout import cache_layout
from ropewalk.engines.plan import Plan, derive
from ropewalk.engines.signature import ArraySpec, CallSignature, Scalars, plain_signature, signature_of
from ropewalk.errors import RopeError, each, finite, integer

_NO_SCALARS = Scalars()


def in_dynamo() -> bool:
    """Whether Dynamo, the front end of torch.compile, is tracing this code."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def as_graph_node(name: str, *arguments: Any) -> Any:
    """Have torch.compile record a call of the function `name` as one node, without tracing into it."""
    from ropewalk.frameworks.torch.dynamo import defer

    return defer(name, arguments)


def eagerly(function: Any, *arguments: Any) -> Any:
    """`function(*arguments)`, hidden from torch.compile, which would translate its NumPy calls to PyTorch."""
    if not in_dynamo():
        return function(*arguments)
    from ropewalk.frameworks.torch.dynamo import untraced

    return untraced(function, *arguments)


def position_operands(positions: Any, offset: Any) -> tuple[tuple[str, ...], tuple[Any, ...], int, Scalars]:
    """`positions` or `offset` as (operand names, operands, step, scalars). See `CallSignature` for the step."""
    if positions is not None:
        if offset is not None:
            raise RopeError("give positions or offset, not both: add the offset to the positions")
        return ("positions",), (positions,), 0, _NO_SCALARS
    if offset is None:
        return (), (), 1, _NO_SCALARS
    if (type(offset) is int and -(2**62) < offset < 2**62) or type(offset).__name__ == "SymInt":
        return (), (), 1, tuple.__new__(Scalars, (offset, 0.0, 0.0, ()))  # a third of the constructor's time
    if isinstance(offset, Integral):
        return (), (), 1, Scalars(integer("offset", offset, minimum=-(2**63)))
    return ("offset",), (offset,), 1, _NO_SCALARS


def rotate(
    inverse: bool, plan: Plan, arrays: tuple[Any, ...], layout: str, positions: Any, offset: Any, scale: Any, out: Any,
    which: Any = None,
) -> Any:  # fmt: skip
    """The plain call, or its inverse."""
    # A decode step is mostly this function's own time, so the usual cases skip `in_dynamo` and `position_operands`.
    if (torch := sys.modules.get("torch")) is not None and torch.compiler.is_dynamo_compiling():
        return as_graph_node("dispatch.rotate", inverse, plan, arrays, layout, positions, offset, scale, out, which)
    if not (count := len(arrays)):
        raise TypeError("give at least one array to rotate")
    if inverse:
        plan = derive("invert", plan)
    names: tuple[str, ...]
    extras: tuple[Any, ...]
    if offset is None and positions is not None:
        names, extras, step, scalars = ("positions",), (positions,), 0, _NO_SCALARS
    else:
        names, extras, step, scalars = position_operands(positions, offset)
    if which is not None:
        names, extras = (*names, "which"), (*extras, which)
    if scale is not None:
        scalars = Scalars(scalars.offset, gains=_gains(scale, count))
    framework = frameworks.by_type.get(type(arrays[0])) or frameworks.of("arrays[0]", arrays[0])
    signature = plain_signature(layout, count, out is not None, scale is not None, step, names)
    if out is None:
        results = framework.rotate(plan, signature, arrays + extras, scalars)
    else:
        results = out if type(out) is tuple and len(out) == count else outputs(out, count)
        framework.rotate(plan, signature, arrays + results + extras, scalars)
    return results[0] if count == 1 else results


def move(
    plan: Plan, target: Plan | None, keys: Any, layout: str | None, positions: Any, offset: Any, out: Any,
    slots: Any,
) -> Any:  # fmt: skip
    """`shift`, with its `by` as `positions`, or `convert` to `target`: on an array, or on slots of a cache."""
    if in_dynamo():
        return as_graph_node("dispatch.move", plan, target, keys, layout, positions, offset, out, slots)
    framework = frameworks.of("k", keys)
    plan = derive("shift" if target is None else "convert", plan, target)
    if target is None:
        if positions is None:
            raise TypeError("by must be a number or an array, got None")
        names, extras, _, scalars = position_operands(None, positions)
        names, step = ("by",) * len(names), 0
    else:
        if slots is not None and positions is None:
            raise RopeError("convert on slots needs positions, one for each slot")
        names, extras, step, scalars = position_operands(positions, offset)
    if slots is not None:
        if out is not None and out is not keys:
            raise RopeError("with slots the cache is changed in place: leave out `out`")
        # "thd" describes the chosen tokens, whether or not the cache is paged.
        signature = _slots_signature(cache_layout("k", keys.shape) if layout in (None, "thd") else layout, step, *names)
        framework.rotate(plan, signature, (keys, slots, *extras), scalars)
        return keys
    outs = () if out is None else outputs(out, 1)
    signature = plain_signature(layout, 1, out is not None, False, step, names)
    return (framework.rotate(plan, signature, (keys, *outs, *extras), scalars) or outs)[0]


def table(kind: str, plan: Plan, positions: Any, dtype: Any) -> tuple[Any, ...]:
    """`cos_sin` or `angles`."""
    if in_dynamo():
        return as_graph_node("dispatch.table", kind, plan, positions, dtype)  # type: ignore[no-any-return]
    framework, positions = frameworks.of_positions(positions)
    return framework.table(kind, plan, positions, dtype)


def query_scale(positions: Any, beta: float | str, original_length: int) -> Any:
    """Llama 4's or Qwen's factor on the queries."""
    if in_dynamo():
        return as_graph_node("dispatch.query_scale", positions, beta, original_length)
    framework, positions = frameworks.of_positions(positions)
    return framework.query_scale(positions, beta, original_length)


def rotate_by_angles(
    arrays: tuple[Any, ...], angles: Any, layout: str, start: int, interleaved: bool
) -> tuple[Any, ...]:
    """Each array rotated by the caller's `angles`."""
    if in_dynamo():
        return as_graph_node("dispatch.rotate_by_angles", arrays, angles, layout, start, interleaved)  # type: ignore[no-any-return]
    if not arrays:
        raise TypeError("give at least one array to rotate")
    return frameworks.of("arrays[0]", arrays[0]).rotate_by_angles(arrays, angles, layout, start, interleaved)


def outputs(out: Any, count: int) -> tuple[Any, ...]:
    """`out` as a tuple of `count` entries."""
    outs = tuple(out) if isinstance(out, list | tuple) else (out,)
    if len(outs) != count:
        raise RopeError(f"out has {len(outs)} entries for {count} arrays: give one for each")
    return outs


def _gains(scale: Any, count: int) -> tuple[float, ...]:
    if not isinstance(scale, Sequence):
        return (finite("scale", scale),) * count
    if len(scale) != count:
        raise RopeError(f"scale has {len(scale)} entries for {count} arrays: give one float, or one for each")
    return each("scale", scale, finite)


@lru_cache(maxsize=64)
def _slots_signature(layout: str, step: int, *names: str) -> CallSignature:
    return signature_of(layout, ("cache", "slots", *names), (ArraySpec("cache", None, cache="cache"),), step)
