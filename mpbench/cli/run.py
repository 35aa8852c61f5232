"""`mpbench run`."""

import shlex
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from mpbench.cli.flags import Suite, with_suite_flags
from mpbench.cli.interrupts import INTERRUPTED, leaving_promptly
from mpbench.cli.startup import load_libraries
from mpbench.report.terminal import say, say_wrapped
from mpbench.suite.config import flag_for, load_config
from mpbench.suite.keys import TRAINING_KEYS

if TYPE_CHECKING:
    from mpbench.suite.plan import Run

CELL_FAILED = 1


@with_suite_flags()
def run(
    suite: Suite = None,
    *,
    show_layers: Annotated[
        bool,
        typer.Option(
            "--show-layers", help="Only print each layer's arithmetic and its multiply-accumulates."
        ),
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only list what would run, and its estimated time.")
    ] = False,
    **flags: Any,
) -> None:
    """Evaluate or train models in each format of a grid, and compare them with float32."""
    config = load_config(suite, flags)
    load_libraries()

    from mpbench.report.preview import print_layers, print_plan
    from mpbench.suite.plan import Run
    from mpbench.suite.slurm import check_slurm

    only_previews = show_layers or dry_run
    if config.launcher == "slurm" and not only_previews:
        check_slurm(config)
    checked_run = Run.check(config, models_by_flag=flags["models"] is not None)
    if not checked_run.trains:
        _point_out_training_flags(flags)
    if show_layers:
        print_layers(Console(), checked_run)
    if dry_run:
        print_plan(Console(), checked_run)
    if not only_previews:
        _run_and_report(checked_run)


def _point_out_training_flags(flags: dict[str, Any]) -> None:
    """Names the flags that do nothing. They are no error, so that one command serves both modes."""
    keys = sorted({*TRAINING_KEYS, "backward"})
    if idle := [flag_for(key) for key in keys if flags[key] is not None]:
        note = f"No model is trained here, so these have no effect: {', '.join(idle)}."
        say_wrapped(Console(stderr=True), f"{note} Add --mode train to fine-tune.", "yellow")


def _run_and_report(run: "Run") -> None:
    from mpbench.api.displays import show_results
    from mpbench.api.execution import compute_cells, describe_run, replaces_table, save_results
    from mpbench.report.progress import ProgressDisplay

    config = run.config
    messages = Console(stderr=True)
    describe_run(run)
    display = ProgressDisplay(messages, run.shard_cell_count, with_seeds=len(config.seed) > 1)

    def say_how_to_go_on() -> None:
        display.stop()
        say(messages, "Stopped. Finished cells are kept, and the same command goes on from there.")
        say(messages, f"`mpbench report {shlex.quote(config.out)}` shows them.", "dim")

    try:
        with display, leaving_promptly(say_how_to_go_on):
            compute_cells(run, display, isolates_gpu=True)
    except KeyboardInterrupt:
        say_how_to_go_on()
        raise typer.Exit(INTERRUPTED) from None
    replaces = replaces_table(run)
    show_results(display, save_results(run), run.store.folder, replaces)
    if display.failed:
        raise typer.Exit(CELL_FAILED)
