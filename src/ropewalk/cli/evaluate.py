"""`ropewalk eval`: which extension method suits this model?"""

from collections.abc import Sequence
from contextlib import nullcontext
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ropewalk.cli.output import figure, progress
from ropewalk.errors import RopeError
from ropewalk.methods import MAX_LENGTH, METHODS

if TYPE_CHECKING:
    from ropewalk.cli.evaluate_report import Report
    from ropewalk.evaluation.loading import Checkpoint

CHOICES = ("none", *METHODS)
DEFAULT_METHODS = ("none", "nearfar", "yarn", "dynamic", "stepwise")
CHARACTERS_PER_TOKEN = 32
"""More than any tokenizer averages, so that only the start of a huge file need be read."""


class DType(StrEnum):
    """The choices of `--dtype`."""

    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"
    auto = "auto"


def evaluate(
    model: Annotated[str, typer.Argument(help="A model's folder or hub id, or a PEFT adapter's folder.")],
    length: Annotated[int, typer.Option(help="The context length to test, in tokens.", min=1, show_default=False)],
    text: Annotated[Path | None, typer.Option(help="A UTF-8 text. By default, Python's own reference prose.")] = None,
    method: Annotated[
        list[str] | None,
        typer.Option(
            help=f"Repeat it, or use commas: {', '.join(CHOICES)}. By default {', '.join(DEFAULT_METHODS)}.",
            metavar="<name>",
        ),
    ] = None,
    documents: Annotated[int, typer.Option(help="How many stretches of the text to plant tasks in.", min=1)] = 1,
    device: Annotated[str, typer.Option(help="Such as cuda.")] = "cpu",
    dtype: Annotated[
        DType | None, typer.Option(help="By default float32 on the CPU, and elsewhere auto: the checkpoint's own.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of the table.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Also draw the results, as .png, .svg or .pdf.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the plot's file if it exists.")] = False,
) -> None:
    """Compare extension methods on a model.

    It measures perplexity, and how far back the model can copy, look up facts and count.
    """
    methods = list(dict.fromkeys(name.strip() for names in method or () for name in names.split(",")))
    if unknown := [name for name in methods if name not in CHOICES]:
        raise RopeError(f"unknown method {unknown[0]!r}: choose from {', '.join(CHOICES)}")
    if documents * length > MAX_LENGTH:
        raise RopeError(f"--length times --documents is {documents * length}, past the limit of {MAX_LENGTH} tokens")
    prose = _read(text, documents * length * CHARACTERS_PER_TOKEN)
    # Opened first, so that a bad name is refused before the long runs.
    with figure(plot, 11, 9, force=force) if plot else nullcontext() as drawing:
        report = _compare_methods(model, prose, length, methods, documents, device, dtype and dtype.value)
        from ropewalk.cli import evaluate_plot, evaluate_report

        (evaluate_report.print_json if as_json else evaluate_report.print_table)(report)
        if drawing is not None:
            evaluate_plot.draw(drawing, report)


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


def _compare_methods(
    name: str, prose: str, length: int, asked: Sequence[str], documents: int, device: str, dtype: str | None
) -> "Report":
    """Run the evaluation. The length, the text, the weights and the methods are checked before the first long pass."""
    from ropewalk.cli.evaluate_report import Report
    from ropewalk.evaluation import Trial, compare, extended_copy
    from ropewalk.evaluation.loading import Checkpoint, max_length_of

    checkpoint = Checkpoint.find(name)
    methods = _methods(checkpoint, length, asked)
    trial = Trial.of(checkpoint.load_tokenizer(), prose, length, checkpoint.trained_length, documents)
    model = checkpoint.load_model(device, dtype)
    max_length = max_length_of(model.config.to_dict())
    saved = max_length if max_length > checkpoint.max_length else None  # the length of a saved extension
    variants, skipped = {}, {}
    with progress() as show:
        for method in methods:
            try:
                if method != "none":
                    show(f"{method}: extending", 0, 1)
                elif saved and saved < length:
                    raise RopeError(f"the extension that the model was saved with ends at {saved} tokens")
                variants[method] = model if method == "none" else extended_copy(model, length, method)
            except RopeError as error:
                if asked:
                    raise RopeError(f"--method {method}: {error}") from error
                skipped[method] = str(error)
        if skipped and not variants.keys() - {"none"}:
            raise RopeError(f"no method can extend this model: {list(skipped.values())[-1]}")
        comparison = compare(model, trial, variants, show)
    loaded = str(model.dtype).removeprefix("torch.")
    return Report(name, loaded, saved or checkpoint.extended_length, trial, comparison, skipped)


def _methods(checkpoint: "Checkpoint", length: int, asked: Sequence[str]) -> Sequence[str]:
    """The methods to compare. If the model already takes `length` tokens, it can only be measured as it is."""
    if length > checkpoint.max_length:
        return asked or DEFAULT_METHODS
    if list(asked) == ["none"] or (not asked and length > checkpoint.trained_length):
        return ["none"]
    raise RopeError(
        f"this model already reaches {checkpoint.max_length} tokens, so no method would change it: "
        "give a --length above that, or measure it as it is with --method none"
    )
