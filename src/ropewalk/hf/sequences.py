"""Splitting a batch, with its padding and packing, into the sequences that attend separately.

A column is an index along a row of the batch, counting cached tokens and padding. A position is what RoPE gets.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ropewalk.attention.blocks import Integers, Tokens
from ropewalk.errors import RopeError
from ropewalk.hf.masks import VisibleKeys

Columns = range | Integers
"""Ascending columns of a row. A run of them is a `range`, which costs nothing however long it is."""


class TokenSequence(NamedTuple):
    """Tokens that attend to each other."""

    row: int
    columns: Columns
    """Their columns, those in the cache included."""
    new: int
    """How many of them are in this call."""
    positions: Integers | None
    """`[axes or 1, tokens]`, counted from the first token, if they are not 0, 1, 2..."""
    origin: int = 0
    """The first token's position, if that is not just because of padding."""

    @property
    def length(self) -> int:
        """How many positions it takes up."""
        return len(self.columns) if self.positions is None else int(self.positions.max()) + 1


def find_sequences(
    positions: Integers, is_token: NDArray[np.bool_] | None, past: int, stored: Integers | None
) -> tuple[list[TokenSequence], Integers | None]:
    """The sequences in a call with `[axes, B, S]` positions, and the positions to store with its cache.

    A cached token's position is usually its column, or its rank among the tokens of its row. Only where it is neither,
    as after an image, are the positions of all columns stored: `[axes, B, past]` or longer.
    """
    _, rows, count = positions.shape
    if stored is not None and (stored.shape[1] != rows or stored.shape[2] < past):
        raise RopeError("this cache has other rows or tokens than the model gave it, so their positions are unknown")
    by_row = [
        range(past + count) if is_token is None else _compact(np.flatnonzero(is_token[row])) for row in range(rows)
    ]
    if stored is None and (usual := _one_per_row(positions, by_row, past)) is not None:
        return usual, None
    found: list[TokenSequence] = []
    to_store, regular = np.zeros((len(positions), rows, past + count), np.int64), True
    for row, columns in enumerate(by_row):
        cached, places = _before(columns, past), _array(columns)
        own = positions[:, row, places[cached:] - past]
        earlier = _cached_positions(places, cached, own, None if stored is None else stored[:, row])
        whole = to_store[:, row, places] = np.concatenate([np.broadcast_to(earlier, (len(own), cached)), own], axis=1)
        regular = regular and ((whole == np.arange(len(places))).all() or (whole == places).all())
        found += _split(row, places, whole, cached) if own.size else []
    return found, None if regular else to_store


def _one_per_row(positions: Integers, by_row: list[Columns], past: int) -> list[TokenSequence] | None:
    """The sequences, if each row is one, with padding only at its ends. This costs nothing for cached tokens."""
    found = []
    for row, columns in enumerate(by_row):
        if not isinstance(columns, range):
            return None
        if new := range(max(columns.start, past), columns.stop):
            lag = _array(new) - positions[:, row, new.start - past : new.stop - past]
            if lag.any() and (lag != columns.start).any():
                return None
            found.append(TokenSequence(row, columns, len(new), None))
    return found


def _array(columns: Columns) -> Integers:
    return np.arange(columns.start, columns.stop) if isinstance(columns, range) else columns


def _compact(columns: Integers) -> Columns:
    if not len(columns):
        return range(0)
    return range(int(columns[0]), int(columns[-1]) + 1) if columns[-1] - columns[0] == len(columns) - 1 else columns


def _before(columns: Columns, column: Any) -> Any:
    """How many of `columns` lie before a column, or before each of an array of them."""
    if isinstance(columns, range):
        found = np.minimum(np.maximum(column - columns.start, 0), len(columns))
    else:
        found = columns.searchsorted(column)
    return found if np.ndim(found) else int(found)


def _cached_positions(columns: Integers, cached: int, own: Integers, stored: Integers | None) -> Integers:
    earlier = columns[:cached]
    choices = [np.arange(cached)[None], earlier[None]] if stored is None else [stored[:, earlier]]
    if not cached or not own.size:
        return choices[0]
    for choice in choices:
        last = choice[:, -1]
        # After an image, the text goes on from a place that only the family knows.
        if last.min() != last.max() or (stored is not None and own[:, 0].min() != own[:, 0].max()):
            return choice
        if own[:, 0].min() - last[0] in (1, columns[cached] - columns[cached - 1]):
            return choice
    raise RopeError(
        f"position {own[:, 0].min()} does not follow on from the {cached} tokens in the cache, "
        "so their positions are unknown: count on from them, in a cache that drops no tokens"
    )


def _split(row: int, columns: Integers, positions: Integers, cached: int) -> list[TokenSequence]:
    """Cut a row where its positions start again, as those of packed sequences do."""
    edges = [0, *(np.flatnonzero(positions[:, 1:].max(axis=0) == 0) + 1).tolist(), len(columns)]
    sequences = []
    for start, stop in pairwise(edges):
        if stop <= cached:
            continue
        origin = int(positions[:, start].min())
        own = positions[:, start:stop] - origin
        if len(own) == 1 and (np.diff(own) < 0).any():
            raise RopeError("position_ids fall within a sequence: they must rise, or start again from 0")
        plain, kept = (own == np.arange(stop - start)).all(), _compact(columns[start:stop])
        new = stop - max(start, cached)
        sequences.append(TokenSequence(row, kept, new, None if plain else own, 0 if origin == kept[0] else origin))
    return sequences


class SubBatch(NamedTuple):
    """Adjacent rows whose sequences have the same shape: which queries and keys to take, and how they attend."""

    rows: slice
    queries: slice | Integers
    keys: slice | Integers
    tokens: Tokens


def sub_batches(
    sequences: Sequence[TokenSequence],
    past: int,
    offset: int,
    mask_keys: VisibleKeys | None,
    causal: bool,
    sinks: int = 0,
) -> list[SubBatch]:
    """The sub-batches of a layer whose keys start at column `offset`. The first `sinks` keys are attention sinks."""
    found: list[SubBatch] = []
    for row, columns, new, positions, _ in sequences:
        if dropped := _before(columns, offset):
            positions = np.arange(dropped, len(columns))[None] if positions is None else positions[:, dropped:].copy()
            positions[:, :sinks] = np.arange(sinks)
            columns = columns[dropped:]
        if mask_keys is None and found and found[-1].rows.stop > row:
            raise _packing_error()
        visible, looks_back = (
            (None, causal) if mask_keys is None else _visible(mask_keys, row, columns, new, past, causal)
        )
        queries, keys = _index(columns[len(columns) - new :], past), _index(columns, offset)
        sub_batch = SubBatch(
            slice(row, row + 1), queries, keys, Tokens(len(columns), new, positions, visible, looks_back)
        )
        if found and found[-1].rows.stop == row and _same_shape(found[-1], sub_batch):
            sub_batch = sub_batch._replace(rows=slice(found.pop().rows.start, row + 1))
        found.append(sub_batch)
    return found


def _visible(
    mask_keys: VisibleKeys, row: int, columns: Columns, new: int, past: int, causal: bool
) -> tuple[tuple[Integers, Integers] | None, bool]:
    """`Tokens.visible` and `Tokens.causal`."""
    query_columns = _array(columns[len(columns) - new :]) - past
    first_column, stop_column, count = (values[row % len(values), query_columns] for values in mask_keys)
    if (first_column < columns[0]).any() or (stop_column > columns[-1] + 1).any():
        raise _packing_error()
    first, stop, own = (
        _before(columns, first_column),
        _before(columns, stop_column),
        len(columns) - new + np.arange(new),
    )
    if ((stop - first != count) | (first > own) | (stop <= own)).any():
        raise RopeError("the attention mask must show each token one unbroken run of tokens that includes itself")
    causal = causal and not (new > 1 and (stop == len(columns)).all())
    usual = not first.any() and (stop == (own + 1 if causal else len(columns))).all()
    return None if usual else (first, stop), causal


def _packing_error() -> RopeError:
    return RopeError(
        "position_ids hold packed sequences that the attention mask does not keep apart: "
        "pass use_cache=False and no attention_mask, or put each in a row of its own"
    )


def _index(columns: Columns, offset: int) -> slice | Integers:
    return slice(columns.start - offset, columns.stop - offset) if isinstance(columns, range) else columns - offset


def _same_shape(first: SubBatch, second: SubBatch) -> bool:
    def arrays(sub_batch: SubBatch) -> list[Any]:
        return [
            sub_batch.queries,
            sub_batch.keys,
            sub_batch.tokens.positions,
            sub_batch.tokens.visible,
            sub_batch.tokens.causal,
        ]

    return all(map(np.array_equal, arrays(first), arrays(second)))
