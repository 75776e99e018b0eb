"""Attention under a method in JAX: loops over tiles, whose bounds are traced. No array of tokens by tokens exists.

`jax.nn.dot_product_attention` cannot serve for a tile. Its XLA form builds the whole score matrix, and all its forms
round the log-sum-exp to the dtype of the inputs, which in bfloat16 is too coarse to merge ranges by.

Below `_attend_rows`, the code is for one row. A tile of q is `[key heads, heads to each, tokens, channels]`, and one
of k or v lacks the second axis.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from ropewalk.attention.blocks import PartialAttention, Softmax
from ropewalk.attention.bounds import KeyBounds
from ropewalk.attention.method import Method
from ropewalk.attention.schedule import schedule_up_to
from ropewalk.engines import generic
from ropewalk.engines.decoding import HIDDEN, Schedule
from ropewalk.frameworks.jax import FRAMEWORK
from ropewalk.rope import Rope

_FEW_KEYS = 16
_INVALID = -1
"""Both bounds of a row whose traced ones are out of range. That cannot be reported from a device, so it becomes NaN."""


def attend(
    method: Method, rope: Rope, softmax: Softmax, bounds: KeyBounds, q: Array, k: Array, v: Array, layout: str = "bhsd"
) -> Array:
    """A checked call on arrays in `layout`. JAX has no views, so a change of layout would copy the whole cache."""
    KeyBounds(*(None if isinstance(x, jax.core.Tracer) else x for x in bounds)).spans(
        len(q), k.shape[layout.index("s")]
    )
    if 0 in (q.size, k.size, v.size):
        return jnp.zeros_like(q, shape=(*q.shape[:3], v.shape[3]))
    return _attend(method, rope, softmax.scale, layout, *bounds, q, k, v)  # type: ignore[no-any-return]


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _attend(method: Method, rope: Rope, scale: float, layout: str, padding: Any, lengths: Any, *arrays: Array) -> Any:
    rows = partial(_attend_rows, method, rope, scale, layout)
    sharding = jax.typeof(arrays[0]).sharding
    if sharding.mesh.explicit_axes:
        # On a mesh with explicit axes, every slice would otherwise have to be told how it is sharded.
        rows = jax.sharding.auto_axes(rows, axes=sharding.mesh.explicit_axes, out_sharding=sharding)
    return rows(padding, lengths, *arrays)


def _attend_rows(
    method: Method, rope: Rope, scale: float, layout: str, padding: Any, lengths: Any, *arrays: Any
) -> Any:
    queries, capacity = (x.shape[layout.index("s")] for x in arrays[:2])
    tiling = _Tiling.of(schedule_up_to(method, rope, capacity), scale, layout, queries, capacity)
    start, stop = (
        jnp.asarray(default if x is None else x).astype(int) for x, default in ((padding, 0), (lengths, capacity))
    )
    start, stop = (x.reshape(()) if x.size == 1 else x for x in (start, stop))
    valid = (jnp.minimum(start, stop) >= 0) & (jnp.maximum(start, stop) <= capacity)
    start, stop = jnp.where(valid, jnp.minimum(start, stop), _INVALID), jnp.where(valid, stop, _INVALID)
    return _differentiable(tiling, start, stop, *arrays)


class _RangeGroup(NamedTuple):
    """One range from each block, all of one kind (rotated, plain or short), so that their loop skips needless work."""

    ranges: dict[str, Any]
    """`[blocks]` for each field of `RANGE`, and for `which`, the index in the plan. A block may have an empty range."""
    key_tile: int
    turns_keys: bool
    turns_queries: bool


@dataclass(frozen=True, eq=False)
class _Tiling:
    """The static part of a call: its schedule and tile sizes."""

    schedule: Schedule
    stops: Any
    groups: list[_RangeGroup]
    queries: int
    query_tile: int
    capacity: int
    scale: float
    axis: int
    """The token axis of one row's q, k and v."""

    @classmethod
    def of(cls, schedule: Schedule, scale: float, layout: str, queries: int, capacity: int) -> "_Tiling":
        ranges, stops = schedule.ranges, np.minimum(schedule.stops, capacity).astype(np.int32)
        # A tile of queries ends with its block, so a longer one would be wasted.
        query_tile = min(queries, 128, max(int(np.diff(stops, prepend=0)[-2:].max()), 16))
        # On the CPU a tile stays in the cache. Elsewhere each step of a loop costs more, and tiles are few.
        key_tile = 256 if jax.default_backend() == "cpu" else max(capacity // (8 if query_tile == 1 else 32), 512)

        plan = schedule.plan
        turning = (plan.turns.any(axis=2) | (plan.amplitudes != 1)[:, None]).reshape(*ranges.shape, 2)
        extent = np.minimum(ranges["stop"], stops[:, None]) - ranges["start"]
        turned, short = turning[..., 0], extent <= _FEW_KEYS
        groups = []
        for alike, size in ((turned, key_tile), (~turned & ~short, key_tile), (~turned & short, _FEW_KEYS)):
            alike = alike & (extent > 0)
            for rank in range(alike.sum(axis=1).max()):
                chosen = alike & (alike.cumsum(axis=1) == rank + 1)
                which = chosen.argmax(axis=1) + np.arange(len(ranges)) * ranges.shape[1]
                found = ranges.ravel()[which]
                fields = {name: found[name] for name in found.dtype.names} | {"which": which}
                fields["stop"] = np.minimum(found["stop"], capacity) * chosen.any(axis=1)
                fields["window"] = np.minimum(found["window"], capacity)
                turns = turning[chosen].any(axis=0)
                groups.append(
                    _RangeGroup(fields, min(size, int(extent[chosen].max())), bool(turns[0]), bool(turns.any()))
                )
        return cls(schedule, stops, groups, queries, query_tile, capacity, scale, layout.index("s") - 1)

    def take(self, x: Array, index: Array, size: int) -> Array:
        """A tile of the tokens from `index` on."""
        # Without the barrier, XLA moves a cast of the tile out of its loop, and casts the whole array.
        x, index = lax.optimization_barrier((x, index))  # type: ignore[no-untyped-call]
        return jnp.moveaxis(lax.dynamic_slice_in_dim(x, index, size, self.axis), self.axis, 1)

    def take_queries(self, x: Array, queries: "_QueryTile", k: Array) -> Array:
        """A tile of q, with its heads in their groups. Queries that are not live are zero."""
        tile = jnp.where(queries.live[:, None], self.take(x, queries.place, self.query_tile), 0)
        return tile.reshape(k.shape[1 - self.axis], -1, *tile.shape[1:])

    def add(self, x: Array, tile: Array, index: Array) -> Array:
        """Add a tile to the tokens from `index` on, in place."""
        before = lax.dynamic_slice_in_dim(x, index, tile.shape[-2], self.axis)
        after = before + jnp.moveaxis(tile.reshape(-1, *tile.shape[-2:]), 1, self.axis)
        return lax.dynamic_update_slice_in_dim(x, after, index, self.axis)

    def cos_sin(self, which: Array, key_axis: Any, query_axis: Any, real: str) -> tuple[Array, Array]:
        """`[tokens, pairs]` tables for `[tokens]` positions on the two axes of a range."""
        space = FRAMEWORK.namespace()
        tables = generic.PlanArrays(*map(jnp.asarray, FRAMEWORK.plan_arrays(space, self.schedule.plan)))
        positions = generic.Positions(jnp.stack(jnp.broadcast_arrays(key_axis, query_axis)))
        return space.materialise(*generic.cos_sin(space, tables, positions, which, real))

    def rotate(self, x: Array, cos: Array, sin: Array) -> Any:
        """Rotate `[..., tokens, channels]`."""
        space, geometry = FRAMEWORK.namespace(), self.schedule.plan.geometry
        matrix = generic.matrices(space, cos, sin, geometry.interleaved)
        return generic.apply_rotation(space, x, matrix, geometry.start, geometry.interleaved, generic.precision(x))

    def by_channel(self, x: Array, outside: float) -> Array:
        """`[tokens, pairs]` as `[tokens, channels]`."""
        geometry = self.schedule.plan.geometry
        x = jnp.repeat(x, 2, axis=1) if geometry.interleaved else jnp.tile(x, 2)
        edges = geometry.start, geometry.head_dim - geometry.start - x.shape[1]
        return jnp.pad(x, ((0, 0), edges), constant_values=outside)


class _QueryTile(NamedTuple):
    """A tile of one row's queries, all in one block."""

    place: Array
    """Where it starts in q."""
    positions: Array
    live: Array
    """Which of them are real queries. The others only pad the tile."""
    block: Array
    padding: Array
    first: Array
    stop: Array
    """The live positions are `first <= i < stop`."""


@custom_vmap
def _max_over_vmap(steps: Array) -> Array:
    """Under vmap, all rows take as many steps as the longest. Otherwise each step would copy the loop's whole state."""
    return steps


_max_over_vmap.def_vmap(lambda size, batched, steps: (_max_over_vmap(steps.max()), False))


def _over_queries(tiling: _Tiling, start: Array, stop: Array, step: Callable[..., Any], state: Any) -> Any:
    """`state = step(tile, state)` for each tile of queries."""
    queries, size = tiling.queries, tiling.query_tile
    length, stops = stop - start, jnp.asarray(tiling.stops, start.dtype)

    def advance(carry: Any) -> Any:
        first, state = carry
        block = jnp.minimum((stops <= first).sum(), len(stops) - 1)
        end = jnp.minimum(jnp.minimum(first + size, stops[block]), length)
        index = jnp.minimum(first - (length - queries), queries - size)
        positions = length - queries + index + jnp.arange(size)
        live = (positions >= first) & (positions < end)
        return end, step(_QueryTile(index, positions, live, block, start, first, end), state)

    carry = jnp.maximum(length - queries, 0), state
    if queries == 1:
        return advance(carry)[1]
    return lax.while_loop(lambda carry: _max_over_vmap(length - carry[0]) > 0, advance, carry)[1]


class _KeyRange:
    """The keys of one range, as a tile of queries sees them."""

    def __init__(self, tiling: _Tiling, group: _RangeGroup, queries: _QueryTile, k: Array, v: Array) -> None:
        self.tiling, self.group, self.queries, self.k, self.v = tiling, group, queries, k, v
        self.real = generic.precision(k)
        self.range = {name: jnp.asarray(values)[queries.block] for name, values in group.ranges.items()}
        self.start = jnp.maximum(self.range["start"], queries.first - self.range["window"])
        self.stop = jnp.minimum(self.range["stop"], queries.stop)
        self.gain, self.sharpness, self.bias = (self.range[n].astype(self.real) for n in ("gain", "sharpness", "bias"))
        # The phase is linear, so all key tiles share one table, and each tile's first angle goes on the queries.
        if group.turns_keys:
            self.cos, self.sin = tiling.cos_sin(self.range["which"], jnp.arange(group.key_tile), 0, self.real)
            if tiling.query_tile == 1:
                self.cos, self.sin = tiling.by_channel(self.cos, 1), tiling.by_channel(self.sin, 0)

    def fold(self, step: Callable[..., Any], state: Any) -> Any:
        """`state = step(column, logits, k, v, state)` for each tile. `logits(q, k, v)` gives them and the values."""
        size, padding = self.group.key_tile, self.queries.padding

        def advance(index: Any, state: Any) -> Any:
            first = self.start + index * size
            column = jnp.minimum(padding + first, self.tiling.capacity - size)
            k, v = (self.tiling.take(x, column, size) for x in (self.k, self.v))
            return step(column, partial(self._logits, first, column - padding), k, v, state)

        return lax.fori_loop(0, _max_over_vmap((self.stop - self.start + size - 1) // size), advance, state)

    def _logits(self, first: Array, origin: Array, q: Array, k: Array, v: Array) -> tuple[Array, Array]:
        keys, own = origin + jnp.arange(k.shape[1]), self.queries.positions
        inside = (keys >= first) & (keys < self.stop)
        # Columns outside a row may hold NaN, which a weight of zero would not remove.
        k, v = (jnp.where(inside[:, None], x, 0).astype(self.real) for x in (k, v))
        q = q.astype(self.real) * (self.tiling.scale * self.gain * self.sharpness)
        if self.group.turns_queries:
            places = self.range["key_origin"] - origin, own - self.range["query_origin"]
            q = self.tiling.rotate(q, *self.tiling.cos_sin(self.range["which"], *places, self.real))
        behind = own[:, None] - keys
        seen = inside & (behind >= 0) & (behind <= self.range["window"])
        return jnp.where(seen, self._products(q, k), -jnp.inf), v

    def _products(self, q: Array, k: Array) -> Array:
        tiling = self.tiling
        if tiling.query_tile > 1:
            return jnp.einsum("ghqd,gkd->ghqk", q, tiling.rotate(k, self.cos, self.sin) if self.group.turns_keys else k)
        # For one query, the keys take all the time. XLA's CPU code is slow to transpose them, and slow to pair their
        # channels. So they are the left operand, and it is the query that goes back a quarter turn to meet the sines.
        if self.group.turns_keys:
            zero = jnp.zeros((1, tiling.schedule.plan.geometry.pairs), self.real)
            products = (k * self.cos) @ q[:, :, 0].mT + (k * self.sin) @ tiling.rotate(q, zero, zero - 1)[:, :, 0].mT
        else:
            products = k @ q[:, :, 0].mT
        return lax.optimization_barrier(products).mT[:, :, None]  # type: ignore[no-untyped-call,no-any-return]

    def attend(self, q: Array) -> PartialAttention:
        """Attention over these keys alone, by a running softmax."""

        def step(column: Array, logits_of: Callable[..., Any], k: Array, v: Array, state: Any) -> Any:
            top, total, values = state
            logits, v = logits_of(q, k, v)
            higher = jnp.maximum(top, logits.max(axis=-1, keepdims=True))
            more_values, more_total = _weighted(logits - higher, v)
            kept = jnp.exp(top - higher)
            return higher, total * kept + more_total, values * kept + more_values

        zero, zeros = (jnp.zeros_like(q, self.real, (*q.shape[:3], width)) for width in (1, self.v.shape[2]))
        top, total, values = self.fold(step, (zero + HIDDEN, zero, zeros))
        total = jnp.where(total == 0, 1, total)
        return PartialAttention(values / total, top + jnp.log(total))


def _weighted(logits: Array, v: Array) -> tuple[Array, Array]:
    weights = jnp.exp(logits)
    return jnp.einsum("ghqk,gkd->ghqd", weights, v), weights.sum(axis=-1, keepdims=True)


def _merge(ranges: list[_KeyRange], parts: list[PartialAttention]) -> Array:
    lse = jnp.stack([part.lse / keys.sharpness + keys.bias for keys, part in zip(ranges, parts, strict=True)])
    return (jax.nn.softmax(lse, axis=0) * jnp.stack([part.values for part in parts])).sum(axis=0)


def _forward(tiling: _Tiling, start: Array, stop: Array, q: Array, k: Array, v: Array) -> Any:
    def step(queries: _QueryTile, out: Array) -> Array:
        ranges = [_KeyRange(tiling, group, queries, k, v) for group in tiling.groups]
        tile = tiling.take_queries(q, queries, k)
        values = jnp.where(queries.live[:, None], _merge(ranges, [keys.attend(tile) for keys in ranges]), 0)
        return tiling.add(out, values.astype(q.dtype).view(bits), queries.place)

    # XLA's CPU code would convert a whole array of 16-bit floats for each tile. Their bits can be added to zero too.
    bits = "uint16" if q.itemsize == 2 else q.dtype
    out = jnp.where(stop == _INVALID, jnp.nan, jnp.zeros_like(q, shape=(*q.shape[:2], v.shape[2])))
    return _over_queries(tiling, start, stop, step, out.view(bits)).view(q.dtype)


def _backward(tiling: _Tiling, start: Array, stop: Array, q: Array, k: Array, v: Array, d_out: Array) -> Any:
    """As in flash attention, the logits of each tile are computed again."""
    real = generic.precision(q)

    def through_keys(
        tile: Array, part: PartialAttention, d_part: PartialAttention, column: Array, logits_of: Any, *rest: Any
    ) -> Any:
        def sums(*arrays: Array) -> tuple[Array, Array]:
            logits, values = logits_of(*arrays)
            return _weighted(logits - part.lse, values)

        *arrays, (d_tile, d_k, d_v) = rest
        d_total = d_part.lse - (d_part.values * part.values).sum(axis=-1, keepdims=True)
        more = jax.vjp(sums, tile, *(x.astype(real) for x in arrays))[1]((d_part.values, d_total))
        return d_tile + more[0], tiling.add(d_k, more[1], column), tiling.add(d_v, more[2], column)

    def step(queries: _QueryTile, gradients: Any) -> Any:
        tile, d_tile = (tiling.take_queries(x, queries, k).astype(real) for x in (q, d_out))
        ranges = [_KeyRange(tiling, group, queries, k, v) for group in tiling.groups]
        parts = [keys.attend(tile) for keys in ranges]
        (d_parts,) = jax.vjp(partial(_merge, ranges), parts)[1](d_tile)
        state = jnp.zeros_like(tile), *gradients[1:]
        for keys, part, d_part in zip(ranges, parts, d_parts, strict=True):
            state = keys.fold(partial(through_keys, tile, part, d_part), state)
        return tiling.add(gradients[0], state[0], queries.place), *state[1:]

    zeros = tuple(jnp.zeros_like(x, real) for x in (q, k, v))
    return tuple(x.astype(q.dtype) for x in _over_queries(tiling, start, stop, step, zeros))


def _by_row(function: Callable[..., Any], tiling: _Tiling, start: Array, stop: Array, *arrays: Array) -> Any:
    # Rows that share their columns share their slices, which would otherwise be gathers.
    axes = *[0 if start.ndim else None] * 2, *[0] * len(arrays)
    # A program may have made these strict for its own code.
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return jax.vmap(partial(function, tiling), axes)(start, stop, *arrays)


# A loop with traced bounds has no reverse mode of its own.
_differentiable = jax.custom_vjp(partial(_by_row, _forward), nondiff_argnums=(0,))
_differentiable.defvjp(
    lambda tiling, *arrays: (_by_row(_forward, tiling, *arrays), arrays),
    lambda tiling, arrays, d_out: (None, None, *_by_row(_backward, tiling, *arrays, d_out)),
)
