"""`mpbench report`, and the table that ends a run."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from mpbench.errors import InputError, nearest
from mpbench.report.terminal import say

if TYPE_CHECKING:
    from mpbench.analysis.findings import Finding
    from mpbench.report.sections import Section

_KINDS = ("csv", "json", "md", "tex", "html", "pdf", "svg", "png")
_ALL_KINDS = ",".join(_KINDS)


def report(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Output folders of runs.")
    ],
    all_suites: Annotated[
        bool, typer.Option("--all", help="Show every run in each folder, and not just the last.")
    ] = False,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN=A,B", help="Keep the rows that match, as in 'format=e5*'."),
    ] = None,
    pivot: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="One figure, by format and model.")
    ] = None,
    write: Annotated[
        str,
        typer.Option(
            metavar="A,B", help="The kinds of file to write; pdf, svg and png are figures."
        ),
    ] = _ALL_KINDS,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where they go.  [default: DIR, or mpbench-report]"),
    ] = None,
) -> None:
    """Merge, filter and pivot earlier runs, in the terminal and as report.* files."""
    from mpbench.analysis.findings import read_findings
    from mpbench.report.contents import Report
    from mpbench.report.outputs import write_results
    from mpbench.report.saving import describe_saved, planned_files, save
    from mpbench.report.screen import print_findings, print_sections
    from mpbench.report.sections import read_sections
    from mpbench.report.selection import select
    from mpbench.suite.store import Store

    kinds = _kinds_in(write)
    destination = out or (folders[0] if len(folders) == 1 else Path("mpbench-report"))
    findings: list[Finding] = []
    stores = []
    for folder in dict.fromkeys(folders):
        folder_findings = read_findings(folder)
        findings += folder_findings
        has_only_findings = bool(folder_findings) and not (folder / "cells").exists()
        if not has_only_findings:
            stores.append(Store(folder))
    sections = read_sections(stores, all_suites=all_suites)
    _check_pivot(pivot, sections)
    selected = select(sections, where or [])
    planned = planned_files(Report(selected, findings, pivot), kinds, destination)
    console = Console()
    print_sections(console, selected, pivot)
    if not (pivot or where):  # which ask for some of the results alone
        print_findings(console, findings, selected)
    if not kinds:
        return
    # A run that was stopped has not brought its own results.csv up to date.
    if len(folders) == 1 and out is None and sections and not all_suites:
        write_results(sections, stores[0], sections[0].suites[0])
    save(planned)
    for line in describe_saved(planned, destination):
        say(console, line, "dim")


def _kinds_in(text: str) -> list[str]:
    """Reads the file suffixes that --write names: "CSV, md" gives two, and "none" gives none."""
    kinds = [kind for kind in text.lower().replace(" ", "").split(",") if kind not in ("", "none")]
    for kind in kinds:
        if kind not in _KINDS:
            raise InputError(f"there is no kind of file {kind!r}{nearest(kind, _KINDS)}")
    return kinds


def _check_pivot(pivot: str | None, sections: "list[Section]") -> None:
    from mpbench.report.summary import Summary

    if pivot is None or not sections:
        return
    figures = {figure.name for section in sections for figure in Summary(section.task, []).figures}
    if pivot not in figures:
        raise InputError(f"there is no figure {pivot!r} to pivot{nearest(pivot, sorted(figures))}")
