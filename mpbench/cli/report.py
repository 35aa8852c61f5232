from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from mpbench.report.files import write_results
from mpbench.report.rows import Row, read_rows
from mpbench.report.terminal import print_results, say
from mpbench.suite.records import Store


def report(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Output folders of runs.")
    ],
) -> None:
    """Show the results of earlier runs, and rebuild their results.csv and results.md."""
    for folder in folders:
        show_run(Store(folder))


def show_run(store: Store) -> list[Row]:
    rows, console = read_rows(store), Console()
    try:
        write_results(rows, store.folder)
    finally:  # a folder that cannot be written still has results to show
        print_results(console, rows)
    say(console, f"Saved {store.folder / 'results.csv'} and results.md", "dim")
    return rows
