"""What a reader returns: the rope of each layer, and the evidence for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ropewalk.errors import RopeError
from ropewalk.rope import Rope

MAX_LAYERS = 4096


class Origin(NamedTuple):
    """A value that went into a rope, and where it came from: a key, a family default or an override."""

    value: Any
    source: str


class Cause(NamedTuple):
    """The config key that transformers reads differently."""

    key: str
    value: Any = None
    """The key's value, where only that value is misread. None where the key is, whatever it holds."""


@dataclass(frozen=True)
class Group:
    """Layers that rotate alike."""

    layers: tuple[int, ...]
    rope: Rope | None
    """None where the layers do not rotate."""
    kind: str = ""
    """The checkpoint's own name for these layers, such as "sliding_attention"."""
    attends: bool = True
    """False for layers without softmax self-attention: recurrent, convolutional or cross-attention ones."""
    trained_length: int | None = None
    extended_length: int | None = None
    """The length that the scaling stretches `trained_length` to; None without scaling."""
    origins: Mapping[str, Origin] = field(default_factory=dict)
    """By the name of the value, such as "base"."""


@dataclass(frozen=True)
class Reading:
    """A checkpoint's RoPE, explained. Every layer is in exactly one group."""

    model_type: str | None
    groups: tuple[Group, ...]
    notes: tuple[str, ...] = ()
    """What else a user should know, such as keys that were overridden or have no effect."""
    differences_by_cause: Mapping[Cause, str] = field(default_factory=dict)
    """Where transformers reads the same file differently, with a sentence for each."""
    counted: bool = True
    """False if the source does not say how many layers there are; `groups` then describes a single one."""
    inert: Mapping[str, str] = field(default_factory=dict)
    """The keys that look as if they bore on positions, each with the reason why it has no effect."""

    @property
    def differences(self) -> tuple[str, ...]:
        """The sentences of `differences_by_cause`."""
        return tuple(self.differences_by_cause.values())

    @property
    def layers(self) -> list[Rope | None]:
        """One `Rope` per layer, None where a layer does not rotate."""
        ropes = {layer: group.rope for group in self.groups for layer in group.layers}
        return [ropes[layer] for layer in range(len(ropes))]

    def shared(self) -> Rope:
        """The one `Rope` of all self-attention layers. Raises `RopeError` if there is none."""
        if cause := self.why_no_rope:
            raise RopeError(cause)
        attending = [group for group in self.groups if group.attends]
        rope, *others = {group.rope for group in attending}
        if others or rope is None:
            parts = (f"{spans(g.layers)}: {'no rotation' if g.rope is None else _brief(g.rope)}" for g in attending[:4])
            raise RopeError(
                f"the layers of this model do not all rotate alike ({'; '.join(parts)}): "
                "use load_layers, which gives one Rope per layer"
            )
        return rope

    @property
    def why_no_rope(self) -> str | None:
        """One line that gives the cause, if no layer rotates."""
        if any(group.rope is not None for group in self.groups):
            return None
        causes = {group.origins["rotates"].source: None for group in self.groups if "rotates" in group.origins}
        return f"this {self.model_type} model does not use RoPE: {'; '.join(causes) or 'none of its layers rotates'}"


def _brief(rope: Rope) -> str:
    scheme = "" if rope.scaling is None else f", {type(rope.scaling).__name__}"
    return f"base {rope.base:g}, {rope.rotary_dim} of {rope.head_dim} channels{scheme}"


def spans(indices: Sequence[int], limit: int = 4) -> str:
    """Ascending indices as at most `limit` runs.

    >>> spans([0, 1, 2, 5, 7, 8])
    '0-2, 5, 7-8'
    """
    present = set(indices)
    starts, ends = ([index for index in indices if index + step not in present] for step in (-1, 1))
    runs = [str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True)]
    return ", ".join(runs if len(runs) <= limit else [*runs[: limit - 1], "...", runs[-1]])
