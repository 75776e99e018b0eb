"""A static extension: one fixed rope for each layer, which is all that configs, GGUF files and other engines hold."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ropewalk.methods import Blend, Native
from ropewalk.rope import Rope
from ropewalk.scaling import Scaling, YaRN

STATIC_METHODS = ("yarn", "linear", "ntk", "llama3")
"""The names in `METHODS` that do not depend on the length of the input."""


@dataclass(frozen=True)
class StaticExtension:
    """The rope of each layer before and after."""

    length: int
    before: tuple[Rope | None, ...]
    after: tuple[Rope | None, ...]
    sliding: frozenset[int]
    """The layers with a sliding window."""

    @classmethod
    def of(
        cls, native: Native, sliding: frozenset[int], length: int, method: str, betas: Mapping[str, float]
    ) -> "StaticExtension":
        """`method` on the model `native`. `betas` replace fields of YaRN, even in a model that has its own."""
        (step,) = native.steps(length, method)
        ramped = {
            new: replace(new, scaling=_with(new.scaling, betas))
            for old, new in set(zip(native.layers, step.layers, strict=True))
            if betas and new and new != old
        }
        return cls(length, native.layers, tuple(new and ramped.get(new, new) for new in step.layers), sliding)

    @property
    def changed(self) -> dict[int, Rope]:
        """The new rope of each layer that has one, the layers with full attention first."""
        order = sorted(range(len(self.after)), key=self.sliding.__contains__)
        return {index: rope for index in order if (rope := self.after[index]) and rope != self.before[index]}

    @property
    def rope(self) -> Rope:
        """The new rope of the layers that see furthest."""
        return next(iter(self.changed.values()))

    @property
    def scheme(self) -> Scaling | None:
        """Its scheme, without a scheme of another kind that the model was trained with."""
        scaling = self.rope.scaling
        return scaling.added if isinstance(scaling, Blend) else scaling


@dataclass(frozen=True)
class Options:
    """The arguments that give an engine an extension, and where it departs from that. Without any, the reason."""

    arguments: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()


def _with(scaling: Scaling | None, betas: Mapping[str, Any]) -> Scaling:
    if isinstance(scaling, Blend):
        return replace(scaling, added=_with(scaling.added, betas))
    assert isinstance(scaling, YaRN)
    return replace(scaling, **betas)
