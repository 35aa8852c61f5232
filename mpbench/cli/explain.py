"""The `explain` command."""

from typing import Annotated, Any

import typer
from rich.console import Console

from mpbench.cli.flags import Suite, with_suite_flags
from mpbench.cli.studies import printed
from mpbench.report.terminal import say_wrapped
from mpbench.suite.config import load_config
from mpbench.suite.keys import SPREADING_KEYS


@with_suite_flags(*SPREADING_KEYS)
def explain(
    suite: Suite = None,
    *,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="Layers to print.")] = 8,
    samples: Annotated[
        int, typer.Option(min=1, metavar="N", help="Samples to study each layer on.")
    ] = 16,
    **flags: Any,
) -> None:
    """Rank a model's layers by the harm that a spec does, and find a cause and a remedy."""
    config = load_config(suite, flags)

    from mpbench.api.studies import explanations
    from mpbench.report.progress import ProgressDisplay
    from mpbench.suite.plan import Run

    run = Run.check_for_study(
        config, models_by_flag=flags["models"] is not None, tries_remedies=True
    )
    messages = Console(stderr=True)
    for study in printed(explanations(run, ProgressDisplay(messages), samples), most_layers=top):
        say_wrapped(messages, f"Every layer is in {study.path}, and in `mpbench report`.", "dim")
