"""What an extended model does in a call: the checks before any cache changes, and its attention."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.base import create_causal_mask
from mlx_lm.models.cache import BatchKVCache, CacheList, ConcatenateKVCache, KVCache, QuantizedKVCache

from ropewalk.attention.blocks import Softmax
from ropewalk.attention.bounds import KeyBounds
from ropewalk.attention.method import Method
from ropewalk.attention.mlx import attend
from ropewalk.errors import RopeError
from ropewalk.rope import Rope

_FULL_CACHES = (KVCache, BatchKVCache, QuantizedKVCache, ConcatenateKVCache)
"""The caches that keep every key, in order."""


def each_cache(caches: Any) -> Iterator[Any]:
    """A model's caches in order, with those of a layer that has several."""
    for cache in caches or ():
        yield from each_cache(cache.caches) if isinstance(cache, CacheList) else [cache]


@dataclass(frozen=True)
class CallChecks:
    """Wraps the model's `__call__`, to refuse bad input before any cache changes."""

    length: int
    unchanged_length: int
    method_caches: frozenset[int]
    """Which of `each_cache` belong to layers under the method."""
    methods: str
    """Those layers' methods as text, which tells one extension's caches from another's."""

    def __call__(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(stock).bind(*args, **kwargs).arguments
        caches = list(each_cache(given.get("cache")))
        method_caches = [cache for index, cache in enumerate(caches) if index in self.method_caches]
        for cache in method_caches:
            _require_full_cache(cache)
        inputs = given.get("input_embeddings")
        count = (next(iter(given.values())) if inputs is None else inputs).shape[1]
        total = _longest(next((cache for cache in method_caches or caches if hasattr(cache, "offset")), None), count)
        _require_within(total, self.length)
        if given.get("mask") is not None and total > self.unchanged_length:
            raise _custom_mask_error()
        if (first := next((cache for cache in caches if hasattr(cache, "offset")), None)) is not None:
            self._tag(first)
        return stock(*args, **kwargs)

    def _tag(self, cache: Any) -> None:
        """Mark a cache as filled under these methods. Raises if other methods have acted on its tokens.

        A cache without a tag is trusted, since mlx-lm makes new cache objects when it quantises, batches or loads one.
        """
        methods, unchanged_length = getattr(cache, "ropewalk_tag", (self.methods, 0))
        if methods != self.methods and _longest(cache, 0) > min(unchanged_length, self.unchanged_length):
            raise RopeError("this cache was not filled under the model's present extension: start from an empty cache")
        cache.ropewalk_tag = self.methods, self.unchanged_length


@dataclass(frozen=True)
class Attention:
    """Replaces mlx-lm's attention function in one layer. It checks again, as the inner model can be called alone."""

    method: Method
    rope: Rope
    length: int

    def __call__(
        self, stock: Callable[..., Any], queries: mx.array, keys: Any, values: Any, cache: Any, scale: float, mask: Any,
        sinks: mx.array | None = None,
    ) -> Any:  # fmt: skip
        _require_full_cache(cache)
        count, batched = queries.shape[2], isinstance(cache, BatchKVCache)
        _require_within(count if cache is None else _longest(cache, 0), self.length)
        padding = np.array(cache.left_padding.tolist()) if batched else None
        columns = count if cache is None else cache.size() if batched else cache.offset
        if columns - (0 if padding is None else padding.min()) <= self.method.unchanged_length:
            return stock(queries, keys, values, cache=cache, scale=scale, mask=mask, sinks=sinks)
        # A batch's mask says what its padding does. Left unread, it is never built.
        if not batched and not _is_causal(mask, count, columns):
            raise _custom_mask_error()
        if isinstance(cache, QuantizedKVCache):
            keys, values = (mx.dequantize(x[0], x[1], x[2], cache.group_size, cache.bits) for x in (keys, values))
        if padding is not None:
            padding = np.minimum(padding, columns)  # the first chunks of a row may be all padding
        return attend(
            self.method, self.rope, Softmax(scale, sinks=sinks), KeyBounds(padding, None), queries, keys, values
        )


def _longest(cache: Any, count: int) -> int:
    """How many tokens the longest row has, once `count` more columns are added."""
    if cache is None:
        return count
    if not isinstance(cache, BatchKVCache):
        return int(np.max(np.array(cache.offset))) + count
    # Its `offset` says the same, but is computed anew for each token: to read it is to wait for the device.
    paddings = cache.left_padding, getattr(cache, "_right_padding", None)
    return int(cache.size() + count - np.sum([x.tolist() for x in paddings if x is not None], axis=0).min())  # type: ignore[no-untyped-call]


def _is_causal(mask: Any, count: int, columns: int) -> bool:
    if isinstance(mask, mx.array):
        causal = create_causal_mask(count, columns - count)
        return mask.dtype == mx.bool_ and mask.shape[-2:] == causal.shape and bool((mask == causal).all())
    return mask == "causal" or (mask is None and count == 1)


def _require_full_cache(cache: Any) -> None:
    if cache is not None and not isinstance(cache, _FULL_CACHES):
        raise RopeError(
            f"an extended model needs all its keys, in order, which a {type(cache).__name__} does not keep: "
            "use the model's own cache, without max_kv_size"
        )


def _require_within(total: int, length: int) -> None:
    if total > length:
        raise RopeError(f"the sequence has {total} tokens, past length={length}: extend the model to more")


def _custom_mask_error() -> RopeError:
    return RopeError("an extended model cannot honour a mask of your own: give the padding to a BatchKVCache instead")
