"""The generic engine on tensors, with the writes to `out` and to caches that it leaves to its caller."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ropewalk.engines import generic
from ropewalk.engines.job import Job
from ropewalk.engines.plan import Plan
from ropewalk.engines.shapes import FLOAT8_LIMITS, Shapes, check_shapes, dtype_name
from ropewalk.engines.signature import CallSignature, Scalars, plain_signature
from ropewalk.engines.values import capacity
from ropewalk.frameworks.torch.kernels import has_memory, meta_of
from ropewalk.frameworks.torch.private import on_new_thread


def _has_float64(device: torch.device) -> bool:
    try:
        torch.ones(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


class TorchNamespace(generic.Namespace):
    """PyTorch on one device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(torch, float64=device.type in ("cpu", "cuda", "meta") or on_new_thread(_has_float64, device))
        self.device = device

    def cast(self, array: Any, dtype: str) -> Any:
        return array.to(getattr(torch, dtype))

    def constant(self, values: Any) -> Any:
        narrowed = values.astype(np.float32) if values.dtype == np.float64 and not self.float64 else values.copy()
        return torch.tensor(narrowed, device=self.device)

    def arange(self, count: int) -> Any:
        return torch.arange(count, device=self.device)

    def join(self, parts: list[Any]) -> Any:
        return torch.cat(parts, -1)


def execute(
    namespace: generic.Namespace, plan: Plan, tables: generic.PlanArrays, signature: CallSignature,
    operands: tuple[Tensor, ...], scalars: Scalars,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Check and carry out a call. Every result is computed before any is written."""
    shapes = check_shapes(plan.geometry, signature, operands)
    named = dict(zip(signature.names, operands, strict=True))
    if signature.written and all(type(x) is Tensor and has_memory(x) for x in operands):
        metas = [meta_of(operands[index]) for index in (*range(len(operands)), *signature.allocate_like)]
        Job(plan.geometry, signature, metas).check_overlap(tuple(x.data_ptr() for x in operands))
    scalars = scalars._replace(offset=torch.full((), scalars.offset, dtype=torch.int64, device=operands[0].device))
    slots = _Slots(signature, shapes, named, plan.geometry.ropes) if "slots" in named else None
    if signature.gathers:
        assert slots is not None
        rotation = plain_signature(
            "thd" if operands[1].ndim == 1 else "bshd", 1, False, False, signature.step, signature.names[2:]
        )
        keys = (slots.read(signature.names[0]).unflatten(0, operands[1].shape), *operands[2:])  # type: ignore[no-untyped-call]
        shapes = check_shapes(plan.geometry, rotation, keys)
        (moved,) = generic.rotate(namespace, plan.geometry, tables, rotation, shapes, keys, scalars)
        slots.write(signature.names[0], moved.flatten(0, -3))
        return ()
    results = generic.rotate(namespace, plan.geometry, tables, signature, shapes, operands, scalars)
    allocated = []
    for index, (spec, result) in enumerate(zip(signature.specs, results, strict=True)):
        if slots is not None:
            tokens = _by_axis(result, signature.layout, shapes.heads[spec.source])
            if spec.cache is not None:
                slots.write(spec.cache, tokens.flatten(0, 1) * (scalars.gains[index] if spec.scaled else 1))
            if spec.target is not None:
                with_nans = torch.where(slots.out_of_range.view(shapes.batch, shapes.seq, 1, 1), math.nan, tokens)
                result = _in_layout(with_nans, signature.layout).reshape(result.shape)
        if spec.target in named:
            named[spec.target].copy_(result)
        elif spec.target is not None:
            allocated.append(result.to(named[spec.source].dtype))
    return tuple(allocated)


def _in_layout(tensor: Tensor, layout: str) -> Tensor:
    """Swap between (b, s, h, d) and the order of a four-dimensional layout."""
    swaps = {"bhsd": (1, 2), "sbhd": (0, 1)}
    return tensor.transpose(*swaps[layout]) if layout in swaps else tensor


def _by_axis(tensor: Tensor, layout: str, sizes: tuple[int, ...]) -> Tensor:
    """A (b, s, h, d) view."""
    return _in_layout(tensor, layout).reshape(sizes)


class _Slots:
    """Reads and writes at `slots`, leaving out padding and indices that are out of range."""

    def __init__(self, signature: CallSignature, shapes: Shapes, named: dict[str, Tensor], ropes: int) -> None:
        self.signature = signature
        self.shapes = shapes
        self.named = named
        self.slots = named["slots"].reshape(-1).long()
        self.out_of_range = (self.slots < -1) | (self.slots >= capacity(signature, shapes))
        self.kept = (self.slots >= 0) & ~self.out_of_range
        if "which" in named:
            which = named["which"].reshape(shapes.per_token["which"][1:]).expand(shapes.batch, shapes.seq).flatten()
            self.kept = self.kept & (which >= 0) & (which < ropes)

    def _locate(self, name: str, slots: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        layout, sizes = self.signature.layout_of(name, self.named[name].shape), self.shapes.heads[name]
        return _by_axis(self.named[name], layout, sizes), (slots // sizes[1], slots % sizes[1])

    def read(self, name: str) -> Tensor:
        cache, index = self._locate(name, self.slots * self.kept)
        return cache[index].float() if cache.itemsize == 1 else cache[index]

    def write(self, name: str, tokens: Tensor) -> None:
        if not len(tokens) or not self.named[name].numel():
            return
        if limit := FLOAT8_LIMITS.get(dtype_name(self.named[name].dtype)):
            tokens = tokens.clamp(-limit, limit)
        # Dropping tokens would need a host read. So each repeats the write of a kept one, or if there is none, what
        # slot 0 already holds.
        substitutes = torch.where(self.kept, torch.arange(len(tokens), device=tokens.device), self.kept.int().argmax())
        cache, index = self._locate(name, (self.slots * self.kept)[substitutes])
        cache[index] = torch.where(self.kept.any(), tokens[substitutes], cache[index].to(tokens.dtype)).to(cache.dtype)
