"""Which columns of k and v hold each row's tokens."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from ropewalk.attention.blocks import Tokens
from ropewalk.errors import RopeError

Span = tuple[int, int]
"""The columns of a row's keys, as (start, stop)."""


class KeyBounds(NamedTuple):
    """`padding` and `lengths` as they were given: each None, a NumPy array, or an array of the call's framework."""

    padding: Any
    lengths: Any

    @property
    def on_host(self) -> bool:
        return all(value is None or isinstance(value, np.ndarray) for value in self)

    def spans(self, rows: int, capacity: int) -> list[Span]:
        """The span of each row. This reads arrays on a device."""
        starts, stops = (
            [default] * rows if x is None else _per_row(x, rows) for x, default in zip(self, (0, capacity), strict=True)
        )
        for name, values in zip(self._fields, (starts, stops), strict=True):
            if values and not 0 <= min(values) <= max(values) <= capacity:
                found = min(values) if min(values) < 0 else max(values)
                raise RopeError(f"{name} holds {found}, but k has {capacity} tokens: each must be from 0 to that")
        return [(min(start, stop), stop) for start, stop in zip(starts, stops, strict=True)]


def _per_row(values: Any, rows: int) -> list[int]:
    found = values.tolist()
    return found if isinstance(found, list) else [found] * rows


def by_sequence(spans: Sequence[Span], queries: int) -> list[tuple[Tokens, tuple[slice, ...], tuple[slice, ...]]]:
    """For adjacent rows with the same non-empty span: their `Tokens`, and their indices into q and into k and v."""
    found: list[tuple[Tokens, tuple[slice, ...], tuple[slice, ...]]] = []
    row = 0
    for (start, stop), alike in groupby(spans):
        rows = slice(row, row := row + len(list(alike)))
        if count := min(queries, stop - start):
            where = (rows, slice(None), slice(queries - count, None)), (rows, slice(None), slice(start, stop))
            found.append((Tokens(stop - start, count), *where))
    return found
