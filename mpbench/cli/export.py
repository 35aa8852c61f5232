"""`mpbench export`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from mpbench.cli.flags import Suite, with_suite_flags
from mpbench.exporting.destination import check_destination
from mpbench.report.terminal import Legend, print_legend, say_wrapped
from mpbench.suite.config import load_config
from mpbench.suite.keys import SPREADING_KEYS

_INPUT_MEANINGS = {
    "mean": "What to subtract from each channel, with pixels from 0 to 1.",
    "std": "What to divide each channel by after that.",
}


@with_suite_flags("out", *SPREADING_KEYS)
def export(
    suite: Suite = None,
    *,
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="The file to write: .safetensors or .onnx.")
    ] = Path("model.safetensors"),
    **flags: Any,
) -> None:
    """Write one model in one spec, with its weights packed, for mpbench.load or as ONNX."""
    config = load_config(suite, flags)
    check_destination(out)

    from mpbench.report.progress import ProgressDisplay
    from mpbench.report.rows import InputColumns
    from mpbench.suite.export import export_run
    from mpbench.suite.plan import Run
    from mpbench.suite.unlabelled import unlabelled_data

    suite_names_data = suite is not None and "data" in config.model_fields_set
    data = None if flags["data"] or suite_names_data else unlabelled_data(config)
    run = Run.check(config, models_by_flag=flags["models"] is not None, data=data)
    with ProgressDisplay(Console(stderr=True)) as display:
        notes = export_run(run, out, display)
    console = Console()
    model = run.plans[0].model
    inputs = str(InputColumns.of(asdict(model.preprocessing)))
    say_wrapped(console, f"{model.label}: {inputs}.")
    if meanings := {term: text for term, text in _INPUT_MEANINGS.items() if f", {term} " in inputs}:
        console.print()
        print_legend(console, Legend.of(meanings))
        console.print()
    for note in notes:
        say_wrapped(console, note)
    contents = f"{model.label} in {run.plans[0].entries[-1].label}"
    say_wrapped(console, f"Saved {out}, {out.stat().st_size:,} bytes: {contents}.")
