"""Plots of findings: `explain`'s worst layers, `search`'s Pareto front, and the sums' widths."""

from collections.abc import Callable, Sequence
from functools import partial
from textwrap import fill

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mpbench.analysis.causes import Cause
from mpbench.analysis.findings import AccumulatorFinding, Finding, LayerStudy, Point, SearchFinding
from mpbench.report.accumulators import layer_labels
from mpbench.report.drawing import Plot, ShownFigure, add_legend, plot, shared_style, short_label
from mpbench.report.findings import layer_name, point_name
from mpbench.report.terminal import printable

_MOST_LAYERS = 20
_LONGEST_LINE = 80
_FIGURE_INCHES = 8
_TITLE_AND_AXIS_INCHES = 0.6
_CAUSE_COLOURS = {
    Cause.OVERFLOW: "C3",
    Cause.SATURATION: "C6",
    Cause.WRAPPING: "C4",
    Cause.UNDERFLOW: "C0",
    Cause.SWAMPING: "C1",
    Cause.PRECISION: "C7",
    Cause.APPROXIMATION: "C5",
    Cause.UNMEASURED: "C8",
    Cause.NONE: "C2",
}


def plot_of_finding(finding: Finding) -> Plot:
    """Draws a finding for a report."""
    return plot(*_drawing_of(finding))


def figure_of_findings(findings: Sequence[Finding]) -> Figure:
    """Draws each finding under its title, one below the other."""
    drawings = [_drawing_of(finding) for finding in findings]
    heights = [height + _TITLE_AND_AXIS_INCHES for _, (_, height), _ in drawings]
    with shared_style():
        figure = ShownFigure((_FIGURE_INCHES, sum(heights)), layout="constrained")
        rows = figure.subplots(len(drawings), squeeze=False, height_ratios=heights)
        for (axes,), finding, (_, _, draw) in zip(rows, findings, drawings, strict=True):
            axes.spines[["top", "right"]].set_visible(False)
            axes.set_title(fill(printable(finding.title), _LONGEST_LINE))
            draw(axes)
    return figure


def _drawing_of(finding: Finding) -> tuple[str, tuple[float, float], Callable[[Axes], None]]:
    """Gives a caption, a size, and what draws a search's front, the sums' widths or the harms."""
    if isinstance(finding, SearchFinding):
        caption = "Cost against accuracy on the searched half."
        return caption, (7, 3.8), partial(_draw_front, finding)
    if isinstance(finding, AccumulatorFinding):
        caption = "The width of each layer's sum: seen on the samples, safe, and in the spec."
        return caption, (7, 1 + 0.18 * len(finding.layers)), partial(_draw_widths, finding)
    layers = finding.layers[:_MOST_LAYERS]
    return "The worst layers.", (7, 1 + 0.22 * len(layers)), partial(_draw_harms, layers)


def _draw_harms(layers: list[LayerStudy], axes: Axes) -> None:
    for cause, colour in _CAUSE_COLOURS.items():
        ranks = [rank for rank, layer in enumerate(layers) if layer.cause is cause]
        if ranks:
            harms = [layers[rank].harm for rank in ranks]
            axes.barh(ranks, harms, color=colour, label=cause.value)
    axes.set_yticks(range(len(layers)), [short_label(layer_name(layer)) for layer in layers])
    axes.set_xlabel("harm, with that layer alone simulated")
    axes.invert_yaxis()
    if layers:
        add_legend(axes)


def _draw_widths(finding: AccumulatorFinding, axes: Axes) -> None:
    layers = finding.layers
    places = range(len(layers))
    axes.barh(places, [layer.safe_width or 0 for layer in layers], color="0.8", label="safe")
    axes.barh(places, [layer.observed_width for layer in layers], height=0.5, label="seen")
    axes.plot([layer.width for layer in layers], places, "|", color="C3", mew=2, label="spec")
    axes.set_yticks(places, [short_label(label) for label in layer_labels(finding)])
    units = dict.fromkeys("a float's exponent bits" if each.is_float else "bits" for each in layers)
    axes.set(xlabel=", or ".join(units), ylim=(len(layers) - 0.5, -0.5))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    add_legend(axes)


def _draw_front(finding: SearchFinding, axes: Axes) -> None:
    baseline, _ = finding.baseline
    terms = finding.terms

    def headline(drop: float) -> float:
        return baseline - terms.sign * drop

    def coordinates(points: list[Point]) -> tuple[list[float], list[float]]:
        return [point.cost for point in points], [headline(point.drop) for point in points]

    front = [point for point in finding.points if finding.is_on_front(point)]
    mixtures = [point for point in finding.points if not point.uniform]
    uniform = [point for point in finding.points if point.uniform]
    best = [point for point in finding.points if point.best]
    axes.plot(*coordinates(front), "-", label="front", color="0.6")
    axes.plot(*coordinates(mixtures), "o", label="mixtures", ms=4)
    axes.plot(*coordinates(uniform), "s", label="uniform")
    axes.plot(*coordinates(best), "*", label="best", ms=14, color="C2")
    for point in uniform:
        position = (point.cost, headline(point.drop))
        axes.annotate(
            short_label(point_name(point)), position, (4, -11), textcoords="offset points"
        )
    axes.axhline(headline(finding.max_drop), ls=":", color="k", lw=0.8, label="limit")
    cost_label = fill(printable(f"cost: {finding.cost}"), _LONGEST_LINE)
    unit = f" ({terms.unit})" if terms.unit else ""
    axes.set(xlabel=cost_label, ylabel=printable(terms.headline + unit))
    axes.margins(0.1)
    add_legend(axes)
