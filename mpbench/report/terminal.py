"""Tables and messages for the terminal. Users' text is never read as markup."""

import re
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import zip_longest

from rich.console import Console
from rich.text import Text

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_NARROWEST_LABEL = 14
_GAP = "  "  # between columns


@dataclass(frozen=True)
class Grid:
    """A table of plain text, which is unrelated to a suite's grid of specs.

    The first `labels` columns hold names and are aligned left. The others hold numbers.
    """

    headings: list[str]
    rows: list[list[str]]
    labels: int


@dataclass(frozen=True)
class Legend(Grid):
    """The terms of the table before it, each with its meaning."""

    @classmethod
    def of(cls, meanings: Mapping[str, str]) -> "Legend":
        """Makes a row of each term and its meaning."""
        return cls(["term", "meaning"], [list(pair) for pair in meanings.items()], labels=2)


def printable(text: object) -> str:
    """Spells out control characters, which a terminal would otherwise obey."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def plain(text: object, style: str = "") -> Text:
    """Wraps text so that rich reads no markup in it."""
    return Text(printable(text), style)


def say(console: Console, text: object, style: str = "") -> None:
    """Prints text as one line, with no wrapping and no markup."""
    console.print(plain(text, style), soft_wrap=True)


def print_grid(console: Console, grid: Grid, styles: list[str] | None = None) -> None:
    """Prints a table, with a style for each row. Names that do not fit wrap, and numbers never do.

    It is laid out here because rich takes seconds over a long table.
    """
    headings = [printable(heading) for heading in grid.headings]
    rows = [list(map(printable, row)) for row in grid.rows]
    widths = _narrowed(column_widths([headings, *rows]), grid.labels, console.width)
    text = Text()
    for line in _lines_of(headings, widths, grid.labels):
        text.append(line + "\n", "bold")
    text.append("-" * span(widths) + "\n", "dim")
    for row, style in zip(rows, styles or [""] * len(rows), strict=True):
        for line in _lines_of(row, widths, grid.labels):
            text.append(line + "\n", style)
    console.print(text, end="", soft_wrap=True)


def print_legend(console: Console, legend: Legend) -> None:
    """Prints each term with its meaning beside it, which wraps."""
    term_width = max(len(printable(term)) for term, _ in legend.rows)
    widths = [term_width, max(console.width - term_width - len(_GAP), _NARROWEST_LABEL)]
    for row in legend.rows:
        for line in _lines_of(list(map(printable, row)), widths, labels=2):
            say(console, line, "dim")


def _narrowed(widths: list[int], labels: int, limit: int) -> list[int]:
    """Narrows the widest of the first `labels` columns for as long as the table is over `limit`."""
    widths = list(widths)
    while span(widths) > limit:
        widest = max(widths[:labels])
        if widest <= _NARROWEST_LABEL:
            break
        widths[widths.index(widest)] -= 1
    return widths


def _lines_of(row: list[str], widths: list[int], labels: int) -> Iterator[str]:
    """Lays out one row, which takes several lines if a name wraps."""
    wrapped_cells = [
        textwrap.wrap(cell, width) if len(cell) > width else [cell]
        for cell, width in zip(row, widths, strict=True)
    ]
    for pieces in zip_longest(*wrapped_cells, fillvalue=""):
        aligned = [
            piece.ljust(widths[i]) if i < labels else piece.rjust(widths[i])
            for i, piece in enumerate(pieces)
        ]
        yield _GAP.join(aligned).rstrip()


def column_widths(table: list[list[str]]) -> list[int]:
    """Measures the longest text in each column of some rows."""
    return [max(1, *map(len, column)) for column in zip(*table, strict=True)]


def span(widths: list[int]) -> int:
    """Gives the width of a table whose columns have these widths."""
    return sum(widths) + len(_GAP) * (len(widths) - 1)


def cost_text(cost: float) -> str:
    """Writes a cost to two places, or a small one to three digits."""
    return f"{cost:,.2f}" if cost >= 1 else f"{cost:.3g}"
