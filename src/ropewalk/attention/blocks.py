"""Attention under a method, a tile of queries at a time, over any framework. No array of tokens by tokens exists.

Arrays are `[batch, heads, tokens, channels]`. Everything that decides the tiles is known on the host.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ropewalk.attention.method import Method, Range, Turn, ranges_of
from ropewalk.engines.decoding import HIDDEN
from ropewalk.engines.generic import Namespace, precision
from ropewalk.rope import Rope

Integers: TypeAlias = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Tokens:
    """One sequence without padding: the positions of its keys, and which of them each query attends to."""

    keys: int
    queries: int
    """How many of the last tokens have queries."""
    positions: Integers | None = None
    """`[axes or 1, keys]`, if they are not 0, 1, 2..."""
    visible: tuple[Integers, Integers] | None = None
    """For each query, its first key and the one after its last. By default, all keys up to itself."""
    causal: bool = True
    """False in an encoder, whose queries also attend to later keys."""

    @property
    def is_plain(self) -> bool:
        """Whether it is causal text and nothing else, which is what the kernels take."""
        return self.positions is None and self.visible is None and self.causal

    @cached_property
    def _progress(self) -> Integers:
        """The furthest position so far at each key. It never falls, though the positions in an image do."""
        assert self.positions is not None
        return np.maximum.accumulate(self.positions.max(axis=0))

    def position(self, index: int) -> int:
        """The largest position up to the key at `index`."""
        return index if self.positions is None else int(self._progress[index])

    def index(self, position: int) -> int:
        """How many keys come before a position."""
        return min(position, self.keys) if self.positions is None else int(self._progress.searchsorted(position))

    def visible_keys(self, queries: range, window: int | None) -> tuple[Integers, Integers]:
        """For each query, its first key and the one after its last. `queries` are indices among the keys."""
        own = np.arange(queries.start, queries.stop)
        if self.visible is None:
            first, last = np.zeros_like(own), own + 1 if self.causal else np.full_like(own, self.keys)
        else:
            first, last = (bound[own - (self.keys - self.queries)] for bound in self.visible)
        return first if window is None else np.maximum(first, own - window), last


class Softmax(NamedTuple):
    """A model's softmax options."""

    scale: float
    cap: float | None = None
    """Logits become `cap * tanh(s / cap)`."""
    sinks: Any = None
    """`[heads]`: a learned logit that takes its share of the softmax and adds no value."""
    dropout: Callable[[Any], Any] | None = None


class PartialAttention(NamedTuple):
    """Attention over some of the keys."""

    values: Any
    """`[B, H, Q, channels]`, normalised over these keys alone."""
    lse: Any
    """`[B, H, Q, 1]`: the log-sum-exp of their logits."""


class Backend:
    """One tile's arithmetic in plain operations. A framework with flash attention overrides `attend_keys`."""

    def __init__(self, space: Namespace, softmax: Softmax) -> None:
        self.space, self.softmax = space, softmax

    def tile_sizes(self, q: Any, k: Any) -> tuple[int, int]:
        """How many queries and keys to take at once. Their logits should take less memory than the keys."""
        return 128, max(k.shape[2] * k.shape[1] * k.shape[3] // (2048 * q.shape[1]), 128)

    def compute_tile(self, function: Callable[..., Any], *arrays: Any) -> Any:
        """`function(*arrays)` for one tile of queries. A framework overrides it to checkpoint the tile."""
        return function(*arrays)

    def attend_keys(
        self, q: Any, k: Any, v: Any, gain: float, sharpness: float, visible: tuple[Any, Any] | None
    ) -> PartialAttention:
        """Attention with the logits times `sharpness`. `visible` is None if every query sees every key."""
        space, xp, real = self.space, self.space.xp, precision(q)
        (batch, heads, count, _), (_, groups, keys, _) = q.shape, k.shape
        # The heads that share a key head are folded into the query axis, so that keys are never repeated.
        folded = space.cast(q, real).reshape(batch, groups, -1, q.shape[3]) * (self.softmax.scale * gain)
        logits = (folded @ space.cast(k, real).swapaxes(2, 3)).reshape(batch, heads, count, keys)
        if cap := self.softmax.cap:
            logits = cap * xp.tanh(logits / cap)
        if sharpness != 1:
            logits = logits * sharpness
        if visible is not None:
            first, last = (space.constant(bound.astype(np.int32))[:, None] for bound in visible)
            key = space.arange(keys)
            logits = xp.where((key >= first) & (key < last), logits, HIDDEN)
        top = self.row_max(logits)
        weights = xp.exp(logits - top)
        total = weights.sum(axis=-1, keepdims=True)
        if self.softmax.dropout is not None:
            weights = self.softmax.dropout(weights)
        values = weights.reshape(batch, groups, -1, keys) @ space.cast(v, real)
        return PartialAttention(values.reshape(batch, heads, count, -1) / total, top + xp.log(total))

    def row_max(self, logits: Any) -> Any:
        """The maximum over the last axis, which is kept."""
        return logits.max(axis=-1, keepdims=True)

    def merge(self, first: PartialAttention, second: PartialAttention) -> PartialAttention:
        """One softmax over the keys of both."""
        lse = self.space.xp.logaddexp(first.lse, second.lse)
        return PartialAttention(
            first.values + (second.values - first.values) * self.space.xp.exp(second.lse - lse), lse
        )


def attend(backend: Backend, method: Method, rope: Rope, tokens: Tokens, q: Any, k: Any, v: Any, out: Any) -> None:
    """Write the attention of `q` to `out`. The rows of the batch all hold sequences like `tokens`."""
    query_tile, key_tile = backend.tile_sizes(q, k)
    skipped = start = tokens.keys - tokens.queries
    total = None if tokens.causal else tokens.position(tokens.keys - 1) + 1
    while start < tokens.keys:
        block_start, block_stop = method.span(tokens.position(start), total)
        stop = min(tokens.index(block_stop), start + query_tile)
        ranges = ranges_of(method, rope, block_start, total)
        tile = partial(_attend_tile, backend, tokens, range(start, stop), ranges, key_tile)
        rows = slice(start - skipped, stop - skipped)
        out[:, :, rows] = backend.compute_tile(tile, q[:, :, rows], k, v)
        start = stop


def _attend_tile(
    backend: Backend, tokens: Tokens, queries: range, ranges: tuple[Range, ...], key_tile: int, q: Any, k: Any, v: Any
) -> Any:
    def parts(keys: Range) -> Iterator[PartialAttention]:
        first, last = tokens.visible_keys(queries, keys.window)
        turned = _turn_queries(backend.space, tokens, keys, queries, q)
        for start, stop, whole in _key_tiles(tokens.index(keys.start), tokens.index(keys.stop), first, last, key_tile):
            tile = _turn(backend.space, tokens, keys.keys, range(start, stop), k[:, :, start:stop])
            visible = None if whole else (first - start, last - start)
            yield backend.attend_keys(turned, tile, v[:, :, start:stop], keys.gain, keys.sharpness, visible)

    def merged() -> Iterator[PartialAttention]:
        for keys in ranges:
            if (part := next(pieces := parts(keys), None)) is not None:
                part = reduce(backend.merge, pieces, part)
                yield (
                    part
                    if (keys.sharpness, keys.bias) == (1, 0)
                    else PartialAttention(part.values, part.lse / keys.sharpness + keys.bias)
                )

    values, lse = reduce(backend.merge, merged())
    if (sinks := backend.softmax.sinks) is not None:
        xp = backend.space.xp
        values = values * xp.exp(lse - xp.logaddexp(lse, backend.space.cast(sinks, precision(q))[:, None, None]))
    return values


def _key_tiles(start: int, stop: int, first: Integers, last: Integers, size: int) -> Iterator[tuple[int, int, bool]]:
    """Tiles of the keys from `start` to `stop` that any query sees, and whether all queries see all of one."""
    start, stop = max(start, int(first.min())), min(stop, int(last.max()))
    # The first query's own key goes with the causal margin, which makes that square.
    shared = int(first.max()), int(last.min()) - (last.min() < last.max())
    inner = [min(max(edge, start), stop) for edge in shared] if shared[0] < shared[1] else [start, start]
    for low, high, whole in ((start, inner[0], False), (inner[0], inner[1], True), (inner[1], stop, False)):
        count = -(-(high - low) // size)
        for index in range(count):
            yield low + (high - low) * index // count, low + (high - low) * (index + 1) // count, whole


def _turn(space: Namespace, tokens: Tokens, turn: Turn | None, which: range, x: Any) -> Any:
    if turn is None:
        return x
    if tokens.positions is None:
        return turn.rope(x, offset=which.start - turn.origin, layout="bhsd")
    return _rotate(space, turn.rope, tokens.positions[:, which.start : which.stop] - turn.origin, x)


def _turn_queries(space: Namespace, tokens: Tokens, keys: Range, queries: range, q: Any) -> Any:
    if keys.queries is None and keys.keys is not None and tokens.positions is not None:
        # In a long video the spatial axes lag behind. There a query moves with the keys, or they would overtake it.
        behind = np.minimum(tokens.positions[:, queries.start : queries.stop] - keys.keys.origin, 0)
        if tokens.causal and behind.any():
            return _rotate(space, keys.keys.rope, behind, q)
    return _turn(space, tokens, keys.queries, queries, q)


def _rotate(space: Namespace, rope: Rope, positions: Integers, x: Any) -> Any:
    where = positions[0] if len(positions) == 1 else positions[:, None]
    return rope(x, positions=space.constant(space.widest_integers("positions", where)), layout="bhsd")
