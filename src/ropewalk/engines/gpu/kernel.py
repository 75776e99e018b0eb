"""The Triton kernel: every array of a call in one launch.

A program takes a tile of tokens and a group of heads of one array. Each thread computes the cos and sin of its own
pairs once, then keeps them in registers while it steps through the heads.
"""

# Triton's tuples grow by concatenation as a loop is unrolled, and its decorator is untyped.
# ruff: noqa: RUF005
# mypy: disable-error-code="untyped-decorator, assignment, misc"

import math
from dataclasses import dataclass

import triton
import triton.language as tl

_TURN = tl.constexpr(2 * math.pi)


@dataclass(frozen=True)
class ArrayConfig:
    """An `ArraySpec` as constants. Arrays are indices into the kernel's `arrays`, and -1 if absent."""

    source: int
    target: int
    cache: int
    norm: int
    gain: int
    """An index into the kernel's `reals`, or -1."""
    limit: float
    """Where the cache saturates, or 0."""
    token_scaled: bool
    heads: int
    width: int
    start: int
    pairs: int
    first_group: int
    end_group: int


@dataclass(frozen=True)
class KernelConfig:
    """All that a launch is compiled for."""

    arrays: tuple[ArrayConfig, ...]
    positions: int
    which: int
    slots: int
    q_scale: int
    gathers: bool
    step: int
    axes: int
    pairs: int
    ropes: int
    interleaved: bool
    double: bool
    series: tuple[tuple[float, ...], ...]
    short: bool
    """Whether token and slot numbers fit in 32 bits, where dividing is several times cheaper."""
    align: int
    """Strides other than the channels' are passed in units of this, which tells the compiler they are aligned."""
    tokens: int
    lanes: int
    """The pairs, rounded up to a power of two."""
    group_heads: int
    groups: int


@triton.jit
def _real(reals: tl.tuple, index: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    """Triton passes floats as float32, so a float64 arrives as three that add up to it."""
    if SPEC.double:
        value = tl.full((), 0, tl.float64)
        for part in tl.static_range(3):
            value += tl.full((), reals[3 * index + part], tl.float32).to(tl.float64)
    else:
        value = reals[index]
    return value


@triton.jit
def _divide(index: tl.tensor, size: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    WORD: tl.constexpr = tl.uint32 if SPEC.short else tl.uint64
    quotient = index.to(WORD) // size.to(WORD)
    return quotient.to(tl.int64), (index.to(WORD) - quotient * size.to(WORD)).to(tl.int64)


@triton.jit
def _per_token(
    arrays: tl.tuple, strides: tl.tuple, ARRAY: tl.constexpr, axis: tl.constexpr, row: tl.tensor, s: tl.tensor,
    live: tl.tensor,
) -> tl.tensor:  # fmt: skip
    at = tl.full((), axis, tl.int64) * strides[ARRAY][0] + row * strides[ARRAY][1] + s * strides[ARRAY][2]
    return tl.load(arrays[ARRAY] + at, mask=live, other=0)


@triton.jit
def _series(square: tl.tensor, KIND: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    total = square * SPEC.series[KIND][0] + SPEC.series[KIND][1]
    TERMS: tl.constexpr = len(SPEC.series[KIND])
    for index in tl.static_range(2, TERMS):
        total = square * total + SPEC.series[KIND][index]
    return total


@triton.jit
def _cos_sin(
    arrays: tl.tuple, strides: tl.tuple, plan: tl.tensor, offset: tl.tensor, row: tl.tensor, s: tl.tensor,
    live: tl.tensor, SPEC: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`amplitude * cos` and `amplitude * sin`, each `[tokens, lanes]`. Per-token values are `[tokens, 1]`."""
    AXES: tl.constexpr = SPEC.axes
    SECTION: tl.constexpr = AXES * SPEC.pairs
    pair = tl.arange(0, SPEC.lanes)[None, :]
    for axis in tl.static_range(AXES):
        if SPEC.positions >= 0:
            position = _per_token(arrays, strides, SPEC.positions, axis, row, s, live)
        else:
            position = s * 0 + offset
        speeds = plan + axis * SPEC.pairs + pair
        if position.dtype.is_floating():
            rates = tl.load(speeds + SECTION, mask=pair < SPEC.pairs).to(tl.float64, bitcast=True)
            term = (position.to(tl.float64) + (s * SPEC.step).to(tl.float64)) * rates
        else:
            term = (position.to(tl.int64) + s * SPEC.step) * tl.load(speeds, mask=pair < SPEC.pairs)
        if axis == 0:
            phase = term
        else:
            phase += term
    return from_phase(phase, plan + 2 * SECTION, SPEC)


@triton.jit
def from_phase(phase: tl.tensor, amplitude_at: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """`amplitude * cos` and `amplitude * sin` of turns, in fixed point or float. `SPEC` has `double` and `series`."""
    BITS: tl.constexpr = 64 if SPEC.double else 32
    REAL: tl.constexpr = tl.float64 if SPEC.double else tl.float32
    WORD: tl.constexpr = tl.int64 if SPEC.double else tl.int32
    if phase.dtype.is_floating():
        fourths = (phase - tl.floor(phase)) * 4
        nearest = tl.floor(fourths + 0.5)
        quarters = nearest.to(tl.int32)
        angle = ((fourths - nearest) * (_TURN / 4)).to(REAL)
    else:
        top = (phase >> (64 - BITS)).to(WORD)
        quarters = (top + (1 << (BITS - 3))) >> (BITS - 2)
        angle = (top - (quarters << (BITS - 2))).to(REAL) * (_TURN / 2**BITS)
    cos = _series(angle * angle, 0, SPEC)
    sin = _series(angle * angle, 1, SPEC) * angle
    amplitude = tl.load(amplitude_at).to(WORD).to(REAL, bitcast=True)
    signed = tl.where((quarters & 2) == 0, amplitude, -amplitude)
    even = (quarters & 1) == 0
    return tl.where(even, cos, -sin) * signed, tl.where(even, sin, cos) * signed


@triton.jit
def _rows(
    arrays: tl.tuple, strides: tl.tuple, ARRAY: tl.constexpr, row: tl.tensor, s: tl.tensor, SPEC: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Pointers to the first head of each token."""
    return arrays[ARRAY] + (row * strides[ARRAY][0] + s * strides[ARRAY][1]) * SPEC.align


@triton.jit
def _at(
    rows: tl.tensor, strides: tl.tuple, ARRAY: tl.constexpr, head: tl.tensor, channel: tl.tensor, SPEC: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    return rows + (head * strides[ARRAY][2] * SPEC.align + channel.to(tl.int64) * strides[ARRAY][3])


@triton.jit
def _to_e5m2(value: tl.tensor) -> tl.tensor:
    """Round float32 within the format's range. Before sm_89, Triton's own conversion loses NaN and rounds ties away."""
    size = tl.abs(value)
    bits = size.to(tl.int32, bitcast=True)
    normal = (bits + ((bits >> 21) & 1) + (0xFFFFF - (112 << 23))) >> 21
    # The last bit of 128.0 is worth the smallest subnormal, so the adder does the rounding.
    subnormal = (size + 128.0).to(tl.int32, bitcast=True) - 0x43000000
    code = tl.where(bits > 0x7F800000, 0x7F, tl.where(bits < (113 << 23), subnormal, normal))
    sign = (value.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (code | sign).to(tl.uint8).to(tl.float8e5, bitcast=True)


@triton.jit
def _turn_heads(
    arrays: tl.tuple, strides: tl.tuple, reals: tl.tuple, cos: tl.tensor, sin: tl.tensor, gain: tl.tensor,
    row: tl.tensor, s: tl.tensor, live: tl.tensor, page: tl.tensor, in_page: tl.tensor, stored: tl.tensor,
    group: tl.tensor, INDEX: tl.constexpr, SPEC: tl.constexpr,
) -> None:  # fmt: skip
    X: tl.constexpr = SPEC.arrays[INDEX]
    END: tl.constexpr = X.start + 2 * X.pairs
    # A head is cut into pieces: the rotated ones first, then those that pass through, `lanes` channels at a time.
    ROTATED: tl.constexpr = 0 if X.pairs == 0 else 1 if SPEC.interleaved else 2
    BEFORE: tl.constexpr = (X.start + SPEC.lanes - 1) // SPEC.lanes
    PIECES: tl.constexpr = ROTATED + BEFORE + (X.width - END + SPEC.lanes - 1) // SPEC.lanes
    lane = tl.arange(0, SPEC.lanes)[None, :]
    channels, masks = (), ()
    for piece in tl.static_range(PIECES):
        if piece < ROTATED and SPEC.interleaved:
            channel = X.start + tl.arange(0, 2 * SPEC.lanes)[None, :]
            inside = channel < END
        elif piece < ROTATED:
            channel = X.start + piece * X.pairs + lane
            inside = lane < X.pairs
        elif piece < ROTATED + BEFORE:
            channel = (piece - ROTATED) * SPEC.lanes + lane
            inside = channel < X.start
        else:
            channel = END + (piece - ROTATED - BEFORE) * SPEC.lanes + lane
            inside = channel < X.width
        channels, masks = channels + (channel,), masks + (inside,)

    if SPEC.gathers:
        row, s, live = page, in_page, stored
    source = _rows(arrays, strides, X.source, row, s, SPEC)
    if X.token_scaled:
        gain *= _per_token(arrays, strides, SPEC.q_scale, 0, row, s, live).to(cos.dtype)
    if X.gain >= 0 and X.cache < 0:
        gain *= _real(reals, X.gain, SPEC)
    weights = ()
    if X.norm >= 0:
        for piece in tl.static_range(PIECES):
            at = arrays[X.norm] + channels[piece].to(tl.int64) * strides[X.norm][0]
            weights = weights + (tl.load(at, mask=masks[piece]).to(cos.dtype) + _real(reals, 1, SPEC),)

    first = (group - X.first_group) * SPEC.group_heads
    for index in range(first, tl.minimum(first + SPEC.group_heads, X.heads)):
        head = tl.cast(index, tl.int64)
        # Every load comes before any store, as the target may be the source.
        values = ()
        for piece in tl.static_range(PIECES):
            pointers = _at(source, strides, X.source, head, channels[piece], SPEC)
            values = values + (tl.load(pointers, mask=live & masks[piece], other=0.0).to(cos.dtype),)
        factor = gain
        if X.norm >= 0:
            squares = tl.zeros_like(gain)
            weighted = ()
            for piece in tl.static_range(PIECES):
                squares += tl.sum(values[piece] * values[piece], axis=1, keep_dims=True)
                weighted = weighted + (values[piece] * weights[piece],)
            values = weighted
            factor = gain / tl.sqrt(squares / X.width + _real(reals, 0, SPEC))
        if ROTATED == 1:
            x, y = tl.split(tl.reshape(values[0], (SPEC.tokens, SPEC.lanes, 2)))
        elif ROTATED == 2:
            x, y = values[0], values[1]
        if ROTATED > 0:
            turned = x * cos - y * sin, y * cos + x * sin
        for piece in tl.static_range(PIECES):
            if piece >= ROTATED:
                value = values[piece] * factor
            elif SPEC.interleaved:
                value = tl.interleave(turned[0], turned[1]) * factor
            else:
                value = turned[piece] * factor
            if X.target >= 0:
                target = _rows(arrays, strides, X.target, row, s, SPEC)
                tl.store(_at(target, strides, X.target, head, channels[piece], SPEC), value, live & masks[piece])
            if X.cache >= 0:
                if X.gain >= 0:
                    value *= _real(reals, X.gain, SPEC)
                if X.limit > 0:
                    value = tl.where(value > X.limit, X.limit, tl.where(value < -X.limit, -X.limit, value))
                    value = value.to(tl.float32)
                    if arrays[X.cache].dtype.element_ty == tl.float8e5:
                        value = _to_e5m2(value)
                cache = _rows(arrays, strides, X.cache, page, in_page, SPEC)
                tl.store(_at(cache, strides, X.cache, head, channels[piece], SPEC), value, stored & masks[piece])


@triton.jit(do_not_specialize=["offset", "tokens", "seq", "page_size", "capacity"])
def rotate(
    arrays: tl.tuple, plan: tl.tensor, offset: tl.int64, reals: tl.tuple, strides: tl.tuple, tokens: tl.int64,
    seq: tl.int64, page_size: tl.int64, capacity: tl.int64, SPEC: tl.constexpr,
) -> None:  # fmt: skip
    """`reals` holds eps, the norm offset and the gains. `strides` holds a tuple for each array, in elements."""
    group = tl.program_id(0) % SPEC.groups
    token = (tl.program_id(0) // SPEC.groups).to(tl.int64) * SPEC.tokens + tl.arange(0, SPEC.tokens)[:, None]
    live = token < tokens
    row, s = _divide(token, seq, SPEC)

    # An index out of range cannot be reported without a stall: its token becomes NaN, and is kept out of the cache.
    valid = live
    if SPEC.which >= 0:
        which = _per_token(arrays, strides, SPEC.which, 0, row, s, live).to(tl.int64)
        valid &= (which >= 0) & (which < SPEC.ropes)
        plan += tl.where(valid, which, 0) * (2 * SPEC.axes * SPEC.pairs + 1)
    page, in_page, stored = row, s, valid
    if SPEC.slots >= 0:
        slot = _per_token(arrays, strides, SPEC.slots, 0, row, s, live).to(tl.int64)
        valid &= (slot >= -1) & (slot < capacity)
        stored = valid & (slot >= 0)
        page, in_page = _divide(slot, page_size, SPEC)

    cos, sin = _cos_sin(arrays, strides, plan, offset, row, s, live, SPEC)
    gain = tl.full((SPEC.tokens, 1), 1, cos.dtype)
    if SPEC.which >= 0 or SPEC.slots >= 0:
        gain = tl.where(valid, gain, float("nan"))
    COUNT: tl.constexpr = len(SPEC.arrays)
    for index in tl.static_range(COUNT):
        if (group >= SPEC.arrays[index].first_group) & (group < SPEC.arrays[index].end_group):
            _turn_heads(arrays, strides, reals, cos, sin, gain, row, s, live, page, in_page, stored, group, index, SPEC)
