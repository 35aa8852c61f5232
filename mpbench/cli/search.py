"""The `search` command."""

from typing import Annotated, Any

import typer
from rich.console import Console

from mpbench.cli.flags import Suite, with_suite_flags
from mpbench.cli.studies import printed
from mpbench.report.terminal import say_wrapped
from mpbench.suite.config import load_config
from mpbench.suite.keys import SPREADING_KEYS

NOTHING_FITS = 1


@with_suite_flags(*SPREADING_KEYS)
def search(
    suite: Suite = None,
    *,
    max_drop: Annotated[
        float | None,
        typer.Option(
            min=0, metavar="POINTS", help="How much of the main metric may be lost.  [default: 1]"
        ),
    ] = None,
    cost: Annotated[
        str,
        typer.Option(
            metavar="macs|bytes|energy",
            help="Bits weighted by MACs, bytes of weights, or an estimate of the MACs' energy.",
        ),
    ] = "macs",
    **flags: Any,
) -> None:
    """Find the cheapest mixture of the grid's specs that stays within a drop in accuracy."""
    config = load_config(suite, flags)

    from mpbench.api.studies import best_path, check_search, searched
    from mpbench.report.progress import ProgressDisplay
    from mpbench.suite.plan import Run

    check_search(config, max_drop, cost)
    run = Run.check_for_study(config, models_by_flag=flags["models"] is not None)
    (study,) = printed([searched(run, ProgressDisplay(Console(stderr=True)), max_drop, cost)])
    if study.suite_path is None:
        if best_path(run).exists():
            say_wrapped(Console(), f"{best_path(run)} is from an earlier search.", "yellow")
        raise typer.Exit(NOTHING_FITS)
    say_wrapped(Console(), f"Saved {study.suite_path}, for `mpbench run`.", "dim")
