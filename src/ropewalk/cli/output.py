"""What the commands share: printing text from a user's file, progress, and plots."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ropewalk.errors import RopeError
from ropewalk.extras import require

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from rich.console import Console

COLORS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9")
"""Okabe and Ito's palette, which stays distinct under colour blindness."""

_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "axes.prop_cycle": f"cycler(color={list(COLORS)})",
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
}


def plain(value: object) -> str:
    r"""`value` as one line in which control characters are spelled out, so that a terminal does not obey them.

    >>> print(plain("red \x1b[31m"))
    red \x1b[31m
    """
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))


def print_json(report: dict[str, Any]) -> None:
    """Print indented JSON with each list of numbers on one line. Arrays become lists, and other objects their repr.

    `json.dumps(indent=...)` encodes in Python, which takes seconds for the frequencies of many wide layers.
    """
    encode = json.JSONEncoder(default=lambda value: value.tolist() if hasattr(value, "tolist") else repr(value)).encode
    encode_once = cache(encode)  # groups of layers often share their long tuples of factors

    def pieces(value: Any, indent: str) -> Iterator[str]:
        if isinstance(value, dict) and value:
            brackets, items = "{}", [(f"{encode(key)}: ", item) for key, item in value.items()]
        elif isinstance(value, list | tuple) and value and isinstance(value[0], dict | str):
            brackets, items = "[]", [("", item) for item in value]
        else:
            yield encode_once(value) if isinstance(value, tuple) and len(value) > 64 else encode(value)
            return
        for index, (label, item) in enumerate(items):
            yield f"{',' if index else brackets[0]}\n{indent}  {label}"
            yield from pieces(item, indent + "  ")
        yield f"\n{indent}{brackets[1]}"

    sys.stdout.writelines(pieces(report, ""))
    print()


def plot_text(value: object) -> str:
    """`value` as a label that matplotlib does not read as mathematics."""
    return plain(value).replace("$", r"\$")


def console() -> "Console":
    """A console that takes no markup or emoji codes from strings. Style with `rich.text.Text`."""
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False)


@contextmanager
def progress() -> Iterator[Callable[[str, int, int], None]]:
    """A function of a step's description, the work done and all the work, which shows them on stderr.

    A terminal gets a bar, and a file or a pipe gets a line for each step.
    """
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    stderr = Console(stderr=True)
    if not stderr.is_interactive:
        yield lambda step, done, total: print(f"[{done / total:4.0%}] {plain(step)}", file=sys.stderr, flush=True)
        return
    columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=stderr, transient=True) as bar:
        task = bar.add_task("")
        yield lambda step, done, total: bar.update(task, description=plain(step), completed=done, total=total)


@contextmanager
def figure(path: Path, width: float, height: float, *, force: bool = False) -> Iterator["Figure"]:
    """A figure of this size in inches, saved to `path` when the block ends. The suffix chooses the format.

    Only with `force` may `path` exist. A bad path is refused before the block starts.
    """
    require("plot", "matplotlib")
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    from ropewalk.writers.files import refuse_existing, replacing

    with rc_context(_STYLE):
        drawing = Figure(figsize=(width, height), dpi=150, layout="constrained")
        if path.suffix[1:].lower() not in drawing.canvas.get_supported_filetypes().keys() - {"pgf"}:  # pgf runs LaTeX
            raise RopeError(f"cannot tell an image format from the name {path}: end it in .png, .svg or .pdf")
        with replacing(path) as scratch:
            refuse_existing(() if force else [path])
            yield drawing
            drawing.savefig(scratch)
