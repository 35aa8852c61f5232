from typing import Annotated, Any

import typer
from rich.console import Console

from mpbench.cli.flags import Suite, with_suite_flags
from mpbench.cli.report import show_run
from mpbench.report.terminal import say
from mpbench.suite.config import load_config

CELL_FAILED, INTERRUPTED = 1, 130


@with_suite_flags()
def run(
    suite: Suite = None,
    *,
    show_layers: Annotated[
        bool, typer.Option("--show-layers", help="Only print each layer's arithmetic and MACs.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only list the cells and their estimated time.")
    ] = False,
    **flags: Any,
) -> None:
    """Evaluate or train models in each format of a grid, and compare them with float32."""
    config = load_config(suite, flags)

    from mpbench.report.preview import print_layers, print_plan
    from mpbench.report.progress import ProgressDisplay
    from mpbench.suite.runner import Run

    checked = Run.check(config, models_by_flag=flags["models"] is not None)
    if show_layers:
        print_layers(Console(), checked)
    if dry_run:
        print_plan(Console(), checked)
    if show_layers or dry_run:
        return
    messages = Console(stderr=True)
    display = ProgressDisplay(messages, checked.cell_count, len(config.seed) > 1)
    try:
        with display:
            checked.execute(display)
    except KeyboardInterrupt:
        if display.computed:
            show_run(checked.store)
        say(messages, "Stopped. Finished cells are kept, and the same command goes on from there.")
        raise typer.Exit(INTERRUPTED) from None
    rows = show_run(checked.store)
    say(messages, f"{display.computed} cells computed, {display.reused} reused.", "dim")
    if any(row["status"] == "failed" for row in rows):
        raise typer.Exit(CELL_FAILED)
