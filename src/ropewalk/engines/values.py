"""Checks on the values of index arrays, used only on the host: reading them from a GPU would synchronise it."""

import math
from typing import Any

import numpy as np

from ropewalk.engines.shapes import Shapes
from ropewalk.engines.signature import CallSignature
from ropewalk.errors import RopeError


def capacity(signature: CallSignature, shapes: Shapes) -> int:
    """How many slots the call's caches have; 0 without a cache."""
    pages = [shapes.heads[spec.cache][:2] for spec in signature.specs if spec.cache]
    if any(other != pages[0] for other in pages):
        raise RopeError(f"the key and value caches must have the same (pages, slots), got {pages[0]} and {pages[1]}")
    return pages[0][0] * pages[0][1] if pages else 0


def check_slots(slots: Any, limit: int) -> None:
    """Raise unless every slot is -1 or below `limit`, and none is named twice."""
    values = (slots if slots.ndim == 1 else slots.reshape(-1)).tolist()
    if not values:
        return
    distinct = set(values)
    low, high = min(distinct), max(distinct)
    if low < -1 or high >= limit:
        raise RopeError(f"slots holds {low if low < -1 else high}, but the cache has {limit} slots; -1 skips a token")
    if len(distinct) < len(values) and len(distinct - {-1}) < len(values) - values.count(-1):
        found, counts = np.unique(values, return_counts=True)
        raise RopeError(f"slots names slot {found[counts > 1][-1]} more than once: give each token its own")


def check_which(which: Any, ropes: int) -> None:
    """Raise unless every index picks one of `ropes` ropes."""
    for index in set(which.reshape(-1).tolist()):
        if not 0 <= index < ropes:
            raise RopeError(f"which holds {index}, but the batch has {ropes} ropes: use 0 to {ropes - 1}")


def check_finite(name: str, positions: Any) -> None:
    """Raise if a float position is NaN or infinite."""
    few = positions.ndim == 1 and positions.shape[0] <= 64  # where Python is quicker than NumPy
    if not (all(map(math.isfinite, positions.tolist())) if few else np.isfinite(np.asarray(positions)).all()):
        raise RopeError(f"{name} must be finite, but holds NaN or infinity")
