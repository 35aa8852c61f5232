"""Tables and messages for the terminal. Users' text is never read as markup."""

import re
import textwrap
from dataclasses import dataclass

from rich.console import Console
from rich.text import Text

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_NARROWEST_LABEL = 14


@dataclass(frozen=True)
class Grid:
    """A table of plain text. Its first `labels` columns are names, and the others numbers."""

    headings: list[str]
    rows: list[list[str]]
    labels: int


def printable(text: object) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def plain(text: object, style: str = "") -> Text:
    return Text(printable(text), style)


def say(console: Console, text: object, style: str = "") -> None:
    """Prints one line, however long."""
    console.print(plain(text, style), soft_wrap=True)


def print_grid(console: Console, grid: Grid, styles: list[str] | None = None) -> None:
    """Folds names that do not fit, and never numbers. A long table of rich's takes seconds."""
    table = [list(map(printable, row)) for row in (grid.headings, *grid.rows)]
    widths = column_widths(table)
    while span(widths) > console.width and max(widths[: grid.labels]) > _NARROWEST_LABEL:
        widths[widths.index(max(widths[: grid.labels]))] -= 1
    text = Text()
    for i, (row, style) in enumerate(
        zip(table, ["bold", *(styles or [""] * len(grid.rows))], strict=True)
    ):
        folded = [
            textwrap.wrap(cell, w) if len(cell) > w else [cell]
            for cell, w in zip(row, widths, strict=True)
        ]
        for level in range(max(map(len, folded))):
            cells = ("".join(parts[level : level + 1]) for parts in folded)
            aligned = (
                c.ljust(w) if j < grid.labels else c.rjust(w)
                for j, (c, w) in enumerate(zip(cells, widths, strict=True))
            )
            text.append("  ".join(aligned).rstrip() + "\n", style)
        if not i:
            text.append("-" * span(widths) + "\n", "dim")
    console.print(text, end="", soft_wrap=True)


def column_widths(table: list[list[str]]) -> list[int]:
    return [max(1, *map(len, column)) for column in zip(*table, strict=True)]


def span(widths: list[int]) -> int:
    return sum(widths) + 2 * (len(widths) - 1)
