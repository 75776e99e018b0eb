"""`get_rope`: one NNX module in place of EasyDeL's class per scheme."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ropewalk import frameworks
from ropewalk.batch import RopeBatch
from ropewalk.engines import generic
from ropewalk.engines.shapes import FLOATS, INTEGERS, check_position_dtype, check_shapes, dtype_name
from ropewalk.engines.signature import plain_signature
from ropewalk.errors import ArrayTypeError, flag
from ropewalk.interop.easydel.config import RopeScaling, read_axes, read_tables
from ropewalk.interop.easydel.tables import look_up
from ropewalk.rope import Pairing, Rope

_SIGNATURE = plain_signature("bshd", 2, False, False, 0, ("positions",))


class RotaryEmbedding(nnx.Module):
    """What `get_rope` returns. It holds no array, and `rope` is its rotation (under several factors, the first)."""

    def __init__(self, ropes: Sequence[Rope], starts: Sequence[int], dtype: Any) -> None:
        self.rope = ropes[0]
        self.stacked = RopeBatch(ropes) if len(ropes) > 1 else None
        self.starts = tuple(starts)
        self.dtype = None if dtype is None else jnp.dtype(dtype)
        if self.dtype is not None and self.dtype.name not in FLOATS:
            raise ArrayTypeError(f"dtype must be None or one of {', '.join(FLOATS)}, got {self.dtype.name}")

    def __call__(
        self, positions: Any, query: Any, key: Any, offsets: Any = None, frequencies: Any = None
    ) -> tuple[jax.Array, jax.Array]:
        """Rotate `query` and `key`, each `[B, S, heads, head_size]`.

        Args:
            positions: `[B, S]` or `[S]`; under M-RoPE also `[3, B, S]`.
            offsets: added to `positions`, by broadcasting: one per row is `[B, 1]`.
            frequencies: a table in a shape of `get_frequencies`, to use instead of computed angles. A position outside
                it gives NaN. Without one, no position is out of range.
        """
        arrays = jnp.asarray(query), jnp.asarray(key)
        space = frameworks.of("query", arrays[0]).namespace(*arrays)
        positions = _widened(space, "positions", positions)
        if offsets is not None:
            positions = _widened(space, "positions + offsets", positions + _widened(space, "offsets", offsets))
        shapes = check_shapes(self.rope._fixed().geometry, _SIGNATURE, (*arrays, positions))
        dtypes = [x.dtype if self.dtype is None else self.dtype for x in arrays]
        # Widened first, so that a float32 result is not rounded to 16 bits on the way.
        q, k = (x.astype(jnp.promote_types(x.dtype, dtype)) for x, dtype in zip(arrays, dtypes, strict=True))
        if frequencies is not None:
            table = frequencies[...] if isinstance(frequencies, nnx.Variable) else frequencies
            cos, sin = look_up(self.rope, table, positions.reshape(shapes.per_token["positions"]))
            q, k = (self._rotate(space, x, cos, sin) for x in (q, k))
        elif self.stacked is not None:
            # EasyDeL chooses among stacked tables by adding the first row of one to the positions.
            starts = jnp.asarray(space.widest_integers("the stacked tables", np.array(self.starts)))
            positions = jnp.broadcast_to(positions, (shapes.batch, shapes.seq))
            which = (positions[..., None] >= starts[1:]).sum(axis=-1)
            q, k = self.stacked(q, k, positions=positions - starts[which], which=which, layout="bshd")
        else:
            q, k = self.rope(q, k, positions=positions, layout="bshd")
        return q.astype(dtypes[0]), k.astype(dtypes[1])

    def _rotate(self, space: generic.Namespace, x: Any, cos: Any, sin: Any) -> Any:
        x, cos, sin = (space.cast(array, generic.precision(x)) for array in (x, cos[:, :, None], sin[:, :, None]))
        interleaved = self.rope.pairing == "interleaved"
        return generic.apply_rotation(
            space, x, generic.matrices(space, cos, sin, interleaved), 0, interleaved, generic.precision(x)
        )


def _widened(space: generic.Namespace, name: str, values: Any) -> Any:
    """`values` as an array that can be added to. Host integers that JAX would wrap are refused."""
    values = frameworks.of_positions(values, name)[1]
    check_position_dtype(name, values)
    if dtype_name(values.dtype) not in INTEGERS:
        return values
    if isinstance(values, np.ndarray):
        return space.widest_integers(name, values).astype(np.int64)
    return values.astype(np.int32) if values.itemsize < 4 else values


def get_rope(
    head_size: int,
    rotary_dim: int,
    max_position: int,
    base: float,
    is_neox_style: bool = True,
    rope_scaling: RopeScaling = None,
    dtype: Any = None,
    partial_rotary_factor: float = 1.0,
) -> RotaryEmbedding:
    """A module called as `(positions, query, key, offsets=None, frequencies=None)` on `[B, S, heads, head_size]`.

    The first `int(rotary_dim * partial_rotary_factor)` channels rotate, paired by halves if `is_neox_style`. The
    rotation is that of `get_frequencies`, but no table is built. `dtype`, if set, is the output's.

    >>> rotary = get_rope(2, 2, 1024, 10000)
    >>> q = jnp.array([[[[1.0, 0.0]]]])
    >>> [round(value, 4) for value in rotary(jnp.array([[1]]), q, q)[0].ravel().tolist()]
    [0.5403, 0.8415]
    """
    pairing: Pairing = "half" if flag("is_neox_style", is_neox_style) else "interleaved"
    tables = read_tables(head_size, rotary_dim, max_position, base, rope_scaling, partial_rotary_factor, pairing)
    axes = read_axes(rope_scaling, tables[0].rope.rotary_dim // 2)
    starts = accumulate((table.rows for table in tables[:-1]), initial=0)
    return RotaryEmbedding([replace(table.rope, axes=axes) for table in tables], list(starts), dtype)
