"""Rotating by angles that the caller computes, as when frequencies are learned."""

from typing import Any, TypeVar, overload

from ropewalk.engines.layout import Layout
from ropewalk.errors import integer
from ropewalk.frameworks.dispatch import rotate_by_angles
from ropewalk.rope import Pairing, check_pairing

Array = TypeVar("Array")


@overload
def rotate(
    x: Array, /, *, angles: Array, layout: Layout, pairing: Pairing = "half", rotary_start: int = 0
) -> Array: ...


@overload
def rotate(
    q: Array, k: Array, /, *more: Array, angles: Array, layout: Layout, pairing: Pairing = "half", rotary_start: int = 0
) -> tuple[Array, ...]: ...


def rotate(*arrays: Any, angles: Any, layout: Layout, pairing: Pairing = "half", rotary_start: int = 0) -> Any:
    """Turn each channel pair by its own angle. Gradients reach both the arrays and the angles.

    Args:
        arrays: NumPy, PyTorch, JAX or MLX arrays with the same tokens. One gives one array; several give a tuple.
        angles: float32 or float64 radians, in the arrays' framework: `[tokens, pairs]`, or with every dimension of
            `layout`, where the batch may be 1 and the heads any divisor of the arrays' heads.
        layout: the axis order: "bshd", "bhsd", "sbhd" or "thd".
        pairing, rotary_start: as in `Rope`. `2 * pairs` channels turn, and the rest pass through.

    >>> import numpy as np
    >>> rotate(np.array([[[1.0, 0.0]]]), angles=np.array([[1.0]]), layout="thd").round(4)
    array([[[0.5403, 0.8415]]])
    """
    interleaved = check_pairing("pairing", pairing) == "interleaved"
    results = rotate_by_angles(arrays, angles, layout, integer("rotary_start", rotary_start, minimum=0), interleaved)
    return results[0] if len(results) == 1 else results
