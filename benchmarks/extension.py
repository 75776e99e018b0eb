"""How much of a longer context real models can use. Each part takes minutes on a CPU.

python benchmarks/extension.py moby-dick.txt context larger chat encoder sinks --log runs.jsonl
"""

import argparse
import json
import random
from functools import partial
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

import ropewalk as rw
from ropewalk.cli.output import figure
from ropewalk.evaluation import Trial, answers, losses, perplexity
from ropewalk.hf.caches import CACHE

PYTHIA, SMOL = "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM-135M"
CHAT, ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct", "answerdotai/ModernBERT-base"
LARGER = "HuggingFaceTB/SmolLM2-360M"
FACTS = {
    "the door code of the cellar": ("48213", "90577", "31846", "72059"),
    "the name of the baker's parrot": ("Biscuit", "Marlowe", "Juniper", "Saffron"),
    "the colour of the mayor's bicycle": ("purple", "orange", "turquoise", "maroon"),
    "the favourite fruit of the dentist": ("mango", "apricot", "papaya", "plum"),
    "the birthplace of the violinist": ("Lisbon", "Toronto", "Krakow", "Nairobi"),
    "the wifi password of the hotel": ("walrus", "pancake", "glacier", "trombone"),
    "the month of the chess tournament": ("February", "October", "April", "August"),
    "the profession of Aunt Matilda": ("astronomer", "plumber", "beekeeper", "pharmacist"),
}


def load(name, length, method, dtype=None):
    """pythia-70m collapses in bfloat16, whatever its positions."""
    auto = AutoModelForMaskedLM if name == ENCODER else AutoModelForCausalLM
    model = auto.from_pretrained(name, dtype=dtype or ("float32" if name == PYTHIA else "bfloat16"))
    return model if method == "none" else rw.extend(model, length, method)


class Runs:
    """Results by name. With a log, an interrupted benchmark goes on where it stopped."""

    def __init__(self, text, log):
        self.text, self.log = text.read_text(encoding="utf-8-sig"), log
        self.known = dict(map(json.loads, log.read_text().splitlines())) if log and log.exists() else {}

    def get(self, key, name, length, method, measure):
        key = f"{name} {length} {method} {key}"
        if key not in self.known:
            with torch.no_grad():
                self.known[key] = measure(load(name, length, method))
            if self.log:
                with self.log.open("a") as file:
                    print(json.dumps([key, self.known[key]]), file=file)
        return self.known[key]


def task_scores(documents, model):
    found = [answers(model, document) for document in documents]
    return [100 * float(torch.cat([one[task] for one in found]).mean()) for task in ("copy", "facts", "frequent")]


def context(runs, plot):
    """`ropewalk eval`'s tasks, with each method extended to just the length that is tested."""
    print("\n| Model | Tokens | Method | Copying | Facts | Frequent word | Perplexity |\n" + "|---" * 7 + "|")
    curves = {}
    for name in (PYTHIA, SMOL):
        trained = AutoConfig.from_pretrained(name).max_position_embeddings
        trial = Trial.of(AutoTokenizer.from_pretrained(name), runs.text, 8 * trained, trained, documents=2)
        for length, documents in trial.documents.items():
            static = ["yarn"] if length == 4 * trained else []
            for method in ["nearfar", "stepwise", *static] if length > trained else ["none"]:
                scores = runs.get("tasks", name, length, method, partial(task_scores, documents))
                curves.setdefault(name, {}).setdefault(method, {})[length] = scores[0]
                fit = ""
                if length == 4 * trained:
                    text = trial.text[:length]
                    fit = round(
                        runs.get("perplexity", name, length, method, lambda m, t=text: perplexity(losses(m, t))), 1
                    )
                cells = [name.partition("/")[2], length, method, *(f"{score:.0f}" for score in scores), fit]
                print("|", " | ".join(map(str, cells)), "|", flush=True)
    if plot:
        draw(plot, curves)


def larger(runs):
    """The same tasks on a larger model, at its trained length and at twice that."""
    trial = Trial.of(AutoTokenizer.from_pretrained(LARGER), runs.text, 16384, 8192, documents=2)
    print(f"\n{LARGER}\n\n| Tokens | Method | Copying | Facts | Frequent word |\n" + "|---" * 5 + "|")
    for length, method in ((8192, "none"), (16384, "nearfar")):
        scores = runs.get("tasks", LARGER, length, method, partial(task_scores, trial.documents[length]))
        print(f"| {length} | {method} |", " | ".join(f"{score:.0f}" for score in scores), "|", flush=True)


def draw(path, curves):
    labels = {"nearfar": "near-far (the default)", "stepwise": "stepwise YaRN"}
    with figure(path, 8, 3.2, force=True) as drawing:
        for axes, (name, methods) in zip(drawing.subplots(1, 2, sharey=True), curves.items(), strict=True):
            for method, label in labels.items():
                points = methods["none"] | methods[method]
                axes.plot(list(points), list(points.values()), marker="o", label=label)
            axes.set_xscale("log", base=2)
            axes.set_xticks(list(points), [f"{n}\n{n // min(points)}x" for n in points])
            axes.set(title=name.partition("/")[2], xlabel="tokens", ylim=(0, 100))
        drawing.axes[0].set_ylabel("% of planted tokens copied")
        drawing.axes[0].legend()


def chat(runs, documents=2):
    """Eight facts stand near the start of each document. Each is asked for in a prompt of its own, by `generate`."""
    tokenizer = AutoTokenizer.from_pretrained(CHAT)
    source = tokenizer(runs.text, verbose=False).input_ids

    def ask(length, seed, model):
        draw = random.Random(seed)
        facts = {subject: draw.choice(options) for subject, options in FACTS.items()}
        body = source[seed * 16384 :][: length - 150]
        pieces = [tokenizer.decode(body[100 * n : 100 * n + 100]) for n in range(len(facts))]
        planted = (f"{piece}\n{p[0].upper()}{p[1:]} is {facts[p]}.\n" for piece, p in zip(pieces, facts, strict=True))
        text, right, cache = "".join(planted) + tokenizer.decode(body[100 * len(facts) :]), [], None
        for subject, answer in facts.items():
            turn = {"role": "user", "content": f"{text}\n\nWhat is {subject}?"}
            # Left to begin its own answer, this small model seldom answers, even within its trained length.
            begun = {"role": "assistant", "content": f"{subject[0].upper()}{subject[1:]} is"}
            ids = tokenizer.apply_chat_template(
                [turn, begun], continue_final_message=True, return_tensors="pt"
            ).input_ids
            cache = cache or model(ids[:, :-50], logits_to_keep=1)[CACHE]  # the prompts share all but their end
            shared = cache.get_seq_length()
            said = model.generate(ids, max_new_tokens=8, do_sample=False, **{CACHE: cache})[0, ids.shape[1] :]
            cache.crop(shared - cache.get_seq_length())
            right.append([answer.lower() in tokenizer.decode(said).lower(), ids.shape[1], tokenizer.decode(said)])
        return right

    print(f"\n{CHAT}\n\n| Method | Prompt tokens | Answered |\n|---|---|---|")
    for length, method in ((8000, "none"), (16384, "nearfar"), (16384, "stepwise")):
        found = [
            x
            for n in range(documents)
            for x in runs.get(f"answers {n}", CHAT, length + 256, method, partial(ask, length, n))
        ]
        print(f"| {method} | {min(x[1] for x in found)} | {sum(x[0] for x in found)} of {len(found)} |", flush=True)


def encoder(runs, documents=2):
    """One token in twenty is masked. 64 strings of words stand twice, half the input apart, each once with a mask."""
    tokenizer = AutoTokenizer.from_pretrained(ENCODER)
    source = tokenizer(runs.text, add_special_tokens=False, verbose=False).input_ids
    words = [t for t in sorted(set(source)) if (w := tokenizer.decode([t])).startswith(" ") and w[1:].isalpha()]

    def score(length, seed, model):
        draw = random.Random(seed)
        truth = torch.tensor([tokenizer.cls_token_id, *source[seed * 16384 :][: length - 2], tokenizer.sep_token_id])
        plain, asked = set(range(1, length - 1)), []
        for index in range(64):
            first, string = 10 + index * (length // 128), torch.tensor(draw.choices(words, k=9))
            for start in (first, first + length // 2):
                truth[start : start + 9] = string
                plain -= set(range(start, start + 9))
            asked.append(first + index % 2 * (length // 2) + 4)
        hidden = torch.tensor([*asked, *draw.sample(sorted(plain), length // 20)])
        ids = truth.index_fill(0, hidden, tokenizer.mask_token_id)
        logits = model.decoder(model.head(model.model(ids[None]).last_hidden_state[0, hidden])).float()
        recalled = (logits[:64].argmax(-1) == truth[hidden[:64]]).float().mean()
        return float(cross_entropy(logits[64:], truth[hidden[64:]])), 100 * float(recalled)

    print(f"\n{ENCODER}\n\n| Tokens | Method | Masked-token loss | % of planted tokens recalled |\n|---|---|---|---|")
    for length, method in ((8192, "none"), (16384, "nearfar"), (16384, "stepwise"), (16384, "dynamic")):
        found = [runs.get(f"masked {n}", ENCODER, length, method, partial(score, length, n)) for n in range(documents)]
        loss, recalled = torch.tensor(found).mean(0).tolist()
        print(f"| {length} | {method} | {loss:.3f} | {recalled:.0f} |", flush=True)


def sinks(runs):
    text = AutoTokenizer.from_pretrained(PYTHIA)(runs.text, return_tensors="pt", verbose=False).input_ids[0, :4096]

    def streamed(count, model):
        logits = model(text[None, :-1], **{CACHE: rw.SinkCache(model, count, 1024 - count)}, logits_to_keep=2048).logits
        return perplexity(cross_entropy(logits[0], text[-2048:], reduction="none"))

    print(f"\n{PYTHIA}\n\n| Sinks + window | Perplexity at positions 2048-4096 |\n|---|---|")
    for count in (4, 0):
        print(f"| {count} + {1024 - count} | {runs.get(count, PYTHIA, 4096, 'none', partial(streamed, count)):.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("parts", nargs="+", choices=["context", "larger", "chat", "encoder", "sinks"])
    parser.add_argument("--log", type=Path, help="keep each run's result here, and skip those that it has")
    parser.add_argument("--plot", type=Path, help="draw the first part here")
    options = parser.parse_args()
    runs = Runs(options.text, options.log)
    parts = {part.__name__: part for part in (larger, chat, encoder, sinks)}
    parts["context"] = partial(context, plot=options.plot)
    for part in options.parts:
        parts[part](runs)


if __name__ == "__main__":
    main()
