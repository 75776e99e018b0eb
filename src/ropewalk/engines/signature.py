"""What a call asks for, apart from its arrays. Every public operation is a `CallSignature` for the same kernels."""

import json
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from ropewalk.engines.layout import cache_layout, check_layout

POSITIONS = ("positions", "offset", "by")
"""The names under which positions arrive. A call has at most one."""

PER_TOKEN = (*POSITIONS, "which", "slots", "q_scale")


class ArraySpec(NamedTuple):
    """What happens to one input, such as q: it is normalised, rotated, scaled and stored. Strings name operands."""

    source: str
    target: str | None
    """Where the result goes. A name that is not an operand stands for a new array."""
    cache: str | None = None
    """A cache that gets the result at `slots`. If it is the source, the slots are read from it too."""
    scaled: bool = False
    """Whether the array has a gain. With a cache, the gain applies to the cache alone."""
    rotates: bool = True
    norm: str | None = None
    token_scaled: bool = False
    """Whether the `q_scale` operand applies."""


class Scalars(NamedTuple):
    """The Python numbers of a call. They are not part of the launch cache's key, so they may change freely."""

    offset: Any = 0
    eps: float = 0.0
    norm_offset: float = 0.0
    gains: tuple[float, ...] = ()
    """Exactly one per array, or none at all if no array is scaled."""


class CallSignature:
    """The structure of a call. Instances are interned by `signature_of`, so they hash and compare by identity.

    Token s of a row is at `scalars.offset + step * s`, plus its value in the positions operand if there is one.
    """

    def __init__(self, layout: str, names: tuple[str, ...], specs: tuple[ArraySpec, ...], step: int) -> None:
        check_layout(layout)
        self.layout = layout
        self.names = names
        self.specs = specs
        self.step = step
        self.positions = next((name for name in names if name in POSITIONS), None)
        self.gathers = specs[0].source == specs[0].cache
        """Whether the call rotates slots of a cache in place, as `shift` and `convert` do with `slots`."""
        self.allocated = tuple(s for s in specs if s.target is not None and s.target not in names)
        """The arrays whose targets a framework allocates and returns."""
        self.allocate_like = tuple(names.index(spec.source) for spec in self.allocated)
        """For each new array, the index of the operand whose shape and dtype it has."""
        written = {name for spec in specs for name in (spec.target, spec.cache)}
        self.written = tuple(index for index, name in enumerate(names) if name in written)
        """The indices of the operands that the call writes to."""
        self.linear = not any(spec.norm or spec.token_scaled or spec.cache for spec in specs)
        """Whether the backward pass is the same signature with the adjoint plan."""
        self.serialized = json.dumps([layout, names, specs, step])

    def layout_of(self, name: str, shape: Sequence[int]) -> str:
        """The axis order of an array of heads. A cache that is only written has its own."""
        is_cache = not self.gathers and any(name == spec.cache for spec in self.specs)
        return cache_layout(name, shape) if is_cache else self.layout

    @staticmethod
    @lru_cache(maxsize=256)
    def deserialize(text: str) -> "CallSignature":
        """The signature whose `serialized` this is."""
        layout, names, specs, step = json.loads(text)
        return signature_of(layout, tuple(names), tuple(ArraySpec(*spec) for spec in specs), step)


signature_of = cache(CallSignature)


@lru_cache(maxsize=256)
def plain_signature(
    layout: str, count: int, has_out: bool, scaled: bool, step: int, extras: tuple[str, ...]
) -> CallSignature:
    """The signature that rotates `count` arrays. Its operands are the arrays, their outs if any, then `extras`."""
    specs = tuple(ArraySpec(f"arrays[{index}]", f"out[{index}]", scaled=scaled) for index in range(count))
    outs = [f"out[{index}]" for index in range(count)] if has_out else []
    return signature_of(layout, (*(spec.source for spec in specs), *outs, *extras), specs, step)
