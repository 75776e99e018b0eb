"""The Triton kernels of decoding: one query against a cache, each key read once and turned in registers.

A program takes one split of one range, for the query heads that share a key head. The phase is linear in position, so
the angle of a tile's first key goes on the query, and the keys of every tile turn by the same angles. A second, small
kernel joins the splits.
"""

# Triton's decorator is untyped.
# mypy: disable-error-code="untyped-decorator, assignment, misc"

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

EXTRAS = tl.constexpr(4)
"""The floats that follow a split's values: their log-sum-exp, its range's sharpness and number, and one to align."""


@triton.jit(do_not_specialize=[*STRIDES, "padding_row", "lengths_row", "length", "capacity", "blocks", "splits"])
def attend(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, partial: tl.tensor, padding: tl.tensor, lengths: tl.tensor,
    stops: tl.tensor, table: tl.tensor, plans: tl.tensor, q_row: tl.int64, q_head: tl.int64, q_token: tl.int64,
    k_row: tl.int64, k_head: tl.int64, k_token: tl.int64, v_row: tl.int64, v_head: tl.int64, v_token: tl.int64,
    padding_row: tl.int64, lengths_row: tl.int64, length: tl.int64, capacity: tl.int64, blocks: tl.int32,
    splits: tl.int32, scale: tl.float32, cap: tl.float32, SPEC: tl.constexpr,
) -> None:  # fmt: skip
    """`partial` is `[rows, heads, splits, value_dim + EXTRAS]`. There are at least as many splits as ranges."""
    MEMBERS: tl.constexpr = SPEC.members
    CHANNELS: tl.constexpr = SPEC.value_lanes
    TILE: tl.constexpr = SPEC.tile
    split, key_head = tl.program_id(0) % splits, tl.program_id(0) // splits
    row, key_head = (key_head // (SPEC.heads // SPEC.group)).to(tl.int64), key_head % (SPEC.heads // SPEC.group)
    member = tl.arange(0, MEMBERS)[:, None]
    head = key_head * SPEC.group + member
    queries = q + (row * q_row + head * q_head) * SPEC.align
    query_x, query_y = load_pairs(queries, member < SPEC.group, SPEC)
    if SPEC.other_lanes > 0:
        query_others = load_others(queries, member < SPEC.group, SPEC)

    first, last = row * 0, row * 0 + length
    if SPEC.padded:
        first = tl.load(padding + row * padding_row).to(tl.int64)
    if SPEC.lengths:
        last = tl.load(lengths + row * lengths_row).to(tl.int64)
    # A length out of range cannot be reported without a stall: its row reads nothing, and becomes NaN.
    valid = (first >= 0) & (first <= capacity) & (last >= 0) & (last <= capacity)
    position = tl.where(valid, last - first - 1, -1)
    block = tl.zeros((), tl.int32)
    for base in range(0, blocks - 1, 256):
        index = base + tl.arange(0, 256)
        block += tl.sum((tl.load(stops + index, mask=index < blocks - 1, other=2**62) <= position).to(tl.int32))

    # Each range gets splits in proportion to its keys.
    RANGES: tl.constexpr = SPEC.ranges
    share = tl.cdiv(tl.maximum(position + 1, 1).to(tl.int32), (splits - RANGES + 1) * TILE) * TILE
    number, start, count, taken = split * 0, split * 0, split * 0, split * 0
    for each in tl.static_range(RANGES):
        bounds = table + (block * RANGES + each) * FIELDS
        low = tl.maximum(tl.load(bounds + START), position - tl.load(bounds + WINDOW))
        size = tl.maximum(tl.minimum(tl.load(bounds + STOP), position + 1) - low, 0).to(tl.int32)
        skipped, here = (split - taken) * share, split >= taken
        number = tl.where(here, each, number)
        start = tl.where(here, low.to(tl.int32) + skipped, start)
        count = tl.where(here, tl.minimum(size - skipped, share), count)
        taken += tl.cdiv(size, share)

    record = table + (block * RANGES + number) * FIELDS
    plan = plans + (block * RANGES + number) * (4 * SPEC.pairs + 1)
    gain, sharpness = scale * load_real(record, GAIN), load_real(record, SHARPNESS)
    keys = k + (row * k_row + key_head * k_head + (first + start) * k_token) * SPEC.align
    values = v + (row * v_row + key_head * v_head + (first + start) * v_token) * SPEC.align
    pair, channel = tl.arange(0, SPEC.pair_lanes)[None, :], tl.arange(0, CHANNELS)[None, :]
    in_tile = tl.arange(0, TILE)
    turns = tl.load(plan + pair, mask=pair < SPEC.pairs, other=0)
    query_turns = tl.load(plan + SPEC.pairs + pair, mask=pair < SPEC.pairs, other=0)
    phase = (tl.load(record + KEY_ORIGIN) - start) * turns + (position - tl.load(record + QUERY_ORIGIN)) * query_turns
    cos, sin = from_phase(in_tile[:, None].to(tl.int64) * turns, plan + 4 * SPEC.pairs, SPEC)
    top, total = tl.full((MEMBERS,), HIDDEN, tl.float32), tl.zeros((MEMBERS,), tl.float32)
    sums = tl.zeros((MEMBERS, CHANNELS), tl.float32)
    for offset in range(0, count, TILE):
        live, token = offset + in_tile < count, (offset + in_tile)[:, None]
        rows = keys + token * k_token * SPEC.align
        x, y = load_pairs(rows, live[:, None], SPEC)
        base_cos, base_sin = from_phase(phase - offset * turns, plan + 4 * SPEC.pairs, SPEC)
        logits = tl.zeros((MEMBERS, TILE), tl.float32)
        logits = dot(query_x * base_cos - query_y * base_sin, tl.trans(x * cos - y * sin), logits, k)
        logits = dot(query_y * base_cos + query_x * base_sin, tl.trans(y * cos + x * sin), logits, k)
        if SPEC.other_lanes > 0:
            logits = dot(query_others, tl.trans(load_others(rows, live[:, None], SPEC)), logits, k)
        logits *= gain
        if SPEC.capped:
            logits = capped(logits, cap)
        logits = tl.where(live[None, :], logits * sharpness, HIDDEN)
        new = tl.maximum(top, tl.max(logits, axis=1))
        weights, kept = tl.exp(logits - new[:, None]), tl.exp(top - new)
        at = values + token * v_token * SPEC.align + channel
        tile = tl.load(at, mask=live[:, None] & (channel < SPEC.value_dim), other=0.0)
        sums = dot(weights, tile, sums * kept[:, None], v)
        top, total = new, total * kept + tl.sum(weights, axis=1)

    total = tl.where(total == 0, 1.0, total)[:, None]
    result = partial + ((row * SPEC.heads + head) * splits + split) * (SPEC.value_dim + EXTRAS)
    sums = tl.where(valid, sums / total, float("nan"))
    tl.store(result + channel, sums, mask=(member < SPEC.group) & (channel < SPEC.value_dim))
    lse = top[:, None] + tl.log(total) + sharpness * load_real(record, BIAS)
    tl.store(result + SPEC.value_dim, lse, mask=member < SPEC.group)
    tl.store(result + SPEC.value_dim + 1, sharpness, mask=member < SPEC.group)
    tl.store(result + SPEC.value_dim + 2, number.to(tl.float32), mask=member < SPEC.group)


@triton.jit(do_not_specialize=["splits"])
def merge(partial: tl.tensor, sinks: tl.tensor, out: tl.tensor, splits: tl.int32, SPEC: tl.constexpr) -> None:
    """Join the splits of one head. `out` is contiguous."""
    RANGES: tl.constexpr = SPEC.ranges
    head = tl.program_id(0).to(tl.int64)
    split, channel = tl.arange(0, SPEC.split_lanes), tl.arange(0, SPEC.value_lanes)
    results, live = partial + (head * splits + split) * (SPEC.value_dim + EXTRAS), split < splits
    inside = live[:, None] & (channel < SPEC.value_dim)[None, :]
    values = tl.load(results[:, None] + channel[None, :], mask=inside, other=0.0)
    lses = tl.load(results + SPEC.value_dim, mask=live, other=HIDDEN)
    sharpness = tl.load(results + SPEC.value_dim + 1, mask=live, other=1.0)
    number = tl.load(results + SPEC.value_dim + 2, mask=live, other=-1.0)
    whole = tl.zeros_like(lses)  # the log-sum-exp of each split's range
    for each in tl.static_range(RANGES):
        own = tl.where(number == each, lses, HIDDEN)
        whole = tl.where(number == each, tl.max(own) + tl.log(tl.sum(tl.exp(own - tl.max(own)))), whole)
    logits = (lses - whole) + whole / sharpness
    top = tl.max(logits)
    weights = tl.exp(logits - top)
    total = tl.sum(weights)
    if SPEC.sinks:
        total += tl.exp(tl.load(sinks + head % SPEC.heads) - top)
    sums = tl.sum(values * weights[:, None], axis=0)
    tl.store(out + head * SPEC.value_dim + channel, sums / total, mask=channel < SPEC.value_dim)
