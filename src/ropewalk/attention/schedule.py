"""A method as a `Schedule` of plain arrays, for kernels and compilers that learn a row's length only as they run."""

import math
from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from ropewalk.attention.method import END, Method, Range, ranges_of
from ropewalk.engines.decoding import RANGE, Schedule
from ropewalk.engines.plan import Plan
from ropewalk.rope import Rope


def schedule_at(method: Method, rope: Rope, spans: Iterable[tuple[int, int]]) -> Schedule:
    """The blocks of the last query in each span of columns."""
    return _schedule(method, rope, tuple(sorted({method.span(max(stop - start - 1, 0)) for start, stop in spans})))


@lru_cache(maxsize=64)
def schedule_up_to(method: Method, rope: Rope, length: int, start: int = 0) -> Schedule:
    """The blocks of the causal queries from `start` to `length`."""
    blocks = [method.span(start)]
    while blocks[-1][1] < length:
        blocks.append(method.span(blocks[-1][1]))
    return _schedule(method, rope, tuple(blocks))


@lru_cache(maxsize=256)
def _schedule(method: Method, rope: Rope, blocks: tuple[tuple[int, int], ...]) -> Schedule:
    by_block = [sorted(ranges_of(method, rope, start), key=lambda keys: -keys.sharpness) for start, _ in blocks]
    count = max(map(len, by_block))
    ranges = [keys for found in by_block for keys in (*found, *[Range(0, 0)] * (count - len(found)))]
    return Schedule(
        np.array([stop for _, stop in blocks], np.int64),
        np.array([_fields(keys) for keys in ranges], RANGE).reshape(len(blocks), count),
        Plan.stack([_plan(rope, keys) for keys in ranges]),
    )


def _fields(keys: Range) -> tuple[float, ...]:
    origins = (turn.origin if turn else 0 for turn in (keys.keys, keys.queries))
    window = END if keys.window is None else keys.window
    return keys.start, keys.stop, window, *origins, keys.gain, keys.sharpness, keys.bias


def _plan(rope: Rope, keys: Range) -> Plan:
    geometry = rope._fixed().geometry._replace(axes=2)
    words, amplitude = np.zeros((2, 2, geometry.pairs), np.int64), 1.0
    for axis, turn in enumerate((keys.keys, keys.queries)):
        if turn is not None:
            plan = turn.rope._fixed()
            # A kernel's token is at one position on all of the rope's axes, and a pair follows just one of them.
            words[:, axis] = plan.turns[0].sum(axis=0), plan.rates[0].sum(axis=0).view(np.int64)
            amplitude *= math.sqrt(turn.rope.amplitude)
    return Plan(geometry, np.append(words, np.array(amplitude).view(np.int64))[None])
