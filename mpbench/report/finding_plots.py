"""Plots of findings: `explain`'s worst layers, `search`'s Pareto front, and the sums' widths."""

from collections.abc import Callable, Sequence
from functools import partial
from textwrap import fill

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mpbench.analysis.causes import Cause
from mpbench.analysis.findings import AccumulatorFinding, Finding, LayerStudy, SearchFinding
from mpbench.report.accumulators import layer_labels
from mpbench.report.drawing import Plot, ShownFigure, add_legend, plot, shared_style, short_label
from mpbench.report.findings import layer_name, point_name, point_verdict
from mpbench.report.ranked_plots import LEGEND, ROW_INCHES, RankedPoint, draw_ranked
from mpbench.report.terminal import cost_text, printable

_MOST_LAYERS = 20
_LONGEST_LINE = 80
_LONGEST_MIXTURE = 60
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


def plot_of_finding(finding: Finding, name: str) -> Plot:
    """Draws a finding for a report, whose files of it will have this name."""
    return plot(name, *_drawing_of(finding))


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
        caption = f"Accuracy on the searched half, from the cheapest choice. {LEGEND}"
        return (
            caption,
            (4.5, 0.8 + 1.3 * ROW_INCHES * len(finding.points)),
            partial(_draw_front, finding),
        )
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

    points = []
    for point in finding.points:
        label = short_label(point_name(point), _LONGEST_MIXTURE)
        cost = f"{cost_text(point.cost)}, {point_verdict(point, finding.max_drop)}"
        points.append(RankedPoint(label, point.cost, cost, headline(point.drop)))
    draw_ranked(axes, points, "cost", higher_is_better=terms.sign > 0)
    axes.axvline(headline(finding.max_drop), ls=":", color="k", lw=0.8)
    unit = f" ({terms.unit})" if terms.unit else ""
    cost_label = fill(printable(f"cost: {finding.cost}"), _LONGEST_LINE)
    axes.set_xlabel(
        f"{printable(terms.headline + unit)}; the dotted line is the limit\n{cost_label}"
    )
