"""The Triton kernel of a prompt: flash attention that turns each tile of keys in registers.

PyTorch's flash attention would take several calls, and a turned copy of the keys, for each block of queries. On a GPU
those launches cost more than the work does.
"""

# Triton's decorator is untyped.
# mypy: disable-error-code="untyped-decorator, assignment, misc"

import math

import triton
import triton.language as tl

from ropewalk.engines.gpu.heads import (
    BIAS,
    FIELDS,
    GAIN,
    HIDDEN,
    KEY_ORIGIN,
    QUERY_ORIGIN,
    SHARPNESS,
    START,
    STOP,
    STRIDES,
    WINDOW,
    capped,
    dot,
    load_others,
    load_pairs,
    load_real,
)
from ropewalk.engines.gpu.kernel import from_phase

_LOG2_E = tl.constexpr(1 / math.log(2))


@triton.jit
def _attend_keys(
    state: tl.tuple, queries: tl.tuple, arrays: tl.tuple, numbers: tl.tuple, record: tl.tensor, plan: tl.tensor,
    start: tl.tensor, stop: tl.tensor, MASKED: tl.constexpr, SPEC: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Carry the online softmax, in base 2, over the keys from `start` to `stop`: whole tiles, unless `MASKED`."""
    MEMBERS: tl.constexpr = SPEC.members
    TILE: tl.constexpr = SPEC.tile
    top, total, sums = state
    query_x, query_y, query_others, own = queries
    keys, k_token, values, v_token = arrays
    gain, cap, sharpness, window = numbers
    pair, channel = tl.arange(0, SPEC.pair_lanes)[None, :], tl.arange(0, SPEC.value_lanes)[None, :]
    in_tile = tl.arange(0, TILE)
    turns = tl.load(plan + pair, mask=pair < SPEC.pairs, other=0)
    first = start - tl.load(record + KEY_ORIGIN) + in_tile[:, None]
    cos, sin = from_phase(first * turns, plan + 4 * SPEC.pairs, SPEC)
    # From tile to tile the angles move on by one product. Its rounding stays far below that of 16-bit keys.
    step_cos, step_sin = from_phase(TILE * turns, plan + 4 * SPEC.pairs, SPEC)
    amplitude = load_real(plan, 4 * SPEC.pairs)
    step_cos, step_sin = step_cos / amplitude, step_sin / amplitude
    for offset in range(start, stop, TILE):
        token = offset + in_tile
        live = token[:, None] < stop if MASKED else tl.full((TILE, 1), 1, tl.int1)
        rows = keys + token[:, None] * k_token * SPEC.align
        x, y = load_pairs(rows, live, SPEC)
        logits = dot(query_x, tl.trans(x * cos - y * sin), tl.zeros((MEMBERS, TILE), tl.float32), keys)
        logits = dot(query_y, tl.trans(y * cos + x * sin), logits, keys)
        if SPEC.other_lanes > 0:
            logits = dot(query_others, tl.trans(load_others(rows, live, SPEC)), logits, keys)
        cos, sin = cos * step_cos - sin * step_sin, sin * step_cos + cos * step_sin
        factor = sharpness * _LOG2_E
        if SPEC.capped:
            logits = capped(logits * gain, cap)
        else:
            factor *= gain
        if MASKED:
            behind = own[:, None] - token[None, :]
            logits = tl.where((behind >= 0) & (behind <= window) & (token[None, :] < stop), logits, -float("inf"))
        new = tl.maximum(top, tl.max(logits, axis=1) * factor)
        weights, kept = tl.exp2(logits * factor - new[:, None]), tl.exp2(top - new)
        at = values + token[:, None] * v_token * SPEC.align + channel
        sums = dot(weights, tl.load(at, mask=live & (channel < SPEC.value_dim), other=0.0), sums * kept[:, None], keys)
        top, total = new, total * kept + tl.sum(weights, axis=1)
    return top, total, sums


@triton.jit(do_not_specialize=[*STRIDES, "out_row", "out_head", "out_token", "rows", "skipped"])
def attend(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, sinks: tl.tensor, tiles: tl.tensor, table: tl.tensor,
    plans: tl.tensor, q_row: tl.int64, q_head: tl.int64, q_token: tl.int64, k_row: tl.int64, k_head: tl.int64,
    k_token: tl.int64, v_row: tl.int64, v_head: tl.int64, v_token: tl.int64, out_row: tl.int64, out_head: tl.int64,
    out_token: tl.int64, rows: tl.int32, skipped: tl.int32, scale: tl.float32, cap: tl.float32, SPEC: tl.constexpr,
) -> None:  # fmt: skip
    """`tiles` is `[n, 3]`: the positions where some queries start and stop, and their block. q starts at `skipped`.

    Only a block's first range may be sharpened or biased, so that one running sum serves them all.
    """
    MEMBERS: tl.constexpr = SPEC.members
    CHANNELS: tl.constexpr = SPEC.value_lanes
    head, row = tl.program_id(0) % SPEC.heads, tl.program_id(0) // SPEC.heads % rows
    tile = tiles + tl.program_id(0) // (SPEC.heads * rows) * 3
    first, last, block = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    own = first + tl.arange(0, MEMBERS)
    live, place = own[:, None] < last, own[:, None] - skipped
    queries = q + (row * q_row + head * q_head + place * q_token) * SPEC.align
    keys = k + (row * k_row + head // SPEC.group * k_head) * SPEC.align
    values = v + (row * v_row + head // SPEC.group * v_head) * SPEC.align
    pair, channel = tl.arange(0, SPEC.pair_lanes)[None, :], tl.arange(0, CHANNELS)[None, :]
    query_others = load_others(queries, live, SPEC) if SPEC.other_lanes > 0 else own
    top, total = tl.full((MEMBERS,), HIDDEN, tl.float32), tl.zeros((MEMBERS,), tl.float32)
    sums = tl.zeros((MEMBERS, CHANNELS), tl.float32)

    for number in range(SPEC.ranges):
        record = table + (block * SPEC.ranges + number) * FIELDS
        plan = plans + (block * SPEC.ranges + number) * (4 * SPEC.pairs + 1)
        window = tl.minimum(tl.load(record + WINDOW), last).to(tl.int32)
        low = tl.maximum(tl.load(record + START), first - window).to(tl.int32)
        high = tl.minimum(tl.load(record + STOP), last).to(tl.int32)
        if low < high:
            turns = tl.load(plan + SPEC.pairs + pair, mask=pair < SPEC.pairs, other=0)
            cos, sin = from_phase((own[:, None] - tl.load(record + QUERY_ORIGIN)) * turns, plan + 4 * SPEC.pairs, SPEC)
            x, y = load_pairs(queries, live, SPEC)
            turned = (x * cos - y * sin).to(q.dtype.element_ty), (y * cos + x * sin).to(q.dtype.element_ty)
            asking, arrays = (turned[0], turned[1], query_others, own), (keys, k_token, values, v_token)
            sharpness = load_real(record, SHARPNESS)
            numbers = scale * load_real(record, GAIN), cap, sharpness, window
            # The tiles that every query sees whole need no mask.
            shared = tl.where(low >= last - window, tl.maximum(tl.minimum(high, first + 1) - low, 0), 0)
            edge = low + shared // SPEC.tile * SPEC.tile
            state = _attend_keys((top, total, sums), asking, arrays, numbers, record, plan, low, edge, False, SPEC)
            top, total, sums = _attend_keys(state, asking, arrays, numbers, record, plan, edge, high, True, SPEC)
            mass = tl.log2(tl.maximum(total, 1.0))
            top = top / sharpness + mass * (1 / sharpness - 1) + load_real(record, BIAS) * _LOG2_E

    if SPEC.sinks:
        total += tl.exp2(tl.load(sinks + head) * _LOG2_E - top)
    at = out + (row * out_row + head * out_head + place * out_token) * SPEC.align + channel
    tl.store(at, sums / total[:, None], mask=live & (channel < SPEC.value_dim))
