"""A report as one HTML page, which loads nothing from elsewhere."""

from collections.abc import Iterator
from html import escape
from typing import TYPE_CHECKING

from mpbench.report.cheapest import CHEAPEST_TITLE
from mpbench.report.contents import Chapter, Report
from mpbench.report.files import cells_table
from mpbench.report.findings import Flags, blocks_of, heading_of, mismatch
from mpbench.report.summary import Summary
from mpbench.report.terminal import Grid, Legend, printable
from mpbench.report.tooltips import tooltip

if TYPE_CHECKING:
    from mpbench.report.drawing import Plot

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; margin: 2em auto; max-width: 90em; padding: 0 1em;
       color: #1c1c1c; background: white }
.scroll { overflow: auto; max-height: 40em; margin: 1em 0 }
table { border-collapse: collapse; font-size: .93em; font-variant-numeric: tabular-nums }
th, td { padding: .2em .5em; text-align: left; border-bottom: 1px solid #e4e4e4 }
th { position: sticky; top: 0; background: #f3f3f3; vertical-align: bottom }
th[title] button { text-decoration: underline dotted #888; text-underline-offset: .25em }
th button { all: unset; cursor: pointer } th button:focus-visible { outline: 2px solid #26c }
th[aria-sort=ascending]::after { content: " ▲" } th[aria-sort=descending]::after { content: " ▼" }
td.number { font-family: ui-monospace, monospace }
.number { text-align: right } td.number, details td { white-space: nowrap }
figure { margin: 2em 0 } p, ul, figcaption { max-width: 56em } h2 { margin-top: 1.6em }
.note { color: #555; font-size: .9em } summary { cursor: pointer } @media print {
  .scroll { max-height: none } figure { break-inside: avoid } }
svg { max-width: 100%; height: auto } figcaption { color: #555; font-size: .9em }
.warning { background: #fff3cd; border-left: 4px solid #b80; padding: .6em; font-weight: bold }
dl { display: grid; grid-template-columns: max-content auto; gap: .1em 1em } dd { margin: 0 }
pre { background: #f3f3f3; padding: .6em; white-space: pre-wrap }
"""
_SCRIPT = """
for (const heading of document.querySelectorAll("th")) heading.onclick = () => {
  const body = heading.closest("table").tBodies[0], up = heading.ariaSort !== "ascending";
  const text = row => row.cells[heading.cellIndex].textContent;
  const number = row => text(row) ? Number(text(row).replace(/^[~*?]+|,|%$| dB$/g, "")) : NaN;
  const order = (a, b) => isNaN(number(a)) - isNaN(number(b))
    || (up ? 1 : -1) * (number(a) - number(b) || text(a).localeCompare(text(b), "en", {numeric: true}));
  body.append(...[...body.rows].sort(order));
  for (const other of heading.parentNode.cells) other.ariaSort = null;
  heading.ariaSort = up ? "ascending" : "descending";
};
"""  # noqa: E501
_MOST_DETAILED_ROWS = 2000


def as_html(report: Report) -> str:
    """Returns the page: an opening for each section, then their details, and then each finding."""
    parts = []
    if len(report.chapters) > 1:
        parts.append(
            _element("p", "These runs used different data or samples, so they are not compared.")
        )
    for chapter in report.chapters:
        parts += _opening(chapter)
    for chapter in report.chapters:
        if len(report.chapters) > 1:
            parts.append(_element("h2", f"In detail: {chapter.title}"))
        parts += _details(chapter)
    body = "\n".join([*parts, *_findings(report)])
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"><title>mpbench report</title>'
        f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style></head>\n'
        "<body><h1>mpbench report</h1>\n"
        f"{body}\n<script>{_SCRIPT}</script></body></html>\n"
    )


def _opening(chapter: Chapter) -> Iterator[str]:
    yield _element("h2", chapter.title)
    yield _element("p", chapter.opening)
    yield _element("h3", CHEAPEST_TITLE)
    yield _table(chapter.cheapest, chapter.summary)
    yield _element("p", chapter.cheapest_caption, attributes=' class="note"')


def _details(chapter: Chapter) -> Iterator[str]:
    yield from map(_figure, chapter.plots[:1])  # the heat map
    yield _element("h3", "Every format")
    yield _table(chapter.results, chapter.summary)
    notes = "".join(_element("li", sentence) for sentence in chapter.captions)
    yield f'<ul class="note">{notes}</ul>'
    yield from map(_figure, chapter.plots[1:])
    yield _element("h3", "Methods")
    yield _element("p", chapter.methods)
    if len(chapter.section.rows) <= _MOST_DETAILED_ROWS:
        cells = _table(cells_table(chapter.section), chapter.summary)
        yield f"<details><summary>Every cell</summary>{cells}</details>"


def _findings(report: Report) -> Iterator[str]:
    for finding, plot in zip(report.findings, report.finding_plots, strict=True):
        yield _element("h2", heading_of(finding))
        if warning := mismatch(finding, report.sections):
            yield _element("p", warning, attributes=' class="warning"')
        yield _figure(plot)
        for block in blocks_of(finding):
            if isinstance(block, Legend):
                yield _legend(block)
            elif isinstance(block, Grid):
                yield _table(block)
            elif isinstance(block, Flags):
                yield _element("pre", block.text)
            else:
                yield _element("p", block)


def _element(tag: str, text: str, attributes: str = "") -> str:
    return f"<{tag}{attributes}>{escape(printable(text))}</{tag}>"


def _figure(plot: "Plot") -> str:
    return f"<figure>{plot.svg}{_element('figcaption', plot.caption)}</figure>"


def _legend(legend: Legend) -> str:
    entries = "".join(_element("dt", term) + _element("dd", text) for term, text in legend.rows)
    return f'<dl class="note">{entries}</dl>'


def _table(grid: Grid, summary: Summary | None = None) -> str:
    def attributes(column: int) -> str:
        return "" if column < grid.labels else ' class="number"'

    def title(heading: str) -> str:
        text = tooltip(heading, summary)
        return f' title="{escape(printable(text))}"' if text else ""

    head = "".join(
        f"<th{attributes(column)}{title(heading)}>{_element('button', heading)}</th>"
        for column, heading in enumerate(grid.headings)
    )
    rows = []
    for row in grid.rows:
        cells = "".join(_element("td", text, attributes(column)) for column, text in enumerate(row))
        rows.append(f"<tr>{cells}</tr>")
    body = "\n".join(rows)
    table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    return f'<div class="scroll">{table}</div>'
