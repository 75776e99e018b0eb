"""Positions for sequences that are packed end to end."""

from typing import Any

import numpy as np

from ropewalk import frameworks
from ropewalk.engines.shapes import INTEGERS, dtype_name
from ropewalk.errors import ArrayTypeError, RopeError, integer


def packed_positions(cu_seqlens: Any, offsets: Any = None, *, cp_rank: int = 0, cp_size: int = 1) -> Any:
    """The position of each packed token within its own sequence, `[T]`, for the layouts "thd" and "td".

    The result has the framework and device of `cu_seqlens`. Its size depends on their values, which are read on the
    host: call this once per batch, outside compiled code.

    Args:
        cu_seqlens: `[sequences + 1]` cumulative lengths, starting at 0. With context parallelism, the whole lengths.
        offsets: the first position of each sequence: one int, or `[sequences]`.
        cp_rank, cp_size: this context-parallel rank and their number. Each sequence is cut into `2 * cp_size` chunks,
            and a rank holds chunk `cp_rank` from the front and from the back, which evens out causal attention.

    >>> packed_positions([0, 3, 5], offsets=[0, 10])
    array([ 0,  1,  2, 10, 11])
    >>> packed_positions([0, 8, 12], cp_rank=0, cp_size=2)
    array([0, 1, 6, 7, 0, 3])
    """
    framework, like = frameworks.of_positions(cu_seqlens, "cu_seqlens")
    bounds = host_integers("cu_seqlens", like)
    if bounds.ndim != 1 or not len(bounds) or bounds[0] != 0 or (np.diff(bounds) < 0).any():
        raise RopeError(f"cu_seqlens must be one row that starts at 0 and never falls, got {bounds}")
    lengths = np.diff(bounds)
    starts = host_integers("offsets", 0 if offsets is None else offsets)
    if starts.shape not in ((), lengths.shape):
        raise RopeError(f"offsets has shape {starts.shape} for {len(lengths)} sequences: give one int, or one for each")
    starts = np.broadcast_to(starts, lengths.shape)
    if (starts > np.iinfo(np.int64).max - lengths).any():
        raise RopeError(f"offsets reaches {starts.max()}, so the positions do not fit in int64")
    if integer("cp_rank", cp_rank, minimum=0) >= integer("cp_size", cp_size):
        raise RopeError(f"cp_rank must be below cp_size={cp_size}, got {cp_rank}")
    if cp_size > 1:
        chunks, uneven = np.divmod(lengths, 2 * cp_size)
        if uneven.any():
            raise RopeError(
                f"a sequence of {lengths[uneven > 0][0]} tokens does not split into 2 * cp_size = {2 * cp_size} "
                "equal chunks: pad it"
            )
        starts = (starts[:, None] + chunks[:, None] * [cp_rank, 2 * cp_size - 1 - cp_rank]).ravel()
        lengths = chunks.repeat(2)
    positions = np.arange(lengths.sum()) + (starts - (lengths.cumsum() - lengths)).repeat(lengths)
    space = framework.namespace(like)
    return space.constant(space.widest_integers("positions", positions))


def host_integers(name: str, values: Any) -> np.ndarray:
    """Integers of any framework as NumPy int64."""
    values = frameworks.of_positions(values, name)[1]
    if dtype_name(values.dtype) not in INTEGERS:
        raise ArrayTypeError(f"{name} must have an integer dtype, got {dtype_name(values.dtype)}")
    return np.array(values.tolist(), dtype=np.int64)
