"""`rw.attend` beside plain `scaled_dot_product_attention`, with near-far attention at four times the trained length.

python benchmarks/attention.py [cuda]
"""

import sys
from contextlib import nullcontext
from functools import partial

import torch
from gpu import LAUNCHES, captured
from timing import race, show
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import ropewalk as rw

ROPE = rw.Rope(128, 5e5)
DEVICE = sys.argv[1] if len(sys.argv) > 1 else "cpu"
GPU = DEVICE != "cpu"
WAIT = torch.cuda.synchronize if GPU else lambda: None


def arrays(queries, keys, heads, dtype):
    shapes = (heads[0], queries), (heads[1], keys), (heads[1], keys)
    return [torch.randn(1, *shape, 128, device=DEVICE).to(dtype) for shape in shapes]


def sdpa(q, k, v, backend=None):
    """The better of PyTorch's two ways with grouped heads: for one query, folding them into the query axis."""
    with sdpa_kernel(backend) if backend else nullcontext():
        if q.shape[2] == 1:
            return scaled_dot_product_attention(q.view(1, k.shape[1], -1, 128), k, v)
        return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def ours(q, k, v):
    return partial(rw.attend, ROPE, q, k, v, rw.NearFar(k.shape[2] // 4), layout="bhsd")


def decode(keys, heads, dtype):
    q, k, v = arrays(1, keys, heads, dtype)
    words = [x.view(torch.float32) for x in (k, v)]
    calls = {"ropewalk": ours(q, k, v), "sdpa": partial(sdpa, q, k, v), "read": lambda: [x.sum() for x in words]}
    if GPU:
        calls["flash"] = partial(sdpa, q, k, v, SDPBackend.FLASH_ATTENTION)
    row = race(calls, rounds=3, seconds=0.02 if GPU else 0.1, wait=WAIT)
    if GPU:
        eager = {"eager ropewalk": row["ropewalk"], "eager sdpa": row["sdpa"]}
        graphs = race({name: captured(call) for name, call in calls.items()}, rounds=3, seconds=0.01, wait=WAIT)
        row = {name: time / LAUNCHES for name, time in graphs.items()} | eager
    row["GB/s"] = (k.nbytes + v.nbytes) / row["ropewalk"] / 1e3
    return row | {f"vs {name}": row[name] / row["ropewalk"] for name in list(calls)[1:]}


def prompt(tokens, heads, dtype):
    q, k, v = arrays(tokens, tokens, heads, dtype)
    calls = {"ropewalk": ours(q, k, v), "sdpa": partial(sdpa, q, k, v)}
    if GPU:
        calls["flash"] = partial(sdpa, q, k, v, SDPBackend.FLASH_ATTENTION)
    row = {name: time / 1000 for name, time in race(calls, rounds=2 if GPU else 1, seconds=0.01, wait=WAIT).items()}
    row |= {f"vs {name}": row[name] / row["ropewalk"] for name in list(calls)[1:]}
    if GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out = calls["ropewalk"]()
        row["memory / keys"] = (torch.cuda.max_memory_allocated() - before - out.nbytes) / k.nbytes
    return row


def main():
    for dtype in (torch.bfloat16,) if GPU else (torch.float32, torch.bfloat16):
        groupings = ((32, 8), (32, 32)) if GPU else ((16, 4), (8, 8))
        rows = {f"{h[0]}/{h[1]} heads, {n} keys": decode(n, h, dtype) for h in groupings for n in (4096, 32768, 131072)}
        show(f"Microseconds for one query, {dtype}, on {DEVICE}{' in a CUDA graph' * GPU}", rows)
        groupings, lengths = (groupings, (8192, 32768, 131072)) if GPU else (((4, 1), (4, 4)), (8192,))
        rows = {f"{h[0]}/{h[1]} heads, {n} tokens": prompt(n, h, dtype) for h in groupings for n in lengths}
        show(f"Milliseconds for a prompt, {dtype}, on {DEVICE}", rows)


if __name__ == "__main__":
    main()
