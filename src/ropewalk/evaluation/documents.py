"""The inputs of an evaluation: plain text, and documents of several lengths that ask the same questions."""

import random
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ropewalk.errors import RopeError, integer
from ropewalk.evaluation.tasks import TASKS, Item, Vocabulary

BUCKETS = 8
DEPTHS = 4
SHORT = 2048
MAX_ITEMS = 32
MIN_LENGTH = 128


class Question(NamedTuple):
    """An item's question in one document."""

    places: Tensor
    """Where the tokens of its answer stand."""
    choices: tuple[int, ...]
    """The tokens that the model chooses among, or none for the whole vocabulary."""


@dataclass(frozen=True)
class Document:
    """A text with items planted in it, and their questions at its end in another order."""

    tokens: Tensor
    """`[length]`."""
    questions: dict[str, list[Question]]
    """By task, from the earliest planted to the latest."""


@dataclass(frozen=True)
class Trial:
    """The inputs that every method gets."""

    text: Tensor
    """`[length]`, with nothing planted, for perplexity."""
    trained_length: int
    documents: dict[int, list[Document]]
    """By length: the trained one, its doublings, and the full one. Only the amount of text between items differs."""

    @classmethod
    def of(cls, tokenizer: Any, text: str, length: int, trained_length: int, documents: int = 1) -> "Trial":
        """Each document takes the next `length` tokens of `text`, after a start token if the tokenizer adds one."""
        length, documents = integer("length", length), integer("documents", documents)
        trained_length = integer("trained_length", trained_length)
        if length < MIN_LENGTH:
            raise RopeError(f"the tasks need a length of at least {MIN_LENGTH} tokens, got {length}")
        tokens = tokenizer(text, verbose=False).input_ids
        lead = tokens[:1] if tokens[:1] == [tokenizer.bos_token_id] else []
        size = length - len(lead)
        if len(tokens) - len(lead) < documents * size:
            raise RopeError(
                f"the text has {len(tokens)} tokens, too few for {documents} document{'s' * (documents > 1)} of "
                f"{length}: give a longer text, or ask for a smaller length or fewer documents"
            )
        by_length: dict[int, list[Document]] = {n: [] for n in _lengths(trained_length, length)}
        for seed in range(documents):
            body = tokens[len(lead) + seed * size : len(lead) + (seed + 1) * size]
            items = _items(Vocabulary(tokenizer, body), min(by_length), seed)
            for n, made in by_length.items():
                made.append(_document(lead, body, items, n, seed))
        return cls(torch.tensor(tokens[:length]), trained_length, by_length)

    @property
    def short(self) -> int:
        """The length of the short prompt."""
        return min(SHORT, self.trained_length, len(self.text))

    @property
    def edges(self) -> list[int]:
        """The positions between which perplexity is reported."""
        return [len(self.text) * index // BUCKETS for index in range(BUCKETS + 1)]


def _lengths(trained: int, longest: int) -> list[int]:
    """A doubling just short of `longest` would cost as much as that and tell no more."""
    doublings = (trained << step for step in range(1, longest.bit_length()))
    shorter = [trained, *(n for n in doublings if 1.25 * n <= longest)]
    return [*(n for n in shorter if MIN_LENGTH <= n < longest), longest]


def _items(vocabulary: Vocabulary, length: int, seed: int) -> dict[str, list[Item]]:
    """For each task, the items that fit in its share of `length` tokens."""
    chosen = {}
    for name, task in TASKS.items():
        items = list(islice(task.items(vocabulary, random.Random(f"{name} {seed}")), MAX_ITEMS))
        count = sum(total <= task.share * length for total in accumulate(item.size for item in items))
        if count:
            chosen[name] = items[: count - count % DEPTHS or count]  # as many at each depth
    return chosen


def _document(lead: list[int], body: list[int], items: dict[str, list[Item]], length: int, seed: int) -> Document:
    draw, planted = random.Random(seed), []
    for name, group in items.items():
        for index, item in enumerate(group):
            first, slots = (index, len(group)) if TASKS[name].local else (0, len(item.planted))
            planted += [((slot + draw.random()) / slots, run) for slot, run in enumerate(item.planted, first)]
    room = length - len(lead) - sum(item.size for group in items.values() for item in group)
    tokens, start = list(lead), 0
    for depth, run in sorted(planted):
        stop = int(depth * room)
        tokens += body[start:stop] + run
        start = stop
    tokens += body[start:room]

    order = [(name, index) for name, group in items.items() for index in range(len(group))]
    asked = {}
    for name, index in draw.sample(order, len(order)):
        item = items[name][index]
        asked[name, index] = Question(len(tokens) + torch.tensor(item.scored), item.choices)
        tokens += item.question
    questions = {name: [asked[name, index] for index in range(len(group))] for name, group in items.items()}
    return Document(torch.tensor(tokens), questions)
