"""The `accumulators` command."""

from typing import Annotated, Any

import typer
from rich.console import Console

from mpbench.cli.flags import Suite, with_suite_flags
from mpbench.cli.studies import printed
from mpbench.report.terminal import say_wrapped
from mpbench.suite.config import load_config
from mpbench.suite.keys import SPREADING_KEYS


@with_suite_flags(*SPREADING_KEYS)
def accumulators(
    suite: Suite = None,
    *,
    samples: Annotated[
        int, typer.Option(min=1, metavar="N", help="Samples whose sums are all measured.")
    ] = 16,
    **flags: Any,
) -> None:
    """Find how wide each layer's sum must be, for the samples and for any input."""
    config = load_config(suite, flags)

    from mpbench.api.studies import sizings
    from mpbench.report.progress import ProgressDisplay
    from mpbench.suite.plan import Run

    run = Run.check_for_study(config, models_by_flag=flags["models"] is not None)
    for study in printed(sizings(run, ProgressDisplay(Console(stderr=True)), samples)):
        say_wrapped(Console(), f"Saved {study.suite_path}, for `mpbench run`.", "dim")
