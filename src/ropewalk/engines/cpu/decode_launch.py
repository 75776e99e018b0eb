"""Starting the CPU's decoding kernel."""

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ropewalk.engines.cpu import threads
from ropewalk.engines.cpu.launch import OPENMP_BYTES, POOL_BYTES
from ropewalk.engines.cpu.records import DECODE, DecodeVariant
from ropewalk.engines.decoding import Schedule
from ropewalk.engines.plan import Geometry

MAX_HEADS_PER_PASS = 8
"""Query heads for one pass over a key head. The sums of more would not fit in the registers."""

_pack = struct.Struct(f"16x{DECODE.itemsize // 8 - 4}q2d").pack


class Buffer(NamedTuple):
    """An array of `[batch, heads, tokens, channels]` whose channels are adjacent. Strides are in bytes."""

    owner: Any
    address: int
    shape: Sequence[int]
    strides: Sequence[int]


@cache
def _kernel(
    dtype: str, geometry: Geometry, value_dim: int, group: int, capped: bool
) -> tuple[int, Callable[..., None], int]:
    from ropewalk.engines.cpu import compiler  # imports Numba

    heads_per_pass = max(size for size in range(1, MAX_HEADS_PER_PASS + 1) if group % size == 0)
    head_dim, start, pairs, interleaved = geometry[:4]
    address = compiler.decode_kernel(
        DecodeVariant(dtype, head_dim, value_dim, start, pairs, interleaved, heads_per_pass, capped)
    )
    return address, ctypes.CFUNCTYPE(None)(address), heads_per_pass


@lru_cache(maxsize=256)
def _tables(schedule: Schedule) -> tuple[int, ...]:
    blocks, ranges = schedule.ranges.shape
    return blocks, schedule.stops.ctypes.data, ranges, schedule.ranges.ctypes.data, schedule.plan.address


def decode(
    schedule: Schedule, spans: Sequence[tuple[int, int]], scale: float, cap: float | None,
    sinks: NDArray[np.float32] | None, dtype: str, buffers: Sequence[Buffer], openmp: bool,
) -> None:  # fmt: skip
    """Attend with one query a row to the columns in its span. `buffers` are q, k, v and the output."""
    q, k, v, out = buffers
    (rows, heads), group, value_dim = q.shape[:2], q.shape[1] // k.shape[1], v.shape[3]
    address, function, heads_per_pass = _kernel(dtype, schedule.geometry, value_dim, group, cap is not None)
    team, limit = openmp and threads.openmp_entry(), threads.max_threads()
    size = sum(stop - start for start, stop in spans) * k.shape[1] * (k.shape[3] + value_dim) * k.strides[3]
    workers = min(limit, size // (OPENMP_BYTES if team else POOL_BYTES)) or 1
    # Each thread gets as many parts as the next.
    splits = workers // math.gcd(rows * heads // heads_per_pass, workers)
    # One allocation holds the spans, then room for the splits' results.
    scratch = (ctypes.c_int64 * (2 * rows + rows * heads * schedule.ranges.shape[1] * splits * (value_dim + 2) // 2))()
    scratch[: 2 * rows] = list(chain.from_iterable(spans))
    at = ctypes.addressof(scratch)
    call = _pack(
        rows, heads, group, splits, at, *_tables(schedule), 0 if sinks is None else sinks.ctypes.data, at + 16 * rows,
        q.address, *q.strides[:2], k.address, *k.strides[:3], v.address, *v.strides[:3], out.address, *out.strides[:2],
        scale, cap or 0.0,
    )  # fmt: skip
    if team and workers > 1:
        team(address, call, limit, 0)
    else:
        threads.run_parallel(function, call, workers, (buffers, scratch, schedule, sinks))
