"""`mpbench vectors`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from mpbench.cli.flags import Suite, with_suite_flags
from mpbench.exporting.vectors.folder import MANIFEST, check_folder
from mpbench.report.terminal import Grid, Legend, print_grid, print_legend, say_wrapped
from mpbench.suite.config import load_config
from mpbench.suite.keys import SPREADING_KEYS

_COLUMNS = {
    "folder": "Holds the codes (bit patterns) of one call of the layer of that name.",
    "input": "The shape of the layer's input, as in samples x channels x rows x columns.",
    "output": "The shape of the output that the hardware must match.",
}


@with_suite_flags("out", *SPREADING_KEYS)
def vectors(
    suite: Suite = None,
    *,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")] = Path(
        "vectors"
    ),
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Layers, named as in --layer.  [default: all]"),
    ] = None,
    samples: Annotated[
        int,
        typer.Option(
            min=1, max=256, metavar="N", help="Samples, drawn as `accumulators` draws them."
        ),
    ] = 1,
    running_sums: Annotated[
        int,
        typer.Option(min=0, max=1024, metavar="N", help="Outputs to follow term by term, a layer."),
    ] = 0,
    **flags: Any,
) -> None:
    """Write the codes that go into a model's layers and come out, to test hardware with."""
    config = load_config(suite, flags)
    check_folder(out)

    from mpbench.report.progress import ProgressDisplay
    from mpbench.suite.plan import Run
    from mpbench.suite.unlabelled import unlabelled_data
    from mpbench.suite.vectors import VectorsRequest, vectors_of_run

    suite_names_data = suite is not None and "data" in config.model_fields_set
    data = None if flags["data"] or suite_names_data else unlabelled_data(config)
    run = Run.check(config, models_by_flag=flags["models"] is not None, data=data)
    patterns = [pattern for listed in only or [] for pattern in listed.split(",")]
    request = VectorsRequest(out, patterns, samples, running_sums)
    with ProgressDisplay(Console(stderr=True)) as display:
        layers, notes = vectors_of_run(run, request, display)
    console = Console()
    rows = [
        [layer.folder.name, _shape_text(layer.input_shape), _shape_text(layer.output_shape)]
        for layer in layers
    ]
    print_grid(console, Grid(list(_COLUMNS), rows, labels=1))
    console.print()
    print_legend(console, Legend.of(_COLUMNS))
    console.print()
    for note in notes:
        say_wrapped(console, note)
    say_wrapped(console, f"Saved {out / MANIFEST}, which describes each folder's files.")


def _shape_text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))
