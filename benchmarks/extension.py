"""The accuracy of context extension on real models, in float32. Each part takes minutes on a CPU.

python benchmarks/extension.py moby-dick.txt pythia sinks smol retrieval
"""

import argparse
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import ropewalk as rw
from ropewalk.hf.caches import CACHE
from ropewalk.hf.evaluation import Trial, copied, losses, perplexity, standard_error

PYTHIA, SMOL = "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"


@dataclass(frozen=True)
class DynamicLinear(rw.Scaling):
    """The YaRN paper's Dynamic-PI."""

    original_length: int

    def at_length(self, length: int) -> rw.Linear | None:
        return rw.Linear(length / self.original_length) if length > self.original_length else None


class RoundedKeys(rw.SinkCache):
    """Rounds the first `channels` of each key to bfloat16, on the way in and again after the sinks have moved."""

    channels = 0

    def update(self, keys: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
        keys, values = super().update(self.rounded(keys), values, *args, **kwargs)
        return self.rounded(keys), values

    def rounded(self, keys: torch.Tensor) -> torch.Tensor:
        return torch.cat([keys[..., : self.channels].bfloat16().float(), keys[..., self.channels :]], dim=-1)


def load(name: str, length: int, method: Any) -> Any:
    """The model under one of ropewalk's methods, unchanged ("none"), or under transformers' own "stock yarn"."""
    config = AutoConfig.from_pretrained(name)
    if method == "stock yarn":
        trained, config.max_position_embeddings = config.max_position_embeddings, length
        yarn = {"rope_type": "yarn", "factor": length / trained, "original_max_position_embeddings": trained}
        config.rope_parameters = config.rope_parameters | yarn
    model = AutoModelForCausalLM.from_pretrained(name, config=config, dtype=torch.float32)
    return model if method in ("none", "stock yarn") else rw.extend(model, length, method)


class Runs:
    """Results by name. With a log, an interrupted benchmark goes on where it stopped."""

    def __init__(self, text: Path, log: Path | None) -> None:
        self.text, self.log = text.read_text(encoding="utf-8-sig"), log
        self.known = dict(map(json.loads, log.read_text().splitlines())) if log and log.exists() else {}

    def trial(self, name: str, length: int, documents: int = 1) -> Trial:
        return Trial.of(AutoTokenizer.from_pretrained(name), self.text, length, length, documents)

    def get(self, key: str, name: str, length: int, method: Any, measure: Callable[[Any], Any]) -> Any:
        key = f"{name} {length} {method} {key}"
        if key not in self.known:
            self.known[key] = measure(load(name, length, method)).tolist()
            if self.log:
                with self.log.open("a") as file:
                    print(json.dumps([key, self.known[key]]), file=file)
        return torch.tensor(self.known[key])

    def perplexities(self, name: str, length: int, methods: list[Any]) -> None:
        print(f"\n{name}, perplexity\n\n| Method | First 2048 | All {length} | Last eighth |\n|---|---|---|---|")
        text = self.trial(name, length).text
        for method in methods:
            loss = self.get("losses", name, length, method, partial(losses, tokens=text))
            parts = (loss[:2047], loss, loss[-length // 8 :])
            print(f"| {method} |", " | ".join(f"{perplexity(part):.2f}" for part in parts), "|", flush=True)

    def retrieval(self, name: str, length: int, documents: int, methods: list[Any]) -> None:
        haystacks = self.trial(name, length, documents).haystacks
        shares = {
            method: torch.stack([
                self.get(f"document {index}", name, length, method, partial(copied, haystack=haystack))
                for index, haystack in enumerate(haystacks)
            ])
            for method in ("stock yarn", *methods)
        }  # fmt: skip
        stock = shares["stock yarn"]
        print(f"\n{name}, % of planted tokens copied at {length}, {stock.numel()} strings\n")
        print("| Method | All | Minus stock, paired | By quarter, furthest first | By document |\n" + "|---" * 5 + "|")
        for method, share in shares.items():
            gain = f"{100 * (share - stock).mean():+.1f} ± {100 * standard_error(share - stock):.1f}"
            quarters, each = (" ".join(f"{100 * p.mean():.0f}" for p in parts) for parts in (share.chunk(4, 1), share))
            print(f"| {method} | {100 * share.mean():.1f} | {gain} | {quarters} | {each} |", flush=True)

    def sinks(self) -> None:
        text = self.trial(PYTHIA, 4096).text

        @torch.no_grad()
        def streamed(sinks: int, channels: int, model: Any) -> torch.Tensor:
            cache, loss = RoundedKeys(model, sinks, 1024 - sinks), []
            cache.channels = channels
            for tokens, wanted in zip(text[:-1].split(64), text[1:].split(64), strict=True):
                logits = model(tokens[None], **{CACHE: cache}).logits[0]
                loss.append(torch.nn.functional.cross_entropy(logits, wanted, reduction="none"))
            return torch.cat(loss)

        print(f"\n{PYTHIA}, perplexity in chunks of 64\n")
        print("| Sinks + window | Key channels in bfloat16 | First 1024 | Positions 2048-4096 |\n|---|---|---|---|")
        for sinks, channels in ((4, 0), (4, 16), (4, 64), (0, 0)):  # pythia-70m rotates 16 of its 64 channels
            loss = self.get(f"{sinks} sinks {channels}", PYTHIA, 4096, "none", partial(streamed, sinks, channels))
            first, late = perplexity(loss[:1023]), perplexity(loss[2047:])
            print(f"| {sinks} + {1024 - sinks} | {channels} | {first:.2f} | {late:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("parts", nargs="+", choices=["pythia", "sinks", "smol", "retrieval"])
    parser.add_argument("--documents", type=int, default=4)
    parser.add_argument("--log", type=Path, help="keep each run's result here, and skip those that it has")
    options = parser.parse_args()
    runs = Runs(options.text, options.log)
    for part in options.parts:
        if part == "pythia":
            # transformers' dynamic NTK with factor 4 has alpha 13 in one forward pass of 8192 tokens.
            methods = ["stepwise", "yarn", "none", "linear", "ntk", rw.NTK(13), "dynamic", DynamicLinear(2048)]
            runs.perplexities(PYTHIA, 8192, methods)
            runs.perplexities(PYTHIA, 16384, ["stepwise", "yarn"])
            runs.retrieval(PYTHIA, 4096, options.documents, ["stepwise"])
        elif part == "sinks":
            runs.sinks()
        elif part == "smol":
            runs.perplexities(SMOL, 16384, ["stepwise", "yarn"])
        else:
            runs.retrieval(SMOL, 16384, options.documents, [rw.DynamicYaRN(8192), "stepwise"])


if __name__ == "__main__":
    main()
