"""Starting the decoding kernels. Nothing here reads device memory, so a call is safe in a CUDA graph."""

import math
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton import next_power_of_2

from ropewalk.engines.decoding import Schedule
from ropewalk.engines.gpu import decode as kernels
from ropewalk.engines.gpu.launch import Launcher, keep_if_captured, require_no_capture, upload
from ropewalk.engines.phase import SERIES
from ropewalk.engines.plan import Geometry

PROGRAMS_PER_PROCESSOR = 2
TILE_BYTES = 32 << 10
"""Of keys and values together."""
WARPS, STAGES = 4, 3
MAX_SPLITS = 128


@cache
def _processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


@lru_cache(maxsize=256)
def _tables(schedule: Schedule, device: torch.device) -> tuple[Tensor, ...]:
    require_no_capture(device)
    fields = [schedule.ranges[name] for name in schedule.ranges.dtype.names or ()]
    words = np.stack([x if x.dtype.kind == "i" else x.astype(np.float32).view(np.int32) for x in fields], axis=-1)
    return *(torch.tensor(x, device=device) for x in (schedule.stops, words)), upload(
        schedule.plan.token, device, False
    )


@lru_cache(maxsize=16)
def _on_device(values: tuple[int, ...], device: torch.device) -> Tensor:
    """Every layer of a model's call asks for the same."""
    require_no_capture(device)
    return torch.tensor(values, device=device)


def _lanes(size: int) -> int:
    return max(int(next_power_of_2(size)), 16)


@lru_cache(maxsize=256)
def _launchers(
    geometry: Geometry, heads: int, group: int, value_dim: int, dtype: torch.dtype, ranges: int, capped: bool,
    sinks: bool, columns: tuple[torch.dtype | None, ...], align: int, split_lanes: int, device: torch.device,
) -> tuple[kernels.Spec, Launcher, Launcher]:  # fmt: skip
    """The arguments are all that Triton compiles for."""
    others = geometry.head_dim - 2 * geometry.pairs
    row = (2 * _lanes(geometry.pairs) + (others and _lanes(others)) + _lanes(value_dim)) * dtype.itemsize
    spec = kernels.Spec(
        heads=heads,
        group=group,
        group_lanes=_lanes(group),
        start=geometry.start,
        pairs=geometry.pairs,
        pair_lanes=_lanes(geometry.pairs),
        interleaved=geometry.interleaved,
        head_dim=geometry.head_dim,
        other_lanes=others and _lanes(others),
        value_dim=value_dim,
        value_lanes=_lanes(value_dim),
        ranges=ranges,
        capped=capped,
        sinks=sinks,
        padded=columns[0] is not None,
        lengths=columns[1] is not None,
        align=align,
        tile=min(_lanes(TILE_BYTES // row // 2 + 1), 128),
        split_lanes=split_lanes,
        series=SERIES[32],
    )
    return spec, Launcher(kernels.attend, num_warps=WARPS, num_stages=STAGES), Launcher(kernels.merge, num_warps=4)


def decode(
    schedule: Schedule, spans: Any, scale: float, cap: float | None, sinks: Tensor | None, q: Tensor, k: Tensor,
    v: Tensor, out: Tensor,
) -> None:  # fmt: skip
    """Attend with one query a row. `spans` is a list of each row's (start, stop), or the pair (padding, lengths)."""
    device = q.device
    if device.type == "cuda" and torch.cuda.current_device() != device.index:
        with torch.cuda.device(device):
            return decode(schedule, spans, scale, cap, sinks, q, k, v, out)
    (rows, heads, _, _), (_, groups, capacity, _), value_dim = q.shape, k.shape, v.shape[3]
    length = capacity
    if not isinstance(spans, list):
        columns = [x if x is None else torch.as_tensor(x, device=device).expand(rows) for x in spans]
    elif spans.count((0, spans[0][1])) == rows:
        columns, length = [None, None], spans[0][1]
    else:
        columns = [_on_device(side, device) for side in zip(*spans, strict=True)]
    tables = _tables(schedule, device)
    keep_if_captured(device, *tables, *(columns if isinstance(spans, list) else ()))

    wanted = PROGRAMS_PER_PROCESSOR * _processors(device) // (rows * groups)
    splits = max(min(wanted, length // 128, MAX_SPLITS), 1)
    strides = (*q.stride()[:2], *k.stride()[:3], *v.stride()[:3])
    align, (blocks, ranges) = math.gcd(8, *strides), schedule.ranges.shape
    strides = (*(stride // align for stride in strides), *(0 if x is None else x.stride(0) for x in columns))
    spec, attend, merge = _launchers(
        schedule.plan.geometry._replace(ropes=1), heads, heads // groups, value_dim, q.dtype, ranges, cap is not None,
        sinks is not None, tuple([x if x is None else x.dtype for x in columns]), align, _lanes(splits),
        device,
    )  # fmt: skip
    partial = torch.empty(rows * heads * ranges * splits * (value_dim + 2), dtype=torch.float32, device=device)
    # Arrays that the kernels do not read still need some pointer.
    padding, lengths = (partial if x is None else x for x in columns)
    arrays = q, k, v, partial, padding, lengths, *tables
    attend(rows * groups * splits, arrays, *strides, length, capacity, blocks, splits, scale, cap or 0.0, spec)
    merge(rows * heads, (partial, partial if sinks is None else sinks, out), splits, spec)
    return None
