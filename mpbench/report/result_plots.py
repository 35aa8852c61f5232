"""Plots of a run's results: the headline metric (such as top-1), throughput and training curves.

They are drawn from a summary, in which each `Line` is one model in one format, over all its seeds.
"""

from collections.abc import Iterator
from functools import partial

import matplotlib.ticker
import numpy as np
from matplotlib.axes import Axes

from mpbench.report.cost_plots import plots_against_cost
from mpbench.report.drawing import Plot, add_legend, axis_label, plain_numbers, plot, short_label
from mpbench.report.rows import Row
from mpbench.report.summary import MULTIPLIER_ERROR, MULTIPLIER_POWER, Line, Summary
from mpbench.report.terminal import printable
from mpbench.tasks.base import Metric

_MOST_MODELS = 40  # in a heat map
_MOST_FORMATS = 40
_MOST_CURVES = 10
_DARKEST_DROP = 50  # percentage points below fp32
_DARK_SHADE = 0.63  # from which black text is hard to read


def plots_of_results(rows: list[Row], summary: Summary) -> Iterator[Plot]:
    """Draws a section's headline, its throughput and its training curves."""
    lines = summary.lines
    models = list(dict.fromkeys(line.model for line in lines))
    formats = list(dict.fromkeys(line.format for line in lines))
    map_note = _note_of_cut(models, _MOST_MODELS, "models")
    curves_note = _note_of_cut(models, _MOST_CURVES, "models")
    formats_note = _note_of_cut(formats, _MOST_FORMATS, "formats")
    models, formats = models[:_MOST_MODELS], formats[:_MOST_FORMATS]
    if any(line.figures[summary.headline.name] is not None for line in lines):
        heading = summary.headline.heading
        title = heading.capitalize() if heading.islower() else heading
        size = 2.6 + 0.55 * len(formats), 1.7 + 0.3 * len(models)
        caption = f"{title} by model and format. The colour is the loss against fp32."
        caption += map_note + formats_note
        yield plot(caption, size, partial(_heat_map, summary, models, formats))
        yield from plots_against_cost(summary, models[:_MOST_CURVES], curves_note)
        for cost in (MULTIPLIER_POWER, MULTIPLIER_ERROR):
            if _lines_with(cost, summary, models[:_MOST_CURVES]):
                caption = (
                    f"{title} against the multiplier's {cost.heading}, with any 95% intervals."
                )
                draw = partial(_against_multiplier, cost, summary, models[:_MOST_CURVES])
                yield plot(caption + curves_note, (7.5, 3.8), draw)
    if any(line.figures["samples_per_sec"] for line in lines):
        size = 7.5, 1.2 + 0.22 * len(formats)
        draw = partial(_throughput, lines, models[:_MOST_CURVES], formats)
        yield plot(f"The simulation's throughput.{curves_note}{formats_note}", size, draw)
    for model in models[:_MOST_CURVES]:
        trained = [row for row in rows if row.cell.model == model and row.measurements.epochs]
        yield from _training_plots(trained, summary.headline)


def _note_of_cut(names: list[str], most: int, what: str) -> str:
    """Returns a sentence for a caption if a plot has no room for all the names, or else nothing."""
    if len(names) <= most:
        return ""
    return f" Only the first {most} of {len(names)} {what} are drawn."


def _training_plots(rows: list[Row], headline: Metric) -> Iterator[Plot]:
    formats = list(dict.fromkeys(row.cell.format for row in rows))
    epochs = [epoch for row in rows for epoch in row.measurements.epochs or ()]
    tested = headline.heading if headline.unit == "%" and headline.name != "top1" else "accuracy"
    for key, label in (("loss", "training loss"), ("test_accuracy", f"test {tested} (%)")):
        if any(epoch[key] is not None for epoch in epochs):
            model = printable(rows[0].cell.model)
            caption = f"{model}: {label} by epoch, with a line for each seed."
            caption += _note_of_cut(formats, _MOST_CURVES, "formats")
            yield plot(caption, (5.4, 3), partial(_curves, rows, key, label))


def _heat_map(summary: Summary, models: list[str], formats: list[str], axes: Axes) -> None:
    headline = summary.headline
    values = np.full((len(models), len(formats)), np.nan)
    drops = values.copy()
    for line in summary.lines:
        if line.model in models and line.format in formats:
            place = models.index(line.model), formats.index(line.format)
            values[place] = line.figures[headline.name]
            drops[place] = summary.drop(line)
    is_percent = headline.unit == "%"
    darkest = _DARKEST_DROP if is_percent else (np.nan_to_num(drops).max() or 1)
    shades = np.sqrt((drops / darkest).clip(0, 1))
    axes.pcolormesh(shades, cmap="OrRd", vmin=0, vmax=1, edgecolors="white")
    for (row, column), value in np.ndenumerate(values):
        if not np.isnan(value):
            text = format(value, ".1f" if is_percent else headline.number_format)
            colour = "white" if shades[row, column] > _DARK_SHADE else "black"
            axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", color=colour)
    format_labels = list(map(short_label, formats))
    axes.set_xticks(np.arange(len(formats)) + 0.5, format_labels, rotation=40, ha="right")
    axes.set_yticks(np.arange(len(models)) + 0.5, list(map(short_label, models)))
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)


def _lines_with(cost: Metric, summary: Summary, models: list[str]) -> list[Line]:
    """Lists the models' lines that have both the headline and a multiplier's figure."""
    return [
        line
        for line in summary.lines
        if line.model in models
        and None not in (line.figures[cost.name], line.figures[summary.headline.name])
    ]


def _against_multiplier(cost: Metric, summary: Summary, models: list[str], axes: Axes) -> None:
    """Draws a point for each line, and names each multiplier above the plot."""
    names: dict[float, dict[str, None]] = {}
    for number, model in enumerate(models):
        lines = _lines_with(cost, summary, [model])
        if not lines:
            continue
        costs, values, margins = (
            [line.figures[figure.name] or 0 for line in lines]
            for figure in (cost, summary.headline, summary.margin)
        )
        label = short_label(model)
        axes.errorbar(costs, values, margins, fmt="o", ms=4, lw=0.5, c=f"C{number}", label=label)
        for place, line in zip(costs, lines, strict=True):
            names.setdefault(place, {})[line.first.cell.arithmetic.product] = None
    if cost is MULTIPLIER_ERROR:  # which spans decades, and may be zero
        axes.set_xscale("symlog", linthresh=1)
        plain_numbers(axes.xaxis)
    labels = [short_label(", ".join(alike)) for alike in names.values()]
    axes.secondary_xaxis("top").set_xticks(list(names), labels, rotation=90, fontsize=7)
    axes.set(xlabel=f"the multiplier's {cost.heading}", ylabel=axis_label(summary.headline))
    add_legend(axes)


def _throughput(lines: list[Line], models: list[str], formats: list[str], axes: Axes) -> None:
    speeds = {(line.model, line.format): line.figures["samples_per_sec"] for line in lines}
    for model in models:
        model_speeds = [speeds.get((model, name)) or np.nan for name in formats]
        axes.plot(model_speeds, range(len(formats)), "o", ms=4, label=short_label(model))
    axes.set_yticks(range(len(formats)), list(map(short_label, formats)))
    axes.set(xscale="log", xlabel="samples a second", ylim=(len(formats) - 0.5, -0.5))
    axes.xaxis.set_major_locator(matplotlib.ticker.LogLocator(subs=(1, 2, 5)))
    plain_numbers(axes.xaxis)
    axes.grid(axis="y", lw=0.3)
    add_legend(axes)


def _curves(rows: list[Row], key: str, label: str, axes: Axes) -> None:
    formats = list(dict.fromkeys(row.cell.format for row in rows))
    for number, name in enumerate(formats[:_MOST_CURVES]):
        seeds = [row for row in rows if row.cell.format == name]
        for row in seeds:
            epochs = row.measurements.epochs or ()
            values = np.array([epoch[key] for epoch in epochs], float)  # None becomes a gap
            legend = short_label(name) if row is seeds[0] else None
            axes.plot(range(1, len(epochs) + 1), values, ".-", lw=1, c=f"C{number}", label=legend)
    axes.set(xlabel="epoch", ylabel=label)
    axes.xaxis.set_major_locator(matplotlib.ticker.MaxNLocator(integer=True))
    add_legend(axes)
