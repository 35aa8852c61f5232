"""Tables and messages for the terminal. Users' text is never read as markup."""

import re
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import zip_longest

from rich.console import Console
from rich.text import Text

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_NAME_JOINT = re.compile(r"(?<=[:/._+,@])")  # where a name that is too long is best broken
_NARROWEST_LABEL = 12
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


def say_wrapped(console: Console, text: object, style: str = "", label: str = "") -> None:
    """Prints a paragraph, beside any label. It breaks only at spaces, so paths stay whole."""
    label = printable(label)
    lines = _wrapped_at_spaces(printable(text), max(console.width - len(label), _NARROWEST_LABEL))
    for number, line in enumerate(lines):
        say(console, (" " * len(label) if number else label) + line, style)


def say_message(console: Console, text: object, style: str = "") -> None:
    """Prints a message. It wraps on a terminal, and in a log is one line that a search can find."""
    if console.is_terminal:
        say_wrapped(console, text, style)
    else:
        say(console, text, style)


def print_grid(console: Console, grid: Grid, styles: list[str] | None = None) -> None:
    """Prints a table, with a style for each row. Names that do not fit wrap; numbers never do."""
    widths = _narrowed(column_widths([grid.headings, *grid.rows]), grid.labels, console.width)
    _print_at_widths(console, grid, widths, styles)


def print_pivot(console: Console, grid: Grid) -> None:
    """Prints a table whose headings are names, which wrap if it is too wide.

    If it is still too wide, it goes on in further tables, each with the first column.
    """
    widths = column_widths([grid.headings, *grid.rows])
    if span(widths) > console.width:
        longest_parts = [max(_NAME_JOINT.split(heading), key=len) for heading in grid.headings]
        widths[1:] = column_widths([longest_parts, *grid.rows])[1:]
    start = 1
    while start < len(widths):
        end = start + 1
        while end < len(widths) and span(widths[:1] + widths[start : end + 1]) <= console.width:
            end += 1
        headings, *rows = (row[:1] + row[start:end] for row in [grid.headings, *grid.rows])
        console.print()
        _print_at_widths(console, Grid(headings, rows, labels=1), widths[:1] + widths[start:end])
        start = end


def _print_at_widths(
    console: Console, grid: Grid, widths: list[int], styles: list[str] | None = None
) -> None:
    """Lays a table out here, because rich takes seconds over a long one."""
    text = Text()
    for line in _lines_of(grid.headings, widths, grid.labels):
        text.append(line + "\n", "bold")
    text.append("-" * span(widths) + "\n", "dim")
    for row, style in zip(grid.rows, styles or [""] * len(grid.rows), strict=True):
        for line in _lines_of(row, widths, grid.labels):
            text.append(line + "\n", style)
    console.print(text, end="", soft_wrap=True)


def print_legend(console: Console, legend: Legend) -> None:
    """Prints each term with its meaning beside it, which wraps."""
    term_width = max(len(printable(term)) for term, _ in legend.rows)
    for term, meaning in legend.rows:
        say_wrapped(console, meaning, "dim", label=printable(term).ljust(term_width) + _GAP)


def wrapped_cell(text: str, width: int) -> list[str]:
    """Breaks text at spaces, and a name that is still too long after its punctuation."""
    if len(text) <= width:
        return [text]
    lines = []
    for phrase in _wrapped_at_spaces(text, width):
        lines.append("")
        for part in _NAME_JOINT.split(phrase):
            if lines[-1] and len(lines[-1] + part) > width:
                lines.append("")
            lines[-1] += part
    return [piece for line in lines for piece in textwrap.wrap(line, width)]


def _wrapped_at_spaces(text: str, width: int) -> list[str]:
    return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False) or [""]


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
        wrapped_cell(printable(cell), width) for cell, width in zip(row, widths, strict=True)
    ]
    for pieces in zip_longest(*wrapped_cells, fillvalue=""):
        aligned = [
            piece.ljust(widths[i]) if i < labels else piece.rjust(widths[i])
            for i, piece in enumerate(pieces)
        ]
        yield _GAP.join(aligned).rstrip()


def column_widths(table: list[list[str]]) -> list[int]:
    """Measures the longest text in each column of some rows."""
    return [
        max(1, *(len(printable(text)) for text in column)) for column in zip(*table, strict=True)
    ]


def span(widths: list[int]) -> int:
    """Gives the width of a table whose columns have these widths."""
    return sum(widths) + len(_GAP) * (len(widths) - 1)


def cost_text(cost: float) -> str:
    """Writes a cost to two places, or a small one to three digits."""
    return f"{cost:,.2f}" if cost >= 1 else f"{cost:.3g}"
