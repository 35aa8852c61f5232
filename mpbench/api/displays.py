"""Shows a call's progress and its table, in a terminal or in a notebook."""

import io
import shlex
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


def show_results(
    display: CallDisplay, sections: list[Section], folder: Path, replaces: bool
) -> None:
    """Shows a run's table, and says where it was saved and whether it `replaces` another."""
    saved = f"Saved {folder / 'results.csv'} and results.md"
    counts = f"{display.computed} cells computed, {display.reused} reused."
    if any(row.measurements.weights_file for section in sections for row in section.rows):
        saved += f", and the trained weights in {folder / 'weights'}"
    notes = []
    if replaces:
        notes.append("This table replaces an earlier one, whose results are kept. To see them all:")
        notes.append(f"  mpbench report {shlex.quote(str(folder))} --all")
    if isinstance(display, NotebookDisplay):
        text = io.StringIO()
        console = Console(file=text, width=_TEXT_WIDTH, color_system=None, force_jupyter=False)
        print_sections(console, sections)
        ending = " ".join([counts, f"{saved}.", *notes])
        display.show(sections_as_html(sections), text.getvalue().strip("\n"), ending)
    elif not display.console.quiet:
        console = Console()
        print_sections(console, sections)
        say(console, saved, "dim")
        for note in notes:
            say(console, note)
        say(display.console, counts, "dim")
