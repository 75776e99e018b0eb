"""What a method is: a rule for the distances at which a query sees its keys.

Queries are grouped in blocks of consecutive positions. For each block a method cuts the keys into ranges, and may give
a range an extra rotation whose angle is linear in position. Each range is attended to alone, and the results merge by
their log-sum-exp.
"""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from ropewalk.rope import Rope
from ropewalk.scaling import Custom, Floats

END = 2**62
"""A position past any other."""


class Turn(NamedTuple):
    """A further rotation of tokens that are already rotated: the one at position p gets `rope` at `p - origin`."""

    rope: Rope
    origin: int = 0

    @classmethod
    def of(cls, rope: Rope, inv_freq: Floats, origin: int = 0, amplitude: float = 1.0) -> "Turn":
        """An extra rotation of `rope`'s channels, with other frequencies."""
        return cls(replace(rope, scaling=Custom(inv_freq.tolist(), amplitude)), origin)


class Range(NamedTuple):
    """The keys at positions `start <= j < stop`, as one block of queries sees them. Causality still applies."""

    start: int = 0
    stop: int = END
    keys: Turn | None = None
    queries: Turn | None = None
    gain: float = 1.0
    """A factor on the softmax scale."""
    sharpness: float = 1.0
    """With t this, a logit s becomes `t s - (1 - 1 / t) logsumexp(t s)`, over the keys of the range."""
    bias: float = 0.0
    """Added to each logit, after the sharpening."""
    window: int | None = None
    """Each query sees only itself and this many keys before it."""


class Method:
    """The base of every method. Subclass it as a frozen dataclass."""

    @property
    def unchanged_length(self) -> int:
        """Up to this many tokens, the method is plain attention."""
        raise NotImplementedError

    def span(self, position: int, total: int | None = None) -> tuple[int, int]:
        """The block of the query at `position`: the positions `start <= i < stop` of those that share its ranges.

        `total` is the length of the sequence if queries look ahead, as in an encoder, and None if they are causal.
        """
        raise NotImplementedError

    def ranges(self, rope: Rope, start: int, total: int | None) -> list[Range]:
        """How the block at `start` sees the keys."""
        raise NotImplementedError


class Plain(Method):
    """Ordinary attention, with no change of distances."""

    unchanged_length = END

    def span(self, position: int, total: int | None = None) -> tuple[int, int]:
        return 0, END

    def ranges(self, rope: Rope, start: int, total: int | None) -> list[Range]:
        return [Range()]


PLAIN = Plain()


@lru_cache(maxsize=4096)
def ranges_of(method: Method, rope: Rope, start: int, total: int | None = None) -> tuple[Range, ...]:
    """`method.ranges`, cached because every layer and every token of a block needs the same."""
    return tuple(method.ranges(rope, start, total))
