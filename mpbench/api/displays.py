"""Shows a call's progress and its table, in a terminal or in a notebook."""

import io
from pathlib import Path

from rich.console import Console

from mpbench.report.notebook import NotebookDisplay, sections_as_html
from mpbench.report.progress import ProgressDisplay
from mpbench.report.screen import print_sections
from mpbench.report.sections import Section
from mpbench.report.terminal import say

CallDisplay = ProgressDisplay | NotebookDisplay

_TEXT_WIDTH = 120


def choose_display(progress: bool) -> CallDisplay:
    """Gives the display that suits where Python runs, or one that shows nothing."""
    if not progress:
        return ProgressDisplay(Console(quiet=True, force_jupyter=False, force_terminal=False))
    console = Console(stderr=True)
    return NotebookDisplay() if console.is_jupyter else ProgressDisplay(console)


def show_results(display: CallDisplay, sections: list[Section], folder: Path) -> None:
    """Shows a run's table, and says where it was saved."""
    saved = f"Saved {folder / 'results.csv'} and results.md"
    counts = f"{display.computed} cells computed, {display.reused} reused."
    if any(row.measurements.weights_file for section in sections for row in section.rows):
        saved += f", and the trained weights in {folder / 'weights'}"
    if isinstance(display, NotebookDisplay):
        text = io.StringIO()
        console = Console(file=text, width=_TEXT_WIDTH, color_system=None, force_jupyter=False)
        print_sections(console, sections)
        display.show(sections_as_html(sections), text.getvalue().strip("\n"), f"{counts} {saved}.")
    elif not display.console.quiet:
        console = Console()
        print_sections(console, sections)
        say(console, saved, "dim")
        say(display.console, counts, "dim")
