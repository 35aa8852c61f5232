"""Results as CSV, JSON and Markdown. Users' text is escaped, so it is never markup."""

import csv
import io
import json
import re
from functools import lru_cache

from mpbench.analysis.findings import Finding
from mpbench.files import Json
from mpbench.report.cheapest import CHEAPEST_TITLE
from mpbench.report.contents import Report
from mpbench.report.findings import Flags, blocks_of, heading_of, mismatch
from mpbench.report.sections import Section, columns_of
from mpbench.report.terminal import Grid, printable

REPORT_VERSION = 1

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")  # a spreadsheet would run such text
# An underscore inside a word is not markup, and model names are full of them.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


def cells_table(section: Section) -> Grid:
    """Lays out a row for each cell of a section, with the columns that any of them fills."""
    columns = [
        column
        for column in columns_of([section])
        if any(row.values.get(column) not in (None, "") for row in section.rows)
    ]
    rows = [[_text(row.values.get(column)) for column in columns] for row in section.rows]
    return Grid(columns, rows, labels=len(columns))


def as_csv(sections: list[Section]) -> str:
    """Returns CSV with a row for each cell."""
    columns = columns_of(sections)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    for section in sections:
        for row in section.rows:
            writer.writerow([_csv_field(row.values.get(column)) for column in columns])
    return text.getvalue()


def as_json(sections: list[Section]) -> str:
    """Returns JSON with each section's rows, which include the figures of each epoch."""
    columns = [*columns_of(sections), "epochs", "own_backward"]
    documents = [
        {
            "runs": section.runs,
            "rows": [row.in_columns(columns) for row in section.rows],
            "missing": section.missing,
            "outdated": section.outdated,
        }
        for section in sections
    ]
    return json.dumps({"version": REPORT_VERSION, "sections": documents}) + "\n"


def as_markdown(report: Report) -> str:
    """Returns Markdown with each section's chapter and a table of its cells, then the findings."""
    lines = ["# Results", ""]
    for chapter in report.chapters:
        lines += [f"## {_markdown(chapter.title)}", "", _markdown(chapter.opening), ""]
        lines += [f"### {CHEAPEST_TITLE}", "", *_markdown_table(chapter.cheapest), ""]
        lines += [_markdown(chapter.cheapest_caption), ""]
        lines += ["### Every format", "", *_markdown_table(chapter.results), ""]
        lines += [*map(_markdown, chapter.captions), ""]
        lines += ["### Methods", "", _markdown(chapter.methods), ""]
        lines += ["### Cells", "", *_markdown_table(cells_table(chapter.section)), ""]
    return "\n".join(lines) + _findings_as_markdown(report.findings, report.sections)


def _findings_as_markdown(findings: list[Finding], sections: list[Section]) -> str:
    """Returns Markdown with each finding's tables and sentences."""
    lines = []
    for finding in findings:
        lines += ["", f"## {_markdown(heading_of(finding))}"]
        if warning := mismatch(finding, sections):
            lines += ["", _markdown(warning)]
        for block in blocks_of(finding):
            if isinstance(block, Grid):
                lines += ["", *_markdown_table(block)]
            else:
                lines += ["", _markdown(block.text if isinstance(block, Flags) else block)]
    return "".join(f"{line}\n" for line in lines)


def _markdown_table(grid: Grid) -> list[str]:
    alignments = ["---" if i < grid.labels else "---:" for i in range(len(grid.headings))]
    lines = [_markdown_row(grid.headings), f"| {' | '.join(alignments)} |"]
    return lines + [_markdown_row(row) for row in grid.rows]


def _markdown_row(cells: list[str]) -> str:
    return f"| {' | '.join(map(_markdown, cells))} |"


@lru_cache(4096)  # most of a column repeats
def _markdown(text: str) -> str:
    """Escapes text for Markdown, on one line."""
    if text.replace(".", "").isalnum():  # as figures are
        return text
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", printable(" ".join(text.split())))


def _text(value: Json) -> str:
    return "" if value is None else str(_rounded(value))


def _rounded(value: Json) -> Json:
    """Rounds a float to four places, or a small one to four digits, which a p-value needs."""
    if not isinstance(value, float):
        return value
    return round(value, 4) if abs(value) >= 0.1 else float(f"{value:.4g}")


def _csv_field(value: Json) -> Json:
    if not isinstance(value, str):
        return _rounded(value)
    return f"'{value}" if value.startswith(_FORMULA_STARTS) else value
