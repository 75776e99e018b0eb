"""Faults in how a function reads positions. Angles are compared with its own frequencies, right or wrong."""

import numpy as np
from numpy.typing import NDArray

from ropewalk.checking.blackbox import first_where
from ropewalk.checking.probe import Ints, Probe, wrap
from ropewalk.checking.result import Fault
from ropewalk.scaling import Floats

FLOAT32_ANGLE = 2.0**-19
"""The relative error allowed in an angle: some float32 roundings, and 256 times less than one in float16."""

_BFLOAT16_ANGLE = 2.0**-6
"""The relative error of an angle whose position, frequency and product were each rounded to bfloat16."""


def sample_positions(length: int) -> Ints:
    """Ascending positions below `length`: the first few, the last few, and odd ones at every scale between."""
    spread = np.geomspace(5, max(length, 5), 96).astype(np.int64) | 1
    positions = np.unique(np.concatenate([np.arange(5), spread, length - np.arange(1, 4)]))
    return positions[(positions >= 0) & (positions < length)]


def position_faults(found: Probe) -> list[Fault]:
    """Clamped, wrapped, ignored or rounded positions."""
    positions = sample_positions(found.length)
    angles = _angles(found, positions)
    if not (wrong := _deviates(found, positions, angles)).any():
        return []
    if not _deviates(found, np.arange(len(positions)), angles).any():
        return [Fault("positions ignored", "each token is turned by its index in the array instead")]

    faults = []
    stop = first_where(lambda position: _same(found, position, found.length - 1), 0, found.length - 1)
    # Rounding also makes the last few positions alike, but then earlier ones are wrong too.
    margin = found.length * _BFLOAT16_ANGLE if wrong[positions <= stop].any() else 0
    if stop < found.length - 1 - margin:
        faults.append(Fault("positions clamped", f"every one past {stop} is treated as {stop}"))
        wrong &= positions <= stop
    if not wrong.any():
        return faults

    at = int(wrong.argmax())
    onset = first_where(lambda position: _deviates_at(found, position), int(positions[at - 1]), int(positions[at]))
    if not _deviates(found, positions[wrong], angles[wrong], _BFLOAT16_ANGLE).any():
        worst = np.abs(wrap(angles - positions[:, None] * found.velocity))[wrong].max()
        detail = f"angles go wrong by token {onset}, and by up to {worst:.2g} radians; compute them in float32 or wider"
        return [*faults, Fault("positions in low precision", detail)]
    if _same(found, onset, 0):
        return [*faults, Fault("positions wrapped", f"{onset} is treated as 0")]
    return [*faults, Fault("positions misread", f"by token {onset} the angles no longer grow in step with them")]


def _angles(found: Probe, positions: Ints | list[int]) -> Floats:
    return np.angle(found.turns(positions))


def _same(found: Probe, first: int, second: int) -> bool:
    return bool(np.array_equal(*found.turns([first, second])))


def _deviates(found: Probe, positions: Ints, angles: Floats, relative: float = FLOAT32_ANGLE) -> NDArray[np.bool_]:
    """Which of `[tokens]` positions have `[tokens, pairs]` angles that the function's own frequencies do not give."""
    along = positions[:, None]
    allowed = along * (relative * np.abs(found.velocity) + found.uncertainty) + 4 * found.noise
    return np.asarray((np.abs(wrap(angles - along * found.velocity)) > allowed).any(axis=1))


def _deviates_at(found: Probe, position: int) -> bool:
    return bool(_deviates(found, np.array([position]), _angles(found, [position]))[0])
