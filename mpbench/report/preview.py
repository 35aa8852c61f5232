"""The tables of --show-layers and --dry-run."""

from rich.console import Console

from mpbench.report.progress import ProgressDisplay
from mpbench.report.terminal import Grid, Legend, print_grid, print_legend, say, say_wrapped
from mpbench.suite.plan import Run
from mpbench.suite.preview import LayerLine, layers_of, plan_cells

_LAYER_COLUMNS = {
    "layer": "The name that a --layer rule matches.",
    "type": "The layer's class.",
    "operators": "The kinds that are simulated in it, as --ops names them. Others run in float32.",
    "arithmetic": "The spec that they get. eXmY has X exponent bits and Y fraction bits, so fp16 "
    "is e5m10.",
    "MACs": "The multiply-accumulates of one sample's forward pass.",
}
_ESCAPED = "Products that the simulation cannot reach, which would fail a run."
_PLAN_MEANINGS = {
    "cell": "A row above: one model in one format, with one seed.",
    "seed": "The seed of everything random in the cell.",
    "time": "An estimate, from a small batch. It leaves out compiling, downloading and decoding "
    "images.",
}
_DONE = "The output folder has this result already, and it will be reused."


def print_layers(console: Console, run: Run) -> None:
    """Prints each layer's arithmetic and MACs, for each model in each entry that simulates."""
    meanings: dict[str, str] = {}
    for listing in layers_of(run):
        meanings |= _LAYER_COLUMNS
        say_wrapped(console, listing.title, "bold")
        rows = [_layer_row(line) for line in listing.lines]
        print_grid(console, Grid(list(_LAYER_COLUMNS), rows, labels=4))
        counted = listing.audit
        say(console, f"{counted.macs:,} MACs a sample, {counted.coverage:.6g}% run as listed.")
        for escape in counted.escapes:
            say_wrapped(console, escape, "red")
            meanings["ESCAPED"] = _ESCAPED
        console.print()
    if meanings:
        print_legend(console, Legend.of(meanings))
    else:
        say(console, "No format in the grid is simulated, so there are no layers to show.")


def _layer_row(line: LayerLine) -> list[str]:
    macs = f"{line.macs:,}" if line.macs else ""
    return [line.name, line.type, line.kinds, line.arithmetic, macs]


def print_plan(console: Console, run: Run) -> None:
    """Prints each cell with its estimated time, and the total."""
    cells = list(plan_cells(run, ProgressDisplay(console, run.cell_count)))
    rows = []
    for cell in cells:
        time = "done" if cell.seconds is None else _duration(cell.seconds)
        rows.append([cell.columns.model, cell.columns.format, str(cell.columns.seed), time])
    console.print()
    print_grid(console, Grid(["model", "format", "seed", "time"], rows, labels=2))
    estimates = [cell.seconds for cell in cells if cell.seconds is not None]
    meanings = dict(_PLAN_MEANINGS)
    if len(estimates) < len(cells):
        meanings["done"] = _DONE
    console.print()
    print_legend(console, Legend.of(meanings))
    console.print()
    total = _duration(sum(estimates))
    say(console, f"{len(estimates)} of {run.cell_count} cells to compute: about {total}.")


def _duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    if seconds < 3600:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:,.1f} h"
