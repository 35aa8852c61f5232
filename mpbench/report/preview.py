"""The tables of --show-layers and --dry-run."""

from datetime import timedelta

from rich.console import Console

from mpbench.report.progress import ProgressDisplay
from mpbench.report.terminal import Grid, print_grid, say
from mpbench.suite.plan import Run
from mpbench.suite.preview import LayerLine, layers_of, plan_cells


def print_layers(console: Console, run: Run) -> None:
    """Prints each layer's arithmetic and MACs, for each model in each entry that simulates."""
    headings = ["layer", "type", "operators", "arithmetic", "MACs"]
    for listing in layers_of(run):
        say(console, listing.title, "bold")
        print_grid(console, Grid(headings, [_layer_row(line) for line in listing.lines], labels=4))
        counted = listing.audit
        say(console, f"{counted.macs:,} MACs a sample, {counted.coverage:.6g}% as the spec says.")
        say(console, "A MAC is one multiply-accumulate.", "dim")
        say(console, "Operators that are not listed run in float32.", "dim")
        for escape in counted.escapes:
            say(console, escape, "red")
        console.print()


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
    print_grid(console, Grid(["model", "format", "seed", "time"], rows, labels=2))
    estimates = [cell.seconds for cell in cells if cell.seconds is not None]
    total = _duration(sum(estimates))
    say(console, f"{len(estimates)} of {run.cell_count} cells to compute: about {total}.")
    say(console, "A cell is one model in one format, with one seed.", "dim")
    say(console, "The time leaves out compiling, downloading and decoding images.", "dim")


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))) if seconds >= 60 else f"{seconds:.1f} s"
