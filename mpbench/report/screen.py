"""Results and findings in the terminal."""

from itertools import groupby
from textwrap import shorten

from rich.console import Console

from mpbench.analysis.findings import Finding
from mpbench.report.captions import energy_notes, marks_in, run_notes
from mpbench.report.definitions import definitions_of
from mpbench.report.findings import Flags, blocks_of, heading_of, mismatch
from mpbench.report.method_captions import next_steps
from mpbench.report.rows import InputColumns
from mpbench.report.sections import Section
from mpbench.report.summary import ENERGY, Line, Summary, lines_by_model
from mpbench.report.terminal import (
    Grid,
    Legend,
    column_widths,
    print_grid,
    print_legend,
    print_pivot,
    say,
    say_message,
    say_wrapped,
    span,
)
from mpbench.tasks.base import Metric

_LARGE_DROP = 10  # percentage points below the baseline, shown in red
_NOTABLE_DROP = 1  # shown in yellow
_MOST_REPORTED_LAYERS = 8  # of `explain`'s


def print_sections(console: Console, sections: list[Section], pivot: str | None = None) -> None:
    """Prints a table for each model of each section, or with `pivot` one for each section."""
    if not sections:
        say(console, "No cell has a record yet.")
    if len(sections) > 1:
        warning = "These runs used different data or samples, so they are not compared."
        say_wrapped(console, warning, "yellow")
    for section in sections:
        if len(sections) > 1:
            console.print()
            say_wrapped(console, f"== {', '.join(section.runs)}: {section.dataset}", "bold")
        summary = Summary(section.task, section.rows)
        grids = []
        if pivot:
            grids.append(summary.table(pivot))
            print_pivot(console, grids[0])
        else:
            figures = _figures_that_fit(summary, console.width)
            for lines in lines_by_model(summary.lines).values():
                grids.append(_print_model(console, summary, lines, figures))
        _print_explanations(console, section, summary, grids)


def _print_explanations(
    console: Console, section: Section, summary: Summary, grids: list[Grid]
) -> None:
    """Prints a legend of what the tables show, then what was run, and then what to try next."""
    headings = [heading for grid in grids for heading in grid.headings]
    meanings = definitions_of(heading for heading in headings if heading != "format")
    cells = [cell for grid in grids for row in grid.rows for cell in row[grid.labels :]]
    for mark, meaning in marks_in(summary.lines).items():
        if any(mark in cell for cell in cells):
            meanings[mark] = f"Marks {meaning}"
    if meanings:
        console.print()
        print_legend(console, Legend.of(meanings))
    console.print()
    notes = run_notes(section, summary)
    has_energy = any(row.energy_uj is not None for row in section.rows)
    if ENERGY.heading in headings or not has_energy:  # the notes then say why there is none
        notes += energy_notes(section)
    for note in notes:
        say_wrapped(console, note, "dim")
    if steps := next_steps(summary):
        console.print()
        for step in steps:
            say_wrapped(console, f"Next: {step}")


def _print_model(
    console: Console, summary: Summary, lines: list[Line], figures: list[Metric]
) -> Grid:
    """Prints one model's table, with the errors and notes of its lines, and returns the table."""
    console.print()
    say(console, lines[0].model, "bold")
    grid = _model_grid(summary, lines, figures)
    print_grid(console, grid, [_style(summary, line) for line in lines])
    for remark in remarks_on(lines):
        say_message(console, remark, "red")
    return grid


def remarks_on(lines: list[Line]) -> list[str]:
    """Gives the errors and notes of one model's lines, each after the formats that share it."""
    remarked_lines = [line for line in lines if _remark(line)]
    return [
        f"{', '.join(line.format for line in alike)} {remark}"
        for remark, alike in groupby(remarked_lines, _remark)
    ]


def _figures_that_fit(summary: Summary, width: int) -> list[Metric]:
    """Drops the least telling figures until they fit, so that all the models' tables are alike."""
    figures = summary.telling_figures()
    whole = _model_grid(summary, summary.lines, figures)
    widths = column_widths([whole.headings, *whole.rows])
    figure_widths = dict(zip(figures, widths[whole.labels :], strict=True))
    for figure in summary.least_telling_figures():
        if span([*widths[: whole.labels], *figure_widths.values()]) > width:
            figure_widths.pop(figure, None)
    return list(figure_widths)


def _model_grid(summary: Summary, lines: list[Line], figures: list[Metric]) -> Grid:
    """Lays out lines with no column for their model."""
    has_methods = len(summary.methods) > 1
    labels = ["format", "method"] if has_methods else ["format"]
    rows = []
    for line in lines:
        names = [line.format, line.short_method] if has_methods else [line.format]
        rows.append([*names, *(summary.text(line, figure) for figure in figures)])
    return Grid([*labels, *(figure.heading for figure in figures)], rows, labels=len(labels))


def _remark(line: Line) -> str:
    if line.error:
        return f"{line.status}: {line.error}"
    return f"({shorten(line.notes, 300)})" if line.notes else ""


def _style(summary: Summary, line: Line) -> str:
    """Chooses a line's colour, by how much it lost against the baseline."""
    if line.status != "ok":
        return "red"
    if line.within_noise or summary.headline.unit != "%":
        return ""
    drop = summary.drop(line) or 0
    if drop > _LARGE_DROP:
        return "red"
    return "yellow" if drop > _NOTABLE_DROP else ""


def print_inputs(console: Console, model: str, inputs: InputColumns) -> None:
    """Prints a model's preprocessing, as the caption of a run's table gives it."""
    say_wrapped(console, f"{model}: {inputs}.", "dim")


def print_finding(console: Console, finding: Finding, most_layers: int | None = None) -> None:
    """Prints a finding under its title. Of `explain`'s layers, it prints `most_layers`."""
    console.print()
    say_wrapped(console, finding.title, "bold")
    _print_blocks(console, finding, most_layers)


def print_findings(console: Console, findings: list[Finding], sections: list[Section]) -> None:
    """Prints a report's findings, and warns of any that was made on other data or weights."""
    for finding in findings:
        console.print()
        say_wrapped(console, heading_of(finding), "bold")
        if warning := mismatch(finding, sections):
            say_wrapped(console, warning, "yellow")
        _print_blocks(console, finding, _MOST_REPORTED_LAYERS)


def _print_blocks(console: Console, finding: Finding, most_layers: int | None) -> None:
    for block in blocks_of(finding, most_layers):
        if isinstance(block, Legend):
            console.print()
            print_legend(console, block)
            console.print()
        elif isinstance(block, Grid):
            console.print()
            print_grid(console, block)
        elif isinstance(block, Flags):  # which must stay on one line
            say(console, f"  {block.text}", "bold")
        else:
            say_wrapped(console, block)
