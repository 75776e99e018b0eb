"""What ropewalk adds to a transformers cache: a tag, the tokens' positions, and a roll-back after a failed call.

The tag says which extension filled the cache, so that another one can refuse it. Cached keys are never rewritten.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import Cache
from transformers.cache_utils import DynamicLayer, StaticLayer
from transformers.modeling_outputs import BaseModelOutputWithPast

from ropewalk.attention.blocks import Integers
from ropewalk.attention.method import END
from ropewalk.errors import RopeError
from ropewalk.hf.edits import WeakMethod

CACHE = "cache" if "cache" in BaseModelOutputWithPast.__annotations__ else "past_key_values"
"""What this release of transformers calls the cache, in arguments and outputs."""


class CacheTag(NamedTuple):
    """Identifies an extension by digests of its settings. Empty strings stand for the stock model."""

    tables: str = ""
    """Of the ropes that rotated the keys."""
    method: str = ""
    """Of the layers' methods, which change the keys and values of every later layer."""
    unchanged_length: int = END
    """The method has had no effect on this many tokens."""


STOCK_TAG = CacheTag()
INCOMPLETE = CacheTag("incomplete")
"""Of a cache that a failed call left with more tokens in some layers than in others."""


def tag_of(cache: Any) -> CacheTag:
    """A cache without a tag was filled by the stock model."""
    return getattr(cache, "ropewalk_tag", STOCK_TAG)


def require_usable(cache: Any, tag: CacheTag, past: int) -> None:
    """Raise unless a cache of `past` tokens holds what a model with this tag would have put there."""
    found = tag_of(cache)
    if found == INCOMPLETE:
        if any(_lengths(cache)):
            raise RopeError("an earlier call failed midway and left this cache incomplete: start from an empty cache")
        cache.ropewalk_tag = STOCK_TAG  # it has been reset
    same = found.method == tag.method or past <= min(found.unchanged_length, tag.unchanged_length)
    if past and not (same and found.tables == tag.tables):
        raise RopeError("this cache was not filled under the model's present extension: start from an empty cache")


def _lengths(cache: Any) -> list[int]:
    return [int(layer.get_seq_length()) for layer in cache.layers if hasattr(layer, "keys")]


def roll_back(cache: Any, past: int) -> None:
    """Take the tokens of a failed call out of a cache again, or else mark it so that it is refused."""
    if _lengths(cache) == [past] * len(cache.layers) and not any(getattr(cache, "is_linear", ())):
        return
    tag, cache.ropewalk_tag = tag_of(cache), INCOMPLETE
    # Sliding, quantised and recurrent layers have overwritten what they held.
    if all(type(layer) in (DynamicLayer, StaticLayer) and hasattr(layer, "crop") for layer in cache.layers):
        for layer in cache.layers:
            if type(layer) is StaticLayer:
                layer.crop(min(past - int(layer.get_seq_length()), 0))
            elif layer.get_seq_length():
                # The failure may have come between the keys and the values.
                layer.keys, layer.values = (x[..., :past, :] if x.ndim == 4 else x for x in (layer.keys, layer.values))
        cache.ropewalk_tag = tag


def run_or_roll_back(run: Callable[[], Any], cache: Any) -> Any:
    """Call `run`, after which the cache has all of its tokens or none. Only a failure waits for the device."""
    if not isinstance(cache, Cache) or torch.compiler.is_compiling():
        return run()
    past = found if isinstance(found := cache.get_seq_length(), int) else found.clone()
    try:
        return run()
    except RopeError:  # a refusal comes before any change
        raise
    except BaseException:
        if tag_of(cache) != INCOMPLETE:
            roll_back(cache, int(past))
        raise


def record_positions(cache: Any, positions: Integers | None) -> None:
    """Keep `[axes, B, tokens]` positions with a cache, so that they follow its rows."""
    cache.ropewalk_positions = positions
    for name in ("reorder_cache", "batch_select_indices", "batch_repeat_interleave") if positions is not None else ():
        vars(cache).setdefault(name, WeakMethod(cache, name, _change_rows, name))


def _change_rows(name: str, cache: Any, /, *args: Any, **kwargs: Any) -> None:
    getattr(type(cache), name)(cache, *args, **kwargs)
    if cache.ropewalk_positions is not None:
        (which,), rows = (*args, *kwargs.values()), torch.arange(cache.ropewalk_positions.shape[1], device="cpu")
        rows = rows.repeat_interleave(which) if "repeat" in name else rows[torch.as_tensor(which).cpu()]
        cache.ropewalk_positions = cache.ropewalk_positions[:, rows.numpy()]


def cache_in(output: Any) -> Any:
    """The cache in a decoder's output, or None."""
    for value in output if isinstance(output, tuple) else [getattr(output, CACHE, None)]:
        if isinstance(value, Cache):
            return value
    return None
