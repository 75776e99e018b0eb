"""The Triton kernels of decoding: one query against a cache, each key read once and turned in registers.

A program takes one split of every range, for the query heads that share a key head. The phase is linear in position,
so the angle of a tile's first key goes on the query, and the keys of every tile turn by the same angles. A second,
small kernel joins the splits.
"""

# Triton's decorator is untyped.
# mypy: disable-error-code="untyped-decorator, assignment, misc"

from dataclasses import dataclass

import triton
import triton.language as tl

from ropewalk.engines import decoding
from ropewalk.engines.gpu.kernel import from_phase

_HIDDEN = tl.constexpr(decoding.HIDDEN)
_FIELDS = tl.constexpr(decoding.RANGE.itemsize // 8)
_START, _STOP, _WINDOW, _KEY_ORIGIN, _QUERY_ORIGIN, _GAIN, _SHARPNESS, _BIAS = map(tl.constexpr, range(_FIELDS.value))


@dataclass(frozen=True)
class Spec:
    """All that decoding is compiled for. Each count of `lanes` is a size rounded up to a power of two, from 16."""

    heads: int
    group: int
    group_lanes: int
    start: int
    pairs: int
    pair_lanes: int
    interleaved: bool
    head_dim: int
    other_lanes: int
    """For the channels that do not rotate; 0 if there are none."""
    value_dim: int
    value_lanes: int
    ranges: int
    capped: bool
    sinks: bool
    padded: bool
    lengths: bool
    """Whether lengths are an array, and not just the number `length`."""
    align: int
    """Strides are passed in units of this, which tells the compiler they are aligned."""
    tile: int
    split_lanes: int
    series: tuple[tuple[float, ...], ...]
    double: bool = False


@triton.jit
def _real(record: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    """A float of a range. As with amplitudes, its float32 bits are uploaded."""
    return tl.load(record + FIELD).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _pairs(rows: tl.tensor, live: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The two members of each pair in the heads at `rows`, `[n, 1]`, as float32."""
    if SPEC.interleaved:
        channel = tl.arange(0, 2 * SPEC.pair_lanes)[None, :]
        both = tl.load(rows + SPEC.start + channel, mask=live & (channel < 2 * SPEC.pairs), other=0.0)
        x, y = tl.split(tl.reshape(both, (both.shape[0], SPEC.pair_lanes, 2)))
    else:
        pair = tl.arange(0, SPEC.pair_lanes)[None, :]
        x = tl.load(rows + SPEC.start + pair, mask=live & (pair < SPEC.pairs), other=0.0)
        y = tl.load(rows + (SPEC.start + SPEC.pairs) + pair, mask=live & (pair < SPEC.pairs), other=0.0)
    return x.to(tl.float32), y.to(tl.float32)


@triton.jit
def _others(rows: tl.tensor, live: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The channels that do not rotate."""
    lane = tl.arange(0, SPEC.other_lanes)[None, :]
    if SPEC.start == 0:
        channel = lane + 2 * SPEC.pairs
    elif SPEC.start + 2 * SPEC.pairs == SPEC.head_dim:
        channel = lane
    else:
        channel = tl.where(lane < SPEC.start, lane, lane + 2 * SPEC.pairs)
    return tl.load(rows + channel, mask=live & (lane < SPEC.head_dim - 2 * SPEC.pairs), other=0.0)


@triton.jit
def _dot(first: tl.tensor, second: tl.tensor, total: tl.tensor, like: tl.tensor) -> tl.tensor:
    """`total + first @ second` on the matrix units, in the dtype that `like` points to."""
    DTYPE: tl.constexpr = like.dtype.element_ty
    return tl.dot(first.to(DTYPE), second.to(DTYPE), total, input_precision="ieee")


# A launch is compiled once for its `Spec`, so it must not depend on these numbers as well.
_NUMBERS = [*(f"{x}_{axis}" for x in "qkv" for axis in ("row", "head")), "k_token", "v_token", "padding_row"]


@triton.jit(do_not_specialize=[*_NUMBERS, "lengths_row", "length", "capacity", "blocks", "splits"])
def attend(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, partial: tl.tensor, padding: tl.tensor, lengths: tl.tensor,
    stops: tl.tensor, table: tl.tensor, plans: tl.tensor, q_row: tl.int64, q_head: tl.int64, k_row: tl.int64,
    k_head: tl.int64, k_token: tl.int64, v_row: tl.int64, v_head: tl.int64, v_token: tl.int64, padding_row: tl.int64,
    lengths_row: tl.int64, length: tl.int64, capacity: tl.int64, blocks: tl.int32, splits: tl.int32,
    scale: tl.float32, cap: tl.float32, SPEC: tl.constexpr,
) -> None:  # fmt: skip
    """`partial` is `[rows, heads, ranges, splits, value_dim + 2]`: values, their log-sum-exp, and the sharpness."""
    split, key_head = tl.program_id(0) % splits, (tl.program_id(0) // splits).to(tl.int64)
    row, key_head = key_head // (SPEC.heads // SPEC.group), key_head % (SPEC.heads // SPEC.group)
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

    member = tl.arange(0, SPEC.group_lanes)[:, None]
    head = key_head * SPEC.group + member
    queries = q + (row * q_row + head * q_head) * SPEC.align
    keys = k + (row * k_row + key_head * k_head + first * k_token) * SPEC.align
    values = v + (row * v_row + key_head * v_head + first * v_token) * SPEC.align
    query_x, query_y = _pairs(queries, member < SPEC.group, SPEC)
    if SPEC.other_lanes > 0:
        query_others = _others(queries, member < SPEC.group, SPEC)
    pair, channel = tl.arange(0, SPEC.pair_lanes)[None, :], tl.arange(0, SPEC.value_lanes)[None, :]
    in_tile = tl.arange(0, SPEC.tile)

    for number in range(SPEC.ranges):
        record = table + (block * SPEC.ranges + number) * _FIELDS
        plan = plans + (block * SPEC.ranges + number) * (4 * SPEC.pairs + 1)
        low = tl.maximum(tl.load(record + _START), position - tl.load(record + _WINDOW))
        high = tl.minimum(tl.load(record + _STOP), position + 1)
        share = tl.cdiv(tl.maximum(high - low, 0), splits * SPEC.tile) * SPEC.tile
        start = low + split * share
        count = tl.minimum(high - start, share).to(tl.int32)
        gain, sharpness = scale * _real(record, _GAIN), _real(record, _SHARPNESS)
        top = tl.full((SPEC.group_lanes,), _HIDDEN, tl.float32)
        total = tl.zeros((SPEC.group_lanes,), tl.float32)
        sums = tl.zeros((SPEC.group_lanes, SPEC.value_lanes), tl.float32)
        if count > 0:
            turns = tl.load(plan + pair, mask=pair < SPEC.pairs, other=0)
            query_turns = tl.load(plan + SPEC.pairs + pair, mask=pair < SPEC.pairs, other=0)
            phase = (tl.load(record + _KEY_ORIGIN) - start) * turns
            phase += (position - tl.load(record + _QUERY_ORIGIN)) * query_turns
            cos, sin = from_phase(in_tile[:, None].to(tl.int64) * turns, plan + 4 * SPEC.pairs, SPEC)
            for offset in range(0, count, SPEC.tile):
                live = offset + in_tile < count
                token = (start + offset + in_tile)[:, None]
                rows = keys + token * k_token * SPEC.align
                x, y = _pairs(rows, live[:, None], SPEC)
                base_cos, base_sin = from_phase(phase - offset * turns, plan + 4 * SPEC.pairs, SPEC)
                logits = tl.zeros((SPEC.group_lanes, SPEC.tile), tl.float32)
                logits = _dot(query_x * base_cos - query_y * base_sin, tl.trans(x * cos - y * sin), logits, k)
                logits = _dot(query_y * base_cos + query_x * base_sin, tl.trans(y * cos + x * sin), logits, k)
                if SPEC.other_lanes > 0:
                    logits = _dot(query_others, tl.trans(_others(rows, live[:, None], SPEC)), logits, k)
                logits *= gain
                if SPEC.capped:
                    logits = cap * (2 * tl.sigmoid(2 * logits / cap) - 1)
                logits = tl.where(live[None, :], logits * sharpness, _HIDDEN)
                new = tl.maximum(top, tl.max(logits, axis=1))
                weights, kept = tl.exp(logits - new[:, None]), tl.exp(top - new)
                at = values + token * v_token * SPEC.align + channel
                tile = tl.load(at, mask=live[:, None] & (channel < SPEC.value_dim), other=0.0)
                sums = _dot(weights, tile, sums * kept[:, None], v)
                top, total = new, total * kept + tl.sum(weights, axis=1)
        total = tl.where(total == 0, 1.0, total)[:, None]
        result = partial + (((row * SPEC.heads + head) * SPEC.ranges + number) * splits + split) * (SPEC.value_dim + 2)
        sums = tl.where(valid, sums / total, float("nan"))
        tl.store(result + channel, sums, mask=(member < SPEC.group) & (channel < SPEC.value_dim))
        tl.store(
            result + SPEC.value_dim,
            top[:, None] + tl.log(total) + sharpness * _real(record, _BIAS),
            mask=member < SPEC.group,
        )
        tl.store(result + SPEC.value_dim + 1, sharpness, mask=member < SPEC.group)


@triton.jit(do_not_specialize=["splits"])
def merge(partial: tl.tensor, sinks: tl.tensor, out: tl.tensor, splits: tl.int32, SPEC: tl.constexpr) -> None:
    """Join one head's splits within each range, then its ranges. `out` is contiguous."""
    head = tl.program_id(0).to(tl.int64)
    split, channel = tl.arange(0, SPEC.split_lanes), tl.arange(0, SPEC.value_lanes)
    top, total = tl.full((), _HIDDEN, tl.float32), tl.zeros((), tl.float32)
    if SPEC.sinks:
        top, total = tl.load(sinks + head % SPEC.heads), total + 1
    sums = tl.zeros((SPEC.value_lanes,), tl.float32)
    for number in tl.static_range(SPEC.ranges):
        first = partial + (head * SPEC.ranges + number) * splits * (SPEC.value_dim + 2)
        results = first + split * (SPEC.value_dim + 2)
        lses = tl.load(results + SPEC.value_dim, mask=split < splits, other=-float("inf"))
        inside = (split < splits)[:, None] & (channel < SPEC.value_dim)[None, :]
        values = tl.load(results[:, None] + channel[None, :], mask=inside, other=0.0)
        weights = tl.exp(lses - tl.max(lses))
        mass = tl.sum(weights)
        lse = (tl.max(lses) + tl.log(mass)) / tl.load(first + SPEC.value_dim + 1)
        new = tl.maximum(top, lse)
        kept, share = tl.exp(top - new), tl.exp(lse - new)
        sums = sums * kept + tl.sum(values * weights[:, None], axis=0) * (share / mass)
        top, total = new, total * kept + share
    tl.store(out + head * SPEC.value_dim + channel, sums / total, mask=channel < SPEC.value_dim)
