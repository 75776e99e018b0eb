"""MLX: the generic engine under `mx.compile`. Nothing is float64, which Metal lacks, unless an input is."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import mlx.core as mx
import numpy as np

from ropewalk.engines import generic
from ropewalk.engines.plan import Geometry, Plan
from ropewalk.engines.shapes import INTEGERS, Shapes
from ropewalk.engines.signature import CallSignature
from ropewalk.frameworks.immutable import ImmutableFramework


class _Namespace(generic.Namespace):
    def constant(self, values: Any) -> Any:
        return mx.array(values, dtype=mx.float64 if values.dtype == np.float64 else None)


_NAMESPACES = {float64: _Namespace(mx, float64=float64) for float64 in (False, True)}
_tables = lru_cache(maxsize=256)(generic.PlanArrays.of)


_SINE_SIGNS = mx.array([-1.0, 1.0])


def _rotate_one_token(
    geometry: Geometry, rows: tuple[int, ...], x: Any, position: Any, turns: Any, amplitude: Any, signs: Any, *gain: Any
) -> Any:
    """Rotate one token a row, in operations that MLX fuses into one kernel. `rows` is the positions' shape against `x`.

    Fusion stops at a reshape, at a shared result and at a depth of 11. So views come first, every channel computes its
    own angle, and the quarter turns go on the pair beside that.
    """
    head_dim, start, pairs, interleaved = geometry[:4]
    end, members = start + 2 * pairs, (pairs, 2) if interleaved else (2, pairs)
    heads = x.reshape(*x.shape[:-1], x.shape[-1] // head_dim, head_dim)
    own = heads[..., start:end].reshape(*heads.shape[:-1], *members)
    partner = own[..., ::-1] if interleaved else own[..., ::-1, :]
    position, turns, signs, amplitude = (
        mx.broadcast_to(array, own.shape)
        for array in (
            position.reshape(*rows, 1, 1),
            turns.reshape((pairs, 1) if interleaved else (1, pairs)),
            signs.reshape((1, 2) if interleaved else (2, 1)),
            amplitude,
        )
    )
    position = position.astype(mx.int64)
    # Four times the phase wraps at a quarter turn, which leaves the angle from the nearest one.
    angle = (position * (turns * 4)).astype(mx.float32) * (math.pi / 2**65)
    nearest = position * turns + 2**61
    odd = (nearest & 2**62).astype(mx.bool_)
    amplitude = math.prod(gain, start=amplitude)
    signed = mx.where((nearest >> 63).astype(mx.bool_), -amplitude, amplitude)
    own, partner = own.astype(mx.float32), partner.astype(mx.float32) * signs
    turned = mx.where(odd, partner, own) * mx.cos(angle) + mx.where(odd, -own, partner) * mx.sin(angle)
    turned = (turned * signed).astype(x.dtype).reshape(*heads.shape[:-1], 2 * pairs)
    if 2 * pairs < head_dim:
        before, after = (math.prod(gain, start=part).astype(x.dtype) for part in (heads[..., :start], heads[..., end:]))
        turned = mx.concatenate([part for part in (before, turned, after) if part.shape[-1]], axis=-1)
    return turned.reshape(x.shape)


class _Mlx(ImmutableFramework):
    name = "MLX"
    module = "mlx"
    array_type = mx.array

    def namespace(self, *arrays: Any) -> generic.Namespace:
        return _NAMESPACES[any(isinstance(array, mx.array) and array.dtype == mx.float64 for array in arrays)]

    def plan_arrays(self, namespace: generic.Namespace, plan: Plan) -> generic.PlanArrays:
        return _tables(namespace, plan)

    def upload(self, constant: Any, placement: Any) -> Any:
        if isinstance(constant, mx.array):
            return constant
        return mx.array(constant.item(), dtype=getattr(mx, constant.dtype.name))

    def specialised_function(
        self,
        namespace: generic.Namespace,
        geometry: Geometry,
        signature: CallSignature,
        shapes: Shapes,
        metas: Sequence[Any],
    ) -> Callable[..., Any] | None:
        """A decode step, whose cost on a GPU is its number of kernels."""
        count = len(signature.specs)
        batch = shapes.per_token[signature.positions][1] if signature.positions else 1
        if (
            shapes.seq != 1
            or namespace.float64
            or not signature.linear
            or "which" in signature.names
            or geometry.axes > 1
        ):
            return None
        if signature.positions and metas[signature.names.index(signature.positions)].dtype not in INTEGERS:
            return None
        rows = tuple(batch if axis == "b" else 1 for axis in signature.layout)
        turn, at = (
            mx.compile(partial(_rotate_one_token, geometry, rows)),
            signature.positions and signature.names.index(signature.positions),
        )

        def step(tables: Any, arrays: Any, offset: Any, factors: Any) -> list[Any]:
            shared = arrays[at] if at else offset, tables[0], tables[2], _SINE_SIGNS
            # One call for each array: in one graph they would share their angles, which then take kernels of their own.
            return [turn(arrays[index], *shared, *factors[2 + index : 3 + index]) for index in range(count)]

        return step

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return mx.compile(function)


FRAMEWORK = _Mlx()
