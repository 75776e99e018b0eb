"""The stamp that says under which extension a transformers cache was filled. Its keys are never touched."""

from typing import Any, NamedTuple

from transformers import Cache
from transformers.cache_utils import DynamicLayer, StaticLayer
from transformers.modeling_outputs import BaseModelOutputWithPast

from ropewalk.attention.method import END
from ropewalk.errors import RopeError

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
    if found == DEAD and any(_lengths(cache)):
        raise RopeError("an earlier call failed midway and left this cache incomplete: start from an empty cache")
    same = found.method == stamp.method or past <= min(found.unchanged_length, stamp.unchanged_length)
    if past and not (same and found.tables == stamp.tables):
        raise RopeError("this cache was not filled under the model's present extension: start from an empty cache")


def _lengths(cache: Any) -> list[int]:
    return [int(layer.get_seq_length()) for layer in cache.layers if hasattr(layer, "keys")]


def roll_back(cache: Any, past: int) -> None:
    """Take the tokens of a failed call out of a cache again, or else mark it so that it is refused."""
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


def cache_in(output: Any) -> Any:
    """The cache in a decoder's output, or None."""
    for value in output if isinstance(output, tuple) else [getattr(output, CACHE, None)]:
        if isinstance(value, Cache):
            return value
    return None
