"""`attention_inputs` (norms, rotation and cache write) beside the same steps, and `RopeBatch` beside one `Rope`.

python benchmarks/serving.py [cpu | cuda]
"""

import itertools
import sys
from functools import partial

import peers
import torch
from timing import race, show

import ropewalk as rw

ROPE = rw.Rope(128, 1e6)
TOKENS = (1, 90, 1500, 4096)


def fused(dtype, tokens, device):
    torch.compiler.reset()
    q, k, v = torch.randn(tokens, 56, 128, dtype=dtype, device=device).split([40, 8, 8], dim=1)
    q_norm, k_norm = (torch.randn(128, dtype=dtype, device=device) for _ in "qk")
    cache = tuple(torch.zeros(8192, 8, 128, dtype=dtype, device=device) for _ in "kv")
    positions, slots = torch.arange(tokens, device=device), torch.randperm(8192, device=device)[:tokens]
    steps = (q, k, v, *(table[0] for table in peers.tables(ROPE, positions, dtype)), q_norm, k_norm, *cache, slots)
    ours = partial(
        rw.attention_inputs,
        ROPE,
        q,
        k,
        v,
        positions=positions,
        layout="thd",
        q_norm=q_norm,
        k_norm=k_norm,
        cache=cache,
        slots=slots,
    )
    torch.testing.assert_close(ours()[0], peers.fused_steps(*steps), rtol=0.03, atol=0.1)
    row = race(
        {
            "ropewalk": ours,
            "torch.compile": partial(peers.compile_static(peers.fused_steps), *steps),
            "eager": partial(peers.fused_steps, *steps),
        },
        wait=getattr(torch, device).synchronize,
    )
    return row | {f"vs {peer}": row[peer] / row["ropewalk"] for peer in ("torch.compile", "eager")}


def batched(dtype, tokens, device):
    q, k = (torch.randn(tokens, heads, 128, dtype=dtype, device=device) for heads in (32, 8))
    batch = rw.RopeBatch([rw.Rope(128, 1e6, rw.YaRN(factor, 32768)) for factor in range(1, 9)])
    where = {"positions": torch.arange(tokens, device=device), "layout": "thd"}
    calls = {
        "Rope": partial(ROPE, q, k, **where),
        "RopeBatch": partial(batch, q, k, which=torch.randint(8, (tokens,), device=device), **where),
    }
    row = race(calls, rounds=7, wait=getattr(torch, device).synchronize)
    return {"RopeBatch / Rope": row["RopeBatch"] / row["Rope"]}


def main(device="cpu"):
    rows = {
        f"{dtype}, {tokens}": fused(getattr(torch, dtype), tokens, device)
        | batched(getattr(torch, dtype), tokens, device)
        for dtype, tokens in itertools.product(("float32", "bfloat16"), TOKENS)
    }
    show(f"Microseconds on {device}: 40 + 8 + 8 heads of 128 from one projection", rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
