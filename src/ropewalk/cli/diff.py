"""`ropewalk diff`: do two sources rotate alike?"""

from typing import Annotated

import typer

from ropewalk.cli.output import plain

_SOURCE = "A config.json, its folder, a .gguf file or a hub id, with @revision if you like."


def diff(
    a: Annotated[str, typer.Argument(help=_SOURCE, show_default=False)],
    b: Annotated[str, typer.Argument(help=_SOURCE, show_default=False)],
    part: Annotated[str | None, typer.Option(help="Compare this part of each, such as vision.")] = None,
) -> None:
    """Say whether two checkpoints rotate alike, such as a config and its GGUF conversion.

    The exit status is 0 if they do, 1 if they differ and 2 if one cannot be read.
    """
    from ropewalk.checking.comparison import compare
    from ropewalk.readers.reading import spans

    comparison = compare(a, b, part)
    lines = [f"A: {a}", f"B: {b}", "They rotate differently." if comparison.differences else "They rotate alike."]
    for difference in comparison.differences:
        lines += [f"layers {spans(difference.layers)}", *(f"  {line}" for line in difference.lines)]
    for line in [*lines, *(f"note: {note}" for note in comparison.notes)]:
        print(plain(line))
    raise typer.Exit(1 if comparison.differences else 0)
