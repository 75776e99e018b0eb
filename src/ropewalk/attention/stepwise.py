"""Scaling that grows in steps with the query's position, such as stepwise YaRN."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from ropewalk.attention.method import END, Method, Range, Turn
from ropewalk.rope import Rope


@dataclass(frozen=True)
class Stepwise(Method):
    """A query at `ends[n - 1] <= i < ends[n]` attends as if `ropes[n]` had rotated it and all its keys."""

    ends: tuple[int, ...]
    ropes: tuple[Rope | None, ...]
    """None for a step that uses the model's own rope."""
    normalised: bool = False
    """Whether a norm after the rotation takes the amplitude out again."""

    @classmethod
    def of(cls, own: Rope, steps: Sequence[tuple[int, Rope | None]], normalised: bool = False) -> "Stepwise":
        """From each step's end and rope, for a layer that rotates by `own`."""
        return cls(tuple(end for end, _ in steps), tuple(None if r == own else r for _, r in steps), normalised)

    def __hash__(self) -> int:
        return hash((self.ends[-1], self.ropes[-1]))  # hashing every rope would take longer than decoding a token

    @property
    def unchanged_length(self) -> int:
        return next((start for start, rope in zip((0, *self.ends), self.ropes, strict=False) if rope), END)

    def _step(self, position: int) -> int:
        return min(bisect_right(self.ends, position), len(self.ends) - 1)

    def span(self, position: int, total: int | None = None) -> tuple[int, int]:
        edges, step = (0, *self.ends[:-1], END), self._step(position)
        return edges[step], edges[step + 1]

    def ranges(self, rope: Rope, start: int, total: int | None) -> list[Range]:
        target = self.ropes[self._step(start if total is None else total - 1)]
        if target is None:
            return [Range()]
        amplitude = 1.0 if self.normalised else target.amplitude / rope.amplitude
        turn = Turn.of(rope, target.inv_freq - rope.inv_freq, amplitude=amplitude)
        return [Range(keys=turn, queries=turn, gain=target.softmax_scale_factor / rope.softmax_scale_factor)]
