"""Starting the kernels of attention. Nothing here reads device memory, so a call is safe in a CUDA graph."""

import math
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ropewalk.engines.decoding import Schedule
from ropewalk.engines.gpu import decode as decoding
from ropewalk.engines.gpu import prompt
from ropewalk.engines.gpu.heads import Spec
from ropewalk.engines.gpu.launch import Launcher, keep_if_captured, require_no_capture, upload
from ropewalk.engines.phase import SERIES
from ropewalk.engines.plan import Geometry

DECODE_TILE_BYTES, DECODE_WARPS, DECODE_STAGES = 32 << 10, 4, 3
"""A tile's bytes are those of its keys and values together."""
PROGRAMS_PER_PROCESSOR = 1
MAX_SPLITS = 128
PROMPT_QUERIES, PROMPT_KEYS, PROMPT_WARPS, PROMPT_STAGES = 128, 64, 8, 3


@cache
def _properties(device: torch.device) -> tuple[int, int]:
    """A device's multiprocessors, and the shared memory of each. The interpreter runs on the CPU."""
    if device.type != "cuda":
        return 8, 1 << 20
    found = torch.cuda.get_device_properties(device)
    return found.multi_processor_count, getattr(found, "shared_memory_per_multiprocessor", 64 << 10)


@lru_cache(maxsize=256)
def _tables(schedule: Schedule, device: torch.device) -> tuple[Tensor, ...]:
    require_no_capture(device)
    fields = [schedule.ranges[name] for name in schedule.ranges.dtype.names or ()]
    words = np.stack([x if x.dtype.kind == "i" else x.astype(np.float32).view(np.int32) for x in fields], axis=-1)
    stops, table = (torch.tensor(x, device=device) for x in (schedule.stops, words))
    return stops, table, upload(schedule.plan.serialized, device, False)


@lru_cache(maxsize=16)
def _on_device(values: tuple[int, ...], device: torch.device) -> Tensor:
    """Every layer of a model's call asks for the same."""
    require_no_capture(device)
    return torch.tensor(values, device=device)


def _lanes(size: int) -> int:
    return max(1 << (size - 1).bit_length(), 16) if size else 0


def _row_lanes(geometry: Geometry, value_dim: int) -> int:
    """The channels of one key and its value, as the kernels hold them."""
    return 2 * _lanes(geometry.pairs) + _lanes(geometry.head_dim - 2 * geometry.pairs) + _lanes(value_dim)


def _spec(geometry: Geometry, heads: int, groups: int, value_dim: int, **others: Any) -> Spec:
    return Spec(
        heads=heads,
        group=heads // groups,
        start=geometry.start,
        pairs=geometry.pairs,
        pair_lanes=_lanes(geometry.pairs),
        interleaved=geometry.interleaved,
        head_dim=geometry.head_dim,
        other_lanes=_lanes(geometry.head_dim - 2 * geometry.pairs),
        value_dim=value_dim,
        value_lanes=_lanes(value_dim),
        series=SERIES[32],
        **others,
    )


def _decode_tile(row_bytes: int, device: torch.device) -> int:
    budget = min(DECODE_TILE_BYTES, _properties(device)[1] // 4)
    return min(_lanes(budget // row_bytes // 2 + 1), 128)


@lru_cache(maxsize=256)
def takes_token(geometry: Geometry, group: int, value_dim: int, itemsize: int, device: torch.device) -> bool:
    """Whether shared memory holds a group's queries and the tiles in flight. Very wide heads would fail to launch."""
    row_bytes = _row_lanes(geometry, value_dim) * itemsize
    rows = _lanes(group) + (DECODE_STAGES - 1) * _decode_tile(row_bytes, device)
    return rows * row_bytes < _properties(device)[1]


@lru_cache(maxsize=256)
def _decoders(
    geometry: Geometry, heads: int, groups: int, value_dim: int, dtype: torch.dtype, ranges: int, capped: bool,
    sinks: bool, columns: tuple[torch.dtype | None, ...], align: int, split_lanes: int, device: torch.device,
) -> tuple[Spec, Launcher, Launcher]:  # fmt: skip
    """The arguments are all that Triton compiles for."""
    tile = _decode_tile(_row_lanes(geometry, value_dim) * dtype.itemsize, device)
    spec = _spec(
        geometry, heads, groups, value_dim, members=_lanes(heads // groups), tile=tile, ranges=ranges, capped=capped,
        sinks=sinks, padded=columns[0] is not None, lengths=columns[1] is not None, align=align,
        split_lanes=split_lanes,
    )  # fmt: skip
    attend = Launcher(decoding.attend, num_warps=DECODE_WARPS, num_stages=DECODE_STAGES)
    return spec, attend, Launcher(decoding.merge, num_warps=4)


def decode(
    schedule: Schedule, spans: Any, scale: float, cap: float | None, sinks: Tensor | None, q: Tensor, k: Tensor,
    v: Tensor, out: Tensor,
) -> None:  # fmt: skip
    """Attend with one query a row. `spans` is a list of each row's (start, stop), or the pair (padding, lengths)."""
    device = q.device
    if q.is_cuda and torch.cuda.current_device() != device.index:
        with torch.cuda.device(device):
            return decode(schedule, spans, scale, cap, sinks, q, k, v, out)
    (rows, heads, _, _), (_, groups, capacity, value_dim) = q.shape, v.shape
    length, tables = capacity, _tables(schedule, device)
    if not isinstance(spans, list):
        columns = [x if x is None else torch.as_tensor(x, device=device).expand(rows) for x in spans]
    elif spans.count((0, spans[0][1])) == rows:
        columns, length = [None, None], spans[0][1]
    else:
        columns = [_on_device(side, device) for side in zip(*spans, strict=True)]
    keep_if_captured(device, *tables, *(columns if isinstance(spans, list) else ()))

    blocks, ranges = schedule.ranges.shape
    wanted = PROGRAMS_PER_PROCESSOR * _properties(device)[0] // (rows * groups)
    splits = max(min(wanted, length // 64, MAX_SPLITS), 1) + ranges - 1
    strides = (*q.stride()[:2], 0, *k.stride()[:3], *v.stride()[:3])
    align = math.gcd(8, *strides)
    spec, attend, merge = _decoders(
        schedule.geometry, heads, groups, value_dim, q.dtype, ranges, cap is not None, sinks is not None,
        tuple([x if x is None else x.dtype for x in columns]), align, _lanes(splits), device,
    )  # fmt: skip
    partial = q.new_empty(rows * heads * splits * (value_dim + decoding.EXTRAS.value), dtype=torch.float32)
    # Arrays that a kernel does not read still need some pointer.
    arrays = q, k, v, partial, *[partial if x is None else x for x in columns], *tables
    steps = *[stride // align for stride in strides], *[0 if x is None else x.stride(0) for x in columns]
    attend(rows * groups * splits, arrays, *steps, length, capacity, blocks, splits, scale, cap or 0.0, spec)
    merge(rows * heads, (partial, partial if sinks is None else sinks, out), splits, spec)
    return None


def takes_prompt(schedule: Schedule, q: Tensor, v: Tensor) -> bool:
    """Whether the prompt kernel suits these. In float32, or with tiles that do not fit, PyTorch's is the faster."""
    later, lanes = schedule.ranges[:, 1:], _row_lanes(schedule.geometry, v.shape[3])
    fits = lanes <= 320 and 2 * lanes * (PROMPT_QUERIES + PROMPT_STAGES * PROMPT_KEYS) <= _properties(q.device)[1]
    return q.itemsize == 2 and fits and bool((later["sharpness"] == 1).all() and not later["bias"].any())


@lru_cache(maxsize=16)
def _tiles(schedule: Schedule, start: int, stop: int, device: torch.device) -> Tensor:
    """Each tile of queries, within one block. The longest come first, so that the GPU drains evenly."""
    require_no_capture(device)
    edges = np.clip([0, *schedule.stops], start, stop).tolist()
    tiles = [
        (first, min(first + PROMPT_QUERIES, edges[block + 1]), block)
        for block in range(len(schedule.stops))
        for first in range(edges[block], edges[block + 1], PROMPT_QUERIES)
    ]
    return torch.tensor(tiles[::-1], dtype=torch.int32, device=device)


@lru_cache(maxsize=256)
def _prompter(
    geometry: Geometry, heads: int, groups: int, value_dim: int, dtype: torch.dtype, ranges: int, capped: bool,
    sinks: bool, align: int, device: torch.device,
) -> tuple[Spec, Launcher]:  # fmt: skip
    spec = _spec(
        geometry, heads, groups, value_dim, members=PROMPT_QUERIES, tile=PROMPT_KEYS, ranges=ranges, capped=capped,
        sinks=sinks, align=align,
    )  # fmt: skip
    return spec, Launcher(prompt.attend, num_warps=PROMPT_WARPS, num_stages=PROMPT_STAGES)


def attend(
    schedule: Schedule, scale: float, cap: float | None, sinks: Tensor | None, q: Tensor, k: Tensor, v: Tensor,
    out: Tensor,
) -> None:  # fmt: skip
    """Causal attention of rows that are all keys from end to end."""
    (rows, heads, queries, _), (_, groups, keys, value_dim), device = q.shape, v.shape, q.device
    with torch.cuda.device(device if q.is_cuda else -1):
        tables = _tiles(schedule, keys - queries, keys, device), *_tables(schedule, device)[1:]
        keep_if_captured(device, *tables)
        strides = [stride for x in (q, k, v, out) for stride in x.stride()[:3]]
        align = math.gcd(8, *strides)
        spec, kernel = _prompter(
            schedule.geometry, heads, groups, value_dim, q.dtype, schedule.ranges.shape[1], cap is not None,
            sinks is not None, align, device,
        )  # fmt: skip
        arrays, steps = (q, k, v, out, q if sinks is None else sinks, *tables), [stride // align for stride in strides]
        kernel(len(tables[0]) * rows * heads, arrays, *steps, rows, keys - queries, scale, cap or 0.0, spec)
