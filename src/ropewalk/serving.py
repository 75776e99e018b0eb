"""`attention_inputs`: everything between the projection and attention, in one pass."""

from collections.abc import Sequence
from typing import Any

from ropewalk.batch import RopeBatch
from ropewalk.engines.layout import Layout
from ropewalk.errors import RopeError
from ropewalk.frameworks.fused import serving_call
from ropewalk.rope import Array, Rope


def attention_inputs(
    rope: Rope | RopeBatch,
    q: Array,
    k: Array,
    v: Array | None = None,
    *,
    layout: Layout,
    positions: Any = None,
    offset: Any = None,
    which: Any = None,
    q_norm: Array | None = None,
    k_norm: Array | None = None,
    eps: float = 1e-6,
    norm_offset: float = 0.0,
    q_scale: Any = None,
    cache: Sequence[Array | None] | None = None,
    slots: Any = None,
    cache_scales: float | Sequence[float] | None = None,
    out: Sequence[Array | None] | None = None,
) -> tuple[Array, Array | None, Array | None]:
    """Normalise, rotate and scale q and k, and write k and v to a cache: in one launch, and rounded once.

    Returns `(q, k, v)`. Without a cache, v comes back as it is. With one, k and v are None unless `out` has arrays
    for them, so that nothing is written twice.

    Args:
        q, k, v: arrays in `layout`, which may be views of one fused projection. v may have another head size.
        layout, positions, offset: as for calling a `Rope`.
        which: as for calling a `RopeBatch`.
        q_norm, k_norm: `[head_dim]` weights. Each head is first divided by `sqrt(mean(x**2) + eps)` and multiplied
            by `norm_offset + weight`; `norm_offset` is 0 for Qwen3 and 1 for Gemma 3.
        q_scale: a multiplier on the whole query: a float, or one per token, `[S]`, `[B, S]` or `[T]`.
        cache: `(keys, values)`, each `[slots, heads, dim]` or `[pages, page_size, heads, dim]`, with any strides,
            in the dtype of k and v or in float8. NumPy and PyTorch only.
        slots: where each token goes, `[T]`, `[B, S]` or `[B * S]`; -1 skips it.
        cache_scales: `(key_scale, value_scale)` of a float8 cache, which holds `value / scale`, saturated.
        out: `(q, k)` or `(q, k, v)`, each an array to write to or None.
    """
    if isinstance(rope, Rope):
        plan = rope._plan or rope._fixed()
        if which is not None:
            raise RopeError("which chooses among the ropes of a RopeBatch, but rope is a single Rope")
    elif isinstance(rope, RopeBatch):
        plan = rope._plan
        if which is None:
            raise RopeError("a RopeBatch needs which=, an index for each row or token")
    else:
        raise TypeError(f"rope must be a Rope or a RopeBatch, got {type(rope).__name__}")
    return serving_call(  # type: ignore[no-any-return]
        plan, q, k, v, layout, positions, offset, which, q_norm, k_norm, eps, norm_offset, q_scale, cache, slots,
        cache_scales, out,
    )  # fmt: skip
