"""Near-far attention in JAX and MLX at four times the trained length, beside each framework's own plain attention.

python benchmarks/attention_frameworks.py [in_jax] [in_mlx]
"""

import itertools
import sys
from functools import partial

import numpy as np
from timing import race, show

import ropewalk as rw

ROPE = rw.Rope(64, 5e5)
HEADS = 8


def compare(title, cases, contestants):
    """Each case is (queries, keys, key heads, dtype). `contestants(method, dtype, q, k, v)` gives both calls."""
    rows, random = {}, np.random.default_rng(0)
    for queries, keys, groups, dtype in cases:
        shapes = (HEADS, queries), (groups, keys), (groups, keys)
        arrays = [random.standard_normal((1, *shape, ROPE.head_dim), np.float32) for shape in shapes]
        calls = contestants(rw.NearFar(keys // 4), dtype, *arrays)
        ours, plain = (time / 1e3 for time in race(dict(enumerate(calls)), rounds=3 if queries == 1 else 1).values())
        case = f"{'token' if queries == 1 else 'prompt'}, {keys:,} keys, {HEADS}/{groups} heads, {dtype}"
        rows[case] = {"near-far": ours, "plain": plain, "vs plain": plain / ours}
    show(f"{title}, in milliseconds", rows)


def cases(prompt):
    tokens = itertools.product([1], (4096, 131072), [2], ("float32", "bfloat16"))
    return [*tokens, (1, 32768, HEADS, "float32"), (prompt, prompt, 2, "float32")]


def in_jax():
    import jax
    import jax.numpy as jnp

    def contestants(method, dtype, *arrays):
        q, k, v = (jnp.asarray(x.swapaxes(1, 2), dtype) for x in arrays)
        causal = q.shape[1] > 1

        def ours(q, k, v, lengths):
            return rw.attend(ROPE, q, k, v, method, layout="bshd", lengths=lengths)

        def plain(q, k, v, lengths):
            return jax.nn.dot_product_attention(q, k, v, is_causal=causal, key_value_seq_lengths=lengths)

        calls = (partial(jax.jit(function), q, k, v, jnp.array([k.shape[1]])) for function in (ours, plain))
        return [lambda call=call: call().block_until_ready() for call in calls]

    compare(f"JAX on {jax.default_backend()}, under jit with a traced length", cases(2048), contestants)


def in_mlx():
    import mlx.core as mx

    def contestants(method, dtype, *arrays):
        q, k, v = (mx.array(x).astype(getattr(mx, dtype)) for x in arrays)
        plain = partial(mx.fast.scaled_dot_product_attention, scale=ROPE.head_dim**-0.5)
        return (
            lambda: mx.eval(rw.attend(ROPE, q, k, v, method, layout="bhsd")),
            lambda: mx.eval(plain(q, k, v, mask="causal" if q.shape[2] > 1 else None)),
        )

    compare(f"MLX on {mx.default_device().type.name}", cases(1024), contestants)


if __name__ == "__main__":
    for part in (in_jax, in_mlx):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
