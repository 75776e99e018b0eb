"""A job prepared for the CPU kernels, so that each call is one `struct.pack` and one native call."""

import ctypes
import math
import struct
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ropewalk.engines.cpu import threads
from ropewalk.engines.cpu.records import CALL, JOB, NUMBER_KINDS, PASS, RowVariant, offset_of
from ropewalk.engines.job import Job, Launch
from ropewalk.engines.plan import Plan
from ropewalk.engines.signature import ArraySpec, Scalars
from ropewalk.engines.values import check_finite, check_slots, check_which

TABLE_BYTES = 16384
"""The cos and sin of a tile of tokens, which must stay in the first-level cache beside the data."""

OPENMP_BYTES = 96 << 10
POOL_BYTES = 1 << 20
"""The input bytes for each thread that make it worth using: OpenMP's are spinning, while the pool's must be woken."""

STREAMING_BYTES = 24 << 20
"""From here on the input and output together exceed a typical last-level cache."""

NEW_STREAMING_BYTES = 16 << 20
MAPPED_BYTES = 32 << 20
"""A new output between these sizes is streamed too, as `malloc` reuses freed blocks that have left the CPU's cache. A
larger one gets fresh pages, which are in that cache because the system has just zeroed them."""

PREFETCH_BYTES = 4 << 20
PREFETCH_HEADS = 12
"""An input of this size does not fit in a core's own caches, so it is prefetched this many heads ahead."""

_FIRST_POINTER = CALL.itemsize // 8
_FAILED = offset_of(CALL, "failed")


def prepare(job: Job, openmp: bool) -> Launch:
    """The launch of a job. With `openmp` it may use PyTorch's threads."""
    signature, tokens = job.signature, job.shapes.batch * job.shapes.seq
    size = _input_bytes(job)
    if not size:
        return lambda *_: None
    from ropewalk.engines.cpu import compiler  # imports Numba

    records = _describe(job, streaming=False)
    address = records.buffer_info()[0]
    gain_count = len(signature.specs) if any(spec.scaled for spec in signature.specs) else 0
    pack = struct.Struct(f"16x4q2d{len(job.names)}Q{gain_count}d").pack
    written, verified, check_values = bool(signature.written), job.verified, _value_check(job)
    least = NEW_STREAMING_BYTES if signature.allocated else STREAMING_BYTES
    streamed = _Streamed(job) if size >= least else None
    small, drive_address = size < 2 * OPENMP_BYTES, compiler.driver()
    # A small job keeps the GIL. Without declared arguments, ctypes passes bytes as a pointer at the least cost.
    drive = (ctypes.PYFUNCTYPE if small else ctypes.CFUNCTYPE)(None)(drive_address)

    def launch(plan: Plan, arrays: Sequence[Any], pointers: tuple[int, ...], scalars: Scalars) -> None:
        if written and pointers not in verified:
            job.check_overlap(pointers)
        if check_values:
            check_values(arrays)
        offset, eps, norm_offset, gains = scalars
        # The kernels write their work counter and error flag into this bytes object, which nothing else can see.
        if small:
            call = pack(*(1, address, plan.address, offset, eps, norm_offset) + pointers + gains)  # noqa: RUF005
            drive(call)
        else:
            team, limit = openmp and threads.openmp_entry(), threads.max_threads()
            parts = min(limit, size // (OPENMP_BYTES if team else POOL_BYTES), tokens) or 1
            chosen = (streamed and streamed.records_for(pointers)) or records
            call = pack(parts, chosen.buffer_info()[0], plan.address, offset, eps, norm_offset, *pointers, *gains)
            if team and parts > 1:
                # A team of another size than PyTorch's would make OpenMP stop and start threads.
                team(drive_address, call, limit, 0)
            else:
                threads.run_parallel(drive, call, parts, (arrays, plan, chosen))
        if call[_FAILED]:
            check_which(arrays[job.names.index("which")], job.geometry.ropes)

    return launch


def _input_bytes(job: Job) -> int:
    sources = [spec.source for spec in job.signature.specs]
    per_token = sum(math.prod(job.shapes.heads[name][2:]) * job.meta[name].itemsize for name in sources)
    return job.shapes.batch * job.shapes.seq * per_token


def _has_float_positions(job: Job) -> bool:
    return job.signature.positions is not None and "float" in job.meta[job.signature.positions].dtype


def _value_check(job: Job) -> Callable[[Sequence[Any]], None] | None:
    """What must be checked in the arrays' values on every call, if anything."""
    slots = job.names.index("slots") if "slots" in job.names else None
    positions = job.names.index(job.signature.positions) if _has_float_positions(job) else None

    def check(arrays: Sequence[Any]) -> None:
        if slots is not None:
            check_slots(arrays[slots], job.capacity)
        if positions is not None:
            check_finite(job.names[positions], arrays[positions])

    return None if slots is positions is None else check


class _Streamed:
    """A large job whose stores bypass the CPU's caches, which saves reading the output before it is overwritten.

    That needs aligned targets. It does not pay for the input itself or for new pages, which are in cache already.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self.records: array[int] | None = None
        geometry, specs = job.geometry, job.signature.specs
        targets = [(spec.source, name) for spec in specs for name in (spec.target, spec.cache) if name is not None]
        self.pairs = [(job.names.index(source), job.names.index(target)) for source, target in targets]
        self.possible = all(
            job.meta[str(spec.target)].nbytes < MAPPED_BYTES for spec in job.signature.allocated
        ) and all(
            size % 64 == 0
            for _, name in targets
            for *outer, channel in [job.strides(name)]
            for size in (*outer, *(channel * n for n in (geometry.start, geometry.pairs, job.shapes.heads[name][3])))
        )

    def records_for(self, pointers: tuple[int, ...]) -> "array[int] | None":
        if not self.possible or any(pointers[out] % 64 or pointers[out] == pointers[x] for x, out in self.pairs):
            return None
        records = self.records = self.records or _describe(self.job, streaming=True)
        return records


def _describe(job: Job, streaming: bool) -> "array[int]":
    """The JOB record and those that follow it."""
    signature, shapes, geometry = job.signature, job.shapes, job.geometry
    # The cache goes first: the other target may be the source itself.
    passes = [
        _describe_pass(job, index, spec, target, streaming)
        for index, spec in enumerate(signature.specs)
        for target in dict.fromkeys((spec.cache, spec.target))
        if target is not None
    ]
    table_row = 2 * geometry.pairs * (8 if job.double else 4)
    words = _fields(
        JOB, batch=shapes.batch, seq=shapes.seq, step=signature.step, axes=max(geometry.axes, 1), pairs=geometry.pairs,
        ropes=geometry.ropes, float_positions=_has_float_positions(job), tile=max(TABLE_BYTES // table_row, 1),
        table_row=table_row, capacity=job.capacity, passes=len(passes),
    )  # fmt: skip
    for name in (signature.positions, "which", "slots", "q_scale"):
        if name in job.names:
            words += [_word(job, name), NUMBER_KINDS.index(job.meta[name].dtype), *job.strides(name)]
        else:
            words += [0, -1, 0, 0, 0]
    return array("q", sum(passes, words))


def _fields(record: np.dtype[np.void], **values: int) -> list[int]:
    return [values[name] for name in record.names or ()]


def _word(job: Job, name: str | None) -> int:
    return 0 if name is None else _FIRST_POINTER + job.names.index(name)


def _describe_pass(job: Job, index: int, spec: ArraySpec, target: str, streaming: bool) -> list[int]:
    from ropewalk.engines.cpu import compiler

    geometry, meta = job.geometry, job.meta
    heads, width = job.shapes.heads[spec.source][2:]
    source_strides, target_strides = job.strides(spec.source), job.strides(target)
    to_cache = target == spec.cache
    has_gain = spec.scaled and (to_cache or spec.cache is None)
    pairing = ("interleaved" if geometry.interleaved else "half") if spec.rotates else None
    dtype = meta[spec.source].dtype
    names = [name for name in (spec.source, target, spec.norm) if name is not None]
    strided = any(meta[name].strides[-1] != meta[name].itemsize for name in names)
    norm = None if spec.norm is None else meta[spec.norm]
    variant = RowVariant(
        dtype, meta[target].dtype, norm and norm.dtype, pairing, has_gain or spec.token_scaled, strided, streaming
    )
    # Follow memory: where a head's tokens lie together, as in "bhsd", the inner loop runs over tokens.
    by_head = heads == 1 or 0 < abs(target_strides[1]) < abs(target_strides[2])
    axes = ("batch", "seq", "head", "channel")
    return _fields(
        PASS,
        fill=compiler.fill_kernel(dtype, pairing, _has_float_positions(job)) if pairing else 0,
        rows=compiler.rows_kernel(variant),
        heads=heads,
        width=width,
        start=geometry.start * spec.rotates,
        pairs=geometry.pairs * spec.rotates,
        by_head=by_head and not to_cache and not spec.token_scaled,
        gain=_FIRST_POINTER + len(job.names) + index if has_gain else 0,
        token_scaled=spec.token_scaled,
        page_size=max(job.shapes.heads[target][1], 1) if to_cache else 0,
        gathers=job.signature.gathers,
        norm=_word(job, spec.norm),
        ahead=PREFETCH_HEADS if _input_bytes(job) >= PREFETCH_BYTES else 0,
        norm_channel=norm.strides[0] if norm else 0,
        source=_word(job, spec.source),
        target=_word(job, target),
        **{f"source_{axis}": stride for axis, stride in zip(axes, source_strides, strict=True)},
        **{f"target_{axis}": stride for axis, stride in zip(axes, target_strides, strict=True)},
    )
