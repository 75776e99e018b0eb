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
from ropewalk.attention.blocks import Backend, PartialAttention, Softmax, Tokens
from ropewalk.attention.bounds import KeyBounds, by_sequence
from ropewalk.attention.method import END, Method, Range, Turn, ranges_of
from ropewalk.engines import generic
from ropewalk.engines.plan import Plan, derive
from ropewalk.engines.shapes import dtype_name
from ropewalk.frameworks.mlx import FRAMEWORK
from ropewalk.rope import Rope

_FLASH_QUERIES = 2048
"""Queries in one call of `mx.fast`, which builds all their logits for a head size that it has no kernel for."""


def _on_gpu() -> bool:
    return bool(mx.default_device().type == mx.gpu)


def _decode_tile() -> int:
    """How many keys are rotated at once in decoding. A GPU pays for each kernel, and the CPU for each cosine."""
    return 4096 if _on_gpu() else 512


def attend(
    method: Method, rope: Rope, softmax: Softmax, bounds: KeyBounds, q: mx.array, k: mx.array, v: mx.array
) -> mx.array:
    """A checked call on `[B, H, S, D]` arrays."""
    out = mx.zeros((*q.shape[:3], v.shape[3]), q.dtype)
    sequences = by_sequence(bounds.spans(len(q), k.shape[2]), q.shape[2])
    for tokens, own, keys in sequences if out.size else ():
        found = (_attend_token if tokens.queries == 1 else _attend_prompt)(
            method, rope, softmax, q[own], k[keys], v[keys]
        )
        if found.shape == out.shape:
            return found
        out[own] = found
    return out


def _takes_flash(ranges: tuple[Range, ...]) -> bool:
    """On the CPU, `mx.fast` is no kernel but the plain formula, with its logits in the dtype of the inputs."""
    return _on_gpu() and ranges[0]._replace(keys=None, queries=None, gain=1) == Range(0, END)


def _attend_token(method: Method, rope: Rope, softmax: Softmax, q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    ranges = ranges_of(method, rope, method.span(k.shape[2] - 1)[0])
    return _flash(softmax, ranges[0], q, k, v) if _takes_flash(ranges) else _decode(softmax, ranges, q, k, v)


def _attend_prompt(method: Method, rope: Rope, softmax: Softmax, q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    count, backend = k.shape[2], _Backend(softmax, mx.zeros((*q.shape[:3], v.shape[3]), q.dtype))
    skipped = start = count - q.shape[2]
    while start < count:
        block_start, stop = method.span(start)
        ranges, stop = ranges_of(method, rope, block_start), min(stop, start + _FLASH_QUERIES, count)
        if not _takes_flash(ranges):
            blocks.attend(
                backend, method, rope, Tokens(count, count - start), q[:, :, start - skipped :], k, v, backend
            )
            break
        arrays = q[:, :, start - skipped : stop - skipped], k[:, :, :stop], v[:, :, :stop]
        backend.append(backend.compute_tile(partial(backend.flash, ranges[0]), *arrays))
        start = stop
    # The result's graph refers to the backend. Were the backend to refer to the result, neither would be freed.
    out: mx.array = vars(backend).pop("out")
    return out


class _Backend(Backend):
    """Makes each tile depend on the one before, since MLX starts all ready operations and would hold them all at once.

    To see each tile's result, it also stands in for the output array, which is written in order.
    """

    def __init__(self, softmax: Softmax, out: mx.array) -> None:
        super().__init__(FRAMEWORK.namespace(out), softmax)
        self.out, self._done = out, 0
        self._part: list[mx.array] = []
        self._gradients: list[mx.array] = []

    def append(self, values: mx.array) -> None:
        self.out[:, :, self._done : self._done + values.shape[2]] = values
        self._done += values.shape[2]

    def __setitem__(self, where: Any, values: mx.array) -> None:
        self.append(values)

    def tile_sizes(self, q: mx.array, k: mx.array) -> tuple[int, int]:
        queries, keys = super().tile_sizes(q, k)
        return (2 * queries, 4 * keys) if _on_gpu() else (queries, keys)

    def compute_tile(self, function: Callable[..., Any], *arrays: mx.array) -> Any:
        softmax, gradients = self.softmax, self._gradients

        # Only arguments get gradients, so the sinks must be one.
        def tile(q: mx.array, k: mx.array, v: mx.array, sinks: mx.array | None = None) -> Any:
            self.softmax, self._part = softmax._replace(sinks=sinks), []
            values = function(q, k, v)
            self.softmax, self._part = softmax, []
            return values

        # As `mx.checkpoint` does, the backward pass computes the tile again, but here only once its turn has come.
        def backward(primals: list[mx.array], cotangent: mx.array, output: mx.array) -> tuple[mx.array, ...]:
            gradients[:] = mx.vjp(tile, _after([cotangent, *gradients], *primals), [cotangent])[1]
            return tuple(gradients)

        recomputed = mx.custom_function(tile)
        recomputed.vjp(backward)
        sinks = [] if softmax.sinks is None else [softmax.sinks]
        return recomputed(*_after([self.out] if self._done else [], *arrays), *sinks)

    def flash(self, keys: Range, q: mx.array, k: mx.array, v: mx.array) -> mx.array:
        return _flash(self.softmax, keys, q, k, v)

    def attend_keys(
        self, q: mx.array, k: mx.array, v: mx.array, gain: float, sharpness: float, visible: Any
    ) -> PartialAttention:
        q, k, v = _after(self._part, q, k, v)
        found = super().attend_keys(q, k, v, gain, sharpness, visible)
        self._part = [found.values]
        return found

    def row_max(self, logits: mx.array) -> mx.array:
        return mx.stop_gradient(logits.max(axis=-1, keepdims=True))

    def merge(self, first: PartialAttention, second: PartialAttention) -> PartialAttention:
        found = super().merge(first, second)
        self._part = [found.values]
        return found


def _after(earlier: list[mx.array], *arrays: mx.array) -> list[mx.array]:
    """`arrays`, not to be used before `earlier` has been computed."""
    return list(mx.depends(list(arrays), earlier) if earlier else arrays)


def _flash(softmax: Softmax, keys: Range, q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    """Queries that see all their keys as one range."""
    q, k = _turn(keys.queries, k.shape[2] - q.shape[2], q, q.dtype), _turn(keys.keys, 0, k, k.dtype)
    scale, mask = softmax.scale * keys.gain, "causal" if q.shape[2] > 1 else None
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask, sinks=softmax.sinks)


def _decode(softmax: Softmax, ranges: tuple[Range, ...], q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    """One query's logits are few, so those of all ranges go through one softmax, and the values are read in place."""
    (rows, heads, _, _), (_, groups, count, _) = q.shape, k.shape
    shape, real = (rows, groups, heads // groups), getattr(mx, generic.precision(q))
    found, done = [], 0
    for keys in sorted(ranges, key=lambda keys: keys.start):
        start, stop = max(keys.start, 0 if keys.window is None else count - 1 - keys.window), min(keys.stop, count)
        if start >= stop:
            continue
        if start > done:
            found.append(mx.full((*shape, start - done), -math.inf, real))
        query = _turn(keys.queries, count - 1, q, real).reshape(*shape, -1)
        logits = _products(query * (softmax.scale * keys.gain * keys.sharpness), k[:, :, start:stop], keys.keys, start)
        if (keys.sharpness, keys.bias) != (1, 0):
            numbers = (mx.array(number, real) for number in (1 - 1 / keys.sharpness, keys.bias))
            logits = _normalise_sharpened(logits, mx.logsumexp(logits, axis=-1, keepdims=True), *numbers)
        found.append(logits)
        done = stop
    if softmax.sinks is not None:
        found.append(mx.broadcast_to(softmax.sinks.reshape(groups, -1, 1), (*shape, 1)))
    weights = mx.softmax(mx.concatenate(found, axis=-1), axis=-1)[..., :done]
    return (weights.astype(v.dtype) @ v[:, :, :done]).reshape(rows, heads, 1, -1)


@partial(mx.compile, shapeless=True)
def _normalise_sharpened(logits: mx.array, lse: mx.array, share: mx.array, bias: mx.array) -> mx.array:
    return logits - share * lse + bias


def _products(query: mx.array, k: mx.array, turn: Turn | None, first: int) -> mx.array:
    """Each group's queries times the rotated keys from position `first` on, in the queries' dtype."""
    count, size = k.shape[2], _decode_tile()
    if turn is None and k.dtype == query.dtype:
        return query @ k.swapaxes(2, 3)
    if turn is None or k.dtype == mx.float64 or count <= size:
        tiles = [(start, k[:, :, start : start + size]) for start in range(0, count, size)]
        products = [query @ _turn(turn, first + start, tile, query.dtype).swapaxes(2, 3) for start, tile in tiles]
        return mx.concatenate(products, axis=-1)
    # The phase is linear, so all key tiles use the first one's angles, and the queries make up the rest.
    plan, products = turn.rope._fixed(), []
    matrices = _matrices(plan, first - turn.origin, size)
    for start in range(0, count, size):
        (tile,) = _after(products[-1:], k[:, :, start : start + size])
        back = _rotate(plan, query, _matrices(derive("shift", plan), -start, 1), query.dtype)
        products.append(back @ _rotate(plan, tile, matrices[: tile.shape[2]], query.dtype).swapaxes(2, 3))
    return mx.concatenate(products, axis=-1)


def _turn(turn: Turn | None, first: int, x: mx.array, dtype: mx.Dtype) -> mx.array:
    """Apply `turn` to tokens from position `first` on. This takes 3 kernels, where calling the rope takes 18."""
    if turn is None:
        return x.astype(dtype)
    if x.dtype == mx.float64:
        return turn.rope(x, offset=first - turn.origin, layout="bhsd")
    plan = turn.rope._fixed()
    return _rotate(plan, x, _matrices(plan, first - turn.origin, x.shape[2]), dtype)


def _matrices(plan: Plan, first: int, count: int) -> mx.array:
    """`generic.matrices` at consecutive positions."""
    positions = mx.array([first]) if count == 1 else mx.arange(first, first + count)
    return _cosines(positions[:, None, None], *_constants(plan))


def _rotate(plan: Plan, x: mx.array, matrices: mx.array, dtype: mx.Dtype) -> mx.array:
    return _compiled_turn(x, matrices, plan.geometry.start, plan.geometry.interleaved, dtype_name(dtype))


@lru_cache(maxsize=256)
def _constants(plan: Plan) -> tuple[mx.array, ...]:
    """The turns of each pair, and the quarter turns that make cosines into `generic.matrices`, in that layout."""
    turns, quarters = plan.turns[0].sum(axis=0)[:, None], np.array([[0, -1, 1, 0]], np.int64) << 62
    both = (turns, quarters) if plan.geometry.interleaved else (turns.T, quarters.T)
    return *map(mx.array, both), mx.array(float(plan.amplitudes[0]))


@partial(mx.compile, shapeless=True)
def _cosines(positions: mx.array, turns: mx.array, quarters: mx.array, amplitude: mx.array) -> mx.array:
    # The wrapping product drops the whole turns exactly.
    return amplitude * mx.cos((positions * turns + quarters).astype(mx.float32) * (2 * math.pi / 2**64))


@mx.compile
def _compiled_turn(x: mx.array, matrices: mx.array, start: int, interleaved: bool, dtype: str) -> mx.array:
    turned: mx.array = generic.apply_rotation(FRAMEWORK.namespace(), x, matrices, start, interleaved, dtype)
    return turned
