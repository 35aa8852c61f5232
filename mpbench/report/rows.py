"""One row of the results, from a cell and its record."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from mpbench.files import Json
from mpbench.formats.costs import MeanBits
from mpbench.suite.columns import CLOSING_COLUMNS, OPENING_COLUMNS, THROUGHPUT_COLUMNS, CellColumns
from mpbench.suite.energy import EnergyTable, NoPriceError
from mpbench.suite.records import Cell, Identity, Measurements, Record, Status, short_id
from mpbench.tasks.base import Figures, Task
from mpbench.tasks.registry import DEFAULT_TASK, find_task

LARGEST_SPREAD = 10.0  # percent of a slowdown, past which it is too noisy to use


@dataclass(frozen=True)
class InputColumns:
    """A model's preprocessing, as the flags of the same names take it."""

    input_size: str
    crop_pct: Json
    mean: str
    std: str
    crop_mode: Json

    @classmethod
    def of(cls, preprocessing: Mapping[str, Json]) -> "InputColumns":
        """Reads the fields of a `Preprocessing`."""

        def joined(name: str, separator: str) -> str:
            values = preprocessing[name]
            assert isinstance(values, Sequence)
            return separator.join(map(str, values))

        size = joined("input_size", "x")
        mean, std = joined("mean", ","), joined("std", ",")
        return cls(size, preprocessing["crop_pct"], mean, std, preprocessing.get("crop_mode"))

    def __str__(self) -> str:
        if self.input_size.count("x") != 2:  # no image, so it came ready for the model
            return f"inputs of shape {self.input_size}, as given"
        images = f"{self.input_size} images"
        if self.crop_pct != 1:
            images += f", centre crop {self.crop_pct:.1%} of the side"
        if self.crop_mode == "stored":
            images = "whole images at their stored size"
        elif self.crop_mode == "shorter":
            side = min(map(int, self.input_size.split("x")[1:]))
            images = f"whole images with a shorter side of {side}"
        return f"{images}, mean {self.mean}, std {self.std}"


@dataclass(frozen=True)
class Row:
    """A cell's result, compared with its baseline: the same model and seed in float32."""

    cell: CellColumns
    identity: Identity
    status: Status
    error: str
    measurements: Measurements
    inputs: InputColumns
    weights_id: str | None
    samples_per_sec: float | None
    slowdown: float | None  # this cell's time, divided by the baseline's
    figures: Figures  # the task's metrics, and their comparison with the baseline's
    bits: MeanBits | None  # None if the record has no count of its MACs
    energy_uj: float | None
    energy_source: str  # of the table, whether or not it has a price for this row
    no_price: str = ""  # why it has none

    @cached_property
    def values(self) -> dict[str, Json]:
        """All that the row holds, by the name of its column."""
        return {
            **vars(self.cell),
            **vars(self.cell.arithmetic),
            **vars(self.measurements),
            **vars(self.inputs),
            **self.figures,
            **(vars(self.bits) if self.bits else {}),
            "energy_uj": self.energy_uj,
            "energy_source": None if self.energy_uj is None else self._estimate,
            "calibration": self._calibration,
            "status": self.status,
            "error": self.error,
            "weights_id": self.weights_id,
            "samples_per_sec": self.samples_per_sec,
            "slowdown": self.slowdown,
            "noisy": self.noisy,
        }

    @property
    def noisy(self) -> bool | None:
        """Whether the slowdown's spread is too wide or unknown. None if nothing was timed."""
        if self.samples_per_sec is None:
            return None
        spread = self.measurements.slowdown_spread
        return spread is None or spread > LARGEST_SPREAD

    @property
    def _estimate(self) -> str:
        return f"estimate of the arithmetic alone, from {self.energy_source}"

    @property
    def _calibration(self) -> str | None:
        """How it was calibrated. The cell names any given data, since copies share a record."""
        calibration = self.measurements.calibration
        if calibration and self.cell.calibration_data:
            return calibration.replace("given samples", f"samples of {self.cell.calibration_data}")
        return calibration

    def in_columns(self, columns: Iterable[str]) -> dict[str, Json]:
        """Gives the row's value in each column, or None in a column that only other tasks have."""
        return {column: self.values.get(column) for column in columns}


def column_names(tasks: Sequence[Task]) -> list[str]:
    """Lists the columns of a table whose rows are of these tasks."""
    tasks = tasks or [find_task(DEFAULT_TASK)]
    leading = [column for task in tasks for column in task.leading_columns]
    trailing = [column for task in tasks for column in task.trailing_columns]
    columns = [*OPENING_COLUMNS, *leading, *THROUGHPUT_COLUMNS, *trailing, *CLOSING_COLUMNS]
    return list(dict.fromkeys(columns))


def row_of(cell: Cell, record: Record, baseline: Record | None, task: Task) -> Row:
    """Builds a cell's row. `baseline` is the float32 record with the same weights and samples."""
    if record.status == "failed" or (baseline and baseline.status == "failed"):
        baseline = None
    weights = record.identity.weights
    counts = record.measurements.mac_counts
    energy_uj, no_price = _energy(record, cell.energy_table)
    return Row(
        cell=cell.columns,
        identity=record.identity,
        status=record.status,
        error=record.error,
        measurements=record.measurements,
        inputs=InputColumns.of(record.identity.preprocessing),
        weights_id=short_id(weights) if weights else None,
        samples_per_sec=_samples_per_sec(record, baseline),
        slowdown=_slowdown(record, baseline),
        figures=_figures(record, baseline, task),
        bits=MeanBits.of(counts) if counts else None,
        energy_uj=energy_uj,
        energy_source=cell.energy_table.source,
        no_price=no_price,
    )


def _energy(record: Record, table: EnergyTable) -> tuple[float | None, str]:
    """Gives a sample's microjoules, or else None and the figure that the table lacks."""
    counts = record.measurements.mac_counts
    try:
        return table.microjoules(counts) if counts else None, ""
    except NoPriceError as error:
        return None, str(error).partition(";")[0]


def _samples_per_sec(record: Record, baseline: Record | None) -> float | None:
    """Gives a cell's throughput as of when its baseline was timed, so that their rows compare."""
    measured = record.measurements
    if baseline and measured.slowdown and _were_timed_alike(record, baseline):
        baseline_speed = baseline.measurements.samples_per_sec
        if baseline_speed and baseline.measurements.slowdown_spread is not None:
            return baseline_speed / measured.slowdown
    return measured.samples_per_sec


def _were_timed_alike(record: Record, baseline: Record) -> bool:
    return (
        record.identity.machine == baseline.identity.machine
        and record.measurements.batch_size == baseline.measurements.batch_size
        and record.measurements.shared_device == baseline.measurements.shared_device
    )


def _slowdown(record: Record, baseline: Record | None) -> float | None:
    """Gives the slowdown that was timed in turns, or else the ratio of two separate timings."""
    if record.measurements.slowdown is not None:
        return record.measurements.slowdown
    speed = record.measurements.samples_per_sec
    baseline_speed = baseline.measurements.samples_per_sec if baseline else None
    return baseline_speed / speed if speed and baseline_speed else None


def _figures(record: Record, baseline: Record | None, task: Task) -> Figures:
    figures = dict(record.metrics)
    if not record.scores:
        return figures
    figures |= task.compare(record.scores, baseline.scores if baseline else None)
    headline = task.headline.name
    value = record.metrics.get(headline)
    baseline_value = baseline.metrics.get(headline) if baseline else None
    if value is not None and baseline_value is not None:
        figures[f"{headline}_diff"] = value - baseline_value
    return figures
