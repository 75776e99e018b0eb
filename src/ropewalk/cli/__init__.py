"""The `ropewalk` command. Each subcommand is one function in its own module, and imports heavy packages when run."""

import os
import sys
from typing import Annotated

import typer

from ropewalk import __version__
from ropewalk.cli.diff import diff
from ropewalk.cli.evaluate import evaluate
from ropewalk.cli.extend import extend
from ropewalk.cli.inspect import inspect
from ropewalk.cli.launch import lm_eval, serve
from ropewalk.cli.output import plain
from ropewalk.errors import RopeError

# Typer's rich help shows every flag as if it took a value: "--help <bool>".
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ropewalk {__version__}")
        raise typer.Exit


@app.callback()
def ropewalk(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Explain, compare and extend the rotary position embeddings of checkpoints."""


app.command()(inspect)
app.command()(diff)
app.command("eval")(evaluate)
app.command()(extend)
for _command in (serve, lm_eval):  # all their arguments, --help too, are the other program's
    app.command(add_help_option=False, context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(
        _command
    )


def main() -> None:
    """Run the command. A problem with the input ends it with one line and status 2."""
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # or each retry of an unreachable hub prints two lines
    try:
        app(prog_name="ropewalk")
    except (RopeError, OSError, ModuleNotFoundError) as error:
        print(f"ropewalk: {plain(' '.join(str(error).splitlines()))}", file=sys.stderr)
        sys.exit(2)
