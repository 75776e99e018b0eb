"""Attention sinks (arXiv 2309.17453): the first few tokens, and a window of the latest."""

from dataclasses import dataclass

from ropewalk.attention.method import END, Method, Range, Turn
from ropewalk.rope import Rope


@dataclass(frozen=True)
class Sinks(Method):
    """A query sees itself, the `window` tokens before it, and the first `sinks` as if they stood just before those."""

    sinks: int
    window: int

    @property
    def unchanged_length(self) -> int:
        return self.sinks + self.window

    def span(self, position: int, total: int | None = None) -> tuple[int, int]:
        return (0, self.unchanged_length) if position < self.unchanged_length else (self.unchanged_length, END)

    def ranges(self, rope: Rope, start: int, total: int | None) -> list[Range]:
        if not start:
            return [Range()]
        # Each query is at another distance from the sinks, so it is the query that is rotated back.
        back = Turn.of(rope, -rope.inv_freq, origin=start)
        return [Range(0, self.sinks, queries=back), Range(self.sinks, window=self.window)]
