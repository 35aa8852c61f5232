"""The `mpbench` command. Each command imports torch only once it needs it."""

import functools
import sys
from collections.abc import Callable
from typing import Annotated

import typer
from rich.console import Console

import mpbench
from mpbench.cli import (
    accumulators,
    bench,
    doctor,
    explain,
    export,
    formats,
    models,
    report,
    run,
    search,
    vectors,
)
from mpbench.cli.help import TopicalCommand, examples_of
from mpbench.cli.startup import ask_for_huge_pages
from mpbench.errors import DisplayClosed, InputError, MpbenchError, first_line
from mpbench.report.terminal import say

BAD_INPUT = 2

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _failing_on_exit(command: Callable[..., None]) -> Callable[..., None]:
    """Makes a command fail if a model's code calls sys.exit, which could pass for success.

    Our own commands end by typer.Exit, which is not a SystemExit.
    """

    @functools.wraps(command)
    def guarded(**options: object) -> None:
        try:
            command(**options)
        except DisplayClosed:
            raise typer.Exit(1) from None
        except SystemExit as error:
            if isinstance(error.__context__, BrokenPipeError):  # rich exits so, as under `| head`
                raise typer.Exit(1) from None
            raise InputError(first_line(error)) from None

    return guarded


for command in (
    run.run,
    report.report,
    explain.explain,
    search.search,
    accumulators.accumulators,
    export.export,
    vectors.vectors,
    formats.formats,
    models.models,
    bench.bench,
    doctor.doctor,
):
    register = app.command(
        cls=TopicalCommand, short_help=command.__doc__, epilog=examples_of(command.__name__)
    )
    register(_failing_on_exit(command))


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"mpbench {mpbench.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """What happens to real CNNs if every multiply and add is done in this number format?"""


def main(arguments: list[str] | None = None) -> None:
    """Runs the command line. An error that is the user's to mend becomes one line on stderr."""
    ask_for_huge_pages()
    try:
        app(arguments, prog_name="mpbench")
    except (MpbenchError, OSError) as error:
        say(Console(stderr=True), f"error: {error}", "red")
        sys.exit(BAD_INPUT)
