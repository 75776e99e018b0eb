"""The vector code: one token's cos and sin, and the rotation of consecutive heads."""

import math
from collections.abc import Callable

from ropewalk.engines.cpu.formats import STORAGE, Channels, Target, evens_then_odds
from ropewalk.engines.cpu.lanes import F32, F64, I32, I64, Lanes, Variable, in_blocks, repeat
from ropewalk.engines.cpu.records import CALL, PASS, RowVariant, offset_of
from ropewalk.engines.phase import small_angle_cos_sin


class Blocks:
    """How the pairs of a dtype and pairing are cut into vectors. The table is stored in the same cut and order."""

    def __init__(self, target: Target, dtype: str, pairing: str | None) -> None:
        self.target = target
        self.dtype = dtype
        self.interleaved = pairing == "interleaved"
        self.real, self.bytes = (F64, 8) if dtype == "float64" else (F32, 4)
        self.size = max(target.vector_bits, 256) // 4 // self.bytes

    def order(self, count: int) -> list[int]:
        """The pair in each lane, chosen so that loading and storing heads needs the fewest shuffles."""
        if self.dtype == "bfloat16":
            return list(range(count)) if self.interleaved else evens_then_odds(count)
        quarter = 8 // self.bytes
        if self.interleaved and self.target.vector_bits == 256 and count >= 4 * quarter:
            # AVX2 shuffles cheaply only within each half of a register.
            groups = (first + step for first in range(0, count // quarter, 4) for step in (0, 2, 1, 3))
            return [group * quarter + lane for group in groups for lane in range(quarter)]
        return list(range(count))

    def entries(self, table: Lanes, first: Lanes, count: int) -> tuple[Lanes, Lanes]:
        """The addresses of a block's cos and sin."""
        cos = table + first * (2 * self.bytes)
        return cos, cos + count * self.bytes

    def turn(
        self, read: Callable[[Lanes, list[int]], Lanes], table: Lanes, start: Lanes, pairs: Lanes, first: Lanes,
        size: int,
    ) -> tuple[Lanes, Lanes]:  # fmt: skip
        """The two members of `size` pairs from `first` on, rotated. `read(channel, order)` loads channels of a head."""
        cos, sin = (address.load(self.real, size) for address in self.entries(table, first, size))
        order = self.channel_order(size)
        if self.interleaved:
            x, y = read(start + first * 2, order).halves()
        else:
            x, y = read(start + first, order), read(start + pairs + first, order)
        return x.call("fmuladd", cos, -(y * sin)), y.call("fmuladd", cos, x * sin)

    def channel_order(self, size: int) -> list[int]:
        """The channel in each lane of one load for `size` pairs."""
        order = self.order(size)
        return [2 * pair + member for member in (0, 1) for pair in order] if self.interleaved else order


def fill_table(
    target: Target, dtype: str, pairing: str, float_positions: bool,
    table: Lanes, plan: Lanes, positions: Lanes, axes: Lanes, pairs: Lanes,
) -> None:  # fmt: skip
    """Write `amplitude * cos` and `amplitude * sin` for one token, whose position on each axis is at `positions`."""
    blocks = Blocks(target, dtype, pairing)
    bits, word = (64, I64) if blocks.real is F64 else (32, I32)
    section = axes * pairs * 8
    amplitude = (plan + section * 2).load(F64).as_float(blocks.real)
    number, speeds = (F64, plan + section) if float_positions else (I64, plan)

    def block(first: Lanes, count: int) -> None:
        def product(axis: Lanes) -> Lanes:
            return (speeds + (axis * pairs + first) * 8).load(number, count) * (positions + axis * 8).load(number)

        total = Variable(product(axes.like(0)))
        repeat(axes - 1, lambda axis: total.set(total.get() + product(axis + 1)))
        phase = total.get()
        if float_positions:
            phase = ((phase - phase.call("rint")) * 2.0 ** (bits - 1)).to("fptosi", word) << 1
        elif bits == 32:
            phase = (phase >> 32).to("trunc", I32)
        phase = phase.pick(blocks.order(count))
        quarters = (phase + (1 << bits - 3)) >> bits - 2
        rest = (phase - (quarters << bits - 2)).to("sitofp", blocks.real)
        cos, sin = small_angle_cos_sin(rest * (2 * math.pi / 2**bits), bits)
        even = (quarters & 1).equals(0)
        signed = ((quarters >> 1 << bits - 1) ^ amplitude.to("bitcast", word)).to("bitcast", blocks.real)
        cos_at, sin_at = blocks.entries(table, first, count)
        cos_at.store(even.choose(cos, -sin) * signed)
        sin_at.store(even.choose(sin, cos) * signed)

    in_blocks(pairs, blocks.size, block)


def rotate_heads(
    target: Target, variant: RowVariant,
    call: Lanes, work: Lanes, source: Lanes, source_step: Lanes, out: Lanes, out_step: Lanes, table: Lanes,
    table_step: Lanes, count: Lanes, gain: Lanes,
) -> None:  # fmt: skip
    """Normalise, rotate, scale and store `count` heads. `call` and `work` are the addresses of a CALL and a PASS."""
    # With its test for subnormals, native rounding is 4% faster than integers beside a norm, and 5% slower without.
    target = target._replace(rounds_bfloat16=target.rounds_bfloat16 and variant.norm is not None)
    blocks = Blocks(target, variant.source, variant.pairing)
    real = blocks.real

    def channels(dtype: str, address: Lanes, stride: Lanes) -> Channels:
        return Channels(target, dtype, address, stride if variant.strided else None)

    def field(name: str) -> Lanes:
        return (work + offset_of(PASS, name)).load(I64)

    width, start, pairs = field("width"), field("start"), field("pairs")
    source_stride, out_stride = field("source_channel"), field("target_channel")
    gain = gain.as_float(real)
    end = start + pairs * 2
    verbatim = variant.source == variant.target and not variant.scaled and variant.norm is None
    if variant.norm is not None:
        eps, norm_offset = ((call + offset_of(CALL, name)).load(F64).as_float(real) for name in ("eps", "norm_offset"))
        weights = channels(variant.norm, (call + field("norm") * 8).load(I64), field("norm_channel"))

    ahead, block_bytes = field("ahead"), 2 * blocks.size * STORAGE[variant.source].width // 8

    def factor_of(index: Lanes, whole_blocks: bool) -> Lanes:
        reader = channels(variant.source, source + index * source_step, source_stride)
        total = _sum_of_squares(blocks, reader, width, whole_blocks)
        return gain / (total / width.to("sitofp", real) + eps).call("sqrt")

    # A norm's factor is a long chain of dependent steps, so it is started one head early.
    upcoming = Variable(gain)
    if variant.norm is not None:
        with count.builder.if_then((count > 0).value):
            upcoming.set(factor_of(count.like(0), False))

    def head(index: Lanes, whole_blocks: bool) -> None:
        reader = channels(variant.source, source + index * source_step, source_stride)
        writer = channels(variant.target, out + index * out_step, out_stride)._replace(streaming=variant.streaming)
        row = table + index * table_step
        factor = upcoming.get()
        if variant.norm is not None:
            upcoming.set(factor_of((index + 1).at_most(count - 1), whole_blocks))

        def read(first: Lanes, order: list[int]) -> Lanes:
            values = reader.load(first, order, real)
            if variant.norm is not None:
                weight = weights.load(first, order, real) + norm_offset
                if variant.target == "bfloat16" != variant.norm:
                    weight = weight.equals(weight).choose(weight, math.nan)  # a payload could carry when rounded
                values = values * weight
            return values * factor if variant.scaled or variant.norm is not None else values

        def turn(first: Lanes, size: int) -> None:
            (x, y), order = blocks.turn(read, row, start, pairs, first, size), blocks.channel_order(size)
            if blocks.interleaved:
                writer.store(start + first * 2, order, x.join(y))
            else:
                writer.store(start + first, order, x)
                writer.store(start + pairs + first, order, y)

        def pass_through(side: Lanes) -> None:
            begin = side * end

            def copy(first: Lanes, size: int) -> None:
                if verbatim:
                    writer.store_raw(begin + first, reader.load_raw(begin + first, size))
                else:
                    order = any_order(variant.target, size)
                    writer.store(begin + first, order, read(begin + first, order))

            in_blocks(side.equals(0).choose(start, width - end), blocks.size, copy)

        def turn_block(block: Lanes) -> None:
            with index.builder.if_then((ahead > 0).value):
                for line in range(0, block_bytes, 64):
                    (reader.address + ahead * source_step + block * block_bytes + line).prefetch()
                    if not variant.streaming:
                        (writer.address + ahead * out_step + block * block_bytes + line).prefetch()
            turn(block * blocks.size, blocks.size)

        if whole_blocks:
            repeat(pairs >> blocks.size.bit_length() - 1, turn_block)
            return
        if variant.pairing is not None:
            in_blocks(pairs, blocks.size, turn)
        needed = pairs * 2 < width
        if verbatim:
            needed = needed & (source.equals(out) ^ 1)
        with index.builder.if_then(needed.value):
            repeat(index.like(2), pass_through)

    if variant.pairing is None or variant.strided:
        repeat(count, lambda index: head(index, False))
        return
    # The usual head has no remainder and nothing to pass through. Its own loop keeps all that it needs in registers.
    usual = (pairs * 2).equals(width) & (pairs & blocks.size - 1).equals(0)
    with count.builder.if_else(usual.value) as (then, otherwise):
        with then:
            repeat(count, lambda index: head(index, True))
        with otherwise:
            repeat(count, lambda index: head(index, False))


def any_order(dtype: str, count: int) -> list[int]:
    return evens_then_odds(count) if dtype == "bfloat16" else list(range(count))


def _sum_of_squares(blocks: Blocks, reader: Channels, width: Lanes, whole_blocks: bool) -> Lanes:
    zero = width.like(0).to("sitofp", blocks.real)
    wide, narrow = Variable(zero.splat(2 * blocks.size)), Variable(zero)

    def add(first: Lanes, size: int) -> None:
        values = reader.load(first, any_order(reader.dtype, size), blocks.real)
        if size == 2 * blocks.size:
            wide.set(values.call("fmuladd", values, wide.get()))
        else:
            narrow.set(narrow.get() + (values * values).total())

    if whole_blocks:
        repeat(width >> blocks.size.bit_length(), lambda block: add(block * (2 * blocks.size), 2 * blocks.size))
        return wide.get().total()
    in_blocks(width, 2 * blocks.size, add)
    return wide.get().total() + narrow.get()
