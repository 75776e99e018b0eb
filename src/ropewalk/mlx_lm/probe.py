"""Trial runs that find a model's full-attention layers, and confirm how those rotate and attend.

The config is not enough: mlx-lm reads some keys otherwise than transformers does, and mlx-lm's result is what counts.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import ArraysCache, CacheList, ChunkedKVCache, KVCache, RotatingKVCache, make_prompt_cache

from ropewalk.checking.probe import probe
from ropewalk.errors import RopeError
from ropewalk.mlx_lm import subclasses
from ropewalk.mlx_lm.calls import each_cache
from ropewalk.rope import Rope

_TOKENS = 2


class ProbedLayer(NamedTuple):
    """An attention module with RoPE and no sliding window, whose distances grow with the input."""

    name: str
    """As in `named_modules`."""
    cache: int
    """The index of its cache in `each_cache`."""
    rope: Rope
    """What its queries and keys are rotated by when they reach attention."""
    normalised: bool
    """Whether a norm after the rotation takes the amplitude out again."""


class _ProbeCache:
    """An empty cache with any offset. It records each mask that it makes, with that mask's window."""

    def __init__(self, offset: int, masks: list[tuple[mx.array, int | None]]) -> None:
        self.offset, self.masks, self.keys, self.used = offset, masks, mx.array([]), False

    def make_mask(self, count: int, return_array: bool = False, window_size: int | None = None) -> mx.array:
        self.masks.append((mx.tri(count, count, 0, dtype=mx.bool_), window_size))
        return self.masks[-1][0]

    def update_and_fetch(self, keys: Any, values: Any) -> tuple[Any, Any]:
        self.keys = keys
        return keys, values


class _ProbeRun:
    """One run of a copy of the model. Attention returns its values, so each layer's input is the same at any offset."""

    def __init__(self, model: Any, trained: int, offset: int, gain: float = 1.0) -> None:
        self.trained, self.offset, self.gain = trained, offset, gain
        self.arrays: dict[str, tuple[mx.array, mx.array]] = {}
        self.widths: dict[str, int] = {}
        self.masks: list[tuple[mx.array, int | None]] = []
        self.indices: dict[str, int] = {}
        model = subclasses.stock_copy(model)
        for name, module in model.named_modules():
            if subclasses.calls_attention(module):
                module.__class__ = subclasses.with_attention(module, partial(self._attention, name))
                if getattr(module, "rope", None) is not None:
                    module.rope = partial(self._rope, name, module.rope)
        caches = [self._replace(cache) for cache in make_prompt_cache(model)]
        self.caches, self.attended = list(each_cache(caches)), False
        model(mx.arange(1, _TOKENS + 1)[None], cache=caches)
        if not (self.attended and all(cache.used for cache in self.caches if isinstance(cache, _ProbeCache))):
            raise RopeError("a layer computes attention with code of its own")

    def _replace(self, cache: Any) -> Any:
        if isinstance(cache, CacheList):
            return CacheList(*map(self._replace, cache.caches))  # type: ignore[no-untyped-call]
        if type(cache) is KVCache:
            return _ProbeCache(self.offset, self.masks)
        if isinstance(cache, RotatingKVCache | ChunkedKVCache):
            self._require_short_window(cache.chunk_size if isinstance(cache, ChunkedKVCache) else cache.max_size)
            # Some families take every layer's position from their first cache.
            cache.offset = self.offset
            if isinstance(cache, ChunkedKVCache):
                cache.start_position = self.offset
        elif not isinstance(cache, ArraysCache | None):
            raise RopeError(f"it keeps its keys in a {type(cache).__name__}")
        return cache

    def _require_short_window(self, window: int) -> None:
        if window > self.trained:
            raise RopeError(f"it has a sliding window of {window} tokens, which is wider than the trained length")

    def _rope(self, name: str, rope: Callable[..., mx.array], x: mx.array, *args: Any, **kwargs: Any) -> mx.array:
        self.widths[name] = x.shape[-1]
        return rope(x, *args, **kwargs) * self.gain

    def _attention(
        self, name: str, stock: Any, queries: Any, keys: Any, values: Any, cache: Any, scale: float, mask: Any,
        sinks: Any = None,
    ) -> mx.array:  # fmt: skip
        self.attended = True
        if not isinstance(cache, RotatingKVCache | ChunkedKVCache):
            if not isinstance(cache, _ProbeCache) or not mx.array_equal(keys, cache.keys):
                raise RopeError(f"{name} attends to other keys than those in its own cache")
            windows = [window for made, window in self.masks if made is mask]
            if not windows:
                raise RopeError(f"{name} has a mask or a bias of its own")
            cache.used = True
            if windows[0] is None:
                self.arrays[name] = queries.astype(cache.keys.dtype), cache.keys  # some cast up after rotating
                self.indices[name] = self.caches.index(cache)
            else:
                self._require_short_window(windows[0])
        return mx.repeat(values, queries.shape[1] // values.shape[1], axis=1)


def probe_layers(model: Any, declared: Iterable[Rope], trained: int, length: int) -> list[ProbedLayer]:
    """The layers that a method acts on. Raises `RopeError` unless the runs confirm each. `model` is only read."""
    ropes, modules = list(dict.fromkeys(declared)), dict(model.named_modules())
    # The second offset is past the trained length, where some families change their frequencies.
    offsets = 3, max(min(length, 4 * trained) - _TOKENS, 1)
    try:
        first, *moved = (_ProbeRun(model, trained, offset) for offset in (0, *offsets))
        doubled = _ProbeRun(model, trained, 0, gain=2.0)
        layers = []
        for name, (q, k) in first.arrays.items():
            if all(_same_direction(k, run.arrays[name][1], 0) for run in moved):
                continue  # it does not rotate
            if name not in first.widths:
                raise RopeError(f"{name} rotates with code of its own")
            rope = _measure(modules[name].rope, first.widths[name], ropes, trained)
            rope = _locate_in_head(name, rope, (q, k), [(run.offset, run.arrays[name]) for run in moved])
            normalised = bool(_norm(doubled.arrays[name][1]) < 1.001 * _norm(k))
            layers.append(ProbedLayer(name, first.indices[name], rope, normalised))
    except RopeError:
        raise
    except Exception as error:  # a family that does the unexpected can fail in any way
        raise RopeError(f"a trial run raised {type(error).__name__}: {error}") from error
    return layers


def _measure(module: Any, width: int, declared: list[Rope], trained: int) -> Rope:
    """A rotary module as the rope that the config declares, or with the measured frequencies where those differ."""

    def rotate(x: mx.array, positions: mx.array) -> Any:
        return module(x[:, :, None], offset=positions.astype(mx.int32))[:, :, 0]

    found = probe(rotate, width, length=min(trained, 2**15), framework="mlx")
    measured = found.to_rope()
    for rope in declared:
        if not rope.depends_on_length and rope.rotary_dim == measured.rotary_dim:
            close = np.allclose(rope.inv_freq, found.inv_freq, rtol=1e-5, atol=4 * found.uncertainty)
            if close and abs(rope.amplitude - found.amplitude) < 1e-4:
                return replace(_with_settings_of(rope, measured), scaling=rope.scaling)
    if len({(rope.base, rope.softmax_scale_factor) for rope in declared}) > 1:
        raise RopeError("its layers do not rotate as its config says")
    return _with_settings_of(declared[0], measured)


def _with_settings_of(declared: Rope, measured: Rope) -> Rope:
    """A scheme that goes on top needs these, and they cannot be measured."""
    return replace(measured, base=declared.base, softmax_scale_factor=declared.softmax_scale_factor)


def _locate_in_head(
    name: str, rope: Rope, arrays: tuple[mx.array, ...], moved: list[tuple[int, tuple[mx.array, ...]]]
) -> Rope:
    """The rope within the whole head: the one that explains how q and k change with their position."""
    width = arrays[0].shape[-1]
    for start in dict.fromkeys((0, width - rope.head_dim)):
        placed = replace(rope, head_dim=width, rotary_start=rope.rotary_start + start)
        if all(
            _same_direction(placed.shift(before.astype(mx.float32), by=offset, layout="bhsd"), after, offset)
            for offset, both in moved
            for before, after in zip(arrays, both, strict=True)
        ):
            return placed
    raise RopeError(f"the queries and keys of {name} do not follow one rotation from position to position")


def _same_direction(expected: mx.array, found: mx.array, offset: int) -> bool:
    """Compare without length, as some families scale queries by position. MLX's angles drift with the offset."""
    rounding = 1e-3 if found.dtype == mx.float32 else 2e-2
    expected, found = (x.astype(mx.float32) / _norm(x, axis=(0, 1, 3), keepdims=True) for x in (expected, found))
    return bool(_norm(expected - found) <= (rounding + 2e-7 * offset if offset else 0))


def _norm(x: mx.array, **options: Any) -> mx.array:
    return mx.sqrt(mx.square(x.astype(mx.float32)).sum(**options))
