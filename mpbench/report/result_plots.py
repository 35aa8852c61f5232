"""Plots of a run's results: the headline metric (such as top-1), throughput and training curves.

They are drawn from a summary, in which each `Line` is one model in one format, over all its seeds.
"""

from collections.abc import Iterator
from functools import partial

import matplotlib.ticker
import numpy as np
from matplotlib.axes import Axes

from mpbench.report.cost_plots import plots_against_cost
from mpbench.report.drawing import Plot, add_legend, plot, short_label
from mpbench.report.heat_maps import loss_map, throughput_map
from mpbench.report.rows import Row
from mpbench.report.summary import Summary
from mpbench.report.terminal import printable
from mpbench.tasks.base import Metric

_MOST_MODELS = 40  # in a heat map
_MOST_FORMATS = 40
_MOST_CURVES = 10
_MARKERS = "osD^v<>ph*"
_MOST_MARKED_EPOCHS = 20


def plots_of_results(rows: list[Row], summary: Summary) -> Iterator[Plot]:
    """Draws a section's headline, its throughput and its training curves."""
    models = list(dict.fromkeys(line.model for line in summary.lines))
    formats = list(dict.fromkeys(line.format for line in summary.lines))
    formats_note = _note_of_cut(formats, _MOST_FORMATS, "formats")
    map_note = _note_of_cut(models, _MOST_MODELS, "models") + formats_note
    panels_note = _note_of_cut(models, _MOST_CURVES, "models") + formats_note
    lines = [
        line
        for line in summary.lines
        if line.model in models[:_MOST_MODELS] and line.format in formats[:_MOST_FORMATS]
    ]
    if any(line.figures[summary.headline.name] is not None for line in lines):
        yield loss_map(summary, lines, map_note)
        in_panels = [line for line in lines if line.model in models[:_MOST_CURVES]]
        yield from plots_against_cost(summary, in_panels, panels_note)
    if any(line.figures["samples_per_sec"] for line in lines):
        yield throughput_map(summary, lines, map_note)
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
            yield plot(f"{model}-{key}", caption, (5.4, 3), partial(_curves, rows, key, label))


def _curves(rows: list[Row], key: str, label: str, axes: Axes) -> None:
    formats = list(dict.fromkeys(row.cell.format for row in rows))
    for number, name in enumerate(formats[:_MOST_CURVES]):
        seeds = [row for row in rows if row.cell.format == name]
        for row in seeds:
            epochs = row.measurements.epochs or ()
            values = np.array([epoch[key] for epoch in epochs], float)  # None becomes a gap
            legend = short_label(name) if row is seeds[0] else None
            # Each format's marker is hollow and larger than the last, so equal curves all show.
            axes.plot(
                range(1, len(epochs) + 1),
                values,
                marker=_MARKERS[number],
                markersize=3 + 2 * number**0.8,
                markerfacecolor="none",
                markevery=1 + len(epochs) // _MOST_MARKED_EPOCHS,
                linewidth=1,
                color=f"C{number}",
                label=legend,
            )
    axes.set(xlabel="epoch", ylabel=printable(label))
    axes.xaxis.set_major_locator(matplotlib.ticker.MaxNLocator(integer=True, min_n_ticks=1))
    add_legend(axes)
