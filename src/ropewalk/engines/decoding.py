"""The attention kernels' input: for each block of query positions, its ranges of keys and their extra rotations."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ropewalk.engines.plan import Geometry, Plan

RANGE = np.dtype(
    [(name, "i8") for name in ("start", "stop", "window", "key_origin", "query_origin")]
    + [(name, "f8") for name in ("gain", "sharpness", "bias")]
)
"""A query at i sees the keys at `max(start, i - window) <= j < min(stop, i + 1)`.

Logits are multiplied by `gain * sharpness`. Ranges merge by their log-sum-exp over `sharpness`, plus `bias`.
"""

HIDDEN = -1e30
"""The logit of a masked key. It is finite, so that a query whose keys are all masked gives no NaN."""


@dataclass(frozen=True, eq=False)
class Schedule:
    """An attention method as arrays. A query belongs to the first block whose stop is past its position."""

    stops: NDArray[np.int64]
    """`[blocks]`."""
    ranges: NDArray[Any]
    """`[blocks, ranges]` of `RANGE`."""
    plan: Plan
    """For each range, a rotation on two axes: key j is rotated at `(j - key_origin, 0)`, and query i at
    `(0, i - query_origin)`."""

    @cached_property
    def geometry(self) -> Geometry:
        """The geometry of one range's rotation."""
        return self.plan.geometry._replace(ropes=1)


def has_kernel(dtype: str, head_dim: int, value_dim: int) -> bool:
    """Whether the kernels take these arrays. They keep a head in registers, and work in float32."""
    return (
        dtype in ("float32", "float16", "bfloat16") and 0 < min(head_dim, value_dim) <= max(head_dim, value_dim) <= 576
    )
