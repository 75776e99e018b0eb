"""Running a model over one sequence: its loss on each token, and its answers to a document's questions."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ropewalk.errors import RopeError
from ropewalk.evaluation.documents import Document
from ropewalk.evaluation.tasks import TASKS

HEAD_CHUNK = 256


def losses(model: Any, tokens: Tensor) -> Tensor:
    """The loss on each of `[length]` tokens but the first."""
    chunks = zip(
        _logits(model, tokens, torch.arange(len(tokens) - 1)), torch.split(tokens[1:], HEAD_CHUNK), strict=True
    )
    cross_entropy = torch.nn.functional.cross_entropy
    return torch.cat([cross_entropy(logits, ids.to(logits.device), reduction="none").cpu() for logits, ids in chunks])


def answers(model: Any, document: Document) -> dict[str, Tensor]:
    """By task, the score from 0 to 1 on each question, from the earliest planted to the latest. One pass gives all."""
    places = torch.cat([question.places for group in document.questions.values() for question in group])
    rows = (row for logits in _logits(model, document.tokens, places - 1) for row in logits)
    scores = {}
    for name, group in document.questions.items():
        hits = [
            [_choice(next(rows), q.choices) == token for token in document.tokens[q.places].tolist()] for q in group
        ]
        shares = [all(right) if TASKS[name].whole else sum(right) / len(right) for right in hits]
        scores[name] = torch.tensor(shares, dtype=torch.float64)
    return scores


def perplexity(loss: Tensor) -> float:
    """The exponential of the mean loss."""
    return float(loss.double().mean().exp())


def standard_error(values: Tensor) -> float:
    """Of the mean of `values`; NaN for a single one."""
    return float(values.std()) / math.sqrt(values.numel()) if values.numel() > 1 else math.nan


def _choice(logits: Tensor, choices: tuple[int, ...]) -> int:
    return choices[int(logits[list(choices)].argmax())] if choices else int(logits.argmax())


@torch.no_grad()
def _logits(model: Any, tokens: Tensor, places: Tensor) -> Iterator[Tensor]:
    """The float32 logits at `places`, `HEAD_CHUNK` rows at a time, so that those of a long text never exist together.

    The sequence runs once, and the head's input is kept. Each chunk of that then takes the place of a single token's
    in a further call, so that whatever the family does to its logits (a cap, a scale) still applies.
    """
    ids, kept = tokens[None].to(model.device), []

    def keep(hidden: Tensor) -> Tensor:
        kept.append(hidden)
        return hidden[:, :1]

    def call(ids: Tensor, head_input: Any) -> Tensor:
        with model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: head_input(*inputs)):
            logits: Tensor = model(input_ids=ids, use_cache=False, return_dict=True).logits
        return logits[0].float()

    if model.get_output_embeddings() is not None:
        call(ids, keep)
    if [hidden.shape[:-1] for hidden in kept] != [ids.shape]:
        raise RopeError(f"{type(model).__name__} cannot be scored: it does not pass each token through one output head")
    for chunk in torch.split(places, HEAD_CHUNK):
        yield call(ids[:, :1], lambda _, chunk=chunk: kept[0][:, chunk])
