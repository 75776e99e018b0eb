"""The stamp that says under which extension a transformers cache was filled. Its keys are never touched."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import Cache
from transformers.cache_utils import DynamicLayer, StaticLayer
from transformers.modeling_outputs import BaseModelOutputWithPast

from ropewalk.attention.blocks import Integers
from ropewalk.attention.method import END
from ropewalk.errors import RopeError
from ropewalk.hf.edits import Bound

CACHE = "cache" if "cache" in BaseModelOutputWithPast.__annotations__ else "past_key_values"
"""What this release of transformers calls the cache, in arguments and outputs."""


class Stamp(NamedTuple):
    """Empty strings stand for the stock model."""

    tables: str = ""
    """What rotated the keys."""
    method: str = ""
    unchanged_length: int = END
    """The method has had no effect on this many tokens."""


STOCK = Stamp()
DEAD = Stamp("dead")


def stamp_of(cache: Any) -> Stamp:
    return getattr(cache, "ropewalk_stamp", STOCK)


def require_usable(cache: Any, stamp: Stamp, past: int) -> None:
    """Raise unless a cache of `past` tokens holds what a model with this stamp would have put there."""
    found = stamp_of(cache)
    if found == DEAD:
        if any(_lengths(cache)):
            raise RopeError("an earlier call failed midway and left this cache incomplete: start from an empty cache")
        cache.ropewalk_stamp = STOCK  # it has been reset
    same = found.method == stamp.method or past <= min(found.unchanged_length, stamp.unchanged_length)
    if past and not (same and found.tables == stamp.tables):
        raise RopeError("this cache was not filled under the model's present extension: start from an empty cache")


def _lengths(cache: Any) -> list[int]:
    return [int(layer.get_seq_length()) for layer in cache.layers if hasattr(layer, "keys")]


def roll_back(cache: Any, past: int) -> None:
    """Take the tokens of a failed call out of a cache again, or else mark it so that it is refused."""
    if _lengths(cache) == [past] * len(cache.layers) and not any(getattr(cache, "is_linear", ())):
        return
    stamp, cache.ropewalk_stamp = stamp_of(cache), DEAD
    # Sliding, quantised and recurrent layers have overwritten what they held.
    if all(type(layer) in (DynamicLayer, StaticLayer) and hasattr(layer, "crop") for layer in cache.layers):
        for layer in cache.layers:
            if type(layer) is StaticLayer:
                layer.crop(min(past - int(layer.get_seq_length()), 0))
            elif layer.get_seq_length():
                # The failure may have come between the keys and the values.
                layer.keys, layer.values = (x[..., :past, :] if x.ndim == 4 else x for x in (layer.keys, layer.values))
        cache.ropewalk_stamp = stamp


def run_or_roll_back(run: Callable[[], Any], cache: Any) -> Any:
    """`run()`, after which a cache has either all of the call's tokens or none. Only a failure reads a device."""
    if not isinstance(cache, Cache) or torch.compiler.is_compiling():
        return run()
    past = found if isinstance(found := cache.get_seq_length(), int) else found.clone()
    try:
        return run()
    except RopeError:  # a refusal comes before any change
        raise
    except BaseException:
        if stamp_of(cache) != DEAD:
            roll_back(cache, int(past))
        raise


def record_positions(cache: Any, positions: Integers | None) -> None:
    """Keep `[axes, B, tokens]` positions with a cache, so that they follow its rows."""
    cache.ropewalk_positions = positions
    for name in ("reorder_cache", "batch_select_indices", "batch_repeat_interleave") if positions is not None else ():
        vars(cache).setdefault(name, Bound(cache, name, _change_rows, name))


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
