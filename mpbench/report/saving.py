"""Saves a report's files: report.*, and the figures and LaTeX tables for a paper."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from mpbench.errors import InputError
from mpbench.files import replacing
from mpbench.report import files, latex, page
from mpbench.report.contents import Report
from mpbench.report.outputs import check_table_path

FIGURES = "figures"
TABLES = "tables"
_IMAGE_KINDS = ("pdf", "svg", "png")
_TEXTS: dict[str, Callable[[Report], str]] = {
    "csv": lambda report: files.as_csv(report.sections),
    "json": lambda report: files.as_json(report.sections),
    "md": files.as_markdown,
    "tex": latex.as_latex,
    "html": page.as_html,
}

Files = dict[Path, Callable[[], bytes]]  # what makes each file's contents


def planned_files(report: Report, kinds: list[str], folder: Path) -> Files:
    """Lists the files of these kinds, without drawing anything yet.

    Raises:
        InputError: One of them would replace a file that no report wrote.
    """
    planned: Files = {}
    for kind in kinds:
        if kind in _IMAGE_KINDS:
            for plot in report.plots:
                planned[folder / FIGURES / f"{plot.name}.{kind}"] = partial(plot.image, kind)
        else:
            planned[folder / f"report.{kind}"] = partial(_rendered, report, kind)
    if "tex" in kinds:
        for name, text in latex.fragments(report).items():
            planned[folder / TABLES / f"{name}.tex"] = text.encode
    for path in planned:
        if path.parent.exists() and not path.parent.is_dir():
            raise InputError(f"{path.parent} is not a folder; move it, or give another --out")
        check_table_path(path)
    return planned


def save(planned: Files) -> None:
    """Makes and writes each file."""
    for path, contents in planned.items():
        with replacing(path) as temporary:
            temporary.write_bytes(contents())


def describe_saved(planned: Files, folder: Path) -> list[str]:
    """Gives a line for the report's own files, one for its figures and one for its tables."""
    lines = []
    if suffixes := [path.suffix for path in planned if path.parent == folder]:
        lines.append(f"Saved {folder / 'report'}{', '.join(suffixes)}")
    for name, what in ((FIGURES, "figure(s)"), (TABLES, "LaTeX fragment(s)")):
        if stems := {path.stem for path in planned if path.parent == folder / name}:
            lines.append(f"Saved {len(stems)} {what} in {folder / name}")
    return lines


def _rendered(report: Report, kind: str) -> bytes:
    return _TEXTS[kind](report).encode(errors="backslashreplace")
