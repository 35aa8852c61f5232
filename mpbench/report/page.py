"""A report as one HTML page, which loads nothing from elsewhere."""

from collections.abc import Iterator
from html import escape

from mpbench.analysis.findings import Finding
from mpbench.report.drawing import Plot
from mpbench.report.files import cells_table, comparison_tables
from mpbench.report.finding_plots import plot_of_finding
from mpbench.report.findings import Flags, blocks_of, heading_of, mismatch
from mpbench.report.result_plots import plots_of_results
from mpbench.report.sections import Section
from mpbench.report.summary import Summary
from mpbench.report.terminal import Grid, printable

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; margin: 2em auto; max-width: 72em; padding: 0 1em;
       color: #1c1c1c; background: white }
.scroll { overflow: auto; max-height: 40em; margin: 1em 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2em .7em; text-align: left; border-bottom: 1px solid #e4e4e4 }
th { position: sticky; top: 0; background: #f3f3f3; white-space: nowrap }
th button { all: unset; cursor: pointer } th button:focus-visible { outline: 2px solid #26c }
th[aria-sort=ascending]::after { content: " ▲" } th[aria-sort=descending]::after { content: " ▼" }
td.number { font-family: ui-monospace, monospace }
.number { text-align: right; white-space: nowrap } details td { white-space: nowrap }
figure { display: inline-block; margin: 1em 1.5em 1em 0; max-width: 100%; vertical-align: top }
svg { max-width: 100%; height: auto } figcaption { color: #555; font-size: .9em }
.warning { background: #fff3cd; border-left: 4px solid #b80; padding: .6em; font-weight: bold }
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


def as_html(sections: list[Section], pivot: str | None, findings: list[Finding]) -> str:
    """Returns the page: each section's tables and plots, and then each finding."""
    body = "\n".join([*_results(sections, pivot), *_findings(findings, sections)])
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"><title>mpbench report</title>'
        f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style></head>\n'
        "<body><h1>mpbench report</h1>\n"
        f"{body}\n<script>{_SCRIPT}</script></body></html>\n"
    )


def _results(sections: list[Section], pivot: str | None) -> Iterator[str]:
    if len(sections) > 1:
        yield _element("p", "These runs used different data or samples, so they are not compared.")
    for section, table in zip(sections, comparison_tables(sections, pivot), strict=True):
        yield _element("h2", table.title or "Results")
        yield _table(table.grid)
        yield _element("p", " ".join(table.captions))
        for plot in plots_of_results(section.rows, Summary(section.task, section.rows)):
            yield _figure(plot)
        if len(section.rows) <= _MOST_DETAILED_ROWS:
            yield f"<details><summary>Every cell</summary>{_table(cells_table(section))}</details>"


def _findings(findings: list[Finding], sections: list[Section]) -> Iterator[str]:
    rows = [row for section in sections for row in section.rows]
    for finding in findings:
        yield _element("h2", heading_of(finding))
        if warning := mismatch(finding, rows):
            yield _element("p", warning, attributes=' class="warning"')
        yield _figure(plot_of_finding(finding))
        for block in blocks_of(finding):
            if isinstance(block, Grid):
                yield _table(block)
            elif isinstance(block, Flags):
                yield _element("pre", block.text)
            else:
                yield _element("p", block)


def _element(tag: str, text: str, attributes: str = "") -> str:
    return f"<{tag}{attributes}>{escape(printable(text))}</{tag}>"


def _figure(plot: Plot) -> str:
    return f"<figure>{plot.svg}{_element('figcaption', plot.caption)}</figure>"


def _table(grid: Grid) -> str:
    def attributes(column: int) -> str:
        return "" if column < grid.labels else ' class="number"'

    head = "".join(
        f"<th{attributes(column)}>{_element('button', heading)}</th>"
        for column, heading in enumerate(grid.headings)
    )
    rows = []
    for row in grid.rows:
        cells = "".join(_element("td", text, attributes(column)) for column, text in enumerate(row))
        rows.append(f"<tr>{cells}</tr>")
    body = "\n".join(rows)
    table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    return f'<div class="scroll">{table}</div>'
