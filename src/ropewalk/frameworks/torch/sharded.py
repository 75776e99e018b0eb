"""DTensors. Each rank rotates its own shard at that shard's positions, with no communication."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ropewalk.engines.plan import Plan
from ropewalk.engines.shapes import check_shapes
from ropewalk.engines.signature import CallSignature, Scalars, signature_of
from ropewalk.errors import ArrayTypeError, RopeError


def is_sharded(operands: tuple[Tensor, ...]) -> bool:
    """Whether any operand is a DTensor."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and any(isinstance(x, module.DTensor) for x in operands)


def rotate_shards(
    rotate_local: Callable[..., Any], plan: Plan, signature: CallSignature, operands: tuple[Any, ...], scalars: Scalars
) -> tuple[Any, ...]:
    """Rotate each array by itself, as each may be sharded in its own way."""
    from torch.distributed.tensor import DTensor, Replicate

    if not signature.linear or signature.written:
        raise RopeError("DTensors take the plain call without out=: for anything else pass their to_local() shards")
    if (
        signature.positions
        and operands[signature.names.index(signature.positions)].requires_grad
        and torch.is_grad_enabled()
    ):
        raise RopeError("the gradient of positions would need communication between DTensor shards: detach them")
    shapes = check_shapes(plan.geometry, signature, operands)
    count = len(signature.specs)
    results = []
    for index, (spec, array) in enumerate(zip(signature.specs, operands, strict=False)):
        if not isinstance(array, DTensor):
            raise ArrayTypeError(f"{spec.source} is a plain tensor beside a DTensor: make it a DTensor too")
        _check_placements(spec.source, array, signature.layout, plan.geometry.head_dim)
        spans = dict(zip(signature.layout.replace("t", "s"), _spans(array), strict=True))
        packed = "t" in signature.layout
        extras = [
            _local_part(name, x, shapes.per_token[name], spans.get("b", (0, 1)), spans["s"], packed)
            for name, x in zip(signature.names[count:], operands[count:], strict=True)
        ]
        if plan.geometry.axes and signature.positions in ("positions", "by") and not packed and extras[0].ndim == 2:
            extras[0] = extras[0][None]  # or a shard's rows could be taken for axes
        offset = scalars.offset
        if signature.step and extras and signature.positions:
            extras[0] = extras[0].to(torch.float64 if extras[0].is_floating_point() else torch.int64) + spans["s"][0]
        elif signature.step:
            offset += spans["s"][0]
        # The rotation is linear, so a partial sum stays one; its gradient is whole on every rank.
        grad_placements = [Replicate() if placement.is_partial() else placement for placement in array.placements]
        (local,) = rotate_local(
            plan,
            signature_of(signature.layout, (spec.source, *signature.names[count:]), (spec,), signature.step),
            (array.to_local(grad_placements=grad_placements), *extras),
            Scalars(offset, gains=scalars.gains[index : index + spec.scaled]),
        )
        stride = _dense_strides(array.shape, local.stride())
        results.append(DTensor.from_local(local, array.device_mesh, array.placements, shape=array.shape, stride=stride))
    return tuple(results)


def _spans(array: Any) -> list[tuple[int, int]]:
    """(start, length) of this rank's shard along each dimension. `Shard` cuts as `torch.chunk` does."""
    spans = [(0, size) for size in array.shape]
    mesh = array.device_mesh
    for ways, rank, placement in zip(mesh.shape, mesh.get_coordinate(), array.placements, strict=True):
        if placement.is_shard():
            start, length = spans[placement.dim]
            chunk = (length + ways - 1) // ways
            first = min(rank * chunk, length)
            spans[placement.dim] = start + first, min(chunk, length - first)
    return spans


def _check_placements(name: str, array: Any, layout: str, head_dim: int) -> None:
    from torch.distributed.tensor import Shard

    ways = 1
    for size, placement in zip(array.device_mesh.shape, array.placements, strict=True):
        axis = layout[placement.dim] if hasattr(placement, "dim") else None
        if axis not in (None, "h") and type(placement) is not Shard:
            raise RopeError(f"{name} has placement {placement}, whose tokens are not one run: pass to_local() shards")
        ways *= size if axis == "d" else 1
    if array.shape[-1] % (ways * head_dim):
        raise RopeError(f"{name} is sharded inside its heads ({array.placements}): shard whole heads or tokens")


def _local_part(
    name: str, values: Any, meaning: tuple[int, int, int], rows: tuple[int, int], tokens: tuple[int, int], packed: bool
) -> Tensor:
    """The part of a per-token operand that belongs to a shard, which spans (start, length) of rows and of tokens."""
    starts, sizes = (0, 0, 0), meaning
    if hasattr(values, "to_local"):
        if any(type(placement).__name__ not in ("Shard", "Replicate") for placement in values.placements):
            raise RopeError(f"{name} has placements {values.placements}: replicate it, or shard it like the arrays")
        held = [span for span, size in zip(_spans(values), values.shape, strict=True) if size != 1]
        starts, sizes = zip(*(held.pop(0) if size != 1 else (0, 1) for size in meaning), strict=True)
        values = values.to_local()
    part: Tensor = values.reshape(sizes)
    for dim, (start, length) in enumerate([(0, meaning[0]), rows, tokens]):
        if meaning[dim] == 1:
            continue
        if length and not starts[dim] <= start <= starts[dim] + sizes[dim] - length:
            raise RopeError(f"{name} is sharded unlike the arrays: replicate it, or shard it in the same way")
        part = part.narrow(dim, start - starts[dim] if length else 0, length)
    if name == "offset":
        return part.reshape(-1)
    part = part.expand(-1, rows[1], tokens[1])
    part = part[:, 0] if packed else part
    return part[0] if meaning[0] == 1 else part


def _dense_strides(shape: torch.Size, like: tuple[int, ...]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in sorted(range(len(shape)), key=lambda dim: (like[dim], -dim)):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)
