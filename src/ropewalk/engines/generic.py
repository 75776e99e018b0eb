"""The rotation over an array namespace, in two steps: compute cos and sin, then apply them.

It serves JAX, MLX, compilers, function transforms and devices that have no kernel of their own.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ropewalk.engines.phase import small_angle_cos_sin
from ropewalk.engines.plan import Geometry, Plan
from ropewalk.engines.shapes import Shapes, dtype_name
from ropewalk.engines.signature import ArraySpec, CallSignature, Scalars
from ropewalk.errors import RopeError


class Namespace:
    """An array library's operations: the module `xp` where all libraries agree, and a method where they differ."""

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

    def take(self, rows: Any, which: Any) -> Any:
        return rows[which]

    def join(self, parts: list[Any]) -> Any:
        return self.xp.concatenate(parts, axis=-1)

    def check_range(self, name: str, low: int, high: int) -> None:
        """Raise unless host integers from `low` to `high` fit the library's widest integer."""
        bits = 64 if self.int64 else 32
        if low < -(2 ** (bits - 1)) or high >= 2 ** (bits - 1):
            remedy = "" if self.int64 else ": enable jax_enable_x64"
            raise RopeError(f"{name} reaches {high if high >= -low else low}, which does not fit in int{bits}{remedy}")

    def widest_integers(self, name: str, whole: np.ndarray) -> np.ndarray:
        """Whole numbers in NumPy, cast to the library's widest integer dtype. Raises where they would wrap."""
        if whole.size:
            self.check_range(name, int(whole.min()), int(whole.max()))
        return np.asarray(whole, np.int64 if self.int64 else np.int32)

    def materialise(self, cos: Any, sin: Any) -> tuple[Any, Any]:
        """Stop a compiler from computing cos and sin again for every head."""
        return cos, sin


class PlanArrays(NamedTuple):
    """A plan as arrays of a namespace."""

    turns: Any
    """`[ropes, axes, pairs]` in int64; without int64, `[ropes, axes, 3, pairs]` signed digits of 32, 16 and 16 bits."""
    rates: Any
    amplitudes: Any

    @classmethod
    def of(cls, namespace: Namespace, plan: Plan) -> "PlanArrays":
        turns: Any = plan.turns
        if not namespace.int64:
            low = turns.astype(np.int16)
            middle = ((turns - low) >> 16).astype(np.int16)
            high = (turns - low - (middle.astype(np.int64) << 16)) >> 32
            turns = np.stack([high, middle, low], axis=2).astype(np.int32)
        real = np.float64 if namespace.float64 else np.float32
        return cls(*map(namespace.constant, (turns.copy(), plan.rates.astype(real), plan.amplitudes.astype(real))))


class Positions(NamedTuple):
    """Positions as `whole + fraction + steps`, where `steps` counts the tokens after an offset.

    The first two are `[axes or 1, ...]`, and any part may be None.
    """

    whole: Any
    fraction: Any = None
    steps: Any = None

    @classmethod
    def of(cls, namespace: Namespace, values: Any, shape: Sequence[int], steps: Any = None) -> "Positions":
        """From an array, or from host floats that arrive already split as (whole, fraction)."""
        if isinstance(values, tuple | list):
            return cls(values[0].reshape(shape), values[1].reshape(shape), steps)
        values = values.reshape(shape)
        if "int" in dtype_name(values.dtype):
            return cls(values, None, steps)
        if namespace.float64:
            return cls(None, namespace.cast(values, "float64"), steps)
        # Without float64, only the part below one position is left to float arithmetic.
        whole = namespace.xp.round(values)
        fits = namespace.xp.abs(whole) < 2.0 ** (63 if namespace.int64 else 31)
        fraction = namespace.xp.where(fits, values - whole, math.nan)
        return cls(namespace.cast(whole, "int64" if namespace.int64 else "int32"), fraction, steps)


def _phase(namespace: Namespace, whole: Any, steps: Any, turns: Any) -> Any:
    """The wrapping product of positions `[...]` and turns `[..., pairs]`: 64 bits of it, or the top 32."""
    if namespace.int64:
        whole = namespace.cast(whole, "int64")
        return (whole if steps is None else whole + steps)[..., None] * turns
    whole = whole if dtype_name(whole.dtype) == "uint32" else namespace.cast(whole, "int32")
    # Carried through 16-bit digits, an offset near 2**31 plus the steps does not wrap.
    low = namespace.cast(whole & 0xFFFF, "int32") + (0 if steps is None else steps)
    high = (namespace.cast(whole >> 16, "int32") + (low >> 16))[..., None]
    low = (low & 0xFFFF)[..., None]
    top, middle, bottom = (turns[..., digit, :] for digit in range(3))
    return top * ((high << 16) + low) + middle * high + (middle * low >> 16) + (bottom * high >> 16)


def reduce_angles(
    namespace: Namespace, tables: PlanArrays, positions: Positions, which: Any, real: str
) -> tuple[Any, Any]:
    """Each angle as a count of quarter turns and the radians left, both `[..., pairs]`."""
    whole, fraction, steps = positions
    axes = range(tables.rates.shape[1])

    def on(axis: int, array: Any) -> Any:
        return array[axis if array.shape[0] > 1 else 0]

    quarters = rest = None
    if whole is not None:
        first, *others = (
            _phase(namespace, on(axis, whole), steps, namespace.take(tables.turns[:, axis], which)) for axis in axes
        )
        phase, bits = sum(others, first), 64 if namespace.int64 else 32
        if bits == 64 and real == "float32":
            phase, bits = namespace.cast(phase >> 32, "int32"), 32
        # Masked before it is shifted, as one ONNX exporter turns a shift into a division that rounds towards zero.
        nearest = (phase + (1 << bits - 3)) & -(1 << bits - 2)
        quarters, rest = nearest >> bits - 2, namespace.cast(phase - nearest, real)
        if fraction is None:
            return quarters, rest * (2 * math.pi / 2**bits)
        rest = rest * 2.0**-bits
    elif steps is not None:
        fraction = fraction + steps
    turned = sum(on(axis, fraction)[..., None] * namespace.take(tables.rates[:, axis], which) for axis in axes)
    turned = turned - namespace.xp.round(turned) + (0 if rest is None else rest)
    more = namespace.xp.round(4 * turned)
    quarters = namespace.cast(more, "int32") + (0 if quarters is None else quarters)
    return quarters, namespace.cast((turned - 0.25 * more) * (2 * math.pi), real)


def cos_sin(namespace: Namespace, tables: PlanArrays, positions: Positions, which: Any, real: str) -> tuple[Any, Any]:
    """Step one: `amplitude * cos` and `amplitude * sin` in the dtype `real`, each `[..., pairs]`."""
    where = namespace.xp.where
    quarters, rest = reduce_angles(namespace, tables, positions, which, real)
    cos, sin = small_angle_cos_sin(rest, int(real[-2:]))
    amplitude = namespace.take(namespace.cast(tables.amplitudes, real)[:, None], which)
    signed = where((quarters & 2) == 0, amplitude, -amplitude)
    even = (quarters & 1) == 0
    return where(even, cos, -sin) * signed, where(even, sin, cos) * signed


def angles(namespace: Namespace, tables: PlanArrays, positions: Positions, real: str) -> Any:
    """The angles themselves in [-pi, pi], `[..., pairs]`."""
    quarters, rest = reduce_angles(namespace, tables, positions, 0, real)
    quarters = ((quarters + 1) & 3) - 1
    quarters = namespace.xp.where((quarters == 2) & (rest >= 0), -quarters, quarters)
    return namespace.cast(quarters, real) * (math.pi / 2) + rest


def table(
    namespace: Namespace, kind: str, shape: Sequence[int], dtype: str, tables: Sequence[Any], positions: Any
) -> tuple[Any, ...]:
    """The public `cos_sin` or `angles`, for positions that are read in `shape`."""
    where, real = Positions.of(namespace, positions, shape), "float64" if dtype == "float64" else "float32"
    if kind == "angles":
        return (angles(namespace, PlanArrays(*tables), where, real),)
    return tuple(namespace.cast(values, dtype) for values in cos_sin(namespace, PlanArrays(*tables), where, 0, real))


def matrices(namespace: Namespace, cos: Any, sin: Any, interleaved: bool) -> Any:
    """Each pair's rotation matrix, column by column: `[..., pairs, 4]` if interleaved, else `[..., 4, pairs]`."""
    return namespace.xp.stack([cos, sin, -sin, cos], axis=-1 if interleaved else -2)


def apply_rotation(namespace: Namespace, x: Any, matrix: Any, start: int, interleaved: bool, dtype: str) -> Any:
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
    first, second = (namespace.cast(part(paired, index, index + 1), dtype_name(matrix.dtype)) for index in (0, 1))
    turned = namespace.cast(first * part(matrix, 0, 2) + second * part(matrix, 2, 4), dtype).reshape(
        *x.shape[:-1], 2 * pairs
    )
    if whole:
        return turned
    return namespace.join(
        [namespace.cast(piece, dtype) for piece in (x[..., :start], turned, x[..., end:]) if piece.shape[-1]]
    )


def precision(array: Any) -> str:
    """The dtype of the arithmetic on an array."""
    return "float64" if dtype_name(array.dtype) == "float64" else "float32"


def rotate_by_angles(
    namespace: Namespace, arrays: Sequence[Any], angles: Any, head_axis: int, start: int, interleaved: bool
) -> tuple[Any, ...]:
    """Step two alone, from `angles` of the arrays' rank. As in GQA, each of their heads serves a group of heads."""
    shared = matrices(
        namespace, *namespace.materialise(namespace.xp.cos(angles), namespace.xp.sin(angles)), interleaved
    )

    def result(x: Any) -> Any:
        matrix, heads, groups = namespace.cast(shared, precision(x)), x.shape[head_axis], angles.shape[head_axis]
        if groups not in (1, heads):
            matrix = matrix[(*[slice(None)] * head_axis, namespace.arange(heads) // (heads // groups))]
        return apply_rotation(namespace, x, matrix, start, interleaved, dtype_name(x.dtype))

    return tuple(map(result, arrays))


def rotate(
    namespace: Namespace, geometry: Geometry, tables: PlanArrays, signature: CallSignature, shapes: Shapes,
    operands: Sequence[Any], scalars: Scalars,
) -> list[Any]:  # fmt: skip
    """Each array's result. The caller rounds it to its dtype, and applies the gain of a cache."""
    named = dict(zip(signature.names, operands, strict=True))
    steps = namespace.arange(shapes.seq)[None] if signature.step else None
    if signature.positions is not None:
        positions = Positions.of(namespace, named[signature.positions], shapes.per_token[signature.positions], steps)
    else:
        positions = Positions.of(namespace, scalars.offset, (1, 1, 1), steps)
    which, token_gain = 0, None
    if "which" in named:
        index = named["which"].reshape(shapes.per_token["which"][1:])
        # An index out of range cannot be reported from a device, so its token becomes NaN.
        known = (index >= 0) & (index <= min(geometry.ropes - 1, 2 ** (8 * index.itemsize - 1) - 1))
        which = namespace.cast(namespace.xp.where(known, index, 0), "int64" if namespace.int64 else "int32")
        token_gain = namespace.cast(namespace.xp.where(known, 1.0, math.nan), "float32")

    def spread(table: Any) -> Any:
        """`[b, s, n]` as an array that broadcasts against heads."""
        if signature.layout == "sbhd":
            table = table.swapaxes(0, 1)
        table = table[:, None] if signature.layout == "bhsd" else table[:, :, None]
        return table[0] if "t" in signature.layout else table

    rotations = {}
    for real in dict.fromkeys(precision(named[spec.source]) for spec in signature.specs if spec.rotates):
        cos, sin = namespace.materialise(*cos_sin(namespace, tables, positions, which, real))
        rotations[real] = matrices(namespace, spread(cos), spread(sin), geometry.interleaved)

    def result(index: int, spec: ArraySpec) -> Any:
        source = named[spec.source]
        real = precision(source)
        x = source if spec.rotates and spec.norm is None else namespace.cast(source, real)
        if "h" not in signature.layout:
            x = x.reshape(*x.shape[:-1], *shapes.heads[spec.source][2:])
        if spec.norm is not None:
            weight = namespace.cast(named[spec.norm], real) + scalars.norm_offset
            x = x * ((x * x).mean(axis=-1, keepdims=True) + scalars.eps) ** -0.5 * weight
        if spec.rotates:
            last = not (spec.scaled or spec.token_scaled or spec.cache) and token_gain is None
            x = apply_rotation(
                namespace,
                x,
                rotations[real],
                geometry.start,
                geometry.interleaved,
                dtype_name(source.dtype) if last else real,
            )
        if spec.token_scaled:
            x = x * spread(namespace.cast(named["q_scale"], real).reshape(*shapes.per_token["q_scale"][1:], 1))
        if token_gain is not None:
            x = x * spread(token_gain[..., None])
        if spec.scaled and spec.cache is None:
            x = x * scalars.gains[index]
        return x.reshape(source.shape)

    return [result(index, spec) for index, spec in enumerate(signature.specs)]
