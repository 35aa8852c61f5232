"""Progress, results and findings as HTML for a notebook, which brings its own theme."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from html import escape
from typing import Any, Self

from mpbench.analysis.findings import Finding
from mpbench.report.captions import captions
from mpbench.report.findings import Flags, blocks_of
from mpbench.report.progress import describe_ended
from mpbench.report.screen import remarks_on
from mpbench.report.sections import Section
from mpbench.report.summary import Summary, lines_by_model
from mpbench.report.terminal import Grid, printable
from mpbench.suite.records import Cell, Record
from mpbench.training.loop import Advance

_SECONDS_BETWEEN_DRAWINGS = 0.5
_MOST_ENDED_SHOWN = 5
_FAINT = "opacity: 0.7; font-size: 0.9em"
_ALARMING = "color: #d9480f"


def sections_as_html(sections: list[Section]) -> str:
    """Gives each section's table, with its errors and its captions."""
    parts = []
    for section in sections:
        summary = Summary(section.task, section.rows)
        parts.append(_table(summary.table()))
        for model, lines in lines_by_model(summary.lines).items():
            remarks = remarks_on(lines)
            parts += [_paragraph(f"{model} in {remark}", _ALARMING) for remark in remarks]
        parts.append(_paragraph(" ".join(captions(section, summary)), _FAINT))
    return _block(parts)


def finding_as_html(finding: Finding, most_layers: int) -> str:
    """Gives a finding's title, tables and sentences."""
    parts = [_paragraph(finding.title, "font-weight: bold")]
    for block in blocks_of(finding, most_layers):
        if isinstance(block, Grid):
            parts.append(_table(block))
        elif isinstance(block, Flags):
            parts.append(_paragraph(block.text, "font-family: monospace; padding-left: 1em"))
        else:
            parts.append(_paragraph(block))
    return _block(parts)


@dataclass(eq=False)
class _Bar:
    what: str
    total: int  # 0 if it is not known
    done: int = 0

    def as_html(self) -> str:
        share = f' value="{self.done}" max="{self.total}"' if self.total else ""
        count = f"{self.done:,} of {self.total:,}" if self.total else f"{self.done:,}"
        return f"<div><progress{share}></progress> {_text(self.what)}: {count}</div>"


class NotebookDisplay:
    """Shows a call's progress in one output, which it redraws and at last replaces."""

    def __init__(self) -> None:
        self.computed = 0  # cells, including those that failed
        self.reused = 0
        self._bars: list[_Bar] = []
        self._cells = _Bar("cells", 0)
        self._with_seeds = False
        self._said: list[str] = []
        self._ended: list[str] = []
        self._output: Any = None
        self._depth = 0  # of `with` blocks
        self._drawn_at = time.monotonic()  # so that brief work shows nothing

    def __enter__(self) -> Self:
        self._depth += 1
        return self

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if not self._depth and (self._output is not None or self._said):
            self.show("")

    def expect_cells(self, cells: int, with_seeds: bool) -> None:
        """Starts to count a suite's cells."""
        self._cells.total = cells
        self._with_seeds = with_seeds

    def say(self, text: str) -> None:
        """Shows one line, which stays."""
        self._said.append(text)
        self._draw_if_due()

    @contextmanager
    def working(self, what: str, total: int) -> Iterator[Advance]:
        """Shows a bar while the block runs."""
        bar = _Bar(what, total)

        def advance(count: int) -> None:
            bar.done += count
            self._draw_if_due()

        self._bars.append(bar)
        try:
            self._draw_if_due()
            yield advance
        finally:
            self._bars.remove(bar)

    def cell_ended(self, cell: Cell, record: Record, reused: bool) -> None:
        """Counts a cell, and shows the last few that were computed."""
        self._cells.done += 1
        if reused:
            self.reused += 1
        else:
            self.computed += 1
            self._ended.append(describe_ended(cell, record, self._with_seeds))
        self._draw_if_due()

    def show(self, html: str, text: str = "", footer: str = "") -> None:
        """Puts a result in place of the bars. `text` is for viewers that show no HTML."""
        from IPython.display import display

        said = _block([_paragraph(line, _FAINT) for line in self._said])
        ending = _block([_paragraph(footer, _FAINT)] if footer else [])
        lines = filter(None, [*self._said, text, footer])
        bundle = {"text/html": said + html + ending, "text/plain": "\n".join(lines)}
        if self._output is None:
            self._output = display(bundle, raw=True, display_id=True)
        else:
            self._output.update(bundle, raw=True)
        self._drawn_at = time.monotonic()

    def _draw_if_due(self) -> None:
        if time.monotonic() - self._drawn_at < _SECONDS_BETWEEN_DRAWINGS:
            return
        ended = [f"<div>{_text(line)}</div>" for line in self._ended[-_MOST_ENDED_SHOWN:]]
        bars = [self._cells, *self._bars] if self._cells.total else self._bars
        self.show(_block([*ended, *(bar.as_html() for bar in bars)]))


def _text(text: str) -> str:
    return escape(printable(text))


def _block(parts: list[str]) -> str:
    # The classes keep a name with dollar signs from being read as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>' if parts else ""


def _paragraph(text: str, style: str = "") -> str:
    return f'<p style="margin: 0.5em 0; max-width: 60em; {style}">{_text(text)}</p>'


def _table(grid: Grid) -> str:
    def row(tag: str, texts: list[str]) -> str:
        cells = []
        for column, text in enumerate(texts):
            side = "left" if column < grid.labels else "right"
            cells.append(
                f'<{tag} style="text-align: {side}; padding: 0.3em 0.6em">{_text(text)}</{tag}>'
            )
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(row("td", texts) for texts in grid.rows)
    return (
        '<table style="margin: 0.5em 0; font-variant-numeric: tabular-nums">'
        f"<thead>{row('th', grid.headings)}</thead><tbody>{body}</tbody></table>"
    )
