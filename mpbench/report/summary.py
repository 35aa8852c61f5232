"""What people compare: a line for each model and format, as text that any output can show.

A figure is a column of numbers. The headline is the task's main figure, such as top-1, and the gap
is its difference from the float32 baseline's.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, stdev

from mpbench.report.rows import Row
from mpbench.report.terminal import Grid, cost_text
from mpbench.suite.columns import BASELINE, DIRECT_CAST
from mpbench.tasks.base import Metric, Shown, Task
from mpbench.tasks.statistics import SIGNIFICANCE

NOISE_MARK = "~"
SHARED_MARK = "*"
NOISY_TIMING_MARK = "?"
MULTIPLIER_ERROR = Metric("multiplier_error", "mean error", ",.1f")
MULTIPLIER_POWER = Metric("multiplier_power", "power", "g")
ENERGY = Metric("energy_uj", "est. uJ")
BITS_PER_MAC = Metric("bits_per_mac", "bits a MAC", ".1f")
WEIGHT_BITS = Metric("mac_weight_bits", "weight bits", ".2f")
INPUT_BITS = Metric("mac_input_bits", "input bits", ".2f")
SUM_BITS = Metric("mac_sum_bits", "sum bits", ".2f")
THROUGHPUT = Metric("samples_per_sec", "samples/s", ",.1f")
SLOWDOWN = Metric("slowdown", "slowdown", ".1f")

_SEEDS = Metric("seeds", "seeds", "d")
_P_VALUE = Metric("p_value", "largest p", ".2g")
_WEIGHT_BYTES = Metric("weight_bytes", "bytes", ",.0f")
_FOR_PIVOTS = (_WEIGHT_BYTES, WEIGHT_BITS, INPUT_BITS, SUM_BITS, Metric("macs", "MACs", ",.0f"))


@dataclass(frozen=True)
class Line:
    """One model in one format, with its figures averaged over the seeds that have them."""

    first: Row  # the row of its first seed that did not fail, or else of its first
    status: str
    error: str
    notes: str
    method: str
    samples: int
    within_noise: bool  # whether its gap from the baseline may be chance
    shared_device: bool
    noisy: bool  # whether any seed's timing is too noisy to use
    figures: dict[str, float | None]

    @property
    def model(self) -> str:
        """The model, as typed."""
        return self.first.cell.model

    @property
    def format(self) -> str:
        """The grid entry as typed, and its folder if another line has the same name."""
        return self.first.cell.format

    @property
    def entry(self) -> str:
        """The grid entry, without the folder that a report may have added to tell it apart."""
        return self.format.partition(" (")[0]

    @property
    def is_baseline(self) -> bool:
        """Whether it is float32's."""
        return self.entry == BASELINE

    @property
    def short_method(self) -> str:
        """Its `method` column, as a table shows it."""
        return "direct" if self.method == DIRECT_CAST else self.method

    @property
    def has_several_seeds(self) -> bool:
        """Whether its figures are means."""
        return (self.figures[_SEEDS.name] or 0) > 1


class Summary:
    """The lines of one section, and the figures that a table of them can show."""

    def __init__(self, task: Task, rows: list[Row]) -> None:
        self.task = task
        headline = task.headline
        self.headline = headline
        margin_format = ".1f" if headline.unit == "%" else headline.number_format
        self.margin = Metric(f"{headline.name}_margin", "95% ±", margin_format)
        self.spread = Metric(f"{headline.name}_sd", "sd", headline.number_format)
        self.gap = Metric(f"{headline.name}_diff", "vs fp32", f"+{headline.number_format}")
        groups: dict[tuple[str, str], list[Row]] = {}
        for row in rows:
            groups.setdefault((row.cell.model, row.cell.format), []).append(row)
        self.lines = [self._line(seeds) for seeds in groups.values()]

    @property
    def figures(self) -> list[Metric]:
        """Every figure that a line has, in the order of a table's columns."""
        of_headline = [self.headline, self.margin, self.spread, _SEEDS, self.gap, _P_VALUE]
        costs = [BITS_PER_MAC, ENERGY, MULTIPLIER_ERROR, MULTIPLIER_POWER, THROUGHPUT, SLOWDOWN]
        return [*of_headline, *self.task.metrics[1:], *costs, *_FOR_PIVOTS]

    @property
    def methods(self) -> list[str]:
        """The lines' different methods. If there are several, a table has a column for them."""
        return list(dict.fromkeys(line.method for line in self.lines if line.method))

    def telling_figures(self) -> list[Metric]:
        """Lists the figures that are worth a column for these lines."""
        return [figure for figure in self.figures if self._is_worth_showing(figure)]

    def least_telling_figures(self) -> list[Metric]:
        """Lists the figures that a narrow terminal may leave out, in the order that they go."""
        always_shown = [metric for metric in self.task.metrics[1:] if metric.shown is Shown.ALWAYS]
        occasional = [metric for metric in self.task.metrics[1:] if metric not in always_shown]
        return [BITS_PER_MAC, *always_shown, ENERGY, self.margin, SLOWDOWN, *occasional]

    def text(self, line: Line, figure: Metric) -> str:
        """Formats one figure of a line, with any mark for noise or for a shared device."""
        value = line.figures[figure.name]
        if value is None:
            return "failed" if figure is self.headline and not line.samples else ""
        if figure is ENERGY:
            return cost_text(value)
        number = format(value, figure.number_format)
        if figure is self.gap and line.within_noise:
            return NOISE_MARK + number
        if figure in (THROUGHPUT, SLOWDOWN):
            number = _timing_text(value)
            if line.noisy:
                number = NOISY_TIMING_MARK + number
        if figure is THROUGHPUT and line.shared_device:
            return SHARED_MARK + number
        return number

    def drop(self, line: Line) -> float | None:
        """Gives how much worse than its baseline a line's headline is."""
        gap = line.figures[self.gap.name]
        if gap is None:
            return None
        return -gap if self.headline.higher_is_better else gap

    def table(self, pivot: str | None = None) -> Grid:
        """Lays out a row for each line.

        If `pivot` names a figure, the table has that figure alone, with a row for each format and a
        column for each model.
        """
        pivoted = [figure for figure in self.figures if figure.name == pivot]
        if pivoted:
            return self._pivot(pivoted[0])
        figures = self.telling_figures()
        labels = {
            "model": [line.model for line in self.lines],
            "format": [line.format for line in self.lines],
        }
        if len(self.methods) > 1:
            labels["method"] = [line.short_method for line in self.lines]
        if any(line.status != "ok" for line in self.lines):
            labels["status"] = [line.status for line in self.lines]
        rows = [
            [*names, *(self.text(line, figure) for figure in figures)]
            for line, *names in zip(self.lines, *labels.values(), strict=True)
        ]
        return Grid([*labels, *(figure.heading for figure in figures)], rows, labels=len(labels))

    def _pivot(self, figure: Metric) -> Grid:
        texts = {}
        for line in self.lines:
            # With no column for the gap, the score itself carries the gap's mark.
            mark = NOISE_MARK if figure is self.headline and line.within_noise else ""
            texts[line.format, line.model] = mark + self.text(line, figure)
        formats = dict.fromkeys(line.format for line in self.lines)
        models = dict.fromkeys(line.model for line in self.lines)
        rows = [[name, *(texts.get((name, model), "") for model in models)] for name in formats]
        return Grid([figure.heading, *models], rows, labels=1)

    def _is_worth_showing(self, figure: Metric) -> bool:
        if figure in (_P_VALUE, *_FOR_PIVOTS):
            return False
        if figure in (self.spread, _SEEDS):
            return any(line.has_several_seeds for line in self.lines)
        if figure in (BITS_PER_MAC, ENERGY, MULTIPLIER_ERROR, MULTIPLIER_POWER):
            return any(line.figures[figure.name] is not None for line in self.lines)
        if figure is self.margin:
            return f"{self.headline.name}_low" in self.task.trailing_columns
        if figure.shown is Shown.IF_NOT_ZERO:
            return any(line.figures[figure.name] for line in self.lines)
        if figure.shown is Shown.IF_OUTPUTS_TIE:
            return any(line.first.cell.arithmetic.outputs_tie for line in self.lines)
        return True

    def _line(self, seeds: list[Row]) -> Line:
        troubled = [row for row in seeds if row.status != "ok"]
        status: str = troubled[0].status if troubled else "ok"
        if troubled and len(seeds) > 1:
            status += f" in {len(troubled)} of {len(seeds)} seeds"
        return Line(
            first=next((row for row in seeds if row.status != "failed"), seeds[0]),
            status=status,
            error=troubled[0].error if troubled else "",
            notes=next((row.measurements.notes for row in seeds if row.measurements.notes), ""),
            method=next((row.measurements.method for row in seeds if row.measurements.method), ""),
            samples=max(row.measurements.samples or 0 for row in seeds),
            within_noise=self._is_within_noise(seeds),
            shared_device=any(row.measurements.shared_device for row in seeds),
            noisy=any(row.noisy for row in seeds),
            figures=self._figures_over(seeds),
        )

    def _figures_over(self, seeds: list[Row]) -> dict[str, float | None]:
        figures = {figure.name: _mean(_numbers(seeds, figure.name)) for figure in self.figures}
        name = self.headline.name
        headlines = _numbers(seeds, name)
        intervals = zip(
            _numbers(seeds, f"{name}_low"), _numbers(seeds, f"{name}_high"), strict=True
        )
        figures[self.margin.name] = _mean([(high - low) / 2 for low, high in intervals])
        figures[self.spread.name] = stdev(headlines) if len(headlines) > 1 else None
        figures[_SEEDS.name] = len(headlines)
        figures[_P_VALUE.name] = max(_numbers(seeds, _P_VALUE.name), default=None)
        if len({row.energy_source for row in seeds}) > 1:  # a mean of two tables is from neither
            figures[ENERGY.name] = None
        return figures

    def _is_within_noise(self, seeds: list[Row]) -> bool:
        """Tells whether a gap may be chance: a seed's is not significant, or the signs differ."""
        tested = [row for row in seeds if row.figures.get(_P_VALUE.name) is not None]
        if any(p_value >= SIGNIFICANCE for p_value in _numbers(tested, _P_VALUE.name)):
            return True
        signs = {gap > 0 for gap in _numbers(tested, self.gap.name)}
        return len(signs) > 1


def lines_by_model(lines: Iterable[Line]) -> dict[str, list[Line]]:
    """Lists each model's lines."""
    by_model: dict[str, list[Line]] = {}
    for line in lines:
        by_model.setdefault(line.model, []).append(line)
    return by_model


def _timing_text(value: float) -> str:
    """Writes two significant digits, since a timing is good to a few percent at best."""
    rounded = float(f"{value:.2g}")
    return f"{rounded:,.0f}" if rounded >= 10 else f"{rounded:#.2g}"


def _numbers(rows: Iterable[Row], column: str) -> list[float]:
    values = (row.values.get(column) for row in rows)
    return [value for value in values if isinstance(value, int | float)]


def _mean(values: list[float]) -> float | None:
    return fmean(values) if values else None
