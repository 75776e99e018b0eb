"""Which position axis each pair of a black-box rotation follows."""

from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from ropewalk.axes import Axial, axial
from ropewalk.checking.positions import sample_positions
from ropewalk.checking.probe import Ints, NotARotation, Probe
from ropewalk.checking.result import Fault
from ropewalk.errors import RopeError
from ropewalk.rope import Rope

NO_AXIS = -1
"""The axis of a pair that does not turn."""


def followed_axes(found: Probe) -> Ints:
    """`[pairs]`, from moving along one axis at a time. Raises `NotARotation` if a pair follows none alone."""
    box = found.box
    positions = sample_positions(found.length)
    together = found.turns(positions)
    at_rest, slack = together[:1], 16 * found.noise * found.amplitude
    alone = np.stack([replace(found, box=replace(box, moving=axis)).turns(positions) for axis in range(box.axes)])
    # Sines show the slowest turn: they are exactly zero on a pair that is left alone.
    moves = (alone.imag != at_rest.imag).any(axis=1)
    whole = (np.abs(alone - together) <= slack).all(axis=1)
    if (mixed := (moves.sum(axis=0) > 1) | (moves & ~whole).any(axis=0)).any():
        pair = int(mixed.argmax())
        axes = np.flatnonzero(moves[:, pair]).tolist()
        raise NotARotation("axes mixed", f"pair {pair} does not follow one axis alone: it moves with axes {axes}")
    followed: Ints = np.where(moves.any(axis=0), moves.argmax(axis=0), NO_AXIS)
    return followed


def axis_faults(followed: Ints, rope: Rope) -> list[Fault]:
    """How the `[pairs]` axes that were found differ from the rope's."""
    wanted = np.array(rope.axis_of_pair)
    if len(followed) != len(wanted):
        return []  # another slice turns, which is the fault
    turning = followed != NO_AXIS
    actual, wanted = followed[turning], wanted[turning]
    if (actual == wanted).all():
        return []
    if len(set(actual)) == 1 < len(set(wanted)):
        return [Fault("axes ignored", f"every pair follows axis {actual[0]}")]
    renaming = sorted(set(zip(wanted.tolist(), actual.tolist(), strict=True)))
    if len(renaming) == len(set(wanted)) == len(set(actual)):
        moved = (f"the pairs of axis {own} follow axis {other}" for own, other in renaming if own != other)
        return [Fault("axes swapped", ", and ".join(moved))]
    faults = []
    if _chunked(actual) != _chunked(wanted):
        found, right = ("chunked", "interleaved") if _chunked(actual) else ("interleaved", "chunked")
        faults.append(Fault(f"axes {found}", f"the sections are {found}, and should be {right}"))
    counts = [np.bincount(axes, minlength=wanted.max() + 1).tolist() for axes in (actual, wanted)]
    if counts[0] != counts[1]:
        faults.append(Fault("sections", f"the axes have {counts[0]} pairs, and should have {counts[1]}"))
    first = int((actual != wanted).argmax())
    detail = f"pair {np.flatnonzero(turning)[first]} follows axis {actual[first]}, and should follow {wanted[first]}"
    return faults or [Fault("axes", detail)]


def with_found_widths(followed: Ints, rope: Rope) -> Rope:
    """An axial `rope` with the measured widths, so that the frequencies they imply are not reported as well."""
    if not isinstance(rope.axes, Axial) or NO_AXIS in followed or not _chunked(followed):
        return rope
    try:
        return replace(rope, axes=axial([2 * len(list(run)) for _, run in groupby(followed)]))
    except RopeError:
        return rope


def _chunked(axes: Any) -> bool:
    return len(list(groupby(axes))) == len(set(axes))
