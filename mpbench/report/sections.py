"""Rebuilds the results from the records of one run or of several, and sorts them into tables."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn

from mpbench.report.outdated import StoredCell, without_outdated
from mpbench.report.rows import Row, column_names, row_of
from mpbench.suite.columns import BASELINE
from mpbench.suite.store import Store
from mpbench.tasks.base import Metric, Task
from mpbench.tasks.own_metrics import METRICS_KEY, StoredMetrics
from mpbench.tasks.registry import registered_task

_SHORT_ID = 6  # characters of a suite's id
_LONGEST_SETTINGS = 40  # characters, to stand after a format's name


@dataclass(frozen=True)
class Section:
    """Rows that were measured on the same samples, and so can stand in one comparison."""

    task: Task
    runs: list[str]  # the output folders that the rows are from
    rows: list[Row]
    missing: int = 0  # cells of its suites that have no whole record
    suites: list[str] = field(default_factory=list)  # their ids
    outdated: list[str] = field(default_factory=list)  # the cells that are left out, and why

    @property
    def dataset(self) -> str:
        """The name of the data that its rows were scored on."""
        return self.rows[0].cell.dataset

    @property
    def samples(self) -> int:
        """How many samples a cell was scored on, or 0 if every cell failed."""
        return max(row.measurements.samples or 0 for row in self.rows)

    @property
    def trains(self) -> bool:
        """Whether its models were trained in each format, and not only evaluated."""
        return self.rows[0].cell.mode == "train"


@dataclass(frozen=True)
class _Result:
    stored: StoredCell
    row: Row
    task: Task


@dataclass(frozen=True)
class _Origin:
    """Where a cell came from, which tells it from others with the same model and format."""

    run: str
    suite: str
    settings: str  # those that the format's name leaves out

    @classmethod
    def of(cls, result: _Result) -> "_Origin":
        cell = result.row.cell
        settings = cell.arithmetic.describe_settings(training=cell.mode == "train")
        return cls(result.stored.run, result.stored.cell.suite, settings)

    def text_among(self, origins: set["_Origin"]) -> str:
        """Gives the least that tells this origin from the others."""
        neighbours = [other for other in origins if other.run == self.run and other != self]
        if not neighbours:
            return self.run
        has_twin = any(other.settings == self.settings for other in neighbours)
        if has_twin or len(self.settings) > _LONGEST_SETTINGS:
            text = f"suite {self.suite[:_SHORT_ID]}"
        else:
            text = self.settings or "plain"
        if all(other.run == self.run for other in origins):
            return text
        return f"{self.run}, {text}"


class _UnregisteredTask(Task):
    """Stands in for a plugin's task, whose metrics a report can show without running its code."""

    def __init__(self, metric_names: Sequence[str]) -> None:
        self.metrics = tuple(Metric(name, name) for name in metric_names or ["score"])

    def targets(self, model: object, split: object) -> NoReturn:
        raise NotImplementedError

    def loss(self, outputs: object, targets: object) -> NoReturn:
        raise NotImplementedError

    def score(self, outputs: object, targets: object) -> NoReturn:
        raise NotImplementedError


def columns_of(sections: Sequence[Section]) -> list[str]:
    """Lists the columns that the rows of these sections can fill."""
    return column_names([section.task for section in sections])


def read_sections(
    stores: Sequence[Store], suite: str | None = None, *, all_suites: bool = False
) -> list[Section]:
    """Reads each folder's last suite, and sorts its cells into sections that can be compared.

    A cell gets no row if it has no record, or if a later shard ran on other weights or data.

    Args:
        stores: The output folders.
        suite: The id of a suite to read in place of the one that ran last.
        all_suites: Whether to read every suite that ran in each folder.
    """
    suites: dict[str, list[StoredCell]] = {}  # shards meet here, even those in different folders
    for store in stores:
        if all_suites:
            listed = [cell for name in store.suites() for cell in store.read_cells(name)]
        else:
            listed = store.read_cells(suite)
        for cell in listed:
            if record := store.read_record(cell.key):
                stored = StoredCell(str(store.folder), cell, record)
                suites.setdefault(cell.suite, []).append(stored)
    comparable: dict[tuple[str, ...], list[_Result]] = {}
    outdated: dict[str, list[str]] = {}
    for name, cells in suites.items():
        current, outdated[name] = without_outdated(cells)
        for measured_on, result in _with_samples(_results_of(current)):
            comparable.setdefault(measured_on, []).append(result)
    return [_section(results, outdated) for results in comparable.values()]


def _results_of(cells: list[StoredCell]) -> list[_Result]:
    """Compares each cell of one suite with its baseline."""

    def pairing(stored: StoredCell) -> Hashable:
        """Gives what a cell and its baseline have in common."""
        columns = stored.cell.columns
        identity = stored.record.identity
        return columns.model, columns.seed, identity.weights, identity.data

    task = _task_of(cells)
    baselines = {
        pairing(stored): stored.record for stored in cells if stored.cell.columns.format == BASELINE
    }
    results = []
    for stored in cells:
        row = row_of(stored.cell, stored.record, baselines.get(pairing(stored)), task)
        results.append(_Result(stored, row, task))
    return results


def _task_of(cells: list[StoredCell]) -> Task:
    if description := cells[0].record.identity.plugins.get(METRICS_KEY):
        return StoredMetrics.of(description)
    if task := registered_task(cells[0].record.identity.task):
        return task
    names = dict.fromkeys(name for stored in cells for name in stored.record.metrics)
    return _UnregisteredTask(list(names))


def _with_samples(results: list[_Result]) -> Iterator[tuple[tuple[str, ...], _Result]]:
    """Pairs each result of a suite with a name for what it was measured on.

    With a limit each seed has a sample of its own, and all the seeds share one table.
    """
    sample_of_seed = {result.row.cell.seed: result.row.cell.sample_id for result in results}
    all_samples = sorted(set(sample_of_seed.values()))
    for result in results:
        cell = result.row.cell
        samples = all_samples if sample_of_seed[cell.seed] == cell.sample_id else [cell.sample_id]
        yield (result.stored.record.identity.task, cell.mode, *samples), result


def _section(results: list[_Result], outdated: dict[str, list[str]]) -> Section:
    cells = [result.stored.cell for result in results]
    sizes = {cell.suite: cell.suite_size for cell in cells}
    left_out = [description for suite in sizes for description in outdated[suite]]
    present = len({(cell.suite, cell.number) for cell in cells})
    return Section(
        task=results[0].task,
        runs=list(dict.fromkeys(result.stored.run for result in results)),
        rows=_by_model(_distinct_rows(results)),
        missing=max(sum(sizes.values()) - present - len(left_out), 0),
        suites=list(sizes),
        outdated=left_out,
    )


def _distinct_rows(results: list[_Result]) -> list[Row]:
    """Returns the rows, with just one for a cell that several folders share.

    Where different experiments have the same model and format, each row's format gets its folder
    added, so that they are not averaged. Those from one folder get their settings, such as layer
    rules, or else their suite's id.
    """
    distinct = {}
    for result in results:
        cell = result.row.cell
        distinct[cell.model, cell.format, cell.seed, result.stored.cell.key] = result
    ambiguous = _ambiguous_lines([result.row for result in distinct.values()])
    origins: dict[tuple[str, str], set[_Origin]] = {}
    for result in distinct.values():
        line = result.row.cell.model, result.row.cell.format
        origins.setdefault(line, set()).add(_Origin.of(result))
    rows = []
    for result in distinct.values():
        row = result.row
        cell = row.cell
        if (cell.model, cell.format) in ambiguous:
            origin = _Origin.of(result).text_among(origins[cell.model, cell.format])
            row = replace(row, cell=replace(cell, format=f"{cell.format} ({origin})"))
        rows.append(row)
    return rows


def _ambiguous_lines(rows: list[Row]) -> set[tuple[str, str]]:
    """Finds each model and format whose rows are not just the seeds of one experiment."""
    seeds = Counter((row.cell.model, row.cell.format, row.cell.seed) for row in rows)
    experiments = {
        (row.cell.model, row.cell.format, row.cell.experiment)
        for row in rows
        if row.status != "failed"
    }
    experiment_counts = Counter((model, name) for model, name, _ in experiments)
    repeated_seeds = {(model, name) for (model, name, _), count in seeds.items() if count > 1}
    return repeated_seeds | {line for line, count in experiment_counts.items() if count > 1}


def _by_model(rows: list[Row]) -> list[Row]:
    models = dict.fromkeys(row.cell.model for row in rows)
    order = {model: index for index, model in enumerate(models)}
    return sorted(rows, key=lambda row: order[row.cell.model])
