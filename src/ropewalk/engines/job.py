"""A checked call in terms of bytes, for the engines that work through pointers."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ropewalk.engines.layout import by_axis
from ropewalk.engines.plan import Geometry, Plan
from ropewalk.engines.shapes import check_shapes
from ropewalk.engines.signature import CallSignature, Scalars
from ropewalk.engines.values import capacity
from ropewalk.errors import RopeError

Launch = Callable[[Plan, Sequence[Any], tuple[int, ...], Scalars], None]
"""A prepared job. It takes the plan, the operands followed by the new arrays, their pointers, and scalars."""


class ArrayMeta(NamedTuple):
    """An array without its data. Strides are in bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    itemsize: int

    @property
    def steps(self) -> list[tuple[int, int]]:
        """(stride, size) of the dimensions whose stride matters."""
        return [(stride, size) for size, stride in zip(self.shape, self.strides, strict=True) if size != 1]

    @property
    def span(self) -> tuple[int, int]:
        """The offsets from the array's pointer of its first byte, and of the one after its last."""
        reaches = [stride * (size - 1) for stride, size in self.steps]
        return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + self.itemsize

    @property
    def nbytes(self) -> int:
        """How many bytes the elements take."""
        return math.prod(self.shape) * self.itemsize


class Job:
    """`Shapes` plus what a kernel also needs: the dtype and strides of each operand, then of each new array."""

    def __init__(self, geometry: Geometry, signature: CallSignature, metas: Sequence[ArrayMeta]) -> None:
        self.geometry = geometry
        self.signature = signature
        self.shapes = check_shapes(geometry, signature, metas[: len(signature.names)])
        self.capacity = capacity(signature, self.shapes)
        self.names = (*signature.names, *(str(spec.target) for spec in signature.allocated))
        self.meta = dict(zip(self.names, metas, strict=True))
        self.double = any(self.meta[spec.source].dtype == "float64" for spec in signature.specs)
        self.verified: set[tuple[int, ...]] = set()
        """Pointers that `check_overlap` has passed."""
        self._may_overlap = []
        for index in signature.written:
            check_disjoint_elements(self.names[index], metas[index])
            others = (other for other in range(len(signature.names)) if other not in signature.written or other < index)
            self._may_overlap += [
                (index, other, *_reach(metas[index], metas[other]))
                for other in others
                if metas[index].nbytes and metas[other].nbytes
            ]
        self._may_coincide = {
            (self.names.index(spec.target), self.names.index(spec.source))
            for spec in signature.specs
            if spec.target in signature.names and self.meta[spec.target].steps == self.meta[spec.source].steps
        }

    def strides(self, name: str) -> tuple[int, ...]:
        """Byte strides: (b, s, h, d) for an array of heads, (axes, b, s) for a per-token one. 0 along a size of 1."""
        meta = self.meta[name]
        if name in self.shapes.heads:
            layout, sizes = self.signature.layout_of(name, meta.shape), self.shapes.heads[name]
            strides = by_axis(layout, meta.strides, sizes[3] * meta.strides[-1])
            return tuple(0 if size == 1 else stride for size, stride in zip(sizes, strides, strict=True))
        meaning = self.shapes.per_token[name]
        steps = [stride for stride, _ in meta.steps]
        if len(steps) < sum(size != 1 for size in meaning):  # flat slots for a batch of rows
            steps = [meaning[2] * step for step in steps] + steps
        return tuple(steps.pop(0) if size != 1 and steps else 0 for size in meaning)

    def check_overlap(self, pointers: tuple[int, ...]) -> None:
        """Raise if a written array shares memory with another operand, unless it is exactly its own input."""
        for index, other, low, high in self._may_overlap:
            distance = pointers[other] - pointers[index]
            if not low < distance < high or (distance == 0 and (index, other) in self._may_coincide):
                continue
            first, second = self.names[index], self.names[other]
            if _intersect(self.meta[first], self.meta[second], distance):
                raise RopeError(
                    f"{first} overlaps {second} in memory: an output must be exactly its own input, or separate"
                )
        if len(self.verified) > 256:
            self.verified.clear()
        self.verified.add(pointers)


def check_disjoint_elements(name: str, meta: ArrayMeta) -> None:
    """Raise if elements may share memory: each stride must clear the extent of all smaller ones."""
    reach = meta.itemsize
    for stride, size in sorted((abs(stride), size) for stride, size in meta.steps):
        if stride < reach and meta.nbytes:
            raise RopeError(
                f"{name} overlaps itself in memory (shape {meta.shape}, byte strides {meta.strides}), "
                "so it cannot be written: use a copy"
            )
        reach += stride * (size - 1)


def _reach(first: ArrayMeta, second: ArrayMeta) -> tuple[int, int]:
    """The open range of distances from `first`'s pointer to `second`'s at which their spans meet."""
    (first_low, first_high), (second_low, second_high) = first.span, second.span
    return first_low - second_high, first_high - second_low


@lru_cache(maxsize=256)
def _intersect(first: ArrayMeta, second: ArrayMeta, distance: int) -> bool:
    """Whether any byte is in both. Views of one fused projection interleave without sharing any."""

    def fake_array(meta: ArrayMeta, address: int) -> np.ndarray:
        # NumPy solves this from addresses alone, so these need not exist.
        interface = {"shape": meta.shape, "strides": meta.strides, "typestr": f"|V{meta.itemsize}"}
        return np.asarray(SimpleNamespace(__array_interface__=interface | {"data": (address, True), "version": 3}))

    return np.may_share_memory(fake_array(first, 2**56), fake_array(second, 2**56 + distance), max_work=10**6)  # type: ignore[arg-type]
