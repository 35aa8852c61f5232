"""Keeps track of one shard's cells: which have records, and which are left to compute.

A suite's cells are numbered by model, seed and entry. Shard I of N takes every Nth cell from I, and
a suite that is not divided is one shard. A group is the cells of one model and seed.
"""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Protocol

from mpbench.errors import first_line
from mpbench.suite.group import CellGroup, Display
from mpbench.suite.identity import experiment_of, identity_of
from mpbench.suite.plan import Run
from mpbench.suite.records import Cell, Identity, Record
from mpbench.suite.starting_weights import StartingWeights


class SuiteDisplay(Display, Protocol):
    """Where a whole suite's progress is shown."""

    def cell_ended(self, cell: Cell, record: Record, reused: bool) -> None:
        """Shows that a cell has its record."""


@dataclass(frozen=True)
class PendingCell:
    """A cell that is left to compute."""

    group: int  # its group's number in the run
    entry: int  # an index into its group's entries
    identity: Identity
    cell: Cell


@dataclass(frozen=True)
class Failure:
    """Why some work could not be done."""

    cause: str


def digest_or_failure(weights: StartingWeights) -> str | Failure:
    """Fetches or trains a group's weights, and returns their digest or why that failed.

    Every error is caught, so that a faulty model fails only its own cells.
    """
    try:
        return weights.digest()
    except (Exception, SystemExit) as error:
        return Failure(first_line(error))


class Ledger:
    """Lists a shard's cells in the output folder, as their keys become known."""

    def __init__(self, run: Run, display: SuiteDisplay) -> None:
        self.run = run
        self.display = display
        self._cells: list[Cell] = []
        self._saved_count: int | None = None
        sizes = [len(plan.entries) for plan in run.plans for _ in run.config.seed]
        self._first_numbers = [0, *accumulate(sizes)]  # each group's first cell, then the total

    @property
    def groups(self) -> list[int]:
        """The numbers of the groups that have cells in this shard."""
        return [number for number in range(self.run.group_count) if self._cell_numbers(number)]

    def enter(self, number: int, group: CellGroup, digest: str | Failure) -> list[PendingCell]:
        """Adds a group's cells to the list, and returns those that are left to compute.

        The others, which have a record to reuse or have failed, are shown as ended.

        Args:
            number: The group's number in the run.
            group: The group.
            digest: The digest of the group's starting weights. A `Failure` fails all its cells.
        """
        left = []
        for cell_number in self._cell_numbers(number):
            weights = None if isinstance(digest, Failure) else digest
            pending = self._pending_cell(number, group, cell_number, weights)
            self._cells.append(pending.cell)
            if isinstance(digest, Failure):
                self.fail(pending, digest)
            elif record := self.run.store.reusable_record(pending.cell.key):
                self.display.cell_ended(pending.cell, record, reused=True)
            else:
                left.append(pending)
        if left:
            self.save()
        return left

    def fail(self, pending: PendingCell, failure: Failure) -> None:
        """Writes a failed record for a cell, unless a good one is there, and shows the cell."""
        record = self.run.store.reusable_record(pending.cell.key)
        if record is None:
            record = Record(pending.identity, status="failed", error=failure.cause)
            self.run.store.write_record(record)
        self.display.cell_ended(pending.cell, record, reused=False)

    def fail_all_but(self, ended: set[int], failure: Failure) -> None:
        """Fails the cells of a shard whose process is gone, except those with these numbers."""
        listed = {cell.number: cell for cell in self.run.store.read_cells(self.run.suite_id)}
        for number in self.groups:
            group = self.run.group(number, self.display)
            for cell_number in self._cell_numbers(number):
                if cell_number in ended:
                    self._cells.append(listed[cell_number])
                else:
                    pending = self._pending_cell(number, group, cell_number, digest=None)
                    self._cells.append(pending.cell)
                    self.fail(pending, failure)
        self.save()

    def save(self) -> None:
        """Writes the shard's list of cells, unless it is unchanged since it was last written."""
        if self._saved_count != len(self._cells):
            run = self.run
            run.store.write_cells(run.suite_id, run.shard, self._cells, run.config.energy_table())
            self._saved_count = len(self._cells)

    def _cell_numbers(self, group: int) -> list[int]:
        """Lists a group's cells in this shard. Shards take cells in turn, to spread slow ones."""
        shard = self.run.shard
        numbers = range(self._first_numbers[group], self._first_numbers[group + 1])
        return [number for number in numbers if number % shard.count == shard.index]

    def _pending_cell(
        self, number: int, group: CellGroup, cell_number: int, digest: str | None
    ) -> PendingCell:
        entry_index = cell_number - self._first_numbers[number]
        entry = group.plan.entries[entry_index]
        identity = identity_of(group, entry, digest)
        columns = replace(group.columns(entry), experiment=experiment_of(identity, group.config))
        cell = Cell(
            suite=self.run.suite_id,
            suite_size=self._first_numbers[-1],
            number=cell_number,
            columns=columns,
            key=identity.key,
        )
        return PendingCell(number, entry_index, identity, cell)
