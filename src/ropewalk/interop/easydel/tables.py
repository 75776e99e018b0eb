"""EasyDeL's tables of cos and sin: making one, and reading rows from a caller's."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ropewalk.engines.shapes import FLOATS, INTEGERS, dtype_name
from ropewalk.errors import ArrayTypeError, RopeError
from ropewalk.interop.easydel.config import RopeScaling, TableSpec, read_tables
from ropewalk.rope import Rope

MAX_ROWS = 2**31 - 1
"""What an int32 position can reach."""


def get_frequencies(
    head_size: int,
    rotary_dim: int,
    max_position: int,
    base: float,
    rope_scaling: RopeScaling = None,
    partial_rotary_factor: float = 1.0,
) -> jax.Array:
    """One float32 row of `amplitude * [cos | sin]` for each position: `[rows, d]` for a rotated width d.

    There are `max_position` rows; times the factor for linear and dynamic scaling; the original length times the factor
    for YaRN. A list of linear factors stacks one table per factor. LongRoPE's is `[1, rows, 2 d]`, with cos and sin
    each given twice. A scheme that depends on length is fixed at the number of rows.

    >>> get_frequencies(64, 64, 1024, 10000, {"rope_type": "linear", "factor": 2}).shape
    (2048, 64)
    """
    tables = read_tables(head_size, rotary_dim, max_position, base, rope_scaling, partial_rotary_factor)
    if (rows := sum(table.rows for table in tables)) > MAX_ROWS:
        raise RopeError(f"the table would have {rows} rows, past the limit of {MAX_ROWS}: lower max_position or factor")
    return jnp.concatenate([_compute(table, jnp.arange(table.rows)) for table in tables])


@partial(jax.jit, static_argnums=0)
def _compute(table: TableSpec, positions: jax.Array) -> jax.Array:
    cos, sin = table.rope.cos_sin(positions)
    return jnp.hstack([cos, cos, sin, sin])[None] if table.doubled else jnp.hstack([cos, sin])


def get_inv_frequencies(
    head_size: int,
    rotary_dim: int,
    max_position: int,
    base: float,
    rope_scaling: RopeScaling = None,
    partial_rotary_factor: float = 1.0,
) -> jax.Array:
    """The radians per position behind `get_frequencies`: float32 `[d / 2]`, or `[factors, d / 2]` for several."""
    tables = read_tables(head_size, rotary_dim, max_position, base, rope_scaling, partial_rotary_factor)
    stacked = np.stack([table.rope.inv_freq for table in tables])
    return jnp.asarray(stacked if len(tables) > 1 else stacked[0], jnp.float32)


def look_up(rope: Rope, frequencies: Any, positions: Any) -> tuple[jax.Array, jax.Array]:
    """cos and sin, each `[B, S, pairs]`, at `positions` `[axes or 1, B, S]`. A position outside the table gives NaN."""
    table, width, pairs = jnp.asarray(frequencies), rope.rotary_dim, rope.rotary_dim // 2
    if dtype_name(table.dtype) not in FLOATS:
        raise ArrayTypeError(f"frequencies must be floats, got {table.dtype}")
    if dtype_name(positions.dtype) not in INTEGERS:
        raise ArrayTypeError(f"positions must be integers to choose rows of frequencies, got {positions.dtype}")
    if table.ndim == 3 and table.shape[::2] == (1, 2 * width):
        table = table[0]
    elif table.shape[1:] != (width,):
        raise RopeError(
            f"frequencies has shape {table.shape}, but for {width} rotated channels it must be "
            f"[rows, {width}] or [1, rows, {2 * width}], as from get_frequencies"
        )
    rows = table.at[positions].get(mode="fill", fill_value=np.nan, wrap_negative_indices=False)
    axis_of_pair = np.array(rope.axis_of_pair if len(rows) > 1 else [0]).reshape(1, 1, 1, -1)
    cos, sin = (jnp.take_along_axis(half[..., :pairs], axis_of_pair, axis=0)[0] for half in jnp.split(rows, 2, axis=-1))
    return cos, sin
