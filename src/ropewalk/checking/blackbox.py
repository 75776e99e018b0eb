"""Calling someone else's rotation: their framework's arrays in, checked float64 out."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from ropewalk.errors import RopeError
from ropewalk.extras import require
from ropewalk.scaling import Floats

Framework: TypeAlias = Literal["numpy", "torch", "jax", "mlx"]
Rotation: TypeAlias = Callable[[Any, Any], Any]

_CONSTRUCTORS = {
    "numpy": ("numpy", "asarray"),
    "torch": ("torch", "from_numpy"),
    "jax": ("jax.numpy", "asarray"),
    "mlx": ("mlx.core", "array"),
}


@dataclass(frozen=True)
class BlackBox:
    """`fn(x, positions)` on `[tokens, heads, head_dim]` and `[tokens]` arrays of `framework`."""

    fn: Rotation
    head_dim: int
    framework: Framework = "numpy"
    axes: int = 0
    """If not 0, `fn` takes `[axes, tokens]` positions."""
    moving: int | None = None
    """The one axis that gets the positions while the others stay at 0. None is all of them."""

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"fn must be a function of (x, positions), got {type(self.fn).__name__}")
        if self.framework not in tuple(_CONSTRUCTORS):
            raise RopeError(f"framework must be one of {', '.join(map(repr, _CONSTRUCTORS))}, got {self.framework!r}")
        require(self.framework, self.framework)

    def __call__(self, heads: Floats, positions: ArrayLike) -> Floats:
        """The same `[heads, head_dim]` input at each of `[tokens]` positions, as `[tokens, heads, head_dim]`."""
        module, name = _CONSTRUCTORS[self.framework]
        convert = getattr(import_module(module), name)
        # Both are fresh copies, so fn may write to them.
        where = np.array(positions, dtype=np.int64)
        x = np.tile(heads.astype(np.float32), (len(where), 1, 1))
        shape = x.shape
        if self.axes:
            where = np.outer([self.moving in (None, axis) for axis in range(self.axes)], where)
        with np.errstate(all="ignore"):
            result = _to_numpy(self.fn(convert(x), convert(where)))
        if result.shape != shape:
            raise RopeError(
                f"fn returned shape {result.shape} for an input of shape {shape}: "
                "it must return one array, [tokens, heads, head_dim] like its input"
            )
        return result

    def usable_length(self, length: int) -> tuple[int, Exception | None]:
        """How many positions, up to `length`, give finite output, and what is raised at the next, if anything."""
        ones = np.ones((1, self.head_dim))
        # An error this early is a plain bug, and its traceback is the best report.
        if not np.isfinite(self(ones, [0, 1])).all():
            return 0, None
        raised: dict[int, Exception] = {}

        def fails(position: int) -> bool:
            try:
                return not np.isfinite(self(ones, [0, position])).all()
            except Exception as error:  # each framework has its own error for an index past a table
                raised[position] = error
                return True

        end = first_where(fails, 1, length - 1) if fails(length - 1) else length
        return end, raised.get(end)


def first_where(holds: Callable[[int], bool], low: int, high: int) -> int:
    """The first integer in `(low, high]` from which `holds` is true, given that it is true at `high`."""
    return low + 1 + bisect_left(range(low + 1, high), True, key=holds)


def _to_numpy(result: Any) -> Floats:
    if hasattr(result, "detach"):
        result = result.detach().cpu().double().numpy()
    elif type(result).__module__.startswith("mlx"):
        result = result.astype(import_module("mlx.core").float32)  # NumPy cannot read MLX's bfloat16
    array = np.asarray(result)
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise TypeError(f"fn must return an array of real numbers, got {type(result).__name__} of {array.dtype}")
    return array.astype(np.float64)
