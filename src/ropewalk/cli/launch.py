"""`ropewalk serve` and `ropewalk lm-eval`: other programs, run so that the models they load keep their extensions."""

import sys

import typer

from ropewalk.extras import require


def serve(context: typer.Context) -> None:
    """Run `transformers serve`, with all its options, and apply each model's saved extension."""
    require("serve", "torch", "transformers", "accelerate", "fastapi", "uvicorn", "openai")
    from transformers.cli.serve import Serve

    from ropewalk.hooks import server

    server.install()
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command()(Serve)
    app(context.args, prog_name="ropewalk serve")


def lm_eval(context: typer.Context) -> None:
    """Run lm-evaluation-harness, with all its options, and apply the saved extension of an hf model."""
    require("lm-eval", "torch", "transformers", "accelerate", "lm_eval")
    from lm_eval.__main__ import cli_evaluate  # type: ignore[import-untyped]

    from ropewalk.hooks.transformers import extend_on_load

    extend_on_load()
    sys.argv = ["lm-eval", *context.args]
    cli_evaluate()
