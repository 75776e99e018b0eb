"""A job prepared for the Triton kernel. Nothing here reads device memory, so a call is safe in a CUDA graph."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ropewalk.engines.gpu import kernel
from ropewalk.engines.gpu.kernel import ArrayConfig, KernelConfig
from ropewalk.engines.job import Job, Launch
from ropewalk.engines.phase import SERIES
from ropewalk.engines.plan import Plan, deserialize
from ropewalk.engines.shapes import FLOAT8_LIMITS
from ropewalk.engines.signature import Scalars
from ropewalk.errors import RopeError

FULL_GRID = 4096
"""Warps that keep a large GPU's memory busy: about 32 on each of 132 multiprocessors."""

_captured: set[torch.Tensor | None] = set()
"""Plans that a CUDA graph points to. A graph may be replayed at any time, so they are never freed."""


def require_no_capture(device: torch.device) -> None:
    """Raise inside a CUDA graph capture, where nothing can be uploaded."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RopeError("this rotation's first call is inside a CUDA graph capture: run it once before capturing")


def keep_if_captured(device: torch.device, *tensors: torch.Tensor | None) -> None:
    """Never free these tensors if a CUDA graph is being captured."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        _captured.update(tensors)


class Launcher:
    """A kernel whose leading arguments are tensors. After the first call, its compiled launcher is called directly."""

    def __init__(self, function: Any, **options: int) -> None:
        self.function, self.options = function, options
        self.compiled: Any = None

    def __call__(self, programs: int, arrays: Sequence[torch.Tensor], *others: Any) -> None:
        pointers = [x.data_ptr() for x in arrays]
        # Triton compiles for which pointers are 16-byte aligned, so only that usual case takes the short cut.
        aligned = math.gcd(16, *pointers) == 16
        if aligned and self.compiled is not None:
            self.compiled[programs, 1, 1](*pointers, *others)
            return
        compiled = self.function[programs, 1, 1](*arrays, *others, **self.options, enable_fp_fusion=True)
        if aligned:
            self.compiled = compiled


@lru_cache(maxsize=4096)
def upload(text: str, device: torch.device, double: bool) -> torch.Tensor:
    """A plan's words on a device. For float32 arithmetic the amplitude is float32 bits, to spare a conversion."""
    require_no_capture(device)
    plan = deserialize(text)
    words = plan.words.copy()
    if not double:
        words[:, -1] = plan.amplitudes.astype(np.float32).view(np.int32)
    return torch.from_numpy(words).to(device)


def _as_three_float32(value: float) -> list[float]:
    """Three float32 values that add up to a float64."""
    parts: list[float] = []
    for _ in range(3):
        parts.append(float(np.float32(value - sum(parts))))
    return parts


def prepare(job: Job, device: torch.device) -> Launch:
    """The launch of a job. After its first call, Triton's compiled launcher is called directly."""
    config, warps = _configure(job)
    tokens = job.shapes.batch * job.shapes.seq
    grid = (-(-tokens // config.tokens) * config.groups, 1, 1)
    if not grid[0]:
        return lambda *_: None
    strides = tuple(_strides(job, name, config.align) for name in job.names)
    page_size = next((job.shapes.heads[s.cache][1] for s in job.signature.specs if s.cache), 1)
    fixed = (strides, tokens, job.shapes.seq, max(page_size, 1), job.capacity, config)
    on_gpu, written = device.type == "cuda", bool(job.signature.written)  # the interpreter takes CPU tensors
    direct: Callable[..., None] | None = None

    def launch(plan: Plan, arrays: Sequence[Any], pointers: tuple[int, ...], scalars: Scalars) -> None:
        nonlocal direct
        if on_gpu and torch.cuda.current_device() != device.index:
            with torch.cuda.device(device):
                return launch(plan, arrays, pointers, scalars)
        if written and pointers not in job.verified:
            job.check_overlap(pointers)
        words = upload(plan.serialized, device, config.double)
        keep_if_captured(device, words)
        reals = (scalars.eps, scalars.norm_offset, *scalars.gains)
        if config.double:
            reals = tuple(part for value in reals for part in _as_three_float32(value))
        # Triton compiles for which pointers are 16-byte aligned, so only that usual case takes the short cut.
        aligned = math.gcd(16, *pointers) == 16
        if aligned and direct is not None:
            return direct(pointers, words.data_ptr(), scalars.offset, reals, *fixed)
        compiled = kernel.rotate[grid](
            tuple(arrays), words, scalars.offset, reals, *fixed, num_warps=warps, enable_fp_fusion=True
        )
        if aligned and compiled is not None:
            direct = compiled[grid]
        return None

    return launch


def _strides(job: Job, name: str, align: int) -> tuple[int, ...]:
    meta = job.meta[name]
    if name in job.shapes.heads:
        *outer, channel = (stride // meta.itemsize for stride in job.strides(name))
        return *(stride // align for stride in outer), channel
    strides = job.strides(name) if name in job.shapes.per_token else meta.strides
    return tuple(stride // meta.itemsize for stride in strides)


def _tiling(job: Job, lanes: int) -> tuple[int, int, int]:
    """Warps, tokens and heads per program. Few tokens spread their heads over the grid; many share their angles."""
    sources = [spec.source for spec in job.signature.specs]
    per_warp = (64 if torch.version.hip else 32) * 16 // min(job.meta[name].itemsize for name in sources)
    tokens = job.shapes.batch * job.shapes.seq
    work = tokens * lanes * sum(job.shapes.heads[name][2] for name in sources) // per_warp
    warps = 4 if work >= FULL_GRID // 4 else 1
    heads = next((heads for heads in (8, 4, 2) if work >= heads * FULL_GRID), 1)
    return warps, max(warps * per_warp // lanes, 1), heads


def _configure(job: Job) -> tuple[KernelConfig, int]:
    signature, geometry = job.signature, job.geometry

    def index(name: str | None) -> int:
        return job.names.index(name) if name in job.names else -1

    lanes = max(1 << (geometry.pairs - 1).bit_length(), 8)
    # Pieces that pass through are `lanes` wide too, so a few pairs in a wide head must not make those narrow.
    widest = max(job.shapes.heads[spec.source][3] for spec in signature.specs)
    while 16 * lanes < widest:
        lanes *= 2
    warps, tokens, group_heads = _tiling(job, lanes)
    arrays, groups = [], 0
    for number, spec in enumerate(signature.specs):
        heads, width = job.shapes.heads[spec.source][2:]
        own = -(-heads // group_heads) if width else 0
        arrays.append(
            ArrayConfig(
                source=index(spec.source),
                target=index(spec.target),
                cache=index(spec.cache),
                norm=index(spec.norm),
                gain=2 + number if spec.scaled else -1,
                limit=FLOAT8_LIMITS.get(job.meta[spec.cache].dtype, 0.0) if spec.cache else 0.0,
                token_scaled=spec.token_scaled,
                heads=heads,
                width=width,
                start=geometry.start * spec.rotates,
                pairs=geometry.pairs * spec.rotates,
                first_group=groups,
                end_group=groups + own,
            )
        )
        groups += own
    outer = [stride // job.meta[name].itemsize for name in job.shapes.heads for stride in job.strides(name)[:3]]
    config = KernelConfig(
        arrays=tuple(array for array in arrays if array.heads * array.width),
        positions=index(signature.positions),
        which=index("which"),
        slots=index("slots"),
        q_scale=index("q_scale"),
        gathers=signature.gathers,
        step=signature.step,
        axes=max(geometry.axes, 1),
        pairs=geometry.pairs,
        ropes=geometry.ropes,
        interleaved=geometry.interleaved,
        double=job.double,
        series=SERIES[64 if job.double else 32],
        short=max(job.shapes.batch * job.shapes.seq, job.capacity) < 2**31,
        align=math.gcd(8, *outer),
        tokens=tokens,
        lanes=lanes,
        group_heads=group_heads,
        groups=groups,
    )
    return config, warps
