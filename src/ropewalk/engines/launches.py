"""The one cache of launches, for every framework and device."""

from collections.abc import Callable, Hashable
from typing import Any

MAX_LAUNCHES = 1024

cache: dict[Hashable, Callable[..., Any]] = {}
"""By the call's signature, its geometry and its operands' shapes, strides, dtypes and device."""


def keep(key: Hashable, launch: Callable[..., Any]) -> Callable[..., Any]:
    """Add a launch, and return it. A full cache starts again, so that a hit has no order to keep up."""
    if len(cache) >= MAX_LAUNCHES:
        cache.clear()
    cache[key] = launch
    return launch
