"""`ropewalk eval`: which extension method suits this model?"""

import json
import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ropewalk.cli.output import console, figure, plain, plot_text
from ropewalk.errors import RopeError
from ropewalk.methods import MAX_LENGTH, METHODS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from ropewalk.hf.evaluation import Score, Trial

CHOICES = ("none", *METHODS)
DEFAULT_METHODS = ("none", "yarn", "dynamic", "stepwise")
CHARACTERS_PER_TOKEN = 32
"""More than any tokenizer averages, so that only the start of a huge file need be read."""


def evaluate(
    model: Annotated[str, typer.Argument(help="A model's folder or hub id.", show_default=False)],
    length: Annotated[int, typer.Option(help="The context length to test, in tokens.", min=1, show_default=False)],
    text: Annotated[Path | None, typer.Option(help="A UTF-8 text. By default, Python's own reference prose.")] = None,
    method: Annotated[
        list[str] | None,
        typer.Option(help=f"Repeat it, or use commas: {', '.join(CHOICES)}.", show_default=",".join(DEFAULT_METHODS)),
    ] = None,
    documents: Annotated[int, typer.Option(help="How many stretches of the text to plant strings in.", min=1)] = 1,
    device: Annotated[str, typer.Option(help="Such as cuda. The CPU runs in float32.")] = "cpu",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of the table.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Also draw the results, as .png, .svg or .pdf.")] = None,
) -> None:
    """Compare extension methods on a model: perplexity by position, the cost on short prompts, and retrieval."""
    methods = list(dict.fromkeys(name.strip() for names in method or DEFAULT_METHODS for name in names.split(",")))
    if unknown := [name for name in methods if name not in CHOICES]:
        raise RopeError(f"unknown method {unknown[0]!r}: choose from {', '.join(CHOICES)}")
    if documents * length > MAX_LENGTH:
        raise RopeError(f"--length times --documents is {documents * length}, past the limit of {MAX_LENGTH} tokens")
    prose = _read(text, documents * length * CHARACTERS_PER_TOKEN)
    # Opened first, so that a bad name is refused before the long runs.
    with figure(plot, 11, 4.2) if plot else nullcontext() as drawing:
        trained, trial, scores = _run(model, prose, length, methods, documents, device)
        if as_json:
            facts = {"model": model, "length": length, "trained_length": trained, "short_length": trial.short}
            report = facts | {"bucket_edges": trial.edges, "methods": [asdict(score) for score in scores]}
            print(json.dumps(_finite(report), indent=2))
        else:
            _print_table(model, trained, trial, scores)
        if drawing is not None:
            _draw(drawing, model, trained, trial, scores)


def _read(path: Path | None, limit: int) -> str:
    if path is None:
        from pydoc_data.topics import topics

        # Topics quote each other, and a repeated paragraph would be copied rather than predicted.
        return "\n\n".join(dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n")))[:limit]
    try:
        with path.open(encoding="utf-8-sig") as file:
            prose = file.read(min(limit, path.stat().st_size) if path.is_file() else limit)  # read() reserves it all
    except UnicodeDecodeError as error:
        raise RopeError(f"{path} is not UTF-8 text ({error.reason}): save it as UTF-8") from None
    if "\0" in prose:
        raise RopeError(f"{path} is not UTF-8 text (it holds zero bytes, as UTF-16 does): save it as UTF-8")
    return prose


def _run(
    name: str, prose: str, length: int, methods: Sequence[str], documents: int, device: str
) -> tuple[int, "Trial", list["Score"]]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

    from ropewalk.hf import evaluation
    from ropewalk.readers import sources
    from ropewalk.writers.config import native_context

    path = sources.locate(name)
    if path.name != "config.json":  # transformers would load the config.json beside it instead
        raise RopeError(f"{path} is not a model: give a hub id, or a folder with the weights and their config.json")
    trained = native_context(sources.as_mapping(sources.read_json(path))).trained_length
    source = str(path.parent) if Path(name).expanduser().exists() else name
    trial = evaluation.Trial.of(evaluation.load_tokenizer(source), prose, length, trained, documents)
    model = evaluation.load_model(source, device)
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        bars = {method: progress.add_task(method, total=1 + documents, start=False) for method in methods}

        def report(method: str, runs: int) -> None:
            progress.start_task(bars[method])
            progress.update(bars[method], completed=runs)

        return trained, trial, evaluation.compare(model, trial, methods, report)


def _finite(value: Any) -> Any:
    """JSON has no infinity or NaN, which a collapsed model's perplexity can be."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _print_table(name: str, trained: int, trial: "Trial", scores: Sequence["Score"]) -> None:
    from rich import box
    from rich.table import Table
    from rich.text import Text

    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False)
    for score in scores:
        table.add_column(score.method, justify="right", overflow="fold")

    def row(label: str, values: Sequence[float], form: str, best: Any = min) -> None:
        cells = [format(value, form) for value in values]
        winner = format(best(values), form) if best and len(set(cells)) > 1 else None
        table.add_row(label, *(Text(cell, style="bold green" if cell == winner else "") for cell in cells))

    row("Perplexity", [score.perplexity for score in scores], ".2f")
    for index, (start, stop) in enumerate(pairwise(trial.edges)):
        row(f"  tokens {start}-{stop}", [score.perplexity_by_bucket[index] for score in scores], ".2f")
    table.add_section()
    row(f"Prompt of {trial.short}", [score.short_perplexity for score in scores], ".2f")
    row("  cost", [score.short_cost for score in scores], "+.1%")
    table.add_section()
    row("Retrieval", [score.retrieval for score in scores], ".0%", max)
    row("  standard error", [score.retrieval_error for score in scores], ".0%", None)
    depths = len(scores[0].retrieval_by_depth)
    for index in range(depths):
        label = f"  depth {100 * index // depths}-{100 * (index + 1) // depths}%"
        row(label, [score.retrieval_by_depth[index] for score in scores], ".0%", max)
    strings, length = sum(len(haystack.asked) for haystack in trial.haystacks), len(trial.text)
    out = console()
    out.print(Text(f"{plain(name)}, trained to {trained} tokens, at {length}", style="bold"), table)
    out.print(f"Retrieval is the share of tokens copied from {strings} planted strings. Depth 0 is the furthest back.")
    if length <= trained:
        out.print(f"Nothing was extended: give a --length above {trained}.")


def _draw(drawing: "Figure", name: str, trained: int, trial: "Trial", scores: Sequence["Score"]) -> None:
    from matplotlib.ticker import LogFormatter, PercentFormatter

    by_position, by_depth = drawing.subplots(1, 2, width_ratios=(3, 2))
    middles = [(start + stop) / 2 for start, stop in pairwise(trial.edges)]
    depths = len(scores[0].retrieval_by_depth)
    width = 0.8 / len(scores)
    for index, score in enumerate(scores):
        label = f"{score.method} ({score.perplexity:.1f})"
        by_position.plot(middles, score.perplexity_by_bucket, marker="o", markersize=4, label=label)
        by_depth.bar([depth - 0.4 + (index + 0.5) * width for depth in range(depths)], score.retrieval_by_depth, width)
    if trained < len(trial.text):
        by_position.axvline(trained, color="grey", linestyle=":", label="trained length")
    by_position.set(title="Perplexity (lower is better)", xlabel="position", yscale="log", xlim=(0, len(trial.text)))
    by_position.yaxis.set_major_formatter(LogFormatter())
    by_position.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))
    by_position.grid(which="minor", axis="y")
    by_position.legend()
    by_depth.set(title="Planted tokens copied (higher is better)", xlabel="depth in the document", ylim=(0, 1))
    by_depth.set_xticks(range(depths), [f"{100 * i // depths}-{100 * (i + 1) // depths}%" for i in range(depths)])
    by_depth.yaxis.set_major_formatter(PercentFormatter(1))
    by_depth.grid(axis="x", visible=False)
    drawing.suptitle(f"{plot_text(name)} at {len(trial.text)} tokens", x=0.01, ha="left", fontweight="bold")
