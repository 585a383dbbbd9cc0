"""The command line. Commands import their machinery when they run, so that `--help` is quick."""

from importlib.metadata import version
from typing import Annotated

import typer

from manylora.cli.bench import make_bench
from manylora.cli.check import check
from manylora.cli.generate import generate
from manylora.cli.rivals.command import TranslatingCommand
from manylora.cli.serve import EPILOG, serve
from manylora.cli.verify import verify


def _print_version(asked: bool) -> None:
    if asked:
        print("manylora", version("manylora"))
        raise typer.Exit


def _global_options(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Declares the flags that come before a command. `--version` acts in its callback."""


def make_app() -> typer.Typer:
    app = typer.Typer(
        help="Serve many LoRA adapters on one base model, in one batch.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_global_options)
    app.command(cls=TranslatingCommand, epilog=EPILOG)(serve)
    app.command()(generate)
    app.command()(check)
    app.command()(verify)
    app.add_typer(make_bench())
    return app


def main() -> None:
    make_app()(prog_name="manylora")
