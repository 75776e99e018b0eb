"""The vector code of decoding: one query against a cache, each key read once and rotated in registers.

The phase is linear in position. So the angle of a tile's first key goes on the query, and what is left for the keys
is one small table that serves every tile.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from typing import Any

from ropewalk.engines.cpu.formats import STORAGE, Channels, Target
from ropewalk.engines.cpu.lanes import F32, F64, I32, I64, Lanes, Variable, repeat, take_parts
from ropewalk.engines.cpu.records import DECODE, DecodeVariant, offset_of
from ropewalk.engines.cpu.rows import Blocks, any_order, fill_table
from ropewalk.engines.decoding import HIDDEN, RANGE

TILE = 32
"""Keys in a tile. Their table, their values and their logits stay in the first-level cache."""


def _static_blocks(start: int, stop: int, block: int) -> list[tuple[int, int]]:
    """`lanes.in_blocks` for known bounds, as (first, size)."""
    if start >= stop:
        return []
    size = min(block, 1 << (stop - start).bit_length() - 1)
    return [(start, size), *_static_blocks(start + size, stop, block)]


def _exp(x: Lanes) -> Lanes:
    """exp of values up to 0. It stops at exp(-60), since subnormal numbers are slow."""
    x = x.at_least(-60.0)
    whole = (x * (1 / math.log(2))).call("rint")
    rest = x - whole * math.log(2)
    series = reduce(lambda total, power: total * rest + 1 / math.factorial(power), range(6, -1, -1), x.like(1 / 5040))
    return series * ((x.equals(x).choose(whole, 0.0).to("fptosi", I32) + 127) << 23).to("bitcast", F32)


def _tanh(x: Lanes) -> Lanes:
    falling = _exp(x.call("fabs") * -2.0)
    return ((falling.like(1.0) - falling) / (falling + 1.0)).call("copysign", x)


def _largest(x: Lanes) -> Lanes:
    return x.lane(0) if x.count == 1 else _largest(Lanes.at_least(*x.halves()))


def _totals(vectors: Sequence[Lanes]) -> Lanes:
    """As many vectors as lanes, as one that holds the sum of each: a transposition that adds as it goes."""
    width = vectors[0].count
    while len(vectors) > 1:
        run = len(vectors)  # each sum is still spread over this many lanes
        low = [lane for lane in range(2 * width) if lane % run < run // 2]
        high = [lane + run // 2 for lane in low]
        vectors = [a.pick(low, b) + a.pick(high, b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


class _Kernel:
    """The code of one variant. A head is a list of vectors, in an order that queries and keys share."""

    def __init__(self, target: Target, variant: DecodeVariant, call: Lanes) -> None:
        self.target, self.variant, self.call = target, variant, call
        self.pairing = "interleaved" if variant.interleaved else "half"
        self.blocks = Blocks(target, variant.dtype, self.pairing)
        self.width = max(target.vector_bits // 32, 8)
        self.heads = range(variant.heads_per_pass)
        self.itemsize = STORAGE[variant.dtype].width // 8
        self.value_blocks = _static_blocks(0, variant.value_dim, 2 * self.width)
        self.zero = Lanes(call.builder, F32(0.0))
        self.result_bytes = 4 * (variant.value_dim + 1)

        def stack(floats: int) -> Lanes:
            return call.like(4 * floats).allocate()

        self.table, self.base, self.where = stack(TILE * 2 * variant.pairs), stack(2 * variant.pairs), stack(4)
        self.query_floats = variant.head_dim + 16 * self.width  # short vectors are filled up with zeros
        self.queries = stack(variant.heads_per_pass * self.query_floats)
        self.products, self.weights = (
            stack(variant.heads_per_pass * TILE * self.width),
            stack(variant.heads_per_pass * TILE),
        )

    def field(self, name: str) -> Lanes:
        return _field(self.call, DECODE, name)

    def head_at(self, array: str, row: Lanes, head: Lanes) -> Lanes:
        return self.field(array) + row * self.field(f"{array}_row") + head * self.field(f"{array}_head")

    def channels(self, address: Lanes) -> Channels:
        return Channels(self.target, self.variant.dtype, address, None)

    def turned(self, address: Lanes, angles: Lanes) -> list[Lanes]:
        """The head at `address`, rotated by one row of a table, in vectors of the machine's width."""
        variant, reader, number = self.variant, self.channels(address), address.like
        start, pairs, pieces = variant.start, variant.pairs, list[Lanes]()
        for first, size in _static_blocks(0, pairs, self.blocks.size):
            pieces += self.blocks.turn(
                lambda channel, order: reader.load(channel, order, F32), angles, number(start), number(pairs),
                number(first), size,
            )  # fmt: skip
        for first, size in _static_blocks(0, start, 2 * self.width) + _static_blocks(
            start + 2 * pairs, variant.head_dim, 2 * self.width
        ):
            pieces.append(reader.load(number(first), any_order(variant.dtype, size), F32))
        return [
            piece.pick([min(first + lane, piece.count) for lane in range(self.width)], piece.like(0.0))
            for piece in pieces
            for first in range(0, piece.count, self.width)
        ]

    def fill(self, table: Lanes, plan: Lanes, on_keys: Lanes, on_queries: Lanes) -> None:
        self.where.store(on_keys)
        (self.where + 8).store(on_queries)
        number = plan.like
        fill_table(
            self.target, self.variant.dtype, self.pairing, False, table, plan, self.where, number(2),
            number(self.variant.pairs),
        )  # fmt: skip

    def result_at(self, head: Lanes, index: Lanes, split: Lanes) -> Lanes:
        """Where a split leaves its values and their log-sum-exp for a range. `head` counts through all rows."""
        place = (head * self.field("ranges") + index) * self.field("splits") + split
        return self.field("partial") + place * self.result_bytes

    def locate(self, row: Lanes) -> tuple[Lanes, Lanes, Lanes]:
        """A row's first column, its query's position, and the index of that query's first range."""
        first, stop = ((self.field("spans") + row * 16 + offset).load(I64) for offset in (0, 8))
        position, block = stop - first - 1, Variable(row.like(0))

        def count(index: Lanes) -> None:
            block.set(block.get() + (position + 1 > (self.field("stops") + index * 8).load(I64)).to("zext", I64))

        repeat(self.field("blocks") - 1, count)
        return first, position, block.get() * self.field("ranges")

    def attend_part(self, part: Lanes) -> None:
        """One split of every range, for heads that share a key head."""
        splits, heads = self.field("splits"), self.field("heads")
        head = part / splits * self.variant.heads_per_pass
        split, row = part - part / splits * splits, head / heads
        first, position, ranges = self.locate(row)
        queries = [self.head_at("q", row, head - row * heads + index) for index in self.heads]
        keys, values = (
            self.head_at(name, row, (head - row * heads) / self.field("group")) + first * self.field(f"{name}_token")
            for name in "kv"
        )

        def attend_range(index: Lanes) -> None:
            record = self.field("table") + (ranges + index) * RANGE.itemsize
            plan = self.field("plan") + (ranges + index) * (8 * (4 * self.variant.pairs + 1))
            low = _field(record, RANGE, "start").at_least(position - _field(record, RANGE, "window"))
            high = _field(record, RANGE, "stop").at_most(position + 1)
            share = ((high - low).at_least(0) + (splits * TILE - 1)) / (splits * TILE) * TILE
            start = low + split * share
            count = (high - start).at_most(share).at_least(0)
            results = [self.result_at(head + offset, index, split) for offset in self.heads]
            for result in results:
                self.each_value(lambda at, size, result=result: (result + at).store(self.zero.splat(size)))  # type: ignore[misc]
            tops = [Variable(self.zero.like(HIDDEN)) for _ in self.heads]
            totals = [Variable(self.zero.splat(self.width)) for _ in self.heads]
            repeat(
                count.at_most(TILE),
                lambda key: self.fill(self.table + key * (8 * self.variant.pairs), plan, key, key.like(0)),
            )

            def attend_tile(tile: Lanes) -> None:
                key = start + tile * TILE
                size = (count - tile * TILE).at_most(TILE)
                origins = _field(record, RANGE, "key_origin") - key, position - _field(record, RANGE, "query_origin")
                self.fill(self.base, plan, *origins)
                tile_values = values + key * self.field("v_token")
                self.multiply(queries, keys + key * self.field("k_token"), tile_values, size)
                kept = [self.weigh(h, record, size, tops[h], totals[h]) for h in self.heads]
                self.accumulate(results, kept, tile_values, size)

            repeat((count + (TILE - 1)) / TILE, attend_tile)
            for result, top, total in zip(results, tops, totals, strict=True):
                mass = total.get().total().at_least(1.0)  # the largest logit alone weighs 1
                self.each_value(lambda at, size, r=result, m=mass: (r + at).store((r + at).load(F32, size) / m))  # type: ignore[misc]
                (result + 4 * self.variant.value_dim).store(top.get() + mass.call("log"))

        repeat(self.field("ranges"), attend_range)

    def each_value(self, body: Callable[[int, int], None]) -> None:
        for first, size in self.value_blocks:
            body(4 * first, size)

    def multiply(self, queries: Sequence[Lanes], keys: Lanes, values: Lanes, size: Lanes) -> None:
        """Each query times each key of a tile, still spread over the lanes."""
        step = 4 * self.width
        for head, query in enumerate(queries):
            for index, vector in enumerate(self.turned(query, self.base)):
                (self.queries + (4 * head * self.query_floats + index * step)).store(vector)
        key_step, value_step = self.field("k_token"), self.field("v_token")

        def one(key: Lanes) -> None:
            for line in range(0, self.variant.head_dim * self.itemsize, 64):
                (keys + (key + TILE) * key_step + line).prefetch()
            for line in range(0, self.variant.value_dim * self.itemsize, 64):
                (values + key * value_step + line).prefetch()
            vectors = self.turned(keys + key * key_step, self.table + key * (8 * self.variant.pairs))
            for head in self.heads:
                at = self.queries + 4 * head * self.query_floats
                terms = [vector * (at + index * step).load(F32, self.width) for index, vector in enumerate(vectors)]
                (self.products + (key + head * TILE) * step).store(reduce(add, terms))

        repeat(size, one)

    def weigh(self, head: int, record: Lanes, size: Lanes, top: Variable, total: Variable) -> Lanes:
        """One step of the online softmax. Returns the factor on all that came before."""
        width, logits = self.width, []
        gain, sharpness = (_field(record, RANGE, name) for name in ("gain", "sharpness"))
        lane = Lanes(size.builder, size.like(0).to("trunc", I32).splat(width).value.type(list(range(width))))
        for first in range(0, TILE, width):
            at = self.products + (head * TILE + first) * 4 * width
            found = _totals([(at + key * 4 * width).load(F32, width) for key in range(width)])
            found = found * (self.field("scale") * gain)
            if self.variant.capped:
                found = _tanh(found / self.field("cap")) * self.field("cap")
            logits.append((lane + first < size.to("trunc", I32)).choose(found * sharpness, HIDDEN))
        new = _largest(reduce(Lanes.at_least, logits)).at_least(top.get())
        kept = _exp(top.get() - new)
        weights = [_exp(found - new) for found in logits]
        for index, weight in enumerate(weights):
            (self.weights + 4 * (head * TILE + index * width)).store(weight)
        top.set(new)
        total.set(reduce(add, weights, total.get() * kept))
        return kept

    def accumulate(self, results: Sequence[Lanes], kept: Sequence[Lanes], values: Lanes, size: Lanes) -> None:
        """Add a tile's weighted values, as many channels at a time as the registers hold for all heads."""
        registers = 20 if self.target.vector_bits == 512 else 10
        count, step = max(registers // (2 * len(results)), 1), self.field("v_token")
        for index in range(0, len(self.value_blocks), count):
            sums = {
                (head, first, lanes): Variable((result + 4 * first).load(F32, lanes) * kept[head])
                for head, result in enumerate(results)
                for first, lanes in self.value_blocks[index : index + count]
            }

            def one(key: Lanes, sums: dict[tuple[int, int, int], Variable] = sums) -> None:
                reader = self.channels(values + key * step)
                for (head, first, lanes), total in sums.items():
                    value = reader.load(key.like(first), any_order(self.variant.dtype, lanes), F32)
                    total.set(total.get() + value * (self.weights + (key + head * TILE) * 4).load(F32))

            repeat(size, one)
            for (head, first, _), total in sums.items():
                (results[head] + 4 * first).store(total.get())

    def merge(self, head: Lanes) -> None:
        """Join a head's splits within each range, then its ranges, and write the output."""
        row = head / self.field("heads")
        own, ranges, zero = head - row * self.field("heads"), self.locate(row)[2], head.like(0)

        def join(into: Lanes, other: Lanes) -> None:
            first, second = ((at + 4 * self.variant.value_dim).load(F32) for at in (into, other))
            lse = first.at_least(second) + (_exp(-(first - second).call("fabs")) + 1.0).call("log")
            share = _exp(second - lse)

            def blend(at: int, size: int) -> None:
                old = (into + at).load(F32, size)
                (into + at).store(old + ((other + at).load(F32, size) - old) * share)

            self.each_value(blend)
            (into + 4 * self.variant.value_dim).store(lse)

        def join_splits(index: Lanes) -> None:
            whole = self.result_at(head, index, zero)
            repeat(self.field("splits") - 1, lambda split: join(whole, self.result_at(head, index, split + 1)))
            record = self.field("table") + (ranges + index) * RANGE.itemsize
            lse = whole + 4 * self.variant.value_dim
            lse.store(lse.load(F32) / _field(record, RANGE, "sharpness") + _field(record, RANGE, "bias"))

        result = self.result_at(head, zero, zero)
        repeat(self.field("ranges"), join_splits)
        repeat(self.field("ranges") - 1, lambda index: join(result, self.result_at(head, index + 1, zero)))
        share = Variable(self.zero.like(1.0))
        with head.builder.if_then((self.field("sinks") > 0).value):
            lead = (result + 4 * self.variant.value_dim).load(F32) - (self.field("sinks") + own * 4).load(F32)
            share.set(_tanh(lead * 0.5) * 0.5 + 0.5)
        writer = self.channels(self.head_at("out", row, own))
        for first, size in self.value_blocks:
            values = (result + 4 * first).load(F32, size) * share.get()
            values = values.equals(values).choose(values, math.nan)  # a NaN's payload could carry when it is rounded
            writer.store(head.like(first), any_order(self.variant.dtype, size), values)


def _field(address: Lanes, record: Any, name: str) -> Lanes:
    at = address + offset_of(record, name)
    return at.load(I64) if record[name].kind == "i" else at.load(F64).as_float(F32)


def attend(target: Target, variant: DecodeVariant, call: Lanes) -> None:
    """Take parts of the DECODE at `call` until none is left. The thread that finishes the last one merges them."""
    kernel = _Kernel(target, variant, call)
    heads = kernel.field("rows") * kernel.field("heads")
    parts = heads / variant.heads_per_pass * kernel.field("splits")

    def process(part: Lanes) -> None:
        kernel.attend_part(part)
        with call.builder.if_then((call + offset_of(DECODE, "finished")).increment().equals(parts - 1).value):
            repeat(heads, kernel.merge)

    take_parts(call + offset_of(DECODE, "ticket"), parts, process)
