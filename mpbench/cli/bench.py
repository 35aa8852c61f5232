"""The `bench` command."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from mpbench.errors import InputError
from mpbench.files import check_replaceable, write_text
from mpbench.report.terminal import Grid, Legend, plain, print_grid, print_legend, say

if TYPE_CHECKING:
    from mpbench.diagnostics.timing import Comparison

BENCH_VERSION = 1
_DEFAULT_FILE = Path("mpbench-bench.json")
_COLUMNS = ["work", "against", "times", "limit", "aim", "rate"]
_MEANINGS = {
    "times": "The work's cost, divided by the cost of what it is set against.",
    "limit": "The highest such ratio that passes, or after > the lowest.",
    "aim": "The ratio that a well-tuned kernel would reach.",
    "rate": "The work's own speed or size.",
    "!": "Marks a ratio that is past its limit.",
}


def bench(
    device: Annotated[str, typer.Option(metavar="D", help="cpu, cuda or cuda:N.")] = "auto",
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="Where to save the figures.")
    ] = _DEFAULT_FILE,
    rounds: Annotated[
        int, typer.Option(min=1, metavar="N", help="More rounds give steadier figures.")
    ] = 3,
    pretrained: Annotated[
        bool, typer.Option(help="Fetch the models' weights. Rows say so if they have none.")
    ] = True,
) -> None:
    """Time the kernels against PyTorch's float32, in turns, and save the figures."""
    if out.is_dir():
        raise InputError(f"--out names a file to write, and {out} is a folder")
    check_replaceable(out, rb'\{\s*"version": \d+,\s*"machine": ', "a benchmark's file")
    out.parent.mkdir(parents=True, exist_ok=True)

    from mpbench.diagnostics.bench import Benchmark
    from mpbench.diagnostics.timing import Stopwatch
    from mpbench.suite.machine import choose_device, describe_machine

    console = Console()
    chosen_device = choose_device(device)
    machine = describe_machine(chosen_device)
    say(console, "{device}, {threads} threads, {kernels}, torch {torch}".format(**machine), "bold")
    comparisons = []
    with Console(stderr=True).status("Timing", refresh_per_second=1) as status:
        for comparison in Benchmark(Stopwatch(chosen_device, rounds), pretrained).run():
            comparisons.append(comparison)
            status.update(plain(f"Timed: {comparison.work}"))
    rows = [_row(comparison) for comparison in comparisons]
    styles = ["red" if comparison.misses else "" for comparison in comparisons]
    print_grid(console, Grid(_COLUMNS, rows, labels=2), styles)
    console.print()
    print_legend(console, Legend.of(_MEANINGS))
    saved = {
        "version": BENCH_VERSION,
        "machine": machine,
        "comparisons": [asdict(comparison) for comparison in comparisons],
    }
    write_text(out, json.dumps(saved, indent=2) + "\n")
    say(console, f"Saved {out}", "dim")


def _row(comparison: "Comparison") -> list[str]:
    ratio = f"{comparison.ratio:,.2f}"
    if comparison.misses:
        ratio += "!"
    limit = ""
    if comparison.at_most:
        limit = f"{comparison.at_most:g}"
    elif comparison.at_least:
        limit = f">{comparison.at_least}"
    aim = str(comparison.aim) if comparison.aim else ""
    return [comparison.work, comparison.against, ratio, limit, aim, comparison.rate]
