"""What the Triton kernels of attention share: their constants, and how they read heads and ranges."""

# Triton's decorator is untyped.
# mypy: disable-error-code="untyped-decorator, assignment, misc"

from dataclasses import dataclass

import triton
import triton.language as tl

from ropewalk.engines import decoding

HIDDEN = tl.constexpr(decoding.HIDDEN)
FIELDS = tl.constexpr(decoding.RANGE.itemsize // 8)
START, STOP, WINDOW, KEY_ORIGIN, QUERY_ORIGIN, GAIN, SHARPNESS, BIAS = map(tl.constexpr, range(FIELDS.value))


STRIDES = [f"{array}_{axis}" for array in "qkv" for axis in ("row", "head", "token")]
"""A launch is compiled once for its `Spec`, so Triton must not specialise it on these as well."""


@dataclass(frozen=True)
class Spec:
    """All that a kernel is compiled for. Each count of `lanes` is a size rounded up to a power of two, from 16."""

    heads: int
    group: int
    members: int
    """The queries that a program takes at once."""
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
    align: int
    """Strides are passed in units of this, which tells the compiler they are aligned."""
    tile: int
    """The keys that it takes at once."""
    series: tuple[tuple[float, ...], ...]
    double: bool = False
    split_lanes: int = 0
    padded: bool = False
    lengths: bool = False
    """Whether lengths are an array, and not just the number `length`."""


@triton.jit
def load_real(record: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    """A float of a range. As with amplitudes, its float32 bits are uploaded."""
    return tl.load(record + FIELD).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def load_pairs(rows: tl.tensor, live: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The two members of each pair in the heads at `rows`, `[n, 1]`, as float32."""
    if SPEC.interleaved:
        channel = tl.arange(0, 2 * SPEC.pair_lanes)[None, :]
        both = tl.load(rows + SPEC.start + channel, mask=live & (channel < 2 * SPEC.pairs), other=0.0)
        PAIRS: tl.constexpr = SPEC.pair_lanes
        x, y = tl.split(tl.reshape(both, (both.shape[0], PAIRS, 2)))
    else:
        pair = tl.arange(0, SPEC.pair_lanes)[None, :]
        x = tl.load(rows + SPEC.start + pair, mask=live & (pair < SPEC.pairs), other=0.0)
        y = tl.load(rows + (SPEC.start + SPEC.pairs) + pair, mask=live & (pair < SPEC.pairs), other=0.0)
    return x.to(tl.float32), y.to(tl.float32)


@triton.jit
def load_others(rows: tl.tensor, live: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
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
def dot(first: tl.tensor, second: tl.tensor, total: tl.tensor, like: tl.tensor) -> tl.tensor:
    """`total + first @ second` on the matrix units, in the dtype that `like` points to."""
    DTYPE: tl.constexpr = like.dtype.element_ty
    return tl.dot(first.to(DTYPE), second.to(DTYPE), total, input_precision="ieee")


@triton.jit
def capped(logits: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """`cap * tanh(logits / cap)`."""
    return cap * (2 * tl.sigmoid(2 * logits / cap) - 1)
