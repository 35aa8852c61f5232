"""Plots of the headline metric, such as top-1, against bits, energy and a multiplier's figures.

A 32-bit sum would hide the gap between 4-bit and 8-bit operands, so the operands have a plot of
their own. The weights and the whole MAC get one where it shows something more.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import ceil

from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from mpbench.report.cheapest import bits_of, operand_bits
from mpbench.report.drawing import Plot, axis_label, short_label
from mpbench.report.ranked_plots import LEGEND, ROW_INCHES, RankedPoint, draw_ranked
from mpbench.report.summary import ENERGY, MULTIPLIER_ERROR, MULTIPLIER_POWER, Line, Summary
from mpbench.report.terminal import cost_text

_TELLING_BITS = 1  # a smaller difference, as from scales, is worth no plot of its own
_PANEL_INCHES = 3.1  # wide, without its labels
_LETTER_INCHES = 0.075
_BOLD_LETTER_INCHES = 0.085
_TITLE_AND_AXIS_INCHES = 1.1


@dataclass(frozen=True)
class _Costs:
    """One kind of cost, and each line's."""

    name: str  # for the plot's files
    what: str
    heading: str
    of_lines: list[tuple[Line, float]]
    remark: str = ""


def plots_against_cost(summary: Summary, lines: list[Line], note: str) -> Iterator[Plot]:
    """Draws these lines' headlines against each cost. `note` ends each caption."""
    lines = [line for line in lines if line.figures[summary.headline.name] is not None]

    for costs in (*_bits(lines), *_energies(lines), *_multipliers(lines)):
        caption = (
            f"The {summary.headline.heading} against {costs.what}, from the cheapest format, with "
            f"any 95% intervals. {LEGEND} A dashed line is fp32.{costs.remark}{note}"
        )
        yield Plot(costs.name, caption, partial(_draw, summary, costs))


def _bits(lines: list[Line]) -> Iterator[_Costs]:
    widths = [(line, bits) for line in lines if (bits := bits_of(line))]
    remark = " Bits include the scales, and are means over the multiply-accumulates (MACs)."
    if any(line.first.bits is None for line in lines):
        remark += (
            " Records with no count of their MACs stand at their spec's widths, and are left out "
            "if they have rules or another spec to evaluate in."
        )
    if widths:
        costs = [(line, operand_bits(bits)) for line, bits in widths]
        yield _Costs("operand-bits", "the operands' bits", "bits", costs, remark)
    if any(abs(bits.mac_weight_bits - bits.mac_input_bits) > _TELLING_BITS for _, bits in widths):
        costs = [(line, bits.mac_weight_bits) for line, bits in widths]
        yield _Costs("weight-bits", "the weights' bits", "bits", costs, remark)
    if len({bits.mac_sum_bits for _, bits in widths}) > 1:
        costs = [(line, bits.bits_per_mac) for line, bits in widths]
        what = "the bits a MAC, which are an operand's and the sum's"
        yield _Costs("mac-bits", what, "bits", costs, remark)


def _energies(lines: list[Line]) -> Iterator[_Costs]:
    for source in dict.fromkeys(line.first.energy_source for line in lines):
        of_table = [line for line in lines if line.first.energy_source == source]
        costs = [(line, energy) for line in of_table if (energy := line.figures[ENERGY.name])]
        remark = f" It is an estimate of the arithmetic alone, from {source}."
        if len(costs) < len(of_table):
            remark += f" {len(of_table) - len(costs)} of {len(of_table)} results have no price."
        if len({line.format for line, _ in costs}) > 1:
            yield _Costs("energy", "energy, in microjoules a sample", "uJ", costs, remark)


def _multipliers(lines: list[Line]) -> Iterator[_Costs]:
    for figure in (MULTIPLIER_POWER, MULTIPLIER_ERROR):
        costs = [(line, cost) for line in lines if (cost := line.figures[figure.name]) is not None]
        if costs:
            what = f"the multiplier's {figure.heading}"
            yield _Costs(figure.name.replace("_", "-"), what, figure.heading, costs)


def _draw(summary: Summary, costs: _Costs) -> Figure:
    """Draws a panel for each model."""
    headline = summary.headline
    panels: dict[str, list[RankedPoint]] = {}
    for line, cost in costs.of_lines:
        value, margin = line.figures[headline.name], line.figures[summary.margin.name]
        text = f"{cost:.2f}" if costs.heading == "bits" else cost_text(cost)
        shown_cost = float(text.replace(",", ""))  # so that costs that look equal rank as equal
        point = RankedPoint(short_label(line.format), shown_cost, text, value or 0, margin or 0)
        panels.setdefault(line.model, []).append(point)
    baselines = {line.model: line for line in summary.lines if line.is_baseline}

    columns = min(len(panels), 2 if len(panels) <= 6 else 3)
    rows = ceil(len(panels) / columns)
    longest = max(len(point.label) for points in panels.values() for point in points)
    longest_title = max(len(short_label(model)) for model in panels)
    width = max(_PANEL_INCHES + _LETTER_INCHES * longest, _BOLD_LETTER_INCHES * longest_title)
    height = _TITLE_AND_AXIS_INCHES + ROW_INCHES * max(map(len, panels.values()))
    figure = Figure(
        (columns * width, rows * height), layout=ConstrainedLayoutEngine(w_pad=0.15, h_pad=0.08)
    )
    for number, (model, points) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        draw_ranked(axes, points, costs.heading, headline.higher_is_better)
        if model in baselines and (fp32 := baselines[model].figures[headline.name]) is not None:
            axes.axvline(fp32, ls="--", color="0.5", lw=0.7, zorder=1)
        axes.set_title(short_label(model), fontsize=9, fontweight="bold", loc="right")
        axes.set_xlabel(axis_label(headline))
    return figure
