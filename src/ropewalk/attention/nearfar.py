"""Near-far attention: near keys as in training, and far ones squeezed into distances that the model knows well.

Squeezing is the idea of ReRoPE and Self-Extend (arXiv 2401.01325). docs/attention.md gives the reasons for the rest.
"""

import math
from dataclasses import KW_ONLY, dataclass
from functools import partial

from ropewalk.attention.method import END, Method, Range, Turn
from ropewalk.errors import RopeError, finite, integer, non_negative
from ropewalk.frameworks import declare_static
from ropewalk.rope import Rope
from ropewalk.scaling import validate_fields


@dataclass(frozen=True)
class NearFar(Method):
    """A way for a model to use more context than it was trained on, which leaves its keys and its cache as they are.

    A query before `trained_length` attends as the model always does. A later one, at i in the block that starts at a,
    has the edge c = a - window, and sees the key at j:

    - near, from c on: at its true distance, i - j;
    - far, before c: at (i - c) + g (c - j), where g squeezes them all within `reach`. Their logits are sharpened by
      t = 1 + sharpening * ln(tokens / trained_length), since there are more of them than the model ever had to tell
      apart;
    - among the first `sinks`: at `sink_distance - j`, as in a nearly full context. A model judges its own position
      by them.

    Args:
        trained_length: the longest context that the model was trained on.
        window: how many keys before a block stay near. By default an eighth of the trained length, plus 128.
        reach: the greatest distance at which a far key is seen. By default half of the trained length, plus 128.
        block: how many queries share an edge. By default a sixteenth of the trained length, but an eighth up to 256.
        sinks: how many of the first tokens are neither squeezed nor sharpened.
        sink_distance: how far back the first token is seen. By default seven eighths of the trained length.
        sharpening: 0 for none.
        discount: far logits fall by this times 1 - 1/t. More lowers perplexity, and less helps copying.

    >>> method = NearFar(8192)
    >>> method.window, method.reach, method.block, method.sink_distance
    (1152, 4224, 512, 7168)
    """

    trained_length: int
    _: KW_ONLY
    window: int = None  # type: ignore[assignment]  # None is replaced on construction, here and below
    reach: int = None  # type: ignore[assignment]
    block: int = None  # type: ignore[assignment]
    sinks: int = 4
    sink_distance: int = None  # type: ignore[assignment]
    sharpening: float = 0.6
    discount: float = 0.375

    def __post_init__(self) -> None:
        declare_static(NearFar)
        count = partial(integer, minimum=0)
        validate_fields(self, trained_length=integer, window=count, reach=integer, block=integer)
        validate_fields(self, sinks=count, sink_distance=integer, sharpening=non_negative, discount=finite)
        trained = self.trained_length
        block, margin = max(trained // 16, min(trained // 8, 256), 1), min(trained // 16, 128)
        defaults = {
            "window": trained // 8 + margin,
            "reach": trained // 2 + margin,
            "block": block,
            "sink_distance": 7 * trained // 8,
        }
        vars(self).update({name: value for name, value in defaults.items() if getattr(self, name) is None})
        if not self.window + self.block < self.reach <= trained:
            raise RopeError(
                f"reach={self.reach} must be above window + block = {self.window} + {self.block}, "
                f"and at most trained_length={trained}"
            )
        if not self.sinks <= self.sink_distance < trained:
            raise RopeError(
                f"sink_distance={self.sink_distance} must be at least sinks={self.sinks}, "
                f"and below trained_length={trained}"
            )

    @property
    def unchanged_length(self) -> int:
        return self.trained_length

    def span(self, position: int, total: int | None = None) -> tuple[int, int]:
        if (total or position + 1) <= self.trained_length:
            return 0, self.trained_length
        # Blocks are counted from the trained length, so that none lies across it.
        start = position - (position - self.trained_length) % self.block
        return start, start + self.block

    def ranges(self, rope: Rope, start: int, total: int | None) -> list[Range]:
        trained, stop = self.trained_length, start + self.block
        if (total or start + 1) <= trained:
            return [Range()]
        sharpness = 1 + self.sharpening * math.log((total or stop) / trained)
        room = self.reach - self.window - self.block

        def far(first: int, last: int, edge: int, extent: int) -> Range:
            squeeze = min(room / extent, 1)
            turn = Turn.of(rope, (squeeze - 1) * rope.inv_freq, edge)
            return Range(first, last, turn, sharpness=sharpness, bias=-self.discount * (1 - 1 / sharpness))

        def sinks(first: int, last: int, place: int, beyond: bool) -> Range:
            """Turning each query to `place` keeps these keys at one distance."""
            return Range(first, last, queries=Turn.of(rope, -rope.inv_freq, place) if beyond else None)

        ranges, behind, ahead = [], 0, END
        if start - self.window > self.sinks:
            behind = start - self.window
            ranges.append(sinks(0, self.sinks, self.sink_distance, start >= self.sink_distance))
            ranges.append(far(self.sinks, behind, edge=behind, extent=behind))
        # An encoder's queries see the same on their other side.
        if total is not None and stop + self.window < total - self.sinks:
            ahead, place = stop + self.window, total - 1 - self.sink_distance
            ranges.append(far(ahead, total - self.sinks, edge=ahead, extent=total - ahead))
            ranges.append(sinks(total - self.sinks, total, place, stop <= place))
        return [*ranges, Range(behind, ahead)]
