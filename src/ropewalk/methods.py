"""The names of the extension methods, and which rope each layer gets under a scaling scheme.

A scheme that depends on length is cut into steps, so that a token's rope depends on its position alone. Nothing here
needs a framework, so the writers and the command line share it with `extend`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from ropewalk.errors import RopeError
from ropewalk.rope import Rope
from ropewalk.rope_parameters import softmax_gain
from ropewalk.scaling import (
    NTK,
    DynamicNTK,
    DynamicYaRN,
    Floats,
    Ladder,
    Linear,
    Llama3,
    LongRoPE,
    Scaling,
    YaRN,
    yarn_gain,
)

STEPS_PER_DOUBLING = 8
MAX_LENGTH = 2**31

SCHEMES: dict[str, Callable[[float, int], Scaling]] = {
    "stepwise": lambda factor, trained: DynamicYaRN(trained),
    "yarn": YaRN,
    "linear": lambda factor, trained: Linear(factor),
    "ntk": lambda factor, trained: NTK(factor),
    "dynamic": DynamicNTK,
    "llama3": Llama3,
}
"""The scheme behind each name, from the extension factor and the trained length."""

METHODS = ("nearfar", *SCHEMES)
"""The names that `extend` takes. The first changes attention and no frequency."""


def require_length(length: int) -> None:
    """Raise for a length whose positions would not fit 32 bits."""
    if length > MAX_LENGTH:
        raise RopeError(f"length={length} is past the limit of {MAX_LENGTH}")


class Step(NamedTuple):
    """The rope of each layer for the tokens before position `end` that no earlier step covers."""

    end: int
    layers: tuple[Rope | None, ...]


@dataclass(frozen=True)
class Blend(Scaling):
    """`added` on top of the frequencies and the amplitude that a model was trained with."""

    native: Scaling
    added: Scaling

    def stretch(self, ladder: Ladder) -> tuple[Floats, float]:
        native_freq, native_amplitude = self.native.stretch(ladder)
        inv_freq, amplitude = self.added.stretch(replace(ladder, inv_freq=native_freq))
        return inv_freq, native_amplitude * amplitude


@dataclass(frozen=True)
class Native:
    """A model's RoPE settings and length before any extension."""

    layers: tuple[Rope | None, ...]
    declared_length: int
    local: frozenset[int] = frozenset()
    """Sliding-window layers with RoPE settings of their own. Their distances do not grow, so they are not scaled."""
    latent: bool = False
    """Whether the softmax scale follows YaRN's `mscale_all_dim`, as in DeepSeek's latent attention."""

    @property
    def trained_length(self) -> int:
        """How far the model reaches as it is: its declared length, or its own YaRN's range if that is longer."""
        schemes = {rope.scaling for rope in self.layers if rope is not None}
        ranges = [round(s.factor * s.original_length) for s in schemes if isinstance(s, YaRN) and s.original_length]
        return max([self.declared_length, *ranges])

    def steps(self, length: int, scaling: str | Scaling) -> list[Step]:
        """The steps that take the model to `length` tokens, by a scheme or its name: one if it is static."""
        require_length(length)
        trained, ropes = self.trained_length, dict.fromkeys(rope for rope in self.layers if rope is not None)
        scheme = _choose(scaling, trained, length)
        if scaling == "stepwise" and isinstance(scheme, DynamicYaRN) and all(map(_ends_ramp_early, ropes)):
            scheme = replace(scheme, beta_slow=2)
        start = getattr(scheme, "original_length", None) or trained
        fixed = {rope: rope.at_length(length if _is_longrope(rope.scaling) else 0) for rope in ropes}
        steps: list[Step] = []
        for end in _step_ends(start, length) if scheme and scheme.depends_on_length else [length]:
            added = scheme.at_length(end) if scheme else None
            scaled = {rope: _stretched(fixed[rope], added, trained, self.latent) for rope in ropes}
            layers = tuple(r and (fixed if index in self.local else scaled)[r] for index, r in enumerate(self.layers))
            if steps and steps[-1].layers == layers:
                steps.pop()
            steps.append(Step(min(end, length), layers))
        return steps


def _is_longrope(scheme: Scaling | None) -> bool:
    """LongRoPE was trained with each list of factors alone, so it is fixed for the whole length and never stepped."""
    return isinstance(scheme, LongRoPE)


def _ends_ramp_early(rope: Rope) -> bool:
    """Whether "stepwise" interpolates in full the pairs that turn less than twice, rather than once, in training.

    That wins back the retrieval that stepping costs. With less than one pair to an octave it
    would move the ramp's end too far, and a model that was trained with YaRN keeps its own ramp.
    """
    return rope.base ** (2 / rope.rotary_dim) <= 2 and not isinstance(rope.scaling, YaRN)


def _choose(scaling: str | Scaling, trained: int, length: int) -> Scaling | None:
    if isinstance(scaling, Scaling):
        return scaling.at_length(length) if _is_longrope(scaling) else scaling
    if not isinstance(scaling, str):
        raise TypeError(f"scaling must be a method's name or a scheme such as YaRN(...), got {type(scaling).__name__}")
    if scaling not in SCHEMES:
        raise RopeError(f"unknown method {scaling!r}: choose one of {', '.join(METHODS)}, or pass a scheme")
    return SCHEMES[scaling](length / trained, trained) if length > trained else None


def _step_ends(start: int, length: int) -> list[int]:
    """Where each step ends. The last may pass `length`, so that no token's factor depends on the length asked for."""
    ends = [start]
    while ends[-1] < length:
        ends.append(int(start * 2 ** (len(ends) / STEPS_PER_DOUBLING)))
    return ends


def _stretched(rope: Rope, added: Scaling | None, trained: int, latent: bool) -> Rope:
    if added is None:
        return rope
    scheme = _combined(rope.scaling, added, trained)
    if latent and isinstance(scheme, YaRN):
        return replace(rope, scaling=scheme, softmax_scale_factor=softmax_gain(scheme.factor, scheme.mscale_all_dim))
    return replace(rope, scaling=scheme)


def _combined(native: Scaling | None, added: Scaling, trained: int) -> Scaling:
    """`added` on top of `native`: as one scheme of the same kind if possible, since a config can hold only that."""
    if native is None:
        return added
    if isinstance(native, Linear) and isinstance(added, Linear):
        return Linear(native.factor * added.factor)
    if isinstance(native, YaRN) and isinstance(added, YaRN) and added == YaRN(added.factor, trained):
        factor = native.factor * added.factor
        amplitude = native.amplitude and native.amplitude * yarn_gain(factor) / yarn_gain(native.factor)
        return replace(native, factor=factor, amplitude=amplitude)
    origin = getattr(native, "original_length", trained)
    if type(added) is type(native) and getattr(added, "original_length", None) == origin != trained:
        return added  # counted from the same origin, it restates the model's scheme rather than adding to it
    return Blend(native, added)
