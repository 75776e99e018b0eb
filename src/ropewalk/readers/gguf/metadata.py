"""Typed access to the metadata of one GGUF architecture."""

from collections.abc import Mapping
from typing import Any, TypeVar

from ropewalk.errors import RopeError, each, integer
from ropewalk.readers.keys import Check, Entry, nearest, show
from ropewalk.readers.reading import Origin
from ropewalk.readers.vocabulary import snake_case, topic, why_inert

T = TypeVar("T")

_SCALING = (
    "type factor alpha attn_factor original_context_length finetuned yarn_log_multiplier yarn_ext_factor "
    "yarn_attn_factor yarn_beta_fast yarn_beta_slow yarn_truncate amplitude mscale"
)
_ROPE = (
    "dimension_count dimension_count_swa dimension_sections section_order freq_base freq_base_swa scale_linear "
    "mrope_interleaved partial_rotary_factor partial_rotary_factor_swa"
)
_KNOWN = [f"rope.{key}" for key in _ROPE.split()] + [f"rope.scaling.{key}" for key in _SCALING.split()]


def count(name: str, value: Any) -> int:
    """`value` as an int from 0 up. Lists of flags are stored as either bools or ints."""
    return integer(name, int(value) if isinstance(value, bool) else value, minimum=0)


def _unpadded(value: Any) -> Any:
    return [item for item in value if item] if isinstance(value, list) else value


class Metadata:
    """The keys that start with the architecture's name, without it. Collects where each value came from."""

    def __init__(self, metadata: Mapping[str, Any], architecture: str) -> None:
        self.architecture, self.prefix = architecture, f"{architecture}."
        self.values = {key[len(self.prefix) :]: value for key, value in metadata.items() if key.startswith(self.prefix)}
        self.origins: dict[str, Origin] = {}
        self.notes: list[str] = []
        self.used: set[str] = set()
        self.sources: dict[str, str] = {}
        """Where the values came from that the file does not hold under their usual name."""

    def source(self, key: str) -> str:
        """The key as the file spells it."""
        return self.sources.get(key, self.prefix + key)

    def supply(self, key: str, value: Any, source: str) -> None:
        """Give `key` a value, unless the file does."""
        if key not in self:
            self.values[key], self.sources[key] = value, source

    def rename(self, own: str, usual: str) -> None:
        """Read the key `own` as `usual`. Raises `RopeError` if the file has both, and they disagree."""
        if own in self:
            value = self.values.pop(own)
            self.supply(usual, value, self.prefix + own)
            if _unpadded(self.values[usual]) != _unpadded(value):
                raise RopeError(f"{self.prefix}{own} = {show(value)} disagrees with {self.source(usual)}")

    def refuse_unknown(self) -> None:
        """Raise for the first `rope.` key that nothing reads."""
        for key in self.values:
            if key.startswith("rope.") and key not in _KNOWN:
                raise RopeError(f"unknown key {self.prefix + key[:80]!r}: the nearest known is {nearest(key, _KNOWN)}")

    def inert_keys(self, layers_alike: bool) -> dict[str, str]:
        """Why each unused key that may bear on positions has no effect. Raises `RopeError` where that is not known."""
        inert = {}
        for key, value in self.values.items():
            if key in self.used or (about := topic(name := snake_case(key))) is None:
                continue
            if key in _KNOWN:
                reason = "no layer's rope depends on it"
            elif about == "sliding" and layers_alike:
                reason = "sliding layers rotate like the others"
            else:
                reason = why_inert(name) or ("it is switched off" if about == "encoding" and value == 0 else "")
            if not reason:
                raise RopeError(
                    f"{show(self.prefix + key)} = {show(value)} may bear on positions, and has no known meaning in "
                    "this architecture: read the model's config.json"
                )
            inert[self.source(key)] = reason
        return inert

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def require(self, key: str, check: Check[T], origin: str | None = None) -> T:
        """The value of `key` after `check`. With `origin`, it is recorded under that name."""
        if key not in self:
            raise RopeError(f"the file has no {self.prefix}{key}")
        self.used.add(key)
        value = Entry(self.values[key], self.source(key)).checked(check)
        if origin:
            self.origins[origin] = Origin(value, self.source(key))
        return value

    def get(self, key: str, check: Check[T], default: T, origin: str | None = None) -> T:
        """As `require`, with a default."""
        if key in self:
            return self.require(key, check, origin)
        if origin:
            self.origins[origin] = Origin(default, "llama.cpp's default")
        return default

    def counts(self, key: str) -> tuple[int, ...]:
        """A list of counts or flags."""
        return self.require(key, lambda name, values: each(name, values, count))

    def per_layer(self, key: str, layers: int) -> tuple[int, ...] | None:
        """`[layers]` counts or flags from a list or from one value for all. None without the key."""
        if key not in self:
            return None
        values = self.counts(key) if isinstance(self.values[key], list) else (self.require(key, count),) * layers
        if len(values) < layers:
            raise RopeError(f"{self.prefix}{key} has {len(values)} entries for {layers} layers")
        return values[:layers]
