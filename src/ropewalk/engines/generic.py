"""The rotation over an array namespace, in two steps: cos and sin, then the turn.

It serves JAX, MLX, compilers, function transforms and devices that have no kernel of their own.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ropewalk.engines.form import Form, Numbers, Stream
from ropewalk.engines.phase import near_zero
from ropewalk.engines.plan import Geometry, Plan
from ropewalk.engines.shapes import Shapes, dtype_name
from ropewalk.errors import RopeError


class Namespace:
    """An array library. `xp` supplies what the libraries spell alike, and the methods the rest."""

    def __init__(self, xp: Any, *, int64: bool = True, float64: bool = True) -> None:
        self.xp = xp
        self.int64 = int64
        self.float64 = float64

    def cast(self, array: Any, dtype: str) -> Any:
        return array.astype(getattr(self.xp, dtype))

    def constant(self, values: Any) -> Any:
        return self.xp.asarray(values)

    def arange(self, count: int) -> Any:
        return self.xp.arange(count)

    def pick(self, rows: Any, which: Any) -> Any:
        return rows[which]

    def join(self, parts: list[Any]) -> Any:
        return self.xp.concatenate(parts, axis=-1)

    def check_range(self, name: str, low: int, high: int) -> None:
        """Raise unless host integers from `low` to `high` fit the library's widest integer."""
        bits = 64 if self.int64 else 32
        if low < -(2 ** (bits - 1)) or high >= 2 ** (bits - 1):
            remedy = "" if self.int64 else ": enable jax_enable_x64"
            raise RopeError(f"{name} reaches {high if high >= -low else low}, which does not fit in int{bits}{remedy}")

    def fitted(self, name: str, whole: np.ndarray) -> np.ndarray:
        """Whole numbers on the host in the library's widest integer: refused rather than wrapped."""
        if whole.size:
            self.check_range(name, int(whole.min()), int(whole.max()))
        return np.asarray(whole, np.int64 if self.int64 else np.int32)

    def materialise(self, cos: Any, sin: Any) -> tuple[Any, Any]:
        """Stop a compiler from computing cos and sin again for every head."""
        return cos, sin


class Tables(NamedTuple):
    """A plan as arrays of a namespace."""

    turns: Any
    """`[ropes, axes, pairs]` in int64; without int64, `[ropes, axes, 3, pairs]` signed digits of 32, 16 and 16 bits."""
    rates: Any
    amplitudes: Any

    @classmethod
    def of(cls, space: Namespace, plan: Plan) -> "Tables":
        turns: Any = plan.turns
        if not space.int64:
            low = turns.astype(np.int16)
            middle = ((turns - low) >> 16).astype(np.int16)
            high = (turns - low - (middle.astype(np.int64) << 16)) >> 32
            turns = np.stack([high, middle, low], axis=2).astype(np.int32)
        real = np.float64 if space.float64 else np.float32
        return cls(*map(space.constant, (turns.copy(), plan.rates.astype(real), plan.amplitudes.astype(real))))


class Positions(NamedTuple):
    """Positions as `whole + fraction + steps`. Arrays are `[axes or 1, ...]`, and any part may be None."""

    whole: Any
    fraction: Any = None
    steps: Any = None

    @classmethod
    def of(cls, space: Namespace, values: Any, shape: Sequence[int], steps: Any = None) -> "Positions":
        """From an array, or from host floats that arrive already split as (whole, fraction)."""
        if isinstance(values, tuple | list):
            return cls(values[0].reshape(shape), values[1].reshape(shape), steps)
        values = values.reshape(shape)
        if "int" in dtype_name(values.dtype):
            return cls(values, None, steps)
        if space.float64:
            return cls(None, space.cast(values, "float64"), steps)
        # Without float64, only the part below one position is left to float arithmetic.
        whole = space.xp.round(values)
        fits = space.xp.abs(whole) < 2.0 ** (63 if space.int64 else 31)
        fraction = space.xp.where(fits, values - whole, math.nan)
        return cls(space.cast(whole, "int64" if space.int64 else "int32"), fraction, steps)


def _phase(space: Namespace, whole: Any, steps: Any, turns: Any) -> Any:
    """The wrapping product of positions `[...]` and turns `[..., pairs]`: 64 bits of it, or the top 32."""
    if space.int64:
        whole = space.cast(whole, "int64")
        return (whole if steps is None else whole + steps)[..., None] * turns
    whole = whole if dtype_name(whole.dtype) == "uint32" else space.cast(whole, "int32")
    # Carried through 16-bit digits, an offset near 2**31 plus the steps does not wrap.
    low = space.cast(whole & 0xFFFF, "int32") + (0 if steps is None else steps)
    high = (space.cast(whole >> 16, "int32") + (low >> 16))[..., None]
    low = (low & 0xFFFF)[..., None]
    top, middle, bottom = (turns[..., digit, :] for digit in range(3))
    return top * ((high << 16) + low) + middle * high + (middle * low >> 16) + (bottom * high >> 16)


def reduce(space: Namespace, tables: Tables, positions: Positions, which: Any, real: str) -> tuple[Any, Any]:
    """Each angle as a count of quarter turns and the radians left, both `[..., pairs]`."""
    whole, fraction, steps = positions
    axes = range(tables.rates.shape[1])

    def on(axis: int, array: Any) -> Any:
        return array[axis if array.shape[0] > 1 else 0]

    quarters = rest = None
    if whole is not None:
        first, *others = (
            _phase(space, on(axis, whole), steps, space.pick(tables.turns[:, axis], which)) for axis in axes
        )
        phase, bits = sum(others, first), 64 if space.int64 else 32
        if bits == 64 and real == "float32":
            phase, bits = space.cast(phase >> 32, "int32"), 32
        # Masked before it is shifted, as one ONNX exporter turns a shift into a division that rounds towards zero.
        nearest = (phase + (1 << bits - 3)) & -(1 << bits - 2)
        quarters, rest = nearest >> bits - 2, space.cast(phase - nearest, real)
        if fraction is None:
            return quarters, rest * (2 * math.pi / 2**bits)
        rest = rest * 2.0**-bits
    elif steps is not None:
        fraction = fraction + steps
    turned = sum(on(axis, fraction)[..., None] * space.pick(tables.rates[:, axis], which) for axis in axes)
    turned = turned - space.xp.round(turned) + (0 if rest is None else rest)
    more = space.xp.round(4 * turned)
    quarters = space.cast(more, "int32") + (0 if quarters is None else quarters)
    return quarters, space.cast((turned - 0.25 * more) * (2 * math.pi), real)


def cos_sin(space: Namespace, tables: Tables, positions: Positions, which: Any, real: str) -> tuple[Any, Any]:
    """Step one: `amplitude * cos` and `amplitude * sin` in the dtype `real`, each `[..., pairs]`."""
    where = space.xp.where
    quarters, rest = reduce(space, tables, positions, which, real)
    cos, sin = near_zero(rest, int(real[-2:]))
    amplitude = space.pick(space.cast(tables.amplitudes, real)[:, None], which)
    signed = where((quarters & 2) == 0, amplitude, -amplitude)
    even = (quarters & 1) == 0
    return where(even, cos, -sin) * signed, where(even, sin, cos) * signed


def angles(space: Namespace, tables: Tables, positions: Positions, real: str) -> Any:
    """The angles themselves in [-pi, pi], `[..., pairs]`."""
    quarters, rest = reduce(space, tables, positions, 0, real)
    quarters = ((quarters + 1) & 3) - 1
    quarters = space.xp.where((quarters == 2) & (rest >= 0), -quarters, quarters)
    return space.cast(quarters, real) * (math.pi / 2) + rest


def table(
    space: Namespace, kind: str, shape: Sequence[int], dtype: str, tables: Sequence[Any], positions: Any
) -> tuple[Any, ...]:
    """The public `cos_sin` or `angles`, for positions that are read in `shape`."""
    where, real = Positions.of(space, positions, shape), "float64" if dtype == "float64" else "float32"
    if kind == "angles":
        return (angles(space, Tables(*tables), where, real),)
    return tuple(space.cast(values, dtype) for values in cos_sin(space, Tables(*tables), where, 0, real))


def matrices(space: Namespace, cos: Any, sin: Any, interleaved: bool) -> Any:
    """Each pair's rotation matrix, column by column: `[..., pairs, 4]` if interleaved, else `[..., 4, pairs]`."""
    return space.xp.stack([cos, sin, -sin, cos], axis=-1 if interleaved else -2)


def turn(space: Namespace, x: Any, matrix: Any, start: int, interleaved: bool, dtype: str) -> Any:
    """Step two: rotate heads `[..., head_dim]` from channel `start` on, by `matrices` that broadcast against them.

    The casts from `x` and to `dtype` stand right beside the arithmetic, as MLX does not fuse across a reshape.
    """

    def part(array: Any, begin: int, end: int) -> Any:
        return array[..., begin:end] if interleaved else array[..., begin:end, :]

    pairs = matrix.shape[-2 if interleaved else -1]
    end = start + 2 * pairs
    whole = end - start == x.shape[-1]
    paired = (x if whole else x[..., start:end]).reshape(*x.shape[:-1], *((pairs, 2) if interleaved else (2, pairs)))
    # Broadcasting gives both halves in one pass, where concatenating them would cost XLA a second.
    first, second = (space.cast(part(paired, index, index + 1), dtype_name(matrix.dtype)) for index in (0, 1))
    turned = space.cast(first * part(matrix, 0, 2) + second * part(matrix, 2, 4), dtype).reshape(
        *x.shape[:-1], 2 * pairs
    )
    if whole:
        return turned
    return space.join([space.cast(piece, dtype) for piece in (x[..., :start], turned, x[..., end:]) if piece.shape[-1]])


def precision(array: Any) -> str:
    """The dtype of the arithmetic on an array."""
    return "float64" if dtype_name(array.dtype) == "float64" else "float32"


def turn_by(
    space: Namespace, arrays: Sequence[Any], angles: Any, head_axis: int, start: int, interleaved: bool
) -> tuple[Any, ...]:
    """Step two alone, from `angles` of the arrays' rank. Each of their heads serves a run of an array's heads."""
    shared = matrices(space, *space.materialise(space.xp.cos(angles), space.xp.sin(angles)), interleaved)

    def result(x: Any) -> Any:
        matrix, heads, groups = space.cast(shared, precision(x)), x.shape[head_axis], angles.shape[head_axis]
        if groups not in (1, heads):
            matrix = matrix[(*[slice(None)] * head_axis, space.arange(heads) // (heads // groups))]
        return turn(space, x, matrix, start, interleaved, dtype_name(x.dtype))

    return tuple(map(result, arrays))


def run(
    space: Namespace, geometry: Geometry, tables: Tables, form: Form, shapes: Shapes, operands: Sequence[Any],
    numbers: Numbers,
) -> list[Any]:  # fmt: skip
    """Each stream's result, which the caller rounds to its dtype, and without a gain that is meant for a cache."""
    named = dict(zip(form.names, operands, strict=True))
    steps = space.arange(shapes.seq)[None] if form.step else None
    if form.positions is not None:
        positions = Positions.of(space, named[form.positions], shapes.per_token[form.positions], steps)
    else:
        positions = Positions.of(space, numbers.offset, (1, 1, 1), steps)
    which, token_gain = 0, None
    if "which" in named:
        index = named["which"].reshape(shapes.per_token["which"][1:])
        # An index out of range cannot be reported from a device, so its token becomes NaN.
        known = (index >= 0) & (index <= min(geometry.ropes - 1, 2 ** (8 * index.itemsize - 1) - 1))
        which = space.cast(space.xp.where(known, index, 0), "int64" if space.int64 else "int32")
        token_gain = space.cast(space.xp.where(known, 1.0, math.nan), "float32")

    def spread(table: Any) -> Any:
        """`[b, s, n]` as an array that broadcasts against heads."""
        if form.layout == "sbhd":
            table = table.swapaxes(0, 1)
        table = table[:, None] if form.layout == "bhsd" else table[:, :, None]
        return table[0] if "t" in form.layout else table

    rotations = {}
    for real in dict.fromkeys(precision(named[stream.source]) for stream in form.streams if stream.rotates):
        cos, sin = space.materialise(*cos_sin(space, tables, positions, which, real))
        rotations[real] = matrices(space, spread(cos), spread(sin), geometry.interleaved)

    def result(index: int, stream: Stream) -> Any:
        source = named[stream.source]
        real = precision(source)
        x = source if stream.rotates and stream.norm is None else space.cast(source, real)
        if "h" not in form.layout:
            x = x.reshape(*x.shape[:-1], *shapes.heads[stream.source].sizes[2:])
        if stream.norm is not None:
            weight = space.cast(named[stream.norm], real) + numbers.norm_offset
            x = x * ((x * x).mean(axis=-1, keepdims=True) + numbers.eps) ** -0.5 * weight
        if stream.rotates:
            last = not (stream.scaled or stream.token_scaled or stream.cache) and token_gain is None
            x = turn(
                space,
                x,
                rotations[real],
                geometry.start,
                geometry.interleaved,
                dtype_name(source.dtype) if last else real,
            )
        if stream.token_scaled:
            x = x * spread(space.cast(named["q_scale"], real).reshape(*shapes.per_token["q_scale"][1:], 1))
        if token_gain is not None:
            x = x * spread(token_gain[..., None])
        if stream.scaled and stream.cache is None:
            x = x * numbers.gains[index]
        return x.reshape(source.shape)

    return [result(index, stream) for index, stream in enumerate(form.streams)]
