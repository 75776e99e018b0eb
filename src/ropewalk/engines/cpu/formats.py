"""Reading and writing each float format as vectors, with rounding to nearest even on any CPU."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from ropewalk.engines.cpu.lanes import F16, F32, F64, I8, I16, I32, I64, Lanes, Variable, pack
from ropewalk.engines.cpu.private import target_features
from ropewalk.engines.shapes import FLOAT8_LIMITS

STORAGE = {"float64": I64, "float32": I32, "float16": I16, "bfloat16": I16, "float8_e4m3fn": I8, "float8_e5m2": I8}


class Target(NamedTuple):
    """What the CPU that Numba compiles for can do, which may be less than this one can."""

    converts_float16: bool
    vector_bits: int
    rounds_bfloat16: bool = False

    @classmethod
    def of(cls, context: Any) -> "Target":
        triple, features = target_features(context)
        has = features.__contains__
        bits = 512 if has("+avx512bw") else 256 if has("+avx2") else 128
        # Without the instructions LLVM calls a conversion routine that Numba's runtime lacks.
        return cls(has("+f16c") or triple.startswith(("aarch64", "arm64")), bits, bits == 512 and has("+avx512bf16"))


class _Minifloat(NamedTuple):
    """A small float format in integer arithmetic."""

    exponent_bits: int
    mantissa_bits: int
    limit: float | None
    """Where values saturate, or None if they overflow to infinity."""

    @property
    def layout(self) -> tuple[int, int, int, int]:
        """The sign bit's place, the bias, the shift to float32's mantissa, and the first code that is not finite."""
        sign = self.exponent_bits + self.mantissa_bits
        special = 0x7F if self.exponent_bits == 4 else (1 << sign) - (1 << self.mantissa_bits)
        return sign, (1 << self.exponent_bits - 1) - 1, 23 - self.mantissa_bits, special

    def decode(self, codes: Lanes) -> Lanes:
        sign, bias, shift, special = self.layout
        magnitude = codes & (1 << sign) - 1
        normal = (magnitude << shift) + (127 - bias << 23)
        subnormal = (magnitude.to("sitofp", F32) * 2.0 ** (1 - bias - self.mantissa_bits)).to("bitcast", I32)
        bits = (magnitude < 1 << self.mantissa_bits).choose(subnormal, normal)
        bits = (magnitude < special).choose(bits, (magnitude << shift) | 0x7F800000)
        return (bits | (codes >> sign << 31)).to("bitcast", F32)

    def encode(self, values: Lanes) -> Lanes:
        sign, bias, shift, special = self.layout
        size = values.call("fabs")
        if self.limit is not None:
            size = (size < self.limit).choose(size, self.limit)
        bits = size.to("bitcast", I32)
        normal = (bits + ((bits >> shift) & 1) + ((1 << shift - 1) - 1 - (127 - bias << 23))) >> shift
        if self.limit is None:
            normal = (normal < special).choose(normal, special)
        # Adding a float whose last bit is worth the smallest subnormal makes the adder do the rounding.
        magic = size.like(2.0 ** (1 - bias + shift))
        subnormal = (size + magic).to("bitcast", I32) - magic.to("bitcast", I32)
        codes = (size < 2.0 ** (1 - bias)).choose(subnormal, normal)
        codes = values.equals(values).choose(codes, (1 << sign) - 1)
        return codes | (values.to("bitcast", I32) >> 31 << sign)


_MINIFLOATS = {
    "float16": _Minifloat(5, 10, None),
    "float8_e4m3fn": _Minifloat(4, 3, FLOAT8_LIMITS["float8_e4m3fn"]),
    "float8_e5m2": _Minifloat(5, 2, FLOAT8_LIMITS["float8_e5m2"]),
}


def decode(target: Target, dtype: str, raw: Lanes) -> Lanes:
    """Stored bits as float32, or as float64 if they are."""
    if dtype in ("float32", "float64"):
        return raw.to("bitcast", F32 if dtype == "float32" else F64)
    if dtype == "bfloat16":
        return (raw.to("zext", I32) << 16).to("bitcast", F32)
    if dtype == "float16" and target.converts_float16:
        return raw.to("bitcast", F16).as_float(F32)
    return _MINIFLOATS[dtype].decode(raw.to("zext", I32))


def _encode(target: Target, dtype: str, values: Lanes) -> Lanes:
    if dtype in ("float32", "float64"):
        return values.to("bitcast", STORAGE[dtype])
    if dtype == "bfloat16":
        return (_round_to_bfloat16(values) >> 16).to("trunc", I16)
    if dtype == "float16" and target.converts_float16:
        return values.as_float(F16).to("bitcast", I16)
    return _MINIFLOATS[dtype].encode(values.as_float(F32)).to("trunc", STORAGE[dtype])


def _round_to_bfloat16(values: Lanes) -> Lanes:
    """float32 bits whose top half is the result. A NaN must have an empty low half, as those from bfloat16 do."""
    bits = values.to("bitcast", I32)
    return bits + ((bits >> 16) & 1) + 0x7FFF


def _to_bfloat16_words(even: Lanes, odd: Lanes) -> Lanes:
    """`_round_to_bfloat16` of two vectors, interleaved. On 16-bit lanes it takes a fifth fewer instructions."""
    even, odd = even.to("bitcast", I32), odd.to("bitcast", I32)
    kept, dropped = ((even >> 16) | (odd & -0x10000)).recut(I16), ((even & 0xFFFF) | (odd << 16)).recut(I16)
    # Taking 1 from the dropped bits of an even result clears their top bit in a tie, and only then.
    return kept + (dropped.call("usub.sat", (kept ^ -1) & 1) >> 15)


def _to_bfloat16_words_natively(even: Lanes, odd: Lanes) -> Lanes:
    """`_to_bfloat16_words` with AVX512-BF16, for a multiple of 16 lanes."""
    if even.count > 16:
        low, high = map(_to_bfloat16_words_natively, even.halves(), odd.halves())
        return low.join(high)
    both = odd.call_target("llvm.x86.avx512bf16.cvtne2ps2bf16.512", ir.VectorType(I16, 32), even)
    words = Variable(both.pick([lane + half for lane in range(16) for half in (0, 16)]))
    # The instruction flushes subnormals, so a vector with a zero exponent in it is rounded again.
    with even.builder.if_then((words.get() & 0x7F80).equals(0).any().value, likely=False):
        words.set(_to_bfloat16_words(even, odd))
    return words.get()


def evens_then_odds(count: int) -> list[int]:
    """The lane order in which bfloat16 needs no shuffle: each 32-bit word holds one even and one odd channel."""
    return [*range(0, count, 2), *range(1, count, 2)]


class Channels(NamedTuple):
    """The channels of one head in memory. An `order` says which channel, counted from `first`, each lane holds."""

    target: Target
    dtype: str
    address: Lanes
    stride: Lanes | None
    """None if the channels are adjacent."""
    streaming: bool = False

    def at(self, channel: Lanes) -> Lanes:
        return self.address + channel * (self.stride or STORAGE[self.dtype].width // 8)

    def load_raw(self, first: Lanes, count: int) -> Lanes:
        if self.stride is None:
            return self.at(first).load(STORAGE[self.dtype], count)
        return pack([self.at(first + lane).load(STORAGE[self.dtype]) for lane in range(count)])

    def store_raw(self, first: Lanes, raw: Lanes) -> None:
        if self.stride is None:
            self.at(first).store(raw, self.streaming)
            return
        for lane in range(raw.count):
            self.at(first + lane).store(raw.lane(lane))

    def _in_words(self, count: int) -> bool:
        return self.dtype == "bfloat16" and self.stride is None and count > 1

    def load(self, first: Lanes, order: Sequence[int], real: Any) -> Lanes:
        count = len(order)
        if self._in_words(count):
            words = self.at(first).load(I32, count // 2)
            values, natural = (words << 16).join(words & -0x10000).to("bitcast", F32), evens_then_odds(count)
        else:
            values, natural = decode(self.target, self.dtype, self.load_raw(first, count)), list(range(count))
        return values.pick([natural.index(channel) for channel in order]).as_float(real)

    def store(self, first: Lanes, order: Sequence[int], values: Lanes) -> None:
        count = len(order)
        if self._in_words(count):
            even, odd = values.pick([order.index(channel) for channel in evens_then_odds(count)]).halves()
            native = self.target.rounds_bfloat16 and count % 32 == 0
            words = (_to_bfloat16_words_natively if native else _to_bfloat16_words)(even, odd)
            self.at(first).store(words, self.streaming)
        else:
            values = values.pick([order.index(channel) for channel in range(count)])
            self.store_raw(first, _encode(self.target, self.dtype, values))
