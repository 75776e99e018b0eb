"""A model's extension as one immutable value. A call reads it once, so it never sees half of a change."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from ropewalk.attention.method import END, Method
from ropewalk.hf.caches import CacheTag
from ropewalk.hf.rotary import LayerRopes, LayerType, TableBuilder, TableFormat, table_builders
from ropewalk.rope import Rope
from ropewalk.scaling import Custom


class LayerMethod(NamedTuple):
    """How one attention layer attends under a method."""

    method: Method
    rope: Rope
    """What rotated the queries and keys that it gets, on the channels where they have it."""
    layer_type: LayerType
    gain: float = 1.0
    """A factor on its softmax scale."""


@dataclass(frozen=True)
class Extension:
    """Which tables the rotary module gives, and which layers attend under a method."""

    tables: Mapping[LayerType, TableFormat]
    ropes: LayerRopes | None = None
    """The rope of each layer, or None to leave the tables to the model."""
    length: int | None = None
    """Longer sequences are refused."""
    layers: Mapping[int, LayerMethod] = field(default_factory=dict)
    rescaled: bool = False
    """Whether `ropes` differ from the model's own."""
    causal: bool = True
    trained_length: int = END
    """A rope that depends on length follows each call up to here."""
    maskless_from: int = END
    """Calls that reach this far build no mask, even if no layer has a method."""

    def __post_init__(self) -> None:
        # Fill the cached properties now, since torch.compile cannot trace through them.
        vars(self).update(cache_tag=self.cache_tag, table_builders=self.table_builders)

    @cached_property
    def unchanged_length(self) -> int:
        """Calls whose positions are all below this run the model's own attention."""
        return min((layer.method.unchanged_length for layer in self.layers.values()), default=self.maskless_from)

    @cached_property
    def table_builders(self) -> dict[LayerType, TableBuilder] | None:
        """What computes cos and sin for each layer type. None if the model does, or they depend on the length."""
        if self.ropes is None or any(rope and rope.depends_on_length for rope in self.ropes):
            return None
        return table_builders(self.tables, self.ropes)

    def ropes_at(self, length: int) -> LayerRopes:
        """`ropes` for a call that reaches `length`."""
        return tuple(rope and rope.at_length(min(max(length, 0), self.trained_length)) for rope in self.ropes or ())

    @cached_property
    def cache_tag(self) -> CacheTag:
        """The tag of the caches that this extension fills."""
        methods = [(index, layer.method) for index, layer in self.layers.items()]
        return CacheTag(
            _digest(self.rescaled and self.ropes), _digest(methods), self.unchanged_length if methods else END
        )


@lru_cache
def identity_rope(head_dim: int) -> Rope:
    """A rope that rotates nothing, for a layer without RoPE or without a method."""
    return Rope(head_dim, scaling=Custom([0.0] * (head_dim // 2)), rotary_dim=head_dim // 2 * 2)


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16] if value else ""
