"""The generic engine on tensors, with the writes to `out` and to caches that it leaves to its caller."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ropewalk.engines import generic
from ropewalk.engines.form import Form, Numbers, plain_form
from ropewalk.engines.frameworks.torch.kernels import has_memory, memory_of
from ropewalk.engines.frameworks.torch.private import isolated
from ropewalk.engines.memory import Job
from ropewalk.engines.plan import Plan
from ropewalk.engines.shapes import FLOAT8_LIMITS, Shapes, check_shapes, dtype_name
from ropewalk.engines.values import capacity


def _has_float64(device: torch.device) -> bool:
    try:
        torch.ones(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


class Space(generic.Namespace):
    """PyTorch on one device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(torch, float64=device.type in ("cpu", "cuda", "meta") or isolated(_has_float64, device))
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


def run(
    space: generic.Namespace, plan: Plan, tables: generic.Tables, form: Form, operands: tuple[Tensor, ...],
    numbers: Numbers,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Check and carry out a call. Every result is computed before any is written."""
    shapes = check_shapes(plan.geometry, form, operands)
    named = dict(zip(form.names, operands, strict=True))
    if form.written and all(type(x) is Tensor and has_memory(x) for x in operands):
        memories = [memory_of(operands[index]) for index in (*range(len(operands)), *form.like)]
        Job(plan.geometry, form, shapes, memories).check_overlap(tuple(x.data_ptr() for x in operands))
    numbers = numbers._replace(offset=torch.full((), numbers.offset, dtype=torch.int64, device=operands[0].device))
    slots = _Slots(form, shapes, named, plan.geometry.ropes) if "slots" in named else None
    if form.gathers:
        assert slots is not None
        rotation = plain_form("thd" if operands[1].ndim == 1 else "bshd", 1, False, False, form.step, form.names[2:])
        keys = (slots.read(form.names[0]).unflatten(0, operands[1].shape), *operands[2:])  # type: ignore[no-untyped-call]
        shapes = check_shapes(plan.geometry, rotation, keys)
        (moved,) = generic.run(space, plan.geometry, tables, rotation, shapes, keys, numbers)
        slots.write(form.names[0], moved.flatten(0, -3))
        return ()
    results = generic.run(space, plan.geometry, tables, form, shapes, operands, numbers)
    fresh = []
    for index, (stream, result) in enumerate(zip(form.streams, results, strict=True)):
        if slots is not None:
            tokens = _by_axis(result, form.layout, shapes.heads[stream.source].sizes)
            if stream.cache is not None:
                slots.write(stream.cache, tokens.flatten(0, 1) * (numbers.gains[index] if stream.scaled else 1))
            if stream.target is not None:
                poisoned = torch.where(slots.stray.view(shapes.batch, shapes.seq, 1, 1), math.nan, tokens)
                result = _in_layout(poisoned, form.layout).reshape(result.shape)
        if stream.target in named:
            named[stream.target].copy_(result)
        elif stream.target is not None:
            fresh.append(result.to(named[stream.source].dtype))
    return tuple(fresh)


def _in_layout(tensor: Tensor, layout: str) -> Tensor:
    """Swap between (b, s, h, d) and the order of a four-dimensional layout."""
    swaps = {"bhsd": (1, 2), "sbhd": (0, 1)}
    return tensor.transpose(*swaps[layout]) if layout in swaps else tensor


def _by_axis(tensor: Tensor, layout: str, sizes: tuple[int, ...]) -> Tensor:
    """A (b, s, h, d) view."""
    return _in_layout(tensor, layout).reshape(sizes)


class _Slots:
    """Reads and writes at `slots`, leaving out padding and indices that are out of range."""

    def __init__(self, form: Form, shapes: Shapes, named: dict[str, Tensor], ropes: int) -> None:
        self.shapes = shapes
        self.named = named
        self.slots = named["slots"].reshape(-1).long()
        self.stray = (self.slots < -1) | (self.slots >= capacity(form, shapes))
        self.kept = (self.slots >= 0) & ~self.stray
        if "which" in named:
            which = named["which"].reshape(shapes.per_token["which"][1:]).expand(shapes.batch, shapes.seq).flatten()
            self.kept = self.kept & (which >= 0) & (which < ropes)

    def _locate(self, name: str, slots: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        layout, sizes = self.shapes.heads[name]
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
        stand_ins = torch.where(self.kept, torch.arange(len(tokens), device=tokens.device), self.kept.int().argmax())
        cache, index = self._locate(name, (self.slots * self.kept)[stand_ins])
        cache[index] = torch.where(self.kept.any(), tokens[stand_ins], cache[index].to(tokens.dtype)).to(cache.dtype)
