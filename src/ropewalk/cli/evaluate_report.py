"""The results of `ropewalk eval` as a table and as JSON."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from itertools import pairwise
from typing import Any, NamedTuple

from rich import box
from rich.table import Table
from rich.text import Text

from ropewalk.cli.output import console, plain
from ropewalk.evaluation import Comparison, Score, Trial
from ropewalk.evaluation.comparison import KEPT_SHARE
from ropewalk.evaluation.tasks import TASKS

TITLES = {"copy": "Copying", "facts": "Facts", "frequent": "Most frequent word"}


class Report(NamedTuple):
    """All that one run found."""

    model: str
    dtype: str
    extended_length: int | None
    """How far the checkpoint's own scaling, or the extension saved with it, reaches."""
    trial: Trial
    comparison: Comparison
    skipped: dict[str, str]
    """The default methods that the model could not take, each with the cause."""

    @property
    def title(self) -> str:
        """The model and its lengths."""
        extended = f", extended to {self.extended_length}" if self.extended_length else ""
        lengths = f"trained to {self.trial.trained_length} tokens{extended}, at {len(self.trial.text)}"
        return f"{self.model}, {lengths} in {self.dtype}"


def depth_labels(count: int) -> list[str]:
    """The ranges of `count` equal parts of a document."""
    return [f"{100 * index // count}-{100 * (index + 1) // count}%" for index in range(count)]


def print_json(report: Report) -> None:
    """Print every figure in full."""
    trial, comparison = report.trial, report.comparison
    result = {
        "model": report.model,
        "dtype": report.dtype,
        "length": len(trial.text),
        "trained_length": trial.trained_length,
        "extended_length": report.extended_length,
        "short_length": trial.short,
        "bucket_edges": trial.edges,
        "lengths": list(trial.documents),
        "own": {task: asdict(own) | {"doable": task in comparison.doable} for task, own in comparison.own.items()},
        "methods": [asdict(score) | _retrieval(score, len(trial.text)) for score in comparison.scores],
        "skipped": report.skipped,
    }
    print(json.dumps(_finite(result), indent=2))


def _retrieval(score: Score, length: int) -> dict[str, Any]:
    copied = score.tasks["copy"][length]
    return {"retrieval": copied.score, "retrieval_error": copied.error, "retrieval_by_depth": copied.by_depth}


def _finite(value: Any) -> Any:
    """JSON has no infinity or NaN, which a collapsed model's perplexity can be."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_table(report: Report) -> None:
    """Print a column for each method, with the best of each row marked."""
    trial, own, scores = report.trial, report.comparison.own, report.comparison.scores
    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False)
    for score in scores:
        table.add_column(score.method, justify="right", overflow="fold")

    def row(label: str, values: Sequence[Any], show: Callable[[Any], str], best: Any = max) -> None:
        cells = list(map(show, values))
        winner = show(best(values)) if best and len(set(cells)) > 1 else None
        table.add_row(label, *(Text(cell, style="bold green" if cell == winner else "") for cell in cells))

    def effective(label: str, key: str) -> None:
        lengths = [score.effective_length[key] for score in scores]
        if None not in lengths:
            row(label, lengths, lambda length: str(length or f"<{min(trial.documents)}"))

    number, percent = "{:.2f}".format, lambda value: "" if math.isnan(value) else f"{value:.0%}"
    row("Perplexity", [score.perplexity for score in scores], number, min)
    for index, (start, stop) in enumerate(pairwise(trial.edges)):
        row(f"  tokens {start}-{stop}", [score.perplexity_by_bucket[index] for score in scores], number, min)
    table.add_section()
    row(f"Prompt of {trial.short}", [score.short_perplexity for score in scores], number, min)
    row("  cost", [score.short_cost for score in scores], "{:+.1%}".format, min)
    for task in scores[0].tasks:
        table.add_section()
        table.add_row(TITLES[task] + (f" (own {own[task].score:.0%})" if own else ""))
        for length in trial.documents:
            row(f"  at {length}", [score.tasks[task][length].score for score in scores], percent)
        longest = [score.tasks[task][len(trial.text)] for score in scores]
        row("    standard error", [one.error for one in longest], percent, None)
        for index, label in enumerate(depth_labels(len(longest[0].by_depth))):
            row(f"    depth {label}", [one.by_depth[index] for one in longest], percent)
        effective(f"  keeps {KEPT_SHARE:.0%} up to", task)
    table.add_section()
    effective(f"Overall, keeps {KEPT_SHARE:.0%} up to", "all")
    out = console()
    out.print(Text(plain(report.title), style="bold"), table)
    for note in _notes(report):
        out.print(plain(note))


def _notes(report: Report) -> Iterator[str]:
    own, shortest = report.comparison.own, min(report.trial.documents)
    posed = {task: by_length[shortest] for task, by_length in report.comparison.scores[0].tasks.items()}
    counts = ", ".join(f"{TITLES[task].lower()} {score.questions}" for task, score in posed.items())
    yield f"Depth 0 is the furthest back. Questions: {counts}. More --documents give smaller errors."
    if own:
        yield f'"Own" is the score of the unchanged model at {shortest} tokens.'
    else:
        yield "The trained length is too short to hold the tasks, so the model has no score of its own to keep."
    for task, title in TITLES.items():
        if task not in posed:
            yield f"{title}: left out, as it cannot be written in {shortest} tokens with this tokenizer and text."
        elif own and task not in report.comparison.doable:
            yield (
                f"{title}: the model cannot clearly do this even at {shortest} tokens ({own[task].score:.0%}, where "
                f"guessing gives {TASKS[task].chance:.0%}), so no length is reported for it."
            )
    if report.extended_length and any(score.method == "none" for score in report.comparison.scores):
        yield f'"none" is the checkpoint as it was saved, with its extension to {report.extended_length} tokens.'
    for method, cause in report.skipped.items():
        yield f"{method} was skipped: {cause}."
