"""Picks rows out of results, and hands them to pandas."""

import os
import re
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

from mpbench.errors import InputError, nearest
from mpbench.report.rows import Row
from mpbench.report.sections import Section, columns_of, read_sections
from mpbench.suite.store import Store

if TYPE_CHECKING:
    import pandas

_NUMBER = re.compile(r"[-+]?[0-9]+\.?[0-9]*")


def select(sections: list[Section], conditions: list[str]) -> list[Section]:
    """Keeps the rows that meet every condition, each of which is COLUMN=PATTERN,PATTERN.

    Raises:
        InputError: A condition is malformed, names no column, or leaves no row.
    """
    columns = columns_of(sections)
    for condition in conditions:
        sections = _filtered(sections, condition, columns)
    return [section for section in sections if section.rows]


def _filtered(sections: list[Section], condition: str, columns: list[str]) -> list[Section]:
    column, equals, text = (part.strip() for part in condition.partition("="))
    if not equals:
        raise InputError(f"a filter is COLUMN=PATTERN, as in 'format=e5*', not {condition!r}")
    if column not in columns:
        raise InputError(f"there is no column {column!r}{nearest(column, columns)}")

    def value_in(row: Row) -> str:
        return str(row.values.get(column))

    values = {value_in(row) for section in sections for row in section.rows}
    patterns = _patterns_in(text.lower())
    matching = {value for value in values if _matches(value.lower(), patterns)}
    if not matching:
        raise InputError(f"no row has {condition!r}{nearest(text, sorted(values))}")
    filtered = []
    for section in sections:
        rows = [row for row in section.rows if value_in(row) in matching]
        filtered.append(replace(section, rows=rows))
    return filtered


def _patterns_in(text: str) -> list[str]:
    """Lists the patterns in a filter's text: "a,1" gives "a,1", "a", "1" and "1.0".

    The whole text is one, since a value may hold commas. A number may be stored as a float.
    """
    patterns = [text] + [part.strip() for part in text.split(",")]
    floats = [str(float(pattern)) for pattern in patterns if _NUMBER.fullmatch(pattern)]
    return patterns + floats


def _matches(value: str, patterns: list[str]) -> bool:
    # A value with brackets does not match itself as a wildcard.
    return value in patterns or any(fnmatchcase(value, pattern) for pattern in patterns)


def load_results(*folders: str | os.PathLike[str]) -> "pandas.DataFrame":
    """Reads the results of earlier runs into a table.

    Args:
        *folders: The runs' output folders.

    Returns:
        A row for each cell, with the columns of results.csv and `epochs`. Rows can be compared
        where their `sample_id` is the same.

    Raises:
        InputError: A folder is not the output of a run, or is damaged.

    Example:
        >>> frame = mpbench.load_results("mpbench-runs/default")
        >>> frame.pivot(index="format", columns="model", values="top1")
    """
    return frame_of(read_sections([Store(Path(folder).expanduser()) for folder in folders]))


def frame_of(sections: list[Section]) -> "pandas.DataFrame":
    """Gives a row for each cell. If any was trained, `weights_file` names its file in weights/."""
    import pandas

    columns = [*columns_of(sections), "epochs"]
    if any(row.measurements.weights_file for section in sections for row in section.rows):
        columns.append("weights_file")
    rows = [row.in_columns(columns) for section in sections for row in section.rows]
    return pandas.DataFrame(rows, columns=columns)
