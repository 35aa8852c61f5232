"""Results as CSV, JSON, Markdown and LaTeX. Users' text is escaped, so it is never markup."""

import csv
import io
import json
import re
import unicodedata
from dataclasses import dataclass
from functools import lru_cache

from mpbench.analysis.findings import Finding
from mpbench.files import Json
from mpbench.report.captions import captions
from mpbench.report.findings import Flags, blocks_of, heading_of, mismatch
from mpbench.report.sections import Section, columns_of
from mpbench.report.summary import Summary
from mpbench.report.terminal import Grid, printable

REPORT_VERSION = 1

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")  # a spreadsheet would run such text
# An underscore inside a word is not markup, and model names are full of them.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
_LATEX = {
    **{mark: f"\\{mark}" for mark in "#$%&_{}"},
    **{mark: f"{{{mark}}}" for mark in "[]*-`'"},  # which a row's end, or a ligature, would take
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"$\sim$",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r'\texttt{"}',
    "±": r"$\pm$",
}
_LATEX_ACCENTS = {
    "\N{COMBINING GRAVE ACCENT}": "`",
    "\N{COMBINING ACUTE ACCENT}": "'",
    "\N{COMBINING CIRCUMFLEX ACCENT}": "^",
    "\N{COMBINING TILDE}": "~",
    "\N{COMBINING DIAERESIS}": '"',
    "\N{COMBINING CEDILLA}": "c",
}


@dataclass(frozen=True)
class Table:
    """A section's comparison, as every kind of file shows it."""

    title: str  # empty if it is the only one
    grid: Grid
    captions: list[str]


def comparison_tables(sections: list[Section], pivot: str | None) -> list[Table]:
    """Lays out each section's comparison.

    `pivot` names one figure, to be shown alone with a row for each format and a column for each
    model.
    """
    tables = []
    for section in sections:
        summary = Summary(section.task, section.rows)
        title = ", ".join(section.runs) if len(sections) > 1 else ""
        tables.append(Table(title, summary.table(pivot), captions(section, summary)))
    return tables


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


def as_markdown(sections: list[Section], pivot: str | None = None) -> str:
    """Returns Markdown with each section's comparison, and then a table of all its cells."""
    lines = ["# Results", ""]
    for section, table in zip(sections, comparison_tables(sections, pivot), strict=True):
        if table.title:
            lines += [f"## {_markdown(table.title)}", ""]
        lines += [*_markdown_table(table.grid), "", *map(_markdown, table.captions), ""]
        lines += ["### Cells", "", *_markdown_table(cells_table(section)), ""]
    return "\n".join(lines)


def findings_as_markdown(findings: list[Finding], sections: list[Section]) -> str:
    """Returns Markdown with each finding's tables and sentences, to follow `as_markdown`'s."""
    rows = [row for section in sections for row in section.rows]
    lines = []
    for finding in findings:
        lines += ["", f"## {_markdown(heading_of(finding))}"]
        if warning := mismatch(finding, rows):
            lines += ["", _markdown(warning)]
        for block in blocks_of(finding):
            if isinstance(block, Grid):
                lines += ["", *_markdown_table(block)]
            else:
                lines += ["", _markdown(block.text if isinstance(block, Flags) else block)]
    return "".join(f"{line}\n" for line in lines)


def as_latex(sections: list[Section], pivot: str | None = None) -> str:
    """Returns the comparisons as a whole document, which needs only LaTeX's own packages."""
    lines = [
        r"\documentclass{article}",
        r"\usepackage[landscape,margin=1cm]{geometry}",
        r"\usepackage{longtable}",
        r"\begin{document}",
        r"\small",
    ]
    for table in comparison_tables(sections, pivot):
        if table.title:
            lines.append(rf"\section*{{{_latex(table.title)}}}")
        lines += _latex_table(table.grid)
        lines += [_latex(caption) for caption in table.captions]
        lines.append("")
    lines.append(r"\end{document}")
    return "\n".join(lines) + "\n"


def _latex_table(grid: Grid) -> list[str]:
    alignments = "l" * grid.labels + "r" * (len(grid.headings) - grid.labels)
    lines = [rf"\begin{{longtable}}{{{alignments}}}", _latex_row(grid.headings), r"\hline\endhead"]
    lines += [_latex_row(row) for row in grid.rows]
    lines.append(r"\end{longtable}")
    return lines


def _latex_row(cells: list[str]) -> str:
    return " & ".join(map(_latex, cells)) + r" \\"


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


def _latex(text: str) -> str:
    """Escapes text for LaTeX."""
    return "".join(map(_latex_letter, unicodedata.normalize("NFC", printable(text))))


def _latex_letter(letter: str) -> str:
    """Spells one character. One that LaTeX's usual fonts lack becomes its code point."""
    if letter in _LATEX:
        return _LATEX[letter]
    if letter.isascii():
        return letter
    decomposed = unicodedata.normalize("NFD", letter)
    base, accent = decomposed[0], decomposed[1:]
    if base.isascii() and base.isalpha() and accent in _LATEX_ACCENTS:
        return f"\\{_LATEX_ACCENTS[accent]}{{{base}}}"
    return f"U+{ord(letter):04X}"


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
