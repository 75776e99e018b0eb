"""What `extend` costs and what `patch` gains, end to end. The rivals take turns, to share the noise.

python benchmarks/extension_speed.py moby-dick.txt
"""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import torch
from extension import PYTHIA, SMOL, load
from transformers import AutoTokenizer

import ropewalk as rw
from ropewalk.hf.caches import CACHE


def race(label: str, jobs: Sequence[Callable[[], Any]], repeats: int, typical: Callable[..., float] = median) -> None:
    """Print one row: the stock job's time, ropewalk's, and their ratio."""
    times: list[list[float]] = [[], []]
    for repeat in range(repeats):
        for side in (0, 1) if repeat % 2 else (1, 0):
            start = time.perf_counter()
            jobs[side]()
            times[side].append(time.perf_counter() - start)
    stock, ours = map(typical, times)
    print(f"| {label} | {1000 * stock:.1f} | {1000 * ours:.1f} | {ours / stock:.3f} |", flush=True)


@torch.no_grad()
def prefill(model: Any, tokens: torch.Tensor) -> Any:
    return model(tokens, logits_to_keep=1)[CACHE]


def decoder(model: Any, cache: Any, tokens: torch.Tensor) -> Callable[[], Any]:
    """A job that feeds the next token, with the arguments that `generate` passes."""
    mask = torch.ones_like(tokens)
    positions = iter(range(cache.get_seq_length(), tokens.shape[1]))

    @torch.no_grad()
    def step() -> None:
        at = next(positions)
        where = {"attention_mask": mask[:, : at + 1], "position_ids": torch.tensor([[at]]), CACHE: cache}
        model(tokens[:, at : at + 1], **where)

    step()
    return step


def train(model: Any, tokens: torch.Tensor) -> None:
    model.zero_grad()
    model(tokens, labels=tokens, use_cache=False).loss.backward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    options = parser.parse_args()
    text = options.text.read_text(encoding="utf-8-sig")
    tokens = {
        n: AutoTokenizer.from_pretrained(n)(text, return_tensors="pt", verbose=False).input_ids for n in (PYTHIA, SMOL)
    }

    print(f"| Job, {torch.get_num_threads()} threads | transformers, ms | ropewalk, ms | Ratio |\n|---|---|---|---|")
    for name, dtype in product((PYTHIA, SMOL), ("float32", "bfloat16")):
        models, ids = [load(name, 8320, method, dtype) for method in ("none", "nearfar")], tokens[name]
        label, caches = f"`extend`: {name.partition('/')[2]}, {dtype}", [None, None]

        def prompt(side: int, models: Any = models, ids: Any = ids, caches: Any = caches) -> None:
            caches[side] = prefill(models[side], ids[:, :8192])

        race(f"{label}, a prompt of 8192", [partial(prompt, side) for side in (0, 1)], 3 if name == PYTHIA else 2, min)
        race(f"{label}, a token after it", [decoder(*pair, ids) for pair in zip(models, caches, strict=True)], 40)

    models = [load(SMOL, 2048, "none", "float32"), rw.patch(load(SMOL, 2048, "none", "float32"))]
    race("`patch`: SmolLM-135M, a token after 128", [decoder(m, prefill(m, ids[:, :128]), ids) for m in models], 200)
    race("`patch`: SmolLM-135M, a prompt of 512", [partial(prefill, model, ids[:, :512]) for model in models], 7)
    jobs = [partial(train, model, ids[:, :256]) for model in models]
    race("`patch`: SmolLM-135M, forward and backward on 256", jobs, 5)


if __name__ == "__main__":
    main()
