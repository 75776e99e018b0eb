"""The one cache of launches, for every framework and device."""

from collections.abc import Callable, Hashable
from typing import Any

MAX_LAUNCHES = 1024

cache: dict[Hashable, Callable[..., Any]] = {}
"""Keyed by the call's signature, its geometry and its operands' shapes, strides, dtypes and device."""


def add(key: Hashable, launch: Callable[..., Any]) -> Callable[..., Any]:
    """Add a launch, and return it. A full cache is emptied, since LRU bookkeeping would slow down every hit."""
    if len(cache) >= MAX_LAUNCHES:
        cache.clear()
    cache[key] = launch
    return launch
