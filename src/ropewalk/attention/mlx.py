"""Attention under a method on MLX arrays: tiles that run one after another for prompts, and few kernels for a token.

`mx.fast.scaled_dot_product_attention` gives no log-sum-exp, so it serves only the blocks that have one range.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import mlx.core as mx
import numpy as np

from ropewalk.attention import blocks
from ropewalk.attention.blocks import Backend, Part, Softmax, Tokens
from ropewalk.attention.call import Columns, by_sequence
from ropewalk.attention.method import END, Method, Range, Turn, ranges_of
from ropewalk.engines import generic
from ropewalk.engines.frameworks.mlx import FRAMEWORK
from ropewalk.engines.plan import Plan
from ropewalk.rope import Rope

_FLASH_QUERIES = 2048
"""Queries in one call of `mx.fast`, which builds all their logits for a head size that it has no kernel for."""

_DECODE_KEYS = 4096
"""A decoded token cuts no range that is shorter, since there more kernels would cost more than the memory saved."""


def _on_gpu() -> bool:
    return bool(mx.default_device().type == mx.gpu)


def attend(
    method: Method, rope: Rope, softmax: Softmax, columns: Columns, q: mx.array, k: mx.array, v: mx.array
) -> mx.array:
    """A checked call on `[B, H, S, D]` arrays."""
    out = mx.zeros((*q.shape[:3], v.shape[3]), q.dtype)
    sequences = by_sequence(columns.spans(len(q), k.shape[2]), q.shape[2])
    backend = _Backend(FRAMEWORK.space(q), softmax)
    for tokens, own, keys in sequences if out.size else ():
        found = _attend_sequence(backend, method, rope, tokens, q[own], k[keys], v[keys])
        if found.shape == out.shape:
            return found
        out[own] = found
    return out


def _attend_sequence(
    backend: "_Backend", method: Method, rope: Rope, tokens: Tokens, q: mx.array, k: mx.array, v: mx.array
) -> mx.array:
    skipped = start = tokens.keys - tokens.queries
    pieces = []
    while start < tokens.keys:
        block_start, stop = method.span(start)
        ranges, stop = ranges_of(method, rope, block_start), min(stop, start + _FLASH_QUERIES, tokens.keys)
        if _on_gpu() and ranges[0]._replace(keys=None, queries=None, gain=1) == Range(0, END):
            arrays = q[:, :, start - skipped : stop - skipped], k[:, :, :stop], v[:, :, :stop]
            run = backend.run if tokens.queries > 1 else lambda function, *arrays: function(*arrays)
            pieces.append(run(partial(_flash, backend, ranges[0]), *arrays))
        elif tokens.queries == 1:
            return _decode(backend.softmax, ranges, q, k, v)
        else:
            stop = tokens.keys
            pieces.append(mx.zeros((*q.shape[:2], stop - start, v.shape[3]), q.dtype))
            blocks.attend(backend, method, rope, Tokens(stop, stop - start), q[:, :, start - skipped :], k, v, pieces[-1])
        start = stop
    return mx.concatenate(pieces, axis=2)


class _Backend(Backend):
    """MLX starts any operation whose inputs are ready, and so would hold many tiles at once. Here each awaits the last."""

    _tile: Any = None
    _part: Any = None

    def tile(self, q: mx.array, k: mx.array) -> tuple[int, int]:
        queries, keys = super().tile(q, k)
        return (2 * queries, 4 * keys) if _on_gpu() else (queries, keys)

    def run(self, function: Callable[..., Any], *arrays: mx.array) -> Any:
        softmax = self.softmax

        # The backward pass computes the tile again. Only arguments get gradients there, so the sinks must be one.
        def tile(arrays: list[mx.array], sinks: mx.array | None) -> Any:
            self.softmax, self._part = softmax._replace(sinks=sinks), None
            return function(*arrays)

        self._tile = mx.checkpoint(tile)(_after(self._tile, *arrays), softmax.sinks)
        self.softmax = softmax
        return self._tile

    def part(self, q: mx.array, k: mx.array, v: mx.array, gain: float, sharpness: float, sight: Any) -> Part:
        q, k, v = _after(self._part, q, k, v)
        found = super().part(q, k, v, gain, sharpness, sight)
        self._part = found.values
        return found

    def largest(self, logits: mx.array) -> mx.array:
        return mx.stop_gradient(logits.max(axis=-1, keepdims=True))

    def merge(self, first: Part, second: Part) -> Part:
        found = super().merge(first, second)
        self._part = found.values
        return found


def _after(earlier: mx.array | None, *arrays: mx.array) -> list[mx.array]:
    return list(arrays) if earlier is None else list(mx.depends(list(arrays), [earlier]))


def _flash(backend: Backend, keys: Range, q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    """Queries that see all their keys as one range."""
    q, k = _turn(keys.queries, k.shape[2] - q.shape[2], q, q.dtype), _turn(keys.keys, 0, k, k.dtype)
    scale, mask = backend.softmax.scale * keys.gain, "causal" if q.shape[2] > 1 else None
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask, sinks=backend.softmax.sinks)


def _decode(softmax: Softmax, ranges: tuple[Range, ...], q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    """One query's logits are few, so those of all ranges go through one softmax, and the values are read in place."""
    (rows, heads, _, _), (_, groups, count, _) = q.shape, k.shape
    real, size = getattr(mx, generic.precision(q)), max(count // 8, _DECODE_KEYS)
    found, done = [], 0
    for keys in sorted(ranges, key=lambda keys: keys.start):
        start, stop = max(keys.start, 0 if keys.window is None else count - 1 - keys.window), min(keys.stop, count)
        if start >= stop:
            continue
        if start > done:
            found.append(mx.full((rows, groups, heads // groups, start - done), -math.inf, real))
        query = _turn(keys.queries, count - 1, q, real).reshape(rows, groups, heads // groups, -1)
        query, pieces = query * (softmax.scale * keys.gain * keys.sharpness), list[mx.array]()
        for first in range(start, stop, size):
            (piece,) = _after(pieces[-1] if pieces else None, k[:, :, first : min(first + size, stop)])
            pieces.append(query @ _turn(keys.keys, first, piece, real).swapaxes(2, 3))
        logits, done = mx.concatenate(pieces, axis=-1), stop
        if keys.sharpness != 1:
            logits = logits - (1 - 1 / keys.sharpness) * mx.logsumexp(logits, axis=-1, keepdims=True)
        found.append(logits)
    if softmax.sinks is not None:
        found.append(mx.broadcast_to(softmax.sinks.reshape(groups, -1, 1), (rows, groups, heads // groups, 1)))
    weights = mx.softmax(mx.concatenate(found, axis=-1), axis=-1)[..., :done]
    return (weights.astype(v.dtype) @ v[:, :, :done]).reshape(rows, heads, 1, -1)


def _turn(turn: Turn | None, first: int, x: mx.array, dtype: mx.Dtype) -> mx.array:
    """Tokens from position `first` on, turned. It takes three kernels, where calling the rope takes eighteen."""
    if turn is None:
        return x.astype(dtype)
    offset, plan = first - turn.origin, turn.rope._fixed()
    if x.dtype == mx.float64:
        return turn.rope(x, offset=offset, layout="bhsd")
    positions = mx.array([offset]) if x.shape[2] == 1 else mx.arange(offset, offset + x.shape[2])
    matrices = _matrices(positions[:, None, None], *_constants(plan))
    return _rotate(x, matrices, plan.geometry.start, plan.geometry.interleaved, str(dtype).rpartition(".")[2])


@lru_cache(maxsize=256)
def _constants(plan: Plan) -> tuple[mx.array, ...]:
    """The turns of each pair, and the quarter turns that make cosines into `generic.matrices`, laid out as those are."""
    turns, quarters = plan.turns[0].sum(axis=0)[:, None], np.array([[0, -1, 1, 0]], np.int64) << 62
    both = (turns, quarters) if plan.geometry.interleaved else (turns.T, quarters.T)
    return *map(mx.array, both), mx.array(float(plan.amplitudes[0]))


@partial(mx.compile, shapeless=True)
def _matrices(positions: mx.array, turns: mx.array, quarters: mx.array, amplitude: mx.array) -> mx.array:
    # The wrapping product drops the whole turns exactly.
    return amplitude * mx.cos((positions * turns + quarters).astype(mx.float32) * (2 * math.pi / 2**64))


@mx.compile
def _rotate(x: mx.array, matrices: mx.array, start: int, interleaved: bool, dtype: str) -> mx.array:
    turned: mx.array = generic.turn(FRAMEWORK.space(), x, matrices, start, interleaved, dtype)
    return turned
