"""results.csv and results.md."""

import csv
import io
import re
from pathlib import Path
from typing import Any

from mpbench.files import write_text
from mpbench.report.rows import (
    COLUMNS,
    FIGURES,
    THROUGHPUT_NOTE,
    Row,
    figures,
    setting,
    summarise,
    telling_figures,
)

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
    lines += [_escape(setting(rows)), THROUGHPUT_NOTE, ""] if rows else []
    summaries = summarise(rows)
    names = telling_figures(summaries)
    lines += _table(
        ["model", "format", *names, "status"],
        [[row["model"], row["format"], *figures(row, names), row["status"]] for row in summaries],
    )
    details = [column for column in COLUMNS if column == "top1" or column not in names]
    lines += [
        "",
        "## Cells",
        "",
        *_table(details, [[_rounded(row[c]) for c in details] for row in rows]),
    ]
    return "\n".join(lines) + "\n"


def _table(headings: list[str], rows: list[list[Any]]) -> list[str]:
    rule = ["---:" if heading in FIGURES else "---" for heading in headings]
    body = [["" if value is None else _escape(str(value)) for value in row] for row in rows]
    return [f"| {' | '.join(line)} |" for line in (headings, rule, *body)]


def _escape(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(text.split()))


def _rounded(value: Any) -> Any:
    return round(value, 4) if isinstance(value, float) else value


def _csv_field(value: Any) -> Any:
    # A spreadsheet would run text that starts like a formula.
    formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if formula else _rounded(value)
