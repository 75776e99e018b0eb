"""The structs that Python passes to the compiled code. Every field is 8 bytes, and strides are in bytes.

An array or a gain is given as the index of the word of the call that holds it, or as 0 if there is none.
"""

from typing import NamedTuple

import numpy as np

from ropewalk.engines.shapes import FLOATS, INTEGERS

NUMBER_KINDS = (*INTEGERS, *FLOATS)
"""The dtypes of per-token operands. A record holds an index into this."""


def _record(integers: str, floats: str = "") -> np.dtype[np.void]:
    return np.dtype([(name, "i8") for name in integers.split()] + [(name, "f8") for name in floats.split()])


def offset_of(record: np.dtype[np.void], name: str) -> int:
    """Where a field lies in its record."""
    return 8 * (record.names or ()).index(name)


CALL = _record("ticket failed parts job plan offset", "eps norm_offset")
"""Packed for each call, and followed by the pointer of each array, then the gain of each array."""

JOB = _record("batch seq step axes pairs ropes float_positions tile table_row capacity passes")
"""Prepared once, and followed by a TOKENS for positions, which, slots and q_scale, then by each PASS."""

TOKENS = _record("array kind axis batch seq")
"""A per-token operand: its array, dtype and strides. An absent one has kind -1, and reads as 0."""

PASS = _record(
    "fill rows heads width start pairs by_head gain token_scaled page_size gathers norm norm_channel ahead "
    "source source_batch source_seq source_head source_channel target target_batch target_seq target_head "
    "target_channel"
)
"""One array to one target. `page_size` is 0 unless the target is a cache. `ahead` is how many heads to prefetch."""

DECODE = _record(
    "ticket finished rows heads group splits spans blocks stops ranges table plan sinks partial "
    "q q_row q_head k k_row k_head k_token v v_row v_head v_token out out_row out_head",
    "scale cap",
)
"""One decoding call. `group` heads share a key head, and `partial` is room for each split's result."""


class DecodeVariant(NamedTuple):
    """What a decoding kernel is compiled for: a head's sizes, so that it can stay in registers."""

    dtype: str
    head_dim: int
    value_dim: int
    start: int
    pairs: int
    interleaved: bool
    heads_per_pass: int
    """How many query heads use each key as it is read."""
    capped: bool


class RowVariant(NamedTuple):
    """What a row kernel is compiled for. Sizes and strides are run-time values, so few variants are ever needed."""

    source: str
    target: str
    norm: str | None
    pairing: str | None
    """None for a plain copy."""
    scaled: bool
    strided: bool
    """Whether any array's channels are not adjacent in memory."""
    streaming: bool
    """Whether stores are aligned and bypass the caches."""
