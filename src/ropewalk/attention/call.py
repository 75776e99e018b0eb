"""`attend`, the public call."""

from typing import Any, Literal

from ropewalk.attention import eager
from ropewalk.attention.method import Method
from ropewalk.frameworks.dispatch import in_dynamo
from ropewalk.rope import Array, Rope
from ropewalk.scaling import DynamicNTK, DynamicYaRN


def attend(
    rope: Rope,
    q: Array,
    k: Array,
    v: Array,
    method: Method | DynamicYaRN | DynamicNTK | None,
    *,
    layout: Literal["bshd", "bhsd"],
    scale: float | None = None,
    lengths: Any = None,
    padding: Any = None,
) -> Array:
    """Causal attention under a method, in NumPy, PyTorch, JAX or MLX. The result has q's shape, with v's head size.

    Args:
        rope: what q and k are already rotated by, at positions that count up by one from any start.
        q: the queries of each row's last tokens.
        k, v: all tokens so far, as in a cache, which is only read. Several heads of q may share each of their heads.
        method: a `NearFar`; a `DynamicYaRN` or `DynamicNTK`, whose factor rises in steps; None for plain attention.
        layout: the axis order of all four arrays.
        scale: the softmax scale. By default `rope.softmax_scale_factor / sqrt(head_dim)`.
        lengths: how many columns of k and v are filled, one int or `[B]`. It may be traced. By default all.
        padding: how many of the first columns hold no token, one int or `[B]`. A query without keys gives zeros.

    >>> import numpy as np
    >>> from ropewalk import NearFar
    >>> rope, x = Rope(8), np.ones((1, 100, 2, 8))
    >>> q, k = rope(x, x, layout="bshd")
    >>> attend(rope, q, k, x, NearFar(trained_length=32), layout="bshd").shape
    (1, 100, 2, 8)
    """
    if in_dynamo():
        from ropewalk.attention.torch_compiled import attend as attend_compiled

        return attend_compiled(rope, q, k, v, method, layout, scale, lengths, padding)  # type: ignore[arg-type,return-value]
    out: Array = eager.attend(rope, q, k, v, method, layout, scale, lengths, padding)
    return out
