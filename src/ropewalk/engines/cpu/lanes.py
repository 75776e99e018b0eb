"""LLVM vectors with Python's operators.

The kernels spell their vectors out, because LLVM will not vectorise a loop whose output may be its input.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()


def _declare(module: Any, signature: Any, name: str) -> Any:
    return module.globals.get(name) or ir.Function(module, signature, name)


def _binary(on_integers: str, on_floats: str = "") -> Callable[["Lanes", Any], "Lanes"]:
    def operator(self: "Lanes", other: Any) -> "Lanes":
        if self.is_integer:
            return self._new(getattr(self.builder, on_integers)(self.value, self.like(other).value))
        return self._new(getattr(self.builder, on_floats)(self.value, self.like(other).value, flags=("contract",)))

    return operator


def _comparison(symbol: str) -> Callable[["Lanes", Any], "Lanes"]:
    def operator(self: "Lanes", other: Any) -> "Lanes":
        compare = self.builder.icmp_signed if self.is_integer else self.builder.fcmp_ordered
        return self._new(compare(symbol, self.value, self.like(other).value))

    return operator


class Lanes:
    """A vector or a scalar in a function under construction. Numbers and scalars broadcast; integers are signed."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder = builder
        self.value = value
        self.count: int = getattr(value.type, "count", 0)
        self.element = value.type.element if self.count else value.type
        self.is_integer = isinstance(self.element, ir.IntType)

    __add__ = _binary("add", "fadd")
    __sub__ = _binary("sub", "fsub")
    __mul__ = _binary("mul", "fmul")
    __truediv__ = _binary("sdiv", "fdiv")
    __and__ = _binary("and_")
    __or__ = _binary("or_")
    __xor__ = _binary("xor")
    __lshift__ = _binary("shl")
    __rshift__ = _binary("lshr")
    __lt__ = _comparison("<")
    __gt__ = _comparison(">")
    equals = _comparison("==")

    def __neg__(self) -> "Lanes":
        return self._new(self.builder.fneg(self.value))

    def _new(self, value: Any) -> "Lanes":
        return Lanes(self.builder, value)

    def _typed(self, element: Any) -> Any:
        return ir.VectorType(element, self.count) if self.count else element

    def like(self, other: Any) -> "Lanes":
        """A number or scalar with as many lanes as this."""
        lanes = other if isinstance(other, Lanes) else self._new(ir.Constant(self.element, other))
        return lanes.splat(self.count) if self.count and not lanes.count else lanes

    def splat(self, count: int) -> "Lanes":
        """A scalar in each of `count` lanes."""
        return pack([self]).pick([0] * count)

    def pick(self, lanes: Sequence[int], second: "Lanes | None" = None) -> "Lanes":
        """The given lanes of this vector followed by `second`."""
        mask = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
        return self._new(self.builder.shuffle_vector(self.value, (second or self).value, mask))

    def join(self, second: "Lanes") -> "Lanes":
        return self.pick(range(2 * self.count), second)

    def halves(self) -> tuple["Lanes", "Lanes"]:
        return self.pick(range(self.count // 2)), self.pick(range(self.count // 2, self.count))

    def lane(self, index: int) -> "Lanes":
        return self._new(self.builder.extract_element(self.value, I32(index)))

    def total(self) -> "Lanes":
        """The sum of the lanes, as a scalar."""
        if self.count == 1:
            return self.lane(0)
        low, high = self.halves()
        return (low + high).total()

    def to(self, conversion: str, element: Any) -> "Lanes":
        """Apply one of LLVM's conversions, such as "bitcast", "zext" or "sitofp"."""
        return self._new(getattr(self.builder, conversion)(self.value, self._typed(element)))

    def recut(self, element: Any) -> "Lanes":
        """The same integer bits, in lanes of another width."""
        return self._new(
            self.builder.bitcast(self.value, ir.VectorType(element, self.count * self.element.width // element.width))
        )

    def as_float(self, element: Any) -> "Lanes":
        """These floats in another width."""
        widths = (F16, F32, F64)
        return self.to("fpext" if widths.index(element) > widths.index(self.element) else "fptrunc", element)

    def choose(self, if_true: "Lanes", if_false: Any) -> "Lanes":
        """Select by this condition."""
        return self._new(self.builder.select(self.value, if_true.value, if_true.like(if_false).value))

    def call(self, intrinsic: str, *others: "Lanes") -> "Lanes":
        """An LLVM intrinsic whose arguments and result all have this type."""
        suffix = (f"v{self.count}" if self.count else "") + self.element.intrinsic_name
        signature = ir.FunctionType(self.value.type, [self.value.type] * (1 + len(others)))
        function = _declare(self.builder.module, signature, f"llvm.{intrinsic}.{suffix}")
        return self._new(self.builder.call(function, [self.value, *(other.value for other in others)]))

    def call_target(self, intrinsic: str, result: Any, *others: "Lanes") -> "Lanes":
        """An intrinsic of one kind of CPU, by its full name."""
        values = [self.value, *(other.value for other in others)]
        signature = ir.FunctionType(result, [value.type for value in values])
        return self._new(self.builder.call(_declare(self.builder.module, signature, intrinsic), values))

    def any(self) -> "Lanes":
        """Whether this condition holds in any lane."""
        mask = self.builder.bitcast(self.value, ir.IntType(self.count))
        return self._new(self.builder.icmp_unsigned("!=", mask, mask.type(0)))

    def load(self, element: Any, count: int = 0) -> "Lanes":
        """Read from this address, which need not be aligned."""
        loaded = ir.VectorType(element, count) if count else element
        return self._new(self.builder.load(self.builder.inttoptr(self.value, loaded.as_pointer()), align=1))

    def store(self, values: "Lanes", streaming: bool = False) -> None:
        """Write to this address. If `streaming`, it is aligned and the write bypasses the caches."""
        pointer = self.builder.inttoptr(self.value, values.value.type.as_pointer())
        store = self.builder.store(
            values.value, pointer, align=min(values.count * values.element.width // 8, 64) if streaming else 1
        )
        if streaming:
            store.set_metadata("nontemporal", self.builder.module.add_metadata([I32(1)]))

    def increment(self) -> "Lanes":
        """Add one to the counter at this address, and return what it held. It orders the memory of threads."""
        counter = self.to("inttoptr", I64.as_pointer()).value
        return self._new(self.builder.atomic_rmw("add", counter, I64(1), "acq_rel"))

    def allocate(self) -> "Lanes":
        """The address of this many bytes on the stack, aligned for any vector."""
        space = self.builder.alloca(I8, self.value)
        space.align = 64
        return self._new(space).to("ptrtoint", I64)

    def prefetch(self) -> None:
        """Start to read the cache line at this address, which need not be valid."""
        pointer = self.to("inttoptr", I8.as_pointer()).value
        signature = ir.FunctionType(ir.VoidType(), [pointer.type, I32, I32, I32])
        function = _declare(self.builder.module, signature, "llvm.prefetch.p0")
        self.builder.call(function, [pointer, I32(0), I32(3), I32(1)])

    def at_least(self, other: Any) -> "Lanes":
        """The greater of the two. A NaN in this one stays."""
        return Lanes.choose(self < other, self.like(other), self)

    def at_most(self, other: Any) -> "Lanes":
        return Lanes.choose(self > other, self.like(other), self)


def pack(scalars: Sequence[Lanes]) -> Lanes:
    """One vector of the scalars."""
    builder = scalars[0].builder
    vector = ir.Constant(ir.VectorType(scalars[0].element, len(scalars)), ir.Undefined)
    for index, scalar in enumerate(scalars):
        vector = builder.insert_element(vector, scalar.value, I32(index))
    return Lanes(builder, vector)


class Variable:
    """A value that changes inside loops and branches."""

    def __init__(self, initial: Lanes) -> None:
        self.builder = initial.builder
        with self.builder.goto_entry_block():  # only slots that are made there become registers
            self.slot = self.builder.alloca(initial.value.type)
        self.set(initial)

    def get(self) -> Lanes:
        return Lanes(self.builder, self.builder.load(self.slot))

    def set(self, value: Lanes) -> None:
        self.builder.store(value.value, self.slot)


def repeat(count: Lanes, body: Callable[[Lanes], None]) -> None:
    """Run `body(index)` `count` times. LLVM may not unroll it: that triples the compile time and gains nothing."""
    builder = count.builder
    before = builder.block
    test, work, done = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    index = Lanes(builder, builder.phi(count.element))
    builder.cbranch((index < count).value, work, done)
    builder.position_at_end(work)
    body(index)
    latch = builder.block
    index.value.add_incoming(count.element(0), before)
    index.value.add_incoming((index + 1).value, latch)
    builder.branch(test)
    builder.position_at_end(done)
    module = builder.module
    hints = [module.add_metadata([name]) for name in ("llvm.loop.unroll.disable", "llvm.loop.disable_nonforced")]
    # A loop's metadata must start with a reference to itself.
    identity = ir.MDValue(module, [], name=str(len(module.metadata)))
    identity.operands = (identity, *hints)
    latch.terminator.set_metadata("llvm.loop", identity)


def take_parts(ticket: Lanes, count: Lanes, body: Callable[[Lanes], None]) -> None:
    """Run `body(index)` for those of `range(count)` that this thread draws from the shared counter at `ticket`."""
    builder = count.builder
    draw, work, done = (builder.append_basic_block() for _ in range(3))
    builder.branch(draw)
    builder.position_at_end(draw)
    index = ticket.increment()
    builder.cbranch((index < count).value, work, done)
    builder.position_at_end(work)
    body(index)
    builder.branch(draw)
    builder.position_at_end(done)


def in_blocks(count: Lanes, block: int, body: Callable[[Lanes, int], None]) -> None:
    """Cover `range(count)` with `body(first, size)`: whole blocks, then at most one each of a half, a quarter..."""
    builder = count.builder
    repeat(count >> (block.bit_length() - 1), lambda index: body(index * block, block))
    with builder.if_then(((count & (block - 1)) > 0).value):
        for size in (1 << power for power in reversed(range(block.bit_length() - 1))):
            with builder.if_then(((count & size) > 0).value):
                body(count & -2 * size, size)
