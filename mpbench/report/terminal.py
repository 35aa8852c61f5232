"""Tables and messages for the terminal. Users' text is never read as markup."""

import re
from collections.abc import Iterable
from itertools import groupby

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mpbench.report.rows import (
    FIGURES,
    THROUGHPUT_NOTE,
    Row,
    figures,
    setting,
    summarise,
    telling_figures,
)

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def plain(text: object, style: str = "") -> Text:
    return Text(_UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text)), style)


def say(console: Console, text: object, style: str = "") -> None:
    """Prints one line, however long."""
    console.print(plain(text, style), soft_wrap=True)


def new_table(left: Iterable[str], right: Iterable[str] = ()) -> Table:
    """A table whose columns fold where they do not fit, and are never cut short."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in left:
        table.add_column(plain(heading), overflow="fold")
    for heading in right:
        table.add_column(plain(heading), justify="right", no_wrap=True)
    return table


def print_results(console: Console, rows: list[Row]) -> None:
    """One table a model, so that long names fit in 80 columns."""
    summaries = summarise(rows)
    names = telling_figures(summaries)
    for model, group in groupby(summaries, lambda row: row["model"]):
        own = list(group)
        table = new_table(["format"], (FIGURES[name][0] for name in names))
        for row in own:
            shown = ["failed"] if row["samples"] is None else figures(row, names)
            table.add_row(*map(plain, [row["format"], *shown]), style=_style(row))
        console.print()
        say(console, model, "bold")
        console.print(table)
        troubled = [row for row in own if row["status"] != "ok"]
        for (status, error), same in groupby(troubled, lambda row: (row["status"], row["error"])):
            say(console, f"{', '.join(row['format'] for row in same)} {status}: {error}", "red")
    if rows:
        console.print()
        say(console, setting(rows), "dim")
        say(console, THROUGHPUT_NOTE, "dim")


def _style(row: Row) -> str:
    loss = -(row["top1_diff"] or 0)
    return "red" if row["status"] != "ok" or loss > 10 else "yellow" if loss > 1 else ""
