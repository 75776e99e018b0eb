"""A rotation as the engines see it: which channels pair up, and how fast each pair turns."""

import json
import math
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ropewalk.engines.phase import fixed_point_turns


class Geometry(NamedTuple):
    """Which channels pair up. A launch depends only on this, so plans with other frequencies share it."""

    head_dim: int
    start: int
    pairs: int
    interleaved: bool
    axes: int
    """Rows of multi-axis positions; 0 if the rotation has no axes."""
    ropes: int = 1


class Plan:
    """One or more rotations of the same geometry.

    `words` has one int64 row per rotation: the fixed-point turns per position `[axes, pairs]`, the same as float64
    bits (for float positions), then the float64 bits of the amplitude. A pair has zeros on the axes that it does not
    follow, so its phase is a plain sum over axes.
    """

    def __init__(self, geometry: Geometry, words: NDArray[np.int64]) -> None:
        words.flags.writeable = False
        self.geometry = geometry
        self.words = words
        self.address: int = words.ctypes.data
        # Compilers treat a string as one constant, and it means the same in every process.
        self.serialized = f"{json.dumps(geometry)}{words.data.hex()}"

    @classmethod
    def build(
        cls, geometry: Geometry, inv_freq: NDArray[np.float64], axis_of_pair: Sequence[int] | None, amplitude: float
    ) -> "Plan":
        """The plan of one rotation, from signed radians per position."""
        both = np.array([fixed_point_turns(inv_freq), (inv_freq / (2 * math.pi)).view(np.int64)])[:, None]
        if axis_of_pair is not None:
            both = both * (np.arange(geometry.axes)[:, None] == np.array(axis_of_pair))
        return cls(geometry, np.concatenate([both.ravel(), np.array([amplitude]).view(np.int64)])[None])

    @classmethod
    def stack(cls, plans: Sequence["Plan"]) -> "Plan":
        """One plan that holds all of `plans`, for `which` to choose from."""
        return cls(plans[0].geometry._replace(ropes=len(plans)), np.concatenate([plan.words for plan in plans]))

    @property
    def turns(self) -> NDArray[np.int64]:
        """Fixed-point turns per position, `[ropes, axes, pairs]`."""
        return self._section(0)

    @property
    def rates(self) -> NDArray[np.float64]:
        """Turns per position in float64, `[ropes, axes, pairs]`."""
        return self._section(1).view(np.float64)

    @property
    def amplitudes(self) -> NDArray[np.float64]:
        """`[ropes]`."""
        return self.words[:, -1].view(np.float64)

    @cached_property
    def adjoint(self) -> "Plan":
        """The backward pass: the same rotation with the sine negated."""
        return self._with(-self.turns, -self.rates, self.amplitudes)

    def _section(self, index: int) -> NDArray[np.int64]:
        return self.words[:, :-1].reshape(self.geometry.ropes, 2, -1, self.geometry.pairs)[:, index]

    def _with(self, turns: NDArray[np.int64], rates: NDArray[np.float64], amplitudes: NDArray[np.float64]) -> "Plan":
        parts = [part.reshape(self.geometry.ropes, -1).view(np.int64) for part in (turns, rates, amplitudes)]
        return Plan(self.geometry, np.concatenate(parts, axis=1))


@lru_cache(maxsize=256)
def deserialize(text: str) -> Plan:
    """The plan whose `serialized` this is."""
    header, bracket, digits = text.partition("]")
    geometry = Geometry(*json.loads(header + bracket))
    return Plan(geometry, np.frombuffer(bytes.fromhex(digits), np.int64).reshape(geometry.ropes, -1).copy())


@lru_cache(maxsize=256)
def derive(action: Literal["shift", "invert", "convert", "table"], plan: Plan, to: Plan | None = None) -> Plan:
    """The plan that carries out another action for a rotation. `to` is the target of "convert"."""
    if action == "table":
        return Plan(plan.geometry._replace(head_dim=2 * plan.geometry.pairs, start=0, interleaved=False), plan.words)
    if action == "shift":
        return plan._with(plan.turns, plan.rates, np.ones(plan.geometry.ropes))
    if action == "invert":
        return plan._with(-plan.turns, -plan.rates, 1 / plan.amplitudes)
    assert to is not None
    return plan._with(to.turns - plan.turns, to.rates - plan.rates, to.amplitudes / plan.amplitudes)
