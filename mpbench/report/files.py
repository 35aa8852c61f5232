"""results.csv and results.md."""

import csv
import io
import re
from pathlib import Path
from typing import Any

from mpbench.files import write_text
from mpbench.report.rows import COLUMNS, FIGURES, THROUGHPUT_NOTE, Row, figures, setting

# An underscore inside a word is not markup, and model names are full of them.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


def write_results(rows: list[Row], folder: Path) -> None:
    write_text(folder / "results.csv", as_csv(rows))
    write_text(folder / "results.md", as_markdown(rows))


def as_csv(rows: list[Row]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(COLUMNS)
    writer.writerows([_csv_field(row[column]) for column in COLUMNS] for row in rows)
    return text.getvalue()


def as_markdown(rows: list[Row]) -> str:
    """The comparison first, then the columns that say how each cell ran."""
    lines = ["# Results", ""]
    if rows:
        lines += [
            _escape(setting(max(rows, key=lambda row: row["samples"] or 0))),
            THROUGHPUT_NOTE,
            "",
        ]
    lines += _table(
        ["model", "format", *FIGURES, "status"],
        [[row["model"], row["format"], *figures(row), row["status"]] for row in rows],
    )
    details = [column for column in COLUMNS if column not in (*FIGURES, "status")]
    lines += ["", "## Cells", "", *_table(details, [[row[c] for c in details] for row in rows])]
    return "\n".join(lines) + "\n"


def _table(headings: list[str], rows: list[list[Any]]) -> list[str]:
    rule = ["---:" if heading in FIGURES else "---" for heading in headings]
    body = [["" if value is None else _escape(str(value)) for value in row] for row in rows]
    return [f"| {' | '.join(line)} |" for line in (headings, rule, *body)]


def _escape(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(text.split()))


def _csv_field(value: Any) -> Any:
    if isinstance(value, float):
        return round(value, 4)
    # A spreadsheet would run text that starts like a formula.
    formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if formula else value
