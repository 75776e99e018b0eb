"""Comparing extension methods on one model and one text."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import chain, pairwise, takewhile
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from ropewalk.evaluation.documents import DEPTHS, Trial
from ropewalk.evaluation.scoring import answers, losses, perplexity, standard_error
from ropewalk.evaluation.tasks import TASKS
from ropewalk.extension import extend

KEPT_SHARE = 0.85
"""The share of the model's own score that a method must keep."""
MARGIN = 0.2
"""How far above chance the model's own score must be, for a share of it to mean anything."""


@dataclass(frozen=True)
class TaskScore:
    """The share of one task's answers that were right, at one length."""

    score: float
    error: float
    """Its standard error, over the questions."""
    questions: int
    by_depth: list[float]
    """From the start of the document, which is furthest from the questions. Empty if the task has no depth."""


@dataclass(frozen=True)
class Score:
    """How one method did."""

    method: str
    perplexity: float
    perplexity_by_bucket: list[float]
    short_perplexity: float
    short_cost: float
    """The relative rise in `short_perplexity` over the unchanged model's."""
    tasks: dict[str, dict[int, TaskScore]]
    """By task, then by length."""
    effective_length: dict[str, int | None]
    """By task, and for the mean of "all" that the model can do: the length up to which it keeps `KEPT_SHARE`.

    It is 0 if the shortest length already falls short, and None where the model has no score of its own to keep.
    """


@dataclass(frozen=True)
class Comparison:
    """How each method did, and what they are measured against."""

    own: dict[str, TaskScore]
    """By task, the unchanged model within its trained length. Empty if that is too short to hold the tasks."""
    doable: list[str]
    """The tasks on which that score is clearly above chance."""
    scores: list[Score]


def extended_copy(model: Any, length: int, scaling: Any = None) -> Any:
    """`extend` on a copy that shares the model's weights, so that several methods can be compared side by side."""
    shared = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}
    return extend(copy.deepcopy(model, shared), length, scaling)


def compare(
    model: Any, trial: Trial, variants: Mapping[str, Any], report: Callable[[str, int, int], None] = lambda *_: None
) -> Comparison:
    """Score each of `variants` against the unchanged `model`, which may be among them.

    Before each pass, `report` gets a description of it, the tokens run so far, and those of all passes.
    """
    shortest = min(trial.documents)
    done, total = 0, _total_tokens(model, trial, variants)

    def announce(label: str, tokens: Tensor) -> None:
        nonlocal done
        report(f"{label} at {len(tokens)} tokens", done, total)
        done += len(tokens)

    def text_losses(name: str, variant: Any, tokens: Tensor) -> Tensor:
        announce(f"{name}: perplexity", tokens)
        return losses(variant, tokens)

    def task_scores(name: str, variant: Any, length: int) -> dict[str, TaskScore]:
        found = []
        for document in trial.documents[length]:
            announce(f"{name}: tasks", document.tokens)
            found.append(answers(variant, document))
        by_task = {task: [one[task] for one in found if task in one] for task in TASKS}
        return {task: _summary(task, scores) for task, scores in by_task.items() if scores}

    baseline = perplexity(text_losses("unchanged model", model, trial.text[: trial.short]))
    own = task_scores("unchanged model", model, shortest) if shortest <= trial.trained_length else {}
    doable = [task for task, score in own.items() if _above_chance(task, score)]
    scores = []
    for name, variant in variants.items():
        unchanged = variant is model
        short = baseline if unchanged else perplexity(text_losses(name, variant, trial.text[: trial.short]))
        loss = text_losses(name, variant, trial.text)
        buckets = [perplexity(loss[max(start - 1, 0) : stop - 1]) for start, stop in pairwise(trial.edges)]
        found = {
            n: own if unchanged and own and n == shortest else task_scores(name, variant, n) for n in trial.documents
        }
        tasks = {task: {n: found[n][task] for n in found} for task in found[shortest]}
        groups = {task: [task] if task in doable else [] for task in tasks} | {"all": doable}
        effective = {key: _effective_length(group, own, found) for key, group in groups.items()}
        scores.append(Score(name, perplexity(loss), buckets, short, short / baseline - 1, tasks, effective))
    return Comparison(own, doable, scores)


def _total_tokens(model: Any, trial: Trial, variants: Mapping[str, Any]) -> int:
    tasks = [length * len(documents) for length, documents in trial.documents.items()]
    own = trial.short + (tasks[0] if min(trial.documents) <= trial.trained_length else 0)
    each = trial.short + len(trial.text) + sum(tasks)
    return own + sum(each - own if variant is model else each for variant in variants.values())


def _summary(task: str, by_document: list[Tensor]) -> TaskScore:
    depths = min(DEPTHS, *map(len, by_document)) if TASKS[task].local else 0
    parts = zip(*(scores.tensor_split(depths) for scores in by_document), strict=True) if depths else ()
    scores = torch.cat(by_document)
    return TaskScore(
        float(scores.mean()), standard_error(scores), len(scores), [float(torch.cat(p).mean()) for p in parts]
    )


def _above_chance(task: str, own: TaskScore) -> bool:
    return own.questions >= DEPTHS and own.score - TASKS[task].chance >= max(MARGIN, 2 * own.error)


def _effective_length(
    tasks: list[str], own: dict[str, TaskScore], found: dict[int, dict[str, TaskScore]]
) -> int | None:
    if not tasks:
        return None
    needed = KEPT_SHARE * fmean(own[task].score for task in tasks)
    return max(takewhile(lambda n: fmean(found[n][task].score for task in tasks) >= needed, found), default=0)
