"""Angles as integers.

A frequency is stored as a 64-bit fraction of a turn. Its wrapping product with a position drops the whole turns
exactly, so a far position is as accurate as a near one. The top two bits of that phase give the nearest quarter
turn; what is left lies within an eighth of a turn, where a short series gives cos and sin.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

_TURNS_PER_RADIAN = 0x28BE60DB9391054A7F09D5F47D4D3770  # floor(2**128 / (2 pi))


def fixed_point_turns(radians: NDArray[np.float64]) -> NDArray[np.int64]:
    """Each angle as the nearest multiple of 2**-64 turns. Dividing by 2 pi in float64 would cost 11 of the bits."""
    words = [(int(scaled) * _TURNS_PER_RADIAN + 2**159 >> 160) % 2**64 for scaled in (radians * 2.0**96).tolist()]
    return np.array(words, dtype=np.uint64).view(np.int64)


def _taylor(first_power: int, terms: int) -> tuple[float, ...]:
    return tuple((-1) ** k / math.factorial(first_power + 2 * k) for k in reversed(range(terms)))


SERIES = {32: (_taylor(0, 6), _taylor(1, 5)), 64: (_taylor(0, 9), _taylor(1, 9))}
"""By float width: the coefficients of cos(r) and sin(r) / r in r**2, highest first, for |r| <= pi / 4."""


def small_angle_cos_sin(angle: Any, bits: int) -> tuple[Any, Any]:
    """cos and sin of angles within an eighth of a turn, for any values that have `*` and `+`."""
    square = angle * angle
    sums = []
    for highest, *rest in SERIES[bits]:
        total = highest
        for coefficient in rest:
            total = square * total + coefficient
        sums.append(total)
    return sums[0], sums[1] * angle
