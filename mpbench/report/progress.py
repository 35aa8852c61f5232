"""A running suite's progress bars."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    Task,
    TextColumn,
    TimeRemainingColumn,
)
from rich.table import Column
from rich.text import Text

from mpbench.errors import DisplayClosed
from mpbench.report.terminal import printable, say_message
from mpbench.suite.records import Cell, Record
from mpbench.tasks.registry import find_task
from mpbench.training.loop import Advance

_BAR_AND_FIGURES_WIDTH = 36
_MOST_COUNTED = 10**7


class _CountOrShare(MofNCompleteColumn):
    """Shows a count as 3/20, and a percentage for work in units too small to mean anything."""

    def render(self, task: Task) -> Text:
        if task.total is not None and task.total > _MOST_COUNTED:
            return Text(f"{task.percentage:.0f}%", style="progress.download")
        return super().render(task)


class ProgressDisplay(Progress):
    """Prints a line for each computed cell, and on a terminal shows progress bars too."""

    def __init__(
        self, console: Console, cells: int | None = None, with_seeds: bool = False
    ) -> None:
        name_width = max(console.width - _BAR_AND_FIGURES_WIDTH, 10)
        name = Column(no_wrap=True, overflow="ellipsis", max_width=name_width)
        super().__init__(
            TextColumn("{task.description}", markup=False, table_column=name),
            BarColumn(),
            _CountOrShare(),
            TimeRemainingColumn(),
            console=console,
            transient=True,
            refresh_per_second=2,  # drawing takes time from the cells that are being timed
            speed_estimate_period=3600,
            disable=not console.is_terminal,
        )
        self.computed = 0  # cells, including those that failed
        self.reused = 0
        self.failed = 0
        self._with_seeds = with_seeds
        self._cells_bar = self.add_task("cells", total=cells, visible=bool(cells))

    def expect_cells(self, cells: int, with_seeds: bool) -> None:
        """Starts to count a suite's cells."""
        self._with_seeds = with_seeds
        self.update(self._cells_bar, total=cells, visible=True)

    def say(self, text: str) -> None:
        """Prints a message above the bars."""
        try:
            say_message(self.console, text)
        except SystemExit:  # rich's answer to a closed pipe, which a cell would blame on its model
            raise DisplayClosed from None

    @contextmanager
    def working(self, what: str, total: int) -> Iterator[Advance]:
        """Shows a bar, with the time left, while the block runs."""
        bar = self.add_task(printable(what), total=total or None)
        try:
            yield lambda count: self.advance(bar, count)
        finally:
            self.remove_task(bar)

    def cell_ended(self, cell: Cell, record: Record, reused: bool) -> None:
        """Counts a cell, and prints its outcome if it was computed."""
        if reused:  # it took no time, so it must not count toward the estimate
            self.reused += 1
            self.update(self._cells_bar, total=(self.tasks[0].total or 0) - 1)
            return
        self.computed += 1
        if record.status == "failed":
            self.failed += 1
        self.advance(self._cells_bar)
        self.say(describe_ended(cell, record, self._with_seeds))


def describe_ended(cell: Cell, record: Record, with_seed: bool) -> str:
    """Names a cell, and gives its outcome."""
    name = f"{cell.columns.model} in {cell.columns.format}"
    if with_seed:
        name += f", seed {cell.columns.seed}"
    return f"{name}: {_outcome(record)}"


def _outcome(record: Record) -> str:
    """Returns a cell's main metric, as in "top-1 81.20%", or else its status."""
    headline = find_task(record.identity.task).headline
    value = record.metrics.get(headline.name)
    if record.status != "ok" or value is None:
        return record.status
    return f"{headline.heading} {value:{headline.number_format}}{headline.unit}"
