"""Moving a checkpoint's query and key weights from one pairing to the other."""

from typing import Any, TypeVar

import numpy as np

from ropewalk import frameworks
from ropewalk.errors import RopeError, integer
from ropewalk.rope import Pairing, Rope, check_pairing

Array = TypeVar("Array")


def permute_weights(weight: Array, rope: Rope, *, to: Pairing, axis: int = 0) -> Array:
    """A copy of a q or k projection made for `rope`, reordered to give the same scores under the pairing `to`.

    Permute the weights, the biases and any per-channel norm weights of both q and k. Only rotated channels move.

    Args:
        weight: any array whose `axis` holds whole heads of `rope.head_dim`: `[heads * head_dim, hidden]` as PyTorch
            stores it, `[heads * head_dim]` or `[head_dim]`. The number of heads is read from it.
        axis: the output channels; -1 for a Flax kernel.

    >>> permute_weights(np.arange(8), Rope(8, pairing="interleaved"), to="half")
    array([0, 2, 4, 6, 1, 3, 5, 7])
    """
    array: Any = weight
    space = frameworks.of("weight", array).namespace(array)
    if not isinstance(rope, Rope):
        raise TypeError(f"rope must be a Rope, got {type(rope).__name__}")
    check_pairing("to", to)
    if not -array.ndim <= integer("axis", axis, minimum=-64) < array.ndim or array.shape[axis] % rope.head_dim:
        raise RopeError(
            f"weight has shape {tuple(array.shape)}, but axis {axis} must be whole heads of {rope.head_dim}"
        )
    order = np.arange(array.shape[axis], dtype=np.int32).reshape(-1, rope.head_dim)
    if to != rope.pairing:
        rotated = order[:, rope.rotary_start : rope.rotary_start + rope.rotary_dim]
        grid = (rope.rotary_dim // 2, 2) if to == "half" else (2, rope.rotary_dim // 2)
        rotated[:] = rotated.reshape(-1, *grid).swapaxes(1, 2).reshape(rotated.shape)
    permuted: Array = array[(slice(None),) * (axis % array.ndim) + (space.constant(order.ravel()),)]
    return permuted
